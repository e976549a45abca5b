mod hostile;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use self::hostile::{Script, play};
use super::*;
use crate::backlog::MAX_SOUGHT;
use crate::{
    Advice, CHUNK_HEADER_BYTES, Chunk, ENTRY_BYTES, Envelope, Frame, Intent, MAX_FRAME_BYTES, Pattern,
    Subject, seeded,
};

/// Rank 0, with a link to each of three peers.
fn connected() -> Endpoint {
    let mut endpoint =
        Endpoint::new(0, 4, Limits { memory_budget_bytes: 1 << 20, eager_limit_bytes: 1 << 16 });
    (1..4).for_each(|peer| endpoint.handle_connected(peer));
    endpoint
}

#[test]
fn a_peer_cannot_seek_without_bound() {
    let mut endpoint = connected();
    let mut seek = |tag| endpoint.handle_frame(1, Frame::Seek { subject: subject(Some(tag)) });
    assert!((0..MAX_SOUGHT as u64).all(|tag| seek(tag).is_ok()));
    assert!(seek(u64::MAX).is_err());
}

#[test]
fn a_peer_cannot_queue_for_turns_without_bound() {
    let mut endpoint = connected();
    (1..4).for_each(|peer| _ = endpoint.handle_frame(peer, Frame::Congested));
    let want = Frame::Want { class: Class::User, payload_bytes: 64 << 10 };
    assert!((1..4).all(|peer| endpoint.handle_frame(peer, want).is_ok()));
    assert!(endpoint.handle_frame(3, want).is_err(), "its first question has had no answer");
}

/// Posts a receive for an empty message of rank 1's, which then comes.
fn hear_expected(endpoint: &mut Endpoint) {
    endpoint.receive(RequestId(0), Pattern { source: Some(1), subject: subject(None) }, Intent::Receive(0));
    let landing = endpoint.handle_frame(1, Frame::Eager { envelope: Envelope::new(Context::WORLD, 0, 0) });
    assert!(matches!(landing, Ok(Landing::Request(..))));
}

fn take_grants(endpoint: &mut Endpoint) -> usize {
    take_frames(endpoint).filter(|frame| matches!(frame, Frame::Grant { .. })).count()
}

#[test]
fn credit_rides_with_replies_and_leaves_alone_only_when_there_are_none() {
    let mut endpoint = connected();
    endpoint.handle_frame(1, Frame::Grant { class: Class::User, credit_bytes: 1000 * ENTRY_BYTES }).unwrap();
    take_grants(&mut endpoint);
    for _ in 0..1000 {
        hear_expected(&mut endpoint);
        assert_eq!(take_grants(&mut endpoint), 0);
        assert!(endpoint.try_send_eager(1, &Envelope::new(Context::WORLD, 0, 0)));
        take_grants(&mut endpoint);
    }
    (0..1000).for_each(|_| hear_expected(&mut endpoint));
    assert!(take_grants(&mut endpoint) > 0);
}

fn take_frames(endpoint: &mut Endpoint) -> impl Iterator<Item = Frame> {
    std::iter::from_fn(|| endpoint.poll_action()).filter_map(|action| match action {
        Action::Transmit(1, frame) => Some(frame),
        _ => None,
    })
}

fn subject(tag: Option<u64>) -> Subject {
    Subject { context: Context::WORLD, tag }
}

#[test]
fn a_run_offers_every_sought_message_once_and_in_order() {
    let (mut endpoint, class) = (connected(), Class::User);
    for (id, tag) in (0..).zip([9, 1, 9, 2, 1, 2, 9, 1]) {
        endpoint.send(RequestId(id), 1, Envelope::new(Context::WORLD, tag, 0), false, Vec::new);
    }
    let mut hear = |frame| {
        endpoint.handle_frame(1, frame).unwrap();
        let offers = take_frames(&mut endpoint).filter_map(|frame| match frame {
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
    let mut endpoint = connected();
    endpoint.handle_frame(1, Frame::Held { class: Class::User }).unwrap();
    let receive = |endpoint: &mut Endpoint, id, tag| {
        endpoint.receive(
            RequestId(id),
            Pattern { source: Some(1), subject: subject(tag) },
            Intent::Receive(0),
        )
    };
    let offer = |endpoint: &mut Endpoint, tag, follows| {
        let (id, envelope) = (RequestId(tag), Envelope::new(Context::WORLD, tag, 0));
        endpoint.handle_frame(1, Frame::Offer { id, envelope, epoch: 1, follows }).unwrap();
        take_frames(endpoint).any(|frame| matches!(frame, Frame::Answer { accepted: true, .. }))
    };
    // The sender knows of any tag, but not of the oldest receive, which its first offer fits.
    let first = receive(&mut endpoint, 0, None);
    let unknown = receive(&mut endpoint, 1, Some(7));
    receive(&mut endpoint, 2, None);
    endpoint.withdraw(RequestId(0), first);
    assert!(!offer(&mut endpoint, 7, false));
    endpoint.withdraw(RequestId(1), unknown);
    assert!(!offer(&mut endpoint, 8, true), "the last receive is now due the message with tag 7");
    assert!(offer(&mut endpoint, 7, false));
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
    fn the_shortcut_for_eager_frames_decodes_as_the_long_way_does(choices: [u8; 16], tail in vec(any::<u8>(), 0..9), len_bytes in 0..9u64) {
        let eager = Frame::Eager { envelope: Envelope::new(Context(u64::from(choices[1])), 3, len_bytes) };
        for frame in [eager, Script(&choices).frame(RequestId(0), len_bytes)] {
            let mut bytes = Vec::new();
            frame.encode(&mut bytes);
            bytes.extend(&tail);
            let mut rest = &bytes[..];
            let expected = match (frame, tail.split_at_checked(frame.payload_bytes() as usize)) {
                (Frame::Eager { envelope }, Some((payload, after))) => (Some((envelope, payload)), after),
                _ => (None, rest),
            };
            prop_assert_eq!((Frame::decode_whole_eager(&mut rest), rest), expected);
        }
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
fn exchange_frames(ends: &mut [Endpoint; 2]) -> Vec<(Frame, Landing)> {
    let mut frames = Vec::new();
    while let Some((from, action)) = (0..2).find_map(|rank| Some((rank, ends[rank].poll_action()?))) {
        if let Action::Transmit(0 | 1, frame) | Action::TransmitLast(0 | 1, frame, _) = action {
            frames.push((frame, ends[1 - from].handle_frame(from as Rank, frame).unwrap()));
        }
    }
    frames
}

/// The same, but gives only the payloads that had been announced.
fn converse(ends: &mut [Endpoint; 2]) -> Vec<(u64, Landing)> {
    let data = exchange_frames(ends).into_iter().filter(|(frame, _)| matches!(frame, Frame::Data { .. }));
    data.map(|(frame, landing)| (frame.payload_bytes(), landing)).collect()
}

#[test]
fn with_no_bulk_lane_a_paced_or_huge_transfer_takes_the_control_lane() {
    for (paced, len_bytes) in [(true, 1 << 20), (false, 5 << 30)] {
        let limits = Limits { memory_budget_bytes: 1 << 20, eager_limit_bytes: 1 << 16 };
        let mut ends = [connected(), Endpoint::new(1, 4, limits)];
        ends[1].handle_connected(0);
        if paced {
            (1..4).for_each(|peer| _ = ends[0].handle_frame(peer, Frame::Congested));
        }
        ends[0].receive(
            RequestId(1),
            Pattern { source: Some(1), subject: subject(None) },
            Intent::Receive(len_bytes),
        );
        ends[1].send(RequestId(2), 0, Envelope::new(Context::WORLD, 0, len_bytes), false, Vec::new);
        assert!(converse(&mut ends).is_empty());
        ends[1].handle_no_bulk_lane(0);
        let payloads = converse(&mut ends);
        assert!(matches!(payloads[..], [(len, Landing::Request(RequestId(1), _))] if len == len_bytes));
        // Nothing more is cleared, which the sender would take for a violation.
        (0..3).for_each(|_| _ = ends[0].handle_pace_tick());
        assert!(converse(&mut ends).is_empty());
    }
}

#[test]
fn with_no_budget_a_message_costs_the_same_frames_among_any_number_of_receives() {
    const COUNT: u64 = 1000;
    let limits = Limits { memory_budget_bytes: 0, eager_limit_bytes: 1 << 16 };
    let mut ends = [0, 1].map(|rank| Endpoint::new(rank, 2, limits));
    (0..2).for_each(|rank| ends[rank].handle_connected(1 - rank as Rank));
    for tag in 0..COUNT {
        ends[0].receive(
            RequestId(tag),
            Pattern { source: Some(1), subject: subject(Some(tag)) },
            Intent::Receive(0),
        );
    }
    let mut frames = 0;
    for tag in 0..COUNT {
        ends[1].send(RequestId(tag), 0, Envelope::new(Context::WORLD, tag, 0), false, Vec::new);
        frames += exchange_frames(&mut ends).len() as u64;
    }
    assert_eq!(ends[0].unmatched().count(), 0);
    assert!(frames < 12 * COUNT, "{frames} frames");
}
