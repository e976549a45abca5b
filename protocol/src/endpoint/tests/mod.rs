mod hostile;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use self::hostile::{Lanes, Script, play};
use super::*;
use crate::peers::MAX_SOUGHT;
use crate::{
    Advice, CHUNK_HEADER_BYTES, Chunk, ENTRY_BYTES, Envelope, Frame, Intent, MAX_FRAME_BYTES, Pattern,
    Subject, Turn, Violation, seeded,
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
        header[CHUNK_HEADER_BYTES - 1] = flag;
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
            Action::AwaitTurn(turn, _) => {
                let End { endpoint, lanes } = &mut ends[from];
                assert!(endpoint.give_turn(turn, 32 << 10, lanes));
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
