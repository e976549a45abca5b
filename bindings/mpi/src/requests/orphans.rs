//! Requests that the application has freed while they were active. They carry on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use ringway::raw::{RequestId, Requests, Unread};
use ringway::{Comm, RequestKind, WaitingFor};

use crate::errors::Result;

/// A rank that finalizes leaves them to be matched until nothing has arrived for this long. A receive that nothing was sent for
/// costs all of it.
const QUIET: Duration = Duration::from_secs(1);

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

pub(crate) fn adopt(requests: &'static Requests, id: RequestId) -> Result<()> {
    PENDING_COUNT.fetch_add(1, Ordering::Relaxed);
    let orphan = Waker::from(Arc::new(Orphan(requests, id)));
    if requests.add_observer(id, &orphan)? {
        orphan.wake();
    }
    Ok(())
}

/// For once every rank has made its last send, whose message may still be on its way.
pub(crate) fn await_all(world: &Comm) {
    let (mut arrived_bytes, mut pause) = (None, Duration::ZERO);
    let mut since = Instant::now();
    while PENDING_COUNT.load(Ordering::Acquire) > 0 && since.elapsed() < QUIET {
        world.as_raw().requests().hand_over();
        pause = (2 * pause).clamp(Duration::from_millis(1), QUIET / 20);
        thread::sleep(pause);
        let stats = world.stats();
        let bytes = stats.received_direct_bytes + stats.received_staged_bytes + stats.shared_ring_bytes;
        let mut receives =
            stats.oldest_requests.iter().filter(|request| request.kind == RequestKind::Receive);
        if arrived_bytes.replace(bytes) != Some(bytes)
            || receives.any(|it| it.waiting_for == WaitingFor::Network)
        {
            since = Instant::now();
        }
    }
}
