//! The memory ceiling, as the allocator sees it: senders flood a rank that receives nothing.

use super::buffer::payload;
use super::cluster::Cluster;
use super::setup::Setup;
use super::threads::{self, Joiner};
use super::{for_each_seed, heap, pick};
use crate::{Engine, Source, Tag, wait_all};

/// For the first entries of tables, and the simulated network's own queues.
const SLACK_BYTES: usize = 8 << 10;

#[test]
fn a_flooded_rank_grows_by_no_more_than_its_budget() {
    for_each_seed(16, |rng| {
        let size = rng.usize(2..5);
        let mut setup = Setup::draw(rng, size);
        let budget_bytes = pick(rng, &[64 << 10, 256 << 10]);
        (setup.tuning.memory_budget_bytes, setup.tuning.eager_limit_bytes) = (budget_bytes as u64, 20_000);
        (setup.conditions.window_bytes, setup.shared_sizes.longest_ring_bytes) = (1 << 20, 128 << 10);
        let len_bytes = pick(rng, &[0, 25, 1500, 2500, 15_000, 20_001]);
        // Entries alone would fill the budget, and so would payloads.
        let count = (budget_bytes / 128).min(4 * budget_bytes / (len_bytes % 20_000 + 1)) / (size - 1);
        Cluster::simulate(setup, rng, move |cluster| {
            let engines = cluster.on_every_rank(|engine, _| engine);
            flood(&engines, 1, 0).into_iter().chain([drain(&engines, 1, 0)]).for_each(Joiner::join);
            cluster.settle();
            let before_bytes = heap::held_bytes(0);
            let senders = flood(&engines, count, len_bytes);
            cluster.settle();
            let growth_bytes = heap::held_bytes(0).saturating_sub(before_bytes);
            assert!(
                growth_bytes <= budget_bytes + SLACK_BYTES,
                "it grew by {growth_bytes} bytes of {budget_bytes}"
            );
            assert!(
                growth_bytes > budget_bytes / 100,
                "it grew by only {growth_bytes} bytes, so nothing was measured"
            );
            senders.into_iter().chain([drain(&engines, count, len_bytes)]).for_each(Joiner::join);
            engines.into_iter().for_each(|engine| engine.close().expect("everything was delivered"));
        });
    });
}

/// Every message has a tag of its own, which costs the receiver's tables most.
fn flood(engines: &[Engine], count: usize, len_bytes: usize) -> Vec<Joiner<()>> {
    let start = |engine: &Engine| {
        let world = engine.world();
        threads::spawn("sender", Some(world.rank()), move || {
            let sends = (0..count).map(|number| world.isend(0, number as u64, payload(number, len_bytes)));
            assert!(wait_all(sends).iter().all(Result::is_ok), "a send failed");
        })
    };
    engines[1..].iter().map(start).collect()
}

fn drain(engines: &[Engine], count: usize, len_bytes: usize) -> Joiner<()> {
    let world = engines[0].world();
    threads::spawn("receiver", Some(0), move || {
        let mut next = vec![0; world.size()];
        for _ in 0..count * (world.size() - 1) {
            let done = world.recv_vec::<u8>(Source::Any, Tag::Any).expect("a receive failed");
            let number = &mut next[done.status.source];
            assert!(
                done.status.tag == *number as u64 && done.buffer == payload(*number, len_bytes),
                "wrong message"
            );
            *number += 1;
        }
    })
}
