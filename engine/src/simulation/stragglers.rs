//! A rank dies in a collective while the next one is late, and has been short of credit for a part of the time.
//!
//! Its first step then waits at the sender while later ones arrive whole, and those must not pass for the first.
//! Random faults hardly ever line that up, so this takes the events in about that order.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use ringway_protocol::collective::Tuning as Thresholds;
use ringway_transport::sim::FaultSign;

use super::cluster::Cluster;
use super::collectives::{Call, Kind, THRESHOLDS};
use super::setup::Setup;
use super::{for_each_seed, pick, threads};
use crate::Error;

const VICTIM: usize = 0;
const STRAGGLER: usize = 1;

#[derive(Clone, Copy)]
enum Event {
    /// This rank starts its side of some broadcasts from the victim to the straggler.
    Broadcasts(usize),
    /// This rank starts the collective.
    Start(usize),
    OthersStart,
    Death,
}

#[test]
fn a_death_before_a_late_rank_gives_no_wrong_value() {
    for_each_seed(40, |rng| {
        let size = rng.usize(4..15);
        let mut setup = Setup::draw(rng, size);
        setup.tuning.thresholds = Thresholds { segment_bytes: 1 << 20, ..THRESHOLDS };
        setup.tuning.memory_budget_bytes = pick(rng, &[1 << 20, 2 << 20]);
        setup.tuning.eager_limit_bytes = 20_000;
        let mut events = [
            Event::Broadcasts(VICTIM),
            Event::Start(VICTIM),
            Event::Broadcasts(STRAGGLER),
            Event::OthersStart,
            Event::Death,
            Event::Start(STRAGGLER),
        ];
        for _ in 0..pick(rng, &[0, 0, 1, 3]) {
            events.swap(rng.usize(..6), rng.usize(..6));
        }
        Cluster::simulate(setup, rng, move |cluster| play(cluster, &events, cluster.fork_rng()));
    });
}

fn play(cluster: &Rc<Cluster>, events: &[Event], mut rng: Rng) {
    let size = cluster.setup.size();
    let kind = pick(&mut rng, &[Kind::ReduceScatter, Kind::ReduceScatter, Kind::Allgather, Kind::Allreduce]);
    let len = pick(&mut rng, &[700, 1000]);
    let call =
        Call::new(kind, size, VICTIM, len * if matches!(kind, Kind::Allreduce) { size } else { 1 }, &mut rng);
    let broadcast = Call::new(Kind::Broadcast, 2, VICTIM, len, &mut rng);
    let broadcasts = rng.u64(..cluster.setup.tuning.memory_budget_bytes / (16 * len as u64));
    let ranks = cluster.on_every_rank(|engine, _| {
        let side = engine.world().split(u64::from(engine.world().rank() > STRAGGLER), 0);
        (engine, side.expect("nothing has gone wrong yet"))
    });
    let mut pending = Vec::new();
    for &event in events {
        let mut start = |rank: usize| pending.push((&call, rank, call.start(&ranks[rank].0.world())));
        match event {
            Event::Start(rank) => start(rank),
            Event::OthersStart => (STRAGGLER + 1..size).for_each(start),
            Event::Broadcasts(rank) => {
                pending.extend((0..broadcasts).map(|_| (&broadcast, rank, broadcast.start(&ranks[rank].1))))
            }
            Event::Death => cluster.kill(VICTIM, FaultSign::Reset),
        }
        // A collective that waits keeps asking its peers, so the network never falls silent.
        threads::sleep(Duration::from_secs(1));
    }
    for (call, rank, pending) in pending.into_iter().filter(|&(_, rank, _)| rank != VICTIM) {
        match pending() {
            Ok(output) => assert_eq!(output, call.expected(rank), "{kind:?} has wrong values on rank {rank}"),
            Err(error) => {
                assert!(matches!(error, Error::PeerLost { rank: VICTIM, .. }), "rank {rank}: {error}")
            }
        }
    }
}
