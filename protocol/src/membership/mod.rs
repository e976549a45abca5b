//! Ranks coming and going: which lanes are admitted, what a failed dial or a broken lane means, and closing.
//!
//! A closing rank sends `Closing` at once, which fails whatever needs more from it: the peer's unmatched sends, and
//! the peer's receives that none of its remaining messages fits. So nobody waits for a rank that waits to close. It
//! then leaves the [ring of watches](ring), and says `Closed` on each lane once nothing is on its way there.

mod closes;
mod links;
mod ring;

use std::sync::Arc;

pub(crate) use self::links::Links;
use self::ring::Ring;
use crate::peers::{CloseProgress, Exit, Peers};
use crate::{Failure, Frame, Rank, Sink, Violation};

/// What to do with a lane that a peer has opened to us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Use it, and drop any dial of our own.
    Accept,
    /// Both dialled, and ours wins.
    Crossed,
    /// That rank is gone as far as we are concerned, or we are.
    Refuse,
}

/// Why a lane could not be opened.
#[derive(Clone, Debug)]
pub enum DialFailure {
    /// Nothing there would talk to us. The rank has exited, perhaps properly.
    Refused(Arc<str>),
    /// There was no answer within `peer_timeout`.
    TimedOut(Arc<str>),
    /// Either side lacks a resource, such as descriptors. It may work later.
    Exhausted(Arc<str>),
}

pub(crate) struct Membership {
    ring: Ring,
    is_closing: bool,
}

impl Membership {
    pub(crate) fn new(rank: Rank, size: u32) -> Membership {
        Membership { ring: Ring::new(rank, size), is_closing: false }
    }

    #[inline(always)]
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// Whether this rank has closed, and no lane is left.
    pub(crate) fn is_finished(&self, peers: &Peers) -> bool {
        self.is_closing && peers.all_linked().next().is_none()
    }

    /// The previous rank and the next.
    pub(crate) fn neighbours(&self) -> [Rank; 2] {
        self.ring.neighbours()
    }

    /// The ranks that are known to be lost, in the order in which that became known.
    pub(crate) fn lost(&self) -> &[Rank] {
        self.ring.lost()
    }

    pub(crate) fn admit(&self, peer: Rank, peers: &Peers) -> Admission {
        let is_other_rank = peer < peers.size() && peer != peers.own_rank();
        if !is_other_rank
            || peers.exit(peer).is_some()
            || self.is_finished(peers)
            || self.ring.is_unexplained(peer)
        {
            Admission::Refuse
        } else if peers.is_idle(peer) || (peer < peers.own_rank() && peers.is_dialing(peer)) {
            Admission::Accept
        } else {
            Admission::Crossed
        }
    }

    pub(crate) fn handle_connected(&mut self, peer: Rank, links: &mut Links<'_, impl Sink>) {
        links.open(peer);
        self.ring.handle_connected(peer, links);
        if self.is_closing {
            links.say_closing(peer);
            self.ring.handle_connected_while_closing(peer, links);
            self.advance_close(peer, links);
        } else {
            links.grant_first_credit(peer);
        }
    }

    pub(crate) fn handle_dial_failed(
        &mut self,
        peer: Rank,
        failure: DialFailure,
        links: &mut Links<'_, impl Sink>,
    ) {
        let is_dialing = links.peers().is_dialing(peer);
        match failure {
            _ if self.ring.is_unexplained(peer) => {}
            DialFailure::Refused(_) | DialFailure::TimedOut(_) if !is_dialing => {}
            DialFailure::Refused(reason) => self.ring.handle_refusal(peer, reason, links),
            DialFailure::TimedOut(reason) => self.ring.handle_timeout(peer, reason, links),
            DialFailure::Exhausted(reason) if is_dialing => {
                self.ring.abandon_dial(peer, &Failure::NoLane(peer, reason), links);
                self.ring.do_without_answer(peer, links);
            }
            DialFailure::Exhausted(reason) => links.notify_groups(peer, &Failure::NoLane(peer, reason)),
        }
    }

    pub(crate) fn handle_broken(&mut self, rank: Rank, reason: &str, links: &mut Links<'_, impl Sink>) {
        if let Some(peer) = links.peers().linked(rank) {
            let exit = if peer.has_closed_properly() { Exit::Closed } else { Exit::Lost(reason.into()) };
            self.ring.handle_exit(rank, exit, links);
        }
    }

    /// Handles a frame about the peer's close, or about other ranks.
    pub(crate) fn handle_frame(
        &mut self,
        peer: Rank,
        frame: Frame,
        links: &mut Links<'_, impl Sink>,
    ) -> Result<(), Violation> {
        match frame {
            Frame::Lost { rank } | Frame::HandedOver { rank } | Frame::HaveClosed { last: rank, .. }
                if rank >= links.peers().size() =>
            {
                return Err(Violation("it named a rank outside the job"));
            }
            Frame::Closing => links.handle_close_progress(peer, CloseProgress::Closing),
            Frame::HandedOver { rank } => self.ring.handle_handed_over(peer, rank, links),
            Frame::Closed => {
                links.handle_close_progress(peer, CloseProgress::Closed);
                self.ring.pass_over(peer, links);
            }
            Frame::Lost { rank } => self.ring.handle_lost(peer, rank, links),
            Frame::HaveClosed { first, last } => self.ring.handle_have_closed(first..=last, links),
            Frame::Inquire => self.ring.handle_inquire(peer, links),
            Frame::Informed => self.ring.handle_informed(peer, links),
            _ => unreachable!("{frame:?} is not about membership"),
        }
        Ok(())
    }

    /// Dials the watched rank again, if that failed for lack of a resource.
    pub(crate) fn handle_tick(&mut self, links: &mut Links<'_, impl Sink>) {
        self.ring.advance_watch(links);
    }

    pub(crate) fn close(&mut self, links: &mut Links<'_, impl Sink>) {
        if !std::mem::replace(&mut self.is_closing, true) {
            let dials = links.close();
            self.ring.leave(dials, links);
        }
    }

    pub(crate) fn abort(&mut self, links: &mut Links<'_, impl Sink>) {
        self.ring.abort();
        links.abort();
        self.close(links);
    }

    pub(crate) fn give_up_handover(&mut self, links: &mut Links<'_, impl Sink>) {
        self.ring.give_up_handover(links);
    }

    /// Must follow whatever may have ended the last transfer to or from a peer.
    pub(crate) fn advance_close(&mut self, peer: Rank, links: &mut Links<'_, impl Sink>) {
        links.advance_close(peer, self.ring.has_left());
    }
}
