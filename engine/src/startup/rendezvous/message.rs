//! What follows the handshake at the rendezvous: one registration, and one reply.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use bytes::{Buf, BufMut};
use ringway_protocol::Rank;

use crate::startup::StartupError;
use crate::startup::card::{CARD_BYTES, Card};
use crate::startup::roster::Roster;

pub(super) const REGISTRATION_BYTES: usize = 12 + CARD_BYTES;
/// The most missing ranks that a reply names.
pub(super) const MAX_NAMED: usize = 64;
const HEADER_BYTES: usize = 5;

const ROSTER: u8 = 1;
const LATER: u8 = 2;
const GAVE_UP: u8 = 3;
const RANK_TAKEN: u8 = 4;
const OTHER_SIZE: u8 = 5;

pub(super) struct Registration {
    pub(super) size: u32,
    /// What is left of the sender's `start_timeout`.
    pub(super) patience: Duration,
    pub(super) card: Card,
}

impl Registration {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(REGISTRATION_BYTES);
        out.put_u32_le(self.size);
        out.put_u64_le(self.patience.as_millis() as u64);
        out.put_slice(&self.card.encode());
        out
    }

    pub(super) fn decode(rank: Rank, record: &[u8; REGISTRATION_BYTES]) -> Result<Self, StartupError> {
        let mut input = &record[..];
        let (size, patience) = (input.get_u32_le(), Duration::from_millis(input.get_u64_le()));
        Ok(Self { size, patience, card: Card::decode(rank, input)? })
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
    /// Rank 0 cannot hold the connection open: ask again.
    Later(Absent),
    /// Some rank's `start_timeout` has passed, so the job will not start.
    GaveUp(Absent),
    RankTaken,
    /// Rank 0 counts this many ranks.
    OtherSize(u32),
}

impl Reply<&Roster> {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = vec![0; HEADER_BYTES];
        match self {
            Self::Roster(roster) => roster.encode(&mut out),
            Self::Later(absent) | Self::GaveUp(absent) => absent.encode(&mut out),
            Self::RankTaken => {}
            Self::OtherSize(size) => out.put_u32_le(*size),
        }
        let (mut header, body) = out.split_at_mut(HEADER_BYTES);
        header.put_u8(match self {
            Self::Roster(_) => ROSTER,
            Self::Later(_) => LATER,
            Self::GaveUp(_) => GAVE_UP,
            Self::RankTaken => RANK_TAKEN,
            Self::OtherSize(_) => OTHER_SIZE,
        });
        header.put_u32_le(body.len() as u32);
        out
    }
}

impl Reply {
    /// Reads the reply to a rank of a job of `size`.
    pub(super) fn read(input: &mut impl Read, size: u32) -> io::Result<Self> {
        let malformed = || io::Error::new(ErrorKind::InvalidData, "its reply is malformed");
        let mut header = [0; HEADER_BYTES];
        input.read_exact(&mut header)?;
        let [kind, len @ ..] = header;
        let len_bytes = u32::from_le_bytes(len) as usize;
        if len_bytes > if kind == ROSTER { Roster::max_bytes(size) } else { 4 + 4 * MAX_NAMED } {
            return Err(malformed());
        }
        let mut body = vec![0; len_bytes];
        input.read_exact(&mut body)?;
        let reply = match kind {
            ROSTER => Roster::decode(&body, size).map(Self::Roster),
            LATER => Absent::decode(&body).map(Self::Later),
            GAVE_UP => Absent::decode(&body).map(Self::GaveUp),
            RANK_TAKEN => Some(Self::RankTaken),
            OTHER_SIZE => body.as_slice().try_get_u32_le().ok().map(Self::OtherSize),
            _ => None,
        };
        reply.ok_or_else(malformed)
    }
}
