mod hostile;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use self::hostile::{Lanes, Script, play};
use super::*;
use crate::peers::MAX_SOUGHT;
use crate::{
    Advice, CHUNK_HEADER_BYTES, Chunk, Descent, ENTRY_BYTES, Envelope, Frame, Intent, MAX_FRAME_BYTES,
    Pattern, Subject, Turn, Violation, digest, seeded,
};

/// An endpoint with its sink.
struct End {
    endpoint: Endpoint,
    lanes: Lanes,
}

impl End {
    /// Has an open lane to every other rank.
    fn connected(rank: Rank, size: u32, memory_budget_bytes: u64) -> End {
        let mut end =
            End { endpoint: Endpoint::new(rank, size, memory_budget_bytes), lanes: Lanes::default() };
        end.endpoint.start(&mut end.lanes);
        for peer in (0..size).filter(|&peer| peer != rank) {
            end.endpoint.handle_connected(peer, &mut end.lanes);
        }
        end
    }

    fn hear(&mut self, peer: Rank, frame: Frame) -> Result<Landing, Violation> {
        self.endpoint.handle_frame(peer, frame, &mut self.lanes)
    }

    fn send(&mut self, id: u64, peer: Rank, tag: u64, len_bytes: u64) {
        let envelope = Envelope::new(Context::WORLD, tag, len_bytes);
        self.endpoint.send(RequestId(id), peer, envelope, false, Vec::new, &mut self.lanes);
    }

    /// Posts a receive from rank 1.
    fn receive(&mut self, id: u64, tag: Option<u64>, capacity_bytes: u64) -> Ticket {
        let pattern = Pattern { source: Some(1), subject: subject(tag) };
        self.endpoint.receive(RequestId(id), pattern, Intent::Receive(capacity_bytes), &mut self.lanes)
    }
}

fn connected() -> End {
    End::connected(0, 4, 1 << 20)
}

#[test]
fn a_peer_cannot_seek_without_bound() {
    let mut end = connected();
    let mut seek = |tag| end.hear(1, Frame::Seek { subject: subject(Some(tag)) });
    assert!((0..MAX_SOUGHT as u64).all(|tag| seek(tag).is_ok()));
    assert!(seek(u64::MAX).is_err());
}

#[test]
fn a_peer_cannot_queue_for_turns_without_bound() {
    let mut end = connected();
    end.lanes.limits.paced_receive_bytes = 4 << 10;
    let want = Frame::Want { class: Class::User, payload_bytes: 64 << 10 };
    assert!((1..4).all(|peer| end.hear(peer, want).is_ok()));
    assert!(end.hear(3, want).is_err(), "its first question has had no answer");
}

/// Posts a receive for an empty message of rank 1's, which then comes.
fn hear_expected(end: &mut End) {
    end.receive(0, None, 0);
    let landing = end.hear(1, Frame::Eager { envelope: Envelope::new(Context::WORLD, 0, 0) });
    assert!(matches!(landing, Ok(Landing::Request(..))));
}

fn take_grants(end: &mut End) -> usize {
    take_frames(end).filter(|frame| matches!(frame, Frame::Grant { .. })).count()
}

#[test]
fn credit_rides_with_replies_and_leaves_alone_only_when_there_are_none() {
    let mut end = connected();
    end.hear(1, Frame::Grant { class: Class::User, credit_bytes: 1000 * ENTRY_BYTES }).unwrap();
    take_grants(&mut end);
    for _ in 0..1000 {
        hear_expected(&mut end);
        assert_eq!(take_grants(&mut end), 0);
        end.send(1, 1, 0, 0);
        assert!(matches!(end.lanes.actions.back(), Some(Action::TransmitLast(1, Frame::Eager { .. }, _))));
        take_grants(&mut end);
    }
    (0..1000).for_each(|_| hear_expected(&mut end));
    assert!(take_grants(&mut end) > 0);
}

#[test]
fn credit_rides_with_a_message_that_departs_from_the_backlog_whoever_else_is_owed_some() {
    let (mut end, class) = (connected(), Class::User);
    end.send(0, 1, 0, 0);
    // Each peer's window is 64 empty messages, so after five it is owed more than a sixteenth and less than a quarter.
    for peer in [1, 2] {
        for id in 0..5 {
            let pattern = Pattern { source: Some(peer), subject: subject(None) };
            end.endpoint.receive(RequestId(1 + id), pattern, Intent::Receive(0), &mut end.lanes);
            end.hear(peer, Frame::Eager { envelope: Envelope::new(Context::WORLD, 0, 0) }).unwrap();
        }
    }
    end.lanes.actions.clear();
    end.hear(1, Frame::Grant { class, credit_bytes: ENTRY_BYTES }).unwrap();
    let grant = Action::Transmit(1, Frame::Grant { class, credit_bytes: 5 * ENTRY_BYTES });
    let eager = Frame::Eager { envelope: Envelope::new(Context::WORLD, 0, 0) };
    assert_eq!(end.lanes.actions, [grant, Action::TransmitLast(1, eager, RequestId(0))]);
}

#[test]
fn a_message_is_judged_by_the_eager_limit_at_its_departure() {
    let mut end = connected();
    end.send(0, 1, 0, 100);
    end.lanes.limits.eager_bytes = 99;
    end.hear(1, Frame::Grant { class: Class::User, credit_bytes: 1 << 20 }).unwrap();
    assert!(matches!(take_frames(&mut end).last(), Some(Frame::Announce { id: RequestId(0), .. })));
}

#[test]
fn on_a_paced_lane_each_long_eager_message_takes_a_turn_of_its_own() {
    let mut ends = [0, 1].map(|rank| End::connected(rank, 2, 1 << 24));
    exchange_frames(&mut ends);
    ends[0].lanes.limits.paced_receive_bytes = 4 << 10;
    ends[1].lanes.limits.paced_send_bytes = 4 << 10;
    for (id, len_bytes) in (0..).zip([8, 5000, 8, 6000]) {
        ends[1].send(id, 0, 0, len_bytes);
    }
    let story = exchange_frames(&mut ends).into_iter().filter_map(|(frame, _)| match frame {
        Frame::Want { payload_bytes, .. } => Some(("want", payload_bytes)),
        Frame::Eager { envelope } => Some(("eager", envelope.len_bytes)),
        _ => None,
    });
    let expected =
        [("eager", 8), ("want", 5000), ("eager", 5000), ("eager", 8), ("want", 6000), ("eager", 6000)];
    assert_eq!(story.collect::<Vec<_>>(), expected);
}

#[test]
fn communicators_of_one_list_have_contexts_of_their_own_that_keep_their_class() {
    let child =
        |ranks: [u64; 2], number| Context::WORLD.child(Descent::Members { digest: digest(ranks), number });
    let contexts = [
        child([0, 1], 0),
        child([0, 1], 1),
        child([1, 0], 0),
        Context::WORLD.child(Descent::Dup { number: 0 }),
    ];
    let mut end = connected();
    for (index, &context) in contexts.iter().enumerate() {
        assert_eq!((context.0 % 4, context.for_collectives().0 % 4), (0, 1));
        assert!(!end.endpoint.is_dropped(context), "context {index} is that of an earlier communicator");
        end.endpoint.drop_context(context, &mut end.lanes);
        assert!(end.endpoint.is_dropped(context) && !end.endpoint.is_dropped(context.for_collectives()));
    }
}

#[test]
fn a_class_that_does_not_exist_is_refused() {
    let frames = [
        Frame::Held { class: Class::User },
        Frame::Eager { envelope: Envelope::new(Context::WORLD, 0, 0) },
        Frame::Seek { subject: subject(None) },
    ];
    for (frame, class) in frames.into_iter().flat_map(|frame| [(frame, 2), (frame, 3)]) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        bytes[1] = class;
        assert_eq!(Frame::decode(&mut &bytes[..]), Err(Violation("a class of unknown kind")), "{frame:?}");
    }
}

fn take_frames(end: &mut End) -> impl Iterator<Item = Frame> {
    end.lanes.actions.drain(..).filter_map(|action| match action {
        Action::Transmit(1, frame) => Some(frame),
        _ => None,
    })
}

fn subject(tag: Option<u64>) -> Subject {
    Subject { context: Context::WORLD, tag }
}

#[test]
fn a_run_offers_every_sought_message_once_and_in_order() {
    let (mut end, class) = (connected(), Class::User);
    for (id, tag) in (0..).zip([9, 1, 9, 2, 1, 2, 9, 1]) {
        end.send(id, 1, tag, 0);
    }
    let mut hear = |frame| {
        end.hear(1, frame).unwrap();
        let offers = take_frames(&mut end).filter_map(|frame| match frame {
            Frame::Offer { id, follows, .. } => Some((id.0, follows)),
            _ => None,
        });
        offers.collect::<Vec<_>>()
    };
    let accept = Frame::Answer { class, accepted: true };
    assert_eq!(hear(Frame::Seek { subject: subject(Some(1)) }), []);
    assert_eq!(hear(Frame::Seek { subject: subject(Some(2)) }), []);
    assert_eq!(hear(Frame::Grant { class, credit_bytes: 0 }), []);
    assert_eq!(hear(Frame::Supply { class, credit_bytes: 0, advice: Advice::Hold }), [(1, false), (3, true)]);
    assert_eq!(hear(Frame::Seek { subject: subject(None) }), []);
    assert_eq!(hear(accept), []);
    assert_eq!(hear(accept), [(0, false), (2, true), (4, true), (5, true)]);
}

#[test]
fn an_offer_cannot_overtake_one_of_its_run_that_was_declined() {
    let mut end = connected();
    end.hear(1, Frame::Held { class: Class::User }).unwrap();
    let offer = |end: &mut End, tag, follows| {
        let (id, envelope) = (RequestId(tag), Envelope::new(Context::WORLD, tag, 0));
        end.hear(1, Frame::Offer { id, envelope, epoch: 1, follows }).unwrap();
        take_frames(end).any(|frame| matches!(frame, Frame::Answer { accepted: true, .. }))
    };
    // The sender knows of any tag, but not of the oldest receive, which its first offer fits.
    let first = end.receive(0, None, 0);
    let unknown = end.receive(1, Some(7), 0);
    end.receive(2, None, 0);
    end.endpoint.withdraw(RequestId(0), first, &mut end.lanes);
    assert!(!offer(&mut end, 7, false));
    end.endpoint.withdraw(RequestId(1), unknown, &mut end.lanes);
    assert!(!offer(&mut end, 8, true), "the last receive is now due the message with tag 7");
    assert!(offer(&mut end, 7, false));
}

#[test]
fn hostile_scripts_get_requests_matched() {
    let mut runner = TestRunner::new(seeded(0));
    let mut script = || vec(any::<u8>(), 4000).new_tree(&mut runner).unwrap().current();
    assert!((0..20).map(|_| play(&script())).sum::<usize>() > 100);
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn no_frames_break_an_endpoint(script in vec(any::<u8>(), 0..6000)) {
        play(&script);
    }

    #[test]
    fn a_frame_survives_the_wire_and_no_part_of_it_is_taken(choices: [u8; 16], id: u64, len_bytes: u64) {
        let (frame, mut bytes) = (Script(&choices).frame(RequestId(id), len_bytes), Vec::new());
        frame.encode(&mut bytes);
        prop_assert!(bytes.len() <= MAX_FRAME_BYTES);
        for len in 0..bytes.len() {
            let mut part = &bytes[..len];
            prop_assert_eq!((Frame::decode(&mut part), part.len()), (Ok(None), len));
        }
        bytes.push(7);
        let mut rest = &bytes[..];
        prop_assert_eq!((Frame::decode(&mut rest), rest), (Ok(Some(frame)), &[7][..]));
    }

    #[test]
    fn the_longest_stub_is_always_enough_to_decide(
        kind in 0..40u8,
        rest in vec(prop_oneof![0..2u8, any::<u8>()], MAX_FRAME_BYTES - 1),
    ) {
        prop_assert_ne!(Frame::decode(&mut &[&[kind][..], &rest].concat()[..]), Ok(None));
    }

    #[test]
    fn a_chunk_header_is_refused_or_means_what_it_says(mut header: [u8; CHUNK_HEADER_BYTES], flag in 0..3u8) {
        header[0] = flag;
        prop_assert_eq!(Chunk::decode(&header).ok().map(|chunk| chunk.encode()), (flag < 2).then_some(header));
    }
}

/// Carries frames between ranks 0 and 1 until neither has more, and gives each with where its payload went.
fn exchange_frames(ends: &mut [End; 2]) -> Vec<(Frame, Landing)> {
    let mut frames = Vec::new();
    while let Some((from, action)) =
        (0..2).find_map(|rank| Some((rank, ends[rank].lanes.actions.pop_front()?)))
    {
        match action {
            Action::Transmit(0 | 1, frame) | Action::TransmitLast(0 | 1, frame, _) => {
                frames.push((frame, ends[1 - from].hear(from as Rank, frame).unwrap()));
            }
            Action::AwaitTurn(turn, len_bytes) => {
                let End { endpoint, lanes } = &mut ends[from];
                assert!(endpoint.give_turn(turn, len_bytes.min(32 << 10), lanes));
            }
            _ => {}
        }
    }
    frames
}

/// The same, but gives only the payloads that had been announced.
fn converse(ends: &mut [End; 2]) -> Vec<(u64, Landing)> {
    let data = exchange_frames(ends).into_iter().filter(|(frame, _)| matches!(frame, Frame::Data { .. }));
    data.map(|(frame, landing)| (frame.payload_bytes(), landing)).collect()
}

#[test]
fn a_paced_or_huge_transfer_can_be_sent_inline() {
    for (paced, len_bytes) in [(true, 1 << 20), (false, 5 << 30)] {
        let mut ends = [0, 1].map(|rank| End::connected(rank, 4, 1 << 20));
        if paced {
            ends[0].lanes.limits.paced_receive_bytes = 4 << 10;
        }
        ends[0].receive(1, None, len_bytes);
        ends[1].send(2, 0, 0, len_bytes);
        assert!(converse(&mut ends).is_empty());
        ends[1].endpoint.send_inline(0, &mut ends[1].lanes);
        let payloads = converse(&mut ends);
        assert!(matches!(payloads[..], [(len, Landing::Request(RequestId(1), _))] if len == len_bytes));
        // Nothing more is cleared, which the sender would take for a violation.
        assert!(!ends[0].endpoint.give_turn(Turn::Transfer(1, RequestId(2)), 1, &mut ends[0].lanes));
        assert!(converse(&mut ends).is_empty());
    }
}

#[test]
fn with_no_budget_a_message_costs_the_same_frames_among_any_number_of_receives() {
    const COUNT: u64 = 1000;
    let mut ends = [0, 1].map(|rank| End::connected(rank, 2, 0));
    for tag in 0..COUNT {
        ends[0].receive(tag, Some(tag), 0);
    }
    let mut frames = 0;
    for tag in 0..COUNT {
        ends[1].send(tag, 0, tag, 0);
        frames += exchange_frames(&mut ends).len() as u64;
    }
    assert_eq!(ends[0].endpoint.unmatched().count(), 0);
    assert!(frames < 12 * COUNT, "{frames} frames");
}
