//! Reductions and scans.

use ringway::Op;
use ringway::raw::Pattern;

use super::Role;
use super::exchange::Exchange;
use super::staged::{Access, Staged};
use crate::abi::IN_PLACE;
use crate::arguments::{Address, Counts, count};
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::datatype::layout::{add, multiply};
use crate::datatype::memory::{Buffer, Bytes};
use crate::errors::Result;
use crate::handles::{Handle, Ref};
use crate::operations::{Operation, Reduction};
use crate::plan::{CollectiveStep, Form, Plan, Step};

/// The arguments that all of them have.
struct Call<'a> {
    from: Address,
    into: Address,
    datatype: Ref<Datatype>,
    reduction: Reduction,
    comm: &'a Comm,
    form: Form,
}

/// Defines one that has a count and no root.
macro_rules! rootless {
    ($($name:ident: |$call:ident, $count:ident| $body:expr;)*) => {$(
        pub(crate) fn $name(
            from: Address,
            into: Address,
            $count: i64,
            datatype: Handle,
            op: Ref<Operation>,
            comm: Ref<Comm>,
            form: Form,
        ) -> Result<()> {
            let $call = Call::new([from, into], datatype, &op, &comm, form)?;
            $body
        }
    )*};
}

rootless! {
    allreduce: |call, len| match call.comm.is_inter() {
        true => call.across_groups(len, 0, len),
        false => call.whole(Pattern::Allreduce { op: call.op() }, len, true),
    };
    scan: |call, len| call.comm.require_intra().and_then(|()| call.whole(Pattern::Scan { op: call.op() }, len, true));
    exscan: |call, len| {
        call.comm.require_intra().and_then(|()| call.whole(Pattern::Exscan { op: call.op() }, len, call.comm.rank() > 0))
    };
    reduce_scatter_block: |call, len| {
        let total = multiply(count(len)? as i64, call.comm.size() as i64)?;
        call.scattered(Pattern::ReduceScatter { op: call.op() }, total, len * call.comm.rank() as i64, len, Vec::new())
    };
}

pub(crate) fn reduce(
    from: Address,
    into: Address,
    len: i64,
    datatype: Handle,
    op: Ref<Operation>,
    root: i32,
    comm: Ref<Comm>,
    form: Form,
) -> Result<()> {
    let role = Role::new(root, &comm)?;
    let exchange = comm.is_inter().then(|| Exchange::new(&comm, form)).transpose()?;
    let call = || Call::new([from, into], datatype, &op, &comm, form);
    let mut plan = Plan::default();
    match (exchange, role) {
        (None, _) => {
            ensure!(
                role == Role::Root || from != IN_PLACE,
                ERR_BUFFER,
                "only the root may give MPI_IN_PLACE"
            );
            let call = call()?;
            return call.whole(
                Pattern::Reduce { root: root as usize, op: call.op() },
                len,
                role == Role::Root,
            );
        }
        (Some(exchange), Role::Root) => exchange.collect(&mut plan, [(0, call()?.buffer(into, len)?)])?,
        (Some(exchange), Role::Member(root)) => {
            let call = call()?;
            let result = call.within_group(&mut plan, Pattern::Reduce { root: 0, op: call.op() }, len)?;
            exchange.spread(&mut plan, result, (comm.rank() == 0).then_some(root));
        }
        (Some(_), Role::Bystander) => {}
    }
    plan.perform(form, comm.handle())
}

pub(crate) fn reduce_scatter(
    from: Address,
    into: Address,
    counts: Counts,
    datatype: Handle,
    op: Ref<Operation>,
    comm: Ref<Comm>,
    form: Form,
) -> Result<()> {
    let (call, counts) = (Call::new([from, into], datatype, &op, &comm, form)?, counts.first(comm.size())?);
    let sum = |counts: &[i64]| counts.iter().try_fold(0, |sum, &len| add(sum, count(len)? as i64));
    let (total, size_bytes) = (sum(&counts)?, call.datatype.layout().size_bytes());
    multiply(total, size_bytes)?;
    let elements =
        counts.iter().map(|len| (len * size_bytes) as usize / call.reduction.element_bytes()).collect();
    let pattern = Pattern::ReduceScatterv { op: call.op(), counts: &[] };
    call.scattered(pattern, total, sum(&counts[..comm.rank()])?, counts[comm.rank()], elements)
}

impl<'a> Call<'a> {
    #[inline]
    fn new(
        [from, into]: [Address; 2],
        datatype: Handle,
        op: &Ref<Operation>,
        comm: &'a Comm,
        form: Form,
    ) -> Result<Call<'a>> {
        let datatype = Datatype::committed(datatype)?;
        Ok(Call { from, into, reduction: Reduction::new(op, &datatype)?, datatype, comm, form })
    }

    /// The engine ignores it if it is given a function.
    fn op(&self) -> Op {
        if let Reduction::Native(op, _) = self.reduction { op } else { Op::Sum }
    }

    #[inline]
    fn buffer(&self, address: Address, len: i64) -> Result<Buffer> {
        Buffer::new(address, len, self.datatype.clone())
    }

    #[inline]
    fn step(&self, pattern: Pattern<'static>, buffers: [Bytes; 2]) -> Result<Box<CollectiveStep>> {
        Ok(CollectiveStep::new(self.comm.channel(self.form)?, pattern, buffers)
            .reducing(self.reduction.clone()))
    }

    fn check_apart(&self, len: i64) -> Result<()> {
        let is_apart = self.from != self.into || len == 0 || self.datatype.layout().size_bytes() == 0;
        ensure!(is_apart, ERR_BUFFER, "the two buffers are the same: give MPI_IN_PLACE as the first");
        Ok(())
    }

    /// For a result that is as long as the input.
    #[inline]
    fn whole(&self, pattern: Pattern<'static>, len: i64, gets_result: bool) -> Result<()> {
        let mut staged = Staged::default();
        let buffers = if self.from == IN_PLACE {
            let access = if gets_result { Access::Both } else { Access::Reads };
            [Bytes::EMPTY, staged.buffer(self.buffer(self.into, len)?, access)?]
        } else if gets_result {
            let (from, into) = (self.buffer(self.from, len)?, self.buffer(self.into, len)?);
            self.check_apart(len)?;
            [staged.buffer(from, Access::Reads)?, staged.buffer(into, Access::Writes)?]
        } else {
            [staged.buffer(self.buffer(self.from, len)?, Access::Reads)?, Bytes::EMPTY]
        };
        staged.around(self.step(pattern, buffers)?).perform(self.form, self.comm.handle())
    }

    /// For a result of `total` copies of the datatype, of which this rank gets `len` from `first` on.
    fn scattered(
        &self,
        pattern: Pattern<'static>,
        total: i64,
        first: i64,
        len: i64,
        elements: Vec<usize>,
    ) -> Result<()> {
        if self.comm.is_inter() {
            return self.across_groups(total, first, len);
        }
        let mut staged = Staged::default();
        // Programs count on the rest of the buffer staying as it was, which it would not if the engine worked in place.
        let input = match self.from {
            IN_PLACE => staged.copy_of(&self.buffer(self.into, total)?)?,
            from => self
                .check_apart(len)
                .and_then(|()| staged.buffer(self.buffer(from, total)?, Access::Reads))?,
        };
        let buffers = [input, staged.buffer(self.buffer(self.into, len)?, Access::Writes)?];
        let step = self.step(pattern, buffers)?.with_blocks([elements, Vec::new()], [None, None]);
        staged.around(step).perform(self.form, self.comm.handle())
    }

    /// The same on an intercommunicator: each group reduces its own data, and its ranks share out the sending of that.
    fn across_groups(&self, total: i64, first: i64, len: i64) -> Result<()> {
        let (mut plan, comm, into) = (Plan::default(), self.comm, self.buffer(self.into, len)?);
        let own = self.within_group(&mut plan, Pattern::Allreduce { op: self.op() }, total)?;
        let (theirs, exchange) = (plan.stage(own.len())?, Exchange::new(comm, self.form)?);
        plan.push(Step::Receive(exchange.from(comm.rank() % comm.peers(), 0), theirs, None));
        exchange.spread(&mut plan, own, (comm.rank()..comm.peers()).step_by(comm.size()));
        plan.push(Step::Fence);
        let start = first * self.datatype.layout().size_bytes();
        plan.push(Step::Unpack(theirs.part(start as usize, into.len_bytes()), into));
        plan.perform(self.form, comm.handle())
    }

    /// A stage that reduces the input within this rank's group. Gives where the result will be.
    fn within_group(&self, plan: &mut Plan, pattern: Pattern<'static>, len: i64) -> Result<Bytes> {
        let bytes = plan.copy_of(&self.buffer(self.from, len)?)?;
        plan.push(Step::Collective(self.step(pattern, [Bytes::EMPTY, bytes])?));
        plan.push(Step::Fence);
        Ok(bytes)
    }
}
