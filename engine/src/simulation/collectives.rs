//! Random sequences of collectives on 1 to 17 ranks, against results worked out sequentially.

use std::ptr::from_mut;
use std::rc::Rc;

use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;
use ringway_protocol::collective::Tuning as Thresholds;

use self::Kind::*;
use super::caller::leave;
use super::cluster::Cluster;
use super::history::{History, Way};
use super::setup::Setup;
use super::{chance, for_each_seed, pick, threads};
use crate::raw::{Collective, Operand, Pattern, Reducer};
use crate::{Comm, ElementType, Error, Op, Request, Result};

/// So low that a few kilobytes reach every algorithm.
pub(super) const THRESHOLDS: Thresholds =
    Thresholds { tiny_bytes: 16, small_bytes: 200, segment_bytes: 400, few_ranks: 3 };
const KINDS: [Kind; 16] = [
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    ReduceScatterv,
    Scan,
    Exscan,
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
    ReduceScatterv,
    Scan,
    Exscan,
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
    /// For a call through `raw`, each rank's own choices.
    forms: Option<Vec<Form>>,
    /// Whether a reduction uses [`compose`], and not a sum.
    has_reducer: bool,
}

/// How one rank passes its buffers.
#[derive(Clone, Copy)]
struct Form {
    in_place: bool,
    /// Blocks that have counts lie in reverse order, with gaps.
    is_displaced: bool,
}

/// What an output holds before a call, and its gaps afterwards too.
const UNTOUCHED: u32 = 7;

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
    fn has_one_block(self) -> bool {
        matches!(self, Barrier | Broadcast | Reduce | Allreduce | Scan | Exscan)
    }

    fn has_counts(self) -> bool {
        matches!(self, Gatherv | Scatterv | Allgatherv | Alltoallv | ReduceScatterv)
    }
}

/// Takes each value as the map `x * high + low` on 16 bits, with `high` made odd, and applies `left` first.
fn compose(left: u32, right: u32) -> u32 {
    let [(a, b), (c, d)] = [left, right].map(|map| (map >> 16 | 1, map & 0xffff));
    (a * c) << 16 | (b * c + d) & 0xffff
}

impl Form {
    /// The blocks in one buffer, and their displacements.
    fn arrange(self, blocks: &[Values]) -> (Values, Vec<usize>) {
        if !self.is_displaced {
            return (blocks.concat(), Vec::new());
        }
        let (mut values, mut displacements) = (Vec::new(), vec![0; blocks.len()]);
        for (rank, block) in blocks.iter().enumerate().rev() {
            displacements[rank] = values.len();
            values.extend(block.iter().chain(&[UNTOUCHED]));
        }
        (values, displacements)
    }
}

impl Call {
    fn draw(kind: Kind, size: usize, rng: &mut Rng) -> Call {
        let lens: &[usize] =
            if kind.has_one_block() { &[0, 3, 40, 70, 250, 1500] } else { &[0, 1, 4, 30, 210] };
        let mut call = Call::new(kind, size, rng.usize(..size), pick(rng, lens), rng);
        if matches!(kind, ReduceScatterv | Scan | Exscan)
            || !matches!(kind, Barrier | Broadcast) && rng.bool()
        {
            let form = |_| {
                // The blocks of an alltoallv differ in length from those that would replace them.
                let in_place = !matches!(kind, Alltoallv) && rng.bool();
                let may_displace = kind.has_counts() && !(in_place && matches!(kind, ReduceScatterv));
                Form { in_place, is_displaced: may_displace && rng.bool() }
            };
            call.forms = Some((0..size).map(form).collect());
            call.has_reducer =
                matches!(kind, Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | Exscan)
                    && rng.bool();
        }
        call
    }

    /// Its blocks have `len` random values, or up to that many if they may differ.
    pub(super) fn new(kind: Kind, size: usize, root: usize, len: usize, rng: &mut Rng) -> Call {
        let width = if kind.has_one_block() { 1 } else { size };
        let mut draw_row =
            |_| (0..width).map(|_| if kind.has_counts() { rng.usize(..=len) } else { len }).collect();
        let lens: Vec<Vec<usize>> = if matches!(kind, ReduceScatterv) {
            vec![draw_row(0); size]
        } else {
            (0..size).map(draw_row).collect()
        };
        let mut block = |&len: &usize| (0..len).map(|_| rng.u32(..)).collect();
        let blocks = lens.iter().map(|row| row.iter().map(&mut block).collect()).collect();
        Call { kind, root, blocks, forms: None, has_reducer: false }
    }

    pub(super) fn start(&self, world: &Comm) -> Pending {
        fn output_of<B: 'static>(request: Request<B>, output: fn(B) -> Values) -> Pending {
            Box::new(move || Ok(output(request.wait()?.buffer)))
        }
        let (rank, root) = (world.rank(), self.root);
        if let Some(forms) = &self.forms {
            return self.start_raw(world, forms[rank]);
        }
        let (own, row) = (self.blocks[rank][0].clone(), self.blocks[rank].concat());
        let output = vec![UNTOUCHED; self.expected(rank).len()];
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
            ReduceScatterv | Scan | Exscan => unreachable!("only `raw` has these"),
        };
        output_of(request, |(_, output)| output)
    }

    fn start_raw(&self, world: &Comm, form: Form) -> Pending {
        let (rank, root, op, expected) = (world.rank(), self.root, Op::Sum, self.expected(world.rank()));
        let lens = |blocks: &[Values]| blocks.iter().map(Vec::len).collect::<Vec<_>>();
        let received = self.column(if matches!(self.kind, Alltoall | Alltoallv) { rank } else { 0 });
        let (input_counts, output_counts) = (&lens(&self.blocks[rank])[..], &lens(&received)[..]);
        let pattern = match self.kind {
            Barrier | Broadcast => unreachable!("`raw` adds nothing to these"),
            Reduce => Pattern::Reduce { root, op },
            Allreduce => Pattern::Allreduce { op },
            ReduceScatter => Pattern::ReduceScatter { op },
            ReduceScatterv => Pattern::ReduceScatterv { op, counts: input_counts },
            Scan => Pattern::Scan { op },
            Exscan => Pattern::Exscan { op },
            Gather => Pattern::Gather { root },
            Scatter => Pattern::Scatter { root },
            Allgather => Pattern::Allgather,
            Alltoall => Pattern::Alltoall,
            Gatherv => Pattern::Gatherv { root, counts: output_counts },
            Scatterv => Pattern::Scatterv { root, counts: input_counts },
            Allgatherv => Pattern::Allgatherv { counts: output_counts },
            Alltoallv => Pattern::Alltoallv { input_counts, output_counts },
        };
        let gathers = matches!(self.kind, Gather | Gatherv | Allgather | Allgatherv);
        let (mut input, input_displacements) = if gathers {
            (self.blocks[rank][0].clone(), Vec::new())
        } else {
            form.arrange(&self.blocks[rank])
        };
        let mut output = vec![UNTOUCHED; expected.len()];
        let output_displacements =
            if gathers || matches!(self.kind, Alltoallv) { form.arrange(&received).1 } else { Vec::new() };
        match self.kind {
            _ if !form.in_place => {}
            Gather | Gatherv | Scatter | Scatterv if rank != root => {}
            Scatter | Scatterv => output.clear(),
            _ if gathers => {
                let start =
                    output_displacements.get(rank).copied().unwrap_or(output_counts[..rank].iter().sum());
                output[start..][..input.len()].copy_from_slice(&std::mem::take(&mut input));
            }
            _ => output = std::mem::take(&mut input),
        }

        let reducer = Reducer::new(4, false, |left, right| {
            let pairs = cast_slice(left).iter().zip(cast_slice_mut(right));
            pairs.for_each(|(&left, right)| *right = compose(left, *right));
        });
        let [from, to] = [&mut input, &mut output]
            .map(|values| Operand::new(from_mut(cast_slice_mut(values)), ElementType::U32));
        let mut collective = Collective::new(pattern, from, to);
        if !input_displacements.is_empty() {
            collective = collective.with_input_displacements(&input_displacements);
        }
        if !output_displacements.is_empty() {
            collective = collective.with_output_displacements(&output_displacements);
        }
        if form.in_place {
            collective = collective.in_place();
        }
        if self.has_reducer {
            collective = collective.with_reducer(&reducer);
        }
        let requests = world.as_raw().requests().clone();
        // SAFETY: the request is given both vectors, whose elements do not move with them.
        let id = unsafe { world.as_raw().icollective(&collective) }
            .inspect(|&id| _ = requests.attach(id, Box::new([input, output])).unwrap());
        let is_reduce_scatter = matches!(self.kind, ReduceScatter | ReduceScatterv);
        Box::new(move || {
            let mut completion = requests.wait(id?).unwrap();
            completion.result()?;
            let [_, mut output] = *completion.take_attachment().unwrap().downcast::<[Values; 2]>().unwrap();
            if is_reduce_scatter {
                output.truncate(expected.len());
            }
            Ok(output)
        })
    }

    fn column(&self, column: usize) -> Vec<Values> {
        self.blocks.iter().map(|row| row[column].clone()).collect()
    }

    pub(super) fn expected(&self, rank: usize) -> Values {
        // A typed reduction works in place.
        let typed = Form { in_place: self.kind.has_one_block(), is_displaced: false };
        let form = self.forms.as_ref().map_or(typed, |forms| forms[rank]);
        let combine = if self.has_reducer { compose } else { u32::wrapping_add };
        let combined = |column: usize, ranks: usize| {
            let at = |index: usize| {
                self.blocks[..ranks].iter().map(|row| row[column][index]).reduce(combine).unwrap()
            };
            (0..self.blocks[0][column].len()).map(at).collect()
        };
        let unchanged = || if form.in_place { self.blocks[rank][0].clone() } else { Vec::new() };
        match self.kind {
            Barrier => Vec::new(),
            Broadcast => self.blocks[self.root][0].clone(),
            Reduce if rank != self.root => unchanged(),
            Exscan if rank == 0 => unchanged(),
            Reduce | Allreduce => combined(0, self.blocks.len()),
            ReduceScatter | ReduceScatterv => combined(rank, self.blocks.len()),
            Scan => combined(0, rank + 1),
            Exscan => combined(0, rank),
            Gather | Gatherv if rank != self.root => Vec::new(),
            Gather | Allgather | Gatherv | Allgatherv => form.arrange(&self.column(0)).0,
            Scatter | Scatterv if rank == self.root && form.in_place => Vec::new(),
            Scatter | Scatterv => self.blocks[self.root][rank].clone(),
            Alltoall | Alltoallv => form.arrange(&self.column(rank)).0,
        }
    }
}
