//! Payload bytes by the way that they took. Each counts once at its sender, and once at its receiver.

use ringway_transport::Way;

use super::Stats;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sent {
    /// In a chunk, on a bulk lane.
    Bulk(Way),
    /// Behind its frame, on the control connection.
    Control,
    SharedRing,
    /// A neighbour fetches it.
    SharedLoan,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Received {
    /// From a socket into the receive's buffer.
    Direct,
    /// From a socket into the engine's memory.
    Staged,
    SharedRing,
    SharedPool,
    SharedKernel,
}

#[derive(Default)]
pub(crate) struct Ways {
    zero_copy: u64,
    registered: u64,
    lent: u64,
    copied: u64,
    control: u64,
    shared_ring: u64,
    shared_loan: u64,
    /// By [`Received`].
    received: [u64; 5],
    helped: u64,
}

impl Ways {
    #[inline(always)]
    pub(crate) fn count_sent(&mut self, way: Sent, len_bytes: u64) {
        *match way {
            Sent::Bulk(Way::ZeroCopy) => &mut self.zero_copy,
            Sent::Bulk(Way::Registered) => &mut self.registered,
            Sent::Bulk(Way::Lent) => &mut self.lent,
            Sent::Bulk(Way::Copied) => &mut self.copied,
            Sent::Control => &mut self.control,
            Sent::SharedRing => &mut self.shared_ring,
            Sent::SharedLoan => &mut self.shared_loan,
        } += len_bytes;
    }

    /// A neighbour says that it could not fetch this much of a loan, which will go through the ring.
    pub(crate) fn take_back_loan(&mut self, len_bytes: u64) {
        self.shared_loan = self.shared_loan.saturating_sub(len_bytes);
    }

    #[inline(always)]
    pub(crate) fn count_received(&mut self, way: Received, len_bytes: u64) {
        self.received[way as usize] += len_bytes;
    }

    pub(crate) fn count_helped(&mut self, len_bytes: u64) {
        self.helped += len_bytes;
    }

    /// Its share of the statistics.
    pub(super) fn report(&self) -> Stats {
        let received = |way: Received| self.received[way as usize];
        Stats {
            zero_copy_bytes: self.zero_copy + self.registered,
            registered_bytes: self.registered,
            lent_bytes: self.lent,
            copied_bytes: self.copied + self.control,
            control_bytes: self.control,
            received_direct_bytes: received(Received::Direct),
            helped_bytes: self.helped,
            received_staged_bytes: received(Received::Staged),
            shared_sent_ring_bytes: self.shared_ring,
            shared_lent_bytes: self.shared_loan,
            shared_ring_bytes: received(Received::SharedRing),
            shared_pool_bytes: received(Received::SharedPool),
            shared_kernel_bytes: received(Received::SharedKernel),
            ..Stats::default()
        }
    }
}
