//! The connection between a rank and `ringway run`, by which that command learns who has joined and who left first.
//!
//! It is an abstract Unix socket with a name that follows from the job's variables, so it needs no inherited
//! descriptor, and works through any wrapper that passes the variables on. Each packet is one JSON value.
//!
//! This crate serves the `ringway` crate and the command, and its interface may change with any release.

pub mod inquiry;
pub mod processes;

use std::io;
use std::os::fd::AsFd;

use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::SockAddr;

/// What an engine tells `ringway run`. The end of the connection says that the engine is gone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// It waits for the other ranks. This comes first.
    Joining {
        /// Its own number.
        rank: usize,
        /// How many ranks it expects.
        size: usize,
    },
    /// All ranks have met.
    Joined,
    /// The application was given an error because this rank had left, or with `None` because all had.
    PeerLeft(Option<usize>),
    /// It begins a clean close. Its peers do not know yet.
    Closing,
    /// It gives up. Its peers do not know yet.
    Aborting,
}

/// What `ringway run` tells an engine that is joining: a rank has exited, and so will never come.
#[derive(Debug, Serialize, Deserialize)]
pub struct Absence {
    /// That rank.
    pub rank: usize,
    /// How it exited, in words.
    pub status: String,
}

/// Where the `ringway run` listens that gave its ranks this root and secret, and that started `first_rank` and those after it.
/// The secret is empty if the ranks use the key file.
pub fn address(root: &str, secret: &[u8], first_rank: usize) -> SockAddr {
    let job = [format!("{first_rank} {root} ").as_bytes(), secret].concat();
    let digest = blake3::derive_key("ringway run address", &job);
    SockAddr::unix(format!("\0ringway-run.{}", hex::encode(&digest[..16]))).expect("the name is short")
}

/// Sends one packet, unless the other end is gone or has long stopped reading.
pub fn send_packet(socket: impl AsFd, message: &impl Serialize) {
    let packet = serde_json::to_vec(message).expect("the messages are plain data");
    let _ = send(socket, &packet, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

/// Takes the next packet, if one has come. It fails once the connection has ended.
pub fn receive_packet<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Option<T>> {
    let mut packet = [0; 256];
    match retry_on_intr(|| recv(&socket, &mut packet, RecvFlags::DONTWAIT)) {
        Ok((len_bytes, _)) => Ok(Some(serde_json::from_slice(&packet[..len_bytes])?)),
        Err(rustix::io::Errno::AGAIN) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
