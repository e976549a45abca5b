//! Requests of different kinds under one type, so that they can be waited for together.

use std::any::Any;
use std::fmt;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::{Absorb, Custody, Request, Stage};
use crate::Status;
use crate::api::group::Group;
use crate::runtime::Gain;

/// The buffer of a request that went through [`Request::erase`].
pub struct AnyBuffer(Box<dyn Contents>);

trait Contents: Any + Send {
    fn absorb(&mut self, gain: Gain, status: Status, group: &Arc<Group>);
}

/// `repr(C)` keeps the layout of `Typed<MaybeUninit<B>, B>` that of `Typed<B, B>`.
#[repr(C)]
struct Typed<Held, B> {
    buffer: Held,
    absorb: Option<Absorb<B>>,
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
        assert!(!matches!(self.stage, Stage::Spent), "a request was used after it gave its outcome");
        let stage = std::mem::replace(&mut self.stage, Stage::Spent);
        // It moves inside its wrapper, since the engine may be using the memory that it owns.
        let buffer = std::mem::replace(&mut self.buffer, MaybeUninit::uninit());
        let moved = Box::into_raw(Box::new(Typed { buffer, absorb: self.custody.absorb }));
        // SAFETY: the request was not spent, so the buffer is initialised. The two layouts are the same.
        let typed = unsafe { Box::from_raw(moved.cast::<Typed<B, B>>()) };
        let custody = Custody {
            // A request that its scope waits for is still left to that scope.
            bequeath: self.custody.bequeath.and(Custody::<AnyBuffer>::owned().bequeath),
            absorb: Some(|buffer: &mut AnyBuffer, gain, status, group| buffer.0.absorb(gain, status, group)),
            unseen: self.custody.unseen,
        };
        Request { group: self.group.clone(), stage, buffer: MaybeUninit::new(AnyBuffer(typed)), custody }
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
    fn absorb(&mut self, gain: Gain, status: Status, group: &Arc<Group>) {
        self.absorb.inspect(|absorb| absorb(&mut self.buffer, gain, status, group));
    }
}

impl fmt::Debug for AnyBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyBuffer").finish_non_exhaustive()
    }
}
