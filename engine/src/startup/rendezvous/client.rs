//! The rendezvous client: dial until the server answers, register, and wait.

use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use ringway_protocol::handshake::{self, Caller, Dialer, Purpose, Refusal};
use ringway_transport::Unshared;
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, Type};

use super::Rendezvous;
use super::mac::SessionKey;
use super::message::{Absent, Registration, Reply};
use crate::startup::deadline::{Deadline, Timed};
use crate::startup::listeners::Listeners;
use crate::startup::roster::Roster;
use crate::startup::supervisor::Supervisor;
use crate::startup::{StartupError, random};

/// It fits the smallest packet that IPv6 allows a link to have.
const SEGMENT_BYTES: u32 = 1200;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// A large job pauses longer, so that the server is asked no more than once in this time.
const PAUSE_PER_RANK: Duration = Duration::from_micros(200);
/// The time that one address gets to connect and answer. It doubles with every round.
const FIRST_TIMEOUT: Duration = Duration::from_millis(500);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(16);
/// The server names the missing ranks at our deadline, and its reply takes a moment to come.
const REPLY_GRACE: Duration = Duration::from_secs(5);
const PORT_OWNER_ANSWERS_WITHIN: Duration = Duration::from_secs(1);
/// A name that should resolve from the start is given up after this time, and this many failures in a row.
const RESOLVE_WITHIN: Duration = Duration::from_secs(4);
const FAILED_LOOKUPS: u32 = 3;

/// Who has the port on which this rank meant to serve the rendezvous.
pub(super) enum PortOwner {
    /// Another rank serves this job's rendezvous there, and this one has taken part.
    Server(Roster),
    Stranger(Refusal),
    /// It is silent, or has hung up.
    Unknown,
}

/// Why one attempt to register gave no roster.
enum RegisterError {
    Unanswered(io::Error),
    Refused(Refusal),
    Later(Absent),
    /// The registration did not arrive as it was sent.
    Altered,
    Fatal(StartupError),
}

impl From<io::Error> for RegisterError {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE) => Self::Fatal(StartupError::system("connect to the rendezvous", error)),
            _ if error.kind() == ErrorKind::UnexpectedEof => {
                Self::Unanswered(io::Error::other("the connection was closed"))
            }
            _ => Self::Unanswered(error),
        }
    }
}

pub(super) fn join(rendezvous: &Rendezvous<'_>, listeners: &mut Listeners) -> Result<Roster, StartupError> {
    let Rendezvous { root, deadline, size, .. } = *rendezvous;
    let (mut pause, mut timeout) = (FIRST_PAUSE, FIRST_TIMEOUT);
    let mut cause = String::new();
    let mut absent = None;
    let (mut lookups, mut has_resolved) = (0, false);
    loop {
        let found = root.look_up();
        lookups += 1;
        has_resolved |= found.is_ok();
        if let Err(error) = &found {
            let is_hopeless =
                !has_resolved && lookups >= FAILED_LOOKUPS && deadline.elapsed() >= RESOLVE_WITHIN;
            if root.has_static_name() && absent.is_none() && (is_hopeless || deadline.has_passed()) {
                return Err(root.unresolved(error));
            }
            cause = error.to_string();
        }
        for address in root.addresses(found.unwrap_or_default())? {
            match register(
                rendezvous,
                listeners,
                address,
                timeout.min(deadline.remaining().max(FIRST_TIMEOUT)),
            ) {
                Ok(roster) => return Ok(roster),
                Err(RegisterError::Fatal(error)) => return Err(error),
                Err(RegisterError::Unanswered(error)) => cause = format!("{address}: {error}"),
                Err(RegisterError::Refused(
                    refusal @ (Refusal::NotRingway | Refusal::Job | Refusal::WrongRank { .. }),
                )) if root.is_derived() => cause = format!("{address}: {refusal}"),
                Err(RegisterError::Refused(refusal)) => return Err(refused(rendezvous, refusal)),
                // Another process relays this port. The server has then taken a later one of the derived ports,
                // where this rank can reach it directly.
                Err(RegisterError::Altered) if root.is_derived() => cause = altered(address).to_string(),
                Err(RegisterError::Altered) => return Err(altered(address)),
                Err(RegisterError::Later(ranks)) => {
                    absent = Some(ranks).filter(|ranks| ranks.count > 0);
                    cause = "its job has started, with another process as this rank".to_owned();
                    pause = pause.max(PAUSE_PER_RANK * size);
                    break;
                }
            }
        }
        rendezvous.supervisor.map_or(Ok(()), Supervisor::check)?;
        if deadline.has_passed() {
            return Err(match absent {
                Some(absent) => absent.into_error(deadline.elapsed(), String::new()),
                None => Absent { count: 1, lowest: vec![0] }
                    .into_error(deadline.elapsed(), format!("; no rendezvous at {root} ({cause})")),
            });
        }
        std::thread::sleep(pause.min(deadline.remaining()));
        pause = (pause * 3 / 2).min(LONGEST_PAUSE.max(PAUSE_PER_RANK * size));
        timeout = (timeout * 2).min(LONGEST_TIMEOUT);
    }
}

/// Registers with whoever has `port`, since that may be a rank of this job, or of an earlier attempt.
pub(super) fn ask_port_owner(
    rendezvous: &Rendezvous<'_>,
    listeners: &mut Listeners,
    port: u16,
) -> Result<PortOwner, StartupError> {
    let root = rendezvous.root;
    // An unrelated program that never answers must not delay a job that has other ports to try.
    let timeout = if root.is_derived() { PORT_OWNER_ANSWERS_WITHIN } else { REPLY_GRACE };
    match register(rendezvous, listeners, root.port_owner(port), timeout) {
        Ok(roster) => Ok(PortOwner::Server(roster)),
        Err(RegisterError::Later(absent)) if absent.count > 0 => {
            join(rendezvous, listeners).map(PortOwner::Server)
        }
        Err(RegisterError::Fatal(error)) => Err(error),
        Err(RegisterError::Refused(refusal @ Refusal::RankTwice { .. })) => Err(refused(rendezvous, refusal)),
        Err(RegisterError::Refused(refusal)) => Ok(PortOwner::Stranger(refusal)),
        Err(RegisterError::Unanswered(_) | RegisterError::Later(_) | RegisterError::Altered) => {
            Ok(PortOwner::Unknown)
        }
    }
}

fn register(
    rendezvous: &Rendezvous<'_>,
    listeners: &mut Listeners,
    address: SocketAddr,
    timeout: Duration,
) -> Result<Roster, RegisterError> {
    let Rendezvous { root, deadline, rank, size, attempt, .. } = *rendezvous;
    let open = || Socket::new(Domain::for_address(address), Type::STREAM, None).map(TcpStream::from);
    let socket = Unshared::open(open)?;
    // A path that drops full-sized packets must not keep a job from starting, since `ringway check` is the job that finds it.
    let _ = SockRef::from(&*socket).set_tcp_mss(SEGMENT_BYTES);
    SockRef::from(&*socket).connect_timeout(&address.into(), timeout)?;
    let source = socket.local_addr()?;
    // The kernel may pick the dialled port as the source, and then connects the socket to itself.
    if source == address {
        SockRef::from(&*socket).set_linger(Some(Duration::ZERO))?;
        return Err(io::Error::from(ErrorKind::ConnectionRefused).into());
    }
    let mut stream = Timed { socket: &*socket, deadline: Deadline::after(timeout) };
    let caller = Caller { rank, purpose: Purpose::Rendezvous };
    let nonce = random().map_err(RegisterError::Fatal)?;
    let mut dialer = Dialer::new(&rendezvous.credentials, caller, 0, nonce);
    loop {
        match dialer.advance(&mut stream)? {
            handshake::Reply::Challenged => {}
            handshake::Reply::Concluded(_) => break,
            handshake::Reply::Refused(refusal) => return Err(RegisterError::Refused(refusal)),
        }
    }

    let session = SessionKey::new(dialer.session_key());
    let (source, dialled) = (source.ip().to_canonical(), address.ip().to_canonical());
    listeners.offer(source);
    let (time_left, info) = (deadline.remaining(), listeners.info());
    stream.deadline = Deadline::after(time_left + REPLY_GRACE);
    stream.write_all(&Registration { size, time_left, attempt, source, dialled, info }.encode(&session))?;
    let reply = Reply::read(&mut stream, size, &session).map_err(|error| match error.kind() {
        // The server may count this rank as served, so asking again could wait for ever.
        ErrorKind::InvalidData => RegisterError::Fatal(altered(address)),
        _ => error.into(),
    })?;
    Err(match reply {
        Reply::Roster(roster) => return Ok(roster),
        Reply::Later(absent) => RegisterError::Later(absent),
        Reply::GaveUp(absent) => RegisterError::Fatal(absent.into_error(deadline.elapsed(), String::new())),
        Reply::RankTaken => RegisterError::Refused(Refusal::RankTwice { rank }),
        Reply::Superseded => RegisterError::Fatal(rendezvous.superseded()),
        Reply::Altered => RegisterError::Altered,
        Reply::OtherSize(theirs) => RegisterError::Fatal(StartupError::Refused(format!(
            "cannot join the job at {root}: its size is {theirs}, but rank {rank} was given size {size}"
        ))),
    })
}

fn altered(address: SocketAddr) -> StartupError {
    StartupError::Refused(format!(
        "a message to or from the rendezvous at {address} was altered on its way: find the process that relays \
         that port, or set RINGWAY_ROOT to another"
    ))
}

fn refused(rendezvous: &Rendezvous<'_>, refusal: Refusal) -> StartupError {
    let remedy = match (refusal, &rendezvous.key_file) {
        (Refusal::Secret, Some(path)) => format!(
            "; this rank's is in {}: copy that file to every host, or set RINGWAY_SECRET",
            path.display()
        ),
        (Refusal::Secret, None) => "; give every rank the same RINGWAY_SECRET".to_owned(),
        (Refusal::NotRingway | Refusal::Job, _) => "; give this job a RINGWAY_ROOT of its own".to_owned(),
        _ => String::new(),
    };
    StartupError::Refused(format!("cannot join the job at {}: {refusal}{remedy}", rendezvous.root))
}
