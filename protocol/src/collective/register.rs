//! Numbers each communicator's collectives, and remembers every one that has failed.
//!
//! The memory budget does not cover this. After a loss most collectives fail alike, and a run of those is one entry.

use rangemap::RangeInclusiveMap;

use super::{CallId, Fault};
use crate::{Context, RecentMap};

/// The collectives that this rank has begun, and those known to have failed.
#[derive(Default)]
pub struct Register(RecentMap<Context, Record>);

#[derive(Default)]
struct Record {
    begun: u64,
    running: u64,
    /// No more will begin.
    is_retired: bool,
    /// By number. A peer's news may put a call here before this rank has begun it.
    faults: RangeInclusiveMap<u64, Fault>,
}

impl Register {
    /// Names a communicator's next collective, for which [`end`](Self::end) must follow.
    #[inline]
    pub fn begin(&mut self, context: Context) -> CallId {
        let record = self.0.get_or_insert_with(context, Record::default);
        record.begun += 1;
        record.running += 1;
        CallId { context, number: record.begun - 1 }
    }

    /// Notes that a collective is over on this rank. Returns whether its context has no more use.
    #[inline]
    pub fn end(&mut self, context: Context) -> bool {
        self.change(context, |record| record.running -= 1)
    }

    /// Notes that no more collectives will begin in a context. Returns whether it has no more use.
    pub fn retire(&mut self, context: Context) -> bool {
        self.change(context, |record| record.is_retired = true)
    }

    /// Whether this rank has made the call. It may still be running. Of a context that has no more use, this may
    /// know nothing.
    pub fn has_begun(&self, call: CallId) -> bool {
        self.0.get(call.context).is_some_and(|record| call.number < record.begun)
    }

    /// Records why a call fails, unless that is known already.
    pub fn record(&mut self, call: CallId, fault: Fault) {
        let faults = &mut self.0.get_or_insert_with(call.context, Record::default).faults;
        if !faults.contains_key(&call.number) {
            faults.insert(call.number..=call.number, fault);
        }
    }

    /// Why a call fails, if it is known to.
    #[inline]
    pub fn fault(&self, call: CallId) -> Option<Fault> {
        let faults = &self.0.get(call.context)?.faults;
        if faults.is_empty() { None } else { faults.get(&call.number).copied() }
    }

    #[inline]
    fn change(&mut self, context: Context, change: impl FnOnce(&mut Record)) -> bool {
        let record = self.0.get_or_insert_with(context, Record::default);
        change(record);
        let is_unused = record.is_retired && record.running == 0;
        if is_unused && record.faults.is_empty() {
            self.0.remove(context);
        }
        is_unused
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_failure_is_remembered_and_nothing_else_of_a_dropped_communicator() {
        let mut register = Register::default();
        let mut end_one = |nth: u64| {
            let call = register.begin(Context(2 * nth + 1));
            if nth.is_multiple_of(2) {
                register.record(call, Fault::Lost { rank: 1 });
                register.record(call, Fault::Lost { rank: 2 });
            }
            assert!(!register.retire(call.context) && register.end(call.context));
            call
        };
        let calls: Vec<CallId> = (0..6000).map(&mut end_one).collect();
        assert!(calls.iter().step_by(2).all(|&call| register.fault(call) == Some(Fault::Lost { rank: 1 })));
        assert_eq!(register.0.keys().count(), 3000);
    }

    #[test]
    fn a_run_of_like_failures_takes_one_entry() {
        let (mut register, context) = (Register::default(), Context(1));
        for number in (0..1000).chain([u64::MAX]) {
            register.record(CallId { context, number }, Fault::Lost { rank: 1 });
        }
        assert_eq!(register.0.get(context).unwrap().faults.len(), 2);
    }
}
