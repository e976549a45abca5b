//! The exchange of addresses through a launcher's key-value store.
//!
//! Rank 0 alone reads every rank's info, and publishes the roster. If every rank read it all, the launcher
//! would serve a number of requests that grows with the square of the job's size.

use ringway_protocol::Rank;

use super::rank_info::{INFO_BYTES, RankInfo};
use super::roster::Roster;
use super::{StartupError, random};

const INFO_KEY: &str = "info";
const OUTCOME_KEY: &str = "outcome";
const ROSTER: u8 = 1;
const FAILURE: u8 = 2;

/// What PMI-1 and PMIx have in common.
pub(super) trait Store {
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), StartupError>;

    /// Waits for every rank, and makes what they have put readable.
    fn fence(&mut self) -> Result<(), StartupError>;

    /// Reads what `owner` put, and fails if that is longer than `max_bytes`.
    fn get(&mut self, owner: Rank, key: &str, max_bytes: usize) -> Result<Vec<u8>, StartupError>;
}

pub(super) fn exchange(
    store: &mut impl Store,
    rank: Rank,
    size: u32,
    info: &RankInfo,
) -> Result<Roster, StartupError> {
    store.put(INFO_KEY, &info.encode())?;
    store.fence()?;
    if rank == 0 {
        let roster = collect(store, size);
        let mut outcome = vec![if roster.is_ok() { ROSTER } else { FAILURE }];
        match &roster {
            Ok(roster) => roster.encode(&mut outcome),
            Err(error) => outcome.extend(error.to_string().bytes().take(Roster::max_bytes(size))),
        }
        let published = store.put(OUTCOME_KEY, &outcome).and_then(|()| store.fence());
        return roster.and_then(|roster| published.map(|()| roster));
    }
    store.fence()?;
    let outcome = store.get(0, OUTCOME_KEY, 1 + Roster::max_bytes(size))?;
    let roster = match outcome.split_first() {
        Some((&ROSTER, roster)) => Roster::decode(roster, size),
        Some((&FAILURE, message)) => {
            return Err(StartupError::Exchange(format!(
                "rank 0 failed: {}",
                String::from_utf8_lossy(message)
            )));
        }
        _ => None,
    };
    roster
        .ok_or_else(|| StartupError::Exchange("the launcher passed on a malformed list of ranks".to_owned()))
}

fn collect(store: &mut impl Store, size: u32) -> Result<Roster, StartupError> {
    let infos = (0..size).map(|rank| RankInfo::decode(rank, &store.get(rank, INFO_KEY, INFO_BYTES)?));
    Ok(Roster::new(random()?, infos.collect::<Result<Vec<_>, _>>()?))
}
