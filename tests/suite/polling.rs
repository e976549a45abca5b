//! A caller that tests or waits reads the lanes itself. To show that, these tests keep the progress thread from running.

use std::pin::Pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake};

use ringway::{Comm, CompletionQueue};

use crate::harness::{self, Job, announce, bulk_bytes, eventually, wait_for};

const TRAP: u64 = 99;

/// A waker that holds its thread between two meetings with the test.
struct Trap(Barrier);

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        self.0.wait();
        self.0.wait();
    }
}

/// On rank 0: runs `body` while the progress thread is held in a waker. Rank 1 must call [`spring_trap`].
fn without_progress_thread(world: &Comm, body: impl FnOnce()) {
    let trap = Arc::new(Trap(Barrier::new(2)));
    let mut request = world.irecv(1, TRAP, vec![0u8]);
    assert!(Pin::new(&mut request).poll(&mut Context::from_waker(&trap.clone().into())).is_pending());
    announce("the trap is set");
    trap.0.wait();
    announce("the thread is held");
    body();
    trap.0.wait();
    request.wait().unwrap();
}

fn spring_trap(world: &Comm) {
    wait_for("the trap is set");
    world.send(0, TRAP, &[0u8]).unwrap();
    wait_for("the thread is held");
}

/// Rank 1 sends back each of so many numbers.
fn echo(world: &Comm, count: usize) {
    for _ in 0..count {
        let mut number = [0u8];
        world.recv(0, 0, &mut number).unwrap();
        world.send(0, 0, &number).unwrap();
    }
}

#[test]
fn tests_probes_and_queues_find_messages_with_no_progress_thread() {
    Job::new(2).run(|world| {
        world.barrier().unwrap();
        if world.rank() == 1 {
            spring_trap(world);
            return echo(world, 4);
        }
        without_progress_thread(world, || {
            let request = world.irecv(1, 0, vec![0u8]);
            world.send(1, 0, &[1u8]).unwrap();
            eventually("a test succeeds", || request.is_done());
            assert_eq!(request.wait().unwrap().buffer, [1]);

            world.send(1, 0, &[2u8]).unwrap();
            eventually("a probe succeeds", || world.try_probe(1, 0).unwrap().is_some());
            assert_eq!(world.recv_vec::<u8>(1, 0).unwrap().buffer, [2]);

            let (queue, mut popped) = (CompletionQueue::new(), None);
            queue.push(world.irecv(1, 0, vec![0u8]));
            world.send(1, 0, &[3u8]).unwrap();
            eventually("the queue gives it", || {
                popped = queue.try_pop();
                popped.is_some()
            });
            assert_eq!(popped.unwrap().1.unwrap().buffer, [3]);

            // A loop with no pause keeps the lanes between its calls.
            let request = world.irecv(1, 0, vec![0u8]);
            world.send(1, 0, &[4u8]).unwrap();
            while !request.is_done() {}
            assert_eq!(request.wait().unwrap().buffer, [4]);
        });
    });
}

#[test]
fn a_long_transfer_to_one_peer_leaves_the_caller_to_read_anothers_messages() {
    const LEN: usize = 32 << 20;
    Job::new(3).on_link("--rate 1gbit").run(|world| {
        world.barrier().unwrap();
        match world.rank() {
            0 => {
                let long = world.isend(2, 0, harness::pattern(LEN, 0));
                eventually("chunks have left", || bulk_bytes(world) > 0);
                without_progress_thread(world, || {
                    for number in 0..100u8 {
                        world.send(1, 0, &[number]).unwrap();
                        assert_eq!(world.recv_vec::<u8>(1, 0).unwrap().buffer, [number]);
                    }
                });
                long.wait().unwrap();
            }
            1 => {
                spring_trap(world);
                echo(world, 100);
            }
            _ => _ = harness::recv_pattern(world, 0, 0, LEN),
        }
    });
}
