//! Runs every schedule on an executor in memory, and compares the result with a sequential one.
//!
//! The executor is as hostile as the rules allow: every send is synchronous, steps finish in random
//! order, and memory is read and written only at the moment that a step finishes.

mod executor;
mod plans;
mod refusals;
mod results;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use self::executor::{Member, settle};
use super::*;

/// Thresholds so low that a few hundred bytes reach every algorithm.
const MINIATURE: Tuning = Tuning { tiny_bytes: 16, small_bytes: 48, segment_bytes: 96, few_ranks: 3 };
const LENGTHS: [usize; 9] = [0, 1, 2, 5, 13, 24, 25, 67, 411];
const SUM: Op = Op::Sum;

/// What an output holds before a call, and what its gaps must still hold afterwards.
const UNTOUCHED: u32 = 7;

type Values = Vec<u32>;

/// What a reduction computes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Algebra {
    /// The built-in sum.
    Sum,
    /// A reducer that is said to commute, but does so only in part of each value: it adds the low halves, and
    /// keeps a trace of the order in the high ones.
    SumWithTrace,
    /// A reducer that multiplies 2 by 2 upper triangular matrices, of three values each.
    Matrices,
}

impl Algebra {
    const ALL: [Self; 3] = [Self::Sum, Self::SumWithTrace, Self::Matrices];

    /// The values in one element.
    fn width(self) -> usize {
        if self == Self::Matrices { 3 } else { 1 }
    }

    fn apply_to(self, call: Call<'_>) -> Call<'_> {
        match self {
            Self::Sum => call,
            Self::SumWithTrace => Call { reducer: Some(OperandOrder::Any), ..call },
            Self::Matrices => {
                Call { reducer: Some(OperandOrder::ByRank), element: ElementType::Other(12), ..call }
            }
        }
    }

    fn combine(self, left: &[u32], right: &mut [u32]) {
        assert!(left.len() == right.len() && left.len().is_multiple_of(self.width()));
        for (left, right) in left.chunks(self.width()).zip(right.chunks_mut(self.width())) {
            match self {
                Self::Sum => right[0] = left[0].wrapping_add(right[0]),
                Self::SumWithTrace => {
                    right[0] = (left[0] & !0xffff).wrapping_mul(3).wrapping_add(right[0]) & !0xffff
                        | left[0].wrapping_add(right[0]) & 0xffff
                }
                Self::Matrices => {
                    let times = |row: usize, column: usize| left[row].wrapping_mul(right[column]);
                    let product = [times(0, 0), times(0, 1).wrapping_add(times(1, 2)), times(2, 2)];
                    right.copy_from_slice(&product);
                }
            }
        }
    }

    /// The terms combined from left to right.
    fn fold(self, terms: &[Values]) -> Values {
        let step = |total: Values, mut term: Values| {
            self.combine(&total, &mut term);
            term
        };
        terms.iter().cloned().reduce(step).unwrap()
    }

    /// The part of each value that does not depend on the algorithm.
    fn certain(self, values: &[u32]) -> Values {
        values.iter().map(|&value| if self == Self::SumWithTrace { value & 0xffff } else { value }).collect()
    }
}

fn call(pattern: Pattern<'_>, rank: usize, size: usize, input_len: usize, output_len: usize) -> Call<'_> {
    Call::new(pattern, rank, size, ElementType::U32, [input_len * 4, output_len * 4])
}

fn signature(call: Call<'_>) -> Signature {
    call.plan(&MINIATURE).unwrap().signature()
}

/// One rank's arguments, and what its output buffer should hold afterwards.
#[derive(Clone, Default)]
struct Part {
    input: Values,
    output: Values,
    expected: Values,
    /// Whether anything may be in the output beyond `expected`.
    has_unspecified_end: bool,
    displacements: [Option<Vec<usize>>; 2],
    in_place: bool,
    /// The place and length of the input and of the output, if both are parts of `output`.
    shared: Option<[(usize, usize); 2]>,
}

impl Part {
    fn separate(input: Values, expected: Values) -> Self {
        Self { input, output: vec![UNTOUCHED; expected.len()], expected, ..Self::default() }
    }

    fn in_place(output: Values, expected: Values) -> Self {
        Self { output, expected, in_place: true, ..Self::default() }
    }

    /// The same call in place, with both buffers named.
    fn naming(self, input: (usize, usize), output: (usize, usize)) -> Self {
        Self { shared: Some([input, output]), ..self }
    }
}

/// Blocks in one buffer.
struct Arranged {
    values: Values,
    starts: Vec<usize>,
    has_displacements: bool,
}

impl Arranged {
    fn displacements(&self, width: usize) -> Option<Vec<usize>> {
        self.has_displacements.then(|| self.starts.iter().map(|start| start / width).collect())
    }

    /// The buffer with these blocks in it.
    fn holding<'a>(&self, blocks: impl IntoIterator<Item = (usize, &'a Values)>) -> Values {
        let mut values = vec![UNTOUCHED; self.values.len()];
        for (rank, block) in blocks {
            values[self.starts[rank]..][..block.len()].copy_from_slice(block);
        }
        values
    }
}

/// One group of ranks, with `len` elements per block.
struct Case {
    size: usize,
    len: usize,
    root: usize,
    hosts: Option<Hosts>,
    algebra: Algebra,
    rng: TestRng,
}

impl Case {
    /// Each size and length comes twice: with a host for each rank, and on one to four hosts at random.
    fn all() -> impl Iterator<Item = Self> {
        let lengths = |size| LENGTHS.into_iter().enumerate().map(move |(nth, len)| (size, nth, len));
        (1..=17).flat_map(lengths).flat_map(|(size, nth, len)| {
            let [apart, mut placed] = [(); 2].map(|()| Self::new(size, len, nth * 2 % size, Algebra::Sum));
            placed.hosts = Hosts::new((0..size).map(|_| placed.below(1 + (size + nth) % 4)));
            [apart, placed]
        })
    }

    fn reductions() -> impl Iterator<Item = Self> {
        let with = |case: Self| {
            Algebra::ALL.map(|algebra| Self {
                hosts: case.hosts.clone(),
                ..Self::new(case.size, case.len, case.root, algebra)
            })
        };
        Self::all().flat_map(with).filter(|case| case.algebra == Algebra::Sum || case.size <= 10)
    }

    fn new(size: usize, len: usize, root: usize, algebra: Algebra) -> Self {
        let seed = [size, len, root, algebra as usize].map(|number| (number as u64).to_le_bytes());
        Self {
            size,
            len,
            root,
            hosts: None,
            algebra,
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_flattened()),
        }
    }

    fn below(&mut self, bound: usize) -> usize {
        self.rng.next_u32() as usize % bound
    }

    /// The values are odd, so that long products of them do not come to zero.
    fn random(&mut self, counts: &[usize]) -> Vec<Values> {
        let width = self.algebra.width();
        counts.iter().map(|count| (0..count * width).map(|_| self.rng.next_u32() | 1).collect()).collect()
    }

    fn equal_blocks(&mut self) -> Vec<Values> {
        self.random(&vec![self.len; self.size])
    }

    fn counts_if(&mut self, are_uneven: bool) -> Vec<usize> {
        (0..self.size).map(|_| if are_uneven { self.below(self.len + 1) } else { self.len }).collect()
    }

    /// Lays blocks out in rank order, or half of the time that it may, in a random order with gaps.
    fn arrange(&mut self, blocks: &[Values], may_displace: bool) -> Arranged {
        let has_displacements = may_displace && self.below(2) == 0;
        let mut order: Vec<usize> = (0..blocks.len()).collect();
        if has_displacements {
            order.sort_by_cached_key(|_| self.rng.next_u32());
        }
        let (mut values, mut starts) = (Vec::new(), vec![0; blocks.len()]);
        for rank in order {
            starts[rank] = values.len();
            values.extend(&blocks[rank]);
            let gap = if has_displacements { self.below(3) * self.algebra.width() } else { 0 };
            values.resize(values.len() + gap, UNTOUCHED);
        }
        Arranged { values, starts, has_displacements }
    }

    /// One of the three ways to pass the buffers of a collective whose input and output have one length.
    fn elementwise(&mut self, input: &Values, expected: Values) -> Part {
        let whole = (0, input.len());
        match self.below(3) {
            0 => Part::separate(input.clone(), expected),
            1 => Part::in_place(input.clone(), expected),
            _ => Part::in_place(input.clone(), expected).naming(whole, whole),
        }
    }

    /// The part of a rank that gathers every block.
    fn gathering(&mut self, rank: usize, blocks: &[Values], may_displace: bool) -> Part {
        let all = self.arrange(blocks, may_displace);
        let in_place = Part::in_place(all.holding([(rank, &blocks[rank])]), all.values.clone());
        let part = match self.below(3) {
            0 => Part::separate(blocks[rank].clone(), all.values.clone()),
            1 => in_place,
            _ => in_place.naming((all.starts[rank], blocks[rank].len()), (0, all.values.len())),
        };
        Part { displacements: [None, all.displacements(1)], ..part }
    }

    fn check<'a>(&mut self, pattern: impl Fn(usize) -> Pattern<'a>, parts: &[Part]) -> Vec<Member> {
        let (mut members, mut signatures) = (Vec::new(), Vec::new());
        for (rank, part) in parts.iter().enumerate() {
            let [input_displacements, output_displacements] =
                part.displacements.each_ref().map(Option::as_deref);
            let [input, output] = part.shared.unwrap_or([(0, part.input.len()), (0, part.output.len())]);
            let call = self.algebra.apply_to(Call {
                input_displacements,
                output_displacements,
                hosts: self.hosts.as_ref(),
                in_place: part.in_place,
                input_offset: part.shared.map(|_| 4 * (input.0 as isize - output.0 as isize)),
                ..call(pattern(rank), rank, self.size, input.1, output.1)
            });
            signatures.push(signature(call));
            members.push(Member::new(call, self.algebra, part.input.clone(), part.output.clone()));
        }
        let context = format!("{} on {} ranks, with {:?}", signatures[0], self.size, self.algebra);
        assert!(signatures.iter().all(|signature| *signature == signatures[0]), "{context}");
        members.iter_mut().for_each(Member::start_steps);
        settle(&mut members, &mut self.rng);
        assert!(members.iter().all(Member::is_idle), "{context} is stuck");
        for (rank, (member, part)) in members.iter().zip(parts).enumerate() {
            let len = if part.has_unspecified_end { part.expected.len() } else { member.output().len() };
            let [output, expected] =
                [&member.output()[..len], &part.expected].map(|all| self.algebra.certain(all));
            assert_eq!(output, expected, "rank {rank} of {context}");
        }
        members
    }
}
