//! Numbers each communicator's collectives, and remembers enough of the past to answer a stalled peer.

use std::collections::VecDeque;

use super::{CallId, Fault};
use crate::{Context, Map};

/// How many faults are remembered, and as many communicators that were dropped. Without a fault's record a
/// stalled peer still gets an error, though a vaguer one.
const MEMORY: usize = 1024;

/// The collectives that this rank has begun, and those known to have failed.
#[derive(Default)]
pub struct Register {
    begun: Map<Context, u64>,
    retired: VecDeque<Context>,
    /// A peer's news may put a call here before this rank has begun it.
    faults: Map<CallId, Fault>,
    faults_by_age: VecDeque<CallId>,
}

impl Register {
    /// Names a communicator's next collective.
    pub fn begin(&mut self, context: Context) -> CallId {
        let begun = self.begun.entry(context).or_default();
        *begun += 1;
        CallId { context, number: *begun - 1 }
    }

    /// Whether this rank has made the call. It may still be running.
    pub fn has_begun(&self, call: CallId) -> bool {
        self.begun.get(&call.context).is_some_and(|&begun| call.number < begun)
    }

    /// The contexts in which collectives have begun.
    pub fn contexts(&self) -> impl Iterator<Item = Context> {
        self.begun.keys().copied()
    }

    /// Notes that no more collectives will begin in a context.
    pub fn retire(&mut self, context: Context) {
        if !self.begun.contains_key(&context) {
            return;
        }
        self.retired.push_back(context);
        if self.retired.len() > MEMORY
            && let Some(oldest) = self.retired.pop_front()
        {
            self.begun.remove(&oldest);
        }
    }

    /// Records why a call fails, unless that is known already.
    pub fn record(&mut self, call: CallId, fault: Fault) {
        if self.faults.contains_key(&call) {
            return;
        }
        self.faults.insert(call, fault);
        self.faults_by_age.push_back(call);
        if self.faults_by_age.len() > MEMORY
            && let Some(oldest) = self.faults_by_age.pop_front()
        {
            self.faults.remove(&oldest);
        }
    }

    /// Why a call fails, if it is known to.
    pub fn fault(&self, call: CallId) -> Option<Fault> {
        self.faults.get(&call).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_of_the_past_is_bounded_and_keeps_the_latest() {
        let mut register = Register::default();
        let mut end_one = |nth: u64| {
            let call = register.begin(Context(2 * nth + 1));
            register.record(call, Fault::Lost { rank: 1 });
            register.record(call, Fault::Lost { rank: 2 });
            register.retire(call.context);
            call
        };
        let calls: Vec<CallId> = (0..3 * MEMORY as u64).map(&mut end_one).collect();
        let (first, last) = (calls[0], calls[calls.len() - 1]);
        assert!(register.has_begun(last) && !register.has_begun(CallId { number: 1, ..last }));
        assert_eq!([first, last].map(|call| register.fault(call)), [None, Some(Fault::Lost { rank: 1 })]);
        assert_eq!([register.begun.len(), register.faults.len()], [MEMORY; 2]);
    }
}
