//! What the handles of one communicator share, and the translation between its terms and the protocol's.

use std::sync::Arc;

use ringway_protocol::{Arrival, Context, Envelope, Failure, Pattern, Rank, Subject};
use ringway_transport::Region;

use crate::runtime::{Core, Posting};
use crate::{Error, Result, Source, Status, Tag};

pub(crate) struct Group {
    core: Arc<Core>,
    pub(crate) context: Context,
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

impl Group {
    pub(crate) fn world(core: Arc<Core>) -> Group {
        let (rank, size) = (core.tuning.rank as usize, core.tuning.size as usize);
        Group { core, context: Context::WORLD, rank, size }
    }

    /// The only way to the core, whose locks a forked child must never touch.
    #[inline]
    pub(crate) fn core(&self) -> Result<&Core> {
        if self.core.lineage.is_forked() { Err(Error::Forked) } else { Ok(&self.core) }
    }

    pub(crate) fn send(&self, dest: usize, tag: u64, synchronous: bool, memory: Region) -> Result<Posting> {
        let envelope = Envelope { context: self.context, tag, len_bytes: memory.len() as u64, signature: 0 };
        Ok(Posting::Send { peer: self.job_rank("dest", dest)?, envelope, synchronous, memory })
    }

    pub(crate) fn receive(&self, source: Source, tag: Tag, memory: Region) -> Result<Posting> {
        Ok(Posting::Receive(self.pattern(source, tag)?, memory))
    }

    pub(crate) fn pattern(&self, source: Source, tag: Tag) -> Result<Pattern> {
        let source = match source {
            Source::Any => None,
            Source::Rank(rank) => Some(self.job_rank("source", rank)?),
        };
        let tag = match tag {
            Tag::Any => None,
            Tag::Is(tag) => Some(tag),
        };
        Ok(Pattern { source, subject: Subject { context: self.context, tag } })
    }

    pub(crate) fn status(&self, Arrival { source, envelope }: Arrival) -> Status {
        Status { source: self.member_rank(source), tag: envelope.tag, bytes: envelope.len_bytes }
    }

    /// `capacity_bytes` is the length of the failed request's buffer.
    pub(crate) fn error(&self, failure: Failure, capacity_bytes: usize) -> Error {
        match failure {
            Failure::PeerLost(peer, reason) => {
                Error::PeerLost { rank: self.member_rank(peer), reason: reason.to_string() }
            }
            Failure::PeerClosed(peer) => Error::PeerClosed { rank: self.member_rank(peer) },
            Failure::NoLane(peer, reason) => {
                Error::NoConnection { rank: self.member_rank(peer), reason: reason.to_string() }
            }
            Failure::NoPeers => Error::NoPeers,
            Failure::Truncated(arrival) => {
                let Status { source, tag, bytes } = self.status(arrival);
                Error::Truncated { rank: source, tag, length: bytes, capacity: capacity_bytes as u64 }
            }
            Failure::NoMemory(arrival) => {
                let Status { source, bytes, .. } = self.status(arrival);
                Error::system(
                    format!("allocate {bytes} bytes for a message from rank {source}"),
                    "out of memory",
                )
            }
            Failure::Cancelled => Error::Cancelled,
            Failure::Closed => Error::Closed,
        }
    }

    /// A member's rank in the whole job. `argument` names it in the error.
    pub(crate) fn job_rank(&self, argument: &str, rank: usize) -> Result<Rank> {
        if rank >= self.size {
            let last = self.size - 1;
            return Err(Error::InvalidArgument(format!(
                "{argument} = {rank}: this communicator has ranks 0 to {last}"
            )));
        }
        Ok(rank as Rank)
    }

    fn member_rank(&self, job_rank: Rank) -> usize {
        job_rank as usize
    }
}
