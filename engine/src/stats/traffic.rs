//! What has passed between this rank and one other.

use ringway_protocol::{Class, Depth, Envelope};

use super::{LaneKind, PeerStats};

#[derive(Default)]
pub(crate) struct Traffic {
    /// The application's sends that are not done.
    queued: Depth,
    /// By class.
    sent: [Total; Class::ALL.len()],
    received: [Total; Class::ALL.len()],
    /// How long sends have waited for credit, apart from a wait that is still going on.
    stalled_ns: u64,
    stalled_since_ns: Option<u64>,
    /// The retransmissions of its lane, once that has ended.
    past_retransmits: u64,
    nudges: u64,
    lane: Option<LaneKind>,
}

/// Both numbers are added to at once, which is slow if they straddle two cache lines.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Total {
    messages: u64,
    bytes: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn handle_send_queued(&mut self, envelope: &Envelope) {
        if envelope.context.class() == Class::User {
            self.queued.add(envelope.len_bytes);
        }
    }

    pub(crate) fn count_nudge(&mut self) {
        self.nudges += 1;
    }

    /// The bytes of all its sends that have succeeded.
    pub(super) fn sent_bytes(&self) -> u64 {
        self.sent.iter().map(|total| total.bytes).sum()
    }

    /// Whether any send has succeeded whose loss would matter. An empty step of a collective carries no data.
    pub(crate) fn has_sent(&self) -> bool {
        self.sent[Class::User as usize].messages + self.sent[Class::Collective as usize].bytes > 0
    }

    #[inline(always)]
    pub(super) fn handle_send_done(&mut self, envelope: &Envelope, was_queued: bool, has_succeeded: bool) {
        let class = envelope.context.class();
        if was_queued && class == Class::User {
            self.queued.remove(envelope.len_bytes);
        }
        if has_succeeded {
            self.sent[class as usize].add(envelope.len_bytes);
        }
    }

    #[inline]
    pub(super) fn handle_received(&mut self, envelope: &Envelope) {
        self.received[envelope.context.class() as usize].add(envelope.len_bytes);
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.stalled_since_ns.is_some()
    }

    #[cold]
    pub(super) fn set_stalled(&mut self, is_stalled: bool, now_ns: u64) {
        self.stalled_ns = self.stalled_ns(now_ns);
        self.stalled_since_ns = is_stalled.then_some(now_ns);
    }

    pub(super) fn set_lane(&mut self, kind: LaneKind) {
        self.lane = Some(kind);
    }

    pub(super) fn past_retransmits(&self) -> u64 {
        self.past_retransmits
    }

    pub(super) fn add_past_retransmits(&mut self, count: u64) {
        self.past_retransmits += count;
    }

    /// Its share of a peer's statistics.
    pub(super) fn report(&self, now_ns: u64) -> PeerStats {
        let [[sent, received], [collective_sent, collective_received]] = [Class::User, Class::Collective]
            .map(|class| [self.sent[class as usize], self.received[class as usize]]);
        PeerStats {
            lane: self.lane,
            nudges: self.nudges,
            queued_send_messages: self.queued.messages,
            queued_send_bytes: self.queued.bytes,
            peak_queued_send_messages: self.queued.peak_messages,
            peak_queued_send_bytes: self.queued.peak_bytes,
            sent_messages: sent.messages,
            sent_bytes: sent.bytes,
            received_messages: received.messages,
            received_bytes: received.bytes,
            collective_sent_messages: collective_sent.messages,
            collective_sent_bytes: collective_sent.bytes,
            collective_received_messages: collective_received.messages,
            collective_received_bytes: collective_received.bytes,
            credit_stall_us: self.stalled_ns(now_ns) / 1000,
            ..PeerStats::default()
        }
    }

    fn stalled_ns(&self, now_ns: u64) -> u64 {
        self.stalled_ns + self.stalled_since_ns.map_or(0, |since_ns| now_ns - since_ns)
    }
}

impl Total {
    #[inline]
    fn add(&mut self, len_bytes: u64) {
        self.messages += 1;
        self.bytes += len_bytes;
    }
}
