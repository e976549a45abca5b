//! Requests that the application has freed while they were active. They carry on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use ringway::raw::{RequestId, Requests, Unread};

use crate::errors::Result;

/// How long a rank that finalizes leaves them to be matched. A receive that nothing was sent for costs all of it.
const WAIT_FOR_MATCHES: Duration = Duration::from_secs(1);

static PENDING_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Lets go of one once it is done. Detaching it sooner would withdraw a receive.
struct Orphan(&'static Requests, RequestId);

impl Wake for Orphan {
    fn wake(self: Arc<Self>) {
        // A send that has failed is then reported by `MPI_Finalize`.
        let _ = self.0.detach(self.1, Unread::Stays, None);
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        PENDING_COUNT.fetch_sub(1, Ordering::Release);
    }
}

pub(super) fn adopt(requests: &'static Requests, id: RequestId) -> Result<()> {
    PENDING_COUNT.fetch_add(1, Ordering::Relaxed);
    let orphan = Waker::from(Arc::new(Orphan(requests, id)));
    if requests.add_observer(id, &orphan)? {
        orphan.wake();
    }
    Ok(())
}

/// For once every rank has made its last send, whose message may still be on its way.
pub(crate) fn await_all(requests: &Requests) {
    let start = Instant::now();
    while PENDING_COUNT.load(Ordering::Acquire) > 0 && start.elapsed() < WAIT_FOR_MATCHES {
        requests.hand_over();
        thread::sleep(Duration::from_millis(1));
    }
}
