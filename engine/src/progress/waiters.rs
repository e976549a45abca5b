//! Which of the threads that poll does what.
//!
//! A message that passes through a progress thread takes twice as long, so one waiting caller, the *leader*, polls the
//! lanes itself. It spins briefly if that has paid off lately, and then sleeps on the lanes. Other callers *follow*: they
//! sleep until the leader or a progress thread has finished their requests.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;

use super::{Chore, Signal, Work};
use crate::collective::LocalStep;
use crate::lane::{Outlook, ReceivingLane, Senders};
use crate::tuning::Tuning;

/// After spins that failed, at most this many waits sleep at once.
const MAX_SKIPPED_SPINS: u32 = 64;

/// A caller that tests again this soon is polling in a loop, and leads. One that tests between long computations leaves
/// the lanes to the progress thread, which would otherwise miss them for a while after each test.
const POLLING_GAP: Duration = Duration::from_micros(100);

/// After a longer sleep, a caller is not expected back soon.
const LONG_SLEEP: Duration = Duration::from_micros(400);

pub(crate) struct Waiters {
    leader_signal: Arc<Signal>,
    has_leader: bool,
    followers: Slab<Arc<Signal>>,
    /// The callers that read a bulk lane, and poll nothing else meanwhile.
    helper_count: usize,
    /// The hooks of all pending requests.
    hook_count: usize,
    /// Those that wait for a lane to open or end.
    watching_lanes: WaiterSet,
    /// Steps of collectives that only a thread of the application's may perform.
    steps: VecDeque<Box<LocalStep>>,
    /// For callers that would perform a step, but wait in another engine.
    step_watchers: Vec<Waker>,
    /// A bulk lane that a waiting caller is to read. Any caller that leaves gives it back to its thread.
    offered_lane: Option<Box<ReceivingLane>>,
    may_spin: bool,
    /// Spins in a row that ended in sleep, whether the peer was slow or needed our core.
    failed_spins: u32,
    spins_to_skip: u32,
    slept_long: bool,
    last_test: Option<Instant>,
}

/// Some callers, as one bit for the leader and 63 that the followers share. A bit that is shared, or that outlives its
/// wait, only causes a needless wake-up. So nobody has to leave a set.
#[derive(Clone, Copy, Default)]
pub(crate) struct WaiterSet(u64);

/// One thread's pass through the poll loop.
pub(crate) struct Poller {
    purpose: Purpose,
    part: Part,
    /// What its last look at the core found.
    awaits_chunks: Option<bool>,
    /// The round that it has run last, and for a spin whether that found anything.
    last_round: Option<(Round, bool)>,
    slept: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Wait,
    /// A caller polls once.
    Test,
    /// The same from a hook, whose thread may be in the middle of polling.
    TestInHook,
    /// A progress thread was woken by the lanes.
    Progress,
}

enum Part {
    None,
    Leader,
    Follower(usize, Arc<Signal>),
    Helper,
}

/// What a thread does with the lock free.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Round {
    /// Polls every lane once.
    PollAll,
    /// Polls the shared lanes once, and leaves TCP to the progress thread.
    PollShared,
    /// Polls the likeliest lane once, as one step of a spin.
    PollLikeliest,
    /// Spins on the lanes for a short time.
    Spin,
    /// Sleeps on the lanes.
    Sleep,
    /// Sleeps until another thread has news for it.
    Follow,
    /// Nothing: another thread polls.
    Skip,
}

/// A caller's look at whether its wait is over. What it looks at signs it up to be woken.
#[derive(Default)]
pub(crate) struct Interest<'a> {
    /// Whom to wake. It is `None` unless the caller is about to spin or sleep.
    waiter: Option<(WaiterSet, &'a Arc<Signal>)>,
    is_about_to_sleep: bool,
    awaits_chunks: Option<bool>,
}

impl Waiters {
    pub(crate) fn new(tuning: &Tuning, leader_signal: Arc<Signal>) -> Waiters {
        Waiters {
            leader_signal,
            has_leader: false,
            followers: Slab::new(),
            helper_count: 0,
            hook_count: 0,
            watching_lanes: WaiterSet::default(),
            steps: VecDeque::new(),
            step_watchers: Vec::new(),
            offered_lane: None,
            may_spin: !tuning.spin.is_zero(),
            failed_spins: 0,
            spins_to_skip: 0,
            slept_long: false,
            last_test: None,
        }
    }

    /// Whether a thread of the application's is in a wait or a test.
    pub(crate) fn has_callers(&self) -> bool {
        self.has_leader || !self.followers.is_empty() || self.helper_count > 0
    }

    /// A caller that `awaits_chunks` does not lead. The progress thread that moves them may need its core, and handles the
    /// frames between chunks best itself.
    #[inline]
    pub(crate) fn begin_round(
        &mut self,
        poller: &mut Poller,
        now: Instant,
        awaits_chunks: bool,
        pending_count: u64,
        senders: &mut Senders,
    ) -> Round {
        let has_spun_in_vain = self.learn_from(poller);
        let may_lead = match poller.purpose {
            Purpose::Wait => !awaits_chunks,
            Purpose::Test => {
                let is_looping =
                    self.last_test.replace(now).is_some_and(|last_test| now < last_test + POLLING_GAP);
                is_looping && !awaits_chunks && self.followers.is_empty()
            }
            Purpose::TestInHook => false,
            Purpose::Progress if senders.is_handed_over() => return Round::PollAll,
            Purpose::Progress => return Round::Skip,
        };
        if !(may_lead && matches!(poller.part, Part::Leader)) {
            self.leave(poller, true, pending_count, senders);
            if !may_lead || self.has_leader {
                senders.hand_over();
                return self.stand_back(poller, awaits_chunks);
            }
            (self.has_leader, poller.part) = (true, Part::Leader);
        }
        self.slept_long &= poller.purpose == Purpose::Wait;
        let round = match poller.purpose {
            Purpose::Wait if senders.has_transfers() => Round::PollLikeliest,
            Purpose::Wait if !has_spun_in_vain && self.may_spin() => Round::Spin,
            Purpose::Wait => Round::Sleep,
            _ => Round::PollLikeliest,
        };
        let outlook = Outlook { is_brief: !self.slept_long, pending_count: pending_count.saturating_sub(1) };
        senders.lead(now, outlook, round == Round::Sleep);
        round
    }

    pub(crate) fn count_hooks(&mut self, change: isize) {
        self.hook_count = self.hook_count.checked_add_signed(change).expect("each hook is counted once");
    }

    /// Whether anybody waits for a request without polling for it.
    #[inline(always)]
    pub(crate) fn has_absentees(&self) -> bool {
        self.hook_count + self.helper_count > 0 || !self.followers.is_empty()
    }

    /// Ends a thread's part. While there are chunks to move, the progress thread needs the lanes back at once.
    #[inline(always)]
    pub(crate) fn leave(
        &mut self,
        poller: &mut Poller,
        has_chunks: bool,
        pending_count: u64,
        senders: &mut Senders,
    ) {
        self.learn_from(poller);
        match poller.part {
            Part::None => {}
            Part::Helper => (self.helper_count, poller.part) = (self.helper_count - 1, Part::None),
            Part::Follower(key, _) => self.remove_follower(key, poller),
            Part::Leader => {
                (self.has_leader, poller.part) = (false, Part::None);
                // A caller whose waits are long gains little by keeping the lanes, and the progress thread would have to
                // wake to take them back.
                let is_brief = !(has_chunks || self.slept_long) && self.followers.is_empty();
                senders.stop_leading(Outlook { is_brief, pending_count });
            }
        }
    }

    #[inline]
    pub(crate) fn wake(&mut self, set: WaiterSet, work: &mut Work) {
        if set.0 & WaiterSet::LEADER.0 != 0 && self.leader_signal.raise() {
            work.wake_caller(self.leader_signal.clone());
        }
        if set.0 & !WaiterSet::LEADER.0 != 0 {
            self.wake_followers(set, work);
        }
    }

    pub(crate) fn wake_leader(&mut self, work: &mut Work) {
        if self.has_leader {
            self.wake(WaiterSet::LEADER, work);
        }
    }

    pub(crate) fn watch_lanes(&mut self, interest: &Interest<'_>) {
        interest.join(&mut self.watching_lanes);
    }

    pub(crate) fn handle_lane_changed(&mut self, work: &mut Work) {
        let set = std::mem::take(&mut self.watching_lanes);
        self.wake(set, work);
    }

    /// Every waiting caller is woken, since any one of them may be about to leave.
    pub(crate) fn push_step(&mut self, step: Box<LocalStep>, work: &mut Work) {
        self.steps.push_back(step);
        self.wake(WaiterSet(u64::MAX), work);
        self.step_watchers.drain(..).for_each(|watcher| work.push(Chore::Hook(watcher)));
    }

    #[inline]
    pub(crate) fn take_step(&mut self) -> Option<Box<LocalStep>> {
        self.steps.pop_front()
    }

    /// Gives the lane back unless a follower will take it.
    pub(crate) fn offer_lane(
        &mut self,
        lane: Box<ReceivingLane>,
        work: &mut Work,
    ) -> Option<Box<ReceivingLane>> {
        let follower = self.followers.iter().next().filter(|_| self.offered_lane.is_none());
        let Some((key, _)) = follower else { return Some(lane) };
        self.offered_lane = Some(lane);
        self.wake(WaiterSet::follower(key), work);
        None
    }

    /// The thread has left its part, and is about to read a lane.
    pub(crate) fn begin_helping(&mut self, poller: &mut Poller) {
        (self.helper_count, poller.part) = (self.helper_count + 1, Part::Helper);
    }

    #[inline]
    pub(crate) fn take_lane(&mut self) -> Option<Box<ReceivingLane>> {
        self.offered_lane.take()
    }

    pub(crate) fn take_step_or_watch(&mut self, watcher: &Waker) -> Option<Box<LocalStep>> {
        if self.steps.is_empty() {
            self.step_watchers.push(watcher.clone());
        }
        self.take_step()
    }

    pub(crate) fn unwatch_steps(&mut self, watcher: &Waker) {
        self.step_watchers.retain(|known| !known.will_wake(watcher));
    }

    #[inline(never)]
    fn remove_follower(&mut self, key: usize, poller: &mut Poller) {
        self.followers.remove(key);
        poller.part = Part::None;
    }

    #[inline(never)]
    fn wake_followers(&mut self, set: WaiterSet, work: &mut Work) {
        for (key, signal) in &self.followers {
            if set.0 & WaiterSet::follower(key).0 != 0 && signal.raise() {
                work.wake_caller(signal.clone());
            }
        }
    }

    fn stand_back(&mut self, poller: &mut Poller, awaits_chunks: bool) -> Round {
        match poller.purpose {
            Purpose::Wait => {
                let signal = Signal::of_this_thread();
                poller.part = Part::Follower(self.followers.insert(signal.clone()), signal);
                Round::Follow
            }
            // No other thread would notice an eager message in a ring.
            Purpose::Test if !self.has_leader && awaits_chunks => Round::PollShared,
            Purpose::Test if !self.has_leader => Round::PollAll,
            _ => Round::Skip,
        }
    }

    /// Notes how the last round went, and returns whether it was a spin that found nothing.
    #[inline(always)]
    fn learn_from(&mut self, poller: &mut Poller) -> bool {
        match poller.last_round.take() {
            Some((Round::Spin, true)) => (self.failed_spins, self.slept_long) = (0, false),
            Some((Round::Spin, false)) => {
                // Two failures are forgiven. After more, the number of waits that do not spin doubles each time.
                self.failed_spins = (self.failed_spins + 1).min(16);
                self.spins_to_skip = ((1 << self.failed_spins) / 8).min(MAX_SKIPPED_SPINS);
                return true;
            }
            Some((Round::Sleep, _)) => self.slept_long = poller.slept > LONG_SLEEP,
            _ => {}
        }
        false
    }

    fn may_spin(&mut self) -> bool {
        let may_spin = self.may_spin && self.spins_to_skip == 0;
        self.spins_to_skip = self.spins_to_skip.saturating_sub(1);
        may_spin
    }
}

impl WaiterSet {
    const LEADER: WaiterSet = WaiterSet(1);

    fn follower(key: usize) -> WaiterSet {
        WaiterSet(2 << (key % 63))
    }
}

impl Poller {
    pub(super) fn new(purpose: Purpose, first_look: &Interest<'_>) -> Poller {
        let awaits_chunks = first_look.awaits_chunks;
        Poller { purpose, part: Part::None, awaits_chunks, last_round: None, slept: Duration::ZERO }
    }

    /// Whether what it waits for involves a peer that chunks are moving to or from, if that is known.
    pub(crate) fn awaits_chunks(&self) -> Option<bool> {
        self.awaits_chunks
    }

    /// The signal that it sleeps on: its own as a follower, and otherwise the leader's.
    pub(super) fn signal<'a>(&'a self, leader_signal: &'a Arc<Signal>) -> &'a Arc<Signal> {
        if let Part::Follower(_, signal) = &self.part { signal } else { leader_signal }
    }

    /// Its last look before a round that blocks.
    pub(super) fn interest<'a>(&'a self, round: Round, leader_signal: &'a Arc<Signal>) -> Interest<'a> {
        let set =
            if let Part::Follower(key, _) = self.part { WaiterSet::follower(key) } else { WaiterSet::LEADER };
        let waiter = Some((set, self.signal(leader_signal)));
        Interest { waiter, is_about_to_sleep: round != Round::Spin, awaits_chunks: None }
    }

    pub(super) fn handle_look(&mut self, look: &Interest<'_>) {
        self.awaits_chunks = look.awaits_chunks;
    }

    pub(super) fn handle_round(&mut self, round: Round, has_news: bool, slept: Duration) {
        (self.last_round, self.slept) = (Some((round, has_news)), slept);
    }
}

impl Interest<'_> {
    /// Adds the caller to those that an event wakes.
    #[inline]
    pub(crate) fn join(&self, set: &mut WaiterSet) {
        set.0 |= self.waiter.map_or(0, |(own, _)| own.0);
    }

    /// For an event outside this engine's lock: what wakes the caller, if it is about to block.
    pub(crate) fn waker(&self) -> Option<Waker> {
        self.waiter.map(|(_, signal)| signal.clone().into())
    }

    #[inline]
    pub(crate) fn is_about_to_sleep(&self) -> bool {
        self.is_about_to_sleep
    }

    /// Notes, for one request that the caller waits for, whether chunks are moving to or from its peer.
    #[inline]
    pub(crate) fn note_chunks(&mut self, has_chunks: bool) {
        self.awaits_chunks = Some(has_chunks || self.awaits_chunks == Some(true));
    }
}
