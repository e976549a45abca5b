//! Examines how this rank would reach the others of its host.

use super::{Diagnosis, Reading, Settings, sysctl};
use crate::startup::neighbours::{probe_reading, probe_shared_memory};
use crate::{LaneKind, SharedMemory};

impl Diagnosis {
    pub(super) fn examine_shared_memory(&mut self, settings: &Settings) {
        let outcome = match settings.shared_memory {
            SharedMemory::Off => Err("shared_memory = off".to_owned()),
            mode => probe_shared_memory().inspect_err(|reason| self.report_refusal(mode, reason)),
        };
        let kind = if outcome.is_ok() { LaneKind::SharedMemory } else { LaneKind::Tcp };
        self.note("lanes", "same_host", Reading::text(kind));
        self.note("lanes", "other_hosts", Reading::text(LaneKind::Tcp));
        self.note(
            "lanes",
            "reason",
            Reading::text(outcome.as_ref().err().map_or("memory can be shared", String::as_str)),
        );
        if outcome.is_ok() {
            // Under Yama, a process may read only its descendants.
            let may_read = probe_reading() && sysctl("kernel.yama.ptrace_scope").unwrap_or(0) == 0;
            self.note("lanes", "process_vm_readv", Reading::Flag(may_read));
        }
    }

    fn report_refusal(&mut self, mode: SharedMemory, reason: &str) {
        let remedy =
            "allow memfd_create and Unix sockets in the sandbox, and raise `ulimit -f` to 2048 or more";
        if mode == SharedMemory::On {
            self.fail(format!("shared_memory is on, but {reason}"), format!("set it to auto, or {remedy}"));
        } else {
            self.warn(
                format!("the ranks of this host will use TCP, which is much slower, since {reason}"),
                remedy,
            );
        }
    }
}
