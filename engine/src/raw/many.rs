//! Waiting for several requests that may belong to different engines.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use super::{Completion, IdError, Queue, RequestId, Requests};

type Item<'a> = (&'a Requests, RequestId);

/// [`Requests::wait_all`], for requests of whichever engines.
pub fn wait_all(items: &[(&Requests, RequestId)]) -> Result<Vec<Completion>, IdError> {
    if let Some((requests, ids)) = of_one_engine(items) {
        return requests.wait_all(&ids);
    }
    reserve(items)?;
    await_all(items.iter().copied());
    items.iter().map(|&(requests, id)| requests.wait_reserved(id)).collect()
}

/// Waits until one of these requests is done, of whichever engines, and takes none. Gives its index, or `None` if the time
/// is up or there are none.
///
/// Within one engine it chooses the request that ended first. Several engines have no common order, so it then starts
/// looking at a place that is drawn anew for each call, and no request is starved.
pub fn wait_any(
    items: &[(&Requests, RequestId)],
    timeout: Option<Duration>,
) -> Result<Option<usize>, IdError> {
    if let Some((requests, ids)) = of_one_engine(items) {
        return Ok(requests.wait_some(&ids, timeout)?.first().copied());
    }
    let (queue, start) = (Queue::new(), RandomState::new().hash_one(()) as usize % items.len().max(1));
    for index in (start..items.len()).chain(0..start) {
        queue.push(items[index].0, items[index].1, index);
    }
    Ok(queue.pop(timeout).ok().map(|(_, index)| index))
}

/// [`Requests::take_any`], for requests of whichever engines. It chooses as [`wait_any`] does.
pub fn take_any(
    items: &[(&Requests, RequestId)],
    timeout: Option<Duration>,
) -> Result<Option<(usize, Completion)>, IdError> {
    if let Some((requests, ids)) = of_one_engine(items) {
        return requests.take_any(&ids, timeout);
    }
    reserve(items)?;
    let Some(index) = wait_any(items, timeout).inspect_err(|_| release(items))? else {
        release(items);
        return Ok(None);
    };
    release(&items[..index]);
    release(&items[index + 1..]);
    let (requests, id) = items[index];
    Ok(Some((index, requests.wait_reserved(id)?)))
}

/// Waits until all of these are done, and takes none. Waiting for each in turn would leave the reducers of the other engines
/// standing.
pub(crate) fn await_all<'a>(items: impl Iterator<Item = Item<'a>>) {
    let queue = Queue::new();
    items.for_each(|(requests, id)| _ = queue.push(requests, id, ()));
    while queue.pop(None).is_ok() {}
}

/// The engine and the ids, if there are any and they all have the same engine.
fn of_one_engine<'a>(items: &[Item<'a>]) -> Option<(&'a Requests, Vec<RequestId>)> {
    let &(first, _) = items.first()?;
    let is_one = items.iter().all(|&(requests, _)| requests == first);
    is_one.then(|| (first, items.iter().map(|&(_, id)| id).collect()))
}

/// Reserves all of them, or none.
fn reserve(items: &[Item<'_>]) -> Result<(), IdError> {
    let mut numbered = items.iter().enumerate();
    numbered.try_for_each(|(count, &(requests, id))| {
        requests.reserve(id).inspect_err(|_| release(&items[..count]))
    })
}

fn release(items: &[Item<'_>]) {
    items.iter().for_each(|&(requests, id)| _ = requests.release(id));
}
