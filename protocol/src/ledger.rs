//! The receiver's side of flow control: one pool of credit per class, lent out to peers.
//!
//! Every byte is free, unspent at a peer, or paying for a buffered message, so buffered messages never exceed the
//! pool. The application's pool is three quarters of the budget, and at most a third of that is lent before it is
//! asked for. So half the budget is always there for the messages that are really sent, whoever sends them.
//!
//! The rest is policy, which only affects speed: a peer with no credit is served by seek.

use std::collections::BTreeSet;

use crate::action::{Sink, SinkExt};
use crate::credit::{Advice, price};
use crate::{Class, ENTRY_BYTES, Frame, Map, Rank, Violation};

/// The most that a peer starts with. Its window grows when it asks.
const FIRST_WINDOW_BYTES: u64 = 768 << 10;

pub(crate) struct Ledger {
    class: Class,
    pool: Pool,
    first_window_bytes: u64,
    accounts: Map<Rank, Account>,
    /// What the messages that this rank has sent to itself take.
    local_bytes: u64,
    /// The latest peer that is owed enough for a grant, if that could share a write with a message.
    ripe: Option<Rank>,
    /// The peers that hold a message until there is room, by its price.
    waiting: BTreeSet<(u64, Rank)>,
}

struct Pool {
    total_bytes: u64,
    free_bytes: u64,
    /// Over all accounts.
    unspent_bytes: u64,
    /// Credit is lent unasked only while less than this is unspent.
    advance_bytes: u64,
}

#[derive(Default)]
struct Account {
    /// Granted and not seen spent: at the peer, or on the way in either direction.
    unspent_bytes: u64,
    buffered_bytes: u64,
    /// What those two together are topped up to.
    window_bytes: u64,
    /// The price under which it is among the waiting.
    awaited_bytes: Option<u64>,
    is_recalled: bool,
}

impl Ledger {
    /// Collectives get a quarter of the budget.
    pub(crate) fn new(class: Class, budget_bytes: u64, ranks: u32) -> Ledger {
        let (total_bytes, advance_thirds) = match class {
            Class::User => (budget_bytes - budget_bytes / 4, 1),
            Class::Collective => (budget_bytes / 4, 2),
        };
        let advance_bytes = total_bytes / 3 * advance_thirds;
        Ledger {
            class,
            pool: Pool { total_bytes, free_bytes: total_bytes, unspent_bytes: 0, advance_bytes },
            // Half of that is left for windows to grow, even if every rank connects and never sends.
            first_window_bytes: (advance_bytes / (2 * u64::from(ranks))).min(FIRST_WINDOW_BYTES),
            accounts: Map::default(),
            local_bytes: 0,
            ripe: None,
            waiting: BTreeSet::new(),
        }
    }

    pub(crate) fn open(&mut self, peer: Rank, sink: &mut impl Sink) {
        let account = self.accounts.entry(peer).or_default();
        account.window_bytes = self.first_window_bytes;
        let credit_bytes = account.top_up(&mut self.pool);
        sink.transmit(peer, Frame::Grant { class: self.class, credit_bytes });
    }

    /// Takes back the peer's unspent credit. Its buffered messages go on paying until they are released.
    pub(crate) fn close(&mut self, peer: Rank, sink: &mut impl Sink) {
        self.stop_waiting(peer);
        if let Some(account) = self.accounts.remove(&peer) {
            self.pool.take_back(account.unspent_bytes);
            self.wake_waiting(sink);
        }
    }

    /// Ends every account at once, so that none is granted what another leaves.
    pub(crate) fn close_all(&mut self) {
        self.waiting.clear();
        self.accounts.drain().for_each(|(_, account)| self.pool.take_back(account.unspent_bytes));
    }

    pub(crate) fn check(&mut self, peer: Rank, cost_bytes: u64) -> Result<(), Violation> {
        paying(&mut self.accounts, peer, cost_bytes).map(drop)
    }

    /// Books a message that has arrived.
    pub(crate) fn charge(&mut self, peer: Rank, cost_bytes: u64) -> Result<(), Violation> {
        let account = paying(&mut self.accounts, peer, cost_bytes)?;
        account.unspent_bytes -= cost_bytes;
        account.buffered_bytes += cost_bytes;
        self.pool.unspent_bytes -= cost_bytes;
        Ok(())
    }

    /// Books a message that this rank sends to itself, if a peer could hold as much.
    pub(crate) fn charge_local(&mut self, cost_bytes: u64) -> bool {
        let account = Account { buffered_bytes: self.local_bytes, ..Account::default() };
        let affordable = account.may_have(cost_bytes, &self.pool);
        if affordable {
            self.pool.free_bytes -= cost_bytes;
            self.local_bytes += cost_bytes;
        }
        affordable
    }

    pub(crate) fn release_local(&mut self, cost_bytes: u64, sink: &mut impl Sink) {
        self.pool.free_bytes += cost_bytes;
        self.local_bytes -= cost_bytes;
        self.wake_waiting(sink);
    }

    /// Books a message that went straight into its receive's buffer.
    #[inline]
    pub(crate) fn pass(
        &mut self,
        peer: Rank,
        cost_bytes: u64,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let account = paying(&mut self.accounts, peer, cost_bytes)?;
        account.unspent_bytes -= cost_bytes;
        self.pool.take_back(cost_bytes);
        let debt = account.debt(&self.pool);
        self.settle(peer, debt, sink);
        Ok(())
    }

    /// Frees what a buffered message cost.
    pub(crate) fn release(&mut self, peer: Rank, cost_bytes: u64, sink: &mut impl Sink) {
        self.pool.free_bytes += cost_bytes;
        let debt = self.accounts.get_mut(&peer).map_or(Debt::None, |account| {
            let had_backlog = account.awaited_bytes.filter(|&awaited| account.buffered_bytes >= awaited);
            account.buffered_bytes -= cost_bytes;
            match had_backlog {
                // No further release of its own may come to bring it a grant.
                Some(awaited_bytes) if account.buffered_bytes < awaited_bytes => Debt::Pressing,
                _ => account.debt(&self.pool),
            }
        });
        self.settle(peer, debt, sink);
    }

    /// A message is about to go to this peer, so a grant would cost no write. That keeps grants out of the
    /// round trips of two ranks that answer each other.
    #[inline]
    pub(crate) fn handle_sending(&mut self, peer: Rank, sink: &mut impl Sink) {
        if self.ripe == Some(peer) {
            self.grant(peer, sink);
        }
    }

    /// Widens the window of a peer that has run short, and answers it. Returns whether it has enough.
    pub(crate) fn handle_want(&mut self, peer: Rank, payload_bytes: u64, sink: &mut impl Sink) -> bool {
        self.stop_waiting(peer);
        let (pool, price_bytes) = (&mut self.pool, price(payload_bytes));
        let fair_bytes = pool.advance_bytes / (2 * self.accounts.len().max(1) as u64);
        let Some(account) = self.accounts.get_mut(&peer) else { return false };
        let before_bytes = account.unspent_bytes;
        if before_bytes < price_bytes {
            let wider_bytes = account.window_bytes.saturating_mul(4).saturating_add(price_bytes);
            account.window_bytes = wider_bytes.min(account.ceiling_bytes(pool));
        }
        let is_promised = pool.promises(price_bytes);
        let advice = if account.cover(price_bytes, pool) {
            Advice::Send
        } else if !is_promised && account.buffered_bytes < price_bytes && account.cover(ENTRY_BYTES, pool) {
            Advice::Announce
        } else {
            account.awaited_bytes = Some(price_bytes);
            self.waiting.insert((price_bytes, peer));
            Advice::Hold
        };
        account.top_up(pool);
        let credit_bytes = account.unspent_bytes - before_bytes;
        sink.transmit(peer, Frame::Supply { class: self.class, credit_bytes, advice });

        // If its own backlog is not what keeps it short, idle credit elsewhere may be.
        let is_short = match advice {
            Advice::Send => account.unspent_bytes - price_bytes < fair_bytes && pool.spare_bytes() == 0,
            _ => is_promised || account.buffered_bytes <= fair_bytes,
        };
        if is_short {
            self.recall_beyond(fair_bytes, peer, sink);
        }
        advice == Advice::Send
    }

    pub(crate) fn handle_return(
        &mut self,
        peer: Rank,
        credit_bytes: u64,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        let account = paying(&mut self.accounts, peer, credit_bytes)?;
        account.unspent_bytes -= credit_bytes;
        account.is_recalled = false;
        self.pool.take_back(credit_bytes);
        self.wake_waiting(sink);
        Ok(())
    }

    #[inline]
    fn settle(&mut self, peer: Rank, debt: Debt, sink: &mut impl Sink) {
        match debt {
            Debt::None => {}
            Debt::Ripe => self.ripe = Some(peer),
            Debt::Pressing => self.grant(peer, sink),
        }
        if !self.waiting.is_empty() {
            self.wake_waiting(sink);
        }
    }

    /// Grants to the peers whose held messages are promised room. Those that are still short then ask again.
    fn wake_waiting(&mut self, sink: &mut impl Sink) {
        while let Some(&(price_bytes, peer)) = self.waiting.first()
            && self.pool.promises(price_bytes)
        {
            self.grant(peer, sink);
        }
    }

    /// Returns whether it was waiting.
    fn stop_waiting(&mut self, peer: Rank) -> bool {
        let awaited_bytes = self.accounts.get_mut(&peer).and_then(|account| account.awaited_bytes.take());
        awaited_bytes.is_some_and(|price_bytes| self.waiting.remove(&(price_bytes, peer)))
    }

    fn grant(&mut self, peer: Rank, sink: &mut impl Sink) {
        self.ripe.take_if(|ripe| *ripe == peer);
        let was_waiting = self.stop_waiting(peer);
        let credit_bytes = self.accounts.get_mut(&peer).map_or(0, |account| account.top_up(&mut self.pool));
        if credit_bytes > 0 || was_waiting {
            sink.transmit(peer, Frame::Grant { class: self.class, credit_bytes });
        }
    }

    fn recall_beyond(&mut self, keep_bytes: u64, needy: Rank, sink: &mut impl Sink) {
        for (&peer, account) in &mut self.accounts {
            if peer != needy && !account.is_recalled && account.unspent_bytes > keep_bytes {
                account.is_recalled = true;
                account.window_bytes = account.window_bytes.min(keep_bytes);
                sink.transmit(peer, Frame::Recall { class: self.class, keep_bytes });
            }
        }
    }
}

#[inline]
fn paying(accounts: &mut Map<Rank, Account>, peer: Rank, cost_bytes: u64) -> Result<&mut Account, Violation> {
    let account = accounts.get_mut(&peer).filter(|account| account.unspent_bytes >= cost_bytes);
    account.ok_or(Violation("it used credit that it did not have"))
}

impl Pool {
    /// Whether one more message at this price leaves the buffered ones within the part that is never lent unasked.
    fn promises(&self, price_bytes: u64) -> bool {
        price_bytes.saturating_add(self.advance_bytes) <= self.free_bytes + self.unspent_bytes
    }

    /// How much more may be lent unasked.
    #[inline]
    fn spare_bytes(&self) -> u64 {
        self.advance_bytes.saturating_sub(self.unspent_bytes)
    }

    #[inline]
    fn take_back(&mut self, credit_bytes: u64) {
        self.unspent_bytes -= credit_bytes;
        self.free_bytes += credit_bytes;
        debug_assert!(self.free_bytes + self.unspent_bytes <= self.total_bytes);
    }
}

/// How much of its window a peer is owed.
enum Debt {
    None,
    /// A sixteenth, which is worth a frame.
    Ripe,
    /// A quarter, which is worth a write.
    Pressing,
}

impl Account {
    #[inline]
    fn held_bytes(&self) -> u64 {
        self.unspent_bytes + self.buffered_bytes
    }

    /// The most that it may hold beyond what is promised: three quarters of what the others do not. However many
    /// peers are greedy, they settle at equal shares, and one more finds something free.
    #[inline]
    fn ceiling_bytes(&self, pool: &Pool) -> u64 {
        let available_bytes = self.held_bytes() + pool.free_bytes;
        available_bytes - available_bytes / 4
    }

    fn may_have(&self, price_bytes: u64, pool: &Pool) -> bool {
        price_bytes <= self.unspent_bytes + pool.free_bytes
            && (pool.promises(price_bytes) || self.buffered_bytes + price_bytes <= self.ceiling_bytes(pool))
    }

    /// Lends it what it lacks for one message, if it may have that. Returns whether it can pay now.
    fn cover(&mut self, price_bytes: u64, pool: &mut Pool) -> bool {
        if self.unspent_bytes < price_bytes && self.may_have(price_bytes, pool) {
            self.borrow(price_bytes - self.unspent_bytes, pool);
        }
        self.unspent_bytes >= price_bytes
    }

    /// What it may hold without asking.
    #[inline]
    fn limit_bytes(&self, pool: &Pool) -> u64 {
        self.window_bytes.min(self.ceiling_bytes(pool)).min(self.held_bytes() + pool.spare_bytes())
    }

    #[inline]
    fn debt(&self, pool: &Pool) -> Debt {
        let limit_bytes = self.limit_bytes(pool);
        let room_bytes = limit_bytes.saturating_sub(self.held_bytes());
        if room_bytes < (limit_bytes / 16).max(1) {
            Debt::None
        } else if room_bytes < limit_bytes / 4 {
            Debt::Ripe
        } else {
            Debt::Pressing
        }
    }

    fn top_up(&mut self, pool: &mut Pool) -> u64 {
        let credit_bytes = self.limit_bytes(pool).saturating_sub(self.held_bytes());
        self.borrow(credit_bytes, pool);
        credit_bytes
    }

    fn borrow(&mut self, credit_bytes: u64, pool: &mut Pool) {
        pool.free_bytes -= credit_bytes;
        pool.unspent_bytes += credit_bytes;
        self.unspent_bytes += credit_bytes;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Action;

    proptest! {
        #![proptest_config(crate::seeded(128))]

        /// Each purse is what a peer would count from the frames that it is sent.
        #[test]
        fn credit_is_neither_made_nor_lost(
            budget_bytes in prop_oneof![0..20_000u64, 0..1u64 << 22],
            steps in prop::collection::vec((0..14u8, 0..4u32, prop_oneof![0..5_000u64, any::<u64>()]), 0..150),
        ) {
            let (mut ledger, mut sink) = (Ledger::new(Class::User, budget_bytes, 4), Vec::new());
            prop_assert!(ledger.pool.total_bytes <= budget_bytes);
            let (mut purses, mut buffered) = ([0; 3], Vec::<(Rank, u64)>::new());
            (0..3).for_each(|peer| ledger.open(peer, &mut sink));
            for (step, peer, bytes) in steps {
                for action in sink.drain(..) {
                    if let Action::Transmit(peer, Frame::Grant { credit_bytes, .. } | Frame::Supply { credit_bytes, .. }) = action {
                        purses[peer as usize] += credit_bytes;
                    }
                }
                prop_assert_eq!(purses.iter().sum::<u64>(), ledger.pool.unspent_bytes);
                let buffered_bytes: u64 = buffered.iter().map(|&(_, cost)| cost).sum();
                prop_assert_eq!(ledger.pool.free_bytes + ledger.pool.unspent_bytes + buffered_bytes, ledger.pool.total_bytes);
                let cost = price(bytes);
                match (step, purses.get_mut(peer as usize)) {
                    (0..6, Some(purse)) => {
                        let booked = if step == 0 { ledger.handle_return(peer, cost, &mut sink) } else { ledger.charge(peer, cost) };
                        prop_assert_eq!(booked.is_ok(), *purse >= cost);
                        if booked.is_ok() {
                            *purse -= cost;
                            buffered.extend((step > 0).then_some((peer, cost)));
                        }
                    }
                    (9, Some(purse)) => {
                        prop_assert_eq!(ledger.pass(peer, cost, &mut sink).is_ok(), *purse >= cost);
                        *purse -= if *purse >= cost { cost } else { 0 };
                    }
                    (10, Some(_)) => ledger.handle_sending(peer, &mut sink),
                    (0..6, None) => buffered.extend(ledger.charge_local(cost).then_some((peer, cost))),
                    (6..8, _) => _ = ledger.handle_want(peer, bytes, &mut sink),
                    (8, Some(purse)) if bytes % 8 == 0 => {
                        ledger.close(peer, &mut sink);
                        *purse = 0;
                    }
                    _ if buffered.is_empty() => {}
                    _ => match buffered.swap_remove(bytes as usize % buffered.len()) {
                        (3, cost) => ledger.release_local(cost, &mut sink),
                        (peer, cost) => ledger.release(peer, cost, &mut sink),
                    },
                }
            }
        }
    }
}
