//! The members of each communicator, for receives from any source: they must hear of a lost member, and
//! must fail when nobody is left. And the contexts that have been dropped, whose messages nobody will receive.

use std::collections::VecDeque;

use rangemap::RangeSet;

use crate::{Context, Failure, Map, Rank};

#[derive(Default)]
pub(crate) struct Groups {
    living: Map<Context, Group>,
    /// By class, each context without that bit.
    dropped: [RangeSet<u64>; 2],
}

struct Group {
    /// Sorted, or `None` for every rank of the job.
    members: Option<Box<[Rank]>>,
    /// Members that have not begun to leave, this rank aside. `None` if there never were any.
    others_left: Option<u32>,
    /// Once a request from any source has waited: how many members after this rank are known to have left.
    passed: Option<usize>,
    /// Bad news that no receive has taken yet, each about one rank.
    notices: VecDeque<(Rank, Failure)>,
}

impl Groups {
    pub(crate) fn insert(
        &mut self,
        context: Context,
        mut members: Option<Box<[Rank]>>,
        size: u32,
        gone: u32,
    ) {
        if let Some(members) = &mut members {
            members.sort_unstable();
        }
        for context in [context, context.for_collectives()] {
            self.dropped[context.class() as usize].remove(place(context));
        }
        let others_left = (size > 1).then(|| size - 1 - gone);
        self.living.insert(context, Group { members, others_left, passed: None, notices: VecDeque::new() });
    }

    pub(crate) fn remove(&mut self, context: Context) {
        self.living.remove(&context);
        self.dropped[context.class() as usize].insert(place(context));
    }

    pub(crate) fn is_dropped(&self, context: Context) -> bool {
        self.dropped[context.class() as usize].overlaps(&place(context))
    }

    /// The contexts in which this rank is the last.
    pub(crate) fn deserted(&self) -> Vec<Context> {
        let deserted = self.living.iter().filter(|(_, group)| group.others_left == Some(0));
        deserted.map(|(&context, _)| context).collect()
    }

    pub(crate) fn containing(&self, rank: Rank) -> Vec<Context> {
        self.living.iter().filter(|(_, group)| group.has(rank)).map(|(&context, _)| context).collect()
    }

    /// A rank has begun to leave.
    pub(crate) fn count_exit(&mut self, rank: Rank) {
        for group in self.living.values_mut().filter(|group| group.has(rank)) {
            group.others_left = group.others_left.map(|left| left - 1);
        }
    }

    /// The next member after this rank that has not left. The world has none, since the ring watches it.
    pub(crate) fn next_member(
        &mut self,
        context: Context,
        own: Rank,
        has_left: impl Fn(Rank) -> bool,
    ) -> Option<Rank> {
        let Group { members: Some(members), passed, .. } = self.living.get_mut(&context)? else {
            return None;
        };
        let (place, passed) = (members.partition_point(|&member| member <= own), passed.get_or_insert(0));
        while *passed < members.len() - 1 {
            match members[(place + *passed) % members.len()] {
                member if has_left(member) => *passed += 1,
                member => return Some(member),
            }
        }
        None
    }

    /// The contexts for which [`next_member`](Self::next_member) has been asked.
    pub(crate) fn watched(&self) -> Vec<Context> {
        let watched = self.living.iter().filter(|(_, group)| group.passed.is_some());
        watched.map(|(&context, _)| context).collect()
    }

    pub(crate) fn is_deserted(&self, context: Context) -> bool {
        self.living.get(&context).is_some_and(|group| group.others_left == Some(0))
    }

    /// Keeps news of a member for the next receive. Repeats of one piece of news are kept once.
    pub(crate) fn push_notice(&mut self, context: Context, rank: Rank, failure: Failure) {
        let notice = (rank, failure);
        if let Some(group) = self.living.get_mut(&context)
            && group.has(rank)
            && !(matches!(notice.1, Failure::NoLane(..)) && group.notices.contains(&notice))
        {
            group.notices.push_back(notice);
        }
    }

    /// The rank that a notice is about. The oldest has index 0.
    pub(crate) fn subject_of_notice(&self, context: Context, index: usize) -> Option<Rank> {
        self.living.get(&context)?.notices.get(index).map(|&(rank, _)| rank)
    }

    pub(crate) fn take_notice(&mut self, context: Context, index: usize) -> Option<Failure> {
        self.living.get_mut(&context)?.notices.remove(index).map(|(_, failure)| failure)
    }
}

impl Group {
    fn has(&self, rank: Rank) -> bool {
        self.members.as_ref().is_none_or(|all| all.binary_search(&rank).is_ok())
    }
}

fn place(context: Context) -> std::ops::Range<u64> {
    context.0 >> 1..(context.0 >> 1) + 1
}
