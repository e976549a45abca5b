//! Waiting for several requests.

use std::task::Waker;
use std::time::{Duration, Instant};

use crate::{Outcome, Request};

/// Waits for every request, and gives their outcomes in the same order. One failure does not affect the rest.
pub fn wait_all<B>(requests: impl IntoIterator<Item = Request<B>>) -> Vec<Outcome<B>> {
    // Later ones tend to end later, so by waiting backwards the caller is woken once and not for each.
    let await_done =
        |request: &Request<B>| _ = request.live().map(|(core, id)| core.block_on_request(id, None));
    let mut requests: Vec<_> = requests.into_iter().collect();
    requests.last().into_iter().for_each(await_done);
    Request::collect_successes(&mut requests);
    requests.iter().rev().for_each(await_done);
    requests.into_iter().map(Request::wait).collect()
}

/// Waits for one request, removes it, and gives the index that it had. Returns `None` if there are none.
///
/// It takes the one that ended first, so none is starved. Its cost grows with the number of requests: for
/// hundreds, use a [`CompletionQueue`](crate::CompletionQueue).
pub fn wait_any<B>(requests: &mut Vec<Request<B>>) -> Option<(usize, Outcome<B>)> {
    wait_any_until(requests, None)
}

/// Like [`wait_any`], but also returns `None`, with every request still in flight, once the time is up.
pub fn wait_any_timeout<B>(requests: &mut Vec<Request<B>>, timeout: Duration) -> Option<(usize, Outcome<B>)> {
    wait_any_until(requests, super::deadline_after(timeout))
}

fn wait_any_until<B>(
    requests: &mut Vec<Request<B>>,
    deadline: Option<Instant>,
) -> Option<(usize, Outcome<B>)> {
    let earliest = |waker: Option<&Waker>| {
        let done =
            requests.iter().enumerate().filter_map(|(index, request)| Some((request.watch(waker)?, index)));
        done.min().map(|(_, index)| index)
    };
    let index = match requests.first()?.live() {
        Some((core, _)) => core.block_on(deadline, earliest)?,
        None => 0,
    };
    Some((index, requests.remove(index).wait()))
}
