//! What the handles of one communicator share, and the translation between its terms and the protocol's.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ringway_protocol::{Arrival, Context, Descent, Envelope, Failure, Map, Pattern, Rank, Subject};
use ringway_transport::Region;

use crate::runtime::{Core, Posting};
use crate::{Comm, Error, NULL_RANK, Result, Source, Status, Tag};

pub(crate) struct Group {
    core: Arc<Core>,
    pub(crate) context: Context,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// How many duplicates have been made of it.
    pub(super) dups: AtomicU64,
    /// `None` if it has all the job's ranks, in their order.
    members: Option<Members>,
}

struct Members {
    /// Each member's rank in the job.
    job_ranks: Arc<[Rank]>,
    /// The way back.
    by_job_rank: Map<Rank, usize>,
}

impl Group {
    pub(crate) fn world(core: Arc<Core>) -> Group {
        let (rank, size) = (core.tuning.rank as usize, core.tuning.size as usize);
        Group { core, context: Context::WORLD, rank, size, dups: AtomicU64::new(0), members: None }
    }

    /// A communicator of these ranks of this one, in this order. This rank is among them.
    pub(super) fn derive(&self, descent: Descent, ranks: impl IntoIterator<Item = usize>) -> Comm {
        let job_ranks: Arc<[Rank]> = ranks.into_iter().map(|rank| self.job_rank_of(rank)).collect();
        let (core, context, size) = (self.core.clone(), self.context.child(descent), job_ranks.len());
        core.with(|state| state.endpoint.add_group(context, &job_ranks));
        let is_whole_job = job_ranks.iter().copied().eq(0..core.tuning.size);
        let rank =
            job_ranks.iter().position(|&rank| rank == core.tuning.rank).expect("this rank is a member");
        let members = (!is_whole_job)
            .then(|| Members { by_job_rank: job_ranks.iter().copied().zip(0..).collect(), job_ranks });
        Comm { group: Arc::new(Group { core, context, rank, size, dups: AtomicU64::new(0), members }) }
    }

    /// Each member's rank in the job, unless that is its rank here.
    pub(super) fn job_ranks(&self) -> Option<Arc<[Rank]>> {
        self.members.as_ref().map(|members| members.job_ranks.clone())
    }

    /// The only way to the core, whose locks a forked child must never touch.
    #[inline]
    pub(crate) fn core(&self) -> Result<&Core> {
        if self.core.lineage.is_forked() { Err(Error::Forked) } else { Ok(&self.core) }
    }

    /// What to post for a send. For the null rank there is nothing, here and in the two functions below.
    #[inline(always)]
    pub(crate) fn send(
        &self,
        dest: usize,
        tag: u64,
        synchronous: bool,
        memory: Region,
    ) -> Result<Option<Posting>> {
        if dest == NULL_RANK {
            return Ok(None);
        }
        let envelope = Envelope::new(self.context, tag, memory.len() as u64);
        Ok(Some(Posting::Send { peer: self.job_rank("dest", dest)?, envelope, synchronous, memory }))
    }

    #[inline(always)]
    pub(crate) fn receive(&self, source: Source, tag: Tag, memory: Region) -> Result<Option<Posting>> {
        Ok(self.pattern(source, tag)?.map(|pattern| Posting::Receive(pattern, memory)))
    }

    #[inline(always)]
    pub(crate) fn pattern(&self, source: Source, tag: Tag) -> Result<Option<Pattern>> {
        let source = match source {
            Source::Any => None,
            Source::Rank(NULL_RANK) => return Ok(None),
            Source::Rank(rank) => Some(self.job_rank("source", rank)?),
        };
        let tag = match tag {
            Tag::Any => None,
            Tag::Is(tag) => Some(tag),
        };
        Ok(Some(Pattern { source, subject: Subject { context: self.context, tag } }))
    }

    #[inline]
    pub(crate) fn status(&self, Arrival { source, envelope, .. }: Arrival) -> Status {
        Status { source: self.member_rank(source), tag: envelope.tag, bytes: envelope.len_bytes }
    }

    /// `capacity_bytes` is the length of the failed request's buffer.
    pub(crate) fn error(&self, failure: Failure, capacity_bytes: usize) -> Error {
        match failure {
            Failure::PeerLost(peer, _) | Failure::PeerClosed(peer) => {
                self.core.membership.note_peer_left(Some(peer))
            }
            Failure::NoPeers => self.core.membership.note_peer_left(None),
            _ => {}
        }
        match failure {
            Failure::PeerLost(peer, reason) => {
                Error::PeerLost { rank: self.member_rank(peer), reason: reason.to_string() }
            }
            Failure::PeerClosed(peer) => Error::PeerClosed { rank: self.member_rank(peer) },
            Failure::Discarded(peer) => Error::Discarded { rank: self.member_rank(peer) },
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
            Failure::Mismatch(how) => Error::Mismatch(how.to_string()),
            Failure::Cancelled => Error::Cancelled,
            Failure::Closed => Error::Closed,
        }
    }

    /// A member's rank in the whole job. `argument` names it in the error.
    #[inline(always)]
    pub(super) fn job_rank(&self, argument: &str, rank: usize) -> Result<Rank> {
        if rank < self.size { Ok(self.job_rank_of(rank)) } else { Err(self.no_such_rank(argument, rank)) }
    }

    #[cold]
    fn no_such_rank(&self, argument: &str, rank: usize) -> Error {
        let last = self.size - 1;
        Error::InvalidArgument(format!("{argument} = {rank}: this communicator has ranks 0 to {last}"))
    }

    #[inline]
    fn job_rank_of(&self, rank: usize) -> Rank {
        self.members.as_ref().map_or(rank as Rank, |members| members.job_ranks[rank])
    }

    #[inline]
    fn member_rank(&self, job_rank: Rank) -> usize {
        let place = self.members.as_ref().and_then(|members| members.by_job_rank.get(&job_rank));
        place.map_or(job_rank as usize, |&rank| rank)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let (Ok(core), false) = (self.core(), self.context == Context::WORLD) {
            core.with(|state| {
                state.endpoint.drop_context(self.context);
                state.with_collectives(|all, host| all.retire(self.context.for_collectives(), host));
            });
        }
    }
}
