//! The seam between the core and the ways of reaching a peer.
//!
//! A *lane* carries frames to and from one peer, in order, and the payloads that go with them. Delivering a frame may
//! transmit another on the same lane, so a lane has two halves that are never borrowed together. A kind of lane
//! implements the traits here for all its lanes at once, and the core uses nothing else of it. In the other direction, a
//! lane reports to the core through a [`Port`].
//!
//! | trait | where it lives | what it does |
//! |---|---|---|
//! | [`SendingHalf`] | in the peer's entry | One lane's queue of frames. |
//! | [`Sending`] | under the engine's lock | Decides when frames are written, and states each lane's limits. |
//! | [`Receiving`] | outside the lock | Polls all lanes at once, and delivers their frames. |
//! | [`Driving`] | on each progress thread | Opens lanes, and moves long payloads in chunks. |
//!
//! TCP is the only kind.

mod payload;
pub(crate) mod tcp;

use std::time::{Duration, Instant};

use ringway_protocol::{Frame, LaneLimits, Rank, Stall, Turn};
use ringway_transport::{Backend, Completion};

pub(crate) use self::payload::Payload;
pub(crate) use self::tcp::{
    ConnectorSetup, Driver, Gauge, Interrupter, Lane, Order, Receivers, Senders, Write,
};
use crate::core::Port;
use crate::peers::Peers;
use crate::progress::Work;
use crate::requests::Pin;
use crate::runtime::{Locked, Runtime};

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
#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    /// Its waits are short, and follow each other closely.
    pub(crate) is_brief: bool,
    /// The requests that are pending, besides the one that it waits for.
    pub(crate) pending_count: u64,
}

pub(crate) trait SendingHalf {
    /// Whether the peer's host has yet to acknowledge a message whose send has succeeded.
    fn has_unacked_messages(&self) -> bool;
    /// Reads the lane's counters later, with the lock free.
    fn gauge(&self) -> Gauge;
}

pub(crate) trait Sending {
    /// What a peer's lane allows just now. The peer may have none yet.
    fn limits(&self, lane: Option<&Lane>) -> LaneLimits;
    /// Starts to open a lane. That ends in [`Port::handle_connected`] or [`Port::handle_dial_failed`].
    fn connect(&mut self, peer: Rank, work: &mut Work);
    /// Queues a frame. If it is a send's last, its payload comes from the pin, and the send succeeds once both have left.
    fn transmit(&mut self, lane: &mut Lane, frame: &Frame, send: Option<Pin>, urgency: Urgency);
    /// [`Port::poll_chunk`] has chunks for this lane.
    fn send_chunks(&mut self, lane: &mut Lane, work: &mut Work);
    /// Ends the lane once all that is queued has left.
    fn hang_up(&mut self, lane: &mut Lane);
    /// Drops all that it has for a peer now, and gives the sends that were still queued to `fail`.
    fn disconnect(&mut self, peer: Rank, lane: Option<Lane>, fail: impl FnMut(Pin), work: &mut Work);

    /// A sender that the lane's limits make wait would like to send so many bytes. See [`Port::give_turn`].
    fn await_turn(&mut self, turn: Turn, len_bytes: u64, work: &mut Work);
    /// The bytes of that turn have come, if it was given.
    fn end_turn(&mut self, turn: Turn);
    /// The other end of the lane has called [`Port::tell_lane`].
    fn handle_word(&mut self, lane: &mut Lane, word: u8);
    /// Whether the calls above have left something that needs the endpoint.
    fn has_follow_up(&self) -> bool;
    /// Does that, before the lock is given up.
    fn follow_up(port: &mut Port<'_>);

    /// Whether [`begin_write`](Self::begin_write) may have anything.
    fn has_writes(&self) -> bool;
    /// A system call for this thread to make with the lock free.
    fn begin_write(&mut self, peers: &mut Peers) -> Option<Write>;
    /// Takes it back, once it has been performed.
    fn end_write(port: &mut Port<'_>, write: Write);
    /// A number that stands for the current burst, if frames are waiting for the rest of one.
    fn gathering_burst(&self) -> Option<u64>;
    /// Frames that were waiting for the rest of their burst must leave.
    fn end_burst(&mut self, peers: &mut Peers);

    /// A caller polls the lanes for one more round, so no progress thread need wake for them. Its burst has been ended.
    fn lead(&mut self, now: Instant, outlook: Outlook);
    /// It has stopped. If it is expected back soon, the lanes may go unpolled for a moment.
    fn stop_leading(&mut self, outlook: Outlook);
    /// Unless a caller leads, has the progress thread poll the lanes from now on.
    fn hand_over(&mut self);
    /// Whether it is for the progress thread to poll them.
    fn is_handed_over(&self) -> bool;
    /// A caller has posted a request with a buffer of this length, and may now compute for an hour.
    fn handle_left_pending(&mut self, len_bytes: usize);
}

/// Each call is made with the lock free, and returns whether any lane had news. If so, it may leave the lock held.
pub(crate) trait Receiving {
    /// Polls every lane.
    fn poll_all(&self, core: &mut Locked<'_>) -> bool;
    /// One step of the leader's spin: polls what is cheapest and likeliest to have news, and every lane now and then.
    fn poll_likeliest(&self, core: &mut Locked<'_>) -> bool;
    /// For the leader: gives `wrap` a call that sleeps until a lane has news, the [`Interrupter`] is used or the time is
    /// up. It then reads those lanes.
    fn sleep(
        &self,
        core: &mut Locked<'_>,
        timeout: Option<Duration>,
        wrap: impl FnOnce(&mut dyn FnMut()),
    ) -> bool;
    /// What ends that sleep from another thread.
    fn interrupter(&self) -> Interrupter;
}

/// No operation that it submits has a token whose owner is 0.
pub(crate) trait Driving {
    /// Carries out what its other parts have asked of this thread.
    fn obey(&mut self, order: Order, runtime: &Runtime, backend: &mut dyn Backend);
    /// Does what is due, and returns the time until more will be.
    fn advance(&mut self, runtime: &Runtime, backend: &mut dyn Backend) -> Option<Duration>;
    /// Whether more is due already.
    fn has_work(&self) -> bool;
    /// One of its operations has ended.
    fn handle(&mut self, completion: Completion, runtime: &Runtime, backend: &mut dyn Backend);
    /// For the first thread: nothing has come from this peer for a while.
    fn handle_stall(&mut self, peer: Rank, stall: Stall, runtime: &Runtime, backend: &mut dyn Backend);
    /// Cancels its operations. Every peer has been disconnected.
    fn stop(&mut self, runtime: &Runtime, backend: &mut dyn Backend);
    /// Whether they have all ended since.
    fn is_finished(&self) -> bool;
}
