//! Requests that the application has freed while they were active. They carry on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};

use ringway::raw::{RequestId, Requests, Unread};
use ringway::{Comm, Op, Source};

use crate::errors::Result;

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

/// A barrier, after which each of their receives has matched its message if one was sent. A close then finishes it.
///
/// Messages may still be on their way after a plain barrier. So if any rank has such requests, each sends two empty messages
/// after its last to every peer, and waits for those of the others. Where messages are held for lack of budget, the first may
/// overtake them. By then their sender knows of every receive, so the second cannot.
pub(crate) fn settle(world: &Comm) -> Result<()> {
    const TAGS: [u64; 2] = [0, 1];
    let mut has_any = [u8::from(PENDING_COUNT.load(Ordering::Acquire) > 0)];
    world.allreduce(&mut has_any, Op::Max)?;
    if has_any == [0] {
        return Ok(());
    }
    let (mut counts, mut expected, mut sends) = (vec![0u32; world.size()], [0], Vec::new());
    for peer in world.stats().peers.iter().filter(|peer| peer.sent_messages + peer.queued_send_messages > 0) {
        counts[peer.rank] = 1;
        sends.extend(TAGS.map(|tag| world.isend(peer.rank, tag, Vec::<u8>::new())));
    }
    world.reduce_scatter(&counts, &mut expected, Op::Sum)?;
    for tag in TAGS.into_iter().flat_map(|tag| std::iter::repeat_n(tag, expected[0] as usize)) {
        world.recv::<u8>(Source::Any, tag, &mut [])?;
    }
    sends.into_iter().try_for_each(|send| send.wait().map(drop).map_err(|failed| failed.error.into()))
}
