//! Waiting for several requests.

use std::time::Duration;

use crate::{Outcome, Request, raw};

/// Waits for every request, and gives their outcomes in the same order. One failure does not affect the rest.
pub fn wait_all<B>(requests: impl IntoIterator<Item = Request<B>>) -> Vec<Outcome<B>> {
    let mut requests: Vec<_> = requests.into_iter().collect();
    let Some(engine) = requests.first().map(Request::requests) else { return Vec::new() };
    let id_there =
        |request: &Request<B>| if request.requests() == engine { request.id() } else { raw::RequestId::NONE };
    match engine.wait_all(&requests.iter().map(id_there).collect::<Vec<_>>()) {
        Ok(mut completions) => {
            let mut outcomes = Vec::with_capacity(completions.len());
            let places = &mut outcomes.spare_capacity_mut()[..completions.len()];
            for (index, place) in places.iter_mut().enumerate() {
                requests[index].complete_into(&mut completions[index], place);
            }
            // SAFETY: so many have been written.
            unsafe { outcomes.set_len(completions.len()) };
            outcomes
        }
        // Some were never posted, or belong to another engine or process.
        Err(_) => {
            raw::await_all(requests.iter().map(|request| (request.requests(), request.id())));
            requests.into_iter().map(Request::wait).collect()
        }
    }
}

/// Waits for one request, removes it, and gives the index that it had. Returns `None` if there are none.
///
/// It takes the one that ended first, so none is starved. Its cost grows with the number of requests: for
/// hundreds, use a [`CompletionQueue`](crate::CompletionQueue).
pub fn wait_any<B>(requests: &mut Vec<Request<B>>) -> Option<(usize, Outcome<B>)> {
    wait_any_within(requests, None)
}

/// Like [`wait_any`], but also returns `None`, with every request still in flight, once the time is up.
pub fn wait_any_timeout<B>(requests: &mut Vec<Request<B>>, timeout: Duration) -> Option<(usize, Outcome<B>)> {
    wait_any_within(requests, Some(timeout))
}

fn wait_any_within<B>(
    requests: &mut Vec<Request<B>>,
    timeout: Option<Duration>,
) -> Option<(usize, Outcome<B>)> {
    let items: Vec<_> = requests.iter().map(|request| (request.requests(), request.id())).collect();
    let index = match raw::wait_any(&items, timeout) {
        Ok(index) => index?,
        // One that was never posted has ended. In a forked child they all have.
        Err(_) => items.iter().position(|&(_, id)| id == raw::RequestId::NONE).unwrap_or(0),
    };
    Some((index, requests.remove(index).wait()))
}
