//! Jobs with several ranks on each of several hosts.

use ringway::{Comm, LaneKind, Op};

use super::lane_to;
use crate::harness::{self, assert_pattern, exchange, pattern};
use crate::startup::hosts::{become_host, cluster, ipv4, join_host};

const LEN: usize = 6 << 20;

/// What all ranks together send over TCP for this call, in lengths of the data.
fn crossings(world: &Comm, call: impl FnOnce()) -> f64 {
    let over_tcp = || -> u64 {
        let far = world.stats().peers.into_iter().filter(|peer| peer.lane == Some(LaneKind::Tcp));
        far.map(|peer| peer.collective_sent_bytes).sum()
    };
    let before = over_tcp();
    call();
    let mut sent_bytes = [over_tcp() - before];
    world.allreduce(&mut sent_bytes, Op::Sum).unwrap();
    sent_bytes[0] as f64 / LEN as f64
}

#[test]
fn ranks_share_memory_within_a_host_and_collectives_cross_its_link_once() {
    cluster(6, "10.0.0.1:7400").set("shared_memory", "auto").run_processes(|rank| {
        // The ranks are dealt out in turn, which is the worst order for a ring or a chain.
        match rank {
            0 | 1 => become_host(rank, "", &ipv4(rank, 1), ""),
            _ => join_host(rank % 2),
        }
        let engine = harness::start();
        let world = engine.world();
        for peer in (0..6).filter(|&peer| peer != rank) {
            exchange(&world, peer, 300_000);
            let kind = if peer % 2 == rank % 2 { LaneKind::SharedMemory } else { LaneKind::Tcp };
            assert_eq!(lane_to(&world, peer), Some(kind));
        }
        let backwards = world.split(0, (6 - rank) as _).unwrap();
        for comm in [&world, &backwards] {
            let (mut sums, mut data) = (vec![rank as u64 + 1; LEN / 8], pattern(LEN, comm.rank() as u64));
            assert_eq!(crossings(&world, || comm.allreduce(&mut sums, Op::Sum).unwrap()), 2.0);
            assert_eq!(crossings(&world, || comm.reduce(4, &mut sums, Op::Sum).unwrap()), 1.0);
            assert!(sums == vec![if comm.rank() == 4 { 6 * 21 } else { 21 }; LEN / 8]);
            assert_eq!(crossings(&world, || comm.broadcast(3, &mut data).unwrap()), 1.0);
            assert_pattern(&data, LEN, 3);
        }
        engine.close().unwrap();
    });
}
