//! Making communicators from others.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringway_protocol::Descent;
use ringway_protocol::collective::Pattern;

use super::Operand;
use crate::api::group::Group;
use crate::api::request::Custody;
use crate::{Comm, Request, Result, Status};

/// The buffer of [`Comm::isplit`], which ends up holding the new communicator.
pub struct Split {
    /// This rank's color and key, and every rank's.
    own: Box<[[u64; 2]]>,
    all: Box<[[u64; 2]]>,
    comm: Option<Comm>,
}

impl Comm {
    /// The same ranks, with messages and collectives that never meet this communicator's. Give one to each
    /// library.
    ///
    /// It sends nothing and does not wait: every rank's first `dup` of a communicator is one communicator,
    /// every rank's second is another, and so on.
    pub fn dup(&self) -> Result<Comm> {
        self.group.core()?;
        let descent = Descent::Dup { number: self.group.dups.fetch_add(1, Ordering::Relaxed) };
        Ok(self.group.derive(descent, 0..self.size()))
    }

    /// A duplicate for a language binding's own messages. It leaves the count of [`dup`](Self::dup) alone, so
    /// ranks in other languages need not know of it. Make at most one for each communicator.
    #[doc(hidden)]
    pub fn companion(&self) -> Result<Comm> {
        self.group.core()?;
        Ok(self.group.derive(Descent::Companion, 0..self.size()))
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
        let split =
            Split { own: [[color, key as u64]].into(), all: vec![[0; 2]; self.size()].into(), comm: None };
        let describe = |Split { own, all, .. }: &mut Split| {
            self.group.collective(Pattern::Split, Operand::reading(own), Operand::writing(all))
        };
        let custody = Custody {
            absorb: Some(|split: &mut Split, _, status, parent| split.conclude(status, parent)),
            ..Custody::owned()
        };
        // SAFETY: both arrays are on the heap, and live as long as the `Split`.
        unsafe { Request::post(&self.group, split, custody, describe) }
    }
}

impl Split {
    /// The new communicator, or `None` if the request failed.
    pub fn into_comm(self) -> Option<Comm> {
        self.comm
    }

    fn conclude(&mut self, status: Status, parent: &Arc<Group>) {
        let [color, _] = self.own[0];
        // This rank's own entry never left it, so it is among the members.
        let mut members: Vec<usize> = (0..parent.size).filter(|&rank| self.all[rank][0] == color).collect();
        members.sort_by_key(|&rank| self.all[rank][1] as i64);
        self.comm = Some(parent.derive(Descent::Split { number: status.tag, color }, members));
    }
}

impl fmt::Debug for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Split").field("comm", &self.comm).finish_non_exhaustive()
    }
}
