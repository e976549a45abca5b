//! What the executor of collectives needs beyond sends and receives.

use super::Endpoint;
use crate::collective::{CallId, Notice};
use crate::peer::Voice;
use crate::{Action, Context, Frame, Pattern, Rank, Subject, Violation};

impl Endpoint {
    /// Sends news of a collective, unless the peer is gone. Only news of a failure opens a lane, or waits for one.
    pub fn notify(&mut self, peer: Rank, call: CallId, notice: Notice) {
        let (frame, must_arrive) = (Frame::Notice { call, notice }, matches!(notice, Notice::Abandoned(_)));
        if must_arrive && !self.closing {
            self.connect(peer);
        }
        match self.peers[peer as usize].active() {
            Some(link) if link.voice == Voice::Speaking => self.actions.transmit(peer, frame),
            Some(link) if link.voice == Voice::Dialing && must_arrive => link.first_words.push(frame),
            _ => {}
        }
    }

    /// Frees a context's oldest buffered messages for as long as their tags are `stale`.
    pub fn discard_stale(&mut self, context: Context, stale: impl Fn(u64) -> bool) {
        let pattern = Pattern { source: None, subject: Subject { context, tag: None } };
        // An announced message is left for its sender to take back, so that it learns of the failure.
        while let Some((spot, message)) = self.unexpected.first(&pattern)
            && message.send().is_none()
            && stale(message.arrival.envelope.tag)
        {
            self.forget(spot);
        }
    }

    pub(super) fn handle_notice(
        &mut self,
        peer: Rank,
        call: CallId,
        notice: Notice,
    ) -> Result<(), Violation> {
        if matches!(notice, Notice::Abandoned(fault) if fault.highest_rank() >= self.size()) {
            return Err(Violation("it named a rank outside the job"));
        }
        self.actions.push(Action::Notified(peer, call, notice));
        Ok(())
    }
}
