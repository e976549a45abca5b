//! The currency of flow control, and the sender's purse.

use std::ops::{Add, AddAssign, Sub, SubAssign};

use crate::PACED_BYTES;

/// Room at a receiver for messages that it has not matched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// Room for eager payloads.
    pub payload_bytes: u64,
    /// Room for entries. Every message needs one, even if it is empty or only announced.
    pub envelopes: u64,
}

impl Credit {
    pub(crate) const ZERO: Credit = Credit { payload_bytes: 0, envelopes: 0 };

    /// The price of one message that brings this much payload with it.
    #[inline]
    pub(crate) fn of_message(payload_bytes: u64) -> Credit {
        Credit { payload_bytes, envelopes: 1 }
    }

    #[inline]
    pub(crate) fn covers(self, price: Credit) -> bool {
        self.payload_bytes >= price.payload_bytes && self.envelopes >= price.envelopes
    }

    #[inline]
    pub(crate) fn min(self, other: Credit) -> Credit {
        self.zip(other, u64::min)
    }

    #[inline]
    pub(crate) fn map(self, each: impl Fn(u64) -> u64) -> Credit {
        Credit { payload_bytes: each(self.payload_bytes), envelopes: each(self.envelopes) }
    }

    #[inline]
    pub(crate) fn zip(self, other: Credit, each: impl Fn(u64, u64) -> u64) -> Credit {
        Credit {
            payload_bytes: each(self.payload_bytes, other.payload_bytes),
            envelopes: each(self.envelopes, other.envelopes),
        }
    }
}

/// Saturates, since a peer chooses the amounts that it grants.
impl Add for Credit {
    type Output = Credit;
    #[inline]
    fn add(self, other: Credit) -> Credit {
        self.zip(other, u64::saturating_add)
    }
}

/// Stops at zero.
impl Sub for Credit {
    type Output = Credit;
    #[inline]
    fn sub(self, other: Credit) -> Credit {
        self.zip(other, u64::saturating_sub)
    }
}

impl AddAssign for Credit {
    #[inline]
    fn add_assign(&mut self, other: Credit) {
        *self = *self + other;
    }
}

impl SubAssign for Credit {
    #[inline]
    fn sub_assign(&mut self, other: Credit) {
        *self = *self - other;
    }
}

/// What this rank may still send to one peer, in one class, before that peer has matched it.
#[derive(Default)]
pub(crate) struct Purse {
    credit: Credit,
    outlook: Outlook,
    pace: Pace,
}

/// Whether a long eager message must wait for its turn.
#[derive(Clone, Copy, Default, PartialEq)]
enum Pace {
    #[default]
    Free,
    NeedsTurn,
    HasTurn,
}

/// Whether more credit is to be had.
#[derive(Clone, Copy, Default, PartialEq)]
enum Outlook {
    /// The peer's first grant has not come.
    #[default]
    Unopened,
    Untested,
    Asked,
    Refused,
}

/// What to do with the next message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Departure {
    Eager,
    Announce,
    /// Ask for an envelope and this much payload credit.
    Ask(u64),
    /// An answer is on its way.
    Wait,
    Hold,
}

impl Purse {
    /// Spends credit on the fastest way to send a message. `eager_bytes` is its length if it may go eagerly.
    ///
    /// A short purse asks before it settles for an announcement, so that a send is buffered whenever the
    /// receiver's budget allows it, and not only when a grant happens to have arrived.
    #[inline]
    pub(crate) fn spend(&mut self, eager_bytes: Option<u64>) -> Departure {
        let payload_bytes = eager_bytes.unwrap_or(0);
        if self.try_spend(payload_bytes) {
            return if eager_bytes.is_some() { Departure::Eager } else { Departure::Announce };
        }
        match self.outlook {
            Outlook::Unopened | Outlook::Asked => Departure::Wait,
            Outlook::Untested => {
                self.outlook = Outlook::Asked;
                Departure::Ask(payload_bytes)
            }
            Outlook::Refused if self.credit.envelopes > 0 => {
                self.credit.envelopes -= 1;
                Departure::Announce
            }
            Outlook::Refused => Departure::Hold,
        }
    }

    /// Pays for an envelope and so much payload, if it can and may.
    #[inline]
    pub(crate) fn try_spend(&mut self, payload_bytes: u64) -> bool {
        let price = Credit::of_message(payload_bytes);
        let paced = self.pace != Pace::Free && payload_bytes >= PACED_BYTES;
        if !self.credit.covers(price) || (paced && self.pace == Pace::NeedsTurn) {
            return false;
        }
        if paced {
            self.pace = Pace::NeedsTurn;
        }
        self.credit -= price;
        true
    }

    pub(crate) fn handle_grant(&mut self, credit: Credit) {
        self.credit += credit;
        if self.outlook != Outlook::Asked {
            self.outlook = Outlook::Untested;
        }
    }

    pub(crate) fn handle_supply(&mut self, credit: Credit, enough: bool) {
        self.credit += credit;
        self.outlook = if enough { Outlook::Untested } else { Outlook::Refused };
        if enough && self.pace == Pace::NeedsTurn {
            self.pace = Pace::HasTurn;
        }
    }

    pub(crate) fn set_paced(&mut self, paced: bool) {
        self.pace = if paced { Pace::NeedsTurn } else { Pace::Free };
    }

    /// A refusal stands only for the backlog that met it: a later message asks again.
    #[inline]
    pub(crate) fn forget_refusal(&mut self) {
        if self.outlook == Outlook::Refused {
            self.outlook = Outlook::Untested;
        }
    }

    /// Gives up everything beyond `keep`.
    pub(crate) fn surrender(&mut self, keep: Credit) -> Credit {
        let surplus = self.credit - keep;
        self.credit -= surplus;
        surplus
    }
}
