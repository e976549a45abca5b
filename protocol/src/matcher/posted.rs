//! The posted queue: requests that wait for a message, found by their patterns.

use std::collections::BTreeSet;

use super::key::{KINDS, Key};
use crate::chains::{Chains, Keyed};
use crate::{Arrival, Context, Envelope, Pattern, Rank, RequestId};

/// What a request does with the message that fits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// Takes it into a buffer of this many bytes.
    Receive(u64),
    /// Takes it out of matching, for a buffer that is named later.
    Claim,
    /// Reports it, and leaves it.
    Probe,
}

#[derive(Clone, Copy)]
pub(super) struct Posting {
    pub(super) request: RequestId,
    pub(super) key: Key,
    pub(super) intent: Intent,
    /// Decides between postings of different patterns that fit one message.
    pub(super) number: u64,
}

impl Posting {
    fn entry(&self, index: u32) -> (Option<Rank>, Context, u64, u32) {
        (self.key.pattern().source, self.key.context(), self.number, index)
    }

    /// Whether it has a buffer with room for the message.
    #[inline(always)]
    pub(super) fn takes(&self, envelope: &Envelope) -> bool {
        matches!(self.intent, Intent::Receive(capacity_bytes) if capacity_bytes >= envelope.len_bytes)
    }
}

impl Keyed<1> for Posting {
    type Key = Key;
    #[inline(always)]
    fn keys(&self) -> [Key; 1] {
        [self.key]
    }
    #[inline(always)]
    fn position(_: &Key) -> usize {
        0
    }
}

/// Requests that wait for a message.
#[derive(Default)]
pub(super) struct Posted {
    postings: Chains<Posting, 1>,
    /// Spares the look-ups for kinds of pattern that the program does not use.
    count_by_kind: [usize; KINDS],
    next_number: u64,
    by_source: Option<SourceIndex>,
}

/// Finds the postings of one source, which only rare events need. So it is built on demand, and dropped again once
/// its upkeep has cost as much as building it.
struct SourceIndex {
    /// Each posting's source, context, number and index.
    entries: BTreeSet<(Option<Rank>, Context, u64, u32)>,
    /// Changes since it was last used.
    changes: usize,
}

impl Posted {
    #[inline(always)]
    pub(super) fn push(&mut self, request: RequestId, key: Key, intent: Intent) -> u32 {
        self.count_by_kind[key.kind()] += 1;
        self.next_number += 1;
        let posting = Posting { request, key, intent, number: self.next_number };
        let index = self.postings.push(posting);
        if self.by_source.is_some() {
            self.toggle_entry(index);
        }
        index
    }

    /// The oldest posting that the message fits.
    #[inline(always)]
    pub(super) fn find(&self, arrival: &Arrival) -> Option<(u32, &Posting)> {
        if self.count_by_kind[0] == self.postings.len() {
            self.postings.first(&Key::of(arrival, 0))
        } else {
            self.find_among_wildcards(Key::all_of(arrival))
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, index: u32) -> Posting {
        if self.by_source.is_some() {
            self.toggle_entry(index);
        }
        let posting = self.postings.remove(index);
        self.count_by_kind[posting.key.kind()] -= 1;
        posting
    }

    pub(super) fn contains(&self, index: u32, request: RequestId) -> bool {
        self.postings.get(index).is_some_and(|posting| posting.request == request)
    }

    /// The oldest posting with exactly this pattern.
    pub(super) fn first(&self, pattern: &Pattern) -> Option<u32> {
        self.postings.first(&Key::new(*pattern)).map(|(index, _)| index)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Posting)> {
        self.postings.iter()
    }

    pub(super) fn len(&self) -> usize {
        self.postings.len()
    }

    /// The postings that name this source, or that take any, and perhaps only those of one context. Those of each
    /// context come oldest first.
    pub(super) fn of_source(
        &mut self,
        source: Option<Rank>,
        context: Option<Context>,
    ) -> impl Iterator<Item = (u32, Pattern)> {
        let postings = &self.postings;
        let entries = || postings.iter().map(|(index, posting)| posting.entry(index)).collect();
        let by_source = self.by_source.get_or_insert_with(|| SourceIndex { entries: entries(), changes: 0 });
        by_source.changes = 0;
        let [first, last] = context.map_or([Context(0), Context(u64::MAX)], |context| [context; 2]);
        let range = by_source.entries.range((source, first, 0, 0)..=(source, last, u64::MAX, 0));
        range.map(|&(.., index)| (index, postings.get(index).expect("it is indexed").key.pattern()))
    }

    #[inline(never)]
    fn find_among_wildcards(&self, keys: [Key; KINDS]) -> Option<(u32, &Posting)> {
        let used = keys.iter().filter(|key| self.count_by_kind[key.kind()] > 0);
        used.filter_map(|key| self.postings.first(key)).min_by_key(|(_, posting)| posting.number)
    }

    /// Adds the posting at this index to the source index, or removes it if it is there.
    #[cold]
    fn toggle_entry(&mut self, index: u32) {
        let entry = self.postings.get(index).expect("it is posted").entry(index);
        let Some(SourceIndex { entries, changes }) = &mut self.by_source else { return };
        if !entries.remove(&entry) {
            entries.insert(entry);
        }
        *changes += 1;
        if *changes > self.postings.len() {
            self.by_source = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Subject;
    use crate::matcher::message::{Body, Message};
    use crate::matcher::unexpected::Unexpected;

    fn fits(pattern: &Pattern, Arrival { source, envelope, .. }: &Arrival) -> bool {
        pattern.source.is_none_or(|wanted| wanted == *source)
            && pattern.subject.context == envelope.context
            && pattern.subject.tag.is_none_or(|wanted| wanted == envelope.tag)
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn both_sides_match_as_a_search_of_two_lists_does(
            steps in prop::collection::vec((0..3u32, 0..2u64, 0..3u64, any::<Option<(bool, bool)>>()), 0..100),
        ) {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let (mut receives, mut messages) = (Vec::<(RequestId, Pattern)>::new(), Vec::<Arrival>::new());
            for (number, (source, context, tag, receive)) in (0..).zip(steps) {
                let context = Context(context << 2);
                if let Some((names_source, names_tag)) = receive {
                    let subject = Subject { context, tag: names_tag.then_some(tag) };
                    let pattern = Pattern { source: names_source.then_some(source), subject };
                    let expected = messages.iter().position(|arrival| fits(&pattern, arrival));
                    let found = unexpected.first(Key::new(pattern)).map(|(index, _)| index);
                    let found = found.map(|index| unexpected.remove(index).arrival);
                    prop_assert_eq!(found, expected.map(|place| messages.remove(place)));
                    if found.is_none() {
                        posted.push(RequestId(number), Key::new(pattern), Intent::Claim);
                        receives.push((RequestId(number), pattern));
                    }
                } else {
                    let envelope = Envelope::new(context, tag, number);
                    let arrival = Arrival { source, number, envelope };
                    let expected = receives.iter().position(|(_, pattern)| fits(pattern, &arrival));
                    let found = posted.find(&arrival).map(|(index, _)| index);
                    let found = found.map(|index| posted.remove(index).request);
                    prop_assert_eq!(found, expected.map(|place| receives.remove(place).0));
                    if found.is_none() {
                        unexpected.push(Message { arrival, body: Body::Buffered(Vec::new()), cost_bytes: 0 });
                        messages.push(arrival);
                    }
                }
            }
        }
    }
}
