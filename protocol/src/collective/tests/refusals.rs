//! Arguments that are refused, and what the error says.

use super::*;

fn complaint(call: Call<'_>) -> String {
    call.plan(&Tuning::default()).unwrap_err().to_string()
}

#[test]
fn bad_arguments_are_explained() {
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
fn a_block_out_of_range_or_on_top_of_another_is_refused() {
    let allgatherv = call(Pattern::Allgatherv { counts: &[2, 0, 3] }, 0, 3, 2, 6);
    let placed = |displacements| Call { output_displacements: Some(displacements), ..allgatherv };
    assert!(placed(&[4, usize::MAX, 0]).plan(&MINIATURE).is_ok());
    assert_eq!(
        complaint(placed(&[0, 0, 4])),
        "the block of rank 2 is elements 4..7 of the output, which holds only 6"
    );
    assert!(complaint(placed(&[usize::MAX, 0, 0])).contains("..18446744073709551617 of the output"));
    assert_eq!(complaint(placed(&[2, 0, 0])), "the blocks of ranks 2 and 0 overlap in the output");
    assert_eq!(complaint(placed(&[0, 2])), "2 displacements were given for 3 ranks");
    assert_eq!(
        complaint(Call { input_displacements: Some(&[0; 3]), ..allgatherv }),
        "displacements were given for the input, but this call takes none there"
    );
    let scatterv = call(Pattern::Scatterv { root: 0, counts: &[2, 2] }, 0, 2, 2, 2);
    assert!(Call { input_displacements: Some(&[0, 0]), ..scatterv }.plan(&MINIATURE).is_ok());
}

#[test]
fn buffers_may_share_memory_only_as_a_call_in_place_implies() {
    let at = |input_offset| Call { input_offset, ..call(Pattern::Allgather, 1, 2, 2, 4) };
    assert_eq!(complaint(at(Some(8))), "the input and the output overlap");
    for input_offset in [None, Some(0), Some(4), Some(-4)] {
        assert_eq!(
            complaint(Call { in_place: true, ..at(input_offset) }),
            "the call is in place, so the input must be empty, or be exactly this rank's block of the other buffer"
        );
    }
    assert_eq!(
        complaint(Call { in_place: true, ..call(Pattern::Allreduce { op: SUM }, 0, 2, 3, 3) }),
        "the call is in place, so the input must be empty, or be exactly the output"
    );
    assert_eq!(
        complaint(Call { in_place: true, ..call(Pattern::ReduceScatter { op: SUM }, 0, 2, 4, 0) }),
        "the output holds 0 elements, but this rank's count is 2"
    );
}

#[test]
fn a_reducer_needs_a_reduction_and_whole_elements() {
    assert_eq!(
        complaint(Algebra::Matrices.apply_to(call(Pattern::Allgather, 0, 1, 3, 3))),
        "a reducer was given, but this collective combines nothing"
    );
    let scan = Algebra::Matrices.apply_to(call(Pattern::Scan { op: SUM }, 0, 1, 4, 4));
    assert_eq!(complaint(scan), "the input holds 16 bytes, which is not a multiple of 1 x 12-byte records");
    assert_eq!(
        complaint(Call { element: ElementType::Other(0), ..scan }),
        "the reducer's elements have a size of 0 bytes"
    );
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    /// A call's lists may hold anything. One that is accepted stays within its buffers and writes no byte twice.
    #[test]
    fn any_alltoallv_is_refused_or_keeps_its_blocks_apart(
        counts in prop::array::uniform3(0..3usize),
        starts in prop::array::uniform2(prop::array::uniform3(prop_oneof![9 => 0..12usize, 1 => any::<usize>()])),
        offset in 0..12usize,
    ) {
        let pattern = Pattern::Alltoallv { input_counts: &counts, output_counts: &counts };
        let call = Call {
            input_displacements: Some(&starts[0]),
            output_displacements: Some(&starts[1]),
            input_offset: Some(4 * offset as isize),
            ..call(pattern, 1, 3, 12, 12)
        };
        let [read, written] = starts.map(|starts| {
            let block = |rank: usize| (0..counts[rank]).map(move |nth| starts[rank].saturating_add(nth));
            (0..3).flat_map(block).collect::<Vec<_>>()
        });
        let is_valid = read.iter().chain(&written).all(|&place| place < 12)
            && written.iter().all(|place| written.iter().filter(|&other| other == place).count() == 1)
            && read.iter().all(|place| !written.contains(&(place + offset)));
        prop_assert_eq!(call.plan(&MINIATURE).is_ok(), is_valid);
    }
}
