//! Making connections, and the ways in which that fails.

use std::time::Duration;

use super::Blow;
use super::kernel::{Kernel, Object, Occurrence};

/// A call that nobody answers fails when address resolution gives up, or else when TCP does.
const CALL_TIMEOUTS: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(40)];

/// The pause before a lost call is first repeated.
const CALL_RETRANSMISSION: Duration = Duration::from_secs(1);

impl Kernel {
    pub(super) fn call(&mut self, from: usize, to: usize) -> usize {
        let socket = self.open_end(from, to, None);
        self.tally.packets += 1;
        self.schedule(self.now + self.end(socket).latency, Occurrence::Call(socket, to));
        socket
    }

    /// It is tallied, so that the pause before the next call does not look like rest.
    pub(super) fn fail_call(&mut self, caller: usize, errno: i32) {
        self.tally.packets += u64::from(!self.end(caller).deaf);
        self.fail(caller, errno);
    }

    pub(super) fn answer(&mut self, caller: usize, host: usize) {
        let from = self.entries[caller].host;
        if self.end(caller).deaf {
            return;
        }
        if self.deaths[from].is_some() {
            // The threads of a dead rank must come to an end, and any other error would have them try again.
            return self.fail_call(caller, libc::ECONNREFUSED);
        }
        let Some(&death) = self.deaths.get(host).filter(|&&death| death != Some(Blow::Silent)) else {
            let limit = CALL_TIMEOUTS[self.rng.usize(..CALL_TIMEOUTS.len())];
            return self.schedule(self.now + limit, Occurrence::Deadline(caller));
        };
        let is_cut_off = self.is_isolated(from) || self.is_isolated(host);
        if self.chance(if is_cut_off { 50 } else { self.weather.failed_call_percent }) {
            return self.fail_call(caller, libc::EHOSTUNREACH);
        }
        if is_cut_off {
            let retry_at = self.back_off(caller, CALL_RETRANSMISSION);
            return self.schedule(retry_at, Occurrence::Call(caller, host));
        }
        let listener = self.entries.iter().position(|entry| {
            entry.host == host && entry.is_open && matches!(entry.object, Object::Listener(_))
        });
        let (Some(listener), None) = (listener, death) else {
            return self.fail_call(caller, libc::ECONNREFUSED);
        };
        let socket = self.open_end(host, from, Some(caller));
        let end = self.end_mut(caller);
        (end.peer, end.timeouts) = (Some(socket), 0);
        if let Object::Listener(backlog) = &mut self.entries[listener].object {
            backlog.push_back(socket);
        }
        self.tally.connections += 1;
        self.stir(listener);
        self.stir(caller);
    }
}
