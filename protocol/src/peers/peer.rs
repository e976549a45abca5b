//! All that an endpoint keeps for one peer, and the life of the lane between them.
//!
//! A lane ends only after both sides have said `Closed`, and each says so only when nothing is on its way in either
//! direction. So no message is still in the lane when it ends.

use super::incoming::Incoming;
use super::sender::{PendingSend, Sender};
use crate::action::SinkExt;
use crate::budget::{Account, Budget, Piggyback};
use crate::class::PerClass;
use crate::matcher::{PeerMessages, SeekState};
use crate::{Action, Class, Failure, Frame, Rank, Reach, RequestId, Sink, Stall, Violation};

/// The budget and the matcher keep their state for this peer here too, in types that only they can change.
///
/// The fields that a small message touches come first, so that they share a few cache lines.
#[repr(C, align(64))]
pub(crate) struct Peer {
    rank: Rank,
    lane: LaneState,
    close_progress: CloseProgress,
    /// This rank began to close while it had messages for the peer and was still dialling it.
    delays_handover: bool,
    reach: Reach,
    accounts: PerClass<Account>,
    seek_states: PerClass<SeekState>,
    messages: PeerMessages,
    sender: Sender,
    incoming: Incoming,
    /// Frames that wait for the lane to open.
    first_frames: Vec<Frame>,
}

/// Our end of the lane.
#[derive(Clone, Copy, PartialEq)]
enum LaneState {
    /// There is no lane.
    Unlinked,
    Dialing,
    Open,
    /// We have said `Closed`, and send only heartbeats.
    SaidClosed,
    /// Both sides have said `Closed`, and the engine has been told to end the lane.
    HungUp,
}

/// How far a linked peer has come in closing, by the last of these frames that it has sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CloseProgress {
    NotBegun,
    Closing,
    /// It has left the ring of watches too.
    HandedOver,
    Closed,
}

impl Peer {
    pub(super) fn new(rank: Rank) -> Peer {
        Peer {
            rank,
            lane: LaneState::Unlinked,
            close_progress: CloseProgress::NotBegun,
            delays_handover: false,
            reach: Reach::default(),
            accounts: PerClass::default(),
            seek_states: PerClass::default(),
            messages: PeerMessages::default(),
            sender: Sender::new(rank),
            incoming: Incoming::new(rank),
            first_frames: Vec::new(),
        }
    }

    pub(crate) fn rank(&self) -> Rank {
        self.rank
    }

    #[inline(always)]
    pub(crate) fn account_mut(&mut self, class: Class) -> &mut Account {
        &mut self.accounts[class]
    }

    pub(crate) fn seek_state(&self, class: Class) -> &SeekState {
        &self.seek_states[class]
    }

    #[inline(always)]
    pub(crate) fn seek_state_mut(&mut self, class: Class) -> &mut SeekState {
        &mut self.seek_states[class]
    }

    pub(crate) fn messages(&self) -> &PeerMessages {
        &self.messages
    }

    #[inline]
    pub(crate) fn messages_mut(&mut self) -> &mut PeerMessages {
        &mut self.messages
    }

    #[inline]
    pub(crate) fn sender(&self) -> &Sender {
        &self.sender
    }

    pub(crate) fn sender_mut(&mut self) -> &mut Sender {
        &mut self.sender
    }

    pub(crate) fn incoming(&self) -> &Incoming {
        &self.incoming
    }

    pub(crate) fn incoming_mut(&mut self) -> &mut Incoming {
        &mut self.incoming
    }

    #[inline]
    pub(crate) fn reach_mut(&mut self) -> &mut Reach {
        &mut self.reach
    }

    #[inline(always)]
    pub(crate) fn is_linked(&self) -> bool {
        self.lane != LaneState::Unlinked
    }

    #[inline]
    pub(crate) fn is_dialing(&self) -> bool {
        self.lane == LaneState::Dialing
    }

    /// Whether frames may be sent to it.
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.lane == LaneState::Open
    }

    /// Whether it is linked, and has not begun to close.
    #[inline(always)]
    pub(crate) fn is_staying(&self) -> bool {
        self.is_linked() && self.close_progress == CloseProgress::NotBegun
    }

    #[inline(always)]
    pub(crate) fn close_progress(&self) -> CloseProgress {
        self.close_progress
    }

    /// Sends a message, or keeps it in the backlog under the returned index.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        send: PendingSend,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Option<u32> {
        self.sender.send(send, Piggyback::new(budget, &mut self.accounts), sink)
    }

    /// Cancels a send, which may still be in the backlog of its class at this index.
    pub(crate) fn cancel_send(
        &mut self,
        request: RequestId,
        class: Class,
        held: Option<u32>,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) {
        self.sender.cancel(request, class, held, Piggyback::new(budget, &mut self.accounts), sink);
    }

    /// Handles a frame about the messages that we send to the peer.
    pub(crate) fn handle_frame_as_sender(
        &mut self,
        frame: Frame,
        budget: &mut Budget,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        self.sender.handle_frame(frame, Piggyback::new(budget, &mut self.accounts), sink)
    }

    /// Sends a frame now, or first of all once the lane opens. After our `Closed` it is dropped.
    pub(crate) fn transmit_when_open(&mut self, frame: Frame, sink: &mut impl Sink) {
        match self.lane {
            LaneState::Open => sink.transmit(self.rank, frame),
            LaneState::Dialing => self.first_frames.push(frame),
            _ => {}
        }
    }

    pub(crate) fn handle_connected(&mut self, sink: &mut impl Sink) {
        self.lane = LaneState::Open;
        self.reach.handle_progress();
        for frame in std::mem::take(&mut self.first_frames) {
            sink.transmit(self.rank, frame);
        }
    }

    /// Sends a heartbeat, and judges whether the lane has stalled.
    ///
    /// Heartbeats are sent unasked, because a question could wait for any time behind our own data. A quiet peer gets
    /// a `Ping`, which it must answer, in case its ticks are slower than ours or turned off.
    pub(crate) fn handle_tick(&mut self, sink: &mut impl Sink) -> Option<Stall> {
        self.send_heartbeat(if self.reach.is_quiet() { Frame::Ping } else { Frame::Pong }, sink);
        self.reach.handle_tick()
    }

    /// Heartbeats go on after our `Closed`, since the peer may still have much to send.
    pub(crate) fn send_heartbeat(&self, frame: Frame, sink: &mut impl Sink) {
        if matches!(self.lane, LaneState::Open | LaneState::SaidClosed) {
            sink.transmit(self.rank, frame);
        }
    }

    /// Tells the peer that this rank is closing, if the lane is open.
    pub(crate) fn say_closing(&mut self, budget: &mut Budget, sink: &mut impl Sink) {
        if self.is_open() {
            self.sender.say_closing(Piggyback::new(budget, &mut self.accounts), sink);
        }
    }

    /// The peer has come this far in closing. Returns whether that is the first we hear of its close.
    pub(crate) fn handle_close_progress(&mut self, progress: CloseProgress, sink: &mut impl Sink) -> bool {
        let is_first = self.close_progress == CloseProgress::NotBegun;
        self.close_progress = self.close_progress.max(progress);
        if is_first {
            self.sender.fail_unmatched(&Failure::PeerClosed(self.rank), sink);
            self.seek_states.iter_mut().for_each(SeekState::handle_closing);
        }
        is_first
    }

    /// Says `Closed`, and then hangs up, as soon as each is due. Returns whether it has just said `Closed`.
    ///
    /// A closing rank keeps its lanes until it has left the ring of watches, since it may need any of them for that.
    pub(crate) fn advance_close(&mut self, has_left_ring: bool, sink: &mut impl Sink) -> bool {
        let heard_closed = self.close_progress == CloseProgress::Closed;
        let says_closed = self.is_open() && (has_left_ring || heard_closed) && self.is_quiet();
        if says_closed {
            self.lane = LaneState::SaidClosed;
            sink.transmit(self.rank, Frame::Closed);
        }
        if self.lane == LaneState::SaidClosed && heard_closed {
            self.lane = LaneState::HungUp;
            sink.push(Action::HangUp(self.rank));
        }
        says_closed
    }

    /// Whether the end of the lane would now be a proper close, and not a loss.
    pub(crate) fn has_closed_properly(&self) -> bool {
        self.close_progress == CloseProgress::Closed && self.incoming.is_empty()
    }

    /// This rank is beginning to close. Returns whether its handover must wait for the dial to this peer.
    pub(crate) fn begin_delaying_handover(&mut self) -> bool {
        self.delays_handover = self.is_dialing() && !self.is_quiet();
        self.delays_handover
    }

    /// The dial has ended, either way. Returns whether the handover was waiting for that.
    pub(crate) fn end_delaying_handover(&mut self) -> bool {
        std::mem::take(&mut self.delays_handover)
    }

    /// Fails every send to the peer, and every receive that waits for a payload from it.
    pub(crate) fn fail_transfers(&mut self, failure: &Failure, sink: &mut impl Sink) {
        self.sender.fail_all(failure, sink);
        self.incoming.fail_all(failure, sink);
    }

    pub(super) fn begin_link(&mut self) {
        self.lane = LaneState::Dialing;
        self.reach = Reach::default();
    }

    pub(super) fn end_link(&mut self) {
        self.lane = LaneState::Unlinked;
        self.close_progress = CloseProgress::NotBegun;
        self.first_frames = Vec::new();
    }

    /// Whether nothing is on its way in either direction.
    fn is_quiet(&self) -> bool {
        self.sender.is_empty() && self.incoming.is_empty()
    }
}
