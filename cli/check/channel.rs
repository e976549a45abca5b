//! Messages between the ranks of a check. They cross a path that drops large packets, and no wait for one is endless.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ringway::{Comm, Completed, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// With every header, it fits the smallest packet that an IPv4 host must take.
const PIECE_BYTES: usize = 384;

/// One peer, and the time by which all that is said with it must be over.
#[derive(Clone, Copy)]
pub(super) struct Channel<'a> {
    pub(super) world: &'a Comm,
    pub(super) peer: usize,
    pub(super) tag: u64,
    /// Without one, a wait ends only if the peer is lost.
    pub(super) deadline: Option<Instant>,
}

impl Channel<'_> {
    /// Each full piece waits to be received, so that TCP cannot put two into one packet.
    pub(super) fn send(&self, message: &impl Serialize) -> Result<()> {
        let bytes = postcard::to_stdvec(message)?;
        let pieces = bytes.chunks_exact(PIECE_BYTES);
        let last = pieces.remainder().to_vec();
        for piece in pieces {
            self.wait(self.world.issend(self.peer, self.tag, piece.to_vec()))?;
        }
        self.wait(self.world.isend(self.peer, self.tag, last)).map(drop)
    }

    pub(super) fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let mut bytes = Vec::new();
        loop {
            let piece = self.wait(self.world.irecv_vec::<u8>(self.peer, self.tag))?.buffer;
            bytes.extend(&piece);
            if piece.len() < PIECE_BYTES {
                return Ok(postcard::from_bytes(&bytes)?);
            }
        }
    }

    /// Gives the peer a short message, and returns the peer's.
    pub(super) fn swap<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        self.send(&own).and_then(|()| self.receive())
    }

    pub(super) fn wait<B>(&self, request: Request<B>) -> Result<Completed<B>> {
        let left = self
            .deadline
            .map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        match request.wait_timeout(left) {
            Ok(outcome) => Ok(outcome.map_err(|failed| failed.error)?),
            Err(request) => {
                request.cancel();
                bail!("nothing came from it in time")
            }
        }
    }
}
