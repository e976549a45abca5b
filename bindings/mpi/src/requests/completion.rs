//! Waits and tests.

use std::cell::Cell;
use std::time::Duration;

use ringway::raw::{RequestId, Requests};

use super::Request;
use crate::abi::{SUCCESS, Status, UNDEFINED};
use crate::arguments::{List, ListOut, Out, count};
use crate::errors::{Error, Result};
use crate::handles::Handle;
use crate::job::Job;
use crate::status::{Ended, Outcome, StatusOut};

const ONCE: Option<Duration> = Some(Duration::ZERO);

/// A program that tests between short pieces of work would spend its time switching if every test that failed were to yield.
const TESTS_PER_YIELD: u32 = 8;

thread_local! {
    /// Since the last yield. Those that succeed say nothing: a loop may test null requests too.
    static FAILED_TESTS: Cell<u32> = const { Cell::new(0) };
}

/// The active requests of a list.
struct Active {
    engine: &'static Requests,
    ids: Vec<RequestId>,
    /// Each one's place in the list.
    places: Vec<(usize, &'static Request)>,
}

/// The statuses of a call that has several. They get their error codes only if one has failed.
struct Statuses {
    all: &'static [Cell<Status>],
    errors: Vec<(usize, Error)>,
}

impl Active {
    #[inline]
    fn new(handles: impl ExactSizeIterator<Item = Handle>) -> Result<Active> {
        let (mut ids, mut places) = (Vec::with_capacity(handles.len()), Vec::with_capacity(handles.len()));
        for (place, handle) in handles.enumerate() {
            if let Some((request, id)) = Request::active(handle)? {
                ids.push(id);
                places.push((place, request));
            }
        }
        Ok(Active { engine: Job::get()?.requests(), ids, places })
    }

    fn of(handles: &[Cell<Handle>]) -> Result<Active> {
        Active::new(handles.iter().map(Cell::get))
    }

    /// It polls once if one is not.
    fn are_all_done(&self) -> Result<bool> {
        for &id in &self.ids {
            if !self.engine.wait_until_done(id, ONCE)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes one that is done, or with no handles leaves it. Gives its place in the list too.
    fn collect(&self, index: usize, handles: Option<&'static [Cell<Handle>]>) -> Result<(usize, Ended)> {
        let (id, (place, request)) = (self.ids[index], self.places[index]);
        Ok(match handles {
            Some(handles) => (place, request.conclude(&handles[place], self.engine.wait(id)?.result())),
            None => (place, request.ended(self.engine.peek(id)?.expect("it is done").result)),
        })
    }

    fn take_all(&self, handles: &'static [Cell<Handle>], statuses: StatusOut) -> Result<()> {
        let mut statuses = Statuses::for_all(statuses, handles.len(), self)?;
        for (completion, &(place, request)) in self.engine.wait_all(&self.ids)?.iter().zip(&self.places) {
            statuses.write(place, request.conclude(&handles[place], completion.result()));
        }
        statuses.finish()
    }

    /// Reports those that are done within the time.
    fn some(
        &self,
        timeout: Option<Duration>,
        handles: Option<&'static [Cell<Handle>]>,
        (done_count, places, statuses): (Out<i32>, ListOut<i32>, StatusOut),
    ) -> Result<()> {
        let mut done = self.engine.wait_some(&self.ids, timeout)?;
        done.sort_unstable();
        let (places, mut statuses) = (places.first(done.len())?, Statuses::new(statuses, done.len())?);
        answer(done_count, self.ids.is_empty() || !done.is_empty())?;
        done_count.set(if self.ids.is_empty() { UNDEFINED } else { done.len() as i32 });
        for (number, index) in done.into_iter().enumerate() {
            let (place, ended) = self.collect(index, handles)?;
            places[number].set(place as i32);
            statuses.write(number, ended);
        }
        statuses.finish()
    }

    /// Reports the one that has ended first, if one does within the time.
    fn any(
        &self,
        timeout: Option<Duration>,
        handles: Option<&'static [Cell<Handle>]>,
        (place, flag, status): (Out<i32>, &Cell<i32>, StatusOut),
    ) -> Result<()> {
        let first = self.engine.wait_some(&self.ids, timeout)?.first().copied();
        answer(flag, self.ids.is_empty() || first.is_some())?;
        place.set(UNDEFINED);
        let Some(index) = first else {
            return if self.ids.is_empty() { status.write_empty() } else { Ok(()) };
        };
        let (own, ended) = self.collect(index, handles)?;
        place.set(own as i32);
        ended.report(status)
    }
}

impl Statuses {
    fn new(statuses: StatusOut, len: usize) -> Result<Statuses> {
        Ok(Statuses { all: statuses.first(len)?, errors: Vec::new() })
    }

    /// With one for each request of a list, which is empty for one that is not active.
    fn for_all(statuses: StatusOut, len: usize, active: &Active) -> Result<Statuses> {
        let statuses = Statuses::new(statuses, len)?;
        for status in statuses.all.iter().filter(|_| active.ids.len() < len) {
            status.set(Status { error: SUCCESS, ..status.get() });
            Outcome::EMPTY.write(status);
        }
        Ok(statuses)
    }

    #[inline(always)]
    fn write(&mut self, place: usize, Ended { outcome, error }: Ended) {
        self.all.get(place).into_iter().for_each(|status| outcome.write(status));
        if let Some(error) = error {
            self.errors.push((place, error));
        }
    }

    fn finish(self) -> Result<()> {
        let Some((_, first)) = self.errors.first() else { return Ok(()) };
        let set = |status: &Cell<Status>, error| status.set(Status { error, ..status.get() });
        self.all.iter().for_each(|status| set(status, SUCCESS));
        for (place, error) in &self.errors {
            self.all.get(*place).into_iter().for_each(|status| set(status, error.to_code("a request")));
        }
        Err(first.clone().in_status())
    }
}

/// Gives the result of a test. A program that is told to wait again and again may have the core of the rank that it waits for.
pub(crate) fn answer(flag: &Cell<i32>, is_ready: bool) -> Result<()> {
    flag.set(is_ready.into());
    if !is_ready {
        FAILED_TESTS.set((FAILED_TESTS.get() + 1) % TESTS_PER_YIELD);
        if FAILED_TESTS.get() == 0 {
            Job::get()?.requests().yield_if_crowded();
        }
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn wait(handle: Out<Handle>, status: StatusOut) -> Result<()> {
    let Some((request, id)) = Request::active(handle.get())? else { return status.write_empty() };
    request.conclude(handle, Job::get()?.requests().wait(id)?.result()).report(status)
}

pub(crate) fn test(handle: Out<Handle>, flag: Out<i32>, status: StatusOut) -> Result<()> {
    let Some((request, id)) = Request::active(handle.get())? else {
        return answer(flag, true).and(status.write_empty());
    };
    let completion = Job::get()?.requests().test(id)?;
    answer(flag, completion.is_some())?;
    completion.map_or(Ok(()), |completion| request.conclude(handle, completion.result()).report(status))
}

pub(crate) fn waitall(len: i32, handles: ListOut<Handle>, statuses: StatusOut) -> Result<()> {
    let handles = handles.first(count(len)?)?;
    Active::of(handles)?.take_all(handles, statuses)
}

pub(crate) fn testall(len: i32, handles: ListOut<Handle>, flag: Out<i32>, statuses: StatusOut) -> Result<()> {
    let handles = handles.first(count(len)?)?;
    let active = Active::of(handles)?;
    let is_ready = active.are_all_done()?;
    answer(flag, is_ready)?;
    if is_ready { active.take_all(handles, statuses) } else { Ok(()) }
}

pub(crate) fn waitany(len: i32, handles: ListOut<Handle>, place: Out<i32>, status: StatusOut) -> Result<()> {
    let handles = handles.first(count(len)?)?;
    Active::of(handles)?.any(None, Some(handles), (place, &Cell::new(0), status))
}

pub(crate) fn testany(
    len: i32,
    handles: ListOut<Handle>,
    place: Out<i32>,
    flag: Out<i32>,
    status: StatusOut,
) -> Result<()> {
    let handles = handles.first(count(len)?)?;
    Active::of(handles)?.any(ONCE, Some(handles), (place, flag, status))
}

pub(crate) fn waitsome(
    len: i32,
    handles: ListOut<Handle>,
    done: Out<i32>,
    places: ListOut<i32>,
    out: StatusOut,
) -> Result<()> {
    let handles = handles.first(count(len)?)?;
    Active::of(handles)?.some(None, Some(handles), (done, places, out))
}

pub(crate) fn testsome(
    len: i32,
    handles: ListOut<Handle>,
    done: Out<i32>,
    places: ListOut<i32>,
    out: StatusOut,
) -> Result<()> {
    let handles = handles.first(count(len)?)?;
    Active::of(handles)?.some(ONCE, Some(handles), (done, places, out))
}

pub(crate) fn request_get_status(handle: Handle, flag: Out<i32>, status: StatusOut) -> Result<()> {
    let Some((request, id)) = Request::active(handle)? else {
        return answer(flag, true).and(status.write_empty());
    };
    let engine = Job::get()?.requests();
    let seen = if engine.wait_until_done(id, ONCE)? { engine.peek(id)? } else { None };
    answer(flag, seen.is_some())?;
    seen.map_or(Ok(()), |seen| request.ended(seen.result).report(status))
}

pub(crate) fn request_get_status_all(
    len: i32,
    handles: List<Handle>,
    flag: Out<i32>,
    statuses: StatusOut,
) -> Result<()> {
    let handles = handles.first(count(len)?)?;
    let active = Active::new(handles.iter().copied())?;
    let is_ready = active.are_all_done()?;
    answer(flag, is_ready)?;
    if !is_ready {
        return Ok(());
    }
    let mut statuses = Statuses::for_all(statuses, handles.len(), &active)?;
    for index in 0..active.ids.len() {
        active.collect(index, None).map(|(place, ended)| statuses.write(place, ended))?;
    }
    statuses.finish()
}

pub(crate) fn request_get_status_any(
    len: i32,
    handles: List<Handle>,
    place: Out<i32>,
    flag: Out<i32>,
    status: StatusOut,
) -> Result<()> {
    Active::new(handles.first(count(len)?)?.iter().copied())?.any(ONCE, None, (place, flag, status))
}

pub(crate) fn request_get_status_some(
    len: i32,
    handles: List<Handle>,
    done: Out<i32>,
    places: ListOut<i32>,
    statuses: StatusOut,
) -> Result<()> {
    Active::new(handles.first(count(len)?)?.iter().copied())?.some(ONCE, None, (done, places, statuses))
}
