//! Waiting. A caller that waits reads the control lanes itself, since a message that passed through the
//! progress thread would take twice as long. It spins briefly if that has paid off lately, and then sleeps.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringway_protocol::RequestId;

use super::lease::ALARM;
use super::requests::Ended;
use super::signal::Signal;
use super::{Core, State};

/// After spins that failed, at most this many waits sleep at once.
const MAX_SKIPPED_SPINS: u32 = 64;

/// A spinning caller reads the lane that spoke last, and asks about all the others once in so many turns.
const TURNS_PER_POLL: u32 = 8;

super::sync::thread_local! {
    static SIGNAL: Arc<Signal> = Arc::new(Signal::for_thread());
}

/// What recent waits were like.
#[derive(Default)]
pub(super) struct Habits {
    /// Spins in a row that ended in sleep, whether the peer was slow or needed our core.
    failed_spins: u32,
    spins_to_skip: u32,
    slept_long: bool,
}

impl Habits {
    /// Two failures are forgiven. After more, the number of waits that do not spin doubles each time.
    fn may_spin(&mut self) -> bool {
        let may = self.spins_to_skip == 0;
        self.spins_to_skip = self.spins_to_skip.saturating_sub(1);
        may
    }

    fn record(&mut self, stint: &Stint) {
        match stint.spin_paid {
            Some(true) => self.failed_spins = 0,
            Some(false) => {
                self.failed_spins = (self.failed_spins + 1).min(16);
                self.spins_to_skip = ((1 << self.failed_spins) / 8).min(MAX_SKIPPED_SPINS);
            }
            None => {}
        }
        self.slept_long = stint.slept > ALARM;
    }
}

/// One turn of the lease's holder at the lanes.
struct Stint {
    spin_paid: Option<bool>,
    slept: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Holder,
    Dependant,
}

impl Core {
    /// Waits for a request, and takes it out of the table.
    #[inline(always)]
    pub(crate) fn wait(&self, id: RequestId, deadline: Option<Instant>) -> Option<Ended> {
        let mut state = self.state.lock();
        state.end_burst();
        if state.watch(id, None).is_none() {
            self.release(state);
            self.block_on_request(id, deadline)?;
            state = self.state.lock();
        }
        let ended = state.requests.take(id);
        self.release(state);
        ended
    }

    /// Waits until a request is done, and leaves it in the table.
    #[inline(never)]
    pub(crate) fn block_on_request(&self, id: RequestId, deadline: Option<Instant>) -> Option<u64> {
        self.block_on(deadline, |waker| self.with(|state| state.watch(id, waker.cloned())))
    }

    /// Waits until `check` gives something or the deadline passes. When `check` is given a waker and has
    /// nothing, it must see to it that the waker is woken once it may have.
    pub(crate) fn block_on<T>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(Option<&Waker>) -> Option<T>,
    ) -> Option<T> {
        let mut part = None;
        let mut stint = None;
        let result = loop {
            if let Some(result) = check(None) {
                break Some(result);
            }
            let now = self.network.now();
            let spin = self.with(|state| self.choose_part(state, &mut part, stint.take(), now));
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(now));
            let found = if part == Some(Part::Holder) {
                let (signal, waker) = &self.holder;
                signal.lower();
                check(Some(waker)).ok_or_else(|| stint = Some(self.serve(spin, now, timeout)))
            } else {
                let signal = own_signal();
                signal.lower();
                check(Some(&signal.clone().into())).ok_or_else(|| signal.sleep(timeout, &mut Vec::new()))
            };
            if found.is_ok() || timeout == Some(Duration::ZERO) {
                break found.ok().or_else(|| check(None));
            }
        };
        if part.is_some() {
            self.with(|state| {
                stint.inspect(|stint| state.habits.record(stint));
                self.leave_part(state, &mut part);
            });
        }
        result
    }

    /// Takes the lease if it is free, unless the progress thread is moving bulk data: it then needs the core,
    /// and handles the frames between chunks best itself. Returns whether to spin.
    fn choose_part(
        &self,
        state: &mut State,
        part: &mut Option<Part>,
        last: Option<Stint>,
        now: Instant,
    ) -> bool {
        let poller = self.network.poller();
        state.end_burst();
        last.inspect(|stint| state.habits.record(stint));
        let streaming = state.requests.any_streaming();
        if *part != Some(Part::Holder) || streaming {
            self.leave_part(state, part);
            if streaming || !state.lease.take(poller) {
                state.lease.end_lingering(poller);
                state.lease.dependants += 1;
                *part = Some(Part::Dependant);
                return false;
            }
            *part = Some(Part::Holder);
        }
        if state.habits.slept_long {
            state.lease.cancel_alarm(poller);
        } else {
            state.lease.postpone_alarm(state.requests.pending_count() <= 1, now, poller);
        }
        !self.tuning.spin.is_zero() && state.habits.may_spin()
    }

    fn leave_part(&self, state: &mut State, part: &mut Option<Part>) {
        match part.take() {
            Some(Part::Holder) => {
                // A caller whose waits are long gains little by keeping the lease, and the alarm would cost
                // the progress thread a wake-up.
                if state.requests.any_streaming() || state.habits.slept_long {
                    return state.lease.give_back(self.network.poller());
                }
                state.lease.leave(&*self.network);
                if state.requests.pending_count() > 0 {
                    state.lease.note_pending(&*self.network);
                }
            }
            Some(Part::Dependant) => state.lease.dependants -= 1,
            None => {}
        }
    }

    /// Watches the lanes until something has been read, the holder is woken, or the time is up.
    fn serve(&self, spin: bool, start: Instant, timeout: Option<Duration>) -> Stint {
        let signal = &self.holder.0;
        let mut now = start;
        if spin {
            let end = start + timeout.map_or(self.tuning.spin, |timeout| timeout.min(self.tuning.spin));
            let turns_per_poll = if self.tuning.crowded { 2 } else { TURNS_PER_POLL };
            for turn in 1.. {
                if self.read_spinning(turns_per_poll) || signal.is_raised() {
                    return Stint { spin_paid: Some(true), slept: Duration::ZERO };
                }
                if self.tuning.crowded && turn % turns_per_poll == 0 {
                    std::thread::yield_now();
                }
                now = self.network.now();
                if now >= end {
                    break;
                }
            }
        }
        let mut ready = self.reader.lock().lend_list();
        signal.sleep(timeout.map(|timeout| timeout.saturating_sub(now - start)), &mut ready);
        let slept = self.network.now() - now;
        self.read_listed(ready);
        Stint { spin_paid: spin.then_some(false), slept }
    }
}

/// The calling thread's signal. It may be gone during the thread's exit, and simulated threads would share it.
fn own_signal() -> Arc<Signal> {
    let kept = SIGNAL.try_with(Arc::clone).ok();
    #[cfg(test)]
    let kept = kept.filter(|_| !crate::simulation::threads::is_simulated());
    kept.unwrap_or_else(|| Arc::new(Signal::for_thread()))
}
