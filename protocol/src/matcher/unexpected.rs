//! The unexpected queue: messages that wait for a request, found by any pattern that they fit.

use std::collections::BTreeSet;

use super::key::{KINDS, Key};
use super::message::{Body, Message};
use crate::chains::Chains;
use crate::{Arrival, Map};

/// How much is in a queue, and the most that has been.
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
pub(super) enum Position {
    /// At this index of the queues.
    Queued(u32),
    /// Among those that were put back, under its arrival's number.
    PutBack(u64),
}

/// Each message stands under the four patterns that it fits, in the order of arrival.
#[derive(Default)]
pub(super) struct Unexpected {
    queued: Chains<Message, KINDS>,
    /// A message that is put back belongs in the middle of its queues, which only a tree can find quickly.
    put_back: Map<u64, Message>,
    put_back_order: BTreeSet<(Key, u64)>,
    /// What all of them take from the memory budget.
    charge: Depth,
}

impl Unexpected {
    /// Adds the newest message, and returns the index of its [`Position::Queued`].
    #[inline(always)]
    pub(super) fn push(&mut self, message: Message) -> u32 {
        self.charge.add(message.cost_bytes);
        self.queued.push(message)
    }

    /// Adds a message at the place that it had when it arrived.
    pub(super) fn put_back(&mut self, message: Message) -> Position {
        self.charge.add(message.cost_bytes);
        let number = message.arrival.number;
        self.put_back_order.extend(Key::all_of(&message.arrival).map(|key| (key, number)));
        self.put_back.insert(number, message);
        Position::PutBack(number)
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, position: Position) -> Message {
        let message = match position {
            Position::Queued(index) => self.queued.remove(index),
            Position::PutBack(number) => self.remove_put_back(number),
        };
        self.charge.remove(message.cost_bytes);
        message
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.charge.messages == 0
    }

    /// The oldest message that fits.
    #[inline(always)]
    pub(super) fn first(&self, key: Key) -> Option<(Position, &Message)> {
        let queued = self.queued.first(&key).map(|(index, message)| (Position::Queued(index), message));
        if self.put_back.is_empty() { queued } else { self.first_with_put_back(key, queued) }
    }

    /// The newest message that fits.
    pub(super) fn last(&self, key: Key) -> Option<(Position, &Message)> {
        let queued = self.queued.last(&key).map(|(index, message)| (Position::Queued(index), message));
        let put_back = self.put_back_for(key).next_back();
        queued.into_iter().chain(put_back).max_by_key(|(_, found)| found.arrival.number)
    }

    pub(super) fn get(&self, position: Position) -> &Message {
        let message = match position {
            Position::Queued(index) => self.queued.get(index),
            Position::PutBack(number) => self.put_back.get(&number),
        };
        message.expect("a position names a message")
    }

    /// Notes that a message's payload will never come.
    pub(super) fn mark_missing(&mut self, position: Position) -> Arrival {
        let message = match position {
            Position::Queued(index) => self.queued.get_mut(index),
            Position::PutBack(number) => self.put_back.get_mut(&number),
        };
        let message = message.expect("a position names a message");
        message.body = Body::Missing;
        message.arrival
    }

    /// Every message, in no particular order.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Position, &Message)> {
        let put_back = self.put_back.iter().map(|(&number, message)| (Position::PutBack(number), message));
        self.queued.iter().map(|(index, message)| (Position::Queued(index), message)).chain(put_back)
    }

    pub(super) fn charge(&self) -> Depth {
        self.charge
    }

    #[cold]
    fn first_with_put_back<'a>(
        &'a self,
        key: Key,
        queued: Option<(Position, &'a Message)>,
    ) -> Option<(Position, &'a Message)> {
        queued.into_iter().chain(self.put_back_for(key).next()).min_by_key(|(_, found)| found.arrival.number)
    }

    #[cold]
    fn remove_put_back(&mut self, number: u64) -> Message {
        let message = self.put_back.remove(&number).expect("a position names a message");
        for key in Key::all_of(&message.arrival) {
            self.put_back_order.remove(&(key, number));
        }
        message
    }

    fn put_back_for(&self, key: Key) -> impl DoubleEndedIterator<Item = (Position, &Message)> {
        let numbers = self.put_back_order.range((key, 0)..=(key, u64::MAX));
        numbers.map(|&(_, number)| (Position::PutBack(number), &self.put_back[&number]))
    }
}
