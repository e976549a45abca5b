//! The collectives that combine nothing. Ranks may describe the same data by different datatypes, so they count in bytes.

use ringway::raw::Pattern;

use super::Role;
use super::exchange::Exchange;
use super::side::Side;
use super::staged::{Access, Blocks, Staged};
use crate::comm::Comm;
use crate::datatype::memory::{Buffer, Bytes};
use crate::errors::Result;
use crate::handles::Ref;
use crate::plan::{CollectiveStep, Form, Plan};

/// The way that data takes between the root and the others.
#[derive(Clone, Copy, PartialEq)]
enum Flow {
    ToRoot,
    FromRoot,
}

pub(crate) fn barrier(comm: Ref<Comm>, form: Form) -> Result<()> {
    let step = CollectiveStep::new(comm.channel_of_everyone(form)?, Pattern::Barrier, [Bytes::EMPTY; 2]);
    Staged::default().around(step).perform(form, comm.handle())
}

pub(crate) fn bcast(data: Side, root: i32, comm: Ref<Comm>, form: Form) -> Result<()> {
    let role = Role::new(root, &comm)?;
    if comm.is_inter() {
        return by_messages(&comm, form, |plan, exchange| match role {
            Role::Root => plan.input(&data.one()?).map(|bytes| exchange.spread(plan, bytes, 0..comm.peers())),
            Role::Member(root) => exchange.collect(plan, [(root, data.one()?)]),
            Role::Bystander => Ok(()),
        });
    }
    let mut staged = Staged::default();
    let bytes =
        staged.buffer(data.one()?, if role == Role::Root { Access::Reads } else { Access::Writes })?;
    let pattern = Pattern::Broadcast { root: root as usize };
    staged
        .around(CollectiveStep::new(comm.channel(form)?, pattern, [Bytes::EMPTY, bytes]))
        .perform(form, comm.handle())
}

pub(crate) fn gather(from: Side, into: Side, root: i32, comm: Ref<Comm>, form: Form) -> Result<()> {
    rooted(Flow::ToRoot, from, into, root, &comm, form)
}

pub(crate) fn scatter(from: Side, into: Side, root: i32, comm: Ref<Comm>, form: Form) -> Result<()> {
    rooted(Flow::FromRoot, into, from, root, &comm, form)
}

pub(crate) fn allgather(from: Side, into: Side, comm: Ref<Comm>, form: Form) -> Result<()> {
    if comm.is_inter() {
        return by_messages(&comm, form, |plan, exchange| {
            exchange.collect(plan, numbered(into, &comm)?)?;
            plan.input(&from.one()?).map(|bytes| exchange.spread(plan, bytes, 0..comm.peers()))
        });
    }
    let (mut staged, is_in_place) = (Staged::default(), from.is_in_place());
    let input = if is_in_place { Bytes::EMPTY } else { staged.buffer(from.one()?, Access::Reads)? };
    let output = all_blocks(&mut staged, into, &comm, |rank| {
        if is_in_place && rank.is_none_or(|rank| rank == comm.rank()) { Access::Both } else { Access::Writes }
    })?;
    let pattern = if into.is_even() { Pattern::Allgather } else { Pattern::Allgatherv { counts: &[] } };
    let input = Blocks { memory: input, ..Blocks::default() };
    with_blocks(staged, pattern, [input, output], is_in_place, &comm, form)
}

pub(crate) fn alltoall(from: Side, into: Side, comm: Ref<Comm>, form: Form) -> Result<()> {
    if comm.is_inter() {
        return by_messages(&comm, form, |plan, exchange| {
            exchange.collect(plan, numbered(into, &comm)?)?;
            exchange.deal(plan, numbered(from, &comm)?)
        });
    }
    let (mut staged, is_in_place) = (Staged::default(), from.is_in_place());
    let output =
        all_blocks(&mut staged, into, &comm, |_| if is_in_place { Access::Both } else { Access::Writes })?;
    let input = if is_in_place {
        Blocks::default()
    } else {
        all_blocks(&mut staged, from, &comm, |_| Access::Reads)?
    };
    let pattern = if into.is_even() {
        Pattern::Alltoall
    } else {
        Pattern::Alltoallv { input_counts: &[], output_counts: &[] }
    };
    with_blocks(staged, pattern, [input, output], is_in_place, &comm, form)
}

/// A gather or a scatter. `own` is each rank's block, and `all` is what the root has.
fn rooted(flow: Flow, own: Side, all: Side, root: i32, comm: &Comm, form: Form) -> Result<()> {
    let role = Role::new(root, comm)?;
    let has_own = role != Role::Bystander && (role != Role::Root || !comm.is_inter() && !own.is_in_place());
    let own = has_own.then(|| own.one()).transpose()?;
    // With counts, each block is a message of its own anyway. Programs often give such a receive more room than it needs.
    if comm.is_inter() || !all.is_even() {
        let others = (role == Role::Root).then(|| numbered(all, comm)).transpose()?.into_iter().flatten();
        let others: Vec<_> =
            others.filter(|&(rank, _)| has_own || comm.is_inter() || rank != comm.rank()).collect();
        if let Some(own) = own.as_ref().and_then(Buffer::as_bytes) {
            others
                .iter()
                .filter_map(|(_, block)| block.as_bytes())
                .try_for_each(|block| check_apart(own, block))?;
        }
        let own = own.into_iter().map(|own| (root as usize, own)).collect();
        let [incoming, outgoing]: [Vec<_>; 2] =
            if flow == Flow::ToRoot { [others, own] } else { [own, others] };
        return by_messages(comm, form, |plan, exchange| {
            exchange.collect(plan, incoming).and(exchange.deal(plan, outgoing))
        });
    }
    let (mut staged, root) = (Staged::default(), root as usize);
    let (own_access, access) = match flow {
        Flow::ToRoot => (Access::Reads, if has_own { Access::Writes } else { Access::Both }),
        Flow::FromRoot => (Access::Writes, Access::Reads),
    };
    let own = own.map_or(Ok(Bytes::EMPTY), |own| staged.buffer(own, own_access))?;
    let all = if role == Role::Root { staged.buffer(all.whole(comm.size())?, access)? } else { Bytes::EMPTY };
    check_apart(own, all)?;
    let (pattern, buffers) = if flow == Flow::ToRoot {
        (Pattern::Gather { root }, [own, all])
    } else {
        (Pattern::Scatter { root }, [all, own])
    };
    let step = CollectiveStep::new(comm.channel(form)?, pattern, buffers).in_place_if(!has_own);
    staged.around(step).perform(form, comm.handle())
}

/// A block for each rank. `access` is given its number, or `None` if they are treated as one.
fn all_blocks(
    staged: &mut Staged,
    side: Side,
    comm: &Comm,
    access: impl Fn(Option<usize>) -> Access,
) -> Result<Blocks> {
    match side.is_even() {
        true => {
            Ok(Blocks { memory: staged.buffer(side.whole(comm.size())?, access(None))?, ..Blocks::default() })
        }
        false => staged.blocks(side.blocks(comm.size())?, |rank| access(Some(rank))),
    }
}

fn with_blocks(
    staged: Staged,
    pattern: Pattern<'static>,
    [input, output]: [Blocks; 2],
    is_in_place: bool,
    comm: &Comm,
    form: Form,
) -> Result<()> {
    (0..output.counts.len().max(1)).try_for_each(|rank| check_apart(input.of(rank), output.of(rank)))?;
    let step = CollectiveStep::new(comm.channel(form)?, pattern, [input.memory, output.memory])
        .with_blocks([input.counts, output.counts], [input.displacements, output.displacements])
        .in_place_if(is_in_place);
    staged.around(step).perform(form, comm.handle())
}

/// A call that is refused here takes no place among the collectives, so the program can make it again.
fn check_apart(one: Bytes, other: Bytes) -> Result<()> {
    ensure!(!one.overlaps(other), ERR_BUFFER, "the two buffers overlap: give MPI_IN_PLACE for one of them");
    Ok(())
}

fn numbered(side: Side, comm: &Comm) -> Result<impl Iterator<Item = (usize, Buffer)>> {
    Ok(side.blocks(comm.peers())?.into_iter().enumerate())
}

fn by_messages(
    comm: &Comm,
    form: Form,
    write: impl FnOnce(&mut Plan, &Exchange) -> Result<()>,
) -> Result<()> {
    let mut plan = Plan::default();
    write(&mut plan, &Exchange::new(comm, form)?)?;
    plan.perform(form, comm.handle())
}
