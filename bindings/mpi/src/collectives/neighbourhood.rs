//! Collectives between the neighbours of a topology.

use ringway::raw::SendMode;

use super::exchange::Exchange;
use super::side::Side;
use crate::comm::Comm;
use crate::datatype::memory::Buffer;
use crate::errors::Result;
use crate::handles::Ref;
use crate::plan::{Form, Plan};

pub(crate) fn neighbor_allgather(from: Side, into: Side, comm: Ref<Comm>, form: Form) -> Result<()> {
    with_neighbours(|len| (0..len).map(|_| from.one()).collect(), into, &comm, form)
}

pub(crate) fn neighbor_alltoall(from: Side, into: Side, comm: Ref<Comm>, form: Form) -> Result<()> {
    with_neighbours(|len| from.blocks(len), into, &comm, form)
}

fn with_neighbours(
    outgoing: impl FnOnce(usize) -> Result<Vec<Buffer>>,
    into: Side,
    comm: &Comm,
    form: Form,
) -> Result<()> {
    let topology = comm.topology().ok_or_else(|| error!(ERR_TOPOLOGY, "the communicator has no topology"))?;
    let [sources, dests] = topology.neighbours(comm.rank());
    let (outgoing, incoming) = (outgoing(dests.len())?, into.blocks(sources.len())?);
    let (mut plan, exchange) = (Plan::default(), Exchange::new(comm, form)?);
    for (source, block) in sources.iter().zip(incoming) {
        plan.receive(exchange.from(comm.peer(source.rank)?, source.lane), block)?;
    }
    for (dest, block) in dests.iter().zip(outgoing) {
        plan.send(exchange.to(comm.peer(dest.rank)?, dest.lane), &block, SendMode::Standard)?;
    }
    plan.perform(form, comm.handle())
}
