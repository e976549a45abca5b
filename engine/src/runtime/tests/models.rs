//! Models of waiting, waking and the lease, for `tests/run loom`. They run the real core and progress loop.
//!
//! A lost wake-up shows as a deadlock, and a busy loop as too many branches.

use std::task::Wake;

use loom::cell::UnsafeCell;
use loom::thread::{Builder, JoinHandle};
use ringway_protocol::handshake::Credentials;
use ringway_protocol::{Context, ENTRY_BYTES, Envelope, Pattern, RequestId, Subject};

use super::kernel::Kernel;
use super::*;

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
    core: Arc<Core>,
    kernel: Kernel,
}

impl Rig {
    fn new() -> Rig {
        let kernel = Kernel::new();
        Rig { core: connected(Arc::new(kernel.clone()), Arc::new(kernel.clone())), kernel }
    }

    /// Runs `body` beside a progress thread. What follows it is not explored.
    fn with_progress(&self, body: impl FnOnce()) {
        let rig = self.clone();
        let progress = spawn(move || {
            let credentials = Credentials::new(b"", b"");
            let doorway = Doorway { credentials, listeners: Vec::new(), routes: Box::new(|_, _| Vec::new()) };
            let mut progress = Progress::new(rig.core, 0, Box::new(rig.kernel.ring_backend()), Some(doorway));
            while !progress.is_finished() {
                progress.turn().unwrap();
            }
        });
        body();
        loom::skip_branch();
        self.core.with(State::stop);
        progress.join().unwrap();
    }

    fn receive(&self, source: Rank, tag: u64) -> RequestId {
        let subject = Subject { context: Context::WORLD, tag: Some(tag) };
        self.post(Posting::Receive(Pattern { source: Some(source), subject }, Region::EMPTY))
    }

    fn send(&self, peer: Rank, tag: u64) -> RequestId {
        self.post(Posting::Send { peer, envelope: envelope(tag), synchronous: false, memory: Region::EMPTY })
    }

    fn post(&self, posting: Posting) -> RequestId {
        // SAFETY: no model's posting names any memory.
        unsafe { self.core.post(posting, Manner::Leaves) }
    }

    fn wait(&self, id: RequestId) {
        assert!(self.core.wait(id, None).unwrap().outcome.is_ok());
    }

    fn wait_on_thread(&self, id: RequestId) -> JoinHandle<()> {
        let rig = self.clone();
        spawn(move || rig.wait(id))
    }

    /// Says when a request is done, without telling the engine that anybody cares.
    fn observe(&self, id: RequestId) -> Arc<Observer> {
        let observer = Arc::new(Observer::default());
        assert_eq!(self.core.with(|state| state.watch(id, Some(observer.clone().into()))), None);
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
        assert!(!self.core.inspect(|state| state.lease.is_with_ring()));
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
    fn twice(signal: Signal) {
        let shared = Arc::new((signal, Lock::new(0)));
        let raiser = spawn({
            let shared = shared.clone();
            move || {
                for _ in 0..2 {
                    *shared.1.lock() += 1;
                    shared.0.raise();
                }
            }
        });
        let (signal, count) = &*shared;
        signal.lower();
        while *count.lock() < 2 {
            signal.sleep(None, &mut Vec::new());
            signal.lower();
        }
        raiser.join().unwrap();
    }
    explore(4, || twice(Signal::for_thread()));
    explore(4, || twice(Signal::for_poller(Arc::new(Kernel::new()))));
}

#[test]
fn another_thread_wakes_the_holder_and_a_dependant() {
    explore(2, || {
        let rig = Rig::new();
        let waiters = [1, 2].map(|tag| rig.receive(0, tag)).map(|receive| rig.wait_on_thread(receive));
        rig.send(0, 1);
        rig.send(0, 2);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_dependant_is_served_without_the_alarm_once_the_holder_has_left() {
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
fn a_caller_that_only_polls_needs_no_alarm() {
    explore(2, || {
        let rig = Rig::new();
        rig.kernel.change(|devices| devices.frozen = true);
        rig.linger();
        let observer = rig.observe(rig.receive(PEER, 1));
        rig.with_progress(|| {
            rig.deliver(1);
            rig.core.with(State::hand_over);
            observer.wait();
        });
    });
}

#[test]
fn the_rest_of_a_burst_leaves_while_another_caller_sleeps() {
    explore(2, || {
        let rig = Rig::new();
        rig.arrive(Frame::Grant { class: Class::User, credit_bytes: 2 * ENTRY_BYTES });
        rig.core.read_ready();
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
        rig.core.with(|state| state.endpoint.handle_broken(PEER, "reset"));
        rig.core.read_ready();
        rig.core.network.poller().interrupt();
        rig.with_progress(|| {
            let stopper = rig.clone();
            spawn(move || stopper.core.with(State::stop)).join().unwrap();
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
        let pin = rig.core.with(|state| state.requests.pin(receive));
        let threads = [
            spawn({
                let (rig, view) = (rig.clone(), Buffer(shared.clone()));
                move || {
                    drop(view);
                    rig.core.with(|state| state.requests.unpin(pin, &mut state.chores));
                }
            }),
            spawn({
                let rig = rig.clone();
                move || rig.core.with(|state| state.endpoint.handle_broken(PEER, "reset"))
            }),
        ];
        finish(&rig, receive, Buffer(shared.clone()));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(Arc::strong_count(&shared), 1);
        assert!(!rig.core.inspect(|state| state.requests.contains(receive)));
    }
    explore(2, || race(|rig, id, _buffer| assert!(rig.core.wait(id, None).unwrap().outcome.is_err())));
    explore(3, || {
        race(|rig, id, buffer| rig.core.with(|state| state.abandon(id, Box::new(buffer), Unseen::Stays)))
    });
}
