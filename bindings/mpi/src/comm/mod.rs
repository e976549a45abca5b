//! Communicators, and what a program can ask about one.

mod channels;
pub(crate) mod constructors;
pub(crate) mod inter;

use std::sync::{Arc, Mutex};

use ringway::{NULL_RANK, Source, raw};

use self::channels::Channels;
use self::inter::Inter;
use crate::abi::*;
use crate::arguments::{Out, Text, TextOut};
use crate::attributes::{Attributes, Cached};
use crate::errors::Result;
use crate::errors::handlers::Errhandler;
use crate::groups::Group;
use crate::handles::{Handle, Held, Kind, Object, Ref, Table};
use crate::info::Info;
use crate::job::Job;
use crate::name::Name;
use crate::p2p::buffered::Attached;
use crate::topology::Topology;
use crate::{lock, requests};

pub(crate) struct Comm {
    handle: Handle,
    /// For the application's messages.
    raw: raw::Comm,
    group: Arc<Group>,
    inter: Option<Inter>,
    topology: Option<Arc<Topology>>,
    channels: Channels,
    errhandler: Mutex<Option<Held<Errhandler>>>,
    buffer: Attached,
    name: Name,
    attributes: Attributes,
}

impl Object for Comm {
    const KIND: Kind = Kind::Comm;
    const NULL: Handle = COMM_NULL;
    const NOUN: (&str, i32) = ("communicator", ERR_COMM);

    fn table() -> &'static Table<Comm> {
        static TABLE: Table<Comm> = Table::new();
        &TABLE
    }

    #[inline(always)]
    fn predefined(handle: Handle) -> Result<Option<&'static Arc<Comm>>> {
        let job = Job::get()?;
        Ok(match handle {
            COMM_WORLD => Some(job.world()),
            COMM_SELF => Some(job.alone()),
            _ => None,
        })
    }
}

impl Cached for Comm {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn own_handle(&self) -> Handle {
        self.handle
    }
}

impl Comm {
    pub(crate) fn predefined_pair(all: raw::Comm, alone: raw::Comm) -> Result<[Arc<Comm>; 2]> {
        let named = |raw, handle, name| {
            Comm::intra(raw).map(|comm| Arc::new(Comm { handle, name: Name::new(name), ..comm }))
        };
        Ok([named(all, COMM_WORLD, "MPI_COMM_WORLD")?, named(alone, COMM_SELF, "MPI_COMM_SELF")?])
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.handle
    }

    #[inline]
    pub(crate) fn raw(&self) -> &raw::Comm {
        &self.raw
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.raw.rank()
    }

    pub(crate) fn group(&self) -> &Group {
        &self.group
    }

    /// How many ranks its own group has.
    pub(crate) fn size(&self) -> usize {
        self.group.len()
    }

    /// How many ranks it addresses.
    #[inline]
    pub(crate) fn peers(&self) -> usize {
        self.raw.size()
    }

    #[inline]
    pub(crate) fn is_inter(&self) -> bool {
        self.inter.is_some()
    }

    /// For a call that an intercommunicator does not have.
    pub(crate) fn require_intra(&self) -> Result<()> {
        ensure!(!self.is_inter(), ERR_COMM, "the call is not defined on an intercommunicator");
        Ok(())
    }

    /// For collectives within its own group.
    fn local(&self) -> &raw::Comm {
        self.inter.as_ref().map_or(&self.raw, Inter::local)
    }

    /// For collectives of all its ranks, in both groups if it has two.
    fn everyone(&self) -> &raw::Comm {
        self.inter.as_ref().map_or(&self.raw, Inter::both)
    }

    pub(crate) fn topology(&self) -> Option<&Topology> {
        self.topology.as_deref()
    }

    pub(crate) fn buffer(&self) -> &Attached {
        &self.buffer
    }

    /// `None` until the application sets one.
    pub(crate) fn errhandler(&self) -> Option<Held<Errhandler>> {
        lock(&self.errhandler).clone()
    }

    pub(crate) fn set_errhandler(&self, handler: Option<Held<Errhandler>>) {
        let earlier = std::mem::replace(&mut *lock(&self.errhandler), handler);
        drop(earlier);
    }

    /// Checks an argument that is one of the ranks that it addresses, or `MPI_PROC_NULL`.
    #[inline(always)]
    pub(crate) fn peer(&self, rank: i32) -> Result<usize> {
        match rank {
            _ if (rank as u32 as usize) < self.peers() => Ok(rank as usize),
            PROC_NULL => Ok(NULL_RANK),
            _ => Err(error!(ERR_RANK, "rank {rank} is not among the communicator's {}", self.peers())),
        }
    }

    /// The same, where it may be `MPI_ANY_SOURCE` too.
    #[inline(always)]
    pub(crate) fn source(&self, rank: i32) -> Result<Source> {
        if rank == ANY_SOURCE { Ok(Source::Any) } else { self.peer(rank).map(Source::Rank) }
    }

    fn intra(raw: raw::Comm) -> Result<Comm> {
        Ok(Comm::new(members_of(&raw)?, raw, None))
    }

    fn new(group: Arc<Group>, raw: raw::Comm, inter: Option<Inter>) -> Comm {
        let (topology, channels, errhandler, buffer, name, attributes) = Default::default();
        Comm {
            handle: COMM_NULL,
            raw,
            group,
            inter,
            topology,
            channels,
            errhandler,
            buffer,
            name,
            attributes,
        }
    }

    /// Gives it a handle, and this error handler.
    fn publish_with(self, handler: Option<Held<Errhandler>>, out: Out<Handle>) -> Result<()> {
        self.set_errhandler(handler);
        Comm::table().insert(|handle| Arc::new(Comm { handle, ..self })).map(|handle| out.set(handle))
    }
}

/// The ranks that it addresses.
fn members_of(raw: &raw::Comm) -> Result<Arc<Group>> {
    Ok(Group::new((0..raw.size()).map(|rank| raw.job_rank(rank)).collect::<ringway::Result<Vec<_>>>()?))
}

pub(crate) fn comm_rank(comm: Ref<Comm>, rank: Out<i32>) -> Result<()> {
    rank.set(comm.rank() as i32);
    Ok(())
}

pub(crate) fn comm_size(comm: Ref<Comm>, size: Out<i32>) -> Result<()> {
    size.set(comm.size() as i32);
    Ok(())
}

pub(crate) fn comm_group(comm: Ref<Comm>, out: Out<Handle>) -> Result<()> {
    comm.group.share(out)
}

pub(crate) fn comm_test_inter(comm: Ref<Comm>, flag: Out<i32>) -> Result<()> {
    flag.set(comm.is_inter().into());
    Ok(())
}

pub(crate) fn comm_remote_size(comm: Ref<Comm>, size: Out<i32>) -> Result<()> {
    Inter::of(&comm).map(|inter| size.set(inter.remote().len() as i32))
}

pub(crate) fn comm_remote_group(comm: Ref<Comm>, out: Out<Handle>) -> Result<()> {
    Inter::of(&comm)?.remote().share(out)
}

pub(crate) fn comm_compare(first: Ref<Comm>, second: Ref<Comm>, result: Out<i32>) -> Result<()> {
    let remote = match (&first.inter, &second.inter) {
        (Some(first), Some(second)) => first.remote().compare(second.remote()),
        (None, None) => IDENT,
        _ => UNEQUAL,
    };
    result.set(match [first.group.compare(&second.group), remote] {
        _ if first.handle == second.handle => IDENT,
        [IDENT, IDENT] => CONGRUENT,
        [UNEQUAL, _] | [_, UNEQUAL] => UNEQUAL,
        _ => SIMILAR,
    });
    Ok(())
}

pub(crate) fn comm_set_name(comm: Ref<Comm>, name: Text) -> Result<()> {
    comm.name.set(name);
    Ok(())
}

pub(crate) fn comm_get_name(handle: Handle, name: TextOut, len: Out<i32>) -> Result<()> {
    match handle {
        COMM_NULL => Name::new("MPI_COMM_NULL").get(name, len),
        _ => Comm::get(handle)?.name.get(name, len),
    }
}

/// The library uses no hints, and so reports none back.
pub(crate) fn comm_set_info(_: Ref<Comm>, _: Option<Ref<Info>>) -> Result<()> {
    Ok(())
}

pub(crate) fn comm_get_info(_: Ref<Comm>, out: Out<Handle>) -> Result<()> {
    Info::of([("mpi_memory_alloc_kinds", "mpi,system")]).publish(out)
}

/// No job is spawned by another.
pub(crate) fn comm_get_parent(out: Out<Handle>) -> Result<()> {
    out.set(COMM_NULL);
    Ok(())
}

pub(crate) fn comm_free(handle: Out<Handle>) -> Result<()> {
    let comm = freeable(handle.get())?;
    if comm.errhandler().is_some() {
        requests::keep_for_errors(&Held::new(comm.handle)?);
    }
    comm.delete_attributes().and_then(|()| Comm::free(handle)).map_err(|error| error.on(comm.handle))
}

pub(crate) fn comm_disconnect(handle: Out<Handle>) -> Result<()> {
    freeable(handle.get())?.synchronise()?;
    comm_free(handle)
}

fn freeable(handle: Handle) -> Result<Ref<Comm>> {
    match handle {
        COMM_WORLD | COMM_SELF => {
            Err(error!(ERR_COMM, "a predefined communicator cannot be freed").on(handle))
        }
        _ => Comm::get(handle),
    }
}
