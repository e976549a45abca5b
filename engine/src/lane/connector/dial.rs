//! Dialling a peer. Its routes are tried in order, each with a head start on the next, and the first that
//! reaches the right rank wins. A dial goes on until it is refused or its time is up.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use ringway_protocol::handshake::{Caller, Dialer, Purpose, Refusal, Reply, Verdict};
use ringway_protocol::{DialFailure, Rank};
use ringway_transport::{Backend, Route, is_out_of_descriptors, shielded};

use super::handshake::{Handshake, Side};
use super::routes::RoutePlan;
use super::{Connector, descriptor_need, descriptor_shortage};
use crate::core::Parts;
use crate::lane::shared::{Exchange, Setback};
use crate::lane::tcp::stall;
use crate::runtime::Runtime;

const HEAD_START: Duration = Duration::from_millis(250);

/// A route that has connected probably leads to a busy peer, and a lane keeps its route for good. So it gets
/// this much longer before a worse one is tried.
const CONNECTED_HEAD_START: Duration = Duration::from_secs(5);

/// Once the surest route is refused, the others have this long to connect.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// With `peer_timeout` off, it bounds the dials that have a better end than waiting for ever.
const PATIENCE_WITHOUT_TIMEOUT: Duration = Duration::from_secs(30);

/// While a shared lane cannot be made just now, it is tried again after half of the time that this has lasted, within these
/// bounds. After a quarter of `peer_timeout` it counts as impossible.
const BUSY_PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

/// What a dial is for.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    Control,
    /// The bulk lane of this number.
    Bulk(usize),
    /// To learn whether the peer runs and can be reached, at this address if a lane uses one.
    Probe(Option<IpAddr>),
}

/// Its times are those of the connector's clock.
pub(super) struct Dial {
    peer: Rank,
    goal: Goal,
    routes: RoutePlan,
    /// Its handshakes.
    attempts: Vec<usize>,
    next: Next,
    /// A control connection's dial has none until a route is refused. The endpoint's ticks bound it.
    deadline: Option<Duration>,
    /// When its shared route was first busy.
    busy_since: Option<Duration>,
    /// Its entry among the connector's timers.
    timer: Option<Duration>,
}

/// When a dial makes another attempt.
#[derive(Clone, Copy)]
enum Next {
    At(Duration),
    /// Then too, unless an attempt has connected and so earned the longer head start.
    AfterHeadStart(Duration),
    /// When one of its attempts has failed.
    AfterFailure,
}

impl Connector {
    pub(in crate::lane) fn dial_control(&mut self, peer: Rank, runtime: &Runtime) {
        // The peer's own dial may have come first.
        if runtime.inspect(|core| core.port().endpoint().is_dialing(peer)) {
            let mut routes = (self.routes)(peer, 0);
            if let Some(neighbourhood) = runtime.neighbourhood().filter(|near| near.contains(peer)) {
                routes.insert(0, Route { is_shared: true, ..routes[0] });
                routes.retain(|route| route.is_shared || !neighbourhood.is_required());
            }
            self.start_dial(peer, Goal::Control, routes, None, runtime);
        }
    }

    pub(in crate::lane) fn dial_bulk(&mut self, peer: Rank, lane: usize, runtime: &Runtime) {
        if runtime.inspect(|core| core.peers().lane(peer).is_some()) {
            let limit = runtime.tuning().peer_timeout.unwrap_or(PATIENCE_WITHOUT_TIMEOUT);
            self.start_dial(peer, Goal::Bulk(lane), (self.routes)(peer, lane), Some(limit), runtime);
        }
    }

    /// Starts a probe, which lasts for two ticks at most. The next tick brings a fresh one.
    pub(in crate::lane) fn probe(
        &mut self,
        peer: Rank,
        address: Option<IpAddr>,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        // An outage stalls every peer at once, so each gets only one descriptor for calls that go unanswered.
        let is_superseded =
            |&&key: &&usize| self.dials[key].goal == Goal::Probe(address) && !self.has_connected(key);
        if let Some(&key) = self.dials_by_peer.get(&peer).and_then(|keys| keys.iter().find(is_superseded)) {
            self.end_dial(key, backend);
        }
        let mut routes = (self.routes)(peer, 0);
        // An answer over another network would hide an outage of the lane's own.
        let is_the_lanes = |route: &Route| Some(route.remote.ip()) == address;
        if routes.iter().any(is_the_lanes) {
            routes.retain(is_the_lanes);
        }
        let limit = runtime.tuning().tick().map(|tick| 2 * tick);
        self.start_dial(peer, Goal::Probe(address), routes, limit, runtime);
    }

    /// Fails the control connection's dial, which has taken all of `peer_timeout`.
    pub(super) fn time_out_dial(&mut self, peer: Rank, runtime: &Runtime, backend: &mut dyn Backend) {
        if let Some(key) = self.control_dial(peer) {
            let reason = format!(
                "it cannot be reached within peer_timeout: {}; its host or the network may be down, or a firewall \
                 may block that port (`ports` chooses them)",
                self.dials[key].routes.describe()
            );
            let failure = match self.dials[key].routes.has_refusal() {
                true => DialFailure::Refused(reason.into()),
                false => DialFailure::TimedOut(reason.into()),
            };
            self.fail_dial(key, failure, runtime, backend);
        }
    }

    pub(in crate::lane) fn drop_dials(&mut self, peer: Rank, backend: &mut dyn Backend) {
        self.drop_answering_exchange(peer, backend);
        for key in self.dials_by_peer.get(&peer).cloned().unwrap_or_default() {
            self.end_dial(key, backend);
        }
    }

    pub(super) fn drop_control_dial(&mut self, peer: Rank, backend: &mut dyn Backend) {
        if let Some(key) = self.control_dial(peer) {
            self.end_dial(key, backend);
        }
    }

    pub(super) fn run_dial_timers(
        &mut self,
        now: Duration,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> Option<Duration> {
        loop {
            let &(at, key) = self.dial_timers.first()?;
            if now < at {
                return Some(at);
            }
            let has_connected = self.has_connected(key);
            let dial = &mut self.dials[key];
            if dial.deadline.is_some_and(|deadline| deadline <= now) {
                if dial.goal != Goal::Control || !has_connected {
                    self.give_up(key, runtime, backend);
                    continue;
                }
                // Something listens there after all, and the peer may only be slow to answer.
                dial.deadline = Some(now + LAST_CHANCE);
                self.set_timer(key);
            } else if matches!(dial.next, Next::AfterHeadStart(_)) && has_connected {
                dial.next = Next::At(now + CONNECTED_HEAD_START);
                self.set_timer(key);
            } else {
                self.try_next_route(key, now, runtime, backend);
            }
        }
    }

    /// Handles what a dialled connection brought, and returns whether its handshake goes on.
    pub(super) fn handle_reply(
        &mut self,
        key: usize,
        dial: usize,
        route: Route,
        reply: io::Result<Reply>,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> bool {
        let verdict = match reply {
            Ok(Reply::Challenged) => {
                self.commit(dial, key, backend);
                return true;
            }
            Ok(Reply::Concluded(Verdict::Accepted)) if route.is_shared => {
                let (peer, Handshake { stream, side }) = (self.dials[dial].peer, &mut self.handshakes[key]);
                let exchange = Exchange::for_dialer(peer, stream.lend_socket());
                *side = Side::Sharing { peer, dial: Some((dial, route)), exchange };
                return true;
            }
            Ok(Reply::Concluded(verdict)) => Ok(Ok(verdict)),
            Ok(Reply::Refused(refusal)) => Ok(Err(refusal)),
            Err(error) => Err(error),
        };
        let socket = self.handshakes.remove(key).stream.into_socket();
        self.forget_attempt(dial, key);
        let Dial { peer, goal, .. } = self.dials[dial];
        match verdict {
            Ok(Ok(Verdict::Accepted)) => {
                self.end_dial(dial, backend);
                self.working_addresses.insert(route.remote.ip());
                match goal {
                    Goal::Control => {
                        runtime
                            .receivers()
                            .tcp()
                            .open(runtime, peer, &socket, &[], |endpoint| endpoint.is_dialing(peer));
                    }
                    Goal::Bulk(lane) => {
                        let mut core = runtime.lock();
                        let mut port = core.port();
                        let Parts { peers, work, .. } = port.parts();
                        if let Some(open) = peers.tcp_lane(peer) {
                            open.bulk().adopt_sender(lane, socket, route.same_host, work);
                        }
                    }
                    Goal::Probe(address) => {
                        stall::handle_probe_answered(&mut runtime.lock().port(), peer, address)
                    }
                }
            }
            // The peer's dial should arrive and end this one. If it does not, this one goes on.
            Ok(Ok(_)) => {
                self.dials[dial].routes.put_back(route);
                self.dials[dial].next = Next::At(self.now(runtime) + HEAD_START);
                self.set_timer(dial);
            }
            Ok(Err(Refusal::Crowded)) => {
                let reason = format!(
                    "rank {peer} has reached its limit of open descriptors; {}",
                    descriptor_need(runtime)
                );
                self.fail_dial(dial, DialFailure::Exhausted(reason.into()), runtime, backend);
            }
            // Only the peer itself can say this, so no other route would do better.
            Ok(Err(refusal @ Refusal::Unwelcome)) => {
                self.dials[dial].routes.handle_refused(route, &refusal);
                self.give_up(dial, runtime, backend);
            }
            Ok(Err(refusal)) => self.handle_refused(dial, route, &refusal, runtime, backend),
            Err(error) => self.handle_error(dial, route, &error, runtime, backend),
        }
        false
    }

    /// The exchange on a dial's shared route has ended with no lane.
    pub(super) fn handle_setback(
        &mut self,
        key: usize,
        route: Route,
        setback: Setback,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        let now = self.now(runtime);
        let dial = &mut self.dials[key];
        let (peer, busy_for) = (dial.peer, now - *dial.busy_since.get_or_insert(now));
        let reason = match setback {
            Setback::Broken(error) => return self.handle_error(key, route, &error, runtime, backend),
            Setback::Busy
                if busy_for < runtime.tuning().peer_timeout.unwrap_or(PATIENCE_WITHOUT_TIMEOUT) / 4 =>
            {
                dial.routes.put_back(route);
                dial.next = Next::At(now + (busy_for / 2).clamp(BUSY_PAUSES[0], BUSY_PAUSES[1]));
                return self.set_timer(key);
            }
            Setback::Busy => {
                "too many descriptors are on their way; raise `ulimit -n` (RLIMIT_NOFILE)".to_owned()
            }
            Setback::Unable(reason) => reason,
        };
        if runtime.neighbourhood().is_some_and(|neighbourhood| neighbourhood.is_required()) {
            let reason = format!("shared_memory is on, but {reason}");
            return self.fail_dial(key, DialFailure::Exhausted(reason.into()), runtime, backend);
        }
        shielded(|| tracing::info!(peer, "using TCP instead of shared memory, since {reason}"));
        dial.routes.give_up(route, &reason);
        self.carry_on(key, runtime, backend);
    }

    /// One of a dial's handshakes, which has no poll, is gone.
    pub(super) fn forget_attempt(&mut self, dial: usize, handshake: usize) {
        self.dials[dial].attempts.retain(|&attempt| attempt != handshake);
    }

    fn control_dial(&self, peer: Rank) -> Option<usize> {
        self.dials_by_peer.get(&peer)?.iter().copied().find(|&key| self.dials[key].goal == Goal::Control)
    }

    fn has_connected(&self, key: usize) -> bool {
        self.dials[key].attempts.iter().any(|&attempt| self.handshakes[attempt].stream.is_connected())
    }

    fn start_dial(
        &mut self,
        peer: Rank,
        goal: Goal,
        routes: Vec<Route>,
        limit: Option<Duration>,
        runtime: &Runtime,
    ) {
        let now = self.now(runtime);
        let key = self.dials.insert(Dial {
            peer,
            goal,
            routes: RoutePlan::new(routes, |route| self.working_addresses.contains(&route.remote.ip())),
            attempts: Vec::new(),
            next: Next::At(now),
            deadline: limit.map(|limit| now + limit),
            busy_since: None,
            timer: None,
        });
        self.dials_by_peer.entry(peer).or_default().push(key);
        self.set_timer(key);
    }

    fn end_dial(&mut self, key: usize, backend: &mut dyn Backend) -> Dial {
        let dial = self.dials.remove(key);
        dial.attempts.iter().for_each(|&attempt| self.drop_handshake(attempt, backend));
        if let Some(at) = dial.timer {
            self.dial_timers.remove(&(at, key));
        }
        let keys = self.dials_by_peer.get_mut(&dial.peer).expect("every dial is listed");
        keys.retain(|&other| other != key);
        if keys.is_empty() {
            self.dials_by_peer.remove(&dial.peer);
        }
        dial
    }

    /// Must follow every change of a dial's times.
    fn set_timer(&mut self, key: usize) {
        let dial = &mut self.dials[key];
        let next_at = match dial.next {
            Next::At(at) | Next::AfterHeadStart(at) => Some(at),
            Next::AfterFailure => None,
        };
        if let Some(at) = std::mem::replace(&mut dial.timer, next_at.into_iter().chain(dial.deadline).min()) {
            self.dial_timers.remove(&(at, key));
        }
        self.dial_timers.extend(dial.timer.map(|at| (at, key)));
    }

    fn try_next_route(&mut self, key: usize, now: Duration, runtime: &Runtime, backend: &mut dyn Backend) {
        let dial = &mut self.dials[key];
        let route = dial.routes.next_route().expect("an attempt is due only while a route is left");
        dial.next = match dial.routes.pause() {
            _ if dial.routes.has_untried() => Next::AfterHeadStart(now + HEAD_START),
            Some(pause) => Next::At(now + pause),
            None => Next::AfterFailure,
        };
        let (peer, caller) =
            (dial.peer, Caller { rank: runtime.tuning().rank, purpose: dial.goal.purpose(route) });
        self.set_timer(key);
        match runtime.network().connect(&route).and_then(|socket| Ok((socket, runtime.network().random()?))) {
            Ok((socket, nonce)) => {
                socket.keep_alive(runtime.tuning().peer_timeout);
                let dialer = Box::new(Dialer::new(&self.credentials, caller, peer, nonce));
                let handshake = self
                    .handshakes
                    .insert(Handshake::new(socket, Side::Dialing { dial: key, route, dialer }));
                self.dials[key].attempts.push(handshake);
                self.advance(handshake, runtime, backend);
            }
            // A probe has nobody to tell, and tries again while the probes before it give their descriptors back.
            Err(error) => match shortage(&error, route, runtime).filter(|_| caller.purpose != Purpose::Probe)
            {
                Some(reason) => self.fail_dial(key, DialFailure::Exhausted(reason.into()), runtime, backend),
                None => self.handle_error(key, route, &error, runtime, backend),
            },
        }
    }

    /// Only one connection of a dial may give its proof, or the peer would accept two.
    fn commit(&mut self, key: usize, winner: usize, backend: &mut dyn Backend) {
        let attempts = std::mem::replace(&mut self.dials[key].attempts, vec![winner]);
        for rival in attempts.into_iter().rev().filter(|&attempt| attempt != winner) {
            if let Side::Dialing { route, .. } = self.handshakes[rival].side {
                self.dials[key].routes.put_back(route);
            }
            self.drop_handshake(rival, backend);
        }
        self.dials[key].next = Next::AfterFailure;
        self.set_timer(key);
    }

    fn handle_error(
        &mut self,
        key: usize,
        route: Route,
        error: &io::Error,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        if error.kind() == ErrorKind::ConnectionRefused {
            return self.handle_refused(key, route, error, runtime, backend);
        }
        self.dials[key].routes.handle_failed(route, error);
        self.carry_on(key, runtime, backend);
    }

    fn handle_refused(
        &mut self,
        key: usize,
        route: Route,
        why: &dyn Display,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        let now = self.now(runtime);
        let dial = &mut self.dials[key];
        dial.routes.handle_refused(route, why);
        let limit = if dial.routes.is_refused() {
            Some(LAST_CHANCE)
        } else {
            runtime.tuning().peer_timeout.is_none().then_some(PATIENCE_WITHOUT_TIMEOUT)
        };
        dial.deadline = dial.deadline.into_iter().chain(limit.map(|limit| now + limit)).min();
        self.carry_on(key, runtime, backend);
    }

    /// An attempt has ended badly: plans the next, or gives up.
    fn carry_on(&mut self, key: usize, runtime: &Runtime, backend: &mut dyn Backend) {
        let now = self.now(runtime);
        let dial = &mut self.dials[key];
        dial.next = match dial.routes.pause().filter(|_| !dial.routes.is_refused()) {
            _ if dial.routes.has_untried() => Next::At(now),
            Some(pause) => Next::At(now + pause),
            None if dial.attempts.is_empty() => return self.give_up(key, runtime, backend),
            None => Next::AfterFailure,
        };
        self.set_timer(key);
    }

    fn give_up(&mut self, key: usize, runtime: &Runtime, backend: &mut dyn Backend) {
        let reason = format!("it cannot be reached: {}", self.dials[key].routes.describe());
        self.fail_dial(key, DialFailure::Refused(reason.into()), runtime, backend);
    }

    /// Only the failure of a control connection's dial can tell that a peer is gone.
    fn fail_dial(&mut self, key: usize, failure: DialFailure, runtime: &Runtime, backend: &mut dyn Backend) {
        let Dial { peer, goal, .. } = self.end_dial(key, backend);
        let mut core = runtime.lock();
        let mut port = core.port();
        match goal {
            Goal::Control => port.handle_dial_failed(peer, failure),
            Goal::Bulk(lane) => {
                let Parts { senders, peers, work, .. } = port.parts();
                if peers
                    .tcp_lane(peer)
                    .is_some_and(|open| !open.bulk().handle_dial_failed(lane, &failure, work))
                {
                    senders.tcp().do_without_bulk_lane(peer);
                }
            }
            Goal::Probe(_) => {}
        }
    }
}

impl Goal {
    fn purpose(self, route: Route) -> Purpose {
        match self {
            Goal::Control if route.is_shared => Purpose::Shared,
            Goal::Control => Purpose::Control,
            Goal::Bulk(_) => Purpose::Bulk,
            Goal::Probe(_) => Purpose::Probe,
        }
    }
}

/// What this rank lacks, if that is why it could not begin to connect.
fn shortage(error: &io::Error, route: Route, runtime: &Runtime) -> Option<String> {
    let (rank, remote) = (runtime.tuning().rank, route.remote);
    match error.kind() {
        _ if is_out_of_descriptors(error) => Some(descriptor_shortage(runtime)),
        ErrorKind::AddrInUse => Some(format!(
            "the host of rank {rank} has no local port left for a connection to {remote}; \
             widen the sysctl net.ipv4.ip_local_port_range"
        )),
        ErrorKind::OutOfMemory => {
            Some(format!("the host of rank {rank} has no memory for another connection"))
        }
        _ => None,
    }
}
