//! The one poll loop. Waits, tests, probes, completion queues and the progress thread all run it.

use std::time::{Duration, Instant};

use super::waiters::Purpose;
use super::{Interest, Poller, Round};
use crate::core::Core;
use crate::lane::ReceivingLane;
use crate::runtime::{Locked, is_in_callback};
use crate::sync::NoUnwind;

/// A spinning caller reads the clock once in so many polls. On a host with more ranks than CPUs it yields after each
/// poll instead: plain spinning doubled the time of short collectives there.
const POLLS_PER_CLOCK: u32 = 8;

/// Says whether the wait is over. It runs under the lock.
type Check<'c> = dyn FnMut(&mut Core, &mut Interest<'_>) -> bool + 'c;

impl Locked<'_> {
    /// Polls the lanes until `is_over` says so or the time is up, and returns which. A timeout of zero polls once.
    ///
    /// The lock has been held since the last call of `is_over` when this returns. If that returns false, it must have
    /// signed the [`Interest`] up for whatever could change its answer.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        timeout: Option<Duration>,
        mut is_over: impl FnMut(&mut Core, &mut Interest<'_>) -> bool,
    ) -> bool {
        self.end_burst();
        let mut look = Interest::default();
        is_over(self, &mut look) || {
            let purpose = match timeout {
                Some(Duration::ZERO) if is_in_callback() => Purpose::TestInHook,
                Some(Duration::ZERO) => Purpose::Test,
                _ => Purpose::Wait,
            };
            self.run_rounds(Poller::new(purpose, &look), purpose, timeout, &mut is_over).is_over
        }
    }

    /// For a progress thread that the lanes have woken: polls them once unless a caller does, and returns whether any
    /// had news.
    pub(crate) fn poll_for_progress(&mut self) -> bool {
        let poller = Poller::new(Purpose::Progress, &Interest::default());
        self.run_rounds(poller, Purpose::Progress, Some(Duration::ZERO), &mut |_, _| false).had_news
    }

    fn run_rounds(
        &mut self,
        mut poller: Poller,
        purpose: Purpose,
        timeout: Option<Duration>,
        is_over: &mut Check<'_>,
    ) -> Summary {
        // Unwinding would free the buffers of the requests that the caller waits for.
        let _guard = NoUnwind::new();
        let (runtime, is_caller) = (self.runtime(), purpose != Purpose::Progress);
        let (mut started, mut is_time_up, mut had_news) = (None, false, false);
        // A bulk lane that it reads for a progress thread.
        let mut lane = None;
        let is_over = loop {
            if self.has_work() {
                self.do_writes();
                // A leader that is busy with something else would keep every other thread from reading the lanes.
                if self.work().may_take_long() {
                    self.end_polling(&mut poller);
                    self.stop_helping(lane.take(), purpose);
                    self.ensure_attention();
                }
                self.do_chores();
            } else if let Some(step) =
                matches!(purpose, Purpose::Wait | Purpose::Test).then(|| self.take_step()).flatten()
            {
                self.end_polling(&mut poller);
                self.stop_helping(lane.take(), purpose);
                self.unlock();
                runtime.perform(step);
            } else if is_time_up {
                break false;
            } else {
                let now = runtime.network().now();
                let left = timeout.map(|timeout| timeout.saturating_sub(now - *started.get_or_insert(now)));
                is_time_up = left == Some(Duration::ZERO);
                if is_time_up && purpose == Purpose::Wait {
                    break false;
                }
                if let Some(own) =
                    lane.take().or_else(|| (purpose == Purpose::Wait).then(|| self.take_lane())?)
                {
                    self.begin_helping(&mut poller);
                    self.unlock();
                    lane = own.help(runtime);
                } else {
                    let round = self.begin_round(&mut poller, now);
                    if matches!(round, Round::Spin | Round::Sleep | Round::Follow) {
                        poller.signal(runtime.leader_signal()).lower();
                        if is_over(self, &mut poller.interest(round, runtime.leader_signal())) {
                            break true;
                        }
                    }
                    had_news |= self.run_round(round, &mut poller, now, left);
                }
            }
            self.relock();
            self.follow_up();
            if is_caller {
                self.end_burst();
            }
            let mut look = Interest::default();
            if is_over(self, &mut look) {
                break true;
            }
            poller.handle_look(&look);
        };
        self.end_polling(&mut poller);
        self.stop_helping(lane, purpose);
        Summary { is_over, had_news }
    }

    /// Gives the caller's bulk lane back to its thread, and one that may have been offered to it.
    #[inline(always)]
    fn stop_helping(&mut self, own: Option<Box<ReceivingLane>>, purpose: Purpose) {
        if purpose == Purpose::Wait {
            own.into_iter().chain(self.take_lane()).for_each(|lane| lane.pass_to_thread(&mut self.port()));
        }
    }

    /// Returns whether anything may have changed. If a lane had frames, the lock is held again from their delivery on.
    fn run_round(
        &mut self,
        round: Round,
        poller: &mut Poller,
        start: Instant,
        left: Option<Duration>,
    ) -> bool {
        if round == Round::Skip {
            return false;
        }
        // A chunk that was cut for this round may end a send, whose hook must wait until the leader has stepped down.
        if self.has_work() {
            self.do_writes();
            if self.work().may_take_long() {
                return true;
            }
        }
        let runtime = self.runtime();
        let (receivers, signal) = (runtime.receivers(), poller.signal(runtime.leader_signal()));
        let mut slept = Duration::ZERO;
        self.unlock();
        let has_news = match round {
            Round::PollAll => receivers.poll_all(self),
            Round::PollShared => receivers.poll_shared(self),
            Round::PollLikeliest => receivers.poll_likeliest(self, false),
            Round::Spin => self.spin(start + left.unwrap_or(Duration::MAX).min(runtime.tuning().spin)),
            Round::Sleep => receivers.sleep(self, left, |sleep| {
                signal.unless_raised(sleep);
                slept = runtime.network().now() - start;
            }),
            Round::Follow | Round::Skip => {
                signal.sleep(left);
                true
            }
        };
        poller.handle_round(round, has_news, slept);
        has_news
    }

    fn spin(&mut self, end: Instant) -> bool {
        let runtime = self.runtime();
        let is_crowded = runtime.tuning().crowded;
        loop {
            for _ in 0..if is_crowded { 1 } else { POLLS_PER_CLOCK } {
                if runtime.receivers().poll_likeliest(self, true) || runtime.leader_signal().is_raised() {
                    return true;
                }
            }
            if is_crowded {
                std::thread::yield_now();
            }
            if runtime.network().now() >= end {
                return false;
            }
        }
    }
}

struct Summary {
    is_over: bool,
    had_news: bool,
}
