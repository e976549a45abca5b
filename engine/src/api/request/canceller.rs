//! Cancelling a request that someone else holds.

use std::fmt;

use super::Request;
use crate::raw;

/// Cancels a request from anywhere: while another thread waits for it, say.
#[derive(Clone)]
pub struct Canceller {
    requests: raw::Requests,
    id: raw::RequestId,
}

impl<B> Request<B> {
    /// A handle that can [`cancel`](Self::cancel) this request after it has been given away.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// let request = engine.world().irecv(0, 7, vec![0u8; 8]);
    /// let canceller = request.canceller();
    /// let listener = std::thread::spawn(|| request.wait().map_err(|failed| failed.error).err());
    /// canceller.cancel();
    /// assert_eq!(listener.join().unwrap(), Some(ringway::Error::Cancelled));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn canceller(&self) -> Canceller {
        Canceller { requests: self.requests.clone(), id: self.id() }
    }
}

impl Canceller {
    /// Does what [`Request::cancel`] does, or nothing if the request has ended.
    pub fn cancel(&self) {
        let _ = self.requests.cancel(self.id);
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}
