//! Examines this process's place in its job, and its threads' places on the machine.

use std::os::unix::fs::MetadataExt;

use ringway_transport::placement::{Affinity, Machine};

use super::{Diagnosis, Origin, Reading, Settings};
use crate::parallelism::Parallelism;
use crate::placement;
use crate::startup::survey::{self, Launch};

impl Diagnosis {
    pub(super) fn examine_launcher(&mut self, settings: &Settings) -> Option<Launch> {
        self.examine_secret_file();
        let remedy =
            "correct or unset that variable, or start the program with a launcher such as `ringway run`";
        let launch = survey::launch(settings).map_err(|error| self.fail(error, remedy)).ok()?;
        self.note("launcher", "name", Reading::text(launch.launcher));
        self.note("launcher", "rank", Reading::number(launch.rank));
        self.note("launcher", "size", Reading::number(launch.size));
        if let Some((rank, size)) = launch.local {
            self.note("launcher", "local_rank", Reading::number(rank));
            self.note("launcher", "local_size", Reading::number(size));
        }
        self.note("launcher", "exchange", Reading::text(&launch.exchange));
        match survey::try_out(settings) {
            Ok(rest) => self.note("launcher", "not_tried", Reading::text(rest)),
            // The network's section reports a wrong `interface`.
            Err(_) if survey::interfaces(settings).is_err() => {}
            Err(error) => self.fail(error, "start-up would fail with this message: mend what it names"),
        }
        Some(launch)
    }

    /// `local` is the local rank and size, where they are known before the ranks have met.
    pub(super) fn examine_placement(
        &mut self,
        settings: &Settings,
        local: Option<(usize, usize)>,
    ) -> Parallelism {
        if let Ok(machine) = Machine::detect() {
            self.note("placement", "allocation", Reading::text(&machine.allocation));
            self.note("placement", "cpuset", Reading::text(&machine.limit));
        }
        self.note("placement", "hwloc", Reading::Flag(cfg!(feature = "hwloc")));
        let rank = settings.local_rank.or(local.map(|(rank, _)| rank)).unwrap_or(0);
        let size = settings.local_size.or(local.map(|(_, size)| size)).unwrap_or(0).max(rank + 1);
        self.note("placement", "planned_for", Reading::Text(format!("local rank {rank} of {size}")));
        let chosen = Parallelism::choose(
            settings,
            survey::cards(settings),
            placement::cpu_share(settings, rank, size),
        );
        match placement::plan(settings, rank, size, chosen.progress_threads) {
            Ok(plan) => {
                self.examine_affinities(&plan.progress);
                let cpus = plan.compute.iter().flat_map(|compute| compute.cpus().iter());
                self.note("placement", "compute_cpus", Reading::List(cpus.map(Reading::number).collect()));
            }
            Err(error) => self.refuse(error),
        }
        self.note("placement", "progress_threads", Reading::number(chosen.progress_threads));
        self.note("placement", "bulk_lanes", Reading::number(chosen.bulk_lanes));
        self.note("placement", "callers_help", Reading::Flag(chosen.callers_help));
        self.note("placement", "lanes_reason", Reading::text(&chosen.reason));
        chosen
    }

    fn examine_affinities(&mut self, affinities: &[Affinity]) {
        let mut cpus: Vec<usize> = affinities.iter().filter_map(|affinity| affinity.cpu).collect();
        let nodes = affinities.iter().filter_map(|affinity| affinity.numa_node).map(Reading::number);
        self.note(
            "placement",
            "pinned_cpus",
            Reading::List(cpus.iter().copied().map(Reading::number).collect()),
        );
        self.note("placement", "buffer_nodes", Reading::List(nodes.collect()));
        let threads = cpus.len();
        cpus.sort_unstable();
        cpus.dedup();
        if cpus.len() < threads {
            self.warn(
                format!("{threads} progress threads would take turns on fewer CPUs"),
                format!("set progress_threads to {}, or give the rank more CPUs", cpus.len()),
            );
        }
    }

    fn examine_secret_file(&mut self) {
        let origin = self.settings.iter().find(|setting| setting.name == "secret").map(|s| s.origin.clone());
        if let Some(origin @ Origin::File { path, .. }) = &origin
            && std::fs::metadata(path).is_ok_and(|file| file.mode() & 0o004 != 0)
        {
            self.warn(format!("every user may read the secret at {origin}"), "`chmod 600` that file");
        }
    }
}
