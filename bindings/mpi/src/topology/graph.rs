//! Graphs of which every rank knows the whole.

use super::{Topology, first_ranks, map};
use crate::arguments::{List, ListOut, Out, length};
use crate::comm::Comm;
use crate::errors::Result;
use crate::handles::{Handle, Ref};

pub(crate) struct Graph {
    /// For each rank, where its neighbours end in `edges`.
    ends: Vec<i32>,
    edges: Vec<i32>,
}

impl Graph {
    pub(super) fn neighbours(&self, rank: usize) -> &[i32] {
        let start = rank.checked_sub(1).map_or(0, |earlier| self.ends[earlier]);
        &self.edges[start as usize..self.ends[rank] as usize]
    }

    fn new(nodes: i32, ends: List<i32>, edges: List<i32>) -> Result<Graph> {
        let ends = ends.first(length(nodes)?)?.to_vec();
        ensure!([0].iter().chain(&ends).is_sorted(), ERR_ARG, "the graph's index is negative, or falls");
        let edges = edges.first(length(ends.last().copied().unwrap_or(0))?)?.to_vec();
        ensure!(
            edges.iter().all(|node| (0..nodes).contains(node)),
            ERR_ARG,
            "an edge leads to none of the {nodes} nodes"
        );
        Ok(Graph { ends, edges })
    }

    fn of(comm: &Comm) -> Result<&Graph> {
        let Some(Topology::Graph(graph)) = comm.topology() else {
            return Err(error!(ERR_TOPOLOGY, "the communicator has no graph topology"));
        };
        Ok(graph)
    }
}

pub(crate) fn graph_create(
    comm: Ref<Comm>,
    nodes: i32,
    ends: List<i32>,
    edges: List<i32>,
    _may_reorder: bool,
    out: Out<Handle>,
) -> Result<()> {
    let ranks = first_ranks(&comm, length(nodes)?)?;
    comm.publish_part(&ranks, Some(Topology::Graph(Graph::new(nodes, ends, edges)?)), out)
}

pub(crate) fn graph_map(
    comm: Ref<Comm>,
    nodes: i32,
    ends: List<i32>,
    edges: List<i32>,
    rank: Out<i32>,
) -> Result<()> {
    map(&comm, Graph::new(nodes, ends, edges)?.ends.len(), rank)
}

pub(crate) fn graphdims_get(comm: Ref<Comm>, nodes: Out<i32>, edges: Out<i32>) -> Result<()> {
    let graph = Graph::of(&comm)?;
    nodes.set(graph.ends.len() as i32);
    edges.set(graph.edges.len() as i32);
    Ok(())
}

pub(crate) fn graph_get(
    comm: Ref<Comm>,
    most_ends: i32,
    most_edges: i32,
    ends: ListOut<i32>,
    edges: ListOut<i32>,
) -> Result<()> {
    let graph = Graph::of(&comm)?;
    ends.fill_up_to(most_ends, &graph.ends).and(edges.fill_up_to(most_edges, &graph.edges))
}

pub(crate) fn graph_neighbors_count(comm: Ref<Comm>, rank: i32, count: Out<i32>) -> Result<()> {
    count.set(Graph::of(&comm)?.neighbours(comm.group().rank(rank)?).len() as i32);
    Ok(())
}

pub(crate) fn graph_neighbors(comm: Ref<Comm>, rank: i32, room: i32, out: ListOut<i32>) -> Result<()> {
    out.fill_up_to(room, Graph::of(&comm)?.neighbours(comm.group().rank(rank)?))
}
