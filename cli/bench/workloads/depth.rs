//! What a message of a stream costs while unrelated entries, each with a tag of its own, wait at the receiver.

use anyhow::{Result, ensure};
use ringway::{Request, wait_all};

use super::ticker::{Progress, Reading};
use super::{Count, Figure, Measured, PAIR, Parameter, Workload, stream};
use crate::bench::trial::Trial;

pub(super) const DEPTH: Workload = Workload {
    name: "depth",
    about: "Cost per message behind a queue of posted receives, or of unexpected messages; --count as for stream",
    ranks: PAIR,
    parameters: &[Parameter::Bytes, Parameter::Depth],
    default_bytes: 25,
    default_count: Count::Timed,
    figures: &[
        Figure { key: "posted_ns", label: "behind posted", unit: "ns", decimals: 0 },
        Figure { key: "unexpected_ns", label: "behind unexpected", unit: "ns", decimals: 0 },
    ],
    run,
};

const FIRST_TAG: u64 = 1000;

fn run(trial: &Trial) -> Result<Measured> {
    let posted = flow_behind_queue(trial, !trial.is_first())?;
    let unexpected = flow_behind_queue(trial, trial.is_first())?;
    let messages = f64::from(trial.count) * stream::window(trial) as f64;
    let values = [&posted, &unexpected].map(|flow| flow.wall_s / messages * 1e9).into();
    Ok(Measured { values, timed_s: posted.wall_s + unexpected.wall_s })
}

/// One rank posts its half of the unrelated messages before the stream, and the other only afterwards.
fn flow_behind_queue(trial: &Trial, posts_early: bool) -> Result<Reading> {
    let early = posts_early.then(|| post_unrelated(trial));
    trial.barrier()?;
    let flow = stream::flow(trial, &Progress::default())?;
    trial.barrier()?;
    let requests = early.unwrap_or_else(|| post_unrelated(trial));
    for (outcome, tag) in wait_all(requests).into_iter().zip(FIRST_TAG..) {
        ensure!(outcome.map_err(|failed| failed.error)?.buffer == [tag], "a message met the wrong receive");
    }
    Ok(flow)
}

fn post_unrelated(trial: &Trial) -> Vec<Request<Vec<u64>>> {
    let post = |tag| match trial.is_first() {
        true => trial.world.isend(trial.partner(), tag, vec![tag]),
        false => trial.world.irecv(trial.partner(), tag, vec![0]),
    };
    (FIRST_TAG..).take(trial.case.depth).map(post).collect()
}
