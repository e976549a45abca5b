//! The thread that gives the statistics to `ringway stats` and to `dump_signal`. It sleeps until asked, and
//! needs nothing of the application.
//!
//! It listens on an abstract Unix socket, which leaves no file behind however the rank ends. It answers only
//! callers of the same user, and reads one byte from each.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use ringway_protocol::handshake::Credentials;
use ringway_supervision::inquiry::{Contact, Contacts, Question, SOCKET_PREFIX};
use ringway_transport::{Doorbell, EventDoorbell, Unshared, shielded, thread};
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook_registry::SigId;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::runtime::Runtime;
use crate::stderr;

/// How long a caller has to ask, and then to read its answer.
const CALLER_TIMEOUT: Duration = Duration::from_millis(500);

/// The pause before trying again when the process is out of descriptors.
const RETRY: Duration = Duration::from_millis(100);

const BACKLOG: i32 = 16;

/// Dropping it ends the thread.
pub(crate) struct Server {
    desk: Arc<Desk>,
    handler: Option<SigId>,
    thread: Option<JoinHandle<()>>,
}

/// What the thread waits for. A sandbox may refuse the socket, and the signal works without it.
struct Desk {
    listener: Option<Unshared<Socket>>,
    /// Rung by the signal's handler.
    doorbell: Option<EventDoorbell>,
    stopping: AtomicBool,
    credentials: Credentials,
}

impl Server {
    /// A rank that cannot be asked still works, so a failure is only logged.
    pub(crate) fn start(
        runtime: &Arc<Runtime>,
        credentials: Credentials,
        dump_signal: Option<i32>,
    ) -> Option<Server> {
        let listener = listen(runtime).inspect_err(|error| {
            shielded(|| tracing::warn!(%error, "`ringway stats` cannot reach this rank"))
        });
        if listener.is_err() && dump_signal.is_none() {
            return None;
        }
        Server::spawn(runtime.clone(), listener.ok(), credentials, dump_signal)
            .inspect_err(|error| shielded(|| tracing::warn!(%error, "cannot serve the statistics")))
            .ok()
    }

    fn spawn(
        runtime: Arc<Runtime>,
        listener: Option<Unshared<Socket>>,
        credentials: Credentials,
        signal: Option<i32>,
    ) -> io::Result<Server> {
        let doorbell = signal.map(|_| EventDoorbell::new()).transpose()?;
        let desk = Arc::new(Desk { listener, doorbell, stopping: AtomicBool::new(false), credentials });
        let mut server = Server { desk: desk.clone(), handler: None, thread: None };
        if let Some(signal) = signal {
            let (desk, generation) = (desk.clone(), runtime.generation());
            // In a forked child the doorbell is closed, and its number may be another file's.
            let ring =
                move || desk.doorbell.iter().filter(|_| !generation.is_forked()).for_each(Doorbell::ring);
            // SAFETY: the action loads an atomic and calls `write`, both of which a handler may do.
            server.handler = Some(unsafe { signal_hook_registry::register(signal, ring) }?);
        }
        server.thread = Some(thread::spawn_quiet("ringway-stats".to_owned(), move || desk.serve(&runtime))?);
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.handler.map(signal_hook_registry::unregister);
        self.desk.stopping.store(true, Ordering::SeqCst);
        self.desk.doorbell.iter().for_each(Doorbell::ring);
        if let Some(listener) = &self.desk.listener {
            // This makes it readable for good, which spares a descriptor for waking the thread.
            let _ = listener.shutdown(Shutdown::Both);
        }
        self.thread.take().map(JoinHandle::join);
    }
}

impl Desk {
    fn serve(&self, runtime: &Runtime) {
        let descriptors =
            [self.doorbell.as_ref().map(AsFd::as_fd), self.listener.as_deref().map(AsFd::as_fd)];
        let mut polled: Vec<_> =
            descriptors.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        loop {
            let woken = poll(&mut polled, None);
            if self.stopping.load(Ordering::SeqCst) {
                return;
            }
            if let Some(doorbell) = self.doorbell.as_ref().filter(|_| !polled[0].revents().is_empty()) {
                doorbell.silence();
                stderr::write(&format!("ringway: {}\n", super::collect(runtime)));
            }
            let accepted = self
                .listener
                .as_ref()
                .map(|listener| Unshared::open(|| listener.accept().map(|(caller, _)| caller)));
            match accepted {
                Some(Ok(caller)) => {
                    let _ = answer(&caller, runtime, &self.credentials)
                        .inspect_err(|error| shielded(|| tracing::debug!(%error, "statistics not sent")));
                }
                Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => std::thread::sleep(RETRY),
                _ if woken.is_err() => std::thread::sleep(RETRY),
                _ => {}
            }
            // A stop may have rung the doorbell just before it was silenced.
            if self.stopping.load(Ordering::SeqCst) {
                return;
            }
        }
    }
}

/// The name ends at random, so that no other user can take it first, and engines of one process differ.
fn listen(runtime: &Runtime) -> io::Result<Unshared<Socket>> {
    let name =
        format!("\0{SOCKET_PREFIX}{}.{}", std::process::id(), hex::encode(&runtime.network().random()?[..8]));
    let listener = Unshared::open(|| Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None))?;
    listener.bind(&SockAddr::unix(name)?)?;
    listener.listen(BACKLOG)?;
    Ok(listener)
}

fn answer(mut caller: &Socket, runtime: &Runtime, credentials: &Credentials) -> io::Result<()> {
    if ringway_transport::peer_of(caller.as_fd())?.1 != rustix::process::geteuid().as_raw() {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "the caller is another user"));
    }
    caller.set_read_timeout(Some(CALLER_TIMEOUT))?;
    caller.set_write_timeout(Some(CALLER_TIMEOUT))?;
    let mut question = [Question::Stats as u8];
    let _ = caller.read(&mut question);
    let line = if question == [Question::Contacts as u8] {
        serde_json::to_string(&contacts(runtime, credentials))?
    } else {
        super::collect(runtime).to_json()
    };
    // A blocking send returns early only when the time is up, and the caller then sees that the line is cut.
    caller.send_with_flags((line + "\n").as_bytes(), libc::MSG_NOSIGNAL).map(drop)
}

fn contacts(runtime: &Runtime, credentials: &Credentials) -> Option<Contacts> {
    let directory = runtime.inspect(|core| core.meter().directory())?;
    let contact = |rank| Contact {
        host: directory.host_name(rank).to_owned(),
        routes: directory.routes(rank, 0).iter().map(|route| (route.remote, route.local)).collect(),
    };
    let ranks = (0..runtime.tuning().size).map(contact).collect();
    Some(Contacts { pass: credentials.to_pass(), rank: runtime.tuning().rank as usize, ranks })
}
