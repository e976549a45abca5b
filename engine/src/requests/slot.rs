//! One request. What every message needs is in the [`Slot`]. The rest is in [`Extras`], which is allocated on demand.

use std::alloc::Layout;
use std::task::Waker;

use ringway_protocol::collective::{CallId, StepId};
use ringway_protocol::{Arrival, ClaimId, Context, Envelope, Failure, Rank, RequestId, Ticket};
use ringway_transport::Region;
use smallvec::SmallVec;

use super::{Array, Attachment};
use crate::groups::GroupKey;
use crate::progress::WaiterSet;
use crate::stats::Note;

pub(crate) struct Slot {
    id: RequestId,
    phase: Phase,
    pins: u32,
    role: Role,
    owner: Owner,
    reservation: Reservation,
    peer: Option<Rank>,
    /// Progress threads move its payload.
    is_chunked: bool,
    memory: Region,
    /// A send's message from the start, a receive's once it is matched, and any other's once it has succeeded.
    message: Arrival,
    ticket: Ticket,
    waiters: WaiterSet,
    note: Note,
    extras: Option<Box<Extras>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Vacant,
    Running,
    /// It has its outcome.
    Concluded,
    /// With its place in the order of completion.
    Done(u64),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Send,
    /// A send whose success would prove a match: a synchronous one, or a collective's.
    MatchedSend,
    Receive,
    /// A probe, matched or not.
    Probe,
    /// A whole collective. Its messages are requests of their own.
    Collective,
    /// A collective that has failed with the slot's message still to send to the slot's peer.
    Unsent,
    /// Its peer is the null rank.
    Null,
    /// Its caller ends it.
    Custom,
}

/// Who is to hear that a request is done.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    /// The application, which takes it. It counts as a user of this communicator.
    Caller(GroupKey),
    /// It is a step of this collective.
    Collective(CallId, StepId),
    /// It is detached.
    Nobody,
    /// It is a receive that keeps the payload of an unexpected or a claimed message: a detached one that has passed its
    /// message on, or the engine's own.
    Keeper,
    /// It is such a receive, whose message has now been matched by the receive given here. With `None`, none ever will.
    Successor(Option<RequestId>),
}

/// Who alone may take a request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reservation {
    None,
    /// A wait that is under way.
    Wait,
    /// Whoever has called [`Requests::reserve`](crate::raw::Requests::reserve).
    User,
}

#[derive(Default)]
pub(crate) struct Extras {
    failure: Option<Failure>,
    product: Product,
    attachment: Option<Attachment>,
    hooks: SmallVec<[Waker; 1]>,
    /// The detached receive that it waits to copy its message from.
    predecessor: Option<RequestId>,
    /// For a detached receive: called if the message that it has passed on is thrown away unread.
    discard_hook: Option<DiscardHook>,
}

/// It is given a message and its payload.
pub(crate) type DiscardHook = Box<dyn FnOnce(&Arrival, &[u8]) + Send>;

/// What a request makes, besides its outcome.
#[derive(Default)]
pub(crate) enum Product {
    #[default]
    Nothing,
    /// It will allocate an array of this element, once it knows its message.
    ArrayOf(Layout),
    Array(Array),
    /// `None` is the null rank's message.
    Claim(Option<ClaimId>),
    /// The colors and keys of a split.
    Split(Vec<[u64; 2]>),
    /// The news that a send's receiver threw the message away unread.
    Discarded,
    /// Its failure is news of a lost rank, which this context is told only once.
    Notice(Context),
}

impl Slot {
    #[inline]
    pub(crate) fn id(&self) -> RequestId {
        self.id
    }

    #[inline]
    pub(crate) fn role(&self) -> Role {
        self.role
    }

    #[inline]
    pub(crate) fn is_send(&self) -> bool {
        matches!(self.role, Role::Send | Role::MatchedSend)
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<Rank> {
        self.peer
    }

    #[inline]
    pub(crate) fn memory(&self) -> Region {
        self.memory
    }

    #[inline]
    pub(crate) fn message(&self) -> &Arrival {
        &self.message
    }

    #[inline]
    pub(crate) fn set_message(&mut self, message: Arrival) {
        self.message = message;
    }

    #[inline]
    pub(crate) fn ticket(&self) -> Ticket {
        self.ticket
    }

    #[inline]
    pub(crate) fn set_ticket(&mut self, ticket: Ticket) {
        self.ticket = ticket;
    }

    #[inline]
    pub(crate) fn owner(&self) -> Owner {
        self.owner
    }

    pub(crate) fn set_owner(&mut self, owner: Owner) {
        self.owner = owner;
    }

    /// The communicator of a request that the application can still take.
    #[inline]
    pub(crate) fn group(&self) -> Option<GroupKey> {
        if let Owner::Caller(group) = self.owner { Some(group) } else { None }
    }

    #[inline]
    pub(crate) fn reservation(&self) -> Reservation {
        self.reservation
    }

    #[inline]
    pub(crate) fn set_reservation(&mut self, reservation: Reservation) {
        self.reservation = reservation;
    }

    /// The callers to wake when it is done.
    #[inline]
    pub(crate) fn waiters(&mut self) -> &mut WaiterSet {
        &mut self.waiters
    }

    #[inline]
    pub(crate) fn note(&self) -> &Note {
        &self.note
    }

    #[inline]
    pub(crate) fn note_mut(&mut self) -> &mut Note {
        &mut self.note
    }

    pub(crate) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub(crate) fn has_hooks(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| !extras.hooks.is_empty())
    }

    /// Its extras, if it has any.
    #[inline]
    pub(crate) fn existing_extras(&mut self) -> Option<&mut Extras> {
        self.extras.as_deref_mut()
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<&Failure> {
        self.extras.as_ref()?.failure.as_ref()
    }

    #[inline]
    pub(crate) fn has_outcome(&self) -> bool {
        self.phase != Phase::Running
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.done_number().is_some()
    }

    /// Its place in the order of completion.
    #[inline]
    pub(crate) fn done_number(&self) -> Option<u64> {
        if let Phase::Done(number) = self.phase { Some(number) } else { None }
    }

    /// Makes this array the memory of a receive that allocates to fit.
    pub(crate) fn adopt_array(&mut self, array: Array) {
        self.memory = array.memory();
        self.extras().product = Product::Array(array);
    }

    /// A collective has failed before it could send this.
    pub(crate) fn mark_unsent(&mut self, dest: Rank, envelope: Envelope) {
        (self.role, self.peer, self.message.envelope) = (Role::Unsent, Some(dest), envelope);
    }

    /// Notes that its payload moves in chunks to or from this peer, and returns whether that is news.
    pub(crate) fn mark_chunked(&mut self, peer: Rank) -> bool {
        self.peer = Some(peer);
        !std::mem::replace(&mut self.is_chunked, true)
    }

    /// The peer that was given to [`mark_chunked`](Self::mark_chunked), if any.
    #[inline]
    pub(crate) fn chunked_peer(&self) -> Option<Rank> {
        self.peer.filter(|_| self.is_chunked)
    }

    pub(super) fn vacant() -> Slot {
        Slot {
            id: RequestId(0),
            phase: Phase::Vacant,
            pins: 0,
            role: Role::Null,
            owner: Owner::Nobody,
            reservation: Reservation::None,
            peer: None,
            is_chunked: false,
            memory: Region::EMPTY,
            message: Arrival::unnumbered(0, Envelope::new(Context::WORLD, 0, 0)),
            ticket: Ticket::default(),
            waiters: WaiterSet::default(),
            note: Note::default(),
            extras: None,
        }
    }

    #[inline(always)]
    pub(super) fn occupy(
        &mut self,
        id: RequestId,
        owner: Owner,
        role: Role,
        peer: Option<Rank>,
        memory: Region,
    ) {
        (self.id, self.phase, self.owner, self.role) = (id, Phase::Running, owner, role);
        (self.peer, self.memory, self.reservation) = (peer, memory, Reservation::None);
        (self.is_chunked, self.ticket, self.waiters, self.note) = Default::default();
    }

    #[inline]
    pub(super) fn is(&self, id: RequestId) -> bool {
        self.id == id && !self.is_vacant()
    }

    #[inline]
    pub(super) fn is_vacant(&self) -> bool {
        matches!(self.phase, Phase::Vacant)
    }

    /// Whether a caller owns it, and it has no pin, hook, product or chunk.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.pins == 0 && self.extras.is_none() && !self.is_chunked && self.group().is_some()
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.pins > 0
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.pins == 0 && matches!(self.phase, Phase::Concluded)
    }

    #[inline]
    pub(super) fn pin(&mut self) -> Region {
        assert!(matches!(self.phase, Phase::Running) || self.pins > 0, "a finished request has no memory");
        self.pins += 1;
        self.memory
    }

    #[inline]
    pub(super) fn unpin(&mut self) {
        self.pins -= 1;
    }

    #[inline]
    pub(super) fn conclude(&mut self) {
        assert!(matches!(self.phase, Phase::Running), "a request ends once");
        self.phase = Phase::Concluded;
    }

    #[inline]
    pub(super) fn mark_done(&mut self, number: u64) {
        self.phase = Phase::Done(number);
    }

    #[inline]
    pub(super) fn vacate(&mut self) -> Option<Box<Extras>> {
        assert!(self.is_done(), "only a request that is done leaves the table");
        self.phase = Phase::Vacant;
        self.extras.take()
    }
}

impl Extras {
    pub(crate) fn product(&mut self) -> &mut Product {
        &mut self.product
    }

    pub(crate) fn attachment(&mut self) -> &mut Option<Attachment> {
        &mut self.attachment
    }

    pub(crate) fn hooks(&mut self) -> &mut SmallVec<[Waker; 1]> {
        &mut self.hooks
    }

    pub(crate) fn predecessor(&mut self) -> &mut Option<RequestId> {
        &mut self.predecessor
    }

    pub(crate) fn discard_hook(&mut self) -> &mut Option<DiscardHook> {
        &mut self.discard_hook
    }

    pub(crate) fn take_failure(&mut self) -> Option<Failure> {
        self.failure.take()
    }

    pub(super) fn set_failure(&mut self, failure: Failure) {
        self.failure = Some(failure);
    }
}
