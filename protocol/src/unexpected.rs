//! Messages that wait for a request, and how many of them each sender has had here.

use crate::chains::Chains;
use crate::matching::Message;
use crate::{Class, ENTRY_BYTES, Map, Pattern, Rank};

/// How much a queue holds, and the most that it has held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depth {
    /// Messages now.
    pub messages: u64,
    /// Their lengths together.
    pub bytes: u64,
    /// The highest value of `messages`.
    pub peak_messages: u64,
    /// The highest value of `bytes`.
    pub peak_bytes: u64,
}

// Sums of lengths wrap, since a peer may announce any length.
impl Depth {
    /// Counts a message in.
    #[inline]
    pub fn add(&mut self, len_bytes: u64) {
        self.messages += 1;
        self.bytes = self.bytes.wrapping_add(len_bytes);
        self.peak_messages = self.peak_messages.max(self.messages);
        self.peak_bytes = self.peak_bytes.max(self.bytes);
    }

    /// Counts it out again.
    #[inline]
    pub fn remove(&mut self, len_bytes: u64) {
        self.messages -= 1;
        self.bytes = self.bytes.wrapping_sub(len_bytes);
    }
}

/// Each message stands under the four patterns that it fits.
#[derive(Default)]
pub(crate) struct Unexpected {
    messages: Chains<Message, 4>,
    /// The application's own messages, by sender.
    depths: Map<Rank, Depth>,
    /// What all of them take from the memory budget.
    pub(crate) charge: Depth,
}

impl Unexpected {
    pub(crate) fn push(&mut self, message: Message) -> usize {
        self.count(&message, Depth::add);
        self.messages.push(message)
    }

    pub(crate) fn remove(&mut self, index: usize) -> Message {
        let message = self.messages.remove(index);
        self.count(&message, Depth::remove);
        message
    }

    /// Forgets the messages, and keeps the peaks.
    pub(crate) fn clear(&mut self) {
        for (_, message) in std::mem::take(&mut self.messages).iter() {
            self.count(message, Depth::remove);
        }
    }

    #[inline]
    pub(crate) fn first(&self, pattern: &Pattern) -> Option<(usize, &Message)> {
        self.messages.first(pattern)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &Message)> {
        self.messages.iter()
    }

    pub(crate) fn depth(&self, source: Rank) -> Depth {
        self.depths.get(&source).copied().unwrap_or_default()
    }

    #[inline]
    fn count(&mut self, Message { arrival, cost, .. }: &Message, change: impl Fn(&mut Depth, u64)) {
        change(&mut self.charge, cost.payload_bytes + cost.envelopes * ENTRY_BYTES);
        if arrival.envelope.context.class() == Class::User {
            change(self.depths.entry(arrival.source).or_default(), arrival.envelope.len_bytes);
        }
    }
}
