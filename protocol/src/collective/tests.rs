//! Runs every schedule on an executor in memory, and compares the result with a sequential one.
//!
//! The executor is as hostile as the rules allow: every send is synchronous, steps finish in random
//! order, and memory is read and written only at the moment that a step finishes.

mod executor;
mod refusals;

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
    algebra: Algebra,
    rng: TestRng,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        (1..=17).flat_map(|size| {
            LENGTHS
                .into_iter()
                .enumerate()
                .map(move |(nth, len)| Self::new(size, len, nth * 2 % size, Algebra::Sum))
        })
    }

    fn reductions() -> impl Iterator<Item = Self> {
        let with =
            |case: Self| Algebra::ALL.map(|algebra| Self::new(case.size, case.len, case.root, algebra));
        Self::all().flat_map(with).filter(|case| case.algebra == Algebra::Sum || case.size <= 10)
    }

    fn new(size: usize, len: usize, root: usize, algebra: Algebra) -> Self {
        let seed = [size, len, root, algebra as usize].map(|number| (number as u64).to_le_bytes());
        Self { size, len, root, algebra, rng: TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_flattened()) }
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

#[test]
fn nobody_leaves_a_barrier_before_everybody_has_entered() {
    for mut case in Case::all() {
        let (size, late) = (case.size, case.root);
        let member =
            |rank| Member::new(call(Pattern::Barrier, rank, size, 0, 0), Algebra::Sum, vec![], vec![]);
        let mut members: Vec<Member> = (0..size).map(member).collect();
        (0..size).filter(|&rank| rank != late).for_each(|rank| members[rank].start_steps());
        settle(&mut members, &mut case.rng);
        assert!((0..size).all(|rank| rank == late || !members[rank].is_idle()));
        members[late].start_steps();
        settle(&mut members, &mut case.rng);
        assert!(members.iter().all(Member::is_idle));
    }
}

#[test]
fn broadcast_gives_everybody_the_data_of_the_root() {
    for mut case in Case::all() {
        let (root, data) = (case.root, case.equal_blocks());
        let parts: Vec<_> = data.iter().map(|own| Part::in_place(own.clone(), data[root].clone())).collect();
        case.check(|_| Pattern::Broadcast { root }, &parts);
    }
}

#[test]
fn data_that_is_only_moved_has_the_same_messages_as_bytes_or_as_records() {
    let (size, len) = (5, 12 * 67);
    let patterns = [
        (Pattern::Broadcast { root: 1 }, [0, len]),
        (Pattern::Gather { root: 2 }, [len, size * len]),
        (Pattern::Scatter { root: 2 }, [size * len, len]),
        (Pattern::Allgather, [len, size * len]),
        (Pattern::Alltoall, [size * len; 2]),
    ];
    for (pattern, lengths) in patterns {
        let [bytes, records] = [ElementType::U8, ElementType::Other(12)]
            .map(|element| Call::new(pattern, 2, size, element, lengths).plan(&MINIATURE).unwrap());
        assert_eq!((bytes.signature(), bytes.steps), (records.signature(), records.steps));
    }
}

#[test]
fn reduce_changes_only_the_data_of_the_root() {
    for mut case in Case::reductions() {
        let data = case.equal_blocks();
        let total = case.algebra.fold(&data);
        let roots = if case.algebra == Algebra::Matrices { 0..case.size } else { case.root..case.root + 1 };
        for root in roots {
            let part = |(rank, own): (usize, &Values)| match case.below(3) {
                _ if rank == root => case.elementwise(own, total.clone()),
                0 => Part::separate(own.clone(), Vec::new()),
                1 => Part::separate(own.clone(), vec![UNTOUCHED; own.len()]),
                _ => Part::in_place(own.clone(), own.clone()),
            };
            let parts: Vec<_> = data.iter().enumerate().map(part).collect();
            case.check(|_| Pattern::Reduce { root, op: SUM }, &parts);
        }
    }
}

#[test]
fn allreduce_gives_everybody_the_total_with_the_same_bits() {
    for mut case in Case::reductions() {
        for len in [case.len, case.len * 4 + 3] {
            let data = case.random(&vec![len; case.size]);
            let total = case.algebra.fold(&data);
            let parts: Vec<_> = data.iter().map(|own| case.elementwise(own, total.clone())).collect();
            let members = case.check(|_| Pattern::Allreduce { op: SUM }, &parts);
            assert!(members.iter().all(|member| member.output() == members[0].output()));
        }
    }
}

#[test]
fn scans_combine_the_ranks_up_to_each() {
    for mut case in Case::reductions() {
        let data = case.equal_blocks();
        let totals: Vec<_> = (1..=case.size).map(|count| case.algebra.fold(&data[..count])).collect();
        let parts: Vec<_> =
            data.iter().zip(&totals).map(|(own, total)| case.elementwise(own, total.clone())).collect();
        case.check(|_| Pattern::Scan { op: SUM }, &parts);

        let mut first = case.elementwise(&data[0], data[0].clone());
        first.expected = first.output.clone();
        let others = data[1..].iter().zip(&totals).map(|(own, total)| case.elementwise(own, total.clone()));
        let parts: Vec<_> = [first].into_iter().chain(others).collect();
        case.check(|_| Pattern::Exscan { op: SUM }, &parts);
    }
}

#[test]
fn reduce_scatter_gives_each_rank_its_block_of_the_total() {
    for (mut case, has_counts) in
        [false, true].into_iter().flat_map(|has| Case::reductions().map(move |case| (case, has)))
    {
        let counts = &case.counts_if(has_counts)[..];
        let rows: Vec<_> = (0..case.size).map(|_| case.random(counts)).collect();
        let part = |(rank, column): (usize, Vec<Values>)| {
            let (total, form) = (case.algebra.fold(&column), case.below(3));
            let all = case.arrange(&rows[rank], has_counts && form == 0);
            let own = (all.starts[rank], total.len());
            match form {
                0 => Part {
                    displacements: [all.displacements(case.algebra.width()), None],
                    ..Part::separate(all.values, total)
                },
                1 => Part { has_unspecified_end: true, ..Part::in_place(all.values, total) },
                _ => {
                    let blocks = rows[rank].iter().enumerate().chain([(rank, &total)]);
                    Part::in_place(all.values.clone(), all.holding(blocks)).naming((0, all.values.len()), own)
                }
            }
        };
        let parts: Vec<_> = transpose(&rows).into_iter().enumerate().map(part).collect();
        let pattern = if has_counts {
            Pattern::ReduceScatterv { op: SUM, counts }
        } else {
            Pattern::ReduceScatter { op: SUM }
        };
        case.check(|_| pattern, &parts);
    }
}

/// Each case once with equal blocks, and then with counts.
fn cases_with_and_without_counts() -> impl Iterator<Item = (Case, bool)> {
    [false, true].into_iter().flat_map(|has_counts| Case::all().map(move |case| (case, has_counts)))
}

#[test]
fn gather_and_allgather_put_each_block_in_its_place() {
    for (mut case, has_counts) in cases_with_and_without_counts() {
        let (root, counts) = (case.root, &case.counts_if(has_counts)[..]);
        let blocks = case.random(counts);
        let mut parts: Vec<_> =
            (0..case.size).map(|rank| case.gathering(rank, &blocks, has_counts)).collect();
        case.check(|_| if has_counts { Pattern::Allgatherv { counts } } else { Pattern::Allgather }, &parts);

        for rank in (0..case.size).filter(|&rank| rank != root) {
            parts[rank] = Part::separate(blocks[rank].clone(), Vec::new());
        }
        let gatherv = |rank| Pattern::Gatherv { root, counts: if rank == root { counts } else { &[] } };
        case.check(|rank| if has_counts { gatherv(rank) } else { Pattern::Gather { root } }, &parts);
    }
}

#[test]
fn scatter_gives_each_rank_its_block() {
    for (mut case, has_counts) in cases_with_and_without_counts() {
        let (root, counts) = (case.root, &case.counts_if(has_counts)[..]);
        let blocks = case.random(counts);
        let all = case.arrange(&blocks, has_counts);
        let mut parts: Vec<_> =
            blocks.iter().map(|block| Part::separate(Vec::new(), block.clone())).collect();
        let (whole, own) = ((0, all.values.len()), (all.starts[root], counts[root]));
        parts[root] = match case.below(3) {
            0 => Part::separate(all.values.clone(), blocks[root].clone()),
            1 => Part { input: all.values.clone(), in_place: true, ..Part::default() },
            _ => Part::in_place(all.values.clone(), all.values.clone()).naming(whole, own),
        };
        parts[root].displacements[0] = all.displacements(1);
        let scatterv = |rank| Pattern::Scatterv { root, counts: if rank == root { counts } else { &[] } };
        case.check(|rank| if has_counts { scatterv(rank) } else { Pattern::Scatter { root } }, &parts);
    }
}

fn transpose<T: Clone>(rows: &[Vec<T>]) -> Vec<Vec<T>> {
    (0..rows.len()).map(|column| rows.iter().map(|row| row[column].clone()).collect()).collect()
}

#[test]
fn alltoall_transposes_the_blocks() {
    for (mut case, has_counts) in cases_with_and_without_counts() {
        // Only a rank that sends as much to each other as it receives from it can work in place.
        let is_symmetric = !has_counts || case.below(2) == 0;
        let mut sent: Vec<_> = (0..case.size).map(|_| case.counts_if(has_counts)).collect();
        if is_symmetric {
            let count = |one: usize, other: usize| sent[one.min(other)][one.max(other)];
            sent = (0..case.size).map(|from| (0..case.size).map(|to| count(from, to)).collect()).collect();
        }
        let (received, rows) =
            (transpose(&sent), sent.iter().map(|counts| case.random(counts)).collect::<Vec<_>>());
        let part = |(row, column): (&Vec<Values>, Vec<Values>)| {
            let [input, output] = [row, &column].map(|blocks| case.arrange(blocks, has_counts));
            let displacements = [input.displacements(1), output.displacements(1)];
            if is_symmetric && case.below(2) == 0 {
                let part = Part::in_place(output.holding(row.iter().enumerate()), output.values.clone());
                return Part { displacements: [None, output.displacements(1)], ..part };
            }
            Part { displacements, ..Part::separate(input.values, output.values) }
        };
        let parts: Vec<_> = rows.iter().zip(transpose(&rows)).map(part).collect();
        let alltoallv =
            |rank: usize| Pattern::Alltoallv { input_counts: &sent[rank], output_counts: &received[rank] };
        case.check(|rank| if has_counts { alltoallv(rank) } else { Pattern::Alltoall }, &parts);
    }
}

#[test]
fn the_blocks_of_an_input_may_lie_in_the_gaps_of_the_output() {
    let part = |rank: u32| Part {
        output: vec![UNTOUCHED, 10 * rank, UNTOUCHED, 10 * rank + 1],
        expected: vec![rank, 10 * rank, 10 + rank, 10 * rank + 1],
        displacements: [Some(vec![0, 2]), Some(vec![0, 2])],
        shared: Some([(1, 3), (0, 3)]),
        ..Part::default()
    };
    let pattern = Pattern::Alltoallv { input_counts: &[1, 1], output_counts: &[1, 1] };
    Case::new(2, 1, 0, Algebra::Sum).check(|_| pattern, &[part(0), part(1)]);
}

#[test]
fn more_ranks_than_the_window_do_not_deadlock() {
    let (mut case, ones) = (Case::new(70, 5, 0, Algebra::Sum), vec![1; 350]);
    case.check(|_| Pattern::Alltoall, &vec![Part::separate(ones.clone(), ones.clone()); 70]);
    case.check(|_| Pattern::Alltoall, &vec![Part::in_place(ones.clone(), ones.clone()); 70]);
    case.check(|_| Pattern::Allgather, &vec![Part::separate(vec![1; 5], ones); 70]);
}

#[test]
fn large_forms_send_no_more_bytes_than_they_must() {
    let most_sent = |pattern| {
        let parts = vec![Part::in_place(vec![0; 800], vec![0; 800]); 8];
        let members = Case::new(8, 0, 0, Algebra::Sum).check(|_| pattern, &parts);
        members.iter().map(Member::sent_bytes).max().unwrap()
    };
    assert_eq!(most_sent(Pattern::Broadcast { root: 3 }), 3200);
    assert_eq!(most_sent(Pattern::Reduce { root: 3, op: SUM }), 3200);
    assert_eq!(most_sent(Pattern::Scan { op: SUM }), 3200);
    assert_eq!(most_sent(Pattern::Allreduce { op: SUM }), 2 * 3200 * 7 / 8);
}

#[test]
fn a_reducer_is_given_whole_elements_however_long() {
    for element_bytes in [12, 300_001, 3 << 20] {
        let len = (7 << 20) / element_bytes * element_bytes;
        let call =
            Call::new(Pattern::Allreduce { op: SUM }, 0, 2, ElementType::Other(element_bytes), [0, len]);
        let schedule = Call { reducer: Some(OperandOrder::ByRank), ..call }.plan(&Tuning::default()).unwrap();
        let mut combined_bytes = 0;
        for step in schedule.steps {
            if let Step::Combine { source, target } = step {
                assert!(
                    [source.start, target.start, source.len].iter().all(|bytes| bytes % element_bytes == 0)
                );
                combined_bytes += source.len;
            }
        }
        assert_eq!(combined_bytes, len);
    }
}

#[test]
fn scratch_memory_is_bounded_whatever_the_data() {
    let (op, root) = (Op::Sum, 0);
    for size in [2, 3, 8, 17, 100, 1000] {
        for len in (0..28).step_by(3).map(|bit| 1 << bit).filter(|len| len * size < 1 << 32) {
            let calls = [
                (Pattern::Reduce { root, op }, 0, len),
                (Pattern::Allreduce { op }, 0, len),
                (Pattern::ReduceScatter { op }, len * size, len),
                (Pattern::Scan { op }, len, len),
                (Pattern::Exscan { op }, len, len),
                (Pattern::Gather { root }, len, len * size),
                (Pattern::Scatter { root }, len * size, len),
                (Pattern::Allgather, len, len * size),
                (Pattern::Alltoall, len * size, len * size),
            ];
            for (pattern, input_len, output_len) in calls {
                let rank = usize::from(matches!(pattern, Pattern::Exscan { .. }));
                for reducer in [None, pattern.op().map(|_| OperandOrder::ByRank)] {
                    let call = Call { reducer, ..call(pattern, rank, size, input_len, output_len) };
                    assert!(call.plan(&Tuning::default()).unwrap().scratch_bytes() <= 10 << 20, "{call:?}");
                }
            }
        }
    }
}

#[test]
fn signatures_tell_calls_apart_and_read_well() {
    let reduce = call(Pattern::Reduce { root: 2, op: Op::Max }, 0, 4, 0, 12);
    assert_eq!(signature(reduce).to_string(), "reduce(12 x u32, max, root 2)");
    assert_eq!(
        signature(Algebra::Matrices.apply_to(reduce)).to_string(),
        "reduce(4 x 12-byte records, a reducer in rank order, root 2)"
    );
    let calls = [
        reduce,
        Call { pattern: Pattern::Allreduce { op: Op::Max }, ..reduce },
        Call { pattern: Pattern::Scan { op: Op::Max }, ..reduce },
        Call { pattern: Pattern::Exscan { op: Op::Max }, ..reduce },
        Call { pattern: Pattern::Reduce { root: 1, op: Op::Max }, ..reduce },
        Call { pattern: Pattern::Reduce { root: 2, op: Op::Min }, ..reduce },
        Call { element: ElementType::F32, ..reduce },
        Call { element: ElementType::F16, ..reduce },
        Call { element: ElementType::BF16, ..reduce },
        Call { output_bytes: 44, ..reduce },
        Call { reducer: Some(OperandOrder::Any), ..reduce },
        Call { reducer: Some(OperandOrder::ByRank), ..reduce },
        Algebra::Matrices.apply_to(reduce),
        call(Pattern::Allgatherv { counts: &[1, 2, 3] }, 0, 3, 1, 6),
        call(Pattern::Allgatherv { counts: &[1, 3, 2] }, 0, 3, 1, 6),
        call(Pattern::ReduceScatterv { op: SUM, counts: &[1, 2, 3] }, 0, 3, 6, 1),
        call(Pattern::ReduceScatterv { op: SUM, counts: &[1, 3, 2] }, 0, 3, 6, 1),
    ];
    let signatures: std::collections::HashSet<u128> = calls.iter().map(|&call| signature(call).0).collect();
    assert_eq!(signatures.len(), calls.len());
}

#[test]
fn a_saved_call_matches_only_an_equal_one() {
    let alltoallv =
        |input_counts, output_counts| call(Pattern::Alltoallv { input_counts, output_counts }, 0, 2, 3, 3);
    let plain = alltoallv(&[1, 2], &[1, 2]);
    let calls = [
        plain,
        alltoallv(&[2, 1], &[1, 2]),
        alltoallv(&[1, 2], &[2, 1]),
        Call { rank: 1, ..plain },
        Call { in_place: true, ..plain },
        Call { input_offset: Some(4), ..plain },
        Call { reducer: Some(OperandOrder::Any), ..plain },
        Call { input_displacements: Some(&[]), ..plain },
        Call { input_displacements: Some(&[2, 0]), ..plain },
        Call { output_displacements: Some(&[2, 0]), ..plain },
        Call { output_displacements: Some(&[0, 1]), ..plain },
    ];
    for saved in &calls {
        assert!(calls.iter().all(|call| SavedCall::new(saved).matches(call) == (call == saved)));
    }
}

proptest! {
    #[test]
    fn any_bits_can_be_shown_as_a_signature(bits: u128) {
        prop_assert!(!Signature(bits).to_string().is_empty());
    }
}
