//! The receiving half of one shared lane: it delivers the records of a ring.

use std::sync::Arc;

use ringway_protocol::{Frame, Rank, Violation};
use ringway_transport::Region;

use super::doorbell::Priority;
use super::lane::LOCKED_COPY_BYTES;
use super::link::Link;
use super::loan::{Loans, Target};
use super::record;
use super::ring::{Record, RingReader};
use crate::core::Port;
use crate::lane::{Payload, check_unread_answers};
use crate::runtime::Locked;
use crate::stats::Received;

/// No more of a ring is read while this many loans wait.
const MAX_LOANS: usize = 4096;

/// After so many bytes of a ring, the answers that its writer has not read are counted.
const CHECK_BYTES: u64 = 1 << 10;

const TOO_LONG: Violation = Violation("a record with more bytes than its payload has left");

pub(super) struct Inbox {
    ring: RingReader,
    peer: Rank,
    /// What the next records continue.
    arriving: Option<Arriving>,
    link: Arc<Link>,
    loans: Loans,
    step_bytes: usize,
}

enum Arriving {
    Payload(Payload),
    Chunk(Target),
}

/// How far to read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    /// All that has been written.
    All,
    /// Only until the last pending request has ended. A message that stays in the ring until its receive is posted is spared
    /// an allocation and a copy.
    Needed,
}

impl Inbox {
    /// The ring must be that of the link. Loans are fetched in steps of this length.
    pub(super) fn new(link: Arc<Link>, ring: RingReader, step_bytes: usize) -> Inbox {
        Inbox { ring, peer: link.peer(), arriving: None, link, loans: Loans::default(), step_bytes }
    }

    #[inline(always)]
    pub(super) fn has_record(&self) -> bool {
        self.ring.has_record()
    }

    #[inline]
    pub(super) fn position(&self) -> u64 {
        self.ring.position()
    }

    #[inline]
    pub(super) fn has_loans(&self) -> bool {
        self.loans.len() > 0
    }

    /// Returns whether the socket has ended.
    pub(super) fn read_socket(&mut self) -> bool {
        self.loans.read_socket(&self.link)
    }

    /// Delivers records, and returns whether it stopped because no more were needed. It ends with the engine's lock held.
    #[inline(always)]
    pub(super) fn read(&mut self, extent: Extent, core: &mut Locked<'_>) -> Result<bool, Violation> {
        core.relock();
        let mut port = core.port();
        port.handle_heard(self.peer);
        let may_stop = extent == Extent::Needed && port.parts().requests.has_running();
        let (start, horizon, mut has_stopped) = (self.ring.position(), self.ring.horizon(), false);
        while let Some(record) = self.ring.peek()? {
            if record.kind == record::EAGER
                && record.body.len() <= LOCKED_COPY_BYTES
                && self.arriving.is_none()
            {
                // SAFETY: the link keeps the ring.
                let (frame, bytes) = unsafe { record::read_eager(record) }?;
                self.deliver_frame(frame, bytes, &mut port)?;
            } else {
                self.deliver_other(record, core)?;
                port = core.port();
                port.end_frames(self.peer);
            }
            if self.ring.consume(record) {
                self.tell_of_room(core);
                port = core.port();
            }
            has_stopped = may_stop && !port.parts().requests.has_running();
            if has_stopped || self.ring.position() >= horizon {
                break;
            }
            self.ring.read_ahead();
        }
        if start / CHECK_BYTES != self.ring.position() / CHECK_BYTES {
            check_unread_answers(self.peer, core.runtime().tuning().memory_budget_bytes, &mut core.port())?;
        }
        Ok(has_stopped)
    }

    /// Takes one step with its loans. It ends with the engine's lock held, if there were any.
    pub(super) fn fetch(&mut self, core: &mut Locked<'_>) {
        self.loans.fetch(&self.link, self.step_bytes, core);
    }

    /// Ends the lane, for this reason unless it has ended already.
    pub(super) fn end(self, reason: &str, port: &mut Port<'_>) {
        port.handle_broken(self.peer, reason);
        match self.arriving {
            Some(Arriving::Payload(payload)) => payload.abandon(self.peer, port),
            Some(Arriving::Chunk(target)) => target.abandon(port),
            None => {}
        }
        self.loans.abandon(port);
    }

    /// The bytes are those behind the frame in its record.
    #[inline(always)]
    fn deliver_frame(&mut self, frame: Frame, bytes: Region, port: &mut Port<'_>) -> Result<(), Violation> {
        let len_bytes = frame.payload_bytes();
        if bytes.len() as u64 > len_bytes {
            return Err(TOO_LONG);
        }
        // Unlike the frames of one system call, this one may have been sent since the last.
        port.parts().meter.trace(|trace| trace.read_clock());
        let landing = port.handle_frame(self.peer, frame)?;
        port.parts().meter.ways().count_received(Received::SharedRing, len_bytes);
        // SAFETY: the link keeps the ring.
        if let Some(unfinished) = unsafe { Payload::begin(landing, len_bytes, bytes, port) } {
            self.arriving = Some(Arriving::Payload(unfinished));
        }
        port.end_frame();
        Ok(())
    }

    /// Delivers any record but a short eager one. It may give up the lock for a while.
    #[inline(never)]
    fn deliver_other(&mut self, record: Record, core: &mut Locked<'_>) -> Result<(), Violation> {
        let rest = match (&self.arriving, record.kind) {
            (Some(_), record::MORE) => record.body,
            (Some(_), _) => return Err(Violation("a record that does not continue its payload")),
            (None, record::EAGER | record::FRAME) => {
                let read = if record.kind == record::EAGER { record::read_eager } else { record::read_frame };
                // SAFETY: the link keeps the ring.
                let (frame, bytes) = unsafe { read(record) }?;
                self.deliver_frame(frame, bytes.first(0), &mut core.port())?;
                if let Frame::Resend { len_bytes, .. } = frame {
                    core.meter().ways().take_back_loan(len_bytes.into());
                }
                bytes
            }
            (None, _) => self.begin_chunk(record, core)?,
        };
        match self.arriving.take_if(|arriving| rest.len() as u64 <= arriving.left_bytes()) {
            Some(Arriving::Payload(payload)) => self.feed(payload, rest, core),
            Some(Arriving::Chunk(target)) => self.fill(target, rest, core),
            None if rest.is_empty() => {}
            None => return Err(TOO_LONG),
        }
        Ok(())
    }

    /// Gives a chunk some of its bytes, and keeps it if they were not all.
    fn fill(&mut self, mut target: Target, bytes: Region, core: &mut Locked<'_>) {
        core.unlock_leaving_work();
        // SAFETY: the link keeps the ring.
        unsafe { target.fill(bytes) };
        core.relock();
        if target.rest().is_empty() {
            target.finish(&self.link, Received::SharedRing, &mut core.port());
            core.port().end_frame();
        } else {
            self.arriving = Some(Arriving::Chunk(target));
        }
    }

    /// Gives the bytes behind the chunk's header.
    fn begin_chunk(&mut self, record: Record, core: &mut Locked<'_>) -> Result<Region, Violation> {
        // SAFETY: the link keeps the ring.
        let ((chunk, origin), bytes) = unsafe { record::read_chunk(record) }?;
        let mut port = core.port();
        let receive = port.handle_chunk_header(self.peer, &chunk)?;
        let target = Target::new(chunk, receive, port.endpoint().arriving_bytes(self.peer));
        match origin {
            Some(origin) => self.loans.push(target, origin),
            None => self.arriving = Some(Arriving::Chunk(target)),
        }
        while self.loans.len() >= MAX_LOANS {
            self.fetch(core);
        }
        Ok(bytes)
    }

    /// The same for a frame's payload.
    fn feed(&mut self, mut payload: Payload, bytes: Region, core: &mut Locked<'_>) {
        if bytes.len() > LOCKED_COPY_BYTES {
            core.unlock_leaving_work();
        }
        // SAFETY: the link keeps the ring.
        unsafe { payload.fill(bytes) };
        core.relock();
        let mut port = core.port();
        if let Some(unfinished) = payload.deliver(&mut port) {
            self.arriving = Some(Arriving::Payload(unfinished));
        }
        port.end_frame();
    }

    #[cold]
    fn tell_of_room(&self, core: &mut Locked<'_>) {
        core.unlock_leaving_work();
        self.link.notify_and_wake(Priority::Urgent);
        core.relock();
    }
}

impl Arriving {
    fn left_bytes(&self) -> u64 {
        match self {
            Arriving::Payload(payload) => payload.left_bytes(),
            Arriving::Chunk(target) => target.rest().len() as u64,
        }
    }
}
