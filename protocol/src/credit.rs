//! The currency of flow control, and the sender's purse.
//!
//! Credit is counted in bytes of the receiver's memory budget.

/// What the budget is charged for one unexpected message, its payload aside: the entry, its share of the
/// hash tables at their emptiest, and the allocator's header.
pub const ENTRY_BYTES: u64 = 512;

/// The price of one message that brings this much payload with it. It saturates, since a peer chooses the length.
#[inline]
pub(crate) fn price(payload_bytes: u64) -> u64 {
    payload_bytes.saturating_add(ENTRY_BYTES)
}

/// What a receiver tells a sender that has asked for credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// The credit now covers the message.
    Send,
    /// There is no room for the payload, and nothing else of the sender's is about to make any.
    Announce,
    /// Keep the message. A grant follows when there is room.
    Hold,
}

/// What this rank may still send to one peer, in one class, before that peer has matched it.
#[derive(Default)]
pub(crate) struct Purse {
    credit_bytes: u64,
    outlook: Outlook,
    /// On a paced lane: the receiver has given a turn that no long message has used yet.
    has_turn: bool,
    /// The price of the message that credit was last supplied for, less what has been spent since.
    earmarked_bytes: u64,
}

/// Whether more credit is to be had.
#[derive(Clone, Copy, Default, PartialEq)]
enum Outlook {
    /// The peer's first grant has not come.
    #[default]
    Unopened,
    Untested,
    /// It has been asked for this much payload.
    Asked(u64),
    Announcing,
    /// It had no room for this much payload.
    Holding(u64),
}

/// What to do with the next message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Departure {
    Eager,
    Announce,
    /// Ask for the price of a message with this much payload.
    Ask(u64),
    /// An answer is on its way.
    Wait,
    Hold,
}

impl Purse {
    /// Spends credit on the fastest way to send a message. `eager_bytes` is its length if it may go eagerly.
    ///
    /// A short purse asks before it settles for less, so that a send is buffered whenever the receiver's budget
    /// allows it, and not only when a grant happens to have arrived.
    #[inline]
    pub(crate) fn spend(&mut self, eager_bytes: Option<u64>, is_paced: bool) -> Departure {
        let payload_bytes = eager_bytes.unwrap_or(0);
        if (self.has_turn || !is_paced) && self.try_spend(payload_bytes) {
            self.has_turn &= !is_paced;
            return if eager_bytes.is_some() { Departure::Eager } else { Departure::Announce };
        }
        let outlook = self.outlook;
        match outlook {
            Outlook::Unopened | Outlook::Asked(_) => Departure::Wait,
            Outlook::Holding(refused_bytes) if payload_bytes >= refused_bytes => Departure::Hold,
            Outlook::Announcing if self.try_spend(0) => Departure::Announce,
            _ => {
                self.outlook = Outlook::Asked(payload_bytes);
                Departure::Ask(payload_bytes)
            }
        }
    }

    /// Pays for a message with so much payload, if it can and may.
    #[inline]
    fn try_spend(&mut self, payload_bytes: u64) -> bool {
        if self.credit_bytes < price(payload_bytes) {
            return false;
        }
        self.credit_bytes -= price(payload_bytes);
        self.earmarked_bytes = self.earmarked_bytes.saturating_sub(price(payload_bytes));
        true
    }

    pub(crate) fn handle_grant(&mut self, credit_bytes: u64) {
        self.credit_bytes = self.credit_bytes.saturating_add(credit_bytes);
        if !matches!(self.outlook, Outlook::Asked(_)) {
            self.outlook = Outlook::Untested;
        }
    }

    pub(crate) fn handle_supply(&mut self, credit_bytes: u64, advice: Advice, is_paced: bool) {
        self.credit_bytes = self.credit_bytes.saturating_add(credit_bytes);
        self.earmarked_bytes = match (advice, self.outlook) {
            (Advice::Send, Outlook::Asked(payload_bytes)) => price(payload_bytes),
            (Advice::Announce, _) => ENTRY_BYTES,
            _ => 0,
        };
        self.outlook = match (advice, self.outlook) {
            (Advice::Announce, _) => Outlook::Announcing,
            (Advice::Hold, Outlook::Asked(payload_bytes)) => Outlook::Holding(payload_bytes),
            _ => Outlook::Untested,
        };
        self.has_turn |= is_paced && advice == Advice::Send;
    }

    /// A refusal stands only for the backlog that met it: a later message asks again.
    #[inline]
    pub(crate) fn forget_refusal(&mut self) {
        if matches!(self.outlook, Outlook::Announcing | Outlook::Holding(_)) {
            self.outlook = Outlook::Untested;
        }
    }

    /// Gives up what was supplied for a message that has since been taken back. It may lie in the half of the
    /// receiver's budget that must not be idle.
    pub(crate) fn surrender_earmarked(&mut self) -> u64 {
        let earmarked_bytes = std::mem::take(&mut self.earmarked_bytes);
        self.surrender(self.credit_bytes.saturating_sub(earmarked_bytes))
    }

    /// Gives up everything beyond `keep_bytes`.
    pub(crate) fn surrender(&mut self, keep_bytes: u64) -> u64 {
        let surplus_bytes = self.credit_bytes.saturating_sub(keep_bytes);
        self.credit_bytes -= surplus_bytes;
        surplus_bytes
    }
}
