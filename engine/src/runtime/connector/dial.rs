//! Dialling a peer. Its routes are tried in order, each with a head start on the next, and the first that
//! reaches the right rank wins.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use ringway_protocol::handshake::{
    CHALLENGE_BYTES, Caller, Dialing, Purpose, Refusal, VERDICT_BYTES, Verdict,
};
use ringway_protocol::{DialFailure, Rank};
use ringway_transport::{Backend, Route, is_out_of_descriptors};

use super::greeting::{Greeting, Side, sized};
use super::{Connector, descriptor_need, descriptor_shortage};
use crate::runtime::Core;

const HEAD_START: Duration = Duration::from_millis(250);

/// A route that has connected probably leads to a busy peer, and a lane keeps its route for good. So it gets
/// this much longer before a worse one is tried.
const CONNECTED_HEAD_START: Duration = Duration::from_secs(5);

/// A listener that is crowded by strangers may drop a real caller, which then tries again.
const MAX_REDIALS: u32 = 8;

pub(super) struct Dial {
    pub(super) peer: Rank,
    pub(super) purpose: Purpose,
    untried: VecDeque<Route>,
    /// When to try the next route.
    next_at: Option<Instant>,
    /// Whether the latest route may still earn the longer head start.
    extendable: bool,
    /// A control lane's dial is bounded by the endpoint's ticks instead.
    deadline: Option<Instant>,
    attempts: usize,
    redials: u32,
    /// What went wrong on each route.
    troubles: Vec<String>,
}

impl Connector {
    pub(in crate::runtime) fn dial_control(&mut self, peer: Rank, core: &Core) {
        // The peer's own dial may have come first.
        if core.state.lock().endpoint.is_dialing(peer) {
            self.start_dial(peer, Purpose::Control, 0, None, core);
        }
    }

    pub(in crate::runtime) fn dial_bulk(&mut self, peer: Rank, core: &Core) {
        let deadline = core.tuning.peer_timeout.and_then(|timeout| core.network.now().checked_add(timeout));
        if core.state.lock().links.contains_key(&peer) {
            for lane in 0..core.tuning.bulk_lanes {
                self.start_dial(peer, Purpose::Bulk, lane, deadline, core);
            }
        }
    }

    pub(super) fn run_dial_timers(
        &mut self,
        now: Instant,
        core: &Core,
        backend: &mut dyn Backend,
    ) -> Option<Instant> {
        let next = |dial: &Dial| dial.next_at.into_iter().chain(dial.deadline).min();
        let due = self.dials.iter().filter(|(_, dial)| next(dial).is_some_and(|at| at <= now));
        for key in due.map(|(key, _)| key).collect::<Vec<_>>() {
            match self.dials.get(key) {
                Some(dial) if dial.deadline.is_some_and(|deadline| deadline <= now) => {
                    self.fail_dial(
                        key,
                        DialFailure::Refused("no answer within peer_timeout".into()),
                        core,
                        backend,
                    );
                }
                Some(dial) if dial.extendable && self.has_connected(key) => {
                    (self.dials[key].next_at, self.dials[key].extendable) =
                        (Some(now + CONNECTED_HEAD_START), false);
                }
                Some(_) => self.try_next_route(key, now, core, backend),
                None => {}
            }
        }
        self.dials.iter().filter_map(|(_, dial)| next(dial)).min()
    }

    /// Handles what a dialled connection brought, and returns whether its greeting goes on.
    pub(super) fn handle_reply(
        &mut self,
        key: usize,
        message: io::Result<Vec<u8>>,
        core: &Core,
        backend: &mut dyn Backend,
    ) -> bool {
        let greeting = &mut self.greetings[key];
        let Side::Dialing { dial, route, ref mut handshake } = greeting.side else {
            unreachable!("it dials")
        };
        let verdict = match message {
            Ok(challenge) if challenge.len() == CHALLENGE_BYTES => {
                match handshake.handle_challenge(sized(&challenge)) {
                    Ok(proof) => {
                        greeting.reply(&proof, VERDICT_BYTES);
                        self.commit(dial, key, backend);
                        return true;
                    }
                    Err(refusal) => Ok(Err(refusal)),
                }
            }
            other => other.map(|verdict| handshake.handle_verdict(sized(&verdict))),
        };
        let Greeting { socket, connected, .. } = self.greetings.remove(key);
        let Dial { peer, purpose, attempts, redials, untried, next_at, .. } = &mut self.dials[dial];
        let peer = *peer;
        *attempts -= 1;
        match verdict {
            Ok(Ok(Verdict::Accepted)) if *purpose == Purpose::Control => {
                self.end_dial(dial, backend);
                self.open_control(peer, &socket, &[], |endpoint| endpoint.is_dialing(peer), core);
            }
            Ok(Ok(Verdict::Accepted)) => {
                self.end_dial(dial, backend);
                core.with(|state| state.adopt_sender(peer, socket, route.same_host));
            }
            // The peer's dial should arrive and end this one. If it does not, this one goes on.
            Ok(Ok(_)) => {
                untried.push_front(route);
                *next_at = Some(core.network.now() + HEAD_START);
            }
            Ok(Err(Refusal::Crowded)) => {
                let reason = format!(
                    "rank {peer} has reached its limit of open descriptors; {}",
                    descriptor_need(core)
                );
                self.fail_dial(dial, DialFailure::Exhausted(reason.into()), core, backend);
            }
            Ok(Err(refusal)) => self.give_up_route(dial, route, &refusal, core, backend),
            Err(_) if connected && *redials < MAX_REDIALS => {
                untried.push_back(route);
                *next_at = Some(core.network.now() + Duration::from_millis((1 << *redials) - 1));
                *redials += 1;
            }
            Err(error) => self.give_up_route(dial, route, &error, core, backend),
        }
        false
    }

    pub(super) fn end_dial(&mut self, key: usize, backend: &mut dyn Backend) -> Dial {
        self.drop_greetings(|(_, side)| matches!(side, Side::Dialing { dial, .. } if *dial == key), backend);
        self.dials.remove(key)
    }

    fn start_dial(
        &mut self,
        peer: Rank,
        purpose: Purpose,
        lane: usize,
        deadline: Option<Instant>,
        core: &Core,
    ) {
        let (untried, next_at) = ((self.routes)(peer, lane).into(), Some(core.network.now()));
        self.dials.insert(Dial {
            peer,
            purpose,
            untried,
            next_at,
            extendable: false,
            deadline,
            attempts: 0,
            redials: 0,
            troubles: Vec::new(),
        });
    }

    fn has_connected(&self, key: usize) -> bool {
        let is_of_dial = |side: &Side| matches!(side, Side::Dialing { dial, .. } if *dial == key);
        self.greetings.iter().any(|(_, greeting)| greeting.connected && is_of_dial(&greeting.side))
    }

    fn try_next_route(&mut self, key: usize, now: Instant, core: &Core, backend: &mut dyn Backend) {
        let dial = &mut self.dials[key];
        let Some(route) = dial.untried.pop_front() else {
            dial.next_at = None;
            if dial.attempts == 0 {
                let reason = format!("it cannot be reached: {}", dial.troubles.join("; "));
                self.fail_dial(key, DialFailure::Refused(reason.into()), core, backend);
            }
            return;
        };
        dial.extendable = true;
        dial.next_at = (!dial.untried.is_empty()).then(|| now + HEAD_START);
        match core.network.connect(&route).and_then(|socket| Ok((socket, core.network.random()?))) {
            Ok((socket, nonce)) => {
                dial.attempts += 1;
                let caller = Caller { rank: core.tuning.rank, purpose: dial.purpose };
                let (handshake, hello) = Dialing::start(&self.credentials, caller, dial.peer, nonce);
                let side = Side::Dialing { dial: key, route, handshake: Box::new(handshake) };
                let greeting = self.greetings.insert(Greeting::new(socket, side, &hello, CHALLENGE_BYTES));
                self.advance(greeting, core, backend);
            }
            Err(error) if is_out_of_descriptors(&error) => {
                self.fail_dial(key, DialFailure::Exhausted(descriptor_shortage(core).into()), core, backend);
            }
            Err(error) => self.give_up_route(key, route, &error, core, backend),
        }
    }

    /// Only one connection of a dial may give its proof, or the peer would accept two.
    fn commit(&mut self, dial: usize, winner: usize, backend: &mut dyn Backend) {
        (self.dials[dial].next_at, self.dials[dial].attempts) = (None, 1);
        let is_rival = |(key, side): (usize, &Side)| {
            key != winner && matches!(side, Side::Dialing { dial: other, .. } if *other == dial)
        };
        self.drop_greetings(is_rival, backend);
    }

    fn give_up_route(
        &mut self,
        key: usize,
        route: Route,
        why: &dyn std::fmt::Display,
        core: &Core,
        backend: &mut dyn Backend,
    ) {
        self.dials[key].troubles.push(format!("{}: {why}", route.remote));
        self.try_next_route(key, core.network.now(), core, backend);
    }

    fn fail_dial(&mut self, key: usize, failure: DialFailure, core: &Core, backend: &mut dyn Backend) {
        let Dial { peer, purpose, .. } = self.end_dial(key, backend);
        let others_remain = self.dials.iter().any(|(_, dial)| dial.peer == peer && dial.purpose == purpose);
        core.with(|state| match (purpose, failure) {
            (Purpose::Control, failure) => state.endpoint.handle_dial_failed(peer, failure),
            (_, DialFailure::Exhausted(_)) if others_remain => {}
            (_, DialFailure::Exhausted(_)) => state.do_without_lanes(peer),
            (_, DialFailure::Refused(reason)) => {
                state.handle_lane_trouble(peer, format!("no bulk connection could be made: {reason}"));
            }
        });
    }
}
