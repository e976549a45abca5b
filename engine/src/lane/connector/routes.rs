//! The order in which one dial tries its routes, and what their failures amount to.
//!
//! A route that fails is tried again after a pause, since the network may be back by then. A route that is refused
//! is not: a host that answers, and has no such rank at that port, will not have one later.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::time::Duration;

use ringway_transport::Route;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct RoutePlan {
    /// The routes of this round that have not been tried, best first.
    untried: VecDeque<Route>,
    /// Those that wait for the next round.
    failed: Vec<Route>,
    pause: Duration,
    /// The route that is surest to lead to the peer's host. Any other may lead to a stranger or a firewall.
    surest: Route,
    refused: Vec<Route>,
    /// The latest trouble on each route.
    troubles: BTreeMap<Route, Option<String>>,
}

impl RoutePlan {
    /// There must be at least one route.
    pub(super) fn new(routes: Vec<Route>, has_worked: impl Fn(&Route) -> bool) -> RoutePlan {
        RoutePlan {
            // A rank that runs may still have no listener for shared lanes.
            surest: *routes
                .iter()
                .min_by_key(|route| (route.is_shared, !has_worked(route)))
                .expect("there is one"),
            troubles: routes.iter().map(|&route| (route, None)).collect(),
            untried: routes.into(),
            failed: Vec::new(),
            pause: FIRST_PAUSE,
            refused: Vec::new(),
        }
    }

    pub(super) fn has_untried(&self) -> bool {
        !self.untried.is_empty()
    }

    /// The next route of this round, or else the first of the next.
    pub(super) fn next_route(&mut self) -> Option<Route> {
        if self.untried.is_empty() && !self.failed.is_empty() {
            self.untried = std::mem::take(&mut self.failed).into();
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
        self.untried.pop_front()
    }

    /// How long to wait before the next round, if any route is left for one.
    pub(super) fn pause(&self) -> Option<Duration> {
        (!self.failed.is_empty()).then_some(self.pause)
    }

    /// Takes back a route whose attempt ended through no fault of its own.
    pub(super) fn put_back(&mut self, route: Route) {
        self.untried.push_front(route);
    }

    pub(super) fn handle_failed(&mut self, route: Route, why: &dyn Display) {
        self.give_up(route, why);
        self.failed.push(route);
    }

    pub(super) fn handle_refused(&mut self, route: Route, why: &dyn Display) {
        self.give_up(route, why);
        self.refused.push(route);
    }

    /// Only notes why a route has not worked, so it is not tried again.
    pub(super) fn give_up(&mut self, route: Route, why: &dyn Display) {
        self.troubles.insert(route, Some(why.to_string()));
    }

    /// Whether the surest route was refused, so that the peer has very likely exited.
    pub(super) fn is_refused(&self) -> bool {
        self.refused.contains(&self.surest)
    }

    /// Whether any route was, so that it may have.
    pub(super) fn has_refusal(&self) -> bool {
        // A rank that lives may have given up sharing memory.
        self.is_refused() || self.refused.iter().any(|route| !route.is_shared)
    }

    /// Each address, with what became of it.
    pub(super) fn describe(&self) -> String {
        let describe = |(route, trouble): (&Route, &Option<String>)| {
            let address = if route.is_shared { "shared memory".to_owned() } else { route.remote.to_string() };
            format!("{address}: {}", trouble.as_deref().unwrap_or("no answer"))
        };
        self.troubles.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}
