//! The members of each communicator, for receives from any source: they must hear of a lost member, and
//! must fail when nobody is left.

use std::collections::VecDeque;

use crate::{Context, Failure, Map, Rank};

#[derive(Default)]
pub(crate) struct Groups(Map<Context, Group>);

struct Group {
    /// Sorted, or `None` for every rank of the job.
    members: Option<Box<[Rank]>>,
    /// Members that are not gone, this rank aside. `None` if there never were any.
    others_left: Option<u32>,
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
        let others_left = (size > 1).then(|| size - 1 - gone);
        self.0.insert(context, Group { members, others_left, notices: VecDeque::new() });
    }

    pub(crate) fn remove(&mut self, context: Context) {
        self.0.remove(&context);
    }

    pub(crate) fn containing(&self, rank: Rank) -> Vec<Context> {
        let is_member =
            |group: &Group| group.members.as_ref().is_none_or(|all| all.binary_search(&rank).is_ok());
        self.0.iter().filter(|(_, group)| is_member(group)).map(|(&context, _)| context).collect()
    }

    pub(crate) fn count_exit(&mut self, context: Context) {
        if let Some(Group { others_left: Some(left), .. }) = self.0.get_mut(&context) {
            *left -= 1;
        }
    }

    pub(crate) fn is_deserted(&self, context: Context) -> bool {
        self.0.get(&context).is_some_and(|group| group.others_left == Some(0))
    }

    /// Keeps news for the next receive. Repeats of one piece of news are kept once.
    pub(crate) fn push_notice(&mut self, context: Context, rank: Rank, failure: Failure) {
        let notice = (rank, failure);
        if let Some(group) = self.0.get_mut(&context)
            && !(matches!(notice.1, Failure::NoLane(..)) && group.notices.contains(&notice))
        {
            group.notices.push_back(notice);
        }
    }

    /// The rank that a notice is about. The oldest has index 0.
    pub(crate) fn subject_of_notice(&self, context: Context, index: usize) -> Option<Rank> {
        self.0.get(&context)?.notices.get(index).map(|&(rank, _)| rank)
    }

    pub(crate) fn take_notice(&mut self, context: Context, index: usize) -> Option<Failure> {
        self.0.get_mut(&context)?.notices.remove(index).map(|(_, failure)| failure)
    }
}
