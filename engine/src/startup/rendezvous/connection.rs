//! One connection to the rendezvous's port, from its first byte to the reply. It never blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use ringway_protocol::Rank;
use ringway_protocol::handshake::{Answer, Answerer, Purpose, Refusal, Verdict};
use ringway_transport::Unshared;

use super::mac::SessionKey;
use super::message::{EncodedReply, REGISTRATION_BYTES, Registration};

pub(super) struct Connection {
    socket: Unshared<TcpStream>,
    state: ConnectionState,
}

enum ConnectionState {
    /// The session is known once the caller has proved that it holds the secret.
    Handshake(Box<Answerer>, Option<SessionKey>),
    /// With as much of the registration as has come.
    Registering(Rank, SessionKey, Vec<u8>),
    Waiting(Rank, SessionKey),
    Replying(Rank, Chain<Bytes, Bytes>),
}

/// What a connection needs from the server.
pub(super) enum Event {
    Registered(Rank, Box<Registration>),
    /// The registration's MAC is wrong. The client waits for a reply.
    Altered,
    /// The whole reply is with the kernel.
    Answered,
    Refused(Refusal),
    Ended,
}

impl Connection {
    pub(super) fn new(socket: Unshared<TcpStream>, handshake: Answerer) -> Self {
        Self { socket, state: ConnectionState::Handshake(Box::new(handshake), None) }
    }

    /// The rank at the other end, once the handshake is done.
    pub(super) fn rank(&self) -> Option<Rank> {
        match self.state {
            ConnectionState::Handshake(..) => None,
            ConnectionState::Registering(rank, ..)
            | ConnectionState::Waiting(rank, _)
            | ConnectionState::Replying(rank, _) => Some(rank),
        }
    }

    /// Sets the reply, which [`Self::advance`] sends.
    pub(super) fn reply(&mut self, reply: &EncodedReply) {
        if let ConnectionState::Waiting(rank, session) = self.state {
            let [message, mac] = reply.sign(&session);
            self.state = ConnectionState::Replying(rank, message.chain(mac));
        }
    }

    /// Goes on until there is an event, or the socket would block.
    pub(super) fn advance(&mut self) -> Option<Event> {
        loop {
            match self.step() {
                Ok(None) => {}
                Ok(event) => return event,
                Err(error) => return (error.kind() != ErrorKind::WouldBlock).then_some(Event::Ended),
            }
        }
    }

    fn step(&mut self) -> io::Result<Option<Event>> {
        match &mut self.state {
            ConnectionState::Handshake(handshake, session) => {
                match (handshake.advance(&mut *self.socket)?, *session) {
                    (Answer::Authenticated(caller), _) => {
                        let is_welcome = caller.purpose == Purpose::Rendezvous;
                        let key =
                            handshake.decide(if is_welcome { Verdict::Accepted } else { Verdict::Unwelcome });
                        *session = is_welcome.then(|| SessionKey::new(key));
                    }
                    (Answer::Concluded(caller, _), Some(session)) => {
                        self.state = ConnectionState::Registering(caller.rank, session, Vec::new());
                    }
                    (Answer::Concluded(..), None) => return Ok(Some(Event::Refused(Refusal::Unwelcome))),
                    (Answer::Refusing(_), _) => {}
                    (Answer::Refused(refusal), _) => return Ok(Some(Event::Refused(refusal))),
                }
            }
            &mut ConnectionState::Registering(rank, session, ref mut received) => {
                (&*self.socket).take((REGISTRATION_BYTES - received.len()) as u64).read_to_end(received)?;
                let record = received.first_chunk().ok_or(ErrorKind::UnexpectedEof)?;
                let registration = Registration::decode(rank, record, &session).map(Box::new);
                self.state = ConnectionState::Waiting(rank, session);
                return Ok(Some(registration.map_or(Event::Altered, |found| Event::Registered(rank, found))));
            }
            // Nothing more is due, but reading notices a rank that dies.
            ConnectionState::Waiting(..) => return self.socket.read(&mut [0]).map(|_| Some(Event::Ended)),
            ConnectionState::Replying(_, rest) if !rest.has_remaining() => return Ok(Some(Event::Answered)),
            ConnectionState::Replying(_, rest) => rest.advance(self.socket.write(rest.chunk())?),
        }
        Ok(None)
    }
}
