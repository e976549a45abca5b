//! One rank's whole protocol state. The engine feeds it requests, frames and ticks, and carries out the
//! actions that come back. Each submodule handles one kind of event.

mod arrive;
mod close;
mod contexts;
mod frames;
mod heartbeat;
mod liveness;
mod notices;
mod observe;
mod pace;
pub(crate) mod prefix;
mod receive;
pub(crate) mod ring;
mod send;
#[cfg(test)]
mod tests;

use slab::Slab;

pub use self::frames::Landing;
pub use self::liveness::{Admission, DialFailure};
pub use self::observe::{Contact, SendProgress};
pub use self::receive::ClaimId;
use crate::groups::Groups;
use crate::ledger::Ledger;
use crate::matching::{Message, Posted};
use crate::peer::{Peer, Standing};
use crate::seek::Seeks;
use crate::unexpected::{Spot, Unexpected};
use crate::watch::Watch;
use crate::{Action, Arrival, Class, Context, Envelope, Failure, Map, Pattern, Rank, RequestId, Set, Sink};

/// Finds a request again, to cancel it. It may outlive the request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket(Place);

#[derive(Clone, Copy, Debug, Default)]
enum Place {
    #[default]
    Nowhere,
    Receive(usize),
    Probe(usize),
    Send {
        peer: Rank,
        class: Class,
        held: Option<usize>,
    },
}

/// Where a message whose payload is still at its sender waits for a buffer.
#[derive(Clone, Copy)]
enum Shelf {
    Unexpected(Spot),
    Claimed(usize),
}

/// A message that a matched probe has taken.
struct Claim {
    message: Message,
    /// Why its sender can no longer supply it.
    failure: Option<Failure>,
    /// Its sender's cancel has lost to the claim, and wins after all if the message is put back.
    is_revoked: bool,
}

/// One rank's protocol state.
pub struct Endpoint {
    rank: Rank,
    peers: Vec<Standing>,
    /// The ranks that are `Standing::Active`.
    active: Set<Rank>,
    watch: Watch,
    groups: Groups,
    receives: Posted,
    probes: Posted,
    unexpected: Unexpected,
    /// How many messages have arrived.
    arrivals: u64,
    /// For each stream of a lost rank in which a gap has been forgotten, the number of the earliest such.
    past_gaps: Map<Pattern, u64>,
    discarded_messages: u64,
    /// The contexts of collectives that may have gained stale messages since the last look.
    unswept: Set<Context>,
    claimed: Slab<Claim>,
    /// Finds a message by its sender and send, when the sender revokes it or goes away.
    shelved: Map<Rank, Map<RequestId, Shelf>>,
    ledgers: [Ledger; 2],
    seeks: [Seeks; 2],
    closing: bool,
    /// While closing, the ranks that we have messages for and are still dialling.
    unreached: Set<Rank>,
    whereabouts: Option<Box<dyn Fn(Rank) -> String + Send>>,
}

impl Endpoint {
    /// The endpoint of `rank` in a job of `size`. The budget bounds its unexpected messages.
    pub fn new(rank: Rank, size: u32, memory_budget_bytes: u64) -> Endpoint {
        assert!(rank < size, "rank {rank} is outside a job of {size}");
        let mut endpoint = Endpoint {
            rank,
            peers: (0..size).map(|_| Standing::Untouched).collect(),
            active: Set::default(),
            watch: Watch::new(rank, size),
            groups: Groups::default(),
            receives: Posted::default(),
            probes: Posted::default(),
            unexpected: Unexpected::default(),
            arrivals: 0,
            past_gaps: Map::default(),
            discarded_messages: 0,
            unswept: Set::default(),
            claimed: Slab::new(),
            shelved: Map::default(),
            ledgers: Class::ALL.map(|class| Ledger::new(class, memory_budget_bytes, size)),
            seeks: Default::default(),
            closing: false,
            unreached: Set::default(),
            whereabouts: None,
        };
        endpoint.groups.insert(Context::WORLD, None, size, 0);
        endpoint
    }

    /// Connects to the two neighbours.
    pub fn start(&mut self, sink: &mut impl Sink) {
        for neighbour in self.neighbours() {
            self.connect(neighbour, sink);
        }
    }

    /// Gives the words that say where a rank runs, which then end the reason for its loss.
    pub fn set_whereabouts(&mut self, whereabouts: impl Fn(Rank) -> String + Send + 'static) {
        self.whereabouts = Some(Box::new(whereabouts));
    }

    /// This endpoint's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Tries to end a request early. Its outcome comes as an action, now or later, and says who won.
    pub fn cancel(&mut self, request: RequestId, ticket: Ticket, sink: &mut impl Sink) {
        match ticket.0 {
            Place::Nowhere => {}
            Place::Receive(_) | Place::Probe(_) => self.withdraw(request, ticket, sink),
            Place::Send { peer, .. } if peer == self.rank => self.revoke(peer, request, sink),
            Place::Send { peer, class, held } => self.cancel_send(request, peer, class, held, sink),
        }
    }

    /// Starts opening the control lane to a rank that has not been in contact.
    fn connect(&mut self, peer: Rank, sink: &mut impl Sink) {
        if peer != self.rank && matches!(self.peers[peer as usize], Standing::Untouched) {
            self.activate(peer);
            sink.push(Action::Connect(peer));
        }
    }

    fn activate(&mut self, peer: Rank) {
        self.peers[peer as usize] = Standing::Active(Peer::new(peer));
        self.active.insert(peer);
    }

    /// Gives a message its place in the order of arrival.
    #[inline]
    fn number(&mut self, source: Rank, envelope: Envelope) -> Arrival {
        self.arrivals += 1;
        Arrival { source, number: self.arrivals, envelope }
    }

    fn size(&self) -> u32 {
        self.peers.len() as u32
    }
}
