//! What both halves of a shared lane have of their peer: the segment, its board, and the ways to wake it.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use ringway_protocol::Rank;
use ringway_transport::{Descriptor, Mapping, Process, Region, Sharing, Socket};

use super::board::{APART_BYTES, Board};
use super::doorbell::{Priority, Sleeper};
use super::record::Origin;
use super::ring::{RingReader, RingWriter, ring_bytes};

/// The byte on the socket that wakes the progress thread.
pub(super) const DOORBELL: u8 = 0;

/// Each side has a word of flags before its ring. It has ended the lane, and may have reused what it had lent.
const HAS_ENDED: u64 = 1;
/// It cannot read the other's own memory.
const REFUSES_PRIVATE: u64 = 2;
/// It cannot map the other's pool.
const REFUSES_POOL: u64 = 4;

pub(crate) struct Link {
    board: Board,
    own_seat: usize,
    last_rung: crate::sync::atomic::AtomicU64,
    peer: Rank,
    /// The parts of the segment that this rank and its peer write.
    own_half: Region,
    peer_half: Region,
    capacity: usize,
    ends: Ends,
    sharing: Arc<dyn Sharing>,
}

/// What the exchange has brought, besides the board.
pub(super) struct Ends {
    pub(super) segment: Box<dyn Mapping>,
    pub(super) socket: Arc<dyn Socket>,
    /// Wakes the peer's leader. Without it, the peer's progress thread passes the news on.
    pub(super) interrupt: Option<Box<dyn Descriptor>>,
    pub(super) process: Option<Process>,
}

/// The length of a segment whose rings have this capacity.
pub(super) fn segment_bytes(capacity: usize) -> usize {
    2 * (APART_BYTES + ring_bytes(capacity))
}

impl Link {
    /// `seats` are this rank's and the peer's.
    pub(super) fn new(
        peer: Rank,
        [own_seat, peer_seat]: [usize; 2],
        capacity: usize,
        board: Board,
        ends: Ends,
        sharing: Arc<dyn Sharing>,
    ) -> Link {
        let (segment, half_bytes) = (ends.segment.memory(), segment_bytes(capacity) / 2);
        let half = |is_second: bool| segment.after(usize::from(is_second) * half_bytes).first(half_bytes);
        let (own_half, peer_half) = (half(own_seat > peer_seat), half(peer_seat > own_seat));
        let last_rung = Default::default();
        let link = Link { board, own_seat, last_rung, peer, own_half, peer_half, capacity, ends, sharing };
        if link.ends.process.is_none() {
            link.refuse(Origin::Private { address: 0 });
        }
        link
    }

    pub(crate) fn peer(&self) -> Rank {
        self.peer
    }

    /// # Safety
    /// They may be used only while this link lives.
    pub(super) unsafe fn rings(&self) -> (RingWriter, RingReader) {
        let [own, peers] = [self.own_half, self.peer_half].map(|half| half.after(APART_BYTES));
        // SAFETY: the caller keeps the segment mapped, and each half is aligned.
        unsafe { (RingWriter::new(own, self.capacity), RingReader::new(peers, self.capacity)) }
    }

    pub(super) fn socket(&self) -> &dyn Socket {
        &*self.ends.socket
    }

    pub(super) fn sharing(&self) -> &dyn Sharing {
        &*self.sharing
    }

    pub(super) fn process(&self) -> Option<Process> {
        self.ends.process
    }

    /// The shared memory that it maps.
    pub(super) fn mapped_bytes(&self) -> usize {
        segment_bytes(self.capacity).next_multiple_of(rustix::param::page_size()) + Board::len_bytes()
    }

    /// Follows each record. If it gives a sleeper, [`wake`](Self::wake) must follow.
    #[inline(always)]
    #[must_use]
    pub(super) fn notify(&self, priority: Priority) -> Option<Sleeper> {
        self.board.doorbells().notify(self.own_seat, priority, &self.last_rung)
    }

    /// Both steps, for a thread that does not hold the engine's lock.
    pub(super) fn notify_and_wake(&self, priority: Priority) {
        self.notify(priority).into_iter().for_each(|sleeper| self.wake(sleeper));
    }

    pub(super) fn wake(&self, sleeper: Sleeper) {
        match (sleeper, &self.ends.interrupt) {
            (Sleeper::Leader, Some(interrupt)) => self.sharing.interrupt(interrupt.handle()),
            // A socket that is full or has ended wakes the thread too.
            _ => _ = self.ends.socket.write(&[DOORBELL], false),
        }
    }

    pub(super) fn has_waiting_caller(&self) -> bool {
        self.board.doorbells().has_waiting_caller()
    }

    /// Ends the lane. It must come before any lent buffer is given back.
    pub(super) fn end(&self) {
        self.flags(self.own_half).fetch_or(HAS_ENDED, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.ends.socket.shutdown(Shutdown::Both);
    }

    /// Whether the peer has ended the lane. If not, all that we have read of its loans so far was right.
    pub(super) fn has_peer_ended(&self) -> bool {
        fence(Ordering::SeqCst);
        self.flags(self.peer_half).load(Ordering::Relaxed) & HAS_ENDED != 0
    }

    /// Asks the peer to lend no more memory of this kind, and returns whether that is news.
    pub(super) fn refuse(&self, origin: Origin) -> bool {
        self.flags(self.own_half).fetch_or(refusal_of(origin), Ordering::Relaxed) & refusal_of(origin) == 0
    }

    pub(super) fn peer_accepts(&self, origin: Origin) -> bool {
        self.flags(self.peer_half).load(Ordering::Relaxed) & refusal_of(origin) == 0
    }

    fn flags(&self, half: Region) -> &AtomicU64 {
        // SAFETY: a half is aligned and lives as long as the link, and every access to its first word is atomic.
        unsafe { AtomicU64::from_ptr(half.address().cast()) }
    }
}

fn refusal_of(origin: Origin) -> u64 {
    match origin {
        Origin::Private { .. } => REFUSES_PRIVATE,
        Origin::Pool { .. } => REFUSES_POOL,
    }
}
