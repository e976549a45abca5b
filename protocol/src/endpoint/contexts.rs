//! Communicators coming and going. A message for one that has been dropped is thrown away and counted, wherever it
//! is and whenever it comes, so that it takes no budget and its send ends.

use super::Endpoint;
use crate::action::SinkExt;
use crate::matching::{Body, Message};
use crate::peer::Farewell;
use crate::{Action, Context, Frame, Pattern, Rank, Sink, Subject};

impl Endpoint {
    /// Names the members of a context, this rank among them, for its receives from any source.
    pub fn add_group(&mut self, context: Context, members: &[Rank]) {
        let has_left = |&&member: &&Rank| self.peers[member as usize].has_reached(Farewell::Closing);
        let gone = members.iter().filter(has_left).count();
        self.groups.insert(context, Some(members.into()), members.len() as u32, gone as u32);
        for (rank, failure) in self.losses() {
            self.groups.push_notice(context, rank, failure);
        }
    }

    /// No request in this context is waiting, and none will be posted.
    pub fn drop_context(&mut self, context: Context, sink: &mut impl Sink) {
        self.groups.remove(context);
        let pattern = Pattern { source: None, subject: Subject { context, tag: None } };
        while let Some((spot, _)) = self.unexpected.first(&pattern) {
            let message = self.unexpected.remove(spot);
            self.strike_off(&message);
            self.throw_away(message, sink);
        }
        for peer in self.seeks[context.class() as usize].holding() {
            sink.transmit(peer, Frame::Dropped { context });
        }
    }

    /// Whether [`drop_context`](Self::drop_context) has been called for it.
    pub fn is_dropped(&self, context: Context) -> bool {
        self.groups.is_dropped(context)
    }

    /// How many messages have been thrown away so.
    pub fn discarded_messages(&self) -> u64 {
        self.discarded_messages
    }

    /// Keeps a link to one member that stays, for requests from any source. Closes are not spread, so we would
    /// otherwise never hear that the last has left.
    pub(super) fn watch_group(&mut self, context: Context, sink: &mut impl Sink) {
        let has_left = |member: Rank| self.peers[member as usize].has_reached(Farewell::Closing);
        if let Some(member) = self.groups.next_member(context, self.rank, has_left).filter(|_| !self.closing)
        {
            self.connect(member, sink);
        }
    }

    /// The message is on no shelf.
    pub(super) fn throw_away(&mut self, mut message: Message, sink: &mut impl Sink) {
        self.discarded_messages += u64::from(!matches!(message.body, Body::Missing));
        self.release(&mut message, sink);
        match message.send() {
            Some(send) if message.arrival.source == self.rank => sink.push(Action::Discarded(send)),
            Some(id) => sink.transmit(message.arrival.source, Frame::Discard { id }),
            None => self.discard(&message, sink),
        }
    }
}
