//! What ranks tell each other about a collective that does not go as planned.
//!
//! A rank that has stalled sends its signature to those it awaits, and one that fails tells those that it has yet to
//! send to or receive from, which fail and tell theirs. Notices need no credit, and are handled with no call from the
//! application.

use bytes::{Buf, BufMut};

use super::Signature;
use crate::frame::{Field, Stop};
use crate::{Context, Failure, Rank};

/// Names one collective on all its ranks. The number is also the tag of its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    /// The communicator's context for collectives.
    pub context: Context,
    /// How many collectives came before it there.
    pub number: u64,
}

/// News of one collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The sender made this call, and has been waiting for the receiver.
    Stalled(Signature),
    /// Answers `Stalled`: the sender's part is over, and all its messages came before this.
    Finished,
    /// The sender will not do the rest of its part.
    Abandoned(Fault),
}

/// The first thing that went wrong in a collective. Ranks are those of the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Fault {
    /// This member went away without closing, or could not go on.
    Lost { rank: Rank },
    /// This member closed.
    Closed { rank: Rank },
    /// This member's arguments were refused.
    Refused { rank: Rank },
    /// The reducer that this member supplied panicked.
    Panicked { rank: Rank },
    /// Two members made different calls.
    Differ { ranks: [Rank; 2], calls: [Signature; 2] },
    /// A sender and its receiver counted differently.
    Length { sender: Rank, sent_bytes: u64, receiver: Rank, expected_bytes: u64 },
    /// One member finished without the message that another's call needs it to send or take.
    Unanswered { finished: Rank, waiting: Rank, call: Signature },
}

impl Fault {
    /// The highest rank that it names, for checking what a peer sends.
    pub(crate) fn highest_rank(&self) -> Rank {
        match *self {
            Fault::Lost { rank }
            | Fault::Closed { rank }
            | Fault::Refused { rank }
            | Fault::Panicked { rank } => rank,
            Fault::Differ { ranks: [one, other], .. }
            | Fault::Length { sender: one, receiver: other, .. }
            | Fault::Unanswered { finished: one, waiting: other, .. } => one.max(other),
        }
    }

    /// How a request ends because of this. `name` gives a rank's number in the communicator.
    pub fn failure(&self, name: impl Fn(Rank) -> usize) -> Failure {
        let text = match *self {
            Fault::Lost { rank } => {
                return Failure::PeerLost(rank, "it dropped out of a collective that depends on it".into());
            }
            Fault::Closed { rank } => return Failure::PeerClosed(rank),
            Fault::Panicked { rank } => return Failure::ReducerPanicked(rank),
            Fault::Refused { rank } => format!("the arguments of rank {} were refused", name(rank)),
            Fault::Differ { ranks, calls } => {
                let ([one, other], [its_call, others_call]) = (ranks.map(name), calls);
                format!("rank {one} called {its_call}, but rank {other} called {others_call}")
            }
            Fault::Length { sender, sent_bytes, receiver, expected_bytes } => format!(
                "rank {} sent {sent_bytes} bytes to rank {}, whose counts call for {expected_bytes}",
                name(sender),
                name(receiver)
            ),
            Fault::Unanswered { finished, waiting, call } => format!(
                "rank {} called {call}, but rank {} made some other call, and has finished it",
                name(waiting),
                name(finished)
            ),
        };
        Failure::Mismatch(text.into())
    }
}

impl Field for CallId {
    fn put(&self, out: &mut impl BufMut) {
        self.context.0.put(out);
        self.number.put(out);
    }
    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        Ok(CallId { context: Context::get(input)?, number: Field::get(input)? })
    }
}

/// Every notice is a kind, two ranks and two numbers. Those that it has no use for are zero.
impl Field for Notice {
    fn put(&self, out: &mut impl BufMut) {
        let (kind, ranks, numbers) = match *self {
            Notice::Stalled(call) => (0, [0, 0], [call.0, 0]),
            Notice::Finished => (1, [0, 0], [0, 0]),
            Notice::Abandoned(Fault::Lost { rank }) => (2, [rank, 0], [0, 0]),
            Notice::Abandoned(Fault::Closed { rank }) => (3, [rank, 0], [0, 0]),
            Notice::Abandoned(Fault::Refused { rank }) => (4, [rank, 0], [0, 0]),
            Notice::Abandoned(Fault::Differ { ranks, calls }) => (5, ranks, calls.map(|call| call.0)),
            Notice::Abandoned(Fault::Length { sender, sent_bytes, receiver, expected_bytes }) => {
                (6, [sender, receiver], [sent_bytes.into(), expected_bytes.into()])
            }
            Notice::Abandoned(Fault::Unanswered { finished, waiting, call }) => {
                (7, [finished, waiting], [call.0, 0])
            }
            Notice::Abandoned(Fault::Panicked { rank }) => (8, [rank, 0], [0, 0]),
        };
        out.put_u8(kind);
        ranks.iter().for_each(|rank| rank.put(out));
        numbers.iter().for_each(|number| number.put(out));
    }

    fn get(input: &mut &[u8]) -> Result<Self, Stop> {
        let kind = input.try_get_u8()?;
        let ranks @ [rank, other] = [Rank::get(input)?, Rank::get(input)?];
        let numbers = [u128::get(input)?, u128::get(input)?];
        let (calls, [sent_bytes, expected_bytes]) =
            (numbers.map(Signature), numbers.map(|number| number as u64));
        Ok(match kind {
            0 => Notice::Stalled(calls[0]),
            1 => Notice::Finished,
            2 => Notice::Abandoned(Fault::Lost { rank }),
            3 => Notice::Abandoned(Fault::Closed { rank }),
            4 => Notice::Abandoned(Fault::Refused { rank }),
            5 => Notice::Abandoned(Fault::Differ { ranks, calls }),
            6 => {
                Notice::Abandoned(Fault::Length { sender: rank, sent_bytes, receiver: other, expected_bytes })
            }
            7 => Notice::Abandoned(Fault::Unanswered { finished: rank, waiting: other, call: calls[0] }),
            8 => Notice::Abandoned(Fault::Panicked { rank }),
            _ => return Err(Stop::Invalid("a notice of unknown kind")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Frame, MAX_FRAME_BYTES};

    #[test]
    fn every_notice_survives_the_wire() {
        let (one, other) = (Signature(u128::MAX), Signature(9));
        let faults = [
            Fault::Lost { rank: 1 },
            Fault::Closed { rank: 2 },
            Fault::Refused { rank: 3 },
            Fault::Panicked { rank: 11 },
            Fault::Differ { ranks: [4, 5], calls: [one, other] },
            Fault::Length { sender: 6, sent_bytes: u64::MAX, receiver: 7, expected_bytes: 8 },
            Fault::Unanswered { finished: 9, waiting: 10, call: one },
        ];
        for notice in
            faults.map(Notice::Abandoned).into_iter().chain([Notice::Stalled(one), Notice::Finished])
        {
            let frame = Frame::Notice { call: CallId { context: Context(5), number: 11 }, notice };
            let mut bytes = Vec::new();
            frame.encode(&mut bytes);
            assert!(bytes.len() <= MAX_FRAME_BYTES);
            assert_eq!(Frame::decode(&mut &bytes[..]), Ok(Some(frame)));
        }
    }
}
