//! Where the progress threads of real processes run.

use std::path::PathBuf;
use std::{fs, process};

use ringway::{Config, Engine};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::json;

use crate::doctor::{assert_problem, deny, doctor};
use crate::harness::{self, Job, scratch};

/// The lowest and the highest CPU that the tests may use, if they differ.
fn two_cpus() -> Option<(usize, usize)> {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    cpus.next().zip(cpus.next_back())
}

fn allowed_cpus(task: impl Into<PathBuf>) -> String {
    let status = fs::read_to_string(task.into().join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().to_owned()
}

/// Starts an engine with one progress thread, and gives the CPUs that the kernel lets that thread use.
fn progress_cpus(cores: &str) -> String {
    let before = allowed_cpus("/proc/thread-self");
    let engine = Engine::start(Config::from_env().unwrap().cores(cores)).unwrap();
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let is_progress =
        |task: &PathBuf| fs::read_to_string(task.join("comm")).is_ok_and(|name| name.trim() == "ringway-0");
    let cpus: Vec<String> = tasks.filter(is_progress).map(allowed_cpus).collect();
    engine.close().unwrap();
    assert_eq!(allowed_cpus("/proc/thread-self"), before, "the application's thread was moved");
    cpus.last().expect("a progress thread").clone()
}

fn bind_to(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).unwrap();
}

/// A cpuset beneath this process's own, removed on drop.
struct Cpuset(PathBuf);

impl Cpuset {
    fn of_one_cpu(cpu: usize) -> Option<Self> {
        let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
        let parent = match groups.lines().find_map(|line| line.split_once(":cpuset:")) {
            Some((_, version_1)) => format!("/sys/fs/cgroup/cpuset{version_1}"),
            None => format!("/sys/fs/cgroup{}", groups.lines().find_map(|line| line.strip_prefix("0::"))?),
        };
        let parent = PathBuf::from(parent);
        // The ranks run this too, and find the same name.
        let cpuset = Self(parent.join(format!("ringway-test{}", scratch().file_name()?.display())));
        fs::create_dir_all(&cpuset.0).ok()?;
        fs::write(cpuset.0.join("cpuset.mems"), fs::read(parent.join("cpuset.mems")).unwrap_or_default())
            .ok()?;
        fs::write(cpuset.0.join("cpuset.cpus"), cpu.to_string()).ok()?;
        Some(cpuset)
    }

    fn enter(&self) {
        fs::write(self.0.join("cgroup.procs"), process::id().to_string()).unwrap();
    }
}

impl Drop for Cpuset {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
fn auto_stays_inside_the_cpuset_and_a_cpu_outside_it_is_an_error() {
    let Some((inside, outside)) = two_cpus() else { return harness::skip("it needs two CPUs") };
    let Some(cpuset) = Cpuset::of_one_cpu(inside) else { return harness::skip("it needs to make a cpuset") };
    Job::new(1).run_processes(|_| {
        cpuset.enter();
        assert_eq!(progress_cpus("auto"), inside.to_string());
        let allowed = format!("this process may only use CPU {inside}");
        let error = Engine::start(Config::default().cores(outside.to_string())).err().unwrap().to_string();
        assert!(error.contains(&format!("cores = \"{outside}\"")) && error.contains(&allowed), "{error}");
        assert_problem(&doctor(&[("RINGWAY_CORES", &outside.to_string())]), "error", "cores", &allowed);
    });
}

#[test]
fn a_bound_rank_shares_its_cpu_unless_it_names_another() {
    let Some((own, other)) = two_cpus() else { return harness::skip("it needs two CPUs") };
    for (cores, expected) in [("auto".to_owned(), own), (other.to_string(), other)] {
        Job::new(1).run_processes(|_| {
            bind_to(own);
            assert_eq!(progress_cpus(&cores), expected.to_string());
            assert_eq!(doctor(&[("RINGWAY_CORES", &cores)])["placement"]["pinned_cpus"], json!([expected]));
        });
    }
}

#[test]
fn none_leaves_the_thread_to_the_scheduler() {
    Job::new(1).run_processes(|_| assert_eq!(progress_cpus("none"), allowed_cpus("/proc/thread-self")));
}

#[test]
fn where_pinning_is_forbidden_auto_does_without_and_a_list_is_an_error() {
    Job::new(1).run_processes(|_| {
        deny(libc::SYS_sched_setaffinity);
        assert_eq!(progress_cpus("auto"), allowed_cpus("/proc/thread-self"));
        assert_problem(&doctor(&[("RINGWAY_CORES", "0")]), "error", "cores", "Operation not permitted");
    });
}

#[test]
fn unbound_ranks_take_different_cpus() {
    if two_cpus().is_none() {
        return harness::skip("it needs two CPUs");
    }
    let printed = Job::new(2).run_processes(|_| println!("{}", progress_cpus("auto")));
    let cpu = |rank: usize| printed[rank].lines().last().unwrap().parse::<usize>().unwrap();
    assert_ne!(cpu(0), cpu(1));
}

#[test]
fn each_local_rank_follows_its_own_list() {
    let Some((low, high)) = two_cpus() else { return harness::skip("it needs two CPUs") };
    Job::new(2).run_processes(|rank| {
        assert_eq!(progress_cpus(&format!("{high};{low}")), [high, low][rank].to_string());
    });
}

#[test]
fn compute_cores_pins_the_starting_thread_and_the_progress_thread_keeps_off_it() {
    let Some((low, high)) = two_cpus() else { return harness::skip("it needs two CPUs") };
    Job::new(1).run_processes(|_| {
        // The second engine must not take the first one's pinning for all the CPUs that the rank has.
        for cpu in [high, low] {
            let file = scratch().join("ringway.toml");
            fs::write(&file, format!("compute_cores = [{cpu}]\n")).unwrap();
            let engine = Engine::start(Config::from_file(file).unwrap()).unwrap();
            assert_eq!(allowed_cpus("/proc/thread-self"), cpu.to_string());
            assert!(matches!(engine.stats().pinned_cpus[..], [other] if other != cpu));
            engine.close().unwrap();
        }
        let report = doctor(&[("RINGWAY_COMPUTE_CORES", &high.to_string())]);
        assert_eq!(report["placement"]["compute_cpus"], json!([high]));
        let error = Engine::start(Config::default().compute_cores("1023")).unwrap_err().to_string();
        assert!(error.contains("compute_cores = \"1023\"") && error.contains("may only use"), "{error}");
    });
}

#[test]
fn more_threads_than_cpus_are_pointed_out() {
    let cpu = rustix::thread::sched_getcpu().to_string();
    let report = doctor(&[("RINGWAY_CORES", &cpu), ("RINGWAY_PROGRESS_THREADS", "2")]);
    assert_problem(&report, "warning", "2 progress threads", "progress_threads to 1");
}

#[cfg(feature = "hwloc")]
#[test]
fn hwloc_places_by_node_and_cache_on_a_synthetic_machine() {
    let Some((low, high)) = two_cpus() else { return harness::skip("it needs two CPUs") };
    let machine = format!("pack:2 [numa] l3:1 core:1 pu:1(indexes={low},{high})");
    let report = |cores| doctor(&[("HWLOC_SYNTHETIC", &machine), ("RINGWAY_CORES", cores)]);
    for (cores, cpu, node) in [("numa:0", low, 0), ("numa:1", high, 1), ("l3:1", high, 1)] {
        let placement = &report(cores)["placement"];
        assert_eq!((&placement["pinned_cpus"], &placement["buffer_nodes"]), (&json!([cpu]), &json!([node])));
    }
    assert_problem(&report("numa:2"), "error", "numa:2", "NUMA nodes are 0-1");
    assert_problem(&report("nic:eth0"), "error", "nic:eth0", "no network cards");
}

#[cfg(feature = "hwloc")]
#[test]
fn hwloc_puts_the_engines_buffers_on_the_chosen_node() {
    Job::new(1).set("cores", "numa:0").run_processes(|_| {
        let engine = Engine::start(Config::from_env().unwrap()).unwrap();
        let buffer = engine.buffer(1 << 20).unwrap();
        // This thread has no policy of its own, so one that shows here is the mapping's.
        let maps = fs::read_to_string("/proc/thread-self/numa_maps").unwrap();
        let start = |line: &str| usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
        let mapping = maps.lines().rfind(|line| start(line) <= buffer.as_ptr().addr()).unwrap();
        assert!(mapping.contains(" prefer:0"), "{mapping}");
    });
}
