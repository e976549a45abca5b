//! Making communicators from others.

use std::fmt;

use crate::api::request::Handling;
use crate::{Comm, Request, Result};

/// The buffer of [`Comm::isplit`], which ends up holding the new communicator.
pub struct Split {
    comm: Option<Comm>,
}

impl Comm {
    /// The same ranks, with messages and collectives that never meet this communicator's. Give one to each
    /// library.
    ///
    /// It sends nothing and does not wait: every rank's first `dup` of a communicator is one communicator,
    /// every rank's second is another, and so on.
    pub fn dup(&self) -> Result<Comm> {
        self.raw.dup().map(Comm::from)
    }

    /// A communicator of these ranks, in this order. Only they call it, each with the same list.
    ///
    /// It sends nothing and does not wait, so it works whatever has become of the other ranks. The survivors of a loss
    /// can use it to go on with collectives. As with [`dup`](Self::dup), every member's first call with one list gives one
    /// communicator, every member's second gives another, and so on.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let lost = 3;
    /// let survivors: Vec<usize> = (0..world.size()).filter(|&rank| rank != lost).collect();
    /// let rest = world.subgroup(&survivors)?;
    /// rest.barrier()?;
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Comm> {
        self.raw.subgroup(ranks, 0).map(Comm::from)
    }

    /// A communicator of the ranks that give the same `color`, in the order of their keys and then of their
    /// ranks here. It is a collective.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let row = world.split(world.rank() as u64 / 4, 0)?;
    /// assert_eq!(row.rank(), world.rank() % 4);
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn split(&self, color: u64, key: i64) -> Result<Comm> {
        Ok(self.isplit(color, key).wait()?.buffer.comm.expect("a split that succeeds makes one"))
    }

    /// Starts a [`split`](Self::split).
    pub fn isplit(&self, color: u64, key: i64) -> Request<Split> {
        let handling =
            Handling::filled_by(|split: &mut Split, done| split.comm = done.take_comm().map(Comm::from));
        // SAFETY: the request names no memory.
        unsafe { Request::post(&self.raw, Split { comm: None }, handling, |_| self.raw.isplit(color, key)) }
    }
}

impl Split {
    /// The new communicator, or `None` if the request failed.
    pub fn into_comm(self) -> Option<Comm> {
        self.comm
    }
}

impl fmt::Debug for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Split").field("comm", &self.comm).finish_non_exhaustive()
    }
}
