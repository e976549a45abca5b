//! A message never vanishes because the handle of its receive was dropped.

use std::time::Duration;

use ringway::{Comm, Error, Message, Request, Source, Tag};

use crate::harness::{self, Job, Signal, assert_pattern, pattern, recv_pattern};

const LARGE: usize = 8 << 20;

fn drop_when_done<B>(request: Request<B>) {
    harness::eventually("the receive is done", || request.is_done());
}

#[test]
fn every_kind_of_receive_passes_its_message_on_when_it_is_dropped() {
    let kinds: [fn(&Comm, usize); 5] = [
        |world, source| drop_when_done(world.irecv(source, 1, vec![0u8; LARGE])),
        |world, source| drop_when_done(world.irecv_vec::<u32>(source, Tag::Any)),
        |world, source| drop_when_done(world.iclaim(source, 1)),
        |world, source| drop_when_done(world.irecv_vec::<u8>(source, 1).erase()),
        |world, source| drop_when_done(world.claim(source, 1).unwrap().irecv(vec![0u8; LARGE])),
    ];
    for budget in ["16MiB", "0"] {
        Job::new(2).set("memory_budget", budget).run(|world| {
            for (peer, len) in
                [0, 1].into_iter().flat_map(|step| [0, 100, LARGE].map(|len| (world.rank() ^ step, len)))
            {
                let sends = [len, 7].map(|len| world.isend(peer, 1, pattern(len, 1)));
                kinds.iter().for_each(|kind| kind(world, peer));
                recv_pattern(world, peer, 1, len);
                recv_pattern(world, peer, 1, 7);
                assert!(ringway::wait_all(sends).iter().all(Result::is_ok));
            }
            assert!(world.stats().peers.iter().all(|peer| peer.received_messages == 6));
        });
    }
}

#[test]
fn messages_keep_their_order_in_whatever_order_their_receives_are_dropped() {
    const COUNT: u64 = 20_000;
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            return (0..COUNT).for_each(|number| _ = world.send(0, number % 3, &[number]).unwrap());
        }
        let receives: Vec<_> = (0..COUNT / 2).map(|_| world.irecv(1, Tag::Any, vec![0u64])).collect();
        harness::eventually("they are done", || receives.last().unwrap().is_done());
        let (even, odd): (Vec<_>, Vec<_>) =
            receives.into_iter().enumerate().partition(|(nth, _)| nth % 2 == 0);
        even.into_iter().chain(odd.into_iter().rev()).for_each(drop);
        for number in 0..COUNT {
            let tag = if number % 2 == 0 { Tag::Any } else { Tag::Is(number % 3) };
            assert_eq!(world.recv_vec::<u64>(Source::Any, tag).unwrap().buffer, [number]);
        }
    });
}

#[test]
fn a_message_that_is_still_arriving_goes_to_the_next_receive_and_is_not_overtaken() {
    const LEN: usize = 20_000;
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            let large = world.issend(0, 1, pattern(LEN, 1));
            world.send(0, 1, &[7u8]).unwrap();
            world.ssend(0, 2, &[0u8]).unwrap();
            harness::signal(1, Signal::STOP);
            return drop(large.wait().unwrap());
        }
        world.recv(1, 2, &mut [0u8]).unwrap();
        harness::process::wait_until_stopped(1);
        (0..2).for_each(|_| drop(world.irecv_vec::<u8>(1, 1)));
        // Each of these matches it in turn.
        drop((0..5000).map(|_| world.irecv(1, 1, vec![0u8; LEN])).collect::<Vec<_>>());
        let next = world.irecv_vec::<u8>(1, 1).wait_timeout(Duration::from_millis(20)).unwrap_err();
        harness::signal(1, Signal::CONT);
        assert_pattern(&next.wait().unwrap().buffer, LEN, 1);
        assert_eq!(world.recv_vec::<u8>(1, 1).unwrap().buffer, [7]);
    });
}

#[test]
fn a_cancel_loses_to_a_claim_and_its_send_ends_before_that_is_received() {
    type Claim = Request<Option<Message>>;
    let uses: [fn(&Comm, usize, usize, Claim); 4] = [
        |_, _, len, claim| {
            let received = claim.wait().unwrap().buffer.unwrap().irecv(vec![0u8; len]);
            assert_pattern(&received.wait().unwrap().buffer, len, 1);
        },
        |world, peer, len, claim| {
            drop(claim);
            recv_pattern(world, peer, 1, len);
        },
        |_, _, _, claim| drop(claim.wait().unwrap()),
        |_, _, _, claim| {
            let result = claim.wait().unwrap().buffer.unwrap().recv(&mut [0u8]);
            assert!(matches!(result, Err(Error::Truncated { .. })), "{result:?}");
        },
    ];
    for (budget, sharing) in [("16MiB", "auto"), ("16MiB", "off"), ("0", "auto")] {
        Job::new(2).set("memory_budget", budget).set("shared_memory", sharing).run(|world| {
            for (step, len) in [(0, 2), (0, LARGE), (1, 2), (1, LARGE)] {
                for use_claim in uses {
                    let peer = world.rank() ^ step;
                    let (send, claim) = (world.issend(peer, 1, pattern(len, 1)), world.iclaim(peer, 1));
                    harness::eventually("the message is claimed", || claim.is_done());
                    world.barrier().unwrap();
                    send.cancel();
                    send.wait().unwrap();
                    world.barrier().unwrap();
                    use_claim(world, peer, len, claim);
                    assert_eq!(world.try_probe(peer, 1), Ok(None));
                    world.barrier().unwrap();
                }
            }
            assert_eq!(world.as_raw().requests().is_empty(), Ok(true));
        });
    }
}
