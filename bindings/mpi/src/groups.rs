//! Groups: lists of the job's ranks.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};

use crate::abi::*;
use crate::arguments::{List, ListOut, Out, length};
use crate::errors::Result;
use crate::handles::{Handle, Kind, Object, Ref, Table};
use crate::job::Job;

#[derive(Default)]
pub(crate) struct Group {
    members: Vec<usize>,
    /// Each member's place, once that has been asked.
    places: OnceLock<HashMap<usize, usize>>,
}

impl Object for Group {
    const KIND: Kind = Kind::Group;
    const NULL: Handle = GROUP_NULL;
    const NOUN: (&str, i32) = ("group", ERR_GROUP);

    fn table() -> &'static Table<Group> {
        static TABLE: Table<Group> = Table::new();
        &TABLE
    }

    fn predefined(handle: Handle) -> Result<Option<&'static Arc<Group>>> {
        static EMPTY: LazyLock<Arc<Group>> = LazyLock::new(Arc::default);
        Ok((handle == GROUP_EMPTY).then(|| &*EMPTY))
    }
}

impl Group {
    pub(crate) fn new(members: impl IntoIterator<Item = usize>) -> Arc<Group> {
        Arc::new(Group { members: members.into_iter().collect(), places: OnceLock::new() })
    }

    /// Their ranks in the whole job.
    pub(crate) fn members(&self) -> &[usize] {
        &self.members
    }

    pub(crate) fn len(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn place_of(&self, member: usize) -> Option<usize> {
        self.places.get_or_init(|| self.members.iter().copied().zip(0..).collect()).get(&member).copied()
    }

    /// This process's rank in it.
    pub(crate) fn own_place(&self) -> Option<usize> {
        self.place_of(Job::get().ok()?.root().rank())
    }

    /// The places in it of all the members of `part`.
    pub(crate) fn places_of(&self, part: &Group) -> Result<Vec<usize>> {
        let place = |&member| {
            self.place_of(member)
                .ok_or_else(|| error!(ERR_GROUP, "rank {member} of the job is not in the communicator"))
        };
        part.members.iter().map(place).collect()
    }

    /// `MPI_IDENT`, `MPI_SIMILAR` or `MPI_UNEQUAL`.
    pub(crate) fn compare(&self, other: &Group) -> i32 {
        match self.len() == other.len() && other.members.iter().all(|&member| self.place_of(member).is_some())
        {
            true if self.members == other.members => IDENT,
            true => SIMILAR,
            false => UNEQUAL,
        }
    }

    /// Gives it one more handle.
    pub(crate) fn share(self: &Arc<Self>, out: Out<Handle>) -> Result<()> {
        out.set(if self.members.is_empty() {
            GROUP_EMPTY
        } else {
            Group::table().insert(|_| self.clone())?
        });
        Ok(())
    }

    /// Checks an argument that is one of its ranks.
    pub(crate) fn rank(&self, rank: i32) -> Result<usize> {
        let place = usize::try_from(rank).ok().filter(|&place| place < self.len());
        place.ok_or_else(|| error!(ERR_RANK, "rank {rank} is not among the {} of the group", self.len()))
    }

    /// The members with these ranks, or else the others.
    fn select(&self, ranks: impl IntoIterator<Item = i32>, includes: bool) -> Result<Arc<Group>> {
        let (mut is_listed, mut listed) = (vec![false; self.len()], Vec::new());
        for rank in ranks {
            let place = self.rank(rank)?;
            ensure!(!std::mem::replace(&mut is_listed[place], true), ERR_RANK, "rank {rank} is listed twice");
            listed.push(self.members[place]);
        }
        let others =
            self.members.iter().zip(is_listed).filter(|(_, is_listed)| !is_listed).map(|(&member, _)| member);
        Ok(if includes { Group::new(listed) } else { Group::new(others) })
    }

    fn select_ranges(&self, ranges: &[[i32; 3]], includes: bool) -> Result<Arc<Group>> {
        ensure!(ranges.iter().all(|&[.., stride]| stride != 0), ERR_ARG, "a range has a stride of 0");
        let ranks = ranges.iter().flat_map(|&[first, last, stride]| {
            let all = std::iter::successors(Some(first), move |rank| rank.checked_add(stride));
            all.take_while(move |&rank| if stride > 0 { rank <= last } else { rank >= last })
        });
        self.select(ranks, includes)
    }

    /// Its members that are in `other`, or else those that are not.
    fn filtered(&self, other: &Group, is_in_other: bool) -> impl Iterator<Item = usize> {
        self.members.iter().copied().filter(move |&member| other.place_of(member).is_some() == is_in_other)
    }
}

/// A rank as MPI gives it.
pub(crate) fn or_undefined(place: Option<usize>) -> i32 {
    place.map_or(UNDEFINED, |place| place as i32)
}

pub(crate) fn group_size(group: Ref<Group>, size: Out<i32>) -> Result<()> {
    size.set(group.len() as i32);
    Ok(())
}

pub(crate) fn group_rank(group: Ref<Group>, rank: Out<i32>) -> Result<()> {
    rank.set(or_undefined(group.own_place()));
    Ok(())
}

pub(crate) fn group_translate_ranks(
    from: Ref<Group>,
    len: i32,
    ranks: List<i32>,
    to: Ref<Group>,
    out: ListOut<i32>,
) -> Result<()> {
    let translate = |&rank: &i32| match rank {
        PROC_NULL => Ok(PROC_NULL),
        _ => Ok(or_undefined(to.place_of(from.members[from.rank(rank)?]))),
    };
    out.fill(&ranks.first(length(len)?)?.iter().map(translate).collect::<Result<Vec<_>>>()?)
}

pub(crate) fn group_compare(first: Ref<Group>, second: Ref<Group>, result: Out<i32>) -> Result<()> {
    result.set(first.compare(&second));
    Ok(())
}

pub(crate) fn group_union(first: Ref<Group>, second: Ref<Group>, out: Out<Handle>) -> Result<()> {
    Group::new(first.members.iter().copied().chain(second.filtered(&first, false))).share(out)
}

pub(crate) fn group_intersection(first: Ref<Group>, second: Ref<Group>, out: Out<Handle>) -> Result<()> {
    Group::new(first.filtered(&second, true)).share(out)
}

pub(crate) fn group_difference(first: Ref<Group>, second: Ref<Group>, out: Out<Handle>) -> Result<()> {
    Group::new(first.filtered(&second, false)).share(out)
}

pub(crate) fn group_incl(group: Ref<Group>, len: i32, ranks: List<i32>, out: Out<Handle>) -> Result<()> {
    group.select(ranks.first(length(len)?)?.iter().copied(), true)?.share(out)
}

pub(crate) fn group_excl(group: Ref<Group>, len: i32, ranks: List<i32>, out: Out<Handle>) -> Result<()> {
    group.select(ranks.first(length(len)?)?.iter().copied(), false)?.share(out)
}

pub(crate) fn group_range_incl(
    group: Ref<Group>,
    len: i32,
    ranges: List<[i32; 3]>,
    out: Out<Handle>,
) -> Result<()> {
    group.select_ranges(ranges.first(length(len)?)?, true)?.share(out)
}

pub(crate) fn group_range_excl(
    group: Ref<Group>,
    len: i32,
    ranges: List<[i32; 3]>,
    out: Out<Handle>,
) -> Result<()> {
    group.select_ranges(ranges.first(length(len)?)?, false)?.share(out)
}

/// A constructor may have given `MPI_GROUP_EMPTY`, so that can be freed too.
pub(crate) fn group_free(group: Out<Handle>) -> Result<()> {
    Group::get(group.get())?;
    Group::table().release(group.replace(GROUP_NULL));
    Ok(())
}
