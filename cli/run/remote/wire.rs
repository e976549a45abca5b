//! What the supervisor and an agent say to each other, over the agent's standard input and output.
//!
//! The agent begins with a line of text, since a login script may have printed others. Frames follow both ways: a length, and a
//! message in postcard's encoding. An empty frame is a heartbeat. Neither side ever waits for the other to read: output and
//! input are sent only against credit, so that a reader that stalls cannot hold up a signal.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ringway_supervision::Absence;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::run::output::{Stream, write_all};
use crate::run::ranks::{EngineId, News, OrphanPolicy};
use crate::run::starter::{Meeting, Program};

pub(super) const GREETING: &str = "ringway agent of version ";
/// The number after the release is that of these messages.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/2");

const HEARTBEAT: Duration = Duration::from_millis(250);
/// Room for all that a pipe holds, with a label on each line.
const MAX_FRAME_BYTES: usize = 32 << 20;

/// From the supervisor. It first sends a [`Setup`].
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Meet(Meeting),
    Start(usize),
    Signal {
        rank: usize,
        signal: i32,
    },
    /// A packed delivery.
    Deliver(usize),
    Tell(EngineId, Absence),
    /// For rank 0. It is empty at the end.
    Input(Vec<u8>),
    /// So many bytes of output have been written.
    Credit(usize),
    /// Nobody reads this stream any more.
    Close(Stream),
    Finish(OrphanPolicy),
}

/// From an agent.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Ready(Welcome),
    /// It cannot do its part, and ends.
    Failed(String),
    News(News),
    Output(Stream, Vec<u8>),
    InputTaken,
    /// No process of the job is left, and all output has been sent.
    Finished,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) program: Program,
    pub(super) directory: OsString,
    pub(super) variables: Vec<(OsString, OsString)>,
    /// The program is one of our own commands. It can do without the directory, and is told where to write its results.
    pub(super) is_own_command: bool,
    /// The rows and columns of the supervisor's standard output, if that is a terminal for the ranks to see.
    pub(super) terminal: Option<(u16, u16)>,
    /// The lowest that the rendezvous may take, or 0 for any.
    pub(super) port: u16,
    /// How long the other end may be silent.
    pub(super) patience: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    /// It is free for the rendezvous.
    pub(super) port: u16,
    /// The two ends of the ssh connection, unless they are loopback addresses: the agent's, and the supervisor's.
    pub(super) own_address: Option<IpAddr>,
    pub(super) callers_address: Option<IpAddr>,
}

/// Queues frames for a thread, which sends heartbeats in between.
#[derive(Clone)]
pub(super) struct Outbox(mpsc::Sender<Option<Vec<u8>>>);

/// A file whose reads fail after a time of silence.
pub(super) struct Inbox {
    pub(super) file: File,
    pub(super) patience: Option<Duration>,
}

impl Outbox {
    pub(super) fn open(file: File) -> io::Result<Self> {
        let (sender, frames) = mpsc::channel::<Option<Vec<u8>>>();
        let next = move || match frames.recv_timeout(HEARTBEAT) {
            Err(RecvTimeoutError::Timeout) => Some(vec![0; 4]),
            frame => frame.ok().flatten(),
        };
        // The other end's silence shows a failure.
        let write = move || _ = std::iter::from_fn(next).try_for_each(|frame| write_all(&file, &frame));
        thread::Builder::new().spawn(write).map(|_| Self(sender))
    }

    pub(super) fn send(&self, message: &impl Serialize) {
        let _ = self.0.send(Some(encode(message)));
    }

    /// Closes the file, after what has been queued.
    pub(super) fn close(&self) {
        let _ = self.0.send(None);
    }
}

impl Read for Inbox {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let timeout = self.patience.and_then(|patience| patience.try_into().ok());
        if retry_on_intr(|| poll(&mut [PollFd::new(&self.file, PollFlags::IN)], timeout.as_ref()))? == 0 {
            let message = format!("nothing came from it for {:?}", self.patience.unwrap_or_default());
            return Err(io::Error::new(ErrorKind::TimedOut, message));
        }
        self.file.read(room)
    }
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("the messages are plain data");
    let len_bytes = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len_bytes.to_le_bytes());
    frame
}

/// Reads no further than the message's end.
pub(super) fn receive<T: DeserializeOwned>(inbox: &mut impl Read) -> io::Result<T> {
    let garbled = || io::Error::new(ErrorKind::InvalidData, "something else has written into the connection");
    loop {
        let mut length = [0; 4];
        inbox.read_exact(&mut length)?;
        let mut frame = match u32::from_le_bytes(length) as usize {
            0 => continue,
            len_bytes @ ..=MAX_FRAME_BYTES => vec![0; len_bytes],
            _ => return Err(garbled()),
        };
        inbox.read_exact(&mut frame)?;
        return postcard::from_bytes(&frame).map_err(|_| garbled());
    }
}
