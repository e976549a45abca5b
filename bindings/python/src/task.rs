//! Runs a future that awaits the engine's requests, with no thread of its own and no call from the application.
//! The task is the hook of the request that it awaits, so it runs on whichever thread finishes that request.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use crate::lock;

/// The request that it awaits keeps it alive, so it carries on when its other owners drop it.
pub(crate) struct Task<T> {
    state: Mutex<State<T>>,
    /// The thread that raises this from 0 polls the future once for each wake-up. Others return at once, as they must:
    /// any call to the engine may run hooks, so a task can be woken from within its own poll.
    wake_count: AtomicUsize,
}

enum State<T> {
    Running(Pin<Box<dyn Future<Output = T> + Send>>),
    Stopped(Option<T>),
}

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn(future: impl Future<Output = T> + Send + 'static) -> Arc<Task<T>> {
        let task =
            Arc::new(Task { state: Mutex::new(State::Running(Box::pin(future))), wake_count: 0.into() });
        task.wake_by_ref();
        task
    }

    /// Whether it has an output, and that passes this test.
    pub(crate) fn has_output(&self, test: impl FnOnce(&T) -> bool) -> bool {
        matches!(&*lock(&self.state), State::Stopped(Some(output)) if test(output))
    }

    /// Takes the output, or else drops the future. If another thread is polling that, it waits for the poll.
    pub(crate) fn stop(&self) -> Option<T> {
        let state = std::mem::replace(&mut *lock(&self.state), State::Stopped(None));
        if let State::Stopped(output) = state { output } else { None }
    }
}

impl<T: Send + 'static> Wake for Task<T> {
    fn wake(self: Arc<Self>) {
        let mut is_due = self.wake_count.fetch_add(1, Ordering::AcqRel) == 0;
        let waker = Waker::from(self.clone());
        while is_due {
            let mut state = lock(&self.state);
            if let State::Running(future) = &mut *state
                && let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                *state = State::Stopped(Some(output));
            }
            is_due = self.wake_count.fetch_sub(1, Ordering::AcqRel) > 1;
        }
    }
}
