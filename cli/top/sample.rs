//! One look at every rank that the table shows.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use ringway::Stats;

use crate::stats::holdups::{self, Holdup, Observed};
use crate::stats::{Job, Listener, ask_all, listeners_on_host};

const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) type Sample = BTreeMap<Who, Result<Stats>>;

/// How a rank was found.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Who {
    Local(Listener),
    Member { job: String, rank: usize, host: String },
}

pub(super) struct Sampler {
    /// `None` if only this host's ranks are wanted.
    jobs: Option<Vec<Job>>,
}

impl Who {
    pub(super) fn host(&self) -> Option<&str> {
        if let Who::Member { host, .. } = self { Some(host) } else { None }
    }
}

impl Sampler {
    pub(super) fn new(whole_jobs: bool) -> Sampler {
        Sampler { jobs: whole_jobs.then(Vec::new) }
    }

    pub(super) fn sample(&mut self) -> Result<Sample> {
        let listeners = listeners_on_host()?;
        let answers =
            ask_all(&listeners, ANSWER_TIMEOUT).into_iter().map(|answer| answer.map(|answer| answer.stats));
        let local: Vec<_> = listeners.iter().cloned().zip(answers).collect();
        if let Some(jobs) = &mut self.jobs {
            jobs.retain(|job| listeners.contains(job.local()));
            let mut known: HashSet<_> = jobs.iter().map(|job| job.name().to_owned()).collect();
            let new = local
                .iter()
                .filter(|(_, stats)| stats.as_ref().is_ok_and(|stats| known.insert(stats.job.clone())));
            jobs.extend(new.filter_map(|(listener, _)| Job::of(listener.clone(), ANSWER_TIMEOUT).ok()));
        }
        Ok(match &self.jobs {
            Some(jobs) if !jobs.is_empty() => jobs.iter().flat_map(members).collect(),
            _ => local.into_iter().map(|(listener, stats)| (Who::Local(listener), stats)).collect(),
        })
    }
}

/// What holds up each job of which the samples have every rank.
pub(super) fn holdups<'a>(before: &Sample, now: &'a Sample) -> Vec<(&'a str, Holdup)> {
    let mut jobs = BTreeMap::<&str, Vec<_>>::new();
    for (who, stats) in now {
        if let Who::Member { job, host, .. } = who {
            let before = before.get(who).and_then(|stats| stats.as_ref().ok());
            jobs.entry(job).or_default().push(Observed { host, before, now: stats.as_ref() });
        }
    }
    let found = jobs.into_iter().map(|(job, ranks)| (job, holdups::find(&ranks)));
    found.flat_map(|(job, holdups)| holdups.into_iter().map(move |holdup| (job, holdup))).collect()
}

fn members(job: &Job) -> impl Iterator<Item = (Who, Result<Stats>)> {
    job.ask_all(ANSWER_TIMEOUT).into_iter().enumerate().map(|(rank, answer)| {
        let who = Who::Member { job: job.name().to_owned(), rank, host: job.host(rank).to_owned() };
        (who, answer.map(|answer| answer.stats))
    })
}
