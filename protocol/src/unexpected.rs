//! Messages that wait for a request, and how many of them each sender has had here.

use std::collections::BTreeSet;

use crate::chains::Chains;
use crate::matching::{Body, Message};
use crate::{Class, Map, Pattern, Rank};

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

/// Where a message lies in [`Unexpected`].
#[derive(Clone, Copy)]
pub(crate) enum Spot {
    /// At this index of the queues.
    Queued(usize),
    /// Among those that were put back, under its arrival's number.
    PutBack(u64),
}

/// Each message stands under the four patterns that it fits, in the order of arrival.
#[derive(Default)]
pub(crate) struct Unexpected {
    queued: Chains<Message, 4>,
    /// A message that is put back belongs in the middle of its queues, which only a tree can find quickly.
    put_back: Map<u64, Message>,
    put_back_order: BTreeSet<(Pattern, u64)>,
    /// The application's own messages, by sender.
    depths: Map<Rank, Depth>,
    /// What all of them take from the memory budget.
    pub(crate) charge: Depth,
}

impl Unexpected {
    /// Adds the newest message, and returns the index of its [`Spot::Queued`].
    pub(crate) fn push(&mut self, message: Message) -> usize {
        self.count(&message, Depth::add);
        self.queued.push(message)
    }

    /// Adds a message at the place that it had when it arrived.
    pub(crate) fn put_back(&mut self, message: Message) -> Spot {
        self.count(&message, Depth::add);
        let number = message.arrival.number;
        self.put_back_order.extend(message.arrival.patterns().map(|pattern| (pattern, number)));
        self.put_back.insert(number, message);
        Spot::PutBack(number)
    }

    pub(crate) fn remove(&mut self, spot: Spot) -> Message {
        let message = match spot {
            Spot::Queued(index) => self.queued.remove(index),
            Spot::PutBack(number) => {
                let message = self.put_back.remove(&number).expect("a spot names a message");
                for pattern in message.arrival.patterns() {
                    self.put_back_order.remove(&(pattern, number));
                }
                message
            }
        };
        self.count(&message, Depth::remove);
        message
    }

    /// The oldest message that fits.
    #[inline]
    pub(crate) fn first(&self, pattern: &Pattern) -> Option<(Spot, &Message)> {
        let queued = self.queued.first(pattern).map(|(index, message)| (Spot::Queued(index), message));
        if self.put_back.is_empty() {
            return queued;
        }
        queued
            .into_iter()
            .chain(self.put_back_for(pattern).next())
            .min_by_key(|(_, found)| found.arrival.number)
    }

    /// The newest message that fits.
    pub(crate) fn last(&self, pattern: &Pattern) -> Option<(Spot, &Message)> {
        let queued = self.queued.last(pattern).map(|(index, message)| (Spot::Queued(index), message));
        let put_back = self.put_back_for(pattern).next_back();
        queued.into_iter().chain(put_back).max_by_key(|(_, found)| found.arrival.number)
    }

    pub(crate) fn get(&self, spot: Spot) -> &Message {
        let message = match spot {
            Spot::Queued(index) => self.queued.get(index),
            Spot::PutBack(number) => self.put_back.get(&number),
        };
        message.expect("a spot names a message")
    }

    pub(crate) fn mark_missing(&mut self, spot: Spot) {
        let message = match spot {
            Spot::Queued(index) => self.queued.get_mut(index),
            Spot::PutBack(number) => self.put_back.get_mut(&number),
        };
        message.expect("a spot names a message").body = Body::Missing;
    }

    /// Every message, in no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Spot, &Message)> {
        let put_back = self.put_back.iter().map(|(&number, message)| (Spot::PutBack(number), message));
        self.queued.iter().map(|(index, message)| (Spot::Queued(index), message)).chain(put_back)
    }

    pub(crate) fn depth(&self, source: Rank) -> Depth {
        self.depths.get(&source).copied().unwrap_or_default()
    }

    fn put_back_for(&self, &pattern: &Pattern) -> impl DoubleEndedIterator<Item = (Spot, &Message)> {
        let numbers = self.put_back_order.range((pattern, 0)..=(pattern, u64::MAX));
        numbers.map(|&(_, number)| (Spot::PutBack(number), &self.put_back[&number]))
    }

    #[inline]
    fn count(&mut self, Message { arrival, cost_bytes, .. }: &Message, change: impl Fn(&mut Depth, u64)) {
        change(&mut self.charge, *cost_bytes);
        if arrival.envelope.context.class() == Class::User {
            change(self.depths.entry(arrival.source).or_default(), arrival.envelope.len_bytes);
        }
    }
}
