//! Examines the kernel's features, and the backend and ways of sending that follow from them.

use std::io;

use ringway_transport::placement::Affinity;
use ringway_transport::{Pool, RingFeatures, Uring, Way, probe_lending};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Diagnosis, Reading, Settings, format_size, sysctl};
use crate::config::{Backend, ZeroCopy};

/// The usual limit, which is enough for zero-copy sends to follow each other without a pause.
const AMPLE_MEMLOCK_BYTES: u64 = 8 << 20;

const RAISE_MEMLOCK: &str = "raise it with `ulimit -l 8192` or more (memlock in limits.conf, LimitMEMLOCK of \
                             the service, or --ulimit memlock of the container)";

impl Diagnosis {
    pub(super) fn examine_backend(&mut self, settings: &Settings) {
        let ring = Uring::new(RingFeatures::ALL, Pool::new(Affinity::default())).map(|ring| ring.features());
        let lending = probe_lending();
        let features = ring.as_ref().ok();
        self.note("kernel", "release", Reading::text(rustix::system::uname().release().to_string_lossy()));
        let flags = [
            ("io_uring", ring.is_ok()),
            ("deferred_task_work", features.is_some_and(|ring| ring.deferred_task_work)),
            ("zero_copy_send", features.is_some_and(|ring| ring.zero_copy_send)),
            ("registered_buffers", features.is_some_and(|ring| ring.registered_buffers)),
            ("no_iowait", features.is_some_and(|ring| ring.no_iowait)),
            ("page_lending", lending.is_ok()),
        ];
        flags.into_iter().for_each(|(name, flag)| self.note("kernel", name, Reading::Flag(flag)));
        let ring = self.choose_backend(settings, ring);
        self.examine_zero_copy(settings, ring, lending);
    }

    /// Gives the ring's features if a ring would be used.
    fn choose_backend(
        &mut self,
        settings: &Settings,
        ring: io::Result<RingFeatures>,
    ) -> Option<RingFeatures> {
        let (name, reason) = match (settings.backend, &ring) {
            (Backend::Epoll, _) => ("epoll", "backend = epoll".to_owned()),
            (Backend::Uring, Ok(_)) => ("uring", "backend = uring".to_owned()),
            (Backend::Auto, Ok(_)) => ("uring", "io_uring is available".to_owned()),
            (Backend::Uring, Err(error)) => {
                let what = settings.refuse("backend", format!("io_uring is unavailable: {error}"));
                self.fail(what, format!("set backend to auto, or {}", how_to_get_a_ring(error)));
                ("none", format!("io_uring is unavailable: {error}"))
            }
            (Backend::Auto, Err(error)) => {
                self.warn(
                    format!("io_uring is unavailable, so epoll is used: {error}"),
                    how_to_get_a_ring(error),
                );
                ("epoll", format!("io_uring is unavailable: {error}"))
            }
        };
        self.note("backend", "name", Reading::text(name));
        self.note("backend", "reason", Reading::Text(reason));
        ring.ok().filter(|_| settings.backend != Backend::Epoll)
    }

    fn examine_zero_copy(
        &mut self,
        settings: &Settings,
        ring: Option<RingFeatures>,
        lending: io::Result<()>,
    ) {
        let has_send = ring.is_some_and(|ring| ring.zero_copy_send);
        let [same_host, other_hosts] =
            [true, false].map(|same_host| match settings.way_policy().first_way(has_send, same_host) {
                Way::ZeroCopy | Way::Registered => "zero-copy send",
                Way::Lent if lending.is_ok() => "lent pages",
                Way::Lent | Way::Copied => "copying",
            });
        self.note("zero_copy", "same_host", Reading::text(same_host));
        self.note("zero_copy", "other_hosts", Reading::text(other_hosts));
        if settings.zero_copy == ZeroCopy::Never {
            return;
        }
        if let Err(error) = lending {
            self.warn(
                format!("pages cannot be lent, so large messages within this host are copied: {error}"),
                "allow vmsplice and splice in the sandbox, and check the sysctls fs.pipe-max-size (1048576) \
                 and fs.pipe-user-pages-soft",
            );
        }
        if !has_send && settings.zero_copy == ZeroCopy::Always {
            self.warn(
                format!(
                    "zero_copy = always, but the ring's zero-copy send is missing, so {other_hosts} will do"
                ),
                "use the uring backend on Linux 6.2 or later, or set zero_copy to auto",
            );
        }
        if has_send && let Some(limit) = binding_memlock().filter(|&limit| limit < AMPLE_MEMLOCK_BYTES) {
            self.warn(
                format!(
                    "memlock is {}, shared by all this user's processes; zero-copy sends that do not fit \
                     in it go by a slower way",
                    format_size(limit)
                ),
                RAISE_MEMLOCK,
            );
        }
    }
}

fn how_to_get_a_ring(error: &io::Error) -> String {
    let remedy = match (Errno::from_io_error(error), sysctl("kernel.io_uring_disabled")) {
        (Some(Errno::NOMEM), _) => {
            return format!("check memlock, which rings count against: {RAISE_MEMLOCK}");
        }
        (Some(Errno::MFILE), _) => "raise `ulimit -n`",
        (Some(Errno::PERM), Some(1)) => "join the group that the sysctl kernel.io_uring_group names",
        (Some(Errno::PERM), Some(2)) => "have an administrator run `sysctl kernel.io_uring_disabled=0`",
        (Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS), _) => {
            "allow io_uring_setup, io_uring_enter and io_uring_register in the container's seccomp profile \
             or the security policy, on a kernel built with io_uring"
        }
        _ => "use Linux 5.11 or later",
    };
    remedy.to_owned()
}

/// The limit on locked memory, unless there is none or the process is exempt.
fn binding_memlock() -> Option<u64> {
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}
