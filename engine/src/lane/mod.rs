//! The seam between the core and the ways of reaching a peer.
//!
//! A *lane* carries frames to and from one peer, in order, and the payloads that go with them. Delivering a frame may
//! transmit another on the same lane, so a lane has two halves that are never borrowed together. There are two kinds,
//! [`shared`] memory and [`tcp`]. Each type here joins the like parts of both, and the core uses nothing else of them. In
//! the other direction, a lane reports to the core through a [`Port`].
//!
//! | type | where it lives | what it does |
//! |---|---|---|
//! | [`Lane`] | in the peer's entry | One lane's sending half. |
//! | [`Senders`] | under the engine's lock | Decides when frames are written and who polls, and states each lane's limits. |
//! | [`Receivers`] | outside the lock | Polls all lanes at once, and delivers their frames. |
//! | [`Driver`] | on each progress thread | Opens lanes, and moves long payloads while no caller does. |

mod connector;
mod driver;
mod lease;
mod payload;
mod receivers;
mod senders;
mod shared;
mod tcp;

use ringway_protocol::{Rank, Violation};

pub(crate) use self::connector::ConnectorSetup;
pub(crate) use self::driver::{Driver, Order};
pub(crate) use self::payload::Payload;
pub(crate) use self::receivers::Receivers;
pub(crate) use self::senders::{Senders, Write};
pub(crate) use self::shared::{Neighbourhood, Sizes};
pub(crate) use self::tcp::{Gauge, Interrupter, ReceivingLane};
use crate::LaneKind;
use crate::core::Port;
use crate::peers::Peers;

/// A peer that follows the protocol runs out of things to ask while it does not read. It is allowed this many unread
/// answers beyond what it can be owed.
const SPARE_ANSWERS: u64 = 1 << 16;

/// The sending half of a peer's lane.
pub(crate) enum Lane {
    Shared(shared::Lane),
    Tcp(Box<tcp::Lane>),
}

/// Whether a frame may wait for others to be written with it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    Now,
    /// Its caller does not wait, and may post more at once.
    Burst,
    /// At once too, but it is the peer that has called for it.
    Answer,
}

/// What the leader is likely to do next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outlook {
    /// Its waits are short, and follow each other closely.
    pub(crate) is_brief: bool,
    /// The requests that are pending, besides the one that it waits for.
    pub(crate) pending_count: u64,
}

impl Lane {
    #[inline(always)]
    pub(crate) fn kind(&self) -> LaneKind {
        match self {
            Lane::Shared(_) => LaneKind::SharedMemory,
            Lane::Tcp(_) => LaneKind::Tcp,
        }
    }

    /// Whether the peer's host has yet to acknowledge a message whose send has succeeded.
    pub(crate) fn has_unacked_messages(&self) -> bool {
        matches!(self, Lane::Tcp(lane) if lane.has_unacked_messages())
    }

    /// Reads the network's counters later, with the lock free.
    pub(crate) fn gauge(&self) -> Gauge {
        if let Lane::Tcp(lane) = self { lane.gauge() } else { Gauge::default() }
    }

    /// The shared memory that it maps.
    pub(crate) fn mapped_bytes(&self) -> usize {
        if let Lane::Shared(lane) = self { lane.mapped_bytes() } else { 0 }
    }
}

impl Peers {
    #[inline]
    fn shared_lane(&mut self, peer: Rank) -> Option<&mut shared::Lane> {
        if let Lane::Shared(lane) = self.lane_mut(peer)? { Some(lane) } else { None }
    }

    #[inline]
    fn tcp_lane(&mut self, peer: Rank) -> Option<&mut tcp::Lane> {
        if let Lane::Tcp(lane) = self.lane_mut(peer)? { Some(lane) } else { None }
    }
}

impl Port<'_> {
    #[inline]
    fn tcp_lane(&mut self, peer: Rank) -> Option<&mut tcp::Lane> {
        self.parts().peers.tcp_lane(peer)
    }
}

/// Refuses a peer that keeps asking and never reads, since its answers would take memory without bound.
#[inline(always)]
fn check_unread_answers(peer: Rank, memory_budget_bytes: u64, port: &mut Port<'_>) -> Result<(), Violation> {
    let unread = match port.parts().peers.lane(peer) {
        Some(Lane::Shared(lane)) => lane.unread_answers(),
        Some(Lane::Tcp(lane)) => lane.unread_answers(),
        None => 0,
    };
    if unread > SPARE_ANSWERS && unread - SPARE_ANSWERS > port.answers_owed(peer, memory_budget_bytes) {
        return Err(Violation("it kept asking without reading the answers"));
    }
    Ok(())
}
