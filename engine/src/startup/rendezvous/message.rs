//! What follows the handshake at the rendezvous: one registration and one reply, each with a MAC.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use ringway_protocol::Rank;

use super::Attempt;
use super::mac::{MAC_BYTES, Mac, Sender, SessionKey};
use crate::startup::StartupError;
use crate::startup::rank_info::{INFO_BYTES, RankInfo};
use crate::startup::roster::Roster;

pub(super) const REGISTRATION_BYTES: usize = 52 + INFO_BYTES + MAC_BYTES;
/// The most missing ranks that a reply names.
pub(super) const MAX_NAMED: usize = 64;
const HEADER_BYTES: usize = 5;

const ROSTER: u8 = 1;
const LATER: u8 = 2;
const GAVE_UP: u8 = 3;
const RANK_TAKEN: u8 = 4;
const OTHER_SIZE: u8 = 5;
const SUPERSEDED: u8 = 6;
const ALTERED: u8 = 7;

pub(super) struct Registration {
    pub(super) size: u32,
    /// What is left of the sender's `start_timeout`.
    pub(super) time_left: Duration,
    pub(super) attempt: Attempt,
    /// The connection's two ends as the client sees them. A relay could choose what the server sees.
    pub(super) source: IpAddr,
    pub(super) dialled: IpAddr,
    pub(super) info: RankInfo,
}

impl Registration {
    pub(super) fn encode(&self, session: &SessionKey) -> Vec<u8> {
        let mut out = Vec::with_capacity(REGISTRATION_BYTES);
        out.put_u32_le(self.size);
        out.put_u64_le(self.time_left.as_millis() as u64);
        out.put_u32_le(self.attempt.node);
        out.put_u32_le(self.attempt.restarts);
        for ip in [self.source, self.dialled] {
            out.put_u128(match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
                IpAddr::V6(ip) => ip.to_bits(),
            });
        }
        out.put_slice(&self.info.encode());
        out.resize(REGISTRATION_BYTES - MAC_BYTES, 0);
        out.extend(session.sign(Sender::Client, blake3::hash(&out)));
        out
    }

    /// Gives `None` unless the record is as the client of `session` sent it.
    pub(super) fn decode(
        rank: Rank,
        record: &[u8; REGISTRATION_BYTES],
        session: &SessionKey,
    ) -> Option<Self> {
        let (mut input, mac) = record.split_last_chunk()?;
        if !session.verify(Sender::Client, input, mac) {
            return None;
        }
        let (size, time_left) = (input.get_u32_le(), Duration::from_millis(input.get_u64_le()));
        let attempt = Attempt { node: input.get_u32_le(), restarts: input.get_u32_le() };
        let [source, dialled] = [(); 2].map(|()| Ipv6Addr::from_bits(input.get_u128()).to_canonical());
        Some(Self { size, time_left, attempt, source, dialled, info: RankInfo::decode(rank, input).ok()? })
    }
}

/// The ranks that have not registered.
#[derive(Clone)]
pub(super) struct Absent {
    pub(super) count: u32,
    pub(super) lowest: Vec<Rank>,
}

impl Absent {
    pub(super) fn into_error(self, waited: Duration, detail: String) -> StartupError {
        let ranks = self.lowest.into_iter().map(|rank| rank as usize).collect();
        StartupError::Missing { ranks, count: self.count as usize, waited, detail }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.count);
        self.lowest.iter().for_each(|&rank| out.put_u32_le(rank));
    }

    fn decode(mut input: &[u8]) -> Option<Self> {
        let count = input.try_get_u32_le().ok()?;
        Some(Self { count, lowest: input.chunks_exact(4).map(|mut rank| rank.get_u32_le()).collect() })
    }
}

pub(super) enum Reply<R = Roster> {
    Roster(R),
    /// The server cannot keep the connection open: ask again.
    Later(Absent),
    /// Some rank's `start_timeout` has passed, so the job will not start.
    GaveUp(Absent),
    RankTaken,
    /// The server counts this many ranks.
    OtherSize(u32),
    /// The client's node has started a later attempt.
    Superseded,
    /// The registration's MAC was wrong.
    Altered,
}

/// A reply that any number of clients can be sent, each with a MAC of its own.
#[derive(Clone)]
pub(super) struct EncodedReply {
    bytes: Bytes,
    digest: blake3::Hash,
}

impl EncodedReply {
    /// The parts to send, in order.
    pub(super) fn sign(&self, session: &SessionKey) -> [Bytes; 2] {
        [self.bytes.clone(), Bytes::copy_from_slice(&session.sign(Sender::Server, self.digest))]
    }
}

impl Reply<&Roster> {
    pub(super) fn encode(&self) -> EncodedReply {
        let mut out = vec![0; HEADER_BYTES];
        match self {
            Self::Roster(roster) => roster.encode(&mut out),
            Self::Later(absent) | Self::GaveUp(absent) => absent.encode(&mut out),
            Self::RankTaken | Self::Superseded | Self::Altered => {}
            Self::OtherSize(size) => out.put_u32_le(*size),
        }
        let (mut header, body) = out.split_at_mut(HEADER_BYTES);
        header.put_u8(match self {
            Self::Roster(_) => ROSTER,
            Self::Later(_) => LATER,
            Self::GaveUp(_) => GAVE_UP,
            Self::RankTaken => RANK_TAKEN,
            Self::OtherSize(_) => OTHER_SIZE,
            Self::Superseded => SUPERSEDED,
            Self::Altered => ALTERED,
        });
        header.put_u32_le(body.len() as u32);
        EncodedReply { digest: blake3::hash(&out), bytes: out.into() }
    }
}

impl Reply {
    /// Reads the reply to a rank of a job of `size`. One that the server did not send is `InvalidData`.
    pub(super) fn read(input: &mut impl Read, size: u32, session: &SessionKey) -> io::Result<Self> {
        let altered = || io::Error::from(ErrorKind::InvalidData);
        let mut header = [0; HEADER_BYTES];
        input.read_exact(&mut header)?;
        let [kind, len @ ..] = header;
        let len_bytes = u32::from_le_bytes(len) as usize;
        if len_bytes > if kind == ROSTER { Roster::max_bytes(size) } else { 4 + 4 * MAX_NAMED } {
            return Err(altered());
        }
        let (mut message, mut mac) = (header.to_vec(), Mac::default());
        message.resize(HEADER_BYTES + len_bytes, 0);
        input.read_exact(&mut message[HEADER_BYTES..])?;
        input.read_exact(&mut mac)?;
        if !session.verify(Sender::Server, &message, &mac) {
            return Err(altered());
        }
        let mut body = &message[HEADER_BYTES..];
        let reply = match kind {
            ROSTER => Roster::decode(body, size).map(Self::Roster),
            LATER => Absent::decode(body).map(Self::Later),
            GAVE_UP => Absent::decode(body).map(Self::GaveUp),
            RANK_TAKEN => Some(Self::RankTaken),
            OTHER_SIZE => body.try_get_u32_le().ok().map(Self::OtherSize),
            SUPERSEDED => Some(Self::Superseded),
            ALTERED => Some(Self::Altered),
            _ => None,
        };
        reply.ok_or_else(altered)
    }
}
