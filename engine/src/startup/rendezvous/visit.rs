//! One connection to the rendezvous's port, from its first byte to the reply. It never blocks.

use std::io::{self, ErrorKind};
use std::net::TcpStream;

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use ringway_protocol::Rank;
use ringway_protocol::handshake::{
    Answering, Credentials, HELLO_BYTES, Nonce, PROOF_BYTES, Purpose, Refusal, Verdict, could_begin_hello,
};
use rustix::net::{SendFlags, send};

use super::message::{EncodedReply, REGISTRATION_BYTES, Registration};
use super::session::Session;

pub(super) struct Visit {
    socket: TcpStream,
    stage: Stage,
    inbox: [u8; REGISTRATION_BYTES],
    received_bytes: usize,
}

enum Stage {
    Hello(Nonce),
    Proof(Answering),
    Registration(Rank, Session),
    Waiting(Rank, Session),
    Replying(Rank, Chain<Bytes, Bytes>),
}

/// What a visit needs from the host.
pub(super) enum Event {
    Registered(Rank, Box<Registration>),
    /// The registration's MAC is wrong. The guest waits for a reply.
    Altered,
    /// The whole reply is with the kernel.
    Answered,
    Refused(Refusal),
    Ended,
}

impl From<io::Error> for Event {
    fn from(_: io::Error) -> Self {
        Self::Ended
    }
}

impl Visit {
    pub(super) fn new(socket: TcpStream, nonce: Nonce) -> Self {
        Self { socket, stage: Stage::Hello(nonce), inbox: [0; REGISTRATION_BYTES], received_bytes: 0 }
    }

    /// Who is visiting, once they have proved it.
    pub(super) fn rank(&self) -> Option<Rank> {
        match self.stage {
            Stage::Hello(_) | Stage::Proof(_) => None,
            Stage::Registration(rank, _) | Stage::Waiting(rank, _) | Stage::Replying(rank, _) => Some(rank),
        }
    }

    /// Sets the reply, which [`Self::advance`] sends.
    pub(super) fn reply(&mut self, reply: &EncodedReply) {
        if let Stage::Waiting(rank, session) = self.stage {
            let [message, mac] = reply.sign(&session);
            self.stage = Stage::Replying(rank, message.chain(mac));
        }
    }

    /// Goes on until there is an event, or the socket would block.
    pub(super) fn advance(&mut self, credentials: &Credentials) -> Option<Event> {
        loop {
            match self.step(credentials) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(event) => return Some(event),
            }
        }
    }

    /// Gives whether there may be more to do.
    fn step(&mut self, credentials: &Credentials) -> Result<bool, Event> {
        let wanted_bytes = match &mut self.stage {
            Stage::Hello(_) => HELLO_BYTES,
            Stage::Proof(_) => PROOF_BYTES,
            Stage::Registration(..) => REGISTRATION_BYTES,
            // Nothing more is due, but reading notices a rank that dies.
            Stage::Waiting(..) => 1,
            Stage::Replying(_, rest) if !rest.has_remaining() => return Err(Event::Answered),
            Stage::Replying(_, rest) => {
                let sent = unless_blocked(
                    send(&self.socket, rest.chunk(), SendFlags::NOSIGNAL).map_err(Into::into),
                )?;
                return Ok(sent.map(|len_bytes| rest.advance(len_bytes)).is_some());
            }
        };
        let room = &mut self.inbox[self.received_bytes..wanted_bytes];
        match unless_blocked(io::Read::read(&mut self.socket, room))? {
            None => return Ok(false),
            Some(0) => return Err(Event::Ended),
            Some(len_bytes) => self.received_bytes += len_bytes,
        }
        if matches!(self.stage, Stage::Hello(_)) && !could_begin_hello(&self.inbox[..self.received_bytes]) {
            return Err(Event::Refused(Refusal::NotRingway));
        }
        if self.received_bytes == wanted_bytes {
            self.received_bytes = 0;
            self.handle_message(credentials)?;
        }
        Ok(true)
    }

    fn handle_message(&mut self, credentials: &Credentials) -> Result<(), Event> {
        self.stage = match &self.stage {
            Stage::Hello(nonce) => {
                let (answering, challenge) = Answering::start(credentials, 0, *nonce, self.message());
                self.say(&challenge)?;
                Stage::Proof(answering.map_err(Event::Refused)?)
            }
            Stage::Proof(answering) => {
                let (last_word, outcome) = match answering.handle_proof(self.message()) {
                    Err(refusal) => (Answering::DENIAL, Err(refusal)),
                    Ok(caller) if caller.purpose != Purpose::Rendezvous => {
                        (answering.verdict(Verdict::Unwelcome), Err(Refusal::Unwelcome))
                    }
                    Ok(caller) => (answering.verdict(Verdict::Accepted), Ok(caller.rank)),
                };
                self.say(&last_word)?;
                Stage::Registration(outcome.map_err(Event::Refused)?, Session::new(answering.session_key()))
            }
            &Stage::Registration(rank, session) => {
                self.stage = Stage::Waiting(rank, session);
                let registration = Registration::decode(rank, self.message(), &session);
                return Err(Event::Registered(rank, registration.map(Box::new).ok_or(Event::Altered)?));
            }
            Stage::Waiting(..) | Stage::Replying(..) => return Err(Event::Ended),
        };
        Ok(())
    }

    fn message<const BYTES: usize>(&self) -> &[u8; BYTES] {
        self.inbox.first_chunk().expect("the registration is the longest message")
    }

    /// Sends a handshake message, which always fits in a healthy new socket's buffer.
    fn say(&self, message: &[u8]) -> Result<(), Event> {
        let whole = send(&self.socket, message, SendFlags::NOSIGNAL) == Ok(message.len());
        whole.then_some(()).ok_or(Event::Ended)
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
