//! The statistics as a report for people.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::{
    LaneKind, PeerState, PeerStats, PendingRequest, RequestKind, Stats, UnexpectedMessages, WaitingFor,
};

impl Display for Stats {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}, job {}, up {}, ", self.rank, self.size, self.job, time(self.uptime_us))?;
        let cpus: Vec<_> = self.pinned_cpus.iter().map(usize::to_string).collect();
        match cpus.len() {
            0 => writeln!(f, "{} backend, not pinned", self.backend)?,
            _ => writeln!(f, "{} backend on CPU {}", self.backend, cpus.join(","))?,
        }
        if let Some(reason) = &self.fallback_reason {
            writeln!(f, "  fallback: {reason}")?;
        }
        if let Some(reason) = &self.shared_memory_refusal {
            writeln!(f, "  no shared memory: {reason}")?;
        }
        let budget = [self.budget_used_bytes, self.memory_budget_bytes, self.peak_budget_used_bytes];
        let [used, budget, peak] = budget.map(size);
        writeln!(f, "  memory budget: {used} of {budget} used, at most {peak}")?;
        self.write_ways(f)?;
        let total = |bytes: fn(&PeerStats) -> u64| self.peers.iter().map(bytes).fold(0, u64::saturating_add);
        if total(|peer| peer.collective_sent_messages | peer.collective_received_messages) > 0 {
            let sent = size(total(|peer| peer.collective_sent_bytes));
            let received = size(total(|peer| peer.collective_received_bytes));
            writeln!(f, "  collectives: {sent} sent, {received} received")?;
        }
        let rare = [
            ("receives posted for any source", self.posted_any_source_receives),
            ("nudges sent", total(|peer| peer.nudges)),
            ("connections refused", self.refused_connections),
            ("messages discarded on dropped communicators", self.discarded_messages),
            ("trace records dropped", self.trace_dropped_records.unwrap_or(0)),
        ];
        for (name, count) in rare.into_iter().filter(|&(_, count)| count > 0) {
            writeln!(f, "  {name}: {count}")?;
        }
        self.write_peers(f)?;
        self.write_pending(f)
    }
}

impl Stats {
    fn write_ways(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let has_lane = |kind| self.peers.iter().any(|peer| peer.lane == Some(kind));
        if has_lane(LaneKind::Tcp) {
            let [zero_copy, registered, lent, copied, control] = [
                self.zero_copy_bytes,
                self.registered_bytes,
                self.lent_bytes,
                self.copied_bytes,
                self.control_bytes,
            ]
            .map(size);
            writeln!(
                f,
                "  TCP sends: {zero_copy} zero-copy ({registered} registered), {lent} lent, {copied} copied \
                 ({control} eager or inline)"
            )?;
            let [direct, staged] = [self.received_direct_bytes, self.received_staged_bytes].map(size);
            writeln!(f, "  TCP receives: {direct} direct, {staged} staged")?;
        }
        if has_lane(LaneKind::SharedMemory) {
            writeln!(f, "  shared memory: {} mapped", size(self.shared_memory_bytes))?;
            let [ring, lent] = [self.shared_sent_ring_bytes, self.shared_lent_bytes].map(size);
            writeln!(f, "  shared sends: {ring} by ring, {lent} lent")?;
            let [ring, pool, kernel] =
                [self.shared_ring_bytes, self.shared_pool_bytes, self.shared_kernel_bytes].map(size);
            writeln!(f, "  shared receives: {ring} by ring, {pool} from pools, {kernel} by the kernel")?;
        }
        Ok(())
    }

    fn write_peers(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const HEADINGS: [&str; 12] = [
            "peer",
            "lane",
            "sent",
            "received",
            "queued",
            "peak",
            "unexpected",
            "peak",
            "posted",
            "no credit",
            "retrans",
            "rtt",
        ];
        if self.peers.is_empty() {
            return Ok(());
        }
        let rows: Vec<_> =
            [HEADINGS.map(str::to_owned)].into_iter().chain(self.peers.iter().map(cells)).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..HEADINGS.len()).map(width).collect();
        writeln!(f)?;
        for row in &rows {
            row.iter().zip(&widths).try_for_each(|(cell, &width)| write!(f, "  {cell:>width$}"))?;
            writeln!(f)?;
        }
        for peer in &self.peers {
            match (peer.state, &peer.lost_reason) {
                (_, Some(reason)) => writeln!(f, "  rank {} is lost: {reason}", peer.rank)?,
                (PeerState::Closed, _) => writeln!(f, "  rank {} has closed", peer.rank)?,
                (PeerState::Connecting, _) => writeln!(f, "  rank {} has not been reached yet", peer.rank)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn write_pending(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.oldest_requests.len() as u64 {
            0 => writeln!(f, "\nno pending requests")?,
            listed if listed == self.pending_requests => writeln!(f, "\npending requests")?,
            listed => writeln!(f, "\npending requests, the oldest {listed} of {}", self.pending_requests)?,
        }
        for request in &self.oldest_requests {
            writeln!(f, "  {:>8}  {request}", time(request.age_us))?;
        }
        if !self.unexpected.is_empty() {
            writeln!(f, "\nunexpected messages, which no receive has matched")?;
        }
        for UnexpectedMessages { source, tag, communicator, collective, messages, bytes } in &self.unexpected
        {
            let subject = subject(Some(*tag), *communicator, *collective);
            writeln!(f, "  {messages:>8}  from rank {source}, {subject}, {}", size(*bytes))?;
        }
        Ok(())
    }
}

/// Says what it is and what it waits for, as in `send to rank 2, tag 7, 1.0 MiB: waits for credit`.
impl Display for PendingRequest {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let peer = self.peer.map_or("any rank".to_owned(), |peer| format!("rank {peer}"));
        let subject = subject(self.tag, self.communicator, self.collective);
        match self.kind {
            RequestKind::Send => write!(f, "send to {peer}, {subject}, {}", size(self.bytes))?,
            _ if self.peer.is_none() && self.waiting_for == WaitingFor::Network => f.write_str("receive")?,
            RequestKind::Receive => write!(f, "receive from {peer}, {subject}")?,
            RequestKind::Probe => write!(f, "probe of {peer}, {subject}")?,
        }
        f.write_str(match self.waiting_for {
            WaitingFor::Connection => ": waits for a connection",
            WaitingFor::Credit => ": waits for credit",
            WaitingFor::Receiver => ": waits for the receiver",
            WaitingFor::Sender => ": waits for the sender",
            WaitingFor::Network => ": waits for the network",
        })
    }
}

fn cells(peer: &PeerStats) -> [String; 12] {
    let amount = |messages, bytes| {
        if messages == 0 { "0".to_owned() } else { format!("{messages} ({})", size(bytes)) }
    };
    [
        peer.rank.to_string(),
        peer.lane.map_or("-".to_owned(), |kind| kind.to_string()),
        amount(peer.sent_messages, peer.sent_bytes),
        amount(peer.received_messages, peer.received_bytes),
        amount(peer.queued_send_messages, peer.queued_send_bytes),
        peer.peak_queued_send_messages.to_string(),
        amount(peer.unexpected_messages, peer.unexpected_bytes),
        peer.peak_unexpected_messages.to_string(),
        peer.posted_receives.to_string(),
        time(peer.credit_stall_us),
        peer.retransmits.to_string(),
        time(peer.rtt_us),
    ]
}

fn subject(tag: Option<u64>, communicator: u32, collective: bool) -> String {
    let tag = match tag {
        None => "any tag".to_owned(),
        Some(number) if collective => format!("collective call {number}"),
        Some(tag) => format!("tag {tag}"),
    };
    if communicator == 0 { tag } else { format!("{tag} of communicator {communicator:08x}") }
}

fn size(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}

fn time(micros: u64) -> String {
    match micros {
        0 => "0".to_owned(),
        1..1_000 => format!("{micros} us"),
        1_000..1_000_000 => format!("{:.1} ms", micros as f64 / 1e3),
        _ => format!("{:.1} s", Duration::from_micros(micros).as_secs_f64()),
    }
}
