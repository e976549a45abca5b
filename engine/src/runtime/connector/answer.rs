//! Accepting connections. Until one has proved that it holds the secret, it gets a few bytes of memory, a
//! deadline, and one of a limited number of places.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use ringway_protocol::handshake::{Answering, Caller, HELLO_BYTES, PROOF_BYTES, Purpose, Verdict};
use ringway_protocol::{Admission, DialFailure};
use ringway_transport::{Backend, Listener, Operation, Socket, shielded};

use super::greeting::{Greeting, Side, Stage, sized};
use super::{Connector, descriptor_shortage};
use crate::runtime::Core;
use crate::runtime::progress::Owner;

const MAX_UNPROVEN: usize = 64;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// When there is no room, a connection that has had this long, and not even said hello, makes way.
const HELLO_GRACE: Duration = Duration::from_millis(100);

/// How long a listener rests when there is no room. Callers wait in its backlog meanwhile.
const REST: Duration = Duration::from_millis(2);

pub(super) struct Door {
    listener: Box<dyn Listener>,
    state: DoorState,
}

#[derive(Clone, Copy, PartialEq)]
enum DoorState {
    Unwatched,
    Watched,
    RestingUntil(Duration),
}

impl Door {
    pub(super) fn new(listener: Box<dyn Listener>) -> Door {
        Door { listener, state: DoorState::Unwatched }
    }
}

impl Connector {
    /// A listener's poll has ended.
    pub(in crate::runtime) fn handle_listener(&mut self, key: usize, core: &Core, backend: &mut dyn Backend) {
        if self.stopping {
            self.doors.remove(key);
            return;
        }
        let now = self.now(core);
        let accepted = if self.unproven.len() < MAX_UNPROVEN {
            self.doors[key].listener.accept()
        } else {
            Err(ErrorKind::QuotaExceeded.into())
        };
        self.doors[key].state = DoorState::Unwatched;
        match accepted {
            Ok(socket) => {
                let side = Side::Answering { since: now, stage: Stage::Hello };
                let greeting = self.greetings.insert(Greeting::new(socket, side, &[], HELLO_BYTES));
                self.unproven.insert((now, greeting));
                self.advance(greeting, core, backend);
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {}
            Err(_) => {
                self.turn_away(now, HELLO_GRACE, |stage| matches!(stage, Stage::Hello), core, backend);
                let rest = if self.unproven.is_empty() { HELLO_GRACE } else { REST };
                self.doors[key].state = DoorState::RestingUntil(now + rest);
            }
        }
    }

    pub(super) fn run_door_timers(
        &mut self,
        now: Duration,
        core: &Core,
        backend: &mut dyn Backend,
    ) -> Option<Duration> {
        self.turn_away(now, HANDSHAKE_DEADLINE, |_| true, core, backend);
        let mut next = self.unproven.first().map(|&(since, _)| since + HANDSHAKE_DEADLINE);
        for (key, door) in &mut self.doors {
            match door.state {
                DoorState::Watched => {}
                DoorState::RestingUntil(end) if now < end => next = next.into_iter().chain([end]).min(),
                _ => {
                    door.state = DoorState::Watched;
                    // SAFETY: a watched door is removed only when its poll has ended.
                    unsafe {
                        backend
                            .submit(Owner::Listener(key).token(), Operation::Readable(door.listener.handle()))
                    };
                }
            }
        }
        next
    }

    pub(super) fn close_doors(&mut self, backend: &mut dyn Backend) {
        self.doors.retain(|_, door| door.state == DoorState::Watched);
        self.doors.iter().for_each(|(key, _)| backend.cancel(Owner::Listener(key).token()));
    }

    /// Handles what an accepted connection brought, and returns whether its greeting goes on.
    pub(super) fn handle_caller(
        &mut self,
        key: usize,
        message: io::Result<Vec<u8>>,
        core: &Core,
        backend: &mut dyn Backend,
    ) -> bool {
        let Side::Answering { stage, .. } = &mut self.greetings[key].side else { unreachable!("it answers") };
        let (reply, next) = match (std::mem::replace(stage, Stage::Farewell), message) {
            (Stage::Hello, Ok(hello)) => {
                let Ok(nonce) = core.network.random() else { return self.forget(key) };
                let (answering, challenge) =
                    Answering::start(&self.credentials, core.tuning.rank, nonce, sized(&hello));
                let answering = answering.inspect_err(|refusal| count_refusal(refusal, core));
                (
                    challenge.to_vec(),
                    answering.map_or(Stage::Farewell, |answering| Stage::Proof(Box::new(answering))),
                )
            }
            (Stage::Proof(answering), Ok(proof)) => match answering.handle_proof(sized(&proof)) {
                Ok(caller) => {
                    let Some(verdict) = self.judge(key, caller, &answering, core, backend) else {
                        return false;
                    };
                    let next = if verdict == Verdict::Accepted && caller.purpose == Purpose::Bulk {
                        Stage::Welcome(caller.rank)
                    } else {
                        Stage::Farewell
                    };
                    (answering.verdict(verdict).to_vec(), next)
                }
                Err(refusal) => {
                    count_refusal(&refusal, core);
                    (Answering::DENIAL.to_vec(), Stage::Farewell)
                }
            },
            (Stage::Welcome(peer), Ok(_)) => {
                let socket = self.take_socket(key);
                socket.keep_alive(core.tuning.peer_timeout);
                core.with(|state| state.adopt_receiver(peer, socket));
                return false;
            }
            (Stage::Hello, Err(error)) => {
                count_refusal(&error, core);
                return self.forget(key);
            }
            _ => {
                self.forget(key);
                // If this caller was answered with the reserve descriptor, take that back before the program does.
                let _ = core.network.check_room();
                return false;
            }
        };
        let greeting = &mut self.greetings[key];
        greeting.reply(&reply, if matches!(next, Stage::Proof(_)) { PROOF_BYTES } else { 0 });
        if let Side::Answering { stage, .. } = &mut greeting.side {
            *stage = next;
        }
        true
    }

    /// The verdict for a caller that holds the secret, unless it has become a control lane, which sends its own.
    fn judge(
        &mut self,
        key: usize,
        Caller { rank: peer, purpose }: Caller,
        answering: &Answering,
        core: &Core,
        backend: &mut dyn Backend,
    ) -> Option<Verdict> {
        let state = core.state.lock();
        let admission = match purpose {
            Purpose::Control => state.endpoint.admit(peer),
            Purpose::Bulk if state.links.contains_key(&peer) => Admission::Accept,
            Purpose::Probe if state.endpoint.admit(peer) != Admission::Refuse => {
                return Some(Verdict::Accepted);
            }
            _ => Admission::Refuse,
        };
        drop(state);
        match admission {
            Admission::Refuse => Some(Verdict::Unwelcome),
            Admission::Crossed => Some(Verdict::Crossed),
            Admission::Accept if core.network.check_room().is_err() => {
                let reason = descriptor_shortage(core);
                shielded(|| tracing::warn!(peer, "{reason}"));
                if purpose == Purpose::Control {
                    self.drop_control_dial(peer, backend);
                    core.with(|state| {
                        state.endpoint.handle_dial_failed(peer, DialFailure::Exhausted(reason.into()))
                    });
                }
                Some(Verdict::Crowded)
            }
            Admission::Accept if purpose == Purpose::Bulk => Some(Verdict::Accepted),
            Admission::Accept => {
                let (socket, verdict) = (self.take_socket(key), answering.verdict(Verdict::Accepted));
                socket.keep_alive(core.tuning.peer_timeout);
                if self.open_control(
                    peer,
                    &socket,
                    &verdict,
                    |endpoint| endpoint.admit(peer) == Admission::Accept,
                    core,
                ) {
                    self.drop_control_dial(peer, backend);
                }
                None
            }
        }
    }

    fn forget(&mut self, key: usize) -> bool {
        self.take_socket(key);
        false
    }

    /// Ends a greeting that has no poll.
    fn take_socket(&mut self, key: usize) -> Arc<dyn Socket> {
        let Greeting { socket, side, .. } = self.greetings.remove(key);
        if let Side::Answering { since, .. } = side {
            self.unproven.remove(&(since, key));
        }
        socket
    }

    /// Drops the connections that have had this `limit` of time, and are at a stage that `is_late`.
    fn turn_away(
        &mut self,
        now: Duration,
        limit: Duration,
        is_late: impl Fn(&Stage) -> bool,
        core: &Core,
        backend: &mut dyn Backend,
    ) {
        let old = self.unproven.iter().take_while(|&&(since, _)| since + limit <= now);
        for key in old.map(|&(_, key)| key).collect::<Vec<_>>() {
            if matches!(&self.greetings[key].side, Side::Answering { stage, .. } if is_late(stage)) {
                count_refusal(&"it did not finish the handshake in time", core);
                self.drop_greeting(key, backend);
            }
        }
    }
}

fn count_refusal(why: &dyn std::fmt::Display, core: &Core) {
    shielded(|| tracing::info!("refused a connection: {why}"));
    core.state.lock().counters.refused_connections += 1;
}
