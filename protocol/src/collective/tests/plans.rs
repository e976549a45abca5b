//! What a schedule costs, and how calls are told apart.

use super::*;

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
fn large_forms_leave_a_host_no_more_often_for_its_having_many_ranks() {
    const LEN: usize = 3888;
    let most_leaving = |pattern: Pattern<'_>, host_of: &[usize]| {
        let (size, hosts) = (host_of.len(), Hosts::new(host_of));
        let [input_len, output_len] = match pattern {
            Pattern::Allgather => [LEN / size, LEN],
            Pattern::ReduceScatter { .. } => [LEN, LEN / size],
            _ => [0, LEN],
        };
        let mut leaving_bytes = [0; 3];
        for rank in 0..size {
            let call = Call { hosts: hosts.as_ref(), ..call(pattern, rank, size, input_len, output_len) };
            for step in call.plan(&MINIATURE).unwrap().steps {
                match step {
                    Step::Send { to, span } if host_of[to] != host_of[rank] => {
                        leaving_bytes[host_of[rank]] += span.len
                    }
                    _ => {}
                }
            }
        }
        leaving_bytes.into_iter().max().unwrap()
    };
    for host_of in [
        [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2],
        [0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2],
        [2, 1, 1, 0, 1, 1, 2, 1, 1, 1, 2, 1],
    ] {
        for pattern in [
            Pattern::Allreduce { op: SUM },
            Pattern::Broadcast { root: 2 },
            Pattern::Reduce { root: 2, op: SUM },
        ] {
            assert_eq!(most_leaving(pattern, &host_of), most_leaving(pattern, &[0, 1, 2]), "{pattern:?}");
        }
        for pattern in [Pattern::Allgather, Pattern::ReduceScatter { op: SUM }] {
            assert_eq!(most_leaving(pattern, &host_of), 4 * LEN * 11 / 12, "{pattern:?}");
        }
    }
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
    for (size, per_host) in
        [(2, 1), (3, 1), (8, 1), (8, 4), (17, 1), (100, 1), (100, 25), (1000, 1), (1000, 20)]
    {
        let hosts = Hosts::new((0..size).map(|rank| rank / per_host));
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
                    let call = Call {
                        reducer,
                        hosts: hosts.as_ref(),
                        ..call(pattern, rank, size, input_len, output_len)
                    };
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
    let (plain, one_host) = (alltoallv(&[1, 2], &[1, 2]), Hosts::new([0, 0]));
    let calls = [
        plain,
        alltoallv(&[2, 1], &[1, 2]),
        alltoallv(&[1, 2], &[2, 1]),
        Call { rank: 1, ..plain },
        Call { hosts: one_host.as_ref(), ..plain },
        Call { in_place: true, ..plain },
        Call { input_offset: Some(4), ..plain },
        Call { reducer: Some(OperandOrder::Any), ..plain },
        Call { input_displacements: Some(&[]), ..plain },
        Call { input_displacements: Some(&[2, 0]), ..plain },
        Call { output_displacements: Some(&[2, 0]), ..plain },
        Call { output_displacements: Some(&[0, 1]), ..plain },
    ];
    for saved in &calls {
        assert!(
            calls
                .iter()
                .all(|call| SavedCall::find([&SavedCall::new(saved)], call).is_some() == (call == saved))
        );
    }
}

proptest! {
    #[test]
    fn any_bits_can_be_shown_as_a_signature(bits: u128) {
        prop_assert!(!Signature(bits).to_string().is_empty());
    }
}
