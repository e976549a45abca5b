//! Joins the [`Pacer`] to the endpoint, and to the pacers of other ranks.
//!
//! A receiver paces only after loss, since a bound that is small enough for any switch would slow every fast network.

use ringway_protocol::{Rank, Turn};

use super::Lane;
use super::pacer::Pacer;
use crate::core::{Parts, Port};
use crate::lane::Order;
use crate::progress::{FIRST_THREAD, Work};

/// The words between the two ends of a lane. Packets of the sender's long messages have been lost on their way.
const CONGESTED: u8 = 0;
/// From now on, or no longer, a long eager message must first ask for its turn.
const PACING_ON: u8 = 1;
const PACING_OFF: u8 = 2;

#[derive(Default)]
pub(in crate::lane) struct Pacing {
    pacer: Pacer,
    /// What peers were last told.
    was_on: bool,
    /// There may be turns to give, or news to tell.
    has_changed: bool,
}

impl Pacing {
    #[inline]
    pub(in crate::lane) fn is_on(&self) -> bool {
        self.pacer.is_on()
    }

    #[inline]
    pub(in crate::lane) fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub(in crate::lane) fn await_turn(&mut self, turn: Turn, len_bytes: u64, work: &mut Work) {
        if self.pacer.claim(turn, len_bytes) {
            work.order(FIRST_THREAD, Order::StartPaceTicks);
        }
        self.has_changed = true;
    }

    pub(in crate::lane) fn end_turn(&mut self, turn: Turn) {
        self.has_changed |= self.pacer.end_turn(turn);
    }

    pub(in crate::lane) fn handle_word(&mut self, lane: &mut Lane, word: u8) {
        if word == CONGESTED {
            lane.mark_lossy();
            self.pacer.handle_loss(lane.peer());
            self.has_changed = true;
        } else {
            lane.set_paced(word == PACING_ON);
        }
    }

    /// Returns whether more ticks are needed.
    pub(in crate::lane) fn handle_tick(&mut self) -> bool {
        self.has_changed = true;
        self.pacer.handle_tick()
    }
}

/// Tells a peer that packets of our long messages to it have been lost.
pub(in crate::lane) fn report_loss(port: &mut Port<'_>, peer: Rank) {
    port.tell_lane(peer, CONGESTED);
}

pub(in crate::lane) fn handle_connected(port: &mut Port<'_>, peer: Rank) {
    if port.parts().senders.tcp().pacing().was_on {
        port.tell_lane(peer, PACING_ON);
    }
}

/// Tells every peer if pacing has begun or ended, and lets those send whose turn it is.
pub(in crate::lane) fn give_turns(port: &mut Port<'_>) {
    let Parts { senders, peers, .. } = port.parts();
    let pacing = senders.tcp().pacing();
    let is_on = pacing.is_on();
    pacing.has_changed = false;
    if std::mem::replace(&mut pacing.was_on, is_on) != is_on {
        let over_tcp = |&peer: &Rank| matches!(peers.lane(peer), Some(crate::lane::Lane::Tcp(_)));
        for peer in peers.ranks().filter(over_tcp).collect::<Vec<_>>() {
            port.tell_lane(peer, if is_on { PACING_ON } else { PACING_OFF });
        }
    }
    while let Some((turn, len_bytes)) = port.parts().senders.tcp().pacing().pacer.poll_turn() {
        if !port.give_turn(turn, len_bytes) {
            port.parts().senders.tcp().pacing().pacer.end_turn(turn);
        }
    }
}
