//! One rank's call of a collective.

use super::{ElementType, Hosts, Op};

/// One rank's call of a collective. Its schedule depends on nothing else but the [`Tuning`](super::Tuning).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call<'a> {
    /// Which collective.
    pub pattern: Pattern<'a>,
    /// The caller's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Which of them share a host, if any do.
    pub hosts: Option<&'a Hosts>,
    /// What the buffers hold.
    pub element: ElementType,
    /// The length of the buffer that is only read.
    pub input_bytes: usize,
    /// The length of the buffer that takes the result.
    pub output_bytes: usize,
    /// Where each rank's block begins in the input, in elements. By default they lie in rank order with no gaps.
    pub input_displacements: Option<&'a [usize]>,
    /// The same for the output.
    pub output_displacements: Option<&'a [usize]>,
    /// Whether one buffer serves as both. The other is then empty, or is the part of it that the call implies.
    pub in_place: bool,
    /// If the buffers overlap, how many bytes after the output the input begins. The schedule then treats the two
    /// together as [`Buffer::Output`](super::Buffer::Output).
    pub input_offset: Option<isize>,
    /// Set if a function of the caller's takes the place of the pattern's operation.
    pub reducer: Option<OperandOrder>,
}

/// A collective, and its arguments other than buffers. Counts are in elements, one for each rank.
///
/// Those with no more said here do what the method of that name on `ringway::Comm` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`ringway::Comm` documents these, under the same names")]
pub enum Pattern<'a> {
    Barrier,
    Broadcast {
        root: usize,
    },
    Gather {
        root: usize,
    },
    Gatherv {
        root: usize,
        counts: &'a [usize],
    },
    Scatter {
        root: usize,
    },
    Scatterv {
        root: usize,
        counts: &'a [usize],
    },
    Allgather,
    Allgatherv {
        counts: &'a [usize],
    },
    Alltoall,
    Alltoallv {
        input_counts: &'a [usize],
        output_counts: &'a [usize],
    },
    Reduce {
        root: usize,
        op: Op,
    },
    Allreduce {
        op: Op,
    },
    ReduceScatter {
        op: Op,
    },
    /// A reduce-scatter that gives rank `r` a block of `counts[r]` elements. All ranks give the same counts.
    ReduceScatterv {
        op: Op,
        counts: &'a [usize],
    },
    /// Gives rank `r` the data of ranks 0 to `r` combined, element by element.
    Scan {
        op: Op,
    },
    /// Gives rank `r` the data of ranks 0 to `r - 1` combined. Rank 0's output is not written.
    Exscan {
        op: Op,
    },
    /// The allgather of colors and keys within a split.
    Split,
}

/// The order in which a reducer may be given the ranks' values. It must be associative in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandOrder {
    /// It commutes, so any order will do.
    Any,
    /// It need not commute. The values of lower ranks are always its left operand.
    ByRank,
}

/// A copy of a [`Call`] that owns its lists, for telling whether a later call can use the same schedule.
#[derive(Debug)]
pub struct SavedCall {
    scalars: Call<'static>,
    lists: [Box<[usize]>; 4],
    hosts: Option<Hosts>,
}

impl<'a> Call<'a> {
    /// A call with separate buffers, no displacements and no reducer, among ranks that each have a host.
    pub fn new(
        pattern: Pattern<'a>,
        rank: usize,
        size: usize,
        element: ElementType,
        [input_bytes, output_bytes]: [usize; 2],
    ) -> Self {
        Call {
            pattern,
            rank,
            size,
            hosts: None,
            element,
            input_bytes,
            output_bytes,
            input_displacements: None,
            output_displacements: None,
            in_place: false,
            input_offset: None,
            reducer: None,
        }
    }

    /// The call with no hosts and every list emptied, and those lists.
    #[inline(always)]
    fn without_lists(&self) -> (Call<'static>, [&'a [usize]; 4]) {
        let (pattern, [first, second]) = self.pattern.without_counts();
        let displacements = [self.input_displacements, self.output_displacements];
        let [input_displacements, output_displacements] = displacements.map(|list| list.map(|_| &[][..]));
        let [third, fourth] = displacements.map(Option::unwrap_or_default);
        let Call { rank, size, element, input_bytes, output_bytes, in_place, input_offset, reducer, .. } =
            *self;
        let plain = Call::new(pattern, rank, size, element, [input_bytes, output_bytes]);
        let scalars =
            Call { input_displacements, output_displacements, in_place, input_offset, reducer, ..plain };
        (scalars, [first, second, third, fourth])
    }
}

impl<'a> Pattern<'a> {
    /// The root, if the collective has one.
    pub fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root }
            | Self::Gather { root }
            | Self::Gatherv { root, .. }
            | Self::Scatter { root }
            | Self::Scatterv { root, .. }
            | Self::Reduce { root, .. } => Some(root),
            _ => None,
        }
    }

    /// The operation, if the collective is a reduction.
    pub fn op(&self) -> Option<Op> {
        match *self {
            Self::Reduce { op, .. }
            | Self::Allreduce { op }
            | Self::ReduceScatter { op }
            | Self::ReduceScatterv { op, .. }
            | Self::Scan { op }
            | Self::Exscan { op } => Some(op),
            _ => None,
        }
    }

    #[inline(always)]
    fn without_counts(self) -> (Pattern<'static>, [&'a [usize]; 2]) {
        let none = [&[][..]; 2];
        match self {
            Self::Barrier => (Pattern::Barrier, none),
            Self::Broadcast { root } => (Pattern::Broadcast { root }, none),
            Self::Gather { root } => (Pattern::Gather { root }, none),
            Self::Gatherv { root, counts } => (Pattern::Gatherv { root, counts: &[] }, [counts, &[]]),
            Self::Scatter { root } => (Pattern::Scatter { root }, none),
            Self::Scatterv { root, counts } => (Pattern::Scatterv { root, counts: &[] }, [counts, &[]]),
            Self::Allgather => (Pattern::Allgather, none),
            Self::Allgatherv { counts } => (Pattern::Allgatherv { counts: &[] }, [counts, &[]]),
            Self::Alltoall => (Pattern::Alltoall, none),
            Self::Alltoallv { input_counts, output_counts } => {
                (Pattern::Alltoallv { input_counts: &[], output_counts: &[] }, [input_counts, output_counts])
            }
            Self::Reduce { root, op } => (Pattern::Reduce { root, op }, none),
            Self::Allreduce { op } => (Pattern::Allreduce { op }, none),
            Self::ReduceScatter { op } => (Pattern::ReduceScatter { op }, none),
            Self::ReduceScatterv { op, counts } => {
                (Pattern::ReduceScatterv { op, counts: &[] }, [counts, &[]])
            }
            Self::Scan { op } => (Pattern::Scan { op }, none),
            Self::Exscan { op } => (Pattern::Exscan { op }, none),
            Self::Split => (Pattern::Split, none),
        }
    }
}

impl SavedCall {
    /// Copies the call.
    pub fn new(call: &Call<'_>) -> Self {
        let (scalars, lists) = call.without_lists();
        SavedCall { scalars, lists: lists.map(Box::from), hosts: call.hosts.cloned() }
    }

    /// The place of the first of these that equals `call`.
    #[inline]
    pub fn find<'s>(saved: impl IntoIterator<Item = &'s SavedCall>, call: &Call<'_>) -> Option<usize> {
        let (scalars, lists) = call.without_lists();
        saved.into_iter().position(|saved| {
            saved.scalars == scalars
                && saved.hosts.as_ref() == call.hosts
                && saved
                    .lists
                    .iter()
                    .zip(lists)
                    .all(|(saved, list)| saved.len() == list.len() && (list.is_empty() || **saved == *list))
        })
    }

    /// The memory that it keeps.
    pub fn heap_bytes(&self) -> usize {
        let lists_bytes: usize = self.lists.iter().map(|list| size_of_val(&**list)).sum();
        lists_bytes + self.hosts.as_ref().map_or(0, Hosts::heap_bytes)
    }
}
