//! Every algorithm gives the right values.

use super::*;

#[test]
fn nobody_leaves_a_barrier_before_everybody_has_entered() {
    for mut case in Case::all() {
        let (size, late) = (case.size, case.root);
        let barrier = |rank| Call { hosts: case.hosts.as_ref(), ..call(Pattern::Barrier, rank, size, 0, 0) };
        let member = |rank| Member::new(barrier(rank), Algebra::Sum, vec![], vec![]);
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
