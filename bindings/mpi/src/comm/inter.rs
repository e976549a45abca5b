//! Intercommunicators: two groups whose ranks address each other's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ringway::raw;

use super::constructors::{COLLECTIVE_TAG, tag_of};
use super::{Comm, members_of};
use crate::abi::COMM_NULL;
use crate::arguments::{Out, Text};
use crate::errors::Result;
use crate::groups::Group;
use crate::handles::{Handle, Held, Object, Ref};
use crate::info::Info;
use crate::job::Job;
use crate::p2p::checked_tag;

pub(super) struct Inter {
    remote: Arc<Group>,
    local: raw::Comm,
    /// One group's ranks, and then the other's.
    both: raw::Comm,
    /// Those of its ranks that are the local group.
    own_side: Range<usize>,
}

impl Inter {
    pub(super) fn of(comm: &Comm) -> Result<&Inter> {
        comm.inter.as_ref().ok_or_else(|| error!(ERR_COMM, "it is not an intercommunicator"))
    }

    pub(super) fn remote(&self) -> &Arc<Group> {
        &self.remote
    }

    pub(super) fn local(&self) -> &raw::Comm {
        &self.local
    }

    pub(super) fn both(&self) -> &raw::Comm {
        &self.both
    }

    pub(super) fn duplicate(&self) -> Result<Inter> {
        let (remote, own_side) = (self.remote.clone(), self.own_side.clone());
        Ok(Inter { remote, local: self.local.dup()?, both: self.both.dup()?, own_side })
    }

    /// The intercommunicator of these ranks of [`both`](Self::both), unless one side has none.
    pub(super) fn part(&self, ranks: &[usize]) -> Result<Option<Comm>> {
        let (near, far): (Vec<usize>, Vec<usize>) =
            ranks.iter().partition(|rank| self.own_side.contains(rank));
        (!near.is_empty() && !far.is_empty())
            .then(|| join(&self.both, &near, &far, COLLECTIVE_TAG))
            .transpose()
    }
}

pub(crate) fn intercomm_create(
    comm: Ref<Comm>,
    leader: i32,
    bridge: Handle,
    remote_leader: i32,
    tag: i32,
    out: Out<Handle>,
) -> Result<()> {
    comm.require_intra()?;
    let (leader, own) = (comm.group.rank(leader)?, ringway::Comm::from(comm.raw.clone()));
    let met = (comm.rank() == leader).then(|| meet(&comm.group, &*Comm::get(bridge)?, remote_leader, tag));
    // The others must hear of it even if the leader has failed.
    let mut news = met.clone().and_then(Result::ok).unwrap_or_default();
    let mut len = [news.len()];
    own.broadcast(leader, &mut len)?;
    news.resize(len[0], 0);
    own.broadcast(leader, &mut news)?;
    met.transpose()?;
    let (&tag, remote) =
        news.split_first().ok_or_else(|| error!(ERR_OTHER, "the call has failed on the leader"))?;
    join_groups(&comm.group, remote, tag as u64)?.publish_with(comm.errhandler(), out)
}

/// Each rank knows both groups, so the leaders have nothing to do.
pub(crate) fn intercomm_create_from_groups(
    local: Ref<Group>,
    leader: i32,
    remote: Ref<Group>,
    remote_leader: i32,
    tag: Text,
    _: Option<Ref<Info>>,
    handler: Handle,
    out: Out<Handle>,
) -> Result<()> {
    out.set(COMM_NULL);
    if local.len() == 0 || remote.len() == 0 {
        return Ok(());
    }
    local.rank(leader).and(remote.rank(remote_leader))?;
    ensure!(local.own_place().is_some(), ERR_GROUP, "this rank is not in the local group");
    join_groups(&local, remote.members(), tag_of(tag)?)?.publish_with(Some(Held::new(handler)?), out)
}

pub(crate) fn intercomm_merge(comm: Ref<Comm>, is_high: bool, out: Out<Handle>) -> Result<()> {
    let both = &Inter::of(&comm)?.both;
    let all = comm.exchange([is_high.into(), 0])?;
    let mut ranks: Vec<usize> = (0..all.len()).collect();
    ranks.sort_by_key(|&rank| all[rank]);
    Comm::intra(both.subgroup(&ranks, COLLECTIVE_TAG)?)?.publish_with(comm.errhandler(), out)
}

/// A leader's exchange with the other. Gives a tag that no other call has, and then the other group's members.
fn meet(group: &Group, bridge: &Comm, other: i32, tag: i32) -> Result<Vec<usize>> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let (peer, tag) = (bridge.peer(other)?, checked_tag(tag)?);
    ensure!(other >= 0, ERR_RANK, "the remote leader is MPI_PROC_NULL");
    let (root, channel) = (Job::get()?.root(), ringway::Comm::from(bridge.companion()?));
    let own_tag = root.rank() << 32 | CALLS.fetch_add(1, Ordering::Relaxed) as usize;
    let mut news = vec![0; root.size() + 1];
    let status =
        channel.sendrecv(peer, tag, &[&[own_tag], group.members()].concat(), peer, tag, &mut news)?;
    news.truncate(status.bytes as usize / size_of::<usize>());
    news[0] = news[0].min(own_tag);
    Ok(news)
}

fn join_groups(local: &Group, remote: &[usize], tag: u64) -> Result<Comm> {
    ensure!(
        remote.iter().all(|&member| local.place_of(member).is_none()),
        ERR_COMM,
        "the two groups have a rank in common"
    );
    join(Job::get()?.root(), local.members(), remote, tag)?.synchronised()
}

/// From two lists of the parent's ranks.
fn join(parent: &raw::Comm, near: &[usize], far: &[usize], tag: u64) -> Result<Comm> {
    let (all, start) =
        if near[0] < far[0] { ([near, far].concat(), 0) } else { ([far, near].concat(), far.len()) };
    let (both, own_side) = (parent.subgroup(&all, tag)?, start..start + near.len());
    let (near, far): (Vec<usize>, Vec<usize>) = (0..all.len()).partition(|rank| own_side.contains(rank));
    let (raw, local) = (both.intercomm(&near, &far, 0)?, both.subgroup(&near, 0)?);
    let (group, remote) = (members_of(&local)?, members_of(&raw)?);
    Ok(Comm::new(group, raw, Some(Inter { remote, local, both, own_side })))
}
