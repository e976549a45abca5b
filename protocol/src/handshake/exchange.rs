//! The order and the lengths of the handshake's messages, over any stream of bytes.
//!
//! The stream may be non-blocking: after [`ErrorKind::WouldBlock`], call `advance` again once it is ready.
//! Nothing is read beyond the last message, since other traffic may follow it.

use std::io::{self, ErrorKind, Read, Write};

use super::{
    Answering, Caller, Credentials, Dialing, HELLO_BYTES, Nonce, Refusal, Verdict, could_begin_hello,
};
use crate::Rank;

/// Runs the dialer's side of a handshake.
#[derive(Debug)]
pub struct Dialer {
    dialing: Dialing,
    has_challenge: bool,
    buffers: Buffers,
}

/// Why [`Dialer::advance`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The other end claims to be the target. Advance again to send it the proof.
    Challenged,
    /// The target has given [`Verdict::Accepted`] or [`Verdict::Crossed`], which ends the handshake.
    Concluded(Verdict),
    /// The handshake has failed.
    Refused(Refusal),
}

impl Dialer {
    /// Begins a handshake with `target`.
    pub fn new(credentials: &Credentials, caller: Caller, target: Rank, nonce: Nonce) -> Self {
        let (dialing, hello) = Dialing::start(credentials, caller, target, nonce);
        Self {
            dialing,
            has_challenge: false,
            buffers: Buffers { unsent: hello.into(), received: Vec::new() },
        }
    }

    /// Goes on until there is something to report, or the stream fails.
    pub fn advance(&mut self, stream: &mut (impl Read + Write)) -> io::Result<Reply> {
        let reply = if self.has_challenge {
            self.dialing.handle_verdict(&self.buffers.receive(stream)?).map(Reply::Concluded)
        } else {
            self.dialing.handle_challenge(&self.buffers.receive(stream)?).map(|proof| {
                (self.buffers.unsent, self.has_challenge) = (proof.into(), true);
                Reply::Challenged
            })
        };
        Ok(reply.unwrap_or_else(Reply::Refused))
    }

    /// The connection's [`Dialing::session_key`], once the handshake has succeeded.
    pub fn session_key(&self) -> [u8; blake3::KEY_LEN] {
        self.dialing.session_key()
    }
}

/// Runs the answerer's side of a handshake.
#[derive(Debug)]
pub struct Answerer {
    state: AnswererState,
    buffers: Buffers,
}

/// Why [`Answerer::advance`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The caller holds the secret. Call [`Answerer::decide`], and advance again.
    Authenticated(Caller),
    /// The verdict has been sent, which ends the handshake.
    Concluded(Caller, Verdict),
    /// The handshake has failed. Advance again to tell the other end why, if it is Ringway.
    Refusing(Refusal),
    /// The other end has been told, which ends the handshake.
    Refused(Refusal),
}

#[derive(Debug)]
enum AnswererState {
    AwaitingHello { credentials: Credentials, own_rank: Rank, nonce: Nonce },
    AwaitingProof(Answering),
    AwaitingDecision(Answering),
    Refusing(Refusal),
    SendingLast(Answer),
}

impl Answerer {
    /// Begins a handshake with whoever has connected.
    pub fn new(credentials: &Credentials, own_rank: Rank, nonce: Nonce) -> Self {
        let state = AnswererState::AwaitingHello { credentials: credentials.clone(), own_rank, nonce };
        Self { state, buffers: Buffers::default() }
    }

    /// Goes on until there is something to report, or the stream fails.
    pub fn advance(&mut self, stream: &mut (impl Read + Write)) -> io::Result<Answer> {
        loop {
            self.state = match &self.state {
                AnswererState::AwaitingHello { credentials, own_rank, nonce } => {
                    let hello = self.buffers.receive::<HELLO_BYTES>(stream);
                    // A stranger may never send a whole hello, so it is judged by what has come.
                    if !could_begin_hello(hello.as_ref().map_or(&self.buffers.received[..], |hello| hello)) {
                        self.state = AnswererState::Refusing(Refusal::NotRingway);
                        continue;
                    }
                    let (answering, challenge) = Answering::start(credentials, *own_rank, *nonce, &hello?);
                    self.buffers.unsent = challenge.into();
                    answering.map_or_else(AnswererState::Refusing, AnswererState::AwaitingProof)
                }
                AnswererState::AwaitingProof(answering) => {
                    match answering.handle_proof(&self.buffers.receive(stream)?) {
                        Ok(_) => AnswererState::AwaitingDecision(answering.clone()),
                        Err(refusal) => {
                            self.buffers.unsent = Answering::DENIAL.into();
                            AnswererState::Refusing(refusal)
                        }
                    }
                }
                AnswererState::AwaitingDecision(answering) => {
                    return Ok(Answer::Authenticated(answering.caller));
                }
                &AnswererState::Refusing(refusal) => {
                    self.state = AnswererState::SendingLast(Answer::Refused(refusal));
                    return Ok(Answer::Refusing(refusal));
                }
                AnswererState::SendingLast(answer) => return self.buffers.flush(stream).map(|()| *answer),
            };
        }
    }

    /// Queues the verdict, and gives the connection's [`Answering::session_key`].
    ///
    /// # Panics
    ///
    /// Unless [`advance`](Self::advance) has just given [`Answer::Authenticated`].
    pub fn decide(&mut self, verdict: Verdict) -> [u8; blake3::KEY_LEN] {
        let AnswererState::AwaitingDecision(answering) = &self.state else {
            panic!("no caller awaits a verdict")
        };
        let key = answering.session_key();
        self.buffers.unsent = answering.verdict(verdict).into();
        self.state = AnswererState::SendingLast(Answer::Concluded(answering.caller, verdict));
        key
    }

    /// Adds bytes to send after the verdict that [`decide`](Self::decide) has queued.
    pub fn follow_with(&mut self, bytes: &[u8]) {
        self.buffers.unsent.extend(bytes);
    }

    /// Whether the other end has yet to send its first message whole.
    pub fn awaits_hello(&self) -> bool {
        matches!(self.state, AnswererState::AwaitingHello { .. })
    }

    /// Takes the verdict that [`decide`](Self::decide) has queued, for a caller that sends it by itself.
    pub fn take_unsent(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.buffers.unsent)
    }
}

/// The parts of a message that a stream has not yet taken, or has given so far.
#[derive(Debug, Default)]
struct Buffers {
    unsent: Vec<u8>,
    received: Vec<u8>,
}

impl Buffers {
    fn flush(&mut self, stream: &mut impl Write) -> io::Result<()> {
        while !self.unsent.is_empty() {
            match stream.write(&self.unsent)? {
                0 => return Err(ErrorKind::WriteZero.into()),
                len_bytes => _ = self.unsent.drain(..len_bytes),
            }
        }
        Ok(())
    }

    /// Sends what is unsent, and then reads the other end's next message.
    fn receive<const BYTES: usize>(&mut self, stream: &mut (impl Read + Write)) -> io::Result<[u8; BYTES]> {
        self.flush(stream)?;
        let mut room = [0; BYTES];
        while self.received.len() < BYTES {
            match stream.read(&mut room[self.received.len()..])? {
                0 => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "the connection ended in the handshake",
                    ));
                }
                len_bytes => self.received.extend(&room[self.received.len()..][..len_bytes]),
            }
        }
        Ok(std::mem::take(&mut self.received).try_into().expect("no more than the message was read"))
    }
}
