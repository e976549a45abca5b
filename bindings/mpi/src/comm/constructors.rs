//! Communicators that are made from one other, or from a group.
//!
//! Only a split needs messages. But the constructors of other libraries wait for every rank, and programs count on that to keep
//! one round of their messages from the next. So each of these has a barrier.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::Comm;
use super::inter::Inter;
use crate::abi::*;
use crate::arguments::{Out, Text};
use crate::attributes::Cached;
use crate::collectives::moving::barrier;
use crate::errors::Result;
use crate::groups::Group;
use crate::handles::{Handle, Held, Object, Ref};
use crate::info::Info;
use crate::job::Job;
use crate::p2p::checked_tag;
use crate::plan::Form;
use crate::requests::request_free;
use crate::topology::Topology;

/// The tag of a subgroup that a collective call makes. The application's are lower.
pub(super) const COLLECTIVE_TAG: u64 = 1 << 32;

type Hints = Option<Ref<Info>>;

impl Comm {
    /// Gives the application a communicator of these ranks of this one, or the null handle on a rank that is not among them.
    pub(crate) fn publish_part(
        &self,
        ranks: &[usize],
        topology: Option<Topology>,
        out: Out<Handle>,
    ) -> Result<()> {
        self.synchronise()?;
        self.publish_tagged(ranks, COLLECTIVE_TAG, topology, out)
    }

    /// A barrier of all its ranks, in both groups if it has two.
    pub(super) fn synchronise(&self) -> Result<()> {
        Ok(ringway::Comm::from(self.everyone().clone()).barrier()?)
    }

    /// The same, as a step in making it.
    pub(super) fn synchronised(self) -> Result<Comm> {
        self.synchronise().map(|()| self)
    }

    fn duplicate(&self, out: Out<Handle>) -> Result<()> {
        let inter = self.inter.as_ref().map(Inter::duplicate).transpose()?;
        let copy = Comm::new(self.group.clone(), self.raw.dup()?, inter);
        Comm { topology: self.topology.clone(), ..copy }.publish_with(self.errhandler(), out)?;
        Comm::get(out.get())?.copy_attributes(self).inspect_err(|_| _ = super::comm_free(out))
    }

    fn publish_tagged(
        &self,
        ranks: &[usize],
        tag: u64,
        topology: Option<Topology>,
        out: Out<Handle>,
    ) -> Result<()> {
        out.set(COMM_NULL);
        if !ranks.contains(&self.rank()) {
            return Ok(());
        }
        let part = Comm::intra(self.raw.subgroup(ranks, tag)?)?;
        Comm { topology: topology.map(Arc::new), ..part }.publish_with(self.errhandler(), out)
    }

    /// Every rank's value, in both groups if it has two.
    pub(super) fn exchange(&self, own: [i64; 2]) -> Result<Vec<[i64; 2]>> {
        let mut all = vec![[0; 2]; self.everyone().size()];
        ringway::Comm::from(self.everyone().clone()).allgather(&[own], &mut all)?;
        Ok(all)
    }

    /// A rank with no colour takes no part in the result. No colour is negative.
    fn split(&self, colour: Option<i64>, key: i64, out: Out<Handle>) -> Result<()> {
        let all = self.exchange([colour.unwrap_or(-1), key])?;
        let mut ranks: Vec<usize> = (0..all.len()).filter(|&rank| Some(all[rank][0]) == colour).collect();
        ranks.sort_by_key(|&rank| all[rank][1]);
        match &self.inter {
            None => self.publish_tagged(&ranks, COLLECTIVE_TAG, None, out),
            Some(inter) => {
                out.set(COMM_NULL);
                inter.part(&ranks)?.map_or(Ok(()), |part| part.publish_with(self.errhandler(), out))
            }
        }
    }
}

pub(crate) fn comm_dup(comm: Ref<Comm>, out: Out<Handle>) -> Result<()> {
    comm.synchronise()?;
    comm.duplicate(out)
}

pub(crate) fn comm_dup_with_info(comm: Ref<Comm>, _: Hints, out: Out<Handle>) -> Result<()> {
    comm_dup(comm, out)
}

pub(crate) fn comm_idup(comm: Ref<Comm>, out: Out<Handle>, request: Out<Handle>) -> Result<()> {
    // The barrier comes first, since a callback may fail on one rank alone.
    barrier(comm.clone(), Form::Nonblocking(request))?;
    comm.duplicate(out).inspect_err(|_| _ = request_free(request))
}

pub(crate) fn comm_idup_with_info(
    comm: Ref<Comm>,
    _: Hints,
    out: Out<Handle>,
    request: Out<Handle>,
) -> Result<()> {
    comm_idup(comm, out, request)
}

pub(crate) fn comm_create(comm: Ref<Comm>, group: Ref<Group>, out: Out<Handle>) -> Result<()> {
    let ranks = comm.group.places_of(&group)?;
    match group.own_place() {
        place if comm.is_inter() => comm.split(place.map(|_| 0), place.unwrap_or(0) as i64, out),
        _ => comm.publish_part(&ranks, None, out),
    }
}

pub(crate) fn comm_create_group(
    comm: Ref<Comm>,
    group: Ref<Group>,
    tag: i32,
    out: Out<Handle>,
) -> Result<()> {
    comm.require_intra()?;
    comm.publish_tagged(&comm.group.places_of(&group)?, checked_tag(tag)?, None, out)?;
    Comm::get(out.get()).map_or(Ok(()), |made| made.synchronise()).inspect_err(|_| _ = Comm::free(out))
}

pub(crate) fn comm_create_from_group(
    group: Ref<Group>,
    tag: Text,
    _: Hints,
    handler: Handle,
    out: Out<Handle>,
) -> Result<()> {
    let (handler, tag) = (Held::new(handler)?, tag_of(tag)?);
    out.set(COMM_NULL);
    if group.own_place().is_none() {
        return Ok(());
    }
    Comm::intra(Job::get()?.root().subgroup(group.members(), tag)?)?
        .synchronised()?
        .publish_with(Some(handler), out)
}

pub(crate) fn comm_split(comm: Ref<Comm>, colour: i32, key: i64, out: Out<Handle>) -> Result<()> {
    ensure!(colour >= 0 || colour == UNDEFINED, ERR_ARG, "a colour of {colour} is negative");
    comm.split((colour != UNDEFINED).then_some(colour.into()), key, out)
}

/// The host is the only hardware that it splits by.
pub(crate) fn comm_split_type(
    comm: Ref<Comm>,
    kind: i32,
    key: i64,
    hints: Hints,
    out: Out<Handle>,
) -> Result<()> {
    let resource = hints.and_then(|hints| hints.value("mpi_hw_resource_type"));
    let is_by_host = match kind {
        COMM_TYPE_SHARED | COMM_TYPE_HW_UNGUIDED => true,
        COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED => resource.as_deref() == Some(b"mpi_shared_memory"),
        UNDEFINED => false,
        _ => return Err(error!(ERR_ARG, "{kind} is no way to split a communicator")),
    };
    comm.split(is_by_host.then(host), key, out)?;
    // An unguided split must give a smaller communicator, or none.
    if kind == COMM_TYPE_HW_UNGUIDED && Comm::get(out.get()).is_ok_and(|part| part.size() == comm.size()) {
        Comm::free(out)?;
    }
    Ok(())
}

/// A text's tag. It differs from every one that `MPI_Intercomm_create` draws.
pub(super) fn tag_of(text: Text) -> Result<u64> {
    ensure!(
        text.count_bytes() <= MAX_STRINGTAG_LEN as usize,
        ERR_ARG,
        "a tag may have {MAX_STRINGTAG_LEN} bytes at most"
    );
    Ok(digest(text) | 1 << 63)
}

/// A colour that only the ranks of this host have. As for the engine, a container with its own network is another host.
fn host() -> i64 {
    let system = rustix::system::uname();
    let marks = (fs::read("/proc/sys/kernel/random/boot_id").ok(), fs::read_link("/proc/self/ns/net").ok());
    (digest((system.nodename(), marks)) >> 1) as i64
}

/// All ranks run the same library, so they get the same result.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
