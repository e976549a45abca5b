//! Polling the rings of all shared lanes. Only those are looked at whose seats are marked as active, in turn.

use std::sync::Arc;

use ringway_protocol::{Endpoint, Violation};

use super::Neighbourhood;
use super::doorbell::Doorbells;
use super::inbox::{Extent, Inbox};
use super::lane::Lane;
use super::link::Link;
use crate::core::Parts;
use crate::lane::{self, Order};
use crate::progress::FIRST_THREAD;
use crate::runtime::{Locked, Runtime};
use crate::sync::Lock;

/// The active seats are reviewed once in so many polls.
const POLLS_PER_REVIEW: u32 = 1024;

/// With no more lanes than this, polling an idle one costs less than marking it again.
const FEW_LANES: usize = 8;

/// The receiving halves of all shared lanes.
pub(crate) struct Receivers {
    neighbourhood: Arc<Neighbourhood>,
    /// Taken before the engine's lock by whoever takes both.
    reader: Lock<Reader>,
}

struct Reader {
    /// By seat.
    inboxes: Vec<Option<Box<Inbox>>>,
    /// The seats that have one, each with its position at the last review.
    open: Vec<(usize, u64)>,
    /// The seats that may have loans.
    borrowing: Vec<usize>,
    /// The seat to look at first, so that a busy one cannot starve the others.
    next_seat: usize,
    polls: u32,
}

impl Receivers {
    pub(crate) fn new(neighbourhood: Arc<Neighbourhood>) -> Receivers {
        let inboxes = (0..neighbourhood.seats()).map(|_| None).collect();
        let reader = Reader { inboxes, open: Vec::new(), borrowing: Vec::new(), next_seat: 0, polls: 0 };
        Receivers { neighbourhood, reader: Lock::new(reader) }
    }

    /// Opens both halves of a lane, if the endpoint still `wants` it. Returns whether it has.
    pub(crate) fn open(
        &self,
        runtime: &Runtime,
        link: Arc<Link>,
        wants: impl FnOnce(&Endpoint) -> bool,
    ) -> bool {
        let mut reader = self.reader.lock();
        let mut core = runtime.lock();
        let mut port = core.port();
        let is_wanted = wants(port.endpoint());
        if is_wanted {
            let (peer, step_bytes) = (link.peer(), self.neighbourhood.sizes().chunk_bytes as usize);
            let seat = self.neighbourhood.seat_of(peer);
            // SAFETY: each goes to a half that keeps the link.
            let (writer, ring) = unsafe { link.rings() };
            reader.inboxes[seat] = Some(Box::new(Inbox::new(link.clone(), ring, step_bytes)));
            reader.open.push((seat, 0));
            // The news of its first records may have been taken before there was an inbox to read.
            self.doorbells().mark_active(seat);
            self.doorbells().mark_urgent();
            port.handle_connected(peer, lane::Lane::Shared(Lane::new(link.clone(), writer)));
            port.parts().work.order(FIRST_THREAD, Order::WatchLink(link));
        }
        // Unlocking the core runs chores, which may poll.
        drop(reader);
        is_wanted
    }

    /// Looks for records up to so many times, and delivers those that it finds first. Returns whether there were any, or
    /// loans to fetch. If so, it leaves the lock held.
    #[inline]
    pub(crate) fn poll(&self, core: &mut Locked<'_>, looks: u32) -> bool {
        let (mut reader, doorbells) = (self.reader.lock(), self.doorbells());
        reader.polls += 1;
        if reader.polls == POLLS_PER_REVIEW {
            reader.review(doorbells);
        }
        let is_borrowing = !reader.borrowing.is_empty();
        if is_borrowing {
            reader.fetch(core);
        }
        for _ in 0..if is_borrowing { 1 } else { looks } {
            if doorbells.has_urgent_news() {
                reader.read_all(doorbells, core);
                return true;
            }
            if let Some(seat) = reader.find_ready(doorbells) {
                reader.read_from(seat, doorbells, core);
                return true;
            }
        }
        is_borrowing
    }

    /// Delivers all that has been written to any ring, whatever the board says. It leaves the lock held.
    pub(crate) fn catch_up(&self, core: &mut Locked<'_>) {
        let mut reader = self.reader.lock();
        reader.mark_ready(self.doorbells());
        reader.read_all(self.doorbells(), core);
    }

    /// For a thread that has armed the doorbells: whether a record came before that. Eager ones count if it `listens`.
    pub(crate) fn has_missed(&self, listens: bool) -> bool {
        self.doorbells().has_urgent_news() || listens && self.reader.lock().mark_ready(self.doorbells())
    }

    /// A link's socket is readable. Returns whether the lane has ended.
    pub(super) fn handle_socket(&self, runtime: &Runtime, link: &Link) -> bool {
        let (mut reader, seat) = (self.reader.lock(), self.neighbourhood.seat_of(link.peer()));
        let Some(inbox) = &mut reader.inboxes[seat] else { return true };
        if !inbox.read_socket() {
            // A neighbour's stray write may have cleared these.
            self.doorbells().mark_active(seat);
            self.doorbells().mark_urgent();
            return false;
        }
        let mut core = runtime.lock();
        reader.read(seat, Extent::All, &mut core);
        reader.end(seat, "its connection ended without a close", &mut core);
        drop(reader);
        true
    }

    /// Lets go of every lane, after the endpoint has.
    pub(super) fn close_all(&self, runtime: &Runtime) {
        let mut reader = self.reader.lock();
        let mut core = runtime.lock();
        while let Some(&(seat, _)) = reader.open.last() {
            reader.end(seat, "this rank has stopped", &mut core);
        }
        drop(reader);
    }

    #[inline(always)]
    fn doorbells(&self) -> Doorbells<'_> {
        self.neighbourhood.board().doorbells()
    }
}

impl Reader {
    #[inline(always)]
    fn is_ready(&self, seat: usize) -> bool {
        self.inboxes.get(seat).and_then(Option::as_ref).is_some_and(|inbox| inbox.has_record())
    }

    #[inline(always)]
    fn find_ready(&self, doorbells: Doorbells<'_>) -> Option<usize> {
        let first = doorbells.find_active(0, |seat| self.is_ready(seat))?;
        if first >= self.next_seat || self.open.len() == 1 {
            return Some(first);
        }
        doorbells.find_active(self.next_seat, |seat| self.is_ready(seat)).or(Some(first))
    }

    /// Reads this ring, and then the others that are ready, for as long as requests are pending.
    #[inline(always)]
    fn read_from(&mut self, mut seat: usize, doorbells: Doorbells<'_>, core: &mut Locked<'_>) {
        for left in (0..self.open.len()).rev() {
            self.next_seat = seat + 1;
            let has_stopped = self.read(seat, Extent::Needed, core);
            match (!has_stopped && left > 0).then(|| self.find_ready(doorbells)) {
                Some(Some(next)) => seat = next,
                _ => return,
            }
        }
    }

    /// Follows urgent news, which is a record in some ring or room in one of ours.
    #[inline(never)]
    fn read_all(&mut self, doorbells: Doorbells<'_>, core: &mut Locked<'_>) {
        doorbells.take_urgent_news();
        doorbells.find_active(0, |seat| self.is_ready(seat) && self.read(seat, Extent::All, core));
        core.relock();
        let mut port = core.port();
        let Parts { senders, peers, .. } = port.parts();
        senders.shared().check_room(peers);
    }

    /// Returns whether it stopped because no more was needed.
    fn read(&mut self, seat: usize, extent: Extent, core: &mut Locked<'_>) -> bool {
        let Some(inbox) = &mut self.inboxes[seat] else { return false };
        let outcome = inbox.read(extent, core);
        if inbox.has_loans() && !self.borrowing.contains(&seat) {
            self.borrowing.push(seat);
            core.port().parts().senders.shared().set_borrowing(true);
        }
        outcome.unwrap_or_else(|violation| self.handle_violation(seat, violation, core))
    }

    #[cold]
    fn handle_violation(&mut self, seat: usize, violation: Violation, core: &mut Locked<'_>) -> bool {
        self.end(seat, &violation.to_string(), core);
        false
    }

    fn end(&mut self, seat: usize, reason: &str, core: &mut Locked<'_>) {
        if let Some(inbox) = self.inboxes[seat].take() {
            self.open.retain(|&(other, _)| other != seat);
            core.relock();
            inbox.end(reason, &mut core.port());
        }
    }

    /// Takes one step with the loans of one lane.
    #[inline(never)]
    fn fetch(&mut self, core: &mut Locked<'_>) {
        let seat = self.borrowing.remove(0);
        if let Some(inbox) = &mut self.inboxes[seat] {
            inbox.fetch(core);
            self.borrowing.extend(inbox.has_loans().then_some(seat));
        }
        core.relock();
        core.port().parts().senders.shared().set_borrowing(!self.borrowing.is_empty());
    }

    /// Looks at every ring, marks those as active that have a record, and returns whether any has.
    fn mark_ready(&self, doorbells: Doorbells<'_>) -> bool {
        let ready = self.open.iter().filter(|&&(seat, _)| self.is_ready(seat));
        ready.map(|&(seat, _)| doorbells.mark_active(seat)).count() > 0
    }

    /// Stops polling the rings that have been idle since the last review.
    #[inline(never)]
    fn review(&mut self, doorbells: Doorbells<'_>) {
        self.polls = 0;
        let is_many = self.open.len() > FEW_LANES;
        for (seat, position) in &mut self.open {
            let inbox = self.inboxes[*seat].as_ref().expect("the seat is open");
            if std::mem::replace(position, inbox.position()) == inbox.position()
                && is_many
                && doorbells.is_active(*seat)
            {
                doorbells.mark_idle(*seat);
            }
            if inbox.has_record() && !doorbells.is_active(*seat) {
                doorbells.mark_active(*seat);
            }
        }
    }
}
