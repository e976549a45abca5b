//! Who holds a buffer when: scopes, panics, and requests that are dropped, forgotten or outlive their thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{mem, thread};

use ringway::{Error, Source, Tag};

use crate::harness::{self, Job, assert_pattern, heap, pattern, recv_pattern};

const LARGE: usize = 8 << 20;

#[test]
fn a_scope_waits_for_requests_that_were_dropped_or_forgotten() {
    Job::new(2).run(|world| {
        let peer = 1 - world.rank();
        let (mut outgoing, mut incoming) = (pattern(3 * LARGE, 0), vec![0u8; 3 * LARGE]);
        let value = world.scope(|scope| {
            let mut pieces = incoming.chunks_mut(LARGE).zip(outgoing.chunks(LARGE));
            let mut post =
                || pieces.next().map(|(to, from)| (scope.irecv(peer, 0, to), scope.issend(peer, 0, from)));
            let (receive, _) = post().unwrap();
            assert_pattern(receive.wait().unwrap().buffer, LARGE, 0);
            drop(post());
            mem::forget(post());
            "the closure's"
        });
        outgoing.fill(0);
        assert_eq!(value, Ok("the closure's"));
        assert_pattern(&incoming, 3 * LARGE, 0);
    });
}

#[test]
fn a_scope_reports_a_failure_that_nobody_waited_for() {
    Job::new(1).run(|world| {
        let (mut short, mut unwanted) = ([0u8; 1], [0u8; 1]);
        let result = world.scope(|scope| {
            scope.irecv(0, 1, &mut unwanted).cancel();
            let _ = (scope.irecv(0, 0, &mut short), scope.isend(0, 0, b"too long"));
        });
        assert!(matches!(result, Err(Error::Truncated { length: 8, .. })), "{result:?}");
    });
}

#[test]
fn a_scope_reports_a_bad_rank_that_nobody_waited_for() {
    Job::new(1).run(|world| {
        let result = world.scope(|scope| drop(scope.isend(1, 0, b"to nobody")));
        assert!(matches!(result, Err(Error::InvalidArgument(_))), "{result:?}");
    });
}

#[test]
fn a_panic_in_a_scope_finishes_what_is_matched_and_withdraws_the_rest() {
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            let (send, receive) = (world.isend(0, 1, pattern(LARGE, 1)), world.irecv_vec::<u8>(0, 2));
            world.probe(0, 3).unwrap();
            world.send::<u8>(0, 9, &[]).unwrap();
            harness::wait_for("unwound");
            assert_pattern(&receive.wait().unwrap().buffer, LARGE, 2);
            assert_eq!(world.recv_vec::<u8>(0, Tag::Any).unwrap().status.tag, 5, "tag 3 was withdrawn");
            world.send(0, 4, &pattern(16, 4)).unwrap();
            return drop(send.wait().unwrap());
        }
        let (mut outgoing, mut matched, mut unmatched) = (pattern(LARGE, 2), vec![0u8; LARGE], [0u8; 16]);
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            world.scope(|scope| {
                mem::forget((scope.isend(1, 2, &outgoing), scope.isend(1, 3, &outgoing)));
                mem::forget((scope.irecv(1, 1, &mut matched), scope.irecv(1, 4, &mut unmatched)));
                world.recv::<u8>(1, 9, &mut []).unwrap();
                panic!("the application's bug")
            })
        }));
        assert_eq!(unwound.unwrap_err().downcast_ref(), Some(&"the application's bug"));
        outgoing.fill(0);
        assert_pattern(&matched, LARGE, 1);
        harness::announce("unwound");
        world.send::<u8>(1, 5, &[]).unwrap();
        recv_pattern(world, 1, 4, 16);
        assert_eq!(unmatched, [0; 16]);
    });
}

#[test]
fn a_scope_whose_body_fails_withdraws_what_is_unmatched() {
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            harness::wait_for("failed");
            assert_eq!(world.recv_vec::<u8>(0, Tag::Any).unwrap().status.tag, 5, "tag 2 was withdrawn");
            world.send(0, 1, &pattern(16, 1)).unwrap();
            return;
        }
        let (outgoing, mut halo, mut short) = (pattern(LARGE, 2), [0u8; 16], [0u8; 1]);
        let failed = world.scope(|scope| {
            let _ = (scope.irecv(1, 1, &mut halo), scope.isend(1, 2, &outgoing));
            let _ = (scope.irecv(0, 3, &mut short), scope.isend(0, 3, b"a later failure"));
            "no number".parse::<u8>()
        });
        assert!(matches!(failed, Ok(Err(_))), "{failed:?}");
        let unclear = world.scope(|scope| {
            drop(scope.irecv(1, 1, &mut halo));
            outgoing.get(LARGE)
        });
        assert_eq!(unclear, Err(Error::Cancelled));

        // A body that succeeds has its requests waited for, whatever the type of its value.
        struct Own;
        let succeeded = world.scope(|scope| {
            let _ = (scope.irecv(1, 1, &mut halo), scope.isend::<u8>(1, 5, &[]));
            harness::announce("failed");
            Ok::<_, Error>(Own)
        });
        assert!(matches!(succeeded, Ok(Ok(Own))) && matches!(world.scope(|_| Own), Ok(Own)));
        assert_pattern(&halo, 16, 1);
    });
}

#[test]
fn a_dropped_send_arrives_and_its_buffer_is_freed_only_then() {
    for zero_copy in ["auto", "always", "never"] {
        Job::new(2).set("zero_copy", zero_copy).run(|world| {
            if world.rank() == 1 {
                harness::wait_for("let go");
                return (0..3).for_each(|_| _ = recv_pattern(world, 0, 0, LARGE));
            }
            let [dropped, forgotten, stray] = [(); 3].map(|()| Arc::<[u8]>::from(pattern(LARGE, 0)));
            drop(world.isend(1, 0, dropped.clone()));
            mem::forget(world.isend(1, 0, forgotten));
            let post = || world.isend(1, 0, stray);
            let outlived_its_thread = thread::scope(|scope| scope.spawn(post).join().unwrap());
            assert_eq!(Arc::strong_count(&dropped), 2);
            harness::announce("let go");
            harness::eventually("the buffer is freed", || Arc::strong_count(&dropped) == 1);
            outlived_its_thread.wait().unwrap();
        });
    }
}

#[test]
fn a_dropped_receive_is_withdrawn_and_a_forgotten_one_is_not() {
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            harness::wait_for("let go");
            return (0..3).for_each(|number| _ = world.send(1, 0, &pattern(LARGE, number)).unwrap());
        }
        drop((world.irecv(Source::Any, Tag::Any, vec![0u8; LARGE]), world.iclaim(0, 0), world.iprobe(0, 0)));
        mem::forget(world.irecv(0, 0, vec![0u8; LARGE]));
        let post = || world.irecv(0, 0, vec![0u8; LARGE]);
        let outlived_its_thread = thread::scope(|scope| scope.spawn(post).join().unwrap());
        harness::announce("let go");
        assert_pattern(&outlived_its_thread.wait().unwrap().buffer, LARGE, 1);
        assert_pattern(&world.recv_vec(0, 0).unwrap().buffer, LARGE, 2);
    });
}

#[test]
fn a_receive_dropped_in_mid_transfer_keeps_its_buffer_until_the_kernel_is_done() {
    use crate::harness::Signal;
    Job::new(2).run(|world| {
        if world.rank() == 0 {
            let send = world.isend(1, 0, pattern(LARGE, 0));
            world.ssend::<u8>(1, 1, &[]).unwrap();
            harness::signal(0, Signal::STOP);
            return drop(send.wait().unwrap());
        }
        world.recv::<u8>(0, 1, &mut []).unwrap();
        harness::process::wait_until_stopped(0);
        let before = heap::live_bytes();
        drop(world.irecv(0, 0, vec![0u8; LARGE]));
        assert!(heap::live_bytes() > before + LARGE / 2, "the buffer was freed early");
        harness::signal(0, Signal::CONT);
        // It holds the message until another receive takes that.
        drop(world.claim(0, 0).unwrap());
        harness::eventually("the buffer is freed", || heap::live_bytes() < before + LARGE / 2);
    });
}
