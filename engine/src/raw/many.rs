//! Taking several requests that may belong to different engines.

use std::time::Duration;

use super::{Completion, IdError, RequestId, Requests, wait_any};

type Item<'a> = (&'a Requests, RequestId);

/// [`Requests::wait_all`], for requests of whichever engines.
pub fn wait_all(items: &[(&Requests, RequestId)]) -> Result<Vec<Completion>, IdError> {
    if let Some((requests, ids)) = of_one_engine(items) {
        return requests.wait_all(&ids);
    }
    reserve(items)?;
    items.iter().map(|&(requests, id)| requests.wait_reserved(id)).collect()
}

/// [`Requests::take_any`], for requests of whichever engines. Of those that are done before the call and belong to
/// different engines, it takes the first in the list.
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

/// The engine and the ids, if there are any and they all have the same engine.
pub(super) fn of_one_engine<'a>(items: &[Item<'a>]) -> Option<(&'a Requests, Vec<RequestId>)> {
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
