//! Requests on borrowed slices. A borrow guarded only by a handle's `Drop` could be leaked, so the borrow is
//! tied to a closure instead, as in `std::thread::scope`.

mod verdict;

use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};

use bytemuck::Pod;

use self::verdict::Verdict;
use super::buffer::{bytes_of, bytes_of_mut};
use super::request::Handling;
use crate::raw::{RequestId, SendMode};
use crate::sync::NoUnwind;
use crate::{Comm, Error, Request, Result, Source, Tag};

/// Posts requests on slices that outlive it. See [`Comm::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    comm: Comm,
    /// Every request that may still be in the table.
    posted: Mutex<Vec<RequestId>>,
    /// The first wrong argument. Such a request is never in the table.
    mistake: OnceLock<Error>,
    /// Both lifetimes are invariant, so that neither can be shrunk to fit a shorter borrow.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl Comm {
    /// Runs `body`, in which requests may borrow slices, and then waits for those that it did not wait for.
    ///
    /// It returns the first failure among those, cancels aside, or any request's [`Error::InvalidArgument`].
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let (edge, mut halo) = ([1u32, 2, 3], [0u32; 3]);
    /// world.scope(|scope| {
    ///     let _ = scope.irecv(0, 1, &mut halo);
    ///     let _ = scope.isend(0, 1, &edge);
    ///     // Compute here, while both advance.
    /// })?;
    /// assert_eq!(halo, edge);
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    ///
    /// If `body` returns an `Err` or panics, the scope cancels them first, and so never waits for a peer's
    /// application. The body's error then stands for their failures too.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let mut halo = [0u32; 3];
    /// let parsed = world.scope(|scope| {
    ///     let incoming = scope.irecv(0, 1, &mut halo);
    ///     let steps: u32 = "many".parse()?; // This fails, and the receive is withdrawn.
    ///     incoming.wait().map_err(ringway::Error::from)?;
    ///     Ok::<_, Box<dyn std::error::Error>>(steps)
    /// })?;
    /// assert!(parsed.is_err());
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    ///
    /// A `None` cancels them too. It need not mean failure, so if a cancel wins, the scope returns
    /// [`Error::Cancelled`]. Return `(value,)` to have the scope wait whatever the value is.
    ///
    /// A slice cannot be shorter-lived than the scope:
    ///
    /// ```compile_fail,E0597
    /// # let engine = ringway::Engine::start(ringway::Config::default()).unwrap();
    /// engine.world().scope(|scope| {
    ///     let mut data = [0u8; 8];
    ///     std::mem::forget(scope.irecv(0, 1, &mut data));
    /// });
    /// ```
    ///
    /// It stays borrowed to the end of the scope, even if its request is forgotten:
    ///
    /// ```compile_fail,E0506
    /// # let engine = ringway::Engine::start(ringway::Config::default()).unwrap();
    /// let mut data = [0u8; 8];
    /// engine.world().scope(|scope| {
    ///     std::mem::forget(scope.isend(0, 1, &data));
    ///     data[0] = 1;
    /// });
    /// ```
    ///
    /// A request cannot leave it:
    ///
    /// ```compile_fail,E0521
    /// # let engine = ringway::Engine::start(ringway::Config::default()).unwrap();
    /// let (data, mut escaped) = ([0u8; 8], Vec::new());
    /// engine.world().scope(|scope| escaped.push(scope.isend(0, 1, &data)));
    /// ```
    ///
    /// And the scope itself cannot get out, to post after its end:
    ///
    /// ```compile_fail,E0521
    /// # let engine = ringway::Engine::start(ringway::Config::default()).unwrap();
    /// let mut escaped = Vec::new();
    /// engine.world().scope(|scope| escaped.push(scope));
    /// ```
    pub fn scope<'env, T>(
        &self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
    ) -> Result<T> {
        let scope = Scope {
            comm: self.clone(),
            posted: Mutex::default(),
            mistake: OnceLock::new(),
            lifetimes: PhantomData,
        };
        let result = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let finished = scope.finish(|| result.as_ref().map_or(Verdict::Failure, Verdict::of));
        let value = result.unwrap_or_else(|panic| resume_unwind(panic));
        finished.map(|()| value)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Like [`Comm::isend`]. A dropped request is left to the scope.
    pub fn isend<T: Pod>(&'scope self, dest: usize, tag: u64, data: &'scope [T]) -> Request<&'scope [T]> {
        // SAFETY: the slice is borrowed for `'scope`.
        unsafe { self.post(data, |data| self.comm.raw.isend(dest, tag, bytes_of(data), SendMode::Standard)) }
    }

    /// Like [`Comm::issend`]. A dropped request is left to the scope.
    pub fn issend<T: Pod>(&'scope self, dest: usize, tag: u64, data: &'scope [T]) -> Request<&'scope [T]> {
        // SAFETY: the slice is borrowed for `'scope`.
        unsafe {
            self.post(data, |data| self.comm.raw.isend(dest, tag, bytes_of(data), SendMode::Synchronous))
        }
    }

    /// Like [`Comm::irecv`]. A dropped request is not withdrawn, but left to the scope.
    pub fn irecv<T: Pod>(
        &'scope self,
        source: impl Into<Source>,
        tag: impl Into<Tag>,
        data: &'scope mut [T],
    ) -> Request<&'scope mut [T]> {
        let (source, tag) = (source.into(), tag.into());
        // SAFETY: the slice is borrowed mutably for `'scope`.
        unsafe { self.post(data, |data| self.comm.raw.irecv(source, tag, bytes_of_mut(data))) }
    }

    /// # Safety
    /// `post` must give a new request of this communicator's, whose memory is borrowed for `'scope`.
    unsafe fn post<B>(&self, slice: B, post: impl FnOnce(&mut B) -> Result<RequestId>) -> Request<B> {
        let _guard = NoUnwind::new();
        let post = |slice: &mut B| post(slice).inspect_err(|error| _ = self.mistake.set(error.clone()));
        // SAFETY: the request is noted below, so `finish` waits for it before `'scope` ends.
        let request = unsafe { Request::post(&self.comm.raw, slice, Handling::borrowed(), post) };
        if request.id() != RequestId::NONE {
            let mut posted = self.posted.lock().unwrap_or_else(PoisonError::into_inner);
            // A scope around a long loop must not grow with the requests that have come and gone.
            if posted.len() == posted.capacity() && !posted.is_empty() {
                let _ = request.requests().retain_live(&mut posted);
                let len = posted.len();
                posted.reserve(len);
            }
            posted.push(request.id());
        }
        request
    }

    fn finish(&self, judge_body: impl FnOnce() -> Verdict) -> Result<()> {
        let requests = self.comm.raw.requests();
        if requests.is_forked() {
            return Err(Error::Forked);
        }
        let _guard = NoUnwind::new();
        let mut posted = std::mem::take(&mut *self.posted.lock().unwrap_or_else(PoisonError::into_inner));
        requests.retain_live(&mut posted)?;
        let mut result = self.mistake.get().cloned().map_or(Ok(()), Err);
        if posted.is_empty() {
            return result;
        }
        let verdict = judge_body();
        if verdict != Verdict::Success {
            posted.iter().for_each(|&id| _ = requests.cancel(id));
        }
        let is_reported = |error: &Error| match verdict {
            Verdict::Success => *error != Error::Cancelled,
            Verdict::Failure => false,
            Verdict::Unclear => true,
        };
        for id in posted {
            let completion = requests.wait(id).expect("only the scope is left to wait for it");
            result = result.and(completion.result().err().filter(is_reported).map_or(Ok(()), Err));
        }
        result
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.comm).finish()
    }
}
