//! The counters that are always on, and the points at which the runtime feeds them and the trace.
//!
//! A message costs a few additions and one look at the rough clock. Whatever can wait until somebody asks is
//! left to the snapshot.

use std::sync::{Arc, Weak};

use ringway_protocol::{Arrival, Class, Depth, Failure, Rank, RequestId};
use ringway_transport::Socket;

use super::requests::Role;
use super::{Chore, Core, Posting, State};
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
    /// Those of connections that have ended.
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
}

impl Meter {
    #[inline]
    pub(super) fn done(
        &mut self,
        id: RequestId,
        role: &Role,
        note: Note,
        outcome: &Result<Arrival, Failure>,
    ) {
        match (role, outcome) {
            (Role::Send(peer, Arrival { envelope, .. }), _) => {
                let (tally, class) = (self.tally(*peer), envelope.context.class());
                if class == Class::User {
                    tally.queued.remove(envelope.len_bytes);
                }
                if outcome.is_ok() {
                    tally.sent[class as usize].add(envelope.len_bytes);
                }
            }
            (_, Ok(Arrival { source, envelope })) if note.kind == Some(RequestKind::Receive) => {
                self.tally(*source).received[envelope.context.class() as usize].add(envelope.len_bytes);
            }
            _ => {}
        }
        if let Some(recorder) = &mut self.recorder
            && note.kind.is_some()
        {
            recorder.done(id, outcome);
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

    /// Comes before the endpoint is given a request.
    #[inline]
    pub(super) fn note_posting(&mut self, id: RequestId, posting: &Posting) {
        let (kind, pattern) = match posting {
            Posting::Send { peer, envelope, .. } => {
                if envelope.context.class() == Class::User {
                    self.requests.meter.tally(*peer).queued.add(envelope.len_bytes);
                }
                self.trace(|trace| trace.send_posted(id, *peer, envelope));
                (RequestKind::Send, None)
            }
            Posting::Receive(pattern, _) | Posting::ReceiveToFit(pattern, _) => {
                (RequestKind::Receive, Some(pattern))
            }
            Posting::ReceiveClaimed(..) => (RequestKind::Receive, None),
            Posting::Claim(pattern) | Posting::Probe(pattern) => (RequestKind::Probe, Some(pattern)),
            Posting::Collective(_) => return,
        };
        if let Some(pattern) = pattern {
            self.trace(|trace| trace.receive_posted(id, pattern, kind == RequestKind::Probe));
        }
        let posted_ns = self.network.rough_time_ns();
        self.requests.slot(id).note = Note { posted_ns, kind: Some(kind), awaited: false };
    }

    /// Comes after that.
    #[inline]
    pub(super) fn note_posted(&mut self, role: &Role) {
        self.note_matching();
        if let Role::Send(peer, _) = *role {
            self.note_credit(peer);
        }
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
