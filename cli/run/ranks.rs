//! What the supervisor can do with a job's ranks, wherever they run.

use std::fmt;
use std::ops::Range;
use std::os::fd::AsFd;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use ringway_supervision::{Absence, Report};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::output::Copying;
use super::signals::Delivery;

/// Its descriptor is readable when there may be news that no signal announces.
pub(super) trait Ranks: AsFd {
    /// The orphans are ended after [`finish`](Self::finish) has returned, while the output is still being copied.
    const ENDS_ORPHANS_LATER: bool = false;

    fn job_size(&self) -> usize;

    /// Those that are this supervisor's to start.
    fn own(&self) -> Range<usize>;

    /// A failure shows in the news.
    fn start(&mut self, rank: usize);

    /// No more will be started, and the supervisor has left the terminal.
    fn begin(&mut self) -> Result<()>;

    /// Whatever an engine has reported comes before its rank's exit.
    fn news(&mut self) -> Vec<News>;

    fn signal(&mut self, rank: usize, signal: Signal);

    /// Gives every rank a signal of the user's.
    fn deliver(&mut self, delivery: Delivery);

    fn tell(&mut self, engine: EngineId, absence: Absence);

    /// Prints a line, after what the ranks have written so far.
    fn say(&self, message: fmt::Arguments);

    /// The host of a rank, unless that goes without saying.
    fn host(&self, _rank: usize) -> Option<&str> {
        None
    }

    /// Ends the processes that the ranks have left. Gives the copying of their output, if that may still be going on.
    fn finish(&mut self, orphans: OrphanPolicy) -> Result<Option<Copying>>;
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// The code is the one that a shell would give.
    CannotStart {
        rank: usize,
        message: String,
        code: u8,
    },
    Reported(EngineId, Report),
    /// An engine's connection has ended.
    Disconnected(EngineId),
    /// From now on, some engines' reports may be missing.
    Deaf,
    Exited(usize, #[serde(with = "raw_status")] ExitStatus),
    /// The host of these ranks is out of reach, and the user has been told.
    Lost(Range<usize>),
}

/// The first rank of an engine's host, and the number of its connection there.
pub(super) type EngineId = (usize, u64);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct OrphanPolicy {
    pub(super) grace: Duration,
    /// Those in the ranks' process group have been asked to end already.
    pub(super) group_has_term: bool,
}

mod raw_status {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(status: &ExitStatus, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i32(status.into_raw())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ExitStatus, D::Error> {
        i32::deserialize(deserializer).map(ExitStatus::from_raw)
    }
}
