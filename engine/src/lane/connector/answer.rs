//! Accepting connections. Until one has proved that it holds the secret, it gets a few bytes of memory, a
//! deadline, and one of a limited number of places.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use ringway_protocol::handshake::{Answer, Answerer, Caller, Purpose, Verdict};
use ringway_protocol::{Admission, DialFailure};
use ringway_transport::{Backend, Listener, Operation, Socket, shielded};

use super::handshake::{Handshake, Side};
use super::{Connector, descriptor_shortage};
use crate::core::Parts;
use crate::lane::driver::Owner;
use crate::lane::shared::Exchange;
use crate::runtime::Runtime;

const MAX_UNPROVEN: usize = 64;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// When there is no room, a connection that has had this long, and not even said hello, makes way.
const HELLO_GRACE: Duration = Duration::from_millis(100);

/// How long a listener rests when there is no room. Callers wait in its backlog meanwhile.
const REST: Duration = Duration::from_millis(2);

pub(super) struct Acceptor {
    listener: Box<dyn Listener>,
    state: AcceptorState,
}

#[derive(Clone, Copy, PartialEq)]
enum AcceptorState {
    Unwatched,
    Watched,
    RestingUntil(Duration),
}

impl Acceptor {
    pub(super) fn new(listener: Box<dyn Listener>) -> Acceptor {
        Acceptor { listener, state: AcceptorState::Unwatched }
    }
}

impl Connector {
    /// A listener's poll has ended.
    pub(in crate::lane) fn handle_listener(
        &mut self,
        key: usize,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        if self.stopping {
            self.acceptors.remove(key);
            return;
        }
        let now = self.now(runtime);
        let accepted = if self.unproven.len() < MAX_UNPROVEN {
            self.acceptors[key].listener.accept()
        } else {
            Err(ErrorKind::QuotaExceeded.into())
        };
        self.acceptors[key].state = AcceptorState::Unwatched;
        match accepted.and_then(|socket| Ok((socket, runtime.network().random()?))) {
            Ok((socket, nonce)) => {
                let answerer = Box::new(Answerer::new(&self.credentials, runtime.tuning().rank, nonce));
                let handshake =
                    self.handshakes.insert(Handshake::new(socket, Side::Answering { since: now, answerer }));
                self.unproven.insert((now, handshake));
                self.advance(handshake, runtime, backend);
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {}
            Err(_) => {
                self.turn_away(now, HELLO_GRACE, Answerer::awaits_hello, runtime, backend);
                let rest = if self.unproven.is_empty() { HELLO_GRACE } else { REST };
                self.acceptors[key].state = AcceptorState::RestingUntil(now + rest);
            }
        }
    }

    pub(super) fn run_acceptor_timers(
        &mut self,
        now: Duration,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> Option<Duration> {
        self.turn_away(now, HANDSHAKE_DEADLINE, |_| true, runtime, backend);
        let mut next = self.unproven.first().map(|&(since, _)| since + HANDSHAKE_DEADLINE);
        for (key, acceptor) in &mut self.acceptors {
            match acceptor.state {
                AcceptorState::Watched => {}
                AcceptorState::RestingUntil(end) if now < end => next = next.into_iter().chain([end]).min(),
                _ => {
                    acceptor.state = AcceptorState::Watched;
                    // SAFETY: a watched acceptor is removed only when its poll has ended.
                    unsafe {
                        backend.submit(
                            Owner::Listener(key).token(),
                            Operation::Readable(acceptor.listener.handle()),
                        )
                    };
                }
            }
        }
        next
    }

    pub(super) fn close_acceptors(&mut self, backend: &mut dyn Backend) {
        self.acceptors.retain(|_, acceptor| acceptor.state == AcceptorState::Watched);
        self.acceptors.iter().for_each(|(key, _)| backend.cancel(Owner::Listener(key).token()));
    }

    /// Handles what an accepted connection brought, and returns whether its handshake goes on.
    pub(super) fn handle_answer(
        &mut self,
        key: usize,
        answer: io::Result<Answer>,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> bool {
        match answer {
            Ok(Answer::Authenticated(Caller { purpose: Purpose::Stats, .. })) => {
                // The handshake's deadline and its place among the unproven bound what a slow reader costs.
                let line = crate::stats::collect(runtime).to_json() + "\n";
                self.answerer(key).decide(Verdict::Accepted);
                self.answerer(key).follow_with(line.as_bytes());
                return true;
            }
            Ok(Answer::Authenticated(caller)) => {
                let verdict = self.judge(key, caller, runtime, backend);
                return verdict.map(|verdict| self.answerer(key).decide(verdict)).is_some();
            }
            Ok(Answer::Concluded(Caller { rank: peer, purpose: Purpose::Bulk }, Verdict::Accepted)) => {
                let socket = self.take_socket(key);
                socket.keep_alive(runtime.tuning().peer_timeout);
                let mut core = runtime.lock();
                let mut port = core.port();
                let Parts { peers, work, .. } = port.parts();
                if let Some(lane) = peers.tcp_lane(peer) {
                    lane.bulk().adopt_receiver(socket, work);
                }
                return false;
            }
            Ok(Answer::Concluded(Caller { rank: peer, purpose: Purpose::Shared }, Verdict::Accepted)) => {
                self.drop_answering_exchange(peer, backend);
                let Handshake { stream, side } = &mut self.handshakes[key];
                let exchange = Exchange::for_answerer(peer, stream.lend_socket());
                if let Side::Answering { since, .. } =
                    std::mem::replace(side, Side::Sharing { peer, dial: None, exchange })
                {
                    self.unproven.remove(&(since, key));
                }
                return true;
            }
            Ok(Answer::Refusing(refusal)) => {
                count_refusal(&refusal, runtime);
                return true;
            }
            Err(error) if self.answerer(key).awaits_hello() => count_refusal(&error, runtime),
            // A probe has had its answer, a caller has been told no, or a rank has dropped its dial.
            Ok(Answer::Concluded(..) | Answer::Refused(_)) | Err(_) => {}
        }
        self.take_socket(key);
        // If this caller was answered with the reserve descriptor, take that back before the program does.
        let _ = runtime.network().check_room();
        false
    }

    /// The verdict for a caller that holds the secret, unless its handshake is gone. One that has become a control
    /// connection sends its own.
    fn judge(
        &mut self,
        key: usize,
        Caller { rank: peer, purpose }: Caller,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> Option<Verdict> {
        let (admission, is_open) = runtime
            .inspect(|core| (core.port().endpoint().admit(peer), core.port().tcp_lane(peer).is_some()));
        let admission = match purpose {
            Purpose::Control => admission,
            Purpose::Shared if runtime.neighbourhood().is_some_and(|near| near.contains(peer)) => admission,
            // A verdict would end the caller's dial. Without one, it goes on to TCP.
            Purpose::Shared => {
                self.take_socket(key);
                return None;
            }
            Purpose::Bulk if is_open => Admission::Accept,
            Purpose::Probe if admission != Admission::Refuse => return Some(Verdict::Accepted),
            _ => Admission::Refuse,
        };
        match admission {
            Admission::Refuse => Some(Verdict::Unwelcome),
            Admission::Crossed => Some(Verdict::Crossed),
            Admission::Accept if runtime.network().check_room().is_err() => {
                let reason = descriptor_shortage(runtime);
                shielded(|| tracing::warn!(peer, "{reason}"));
                if purpose != Purpose::Bulk {
                    self.drop_control_dial(peer, backend);
                    runtime.lock().port().handle_dial_failed(peer, DialFailure::Exhausted(reason.into()));
                }
                Some(Verdict::Crowded)
            }
            Admission::Accept if purpose != Purpose::Control => Some(Verdict::Accepted),
            Admission::Accept => {
                self.answerer(key).decide(Verdict::Accepted);
                let (verdict, socket) = (self.answerer(key).take_unsent(), self.take_socket(key));
                socket.keep_alive(runtime.tuning().peer_timeout);
                if runtime.receivers().tcp().open(runtime, peer, &socket, &verdict, |endpoint| {
                    endpoint.admit(peer) == Admission::Accept
                }) {
                    self.drop_control_dial(peer, backend);
                }
                None
            }
        }
    }

    fn answerer(&mut self, key: usize) -> &mut Answerer {
        let Side::Answering { answerer, .. } = &mut self.handshakes[key].side else {
            unreachable!("it answers")
        };
        answerer
    }

    /// Ends a handshake that has no poll.
    fn take_socket(&mut self, key: usize) -> Arc<dyn Socket> {
        let Handshake { stream, side } = self.handshakes.remove(key);
        if let Side::Answering { since, .. } = side {
            self.unproven.remove(&(since, key));
        }
        stream.into_socket()
    }

    /// Drops the connections that have had this `limit` of time, and whose handshake `is_late`.
    fn turn_away(
        &mut self,
        now: Duration,
        limit: Duration,
        is_late: impl Fn(&Answerer) -> bool,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) {
        let old = self.unproven.iter().take_while(|&&(since, _)| since + limit <= now);
        for key in old.map(|&(_, key)| key).collect::<Vec<_>>() {
            if matches!(&self.handshakes[key].side, Side::Answering { answerer, .. } if is_late(answerer)) {
                count_refusal(&"it did not finish the handshake in time", runtime);
                self.drop_handshake(key, backend);
            }
        }
    }
}

fn count_refusal(why: &dyn std::fmt::Display, runtime: &Runtime) {
    shielded(|| tracing::info!("refused a connection: {why}"));
    runtime.inspect(|core| core.meter().count_refused_connections(1));
}
