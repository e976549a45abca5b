//! Random sequences of collectives on 1 to 17 ranks, against results worked out sequentially.

use std::rc::Rc;

use fastrand::Rng;
use ringway_protocol::collective::Tuning as Thresholds;

use self::Kind::*;
use super::caller::leave;
use super::cluster::Cluster;
use super::history::{History, Way};
use super::setup::Setup;
use super::{chance, for_each_seed, pick, threads};
use crate::{Comm, Error, Op, Request, Result};

/// So low that a few kilobytes reach every algorithm.
pub(super) const THRESHOLDS: Thresholds =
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
pub(super) enum Kind {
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

pub(super) type Values = Vec<u32>;

/// One collective, with all that any rank needs to make the call and to predict its result.
pub(super) struct Call {
    kind: Kind,
    root: usize,
    /// `blocks[i][j]` is what rank `i` has for rank `j`. Collectives with one block per rank use `blocks[i][0]`.
    blocks: Vec<Vec<Values>>,
}

/// How one rank goes through the calls.
#[derive(Clone, Copy)]
struct Conduct {
    /// The chance that it comes to a call long after the others.
    late_percent: u8,
    /// The call before which it leaves, and how.
    gives_up: Option<(usize, Way)>,
}

impl Conduct {
    const STEADY: Conduct = Conduct { late_percent: 0, gives_up: None };
}

/// Waits for a collective, and gives its output.
pub(super) type Pending = Box<dyn FnOnce() -> Result<Values>>;

#[test]
fn collectives_give_the_sequential_result() {
    for_each_seed(17, |rng| {
        // A fresh generator's state is its seed, so consecutive seeds cover every size.
        let size = 1 + (rng.get_seed() % 17) as usize;
        simulate(Setup::draw(rng, size), &KINDS, vec![Conduct::STEADY; size], rng);
    });
}

#[test]
fn a_harmed_collective_is_right_or_names_a_loss() {
    for_each_seed(16, |rng| {
        let size = rng.usize(2..8);
        let mut setup = Setup::draw(rng, size);
        setup.add_harm(rng);
        simulate(setup, &KINDS, vec![Conduct::STEADY; size], rng);
    });
}

#[test]
fn harmed_collectives_with_late_ranks_and_little_credit_are_right_or_name_a_loss() {
    for_each_seed(60, |rng| {
        let size = rng.usize(4..8);
        let mut setup = Setup::draw(rng, size);
        setup.tuning.memory_budget_bytes = pick(rng, &[8 << 10, 32 << 10, 64 << 10]);
        setup.tuning.eager_limit_bytes = pick(rng, &[160, 1000]);
        setup.add_harm(rng);
        let kinds: Vec<_> = (0..6).map(|_| pick(rng, &KINDS)).collect();
        simulate(setup, &kinds, vec![Conduct { late_percent: 25, ..Conduct::STEADY }; size], rng);
    });
}

#[test]
fn collectives_are_right_or_name_a_rank_that_gave_up() {
    for_each_seed(40, |rng| {
        let size = rng.usize(2..8);
        let mut conducts = vec![Conduct { late_percent: 10, ..Conduct::STEADY }; size];
        for _ in 0..pick(rng, &[1, 1, 2]) {
            let gives_up = Some((rng.usize(..KINDS.len()), pick(rng, &[Way::Close, Way::Drop])));
            conducts[rng.usize(..size)].gives_up = gives_up;
        }
        // Over a mute route, a rank that has closed may be found out of reach.
        simulate(Setup { has_dead_route: false, ..Setup::draw(rng, size) }, &KINDS, conducts, rng);
    });
}

fn simulate(mut setup: Setup, kinds: &[Kind], conducts: Vec<Conduct>, rng: &mut Rng) {
    setup.tuning.thresholds = THRESHOLDS;
    let mut calls: Vec<Call> = kinds.iter().map(|&kind| Call::draw(kind, setup.size(), rng)).collect();
    rng.shuffle(&mut calls);
    Cluster::simulate(setup, rng, move |cluster| {
        let (shared, history) = (cluster.clone(), History::new(conducts.len()));
        cluster.on_every_rank(move |engine, rng| {
            let unfinished = play(&calls, &engine.world(), &conducts, &shared, rng);
            let gives_up = conducts[engine.world().rank()].gives_up;
            leave(engine, &history, gives_up.map_or(Way::Close, |(_, way)| way));
            for (call, rank, pending) in unfinished {
                assert!(pending().ok().is_none_or(|output| output == call.expected(rank)), "{:?}", call.kind);
            }
        });
        cluster.settle();
    });
}

/// Each rank lets a different number of collectives pile up before it waits for one. Returns those that it gave up on.
fn play<'a>(
    calls: &'a [Call],
    world: &Comm,
    conducts: &[Conduct],
    cluster: &Rc<Cluster>,
    mut rng: Rng,
) -> Vec<(&'a Call, usize, Pending)> {
    let (rank, mut in_flight) = (world.rank(), Vec::new());
    let left_by = |rank: usize, way| conducts[rank].gives_up.is_some_and(|(_, own)| own == way);
    for (nth, call) in calls.iter().enumerate() {
        cluster.linger();
        if conducts[rank].gives_up.is_some_and(|(before, _)| before == nth) {
            break;
        }
        if chance(&mut rng, conducts[rank].late_percent) {
            threads::sleep(cluster.draw_delay() * 200);
        }
        cluster.tempt_fate(10);
        in_flight.push((call, rank, call.start(world)));
        while !in_flight.is_empty() && (nth + 1 == calls.len() || rng.bool()) {
            let (call, _, pending) = in_flight.swap_remove(rng.usize(..in_flight.len()));
            let outcome = pending();
            let harm = cluster.harm.borrow();
            let is_harmed = !harm.dead.is_empty() || !harm.cuts.is_empty();
            let has_cause = is_harmed || conducts.iter().any(|conduct| conduct.gives_up.is_some());
            match outcome {
                Ok(output) => assert_eq!(output, call.expected(rank), "{:?} has wrong values", call.kind),
                Err(Error::PeerLost { rank, .. }) if is_harmed || left_by(rank, Way::Drop) => {}
                // A rank whose collectives have failed closes early too.
                Err(Error::PeerClosed { rank }) if has_cause && !left_by(rank, Way::Drop) => {}
                Err(error) => panic!("{:?} on rank {rank}: {error}", call.kind),
            }
        }
    }
    in_flight
}

impl Kind {
    fn is_in_place(self) -> bool {
        matches!(self, Barrier | Broadcast | Reduce | Allreduce)
    }
}

impl Call {
    fn draw(kind: Kind, size: usize, rng: &mut Rng) -> Call {
        let lens: &[usize] =
            if kind.is_in_place() { &[0, 3, 40, 70, 250, 1500] } else { &[0, 1, 4, 30, 210] };
        Call::new(kind, size, rng.usize(..size), pick(rng, lens), rng)
    }

    /// Its blocks have `len` random values, or up to that many if they may differ.
    pub(super) fn new(kind: Kind, size: usize, root: usize, len: usize, rng: &mut Rng) -> Call {
        let is_uneven = matches!(kind, Gatherv | Scatterv | Allgatherv | Alltoallv);
        let mut block = |_| {
            let len = if is_uneven { rng.usize(..=len) } else { len };
            (0..len).map(|_| rng.u32(..)).collect()
        };
        let width = if kind.is_in_place() { 1 } else { size };
        Call { kind, root, blocks: (0..size).map(|_| (0..width).map(&mut block).collect()).collect() }
    }

    pub(super) fn start(&self, world: &Comm) -> Pending {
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

    pub(super) fn expected(&self, rank: usize) -> Values {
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
