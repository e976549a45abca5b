//! A map for programs that mostly use one key at a time, such as one communicator or one collective.

use std::hash::Hash;

use crate::Map;

/// It keeps the entry that was put in last beside the others, and finds that without hashing.
pub struct RecentMap<K, V> {
    latest: Option<(K, V)>,
    others: Map<K, V>,
}

impl<K, V> Default for RecentMap<K, V> {
    fn default() -> Self {
        RecentMap { latest: None, others: Map::default() }
    }
}

#[expect(missing_docs, reason = "these do what a `HashMap`'s do")]
impl<K: Copy + Eq + Hash, V> RecentMap<K, V> {
    #[inline]
    pub fn get(&self, key: K) -> Option<&V> {
        match &self.latest {
            Some((latest, value)) if *latest == key => Some(value),
            _ => self.others.get(&key),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        match &mut self.latest {
            Some((latest, value)) if *latest == key => Some(value),
            _ => self.others.get_mut(&key),
        }
    }

    /// The key's value, which is made if there is none.
    #[inline(always)]
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        if self.latest.as_ref().is_none_or(|(latest, _)| *latest != key) {
            let value = if self.others.is_empty() { None } else { self.others.remove(&key) };
            if let Some((key, value)) = self.latest.replace((key, value.unwrap_or_else(make))) {
                self.others.insert(key, value);
            }
        }
        &mut self.latest.as_mut().expect("it has just been set").1
    }

    #[inline]
    pub fn remove(&mut self, key: K) -> Option<V> {
        let latest = self.latest.take_if(|(latest, _)| *latest == key);
        latest.map(|(_, value)| value).or_else(|| self.others.remove(&key))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.latest.is_none() && self.others.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.others.keys().chain(self.latest.iter().map(|(key, _)| key)).copied()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn it_holds_what_a_plain_map_holds(steps in prop::collection::vec((0..4u8, any::<Option<u8>>()), 0..50)) {
            let (mut recent, mut plain) = (RecentMap::default(), BTreeMap::new());
            for (key, value) in steps {
                match value {
                    Some(value) => prop_assert_eq!(recent.get_or_insert_with(key, || value), plain.entry(key).or_insert(value)),
                    None => prop_assert_eq!(recent.remove(key), plain.remove(&key)),
                }
                prop_assert!((0..4).all(|key| recent.get(key) == plain.get(&key)) && recent.is_empty() == plain.is_empty());
                prop_assert!(BTreeSet::from_iter(recent.keys()).iter().eq(plain.keys()));
            }
        }
    }
}
