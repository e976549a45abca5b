//! Everything under the engine's lock, and what callers can ask of it: to post, watch, take, cancel and close.
//!
//! The core owns one type for each concern, and only joins them. The others see it through narrow views: the
//! endpoint writes to [`Effects`], a collective posts through a [`Poster`], a lane reports to a [`Port`], and
//! [`Detaching`] sees to the requests that nobody will take.

mod detaching;
mod effects;
mod ended;
mod port;
mod poster;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ringway_protocol::collective::Call;
use ringway_protocol::{Arrival, ClaimId, Context, Endpoint, Failure, Pattern, Rank, RequestId};
use ringway_transport::Network;

use self::detaching::Detaching;
use self::effects::{Effects, Event};
use self::ended::status_of;
pub(crate) use self::ended::{Ended, Peeked, Remainder};
pub(crate) use self::port::{Parts, Port};
use self::poster::Poster;
pub(crate) use self::poster::Posting;
use crate::collective::{Collectives, LocalStep, Task};
use crate::groups::{Group, GroupKey, Groups};
use crate::lane::{Neighbourhood, ReceivingLane, Senders, Urgency, Write};
use crate::peers::Peers;
use crate::progress::{Chore, Chores, Interest, Order, Poller, Round, Signal, Waiters, Work};
use crate::requests::{
    Attachment, DiscardHook, IdError, LocalCopy, Owner, Requests, Reservation, Role, Undelivered, Unread,
};
use crate::stats::Meter;
use crate::tuning::Tuning;
use crate::{Stats, Status};

pub(crate) struct Core {
    endpoint: Endpoint,
    groups: Groups,
    collectives: Collectives,
    effects: Effects,
}

/// What the caller does after posting.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manner {
    Waits,
    /// It may post more, or compute for an hour.
    Leaves,
}

impl Core {
    pub(crate) fn new(
        tuning: &Tuning,
        network: Arc<dyn Network>,
        neighbourhood: Option<Arc<Neighbourhood>>,
        leader_signal: Arc<Signal>,
    ) -> Core {
        let mut core = Core {
            endpoint: Endpoint::new(tuning.rank, tuning.size, tuning.memory_budget_bytes),
            groups: Groups::new(Group::world(tuning.rank, tuning.size, tuning.hosts.clone())),
            collectives: Collectives::default(),
            effects: Effects {
                requests: Requests::default(),
                peers: Peers::new(tuning.size),
                senders: Senders::new(tuning, network.clone(), neighbourhood),
                waiters: Waiters::new(tuning, leader_signal),
                meter: Meter::new(network),
                undelivered: Undelivered::default(),
                events: VecDeque::new(),
                work: Work::new(tuning.progress_threads),
                urgency: Urgency::Now,
            },
        };
        core.drive(|endpoint, effects| endpoint.start(effects));
        core
    }

    /// Has `post` make a request on this communicator.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        group: GroupKey,
        manner: Manner,
        post: impl FnOnce(&mut Posting<'_>) -> RequestId,
    ) -> RequestId {
        self.groups.add_user(group);
        let urgency = if manner == Manner::Waits { Urgency::Now } else { Urgency::Burst };
        let (collectives, poster) = self.poster(urgency);
        let id = post(&mut Posting::new(poster, collectives, group));
        self.follow_up();
        let slot = self.effects.requests.slot(id);
        if manner == Manner::Leaves && !slot.is_done() {
            self.effects.meter.start_age_in_burst(slot, self.effects.senders.gathering_burst());
            self.effects.senders.handle_left_pending(slot.memory().len());
        }
        id
    }

    pub(crate) fn try_probe(&mut self, pattern: Pattern) -> Result<Option<Arrival>, Failure> {
        self.drive(|endpoint, effects| endpoint.try_probe(pattern, effects))
    }

    /// A request's place in the order of completion. If it has none yet, the caller is woken when it does. A request that
    /// another thread has taken or detached gets place 0.
    #[inline(always)]
    pub(crate) fn watch(&mut self, id: RequestId, interest: &mut Interest<'_>) -> Option<u64> {
        if self.effects.requests.check(id).is_err() {
            return Some(0);
        }
        let slot = self.effects.requests.slot(id);
        if !slot.is_done() {
            interest.note_chunks(self.effects.peers.has_chunked_transfer(slot.peer()));
            interest.join(slot.waiters());
            self.effects.meter.handle_awaited(slot);
            if interest.is_about_to_sleep() {
                self.effects.meter.start_age(slot);
            }
        }
        slot.done_number()
    }

    /// Has the caller woken when a lane opens or ends.
    pub(crate) fn watch_lanes(&mut self, interest: &mut Interest<'_>) -> &Endpoint {
        self.effects.waiters.watch_lanes(interest);
        &self.endpoint
    }

    /// Keeps all others from taking a request, until the caller takes or releases it. Says whether it is done.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, id: RequestId) -> Result<bool, IdError> {
        self.effects.requests.check_unreserved(id)?;
        let slot = self.effects.requests.slot(id);
        slot.set_reservation(Reservation::Wait);
        // A wait for many looks at one at a time, but it is for all of them from now on.
        if self.effects.meter.is_tracing() && !slot.is_done() {
            self.effects.meter.handle_awaited(slot);
        }
        Ok(slot.is_done())
    }

    #[inline]
    pub(crate) fn release(&mut self, id: RequestId) {
        self.effects.requests.slot(id).set_reservation(Reservation::None);
    }

    /// Makes or ends a reservation of the application's own.
    pub(crate) fn set_reserved(&mut self, id: RequestId, is_reserved: bool) -> Result<(), IdError> {
        self.effects.requests.check(id)?;
        let slot = self.effects.requests.slot(id);
        match (slot.reservation(), is_reserved) {
            (Reservation::Wait, _) | (Reservation::User, true) => return Err(IdError::Reserved),
            (_, true) => slot.set_reservation(Reservation::User),
            (_, false) => slot.set_reservation(Reservation::None),
        }
        Ok(())
    }

    /// Takes a caller's request that is done out of the table.
    #[inline(always)]
    pub(crate) fn take(&mut self, id: RequestId) -> Ended {
        let (slot, extras) = self.effects.requests.remove(id);
        let key = slot.group().expect("a caller owns it");
        let group = self.groups.get(key);
        let status = status_of(slot, group);
        let remainder = extras.and_then(|extras| Remainder::new(extras, slot, group));
        if remainder.as_ref().is_none_or(|remainder| remainder.key.is_none()) {
            self.release_group(key);
        }
        Ended { status, remainder }
    }

    pub(crate) fn peek(&mut self, id: RequestId) -> Result<Option<Peeked>, IdError> {
        self.effects.requests.check(id)?;
        let slot = self.effects.requests.slot(id);
        let key = slot.group().filter(|_| slot.is_done());
        Ok(key.map(|key| Peeked::new(slot, self.groups.get(key))))
    }

    pub(crate) fn cancel(&mut self, id: RequestId) -> Result<(), IdError> {
        self.effects.requests.check(id)?;
        self.poster(Urgency::Now).1.cancel_request(id);
        Ok(())
    }

    pub(crate) fn end_custom(&mut self, id: RequestId) -> Result<(), IdError> {
        self.effects.requests.check(id)?;
        let slot = self.effects.requests.slot(id);
        if slot.role() == Role::Custom && !slot.has_outcome() {
            self.effects.requests.succeed(id);
        }
        Ok(())
    }

    pub(crate) fn attach(&mut self, id: RequestId, attachment: Attachment) -> Option<Attachment> {
        self.effects.requests.slot(id).extras().attachment().replace(attachment)
    }

    /// Returns true, and adds nothing, if the request is done. `is_wait` says whether traces show a wait from now on.
    pub(crate) fn add_hook(&mut self, id: RequestId, hook: Waker, is_wait: bool) -> bool {
        let slot = self.effects.requests.slot(id);
        let is_done = slot.is_done();
        if is_done || slot.extras().hooks().iter().any(|own| own.will_wake(&hook)) {
            // Even dropping a waker may run the application's code.
            self.effects.work.push(Chore::Forget(hook));
        } else {
            if is_wait {
                self.effects.meter.handle_awaited(slot);
            }
            slot.extras().hooks().push(hook);
            self.effects.waiters.count_hooks(1);
        }
        is_done
    }

    pub(crate) fn remove_hooks(
        &mut self,
        id: RequestId,
        is_unwanted: impl Fn(&Waker) -> bool,
    ) -> Result<(), IdError> {
        self.effects.requests.check(id)?;
        if let Some(extras) = self.effects.requests.slot(id).existing_extras() {
            for hook in std::mem::take(extras.hooks()) {
                if is_unwanted(&hook) {
                    self.effects.waiters.count_hooks(-1);
                    self.effects.work.push(Chore::Forget(hook))
                } else {
                    extras.hooks().push(hook)
                }
            }
        }
        Ok(())
    }

    /// Lets go of a caller's request.
    pub(crate) fn detach(&mut self, id: RequestId, unread: Unread, keep: Option<Attachment>) {
        self.detach_with(id, unread, keep, None);
    }

    /// The same for a receive whose message passes on. `hook` is called if that is then thrown away unread.
    pub(crate) fn pass_on(&mut self, id: RequestId, hook: impl FnOnce(Status, &[u8]) + Send + 'static) {
        let key = self.effects.requests.slot(id).group().expect("a caller owns it");
        self.detach_with(id, Unread::PassesOn, None, Some(self.discard_hook(key, hook)));
    }

    pub(crate) fn discard_claimed(&mut self, claim: ClaimId, if_kept: Option<DiscardHook>) {
        self.detaching().discard_claimed(claim, if_kept);
    }

    /// Has `hook` told of a message as this communicator numbers its ranks.
    pub(crate) fn discard_hook(
        &self,
        key: GroupKey,
        hook: impl FnOnce(Status, &[u8]) + Send + 'static,
    ) -> DiscardHook {
        let group = self.groups.get(key).clone();
        Box::new(move |message: &Arrival, payload: &[u8]| hook(group.status(message), payload))
    }

    /// Adds a communicator of these ranks of the job, with one user.
    pub(crate) fn add_group(&mut self, group: Arc<Group>, job_ranks: &[Rank]) -> GroupKey {
        self.endpoint.add_group(group.context(), job_ranks);
        self.groups.insert(group)
    }

    /// The communicator of all ranks, with one more user.
    pub(crate) fn world(&mut self) -> Arc<Group> {
        self.groups.add_user(GroupKey::WORLD);
        self.groups.get(GroupKey::WORLD).clone()
    }

    #[inline(always)]
    pub(crate) fn release_group(&mut self, key: GroupKey) {
        if let Some(context) = self.groups.remove_user(key) {
            self.drop_context(context);
        }
    }

    pub(crate) fn count_child(&mut self, key: GroupKey, description: Option<u64>) -> u64 {
        self.groups.count_child(key, description)
    }

    /// A task that was planned for an equal call, and has ended.
    #[inline]
    pub(crate) fn take_idle_task(&mut self, call: &Call<'_>) -> Option<Box<Task>> {
        self.collectives.take_idle_task(call)
    }

    /// Counts a collective whose arguments were refused.
    pub(crate) fn refuse_collective(&mut self, context: Context) {
        self.with_collectives(|collectives, poster| collectives.refuse(context, poster));
    }

    pub(crate) fn handle_local_step_done(&mut self, step: Box<LocalStep>) {
        self.with_collectives(|collectives, poster| collectives.handle_local_step_done(step, poster));
    }

    /// Returns whether to audit again.
    pub(crate) fn audit_collectives(&mut self) -> bool {
        self.with_collectives(|collectives, poster| collectives.audit(poster))
    }

    /// Withdraws this rank's receives, tells its peers, and lets its sends finish.
    pub(crate) fn close(&mut self) {
        self.effects.undelivered.begin_close();
        self.with_collectives(|collectives, poster| collectives.close(poster));
        self.drive(|endpoint, effects| endpoint.close(effects));
    }

    pub(crate) fn give_up_handover(&mut self) {
        self.drive(|endpoint, effects| endpoint.give_up_handover(effects));
    }

    /// Fails every request, and drops every lane.
    pub(crate) fn abort(&mut self) {
        self.drive(|endpoint, effects| endpoint.abort(effects));
    }

    /// Drops every lane that is left, and ends the progress threads.
    pub(crate) fn stop(&mut self) {
        self.with_collectives(|collectives, poster| collectives.abort(poster));
        self.abort();
        self.follow_up();
        while let Some(step) = self.effects.waiters.take_step() {
            // Its collective has failed, so the caller's reducer need not run.
            self.handle_local_step_done(step);
        }
        self.effects.work.order_all(|| Order::Stop);
    }

    /// The failed sends that were detached, or have not been taken.
    pub(crate) fn take_undelivered(&mut self) -> Undelivered {
        let mut undelivered = std::mem::take(&mut self.effects.undelivered);
        self.effects.requests.iter().for_each(|slot| undelivered.note(slot));
        undelivered
    }

    /// Gives the words that say where a rank runs, which then end the reason for its loss.
    pub(crate) fn set_whereabouts(&mut self, whereabouts: impl Fn(Rank) -> String + Send + 'static) {
        self.endpoint.set_whereabouts(whereabouts);
    }

    pub(crate) fn snapshot(&mut self, size: u32) -> Stats {
        let is_waiting = self.effects.meter.was_polled_lately() | self.effects.waiters.has_callers();
        crate::stats::snapshot(
            size,
            is_waiting,
            &self.endpoint,
            &self.effects.requests,
            &self.effects.peers,
            &self.effects.meter,
        )
    }

    #[inline]
    pub(crate) fn requests(&self) -> &Requests {
        &self.effects.requests
    }

    pub(crate) fn peers(&self) -> &Peers {
        &self.effects.peers
    }

    pub(crate) fn meter(&mut self) -> &mut Meter {
        &mut self.effects.meter
    }

    pub(crate) fn work(&mut self) -> &mut Work {
        &mut self.effects.work
    }

    #[inline]
    pub(crate) fn port(&mut self) -> Port<'_> {
        Port::new(self)
    }

    /// A caller is about to wait, so no more sends of its burst will follow.
    #[inline]
    pub(crate) fn end_burst(&mut self) {
        self.effects.senders.end_burst(&mut self.effects.peers);
    }

    /// For a caller that wants news but will not poll for it.
    pub(crate) fn hand_over(&mut self) {
        self.end_burst();
        self.effects.senders.hand_over();
    }

    /// Decides what a thread that polls does next.
    #[inline]
    pub(crate) fn begin_round(&mut self, poller: &mut Poller, now: Instant) -> Round {
        let awaits_chunks =
            poller.awaits_chunks().unwrap_or_else(|| self.effects.peers.has_chunked_transfer(None));
        self.effects.senders.nudge_stalled(now, &mut self.effects.peers);
        let round = self.effects.waiters.begin_round(
            poller,
            now,
            awaits_chunks,
            self.effects.requests.pending_count(),
            &mut self.effects.senders,
        );
        if self.effects.senders.has_transfers() && matches!(round, Round::PollAll | Round::PollLikeliest) {
            Senders::advance_transfers(&mut self.port());
        } else if round == Round::Sleep {
            self.effects.senders.prepare_for_sleep(now, &mut self.effects.peers);
        }
        round
    }

    pub(crate) fn wake_leader(&mut self) {
        self.effects.waiters.wake_leader(&mut self.effects.work);
    }

    /// Whether an eager message must be delivered even while no caller polls.
    #[inline(always)]
    pub(crate) fn awaits_eager(&self) -> bool {
        awaits_eager(&self.effects.waiters, &self.collectives)
    }

    /// Comes before the lock is given up for more than a moment.
    #[inline(always)]
    pub(crate) fn ensure_attention(&mut self) {
        self.effects.senders.ensure_attention(
            || awaits_eager(&self.effects.waiters, &self.collectives),
            &mut self.effects.work,
        );
    }

    #[inline(always)]
    pub(crate) fn end_polling(&mut self, poller: &mut Poller) {
        let has_chunks = self.effects.peers.has_chunked_transfer(None);
        self.effects.waiters.leave(
            poller,
            has_chunks,
            self.effects.requests.pending_count(),
            &mut self.effects.senders,
        );
    }

    /// A collective's step that only a thread of the application's may perform.
    #[inline]
    pub(crate) fn take_step(&mut self) -> Option<Box<LocalStep>> {
        self.effects.waiters.take_step()
    }

    /// The same, but if there is none, `watcher` is woken at the next.
    pub(crate) fn take_step_or_watch(&mut self, watcher: &Waker) -> Option<Box<LocalStep>> {
        self.effects.waiters.take_step_or_watch(watcher)
    }

    pub(crate) fn unwatch_steps(&mut self, watcher: &Waker) {
        self.effects.waiters.unwatch_steps(watcher);
    }

    /// Has a caller that only waits read this bulk lane, or gives it back if there is none.
    pub(crate) fn offer_lane(&mut self, lane: Box<ReceivingLane>) -> Option<Box<ReceivingLane>> {
        self.effects.waiters.offer_lane(lane, &mut self.effects.work)
    }

    pub(crate) fn begin_helping(&mut self, poller: &mut Poller) {
        self.end_polling(poller);
        self.effects.waiters.begin_helping(poller);
        self.effects.senders.hand_over();
    }

    #[inline]
    pub(crate) fn take_lane(&mut self) -> Option<Box<ReceivingLane>> {
        self.effects.waiters.take_lane()
    }

    /// Whether anything is to be done with the lock free.
    #[inline(always)]
    pub(crate) fn has_work(&self) -> bool {
        self.effects.senders.has_writes() || self.effects.work.has_chores()
    }

    #[inline]
    pub(crate) fn begin_write(&mut self) -> Option<Write> {
        self.effects.senders.begin_write(&mut self.effects.peers)
    }

    #[inline]
    pub(crate) fn end_write(&mut self, write: Write) {
        self.effects.meter.trace(|trace| trace.read_clock());
        Senders::end_write(&mut self.port(), write);
        self.follow_up();
    }

    #[inline]
    pub(crate) fn take_chores(&mut self) -> Option<Chores> {
        self.effects.work.take_chores()
    }

    pub(crate) fn end_copy(&mut self, copy: LocalCopy) {
        copy.end(&mut self.effects.requests, &mut self.effects.work);
    }

    /// Does what the endpoint's effects have left over. The lock is never given up without this.
    #[inline(always)]
    pub(crate) fn follow_up(&mut self) {
        if self.effects.requests.has_finished()
            || !self.effects.events.is_empty()
            || self.effects.senders.has_follow_up()
        {
            self.follow_up_all();
        }
    }

    #[inline(never)]
    fn follow_up_all(&mut self) {
        loop {
            if !self.effects.events.is_empty() {
                self.handle_next_event();
            } else if self.effects.senders.has_follow_up() {
                Senders::follow_up(&mut self.port());
            } else if let Some(slot) = self.effects.requests.poll_finished() {
                self.effects.meter.handle_done(slot, &mut self.effects.peers);
                slot.chunked_peer().inspect(|&peer| self.effects.peers.end_chunked_transfer(peer));
                self.effects.waiters.wake(*slot.waiters(), &mut self.effects.work);
                if slot.group().is_none() || slot.existing_extras().is_some() {
                    let id = slot.id();
                    self.tell_owner(id);
                }
            } else {
                return;
            }
        }
    }

    #[inline(never)]
    fn tell_owner(&mut self, id: RequestId) {
        let slot = self.effects.requests.slot(id);
        match slot.owner() {
            Owner::Caller(_) => {
                self.effects.waiters.count_hooks(-(slot.extras().hooks().len() as isize));
                slot.extras().hooks().drain(..).for_each(|hook| self.effects.work.push(Chore::Hook(hook)))
            }
            Owner::Collective(call, step) => {
                let (slot, extras) = self.effects.requests.remove(id);
                let outcome =
                    extras.and_then(|mut extras| extras.take_failure()).map_or(Ok(*slot.message()), Err);
                self.with_collectives(|collectives, poster| {
                    collectives.handle_transfer_done(call, step, outcome, poster)
                });
            }
            Owner::Nobody => self.detaching().bury(id),
            Owner::Keeper => {}
            Owner::Successor(successor) => LocalCopy::start_from_detached(
                id,
                successor,
                &mut self.effects.requests,
                &mut self.effects.work,
            ),
        }
    }

    #[inline(never)]
    fn handle_next_event(&mut self) {
        match self.effects.events.pop_front().expect("there is one") {
            Event::ReceiveClaimed(claim, into) => {
                self.drive(|endpoint, effects| endpoint.receive_claimed(claim, into, effects))
            }
            Event::Notified(peer, call, notice) => self.with_collectives(|collectives, poster| {
                collectives.handle_notice(peer, call, notice, poster)
            }),
            Event::PassOn(detached, successor) => {
                self.detaching().set_successor(detached, successor);
                if self.effects.requests.slot(detached).is_done() {
                    self.tell_owner(detached);
                }
            }
            Event::StepForCaller(step) => self.effects.waiters.push_step(step, &mut self.effects.work),
            Event::LaneChanged => self.effects.waiters.handle_lane_changed(&mut self.effects.work),
        }
    }

    fn detach_with(
        &mut self,
        id: RequestId,
        unread: Unread,
        keep: Option<Attachment>,
        if_discarded: Option<DiscardHook>,
    ) {
        let _ = self.remove_hooks(id, |_| true);
        let _ = self.end_custom(id);
        let slot = self.effects.requests.slot(id);
        let (ticket, key) = (slot.ticket(), slot.group().expect("a caller owns it"));
        self.drive(|endpoint, effects| endpoint.withdraw(id, ticket, effects));
        self.follow_up();
        self.detaching().disown(id, unread, keep, if_discarded);
        self.follow_up();
        self.release_group(key);
    }

    fn detaching(&mut self) -> Detaching<'_> {
        let (_, endpoint, effects) = self.split(Urgency::Now);
        Detaching::new(endpoint, effects)
    }

    #[cold]
    fn drop_context(&mut self, context: Context) {
        self.drive(|endpoint, effects| endpoint.drop_context(context, effects));
        self.with_collectives(|collectives, poster| collectives.retire(context.for_collectives(), poster));
    }

    /// Calls the endpoint, whose frames are then written as soon as the lock is given up.
    #[inline(always)]
    fn drive<T>(&mut self, call: impl FnOnce(&mut Endpoint, &mut Effects) -> T) -> T {
        let (_, endpoint, effects) = self.split(Urgency::Now);
        call(endpoint, effects)
    }

    fn with_collectives<T>(&mut self, call: impl FnOnce(&mut Collectives, &mut Poster<'_>) -> T) -> T {
        let (collectives, mut poster) = self.poster(Urgency::Now);
        call(collectives, &mut poster)
    }

    #[inline(always)]
    fn poster(&mut self, urgency: Urgency) -> (&mut Collectives, Poster<'_>) {
        let (collectives, endpoint, effects) = self.split(urgency);
        (collectives, Poster::new(endpoint, effects))
    }

    #[inline(always)]
    fn split(&mut self, urgency: Urgency) -> (&mut Collectives, &mut Endpoint, &mut Effects) {
        self.effects.urgency = urgency;
        (&mut self.collectives, &mut self.endpoint, &mut self.effects)
    }
}

#[inline(always)]
fn awaits_eager(waiters: &Waiters, collectives: &Collectives) -> bool {
    waiters.has_absentees() || !collectives.is_idle()
}
