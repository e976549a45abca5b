//! The four fixed-size messages that open every connection, and prove that both ends hold the job's secret.
//!
//! ```text
//! dialer                                                   answerer
//!   hello      magic, version, purpose, ranks, job, nonce ->
//!           <- challenge  magic, version, objection, rank, nonce
//!   proof      MAC(hello, challenge)                      ->
//!           <- verdict    code, MAC(hello, challenge, code)
//! ```
//!
//! The dialer proves itself first, so whoever merely reaches a port gets nothing to test guesses of
//! the secret against. Each MAC covers both messages whole, which binds it to the ranks, the purpose
//! and both nonces. The first ten bytes and the sizes of the hello and the challenge are the same in
//! every version, so that any two versions can tell each other apart.
//!
//! [`Dialer`] and [`Answerer`] exchange the messages over a stream. [`Dialing`] and [`Answering`] make and check
//! them.

mod exchange;

use std::fmt;
use std::ops::Range;

pub use self::exchange::{Answer, Answerer, Dialer, Reply};
use crate::Rank;

/// The wire protocol's version. Only equal versions talk to each other.
pub const VERSION: u16 = 3;
/// The size of the dialer's first message.
pub const HELLO_BYTES: usize = 64;
/// The size of the answerer's first message.
pub const CHALLENGE_BYTES: usize = 32;
/// The size of the dialer's second message.
pub const PROOF_BYTES: usize = blake3::OUT_LEN;
/// The size of the answerer's second message.
pub const VERDICT_BYTES: usize = 1 + blake3::OUT_LEN;

/// Unpredictable bytes, drawn afresh by each end for each connection.
pub type Nonce = [u8; 16];

const MAGIC: [u8; 8] = *b"\x89RINGWAY";

// The hello and the challenge share a layout, which the hello continues.
const MAGIC_AT: Range<usize> = 0..8;
const VERSION_AT: Range<usize> = 8..10;
/// The purpose in a hello, and the objection in a challenge.
const CODE_AT: usize = 10;
const SENDER_AT: Range<usize> = 12..16;
const NONCE_AT: Range<usize> = 16..32;
const TARGET_AT: Range<usize> = 32..36;
const JOB_AT: Range<usize> = 48..64;

const NO_OBJECTION: u8 = 0;
const MALFORMED: u8 = 1;
const OTHER_VERSION: u8 = 2;
const OTHER_JOB: u8 = 3;
const OTHER_RANK: u8 = 4;

/// What a member of one job knows.
#[derive(Clone)]
pub struct Credentials {
    key: [u8; blake3::KEY_LEN],
    /// For [`Purpose::Stats`]. The other key cannot be derived from it.
    stats_key: [u8; blake3::KEY_LEN],
    /// Names the job in the clear. It does not depend on the secret, so a refusal can say which differs.
    job_tag: [u8; 16],
}

impl Credentials {
    /// Derives the credentials of the job called `job`.
    pub fn new(secret: &[u8], job: &[u8]) -> Self {
        let job_tag = field(&blake3::derive_key("ringway handshake job tag", job), 0..16);
        let mut key = blake3::Hasher::new_derive_key("ringway handshake key");
        let key: [u8; blake3::KEY_LEN] = key.update(&job_tag).update(secret).finalize().into();
        Self { key, stats_key: blake3::derive_key("ringway handshake key for statistics", &key), job_tag }
    }

    /// The part that lets a process outside the job ask for statistics, and do nothing else.
    pub fn to_pass(&self) -> Vec<u8> {
        [&self.stats_key[..], &self.job_tag].concat()
    }

    /// Reads what [`to_pass`](Self::to_pass) has given.
    pub fn from_pass(pass: &[u8]) -> Option<Self> {
        let (&stats_key, job_tag) = pass.split_first_chunk()?;
        Some(Self { key: stats_key, stats_key, job_tag: job_tag.try_into().ok()? })
    }

    /// A short name for the job, which is no secret.
    pub fn job_name(&self) -> [u8; 4] {
        field(&self.job_tag, 0..4)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A control connection.
    Control = 1,
    /// A bulk lane.
    Bulk = 2,
    /// The exchange of addresses at start-up.
    Rendezvous = 3,
    /// Nothing but the handshake, which shows that the rank runs and can be reached.
    Probe = 4,
    /// A lane through shared memory.
    Shared = 5,
    /// The rank's statistics, which follow the verdict as one line of JSON.
    Stats = 6,
}

/// Who dials, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    /// The dialer's rank.
    pub rank: Rank,
    /// What it wants the connection for.
    pub purpose: Purpose,
}

/// What the answerer does with a caller that has proved itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The connection is open.
    Accepted = 1,
    /// Both ranks dialled at once, and the other connection is the one to keep.
    Crossed = 2,
    /// Another process has the caller's rank. The dialer sees [`Refusal::RankTwice`].
    RankTaken = 3,
    /// This port does not serve that rank or that purpose. The dialer sees [`Refusal::Unwelcome`].
    Unwelcome = 4,
    /// The listener may open no more descriptors. The dialer sees [`Refusal::Crowded`].
    Crowded = 5,
}

/// Why a handshake failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The bytes are not this protocol's.
    #[error("the other end is not Ringway")]
    NotRingway,
    /// The ends speak different versions of the protocol.
    #[error(
        "the other end speaks protocol version {theirs} and this one version {VERSION}: \
         use one release of Ringway for all ranks"
    )]
    Version {
        /// The other end's version.
        theirs: u16,
    },
    /// The ends belong to different jobs.
    #[error("the other end belongs to another job")]
    Job,
    /// The ends hold different secrets.
    #[error("the other end has a different secret")]
    Secret,
    /// The address leads to another rank than the one dialled.
    #[error("a connection meant for rank {wanted} reached rank {reached}")]
    WrongRank {
        /// The rank that was dialled.
        wanted: Rank,
        /// The rank that answered.
        reached: Rank,
    },
    /// Two processes claim one rank.
    #[error("rank {rank} was started twice: another process already has that number")]
    RankTwice {
        /// The number that both claim.
        rank: Rank,
    },
    /// The other end is in the job, but will not take this connection.
    #[error("the other end takes no such connection from this rank")]
    Unwelcome,
    /// The other end answered [`Verdict::Crowded`].
    #[error("the other end has reached its limit of open descriptors")]
    Crowded,
}

/// Whether `bytes` could be the beginning of a hello, so that a stranger need not be heard out.
pub fn could_begin_hello(bytes: &[u8]) -> bool {
    bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
}

/// The dialer's side of a handshake.
#[derive(Debug)]
pub struct Dialing {
    transcript: Transcript,
    own_rank: Rank,
    target: Rank,
}

impl Dialing {
    /// Begins a handshake with `target`, and gives the hello to send.
    pub fn start(
        credentials: &Credentials,
        caller: Caller,
        target: Rank,
        nonce: Nonce,
    ) -> (Self, [u8; HELLO_BYTES]) {
        let mut hello = opening(caller.purpose as u8, caller.rank, nonce);
        hello[TARGET_AT].copy_from_slice(&target.to_le_bytes());
        hello[JOB_AT].copy_from_slice(&credentials.job_tag);
        let transcript =
            Transcript { credentials: credentials.clone(), hello, challenge: [0; CHALLENGE_BYTES] };
        (Self { transcript, own_rank: caller.rank, target }, hello)
    }

    /// Gives the proof to send. The answerer is not yet known to be genuine: its verdict shows that.
    pub fn handle_challenge(
        &mut self,
        challenge: &[u8; CHALLENGE_BYTES],
    ) -> Result<[u8; PROOF_BYTES], Refusal> {
        check_protocol(challenge)?;
        let reached = Rank::from_le_bytes(field(challenge, SENDER_AT));
        match challenge[CODE_AT] {
            NO_OBJECTION if reached == self.target => {
                self.transcript.challenge = *challenge;
                Ok(self.transcript.sign(Statement::Proof).into())
            }
            NO_OBJECTION | OTHER_RANK => Err(Refusal::WrongRank { wanted: self.target, reached }),
            OTHER_JOB => Err(Refusal::Job),
            _ => Err(Refusal::NotRingway),
        }
    }

    /// Ends the handshake with [`Verdict::Accepted`] or [`Verdict::Crossed`], from a genuine answerer.
    pub fn handle_verdict(&self, message: &[u8; VERDICT_BYTES]) -> Result<Verdict, Refusal> {
        let [code, mac @ ..] = message;
        let verdict =
            [Verdict::Accepted, Verdict::Crossed, Verdict::RankTaken, Verdict::Unwelcome, Verdict::Crowded]
                .into_iter()
                .find(|&verdict| verdict as u8 == *code)
                .filter(|&verdict| self.transcript.sign(Statement::Verdict(verdict)) == *mac)
                .ok_or(Refusal::Secret)?;
        match verdict {
            Verdict::Accepted | Verdict::Crossed => Ok(verdict),
            Verdict::RankTaken => Err(Refusal::RankTwice { rank: self.own_rank }),
            Verdict::Unwelcome => Err(Refusal::Unwelcome),
            Verdict::Crowded => Err(Refusal::Crowded),
        }
    }

    /// A key for this connection alone, known only to those who have the secret. It needs the challenge.
    pub fn session_key(&self) -> [u8; blake3::KEY_LEN] {
        self.transcript.sign(Statement::SessionKey).into()
    }
}

/// The answerer's side of a handshake.
#[derive(Clone, Debug)]
pub struct Answering {
    transcript: Transcript,
    caller: Caller,
}

impl Answering {
    /// What to send in place of a verdict when the proof is wrong. The dialer sees [`Refusal::Secret`].
    pub const DENIAL: [u8; VERDICT_BYTES] = [0; VERDICT_BYTES];

    /// Reads a hello, and gives the challenge to send. Send it after a refusal too: it says why.
    pub fn start(
        credentials: &Credentials,
        own_rank: Rank,
        nonce: Nonce,
        hello: &[u8; HELLO_BYTES],
    ) -> (Result<Self, Refusal>, [u8; CHALLENGE_BYTES]) {
        let caller = read_hello(credentials, own_rank, hello);
        let objection = match caller {
            Ok(_) => NO_OBJECTION,
            Err(Refusal::Version { .. }) => OTHER_VERSION,
            Err(Refusal::Job) => OTHER_JOB,
            Err(Refusal::WrongRank { .. }) => OTHER_RANK,
            Err(_) => MALFORMED,
        };
        let challenge = opening(objection, own_rank, nonce);
        let transcript = Transcript { credentials: credentials.clone(), hello: *hello, challenge };
        (caller.map(|caller| Self { transcript, caller }), challenge)
    }

    /// Says who the caller is, if it holds the secret.
    pub fn handle_proof(&self, proof: &[u8; PROOF_BYTES]) -> Result<Caller, Refusal> {
        if self.transcript.sign(Statement::Proof) == *proof { Ok(self.caller) } else { Err(Refusal::Secret) }
    }

    /// Gives the last message, for a caller whose proof was right.
    pub fn verdict(&self, verdict: Verdict) -> [u8; VERDICT_BYTES] {
        let mut message = [verdict as u8; VERDICT_BYTES];
        message[1..].copy_from_slice(self.transcript.sign(Statement::Verdict(verdict)).as_bytes());
        message
    }

    /// The same key as the caller's [`Dialing::session_key`].
    pub fn session_key(&self) -> [u8; blake3::KEY_LEN] {
        self.transcript.sign(Statement::SessionKey).into()
    }
}

#[derive(Clone, Debug)]
struct Transcript {
    credentials: Credentials,
    hello: [u8; HELLO_BYTES],
    challenge: [u8; CHALLENGE_BYTES],
}

/// What a MAC vouches for. Each has its own label, so that none can be reflected as another.
enum Statement {
    Proof,
    Verdict(Verdict),
    /// Never sent.
    SessionKey,
}

impl Transcript {
    /// The result compares in constant time.
    fn sign(&self, statement: Statement) -> blake3::Hash {
        let label = match statement {
            Statement::Proof => 0,
            Statement::Verdict(verdict) => verdict as u8,
            Statement::SessionKey => u8::MAX,
        };
        let Credentials { key, stats_key, .. } = &self.credentials;
        let mut mac = blake3::Hasher::new_keyed(if self.hello[CODE_AT] == Purpose::Stats as u8 {
            stats_key
        } else {
            key
        });
        mac.update(&[label]).update(&self.hello).update(&self.challenge).finalize()
    }
}

fn opening<const BYTES: usize>(code: u8, sender: Rank, nonce: Nonce) -> [u8; BYTES] {
    let mut message = [0; BYTES];
    message[MAGIC_AT].copy_from_slice(&MAGIC);
    message[VERSION_AT].copy_from_slice(&VERSION.to_le_bytes());
    message[CODE_AT] = code;
    message[SENDER_AT].copy_from_slice(&sender.to_le_bytes());
    message[NONCE_AT].copy_from_slice(&nonce);
    message
}

fn check_protocol(message: &[u8]) -> Result<(), Refusal> {
    if message[MAGIC_AT] != MAGIC {
        return Err(Refusal::NotRingway);
    }
    match u16::from_le_bytes(field(message, VERSION_AT)) {
        VERSION => Ok(()),
        theirs => Err(Refusal::Version { theirs }),
    }
}

fn read_hello(
    credentials: &Credentials,
    own_rank: Rank,
    hello: &[u8; HELLO_BYTES],
) -> Result<Caller, Refusal> {
    check_protocol(hello)?;
    let purpose = [
        Purpose::Control,
        Purpose::Bulk,
        Purpose::Rendezvous,
        Purpose::Probe,
        Purpose::Shared,
        Purpose::Stats,
    ]
    .into_iter()
    .find(|&purpose| purpose as u8 == hello[CODE_AT])
    .ok_or(Refusal::NotRingway)?;
    if hello[JOB_AT] != credentials.job_tag {
        return Err(Refusal::Job);
    }
    let wanted = Rank::from_le_bytes(field(hello, TARGET_AT));
    if wanted != own_rank {
        return Err(Refusal::WrongRank { wanted, reached: own_rank });
    }
    Ok(Caller { rank: Rank::from_le_bytes(field(hello, SENDER_AT)), purpose })
}

fn field<const BYTES: usize>(message: &[u8], at: Range<usize>) -> [u8; BYTES] {
    message[at].try_into().expect("a field's range matches its type")
}

#[cfg(test)]
mod tests;
