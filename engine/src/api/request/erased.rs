//! Requests of different kinds under one type, so that they can be waited for together.

use std::any::Any;
use std::fmt;
use std::mem::MaybeUninit;

use super::{Fill, Handling, Request, State};
use crate::raw::Completion;

/// The buffer of a request that went through [`Request::erase`].
pub struct AnyBuffer(Box<dyn Contents>);

trait Contents: Any + Send {
    fn fill(&mut self, completion: &mut Completion);
}

/// `repr(C)` keeps the layout of `Typed<MaybeUninit<B>, B>` that of `Typed<B, B>`.
#[repr(C)]
struct Typed<Held, B> {
    buffer: Held,
    fill: Option<Fill<B>>,
}

impl<B: Send + 'static> Request<B> {
    /// Hides the buffer's type, so that requests of any kinds fit one [`wait_any`](crate::wait_any) or one
    /// [`CompletionQueue`](crate::CompletionQueue). It costs an allocation.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let mut requests = vec![world.irecv_vec::<u16>(0, 7).erase(), world.ibarrier().erase()];
    /// assert_eq!(ringway::wait_any(&mut requests).map(|(index, _)| index), Some(1));
    /// world.send(0, 7, &[9u16])?;
    /// assert_eq!(requests.remove(0).wait()?.buffer.downcast::<Vec<u16>>().ok(), Some(vec![9]));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn erase(mut self) -> Request<AnyBuffer> {
        assert!(!matches!(self.state, State::Spent), "a request was used after it gave its outcome");
        let state = std::mem::replace(&mut self.state, State::Spent);
        // It moves inside its wrapper, since the engine may be using the memory that it owns.
        let buffer = std::mem::replace(&mut self.buffer, MaybeUninit::uninit());
        let moved = Box::into_raw(Box::new(Typed { buffer, fill: self.handling.fill }));
        // SAFETY: the request was not spent, so the buffer is initialised. The two layouts are the same.
        let typed = unsafe { Box::from_raw(moved.cast::<Typed<B, B>>()) };
        let handling = Handling {
            // A request that its scope waits for is still left to that scope.
            boxed: self.handling.boxed.and(Handling::<AnyBuffer>::owned().boxed),
            fill: Some(|buffer: &mut AnyBuffer, completion| buffer.0.fill(completion)),
            unread: self.handling.unread,
        };
        Request {
            requests: self.requests.clone(),
            state,
            buffer: MaybeUninit::new(AnyBuffer(typed)),
            handling,
        }
    }
}

impl AnyBuffer {
    /// The buffer, if it is a `B`.
    pub fn downcast<B: 'static>(self) -> Result<B, AnyBuffer> {
        if !(&*self.0 as &dyn Any).is::<Typed<B, B>>() {
            return Err(self);
        }
        let typed = (self.0 as Box<dyn Any>).downcast::<Typed<B, B>>();
        Ok(typed.expect("the type was checked").buffer)
    }
}

impl<B: Send + 'static> Contents for Typed<B, B> {
    fn fill(&mut self, completion: &mut Completion) {
        self.fill.inspect(|fill| fill(&mut self.buffer, completion));
    }
}

impl fmt::Debug for AnyBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyBuffer").finish_non_exhaustive()
    }
}
