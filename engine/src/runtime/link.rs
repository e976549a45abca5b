//! Writing to control lanes: who writes, and when.
//!
//! A lane has one writer at a time, which takes its batch out of the state and writes with the lock free. The
//! first send of a burst is written at once. The rest wait for the next wait, a full batch or the alarm.
//! [`Burst`] says what counts as one.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::sync::Arc;

use ringway_protocol::{ENTRY_BYTES, Failure, Frame, Rank, Violation};
use ringway_transport::Socket;

use super::State;
use super::burst::Burst;
use super::dealer::BulkLanes;
use super::loss::LossWatch;
use super::outbox::Batch;
use super::requests::Pin;
use super::stall::explain_break;

/// A peer that follows the protocol runs out of things to ask while it does not read. What it can ask until then
/// grows with its credit and with the requests of both sides, and this many answers are allowed on top.
const SPARE_ANSWERS: u64 = 1 << 16;

/// The sending side of one control lane.
pub(super) struct Link {
    pub(super) socket: Arc<dyn Socket>,
    /// The batch being written, which is away while a thread writes it.
    front: Option<Batch>,
    back: Batch,
    schedule: Schedule,
    burst: Burst,
    pub(super) bulk: BulkLanes,
    hang_up: bool,
    /// Frames in `back` that the peer has called for while its socket was full.
    unread_answers: u64,
    losses: LossWatch,
    /// What has been written since the last write that finished a send.
    bytes_since_message: u64,
    /// What went wrong, if we ended the lane ourselves.
    pub(super) trouble: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Schedule {
    Idle,
    Deferred,
    Due,
    /// The socket is full, and the poller will say when it is not.
    Blocked,
}

/// Whether frames may wait for more of their burst.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    Now,
    Burst,
    /// At once too, but it is the peer that has called for them.
    Answer,
}

/// A write that its thread is to perform.
pub(super) struct Write {
    peer: Rank,
    socket: Arc<dyn Socket>,
    batch: Batch,
}

impl Link {
    /// Whether the peer's host has yet to acknowledge a message whose send has succeeded.
    pub(super) fn has_unacked_messages(&self) -> bool {
        self.socket.health().unacked_bytes > self.bytes_since_message
    }
}

impl Write {
    pub(super) fn perform(&mut self) -> io::Result<usize> {
        // SAFETY: the batch owns its bytes and pins its payloads.
        self.batch.with_regions(|regions| unsafe { self.socket.send(regions, false) })
    }
}

impl State {
    /// Adds a link whose first bytes are `greeting`.
    pub(super) fn open_link(&mut self, peer: Rank, socket: Arc<dyn Socket>, greeting: &[u8]) {
        self.note_link_opened(peer, &socket);
        let link = Link {
            socket,
            front: Some(Batch::default()),
            back: Batch::starting_with(greeting),
            schedule: Schedule::Due,
            burst: Burst::default(),
            bulk: BulkLanes::new(self.bulk_lanes),
            hang_up: false,
            unread_answers: 0,
            losses: LossWatch::default(),
            bytes_since_message: 0,
            trouble: None,
        };
        self.links.insert(peer, link);
        self.due.push(peer);
    }

    #[inline(always)]
    pub(super) fn transmit(&mut self, peer: Rank, frame: Frame, send: Option<Pin>, urgency: Urgency) {
        let id = send.as_ref().map(Pin::id);
        self.trace(move |trace| trace.frame_sent(peer, &{ frame }, id));
        let link = self.links.get_mut(&peer).expect("the endpoint only speaks over open links");
        link.back.push(&frame, send);
        let may_wait = urgency == Urgency::Burst && !link.burst.is_full(link.back.len_bytes());
        if !(may_wait && link.schedule == Schedule::Deferred) {
            self.schedule(peer, may_wait, urgency == Urgency::Answer || matches!(frame, Frame::Grant { .. }));
        }
    }

    /// Decides when a frame that has just been queued is written.
    fn schedule(&mut self, peer: Rank, may_wait: bool, is_answer: bool) {
        let link = self.links.get_mut(&peer).expect("it has the frame");
        match (link.schedule, link.burst.open_until(self.waits)) {
            (Schedule::Blocked, _) if is_answer => {
                link.unread_answers += 1;
                let requests = 4 * self.requests.capacity() + self.endpoint.sought_by(peer);
                let owed = self.memory_budget_bytes / ENTRY_BYTES + requests as u64;
                if link.unread_answers > owed + SPARE_ANSWERS {
                    self.sever(peer, Violation("it kept asking without reading the answers").to_string());
                }
                return;
            }
            (Schedule::Due | Schedule::Blocked, _) => return,
            (Schedule::Idle, Some(end)) if may_wait => {
                let now = self.network.now();
                if now < end {
                    link.schedule = Schedule::Deferred;
                    self.deferred.push(peer);
                    return self.lease.ensure_alarm(now, self.network.poller());
                }
            }
            _ => {}
        }
        link.schedule = Schedule::Due;
        self.due.push(peer);
    }

    /// A caller waits, or the alarm has gone off: makes all deferred frames due.
    #[inline]
    pub(crate) fn end_burst(&mut self) {
        self.waits += 1;
        while let Some(peer) = self.deferred.pop() {
            self.reschedule(peer, Schedule::Deferred);
        }
    }

    pub(super) fn handle_writable(&mut self, peer: Rank) {
        if let Some(link) = self.links.get(&peer).filter(|link| link.schedule == Schedule::Blocked) {
            self.network.poller().set_write_interest(&*link.socket, peer, false);
            self.reschedule(peer, Schedule::Blocked);
        }
    }

    pub(super) fn hang_up(&mut self, peer: Rank) {
        self.links.get_mut(&peer).expect("the endpoint hangs up on open links").hang_up = true;
        self.reschedule(peer, Schedule::Idle);
        self.reschedule(peer, Schedule::Deferred);
    }

    /// Ends a link that has trouble. The reader still takes what has arrived, and then reports the loss.
    pub(super) fn sever(&mut self, peer: Rank, trouble: String) {
        if let Some(link) = self.links.get_mut(&peer).filter(|link| link.trouble.is_none()) {
            link.trouble = Some(trouble);
            link.socket.shutdown(Shutdown::Both);
        }
    }

    /// Removes a link. Ending its socket makes the reader, and a thread that is writing, let go of it too.
    pub(super) fn close_link(&mut self, peer: Rank, failure: &Failure) {
        let Some(link) = self.links.remove(&peer) else { return };
        if link.hang_up {
            // The peer waits for the end of the stream. If that is lost the kernel sends it again, even after this
            // process has exited, which it never does for a reset.
            link.socket.shutdown(Shutdown::Both);
        } else {
            link.socket.reset();
        }
        for batch in link.front.into_iter().chain([link.back]) {
            self.fail_batch(batch, failure);
        }
    }

    /// Claims the next lane that is due and that no other thread is writing.
    pub(super) fn begin_write(&mut self) -> Option<Write> {
        while let Some(peer) = self.due.pop() {
            let Some(link) = self.links.get_mut(&peer).filter(|link| link.schedule == Schedule::Due) else {
                continue;
            };
            // A thread that is writing sees the schedule when it comes back.
            let Some(mut batch) = link.front.take_if(|_| link.trouble.is_none()) else { continue };
            if batch.len_bytes() == 0 {
                std::mem::swap(&mut batch, &mut link.back);
                link.unread_answers = 0;
            }
            if link.back.len_bytes() == 0 {
                link.schedule = Schedule::Idle;
            }
            if batch.len_bytes() > 0 {
                return Some(Write { peer, socket: link.socket.clone(), batch });
            }
            link.front = Some(batch);
            if link.hang_up {
                link.socket.shutdown(Shutdown::Write);
            }
        }
        None
    }

    pub(super) fn end_write(&mut self, Write { peer, mut batch, .. }: Write, result: io::Result<usize>) {
        self.trace(|trace| trace.read_clock());
        let written_bytes = *result.as_ref().unwrap_or(&0);
        let mut sends = 0;
        batch.advance(written_bytes, |pin| {
            sends += 1;
            self.requests.finish_send(pin, &mut self.chores);
        });
        let Some(link) = self.links.get_mut(&peer) else {
            return self.fail_batch(batch, &self.endpoint.failure_of(peer));
        };
        let unfinished = batch.len_bytes() > 0;
        link.front = Some(batch);
        let now = self.network.now();
        link.bytes_since_message =
            if sends > 0 { 0 } else { link.bytes_since_message + written_bytes as u64 };
        link.burst.handle_write(written_bytes, sends, now, self.waits);
        let lost = link.losses.handle_sent(&*link.socket, written_bytes, now);
        match result {
            Ok(_) if unfinished || link.hang_up || link.schedule == Schedule::Due => {
                link.schedule = Schedule::Due;
                self.due.push(peer);
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                link.schedule = Schedule::Blocked;
                self.network.poller().set_write_interest(&*link.socket, peer, true);
            }
            Err(error) => {
                let trouble = explain_break("connection", &*link.socket, &error);
                self.sever(peer, trouble);
            }
        }
        if lost {
            self.endpoint.handle_packet_loss(peer);
            self.apply_actions();
        }
    }

    fn reschedule(&mut self, peer: Rank, from: Schedule) {
        if let Some(link) = self.links.get_mut(&peer).filter(|link| link.schedule == from) {
            link.schedule = Schedule::Due;
            self.due.push(peer);
        }
    }

    fn fail_batch(&mut self, batch: Batch, failure: &Failure) {
        for pin in batch.into_pins() {
            self.finish_pinned(pin, Err(failure.clone()));
        }
    }
}
