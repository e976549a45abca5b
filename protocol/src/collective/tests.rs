//! Runs every schedule on an executor in memory, and compares the result with a sequential one.
//!
//! The executor is as hostile as the rules allow: every send is synchronous, steps finish in random
//! order, and memory is read and written only at the moment that a step finishes.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

/// Thresholds so low that a few hundred bytes reach every algorithm.
const MINIATURE: Tuning = Tuning { tiny_bytes: 16, small_bytes: 48, segment_bytes: 96, few_ranks: 3 };
const LENGTHS: [usize; 9] = [0, 1, 2, 5, 13, 24, 25, 67, 411];

type Values = Vec<u32>;

struct Member {
    cursor: Cursor,
    memory: [Values; 3],
    running: VecDeque<(StepId, Step)>,
    sent_bytes: usize,
}

impl Member {
    fn new(call: Call<'_>, tuning: &Tuning, input: Values, output: Values) -> Self {
        let schedule = call.plan(tuning).unwrap();
        let scratch = vec![0xdead_beef; schedule.scratch_bytes() / 4];
        let (cursor, running) = (Cursor::new(schedule), VecDeque::new());
        Self { cursor, memory: [input, output, scratch], running, sent_bytes: 0 }
    }

    fn values(&mut self, span: Span) -> &mut [u32] {
        assert!(span.start.is_multiple_of(4) && span.len.is_multiple_of(4), "{span:?} splits an element");
        &mut self.memory[span.region as usize][span.start / 4..][..span.len / 4]
    }

    fn finish(&mut self, place: usize) {
        let (id, _) = self.running.remove(place).unwrap();
        self.cursor.handle_finished(id);
        self.start_steps();
    }

    fn start_steps(&mut self) {
        self.running.extend(std::iter::from_fn(|| self.cursor.poll_step()));
    }
}

/// Finishes one running step of `rank`, if it can finish now.
fn try_step(members: &mut [Member], rank: usize, place: usize) -> bool {
    let first =
        |member: &Member, wanted: &dyn Fn(&Step) -> bool| member.running.iter().position(|s| wanted(&s.1));
    match members[rank].running[place].1 {
        Step::Send { to, span } => {
            let oldest = first(&members[rank], &|step| matches!(*step, Step::Send { to: t, .. } if t == to));
            let receive =
                first(&members[to], &|step| matches!(*step, Step::Receive { from, .. } if from == rank));
            let Some(receive) = receive.filter(|_| oldest == Some(place)) else { return false };
            let Step::Receive { span: target, .. } = members[to].running[receive].1 else { unreachable!() };
            let payload = members[rank].values(span).to_vec();
            members[to].values(target).copy_from_slice(&payload);
            members[to].finish(receive);
            members[rank].sent_bytes += span.len;
        }
        Step::Copy { source, target } => {
            let source = members[rank].values(source).to_vec();
            members[rank].values(target).copy_from_slice(&source);
        }
        Step::Combine { source, target } => {
            let source = members[rank].values(source).to_vec();
            add(members[rank].values(target), &source);
        }
        Step::Receive { .. } | Step::AwaitReceives => return false,
    }
    members[rank].finish(place);
    true
}

/// Runs until nothing can finish.
fn settle(members: &mut [Member], rng: &mut TestRng) {
    let mut progressed = true;
    while std::mem::take(&mut progressed) {
        let first = rng.next_u32() as usize;
        for rank in (0..members.len()).map(|nth| (first + nth) % members.len()).collect::<Vec<_>>() {
            let (count, offset) = (members[rank].running.len(), rng.next_u32() as usize);
            progressed |= (0..count).any(|nth| try_step(members, rank, (offset + nth) % count));
        }
    }
}

fn add(total: &mut [u32], term: &[u32]) {
    total.iter_mut().zip(term).for_each(|(total, term)| *total = total.wrapping_add(*term));
}

fn sum(terms: &[Values]) -> Values {
    let mut total = vec![0; terms[0].len()];
    terms.iter().for_each(|term| add(&mut total, term));
    total
}

fn call(pattern: Pattern<'_>, rank: usize, size: usize, input_len: usize, output_len: usize) -> Call<'_> {
    Call {
        pattern,
        rank,
        size,
        element: ElementType::U32,
        input_bytes: input_len * 4,
        output_bytes: output_len * 4,
    }
}

/// One group of ranks, with `len` elements per block.
struct Case {
    size: usize,
    len: usize,
    root: usize,
    rng: TestRng,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        (1..=17).flat_map(|size| {
            LENGTHS.into_iter().enumerate().map(move |(nth, len)| {
                let seed = [(size * LENGTHS.len() + nth) as u8; 32];
                Self { size, len, root: nth * 2 % size, rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed) }
            })
        })
    }

    fn random(&mut self, lengths: impl IntoIterator<Item = usize>) -> Vec<Values> {
        lengths.into_iter().map(|len| (0..len).map(|_| self.rng.next_u32()).collect()).collect()
    }

    fn equal_blocks(&mut self) -> Vec<Values> {
        self.random(vec![self.len; self.size])
    }

    fn counts(&mut self) -> Vec<usize> {
        (0..self.size).map(|_| self.rng.next_u32() as usize % (self.len + 1)).collect()
    }

    fn only_at_root(&self, values: &Values) -> Vec<Values> {
        (0..self.size).map(|rank| if rank == self.root { values.clone() } else { Vec::new() }).collect()
    }

    fn run<'a>(
        &mut self,
        pattern: impl Fn(usize) -> Pattern<'a>,
        buffers: Vec<(Values, Values)>,
    ) -> Vec<Member> {
        let (mut members, mut signatures) = (Vec::new(), Vec::new());
        for (rank, (input, output)) in buffers.into_iter().enumerate() {
            let call = call(pattern(rank), rank, self.size, input.len(), output.len());
            signatures.push(call.signature());
            members.push(Member::new(call, &MINIATURE, input, output));
        }
        let context = format!("{} on {} ranks", signatures[0], self.size);
        assert!(signatures.iter().all(|signature| *signature == signatures[0]), "{context}");
        members.iter_mut().for_each(Member::start_steps);
        settle(&mut members, &mut self.rng);
        assert!(members.iter().all(|member| member.cursor.is_idle()), "{context} is stuck");
        members
    }

    fn check<'a>(&mut self, pattern: impl Fn(usize) -> Pattern<'a>, inputs: &[Values], expected: &[Values]) {
        let buffers =
            inputs.iter().zip(expected).map(|(input, output)| (input.clone(), vec![7; output.len()]));
        let members = self.run(pattern, buffers.collect());
        self.compare(&members, expected);
    }

    fn check_in_place(&mut self, pattern: Pattern<'_>, data: &[Values], expected: &[Values]) {
        let members = self.run(|_| pattern, data.iter().map(|data| (Vec::new(), data.clone())).collect());
        self.compare(&members, expected);
    }

    fn compare(&self, members: &[Member], expected: &[Values]) {
        for (rank, member) in members.iter().enumerate() {
            let Self { size, len, root, .. } = self;
            assert_eq!(member.memory[1], expected[rank], "rank {rank} of {size}, length {len}, root {root}");
        }
    }
}

#[test]
fn nobody_leaves_a_barrier_before_everybody_has_entered() {
    for mut case in Case::all() {
        let (size, late) = (case.size, case.root);
        let member = |rank| Member::new(call(Pattern::Barrier, rank, size, 0, 0), &MINIATURE, vec![], vec![]);
        let mut members: Vec<Member> = (0..size).map(member).collect();
        (0..size).filter(|&rank| rank != late).for_each(|rank| members[rank].start_steps());
        settle(&mut members, &mut case.rng);
        assert!((0..size).all(|rank| rank == late || !members[rank].cursor.is_idle()));
        members[late].start_steps();
        settle(&mut members, &mut case.rng);
        assert!(members.iter().all(|member| member.cursor.is_idle()));
    }
}

#[test]
fn broadcast_gives_everybody_the_data_of_the_root() {
    for mut case in Case::all() {
        let (root, data) = (case.root, case.equal_blocks());
        case.check_in_place(Pattern::Broadcast { root }, &data, &vec![data[root].clone(); case.size]);
    }
}

#[test]
fn reduce_changes_only_the_data_of_the_root() {
    for mut case in Case::all() {
        let (root, data) = (case.root, case.equal_blocks());
        let mut expected = data.clone();
        expected[root] = sum(&data);
        case.check_in_place(Pattern::Reduce { root, op: Op::Sum }, &data, &expected);
    }
}

#[test]
fn allreduce_gives_everybody_the_total() {
    for mut case in Case::all() {
        for len in [case.len, case.len * 4 + 3] {
            let data = case.random(vec![len; case.size]);
            case.check_in_place(Pattern::Allreduce { op: Op::Sum }, &data, &vec![sum(&data); case.size]);
        }
    }
}

#[test]
fn reduce_scatter_gives_each_rank_its_block_of_the_total() {
    for mut case in Case::all() {
        let (size, len) = (case.size, case.len);
        let inputs = case.random(vec![size * len; size]);
        let total = sum(&inputs);
        let expected: Vec<Values> = (0..size).map(|rank| total[rank * len..][..len].to_vec()).collect();
        case.check(|_| Pattern::ReduceScatter { op: Op::Sum }, &inputs, &expected);
    }
}

#[test]
fn gather_scatter_and_allgather_keep_blocks_in_rank_order() {
    for mut case in Case::all() {
        let (root, blocks) = (case.root, case.equal_blocks());
        let (at_root, everywhere) = (case.only_at_root(&blocks.concat()), vec![blocks.concat(); case.size]);
        case.check(|_| Pattern::Gather { root }, &blocks, &at_root);
        case.check(|_| Pattern::Scatter { root }, &at_root, &blocks);
        case.check(|_| Pattern::Allgather, &blocks, &everywhere);
    }
}

#[test]
fn blocks_may_differ_in_length() {
    for mut case in Case::all() {
        let (root, counts) = (case.root, &case.counts()[..]);
        let blocks = case.random(counts.iter().copied());
        let (at_root, everywhere) = (case.only_at_root(&blocks.concat()), vec![blocks.concat(); case.size]);
        let known = |rank| if rank == root { counts } else { &[] };
        case.check(|rank| Pattern::Gatherv { root, counts: known(rank) }, &blocks, &at_root);
        case.check(|rank| Pattern::Scatterv { root, counts: known(rank) }, &at_root, &blocks);
        case.check(|_| Pattern::Allgatherv { counts }, &blocks, &everywhere);
    }
}

#[test]
fn alltoall_transposes_the_blocks() {
    fn transpose<T: Clone>(rows: &[Vec<T>]) -> Vec<Vec<T>> {
        (0..rows.len()).map(|column| rows.iter().map(|row| row[column].clone()).collect()).collect()
    }
    let joined = |rows: &[Vec<Values>]| rows.iter().map(|row| row.concat()).collect::<Vec<_>>();
    for mut case in Case::all() {
        let blocks: Vec<_> = (0..case.size).map(|_| case.equal_blocks()).collect();
        case.check(|_| Pattern::Alltoall, &joined(&blocks), &joined(&transpose(&blocks)));

        let sent: Vec<_> = (0..case.size).map(|_| case.counts()).collect();
        let received = transpose(&sent);
        let blocks: Vec<_> = sent.iter().map(|counts| case.random(counts.iter().copied())).collect();
        let pattern =
            |rank: usize| Pattern::Alltoallv { input_counts: &sent[rank], output_counts: &received[rank] };
        case.check(pattern, &joined(&blocks), &joined(&transpose(&blocks)));
    }
}

#[test]
fn more_ranks_than_the_window_do_not_deadlock() {
    let mut case = Case { size: 70, len: 5, ..Case::all().next().unwrap() };
    let inputs = vec![vec![1; 350]; 70];
    case.check(|_| Pattern::Alltoall, &inputs, &inputs);
    case.check(|_| Pattern::Allgather, &vec![vec![1; 5]; 70], &inputs);
}

#[test]
fn large_forms_send_no_more_bytes_than_they_must() {
    let mut case = Case { size: 8, ..Case::all().next().unwrap() };
    let mut most_sent = |pattern| {
        let members = case.run(|_| pattern, vec![(Vec::new(), vec![1; 800]); 8]);
        members.iter().map(|member| member.sent_bytes).max().unwrap()
    };
    assert_eq!(most_sent(Pattern::Broadcast { root: 3 }), 3200);
    assert_eq!(most_sent(Pattern::Reduce { root: 3, op: Op::Sum }), 3200);
    assert_eq!(most_sent(Pattern::Allreduce { op: Op::Sum }), 2 * 3200 * 7 / 8);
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
                (Pattern::Gather { root }, len, len * size),
                (Pattern::Scatter { root }, len * size, len),
                (Pattern::Allgather, len, len * size),
                (Pattern::Alltoall, len * size, len * size),
            ];
            for (pattern, input_len, output_len) in calls {
                let schedule =
                    call(pattern, 0, size, input_len, output_len).plan(&Tuning::default()).unwrap();
                assert!(schedule.scratch_bytes() <= 10 << 20, "{pattern:?}, {size} ranks, length {len}");
            }
        }
    }
}

#[test]
fn bad_arguments_are_explained() {
    let complaint = |call: Call<'_>| call.plan(&Tuning::default()).unwrap_err().to_string();
    assert_eq!(
        complaint(call(Pattern::Broadcast { root: 4 }, 0, 4, 0, 1)),
        "root 4 is not one of the communicator's ranks, 0 to 3"
    );
    assert_eq!(
        complaint(call(Pattern::Gather { root: 0 }, 0, 4, 2, 7)),
        "the output holds 7 elements, but the input's length times the number of ranks is 8"
    );
    assert_eq!(
        complaint(call(Pattern::Allgatherv { counts: &[1] }, 1, 2, 1, 2)),
        "1 counts were given for 2 ranks"
    );
    assert_eq!(
        complaint(call(Pattern::Allgatherv { counts: &[usize::MAX, 3] }, 1, 2, 3, 2)),
        "the output holds 2 elements, but the sum of the counts is 18446744073709551618"
    );
    assert_eq!(
        complaint(call(Pattern::Alltoall, 0, 3, 4, 4)),
        "the input holds 16 bytes, which is not a multiple of 3 x u32"
    );
    let xor = call(Pattern::Allreduce { op: Op::BitXor }, 0, 2, 0, 1);
    assert_eq!(complaint(Call { element: ElementType::F32, ..xor }), "bitwise xor is not defined on f32");
}

#[test]
fn signatures_tell_calls_apart_and_read_well() {
    let reduce = call(Pattern::Reduce { root: 2, op: Op::Max }, 0, 4, 0, 10);
    assert_eq!(reduce.signature().to_string(), "reduce(10 x u32, max, root 2)");
    let others = [
        Call { pattern: Pattern::Allreduce { op: Op::Max }, ..reduce },
        Call { pattern: Pattern::Reduce { root: 1, op: Op::Max }, ..reduce },
        Call { pattern: Pattern::Reduce { root: 2, op: Op::Min }, ..reduce },
        Call { element: ElementType::F32, ..reduce },
        Call { output_bytes: 44, ..reduce },
    ];
    assert!(others.iter().all(|other| other.signature() != reduce.signature()));
    let allgatherv = |counts| call(Pattern::Allgatherv { counts }, 0, 3, 1, 6).signature();
    assert_ne!(allgatherv(&[1, 2, 3]), allgatherv(&[1, 3, 2]));
}

proptest! {
    #[test]
    fn any_bits_can_be_shown_as_a_signature(bits: u128) {
        prop_assert!(!Signature(bits).to_string().is_empty());
    }
}
