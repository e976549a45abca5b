//! The sending half of one peer's TCP lane.

use std::sync::Arc;
use std::time::Instant;

use ringway_protocol::Rank;
use ringway_transport::{Health, Socket};

use super::bulk_plan::BulkPlan;
use super::silence::SilenceTimer;
use super::writer::{WriteQueue, Writer};
use crate::requests::Pin;

pub(crate) struct Lane {
    writer: Writer,
    bulk: BulkPlan,
    /// The peer makes long eager messages wait for a turn.
    is_paced: bool,
    /// There is one once the peer has reported a loss.
    silence: Option<SilenceTimer>,
}

/// The connections that we send on, the control connection first.
#[derive(Default)]
pub(crate) struct Gauge(Vec<Arc<dyn Socket>>);

impl Lane {
    pub(super) fn new(writer: Writer, bulk_lanes: usize) -> Lane {
        Lane { bulk: BulkPlan::new(writer.peer(), bulk_lanes), writer, is_paced: false, silence: None }
    }

    pub(super) fn peer(&self) -> Rank {
        self.writer.peer()
    }

    #[inline]
    pub(super) fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// Whether the peer has ever reported that packets of its long messages were lost.
    #[inline]
    pub(super) fn is_lossy(&self) -> bool {
        self.silence.is_some()
    }

    pub(super) fn mark_lossy(&mut self) {
        self.silence.get_or_insert_with(SilenceTimer::new);
    }

    /// Follows a read of the control connection, as [`SilenceTimer::handle_read`] does.
    pub(super) fn handle_read(&mut self, now: Option<Instant>) {
        self.silence.iter_mut().for_each(|silence| silence.handle_read(now));
    }

    /// When to call [`nudge_if_stalled`](Self::nudge_if_stalled).
    #[inline]
    pub(super) fn next_look(&self) -> Option<Instant> {
        self.writer.next_look().into_iter().chain(self.silence.as_ref().and_then(SilenceTimer::due)).min()
    }

    /// Returns whether it has queued a nudge on the control connection.
    pub(super) fn nudge_if_stalled(&mut self, now: Instant, queue: &mut WriteQueue) -> bool {
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        let silence = self.silence.as_mut().filter(|silence| is_due(silence.due()));
        let is_silent = silence.is_some_and(|silence| silence.look(&**self.writer.socket(), now));
        let is_stalled =
            is_due(self.writer.next_look()) && self.writer.look(now, || self.bulk.is_moving_chunks());
        (is_silent || is_stalled) && self.writer.nudge(queue)
    }

    /// Ends it now, and gives the sends that will never be written.
    pub(crate) fn close(self) -> impl Iterator<Item = Pin> {
        self.writer.close()
    }

    #[inline]
    pub(crate) fn unread_answers(&self) -> u64 {
        self.writer.unread_answers()
    }

    pub(in crate::lane) fn bulk(&mut self) -> &mut BulkPlan {
        &mut self.bulk
    }

    #[inline]
    pub(super) fn is_paced(&self) -> bool {
        self.is_paced
    }

    pub(super) fn set_paced(&mut self, is_paced: bool) {
        self.is_paced = is_paced;
    }

    pub(crate) fn has_unacked_messages(&self) -> bool {
        self.writer.has_unacked_messages() || self.bulk.has_unacked_chunks()
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge([self.writer.socket().clone()].into_iter().chain(self.bulk.sockets()).collect())
    }
}

impl Gauge {
    /// The address at the other end of the control connection.
    pub(crate) fn remote(&self) -> Option<std::net::IpAddr> {
        self.0.first().map(|socket| socket.remote())
    }

    /// The control connection's counters, with the retransmissions of them all.
    pub(crate) fn read(&self) -> Health {
        let mut all = self.0.iter().map(|socket| socket.health());
        let mut health = all.next().unwrap_or_default();
        for other in all {
            health.retransmits += other.retransmits;
            health.needless_retransmits += other.needless_retransmits;
        }
        health
    }
}
