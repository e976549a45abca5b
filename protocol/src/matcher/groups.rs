//! The members of each communicator, for receives from any source: they must hear of a lost member, and
//! must fail when nobody is left. And the contexts that have been dropped, whose messages nobody will receive.

use std::collections::VecDeque;
use std::ops::Range;

use rangemap::RangeSet;

use crate::class::PerClass;
use crate::peers::{CloseProgress, Peers};
use crate::{Class, Context, Failure, Map, Rank, Sink};

pub(super) struct Groups {
    living: Map<Context, Group>,
    /// The contexts are kept without their class bits, so that successive ones form a range.
    dropped: PerClass<RangeSet<u64>>,
    /// Whether any group has ever had a notice. In most jobs none does, and no receive need look for one.
    has_notices: bool,
}

struct Group {
    /// Sorted, or `None` for every rank of the job.
    members: Option<Box<[Rank]>>,
    /// Members that have not begun to leave, this rank aside. `None` if there never were any.
    others_left: Option<u32>,
    /// Once a request from any source has waited: how many members in a row after this rank are known to have left.
    /// The member after those is the one that is watched.
    passed: Option<usize>,
    /// Bad news that no receive has taken yet, each about one rank.
    notices: VecDeque<(Rank, Failure)>,
}

impl Groups {
    /// Begins with the world of so many ranks.
    pub(super) fn new(size: u32) -> Groups {
        let living = Map::from_iter([(Context::WORLD, Group::new(None, size, 0))]);
        Groups { living, dropped: PerClass::default(), has_notices: false }
    }

    pub(super) fn insert(&mut self, context: Context, members: &[Rank], peers: &Peers) {
        self.dropped.iter_mut().for_each(|dropped| dropped.remove(range_of(context)));
        let gone =
            members.iter().filter(|&&member| peers.has_reached(member, CloseProgress::Closing)).count();
        let mut sorted: Box<[Rank]> = members.into();
        sorted.sort_unstable();
        self.living.insert(context, Group::new(Some(sorted), members.len() as u32, gone as u32));
    }

    pub(super) fn remove(&mut self, context: Context) {
        self.living.remove(&context);
        self.dropped[context.class()].insert(range_of(context));
    }

    #[inline]
    pub(super) fn is_dropped(&self, context: Context) -> bool {
        let dropped = &self.dropped[context.class()];
        !dropped.is_empty() && dropped.contains(&range_of(context).start)
    }

    /// The contexts in which every other member has begun to leave.
    pub(super) fn deserted(&self) -> Vec<Context> {
        let deserted = self.living.iter().filter(|(_, group)| group.others_left == Some(0));
        deserted.map(|(&context, _)| context).collect()
    }

    pub(super) fn is_deserted(&self, context: Context) -> bool {
        self.living.get(&context).is_some_and(|group| group.others_left == Some(0))
    }

    pub(super) fn containing(&self, rank: Rank) -> Vec<Context> {
        self.living.iter().filter(|(_, group)| group.has(rank)).map(|(&context, _)| context).collect()
    }

    /// A rank has begun to leave.
    pub(super) fn count_exit(&mut self, rank: Rank) {
        for group in self.living.values_mut().filter(|group| group.has(rank)) {
            group.others_left = group.others_left.map(|left| left - 1);
        }
    }

    /// Keeps a lane to one member that stays, for requests from any source. The news of a close is not spread, so we
    /// would otherwise never hear that the last member has left. The world needs none: the ring watches it.
    pub(super) fn watch(&mut self, context: Context, peers: &mut Peers, sink: &mut impl Sink) {
        if let Some(group) = self.living.get_mut(&context) {
            group.watch(peers, sink);
        }
    }

    /// Moves each watch on, if its member has left.
    pub(super) fn renew_watches(&mut self, peers: &mut Peers, sink: &mut impl Sink) {
        self.living
            .values_mut()
            .filter(|group| group.passed.is_some())
            .for_each(|group| group.watch(peers, sink));
    }

    /// No request will wait any more, so no member need be watched.
    pub(super) fn end_watches(&mut self) {
        self.living.values_mut().for_each(|group| group.passed = None);
    }

    /// Keeps news of a member for the next receive. Repeated news of the lack of a lane is kept once.
    pub(super) fn push_notice(&mut self, context: Context, rank: Rank, failure: Failure) {
        let notice = (rank, failure);
        if let Some(group) = self.living.get_mut(&context)
            && group.has(rank)
            && !(matches!(notice.1, Failure::NoLane(..)) && group.notices.contains(&notice))
        {
            group.notices.push_back(notice);
            self.has_notices = true;
        }
    }

    /// If this is false, [`take_notice`](Self::take_notice) has nothing.
    #[inline]
    pub(super) fn has_notices(&self) -> bool {
        self.has_notices
    }

    /// Takes the oldest notice in a context about a rank for which it is due.
    pub(super) fn take_notice(
        &mut self,
        context: Context,
        mut is_due: impl FnMut(Rank) -> bool,
    ) -> Option<Failure> {
        let notices = &mut self.living.get_mut(&context)?.notices;
        let index = notices.iter().position(|&(rank, _)| is_due(rank))?;
        notices.remove(index).map(|(_, failure)| failure)
    }
}

impl Group {
    fn new(members: Option<Box<[Rank]>>, size: u32, gone: u32) -> Group {
        Group {
            members,
            others_left: (size > 1).then(|| size - 1 - gone),
            passed: None,
            notices: VecDeque::new(),
        }
    }

    fn has(&self, rank: Rank) -> bool {
        self.members.as_ref().is_none_or(|all| all.binary_search(&rank).is_ok())
    }

    /// Connects to the next member after this rank that has not left.
    fn watch(&mut self, peers: &mut Peers, sink: &mut impl Sink) {
        let Some(members) = &self.members else { return };
        let next = members.partition_point(|&member| member <= peers.own_rank());
        let passed = self.passed.get_or_insert(0);
        while *passed < members.len() - 1 {
            match members[(next + *passed) % members.len()] {
                member if peers.has_reached(member, CloseProgress::Closing) => *passed += 1,
                member => return peers.connect(member, sink),
            }
        }
    }
}

fn range_of(context: Context) -> Range<u64> {
    let start = context.0 >> Class::BITS;
    start..start + 1
}
