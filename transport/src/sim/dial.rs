//! Making connections, and the ways in which that fails.

use std::time::Duration;

use super::FaultSign;
use super::kernel::{Kernel, NetworkEvent, Object};

/// A dial that nobody answers fails when address resolution gives up, or else when TCP does.
const DIAL_TIMEOUTS: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(40)];

/// The pause before a lost dial is first repeated.
const DIAL_RETRANSMISSION: Duration = Duration::from_secs(1);

impl Kernel {
    pub(super) fn dial(&mut self, from: usize, to: usize, is_local: bool) -> usize {
        let socket = self.open_end(from, to, None, is_local);
        self.tally.packets += 1;
        self.schedule(self.now + self.end(socket).latency, NetworkEvent::Dial(socket, to));
        socket
    }

    /// The failure is counted as activity, so that the pause before the next dial does not look like an idle job.
    pub(super) fn fail_dial(&mut self, dialer: usize, errno: i32) {
        self.tally.packets += u64::from(!self.end(dialer).resets_on_data);
        self.fail(dialer, errno);
    }

    pub(super) fn answer(&mut self, dialer: usize, host: usize) {
        let from = self.entries[dialer].host;
        if self.end(dialer).resets_on_data {
            return;
        }
        if self.deaths[from].is_some() {
            // The threads of a dead rank must come to an end, and any other error would have them try again.
            return self.fail_dial(dialer, libc::ECONNREFUSED);
        }
        let Some(&death) = self.deaths.get(host).filter(|&&death| death != Some(FaultSign::Silent)) else {
            let limit = DIAL_TIMEOUTS[self.rng.usize(..DIAL_TIMEOUTS.len())];
            return self.schedule(self.now + limit, NetworkEvent::Deadline(dialer));
        };
        let is_local = self.end(dialer).is_local;
        let is_cut_off = !is_local && (self.is_isolated(from) || self.is_isolated(host));
        if self.chance(if is_cut_off { 50 } else { self.conditions.failed_dial_percent }) {
            return self.fail_dial(dialer, libc::EHOSTUNREACH);
        }
        if is_cut_off {
            let retry_at = self.back_off(dialer, DIAL_RETRANSMISSION);
            return self.schedule(retry_at, NetworkEvent::Dial(dialer, host));
        }
        let listener = self.entries.iter().position(|entry| {
            entry.host == host && entry.is_open && matches!(entry.object, Object::Listener(_))
        });
        let (Some(listener), None) = (listener, death) else {
            return self.fail_dial(dialer, libc::ECONNREFUSED);
        };
        let socket = self.open_end(host, from, Some(dialer), is_local);
        let end = self.end_mut(dialer);
        (end.peer, end.timeouts) = (Some(socket), 0);
        if let Object::Listener(backlog) = &mut self.entries[listener].object {
            backlog.push_back(socket);
        }
        self.tally.connections += 1;
        self.mark_changed(listener);
        self.mark_changed(dialer);
    }
}
