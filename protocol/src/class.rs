//! The classes of traffic, and how they share the memory budget. A new class is added here and nowhere else.

use std::ops::{Index, IndexMut};

/// Kinds of traffic with separate credit, so that a flood of one cannot slow another.
///
/// A class's number is its byte in a frame, and the low two bits of its contexts. Stored traces take an odd context
/// for a collective's, so a further class must have the number 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// The application's own messages.
    User = 0,
    /// The steps of collectives.
    Collective = 1,
}

impl Class {
    /// Every class, in the order of their numbers.
    pub const ALL: [Class; 2] = [Class::User, Class::Collective];

    /// How many low bits of a context are its class.
    pub(crate) const BITS: u32 = 2;
    pub(crate) const MASK: u64 = (1 << Class::BITS) - 1;

    /// The class with this number, if there is one.
    #[inline]
    pub(crate) fn from_number(number: u64) -> Option<Class> {
        match number {
            0 => Some(Class::User),
            1 => Some(Class::Collective),
            _ => None,
        }
    }

    /// This class's share of the memory budget, and how much of that share may be granted before it is asked for.
    pub(crate) fn share_bytes(self, budget_bytes: u64) -> (u64, u64) {
        let (share_bytes, advance_thirds) = match self {
            Class::User => (budget_bytes - budget_bytes / 4, 1),
            Class::Collective => (budget_bytes / 4, 2),
        };
        (share_bytes, share_bytes / 3 * advance_thirds)
    }
}

/// One value for each class.
#[derive(Default)]
pub(crate) struct PerClass<T>([T; Class::ALL.len()]);

impl<T> PerClass<T> {
    pub(crate) fn from_fn(value: impl FnMut(Class) -> T) -> PerClass<T> {
        PerClass(Class::ALL.map(value))
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut()
    }
}

impl<T> Index<Class> for PerClass<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, class: Class) -> &T {
        &self.0[class as usize]
    }
}

impl<T> IndexMut<Class> for PerClass<T> {
    #[inline(always)]
    fn index_mut(&mut self, class: Class) -> &mut T {
        &mut self.0[class as usize]
    }
}
