//! Topologies: which ranks of a communicator are neighbours. Ranks are never reordered.

pub(crate) mod cartesian;
pub(crate) mod distributed;
pub(crate) mod graph;

use self::cartesian::Grid;
use self::distributed::Adjacency;
use self::graph::Graph;
use crate::abi::{CART, DIST_GRAPH, GRAPH, UNDEFINED};
use crate::arguments::Out;
use crate::comm::Comm;
use crate::errors::Result;
use crate::handles::Ref;

pub(crate) enum Topology {
    Cartesian(Grid),
    Graph(Graph),
    Distributed(Adjacency),
}

/// One end of an edge. Of several edges between the same ranks, those with the same `lane` are paired in their order.
pub(crate) struct Neighbour {
    /// It may be `MPI_PROC_NULL`.
    pub(crate) rank: i32,
    pub(crate) lane: u64,
}

impl Topology {
    /// Those that a rank receives from, and those that it sends to.
    pub(crate) fn neighbours(&self, rank: usize) -> [Vec<Neighbour>; 2] {
        let plain = |ranks: &[i32]| ranks.iter().map(|&rank| Neighbour { rank, lane: 0 }).collect();
        match self {
            // What goes down a dimension arrives from above, even if the same rank lies on both sides.
            Topology::Cartesian(grid) => [1, 0].map(|flip| {
                grid.neighbours(rank)
                    .zip(0..)
                    .map(|(rank, side)| Neighbour { rank, lane: side ^ flip })
                    .collect()
            }),
            Topology::Graph(graph) => [graph.neighbours(rank); 2].map(plain),
            Topology::Distributed(adjacency) => adjacency.neighbours().map(plain),
        }
    }
}

pub(crate) fn topo_test(comm: Ref<Comm>, kind: Out<i32>) -> Result<()> {
    kind.set(match comm.topology() {
        Some(Topology::Cartesian(_)) => CART,
        Some(Topology::Graph(_)) => GRAPH,
        Some(Topology::Distributed(_)) => DIST_GRAPH,
        None => UNDEFINED,
    });
    Ok(())
}

/// The ranks that a topology of `size` places takes.
fn first_ranks(comm: &Comm, size: usize) -> Result<Vec<usize>> {
    comm.require_intra()?;
    ensure!(
        size <= comm.size(),
        ERR_ARG,
        "the topology has more places than the communicator's {}",
        comm.size()
    );
    Ok((0..size).collect())
}

fn map(comm: &Comm, size: usize, rank: Out<i32>) -> Result<()> {
    first_ranks(comm, size).map(|_| rank.set(if comm.rank() < size { comm.rank() as i32 } else { UNDEFINED }))
}
