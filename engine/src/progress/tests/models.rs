//! Models of waiting, waking and the lease, for `tests/run loom`. They run the real core and progress loop.
//!
//! A lost wake-up shows as a deadlock, and a busy loop as too many branches.

use std::task::{Wake, Waker};

use loom::cell::UnsafeCell;
use loom::thread::{Builder, JoinHandle};
use ringway_protocol::handshake::Credentials;
use ringway_protocol::{Context, ENTRY_BYTES, Envelope, Pattern, RequestId, Subject};
use ringway_transport::Region;

use super::kernel::Kernel;
use super::*;
use crate::core::{Ended, Manner, Posting};
use crate::groups::GroupKey;
use crate::lane::ConnectorSetup;
use crate::progress::{ProgressThread, Signal};
use crate::requests::Unread;
use crate::sync::Lock;

/// Tries every schedule with so many preemptions, or as many as `LOOM_MAX_PREEMPTIONS` says.
fn explore(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(move || spawn(model).join().unwrap());
}

/// Loom's usual stacks are too small for an unoptimised build.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}

fn envelope(tag: u64) -> Envelope {
    Envelope::new(Context::WORLD, tag, 0)
}

#[derive(Clone)]
struct Rig {
    runtime: Arc<Runtime>,
    kernel: Kernel,
}

impl Rig {
    fn new() -> Rig {
        let kernel = Kernel::new();
        Rig { runtime: connected(Arc::new(kernel.clone()), Arc::new(kernel.clone())), kernel }
    }

    /// Runs `body` beside a progress thread. What follows it is not explored.
    fn with_progress(&self, body: impl FnOnce()) {
        let rig = self.clone();
        let progress = spawn(move || {
            let credentials = Credentials::new(b"", b"");
            let setup =
                ConnectorSetup { credentials, listeners: Vec::new(), routes: Box::new(|_, _| Vec::new()) };
            let mut progress =
                ProgressThread::new(rig.runtime, 0, Box::new(rig.kernel.ring_backend()), Some(setup));
            while !progress.is_finished() {
                progress.run_once().unwrap();
            }
        });
        body();
        loom::skip_branch();
        self.runtime.lock().stop();
        progress.join().unwrap();
    }

    fn receive(&self, source: Rank, tag: u64) -> RequestId {
        let subject = Subject { context: Context::WORLD, tag: Some(tag) };
        // SAFETY: it names no memory.
        self.post(|posting| unsafe {
            posting.receive(Some(Pattern { source: Some(source), subject }), Region::EMPTY)
        })
    }

    fn send(&self, peer: Rank, tag: u64) -> RequestId {
        // SAFETY: it names no memory.
        self.post(|posting| unsafe { posting.send(Some(peer), envelope(tag), false, Region::EMPTY) })
    }

    fn post(&self, post: impl FnOnce(&mut Posting<'_>) -> RequestId) -> RequestId {
        self.runtime.lock().post(GroupKey::WORLD, Manner::Leaves, post)
    }

    fn wait(&self, id: RequestId) {
        assert!(self.succeeds(id));
    }

    fn succeeds(&self, id: RequestId) -> bool {
        let mut core = self.runtime.lock();
        core.poll(None, |core, interest| core.watch(id, interest).is_some());
        let Ended { remainder, .. } = core.take(id);
        remainder.is_none_or(|remainder| remainder.failure.is_none())
    }

    /// Returns whether the request is done.
    fn test(&self, id: RequestId) -> bool {
        self.runtime.lock().poll(Some(Duration::ZERO), |core, interest| core.watch(id, interest).is_some())
    }

    fn is_handed_over(&self) -> bool {
        self.runtime.inspect(|core| core.port().parts().senders.is_handed_over())
    }

    fn wait_on_thread(&self, id: RequestId) -> JoinHandle<()> {
        let rig = self.clone();
        spawn(move || rig.wait(id))
    }

    /// Says when a request is done, without telling the engine that anybody cares.
    fn observe(&self, id: RequestId) -> Arc<Observer> {
        let observer = Arc::new(Observer::default());
        assert!(!self.runtime.lock().add_hook(id, observer.clone().into(), true));
        observer
    }

    fn arrive(&self, frame: Frame) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.kernel.change(|devices| devices.inbound.extend(bytes));
    }

    fn deliver(&self, tag: u64) {
        self.arrive(Frame::Eager { envelope: envelope(tag) });
    }

    /// Leaves the lease lingering, as a short wait does.
    fn linger(&self) {
        let receive = self.receive(PEER, 99);
        self.deliver(99);
        self.wait(receive);
        assert!(!self.is_handed_over());
    }
}

#[derive(Default)]
struct Observer(Lock<bool>, loom::sync::Condvar);

impl Wake for Observer {
    fn wake(self: Arc<Self>) {
        *self.0.lock() = true;
        self.1.notify_one();
    }
}

impl Observer {
    fn wait(&self) {
        let mut done = self.0.lock();
        while !*done {
            done = self.1.wait(done).unwrap();
        }
    }
}

#[test]
fn a_signal_is_never_missed() {
    fn twice(signal: Arc<Signal>, sleep: impl Fn(&Signal)) {
        let shared = Arc::new((signal, Lock::new(0)));
        let raiser = spawn({
            let shared = shared.clone();
            move || {
                for _ in 0..2 {
                    *shared.1.lock() += 1;
                    Waker::from(shared.0.clone()).wake();
                }
            }
        });
        let (signal, count) = &*shared;
        signal.lower();
        while *count.lock() < 2 {
            sleep(signal);
            signal.lower();
        }
        raiser.join().unwrap();
    }
    explore(4, || twice(Arc::new(Signal::for_follower()), |signal| signal.sleep(None)));
    explore(4, || {
        let Rig { runtime, .. } = Rig::new();
        twice(runtime.leader_signal().clone(), |signal| {
            let mut core = runtime.lock();
            core.unlock();
            runtime.receivers().sleep(&mut core, None, |sleep| signal.unless_raised(sleep));
        });
    });
}

#[test]
fn another_thread_wakes_the_leader_and_a_follower() {
    explore(2, || {
        let rig = Rig::new();
        let waiters = [1, 2].map(|tag| rig.receive(0, tag)).map(|receive| rig.wait_on_thread(receive));
        rig.send(0, 1);
        rig.send(0, 2);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_follower_is_served_without_the_alarm_once_the_leader_has_left() {
    explore(1, || {
        let rig = Rig::new();
        rig.kernel.change(|devices| devices.frozen = true);
        let [first, second] = [1, 2].map(|tag| rig.receive(PEER, tag));
        rig.with_progress(|| {
            let waiters = [first, second].map(|receive| rig.wait_on_thread(receive));
            for (tag, waiter) in (1..).zip(waiters) {
                rig.deliver(tag);
                waiter.join().unwrap();
            }
        });
    });
}

#[test]
fn the_progress_thread_takes_over_from_a_caller_that_stays_away() {
    explore(2, || {
        let rig = Rig::new();
        let [awaited, forgotten] = [1, 2].map(|tag| rig.receive(PEER, tag));
        let observer = rig.observe(forgotten);
        rig.with_progress(|| {
            let waiter = rig.wait_on_thread(awaited);
            rig.deliver(1);
            waiter.join().unwrap();
            rig.deliver(2);
            observer.wait();
        });
    });
}

#[test]
fn a_caller_that_hands_over_needs_no_alarm() {
    explore(2, || {
        let rig = Rig::new();
        rig.kernel.change(|devices| devices.frozen = true);
        rig.linger();
        let observer = rig.observe(rig.receive(PEER, 1));
        rig.with_progress(|| {
            rig.deliver(1);
            rig.runtime.lock().hand_over();
            observer.wait();
        });
    });
}

#[test]
fn a_caller_that_tests_in_a_loop_and_then_leaves_strands_no_waiter() {
    explore(2, || {
        let rig = Rig::new();
        rig.kernel.change(|devices| devices.frozen = true);
        let [tested, awaited] = [1, 2].map(|tag| rig.receive(PEER, tag));
        rig.with_progress(|| {
            let waiter = rig.wait_on_thread(awaited);
            assert!(!rig.test(tested) && !rig.test(tested));
            rig.deliver(2);
            waiter.join().unwrap();
        });
    });
}

#[test]
fn the_rest_of_a_burst_leaves_while_another_caller_sleeps() {
    explore(2, || {
        let rig = Rig::new();
        rig.arrive(Frame::Grant { class: Class::User, credit_bytes: 2 * ENTRY_BYTES });
        read_ready(&rig.runtime);
        let mut expected = rig.kernel.change(|devices| devices.outbound.clone());
        (1..=2).for_each(|tag| Frame::Eager { envelope: envelope(tag) }.encode(&mut expected));
        let reply = rig.receive(PEER, 3);
        rig.with_progress(|| {
            let waiter = rig.wait_on_thread(reply);
            rig.send(PEER, 1);
            rig.send(PEER, 2);
            rig.kernel.await_outbound(expected.len());
            loom::skip_branch();
            assert_eq!(rig.kernel.change(|devices| devices.outbound.clone()), expected);
            rig.deliver(3);
            waiter.join().unwrap();
        });
    });
}

#[test]
fn an_order_wakes_the_progress_thread_and_a_stale_interrupt_lets_it_sleep() {
    explore(3, || {
        let rig = Rig::new();
        // With a link left, its reset would wake the thread too.
        rig.runtime.lock().port().handle_broken(PEER, "reset");
        read_ready(&rig.runtime);
        rig.runtime.network().poller().interrupt();
        rig.with_progress(|| {
            let stopper = rig.clone();
            spawn(move || stopper.runtime.lock().stop()).join().unwrap();
        });
    });
}

/// A lane uses the buffer through a pin while the request fails, and its owner waits or lets go.
#[test]
fn a_buffer_comes_back_once_and_only_after_its_last_use() {
    struct Buffer(Arc<UnsafeCell<u8>>);
    // SAFETY: loom checks every access to the cell.
    unsafe impl Send for Buffer {}
    impl Drop for Buffer {
        fn drop(&mut self) {
            self.0.with_mut(|_| ());
        }
    }
    fn race(finish: fn(&Rig, RequestId, Buffer)) {
        let rig = Rig::new();
        let (receive, shared) = (rig.receive(PEER, 1), Arc::<UnsafeCell<u8>>::default());
        let pin = rig.runtime.lock().port().parts().requests.pin(receive);
        let threads = [
            spawn({
                let (rig, view) = (rig.clone(), Buffer(shared.clone()));
                move || {
                    drop(view);
                    rig.runtime.lock().port().parts().requests.unpin(pin);
                }
            }),
            spawn({
                let rig = rig.clone();
                move || rig.runtime.lock().port().handle_broken(PEER, "reset")
            }),
        ];
        finish(&rig, receive, Buffer(shared.clone()));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(Arc::strong_count(&shared), 1);
        assert_eq!(rig.runtime.lock().requests().iter().count(), 0);
    }
    explore(2, || race(|rig, id, _buffer| assert!(!rig.succeeds(id))));
    explore(3, || {
        race(|rig, id, buffer| rig.runtime.lock().detach(id, Unread::Stays, Some(Box::new(buffer))))
    });
}
