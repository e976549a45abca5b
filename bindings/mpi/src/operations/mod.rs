//! The operations of reductions: their handles, and how one is applied to a datatype.

mod kernels;
mod user;

use std::sync::{Arc, LazyLock};

use ringway::raw::{self, Reducer};
use ringway::{ElementType, Op};

use crate::abi::*;
use crate::arguments::{Address, Out};
use crate::callbacks::ReduceCallback;
use crate::datatype::Datatype;
use crate::datatype::memory::Buffer;
use crate::errors::Result;
use crate::handles::{Handle, Kind, Object, Ref, Table};

pub(crate) enum Operation {
    Predefined(Handle),
    User { callback: ReduceCallback, commutes: bool },
}

/// An operation on the packed data of one datatype.
#[derive(Clone)]
pub(crate) enum Reduction {
    /// One that the engine has.
    Native(Op, ElementType),
    Function(Reducer),
}

impl Object for Operation {
    const KIND: Kind = Kind::Op;
    const NULL: Handle = OP_NULL;
    const NOUN: (&str, i32) = ("operation", ERR_OP);

    fn table() -> &'static Table<Operation> {
        static TABLE: Table<Operation> = Table::new();
        &TABLE
    }

    fn predefined(handle: Handle) -> Result<Option<&'static Arc<Operation>>> {
        const ALL: [Handle; 14] =
            [SUM, MAX, MIN, PROD, LAND, LOR, LXOR, BAND, BOR, BXOR, MINLOC, MAXLOC, REPLACE, NO_OP];
        static OBJECTS: LazyLock<[Arc<Operation>; 14]> =
            LazyLock::new(|| ALL.map(|own| Operation::Predefined(own).into()));
        Ok(ALL.iter().position(|&own| own == handle).map(|place| &OBJECTS[place]))
    }
}

impl Reduction {
    pub(crate) fn new(operation: &Arc<Operation>, datatype: &Arc<Datatype>) -> Result<Reduction> {
        match &**operation {
            Operation::Predefined(REPLACE | NO_OP) => {
                Err(error!(ERR_OP, "this operation is only for one-sided calls"))
            }
            _ if datatype.layout().size_bytes() == 0 => Ok(Reduction::Native(Op::BitOr, ElementType::U8)),
            &Operation::Predefined(handle) => (datatype.layout().element())
                .and_then(|element| kernels::find(handle, element))
                .ok_or_else(|| error!(ERR_OP, "the operation is not defined on this datatype")),
            &Operation::User { commutes, .. } => {
                user::reducer(operation.clone(), commutes, datatype).map(Reduction::Function)
            }
        }
    }

    /// The size of what it combines, in which the engine counts.
    pub(crate) fn element_bytes(&self) -> usize {
        match self {
            Reduction::Native(_, element) => element.size_bytes(),
            Reduction::Function(reducer) => reducer.element_bytes(),
        }
    }
}

pub(crate) fn op_create(function: Address, commutes: bool, out: Out<Handle>) -> Result<()> {
    Operation::User { callback: ReduceCallback::new(function)?, commutes }.publish(out)
}

pub(crate) use op_create as op_create_c;

pub(crate) fn op_free(operation: Out<Handle>) -> Result<()> {
    Operation::free(operation)
}

pub(crate) fn op_commutative(operation: Ref<Operation>, flag: Out<i32>) -> Result<()> {
    let is_ordered = matches!(
        **operation,
        Operation::User { commutes: false, .. } | Operation::Predefined(REPLACE | NO_OP)
    );
    flag.set((!is_ordered).into());
    Ok(())
}

pub(crate) fn reduce_local(
    left: Address,
    right: Address,
    count: i64,
    handle: Handle,
    op: Ref<Operation>,
) -> Result<()> {
    let datatype = Datatype::committed(handle)?;
    let (source, target) =
        (Buffer::new(left, count, datatype.clone())?, Buffer::new(right, count, datatype.clone())?);
    ensure!(left != right || source.len_bytes() == 0, ERR_BUFFER, "the two buffers are the same");
    let reduction = match &**op {
        Operation::User { callback, .. } => {
            user::call(callback, [left, right], source.count(), &datatype);
            return Ok(());
        }
        Operation::Predefined(NO_OP) => return Ok(()),
        Operation::Predefined(REPLACE) => return source.packed().map(|packed| target.unpack(packed.bytes())),
        Operation::Predefined(_) => Reduction::new(&op, &datatype)?,
    };
    // The copies also let the two buffers overlap.
    let packed = [source.packed()?, target.packed()?];
    // SAFETY: both have just been filled, and nothing else knows of them.
    let (left, right) = unsafe { (&*packed[0].bytes().pointer(), &mut *packed[1].bytes().pointer()) };
    match reduction {
        Reduction::Native(op, element) => raw::combine(op, element, left, right),
        Reduction::Function(reducer) => assert!(reducer.apply(left, right)),
    }
    target.unpack(packed[1].bytes());
    Ok(())
}

#[cfg(mpich)]
pub(crate) fn mpix_op_create_x(
    function: Address,
    destructor: Address,
    commutes: bool,
    state: Address,
    out: Out<Handle>,
) -> Result<()> {
    Operation::User { callback: ReduceCallback::with_state(function, destructor, state)?, commutes }
        .publish(out)
}

#[cfg(mpich)]
pub(crate) fn mpii_op_set_cxx(operation: Ref<Operation>, proxy: Address) -> Result<()> {
    if let Operation::User { callback, .. } = &**operation {
        callback.set_proxy(proxy);
    }
    Ok(())
}
