use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const CALLER: Caller = Caller { rank: 7, purpose: Purpose::Bulk };
const TARGET: Rank = 2;

fn member() -> Credentials {
    Credentials::new(b"secret", b"job")
}

/// Runs a handshake, letting `wire` change each of the four messages, and gives each end's result.
fn shake(
    dialer: &Credentials,
    target: Rank,
    verdict: Verdict,
    mut wire: impl FnMut(usize, &mut [u8]),
) -> (Result<Verdict, Refusal>, Option<Result<Caller, Refusal>>) {
    let (mut dialing, mut hello) = Dialing::start(dialer, CALLER, target, [1; 16]);
    wire(0, &mut hello);
    let (answering, mut challenge) = Answering::start(&member(), TARGET, [2; 16], &hello);
    wire(1, &mut challenge);
    let (mut proof, answering) = match (dialing.handle_challenge(&challenge), answering) {
        (Ok(proof), Ok(answering)) => (proof, answering),
        (Err(refusal), answering) => return (Err(refusal), answering.err().map(Err)),
        (Ok(_), Err(refusal)) => panic!("the challenge did not report: {refusal}"),
    };
    wire(2, &mut proof);
    let caller = answering.handle_proof(&proof);
    let mut message = if caller.is_ok() { answering.verdict(verdict) } else { Answering::DENIAL };
    wire(3, &mut message);
    (dialing.handle_verdict(&message), Some(caller))
}

#[test]
fn members_learn_the_caller_and_the_verdict() {
    for (verdict, seen) in [
        (Verdict::Accepted, Ok(Verdict::Accepted)),
        (Verdict::Crossed, Ok(Verdict::Crossed)),
        (Verdict::RankTaken, Err(Refusal::RankTwice { rank: 7 })),
        (Verdict::Unwelcome, Err(Refusal::Unwelcome)),
    ] {
        assert_eq!(shake(&member(), TARGET, verdict, |_, _| ()), (seen, Some(Ok(CALLER))));
    }
}

#[test]
fn both_ends_say_what_differs() {
    for (dialer, target, refusal) in [
        (Credentials::new(b"other", b"job"), TARGET, Refusal::Secret),
        (Credentials::new(b"secret", b"other"), TARGET, Refusal::Job),
        (member(), 3, Refusal::WrongRank { wanted: 3, reached: TARGET }),
    ] {
        assert_eq!(shake(&dialer, target, Verdict::Accepted, |_, _| ()), (Err(refusal), Some(Err(refusal))));
    }
}

#[test]
fn both_ends_name_the_other_version() {
    let refusal = Refusal::Version { theirs: 9 };
    let results = shake(&member(), TARGET, Verdict::Accepted, |_, message| message[VERSION_AT.start] = 9);
    assert_eq!(results, (Err(refusal), Some(Err(refusal))));
}

#[test]
fn no_flipped_bit_opens_a_connection() {
    for (victim, bytes) in [HELLO_BYTES, CHALLENGE_BYTES, PROOF_BYTES, VERDICT_BYTES].into_iter().enumerate()
    {
        for bit in 0..bytes * 8 {
            let (verdict, caller) = shake(&member(), TARGET, Verdict::Accepted, |index, message| {
                if index == victim {
                    message[bit / 8] ^= 1 << (bit % 8);
                }
            });
            assert!(verdict.is_err(), "message {victim}, bit {bit}");
            assert!(victim == 3 || !matches!(caller, Some(Ok(_))), "message {victim}, bit {bit}");
        }
    }
}

#[test]
fn a_proof_is_not_a_verdict() {
    let (mut dialing, hello) = Dialing::start(&member(), CALLER, TARGET, [1; 16]);
    let (_, challenge) = Answering::start(&member(), TARGET, [2; 16], &hello);
    let proof = dialing.handle_challenge(&challenge).unwrap();
    for code in 0..=u8::MAX {
        let mut message = [code; VERDICT_BYTES];
        message[1..].copy_from_slice(&proof);
        assert_eq!(dialing.handle_verdict(&message), Err(Refusal::Secret));
    }
}

#[test]
fn nothing_sent_before_the_proof_depends_on_the_secret() {
    let messages = |secret: &[u8]| {
        let credentials = Credentials::new(secret, b"job");
        let (_, hello) = Dialing::start(&credentials, CALLER, TARGET, [1; 16]);
        (hello, Answering::start(&credentials, TARGET, [2; 16], &hello).1, format!("{credentials:?}"))
    };
    assert_eq!(messages(b"one"), messages(b"two"));
}

#[test]
fn strangers_are_known_by_their_first_bytes() {
    let (_, hello) = Dialing::start(&member(), CALLER, TARGET, [1; 16]);
    assert!((0..=HELLO_BYTES).all(|len| could_begin_hello(&hello[..len])));
    assert!(!could_begin_hello(b"G"));
}

/// One end of a stream that moves a single byte, and then would block.
struct Trickle<'a> {
    incoming: &'a mut VecDeque<u8>,
    outgoing: &'a mut VecDeque<u8>,
    has_moved: bool,
}

impl Read for Trickle<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let blocks = std::mem::replace(&mut self.has_moved, true) || self.incoming.is_empty();
        if blocks { Err(ErrorKind::WouldBlock.into()) } else { self.incoming.read(&mut room[..1]) }
    }
}

impl Write for Trickle<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let blocks = std::mem::replace(&mut self.has_moved, true);
        if blocks { Err(ErrorKind::WouldBlock.into()) } else { self.outgoing.write(&bytes[..1]) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_handshake_goes_on_where_the_stream_would_block() {
    for (credentials, expected) in [
        (member(), Ok(Verdict::Crossed)),
        (Credentials::new(b"other", b"job"), Err(Refusal::Secret)),
        (Credentials::new(b"secret", b"other"), Err(Refusal::Job)),
    ] {
        let mut dialer = Dialer::new(&credentials, CALLER, TARGET, [1; 16]);
        let mut answerer = Answerer::new(&member(), TARGET, [2; 16]);
        let (mut there, mut back) = (VecDeque::new(), VecDeque::new());
        let (mut answer, mut key) = (None, None);
        let reply = (0..1000).find_map(|_| {
            answer = answerer
                .advance(&mut Trickle { incoming: &mut there, outgoing: &mut back, has_moved: false })
                .ok();
            if answer == Some(Answer::Authenticated(CALLER)) {
                key = Some(answerer.decide(Verdict::Crossed));
            }
            let reply =
                dialer.advance(&mut Trickle { incoming: &mut back, outgoing: &mut there, has_moved: false });
            reply.ok().filter(|&reply| reply != Reply::Challenged)
        });
        assert_eq!(reply, Some(expected.map_or_else(Reply::Refused, Reply::Concluded)));
        assert_eq!(
            answer,
            Some(expected.map_or_else(Answer::Refused, |verdict| Answer::Concluded(CALLER, verdict)))
        );
        assert_eq!(key, expected.ok().map(|_| dialer.session_key()));
    }
}

#[test]
fn a_stranger_is_refused_at_its_first_byte_and_told_nothing() {
    let (mut incoming, mut outgoing) = (VecDeque::from(*b"G"), VecDeque::new());
    let mut stream = Trickle { incoming: &mut incoming, outgoing: &mut outgoing, has_moved: false };
    let mut answerer = Answerer::new(&member(), TARGET, [2; 16]);
    let answers = [(); 2].map(|()| answerer.advance(&mut stream).unwrap());
    assert_eq!(answers, [Answer::Refusing, Answer::Refused].map(|answer| answer(Refusal::NotRingway)));
    assert!(outgoing.is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_recorded_handshake_is_worthless_under_a_new_nonce(old: Nonce, new: Nonce, other: Nonce) {
        prop_assume!(old != new);
        let (mut dialing, hello) = Dialing::start(&member(), CALLER, TARGET, other);
        let (_, challenge) = Answering::start(&member(), TARGET, old, &hello);
        let recorded_proof = dialing.handle_challenge(&challenge).unwrap();
        let answering = Answering::start(&member(), TARGET, new, &hello).0.unwrap();
        prop_assert_eq!(answering.handle_proof(&recorded_proof), Err(Refusal::Secret));

        let (_, hello) = Dialing::start(&member(), CALLER, TARGET, old);
        let (answering, challenge) = Answering::start(&member(), TARGET, other, &hello);
        let recorded_verdict = answering.unwrap().verdict(Verdict::Accepted);
        let (mut dialing, _) = Dialing::start(&member(), CALLER, TARGET, new);
        dialing.handle_challenge(&challenge).unwrap();
        prop_assert_eq!(dialing.handle_verdict(&recorded_verdict), Err(Refusal::Secret));
    }

    #[test]
    fn noise_after_any_valid_beginning_is_refused(victim in 0..4usize, keep in 0..24usize, noise: [u8; 64]) {
        let (verdict, _) = shake(&member(), TARGET, Verdict::Accepted, |index, message| {
            if index == victim {
                message.iter_mut().zip(noise).skip(keep).for_each(|(byte, noise)| *byte = noise);
            }
        });
        prop_assert!(verdict.is_err());
    }
}

#[test]
fn a_pass_opens_connections_for_statistics_and_no_others() {
    let pass = Credentials::from_pass(&member().to_pass()).unwrap();
    assert_eq!(shake(&pass, TARGET, Verdict::Accepted, |_, _| {}).1, Some(Err(Refusal::Secret)));

    let caller = Caller { rank: 0, purpose: Purpose::Stats };
    let (mut dialing, hello) = Dialing::start(&pass, caller, TARGET, [1; 16]);
    let (answering, challenge) = Answering::start(&member(), TARGET, [2; 16], &hello);
    assert_eq!(answering.unwrap().handle_proof(&dialing.handle_challenge(&challenge).unwrap()), Ok(caller));
}
