//! A table whose entries each stand in several first-in, first-out queues, found by hash.
//!
//! Adding an entry, finding the oldest under a key and removing any entry all take constant time.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use crate::Map;

/// An entry that stands in `N` queues.
pub(crate) trait Keyed<const N: usize> {
    type Key: Copy + Eq + Hash;

    /// The keys of its queues.
    fn keys(&self) -> [Self::Key; N];

    /// Where a key comes among those of any entry that has it.
    fn position(key: &Self::Key) -> usize;
}

pub(crate) struct Chains<T: Keyed<N>, const N: usize> {
    nodes: Vec<Node<T, N>>,
    /// A slab would check that a neighbour is there each time that one of its links changes.
    vacant: Vec<u32>,
    heads: Map<T::Key, u32>,
    /// For each position, the queue that was last added to. Its head is kept here instead of in `heads`, so
    /// that a run of entries under one key hashes nothing.
    latest: [Option<Queue<T::Key>>; N],
}

#[derive(Clone, Copy)]
struct Queue<K> {
    key: K,
    head: Option<u32>,
}

struct Node<T, const N: usize> {
    value: Option<T>,
    links: [Link; N],
}

/// Queues are circular, so the head also finds the tail.
#[derive(Clone, Copy)]
struct Link {
    previous: u32,
    next: u32,
}

impl<T: Keyed<N>, const N: usize> Default for Chains<T, N> {
    fn default() -> Self {
        Chains { nodes: Vec::new(), vacant: Vec::new(), heads: Map::default(), latest: [None; N] }
    }
}

impl<T: Keyed<N>, const N: usize> Chains<T, N> {
    /// Adds an entry at the back of its queues. Its index is reused after its removal.
    #[inline(always)]
    pub(crate) fn push(&mut self, value: T) -> u32 {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let mut links = [Link { previous: index, next: index }; N];
        for (queue, &key) in value.keys().iter().enumerate() {
            let latest = match &mut self.latest[queue] {
                Some(latest) if latest.key == key => latest,
                _ => self.make_latest(queue, key),
            };
            let head = *latest.head.get_or_insert(index);
            if head != index {
                let tail = std::mem::replace(&mut self.link(head, queue).previous, index);
                self.link(tail, queue).next = index;
                links[queue] = Link { previous: tail, next: head };
            }
        }
        self.nodes[index as usize] = Node { value: Some(value), links };
        index
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, index: u32) -> T {
        let node = &mut self.nodes[index as usize];
        let (value, links) = (node.value.take().expect("the entry is there"), node.links);
        self.vacant.push(index);
        for (queue, &key) in value.keys().iter().enumerate() {
            let Link { previous, next } = links[queue];
            let successor = (next != index).then_some(next);
            match &mut self.latest[queue] {
                Some(latest) if latest.key == key => {
                    latest.head = if latest.head == Some(index) { successor } else { latest.head };
                }
                _ => self.replace_head(key, index, successor),
            }
            if successor.is_some() {
                self.link(previous, queue).next = next;
                self.link(next, queue).previous = previous;
            }
        }
        value
    }

    /// The oldest entry under a key, with its index.
    #[inline(always)]
    pub(crate) fn first(&self, key: &T::Key) -> Option<(u32, &T)> {
        let index = match self.latest[T::position(key)] {
            Some(latest) if latest.key == *key => latest.head?,
            _ if self.heads.is_empty() => return None,
            _ => self.find_head(*key)?,
        };
        Some((index, self.get(index)?))
    }

    /// The newest entry under a key, with its index.
    pub(crate) fn last(&self, key: &T::Key) -> Option<(u32, &T)> {
        let head = &self.nodes[self.first(key)?.0 as usize];
        let tail = head.links[T::position(key)].previous;
        Some((tail, self.get(tail)?))
    }

    /// The entry after this one under a key that it has.
    pub(crate) fn after(&self, key: &T::Key, index: u32) -> Option<(u32, &T)> {
        let node = &self.nodes[index as usize];
        let next = node.links[T::position(key)].next;
        (next != self.first(key)?.0).then_some((next, self.get(next)?))
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: u32) -> Option<&T> {
        self.nodes.get(index as usize)?.value.as_ref()
    }

    /// The caller must leave its keys as they are.
    pub(crate) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.nodes.get_mut(index as usize)?.value.as_mut()
    }

    /// Every entry with its index, in no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(&self.nodes)
            .filter_map(|(index, node)| Some((index, node.value.as_ref()?)))
            .take(self.len())
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.nodes.len() - self.vacant.len()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.nodes.push(Node { value: None, links: [Link { previous: 0, next: 0 }; N] });
        u32::try_from(self.nodes.len() - 1).expect("fewer than 2^32 entries")
    }

    #[inline(never)]
    fn find_head(&self, key: T::Key) -> Option<u32> {
        self.heads.get(&key).copied()
    }

    #[inline(never)]
    fn make_latest(&mut self, queue: usize, key: T::Key) -> &mut Queue<T::Key> {
        if let Some(Queue { key, head: Some(head) }) = self.latest[queue] {
            self.heads.insert(key, head);
        }
        let head = if self.heads.is_empty() { None } else { self.heads.remove(&key) };
        self.latest[queue].insert(Queue { key, head })
    }

    /// Gives a queue in `heads` a new head or none, if `index` was its head.
    #[inline(never)]
    fn replace_head(&mut self, key: T::Key, index: u32, successor: Option<u32>) {
        let Entry::Occupied(mut head) = self.heads.entry(key) else {
            unreachable!("an entry's queues exist");
        };
        match successor {
            None => _ = head.remove(),
            Some(successor) if *head.get() == index => _ = head.insert(successor),
            Some(_) => {}
        }
    }

    #[inline(always)]
    fn link(&mut self, index: u32, queue: usize) -> &mut Link {
        &mut self.nodes[index as usize].links[queue]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    /// A serial number, and two keys.
    type Item = (usize, [u8; 2]);

    impl Keyed<2> for Item {
        type Key = u8;
        fn keys(&self) -> [u8; 2] {
            self.1
        }
        fn position(key: &u8) -> usize {
            usize::from(*key >= 3)
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn every_queue_keeps_its_order_whatever_is_removed(
            steps in prop::collection::vec((0..3u8, 3..6u8, any::<Option<Index>>()), 0..100),
        ) {
            let (mut chains, mut list) = (Chains::<Item, 2>::default(), Vec::<(u32, Item)>::new());
            for (number, (one, other, victim)) in steps.into_iter().enumerate() {
                if let Some(victim) = victim.filter(|_| list.len() > number % 8) {
                    let (index, item) = list.remove(victim.index(list.len()));
                    prop_assert_eq!(chains.remove(index), item);
                } else {
                    list.push((chains.push((number, [one, other])), (number, [one, other])));
                }
                for key in 0..6 {
                    let expected = list.iter().filter(|(_, item)| item.1.contains(&key));
                    let queue = std::iter::successors(chains.first(&key), |&(index, _)| chains.after(&key, index));
                    prop_assert!(queue.eq(expected.map(|(index, item)| (*index, item))));
                }
            }
            list.into_iter().for_each(|(index, _)| _ = chains.remove(index));
            prop_assert!(chains.is_empty() && chains.heads.is_empty());
        }
    }
}
