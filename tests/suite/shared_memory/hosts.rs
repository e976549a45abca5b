//! Jobs with several ranks on each of several hosts.

use ringway::{Comm, LaneKind, Op};

use super::lane_to;
use crate::harness::{self, assert_pattern, exchange, pattern};
use crate::startup::hosts::{become_host, cluster, ipv4, join_host};
use crate::startup::sent_bytes;

const LEN: usize = 6 << 20;

/// What this host sends while all ranks of the communicator make this call, in lengths of the data.
fn crossings(comm: &Comm, call: impl FnOnce()) -> f64 {
    let before = sent_bytes("eth0");
    comm.barrier().unwrap();
    call();
    comm.barrier().unwrap();
    (sent_bytes("eth0") - before) as f64 / LEN as f64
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
            comm.barrier().unwrap();
            let mut sums = vec![rank as u64 + 1; LEN / 8];
            let allreduce = crossings(comm, || _ = comm.allreduce(&mut sums, Op::Sum).unwrap());
            assert!(sums == vec![21; LEN / 8] && (1.0..1.2).contains(&allreduce), "{allreduce}");

            let mut data = pattern(LEN, comm.rank() as u64);
            let broadcast = crossings(comm, || _ = comm.broadcast(3, &mut data).unwrap());
            assert_pattern(&data, LEN, 3);
            assert!(broadcast < if comm.rank() % 2 == 1 { 1.2 } else { 0.2 }, "{broadcast}");
        }
        engine.close().unwrap();
    });
}
