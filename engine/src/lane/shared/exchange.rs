//! Making a link over a Unix socket, once the handshake has shown that both ends hold the secret.
//!
//! ```text
//! dialer                                                  answerer
//!          <- offer    capacity, cookie; board, interrupt, segment
//!   reply      cookie; board, interrupt                ->
//!          <- one byte: a doorbell if the lane is open
//! ```
//!
//! Nobody opens the lane until both have mapped everything, so after any setback both can still use TCP.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::{Buf, BufMut};
use ringway_protocol::Rank;
use ringway_transport::{Access, Cookie, Descriptor, Handle, Mapping, Socket};

use super::Neighbourhood;
use super::board::Board;
use super::link::{DOORBELL, Ends, Link, segment_bytes};
use super::ring::{CAPACITIES, LINE_BYTES};
use crate::runtime::Runtime;

/// The first byte of a message. The answerer may send either of the last two in the place of any.
const GOES_ON: u8 = DOORBELL;
const BUSY: u8 = 1;
const UNABLE: u8 = 2;

const MESSAGE_BYTES: usize = 21;

pub(crate) struct Exchange {
    peer: Rank,
    socket: Arc<dyn Socket>,
    state: State,
}

enum State {
    /// The dialer's two.
    AwaitingOffer,
    AwaitingVerdict(Arc<Link>),
    /// The answerer's two.
    Offering,
    AwaitingReply(Option<(Box<dyn Mapping>, usize)>),
}

/// Why no link was made.
pub(crate) enum Setback {
    /// It is worth trying again soon.
    Busy,
    /// One side lacks something, as this says.
    Unable(String),
    Broken(io::Error),
}

struct Message {
    capacity: usize,
    cookie: Cookie,
    descriptors: Vec<Box<dyn Descriptor>>,
}

impl Exchange {
    pub(crate) fn for_dialer(peer: Rank, socket: Arc<dyn Socket>) -> Exchange {
        Exchange { peer, socket, state: State::AwaitingOffer }
    }

    pub(crate) fn for_answerer(peer: Rank, socket: Arc<dyn Socket>) -> Exchange {
        Exchange { peer, socket, state: State::Offering }
    }

    /// Goes on until it has a link, or else must wait for the socket to be readable. The answerer must then
    /// [conclude](Self::conclude).
    pub(crate) fn advance(&mut self, runtime: &Runtime) -> Result<Option<Arc<Link>>, Setback> {
        let neighbourhood = runtime.neighbourhood().expect("only neighbours exchange memory");
        loop {
            self.state = match self.state {
                State::Offering => State::AwaitingReply(Some(self.offer(neighbourhood, runtime)?)),
                State::AwaitingOffer => {
                    let Some(mut offer) = self.receive(neighbourhood, 3)? else { return Ok(None) };
                    let segment =
                        map_segment(neighbourhood, offer.descriptors.remove(2).handle(), offer.capacity);
                    let segment = segment.map_err(|error| self.unable(runtime, error))?;
                    let link = self.link(neighbourhood, runtime, segment, offer)?;
                    self.send(neighbourhood, runtime, 0, None)?;
                    State::AwaitingVerdict(link)
                }
                State::AwaitingReply(_) => {
                    let Some(reply) = self.receive(neighbourhood, 2)? else { return Ok(None) };
                    let State::AwaitingReply(offered) = &mut self.state else {
                        unreachable!("it was just seen")
                    };
                    let (segment, capacity) = offered.take().expect("an exchange gives one link");
                    return self
                        .link(neighbourhood, runtime, segment, Message { capacity, ..reply })
                        .map(Some);
                }
                State::AwaitingVerdict(ref link) => {
                    return Ok(self.read(neighbourhood, &mut [0])?.map(|_| link.clone()));
                }
            }
        }
    }

    /// For the answerer: tells the dialer that the lane is open, or why there is none.
    pub(crate) fn conclude(&self, outcome: Result<(), &Setback>) {
        let verdict = match outcome {
            Ok(()) => GOES_ON,
            Err(Setback::Busy) => BUSY,
            Err(_) => UNABLE,
        };
        // If this fails, the connection has ended.
        let _ = self.socket.write(&[verdict], false);
    }

    fn offer(
        &self,
        neighbourhood: &Neighbourhood,
        runtime: &Runtime,
    ) -> Result<(Box<dyn Mapping>, usize), Setback> {
        let mut made = Err(ErrorKind::Other.into());
        for capacity in neighbourhood.ring_lengths() {
            made = neighbourhood
                .sharing()
                .create(segment_bytes(capacity))
                .and_then(|file| Ok((map_segment(neighbourhood, file.handle(), capacity)?, capacity, file)));
            if made.is_ok() {
                break;
            }
        }
        let (segment, capacity, file) = made.map_err(|error| self.unable(runtime, error))?;
        self.send(neighbourhood, runtime, capacity, Some(file.handle()))?;
        Ok((segment, capacity))
    }

    fn send(
        &self,
        neighbourhood: &Neighbourhood,
        runtime: &Runtime,
        capacity: usize,
        segment: Option<Handle>,
    ) -> Result<(), Setback> {
        let (mut message, cookie) = (vec![GOES_ON], neighbourhood.sharing().cookie());
        message.put_u32_le(capacity as u32);
        message.put_u64_le(cookie.address);
        message.put_u64_le(cookie.value);
        let own = [neighbourhood.board().file(), runtime.network().poller().interrupt_handle()];
        let descriptors = Vec::from_iter(own.into_iter().chain(segment));
        neighbourhood.sharing().pass(self.socket.handle(), &message, &descriptors).map_err(
            |error| match error.kind() {
                ErrorKind::ResourceBusy => Setback::Busy,
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Setback::Broken(error),
                _ => self.unable(runtime, error),
            },
        )
    }

    /// A message that has so many descriptors.
    fn receive(&self, neighbourhood: &Neighbourhood, count: usize) -> Result<Option<Message>, Setback> {
        let mut bytes = [0; MESSAGE_BYTES];
        let Some(descriptors) = self.read(neighbourhood, &mut bytes)? else { return Ok(None) };
        if descriptors.len() < count {
            return Err(Setback::Unable(format!(
                "there is no room for the descriptors of rank {}; raise `ulimit -n` (RLIMIT_NOFILE)",
                self.peer
            )));
        }
        let mut input = &bytes[1..];
        let capacity = input.get_u32_le() as usize;
        let cookie = Cookie { address: input.get_u64_le(), value: input.get_u64_le() };
        Ok(Some(Message { capacity, cookie, descriptors }))
    }

    /// Reads one message of this length, which was sent whole.
    fn read(
        &self,
        neighbourhood: &Neighbourhood,
        room: &mut [u8],
    ) -> Result<Option<Vec<Box<dyn Descriptor>>>, Setback> {
        match (neighbourhood.sharing().take(self.socket.handle(), room), room[0]) {
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            (Err(error), _) => Err(Setback::Broken(error)),
            (Ok((len_bytes, descriptors)), GOES_ON) if len_bytes == room.len() => Ok(Some(descriptors)),
            (Ok(_), BUSY) => Err(Setback::Busy),
            (Ok(_), UNABLE) => {
                Err(Setback::Unable(format!("rank {} cannot map it; its log says why", self.peer)))
            }
            (Ok(_), _) => Err(Setback::Broken(ErrorKind::UnexpectedEof.into())),
        }
    }

    fn link(
        &self,
        neighbourhood: &Neighbourhood,
        runtime: &Runtime,
        segment: Box<dyn Mapping>,
        Message { capacity, cookie, mut descriptors }: Message,
    ) -> Result<Arc<Link>, Setback> {
        let sharing = neighbourhood.sharing();
        let board = Board::map(&**sharing, descriptors[0].handle(), neighbourhood.seats());
        let ends = Ends {
            segment,
            socket: self.socket.clone(),
            interrupt: Some(descriptors.remove(1)).filter(|interrupt| sharing.can_spare(interrupt.handle())),
            process: sharing.process_at(self.socket.handle(), cookie),
        };
        let seats = [runtime.tuning().rank, self.peer].map(|rank| neighbourhood.seat_of(rank));
        let board = board.map_err(|error| self.unable(runtime, error))?;
        Ok(Arc::new(Link::new(self.peer, seats, capacity, board, ends, sharing.clone())))
    }

    fn unable(&self, runtime: &Runtime, error: io::Error) -> Setback {
        Setback::Unable(format!("rank {} cannot map it: {error}", runtime.tuning().rank))
    }
}

fn map_segment(neighbourhood: &Neighbourhood, file: Handle, capacity: usize) -> io::Result<Box<dyn Mapping>> {
    if !CAPACITIES.contains(&capacity) || !capacity.is_multiple_of(LINE_BYTES) {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("no ring holds {capacity} bytes")));
    }
    neighbourhood.sharing().map(file, 0..segment_bytes(capacity) as u64, Access::Write)
}
