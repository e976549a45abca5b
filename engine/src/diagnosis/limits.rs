//! Examines the process's limits on descriptors and locked memory.

use rustix::process::{Resource, getrlimit};

use super::{Diagnosis, Reading};

/// Room for the rings, listeners and pipes, and for the application's own files.
const SPARE_DESCRIPTORS: u64 = 64;

impl Diagnosis {
    pub(super) fn examine_limits(&mut self, bulk_lanes: usize, ranks: usize) {
        let unlimited = || Reading::text("unlimited");
        let descriptors = getrlimit(Resource::Nofile);
        self.note(
            "limits",
            "memlock",
            getrlimit(Resource::Memlock).current.map_or_else(unlimited, Reading::Bytes),
        );
        self.note("limits", "descriptors", descriptors.current.map_or_else(unlimited, Reading::Number));
        self.note("limits", "descriptors_hard", descriptors.maximum.map_or_else(unlimited, Reading::Number));

        // A control connection, and bulk connections in each direction.
        let needed = (1 + 2 * bulk_lanes as u64) * (ranks as u64 - 1) + SPARE_DESCRIPTORS;
        if let Some(limit) = descriptors.current.filter(|&limit| limit < needed) {
            let by_whom = match descriptors.maximum {
                Some(hard) if hard < needed => {
                    "have an administrator raise the hard limit (nofile in limits.conf, or LimitNOFILE \
                     of the service), then "
                }
                _ => "",
            };
            self.warn(
                format!(
                    "this process may open {limit} descriptors, and needs about {needed} to exchange large \
                     messages with every rank of {ranks}"
                ),
                format!("{by_whom}run `ulimit -n {needed}` before the program"),
            );
        }
    }
}
