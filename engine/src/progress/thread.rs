//! A progress thread's loop: take orders, sleep in the backend, handle completions.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_transport::{Backend, Completion, Operation, Token};

use super::{FIRST_THREAD, Order};
use crate::collective::AUDIT_PERIOD;
use crate::lane::{ConnectorSetup, Driver};
use crate::runtime::Runtime;
use crate::sync::NoUnwind;

/// The poll of the thread's doorbell. Every other operation is a lane's.
const DOORBELL: Token = Token { owner: 0, detail: 0 };

/// All that one progress thread owns.
pub(crate) struct ProgressThread {
    runtime: Arc<Runtime>,
    index: usize,
    backend: Box<dyn Backend>,
    driver: Driver,
    next_tick: Option<Instant>,
    next_audit: Option<Instant>,
    life: Life,
    /// Two empty lists, kept for their allocations.
    orders: Vec<Order>,
    completions: Vec<Completion>,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    /// The poll of its doorbell has been cancelled, and has yet to end.
    Stopping,
    Stopped,
}

impl ProgressThread {
    /// The first thread, and no other, is given the `setup` for opening lanes.
    pub(crate) fn new(
        runtime: Arc<Runtime>,
        index: usize,
        mut backend: Box<dyn Backend>,
        setup: Option<ConnectorSetup>,
    ) -> ProgressThread {
        assert_eq!(setup.is_some(), index == FIRST_THREAD, "the first thread opens the lanes");
        let mut thread = ProgressThread {
            driver: Driver::new(&runtime, &mut *backend, setup),
            next_tick: next_tick(&runtime).filter(|_| index == FIRST_THREAD),
            next_audit: None,
            life: Life::Running,
            orders: Vec::new(),
            completions: Vec::new(),
            runtime,
            index,
            backend,
        };
        thread.watch_doorbell();
        thread
    }

    /// Runs until the engine stops and every operation has ended.
    pub(crate) fn run(mut self) {
        let _guard = NoUnwind::new();
        while !self.is_finished() {
            // Without the backend's completions no buffer in flight could ever be given back.
            self.run_once().expect("the progress thread cannot wait for its operations");
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.life == Life::Stopped && self.driver.is_finished()
    }

    /// Does what is due, sleeps once if nothing more is, and handles what woke it.
    pub(crate) fn run_once(&mut self) -> io::Result<()> {
        self.take_orders(false);
        let timeouts = [self.run_timers(), self.driver.advance(&self.runtime, &mut *self.backend)];
        let timeout = timeouts.into_iter().flatten().min();
        let is_idle = !self.take_orders(!self.driver.has_work()) && !self.driver.has_work();
        self.backend.wait(if is_idle { timeout } else { Some(Duration::ZERO) }, &mut self.completions)?;
        if is_idle {
            self.runtime.inspect(|core| core.work().mark_awake(self.index));
        }
        let mut completions = std::mem::take(&mut self.completions);
        for completion in completions.drain(..) {
            if completion.token.owner != DOORBELL.owner {
                self.driver.handle(completion, &self.runtime, &mut *self.backend);
            } else if self.life == Life::Running {
                self.runtime.doorbell(self.index).silence();
                self.watch_doorbell();
            } else {
                self.life = Life::Stopped;
            }
        }
        self.completions = completions;
        Ok(())
    }

    /// Returns whether there were any.
    fn take_orders(&mut self, may_sleep: bool) -> bool {
        let mut orders = std::mem::take(&mut self.orders);
        self.runtime.lock().work().collect_orders(self.index, &mut orders, may_sleep);
        let has_orders = !orders.is_empty();
        orders.drain(..).for_each(|order| self.obey(order));
        self.orders = orders;
        has_orders
    }

    fn obey(&mut self, order: Order) {
        let (runtime, backend) = (&*self.runtime, &mut *self.backend);
        match order {
            _ if self.life != Life::Running => {}
            Order::Lane(order) => self.driver.obey(order, runtime, backend),
            Order::Compute(step) => runtime.perform(step),
            Order::StartAudits => self.next_audit = Some(runtime.network().now() + AUDIT_PERIOD),
            Order::Stop => {
                (self.life, self.next_tick, self.next_audit) = (Life::Stopping, None, None);
                backend.cancel(DOORBELL);
                self.driver.stop(runtime, backend);
            }
        }
    }

    /// Returns the time until the next is due.
    fn run_timers(&mut self) -> Option<Duration> {
        self.next_tick.or(self.next_audit)?;
        let (runtime, now) = (&*self.runtime, self.runtime.network().now());
        if self.next_tick.is_some_and(|tick| tick <= now) {
            let mut core = runtime.lock();
            runtime.receivers().catch_up(&mut core);
            let stalls = core.port().handle_tick();
            drop(core);
            for (peer, stall) in stalls {
                self.driver.handle_stall(peer, stall, runtime, &mut *self.backend);
            }
            self.next_tick = next_tick(runtime);
        }
        if self.next_audit.is_some_and(|audit| audit <= now) {
            self.next_audit = runtime.lock().audit_collectives().then(|| now + AUDIT_PERIOD);
        }
        let next = self.next_tick.into_iter().chain(self.next_audit).min();
        next.map(|next| next.saturating_duration_since(now))
    }

    fn watch_doorbell(&mut self) {
        let handle = self.runtime.doorbell(self.index).handle();
        // SAFETY: the runtime keeps the handle open, and this thread keeps the runtime until the poll has ended.
        unsafe { self.backend.submit(DOORBELL, Operation::Readable(handle)) };
    }
}

/// The next tick is a period from now, not from the last one. So a rank that was suspended does not catch up on ticks,
/// which would make its peers look silent.
fn next_tick(runtime: &Runtime) -> Option<Instant> {
    let tuning = runtime.tuning();
    runtime.network().now().checked_add(tuning.tick().filter(|_| tuning.size > 1)?)
}
