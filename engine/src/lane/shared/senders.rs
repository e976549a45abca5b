//! What the sending halves of all shared lanes have in common: which of them have something to write, and who does it.
//!
//! A short frame is written at once, under the lock. Whatever else is queued is written by the next thread to unlock.
//! Chunks are cut only for a thread that polls, one for each lane in a round, so that no other call is kept for long.

use std::sync::Arc;

use ringway_protocol::{Failure, Frame, LaneLimits, Rank};
use ringway_transport::{Handle, Region, WayPolicy};

use super::attention::{Attention, Leader};
use super::doorbell::Sleeper;
use super::lane::{Copy, Item, Lane};
use super::link::Link;
use super::record::{Head, Origin};
use super::{Neighbourhood, Sizes};
use crate::core::{Parts, Port};
use crate::lane::Urgency;
use crate::peers::Peers;
use crate::requests::{Pin, Requests};
use crate::stats::Sent;
use crate::tuning::Tuning;

pub(crate) struct Senders {
    attention: Attention,
    limits: LaneLimits,
    sizes: Sizes,
    may_lend: bool,
    is_crowded: bool,
    /// Lanes in each of three states. A listed one may have left that state since.
    due: Vec<Rank>,
    blocked: Vec<Rank>,
    wanting_chunks: Vec<Rank>,
    /// Peers that are to be woken with the lock free.
    sleepers: Vec<(Arc<Link>, Sleeper)>,
    /// The receiving halves have loans to fetch.
    is_borrowing: bool,
}

/// Something for a thread to do with the lock free.
#[expect(clippy::large_enum_variant, reason = "a box would cost each message an allocation")]
pub(crate) enum Write {
    Copy(Copy),
    Wake(Arc<Link>, Sleeper),
}

impl Senders {
    pub(crate) fn new(tuning: &Tuning, neighbourhood: Arc<Neighbourhood>) -> Senders {
        let sizes = neighbourhood.sizes();
        // Anything longer than a chunk is worth lending.
        let inline_bytes = sizes.chunk_bytes.into();
        Senders {
            attention: Attention::new(neighbourhood),
            limits: LaneLimits {
                eager_bytes: tuning.eager_limit_bytes,
                inline_bytes,
                lone_inline_bytes: inline_bytes,
                paced_send_bytes: u64::MAX,
                paced_receive_bytes: u64::MAX,
                confirms_loans: true,
            },
            sizes,
            may_lend: tuning.way_policy != WayPolicy::Never,
            is_crowded: tuning.crowded,
            due: Vec::new(),
            blocked: Vec::new(),
            wanting_chunks: Vec::new(),
            sleepers: Vec::new(),
            is_borrowing: false,
        }
    }

    #[inline(always)]
    pub(crate) fn limits(&self) -> LaneLimits {
        LaneLimits { paced_send_bytes: u64::MAX, paced_receive_bytes: u64::MAX, ..self.limits }
    }

    /// # Safety
    /// The payload must be readable.
    #[inline(always)]
    pub(crate) unsafe fn write_at_once(&mut self, lane: &mut Lane, frame: &Frame, payload: Region) -> bool {
        // SAFETY: the caller vouches for it.
        let Some(priority) = (unsafe { lane.write_whole(frame, payload) }) else { return false };
        if let Some(sleeper) = lane.link().notify(priority) {
            self.wake_later(lane, sleeper);
        }
        true
    }

    #[inline(never)]
    pub(crate) fn queue(&mut self, lane: &mut Lane, frame: Frame, send: Option<Pin>, urgency: Urgency) {
        let is_answer = urgency == Urgency::Answer || matches!(frame, Frame::Grant { .. });
        if lane.push_frame(frame, send, is_answer) {
            self.due.push(lane.link().peer());
        }
    }

    pub(crate) fn send_chunks(&mut self, lane: &mut Lane) {
        if !lane.wants_chunk() {
            lane.set_has_chunks(true);
            self.wanting_chunks.extend(lane.wants_chunk().then(|| lane.link().peer()));
        }
    }

    /// Ends a lane now, and fails the sends that were still queued.
    pub(crate) fn disconnect(lane: Lane, failure: &Failure, requests: &mut Requests) {
        for send in lane.close().filter_map(Item::into_send) {
            match send {
                // The endpoint fails a send whose chunks are on their way.
                (pin, Some(_)) => requests.unpin(pin),
                (pin, None) => requests.fail_pinned(pin, failure.clone()),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn has_writes(&self) -> bool {
        !self.due.is_empty() || !self.sleepers.is_empty()
    }

    pub(crate) fn begin_write(&mut self, peers: &mut Peers) -> Option<Write> {
        if let Some((link, sleeper)) = self.sleepers.pop() {
            return Some(Write::Wake(link, sleeper));
        }
        std::iter::from_fn(|| self.due.pop())
            .find_map(|peer| peers.shared_lane(peer)?.begin_copy())
            .map(Write::Copy)
    }

    pub(crate) fn end_write(port: &mut Port<'_>, write: Write) {
        let Write::Copy(copy) = write else { return };
        let (peer, Parts { senders, peers, .. }) = (copy.peer(), port.parts());
        let item = match peers.shared_lane(peer) {
            Some(lane) => {
                let written = lane.end_copy(copy);
                senders.shared().list(lane);
                written
            }
            None => Some(copy.into_item()),
        };
        let is_written = item.as_ref().is_some_and(Item::is_written);
        match item.and_then(Item::into_send) {
            None => {}
            Some((pin, None)) if is_written => port.parts().requests.succeed_pinned(pin),
            Some((pin, None)) => port.fail(peer, pin),
            Some((pin, Some(chunk))) => {
                if is_written {
                    let way = if chunk.lent { Sent::SharedLoan } else { Sent::SharedRing };
                    port.parts().meter.ways().count_sent(way, chunk.len_bytes.into());
                    port.handle_chunk_sent(peer, &chunk);
                }
                port.parts().requests.unpin(pin);
            }
        }
    }

    /// Whether a thread that polls has copies to make, and so should not wait for news.
    #[inline(always)]
    pub(crate) fn has_transfers(&self) -> bool {
        self.is_borrowing || !self.wanting_chunks.is_empty()
    }

    /// For a thread that polls: queues a chunk on each lane that wants one.
    #[inline(never)]
    pub(crate) fn cut_chunks(port: &mut Port<'_>) {
        while let Some(peer) = port.parts().senders.shared().wanting_chunks.pop() {
            if port.parts().peers.shared_lane(peer).is_some_and(|lane| lane.wants_chunk()) {
                Senders::cut_chunk(port, peer);
            }
        }
    }

    #[inline]
    pub(crate) fn set_leader(&mut self, leader: Leader) {
        self.attention.set_leader(leader);
    }

    /// Whether the progress thread is needed. Eager messages need it only if something `awaits_eager`.
    #[inline(always)]
    pub(crate) fn needs_thread(&self, awaits_eager: impl FnOnce() -> bool) -> bool {
        self.attention.is_lacking(|| self.has_transfers(), awaits_eager)
    }

    /// The progress thread has been told to poll.
    pub(crate) fn call_thread(&mut self) {
        self.attention.call_thread();
    }

    pub(super) fn attention(&mut self) -> &mut Attention {
        &mut self.attention
    }

    pub(super) fn set_borrowing(&mut self, is_borrowing: bool) {
        self.is_borrowing = is_borrowing;
    }

    /// Some reader may have made room.
    pub(crate) fn check_room(&mut self, peers: &mut Peers) {
        self.blocked.retain(|&peer| {
            let Some(lane) = peers.shared_lane(peer) else { return false };
            lane.check_room();
            self.due.extend(lane.is_due().then_some(peer));
            lane.is_blocked()
        });
    }

    #[cold]
    fn wake_later(&mut self, lane: &Lane, sleeper: Sleeper) {
        self.sleepers.push((lane.link().clone(), sleeper));
    }

    /// Lists a lane whose ring has come back.
    fn list(&mut self, lane: &Lane) {
        let list = match lane {
            _ if lane.is_blocked() => &mut self.blocked,
            _ if lane.is_due() => &mut self.due,
            _ if lane.wants_chunk() => &mut self.wanting_chunks,
            _ => return,
        };
        list.push(lane.link().peer());
    }

    fn cut_chunk(port: &mut Port<'_>, peer: Rank) {
        let longest = port.endpoint().next_chunk(peer);
        let Parts { senders, peers, requests, .. } = port.parts();
        let (senders, lane) = (senders.shared(), peers.shared_lane(peer).expect("it wants a chunk"));
        let Some(longest) = longest else { return lane.set_has_chunks(false) };
        let rest = requests.slot(longest.id).memory().after(longest.offset_bytes as usize);
        let loan = longest
            .lent
            .then(|| senders.plan_loan(lane.link(), rest.first(longest.len_bytes as usize)))
            .flatten();
        let max_bytes = if loan.is_some() { u32::MAX } else { senders.sizes.chunk_bytes };
        let (chunk, pin) = port.poll_chunk(peer, max_bytes, |_| loan.is_some()).expect("it was just seen");
        let has_chunks = port.endpoint().has_chunks(peer);
        let Parts { senders, peers, .. } = port.parts();
        let lane = peers.shared_lane(peer).expect("it wants a chunk");
        lane.set_has_chunks(has_chunks);
        match loan {
            Some((origin, pool_file)) => {
                lane.push_chunk(Head::Loan(chunk, origin), Region::EMPTY, pin, pool_file)
            }
            None => lane.push_chunk(Head::Chunk(chunk), rest.first(chunk.len_bytes as usize), pin, None),
        };
        senders.shared().due.push(peer);
    }

    /// Where the peer should fetch this memory from, if it should, and the file that it needs for that.
    ///
    /// Two copies through the ring are about twice as fast as the kernel's one, but only while each side has a core for
    /// its own.
    fn plan_loan(&self, link: &Link, memory: Region) -> Option<(Origin, Option<Handle>)> {
        if !self.may_lend || memory.len() <= self.sizes.chunk_bytes as usize {
            return None;
        }
        let from_pool = link.sharing().locate(memory).map(|place| {
            let block = [place.block.start, place.block.end];
            (Origin::Pool { block, offset_bytes: place.offset_bytes }, Some(place.file))
        });
        let has_core = self.attention.has_leader() && !self.is_crowded;
        let address = memory.address().expose_provenance() as u64;
        let private = (!has_core).then_some((Origin::Private { address }, None));
        from_pool.into_iter().chain(private).find(|&(origin, _)| link.peer_accepts(origin))
    }
}

impl Write {
    pub(crate) fn perform(&mut self) {
        match self {
            Write::Copy(copy) => copy.perform(),
            Write::Wake(link, sleeper) => link.wake(*sleeper),
        }
    }
}
