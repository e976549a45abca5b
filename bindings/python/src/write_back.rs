//! An operation whose output is a copy ends only once the values are in the caller's buffer.

use std::sync::Arc;

use crate::buffer::{SHORT_COPY_BYTES, WriteBack};
use crate::errand::Errand;
use crate::operation::{Ending, Operation, Pace, Yield};
use crate::request::{Request, Status, WhenDropped};

struct WritingBack<O> {
    operation: O,
    /// Taken when the operation has succeeded.
    write_back: Option<WriteBack>,
    /// A long copy has a thread of its own: this one may be a progress thread, or hold the GIL.
    copying: Option<(Errand<()>, Status)>,
}

impl Request {
    /// The request of an operation that fills a buffer of the caller's.
    pub(crate) fn filling(
        operation: impl Operation + 'static,
        write_back: Option<WriteBack>,
        when_dropped: WhenDropped,
    ) -> Request {
        if write_back.is_none() {
            return Request::with(operation, when_dropped);
        }
        Request::with(WritingBack { operation, write_back, copying: None }, when_dropped).in_background()
    }
}

impl<O: Operation> Operation for WritingBack<O> {
    fn advance(&mut self, pace: Pace<'_>) -> Option<Ending> {
        if self.copying.is_none() {
            let status = match self.operation.advance(pace)? {
                Ok(status) => status,
                failed => return Some(failed),
            };
            let (write_back, len_bytes) = (Arc::new(self.write_back.take()?), status.bytes as usize);
            let shared = write_back.clone();
            let thread = (len_bytes > SHORT_COPY_BYTES)
                .then(|| Errand::spawn("ringway-copy", move || shared.perform(len_bytes)));
            let Some(Ok(errand)) = thread else {
                write_back.perform(len_bytes);
                return Some(Ok(status));
            };
            self.copying = Some((errand, status));
        }
        let (errand, status) = self.copying.as_ref()?;
        match pace {
            Pace::Wake(waker) => errand.watch(waker).then_some(Ok(*status)),
            // The caller's wait goes on with a waker.
            Pace::WaitUntil(_) => None,
        }
    }

    fn cancel(&mut self) {
        self.operation.cancel();
    }

    fn acknowledge(&mut self) -> Yield {
        self.operation.acknowledge()
    }
}
