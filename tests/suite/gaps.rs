//! The prefix rule: nothing that a lost rank sent takes the place of an earlier message that was lost with it.

use ringway::{Comm, Error, Source, Tag};

use crate::harness::{self, Job, Signal, pattern, recv_pattern};

const LARGE: usize = 8 << 20;

/// Rank 1 sends messages of these tags and lengths, and is killed once rank 0 has heard of them all. Rank 0 runs
/// `before` just before that, and `after` once it knows of the loss.
fn with_a_lost_sender<T>(messages: &[(u64, usize)], before: impl Fn(&Comm) -> T, after: impl Fn(&Comm, T)) {
    Job::new(3).expect_killed(1).run(|world| {
        let side = world.dup().unwrap();
        match world.rank() {
            0 => {
                side.recv(1, 0, &mut [0u8]).unwrap();
                harness::process::wait_until_stopped(1);
                let held = before(world);
                harness::signal(1, Signal::KILL);
                assert_lost(side.probe(1, 0));
                after(world, held);
                harness::announce("checked");
            }
            1 => {
                for &(tag, len) in messages {
                    drop(world.isend(0, tag, pattern(len, tag)));
                }
                side.ssend(0, 0, &[0u8]).unwrap();
                harness::signal(1, Signal::STOP);
            }
            _ => {
                world.send(0, 9, &pattern(9, 9)).unwrap();
                harness::wait_for("checked");
            }
        }
    });
}

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(outcome: Result<T, impl Into<Error>>) {
    let outcome = outcome.map_err(Into::into);
    assert!(matches!(outcome, Err(Error::PeerLost { rank: 1, .. })), "{outcome:?}");
}

#[test]
fn the_receive_at_a_gap_fails_and_so_do_those_after_it() {
    with_a_lost_sender(
        &[(1, 10), (1, LARGE), (1, 20), (1, 30)],
        |_| (),
        |world, ()| {
            recv_pattern(world, 1, 1, 10);
            assert_lost(world.recv(1, 1, &mut [0u8; 100]));
            assert_lost(world.recv(1, 1, &mut [0u8; 100]));
            assert_lost(world.probe(1, Tag::Any));
        },
    );
}

#[test]
fn whole_messages_are_received_until_a_request_reaches_the_gap() {
    with_a_lost_sender(
        &[(1, 10), (2, LARGE), (3, 30), (4, 40)],
        |_| (),
        |world, ()| {
            recv_pattern(world, 1, 3, 30);
            assert_lost(world.try_probe(1, 2));
            assert_lost(world.probe(1, 4));
            recv_pattern(world, 1, 1, 10);
        },
    );
}

#[test]
fn a_receive_from_any_source_hears_of_the_gap_once_and_goes_on_with_other_ranks() {
    with_a_lost_sender(
        &[(9, LARGE), (9, 20)],
        |_| (),
        |world, ()| {
            assert_lost(world.recv(Source::Any, 9, &mut [0u8; 100]));
            assert_eq!(world.recv(Source::Any, 9, &mut [0u8; 100]).unwrap().source, 2);
            assert_eq!(world.try_probe(Source::Any, Tag::Any), Ok(None));
        },
    );
}

#[test]
fn nothing_follows_a_message_that_was_matched_and_never_came() {
    let messages = [(1, LARGE), (1, 20)];
    with_a_lost_sender(
        &messages,
        |world| world.irecv_vec::<u8>(1, 1),
        |world, receive| {
            assert_lost(receive.wait());
            assert_lost(world.probe(1, 1));
        },
    );
    with_a_lost_sender(
        &messages,
        |world| world.claim(1, 1).unwrap(),
        |world, message| {
            assert_lost(message.recv(&mut vec![0u8; LARGE]));
            assert_lost(world.probe(1, 1));
        },
    );
    with_a_lost_sender(
        &messages,
        |world| drop(world.irecv_vec::<u8>(1, 1)),
        |world, ()| {
            assert_lost(world.probe(1, 1));
        },
    );
}

#[test]
fn a_dropped_receive_passes_on_no_message_from_behind_a_gap() {
    let post = |world: &Comm| [(); 2].map(|()| world.irecv_vec::<u8>(1, 1));
    with_a_lost_sender(&[(1, LARGE), (1, 20)], post, |world, receives| {
        drop(receives);
        assert_lost(world.probe(1, 1));
    });
}

#[test]
fn a_dropped_receive_passes_on_the_news_of_a_loss() {
    with_a_lost_sender(
        &[],
        |world| world.irecv_vec::<u8>(Source::Any, 1),
        |world, receive| {
            assert!(receive.is_done());
            drop(receive);
            drop(world.iprobe(Source::Any, 1));
            assert_lost(world.probe(Source::Any, 1));
            assert_eq!(world.try_probe(Source::Any, 1), Ok(None));
        },
    );
}
