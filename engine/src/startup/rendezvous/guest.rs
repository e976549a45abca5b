//! The rendezvous as every rank but 0 sees it: dial until rank 0 answers, register, and wait.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use ringway_protocol::handshake::{Caller, Dialing, Purpose, Refusal};
use rustix::io::Errno;

use super::Rendezvous;
use super::message::{Absent, Registration, Reply};
use crate::startup::deadline::{Deadline, Timed};
use crate::startup::roster::Roster;
use crate::startup::{StartupError, random};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// A large job pauses longer, so that rank 0 is asked no more than once in this time.
const PAUSE_PER_RANK: Duration = Duration::from_micros(200);
/// The time that one address gets to connect and answer. It doubles with every round.
const FIRST_ATTEMPT: Duration = Duration::from_millis(500);
const LONGEST_ATTEMPT: Duration = Duration::from_secs(16);
/// Rank 0 names the missing ranks at our deadline, and its reply takes a moment to come.
const REPLY_GRACE: Duration = Duration::from_secs(5);

/// Why one attempt gave no roster.
enum Setback {
    Unanswered(io::Error),
    Refused(Refusal),
    Later(Absent),
    Fatal(StartupError),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE) => Self::Fatal(StartupError::system("connect to rank 0", error)),
            _ if error.kind() == ErrorKind::UnexpectedEof => {
                Self::Unanswered(io::Error::other("the connection was closed"))
            }
            _ => Self::Unanswered(error),
        }
    }
}

pub(super) fn attend(rendezvous: &Rendezvous<'_>) -> Result<Roster, StartupError> {
    let Rendezvous { root, deadline, size, .. } = *rendezvous;
    let (mut pause, mut allowance) = (FIRST_PAUSE, FIRST_ATTEMPT);
    let mut cause = String::new();
    let mut absent = None;
    loop {
        let addresses = root.addresses().inspect_err(|error| cause = error.to_string()).unwrap_or_default();
        for address in addresses {
            match attempt(rendezvous, address, allowance.min(deadline.remaining().max(FIRST_ATTEMPT))) {
                Ok(roster) => return Ok(roster),
                Err(Setback::Fatal(error)) => return Err(error),
                Err(Setback::Unanswered(error)) => cause = format!("{address}: {error}"),
                Err(Setback::Refused(
                    refusal @ (Refusal::NotRingway | Refusal::Job | Refusal::WrongRank { .. }),
                )) if root.derived => cause = format!("{address}: {refusal}"),
                Err(Setback::Refused(refusal)) => return Err(refused(rendezvous, refusal)),
                Err(Setback::Later(ranks)) => {
                    absent = Some(ranks).filter(|ranks| ranks.count > 0);
                    cause = "its job has started, with another process as this rank".to_owned();
                    pause = pause.max(PAUSE_PER_RANK * size);
                    break;
                }
            }
        }
        if deadline.has_passed() {
            return Err(match absent {
                Some(absent) => absent.into_error(deadline.elapsed(), String::new()),
                None => Absent { count: 1, lowest: vec![0] }
                    .into_error(deadline.elapsed(), format!("; no rendezvous at {root} ({cause})")),
            });
        }
        std::thread::sleep(pause.min(deadline.remaining()));
        pause = (pause * 3 / 2).min(LONGEST_PAUSE.max(PAUSE_PER_RANK * size));
        allowance = (allowance * 2).min(LONGEST_ATTEMPT);
    }
}

/// Asks whoever has rank 0's port who they are, since they may be this job's other rank 0.
pub(super) fn explain_taken_port(rendezvous: &Rendezvous<'_>) -> StartupError {
    let root = rendezvous.root;
    let address = root.addresses().ok().and_then(|addresses| addresses.first().copied());
    let occupant = match address.map(|address| attempt(rendezvous, address, REPLY_GRACE)) {
        Some(Err(Setback::Refused(refusal @ Refusal::RankTwice { .. }))) => {
            return refused(rendezvous, refusal);
        }
        Some(Err(Setback::Refused(refusal))) => format!(" ({refusal})"),
        _ => String::new(),
    };
    StartupError::Network(format!(
        "rank 0 cannot listen at {root}: the port is in use{occupant}; set RINGWAY_ROOT to a free one"
    ))
}

fn attempt(rendezvous: &Rendezvous<'_>, address: SocketAddr, allowance: Duration) -> Result<Roster, Setback> {
    let Rendezvous { root, deadline, rank, size, .. } = *rendezvous;
    let socket = TcpStream::connect_timeout(&address, allowance)?;
    // The kernel may pick the dialled port as the source, and then connects the socket to itself.
    if socket.local_addr()? == address {
        socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        return Err(io::Error::from(ErrorKind::ConnectionRefused).into());
    }
    let mut line = Timed { socket, deadline: Deadline::after(allowance) };
    let caller = Caller { rank, purpose: Purpose::Rendezvous };
    let nonce = random().map_err(Setback::Fatal)?;
    let (mut dialing, hello) = Dialing::start(&rendezvous.credentials, caller, 0, nonce);
    line.send(&hello)?;
    let proof = dialing.handle_challenge(&line.receive()?).map_err(Setback::Refused)?;
    line.send(&proof)?;
    dialing.handle_verdict(&line.receive()?).map_err(Setback::Refused)?;

    line.deadline = Deadline::after(deadline.remaining() + REPLY_GRACE);
    line.send(
        &Registration { size, patience: deadline.remaining(), card: rendezvous.card.clone() }.encode(),
    )?;
    Err(match Reply::read(&mut line, size)? {
        Reply::Roster(roster) => return Ok(roster),
        Reply::Later(absent) => Setback::Later(absent),
        Reply::GaveUp(absent) => Setback::Fatal(absent.into_error(deadline.elapsed(), String::new())),
        Reply::RankTaken => Setback::Refused(Refusal::RankTwice { rank }),
        Reply::OtherSize(theirs) => Setback::Fatal(StartupError::Refused(format!(
            "cannot join the job at {root}: its size is {theirs}, but rank {rank} was given size {size}"
        ))),
    })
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
