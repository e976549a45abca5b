//! The ways in which joining a job fails.

use std::fmt::{Display, Write};
use std::io;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Why this process could not join its job.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StartupError {
    /// A launcher's variable, or a start-up setting, is missing, malformed or contradicts another.
    #[error("{variable} {problem}")]
    #[non_exhaustive]
    Environment {
        /// The variable's name.
        variable: String,
        /// What is wrong with it.
        problem: String,
    },
    /// There is no address or port to listen on, or none by which to reach another rank.
    #[error("{0}")]
    Network(String),
    /// Some ranks did not arrive within `start_timeout`.
    #[error("{} did not join within {waited:.1?} (start_timeout){detail}", name_ranks(ranks, *count))]
    #[non_exhaustive]
    Missing {
        /// The lowest of the missing ranks, in order.
        ranks: Vec<usize>,
        /// How many are missing in all.
        count: usize,
        /// How long this rank waited.
        waited: Duration,
        /// What else was seen meanwhile, as the end of a sentence.
        detail: String,
    },
    /// The other ranks belong to another job, hold another secret, run another version, count another
    /// size, or already have a rank of this number.
    #[error("{0}")]
    Refused(String),
    /// The launcher, or the caller's allgather, could not exchange the ranks' addresses.
    #[error("{0}")]
    Exchange(String),
    /// The operating system refused something that start-up needs.
    #[error("{0}")]
    System(String),
}

impl StartupError {
    pub(super) fn environment(variable: &str, problem: impl Into<String>) -> Self {
        Self::Environment { variable: variable.to_owned(), problem: problem.into() }
    }

    pub(super) fn system(action: impl Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let mut message = format!("cannot {action}: {error}");
        if Errno::from_io_error(&error) == Some(Errno::MFILE) {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let _ = write!(message, "; this process may open {limit} descriptors: raise `ulimit -n`");
        }
        Self::System(message)
    }
}

/// Writes runs of ranks as ranges, as in `ranks 1, 4-7 and 90 more`.
fn name_ranks(ranks: &[usize], count: usize) -> String {
    let runs: Vec<_> = ranks
        .chunk_by(|&rank, &next| next.checked_sub(rank) == Some(1))
        .map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
        })
        .collect();
    let noun = if count == 1 { "rank" } else { "ranks" };
    match count.saturating_sub(ranks.len()) {
        0 => format!("{noun} {}", runs.join(", ")),
        more => format!("{noun} {} and {more} more", runs.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_ranks_are_named_briefly() {
        assert_eq!(name_ranks(&[3], 1), "rank 3");
        assert_eq!(name_ranks(&[1, 2, 4, 5, 6, 9], 6), "ranks 1, 2, 4-6, 9");
        assert_eq!(name_ranks(&[1, 2, 3], 93), "ranks 1-3 and 90 more");
    }
}
