//! The ranks of each communicator, the translation between its terms and the protocol's, and the count of its users.

use std::sync::Arc;

use ringway_protocol::collective::Hosts;
use ringway_protocol::{Arrival, Context, Descent, Failure, Map, Pattern, Rank, Subject};
use slab::Slab;

use crate::{Error, NULL_RANK, Result, Source, Status, Tag};

/// What never changes about a communicator.
#[derive(Clone)]
pub(crate) struct Group {
    context: Context,
    rank: usize,
    size: usize,
    own_job_rank: Rank,
    /// The ranks that it addresses. `None` if those are the job's first, in their order.
    members: Option<Arc<Members>>,
    /// Which of those share a host, and which of the job's ranks do.
    hosts: Option<Hosts>,
    job_hosts: Option<Hosts>,
}

struct Members {
    job_ranks: Arc<[Rank]>,
    by_job_rank: Map<Rank, usize>,
}

/// The communicators that are in use. Handles and requests count as users under the engine's lock, so a request
/// costs no atomic operation for keeping its communicator.
pub(crate) struct Groups(Slab<Entry>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GroupKey(u32);

struct Entry {
    group: Arc<Group>,
    users: usize,
    /// How many communicators have been made from it: duplicates under `None`, the others by their description.
    children: Map<Option<u64>, u64>,
}

impl Group {
    pub(crate) fn world(rank: Rank, size: u32, hosts: Option<Hosts>) -> Group {
        Group {
            context: Context::WORLD,
            rank: rank as usize,
            size: size as usize,
            own_job_rank: rank,
            members: None,
            job_hosts: hosts.clone(),
            hosts,
        }
    }

    pub(crate) fn duplicate(&self, descent: Descent) -> Group {
        Group { context: self.context.child(descent), ..self.clone() }
    }

    /// A group that addresses these ranks of the job, and in which this one is called `rank`. If this one is not among
    /// them, it is an intercommunicator's.
    pub(crate) fn subset(&self, descent: Descent, rank: usize, job_ranks: Vec<Rank>) -> Group {
        let size = job_ranks.len();
        let hosts =
            self.job_hosts.as_ref().and_then(|all| all.subset(job_ranks.iter().map(|&rank| rank as usize)));
        let is_plain =
            job_ranks.iter().copied().eq(0..size as Rank) && job_ranks.contains(&self.own_job_rank);
        let members = (!is_plain).then(|| {
            let by_job_rank = job_ranks.iter().copied().zip(0..).collect();
            Arc::new(Members { by_job_rank, job_ranks: job_ranks.into() })
        });
        Group { context: self.context.child(descent), rank, size, members, hosts, ..self.clone() }
    }

    #[inline]
    pub(crate) fn context(&self) -> Context {
        self.context
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(crate) fn own_job_rank(&self) -> Rank {
        self.own_job_rank
    }

    pub(crate) fn hosts(&self) -> Option<&Hosts> {
        self.hosts.as_ref()
    }

    pub(crate) fn is_inter(&self) -> bool {
        self.members
            .as_ref()
            .is_some_and(|members| members.job_ranks.get(self.rank) != Some(&self.own_job_rank))
    }

    /// Each member's rank in the job, unless that is its rank here.
    pub(crate) fn job_ranks(&self) -> Option<Arc<[Rank]>> {
        self.members.as_ref().map(|members| members.job_ranks.clone())
    }

    /// This rank and those that it addresses, by their ranks in the job.
    pub(crate) fn participants(&self) -> Vec<Rank> {
        let addressed = (0..self.size).map(|rank| self.job_rank_of(rank));
        addressed.chain(self.is_inter().then_some(self.own_job_rank)).collect()
    }

    /// What a receive matches, or `None` for the null rank.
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
    pub(crate) fn status(&self, Arrival { source, envelope, .. }: &Arrival) -> Status {
        Status { source: self.member_rank(*source), tag: envelope.tag, bytes: envelope.len_bytes }
    }

    /// `capacity_bytes` is the length of the failed request's buffer.
    pub(crate) fn error(&self, failure: Failure, capacity_bytes: usize) -> Error {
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
                let Status { source, tag, bytes } = self.status(&arrival);
                Error::Truncated { rank: source, tag, length: bytes, capacity: capacity_bytes as u64 }
            }
            Failure::NoMemory(arrival) => {
                let Status { source, bytes, .. } = self.status(&arrival);
                Error::system(
                    format!("allocate {bytes} bytes for a message from rank {source}"),
                    "out of memory",
                )
            }
            Failure::ReducerPanicked(peer) => Error::ReducerPanicked { rank: self.member_rank(peer) },
            Failure::Mismatch(how) => Error::Mismatch(how.to_string()),
            Failure::Cancelled => Error::Cancelled,
            Failure::Closed => Error::Closed,
        }
    }

    /// A member's rank in the whole job. `argument` names it in the error.
    #[inline(always)]
    pub(crate) fn job_rank(&self, argument: &str, rank: usize) -> Result<Rank> {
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
        match &self.members {
            None => job_rank as usize,
            Some(_) if job_rank == self.own_job_rank => self.rank,
            Some(members) => members.by_job_rank.get(&job_rank).map_or(job_rank as usize, |&rank| rank),
        }
    }
}

impl GroupKey {
    pub(crate) const WORLD: GroupKey = GroupKey(0);
}

impl Groups {
    /// The world has one user for good.
    pub(crate) fn new(world: Group) -> Groups {
        let mut groups = Groups(Slab::new());
        assert_eq!(groups.insert(Arc::new(world)), GroupKey::WORLD);
        groups
    }

    /// Adds a group with one user.
    pub(crate) fn insert(&mut self, group: Arc<Group>) -> GroupKey {
        let key = self.0.insert(Entry { group, users: 1, children: Map::default() });
        GroupKey(u32::try_from(key).expect("fewer than 2^32 communicators"))
    }

    #[inline]
    pub(crate) fn get(&self, key: GroupKey) -> &Arc<Group> {
        &self.0[key.0 as usize].group
    }

    #[inline]
    pub(crate) fn add_user(&mut self, key: GroupKey) {
        self.0[key.0 as usize].users += 1;
    }

    /// Gives the group's context if that was its last user.
    #[inline]
    pub(crate) fn remove_user(&mut self, key: GroupKey) -> Option<Context> {
        let entry = &mut self.0[key.0 as usize];
        entry.users -= 1;
        (entry.users == 0).then(|| self.remove(key))
    }

    /// Counts one more child of this description, and gives the number of those before it.
    pub(crate) fn count_child(&mut self, key: GroupKey, description: Option<u64>) -> u64 {
        let count = self.0[key.0 as usize].children.entry(description).or_default();
        std::mem::replace(count, *count + 1)
    }

    #[cold]
    fn remove(&mut self, key: GroupKey) -> Context {
        self.0.remove(key.0 as usize).group.context
    }
}
