//! The lanes' side of the core: each call goes to the kind of lane that it concerns, or to both.

use std::sync::Arc;
use std::time::Instant;

use ringway_protocol::{Failure, Frame, LaneLimits, Rank, Turn};
use ringway_transport::{Network, Region};

use super::lease::Lease;
use super::shared::Leader;
use super::{Lane, Neighbourhood, Order, Outlook, Urgency, shared, tcp};
use crate::core::{Parts, Port};
use crate::peers::Peers;
use crate::progress::{FIRST_THREAD, Work};
use crate::requests::{Pin, Requests};
use crate::tuning::Tuning;

pub(crate) struct Senders {
    /// There are none on a rank that has no neighbours.
    shared: Option<shared::Senders>,
    tcp: tcp::Senders,
    lease: Lease,
    network: Arc<dyn Network>,
    eager_limit_bytes: u64,
}

/// A system call or a long copy, for a thread to make with the lock free.
pub(crate) enum Write {
    Shared(shared::Write),
    Tcp(tcp::Write),
}

/// Frames and chunks.
impl Senders {
    pub(crate) fn new(
        tuning: &Tuning,
        network: Arc<dyn Network>,
        neighbourhood: Option<Arc<Neighbourhood>>,
    ) -> Senders {
        Senders {
            shared: neighbourhood.map(|neighbourhood| shared::Senders::new(tuning, neighbourhood)),
            tcp: tcp::Senders::new(tuning, network.clone()),
            lease: Lease::default(),
            network,
            eager_limit_bytes: tuning.eager_limit_bytes,
        }
    }

    /// What a peer's lane allows just now. The peer may have none yet.
    #[inline(always)]
    pub(crate) fn limits(&self, lane: Option<&Lane>) -> LaneLimits {
        match (lane, &self.shared) {
            (Some(Lane::Shared(_)), Some(shared)) => shared.limits(),
            (Some(Lane::Tcp(lane)), _) => self.tcp.limits(Some(&**lane), self.lease.is_with_caller()),
            _ => self.tcp.limits(None, false),
        }
    }

    /// Starts to open a lane. That ends in [`Port::handle_connected`] or [`Port::handle_dial_failed`].
    pub(crate) fn connect(&mut self, peer: Rank, work: &mut Work) {
        work.order(FIRST_THREAD, Order::DialControl(peer));
    }

    /// Whether the limits of any lane may make a peer wait for its turn.
    #[inline(always)]
    pub(crate) fn may_pace_receives(&self) -> bool {
        self.tcp.is_pacing()
    }

    /// Sends a frame and its payload now, if that takes no system call and little time. Returns whether it has.
    ///
    /// # Safety
    /// The payload must be readable.
    #[inline(always)]
    pub(crate) unsafe fn write_at_once(&mut self, lane: &mut Lane, frame: &Frame, payload: Region) -> bool {
        let Lane::Shared(lane) = lane else { return false };
        // SAFETY: the caller vouches for it.
        unsafe { self.shared().write_at_once(lane, frame, payload) }
    }

    /// Queues a frame that could not be. If it is a send's last, its payload comes from the pin, and the send succeeds once
    /// both have left.
    #[inline(always)]
    pub(crate) fn queue(&mut self, lane: &mut Lane, frame: &Frame, send: Option<Pin>, urgency: Urgency) {
        match lane {
            Lane::Shared(lane) => self.shared().queue(lane, *frame, send, urgency),
            Lane::Tcp(lane) => {
                if let Some(now) = self.tcp.transmit(lane, frame, send, urgency) {
                    self.lease.ensure_alarm(now, self.network.poller());
                }
            }
        }
    }

    /// [`Port::poll_chunk`] has chunks for this lane. Returns whether only progress threads can move them.
    pub(crate) fn send_chunks(&mut self, lane: &mut Lane, work: &mut Work) -> bool {
        match lane {
            Lane::Shared(lane) => self.shared().send_chunks(lane),
            Lane::Tcp(lane) => self.tcp.send_chunks(lane, work),
        }
        matches!(lane, Lane::Tcp(_))
    }

    /// Ends the lane once all that is queued has left.
    pub(crate) fn hang_up(&mut self, lane: &mut Lane) {
        match lane {
            Lane::Shared(lane) => lane.hang_up(),
            Lane::Tcp(lane) => self.tcp.hang_up(lane),
        }
    }

    /// Drops all that it has for a peer now, and fails the sends that were still queued.
    pub(crate) fn disconnect(
        &mut self,
        peer: Rank,
        lane: Option<Lane>,
        failure: &Failure,
        requests: &mut Requests,
        work: &mut Work,
    ) {
        match lane {
            Some(Lane::Shared(lane)) => shared::Senders::disconnect(lane, failure, requests),
            Some(Lane::Tcp(lane)) => lane.close().for_each(|pin| requests.fail_pinned(pin, failure.clone())),
            None => {}
        }
        work.order_all(|| Order::Disconnect(peer));
    }

    /// A sender that the lane's limits make wait would like to send so many bytes. See [`Port::give_turn`].
    pub(crate) fn await_turn(&mut self, turn: Turn, len_bytes: u64, work: &mut Work) {
        self.tcp.pacing().await_turn(turn, len_bytes, work);
    }

    /// The bytes of that turn have come, if it was given.
    pub(crate) fn end_turn(&mut self, turn: Turn) {
        self.tcp.pacing().end_turn(turn);
    }

    /// The other end of the lane has called [`Port::tell_lane`].
    pub(crate) fn handle_word(&mut self, lane: &mut Lane, word: u8) {
        if let Lane::Tcp(lane) = lane {
            self.tcp.pacing().handle_word(lane, word);
        }
    }

    /// Whether the calls above have left something that needs the endpoint.
    #[inline(always)]
    pub(crate) fn has_follow_up(&self) -> bool {
        self.tcp.has_follow_up()
    }

    /// Does that, before the lock is given up.
    pub(crate) fn follow_up(port: &mut Port<'_>) {
        tcp::Senders::follow_up(port);
    }

    #[inline(always)]
    pub(super) fn shared(&mut self) -> &mut shared::Senders {
        self.shared.as_mut().expect("this rank has neighbours")
    }

    #[inline]
    pub(super) fn tcp(&mut self) -> &mut tcp::Senders {
        &mut self.tcp
    }
}

/// Writing.
impl Senders {
    /// Whether [`begin_write`](Self::begin_write) may have anything.
    #[inline(always)]
    pub(crate) fn has_writes(&self) -> bool {
        self.tcp.has_writes() || self.shared.as_ref().is_some_and(shared::Senders::has_writes)
    }

    /// The network comes first, since its bytes have further to go.
    #[inline]
    pub(crate) fn begin_write(&mut self, peers: &mut Peers) -> Option<Write> {
        let over_tcp = self.tcp.begin_write(peers).map(Write::Tcp);
        over_tcp.or_else(|| self.shared.as_mut()?.begin_write(peers).map(Write::Shared))
    }

    /// Takes it back, once it has been performed.
    #[inline]
    pub(crate) fn end_write(port: &mut Port<'_>, write: Write) {
        match write {
            Write::Shared(write) => shared::Senders::end_write(port, write),
            Write::Tcp(write) => {
                let now = port.parts().senders.network.now();
                if let Some(due) = tcp::Senders::end_write(port, write, now) {
                    let Senders { lease, network, .. } = port.parts().senders;
                    lease.ensure_alarm_near(due, now, network.poller());
                }
            }
        }
    }

    /// Follows a read from the control connection of a lane that loses packets.
    #[cold]
    pub(super) fn handle_lossy_read(&mut self, lane: &mut tcp::Lane, is_in_payload: bool) {
        let now = self.network.now();
        if let Some(due) = self.tcp.handle_read(lane, is_in_payload.then_some(now)) {
            self.lease.ensure_alarm_near(due, now, self.network.poller());
        }
    }

    /// A number that stands for the current burst, if frames are waiting for the rest of one.
    #[inline]
    pub(crate) fn gathering_burst(&self) -> Option<u64> {
        self.tcp.gathering_burst()
    }

    /// Frames that were waiting for the rest of their burst must leave.
    #[inline]
    pub(crate) fn end_burst(&mut self, peers: &mut Peers) {
        self.tcp.end_burst(peers);
    }

    /// Whether a thread that polls has copies to make, and so should not wait for news.
    #[inline(always)]
    pub(crate) fn has_transfers(&self) -> bool {
        self.shared.as_ref().is_some_and(shared::Senders::has_transfers)
    }

    /// A thread is about to poll. It nudges the connections that have stalled, so a caller that spins needs no alarm for that.
    #[inline]
    pub(crate) fn nudge_stalled(&mut self, now: Instant, peers: &mut Peers) {
        self.tcp.nudge_stalled(now, peers);
    }

    /// The leader is about to sleep.
    pub(crate) fn prepare_for_sleep(&mut self, now: Instant, peers: &mut Peers) {
        // A neighbour's stray write may have wiped out the news that a ring has room again.
        self.shared.iter_mut().for_each(|shared| shared.check_room(peers));
        self.lease.sleep(self.tcp.next_needed_look(peers), now, self.network.poller());
    }

    /// A thread is about to poll, and makes its share of those copies as it gives up the lock.
    pub(crate) fn advance_transfers(port: &mut Port<'_>) {
        shared::Senders::cut_chunks(port);
    }
}

/// Who polls.
impl Senders {
    /// A caller polls the lanes for one more round, so no progress thread need wake for them. Its burst has been ended.
    /// If it `sleeps`, [`prepare_for_sleep`](Self::prepare_for_sleep) must follow.
    #[inline]
    pub(crate) fn lead(&mut self, now: Instant, outlook: Outlook, sleeps: bool) {
        self.lease.take(outlook, self.network.poller());
        if !sleeps {
            self.lease.poll(self.tcp.next_look(), now, self.network.poller());
        }
        self.set_leader(if sleeps { Leader::Asleep } else { Leader::Polling });
    }

    /// It has stopped. If it is expected back soon, the lanes may go unpolled for a moment.
    #[inline(always)]
    pub(crate) fn stop_leading(&mut self, outlook: Outlook) {
        self.lease.leave(outlook, &*self.network);
        self.set_leader(Leader::Absent);
    }

    /// Unless a caller leads, has the progress thread poll the lanes from now on.
    pub(crate) fn hand_over(&mut self) {
        self.lease.end_lingering(self.network.poller());
    }

    /// Whether it is for the progress thread to poll them.
    pub(crate) fn is_handed_over(&self) -> bool {
        self.lease.is_with_thread()
    }

    /// A caller has posted a request with a buffer of this length, and may now compute for an hour.
    #[inline]
    pub(crate) fn handle_left_pending(&mut self, len_bytes: usize) {
        self.lease.note_pending(&*self.network);
        // A large transfer starts with frames that must not wait for the alarm.
        if len_bytes as u64 > self.eager_limit_bytes {
            self.hand_over();
        }
    }

    /// Comes before the lock is given up for more than a moment: sees to it that some thread will attend to the shared
    /// lanes, if they need that. Eager messages may lie in their rings unless something `awaits_eager`.
    #[inline(always)]
    pub(crate) fn ensure_attention(&mut self, awaits_eager: impl FnOnce() -> bool, work: &mut Work) {
        if self.shared.as_ref().is_some_and(|shared| shared.needs_thread(awaits_eager)) {
            self.call_thread(work);
        }
    }

    #[inline(always)]
    pub(super) fn set_leader(&mut self, leader: Leader) {
        self.shared.iter_mut().for_each(|shared| shared.set_leader(leader));
    }

    /// The first TCP lane, or another, has opened.
    pub(super) fn handle_tcp_opened(&mut self) {
        self.lease.add_connection(self.network.poller());
    }

    /// For the first progress thread: does what the lease's alarm is for if that has gone off, and says whether it has.
    pub(super) fn handle_wake(port: &mut Port<'_>) -> bool {
        let Parts { senders, peers, .. } = port.parts();
        let now = senders.network.now();
        let has_gone_off = senders.lease.handle_wake(now, senders.network.poller());
        if has_gone_off {
            senders.end_burst(peers);
            senders.tcp.nudge_stalled(now, peers);
            senders.lease.rearm(senders.tcp.next_needed_look(peers), now, senders.network.poller());
        }
        has_gone_off
    }

    #[inline(never)]
    fn call_thread(&mut self, work: &mut Work) {
        if !self.lease.bound_lingering(&*self.network) {
            self.shared().call_thread();
            work.order(FIRST_THREAD, Order::PollShared);
        }
    }
}

impl Write {
    #[inline]
    pub(crate) fn perform(&mut self) {
        match self {
            Write::Shared(write) => write.perform(),
            Write::Tcp(write) => write.perform(),
        }
    }
}
