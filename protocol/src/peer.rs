//! What an endpoint knows of each other rank.

use std::sync::Arc;

use crate::action::Sink;
use crate::backlog::Backlog;
use crate::incoming::Incoming;
use crate::outgoing::Outgoing;
use crate::{Class, Failure, Frame, Rank, Reach};

/// Small, because there is one for every rank of the job.
#[derive(Default)]
pub(crate) enum Standing {
    #[default]
    Untouched,
    Active(Box<Peer>),
    Gone(Exit),
}

/// How a rank went away.
#[derive(Clone)]
pub(crate) enum Exit {
    Closed,
    /// A dial of ours failed, and nobody else need know: it may be running.
    Unreachable(Arc<str>),
    Lost(Arc<str>),
}

/// A rank to which a control lane is open, or being opened.
pub(crate) struct Peer {
    pub(crate) voice: Voice,
    pub(crate) farewell: Farewell,
    pub(crate) backlogs: [Backlog; 2],
    pub(crate) outgoing: Outgoing,
    pub(crate) incoming: Incoming,
    /// Frames that wait for the lane to open.
    pub(crate) first_words: Vec<Frame>,
    pub(crate) reach: Reach,
    /// By class: its `Want` waits for a turn.
    pub(crate) awaits_turn: [bool; 2],
}

/// Our side of the conversation.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Voice {
    Dialing,
    Speaking,
    SaidClosed,
    HungUp,
}

/// How far the peer has come in closing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Farewell {
    None,
    Closing,
    /// It is out of the ring too.
    HandedOver,
    Closed,
}

impl Standing {
    #[inline]
    pub(crate) fn active(&mut self) -> Option<&mut Peer> {
        match self {
            Standing::Active(peer) => Some(peer),
            _ => None,
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        matches!(self, Standing::Gone(_))
    }

    /// Whether it has come at least this far in closing, or is gone.
    pub(crate) fn has_reached(&self, farewell: Farewell) -> bool {
        matches!(self, Standing::Active(peer) if peer.farewell >= farewell) || self.is_gone()
    }

    pub(crate) fn is_speaking(&self) -> bool {
        matches!(self, Standing::Active(peer) if peer.voice == Voice::Speaking)
    }
}

impl Exit {
    pub(crate) fn failure(&self, rank: Rank) -> Failure {
        match self {
            Exit::Closed => Failure::PeerClosed(rank),
            Exit::Unreachable(reason) | Exit::Lost(reason) => Failure::PeerLost(rank, reason.clone()),
        }
    }
}

impl Peer {
    pub(crate) fn new(rank: Rank) -> Box<Peer> {
        Box::new(Peer {
            voice: Voice::Dialing,
            farewell: Farewell::None,
            backlogs: Class::ALL.map(|class| Backlog::new(rank, class)),
            outgoing: Outgoing::new(rank),
            incoming: Incoming::default(),
            first_words: Vec::new(),
            reach: Reach::default(),
            awaits_turn: [false; 2],
        })
    }

    pub(crate) fn fail_unmatched_sends(&mut self, failure: &Failure, sink: &mut impl Sink) {
        for backlog in &mut self.backlogs {
            backlog.fail(failure, sink);
        }
        self.outgoing.fail_unmatched(failure, sink);
    }

    pub(crate) fn fail_everything(mut self, failure: &Failure, sink: &mut impl Sink) {
        self.fail_unmatched_sends(failure, sink);
        self.outgoing.fail_all(failure, sink);
        self.incoming.fail_all(failure, sink);
    }

    /// Whether nothing is on its way in either direction.
    pub(crate) fn is_quiet(&self) -> bool {
        self.backlogs.iter().all(Backlog::is_empty) && self.outgoing.is_empty() && self.incoming.is_empty()
    }
}
