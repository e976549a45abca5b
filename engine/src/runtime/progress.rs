//! A progress thread's loop: take orders, sleep in the backend, handle completions.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_transport::{Backend, Completion, Event, Handle, Operation, Token};

use super::connector::{Connector, Doorway};
use super::lanes::Lanes;
use super::mail::{FIRST_THREAD, Order};
use super::pacer::PACE_TICK;
use super::{Core, NoUnwind};
use crate::collective::AUDIT_PERIOD;

/// All that one progress thread owns.
pub(crate) struct Progress {
    core: Arc<Core>,
    thread: usize,
    backend: Box<dyn Backend>,
    lanes: Lanes,
    /// The first thread's.
    connector: Option<Connector>,
    next_tick: Option<Instant>,
    next_audit: Option<Instant>,
    next_pace: Option<Instant>,
    /// How many of the polls for the bell and the gate are outstanding.
    polls: usize,
    stopping: bool,
    orders: Vec<Order>,
    completions: Vec<Completion>,
}

/// The part of a progress thread that an operation belongs to.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Bell,
    Gate,
    Listener(usize),
    Greeting(usize),
    Sender(usize),
    Receiver(usize),
}

impl Progress {
    /// The first thread, and no other, is given the doorway.
    pub(crate) fn new(
        core: Arc<Core>,
        thread: usize,
        backend: Box<dyn Backend>,
        doorway: Option<Doorway>,
    ) -> Progress {
        assert_eq!(doorway.is_some(), thread == FIRST_THREAD, "the first thread keeps the door");
        let mut progress = Progress {
            connector: doorway.map(Connector::new),
            next_tick: None,
            next_audit: None,
            next_pace: None,
            lanes: Lanes::default(),
            polls: 0,
            stopping: false,
            orders: Vec::new(),
            completions: Vec::new(),
            core,
            thread,
            backend,
        };
        progress.watch(Owner::Bell, progress.core.bells[thread].handle());
        if thread == FIRST_THREAD {
            progress.watch(Owner::Gate, progress.core.network.poller().handle());
            progress.next_tick = next_tick(&progress.core);
        }
        progress
    }

    /// Runs until the engine stops and every operation has ended.
    pub(crate) fn run(mut self) {
        let _guard = NoUnwind::new();
        while !self.is_finished() {
            // Without the backend's completions no buffer in flight could ever be given back.
            self.turn().expect("the progress thread cannot wait for its operations");
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.stopping
            && self.polls == 0
            && self.lanes.is_empty()
            && self.connector.as_ref().is_none_or(Connector::is_empty)
    }

    /// Does what is due, sleeps once if nothing more is, and handles what woke it.
    pub(crate) fn turn(&mut self) -> io::Result<()> {
        self.take_orders(false);
        self.lanes.feed(&self.core, &mut *self.backend);
        let timeouts = [
            self.run_timers(),
            self.lanes.run_timer(&self.core),
            self.lanes.release_when_idle(&self.core, &mut *self.backend),
        ];
        let timeout = timeouts.into_iter().flatten().min();
        let idle = !self.take_orders(!self.lanes.has_work()) && !self.lanes.has_work();
        self.backend.wait(if idle { timeout } else { Some(Duration::ZERO) }, &mut self.completions)?;
        if idle {
            self.core.state.lock().mail[self.thread].mark_awake();
        }
        let mut completions = std::mem::take(&mut self.completions);
        completions.drain(..).for_each(|completion| self.handle(completion));
        self.completions = completions;
        Ok(())
    }

    /// Returns whether there were any.
    fn take_orders(&mut self, may_sleep: bool) -> bool {
        let mut orders = std::mem::take(&mut self.orders);
        self.core.with(|state| state.mail[self.thread].collect(&mut orders, may_sleep));
        let any = !orders.is_empty();
        orders.drain(..).for_each(|order| self.obey(order));
        self.orders = orders;
        any
    }

    fn obey(&mut self, order: Order) {
        let (core, backend) = (&*self.core, &mut *self.backend);
        match (order, &mut self.connector) {
            _ if self.stopping => {}
            (Order::DialControl(peer), Some(connector)) => connector.dial_control(peer, core),
            (Order::DialBulk { peer, lane }, Some(connector)) => connector.dial_bulk(peer, lane, core),
            (Order::Probe(peer, address), Some(connector)) => {
                connector.probe(peer, Some(address), core, backend)
            }
            (Order::DialControl(_) | Order::DialBulk { .. } | Order::Probe(..), None) => {
                unreachable!("only the first thread dials")
            }
            (Order::ProbeAnswered(peer, address), _) => self.lanes.handle_probe_answered(peer, address),
            (Order::Stream(peer), _) => self.lanes.mark_hungry(peer),
            (Order::AdoptSender { peer, lane, socket, same_host }, _) => {
                let way = core.tuning.way_policy.first_way(backend.has_zero_copy(), same_host);
                self.lanes.adopt_sender(peer, lane, socket, way, core);
            }
            (Order::AdoptReceiver { peer, socket }, _) => self.lanes.adopt_receiver(peer, socket, backend),
            (Order::Disconnect(peer), connector) => {
                self.lanes.disconnect(peer);
                connector.iter_mut().for_each(|connector| connector.drop_dials(peer, backend));
            }
            (Order::Compute(step), _) => core.compute(step),
            (Order::StartPaceTicks, _) => self.next_pace = Some(core.network.now() + PACE_TICK),
            (Order::StartAudits, _) => self.next_audit = Some(core.network.now() + AUDIT_PERIOD),
            (Order::Stop, connector) => {
                self.stopping = true;
                backend.cancel(Owner::Bell.token());
                if let Some(connector) = connector {
                    backend.cancel(Owner::Gate.token());
                    connector.stop(backend);
                    core.reader.lock().clear(&mut core.state.lock());
                    core.with(|_| ());
                }
            }
        }
    }

    fn handle(&mut self, Completion { token, event }: Completion) {
        let (core, backend) = (&*self.core, &mut *self.backend);
        match (Owner::unpack(token.owner), event, &mut self.connector) {
            (Owner::Sender(key), event, _) => self.lanes.handle_sender(key, token, event, core, backend),
            (Owner::Receiver(key), Event::Done { result, .. }, _) => {
                self.lanes.handle_receiver(key, result, core, backend);
            }
            (Owner::Listener(key), _, Some(connector)) => connector.handle_listener(key, core, backend),
            (Owner::Greeting(key), _, Some(connector)) => connector.handle_greeting(key, core, backend),
            (Owner::Bell, ..) => {
                self.polls -= 1;
                core.bells[self.thread].silence();
                self.watch(Owner::Bell, self.core.bells[self.thread].handle());
            }
            (Owner::Gate, ..) => {
                self.polls -= 1;
                core.handle_gate();
                self.watch(Owner::Gate, self.core.network.poller().handle());
            }
            _ => unreachable!("a completion of no operation"),
        }
    }

    /// Returns the time until the next is due.
    fn run_timers(&mut self) -> Option<Duration> {
        let connector = self.connector.as_mut().filter(|_| !self.stopping)?;
        let now = self.core.network.now();
        if self.next_tick.is_some_and(|tick| tick <= now) {
            for (peer, stall) in self.core.with(|state| state.endpoint.handle_tick()) {
                connector.handle_stall(peer, stall, &self.core, &mut *self.backend);
            }
            self.next_tick = next_tick(&self.core);
        }
        let next_for_connector = connector.run_timers(now, &self.core, &mut *self.backend);
        if self.next_audit.is_some_and(|audit| audit <= now) {
            self.next_audit = self
                .core
                .with(|state| state.with_collectives(|all, host| all.audit(host)))
                .then(|| now + AUDIT_PERIOD);
        }
        if self.next_pace.is_some_and(|pace| pace <= now) {
            self.next_pace =
                self.core.with(|state| state.endpoint.handle_pace_tick()).then(|| now + PACE_TICK);
        }
        let next =
            [next_for_connector, self.next_tick, self.next_audit, self.next_pace].into_iter().flatten().min();
        next.map(|next| next.saturating_duration_since(now))
    }

    fn watch(&mut self, owner: Owner, handle: Handle) {
        if !self.stopping {
            self.polls += 1;
            // SAFETY: the core keeps the handle open, and this keeps the core until `polls` is zero.
            unsafe { self.backend.submit(owner.token(), Operation::Readable(handle)) };
        }
    }
}

/// It counts from now and not from the last, so a rank that was suspended has missed only one.
fn next_tick(core: &Core) -> Option<Instant> {
    core.network.now().checked_add(core.tuning.tick().filter(|_| core.tuning.size > 1)?)
}

impl Core {
    /// The poller's handle is readable: the alarm has gone off, or a lane is ready and no caller is watching.
    fn handle_gate(&self) {
        let poller = self.network.poller();
        let (alarmed, ours) = self.with(|state| {
            let alarmed = state.lease.handle_wake(self.network.now(), poller);
            if alarmed {
                state.end_burst();
            }
            (alarmed, state.lease.is_with_ring())
        });
        if ours && !self.read_ready() && !alarmed {
            // An interrupt that came too late for its caller would wake this thread for ever.
            let state = self.state.lock();
            if state.lease.is_with_ring() {
                poller.clear_interrupt();
            }
        }
    }
}

impl Owner {
    const KEY_BITS: u32 = 28;

    pub(super) fn token(self) -> Token {
        Token { owner: self.pack(), detail: 0 }
    }

    pub(super) fn pack(self) -> u32 {
        let (kind, key) = match self {
            Owner::Bell => (0, 0),
            Owner::Gate => (1, 0),
            Owner::Listener(key) => (2, key),
            Owner::Greeting(key) => (3, key),
            Owner::Sender(key) => (4, key),
            Owner::Receiver(key) => (5, key),
        };
        kind << Owner::KEY_BITS | key as u32
    }

    fn unpack(bits: u32) -> Owner {
        let key = (bits & ((1 << Owner::KEY_BITS) - 1)) as usize;
        match bits >> Owner::KEY_BITS {
            0 => Owner::Bell,
            1 => Owner::Gate,
            2 => Owner::Listener(key),
            3 => Owner::Greeting(key),
            4 => Owner::Sender(key),
            _ => Owner::Receiver(key),
        }
    }
}
