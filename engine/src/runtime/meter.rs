//! The counters that are always on, and the points at which the runtime feeds them and the trace.
//!
//! A message costs a few additions and one look at the rough clock. Whatever can wait until somebody asks is
//! left to the snapshot.

use std::sync::{Arc, Weak};

use ringway_protocol::{Arrival, Class, Depth, Envelope, Failure, Pattern, Rank, RequestId};
use ringway_transport::{Network, Region, Socket};

use super::requests::{Role, Slot};
use super::{Chore, Core, State};
use crate::RequestKind;
use crate::trace::Recorder;

#[derive(Default)]
pub(super) struct Meter {
    /// By rank, as far as the highest that has been in contact.
    pub(super) peers: Vec<Option<Box<Tally>>>,
    pub(super) job_name: [u8; 4],
    pub(super) started_ns: u64,
    pub(super) recorder: Option<Box<Recorder>>,
}

/// What has passed between this rank and one other.
#[derive(Default)]
pub(super) struct Tally {
    /// The application's sends that are not done.
    pub(super) queued: Depth,
    /// By class.
    pub(super) sent: [Total; 2],
    pub(super) received: [Total; 2],
    stalled_ns: u64,
    pub(super) stalled_since_ns: Option<u64>,
    /// The connections that we send on, the control lane first.
    pub(super) sockets: Vec<Weak<dyn Socket>>,
    /// Their retransmissions, once the link has ended.
    pub(super) past_retransmits: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Total {
    pub(super) messages: u64,
    pub(super) bytes: u64,
}

/// What a request keeps for the meter.
#[derive(Clone, Copy, Default)]
pub(super) struct Note {
    pub(super) posted_ns: u64,
    /// A whole collective has none: its messages stand for it.
    pub(super) kind: Option<RequestKind>,
    /// The trace knows that the program wants its outcome.
    awaited: bool,
    /// Its message comes from a dropped receive, which has counted it.
    pub(super) is_second_hand: bool,
}

impl Meter {
    #[inline(always)]
    pub(super) fn done(&mut self, slot: &Slot) {
        let Arrival { source, envelope: Envelope { context, len_bytes, .. }, .. } = slot.message;
        if let Role::Send(peer) = slot.role {
            let tally = self.tally(peer);
            if context.class() == Class::User {
                tally.queued.remove(len_bytes);
            }
            if slot.failure.is_none() {
                tally.sent[context.class() as usize].add(len_bytes);
            }
        } else if slot.failure.is_none()
            && slot.note.kind == Some(RequestKind::Receive)
            && !slot.note.is_second_hand
        {
            self.tally(source).received[context.class() as usize].add(len_bytes);
        }
        if let Some(recorder) = &mut self.recorder
            && slot.note.kind.is_some()
        {
            recorder.done(slot.id, slot.failure.as_deref().map_or(Ok(len_bytes), Err));
        }
    }

    /// Counts this connection's retransmissions as the peer's.
    pub(super) fn watch_socket(&mut self, peer: Rank, socket: &Arc<dyn Socket>) {
        self.tally(peer).sockets.push(Arc::downgrade(socket));
    }

    #[inline]
    fn tally(&mut self, peer: Rank) -> &mut Tally {
        if self.peers.len() <= peer as usize {
            self.peers.resize_with(peer as usize + 1, || None);
        }
        self.peers[peer as usize].get_or_insert_default()
    }
}

impl Note {
    #[inline]
    fn new(kind: RequestKind, network: &dyn Network) -> Note {
        Note { posted_ns: network.rough_time_ns(), kind: Some(kind), awaited: false, is_second_hand: false }
    }
}

impl Tally {
    /// How long sends have waited for credit.
    pub(super) fn stalled_ns(&self, now_ns: u64) -> u64 {
        self.stalled_ns + self.stalled_since_ns.map_or(0, |since_ns| now_ns - since_ns)
    }

    #[cold]
    fn set_stalled(&mut self, stalled: bool, now_ns: u64) {
        self.stalled_ns = self.stalled_ns(now_ns);
        self.stalled_since_ns = stalled.then_some(now_ns);
    }
}

impl Total {
    #[inline]
    fn add(&mut self, len_bytes: u64) {
        self.messages += 1;
        self.bytes += len_bytes;
    }
}

impl Core {
    /// Calls `record` if there is a trace, and runs no chores.
    pub(crate) fn trace(&self, record: impl FnOnce(&mut Recorder)) {
        self.state.lock().trace(record);
    }
}

impl State {
    /// Names the job in the statistics, and starts their clock.
    pub(crate) fn name_job(&mut self, name: [u8; 4]) {
        self.requests.meter.job_name = name;
        self.requests.meter.started_ns = self.network.rough_time_ns();
    }

    /// Starts or ends the trace, and returns the recorder that had it.
    pub(crate) fn replace_recorder(&mut self, recorder: Option<Box<Recorder>>) -> Option<Box<Recorder>> {
        self.endpoint.keep_journal(recorder.is_some());
        std::mem::replace(&mut self.requests.meter.recorder, recorder)
    }

    /// Calls `record` if there is a trace.
    #[inline]
    pub(super) fn trace(&mut self, record: impl FnOnce(&mut Recorder)) {
        if let Some(recorder) = &mut self.requests.meter.recorder {
            record(recorder);
        }
    }

    /// Enters a send in the table, before the endpoint is given it.
    #[inline(always)]
    pub(super) fn enter_send(&mut self, peer: Rank, envelope: Envelope, memory: Region) -> RequestId {
        let slot = self.requests.insert(Role::Send(peer), memory);
        slot.message = Arrival::unnumbered(self.endpoint.rank(), envelope);
        slot.note = Note::new(RequestKind::Send, &*self.network);
        let id = slot.id;
        if envelope.context.class() == Class::User {
            self.requests.meter.tally(peer).queued.add(envelope.len_bytes);
        }
        self.trace(|trace| trace.send_posted(id, peer, envelope));
        id
    }

    /// The same for a receive or a probe. One whose message is claimed already has no pattern.
    #[inline(always)]
    pub(super) fn enter_receive(
        &mut self,
        role: Role,
        kind: RequestKind,
        pattern: Option<Pattern>,
        memory: Region,
    ) -> RequestId {
        let slot = self.requests.insert(role, memory);
        slot.note = Note::new(kind, &*self.network);
        let id = slot.id;
        if let Some(pattern) = pattern {
            self.trace(|trace| trace.receive_posted(id, pattern, kind == RequestKind::Probe));
        }
        id
    }

    /// The program waits for this request, or tests it.
    #[inline]
    pub(super) fn note_interest(&mut self, id: RequestId) {
        if self.requests.meter.recorder.is_some() {
            let slot = self.requests.slot(id);
            if slot.note.kind.is_some() && !slot.is_done() && !std::mem::replace(&mut slot.note.awaited, true)
            {
                self.trace(|trace| trace.awaited(id));
            }
        }
    }

    /// Must follow every call into the endpoint that can match, before the next frame and any action.
    #[inline]
    pub(super) fn note_matching(&mut self) {
        if let Some(recorder) = &mut self.requests.meter.recorder {
            while let Some(step) = self.endpoint.poll_matching() {
                recorder.matching(step);
            }
        }
    }

    /// Sends to this peer may have begun or ceased to wait for credit.
    #[inline]
    pub(super) fn note_credit(&mut self, peer: Rank) {
        let (stalled, tally) = (self.endpoint.lacks_credit(peer), self.requests.meter.tally(peer));
        if stalled != tally.stalled_since_ns.is_some() {
            tally.set_stalled(stalled, self.network.rough_time_ns());
        }
    }

    pub(super) fn note_link_opened(&mut self, peer: Rank, socket: &Arc<dyn Socket>) {
        self.requests.meter.watch_socket(peer, socket);
        self.chores.push(Chore::Log(Box::new(move || tracing::debug!(peer, "link open"))));
        self.trace(|trace| trace.link_opened(peer));
    }

    /// Comes before the peer's connections are reset, which clears their counters.
    pub(super) fn note_link_ended(&mut self, peer: Rank, failure: &Failure) {
        let failure = failure.clone();
        self.chores.push(Chore::Log(Box::new(move || match failure {
            Failure::PeerLost(_, reason) => tracing::warn!(peer, "peer lost: {reason}"),
            _ => tracing::debug!(peer, ?failure, "link ended"),
        })));
        self.note_credit(peer);
        let tally = self.requests.meter.tally(peer);
        for socket in std::mem::take(&mut tally.sockets).iter().filter_map(Weak::upgrade) {
            tally.past_retransmits += socket.health().retransmits;
        }
    }
}
