//! Graphs of which each rank knows only its own edges.

use super::{Topology, first_ranks};
use crate::abi::{UNWEIGHTED, WEIGHTS_EMPTY};
use crate::arguments::{List, ListOut, Out, length};
use crate::comm::Comm;
use crate::errors::Result;
use crate::handles::{Handle, Ref};
use crate::info::Info;

pub(crate) struct Adjacency {
    /// The edges that come in, and those that go out.
    sides: [Edges; 2],
    is_weighted: bool,
}

#[derive(Default)]
struct Edges {
    ranks: Vec<i32>,
    weights: Vec<i32>,
}

impl Adjacency {
    pub(super) fn neighbours(&self) -> [&[i32]; 2] {
        self.sides.each_ref().map(|side| &side.ranks[..])
    }

    fn of(comm: &Comm) -> Result<&Adjacency> {
        let Some(Topology::Distributed(adjacency)) = comm.topology() else {
            return Err(error!(ERR_TOPOLOGY, "the communicator has no distributed graph topology"));
        };
        Ok(adjacency)
    }

    fn publish(self, comm: &Comm, out: Out<Handle>) -> Result<()> {
        comm.publish_part(&first_ranks(comm, comm.size())?, Some(Topology::Distributed(self)), out)
    }
}

impl Edges {
    fn new(len: usize, ranks: List<i32>, weights: List<i32>) -> Result<Edges> {
        let weights =
            if weights.address() == UNWEIGHTED { vec![1; len] } else { weights.first(len)?.to_vec() };
        ensure!(weights.iter().all(|&weight| weight >= 0), ERR_ARG, "an edge has a negative weight");
        Ok(Edges { ranks: ranks.first(len)?.to_vec(), weights })
    }

    fn write(&self, room: i32, ranks: ListOut<i32>, weights: ListOut<i32>, is_weighted: bool) -> Result<()> {
        if is_weighted && ![UNWEIGHTED, WEIGHTS_EMPTY].contains(&weights.address()) {
            weights.fill_up_to(room, &self.weights)?;
        }
        ranks.fill_up_to(room, &self.ranks)
    }
}

/// Any rank may give any edge, so each is sent to both its ends.
pub(crate) fn dist_graph_create(
    comm: Ref<Comm>,
    len: i32,
    sources: List<i32>,
    degrees: List<i32>,
    dests: List<i32>,
    weights: List<i32>,
    _: Option<Ref<Info>>,
    _may_reorder: bool,
    out: Out<Handle>,
) -> Result<()> {
    comm.require_intra()?;
    let degrees =
        degrees.first(length(len)?)?.iter().map(|&degree| length(degree)).collect::<Result<Vec<_>>>()?;
    let given = Edges::new(degrees.iter().sum(), dests, weights)?;
    let sources =
        sources.first(degrees.len())?.iter().zip(degrees).flat_map(|(&rank, degree)| vec![rank; degree]);
    let mut letters = vec![Vec::new(); comm.size()];
    for ((source, dest), weight) in sources.zip(given.ranks).zip(given.weights) {
        letters[comm.group().rank(dest)?].push([0, source, weight]);
        letters[comm.group().rank(source)?].push([1, dest, weight]);
    }
    let (all, sent) =
        (ringway::Comm::from(comm.raw().clone()), letters.iter().map(Vec::len).collect::<Vec<_>>());
    let mut received = vec![0; comm.size()];
    all.alltoall(&sent, &mut received)?;
    let mut own = vec![[0; 3]; received.iter().sum()];
    all.alltoallv(&letters.concat(), &sent, &mut own, &received)?;
    let mut sides: [Edges; 2] = Default::default();
    for [side, rank, weight] in own {
        sides[side as usize].ranks.push(rank);
        sides[side as usize].weights.push(weight);
    }
    Adjacency { sides, is_weighted: weights.address() != UNWEIGHTED }.publish(&comm, out)
}

pub(crate) fn dist_graph_create_adjacent(
    comm: Ref<Comm>,
    in_degree: i32,
    sources: List<i32>,
    in_weights: List<i32>,
    out_degree: i32,
    dests: List<i32>,
    out_weights: List<i32>,
    _: Option<Ref<Info>>,
    _may_reorder: bool,
    out: Out<Handle>,
) -> Result<()> {
    let sides = [
        Edges::new(length(in_degree)?, sources, in_weights)?,
        Edges::new(length(out_degree)?, dests, out_weights)?,
    ];
    sides.iter().flat_map(|side| &side.ranks).try_for_each(|&rank| comm.peer(rank).map(drop))?;
    let is_weighted = in_weights.address() != UNWEIGHTED || out_weights.address() != UNWEIGHTED;
    Adjacency { sides, is_weighted }.publish(&comm, out)
}

pub(crate) fn dist_graph_neighbors_count(
    comm: Ref<Comm>,
    ins: Out<i32>,
    outs: Out<i32>,
    is_weighted: Out<i32>,
) -> Result<()> {
    let adjacency = Adjacency::of(&comm)?;
    [ins, outs].iter().zip(adjacency.neighbours()).for_each(|(out, ranks)| out.set(ranks.len() as i32));
    is_weighted.set(adjacency.is_weighted.into());
    Ok(())
}

pub(crate) fn dist_graph_neighbors(
    comm: Ref<Comm>,
    most_in: i32,
    sources: ListOut<i32>,
    in_weights: ListOut<i32>,
    most_out: i32,
    dests: ListOut<i32>,
    out_weights: ListOut<i32>,
) -> Result<()> {
    let Adjacency { sides: [ins, outs], is_weighted } = Adjacency::of(&comm)?;
    ins.write(most_in, sources, in_weights, *is_weighted).and(outs.write(
        most_out,
        dests,
        out_weights,
        *is_weighted,
    ))
}
