//! Plays a string of bytes as local requests and as whatever authenticated peers may send, and checks that an
//! endpoint does what the engine relies on. The property tests and the fuzzer share it.

use std::collections::{BTreeMap, VecDeque};

use crate::collective::{CallId, Fault, Notice, Signature};
use crate::{
    Action, Admission, Advice, Arrival, CHUNK_HEADER_BYTES, Chunk, ClaimId, Class, Context, DialFailure,
    Endpoint, Envelope, Frame, Intent, Landing, LaneLimits, MAX_FRAME_BYTES, Pattern, Rank, RequestId, Sink,
    Subject, Ticket, Turn,
};

const SIZE: u32 = 5;
const OWN_RANK: Rank = 1;
const DROPPED: Context = Context(4);

/// Panics if the endpoint does, or if it breaks a promise. Returns how many requests succeeded.
pub fn play(bytes: &[u8]) -> usize {
    let mut script = Script(bytes);
    let memory_budget_bytes = script.pick([1 << 20, 1 << 20, 8 << 10, 0]);
    let mut harness = Harness::new(Endpoint::new(OWN_RANK, SIZE, memory_budget_bytes));
    harness.endpoint.start(&mut harness.lanes);
    harness.settle();
    while !script.0.is_empty() {
        harness.step(&mut script);
        harness.settle();
        assert!(harness.endpoint.budget_use().bytes <= memory_budget_bytes, "the budget is a ceiling");
    }
    harness.endpoint.abort(&mut harness.lanes);
    harness.settle();
    assert!(harness.endpoint.is_finished());
    assert!(harness.pending.is_empty(), "every request ends: {:?}", harness.pending);
    harness.successes
}

/// Choices, drawn from few values so that frames often fit the state that they meet.
pub struct Script<'a>(pub &'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().map_or(0, |&byte| byte)
    }

    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[usize::from(self.byte()) % N]
    }

    fn flag(&mut self) -> bool {
        self.pick([false, true])
    }

    fn rank(&mut self) -> Rank {
        self.pick([0, 0, 0, 0, 0, OWN_RANK, 2, 2, 3, 4])
    }

    fn class(&mut self) -> Class {
        self.context().class()
    }

    fn context(&mut self) -> Context {
        Context(self.pick([0, 0, 0, 0, 0, 1, 1, DROPPED.0]))
    }

    fn len_bytes(&mut self) -> u64 {
        self.pick([0, 8, 8, 5_000, 100_000, 100_000, u64::MAX])
    }

    fn credit_bytes(&mut self) -> u64 {
        self.pick([0, 512, 600, 6_000, 200_000, u64::MAX])
    }

    fn subject(&mut self) -> Subject {
        Subject { context: self.context(), tag: self.pick([None, Some(0), Some(1)]) }
    }

    fn pattern(&mut self) -> Pattern {
        Pattern { source: self.flag().then(|| self.rank()), subject: self.subject() }
    }

    fn envelope(&mut self) -> Envelope {
        let context = self.context();
        let signature = if context.class() == Class::User { 0 } else { self.byte().into() };
        Envelope {
            context,
            tag: self.pick([0, 1]),
            len_bytes: self.len_bytes(),
            signature: Signature(signature),
        }
    }

    /// Any frame. Those that name a transfer give it `id`, and perhaps `len_bytes`.
    pub fn frame(&mut self, id: RequestId, len_bytes: u64) -> Frame {
        let len_bytes = self.pick([len_bytes, len_bytes, len_bytes, len_bytes / 2, 0, u64::MAX]);
        let rank = self.pick([0, 1, 2, 3, 4, SIZE]);
        match self.byte() % 44 {
            0..4 => Frame::Eager { envelope: self.envelope() },
            4..8 => Frame::Announce { id, envelope: self.envelope() },
            8..11 => Frame::Clear { id, up_to_bytes: len_bytes },
            11 => Frame::Skip { id },
            12 => Frame::Data { id, len_bytes },
            13 => Frame::Read { id },
            14 => Frame::Confirm { id },
            15 => Frame::Revoke { id },
            16 => Frame::Revoked { id },
            17..20 => Frame::Grant { class: self.class(), credit_bytes: self.credit_bytes() },
            20 => Frame::Want { class: self.class(), payload_bytes: self.len_bytes() },
            21 => Frame::Supply {
                class: self.class(),
                credit_bytes: self.credit_bytes(),
                advice: self.pick([Advice::Send, Advice::Announce, Advice::Hold]),
            },
            22 => Frame::Recall { class: self.class(), keep_bytes: self.credit_bytes() },
            23 => Frame::Return { class: self.class(), credit_bytes: self.credit_bytes() },
            24 => Frame::Held { class: self.class() },
            25 => Frame::Drained { class: self.class() },
            26 => Frame::Seek { subject: self.subject() },
            27 => Frame::Forget { subject: self.subject() },
            28 => Frame::ForgetAll { class: self.class() },
            29 => Frame::Offer {
                id,
                envelope: self.envelope(),
                epoch: self.pick([0, 1, u64::MAX]),
                follows: self.flag(),
            },
            30 => Frame::Answer { class: self.class(), accepted: self.flag() },
            31 => self.pick([Frame::Ping, Frame::Pong, Frame::Nudge, Frame::Pad]),
            32 => self.pick([Frame::Lost { rank }, Frame::HandedOver { rank }]),
            33 => self.pick([Frame::Closing, Frame::Closed]),
            34 => Frame::Notice {
                call: CallId { context: self.context(), number: 0 },
                notice: self.pick([Notice::Finished, Notice::Abandoned(Fault::Lost { rank })]),
            },
            35 => Frame::Lane { word: self.byte() },
            36 => Frame::HaveClosed { first: self.rank(), last: rank },
            37 => self.pick([Frame::Inquire, Frame::Informed]),
            38 => Frame::NoneLeft { subject: self.subject() },
            39 => {
                let context = self.context();
                self.pick([
                    Frame::HeldIn { context },
                    Frame::Dropped { context },
                    Frame::Discarded,
                    Frame::Discard { id },
                ])
            }
            40 => Frame::Resend {
                id,
                offset_bytes: self.pick([0, 0, len_bytes / 2]),
                len_bytes: len_bytes as u32,
            },
            _ => Frame::Want { class: self.class(), payload_bytes: self.len_bytes() },
        }
    }
}

/// A sink whose limits a test can change.
pub struct Lanes {
    pub actions: VecDeque<Action>,
    pub limits: LaneLimits,
    /// The receives that it has made since the harness last looked, each with its length.
    keepers: Vec<(RequestId, u64)>,
}

impl Default for Lanes {
    fn default() -> Lanes {
        Lanes { actions: VecDeque::new(), limits: Vec::new().limits(0), keepers: Vec::new() }
    }
}

impl Sink for Lanes {
    fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn limits(&self, _: Rank) -> LaneLimits {
        self.limits
    }

    fn make_keeper(&mut self, message: &Arrival) -> Option<RequestId> {
        let (id, len_bytes) = (RequestId(u64::MAX - message.number), message.envelope.len_bytes);
        (len_bytes < 1 << 30).then(|| self.keepers.push((id, len_bytes))).map(|()| id)
    }
}

/// What the engine would keep.
struct Harness {
    endpoint: Endpoint,
    lanes: Lanes,
    /// The turns that have been asked for and not given.
    turns: VecDeque<(Turn, u64)>,
    /// The length of each unfinished request's buffer.
    pending: BTreeMap<RequestId, u64>,
    tickets: Vec<Ticket>,
    claims: Vec<ClaimId>,
    open: [bool; SIZE as usize],
    /// The sends that were announced or offered, in either direction.
    transfers: Vec<(Rank, RequestId, u64)>,
    /// Chunks on their way, each with whether it is coming in.
    chunks: Vec<(Rank, Chunk, bool)>,
    successes: usize,
}

impl Harness {
    fn new(endpoint: Endpoint) -> Harness {
        let (lanes, turns, pending, tickets, claims, open, transfers, chunks, successes) = Default::default();
        Harness { endpoint, lanes, turns, pending, tickets, claims, open, transfers, chunks, successes }
    }

    fn step(&mut self, script: &mut Script) {
        let (action, mut peer) = (script.byte(), script.rank());
        let (mut id, mut len_bytes) = (RequestId(script.byte().into()), script.len_bytes());
        // Mostly a transfer that exists.
        if let Some(&known) = self.transfers.iter().rev().nth(usize::from(script.byte() % 4)) {
            (_, id, len_bytes) = known;
            peer = if script.flag() { known.0 } else { peer };
        }
        match action {
            0..110 => self.hear(peer, script.frame(id, len_bytes), script.byte() < 16),
            110..114 => match Frame::decode(&mut script.0) {
                Ok(Some(frame)) => self.hear(peer, frame, false),
                Ok(None) => assert!(script.0.len() < MAX_FRAME_BYTES, "the reader keeps no longer stub"),
                Err(_) => {}
            },
            114..116 => {
                let header = [(); CHUNK_HEADER_BYTES].map(|()| script.byte());
                Chunk::decode(&header).into_iter().for_each(|chunk| self.hear_chunk(peer, chunk));
            }
            116..130 => {
                let offset_bytes = script.pick([0, 0, len_bytes / 2, u64::MAX]);
                let len_bytes = script.pick([len_bytes, len_bytes / 2, 0]) as u32;
                self.hear_chunk(peer, Chunk { id, offset_bytes, len_bytes, lent: script.flag() });
            }
            130..150 => self.move_chunks(peer, script),
            150..230 => self.request(script),
            230..250 if self.endpoint.is_dialing(peer) || self.endpoint.admit(peer) == Admission::Accept => {
                self.connect(peer);
            }
            230..250 => {
                self.lanes.limits = LaneLimits {
                    eager_bytes: script.pick([8 << 10, 8 << 10, 0]),
                    inline_bytes: 16 << 10,
                    lone_inline_bytes: script.pick([16 << 10, 2 << 20]),
                    paced_send_bytes: script.pick([u64::MAX, 4 << 10]),
                    paced_receive_bytes: script.pick([u64::MAX, 4 << 10]),
                    confirms_loans: script.flag(),
                }
            }
            _ => match script.byte() % 16 {
                0 => self.endpoint.close(&mut self.lanes),
                1 => self.endpoint.handle_dial_failed(
                    peer,
                    DialFailure::Refused("refused".into()),
                    &mut self.lanes,
                ),
                2 => self.endpoint.handle_dial_failed(
                    peer,
                    DialFailure::Exhausted("no room".into()),
                    &mut self.lanes,
                ),
                3 if self.open[peer as usize] => self.endpoint.handle_broken(peer, "reset", &mut self.lanes),
                4..8 => _ = self.endpoint.handle_tick(&mut self.lanes),
                8 => self.endpoint.tell_lane(peer, script.byte(), &mut self.lanes),
                9 => self.endpoint.handle_dial_failed(
                    peer,
                    DialFailure::TimedOut("no answer".into()),
                    &mut self.lanes,
                ),
                10 => self.endpoint.give_up_handover(&mut self.lanes),
                11 => self.endpoint.drop_context(DROPPED, &mut self.lanes),
                12 => self.endpoint.send_inline(peer, &mut self.lanes),
                _ => self.give_turn(),
            },
        }
    }

    fn give_turn(&mut self) {
        match self.turns.pop_front() {
            Some((turn @ Turn::Eager(..), len_bytes)) => {
                _ = self.endpoint.give_turn(turn, len_bytes, &mut self.lanes)
            }
            Some((turn, len_bytes)) => {
                _ = self.endpoint.give_turn(turn, len_bytes.min(50_000), &mut self.lanes)
            }
            None => {}
        }
    }

    fn connect(&mut self, peer: Rank) {
        self.open[peer as usize] = true;
        self.endpoint.handle_connected(peer, &mut self.lanes);
        self.settle();
    }

    fn request(&mut self, script: &mut Script) {
        let (id, len_bytes) = (RequestId(self.tickets.len() as u64), script.len_bytes().min(1 << 20));
        let ticket = match script.byte() % 12 {
            0..4 => {
                let (envelope, payload) = (script.envelope(), || vec![0; len_bytes as usize]);
                self.endpoint.send(
                    id,
                    script.rank(),
                    Envelope { len_bytes, ..envelope },
                    script.flag(),
                    payload,
                    &mut self.lanes,
                )
            }
            4..7 => self.endpoint.receive(id, script.pattern(), Intent::Receive(len_bytes), &mut self.lanes),
            7 => self.endpoint.receive(
                id,
                script.pattern(),
                script.pick([Intent::Claim, Intent::Probe]),
                &mut self.lanes,
            ),
            8 => {
                let Some(claim) = self.claims.pop() else { return };
                match script.byte() % 4 {
                    0 => return self.endpoint.receive_claimed(claim, None, &mut self.lanes),
                    1 => return self.endpoint.unclaim(claim, &mut self.lanes),
                    _ => {}
                }
                self.endpoint.receive_claimed(claim, Some((id, len_bytes)), &mut self.lanes);
                Ticket::default()
            }
            9 => return drop(self.endpoint.try_probe(script.pattern(), &mut self.lanes)),
            _ => {
                let age = usize::from(script.byte() % 8);
                let Some((id, &ticket)) = self.tickets.iter().enumerate().rev().nth(age) else { return };
                return self.endpoint.cancel(RequestId(id as u64), ticket, &mut self.lanes);
            }
        };
        self.tickets.push(ticket);
        self.pending.insert(id, len_bytes);
    }

    /// Most violations are let pass, since a lane that ended at the first would never get far.
    fn hear(&mut self, peer: Rank, frame: Frame, strict: bool) {
        if !self.open[peer as usize] {
            if self.endpoint.is_dialing(peer) {
                self.connect(peer);
            }
            return;
        }
        self.endpoint.handle_heard(peer);
        let landing = self.endpoint.handle_frame(peer, frame, &mut self.lanes);
        self.settle();
        self.note_transfer(peer, &frame);
        match landing {
            Ok(Landing::Request(request, arrival)) => {
                assert_eq!(arrival.envelope.len_bytes, frame.payload_bytes());
                self.fill(request, arrival);
            }
            Ok(Landing::Buffer(arrival)) => {
                assert!(frame.payload_bytes() <= 1 << 20, "no buffer is larger than the budget");
                self.endpoint.handle_buffered(
                    arrival,
                    vec![0; frame.payload_bytes() as usize],
                    &mut self.lanes,
                );
            }
            Err(violation) if strict => self.endpoint.handle_broken(peer, violation.0, &mut self.lanes),
            Ok(Landing::Discard) | Err(_) => {}
        }
    }

    fn hear_chunk(&mut self, peer: Rank, chunk: Chunk) {
        if let Ok(receive) = self.endpoint.handle_chunk_header(peer, &chunk) {
            assert!(chunk.len_bytes > 0);
            assert!(chunk.offset_bytes + u64::from(chunk.len_bytes) <= self.pending[&receive]);
            self.chunks.push((peer, chunk, true));
        }
    }

    fn move_chunks(&mut self, peer: Rank, script: &mut Script) {
        if let Some(chunk) = self.endpoint.poll_chunk(peer, 60_000, |_| script.flag()) {
            assert!(chunk.offset_bytes + u64::from(chunk.len_bytes) <= self.pending[&chunk.id]);
            self.chunks.push((peer, chunk, false));
        } else if !self.chunks.is_empty() {
            match self.chunks.swap_remove(usize::from(script.byte()) % self.chunks.len()) {
                (peer, chunk, true) if chunk.lent && script.flag() => {
                    self.endpoint.hand_back(peer, &chunk, &mut self.lanes)
                }
                (peer, chunk, true) => self.endpoint.handle_chunk_received(peer, &chunk, &mut self.lanes),
                (peer, chunk, false) => self.endpoint.handle_chunk_sent(peer, &chunk, &mut self.lanes),
            }
        }
    }

    fn settle(&mut self) {
        self.pending.extend(self.lanes.keepers.drain(..));
        while let Some(action) = self.lanes.actions.pop_front() {
            match action {
                Action::Transmit(peer, frame) => {
                    assert!(self.open[peer as usize] && frame.payload_bytes() == 0, "{frame:?} to {peer}");
                    self.note_transfer(peer, &frame);
                }
                Action::TransmitLast(peer, frame, send) => {
                    assert!(self.open[peer as usize] && frame.payload_bytes() <= self.succeed(send));
                }
                Action::Stream(peer, send) => {
                    assert!(self.open[peer as usize] && self.pending.contains_key(&send));
                }
                Action::HangUp(peer) | Action::Notified(peer, ..) => assert!(self.open[peer as usize]),
                Action::AwaitTurn(turn, len_bytes) => self.turns.push_back((turn, len_bytes)),
                Action::Disconnect(peer, _) => self.open[peer as usize] = false,
                Action::Deliver(receive, arrival, payload) => {
                    assert_eq!(payload.len() as u64, arrival.envelope.len_bytes);
                    self.fill(receive, arrival);
                }
                Action::CopyLocal { send, receive, arrival } => {
                    assert_eq!((arrival.source, arrival.envelope.len_bytes), (OWN_RANK, self.succeed(send)));
                    self.fill(receive, arrival);
                }
                Action::PassOn(_, Some((receive, arrival))) => self.fill(receive, arrival),
                Action::Claimed(request, _, claim) => {
                    self.succeed(request);
                    self.claims.push(claim);
                }
                Action::Received(request, _) | Action::Sent(request) | Action::Skipped(request) => {
                    _ = self.succeed(request)
                }
                Action::Failed(request, _) | Action::Discarded(request) => _ = self.end(request),
                _ => {}
            }
        }
    }

    fn note_transfer(&mut self, peer: Rank, frame: &Frame) {
        if let Frame::Announce { id, envelope } | Frame::Offer { id, envelope, .. } = *frame {
            self.transfers.push((peer, id, envelope.len_bytes));
        }
    }

    fn fill(&mut self, receive: RequestId, arrival: Arrival) {
        assert!(arrival.envelope.len_bytes <= self.succeed(receive), "a payload fits its buffer");
    }

    fn succeed(&mut self, request: RequestId) -> u64 {
        self.successes += 1;
        self.end(request)
    }

    fn end(&mut self, request: RequestId) -> u64 {
        self.pending.remove(&request).expect("a request ends once")
    }
}
