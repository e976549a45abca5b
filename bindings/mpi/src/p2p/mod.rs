//! Sends and receives.

pub(crate) mod buffered;
pub(crate) mod probes;

use ringway::Tag;
use ringway::raw::SendMode;

use crate::abi::ANY_TAG;
use crate::arguments::Out;
use crate::comm::Comm;
use crate::datatype::memory::{Buffer, Bytes};
use crate::errors::Result;
use crate::handles::{Handle, Ref};
use crate::plan::{Destination, Origin, Plan, Step};
use crate::requests::Request;
use crate::status::{Ended, StatusOut};

/// A ready send is a standard one.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

/// A rank and a tag, as the application has given them.
type Envelope = (i32, i32);

impl Mode {
    #[inline(always)]
    fn of_engine(self) -> Option<SendMode> {
        match self {
            Mode::Standard => Some(SendMode::Standard),
            Mode::Synchronous => Some(SendMode::Synchronous),
            Mode::Buffered => None,
        }
    }
}

#[inline(always)]
pub(crate) fn send(buffer: Buffer, dest: i32, tag: i32, comm: Ref<Comm>, mode: Mode) -> Result<()> {
    let (Some(bytes), Some(mode)) = (buffer.as_bytes(), mode.of_engine()) else {
        return sending(buffer, (dest, tag), &comm, mode)?.run(StatusOut::IGNORE);
    };
    // SAFETY: the application vouches for the buffer.
    unsafe { comm.raw().send(comm.peer(dest)?, checked_tag(tag)?, bytes.pointer(), mode)? };
    Ok(())
}

#[inline(always)]
pub(crate) fn isend(
    buffer: Buffer,
    dest: i32,
    tag: i32,
    comm: Ref<Comm>,
    out: Out<Handle>,
    mode: Mode,
) -> Result<()> {
    let (Some(bytes), Some(mode)) = (buffer.as_bytes(), mode.of_engine()) else {
        return sending(buffer, (dest, tag), &comm, mode)?.start(comm.handle(), out);
    };
    let (dest, tag) = (comm.peer(dest)?, checked_tag(tag)?);
    // SAFETY: the application vouches for the buffer, and the id is given only to this engine.
    Request::plain(comm.handle(), out, || unsafe { comm.raw().isend(dest, tag, bytes.pointer(), mode) })
}

pub(crate) fn send_init(
    buffer: Buffer,
    dest: i32,
    tag: i32,
    comm: Ref<Comm>,
    out: Out<Handle>,
    mode: Mode,
) -> Result<()> {
    sending(buffer, (dest, tag), &comm, mode)?.keep(comm.handle(), out)
}

#[inline(always)]
pub(crate) fn recv(buffer: Buffer, source: i32, tag: i32, comm: Ref<Comm>, status: StatusOut) -> Result<()> {
    let Some(bytes) = buffer.as_bytes() else { return receiving(buffer, (source, tag), &comm)?.run(status) };
    // SAFETY: the application vouches for the buffer.
    Ended::from(unsafe { comm.raw().recv(comm.source(source)?, wanted_tag(tag)?, bytes.pointer()) })
        .report(status)
}

#[inline(always)]
pub(crate) fn irecv(buffer: Buffer, source: i32, tag: i32, comm: Ref<Comm>, out: Out<Handle>) -> Result<()> {
    let Some(bytes) = buffer.as_bytes() else {
        return receiving(buffer, (source, tag), &comm)?.start(comm.handle(), out);
    };
    let (source, tag) = (comm.source(source)?, wanted_tag(tag)?);
    // SAFETY: the application vouches for the buffer, and the id is given only to this engine.
    Request::plain(comm.handle(), out, || unsafe { comm.raw().irecv(source, tag, bytes.pointer()) })
}

pub(crate) fn recv_init(
    buffer: Buffer,
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    out: Out<Handle>,
) -> Result<()> {
    receiving(buffer, (source, tag), &comm)?.keep(comm.handle(), out)
}

pub(crate) fn sendrecv(
    from: Buffer,
    dest: i32,
    send_tag: i32,
    into: Buffer,
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    status: StatusOut,
) -> Result<()> {
    exchanging(Some(from), (dest, send_tag), into, (source, tag), &comm)?.run(status)
}

pub(crate) fn isendrecv(
    from: Buffer,
    dest: i32,
    send_tag: i32,
    into: Buffer,
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    out: Out<Handle>,
) -> Result<()> {
    exchanging(Some(from), (dest, send_tag), into, (source, tag), &comm)?.start(comm.handle(), out)
}

pub(crate) fn sendrecv_replace(
    buffer: Buffer,
    dest: i32,
    send_tag: i32,
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    status: StatusOut,
) -> Result<()> {
    exchanging(None, (dest, send_tag), buffer, (source, tag), &comm)?.run(status)
}

pub(crate) fn isendrecv_replace(
    buffer: Buffer,
    dest: i32,
    send_tag: i32,
    source: i32,
    tag: i32,
    comm: Ref<Comm>,
    out: Out<Handle>,
) -> Result<()> {
    exchanging(None, (dest, send_tag), buffer, (source, tag), &comm)?.start(comm.handle(), out)
}

#[inline(always)]
pub(crate) fn checked_tag(tag: i32) -> Result<u64> {
    tag.try_into().map_err(|_| error!(ERR_TAG, "a tag of {tag} is negative"))
}

#[inline(always)]
fn wanted_tag(tag: i32) -> Result<Tag> {
    if tag == ANY_TAG { Ok(Tag::Any) } else { checked_tag(tag).map(Tag::Is) }
}

fn destination((rank, tag): Envelope, comm: &Comm) -> Result<Destination> {
    Ok(Destination { comm: comm.raw().clone(), rank: comm.peer(rank)?, tag: checked_tag(tag)? })
}

fn origin((rank, tag): Envelope, comm: &Comm) -> Result<Origin> {
    Ok(Origin::Matching(comm.raw().clone(), comm.source(rank)?, wanted_tag(tag)?))
}

#[inline(never)]
fn sending(buffer: Buffer, to: Envelope, comm: &Ref<Comm>, mode: Mode) -> Result<Plan> {
    let (mut plan, to) = (Plan::default(), destination(to, comm)?);
    match mode.of_engine() {
        Some(mode) => plan.send(to, &buffer, mode)?,
        None => plan.push(Step::Buffered(to, buffer, comm.clone().into_owned())),
    }
    Ok(plan)
}

#[inline(never)]
fn receiving(buffer: Buffer, from: Envelope, comm: &Comm) -> Result<Plan> {
    let mut plan = Plan::default();
    plan.receive(origin(from, comm)?, buffer).map(|()| plan)
}

/// With nothing to send `from`, it sends what the receive replaces.
fn exchanging(
    from: Option<Buffer>,
    dest: Envelope,
    into: Buffer,
    source: Envelope,
    comm: &Comm,
) -> Result<Plan> {
    let (mut plan, to, origin) = (Plan::default(), destination(dest, comm)?, origin(source, comm)?);
    let outgoing = match &from {
        _ if to.is_nobody() => Bytes::EMPTY,
        Some(buffer) => plan.input(buffer)?,
        None => plan.copy_of(&into)?,
    };
    plan.receive(origin, into)?;
    plan.push(Step::Send(to, outgoing, SendMode::Standard));
    Ok(plan)
}
