//! The sender's side of flow control. Credit is counted in bytes of the receiver's memory budget.

/// What the budget is charged for one unexpected message, its payload aside: the entry, its share of the
/// hash tables at their emptiest, and the allocator's header.
pub const ENTRY_BYTES: u64 = 512;

/// What a receiver tells a sender that has asked for credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// The credit now covers the message.
    Send,
    /// There is no room for the payload, and the sender has too little waiting at the receiver to make any.
    Announce,
    /// Keep the message. A grant follows when there is room.
    Hold,
}

/// The price of one message that brings this much payload with it. It saturates, since a peer chooses the length.
#[inline]
pub(crate) fn price(payload_bytes: u64) -> u64 {
    payload_bytes.saturating_add(ENTRY_BYTES)
}

/// What this rank may still send to one peer, in one class, before that peer has matched it.
#[derive(Default)]
pub(super) struct SendCredit {
    credit_bytes: u64,
    /// The price of the message that credit was last supplied for, less what has been spent since.
    earmarked_bytes: u64,
    state: CreditState,
    /// On a paced lane: the receiver has given a turn that no long message has used yet.
    has_turn: bool,
}

/// What is known of whether more credit can be had.
#[derive(Clone, Copy, Default, PartialEq)]
enum CreditState {
    /// The peer's first grant has not come.
    #[default]
    AwaitingFirstGrant,
    /// Nothing is known, so it is worth asking.
    MayAsk,
    /// We have asked for the price of this much payload, and have had no answer.
    Asked(u64),
    /// The peer has advised us to announce.
    Announcing,
    /// The peer had no room for this much payload.
    Refused(u64),
}

/// What to do with the next message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Departure {
    Eager,
    Announce,
    /// Ask for the price of a message with this much payload.
    Ask(u64),
    /// An answer is on its way.
    Wait,
    Hold,
}

impl SendCredit {
    /// Spends credit on the fastest way to send a message. `eager_bytes` is its length if it may go eagerly.
    #[inline(always)]
    pub(super) fn spend(&mut self, eager_bytes: Option<u64>, needs_turn: bool) -> Departure {
        let payload_bytes = eager_bytes.unwrap_or(0);
        if (needs_turn && !self.has_turn) || !self.try_spend(payload_bytes) {
            return self.handle_shortage(payload_bytes);
        }
        if needs_turn {
            self.has_turn = false;
        }
        if eager_bytes.is_some() { Departure::Eager } else { Departure::Announce }
    }

    pub(super) fn handle_grant(&mut self, credit_bytes: u64) {
        self.credit_bytes = self.credit_bytes.saturating_add(credit_bytes);
        if !matches!(self.state, CreditState::Asked(_)) {
            self.state = CreditState::MayAsk;
        }
    }

    /// On a paced lane, the advice to send is also a turn.
    pub(super) fn handle_supply(&mut self, credit_bytes: u64, advice: Advice, is_paced: bool) {
        self.credit_bytes = self.credit_bytes.saturating_add(credit_bytes);
        self.earmarked_bytes = match (advice, self.state) {
            (Advice::Send, CreditState::Asked(payload_bytes)) => price(payload_bytes),
            (Advice::Announce, _) => ENTRY_BYTES,
            _ => 0,
        };
        self.state = match (advice, self.state) {
            (Advice::Announce, _) => CreditState::Announcing,
            (Advice::Hold, CreditState::Asked(payload_bytes)) => CreditState::Refused(payload_bytes),
            _ => CreditState::MayAsk,
        };
        self.has_turn = is_paced && (self.has_turn || advice == Advice::Send);
    }

    /// A refusal applies only to the backlog that met it. Once that has emptied, a later message asks again.
    #[inline(always)]
    pub(super) fn forget_refusal(&mut self) {
        if matches!(self.state, CreditState::Announcing | CreditState::Refused(_)) {
            self.state = CreditState::MayAsk;
        }
    }

    /// Gives up what was supplied for a message that has since been cancelled. That credit may come from the half of
    /// the receiver's budget that is kept for messages that are really sent, so it must not lie idle here.
    pub(super) fn surrender_earmarked(&mut self) -> u64 {
        let earmarked_bytes = std::mem::take(&mut self.earmarked_bytes);
        self.surrender(self.credit_bytes.saturating_sub(earmarked_bytes))
    }

    /// Gives up everything beyond `keep_bytes`, and returns how much that was.
    pub(super) fn surrender(&mut self, keep_bytes: u64) -> u64 {
        let surplus_bytes = self.credit_bytes.saturating_sub(keep_bytes);
        self.credit_bytes -= surplus_bytes;
        surplus_bytes
    }

    /// A sender asks for credit before it falls back on announcing. Whether a send is buffered then depends on the
    /// receiver's budget, and not on when a grant happened to arrive.
    #[cold]
    fn handle_shortage(&mut self, payload_bytes: u64) -> Departure {
        let state = self.state;
        match state {
            CreditState::AwaitingFirstGrant | CreditState::Asked(_) => Departure::Wait,
            CreditState::Refused(refused_bytes) if payload_bytes >= refused_bytes => Departure::Hold,
            CreditState::Announcing if self.try_spend(0) => Departure::Announce,
            _ => {
                self.state = CreditState::Asked(payload_bytes);
                Departure::Ask(payload_bytes)
            }
        }
    }

    #[inline(always)]
    fn try_spend(&mut self, payload_bytes: u64) -> bool {
        let Some(left_bytes) = self.credit_bytes.checked_sub(price(payload_bytes)) else { return false };
        self.credit_bytes = left_bytes;
        self.earmarked_bytes = self.earmarked_bytes.saturating_sub(price(payload_bytes));
        true
    }
}
