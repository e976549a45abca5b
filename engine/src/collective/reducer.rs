//! A reduction that the caller supplies as a function.

use std::fmt;
use std::sync::Arc;

use ringway_protocol::collective::OperandOrder;
use ringway_transport::shielded;

/// A function that combines elements, for [`Collective::with_reducer`](crate::raw::Collective::with_reducer).
///
/// Clones share the function. A collective holds one while it runs, so the caller may drop its own at any time.
#[derive(Clone)]
pub struct Reducer {
    element_bytes: usize,
    order: OperandOrder,
    needs_caller: bool,
    combine: Arc<Combine>,
}

type Combine = dyn Fn(&[u8], &mut [u8]) + Send + Sync;

impl Reducer {
    /// `combine(left, right)` sets each element of `right` to that of `left` combined with itself, as a user
    /// operation does in MPI. The two hold the same number of whole elements, at least one, of `element_bytes` each.
    ///
    /// The operation must be associative. Unless it `commutes`, `left` always stands for the ranks just below those
    /// that `right` stands for. Either way, an allreduce gives every rank the same bytes, provided that the function's
    /// result depends only on its arguments.
    ///
    /// Each slice is part of one of the caller's buffers, or of the engine's scratch memory. There, elements lie at
    /// multiples of their size from an address that is aligned to 64 bytes.
    ///
    /// The function runs only on the application's threads, inside a wait or a test of the same engine, and with no
    /// lock held. It must not wait for that engine. Several threads may run it at once, for different collectives. If
    /// it panics, the collective fails with [`Error::ReducerPanicked`](crate::Error::ReducerPanicked) here and on the
    /// ranks that depend on this one, and nothing unwinds into the wait.
    pub fn new(
        element_bytes: usize,
        commutes: bool,
        combine: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
    ) -> Reducer {
        let order = if commutes { OperandOrder::Any } else { OperandOrder::ByRank };
        Reducer { element_bytes, order, needs_caller: true, combine: Arc::new(combine) }
    }

    /// Lets the engine's own threads run the function too, so that the collective advances while the application computes.
    #[must_use]
    pub fn on_any_thread(self) -> Reducer {
        Reducer { needs_caller: false, ..self }
    }

    /// The size of its elements.
    pub fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    pub(crate) fn order(&self) -> OperandOrder {
        self.order
    }

    pub(super) fn needs_caller(&self) -> bool {
        self.needs_caller
    }

    /// Calls the function, and gives whether it returned rather than panicked.
    pub fn apply(&self, left: &[u8], right: &mut [u8]) -> bool {
        let mut has_returned = false;
        shielded(|| {
            (self.combine)(left, right);
            has_returned = true;
        });
        has_returned
    }
}

impl fmt::Debug for Reducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reducer")
            .field("element_bytes", &self.element_bytes)
            .field("commutes", &(self.order == OperandOrder::Any))
            .finish_non_exhaustive()
    }
}
