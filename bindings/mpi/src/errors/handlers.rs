//! Error handlers, and the way of an error to one.

use std::sync::{Arc, LazyLock};

use super::{Error, Result, codes};
use crate::abi::*;
use crate::arguments::{Address, Out};
use crate::callbacks::ErrorCallback;
use crate::comm::Comm;
use crate::handles::{Handle, Held, Kind, Object, Ref, Table};
use crate::job;

pub(crate) enum Errhandler {
    /// It ends the whole job, which `MPI_ERRORS_ABORT` may do too.
    Fatal,
    Return,
    Call(ErrorCallback),
}

/// MPICH's C++ wrappers set it, and throw when they see the code.
const THROW_EXCEPTIONS: Handle = if cfg!(mpich) { Handle::new(0x5400_0002) } else { ERRORS_RETURN };

impl Object for Errhandler {
    const KIND: Kind = Kind::Errhandler;
    const NULL: Handle = ERRHANDLER_NULL;
    const NOUN: (&str, i32) = ("error handler", ERR_ERRHANDLER);

    fn table() -> &'static Table<Errhandler> {
        static TABLE: Table<Errhandler> = Table::new();
        &TABLE
    }

    fn predefined(handle: Handle) -> Result<Option<&'static Arc<Errhandler>>> {
        static BOTH: LazyLock<[Arc<Errhandler>; 2]> =
            LazyLock::new(|| [Errhandler::Fatal, Errhandler::Return].map(Arc::new));
        let returns = handle == ERRORS_RETURN || handle == THROW_EXCEPTIONS;
        Ok((returns || matches!(handle, ERRORS_ARE_FATAL | ERRORS_ABORT))
            .then(|| &BOTH[usize::from(returns)]))
    }
}

/// Gives the error of a call to its handler, and returns its code if that returns.
#[cold]
pub(crate) fn raise(call: &'static str, comm: Handle, error: Error) -> i32 {
    let code = error.to_code(call);
    // An error with no communicator belongs to `MPI_COMM_SELF`. Before MPI 4 it belonged to `MPI_COMM_WORLD`, so programs
    // that never mention the first still get it there.
    let own = Comm::get(error.0.comm.unwrap_or(comm)).ok();
    let of_self = || Comm::get(COMM_SELF).ok().filter(|comm| comm.errhandler().is_some());
    let comm = own.or_else(of_self).or_else(|| Comm::get(COMM_WORLD).ok());
    deliver(comm.as_deref().map(|comm| &**comm), code, error.0.is_consequence);
    code
}

/// Whether a rank that has set this handler, or none, ends the job at an error.
pub(crate) fn is_fatal(handler: Option<&Errhandler>) -> bool {
    matches!(handler, None | Some(Errhandler::Fatal))
}

fn deliver(comm: Option<&Comm>, code: i32, is_consequence: bool) {
    let handler = comm.and_then(Comm::errhandler);
    if let (Some(comm), Some(Errhandler::Call(callback))) = (comm, handler.as_deref()) {
        callback.call(comm.handle(), code);
    } else if is_fatal(handler.as_deref()) {
        job::fail(&codes::describe(code), is_consequence);
    }
}

pub(crate) fn comm_create_errhandler(function: Address, out: Out<Handle>) -> Result<()> {
    Errhandler::Call(ErrorCallback::new(function)?).publish(out)
}

pub(crate) fn comm_set_errhandler(comm: Ref<Comm>, handler: Handle) -> Result<()> {
    Held::new(handler).map(|handler| comm.set_errhandler(Some(handler)))
}

pub(crate) fn comm_get_errhandler(comm: Ref<Comm>, out: Out<Handle>) -> Result<()> {
    let handler = comm.errhandler();
    out.set(handler.as_ref().map_or(ERRORS_ARE_FATAL, Held::handle));
    Errhandler::table().retain(out.get());
    Ok(())
}

pub(crate) fn comm_call_errhandler(comm: Ref<Comm>, code: i32) -> Result<()> {
    if code != SUCCESS || !is_fatal(comm.errhandler().as_deref()) {
        deliver(Some(&comm), code, false);
    }
    Ok(())
}

/// A program frees what `MPI_Comm_get_errhandler` gave it, predefined or not.
pub(crate) fn errhandler_free(handler: Out<Handle>) -> Result<()> {
    Errhandler::get(handler.get())?;
    Errhandler::table().release(handler.replace(ERRHANDLER_NULL));
    Ok(())
}

#[cfg(mpich)]
pub(crate) fn mpix_comm_create_errhandler_x(
    function: Address,
    destructor: Address,
    state: Address,
    out: Out<Handle>,
) -> Result<()> {
    Errhandler::Call(ErrorCallback::with_state(function, destructor, state)?).publish(out)
}

#[cfg(mpich)]
pub(crate) fn mpii_errhandler_set_cxx(handler: Ref<Errhandler>, proxy: Address) -> Result<()> {
    if let Errhandler::Call(callback) = &**handler {
        callback.set_proxy(proxy);
    }
    Ok(())
}
