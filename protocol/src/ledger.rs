//! The receiver's side of flow control: one pool of credit per class, lent out to peers.
//!
//! Every unit is free, unspent at a peer, or paying for a buffered message, so buffered messages never
//! exceed the pool. The rest is policy, which only affects speed: a peer with no credit is served by seek.

use crate::action::Actions;
use crate::{Class, Credit, Frame, Map, Rank, Violation};

/// What the budget is charged for one unexpected message, its payload aside: the entry, its share of the
/// hash tables at their emptiest, and the allocator's header.
pub const ENTRY_BYTES: u64 = 512;

/// The most that a peer starts with. Its window grows when it asks.
const FIRST_WINDOW: Credit = Credit { payload_bytes: 512 << 10, envelopes: 512 };

pub(crate) struct Ledger {
    class: Class,
    total: Credit,
    free: Credit,
    first_window: Credit,
    accounts: Map<Rank, Account>,
    /// Pays for the messages that this rank sends to itself.
    local: Account,
    /// The latest peer that is owed enough for a grant, if that could share a write with a message.
    ripe: Option<Rank>,
}

#[derive(Default)]
struct Account {
    /// Granted and not seen spent: at the peer, or on the way in either direction.
    unspent: Credit,
    buffered: Credit,
    /// What `unspent` and `buffered` are topped up to.
    window: Credit,
    recalled: bool,
}

/// How much of its window a peer is owed.
enum Need {
    None,
    /// A sixteenth, which is worth a frame.
    Some,
    /// A quarter, which is worth a write.
    Pressing,
}

impl Ledger {
    /// Collectives get a quarter of the budget, and within a class entries get a quarter.
    pub(crate) fn new(class: Class, budget_bytes: u64, ranks: u32) -> Ledger {
        let share_bytes = match class {
            Class::User => budget_bytes - budget_bytes / 4,
            Class::Collective => budget_bytes / 4,
        };
        let envelopes = share_bytes / 4 / ENTRY_BYTES;
        let total = Credit { payload_bytes: share_bytes - envelopes * ENTRY_BYTES, envelopes };
        // Half the pool stays free even if every rank connects and never sends.
        let first_window = total.map(|all| all / (2 * u64::from(ranks))).min(FIRST_WINDOW);
        Ledger {
            class,
            total,
            free: total,
            first_window,
            accounts: Map::default(),
            local: Account::default(),
            ripe: None,
        }
    }

    pub(crate) fn open(&mut self, peer: Rank, actions: &mut Actions) {
        let account = self.accounts.entry(peer).or_default();
        account.window = self.first_window;
        let credit = account.top_up(&mut self.free);
        actions.transmit(peer, Frame::Grant { class: self.class, credit });
    }

    /// Takes back the peer's unspent credit. Its buffered messages go on paying until they are released.
    pub(crate) fn close(&mut self, peer: Rank) {
        if let Some(account) = self.accounts.remove(&peer) {
            self.free += account.unspent;
        }
    }

    pub(crate) fn check(&mut self, peer: Rank, cost: Credit) -> Result<(), Violation> {
        self.paying(peer, cost).map(drop)
    }

    /// Books a message that has arrived.
    pub(crate) fn charge(&mut self, peer: Rank, cost: Credit) -> Result<(), Violation> {
        let account = self.paying(peer, cost)?;
        account.unspent -= cost;
        account.buffered += cost;
        Ok(())
    }

    /// Books a message that this rank sends to itself, if a peer could hold as much.
    pub(crate) fn charge_local(&mut self, cost: Credit) -> bool {
        let affordable = self.local.ceiling(self.free).covers(self.local.buffered + cost);
        if affordable {
            self.free -= cost;
            self.local.buffered += cost;
        }
        affordable
    }

    pub(crate) fn release_local(&mut self, cost: Credit) {
        self.free += cost;
        self.local.buffered -= cost;
    }

    /// Books a message that went straight into its receive's buffer.
    #[inline]
    pub(crate) fn pass(&mut self, peer: Rank, cost: Credit, actions: &mut Actions) -> Result<(), Violation> {
        let free = self.free + cost;
        let account = self.paying(peer, cost)?;
        account.unspent -= cost;
        let need = account.need(free);
        self.free = free;
        self.meet(peer, need, actions);
        Ok(())
    }

    /// Frees what a buffered message cost.
    pub(crate) fn release(&mut self, peer: Rank, cost: Credit, actions: &mut Actions) {
        self.free += cost;
        let Some(account) = self.accounts.get_mut(&peer) else { return };
        account.buffered -= cost;
        let need = account.need(self.free);
        self.meet(peer, need, actions);
    }

    /// A message is about to go to this peer, so a grant would cost no write. That keeps grants out of the
    /// round trips of two ranks that answer each other.
    #[inline]
    pub(crate) fn handle_sending(&mut self, peer: Rank, actions: &mut Actions) {
        if self.ripe == Some(peer) {
            self.grant(peer, actions);
        }
    }

    /// Widens the window of a peer that has run short, and answers it. Returns whether it has enough.
    pub(crate) fn handle_want(&mut self, peer: Rank, payload_bytes: u64, actions: &mut Actions) -> bool {
        let Some(account) = self.accounts.get_mut(&peer) else { return false };
        let need = Credit::of_message(payload_bytes);
        let widen = |window: u64, short: u64| if short == 0 { window } else { window.saturating_mul(4) };
        let lacking = need - account.unspent;
        account.window = (account.window.zip(lacking, widen) + lacking).min(account.ceiling(self.free));
        let credit = account.top_up(&mut self.free);
        let (enough, buffered) = (account.unspent.covers(need), account.buffered);
        actions.transmit(peer, Frame::Supply { class: self.class, credit, enough });

        // If its own backlog is not what fills the pool, idle credit elsewhere may be.
        let fair = self.total.map(|all| all / (2 * self.accounts.len() as u64));
        if !enough && fair.covers(buffered) {
            self.recall_beyond(fair, peer, actions);
        }
        enough
    }

    pub(crate) fn handle_return(&mut self, peer: Rank, credit: Credit) -> Result<(), Violation> {
        let account = self.paying(peer, credit)?;
        account.unspent -= credit;
        account.recalled = false;
        self.free += credit;
        Ok(())
    }

    #[inline]
    fn meet(&mut self, peer: Rank, need: Need, actions: &mut Actions) {
        match need {
            Need::None => {}
            Need::Some => self.ripe = Some(peer),
            Need::Pressing => self.grant(peer, actions),
        }
    }

    fn grant(&mut self, peer: Rank, actions: &mut Actions) {
        self.ripe.take_if(|ripe| *ripe == peer);
        let credit = self.accounts.get_mut(&peer).map(|account| account.top_up(&mut self.free));
        if let Some(credit) = credit.filter(|&credit| credit != Credit::ZERO) {
            actions.transmit(peer, Frame::Grant { class: self.class, credit });
        }
    }

    fn recall_beyond(&mut self, keep: Credit, needy: Rank, actions: &mut Actions) {
        for (&peer, account) in &mut self.accounts {
            if peer != needy && !account.recalled && !keep.covers(account.unspent) {
                account.recalled = true;
                account.window = account.window.min(keep);
                actions.transmit(peer, Frame::Recall { class: self.class, keep });
            }
        }
    }

    #[inline]
    fn paying(&mut self, peer: Rank, cost: Credit) -> Result<&mut Account, Violation> {
        let account = self.accounts.get_mut(&peer).filter(|account| account.unspent.covers(cost));
        account.ok_or(Violation("it used credit that it did not have"))
    }
}

impl Account {
    /// The most that it may hold: two thirds of what the others do not. However many peers are greedy, they
    /// settle at equal shares, and one more finds something free.
    #[inline]
    fn ceiling(&self, free: Credit) -> Credit {
        (self.unspent + self.buffered + free).map(|available| available - available / 3)
    }

    #[inline]
    fn need(&self, free: Credit) -> Need {
        let (limit, room) = (self.limit(free), self.room(free));
        let reaches = |part: u64| {
            let worthwhile = limit.map(|limit| (limit / part).max(1));
            room.payload_bytes >= worthwhile.payload_bytes || room.envelopes >= worthwhile.envelopes
        };
        if !reaches(16) {
            Need::None
        } else if reaches(4) {
            Need::Pressing
        } else {
            Need::Some
        }
    }

    #[inline]
    fn limit(&self, free: Credit) -> Credit {
        self.window.min(self.ceiling(free))
    }

    #[inline]
    fn room(&self, free: Credit) -> Credit {
        self.limit(free) - self.unspent - self.buffered
    }

    fn top_up(&mut self, free: &mut Credit) -> Credit {
        let credit = self.room(*free);
        *free -= credit;
        self.unspent += credit;
        credit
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
            let (mut ledger, mut actions) = (Ledger::new(Class::User, budget_bytes, 4), Actions::default());
            prop_assert!(ledger.total.payload_bytes + ledger.total.envelopes * ENTRY_BYTES <= budget_bytes);
            let (mut purses, mut buffered) = ([Credit::ZERO; 3], Vec::<(Rank, Credit)>::new());
            (0..3).for_each(|peer| ledger.open(peer, &mut actions));
            for (step, peer, bytes) in steps {
                while let Some(action) = actions.pop() {
                    if let Action::Transmit(peer, Frame::Grant { credit, .. } | Frame::Supply { credit, .. }) = action {
                        purses[peer as usize] += credit;
                    }
                }
                let lent = purses.into_iter().chain(buffered.iter().map(|&(_, cost)| cost));
                prop_assert_eq!(lent.fold(ledger.free, |sum, credit| sum + credit), ledger.total);
                let cost = Credit::of_message(bytes);
                match (step, purses.get_mut(peer as usize)) {
                    (0..6, Some(purse)) => {
                        let booked = if step == 0 { ledger.handle_return(peer, cost) } else { ledger.charge(peer, cost) };
                        prop_assert_eq!(booked.is_ok(), purse.covers(cost));
                        if booked.is_ok() {
                            *purse -= cost;
                            buffered.extend((step > 0).then_some((peer, cost)));
                        }
                    }
                    (9, Some(purse)) => {
                        prop_assert_eq!(ledger.pass(peer, cost, &mut actions).is_ok(), purse.covers(cost));
                        *purse -= if purse.covers(cost) { cost } else { Credit::ZERO };
                    }
                    (10, Some(_)) => ledger.handle_sending(peer, &mut actions),
                    (0..6, None) => buffered.extend(ledger.charge_local(cost).then_some((peer, cost))),
                    (6..8, _) => _ = ledger.handle_want(peer, bytes, &mut actions),
                    (8, Some(purse)) if bytes % 8 == 0 => {
                        ledger.close(peer);
                        *purse = Credit::ZERO;
                    }
                    _ if buffered.is_empty() => {}
                    _ => {
                        let (peer, cost) = buffered.swap_remove(bytes as usize % buffered.len());
                        ledger.release(peer, cost, &mut actions);
                    }
                }
            }
        }
    }
}
