//! Random sequences of collectives on 1 to 17 ranks, against results worked out sequentially.

use std::rc::Rc;

use fastrand::Rng;
use ringway_protocol::collective::Tuning as Thresholds;

use self::Kind::*;
use super::cluster::Cluster;
use super::setup::Setup;
use super::{for_each_seed, pick};
use crate::{Comm, Error, Op, Request, Result};

/// So low that a few kilobytes reach every algorithm.
const THRESHOLDS: Thresholds =
    Thresholds { tiny_bytes: 16, small_bytes: 200, segment_bytes: 400, few_ranks: 3 };
const KINDS: [Kind; 13] = [
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Gatherv,
    Scatterv,
    Allgatherv,
    Alltoallv,
];

#[derive(Clone, Copy, Debug)]
enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Gatherv,
    Scatterv,
    Allgatherv,
    Alltoallv,
}

type Values = Vec<u32>;

/// One collective, with all that any rank needs to make the call and to predict its result.
struct Call {
    kind: Kind,
    root: usize,
    /// `blocks[i][j]` is what rank `i` has for rank `j`. Collectives with one block per rank use `blocks[i][0]`.
    blocks: Vec<Vec<Values>>,
}

/// Waits for a collective, and gives its output.
type Pending = Box<dyn FnOnce() -> Result<Values>>;

#[test]
fn collectives_give_the_sequential_result() {
    for_each_seed(17, |rng| {
        // A fresh generator's state is its seed, so consecutive seeds cover every size.
        let size = 1 + (rng.get_seed() % 17) as usize;
        simulate(Setup::draw(rng, size), rng);
    });
}

#[test]
fn a_harmed_collective_is_right_or_names_a_loss() {
    for_each_seed(16, |rng| {
        let size = rng.usize(2..8);
        let mut setup = Setup::draw(rng, size);
        setup.add_harm(rng);
        simulate(setup, rng);
    });
}

fn simulate(mut setup: Setup, rng: &mut Rng) {
    setup.tuning.thresholds = THRESHOLDS;
    let mut calls: Vec<Call> = KINDS.map(|kind| Call::draw(kind, setup.size(), rng)).into();
    rng.shuffle(&mut calls);
    Cluster::simulate(setup, rng, move |cluster| {
        let shared = cluster.clone();
        let engines = cluster.on_every_rank(move |engine, rng| {
            play(&calls, &engine.world(), &shared, rng);
            engine
        });
        cluster.settle();
        drop(engines);
    });
}

/// Each rank lets a different number of collectives pile up before it waits for one.
fn play(calls: &[Call], world: &Comm, cluster: &Rc<Cluster>, mut rng: Rng) {
    let mut in_flight = Vec::new();
    for (nth, call) in calls.iter().enumerate() {
        cluster.linger();
        cluster.tempt_fate(10);
        in_flight.push((call, call.start(world)));
        while !in_flight.is_empty() && (nth + 1 == calls.len() || rng.bool()) {
            let (call, pending) = in_flight.swap_remove(rng.usize(..in_flight.len()));
            let outcome = pending();
            let harm = cluster.harm.borrow();
            match outcome {
                Ok(output) => assert_eq!(output, call.expected(world.rank()), "{:?}", call.kind),
                Err(Error::PeerLost { .. }) if !harm.dead.is_empty() || !harm.cuts.is_empty() => {}
                Err(error) => panic!("{:?} on rank {}: {error}", call.kind, world.rank()),
            }
        }
    }
}

impl Call {
    fn draw(kind: Kind, size: usize, rng: &mut Rng) -> Call {
        let in_place = matches!(kind, Barrier | Broadcast | Reduce | Allreduce);
        let is_uneven = matches!(kind, Gatherv | Scatterv | Allgatherv | Alltoallv);
        let len =
            if in_place { pick(rng, &[0, 3, 40, 70, 250, 1500]) } else { pick(rng, &[0, 1, 4, 30, 210]) };
        let root = rng.usize(..size);
        let mut block = |_| {
            let len = if is_uneven { rng.usize(..=len) } else { len };
            (0..len).map(|_| rng.u32(..)).collect()
        };
        let width = if in_place { 1 } else { size };
        Call { kind, root, blocks: (0..size).map(|_| (0..width).map(&mut block).collect()).collect() }
    }

    fn start(&self, world: &Comm) -> Pending {
        fn output_of<B: 'static>(request: Request<B>, output: fn(B) -> Values) -> Pending {
            Box::new(move || Ok(output(request.wait()?.buffer)))
        }
        let (rank, root) = (world.rank(), self.root);
        let (own, row) = (self.blocks[rank][0].clone(), self.blocks[rank].concat());
        let output = vec![7; self.expected(rank).len()];
        let sent: Vec<usize> = self.blocks[rank].iter().map(Vec::len).collect();
        let counts = |column: usize| self.blocks.iter().map(|row| row[column].len()).collect::<Vec<_>>();
        let request = match self.kind {
            Barrier => return output_of(world.ibarrier(), |()| Vec::new()),
            Broadcast => return output_of(world.ibroadcast(root, own), |data| data),
            Reduce => return output_of(world.ireduce(root, own, Op::Sum), |data| data),
            Allreduce => return output_of(world.iallreduce(own, Op::Sum), |data| data),
            ReduceScatter => world.ireduce_scatter(row, output, Op::Sum),
            Gather => world.igather(root, own, output),
            Scatter => world.iscatter(root, row, output),
            Allgather => world.iallgather(own, output),
            Alltoall => world.ialltoall(row, output),
            Gatherv => world.igatherv(root, own, output, &counts(0)),
            Scatterv => world.iscatterv(root, row, &sent, output),
            Allgatherv => world.iallgatherv(own, output, &counts(0)),
            Alltoallv => world.ialltoallv(row, &sent, output, &counts(rank)),
        };
        output_of(request, |(_, output)| output)
    }

    fn expected(&self, rank: usize) -> Values {
        let joined = |column: usize| self.blocks.iter().flat_map(|row| row[column].clone()).collect();
        let sum = |column: usize| {
            let at =
                |index: usize| self.blocks.iter().fold(0u32, |sum, row| sum.wrapping_add(row[column][index]));
            (0..self.blocks[0][column].len()).map(at).collect()
        };
        match self.kind {
            Barrier => Vec::new(),
            Broadcast => self.blocks[self.root][0].clone(),
            Reduce if rank != self.root => self.blocks[rank][0].clone(),
            Reduce | Allreduce => sum(0),
            ReduceScatter => sum(rank),
            Gather | Gatherv if rank != self.root => Vec::new(),
            Gather | Allgather | Gatherv | Allgatherv => joined(0),
            Scatter | Scatterv => self.blocks[self.root][rank].clone(),
            Alltoall | Alltoallv => joined(rank),
        }
    }
}
