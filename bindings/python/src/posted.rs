//! One of the engine's requests, together with the buffers that it uses. Every request is posted here.

use std::alloc::Layout;
use std::any::Any;
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use ringway::raw::{
    Collective, Comm, Completion, IdError, Message, Operand, Pattern, Preview, RequestId, Requests, SendMode,
    Unread,
};
use ringway::{ElementType, Result, Source, Tag};

use crate::buffer::{Input, Output};
use crate::object::{Comms, discarding_parts};

/// A request that is in the engine's table until this is taken or dropped.
///
/// Dropping it detaches the request, and leaves the buffers with the engine until that is done. The engine then
/// sees to what the application was never told: `close` reports a failed send, and the next receive gets a message
/// that is in the engine's memory, or the news of a lost rank.
pub(crate) struct Posted {
    requests: Requests,
    /// `RequestId::NONE` once it is taken.
    id: RequestId,
    unread: Unread,
    /// For a receive that may pass the head of an object on: where that object's parts are.
    comms: Option<Weak<Comms>>,
    buffers: Option<Box<dyn Any + Send + Sync>>,
}

impl Posted {
    pub(crate) fn send(comm: &Comm, dest: usize, tag: u64, input: Input, mode: SendMode) -> Result<Posted> {
        // SAFETY: the result owns the input.
        let id = unsafe { comm.isend(dest, tag, input.memory(), mode)? };
        Ok(Posted::new(comm, id).owning(input))
    }

    pub(crate) fn receive(comm: &Comm, source: Source, tag: Tag, output: Output) -> Result<Posted> {
        // SAFETY: the result owns the output.
        let id = unsafe { comm.irecv(source, tag, output.memory())? };
        Ok(Posted::new(comm, id).owning(output))
    }

    pub(crate) fn receive_claimed(message: Message, output: Output) -> Result<Posted> {
        let comm = message.comm().clone();
        // SAFETY: the result owns the output.
        let id = unsafe { message.irecv(output.memory())? };
        Ok(Posted::new(&comm, id).owning(output))
    }

    /// A receive into memory that the engine allocates.
    pub(crate) fn receive_to_fit(comm: &Comm, source: Source, tag: Tag) -> Result<Posted> {
        // SAFETY: it uses no memory of ours.
        let mut posted = Posted::new(comm, unsafe { comm.irecv_to_fit(source, tag, Layout::new::<u8>())? });
        posted.unread = Unread::PassesOn;
        Ok(posted)
    }

    /// The same on the user's communicator. If it passes the head of an object on, and that is then thrown away unread, so are
    /// the parts. The head's send has ended by then, so the sender would not take them back.
    pub(crate) fn receive_head(comms: &Arc<Comms>, source: Source, tag: Tag) -> Result<Posted> {
        let mut posted = Posted::receive_to_fit(&comms.user, source, tag)?;
        posted.comms = Some(Arc::downgrade(comms));
        Ok(posted)
    }

    pub(crate) fn probe(comm: &Comm, source: Source, tag: Tag) -> Result<Posted> {
        // SAFETY: it uses no memory of ours.
        Ok(Posted::new(comm, unsafe { comm.iprobe(source, tag)? }))
    }

    pub(crate) fn claim(comm: &Comm, source: Source, tag: Tag) -> Result<Posted> {
        // SAFETY: it uses no memory of ours.
        Ok(Posted::new(comm, unsafe { comm.iclaim(source, tag)? }))
    }

    /// A collective that works in place has only an output.
    pub(crate) fn collective(
        comm: &Comm,
        pattern: Pattern<'_>,
        input: Option<Input>,
        output: Option<Output>,
    ) -> Result<Posted> {
        let buffers = [input.as_ref(), output.as_ref().map(Output::as_input)];
        let element = buffers.iter().flatten().next().map_or(ElementType::U8, |buffer| buffer.element());
        let [read, written] = buffers.map(|buffer| {
            buffer.map_or(Operand::empty(element), |buffer| Operand::new(buffer.memory(), buffer.element()))
        });
        // SAFETY: the result owns both buffers.
        let id = unsafe { comm.icollective(&Collective::new(pattern, read, written))? };
        Ok(Posted::new(comm, id).owning((input, output)))
    }

    pub(crate) fn split(comm: &Comm, color: u64, key: i64) -> Result<Posted> {
        // SAFETY: it uses no memory of ours.
        Ok(Posted::new(comm, unsafe { comm.isplit(color, key)? }))
    }

    /// A request that is done when [`Requests::end_custom`] says so.
    pub(crate) fn custom(comm: &Comm) -> Result<Posted> {
        // SAFETY: it uses no memory of ours.
        Ok(Posted::new(comm, unsafe { comm.begin_custom()? }))
    }

    pub(crate) fn requests(&self) -> &Requests {
        &self.requests
    }

    pub(crate) fn id(&self) -> RequestId {
        self.id
    }

    /// How it has ended, if it is done. The engine does not count that as telling the application.
    pub(crate) fn peek(&self) -> Option<Preview> {
        self.requests.peek(self.id).ok()?
    }

    /// For a receive that has succeeded: its status, and the first `N` bytes of its message if it has so many.
    pub(crate) fn peek_message<const N: usize>(&self) -> Option<(ringway::Status, Option<[u8; N]>)> {
        let Preview { result, memory, .. } = self.peek()?;
        let status = result.ok()?;
        let is_long_enough = status.bytes.min(memory.len() as u64) >= N as u64;
        // SAFETY: the message has initialised these bytes, and the memory lives as long as `self`.
        Some((status, is_long_enough.then(|| unsafe { memory.cast::<[u8; N]>().read() })))
    }

    pub(crate) fn cancel(&self) {
        let _ = self.requests.cancel(self.id);
    }

    /// Takes a request that is done out of the engine's table, and frees its buffers.
    pub(crate) fn take(mut self) -> Completion {
        let completion = self.requests.test(self.id).ok().flatten().expect("the request is done");
        self.id = RequestId::NONE;
        completion
    }

    /// For a [task](crate::task): waits until it is done, and leaves it in the engine's table.
    pub(crate) async fn done(&self) -> Result<ringway::Status> {
        self.done_by(Requests::add_hook).await
    }

    /// The same for a task that the application does not wait for, so that traces show no wait.
    pub(crate) async fn done_unawaited(&self) -> Result<ringway::Status> {
        self.done_by(Requests::add_observer).await
    }

    async fn done_by(
        &self,
        add: fn(&Requests, RequestId, &Waker) -> Result<bool, IdError>,
    ) -> Result<ringway::Status> {
        poll_fn(|context| match add(&self.requests, self.id, context.waker())? {
            true => Poll::Ready(self.peek().expect("the request is done").result),
            false => Poll::Pending,
        })
        .await
    }

    fn new(comm: &Comm, id: RequestId) -> Posted {
        Posted { requests: comm.requests().clone(), id, unread: Unread::Stays, comms: None, buffers: None }
    }

    fn owning(mut self, buffers: impl Any + Send + Sync) -> Posted {
        self.buffers = Some(Box::new(buffers));
        self
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        if self.id != RequestId::NONE {
            // This fails only in a forked child, where no engine uses the buffers.
            let _ = match self.comms.take() {
                Some(comms) => self.requests.pass_on(self.id, discarding_parts(comms)),
                None => self.requests.detach(self.id, self.unread, self.buffers.take().map(|it| it as _)),
            };
        }
    }
}
