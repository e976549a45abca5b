//! The sending half of one peer's TCP lane.

use std::sync::Arc;

use ringway_protocol::Rank;
use ringway_transport::{Health, Socket};

use super::bulk_plan::BulkPlan;
use super::writer::Writer;
use crate::requests::Pin;

pub(crate) struct Lane {
    writer: Writer,
    bulk: BulkPlan,
    /// The peer makes long eager messages wait for a turn.
    is_paced: bool,
}

/// The connections that we send on, the control connection first.
#[derive(Default)]
pub(crate) struct Gauge(Vec<Arc<dyn Socket>>);

impl Lane {
    pub(super) fn new(writer: Writer, bulk_lanes: usize) -> Lane {
        Lane { bulk: BulkPlan::new(writer.peer(), bulk_lanes), writer, is_paced: false }
    }

    pub(super) fn peer(&self) -> Rank {
        self.writer.peer()
    }

    #[inline]
    pub(super) fn writer(&mut self) -> &mut Writer {
        &mut self.writer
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
        self.writer.has_unacked_messages()
            || self.bulk.sockets().any(|socket| socket.health().unacked_bytes > 0)
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge([self.writer.socket().clone()].into_iter().chain(self.bulk.sockets()).collect())
    }
}

impl Gauge {
    /// The control connection's counters, with the retransmissions of them all.
    pub(crate) fn read(&self) -> Health {
        let mut all = self.0.iter().map(|socket| socket.health());
        let mut health = all.next().unwrap_or_default();
        health.retransmits += all.map(|other| other.retransmits).sum::<u64>();
        health
    }
}
