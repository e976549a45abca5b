//! What a call has to do, written down before any of it is done: the same plan serves its blocking, its non-blocking and its
//! persistent form.
//!
//! A plan is a list of [steps](Step) in *stages*. The transfers of a stage run together, and the next stage begins when they have
//! all ended. The engine's collectives must begin in the order of the calls, so they are always in the first.

mod run;
mod started;
mod step;

use std::sync::Arc;

use ringway::raw::SendMode;
use smallvec::SmallVec;

pub(crate) use self::started::{Started, Work};
pub(crate) use self::step::{CollectiveStep, Destination, Origin, Step};
use crate::arguments::Out;
use crate::datatype::memory::{Buffer, Bytes, Staging};
use crate::errors::Result;
use crate::handles::Handle;
use crate::requests::Request;
use crate::status::StatusOut;

#[derive(Default)]
pub(crate) struct Plan {
    steps: SmallVec<[Step; 2]>,
    /// What its steps work on, besides the application's buffers.
    staging: Vec<Staging>,
}

/// Which of a collective's calls this is.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Blocking,
    Nonblocking(Out<Handle>),
    Persistent(Out<Handle>),
}

impl Plan {
    #[inline]
    pub(crate) fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// Memory that lives as long as the plan.
    pub(crate) fn stage(&mut self, len_bytes: usize) -> Result<Bytes> {
        let staging = Staging::new(len_bytes)?;
        let bytes = staging.bytes();
        self.staging.push(staging);
        Ok(bytes)
    }

    /// A buffer's data in one piece. If it is not, a step packs it.
    pub(crate) fn input(&mut self, buffer: &Buffer) -> Result<Bytes> {
        buffer.as_bytes().map_or_else(|| self.copy_of(buffer), Ok)
    }

    /// Packs it in any case.
    pub(crate) fn copy_of(&mut self, buffer: &Buffer) -> Result<Bytes> {
        self.stage(buffer.len_bytes()).inspect(|&packed| self.push(Step::Pack(buffer.clone(), packed)))
    }

    pub(crate) fn send(&mut self, to: Destination, buffer: &Buffer, mode: SendMode) -> Result<()> {
        let bytes = if to.is_nobody() { Bytes::EMPTY } else { self.input(buffer)? };
        self.push(Step::Send(to, bytes, mode));
        Ok(())
    }

    pub(crate) fn receive(&mut self, from: Origin, buffer: Buffer) -> Result<()> {
        let step = match buffer.as_bytes() {
            Some(bytes) => Step::Receive(from, bytes, None),
            None => Step::Receive(from, self.stage(buffer.len_bytes())?, Some(buffer)),
        };
        self.push(step);
        Ok(())
    }

    /// Carries it out as a collective of `comm`.
    pub(crate) fn perform(self, form: Form, comm: Handle) -> Result<()> {
        match form {
            Form::Blocking => self.run(StatusOut::IGNORE),
            Form::Nonblocking(request) => self.start(comm, request),
            Form::Persistent(request) => self.keep(comm, request),
        }
    }

    /// Carries it out, and waits. The status is that of its receive.
    pub(crate) fn run(&self, status: StatusOut) -> Result<()> {
        run::to_end(self)?.report(status)
    }

    /// Starts it, and gives the application a request.
    pub(crate) fn start(self, comm: Handle, request: Out<Handle>) -> Result<()> {
        Request::make(comm, request, |request| {
            Started::new(Arc::new(self)).map(|started| request.activate(started))
        })
    }

    /// Gives the application a request that can be started again and again.
    pub(crate) fn keep(self, comm: Handle, request: Out<Handle>) -> Result<()> {
        Request::make(comm, request, |request| {
            request.make_persistent(Arc::new(self));
            Ok(())
        })
    }
}
