//! Writing to control connections: who writes, and when.
//!
//! One thread at a time writes a connection. It takes a batch out from under the lock, and writes with the lock free.
//! The first send of a burst is written at once. The rest wait for the next wait, a full batch or the lease's alarm.
//! [`Burst`] says what counts as one.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Instant;

use ringway_protocol::{Frame, Rank};
use ringway_transport::{Network, Socket};

use super::batch::Batch;
use super::burst::Burst;
use super::loss::LossWatch;
use super::nudge::NudgeTimer;
use super::stall::explain_break;
use crate::lane::Urgency;
use crate::peers::Peers;
use crate::requests::{Pin, Requests};

/// The sending side of one control connection.
pub(super) struct Writer {
    peer: Rank,
    socket: Arc<dyn Socket>,
    /// The batch being written, which is away while a thread writes it.
    front: Option<Batch>,
    back: Batch,
    schedule: Schedule,
    burst: Burst,
    /// The connection is ended once both batches are written.
    hangs_up: bool,
    /// Frames in `back` that the peer has called for while its socket was full.
    unread_answers: u64,
    losses: LossWatch,
    nudges: NudgeTimer,
    /// The most pressing of the frames that are still to be written.
    stake: Stake,
    /// What has been written since the last write that finished a send.
    bytes_since_message: u64,
    /// What went wrong, if we ended the connection ourselves.
    trouble: Option<String>,
}

/// What the loss of a frame would hold up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stake {
    /// A heartbeat or a nudge. Watching those would wake an idle rank.
    Nothing,
    /// Credit that the peer will need later, or the end of one transfer while others may go on.
    Little,
    Awaited,
}

#[derive(Clone, Copy, PartialEq)]
enum Schedule {
    Idle,
    /// Its frames wait for the rest of their burst.
    Deferred,
    Due,
    /// The socket is full, and the poller will say when it is not.
    Blocked,
}

/// The connections that have something to write. A listed one may have been written since.
#[derive(Default)]
pub(super) struct WriteQueue {
    due: Vec<Rank>,
    deferred: Vec<Rank>,
    /// Counts the waits, each of which ends the bursts before it.
    waits: u64,
    /// A send has been posted without a wait since the last one.
    may_be_in_burst: bool,
}

/// A write that its thread is to perform.
pub(crate) struct Write {
    peer: Rank,
    socket: Arc<dyn Socket>,
    batch: Batch,
    result: io::Result<usize>,
}

impl WriteQueue {
    #[inline]
    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Claims the next connection that is due and that no other thread is writing.
    pub(super) fn begin_write(&mut self, peers: &mut Peers) -> Option<Write> {
        std::iter::from_fn(|| self.due.pop()).find_map(|peer| peers.tcp_lane(peer)?.writer().begin_write())
    }

    #[inline]
    pub(super) fn gathering_burst(&self) -> Option<u64> {
        (!self.deferred.is_empty()).then_some(self.waits)
    }

    /// Makes all deferred frames due.
    #[inline]
    pub(super) fn end_burst(&mut self, peers: &mut Peers) {
        (self.waits, self.may_be_in_burst) = (self.waits + 1, false);
        while let Some(peer) = self.deferred.pop() {
            peers
                .tcp_lane(peer)
                .into_iter()
                .for_each(|lane| lane.writer().reschedule(Schedule::Deferred, self));
        }
    }
}

impl Write {
    pub(crate) fn perform(&mut self) {
        // SAFETY: the batch owns its bytes and pins its payloads.
        self.result = self.batch.with_regions(|regions| unsafe { self.socket.send(regions, false) });
    }

    pub(super) fn peer(&self) -> Rank {
        self.peer
    }

    /// Lets the sends succeed that it has written, and gives their number.
    pub(super) fn finish_sends(&mut self, requests: &mut Requests) -> usize {
        let mut sends = 0;
        self.batch.advance(*self.result.as_ref().unwrap_or(&0), |pin| {
            sends += 1;
            requests.succeed_pinned(pin);
        });
        sends
    }

    /// The other sends, if the lane has ended meanwhile.
    pub(super) fn into_pins(self) -> impl Iterator<Item = Pin> {
        self.batch.into_pins()
    }
}

impl Writer {
    /// A connection whose first bytes are `greeting`.
    pub(super) fn new(
        peer: Rank,
        socket: Arc<dyn Socket>,
        greeting: &[u8],
        queue: &mut WriteQueue,
    ) -> Writer {
        queue.due.push(peer);
        Writer {
            peer,
            socket,
            front: Some(Batch::default()),
            back: Batch::starting_with(greeting),
            schedule: Schedule::Due,
            burst: Burst::default(),
            hangs_up: false,
            unread_answers: 0,
            losses: LossWatch::default(),
            nudges: NudgeTimer::new(),
            stake: Stake::Awaited,
            bytes_since_message: 0,
            trouble: None,
        }
    }

    pub(super) fn peer(&self) -> Rank {
        self.peer
    }

    pub(super) fn socket(&self) -> &Arc<dyn Socket> {
        &self.socket
    }

    pub(super) fn has_unacked_messages(&self) -> bool {
        self.socket.health().unacked_bytes > self.bytes_since_message
    }

    pub(super) fn unread_answers(&self) -> u64 {
        self.unread_answers
    }

    /// Queues a frame. If that begins to defer this connection's frames, it gives the time now.
    #[inline(always)]
    pub(super) fn transmit(
        &mut self,
        frame: &Frame,
        send: Option<Pin>,
        urgency: Urgency,
        queue: &mut WriteQueue,
        network: &dyn Network,
    ) -> Option<Instant> {
        self.back.push(frame, send);
        self.stake = self.stake.max(match frame {
            Frame::Ping | Frame::Pong => Stake::Nothing,
            Frame::Grant { .. } | Frame::Read { .. } | Frame::Confirm { .. } => Stake::Little,
            _ => Stake::Awaited,
        });
        queue.may_be_in_burst |= urgency == Urgency::Burst;
        let may_wait = urgency == Urgency::Burst && !self.burst.is_full(self.back.len_bytes());
        if may_wait && self.schedule == Schedule::Deferred {
            return None;
        }
        let is_answer = urgency == Urgency::Answer || matches!(frame, Frame::Grant { .. });
        self.schedule(may_wait, is_answer, queue, network)
    }

    /// When to call [`look`](Self::look).
    #[inline]
    pub(super) fn next_look(&self) -> Option<Instant> {
        self.nudges.due()
    }

    /// Returns whether that has ended its looks, because all its bytes are acknowledged.
    pub(super) fn glance(&mut self) -> bool {
        self.nudges.glance(&*self.socket)
    }

    /// Returns whether its last write calls for a nudge. `is_moving_chunks` says whether the peer's bulk lanes are.
    pub(super) fn look(&mut self, now: Instant, is_moving_chunks: impl FnOnce() -> bool) -> bool {
        !self.nudges.postpone(now, is_moving_chunks) && self.nudges.look(&*self.socket, now)
    }

    /// Queues a nudge, and returns true, unless something else is about to be written that serves as one.
    pub(super) fn nudge(&mut self, queue: &mut WriteQueue) -> bool {
        let nudges = self.schedule == Schedule::Idle && !self.hangs_up;
        if nudges {
            self.back.push(&Frame::Nudge, None);
            self.make_due(queue);
        }
        nudges
    }

    pub(super) fn handle_writable(&mut self, queue: &mut WriteQueue, network: &dyn Network) {
        if self.schedule == Schedule::Blocked {
            network.poller().set_write_interest(&*self.socket, self.peer, false);
            self.reschedule(Schedule::Blocked, queue);
        }
    }

    pub(super) fn hang_up(&mut self, queue: &mut WriteQueue) {
        self.hangs_up = true;
        self.reschedule(Schedule::Idle, queue);
        self.reschedule(Schedule::Deferred, queue);
    }

    /// Ends a connection that has trouble. The reader still takes what has arrived, and then reports the loss.
    pub(super) fn sever(&mut self, trouble: String) {
        if self.trouble.is_none() {
            self.trouble = Some(trouble);
            self.socket.shutdown(Shutdown::Both);
        }
    }

    pub(super) fn take_trouble(&mut self) -> Option<String> {
        self.trouble.take()
    }

    /// Gives the sends that will never be written. Ending the socket makes the reader, and a thread that is writing, let
    /// go of it too.
    pub(super) fn close(self) -> impl Iterator<Item = Pin> {
        if self.hangs_up {
            // The peer waits for the end of the stream. If that is lost the kernel sends it again, even after this
            // process has exited, which it never does for a reset.
            self.socket.shutdown(Shutdown::Both);
        } else {
            self.socket.reset();
        }
        self.front.into_iter().chain([self.back]).flat_map(Batch::into_pins)
    }

    /// Takes back a write that has finished so many sends, and returns whether packets have been lost lately.
    pub(super) fn end_write(
        &mut self,
        Write { batch, result, .. }: Write,
        sends: usize,
        now: Instant,
        queue: &mut WriteQueue,
        network: &dyn Network,
    ) -> bool {
        let (written_bytes, is_unfinished) = (*result.as_ref().unwrap_or(&0), batch.len_bytes() > 0);
        self.front = Some(batch);
        self.bytes_since_message =
            if sends > 0 { 0 } else { self.bytes_since_message + written_bytes as u64 };
        self.burst.handle_write(written_bytes, sends, queue.waits, queue.may_be_in_burst, now);
        if self.stake > Stake::Nothing && written_bytes > 0 {
            self.nudges.handle_write(now, self.stake == Stake::Awaited);
            if !is_unfinished && self.back.len_bytes() == 0 {
                self.stake = Stake::Nothing;
            }
        }
        match result {
            Ok(_) if is_unfinished || self.hangs_up || self.schedule == Schedule::Due => self.make_due(queue),
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.schedule = Schedule::Blocked;
                network.poller().set_write_interest(&*self.socket, self.peer, true);
            }
            Err(error) => self.sever(explain_break("connection", &*self.socket, &error)),
        }
        self.losses.handle_sent(&*self.socket, written_bytes, now)
    }

    /// Decides when a frame that has just been queued is written.
    fn schedule(
        &mut self,
        may_wait: bool,
        is_answer: bool,
        queue: &mut WriteQueue,
        network: &dyn Network,
    ) -> Option<Instant> {
        match (self.schedule, self.burst.open_until(queue.waits)) {
            (Schedule::Blocked, _) => self.unread_answers += u64::from(is_answer),
            (Schedule::Due, _) => {}
            (Schedule::Idle, Some(end)) if may_wait => {
                let now = network.now();
                if now < end {
                    self.schedule = Schedule::Deferred;
                    queue.deferred.push(self.peer);
                    return Some(now);
                }
                self.make_due(queue);
            }
            _ => self.make_due(queue),
        }
        None
    }

    fn begin_write(&mut self) -> Option<Write> {
        // A thread that is writing sees the schedule when it comes back.
        let mut batch = self.front.take_if(|_| self.schedule == Schedule::Due && self.trouble.is_none())?;
        if batch.len_bytes() == 0 {
            std::mem::swap(&mut batch, &mut self.back);
            self.unread_answers = 0;
        }
        if self.back.len_bytes() == 0 {
            self.schedule = Schedule::Idle;
        }
        if batch.len_bytes() > 0 {
            return Some(Write { peer: self.peer, socket: self.socket.clone(), batch, result: Ok(0) });
        }
        self.front = Some(batch);
        if self.hangs_up {
            self.socket.shutdown(Shutdown::Write);
        }
        None
    }

    fn reschedule(&mut self, from: Schedule, queue: &mut WriteQueue) {
        if self.schedule == from {
            self.make_due(queue);
        }
    }

    fn make_due(&mut self, queue: &mut WriteQueue) {
        self.schedule = Schedule::Due;
        queue.due.push(self.peer);
    }
}
