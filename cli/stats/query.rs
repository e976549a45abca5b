//! Finding the engines of this host, and asking them for their statistics.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ringway::Stats;
use ringway_supervision::inquiry::{Contacts, Question, SOCKET_PREFIX};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, SockAddr, Socket, Type};

/// Enough for a rank with a hundred thousand peers.
const MAX_ANSWER_BYTES: usize = 128 << 20;

const OTHER_VERSION: &str = "its answer is of another version of Ringway";

/// How many engines are asked at once. Each takes a descriptor.
const BATCH: usize = 256;

/// Where one engine answers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listener {
    pub(crate) pid: u32,
    pub(crate) name: String,
}

pub(crate) struct Answer {
    pub(crate) stats: Stats,
    pub(crate) line: String,
}

/// This user's engines, among the processes that share our network and process ids.
pub(crate) fn listeners_on_host() -> Result<Vec<Listener>> {
    let mut listeners = listed("self")?;
    listeners.retain(|listener| Status::of(listener.pid).is_ok_and(|status| status.is_ours()));
    Ok(listeners)
}

/// The engines of one process. If it has a network of its own, the calling thread moves there.
pub(super) fn listeners_of(pid: u32) -> Result<Vec<Listener>> {
    let status = Status::of(pid)?;
    ensure!(status.is_ours(), "process {pid} belongs to another user, and a rank answers only its own");
    // In a container, a process knows itself by another id.
    let own_pid = status.numbers("NSpid").last().unwrap_or(pid);
    let named = listed(&pid.to_string())?.into_iter().filter(|listener| listener.pid == own_pid);
    let listeners: Vec<_> = named.map(|listener| Listener { pid, ..listener }).collect();
    ensure!(
        !listeners.is_empty(),
        "process {pid} has no running Ringway engine: it is not a rank, or is still joining its job, or has \
         closed. `ringway top` lists the ranks on this host"
    );
    let network = format!("/proc/{pid}/ns/net");
    if fs::read_link(&network)
        .is_ok_and(|theirs| fs::read_link("/proc/self/ns/net").is_ok_and(|ours| ours != theirs))
    {
        move_into_link_name_space(File::open(&network)?.as_fd(), Some(LinkNameSpaceType::Network))
            .with_context(|| {
                format!("process {pid} is in another network namespace; run this command in its container")
            })?;
    }
    Ok(listeners)
}

/// An answer for each listener. Ranks that are stopped cost `timeout` together, not each.
pub(crate) fn ask_all(listeners: &[Listener], timeout: Duration) -> Vec<Result<Answer>> {
    let ask_batch = |listeners: &[Listener]| {
        let calls: Vec<_> =
            listeners.iter().map(|listener| (listener.pid, listener.ask(Question::Stats))).collect();
        let deadline = Instant::now() + timeout;
        calls.into_iter().map(move |(pid, socket)| {
            Answer::parse(read_line(&socket?, deadline)?.ok_or_else(|| timeout_error(pid))?)
        })
    };
    listeners.chunks(BATCH).flat_map(ask_batch).collect()
}

impl Listener {
    pub(super) fn contacts(&self, timeout: Duration) -> Result<Contacts> {
        let line = read_line(&self.ask(Question::Contacts)?, Instant::now() + timeout)?;
        serde_json::from_str(&line.ok_or_else(|| timeout_error(self.pid))?).context(OTHER_VERSION)
    }

    fn ask(&self, question: Question) -> Result<Socket> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        match socket.connect(&SockAddr::unix(format!("\0{}", self.name))?) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(timeout_error(self.pid)),
            result => result.context("its engine has closed")?,
        }
        // Anybody may take any name, so only the kernel's word on who listens counts.
        let is_it = ringway_transport::peer_of(socket.as_fd())?
            == (Some(self.pid as i32), rustix::process::geteuid().as_raw());
        ensure!(is_it, "another process listens under its name");
        // Reading will show it if the engine has hung up.
        let _ = socket.send_with_flags(&[question as u8], libc::MSG_NOSIGNAL);
        socket.set_nonblocking(false)?;
        Ok(socket)
    }
}

impl Answer {
    pub(super) fn parse(line: String) -> Result<Answer> {
        Ok(Answer { stats: serde_json::from_str(&line).context(OTHER_VERSION)?, line })
    }
}

/// Gives `None` if the time runs out.
pub(super) fn read_line(mut socket: &Socket, deadline: Instant) -> Result<Option<String>> {
    let (mut line, mut piece) = (Vec::new(), [0; 16 << 10]);
    while line.last() != Some(&b'\n') {
        let left = deadline.saturating_duration_since(Instant::now());
        socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        match socket.read(&mut piece) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Ok(0) | Err(_) => bail!("its engine hung up without an answer"),
            Ok(len) => line.extend(&piece[..len]),
        }
        ensure!(line.len() <= MAX_ANSWER_BYTES, "its answer is longer than {MAX_ANSWER_BYTES} bytes");
    }
    Ok(Some(String::from_utf8(line)?))
}

fn timeout_error(pid: u32) -> anyhow::Error {
    match Status::of(pid).ok().as_ref().and_then(|status| status.field("State").trim().chars().next()) {
        Some('T' | 't') => anyhow!("it is stopped, by a signal or a debugger"),
        _ => anyhow!("it does not answer"),
    }
}

/// The listeners in a process's network namespace, each with the process id that its name claims.
fn listed(process: &str) -> Result<Vec<Listener>> {
    let path = Path::new("/proc").join(process).join("net/unix");
    let table = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let listener = |line: &str| {
        let name = line.rsplit(' ').next()?.strip_prefix('@')?;
        let pid = name.strip_prefix(SOCKET_PREFIX)?.split_once('.')?.0.parse().ok()?;
        Some(Listener { pid, name: name.to_owned() })
    };
    let mut listeners: Vec<_> = String::from_utf8_lossy(&table).lines().filter_map(listener).collect();
    // Connections are listed under their listener's name too.
    listeners.sort();
    listeners.dedup();
    Ok(listeners)
}

/// What the kernel says of a process.
struct Status(String);

impl Status {
    fn of(pid: u32) -> Result<Status> {
        let text = fs::read(format!("/proc/{pid}/status"));
        let text = text.map_err(|_| anyhow!("there is no process {pid} on this host"))?;
        Ok(Status(String::from_utf8_lossy(&text).into_owned()))
    }

    fn is_ours(&self) -> bool {
        self.numbers("Uid").nth(1) == Some(rustix::process::geteuid().as_raw())
    }

    fn field(&self, name: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or("")
    }

    fn numbers(&self, name: &str) -> impl Iterator<Item = u32> {
        self.field(name).split_whitespace().filter_map(|word| word.parse().ok())
    }
}
