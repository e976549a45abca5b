//! The application's functions, and every call of one. The application vouches that each has the type that MPI gives it.
//!
//! MPICH's wrappers for Fortran and C++ add ways of calling. Some name a *proxy*, which is called in the function's place and
//! converts its arguments. Newer ones give a function that takes a *state*, and a destructor for that.
#![cfg_attr(not(mpich), allow(dead_code, reason = "those ways belong to MPICH's ABI"))]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::{DUP_FN, SUCCESS, Status};
use crate::arguments::Address;
use crate::attributes::seen_by_c;
use crate::errors::{Error, Result};
use crate::handles::Handle;

/// Calls the function at an address with these arguments.
macro_rules! call {
    ($function:expr, ($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {{
        type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
        // SAFETY: see the top of this file.
        unsafe { std::mem::transmute::<*mut (), Function>($function.pointer())($($argument),*) }
    }};
}

/// A function that is called in one of those ways.
struct Function {
    address: Address,
    proxy: OnceLock<Address>,
    /// With its destructor.
    state: Option<(Address, Address)>,
}

pub(crate) struct ErrorCallback(Function);

pub(crate) struct ReduceCallback(Function);

pub(crate) struct AttributeCallbacks {
    copy: Address,
    delete: Address,
    state: Address,
    proxies: OnceLock<[Address; 2]>,
}

pub(crate) struct RequestCallbacks {
    query: Address,
    free: Address,
    cancel: Address,
    state: Address,
    /// They then return their code through one more argument, and take a flag by its address.
    is_fortran: AtomicBool,
}

impl Function {
    fn new(address: Address, state: Option<(Address, Address)>) -> Result<Function> {
        ensure!(address != Address::NULL, ERR_ARG, "the function is a null pointer");
        Ok(Function { address, proxy: OnceLock::new(), state })
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        if let Some((state, destructor)) = self.state.filter(|&(_, destructor)| destructor != Address::NULL) {
            call!(destructor, (state => Address));
        }
    }
}

impl ErrorCallback {
    pub(crate) fn new(function: Address) -> Result<ErrorCallback> {
        Function::new(function, None).map(ErrorCallback)
    }

    pub(crate) fn with_state(
        function: Address,
        destructor: Address,
        state: Address,
    ) -> Result<ErrorCallback> {
        Function::new(function, Some((state, destructor))).map(ErrorCallback)
    }

    pub(crate) fn set_proxy(&self, proxy: Address) {
        let _ = self.0.proxy.set(proxy);
    }

    pub(crate) fn call(&self, mut comm: Handle, mut code: i32) {
        let Function { address, proxy, state } = &self.0;
        match (proxy.get(), state) {
            // Its first argument says that the handle is a communicator's.
            (Some(proxy), _) => {
                call!(proxy, (0 => i32, &mut comm => *mut Handle, &mut code => *mut i32, *address => Address))
            }
            (_, Some((state, _))) => call!(address, (comm => Handle, code => i32, *state => Address)),
            _ => {
                type Variadic = unsafe extern "C" fn(*mut Handle, *mut i32, ...);
                // SAFETY: see the top of this file.
                unsafe {
                    std::mem::transmute::<*mut (), Variadic>(address.pointer())(
                        &mut comm,
                        &mut code,
                        Address::NULL,
                    )
                }
            }
        }
    }
}

impl ReduceCallback {
    pub(crate) fn new(function: Address) -> Result<ReduceCallback> {
        Function::new(function, None).map(ReduceCallback)
    }

    pub(crate) fn with_state(
        function: Address,
        destructor: Address,
        state: Address,
    ) -> Result<ReduceCallback> {
        Function::new(function, Some((state, destructor))).map(ReduceCallback)
    }

    pub(crate) fn set_proxy(&self, proxy: Address) {
        let _ = self.0.proxy.set(proxy);
    }

    pub(crate) fn call(&self, left: Address, right: Address, count: i32, mut datatype: Handle) {
        let Function { address, proxy, state } = &self.0;
        // A function that takes the address of an `int` reads the low half.
        let mut wide = i64::from(count);
        match (proxy.get(), state) {
            (Some(proxy), _) => {
                call!(proxy, (left => Address, right => Address, count => i32, datatype => Handle, *address => Address))
            }
            (_, Some((state, _))) => {
                call!(address, (left => Address, right => Address, wide => i64, datatype => Handle, *state => Address))
            }
            _ => {
                call!(address, (left => Address, right => Address, &mut wide => *mut i64, &mut datatype => *mut Handle))
            }
        }
    }
}

impl AttributeCallbacks {
    pub(crate) fn new(copy: Address, delete: Address, state: Address) -> AttributeCallbacks {
        AttributeCallbacks { copy, delete, state, proxies: OnceLock::new() }
    }

    pub(crate) fn set_proxies(&self, proxies: [Address; 2]) {
        let _ = self.proxies.set(proxies);
    }

    /// Gives the value for a duplicate of `owner`, if it is to have one. A proxy converts the value itself, by its `kind`.
    pub(crate) fn copy(
        &self,
        owner: Handle,
        key: i32,
        kind: i32,
        value: &Address,
    ) -> Result<Option<Address>> {
        let (mut copy, mut flag, state) = (Address::NULL, 0, self.state);
        Error::check(match self.proxies.get() {
            _ if self.copy == Address::NULL => return Ok(None),
            _ if Some(self.copy) == DUP_FN => return Ok(Some(*value)),
            Some([proxy, _]) => call!(proxy, (
                self.copy => Address, owner => Handle, key => i32, state => Address, kind => i32, *value => Address,
                &mut copy => *mut Address, &mut flag => *mut i32
            ) -> i32),
            None => call!(self.copy, (
                owner => Handle, key => i32, state => Address, seen_by_c(kind, value) => Address,
                &mut copy => *mut Address, &mut flag => *mut i32
            ) -> i32),
        })?;
        Ok((flag != 0).then_some(copy))
    }

    pub(crate) fn delete(&self, owner: Handle, key: i32, kind: i32, value: &Address) -> Result<()> {
        let state = self.state;
        Error::check(match self.proxies.get() {
            _ if self.delete == Address::NULL => SUCCESS,
            Some([_, proxy]) => call!(proxy, (
                self.delete => Address, owner => Handle, key => i32, kind => i32, *value => Address, state => Address
            ) -> i32),
            None => {
                call!(self.delete, (owner => Handle, key => i32, seen_by_c(kind, value) => Address, state => Address) -> i32)
            }
        })
    }
}

impl RequestCallbacks {
    pub(crate) fn new([query, free, cancel]: [Address; 3], state: Address) -> RequestCallbacks {
        RequestCallbacks { query, free, cancel, state, is_fortran: AtomicBool::new(false) }
    }

    pub(crate) fn mark_fortran(&self) {
        self.is_fortran.store(true, Ordering::Relaxed);
    }

    pub(crate) fn query(&self, status: &mut Status) -> Result<()> {
        self.run(self.query, |is_fortran, code| match is_fortran {
            true => call!(self.query, (self.state => Address, status => *mut Status, code => *mut i32)),
            false => *code = call!(self.query, (self.state => Address, status => *mut Status) -> i32),
        })
    }

    pub(crate) fn free(&self) -> Result<()> {
        self.run(self.free, |is_fortran, code| match is_fortran {
            true => call!(self.free, (self.state => Address, code => *mut i32)),
            false => *code = call!(self.free, (self.state => Address) -> i32),
        })
    }

    pub(crate) fn cancel(&self, is_complete: bool) -> Result<()> {
        let mut flag = i32::from(is_complete);
        self.run(self.cancel, |is_fortran, code| match is_fortran {
            true => call!(self.cancel, (self.state => Address, &mut flag => *mut i32, code => *mut i32)),
            false => *code = call!(self.cancel, (self.state => Address, flag => i32) -> i32),
        })
    }

    fn run(&self, function: Address, call: impl FnOnce(bool, &mut i32)) -> Result<()> {
        let mut code = SUCCESS;
        if function != Address::NULL {
            call(self.is_fortran.load(Ordering::Relaxed), &mut code);
        }
        Error::check(code)
    }
}
