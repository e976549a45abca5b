//! What the executor of collectives needs beyond sends and receives.

use super::Endpoint;
use crate::collective::{CallId, Notice};
use crate::{Action, Class, Context, Frame, Pattern, Rank, Sink, Subject, Violation};

impl Endpoint {
    /// Sends news of a collective, unless the peer is gone. Only news of a failure opens a lane, or waits for one.
    pub fn notify(&mut self, peer: Rank, call: CallId, notice: Notice, sink: &mut impl Sink) {
        let (frame, must_arrive) = (Frame::Notice { call, notice }, matches!(notice, Notice::Abandoned(_)));
        if must_arrive && !self.closing {
            self.connect(peer, sink);
        }
        if must_arrive || self.peers[peer as usize].is_speaking() {
            self.say_when_open(peer, frame, sink);
        }
    }

    /// A collective has ended in this context, or a message waits there. Either may have left a stale one.
    #[inline]
    pub fn note_collective_activity(&mut self, context: Context) {
        if context.class() == Class::Collective {
            self.unswept.insert(context);
        }
    }

    /// In each context that has seen such activity, frees the oldest messages for as long as their calls are over.
    pub fn discard_stale(&mut self, is_over: impl Fn(CallId) -> bool, sink: &mut impl Sink) {
        for context in std::mem::take(&mut self.unswept) {
            let pattern = Pattern { source: None, subject: Subject { context, tag: None } };
            while let Some((spot, message)) = self.unexpected.first(&pattern)
                && is_over(CallId { context, number: message.arrival.envelope.tag })
            {
                if message.send().is_some() {
                    // It is left for its sender to take back, so that it learns of the failure.
                    self.unswept.insert(context);
                    break;
                }
                self.forget(spot, sink);
            }
        }
    }

    pub(super) fn handle_notice(
        &mut self,
        peer: Rank,
        call: CallId,
        notice: Notice,
        sink: &mut impl Sink,
    ) -> Result<(), Violation> {
        if matches!(notice, Notice::Abandoned(fault) if fault.highest_rank() >= self.size()) {
            return Err(Violation("it named a rank outside the job"));
        }
        sink.push(Action::Notified(peer, call, notice));
        Ok(())
    }
}
