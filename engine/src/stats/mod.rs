//! A snapshot of what an engine has done, and of what it waits for.

mod meter;
mod server;
mod snapshot;
mod text;
mod traffic;
mod ways;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub(crate) use self::meter::{Meter, Note, ThreadReport};
pub(crate) use self::server::Server;
pub(crate) use self::snapshot::{collect, lane_health, snapshot};
pub(crate) use self::traffic::Traffic;
pub(crate) use self::ways::{Received, Sent, Ways};

/// What an engine has done so far, and what it waits for.
///
/// Ranks are those of the whole job. Times come from a cheap clock, and are good to a few milliseconds.
/// `Display` gives the report that `ringway stats` prints.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// This rank.
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    /// A name that all ranks of this run share.
    pub job: String,
    /// What its host calls itself.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// The time since the engine started.
    pub uptime_us: u64,
    /// `uring` or `epoll`.
    pub backend: String,
    /// Why the backend is not the ring, if the setting was `auto`.
    pub fallback_reason: Option<String>,
    /// The CPUs that the progress threads are pinned to.
    pub pinned_cpus: Vec<usize>,
    /// Payload bytes sent over TCP by the ring's zero-copy send.
    pub zero_copy_bytes: u64,
    /// Those of them that came from registered buffers.
    pub registered_bytes: u64,
    /// Payload bytes sent over TCP by lending their pages.
    pub lent_bytes: u64,
    /// Payload bytes sent over TCP by copying.
    pub copied_bytes: u64,
    /// Those of them that took the control connection: eager messages, and others that were sent inline.
    pub control_bytes: u64,
    /// Payload bytes that the kernel has copied from a TCP connection straight into a receive's buffer.
    pub received_direct_bytes: u64,
    /// About how many of them a waiting caller took over from a progress thread.
    pub helped_bytes: u64,
    /// Payload bytes that came over TCP into the engine's memory first: short messages, and unexpected ones.
    pub received_staged_bytes: u64,
    /// Payload bytes that this rank has sent to itself.
    pub local_bytes: u64,
    /// Why this rank reaches the others of its host over TCP, if `shared_memory` is `auto` and it cannot share any.
    pub shared_memory_refusal: Option<String>,
    /// The shared memory that its open lanes map. Each neighbour maps as much of the same.
    pub shared_memory_bytes: u64,
    /// Payload bytes sent through shared rings.
    pub shared_sent_ring_bytes: u64,
    /// Payload bytes that neighbours have fetched from this rank's memory.
    pub shared_lent_bytes: u64,
    /// Payload bytes received through shared rings, which copy twice.
    pub shared_ring_bytes: u64,
    /// Payload bytes copied straight from a neighbour's [`Engine::buffer`](crate::Engine::buffer).
    pub shared_pool_bytes: u64,
    /// Payload bytes that the kernel has copied straight from a neighbour's other memory.
    pub shared_kernel_bytes: u64,
    /// Connections that were dropped because they did not prove that they belong to the job.
    pub refused_connections: u64,
    /// Messages that were thrown away because their communicator had been dropped here.
    pub discarded_messages: u64,
    /// The setting `memory_budget`.
    pub memory_budget_bytes: u64,
    /// What unexpected messages and their entries take from it.
    pub budget_used_bytes: u64,
    /// The most that they have taken.
    pub peak_budget_used_bytes: u64,
    /// Sends, receives and probes that are not done, those of collectives included.
    pub pending_requests: u64,
    /// Unmatched receives and probes that take any source. The others are counted under their peers.
    pub posted_any_source_receives: u64,
    /// Records that the trace has had to leave out, if there is a trace.
    pub trace_dropped_records: Option<u64>,
    /// In the order of their ranks, those that this rank has been in contact with or knows to be lost. It lists
    /// itself once it has sent to itself, or waits to.
    pub peers: Vec<PeerStats>,
    /// The eight oldest sends and the eight oldest receives or probes that are not done, oldest first.
    pub oldest_requests: Vec<PendingRequest>,
    /// What the program is waiting for: of the requests that are up to a peer, the oldest for each, and 64 at most. It is
    /// empty if the program is in no wait, has no hook on them, and has tested nothing since the statistics were last taken.
    pub awaited_requests: Vec<PendingRequest>,
    /// Unexpected messages by source and tag: the sixteen largest groups, largest first.
    pub unexpected: Vec<UnexpectedMessages>,
}

/// This rank's dealings with one other. The messages of collectives count only where a field says so.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerStats {
    /// The other rank.
    pub rank: usize,
    /// Whether it can be reached.
    pub state: PeerState,
    /// The kind of lane that leads to it, or did until it went.
    pub lane: Option<LaneKind>,
    /// Where it listens, on the network that its open TCP lane takes.
    pub address: Option<SocketAddr>,
    /// Why it is lost, if it is.
    pub lost_reason: Option<String>,
    /// Messages from it that have arrived, and that no receive has matched.
    pub unexpected_messages: u64,
    /// Their lengths together. A large message counts in full, though its payload is still at the sender.
    pub unexpected_bytes: u64,
    /// The highest value of `unexpected_messages`.
    pub peak_unexpected_messages: u64,
    /// The highest value of `unexpected_bytes`.
    pub peak_unexpected_bytes: u64,
    /// Sends to it that are not done.
    pub queued_send_messages: u64,
    /// Their lengths together.
    pub queued_send_bytes: u64,
    /// Those of them that have not left, for lack of credit or of a connection.
    pub held_send_messages: u64,
    /// The highest value of `queued_send_messages`.
    pub peak_queued_send_messages: u64,
    /// The highest value of `queued_send_bytes`.
    pub peak_queued_send_bytes: u64,
    /// Receives and probes that name it, and that no message has matched.
    pub posted_receives: u64,
    /// Sends to it that have succeeded.
    pub sent_messages: u64,
    /// Their lengths together.
    pub sent_bytes: u64,
    /// Receives from it that have succeeded.
    pub received_messages: u64,
    /// Their messages' lengths together.
    pub received_bytes: u64,
    /// Messages that collectives have sent to it.
    pub collective_sent_messages: u64,
    /// Their lengths together.
    pub collective_sent_bytes: u64,
    /// Messages that collectives have received from it.
    pub collective_received_messages: u64,
    /// Their lengths together.
    pub collective_received_bytes: u64,
    /// For how long at least one send to it, of either kind, has waited for credit.
    pub credit_stall_us: u64,
    /// TCP segments that this rank has had to send to it again.
    pub retransmits: u64,
    /// Those of them on open connections that had not been lost after all.
    pub needless_retransmits: u64,
    /// Packets of one byte that this rank has sent to it, in case an earlier one was lost.
    pub nudges: u64,
    /// TCP's smoothed round-trip time on the control connection, or zero if there is none.
    pub rtt_us: u64,
}

/// Whether a peer can be reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PeerState {
    /// There is no connection, and none is being made.
    #[default]
    Unconnected,
    /// A connection is being made.
    Connecting,
    /// Messages can flow.
    Connected,
    /// It has closed.
    Closed,
    /// It went away without closing.
    Lost,
}

/// How two ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LaneKind {
    /// Over TCP.
    Tcp,
    /// Through shared memory, on one host.
    SharedMemory,
}

/// A request that is not done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PendingRequest {
    /// What it does.
    pub kind: RequestKind,
    /// Its destination or source. `None` if it takes any, and while a payload is being copied into its buffer.
    pub peer: Option<usize>,
    /// Its tag, or `None` likewise. For a step of a collective, the number of that call on its communicator.
    pub tag: Option<u64>,
    /// Zero for the world, and otherwise a number that is the same on all members.
    pub communicator: u32,
    /// Whether it is a step of a collective.
    pub collective: bool,
    /// The length of its message, or of its buffer if it has no message yet.
    pub bytes: u64,
    /// The time since it was posted.
    pub age_us: u64,
    /// What has to happen next.
    pub waiting_for: WaitingFor,
}

/// What a request does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RequestKind {
    /// It sends a message.
    #[default]
    Send,
    /// It receives one.
    Receive,
    /// It probes for one, or claims it.
    Probe,
}

/// Why a request is not done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitingFor {
    /// The peer has not been reached yet.
    Connection,
    /// The receiver has no room for more of this rank's messages.
    Credit,
    /// The receiver knows of the message, and has posted no receive that fits it.
    Receiver,
    /// No message that fits has come.
    Sender,
    /// Its bytes are on their way, or the connection is full.
    #[default]
    Network,
}

/// Messages with one source and tag that no receive has matched.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct UnexpectedMessages {
    /// Their sender.
    pub source: usize,
    /// Their tag. For a collective's, the number of that call on its communicator.
    pub tag: u64,
    /// As in [`PendingRequest::communicator`].
    pub communicator: u32,
    /// Whether they belong to a collective, which this rank has not reached.
    pub collective: bool,
    /// How many there are.
    pub messages: u64,
    /// Their lengths together.
    pub bytes: u64,
}

impl std::fmt::Display for LaneKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            LaneKind::Tcp => "tcp",
            LaneKind::SharedMemory => "shared",
        })
    }
}

impl Stats {
    /// One JSON object on one line, with a key for each field. Later versions may add keys.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("numbers, strings and lists always serialise")
    }
}
