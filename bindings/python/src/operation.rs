//! What a Python request stands for until the application is told its outcome: one of the engine's requests, and
//! what to make of its end.

use std::sync::Arc;

use ringway::Error;
use ringway::raw::{Comm, Completion, RequestId, Requests};

use crate::buffer::{Output, WriteBack};
use crate::error::Failure;
use crate::memory::Memory;
use crate::message::Message;
use crate::object::{Comms, HEADER_BYTES, LargeObject, pickle_of, without_header};
use crate::posted::Posted;
use crate::status::Status;
use crate::task::Task;

/// It has no Python reference, so any thread may use it. It ends in [`finish`](Self::finish) or
/// [`abandon`](Self::abandon).
pub(crate) struct Operation {
    /// Only the task of [`Kind::IntoBuffer`] or [`Kind::Bytes`] shares it.
    posted: Arc<Posted>,
    kind: Kind,
}

pub(crate) enum Kind {
    /// A send, a probe or a collective.
    Plain,
    /// The send of an object that is one message.
    SmallObject,
    /// A receive into the caller's buffer. If it meets a large object, the task discards that as soon as the receive
    /// ends, since the caller may first be waiting for something that needs the object's send to end.
    IntoBuffer(Arc<Comms>, Option<Arc<Task<Option<Failure>>>>),
    /// A receive into new memory. If it meets a large object, the task receives the parts for the same reason. It does not
    /// discard them, since the object goes to the next receive if this one is abandoned.
    Bytes(Arc<Comms>, Option<Arc<Task<Vec<Posted>>>>),
    Claim(Arc<Comms>),
    Split,
    /// A custom request that stands for several steps, which the task takes. A cancel goes to the `first`.
    Steps {
        task: Arc<Task<Ending>>,
        first: RequestId,
        when_dropped: WhenDropped,
    },
}

/// What becomes of an operation whose request is collected before its outcome is reported.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WhenDropped {
    CarryOn,
    /// It carries on unless a cancel wins.
    Cancel,
    /// It is withdrawn, or its message, which the application has not seen, goes to the next receive.
    PassOn,
}

/// How an operation of several steps has ended.
pub(crate) struct Ending {
    pub(crate) result: Result<Status, Failure>,
    /// Requests that are done, and that stay in the engine's table until the application is told the result.
    pub(crate) untaken: Vec<Posted>,
}

pub(crate) type Outcome = Result<(Status, Value), Failure>;

/// What becomes a request's `value`.
pub(crate) enum Value {
    Nothing,
    Bytes(Memory),
    /// A pickle, and then its out-of-band buffers.
    Pickle(Vec<Memory>),
    Message(Message),
    Comm(Arc<Comms>),
}

impl Operation {
    pub(crate) fn new(posted: Posted, kind: Kind) -> Operation {
        Operation { posted: Arc::new(posted), kind }
    }

    /// Starts an operation of several steps. `post` posts the first, and gives its id and a future for the rest.
    pub(crate) fn in_steps<F: Future<Output = Ending> + Send + 'static>(
        comm: &Comm,
        when_dropped: WhenDropped,
        post: impl FnOnce() -> ringway::Result<(RequestId, F)>,
    ) -> ringway::Result<Operation> {
        let posted = Posted::custom(comm)?;
        let (requests, id) = (comm.requests().clone(), posted.id());
        let (first, rest) = post()?;
        let task = Task::spawn(async move {
            let ending = rest.await;
            let _ = requests.end_custom(id);
            ending
        });
        Ok(Operation::new(posted, Kind::Steps { task, first, when_dropped }))
    }

    /// Starts a receive or a collective with `post`. If its output is a copy, it ends only after the write-back.
    pub(crate) fn filling(
        comm: &Comm,
        write_back: Option<WriteBack>,
        post: impl FnOnce() -> ringway::Result<Operation>,
    ) -> ringway::Result<Operation> {
        let Some(write_back) = write_back else { return post() };
        // A cancel does nothing to a collective, or to a receive that is matched.
        Operation::in_steps(comm, WhenDropped::Cancel, || {
            post().map(|operation| (operation.id(), operation.then_write_back(write_back)))
        })
    }

    /// Starts a receive into the caller's buffer.
    pub(crate) fn receive(
        comms: &Arc<Comms>,
        (output, write_back): (Output, Option<WriteBack>),
        post: impl FnOnce(Output) -> ringway::Result<Posted>,
    ) -> ringway::Result<Operation> {
        // The engine discards a head that is too long for the buffer, and a write-back has a task of its own.
        let needs_task = output.len_bytes() >= HEADER_BYTES && write_back.is_none();
        Operation::filling(&comms.user, write_back, || {
            let posted = Arc::new(post(output)?);
            let task = needs_task.then(|| {
                let (posted, comms) = (posted.clone(), comms.clone());
                Task::spawn(async move {
                    let _ = posted.done_unawaited().await;
                    discard_large_object(&posted, &comms)
                })
            });
            Ok(Operation { posted, kind: Kind::IntoBuffer(comms.clone(), task) })
        })
    }

    /// A receive into new memory. One whose caller `waits` at once needs no task.
    pub(crate) fn receiving_bytes(comms: &Arc<Comms>, posted: Posted, waits: bool) -> Operation {
        let posted = Arc::new(posted);
        let task = (!waits).then(|| {
            let (posted, comms) = (posted.clone(), comms.clone());
            Task::spawn(async move {
                let _ = posted.done_unawaited().await;
                // Parts whose receives cannot be posted stay where they are.
                LargeObject::received_by(&posted)
                    .and_then(|object| object.hold(&comms).ok())
                    .unwrap_or_default()
            })
        });
        Operation { posted, kind: Kind::Bytes(comms.clone(), task) }
    }

    pub(crate) fn requests(&self) -> &Requests {
        self.posted.requests()
    }

    /// The request to wait for.
    pub(crate) fn id(&self) -> RequestId {
        self.posted.id()
    }

    pub(crate) fn when_dropped(&self) -> WhenDropped {
        match self.kind {
            Kind::Plain | Kind::SmallObject | Kind::Split => WhenDropped::CarryOn,
            Kind::IntoBuffer(..) => WhenDropped::Cancel,
            Kind::Bytes(..) | Kind::Claim(_) => WhenDropped::PassOn,
            Kind::Steps { when_dropped, .. } => when_dropped,
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.posted.peek().is_some()
    }

    /// This is true of a receive into the caller's buffer even if it has met a large object, since it cannot pass that on.
    pub(crate) fn has_succeeded(&self) -> bool {
        self.posted.peek().is_some_and(|seen| seen.result.is_ok())
            && match &self.kind {
                Kind::Bytes(..) => LargeObject::received_by(&self.posted).is_none(),
                Kind::Steps { task, .. } => task.has_output(|ending| ending.result.is_ok()),
                _ => true,
            }
    }

    /// For a receive, [`is_cancelled`](Self::is_cancelled) tells at once whether this has won.
    pub(crate) fn cancel(&self) {
        let _ = self.requests().cancel(self.first());
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        matches!(self.requests().peek(self.first()), Ok(Some(seen)) if seen.result == Err(Error::Cancelled))
    }

    /// Takes the outcome of an operation that is done. From now on a failure counts as reported, and a message as
    /// received.
    pub(crate) fn finish(self) -> Outcome {
        let large_object = match &self.kind {
            Kind::IntoBuffer(comms, Some(task)) => {
                task.stop().unwrap_or_else(|| discard_large_object(&self.posted, comms))
            }
            Kind::IntoBuffer(comms, None) => discard_large_object(&self.posted, comms),
            Kind::Bytes(comms, task) => {
                // The parts that it holds are passed on, to the receives that discard them.
                task.iter().for_each(|task| drop(task.stop()));
                discard_large_object(&self.posted, comms)
            }
            _ => None,
        };
        let mut completion = Arc::into_inner(self.posted).expect("no task has it any more").take();
        large_object.map_or(Ok(()), Err)?;
        let status = completion.result()?;
        let value = match self.kind {
            Kind::Plain | Kind::IntoBuffer(..) => Value::Nothing,
            Kind::SmallObject => return Ok((without_header(status), Value::Nothing)),
            Kind::Bytes(..) => Value::Bytes(Memory::new(bytes_of(completion), 0)),
            Kind::Claim(comms) => {
                Value::Message(Message::new(completion.take_message().expect("a claim has one"), comms))
            }
            Kind::Split => Value::Comm(Comms::new(completion.take_comm().expect("a split makes one"))?),
            Kind::Steps { task, when_dropped, .. } => {
                let Ending { result, untaken } = task.stop().expect("the task has ended");
                let messages = untaken.into_iter().map(|posted| bytes_of(posted.take())).collect();
                // Of these operations, only the receive of an object has a message to pass on.
                let is_object = when_dropped == WhenDropped::PassOn;
                return Ok((
                    result?,
                    if is_object { Value::Pickle(pickle_of(messages)) } else { Value::Nothing },
                ));
            }
        };
        Ok((status.into(), value))
    }

    /// Lets go of an operation whose outcome the application will never be told.
    pub(crate) fn abandon(self) {
        if self.when_dropped() == WhenDropped::Cancel {
            self.cancel();
        }
        match self.kind {
            Kind::Steps { task, when_dropped: WhenDropped::PassOn, .. } => drop(task.stop()),
            Kind::Bytes(_, Some(task)) => drop(task.stop()),
            _ => {}
        }
    }

    async fn then_write_back(self, write_back: WriteBack) -> Ending {
        if let Err(error) = self.posted.done().await {
            let posted = Arc::into_inner(self.posted).expect("with a write-back, no task shares it");
            return Ending { result: Err(error.into()), untaken: vec![posted] };
        }
        let result = self.finish().map(|(status, _)| status);
        if let Ok(status) = result {
            write_back.perform(status.bytes as usize).await;
        }
        Ending { result, untaken: Vec::new() }
    }

    fn first(&self) -> RequestId {
        if let Kind::Steps { first, .. } = self.kind { first } else { self.id() }
    }
}

/// If this receive has met a large object: lets that object's send end, and gives the receive's failure.
fn discard_large_object(receive: &Posted, comms: &Comms) -> Option<Failure> {
    LargeObject::received_by(receive).map(|object| object.discard(comms))
}

/// The message of a receive into new memory. The null rank's is empty.
fn bytes_of(mut completion: Completion) -> Vec<u8> {
    completion.take_array().map(|array| array.into_vec()).unwrap_or_default()
}
