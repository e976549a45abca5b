//! Copying a payload that is already in this process into its receive's buffer.

use ringway_protocol::{Arrival, RequestId};
use ringway_transport::Region;

use super::{Extras, Pin, Requests};
use crate::progress::{Chore, Work};

/// A longer copy is made with the lock free.
const LOCKED_COPY_BYTES: u64 = 16 << 10;

pub(crate) struct LocalCopy {
    from: CopySource,
    to: Pin,
}

pub(crate) enum CopySource {
    /// An unexpected message.
    Buffered(Vec<u8>),
    /// A send to this rank itself, which succeeds with the copy.
    Send(Pin),
    /// The message of a detached receive, and what keeps that memory.
    Detached(Region, Option<Box<Extras>>),
}

impl LocalCopy {
    /// Copies now or as a chore. The receive then succeeds.
    pub(crate) fn start(
        from: CopySource,
        receive: RequestId,
        message: Arrival,
        requests: &mut Requests,
        work: &mut Work,
    ) {
        let mut copy = LocalCopy { from, to: requests.pin_matched(receive, message) };
        if message.envelope.len_bytes > LOCKED_COPY_BYTES {
            work.push(Chore::Copy(Box::new(copy)));
        } else {
            copy.perform();
            copy.end(requests, work);
        }
    }

    /// A detached receive that has kept a message is done, and `successor` has matched that message or none will.
    pub(crate) fn start_from_detached(
        id: RequestId,
        successor: Option<RequestId>,
        requests: &mut Requests,
        work: &mut Work,
    ) {
        let (slot, mut extras) = requests.remove(id);
        let (memory, message) = (slot.memory(), *slot.message());
        if let Some(successor) = successor {
            *requests.slot(successor).extras().predecessor() = None;
            let Some(failure) = extras.as_mut().and_then(|extras| extras.take_failure()) else {
                let from = CopySource::Detached(memory.first(message.envelope.len_bytes as usize), extras);
                return LocalCopy::start(from, successor, message, requests, work);
            };
            requests.fail(successor, failure);
        } else if let Some(mut owner) = extras.take_if(|extras| extras.take_failure().is_none()) {
            return work.push(Chore::Call(Box::new(move || {
                if let Some(hook) = owner.discard_hook().take() {
                    let payload = memory.first(message.envelope.len_bytes as usize);
                    // SAFETY: the receive has succeeded, and its memory stays as it is until what it owns is dropped.
                    hook(&message, unsafe { std::slice::from_raw_parts(payload.address(), payload.len()) });
                }
            })));
        }
        extras.into_iter().for_each(|extras| work.push(Chore::Drop(extras)));
    }

    pub(crate) fn perform(&mut self) {
        let to = self.to.memory();
        // SAFETY: pins or the source itself keep both buffers, and `to` belongs to a receive.
        unsafe {
            match &mut self.from {
                CopySource::Buffered(payload) => to.copy_from(Region::reading(&std::mem::take(payload))),
                CopySource::Send(pin) => to.copy_from(pin.memory()),
                CopySource::Detached(memory, _) => to.copy_from(*memory),
            }
        }
    }

    pub(crate) fn end(self, requests: &mut Requests, work: &mut Work) {
        requests.succeed_pinned(self.to);
        match self.from {
            CopySource::Send(pin) => requests.succeed_pinned(pin),
            CopySource::Detached(_, Some(owner)) => work.push(Chore::Drop(owner)),
            CopySource::Buffered(_) | CopySource::Detached(_, None) => {}
        }
    }
}
