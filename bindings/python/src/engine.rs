//! Joining a job and leaving it. Both block in the engine, so each runs on a thread of its own.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringway::raw::ForkGeneration;
use ringway::{Config, Error};

use crate::background::BackgroundCall;
use crate::channel::Channel;
use crate::error::{Failure, check_not_forked, invalid};
use crate::membership::Membership;
use crate::memory::Memory;
use crate::wait::Deadline;

/// The settings that the program gave as keywords, by name.
type Keywords = Vec<(String, Value)>;

#[derive(FromPyObject)]
pub(crate) enum Value {
    /// As the setting's variable would hold it.
    Text(String),
    /// For a duration it is in seconds, as everywhere in Python.
    Number(f64),
}

#[pyclass(frozen, module = "ringway._ringway")]
pub(crate) struct Engine {
    starting: BackgroundCall<ringway::Result<Arc<Membership>>>,
    generation: ForkGeneration,
}

#[pymethods]
impl Engine {
    /// Begins to join the launcher's job.
    #[staticmethod]
    fn start(settings: Keywords) -> PyResult<Engine> {
        let config = configure(&settings)?;
        Engine::spawn(move || ringway::Engine::start(config))
    }

    /// Begins to join through `allgather`, which is called here because MPI may insist on this thread.
    ///
    /// `settings` gives the keywords. It is a function so that its failure, too, reaches the other ranks.
    #[staticmethod]
    fn start_with(
        settings: &Bound<'_, PyAny>,
        rank: usize,
        size: usize,
        allgather: &Bound<'_, PyAny>,
    ) -> PyResult<Engine> {
        let py = allgather.py();
        let (config, mut first_error) = match settings.call0().and_then(|given| configure(&given.extract()?))
        {
            Ok(config) => (config, None),
            // The engine takes part in the allgather with a bad setting too, to tell the others.
            Err(error) => (Config::default().progress_threads(0), Some(error)),
        };
        let (ask, asked) = mpsc::channel();
        let (answer, answered) = mpsc::channel::<Vec<u8>>();
        let engine = Engine::spawn(move || {
            ringway::Engine::start_with(config, rank, size, move |own, all| {
                let _ = ask.send(own.to_vec());
                answered.recv().map(|gathered| all.copy_from_slice(&gathered))
            })
        })?;
        if let Ok(own) = py.detach(move || asked.recv()) {
            match gather(allgather, &own, size) {
                Ok(gathered) => drop(answer.send(gathered)),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
        }
        first_error.map_or(Ok(engine), Err)
    }

    /// Waits until the job has been joined.
    fn world(&self, py: Python<'_>) -> PyResult<Channel> {
        let membership = self.started(py)?;
        membership.keep_until_exit(py);
        // A helper has started the engine in this thread's stead.
        membership.with_engine(ringway::Engine::pin_calling_thread).map_err(Failure::from)?;
        Channel::new(membership.world.as_raw().clone())
    }

    fn has_failed(&self) -> bool {
        self.starting.result().is_some_and(Result::is_err)
    }

    fn buffer<'py>(&self, py: Python<'py>, len_bytes: usize) -> PyResult<Bound<'py, PyAny>> {
        let taken = self.started(py)?.with_engine(|engine| engine.buffer_of::<u8>(len_bytes));
        Ok(Memory::new(taken.map_err(Failure::from)?, 0).view(py)?.into_any())
    }

    /// Leaves the job, or goes on waiting for an earlier call that was interrupted.
    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = Deadline::after(timeout)?.left_up_to(Duration::MAX);
        self.started(py)?.leave(py, move |engine| engine.close_timeout(timeout))
    }

    /// Leaves the job as a rank that has failed, unless a close has begun.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.started(py)?.abort(py)
    }
}

/// Each setting's name, value and origin.
#[pyfunction]
pub(crate) fn settings(given: Keywords) -> PyResult<Vec<(&'static str, String, String)>> {
    let describe = |setting: ringway::Setting| (setting.name, setting.value, setting.origin.to_string());
    Ok(configure(&given)?.settings().into_iter().map(describe).collect())
}

impl Engine {
    fn spawn(start: impl FnOnce() -> ringway::Result<ringway::Engine> + Send + 'static) -> PyResult<Engine> {
        let generation = ForkGeneration::current();
        Ok(Engine {
            starting: BackgroundCall::spawn("ringway-start", || start().map(Membership::new))?,
            generation,
        })
    }

    fn started(&self, py: Python<'_>) -> PyResult<&Arc<Membership>> {
        check_not_forked(self.generation)?;
        Ok(self.starting.wait(py)?.as_ref().map_err(|error| Failure::from(error.clone()))?)
    }
}

fn configure(keywords: &Keywords) -> PyResult<Config> {
    let set = |config: Config, (name, value): &(String, Value)| match value {
        Value::Text(text) => config.set(name, text),
        Value::Number(number) => config.set_number(name, *number),
    };
    let config = Config::from_env().and_then(|config| keywords.iter().try_fold(config, set));
    Ok(config.map_err(|error| Failure::from(Error::from(error)))?)
}

fn gather(allgather: &Bound<'_, PyAny>, own: &[u8], size: usize) -> PyResult<Vec<u8>> {
    let py = allgather.py();
    let pieces = allgather.call1((PyBytes::new(py, own),))?;
    let expected =
        || format!("allgather must return a list of {size} bytes objects, each of {} bytes", own.len());
    let joined = PyBytes::new(py, b"")
        .call_method1("join", (pieces,))
        .map_err(|error| invalid(format!("{}: {error}", expected())))?;
    let gathered = joined.extract::<&[u8]>()?;
    if gathered.len() != own.len() * size {
        return Err(invalid(format!("{}, but gave {} bytes in all", expected(), gathered.len())));
    }
    Ok(gathered.to_vec())
}
