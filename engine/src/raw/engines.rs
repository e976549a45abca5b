//! The engines that a queue's requests belong to. A caller can poll the lanes of only one, but it must run the reducers
//! of all, since no progress thread may.

use std::task::Waker;

use super::Requests;
use crate::runtime::{Runtime, is_in_callback};

/// Each engine, with the count of its requests. The last is that of the latest request, and is the only one that stays
/// when it has none. A forked child counts nothing for its parent's engines.
#[derive(Default)]
pub(super) struct Engines(Vec<(Requests, usize)>);

/// While this lives, a waker is woken when one of some engines has a step for a reducer.
pub(super) struct StepWatch {
    engines: Vec<Requests>,
    waker: Waker,
}

impl Engines {
    /// Counts a request. If its engine takes the place of another as the polled one, this gives that other.
    pub(super) fn add(&mut self, requests: &Requests) -> Option<Requests> {
        if requests.is_forked() {
            return None;
        }
        if let Some((_, count)) = self.0.last_mut().filter(|(polled, _)| polled == requests) {
            *count += 1;
            return None;
        }
        let replaced = self.polled().cloned();
        let count = self.index_of(requests).map_or(0, |index| self.0.remove(index).1);
        self.0.pop_if(|(_, count)| *count == 0);
        self.0.push((requests.clone(), count + 1));
        replaced
    }

    /// Undoes [`add`](Self::add).
    pub(super) fn remove(&mut self, requests: &Requests) {
        let Some(index) = self.index_of(requests).filter(|_| !requests.is_forked()) else { return };
        self.0[index].1 -= 1;
        if self.0[index].1 == 0 && index + 1 < self.0.len() {
            self.0.remove(index);
        }
    }

    /// The one whose lanes a waiting caller polls.
    pub(super) fn polled(&self) -> Option<&Requests> {
        self.0.last().map(|(requests, _)| requests)
    }

    /// All but the polled one, unless there are none.
    pub(super) fn others(&self) -> Option<Vec<Requests>> {
        let (_, others) = self.0.split_last()?;
        (!others.is_empty()).then(|| others.iter().map(|(requests, _)| requests.clone()).collect())
    }

    fn index_of(&self, requests: &Requests) -> Option<usize> {
        self.0.iter().rposition(|(known, _)| known == requests)
    }
}

impl StepWatch {
    /// Hands each engine's lanes to its progress thread, and performs one step if any is due, so the caller must hold no
    /// lock. After a step the waker is woken at once, since there may be more. From a hook it does nothing.
    pub(super) fn begin(engines: Vec<Requests>, waker: Waker) -> StepWatch {
        let watch = StepWatch { engines: if is_in_callback() { Vec::new() } else { engines }, waker };
        for runtime in watch.runtimes() {
            let mut core = runtime.lock();
            core.hand_over();
            let step = core.take_step_or_watch(&watch.waker);
            drop(core);
            if let Some(step) = step {
                runtime.perform(step);
                watch.waker.wake_by_ref();
            }
        }
        watch
    }

    fn runtimes(&self) -> impl Iterator<Item = &Runtime> {
        self.engines.iter().filter_map(|requests| requests.runtime().ok())
    }
}

impl Drop for StepWatch {
    fn drop(&mut self) {
        self.runtimes().for_each(|runtime| runtime.inspect(|core| core.unwatch_steps(&self.waker)));
    }
}
