//! Probes, and the messages that matched probes take out of matching.

use std::sync::Mutex;

use ringway::{NULL_RANK, Tag, raw};

use super::wanted_tag;
use crate::abi::{COMM_SELF, ERR_REQUEST, MESSAGE_NO_PROC, MESSAGE_NULL};
use crate::arguments::Out;
use crate::comm::Comm;
use crate::datatype::memory::Buffer;
use crate::errors::Result;
use crate::handles::{Handle, Held, Kind, Object, Ref, Table};
use crate::job::Job;
use crate::lock;
use crate::plan::{Origin, Plan};
use crate::requests::Request;
use crate::requests::completion::answer;
use crate::status::StatusOut;

struct Message {
    claimed: Mutex<Option<raw::Message>>,
    comm: Held<Comm>,
}

impl Object for Message {
    const KIND: Kind = Kind::Message;
    const NULL: Handle = MESSAGE_NULL;
    const NOUN: (&str, i32) = ("message", ERR_REQUEST);

    fn table() -> &'static Table<Message> {
        static TABLE: Table<Message> = Table::new();
        &TABLE
    }
}

pub(crate) fn probe(source: i32, tag: i32, comm: Ref<Comm>, status: StatusOut) -> Result<()> {
    // SAFETY: the id stays here.
    let id = unsafe { comm.raw().iprobe(comm.source(source)?, wanted_tag(tag)?)? };
    status.write(comm.raw().requests().wait(id)?.result()?.into())
}

pub(crate) fn iprobe(
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    flag: Out<i32>,
    status: StatusOut,
) -> Result<()> {
    let found = comm.raw().try_probe(comm.source(source)?, wanted_tag(tag)?)?;
    answer(flag, found.is_some())?;
    found.map_or(Ok(()), |found| status.write(found.into()))
}

pub(crate) fn mprobe(
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    out: Out<Handle>,
    status: StatusOut,
) -> Result<()> {
    // SAFETY: the id stays here.
    let id = unsafe { comm.raw().iclaim(comm.source(source)?, wanted_tag(tag)?)? };
    let mut completion = comm.raw().requests().wait(id)?;
    completion.result()?;
    publish(completion.take_message().expect("the claim has succeeded"), &comm, out, status)
}

pub(crate) fn improbe(
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    flag: Out<i32>,
    out: Out<Handle>,
    status: StatusOut,
) -> Result<()> {
    let found = comm.raw().try_claim(comm.source(source)?, wanted_tag(tag)?)?;
    answer(flag, found.is_some())?;
    out.set(MESSAGE_NULL);
    found.map_or(Ok(()), |found| publish(found, &comm, out, status))
}

pub(crate) fn mrecv(buffer: Buffer, message: Out<Handle>, status: StatusOut) -> Result<()> {
    let (plan, comm) = receiving(buffer, message)?;
    plan.run(status).map_err(|error| error.on(comm.handle()).keeping(Some(comm)))
}

pub(crate) fn imrecv(buffer: Buffer, message: Out<Handle>, request: Out<Handle>) -> Result<()> {
    let (plan, comm) = receiving(buffer, message)?;
    plan.start(comm.handle(), request)?;
    Request::get(request.get()).map(|request| request.keep_comm(comm))
}

fn publish(message: raw::Message, comm: &Comm, out: Out<Handle>, status: StatusOut) -> Result<()> {
    let found = message.status();
    out.set(MESSAGE_NO_PROC);
    if found.source != NULL_RANK {
        Message { claimed: Mutex::new(Some(message)), comm: Held::new(comm.handle())? }.publish(out)?;
    }
    status.write(found.into())
}

/// Gives the message's communicator too.
fn receiving(buffer: Buffer, handle: Out<Handle>) -> Result<(Plan, Held<Comm>)> {
    let (origin, comm) = if handle.get() == MESSAGE_NO_PROC {
        (Origin::Matching(Job::get()?.root().clone(), NULL_RANK.into(), Tag::Any), Held::new(COMM_SELF)?)
    } else {
        let message = Message::get(handle.get())?;
        let claimed = lock(&message.claimed)
            .take()
            .ok_or_else(|| error!(ERR_REQUEST, "another thread has received it"))?;
        Message::free(handle)?;
        (Origin::Claimed(Mutex::new(Some(claimed))), message.comm.clone())
    };
    handle.set(MESSAGE_NULL);
    let mut plan = Plan::default();
    plan.receive(origin, buffer).map(|()| (plan, comm))
}
