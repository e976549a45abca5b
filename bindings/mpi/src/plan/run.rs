//! Carries out a plan: on the caller's thread, or on whichever thread ends one of its transfers.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use ringway::NULL_RANK;
use ringway::raw::{RequestId, Requests};
use smallvec::SmallVec;

use super::{Plan, Step};
use crate::errors::{Error, Result};
use crate::job::Job;
use crate::lock;
use crate::status::{Ended, Outcome};

/// A plan that advances by itself. It has a hook on one transfer at a time, so only one thread ever works on it.
pub(crate) struct Run {
    plan: Arc<Plan>,
    requests: &'static Requests,
    id: RequestId,
    /// Its transfers, if it is one receive and at most a send besides. A collective has none to cancel.
    cancellable: SmallVec<[RequestId; 2]>,
    progress: Mutex<Progress>,
}

struct Progress {
    next_step: usize,
    /// The transfers of the current stage, each with its step, and how many of them have been concluded.
    posted: SmallVec<[(RequestId, usize); 2]>,
    concluded: usize,
    ended: Ended,
    /// A transfer that has moved a message, and one that was cancelled.
    moved: Option<&'static str>,
    cancelled: Option<&'static str>,
}

/// It returns only once every transfer that it has posted is done.
pub(super) fn to_end(plan: &Plan) -> Result<Ended> {
    if let [Step::Collective(only)] = &plan.steps[..] {
        return Ok(only.run().into());
    }
    let (requests, mut progress) = (Job::get()?.requests(), Progress::new());
    progress.finish(plan, requests);
    Ok(progress.ended)
}

impl Run {
    /// Gives a request that is done when the plan is. There is no run if that request is the plan's only transfer.
    pub(super) fn start(plan: Arc<Plan>) -> Result<(RequestId, Option<Arc<Run>>)> {
        let (job, mut progress) = (Job::get()?, Progress::new());
        let requests = job.requests();
        progress.awaited(&plan, requests);
        match (&progress.posted[..], &progress.ended.error) {
            ([], Some(error)) => return Err(error.clone()),
            (&[(id, step)], None) if step + 1 == plan.steps.len() && plan.steps[step].ends_by_itself() => {
                if !plan.staging.is_empty() {
                    requests.attach(id, Box::new(plan))?;
                }
                return Ok((id, None));
            }
            _ => {}
        }
        // SAFETY: the id is given only to this engine.
        let id = match unsafe { job.root().begin_custom() } {
            Ok(id) => id,
            Err(error) => {
                progress.fail(error.into(), requests);
                progress.finish(&plan, requests);
                return Err(progress.ended.error.expect("it has failed"));
            }
        };
        let is_cancellable = matches!(
            plan.steps[..],
            [Step::Receive(..)]
                | [Step::Receive(..), Step::Send(..)]
                | [Step::Pack(..), Step::Receive(..), Step::Send(..)]
        );
        let cancellable = progress.posted.iter().map(|&(id, _)| id).filter(|_| is_cancellable).collect();
        let run = Arc::new(Run { plan, requests, id, cancellable, progress: Mutex::new(progress) });
        run.clone().wake();
        Ok((id, Some(run)))
    }

    /// For once its request is done. A status can only say that all of it was cancelled, or none.
    pub(super) fn ended(&self) -> Ended {
        let progress = lock(&self.progress);
        let Ended { outcome, error } = progress.ended.clone();
        match (progress.cancelled, progress.moved) {
            (None, _) => Ended { outcome, error },
            (Some(_), None) => Ended { outcome: Outcome::CANCELLED, error },
            (Some(cancelled), Some(moved)) => Ended {
                outcome: if outcome == Outcome::CANCELLED { Outcome::EMPTY } else { outcome },
                error: error.or(Some(error!(
                    ERR_REQUEST,
                    "the exchange's {cancelled} was cancelled, but it was too late for its {moved}"
                ))),
            },
        }
    }

    pub(super) fn cancel(&self) {
        // One that has been concluded is stale.
        self.cancellable.iter().for_each(|&id| _ = self.requests.cancel(id));
    }
}

impl Wake for Run {
    fn wake(self: Arc<Self>) {
        let (plan, requests, hook) = (&*self.plan, self.requests, Waker::from(self.clone()));
        loop {
            let Some(id) = lock(&self.progress).awaited(plan, requests) else { break };
            // The lock is free here, since the hook may run before this call returns.
            if requests.add_observer(id, &hook) == Ok(false) {
                return;
            }
            lock(&self.progress).conclude(plan, requests, id);
        }
        let _ = requests.end_custom(self.id);
    }
}

impl Progress {
    fn new() -> Progress {
        let (next_step, posted, concluded, moved, cancelled) = Default::default();
        Progress { next_step, posted, concluded, ended: Ended::EMPTY, moved, cancelled }
    }

    fn finish(&mut self, plan: &Plan, requests: &Requests) {
        while let Some(id) = self.awaited(plan, requests) {
            self.conclude(plan, requests, id);
        }
    }

    /// The transfer to conclude next, or `None` if the plan is over. It begins a stage if the last has ended.
    fn awaited(&mut self, plan: &Plan, requests: &Requests) -> Option<RequestId> {
        while self.concluded == self.posted.len()
            && self.next_step < plan.steps.len()
            && self.ended.error.is_none()
        {
            for step in &plan.steps[self.next_step..] {
                self.next_step += 1;
                match step.begin() {
                    Ok(posted) => self.posted.extend(posted.map(|id| (id, self.next_step - 1))),
                    Err(error) => self.fail(error, requests),
                }
                if matches!(step, Step::Fence) || self.ended.error.is_some() {
                    break;
                }
            }
        }
        self.posted.get(self.concluded).map(|&(id, _)| id)
    }

    /// Waits for the awaited transfer, unless it is done, and takes it.
    fn conclude(&mut self, plan: &Plan, requests: &Requests, id: RequestId) {
        let step = &plan.steps[self.posted[self.concluded].1];
        self.concluded += 1;
        let result =
            requests.wait(id).map_err(ringway::Error::from).and_then(|completion| completion.result());
        let name = if matches!(step, Step::Receive(..)) { "receive" } else { "send" };
        match result {
            Ok(status) if status.source != NULL_RANK => self.moved = Some(name),
            Err(ringway::Error::Cancelled) => self.cancelled = Some(name),
            _ => {}
        }
        let Ended { outcome, error } = result.inspect(|&status| step.end(status)).into();
        if matches!(step, Step::Receive(..)) {
            self.ended.outcome = outcome;
        }
        self.ended.error = self.ended.error.take().or(error);
    }

    /// A step could not begin, so what has been posted may never be matched.
    fn fail(&mut self, error: Error, requests: &Requests) {
        self.ended.error.get_or_insert(error);
        self.posted[self.concluded..].iter().for_each(|&(id, _)| _ = requests.cancel(id));
    }
}
