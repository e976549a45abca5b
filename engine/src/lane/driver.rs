//! The lanes' part of a progress thread: its bulk lanes, and for the first thread also the connector, the shared lanes, the
//! poller's gate and the pacer's ticks. No operation that it submits has a token whose owner is 0.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_protocol::{Rank, Stall};
use ringway_transport::{Backend, Completion, Event, Operation, Socket, Token};

use super::connector::{Connector, ConnectorSetup};
use super::tcp::{BulkLanes, PACE_TICK, ReceivingLane};
use super::{Lane, Senders, shared};
use crate::runtime::Runtime;

pub(crate) struct Driver {
    bulk: BulkLanes,
    shared: shared::Driver,
    connector: Option<Connector>,
    next_pace_tick: Option<Instant>,
    /// The backend has a poll of the gate.
    is_watching_gate: bool,
    is_stopping: bool,
}

pub(crate) enum Order {
    DialControl(Rank),
    DialBulk {
        peer: Rank,
        lane: usize,
    },
    /// A bulk lane to the peer at this address has stalled.
    Probe(Rank, IpAddr),
    ProbeAnswered(Rank, IpAddr),
    /// The endpoint has chunks for this peer.
    SendChunks(Rank),
    AdoptSender {
        peer: Rank,
        lane: usize,
        socket: Arc<dyn Socket>,
        same_host: bool,
    },
    AdoptReceiver(Box<ReceivingLane>),
    StartPaceTicks,
    /// A shared lane has opened.
    WatchLink(Arc<shared::Link>),
    /// The shared lanes need polling, and no caller does it.
    PollShared,
    Disconnect(Rank),
}

/// The part of a driver that an operation belongs to.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Gate,
    Listener(usize),
    Handshake(usize),
    Sender(usize),
    Receiver(usize),
    Link(usize),
}

impl Driver {
    pub(crate) fn new(runtime: &Runtime, backend: &mut dyn Backend, setup: Option<ConnectorSetup>) -> Driver {
        let mut driver = Driver {
            bulk: BulkLanes::default(),
            shared: shared::Driver::default(),
            connector: setup.map(Connector::new),
            next_pace_tick: None,
            is_watching_gate: false,
            is_stopping: false,
        };
        driver.watch_gate(runtime, backend);
        driver
    }

    fn connector(&mut self) -> &mut Connector {
        self.connector.as_mut().expect("only the first thread dials and accepts")
    }

    fn watch_gate(&mut self, runtime: &Runtime, backend: &mut dyn Backend) {
        self.is_watching_gate = self.connector.is_some() && !self.is_stopping;
        if self.is_watching_gate {
            // SAFETY: the runtime keeps the handle open, and the thread keeps the runtime until this poll has ended.
            unsafe {
                backend.submit(Owner::Gate.token(), Operation::Readable(runtime.network().poller().handle()))
            };
        }
    }

    /// Returns the time until the next of the first thread's timers is due.
    fn run_timers(&mut self, runtime: &Runtime, backend: &mut dyn Backend) -> Option<Duration> {
        let connector = self.connector.as_mut().filter(|_| !self.is_stopping)?;
        let now = runtime.network().now();
        let next_for_connector = connector.run_timers(now, runtime, backend);
        if self.next_pace_tick.is_some_and(|tick| tick <= now) {
            let goes_on = runtime.lock().port().parts().senders.tcp().pacing().handle_tick();
            self.next_pace_tick = goes_on.then(|| now + PACE_TICK);
        }
        let next = next_for_connector.into_iter().chain(self.next_pace_tick).min();
        next.map(|next| next.saturating_duration_since(now))
    }

    /// Carries out what the lanes' other parts have asked of this thread.
    pub(crate) fn obey(&mut self, order: Order, runtime: &Runtime, backend: &mut dyn Backend) {
        match order {
            Order::DialControl(peer) => self.connector().dial_control(peer, runtime),
            Order::DialBulk { peer, lane } => self.connector().dial_bulk(peer, lane, runtime),
            Order::Probe(peer, address) => self.connector().probe(peer, Some(address), runtime, backend),
            Order::ProbeAnswered(peer, address) => self.bulk.handle_probe_answered(peer, address),
            Order::SendChunks(peer) => self.bulk.mark_ready(peer),
            Order::AdoptSender { peer, lane, socket, same_host } => {
                let way = runtime.tuning().way_policy.first_way(backend.has_zero_copy(), same_host);
                self.bulk.adopt_sender(peer, lane, socket, way, runtime);
            }
            Order::AdoptReceiver(lane) => self.bulk.adopt_receiver(lane, backend),
            Order::StartPaceTicks => self.next_pace_tick = Some(runtime.network().now() + PACE_TICK),
            Order::WatchLink(link) => self.shared.watch(link, backend),
            Order::PollShared => self.shared.call(),
            Order::Disconnect(peer) => {
                self.bulk.disconnect(peer);
                self.connector.iter_mut().for_each(|connector| connector.drop_dials(peer, backend));
            }
        }
    }

    /// Does what is due, and returns the time until more will be.
    pub(crate) fn advance(&mut self, runtime: &Runtime, backend: &mut dyn Backend) -> Option<Duration> {
        self.bulk.feed(runtime, backend);
        self.shared.advance(runtime);
        let timeouts = [
            self.run_timers(runtime, backend),
            self.bulk.run_timer(runtime),
            self.bulk.nudge_stalled(runtime),
            self.bulk.release_when_idle(runtime, backend),
        ];
        timeouts.into_iter().flatten().min()
    }

    /// Whether more is due already.
    pub(crate) fn has_work(&self) -> bool {
        self.bulk.has_work() || self.shared.is_due()
    }

    /// One of its operations has ended.
    pub(crate) fn handle(
        &mut self,
        Completion { token, event }: Completion,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        match (Owner::unpack(token.owner), event) {
            (Owner::Sender(key), event) => self.bulk.handle_sender(key, token, event, runtime, backend),
            (Owner::Receiver(key), Event::Done { result, .. }) => {
                self.bulk.handle_receiver(key, result, runtime, backend)
            }
            (Owner::Receiver(_), _) => unreachable!("a receive has one completion"),
            (Owner::Listener(key), _) => self.connector().handle_listener(key, runtime, backend),
            (Owner::Handshake(key), _) => self.connector().handle_handshake(key, runtime, backend),
            (Owner::Link(key), _) => self.shared.handle(key, runtime, backend),
            (Owner::Gate, _) => {
                handle_gate(runtime);
                self.watch_gate(runtime, backend);
            }
        }
    }

    /// For the first thread: nothing has come from this peer for a while.
    pub(crate) fn handle_stall(
        &mut self,
        peer: Rank,
        stall: Stall,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        if runtime.inspect(|core| matches!(core.peers().lane(peer), Some(Lane::Shared(_)))) {
            shared::Driver::handle_stall(peer, stall, runtime);
        } else {
            self.connector().handle_stall(peer, stall, runtime, backend);
        }
    }

    /// Cancels its operations. Every peer has been disconnected.
    pub(crate) fn stop(&mut self, runtime: &Runtime, backend: &mut dyn Backend) {
        self.is_stopping = true;
        if let Some(connector) = &mut self.connector {
            backend.cancel(Owner::Gate.token());
            connector.stop(backend);
            self.shared.stop(runtime, backend);
            runtime.receivers().tcp().close_all(runtime);
        }
    }

    /// Whether they have all ended since.
    pub(crate) fn is_finished(&self) -> bool {
        !self.is_watching_gate
            && self.shared.is_finished()
            && self.bulk.is_empty()
            && self.connector.as_ref().is_none_or(Connector::is_empty)
    }
}

/// The poller's handle is readable: the alarm has gone off, or a connection is ready and no caller is watching.
fn handle_gate(runtime: &Runtime) {
    let mut core = runtime.lock();
    let was_alarm = Senders::handle_wake(&mut core.port());
    if !core.poll_for_progress() && !was_alarm && core.port().parts().senders.is_handed_over() {
        // An interrupt that came too late for its caller would wake this thread for ever.
        runtime.network().poller().clear_interrupt();
    }
}

impl Owner {
    const KEY_BITS: u32 = 28;

    pub(super) fn token(self) -> Token {
        Token { owner: self.pack(), detail: 0 }
    }

    pub(super) fn pack(self) -> u32 {
        let (kind, key) = match self {
            Owner::Gate => (1, 0),
            Owner::Listener(key) => (2, key),
            Owner::Handshake(key) => (3, key),
            Owner::Sender(key) => (4, key),
            Owner::Receiver(key) => (5, key),
            Owner::Link(key) => (6, key),
        };
        kind << Owner::KEY_BITS | key as u32
    }

    fn unpack(bits: u32) -> Owner {
        let key = (bits & ((1 << Owner::KEY_BITS) - 1)) as usize;
        match bits >> Owner::KEY_BITS {
            1 => Owner::Gate,
            2 => Owner::Listener(key),
            3 => Owner::Handshake(key),
            4 => Owner::Sender(key),
            5 => Owner::Receiver(key),
            _ => Owner::Link(key),
        }
    }
}
