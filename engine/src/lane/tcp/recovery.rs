//! The control connections that may have lost a packet, in the order in which they are due for a look.
//!
//! A write only moves its own timer. Its entry here keeps the earlier time, and is put right when that comes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use ringway_protocol::Rank;

use super::Lane;
use super::writer::WriteQueue;
use crate::peers::Peers;

/// Looks are system calls under the engine's lock, so one hold of it makes no more than this.
const MAX_LOOKS: usize = 32;

#[derive(Default)]
pub(super) struct Recovery {
    entries: BinaryHeap<Reverse<(Instant, Rank)>>,
    /// By rank: the time of the entry that counts. Any other for that rank is left over from a later time.
    listed: Vec<Option<Instant>>,
}

impl Recovery {
    /// No look is due before this.
    #[inline]
    pub(super) fn earliest(&self) -> Option<Instant> {
        self.entries.peek().map(|entry| entry.0.0)
    }

    #[inline]
    pub(super) fn list(&mut self, peer: Rank, due: Instant) {
        if self.listed.len() <= peer as usize {
            self.listed.resize(peer as usize + 1, None);
        }
        let listed = &mut self.listed[peer as usize];
        if listed.is_none_or(|listed| due < listed) {
            *listed = Some(due);
            self.entries.push(Reverse((due, peer)));
        }
    }

    /// Looks at the connections that are due, and queues their nudges.
    pub(super) fn look(&mut self, now: Instant, peers: &mut Peers, writes: &mut WriteQueue) {
        for _ in 0..MAX_LOOKS {
            let Some(lane) = self.first(peers).filter(|(due, _)| *due <= now).map(|(_, lane)| lane) else {
                return;
            };
            let peer = lane.peer();
            if lane.nudge_if_stalled(now, writes) {
                peers.traffic_mut(peer).count_nudge();
            }
        }
    }

    /// Drops the first connections if all their bytes are acknowledged already, which spares a timer and a wake-up.
    pub(super) fn glance(&mut self, peers: &mut Peers) {
        for _ in 0..MAX_LOOKS {
            if !self.first(peers).is_some_and(|(_, lane)| lane.writer().glance()) {
                return;
            }
        }
    }

    /// Brings the first entries up to date, and gives the connection that is due first.
    fn first<'a>(&mut self, peers: &'a mut Peers) -> Option<(Instant, &'a mut Lane)> {
        loop {
            let &Reverse((time, peer)) = self.entries.peek()?;
            let counts = self.listed[peer as usize] == Some(time);
            let due = peers.tcp_lane(peer).and_then(|lane| lane.next_look());
            if counts && due == Some(time) {
                return Some((time, peers.tcp_lane(peer)?));
            }
            self.entries.pop();
            if counts {
                self.listed[peer as usize] = None;
                due.into_iter().for_each(|due| self.list(peer, due));
            }
        }
    }
}
