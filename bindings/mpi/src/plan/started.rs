//! A plan that is under way, as the application's request holds it.

use std::sync::Arc;

use ringway::Status;
use ringway::raw::RequestId;

use super::run::Run;
use super::{Plan, Step};
use crate::errors::Result;
use crate::job::Job;
use crate::p2p::buffered::BufferedSend;
use crate::status::Ended;

pub(crate) struct Started {
    /// It is done when the plan is.
    pub(crate) id: RequestId,
    /// `None` if that request says how the plan has ended, and is the one to cancel.
    pub(crate) work: Option<Work>,
}

/// What a request of the engine's only stands for.
#[derive(Clone)]
pub(crate) enum Work {
    Steps(Arc<Run>),
    Buffered(Arc<BufferedSend>),
}

impl Started {
    pub(crate) fn new(plan: Arc<Plan>) -> Result<Started> {
        let [Step::Buffered(to, buffer, comm)] = &plan.steps[..] else {
            return Run::start(plan).map(|(id, run)| Started { id, work: run.map(Work::Steps) });
        };
        let (job, send) = (Job::get()?, BufferedSend::start(to, buffer, comm)?);
        // SAFETY: the id is given only to this engine.
        let id = unsafe { job.root().begin_custom()? };
        job.requests().end_custom(id)?;
        Ok(Started { id, work: send.map(|send| Work::Buffered(Arc::new(send))) })
    }
}

impl Work {
    /// For once its request is done, with this result.
    pub(crate) fn ended(&self, result: ringway::Result<Status>) -> Ended {
        match self {
            Work::Steps(run) => run.ended(),
            Work::Buffered(send) => send.ended(result),
        }
    }

    /// May give another request to wait for, in the place of `current`.
    pub(crate) fn cancel(&self, current: RequestId) -> Option<RequestId> {
        match self {
            Work::Steps(run) => {
                run.cancel();
                None
            }
            Work::Buffered(send) => send.cancel(current),
        }
    }
}
