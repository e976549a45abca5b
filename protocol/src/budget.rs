//! The receiver's side of flow control: the memory budget, as one pool of credit for each class.
//!
//! Every byte of a pool is free, unspent at a peer, or paying for a buffered message, so buffered messages never
//! exceed the pool. The application's pool is three quarters of the budget, and at most a third of that is granted
//! before it is asked for. So half the budget is always there for the messages that are really sent, whoever sends
//! them.
//!
//! The rest is policy, which only affects speed: a peer with no credit is served by seek.

use std::collections::BTreeSet;

use crate::action::SinkExt;
use crate::class::PerClass;
use crate::peers::{Peers, price};
use crate::{Advice, Class, ENTRY_BYTES, Frame, Rank, Sink, Violation};

/// The most that a peer starts with. Its window grows when it asks.
const FIRST_WINDOW_BYTES: u64 = 768 << 10;

pub(crate) struct Budget {
    pools: PerClass<Pool>,
}

/// The credit of one class. Each peer's part of it is an [`Account`] in the peer table.
pub(crate) struct Pool {
    class: Class,
    total_bytes: u64,
    free_bytes: u64,
    /// Over all accounts.
    unspent_bytes: u64,
    /// Credit is granted unasked only while less than this is unspent.
    advance_bytes: u64,
    first_window_bytes: u64,
    open_accounts: u64,
    /// The blocked senders, by the price of the message that each holds until there is room.
    blocked: BTreeSet<(u64, Rank)>,
}

/// What one rank has of one pool. A closed account has no window and no credit, but its buffered messages still
/// count. This rank's own account, for the messages that it sends to itself, is always closed.
#[derive(Default)]
pub(crate) struct Account {
    /// Granted and not seen spent: at the peer, or on the way in either direction.
    unspent_bytes: u64,
    buffered_bytes: u64,
    /// What those two together are topped up to.
    window_bytes: u64,
    /// The price under which it is among the pool's blocked senders.
    awaited_bytes: Option<u64>,
    is_open: bool,
    /// It has been sent a `Recall`, and has not answered.
    is_recalled: bool,
    /// It gets a grant with the next eager message that we send to it.
    is_grant_due: bool,
}

/// Lets the credit that a peer is owed ride with an eager message to it. Such a grant costs no write of its own,
/// which keeps grants out of the round trips of two ranks that answer each other.
pub(crate) struct Piggyback<'a> {
    budget: &'a mut Budget,
    accounts: &'a mut PerClass<Account>,
}

/// How soon a peer should get more credit, by how much of its window it is owed.
enum GrantUrgency {
    NotYet,
    /// A sixteenth is worth a frame.
    WithNextMessage,
    /// A quarter is worth a write.
    Now,
}

impl Budget {
    pub(crate) fn new(budget_bytes: u64, ranks: u32) -> Budget {
        Budget { pools: PerClass::from_fn(|class| Pool::new(class, budget_bytes, ranks)) }
    }

    #[inline(always)]
    pub(crate) fn pool(&mut self, class: Class) -> &mut Pool {
        &mut self.pools[class]
    }

    /// Opens a peer's accounts, and sends it its first grants.
    pub(crate) fn open(&mut self, peer: Rank, peers: &mut Peers, sink: &mut impl Sink) {
        self.pools.iter_mut().for_each(|pool| pool.open(peer, peers, sink));
    }

    /// Takes back a peer's unspent credit. Its buffered messages go on paying until they are released.
    pub(crate) fn close(&mut self, peer: Rank, peers: &mut Peers, sink: &mut impl Sink) {
        for pool in self.pools.iter_mut() {
            if pool.close(peer, peers[peer].account_mut(pool.class)) {
                pool.unblock_senders(peers, sink);
            }
        }
    }

    /// Closes every account at once, so that none is granted what another leaves.
    pub(crate) fn close_all(&mut self, peers: &mut Peers) {
        for pool in self.pools.iter_mut() {
            peers.for_each_linked(|peer| _ = pool.close(peer.rank(), peer.account_mut(pool.class)));
        }
    }
}

impl Pool {
    /// Books a peer's message that is kept until it is [released](Self::release).
    #[inline]
    pub(crate) fn charge(&mut self, peer: Rank, cost_bytes: u64, peers: &mut Peers) -> Result<(), Violation> {
        let account = peers[peer].account_mut(self.class);
        account.spend(cost_bytes)?;
        account.buffered_bytes += cost_bytes;
        self.unspent_bytes -= cost_bytes;
        Ok(())
    }

    /// Books a message that this rank sends to itself, if a peer would be given room for it.
    pub(crate) fn charge_local(&mut self, cost_bytes: u64, peers: &mut Peers) -> bool {
        let own_rank = peers.own_rank();
        let account = peers[own_rank].account_mut(self.class);
        let has_room = self.has_room_for(account, cost_bytes);
        if has_room {
            self.free_bytes -= cost_bytes;
            account.buffered_bytes += cost_bytes;
        }
        has_room
    }

    /// Books a message that went straight into its receive's buffer, so that its price is free again at once.
    #[inline(always)]
    pub(crate) fn charge_and_release(
        &mut self,
        peer: Rank,
        cost_bytes: u64,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let account = peers[peer].account_mut(self.class);
        account.spend(cost_bytes)?;
        self.take_back(cost_bytes);
        // The limit is never above the window, so this much is known without working the limit out.
        let least_owed_bytes = account.window_bytes / if account.is_grant_due { 4 } else { 16 };
        if account.taken_bytes() + least_owed_bytes <= account.window_bytes {
            self.schedule_grant(peer, account, self.grant_urgency(account), sink);
        }
        self.unblock_senders(peers, sink);
        Ok(())
    }

    /// Frees what a kept message cost.
    #[inline]
    pub(crate) fn release(&mut self, peer: Rank, cost_bytes: u64, peers: &mut Peers, sink: &mut impl Sink) {
        let account = peers[peer].account_mut(self.class);
        let awaited_bytes = account.awaited_bytes.filter(|&awaited| account.buffered_bytes >= awaited);
        self.free_bytes += cost_bytes;
        account.buffered_bytes -= cost_bytes;
        let urgency = match awaited_bytes {
            // What is left of this blocked sender's messages could no longer make room for the one that it holds, so
            // it must not be left to wait for their release.
            Some(awaited_bytes) if account.buffered_bytes < awaited_bytes => GrantUrgency::Now,
            _ => self.grant_urgency(account),
        };
        self.schedule_grant(peer, account, urgency, sink);
        self.unblock_senders(peers, sink);
    }

    /// Widens the window of a peer that has run short, and answers it. Returns whether it may send its message.
    pub(crate) fn handle_want(
        &mut self,
        peer: Rank,
        payload_bytes: u64,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> bool {
        let account = peers[peer].account_mut(self.class);
        if !account.is_open {
            return false;
        }
        self.unlist_blocked(peer, account);
        let (price_bytes, before_bytes) = (price(payload_bytes), account.unspent_bytes);
        if before_bytes < price_bytes {
            let wider_bytes = account.window_bytes.saturating_mul(4).saturating_add(price_bytes);
            account.window_bytes = wider_bytes.min(self.ceiling_bytes(account));
        }
        let is_guaranteed = self.guarantees(price_bytes);
        let advice = if self.cover(account, price_bytes) {
            Advice::Send
        } else if !is_guaranteed && account.buffered_bytes < price_bytes && self.cover(account, ENTRY_BYTES) {
            Advice::Announce
        } else {
            account.awaited_bytes = Some(price_bytes);
            self.blocked.insert((price_bytes, peer));
            Advice::Hold
        };
        self.top_up(account);
        let credit_bytes = account.unspent_bytes - before_bytes;
        sink.transmit(peer, Frame::Supply { class: self.class, credit_bytes, advice });

        // If its own buffered messages are not what keeps it short, idle credit at other peers may be.
        let fair_bytes = self.advance_bytes / (2 * self.open_accounts);
        let is_short = match advice {
            Advice::Send => account.unspent_bytes - price_bytes < fair_bytes && self.spare_bytes() == 0,
            _ => is_guaranteed || account.buffered_bytes <= fair_bytes,
        };
        if is_short {
            self.recall_beyond(fair_bytes, peer, peers, sink);
        }
        advice == Advice::Send
    }

    pub(crate) fn handle_return(
        &mut self,
        peer: Rank,
        credit_bytes: u64,
        peers: &mut Peers,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let account = peers[peer].account_mut(self.class);
        account.spend(credit_bytes)?;
        account.is_recalled = false;
        self.take_back(credit_bytes);
        self.unblock_senders(peers, sink);
        Ok(())
    }

    fn new(class: Class, budget_bytes: u64, ranks: u32) -> Pool {
        let (total_bytes, advance_bytes) = class.share_bytes(budget_bytes);
        Pool {
            class,
            total_bytes,
            free_bytes: total_bytes,
            unspent_bytes: 0,
            advance_bytes,
            // Half of the advance is left for windows to grow, even if every rank connects and never sends.
            first_window_bytes: (advance_bytes / (2 * u64::from(ranks))).min(FIRST_WINDOW_BYTES),
            open_accounts: 0,
            blocked: BTreeSet::new(),
        }
    }

    fn open(&mut self, peer: Rank, peers: &mut Peers, sink: &mut impl Sink) {
        let account = peers[peer].account_mut(self.class);
        self.open_accounts += u64::from(!std::mem::replace(&mut account.is_open, true));
        account.window_bytes = self.first_window_bytes;
        let credit_bytes = self.top_up(account);
        sink.transmit(peer, Frame::Grant { class: self.class, credit_bytes });
    }

    /// Returns whether the account was open.
    fn close(&mut self, peer: Rank, account: &mut Account) -> bool {
        let was_open = account.is_open;
        self.open_accounts -= u64::from(was_open);
        self.unlist_blocked(peer, account);
        self.take_back(account.unspent_bytes);
        *account = Account { buffered_bytes: account.buffered_bytes, ..Account::default() };
        was_open
    }

    #[inline(always)]
    fn schedule_grant(
        &mut self,
        peer: Rank,
        account: &mut Account,
        urgency: GrantUrgency,
        sink: &mut impl Sink,
    ) {
        match urgency {
            GrantUrgency::NotYet => {}
            GrantUrgency::WithNextMessage => account.is_grant_due = true,
            GrantUrgency::Now => self.grant(peer, account, sink),
        }
    }

    /// Grants to the blocked senders whose messages are now guaranteed room. Those that are still short ask again.
    #[inline(always)]
    fn unblock_senders(&mut self, peers: &mut Peers, sink: &mut impl Sink) {
        while !self.blocked.is_empty() && self.unblock_cheapest(peers, sink) {}
    }

    #[inline(never)]
    fn unblock_cheapest(&mut self, peers: &mut Peers, sink: &mut impl Sink) -> bool {
        let cheapest = self.blocked.first().filter(|&&(price_bytes, _)| self.guarantees(price_bytes));
        let Some(&(_, peer)) = cheapest else { return false };
        self.grant(peer, peers[peer].account_mut(self.class), sink);
        true
    }

    /// Returns whether the peer was among the blocked senders.
    fn unlist_blocked(&mut self, peer: Rank, account: &mut Account) -> bool {
        account.awaited_bytes.take().is_some_and(|price_bytes| self.blocked.remove(&(price_bytes, peer)))
    }

    /// A blocked sender is sent even an empty grant, which makes it ask again.
    #[inline(never)]
    fn grant(&mut self, peer: Rank, account: &mut Account, sink: &mut impl Sink) {
        account.is_grant_due = false;
        let was_blocked = self.unlist_blocked(peer, account);
        let credit_bytes = self.top_up(account);
        if credit_bytes > 0 || was_blocked {
            sink.transmit(peer, Frame::Grant { class: self.class, credit_bytes });
        }
    }

    /// Asks every peer but the one that is short to return its credit beyond `keep_bytes`.
    fn recall_beyond(&self, keep_bytes: u64, short: Rank, peers: &mut Peers, sink: &mut impl Sink) {
        peers.for_each_linked(|peer| {
            let (rank, account) = (peer.rank(), peer.account_mut(self.class));
            if rank != short && !account.is_recalled && account.unspent_bytes > keep_bytes {
                account.is_recalled = true;
                account.window_bytes = account.window_bytes.min(keep_bytes);
                sink.transmit(rank, Frame::Recall { class: self.class, keep_bytes });
            }
        });
    }

    /// Whether one more message at this price leaves the buffered ones within the part of the pool that is never
    /// granted unasked. Such a message must get room, whoever sends it.
    fn guarantees(&self, price_bytes: u64) -> bool {
        price_bytes.saturating_add(self.advance_bytes) <= self.free_bytes + self.unspent_bytes
    }

    /// How much more may be granted unasked.
    #[inline(always)]
    fn spare_bytes(&self) -> u64 {
        self.advance_bytes.saturating_sub(self.unspent_bytes)
    }

    /// The most that an account may take beyond what is guaranteed: three quarters of what the others leave. However
    /// many peers are greedy, they settle at equal shares, and one more still finds something free.
    #[inline(always)]
    fn ceiling_bytes(&self, account: &Account) -> u64 {
        let available_bytes = account.taken_bytes() + self.free_bytes;
        available_bytes - available_bytes / 4
    }

    /// The most that an account may take without asking.
    #[inline(always)]
    fn limit_bytes(&self, account: &Account) -> u64 {
        account.window_bytes.min(self.ceiling_bytes(account)).min(account.taken_bytes() + self.spare_bytes())
    }

    #[inline(always)]
    fn grant_urgency(&self, account: &Account) -> GrantUrgency {
        let limit_bytes = self.limit_bytes(account);
        let owed_bytes = limit_bytes.saturating_sub(account.taken_bytes());
        if owed_bytes < (limit_bytes / 16).max(1) {
            GrantUrgency::NotYet
        } else if owed_bytes < limit_bytes / 4 {
            GrantUrgency::WithNextMessage
        } else {
            GrantUrgency::Now
        }
    }

    fn has_room_for(&self, account: &Account, price_bytes: u64) -> bool {
        price_bytes <= account.unspent_bytes + self.free_bytes
            && (self.guarantees(price_bytes)
                || account.buffered_bytes + price_bytes <= self.ceiling_bytes(account))
    }

    /// Gives an account what it lacks for one message, if there is room. Returns whether it can pay now.
    fn cover(&mut self, account: &mut Account, price_bytes: u64) -> bool {
        if account.unspent_bytes < price_bytes && self.has_room_for(account, price_bytes) {
            self.give(account, price_bytes - account.unspent_bytes);
        }
        account.unspent_bytes >= price_bytes
    }

    /// Gives an account all that it is owed, and returns how much that was.
    fn top_up(&mut self, account: &mut Account) -> u64 {
        let credit_bytes = self.limit_bytes(account).saturating_sub(account.taken_bytes());
        self.give(account, credit_bytes);
        credit_bytes
    }

    fn give(&mut self, account: &mut Account, credit_bytes: u64) {
        self.free_bytes -= credit_bytes;
        self.unspent_bytes += credit_bytes;
        account.unspent_bytes += credit_bytes;
    }

    #[inline(always)]
    fn take_back(&mut self, credit_bytes: u64) {
        self.unspent_bytes -= credit_bytes;
        self.free_bytes += credit_bytes;
        debug_assert!(self.free_bytes + self.unspent_bytes <= self.total_bytes);
    }
}

impl Account {
    /// Checks that the peer had the credit for a message.
    #[inline(always)]
    pub(crate) fn check(&self, cost_bytes: u64) -> Result<(), Violation> {
        if self.unspent_bytes < cost_bytes {
            return Err(Violation("it used credit that it did not have"));
        }
        Ok(())
    }

    #[inline(always)]
    fn spend(&mut self, cost_bytes: u64) -> Result<(), Violation> {
        self.check(cost_bytes)?;
        self.unspent_bytes -= cost_bytes;
        Ok(())
    }

    /// How much of the pool it takes.
    #[inline(always)]
    fn taken_bytes(&self) -> u64 {
        self.unspent_bytes + self.buffered_bytes
    }
}

impl<'a> Piggyback<'a> {
    #[inline(always)]
    pub(crate) fn new(budget: &'a mut Budget, accounts: &'a mut PerClass<Account>) -> Piggyback<'a> {
        Piggyback { budget, accounts }
    }

    /// An eager message of this class is about to go to the peer that has these accounts.
    #[inline(always)]
    pub(crate) fn grant_if_due(&mut self, peer: Rank, class: Class, sink: &mut impl Sink) {
        if self.accounts[class].is_grant_due {
            self.budget.pools[class].grant(peer, &mut self.accounts[class], sink);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Action;

    proptest! {
        #![proptest_config(crate::seeded(128))]

        /// `credits` is what each peer would count from the frames that it is sent. Rank 3 is this rank.
        #[test]
        fn credit_is_neither_made_nor_lost(
            budget_bytes in prop_oneof![0..20_000u64, 0..1u64 << 22],
            steps in prop::collection::vec((0..14u8, 0..4u32, prop_oneof![0..5_000u64, any::<u64>()]), 0..150),
        ) {
            let (mut budget, peers, actions) = (Budget::new(budget_bytes, 4), &mut Peers::new(3, 4), &mut Vec::new());
            prop_assert!(budget.pools.iter().map(|pool| pool.total_bytes).sum::<u64>() <= budget_bytes);
            let (mut credits, mut buffered) = ([0; 3], Vec::<(Rank, u64)>::new());
            for peer in 0..3 {
                peers.link(peer);
                budget.pool(Class::User).open(peer, peers, actions);
            }
            for (step, peer, bytes) in steps {
                for action in actions.drain(..) {
                    if let Action::Transmit(peer, Frame::Grant { credit_bytes, .. } | Frame::Supply { credit_bytes, .. }) = action {
                        credits[peer as usize] += credit_bytes;
                    }
                }
                let pool = budget.pool(Class::User);
                prop_assert_eq!(credits.iter().sum::<u64>(), pool.unspent_bytes);
                let buffered_bytes: u64 = buffered.iter().map(|&(_, cost)| cost).sum();
                prop_assert_eq!(pool.free_bytes + pool.unspent_bytes + buffered_bytes, pool.total_bytes);
                let cost = price(bytes);
                match (step, credits.get_mut(peer as usize)) {
                    (0..6, Some(credit)) => {
                        let booked = if step == 0 { pool.handle_return(peer, cost, peers, actions) } else { pool.charge(peer, cost, peers) };
                        prop_assert_eq!(booked.is_ok(), *credit >= cost);
                        if booked.is_ok() {
                            *credit -= cost;
                            buffered.extend((step > 0).then_some((peer, cost)));
                        }
                    }
                    (9, Some(credit)) => {
                        prop_assert_eq!(pool.charge_and_release(peer, cost, peers, actions).is_ok(), *credit >= cost);
                        *credit -= if *credit >= cost { cost } else { 0 };
                    }
                    (10, Some(_)) => pool.grant(peer, peers[peer].account_mut(Class::User), actions),
                    (0..6, None) => buffered.extend(pool.charge_local(cost, peers).then_some((peer, cost))),
                    (6..8, _) => _ = pool.handle_want(peer, bytes, peers, actions),
                    (8, Some(credit)) if bytes % 8 == 0 => {
                        budget.close(peer, peers, actions);
                        *credit = 0;
                    }
                    _ if buffered.is_empty() => {}
                    _ => {
                        let (peer, cost) = buffered.swap_remove(bytes as usize % buffered.len());
                        pool.release(peer, cost, peers, actions);
                    }
                }
            }
        }
    }
}
