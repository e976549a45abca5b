//! The handles of requests. A handle is the engine's own id of the request, so it needs no table and no allocation.
//!
//! From the highest bit down, it holds:
//!
//! | bits | field |
//! |---|---|
//! | 5 | the prefix of its engine, which is never 0 |
//! | 1 | whether the request makes something for C, such as memory |
//! | 58 | the id, scrambled by an exclusive or with a number that differs for every engine that the process starts |
//!
//! Prefixes are used again. The scrambling turns an earlier engine's handle into a random id in a later engine,
//! which is then almost surely stale. So engines can even share a prefix, which they do when there are more than 31.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwapOption, Guard};
use ringway::raw::{RequestId, Requests, Unread};

use crate::error::Result;
use crate::handles::invalid;
use crate::request::ringway_request;

const PREFIX_SHIFT: u32 = RequestId::BITS + 1;
const PRODUCT_BIT: u64 = 1 << RequestId::BITS;
/// Setting the bit also scrambles the id, so that a handle in which only that bit is wrong is stale.
const PRODUCT_MASK: u64 = PRODUCT_BIT | scrambler(u64::MAX);

/// Replaced as a whole when an engine is added or removed, so that reading it takes no lock.
static ENGINES: ArcSwapOption<Vec<Listed>> = ArcSwapOption::const_empty();

/// Makes the handles of one engine's requests. Everything that can start a request shares it.
pub(crate) struct Issuer {
    /// The prefix and the scrambling number.
    mask: u64,
}

/// The engines that handles can belong to, as they were at one moment.
pub(crate) struct Engines(Guard<Option<Arc<Vec<Listed>>>>);

/// An engine stays listed for as long as it has an issuer or a request, which may be long after it has closed.
#[derive(Clone)]
struct Listed {
    mask: u64,
    requests: Requests,
    issuer: Weak<Issuer>,
}

impl Issuer {
    /// Lists an engine that has just started.
    pub(crate) fn new(requests: &Requests) -> Arc<Issuer> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        update_list(None);
        let engines = Engines::now();
        let prefixes = 1..1 << (u64::BITS - PREFIX_SHIFT);
        let least_used = prefixes.min_by_key(|prefix| engines.with_prefix_of(prefix << PREFIX_SHIFT).count());
        let mask = least_used.expect("there are prefixes") << PREFIX_SHIFT
            | scrambler(STARTED.fetch_add(1, Ordering::Relaxed));
        let issuer = Arc::new(Issuer { mask });
        update_list(Some(Listed { mask, requests: requests.clone(), issuer: Arc::downgrade(&issuer) }));
        issuer
    }

    #[inline]
    pub(crate) fn handle(&self, id: RequestId) -> *mut ringway_request {
        std::ptr::without_provenance_mut((id.to_bits() ^ self.mask) as usize)
    }

    /// The handle of a request that makes something for C.
    pub(crate) fn handle_with_product(&self, id: RequestId) -> *mut ringway_request {
        self.handle(id).map_addr(|bits| bits ^ PRODUCT_MASK as usize)
    }
}

impl Drop for Issuer {
    fn drop(&mut self) {
        update_list(None);
    }
}

impl Engines {
    #[inline]
    pub(crate) fn now() -> Engines {
        Engines(ENGINES.load())
    }

    /// The engine and the id that a handle names. It is left to the engine to say whether the id is stale.
    #[inline]
    pub(crate) fn find(&self, handle: *mut ringway_request) -> Result<(&Requests, RequestId)> {
        let bits = handle.addr() as u64;
        let mut candidates = self.with_prefix_of(bits);
        let engine = match (candidates.next(), candidates.next()) {
            (Some(first), Some(_)) => self.owner_of(bits).unwrap_or(first),
            (Some(only), None) => only,
            (None, _) => return Err(invalid(None, handle.addr())),
        };
        Ok((&engine.requests, engine.id(bits)))
    }

    /// Whether this is the handle of a request that is still to be released.
    pub(crate) fn has_request(&self, handle: usize) -> bool {
        self.owner_of(handle as u64).is_some()
    }

    #[cold]
    fn owner_of(&self, bits: u64) -> Option<&Listed> {
        self.with_prefix_of(bits).find(|engine| engine.requests.peek(engine.id(bits)).is_ok())
    }

    #[inline]
    fn with_prefix_of(&self, bits: u64) -> impl Iterator<Item = &Listed> {
        let all = self.0.as_deref().map_or(&[][..], Vec::as_slice);
        all.iter().filter(move |engine| engine.mask >> PREFIX_SHIFT == bits >> PREFIX_SHIFT)
    }
}

impl Listed {
    #[inline]
    fn id(&self, bits: u64) -> RequestId {
        let bits = if bits & PRODUCT_BIT == 0 { bits } else { bits ^ PRODUCT_MASK };
        // SAFETY: this library posts no request through the typed interface.
        unsafe { RequestId::from_bits(bits ^ self.mask) }
    }

    /// Whether a handle may still name it. In a forked child the parent's engines stay, so that their handles give
    /// `RINGWAY_ERROR_FORKED`.
    fn is_needed(&self) -> bool {
        self.issuer.strong_count() > 0 || self.requests.is_empty() != Ok(true)
    }
}

/// What becomes of the message of a receive that is released after its match. If the library allocated its memory,
/// the program has had no way to see the message, so the next receive gets it.
pub(crate) fn unread(handle: *mut ringway_request) -> Unread {
    if handle.addr() as u64 & PRODUCT_BIT == 0 { Unread::Stays } else { Unread::PassesOn }
}

/// Removes the engines that no handle can name any more, and adds `new`.
fn update_list(new: Option<Listed>) {
    ENGINES.rcu(|engines| {
        let needed = engines.iter().flat_map(|engines| engines.iter()).filter(|engine| engine.is_needed());
        Some(Arc::new(needed.chain(&new).cloned().collect()))
    });
}

/// Spreads consecutive numbers evenly over all the bits of an id, by Fibonacci hashing.
const fn scrambler(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - RequestId::BITS)
}
