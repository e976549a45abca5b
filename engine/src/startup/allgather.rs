//! The exchange of addresses through one call of an allgather that the application supplies.

use ringway_protocol::Rank;

use super::StartupError;
use super::rank_info::{INFO_BYTES, RankInfo};
use super::roster::{Roster, SEED_BYTES, Seed};

/// A record is a state, the sender's rank, a seed and the rank's info.
const RECORD_BYTES: usize = SEED_AT + SEED_BYTES + INFO_BYTES;
const SEED_AT: usize = 8;
const READY: [u8; 4] = *b"RWok";
const FAILED: [u8; 4] = *b"RWno";

/// Fills its second argument with every rank's first, in the order of the ranks.
pub(crate) type Allgather<'a> = Box<dyn FnOnce(&[u8], &mut [u8]) -> Result<(), String> + 'a>;

/// Only rank 0's `seed` counts.
pub(super) fn exchange(
    allgather: Allgather<'_>,
    rank: Rank,
    size: u32,
    seed: Seed,
    info: &RankInfo,
) -> Result<Roster, StartupError> {
    let mut record = [&READY[..], &rank.to_le_bytes(), &seed, &info.encode()].concat();
    record.resize(RECORD_BYTES, 0);
    let mut records = vec![0; RECORD_BYTES * size as usize];
    allgather(&record, &mut records)
        .map_err(|error| StartupError::Exchange(format!("the allgather failed: {error}")))?;
    let infos = (0..size).zip(records.chunks(RECORD_BYTES)).map(|(rank, record)| read(rank, record));
    let infos = infos.collect::<Result<Vec<_>, _>>()?;
    Ok(Roster::new(*records[SEED_AT..].first_chunk().expect("a record holds a seed"), infos))
}

/// Takes part on behalf of a rank that cannot start, so that the others fail instead of waiting for ever.
pub(super) fn decline(allgather: Allgather<'_>, size: u32) {
    let mut record = [0; RECORD_BYTES];
    record[..FAILED.len()].copy_from_slice(&FAILED);
    // The rank's own error is the one to report.
    let _ = allgather(&record, &mut vec![0; RECORD_BYTES * size as usize]);
}

fn read(rank: Rank, record: &[u8]) -> Result<RankInfo, StartupError> {
    if record.starts_with(&FAILED) {
        return Err(StartupError::Exchange(format!("rank {rank} could not start: its own error says why")));
    }
    if record[..SEED_AT] != [READY, rank.to_le_bytes()].concat() {
        return Err(StartupError::Exchange(format!(
            "the allgather did not put the record of rank {rank} in place {rank}: check `rank` and `size`"
        )));
    }
    RankInfo::decode(rank, &record[SEED_AT + SEED_BYTES..])
}
