//! Waiting for requests in every way, and cancelling them.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ringway::{CompletionQueue, Error, Source, Tag, wait_all, wait_any, wait_any_timeout};
use rustix::event::{PollFd, PollFlags, poll};

use crate::harness::{self, Job, PATIENCE, assert_pattern, pattern, recv_pattern};

const MOMENT: Duration = Duration::from_millis(20);
const LARGE: usize = 1 << 20;

#[test]
fn a_wait_that_times_out_leaves_the_request_alive() {
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            harness::wait_for("timed out");
            world.send(0, 1, &pattern(16, 1)).unwrap();
            recv_pattern(world, 0, 2, LARGE);
            return;
        }
        let requests = [world.irecv(1, 1, vec![0u8; 16]), world.isend(1, 2, pattern(LARGE, 2))];
        let [receive, send] = requests.map(|request| {
            let (request, start) = (request.wait_timeout(Duration::ZERO).unwrap_err(), Instant::now());
            let request = request.wait_timeout(MOMENT).unwrap_err();
            assert!(start.elapsed() >= MOMENT && !request.is_done());
            request
        });
        harness::announce("timed out");
        assert_pattern(&receive.wait_timeout(Duration::MAX).unwrap().unwrap().buffer, 16, 1);
        harness::eventually("the send is done", || send.is_done());
        send.wait_timeout(Duration::ZERO).unwrap().unwrap();
    });
}

#[test]
fn cancel_wins_for_what_is_unmatched_without_the_peers_application() {
    for budget in ["16MiB", "0"] {
        Job::new(2).set("memory_budget", budget).run(|world| {
            if world.rank() == 1 {
                harness::wait_for("cancelled");
                assert_eq!(world.recv_vec::<u8>(0, Tag::Any).unwrap().buffer, b"kept");
                world.send(0, 0, b"kept").unwrap();
                return;
            }
            for peer in [0, 1] {
                let requests = [
                    world.irecv(peer, 0, pattern(LARGE, 1)),
                    world.isend(peer, 1, pattern(LARGE, 1)),
                    world.issend(peer, 2, pattern(LARGE, 1)),
                ];
                for request in requests.map(|request| request.wait_timeout(MOMENT).unwrap_err()) {
                    (0..2).for_each(|_| request.cancel());
                    let failed = request.wait().unwrap_err();
                    assert_eq!(failed.error, Error::Cancelled);
                    assert_pattern(&failed.buffer, LARGE, 1);
                }
            }
            harness::announce("cancelled");
            world.send(1, 3, b"kept").unwrap();
            assert_eq!(world.recv_vec::<u8>(Source::Any, Tag::Any).unwrap().buffer, b"kept");
        });
    }
}

#[test]
fn cancel_loses_once_the_message_is_matched() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            let send = world.isend(1, 0, pattern(16 * LARGE, 0));
            world.recv::<u8>(1, 1, &mut []).unwrap();
            send.cancel();
            return drop(send.wait().unwrap());
        }
        world.probe(0, 0).unwrap();
        let receive = world.irecv(0, 0, vec![0u8; 16 * LARGE]);
        receive.cancel();
        world.send::<u8>(0, 1, &[]).unwrap();
        assert_pattern(&receive.wait().unwrap().buffer, 16 * LARGE, 0);
    });
}

/// Mostly eager, now and then through a bulk lane.
fn len_of(number: u64) -> usize {
    if number % 50 == 7 { 200_000 } else { 8 + number as usize % 64 }
}

/// From nothing to several round trips, so that a cancel meets every stage of a message's way.
fn head_start(number: u64) -> Duration {
    Duration::from_micros(number * 7 % 200).saturating_sub(Duration::from_micros(60))
}

#[test]
fn a_cancel_that_races_with_arrival_loses_no_message_and_doubles_none() {
    for (budget, count) in [("16MiB", 3000), ("0", 600)] {
        Job::new(2).set("memory_budget", budget).run(|world| {
            let mut buffer = vec![0u8; 200_000];
            for number in 0..count {
                if world.rank() == 0 {
                    world.recv::<u8>(1, 1, &mut []).unwrap();
                    world.send(1, 0, &pattern(len_of(number), number)).unwrap();
                    continue;
                }
                let receive = world.irecv(Source::Any, 0, buffer);
                world.send::<u8>(0, 1, &[]).unwrap();
                let outcome = receive.wait_timeout(head_start(number)).unwrap_or_else(|receive| {
                    receive.cancel();
                    receive.wait()
                });
                let done = outcome.unwrap_or_else(|failed| {
                    assert_eq!(failed.error, Error::Cancelled);
                    world.irecv(0, 0, failed.buffer).wait().unwrap()
                });
                assert_pattern(&done.buffer[..done.status.bytes as usize], len_of(number), number);
                buffer = done.buffer;
            }
        });
    }
}

#[test]
fn a_send_that_races_with_its_cancel_is_delivered_exactly_if_it_succeeds() {
    const VERDICTS: u64 = u64::MAX;
    for (budget, count) in [("16MiB", 2000), ("0", 600)] {
        Job::new(2).set("memory_budget", budget).run(|world| {
            if world.rank() == 0 {
                let succeeds = |&number: &u64| {
                    let send = world.issend(1, number, pattern(len_of(number), number));
                    let outcome = send.wait_timeout(head_start(number)).unwrap_or_else(|send| {
                        send.cancel();
                        send.wait()
                    });
                    outcome.inspect_err(|failed| assert_eq!(failed.error, Error::Cancelled)).is_ok()
                };
                let delivered: Vec<u64> = (0..count).filter(succeeds).collect();
                world.send(1, VERDICTS, &delivered).unwrap();
                return;
            }
            let mut received = Vec::new();
            loop {
                // The probe leaves the cancel a moment in which the message is known but unmatched.
                world.probe(0, Tag::Any).unwrap();
                let done = world.recv_vec::<u8>(0, Tag::Any).unwrap();
                if done.status.tag == VERDICTS {
                    return assert_eq!(done.buffer, received.concat());
                }
                assert_pattern(&done.buffer, len_of(done.status.tag), done.status.tag);
                received.push(done.status.tag.to_ne_bytes());
            }
        });
    }
}

#[test]
fn wait_all_keeps_the_order_and_one_failure_spoils_no_other() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            return (0..5)
                .rev()
                .for_each(|tag| _ = world.send(1, tag, &vec![tag; 1 + usize::from(tag == 2)]));
        }
        let outcomes = wait_all((0..5).map(|tag| world.irecv(0, tag, vec![9u64])));
        let values: Vec<_> = outcomes.into_iter().map(|outcome| Some(outcome.ok()?.buffer[0])).collect();
        assert_eq!(values, [Some(0), Some(1), None, Some(3), Some(4)]);
    });
}

#[test]
fn wait_any_takes_requests_in_the_order_that_they_ended() {
    const ORDER: [u64; 5] = [3, 0, 4, 2, 1];
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            harness::wait_for("posted");
            return ORDER.into_iter().chain([5]).for_each(|tag| _ = world.send(1, tag, &[tag]).unwrap());
        }
        let mut tags = Vec::from_iter(0..5);
        let mut requests: Vec<_> = tags.iter().map(|&tag| world.irecv(0, tag, vec![9u64])).collect();
        assert!(wait_any_timeout(&mut requests, MOMENT).is_none() && requests.len() == 5);
        harness::announce("posted");
        for expected in ORDER {
            let (index, outcome) = wait_any(&mut requests).unwrap();
            assert_eq!((tags.remove(index), outcome.unwrap().buffer[0]), (expected, expected));
            // From here on all have ended, and the lowest index must not win for that.
            world.probe(0, 5).unwrap();
        }
        assert!(wait_any(&mut requests).is_none());
    });
}

#[test]
fn a_completion_queue_gives_each_of_many_requests_to_one_of_its_threads() {
    const COUNT: u64 = 20_000;
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            return (0..COUNT).rev().for_each(|tag| drop(world.isend(1, tag, vec![tag])));
        }
        let queue = CompletionQueue::new();
        (0..COUNT).for_each(|tag| assert_eq!(queue.push(world.irecv(0, tag, vec![0u64])), tag));
        let drain = || {
            let checked = |(key, outcome): (u64, ringway::Outcome<Vec<u64>>)| {
                assert_eq!(outcome.unwrap().buffer, [key]);
            };
            std::iter::from_fn(|| queue.wait()).map(checked).count() as u64
        };
        let counts =
            thread::scope(|scope| [(); 3].map(|()| scope.spawn(drain)).map(|one| one.join().unwrap()));
        assert_eq!((counts.iter().sum::<u64>(), queue.is_empty()), (COUNT, true));
    });
}

#[test]
fn a_completion_queues_descriptor_is_readable_exactly_while_something_has_ended() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            world.recv::<u8>(1, 9, &mut []).unwrap();
            world.send(1, 1, &pattern(LARGE, 1)).unwrap();
            return harness::wait_for("done");
        }
        let queue = CompletionQueue::new();
        let is_readable = |within: Duration| {
            let mut watched = [PollFd::from_borrowed_fd(queue.descriptor().unwrap(), PollFlags::IN)];
            poll(&mut watched, Some(&within.try_into().unwrap())).unwrap() == 1
        };
        let [unwanted, wanted] = [0, 1].map(|tag| queue.push(world.irecv(0, tag, vec![0u8; LARGE])));
        assert!(queue.wait_timeout(MOMENT).is_none() && queue.try_pop().is_none() && !is_readable(MOMENT));
        world.send::<u8>(0, 9, &[]).unwrap();
        assert!(is_readable(PATIENCE));
        queue.cancel(unwanted);
        let (key, outcome) = queue.try_pop().unwrap();
        assert_pattern(&outcome.unwrap().buffer, LARGE, 1);
        assert!(key == wanted && is_readable(Duration::ZERO));
        let (key, outcome) = queue.try_pop().unwrap();
        assert_eq!((key, outcome.unwrap_err().error), (unwanted, Error::Cancelled));
        assert!(!is_readable(Duration::ZERO) && queue.wait().is_none());
        harness::announce("done");
    });
}

/// An executor that polls only when it is woken, so that a lost wake-up is a hang.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn requests_are_futures_that_wake_their_latest_waker() {
    Job::new(2).run(|world| {
        let peer = 1 - world.rank();
        block_on(async {
            for (turn, len) in (0..300).zip([0, 100, LARGE].into_iter().cycle()) {
                let mut receive = world.irecv_vec::<u8>(peer, turn);
                let early = pin!(&mut receive).poll(&mut Context::from_waker(Waker::noop()));
                world.isend(peer, turn, pattern(len, turn)).await.unwrap();
                let outcome = if let Poll::Ready(outcome) = early { outcome } else { receive.await };
                assert_pattern(&outcome.unwrap().buffer, len, turn);
            }
        });
    });
}

#[test]
fn a_waker_that_panics_harms_no_request() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            harness::announce("woken");
            panic!("the executor's bug");
        }
    }
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            harness::wait_for("polled");
            return (0..2).for_each(|tag| _ = world.send(1, tag, &pattern(LARGE, tag)).unwrap());
        }
        let (mut receive, waker) = (world.irecv_vec::<u8>(0, 0), Arc::new(Panics).into());
        assert!(pin!(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
        harness::announce("polled");
        harness::wait_for("woken");
        assert_pattern(&receive.wait().unwrap().buffer, LARGE, 0);
        recv_pattern(world, 0, 1, LARGE);
    });
}
