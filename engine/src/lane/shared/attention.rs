//! Which thread of this rank attends to the rings, as its doorbells tell its neighbours. It changes under the engine's
//! lock.

use std::sync::Arc;

use super::Neighbourhood;
use super::doorbell::Sleeper;

pub(super) struct Attention {
    neighbourhood: Arc<Neighbourhood>,
    leader: Leader,
    thread: Thread,
    /// Eager messages wake the progress thread.
    thread_listens: bool,
    /// An urgent record may have come while somebody polled, and so without a doorbell, and has not been read.
    is_behind: bool,
    armings: u64,
}

/// What the caller that leads is doing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leader {
    Absent,
    Polling,
    Asleep,
}

/// The same for the first progress thread.
#[derive(Clone, Copy, PartialEq)]
enum Thread {
    Absent,
    /// It has been told to poll.
    Called,
    Polling,
}

impl Attention {
    pub(super) fn new(neighbourhood: Arc<Neighbourhood>) -> Attention {
        let (leader, thread) = (Leader::Absent, Thread::Absent);
        let mut attention =
            Attention { neighbourhood, leader, thread, thread_listens: false, is_behind: false, armings: 0 };
        attention.publish();
        attention
    }

    /// A leader that falls asleep must then look for records that it has missed.
    #[inline]
    pub(super) fn set_leader(&mut self, leader: Leader) {
        if std::mem::replace(&mut self.leader, leader) != leader {
            self.thread_listens = false;
            self.publish();
            self.is_behind =
                leader == Leader::Absent && self.neighbourhood.board().doorbells().has_urgent_news();
        }
    }

    pub(super) fn has_leader(&self) -> bool {
        self.leader != Leader::Absent
    }

    /// Whether nobody polls or is about to, though `has_work` needs that, or records would be missed. Eager ones count if
    /// something `awaits_eager`.
    #[inline(always)]
    pub(super) fn is_lacking(
        &self,
        has_work: impl FnOnce() -> bool,
        awaits_eager: impl FnOnce() -> bool,
    ) -> bool {
        self.leader != Leader::Polling
            && self.thread == Thread::Absent
            && (self.is_behind || has_work() || !self.listens() && awaits_eager())
    }

    pub(super) fn call_thread(&mut self) {
        self.thread = Thread::Called;
    }

    /// Returns whether the progress thread is to poll, which it is unless the leader does.
    pub(super) fn begin_thread(&mut self) -> bool {
        let polls = self.leader != Leader::Polling;
        (self.thread, self.is_behind) = (if polls { Thread::Polling } else { Thread::Absent }, false);
        if self.leader == Leader::Absent {
            self.publish();
        }
        polls
    }

    /// Returns whether eager messages now ring a doorbell. The thread must then look for records that it has missed.
    pub(super) fn end_thread(&mut self, awaits_eager: bool) -> bool {
        (self.thread, self.thread_listens) = (Thread::Absent, awaits_eager && self.leader == Leader::Absent);
        // A sleeping leader's doorbell is armed anew too, since a neighbour may have rung it through this thread.
        self.publish();
        self.listens()
    }

    #[inline(always)]
    fn listens(&self) -> bool {
        self.thread_listens || self.leader == Leader::Asleep
    }

    #[inline(always)]
    fn publish(&mut self) {
        let doorbells = self.neighbourhood.board().doorbells();
        self.armings += 1;
        match (self.leader, self.thread) {
            (Leader::Polling, _) => doorbells.disarm(Sleeper::Leader),
            // It does not rely on the progress thread, which may be running a hook that waits for it.
            (Leader::Asleep, _) => doorbells.arm(Sleeper::Leader, true, self.armings),
            (Leader::Absent, Thread::Polling) => doorbells.disarm(Sleeper::ProgressThread),
            (Leader::Absent, _) => doorbells.arm(Sleeper::ProgressThread, self.thread_listens, self.armings),
        }
    }
}
