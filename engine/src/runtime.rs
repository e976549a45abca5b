//! What the threads of one engine share, and the lock on its [`Core`].
//!
//! Callers and progress threads alike take the lock and change the core. Writes, wake-ups, long copies and the
//! application's code must not run under it, so the change only notes them. Whoever then unlocks does them.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use ringway_transport::{Doorbell, ForkGeneration, Network, is_shielded, shielded};

use crate::collective::LocalStep;
use crate::core::Core;
use crate::lane::{Neighbourhood, Receivers};
use crate::progress::{Chore, Signal};
use crate::startup::Membership;
use crate::sync::{Guard, Lock};
use crate::tuning::Tuning;

pub(crate) struct Runtime {
    tuning: Tuning,
    generation: ForkGeneration,
    membership: Membership,
    network: Arc<dyn Network>,
    neighbourhood: Option<Arc<Neighbourhood>>,
    core: Lock<Core>,
    receivers: Receivers,
    /// One for each progress thread.
    doorbells: Vec<Box<dyn Doorbell>>,
    /// Wakes the caller that polls the lanes, whichever thread that is.
    leader_signal: Arc<Signal>,
}

/// Holds the lock, except between [`unlock`](Self::unlock) and [`relock`](Self::relock). Dropping it unlocks.
pub(crate) struct Locked<'a> {
    runtime: &'a Runtime,
    core: Option<Guard<'a, Core>>,
}

impl Runtime {
    pub(crate) fn new(
        tuning: Tuning,
        network: Arc<dyn Network>,
        neighbourhood: Option<Neighbourhood>,
        membership: Membership,
    ) -> io::Result<Runtime> {
        let neighbourhood = neighbourhood.map(Arc::new);
        let receivers = Receivers::new(&tuning, network.clone(), neighbourhood.clone());
        let leader_signal = Arc::new(Signal::for_leader(receivers.interrupter()));
        Ok(Runtime {
            generation: ForkGeneration::current(),
            core: Lock::new(Core::new(
                &tuning,
                network.clone(),
                neighbourhood.clone(),
                leader_signal.clone(),
            )),
            doorbells: (0..tuning.progress_threads).map(|_| network.doorbell()).collect::<Result<_, _>>()?,
            membership,
            receivers,
            leader_signal,
            network,
            neighbourhood,
            tuning,
        })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked { runtime: self, core: Some(self.core.lock()) }
    }

    /// Looks at the core, and does none of the work that is due. So no code of the application's runs on this thread.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&mut Core) -> T) -> T {
        look(&mut self.core.lock())
    }

    /// Performs a collective's step with the lock free.
    pub(crate) fn perform(&self, mut step: Box<LocalStep>) {
        step.perform();
        self.lock().handle_local_step_done(step);
    }

    #[inline]
    pub(crate) fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    #[inline]
    pub(crate) fn generation(&self) -> ForkGeneration {
        self.generation
    }

    pub(crate) fn membership(&self) -> &Membership {
        &self.membership
    }

    #[inline]
    pub(crate) fn network(&self) -> &Arc<dyn Network> {
        &self.network
    }

    /// The ranks that this one may share memory with, if there are any.
    pub(crate) fn neighbourhood(&self) -> Option<&Neighbourhood> {
        self.neighbourhood.as_deref()
    }

    #[inline]
    pub(crate) fn receivers(&self) -> &Receivers {
        &self.receivers
    }

    pub(crate) fn doorbell(&self, thread: usize) -> &dyn Doorbell {
        &*self.doorbells[thread]
    }

    #[inline]
    pub(crate) fn leader_signal(&self) -> &Arc<Signal> {
        &self.leader_signal
    }

    fn do_chore(&self, chore: Chore) {
        match chore {
            Chore::Hook(hook) => shielded(|| hook.wake()),
            Chore::Forget(hook) => shielded(|| drop(hook)),
            Chore::Drop(value) => shielded(|| drop(value)),
            Chore::Call(call) => shielded(call),
            Chore::WakeCaller(signal) => signal.end_sleep_of_owner(),
            Chore::WakeThread(thread) => self.doorbells[thread].ring(),
            Chore::Compute(step) => self.perform(step),
            Chore::Copy(mut copy) => {
                copy.perform();
                self.lock().end_copy(*copy);
            }
        }
    }
}

impl<'a> Locked<'a> {
    #[inline]
    pub(crate) fn runtime(&self) -> &'a Runtime {
        self.runtime
    }

    /// Gives up the lock if it is held, and does the work that is due.
    #[inline(always)]
    pub(crate) fn unlock(&mut self) {
        if let Some(core) = &mut self.core {
            core.follow_up();
            core.ensure_attention();
            if core.has_work() {
                self.do_work();
            }
            self.core = None;
        }
    }

    /// Gives up the lock and leaves the work, for a thread that holds another lock. It must relock afterwards.
    #[inline]
    pub(crate) fn unlock_leaving_work(&mut self) {
        if let Some(mut core) = self.core.take() {
            core.follow_up();
        }
    }

    /// Takes the lock unless it is held.
    #[inline(always)]
    pub(crate) fn relock(&mut self) {
        if self.core.is_none() {
            self.core = Some(self.runtime.core.lock());
        }
    }

    /// Writes the lanes that are due, and then does the chores. It ends with the lock held only if there were none.
    #[inline(never)]
    pub(crate) fn do_work(&mut self) {
        self.do_writes();
        self.ensure_attention();
        self.do_chores();
    }

    /// The first half of that, which ends with the lock held. It may add chores.
    #[inline]
    pub(crate) fn do_writes(&mut self) {
        while let Some(mut write) = self.begin_write() {
            self.core = None;
            write.perform();
            self.relock();
            self.end_write(write);
        }
    }

    /// The second half.
    #[inline]
    pub(crate) fn do_chores(&mut self) {
        if let Some(chores) = self.take_chores() {
            self.core = None;
            chores.into_iter().for_each(|chore| self.runtime.do_chore(chore));
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        self.core.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Core {
        self.core.as_mut().expect("the lock is held")
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.unlock();
    }
}

/// Whether an engine has called the code that this thread is running. Such code must not wait for the engine: the
/// thread may be the one that reads its lanes.
pub(crate) fn is_in_callback() -> bool {
    // Simulated threads share one set of thread-locals.
    !cfg!(test) && is_shielded()
}
