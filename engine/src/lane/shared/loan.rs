//! Fetching the chunks that a peer has lent, with one copy: from a mapping of its pool, or through the kernel.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use ringway_protocol::{Chunk, Map};
use ringway_transport::{Access, Descriptor, Mapping, Region};

use super::link::Link;
use super::record::Origin;
use crate::core::Port;
use crate::requests::Pin;
use crate::runtime::Locked;
use crate::stats::Received;

/// A block of the peer's pool is mapped in windows of this length, and so many of them stay mapped. They take no memory of
/// their own, but count as resident in this process too.
const WINDOW_BYTES: u64 = 2 << 20;
const MAX_WINDOWS: usize = 64;

/// The loans of one peer.
#[derive(Default)]
pub(super) struct Loans {
    /// They take turns, so that a short one never waits for a long one.
    pending: VecDeque<Loan>,
    pool_file: Option<Box<dyn Descriptor>>,
    /// By where they begin in that file.
    windows: Map<u64, Box<dyn Mapping>>,
}

struct Loan {
    target: Target,
    origin: Origin,
}

/// The place of a chunk that has begun to arrive.
pub(super) struct Target {
    chunk: Chunk,
    receive: Pin,
    filled_bytes: usize,
    /// More is on its way than the cache holds.
    bypasses_cache: bool,
}

/// From here on, a copy past the cache took a third less time. With half as much it took a third more.
const CACHED_BYTES: u64 = 8 << 20;

impl Target {
    pub(super) fn new(chunk: Chunk, receive: Pin, arriving_bytes: u64) -> Target {
        Target { chunk, receive, filled_bytes: 0, bypasses_cache: arriving_bytes >= CACHED_BYTES }
    }

    /// Where the next bytes go.
    pub(super) fn rest(&self) -> Region {
        let whole = self.receive.memory().after(self.chunk.offset_bytes as usize);
        whole.first(self.chunk.len_bytes as usize).after(self.filled_bytes)
    }

    /// # Safety
    /// The bytes must be readable.
    pub(super) unsafe fn fill(&mut self, bytes: Region) {
        // SAFETY: the pin keeps the rest, which is in this process's own mapping, and the caller vouches for the source.
        unsafe {
            if self.bypasses_cache {
                self.rest().copy_past_cache(bytes)
            } else {
                self.rest().copy_forward(bytes)
            }
        }
        self.filled_bytes += bytes.len();
    }

    /// Reports the bytes that have come. The peer is asked to copy the rest, which only a loan may have.
    pub(super) fn finish(self, link: &Link, way: Received, port: &mut Port<'_>) {
        let (chunk, filled_bytes) = (self.chunk, self.filled_bytes as u32);
        if filled_bytes < chunk.len_bytes {
            let offset_bytes = chunk.offset_bytes + u64::from(filled_bytes);
            port.hand_back(
                link.peer(),
                &Chunk { offset_bytes, len_bytes: chunk.len_bytes - filled_bytes, ..chunk },
            );
        }
        if filled_bytes > 0 {
            port.parts().meter.ways().count_received(way, filled_bytes.into());
            port.handle_chunk_received(link.peer(), &Chunk { len_bytes: filled_bytes, ..chunk });
        }
        self.abandon(port);
    }

    /// The lane has ended, or is about to, and that fails the receive.
    pub(super) fn abandon(self, port: &mut Port<'_>) {
        port.parts().requests.unpin(self.receive);
    }
}

impl Loans {
    pub(super) fn push(&mut self, target: Target, origin: Origin) {
        self.pending.push_back(Loan { target, origin });
    }

    pub(super) fn len(&self) -> usize {
        self.pending.len()
    }

    /// Reads the socket, where the peer rings and passes its pool. Returns whether it has ended.
    pub(super) fn read_socket(&mut self, link: &Link) -> bool {
        let mut room = [0; 1024];
        // A peer that writes without end must not keep this thread.
        for _ in 0..16 {
            match link.sharing().take(link.socket().handle(), &mut room) {
                Ok((0, _)) => return true,
                Ok((len_bytes, mut passed)) => match passed.pop() {
                    Some(file) if self.pool_file.is_none() => {
                        self.pool_file = link.sharing().can_spare(file.handle()).then_some(file)
                    }
                    None if len_bytes < room.len() => return false,
                    _ => {}
                },
                Err(error) => return !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::OutOfMemory),
            }
        }
        false
    }

    /// Copies up to `step_bytes` of the next loan. It gives up the engine's lock for that, and ends with it held.
    pub(super) fn fetch(&mut self, link: &Link, step_bytes: usize, core: &mut Locked<'_>) {
        let Some(mut loan) = self.pending.pop_front() else { return };
        core.unlock_leaving_work();
        let (way, left_bytes) = (loan.way(), loan.target.rest().len());
        // A sender that has come to wait has a core for its share of the faster way.
        let is_faster_by_ring = way == Received::SharedKernel
            && left_bytes > 2 * step_bytes
            && link.has_waiting_caller()
            && !core.runtime().tuning().crowded;
        let fetched = (!is_faster_by_ring && !link.has_peer_ended())
            .then(|| self.copy(&mut loan, left_bytes.min(step_bytes), link));
        // If so, it may have reused its buffer during the copy.
        let has_peer_ended = link.has_peer_ended();
        core.relock();
        let mut port = core.port();
        match fetched {
            _ if has_peer_ended => loan.target.abandon(&mut port),
            Some(Ok(())) if !loan.target.rest().is_empty() => self.pending.push_back(loan),
            Some(Ok(())) | None => loan.target.finish(link, way, &mut port),
            Some(Err(error)) => {
                if link.refuse(loan.origin) {
                    let peer = link.peer();
                    port.parts()
                        .work
                        .log(move || tracing::info!(peer, ?way, %error, "large messages take two copies"));
                }
                loan.target.finish(link, way, &mut port);
            }
        }
    }

    pub(super) fn abandon(self, port: &mut Port<'_>) {
        self.pending.into_iter().for_each(|loan| loan.target.abandon(port));
    }

    fn copy(&mut self, Loan { target, origin }: &mut Loan, len_bytes: usize, link: &Link) -> io::Result<()> {
        let filled_bytes = target.filled_bytes as u64;
        match *origin {
            Origin::Private { address } => {
                let (process, into) =
                    (link.process().ok_or(ErrorKind::NotFound)?, target.rest().first(len_bytes));
                // SAFETY: the pin keeps the receive's buffer.
                unsafe { link.sharing().read_process(process, address.wrapping_add(filled_bytes), into) }?;
                target.filled_bytes += len_bytes;
            }
            Origin::Pool { block, offset_bytes } => {
                let bytes = self.map(block, offset_bytes.saturating_add(filled_bytes), link)?;
                // SAFETY: the window stays mapped until the next call of `map`.
                unsafe { target.fill(bytes.first(len_bytes.min(bytes.len()))) };
            }
        }
        Ok(())
    }

    /// The bytes of a block from this offset to the end of their window.
    fn map(&mut self, [start, end]: [u64; 2], offset_bytes: u64, link: &Link) -> io::Result<Region> {
        let skipped_bytes = (offset_bytes % WINDOW_BYTES) as usize;
        let start = start.saturating_add(offset_bytes - skipped_bytes as u64);
        if !self.windows.contains_key(&start) {
            if self.pool_file.is_none() {
                // The file was sent before the loan. If the socket has ended, the progress thread sees that too.
                self.read_socket(link);
            }
            let file = self
                .pool_file
                .as_ref()
                .ok_or_else(|| io::Error::other("no descriptor is to spare for its pool"))?;
            let end = end.clamp(start, start.saturating_add(WINDOW_BYTES));
            let mapping = link.sharing().map(file.handle(), start..end, Access::Read)?;
            // Programs go round their buffers, so the oldest window would be the worst to give up. Any other will do.
            if let Some(&victim) = self.windows.keys().next().filter(|_| self.windows.len() == MAX_WINDOWS) {
                self.windows.remove(&victim);
            }
            self.windows.insert(start, mapping);
        }
        let window = self.windows[&start].memory();
        let is_inside = skipped_bytes < window.len();
        is_inside
            .then(|| window.after(skipped_bytes))
            .ok_or_else(|| io::Error::other("the loan lies outside its block"))
    }
}

impl Loan {
    fn way(&self) -> Received {
        match self.origin {
            Origin::Private { .. } => Received::SharedKernel,
            Origin::Pool { .. } => Received::SharedPool,
        }
    }
}
