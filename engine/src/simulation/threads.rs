//! Simulated threads: coroutines that take turns as the seed decides, and the clock that runs between them.
//!
//! A thread can lose the processor whenever it takes or drops a lock, and whenever it sleeps.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::time::{Duration, Instant};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use fastrand::Rng;
use ringway_transport::sim::World;

use super::{chance, heap, pick};

/// Enough to print a backtrace.
const STACK_BYTES: usize = 1 << 20;

/// A simulation that goes on for longer than either of these will never end.
const MAX_TIME: Duration = Duration::from_secs(1200);
const MAX_MOMENTS: u64 = 20_000_000;

/// The longest that a thread is off its processor when it could run.
pub(super) const MAX_DAWDLE: Duration = Duration::from_millis(2);

thread_local! {
    static SCHEDULER: RefCell<Option<Scheduler>> = const { RefCell::new(None) };
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// What a parked thread waits for, besides its time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Channel {
    Clock,
    Host(usize),
    /// The lock, condition variable or thread's result at this address.
    Address(usize),
}

/// The result of a thread.
pub(super) struct Joiner<T>(Rc<Cell<Option<T>>>);

/// After a failure it is leaked, since unwinding it would run a broken engine.
type Body = ManuallyDrop<Coroutine<(), (), ()>>;

struct Scheduler {
    world: World,
    start: Instant,
    rng: Rng,
    preempt_percent: u8,
    dawdle_percent: u8,
    threads: Vec<Thread>,
    current: usize,
    moment: u64,
}

struct Thread {
    name: &'static str,
    host: Option<usize>,
    /// Away while it runs.
    coroutine: Option<Body>,
    yielder: *const Yielder<(), ()>,
    parked: Option<(Channel, Option<Instant>)>,
    frozen_until: Option<Instant>,
    at_next_lock: Option<Box<dyn FnOnce()>>,
}

/// Whether the caller is a simulated thread.
pub(crate) fn is_simulated() -> bool {
    SCHEDULER.try_with(|scheduler| scheduler.borrow().is_some()).unwrap_or(false)
}

/// The simulation's time, or outside one the real time.
pub(crate) fn now() -> Instant {
    if is_simulated() { with(|scheduler| scheduler.world.now()) } else { Instant::now() }
}

/// Runs `main` and the threads that it starts until all have ended, and returns a digest of their turns.
pub(super) fn run(world: &World, mut rng: Rng, main: impl FnOnce() + 'static) -> u64 {
    struct Uninstall;
    impl Drop for Uninstall {
        fn drop(&mut self) {
            heap::charge_to(None);
            SCHEDULER.take();
        }
    }
    let (preempt_percent, dawdle_percent) = (pick(&mut rng, &[0, 2, 10, 50]), pick(&mut rng, &[0, 0, 2, 20]));
    let (world, threads, start) = (world.clone(), Vec::new(), world.now());
    SCHEDULER.set(Some(Scheduler {
        world,
        start,
        rng,
        preempt_percent,
        dawdle_percent,
        threads,
        current: 0,
        moment: 0,
    }));
    let _uninstall = Uninstall;
    spawn("main", None, main);
    let mut digest = 0u64;
    while let Some((index, host, mut coroutine)) = with(Scheduler::choose) {
        digest = digest.wrapping_mul(1_000_003).wrapping_add(index as u64);
        heap::charge_to(host);
        let result = coroutine.resume(());
        heap::charge_to(None);
        if result == CoroutineResult::Yield(()) {
            with(|scheduler| scheduler.threads[index].coroutine = Some(coroutine));
        } else {
            with(|scheduler| scheduler.threads.swap_remove(index));
            SPARE_STACKS
                .with_borrow_mut(|spare| spare.push(ManuallyDrop::into_inner(coroutine).into_stack()));
        }
    }
    digest
}

/// Starts a thread, on a host or outside them all.
pub(super) fn spawn<T: 'static>(
    name: &'static str,
    host: Option<usize>,
    body: impl FnOnce() -> T + 'static,
) -> Joiner<T> {
    let result = Rc::new(Cell::new(None));
    let joiner = Joiner(result.clone());
    let stack = SPARE_STACKS.with_borrow_mut(Vec::pop);
    let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("a stack can be mapped"));
    let coroutine = Coroutine::with_stack(stack, move |yielder: &Yielder<(), ()>, ()| {
        with(|scheduler| scheduler.current().yielder = yielder);
        result.set(Some(body()));
        wake(Channel::Address(Rc::as_ptr(&result).addr()));
    });
    let (coroutine, yielder) = (Some(ManuallyDrop::new(coroutine)), std::ptr::null());
    let thread =
        Thread { name, host, coroutine, yielder, parked: None, frozen_until: None, at_next_lock: None };
    with(|scheduler| scheduler.threads.push(thread));
    joiner
}

impl<T> Joiner<T> {
    pub(super) fn join(self) -> T {
        loop {
            match self.0.take() {
                Some(result) => return result,
                None => park(Channel::Address(Rc::as_ptr(&self.0).addr()), None),
            }
        }
    }
}

pub(super) fn sleep(duration: Duration) {
    park(Channel::Clock, Some(now() + duration));
}

/// Stops every thread of a host for a while, as `SIGSTOP` does.
pub(super) fn freeze(host: usize, duration: Duration) {
    let until = Some(now() + duration);
    with(|scheduler| {
        let threads = scheduler.threads.iter_mut().filter(|thread| thread.host == Some(host));
        threads.for_each(|thread| thread.frozen_until = thread.frozen_until.max(until));
    });
}

/// The time, and who is running.
pub(super) fn whereabouts() -> String {
    with(|scheduler| {
        let (time, Thread { name, host, .. }) =
            (scheduler.world.now() - scheduler.start, scheduler.current());
        format!(
            "{:11.6} {:>2} {name:8}",
            time.as_secs_f64(),
            host.map_or(String::new(), |host| host.to_string())
        )
    })
}

/// A number that is higher at every call.
pub(super) fn moment() -> u64 {
    with(Scheduler::count_moment)
}

/// Runs `note` as soon as this thread has taken a lock, which is when a call into the engine takes effect.
pub(super) fn at_next_lock(note: impl FnOnce() + 'static) {
    with(|scheduler| scheduler.current().at_next_lock = Some(Box::new(note)));
}

/// For the part of a call that takes the lock before the call takes effect.
pub(crate) fn before_effect<T>(prepare: impl FnOnce() -> T) -> T {
    if !is_simulated() {
        return prepare();
    }
    let (note, result) = (with(|scheduler| scheduler.current().at_next_lock.take()), prepare());
    with(|scheduler| scheduler.current().at_next_lock = note);
    result
}

pub(super) fn handle_locked() {
    if let Some(note) = with(|scheduler| scheduler.current().at_next_lock.take()) {
        note();
    }
}

/// May let other threads run.
pub(super) fn preempt() {
    if with(Scheduler::preempts) {
        suspend();
    }
}

pub(super) fn park(channel: Channel, until: Option<Instant>) {
    with(|scheduler| scheduler.current().parked = Some((channel, until)));
    suspend();
}

pub(super) fn wake(channel: Channel) {
    with(|scheduler| {
        for thread in &mut scheduler.threads {
            thread.parked.take_if(|(awaited, _)| *awaited == channel);
        }
    });
}

fn suspend() {
    let yielder = with(|scheduler| scheduler.current().yielder);
    // SAFETY: the current thread is the caller, and its yielder lives as long as its body runs.
    unsafe { &*yielder }.suspend(());
}

fn with<T>(change: impl FnOnce(&mut Scheduler) -> T) -> T {
    SCHEDULER.with_borrow_mut(|scheduler| change(scheduler.as_mut().expect("a simulation is running")))
}

impl Scheduler {
    fn current(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    fn count_moment(&mut self) -> u64 {
        self.moment += 1;
        assert!(self.moment < MAX_MOMENTS, "the {} thread, or another, never rests", self.current().name);
        self.moment
    }

    fn preempts(&mut self) -> bool {
        // Even with no preemption, a thread that spins must not keep the others out for ever.
        if !self.count_moment().is_multiple_of(256) && !chance(&mut self.rng, self.preempt_percent) {
            return false;
        }
        if chance(&mut self.rng, self.dawdle_percent) {
            let dawdle = MAX_DAWDLE / (1 << self.rng.u32(..10));
            self.current().parked = Some((Channel::Clock, Some(self.world.now() + dawdle)));
        }
        true
    }

    /// Lets time pass until some thread can run, and picks one.
    fn choose(&mut self) -> Option<(usize, Option<usize>, Body)> {
        self.count_moment();
        let mut now = self.world.now() + Duration::from_nanos(self.rng.u64(..1000));
        while !self.threads.is_empty() {
            self.world.advance_to(now);
            let changed = self.world.take_changed();
            let (mut runnable, mut next) = (0, self.world.next_event());
            for (index, thread) in self.threads.iter_mut().enumerate() {
                if thread.wakes(now, changed) {
                    runnable += 1;
                    if self.rng.u32(..runnable) == 0 {
                        self.current = index;
                    }
                } else if let Some(due) = thread.frozen_until.or(thread.parked.and_then(|(_, until)| until)) {
                    next = Some(next.map_or(due, |next| next.min(due)));
                }
            }
            if runnable > 0 {
                let (index, thread) = (self.current, self.current());
                return Some((index, thread.host, thread.coroutine.take().expect("no thread is running")));
            }
            now = next.filter(|&next| next < self.start + MAX_TIME).unwrap_or_else(|| {
                let stuck: Vec<_> = self.threads.iter().map(|thread| (thread.name, thread.host)).collect();
                panic!("deadlock: these threads never end: {stuck:?}")
            });
        }
        None
    }
}

impl Thread {
    /// Ends the waits that are over, and returns whether it can run.
    fn wakes(&mut self, now: Instant, changed: u64) -> bool {
        if let Some((channel, until)) = self.parked
            && (matches!(channel, Channel::Host(host) if changed >> host & 1 == 1)
                || matches!(until, Some(until) if until <= now))
        {
            self.parked = None;
        }
        if matches!(self.frozen_until, Some(until) if until <= now) {
            self.frozen_until = None;
        }
        self.parked.is_none() && self.frozen_until.is_none()
    }
}
