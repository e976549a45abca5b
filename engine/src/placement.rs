//! Turns the settings `cores` and `compute_cores` into a place for each thread.

mod compute;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

#[cfg(feature = "hwloc")]
use ringway_transport::placement::Topology;
use ringway_transport::placement::{Affinity, CpuList, Machine, Share};
use ringway_transport::shielded;

pub(crate) use self::compute::ComputeCpus;
#[cfg(feature = "hwloc")]
use crate::config::Part;
use crate::config::{ConfigError, Cores, Place, Settings};
use crate::parallelism::CpuShare;

/// Where one rank's threads run.
#[derive(Debug, PartialEq)]
pub(crate) struct Plan {
    pub(crate) progress: Vec<Affinity>,
    /// `None` leaves the application's thread alone.
    pub(crate) compute: Option<ComputeCpus>,
}

/// A part of the machine that the ranks which name it divide among themselves.
struct Region {
    /// Its limit is that part, and its allocation is what this rank may take of it.
    machine: Machine,
    /// The NUMA node of each CPU, if memory is to follow the threads.
    nodes: BTreeMap<usize, usize>,
}

/// The CPUs of the rank that is `local_rank` of `local_size` on this machine. Progress threads sleep unless data is moving, so
/// they may have half of them, or all those that `cores` lists.
pub(crate) fn cpu_share(settings: &Settings, local_rank: usize, local_size: usize) -> CpuShare {
    Machine::detect().map_or(CpuShare { for_threads: 0, has_one_for_caller: false }, |machine| {
        share_of(&machine, &settings.cores, Share { process: local_rank, processes: local_size, threads: 1 })
    })
}

/// The places of that rank's application thread, and of its progress threads.
pub(crate) fn plan(
    settings: &Settings,
    local_rank: usize,
    local_size: usize,
    threads: usize,
) -> Result<Plan, ConfigError> {
    let share = Share { process: local_rank, processes: local_size, threads };
    let place_of =
        |name, cores| own_place(cores, share).map(|own| own.0).map_err(|why| settings.refuse(name, why));
    let places = [
        ("cores", place_of("cores", &settings.cores)?),
        ("compute_cores", place_of("compute_cores", &settings.compute_cores)?),
    ];
    let unpinned = Plan { progress: vec![Affinity::default(); threads], compute: None };
    if places.iter().all(|(_, place)| **place == Place::Unpinned) {
        return Ok(unpinned);
    }
    let error = match Machine::detect() {
        Ok(machine) => return plan_on(&machine, settings, share),
        Err(error) => error,
    };
    if let Some((name, _)) = places.iter().find(|(_, place)| !matches!(place, Place::Auto | Place::Unpinned))
    {
        return Err(settings.refuse(name, format!("cannot pin threads here: {error}; use none")));
    }
    shielded(|| tracing::warn!(%error, "cannot pin threads here; they stay unpinned"));
    Ok(unpinned)
}

fn plan_on(machine: &Machine, settings: &Settings, share: Share) -> Result<Plan, ConfigError> {
    let compute_beside = |progress: &[Affinity]| {
        ComputeCpus::choose(machine, &settings.compute_cores, share, progress)
            .map_err(|why| settings.refuse("compute_cores", why))
    };
    let refuse = |why| settings.refuse("cores", why);
    let (place, own_share) = own_place(&settings.cores, share).map_err(refuse)?;
    let taken = compute::listed(&settings.compute_cores, share.processes);
    let progress = if *place != Place::Auto || taken.is_empty() {
        affinities(machine, place, own_share)
    } else if !machine.allocation.difference(&taken).is_empty() {
        affinities(&narrowed(machine, &machine.limit.difference(&taken)), place, own_share)
    } else {
        // Some rank has to share its CPUs with these threads, and it is this one that gains from their work.
        let own = compute_beside(&[])?.map_or(machine.allocation.clone(), |compute| compute.cpus().clone());
        affinities(&narrowed(machine, &own), place, Share { process: 0, processes: 1, ..share })
    };
    let progress = progress.map_err(refuse)?;
    Ok(Plan { compute: compute_beside(&progress)?, progress })
}

/// The machine as if it had only these CPUs. A rank that is bound to none of them may take any.
fn narrowed(machine: &Machine, limit: &CpuList) -> Machine {
    let allocated = limit.intersection(&machine.allocation);
    let allocation = if allocated.is_empty() { limit.clone() } else { allocated };
    Machine { allocation, limit: limit.clone(), ..machine.clone() }
}

fn share_of(machine: &Machine, cores: &Cores, share: Share) -> CpuShare {
    let own = machine.allocation.len().min(machine.limit.len() / share.processes);
    match own_place(cores, share) {
        Ok((Place::Cpus(ranges), share)) => {
            let listed = || ranges.iter().cloned().flatten();
            let is_unlisted = |cpu| !ranges.iter().any(|range| range.contains(&cpu));
            CpuShare {
                for_threads: listed().count() / share.processes,
                has_one_for_caller: own > 0 && machine.allocation.iter().any(is_unlisted),
            }
        }
        _ => CpuShare { for_threads: own / 2, has_one_for_caller: own > 1 },
    }
}

/// This rank's place, and its share of it: ranks that name the same place divide it.
fn own_place(cores: &Cores, share: Share) -> Result<(&Place, Share), String> {
    let places = match cores {
        Cores::Shared(place) => return Ok((place, share)),
        Cores::PerLocalRank(places) => places,
    };
    let ranks = share.processes.max(share.process + 1);
    let Some(places) = places.get(..ranks) else {
        return Err(format!("this machine runs {ranks} ranks, but there are lists for {}", places.len()));
    };
    let own = &places[share.process];
    if *own == Place::Auto {
        return Ok((own, share));
    }
    let count = |places: &[Place]| places.iter().filter(|place| *place == own).count();
    Ok((own, Share { process: count(&places[..share.process]), processes: count(places), ..share }))
}

fn affinities(machine: &Machine, place: &Place, share: Share) -> Result<Vec<Affinity>, String> {
    let on_cpu = |cpu| Affinity { cpu: Some(cpu), numa_node: None };
    match place {
        Place::Unpinned => Ok(vec![Affinity::default(); share.threads]),
        Place::Cpus(ranges) => Ok(deal(machine, ranges, share)?.into_iter().map(on_cpu).collect()),
        Place::Auto | Place::Near(_) => Ok(Region::of(machine, place)?.affinities(share)),
    }
}

/// Deals listed CPUs out in the order written. They may lie outside the launcher's binding, which is
/// how a bound rank gets a core of its own for progress, but not outside the cpuset.
fn deal(machine: &Machine, ranges: &[RangeInclusive<usize>], share: Share) -> Result<Vec<usize>, String> {
    let listed = ranges.iter().cloned().flatten();
    let first = share.process * share.threads % listed.clone().count();
    let own: Vec<usize> = listed.cycle().skip(first).take(share.threads).collect();
    // Only this rank's CPUs are checked: Slurm can give each rank a cpuset of its own.
    if own.iter().all(|&cpu| machine.limit.contains(cpu)) {
        return Ok(own);
    }
    Err(only_allowed(machine))
}

impl Region {
    /// The part that `place` names, or else the whole machine.
    fn of(machine: &Machine, place: &Place) -> Result<Self, String> {
        match place {
            #[cfg(feature = "hwloc")]
            Place::Near(part) => {
                let topology =
                    Topology::load(matches!(part, Part::Nic(_))).map_err(|error| error.to_string())?;
                Self::near(machine, &topology, part)
            }
            #[cfg(not(feature = "hwloc"))]
            Place::Near(_) => {
                Err("this build has no hwloc; list the CPUs, or rebuild with --features hwloc".to_owned())
            }
            _ => Ok(Self { machine: machine.clone(), nodes: BTreeMap::new() }),
        }
    }

    #[cfg(feature = "hwloc")]
    fn near(machine: &Machine, topology: &Topology, part: &Part) -> Result<Self, String> {
        let near = match part {
            Part::Numa(node) => topology.numa(*node),
            Part::L3(index) => topology.l3(*index),
            Part::Nic(name) => topology.nic(name),
        };
        let near = near.map_err(|error| error.to_string())?;
        let limit = near.cpus.intersection(&machine.limit);
        if limit.is_empty() {
            return Err(format!("its CPUs are {}, and {}", near.cpus, only_allowed(machine)));
        }
        let with_node = |cpu| Some((cpu, near.numa_node.or_else(|| topology.node_of(cpu))?));
        Ok(Self { machine: narrowed(machine, &limit), nodes: limit.iter().filter_map(with_node).collect() })
    }

    fn affinities(&self, share: Share) -> Vec<Affinity> {
        let cpus = self.machine.spread(&self.machine.allocation, share);
        cpus.into_iter().map(|cpu| Affinity { cpu: Some(cpu), numa_node: self.node_of(cpu) }).collect()
    }

    fn node_of(&self, cpu: usize) -> Option<usize> {
        self.nodes.get(&cpu).copied()
    }
}

fn only_allowed(machine: &Machine) -> String {
    let plural = if machine.limit.len() == 1 { "" } else { "s" };
    format!("this process may only use CPU{plural} {}", machine.limit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    fn machine(allocation: RangeInclusive<usize>, limit: RangeInclusive<usize>) -> Machine {
        Machine { allocation: allocation.collect(), limit: limit.collect(), ..Machine::default() }
    }

    /// The affinities of all of a machine's ranks, in order.
    fn job(
        cores: &str,
        (processes, threads): (usize, usize),
        affinities: impl Fn(&Place, Share) -> Result<Vec<Affinity>, String>,
    ) -> Result<Vec<Affinity>, String> {
        let cores = Config::default().cores(cores).resolve().unwrap().cores;
        let mut all = Vec::new();
        for process in 0..processes {
            let (place, share) = own_place(&cores, Share { process, processes, threads })?;
            all.extend(affinities(place, share)?);
        }
        Ok(all)
    }

    fn cpus(machine: &Machine, cores: &str, shape: (usize, usize)) -> Result<Vec<usize>, String> {
        let affinities = job(cores, shape, |place, share| affinities(machine, place, share))?;
        Ok(affinities.iter().filter_map(|affinity| affinity.cpu).collect())
    }

    #[test]
    fn one_list_is_dealt_out_to_the_local_ranks_in_the_order_written() {
        let machine = machine(0..=7, 0..=7);
        assert_eq!(cpus(&machine, "7,2-4", (2, 2)).unwrap(), [7, 2, 3, 4]);
        assert_eq!(cpus(&machine, "2,3", (3, 1)).unwrap(), [2, 3, 2]);
    }

    #[test]
    fn each_local_rank_may_have_its_own_place() {
        let machine = machine(0..=7, 0..=7);
        assert_eq!(cpus(&machine, "1,2;none;6", (3, 2)).unwrap(), [1, 2, 6, 6]);
        assert_eq!(cpus(&machine, "0-1;4-5;0-1;4-5", (4, 1)).unwrap(), [0, 4, 1, 5]);
        assert_eq!(cpus(&machine, "auto;0", (2, 1)).unwrap(), [3, 0]);
        let error = cpus(&machine, "0;1", (3, 1)).unwrap_err();
        assert_eq!(error, "this machine runs 3 ranks, but there are lists for 2");
    }

    #[test]
    fn a_list_may_leave_the_launchers_binding_but_not_the_cpuset() {
        let machine = machine(0..=0, 0..=3);
        assert_eq!(cpus(&machine, "auto", (1, 1)).unwrap(), [0]);
        assert_eq!(cpus(&machine, "3", (1, 1)).unwrap(), [3]);
        assert_eq!(cpus(&machine, "6", (1, 1)).unwrap_err(), "this process may only use CPUs 0-3");
    }

    #[test]
    fn progress_threads_may_have_half_of_a_ranks_cpus_or_those_that_are_listed() {
        let spare = |machine: Machine, cores: &str, processes| {
            let cores = Config::default().cores(cores).resolve().unwrap().cores;
            let share = share_of(&machine, &cores, Share { process: 0, processes, threads: 1 });
            (share.for_threads, share.has_one_for_caller)
        };
        let all = || machine(0..=15, 0..=15);
        assert_eq!([1, 8, 16].map(|ranks| spare(all(), "auto", ranks)), [(8, true), (1, true), (0, false)]);
        assert_eq!(spare(machine(0..=0, 0..=15), "auto", 1), (0, false));
        assert_eq!(spare(machine(0..=0, 0..=15), "10-15", 2), (3, true));
    }

    #[test]
    fn none_gives_every_thread_an_unpinned_affinity() {
        let settings = Config::default().cores("none").resolve().unwrap();
        assert_eq!(
            plan(&settings, 0, 1, 3).unwrap(),
            Plan { progress: vec![Affinity::default(); 3], compute: None }
        );
    }

    /// For each rank, where it computes and where its progress thread runs, as in `0-2/3`.
    fn both(machine: &Machine, compute_cores: &str, cores: &str, processes: usize) -> Vec<String> {
        let settings = Config::default().compute_cores(compute_cores).cores(cores).resolve().unwrap();
        let describe = |process| {
            let plan = plan_on(machine, &settings, Share { process, processes, threads: 1 }).unwrap();
            let compute = plan.compute.map_or("any".to_owned(), |compute| compute.cpus().to_string());
            format!("{compute}/{}", plan.progress[0].cpu.unwrap())
        };
        (0..processes).map(describe).collect()
    }

    #[test]
    fn progress_threads_keep_off_the_cpus_that_any_local_rank_computes_on() {
        let machine = machine(0..=7, 0..=7);
        assert_eq!(both(&machine, "2-7", "auto", 2), ["2-4/0", "5-7/1"]);
        assert_eq!(both(&machine, "7;3;6", "auto", 2), ["7/2", "3/6"]);
        assert_eq!(both(&machine, "none;3", "auto", 2), ["any/2", "3/7"]);
        assert_eq!(both(&machine, "0,1", "0", 3), ["0/0", "1/0", "0/0"]);
    }

    #[test]
    fn with_no_cpu_left_a_progress_thread_joins_its_own_rank() {
        assert_eq!(both(&machine(0..=3, 0..=3), "2-3;0-1", "auto", 2), ["2-3/3", "0-1/1"]);
    }

    #[test]
    fn auto_computes_on_what_the_progress_threads_leave_of_the_ranks_share() {
        assert_eq!(both(&machine(0..=7, 0..=7), "auto", "auto", 2), ["0-2/3", "4-6/7"]);
        assert_eq!(both(&machine(4..=7, 0..=7), "auto", "auto", 2), ["4,6-7/5", "4-6/7"]);
        assert_eq!(both(&machine(0..=1, 0..=1), "auto", "auto", 2), ["0/0", "1/1"]);
    }

    #[cfg(not(feature = "hwloc"))]
    #[test]
    fn a_part_of_the_machine_asks_for_the_feature() {
        assert!(cpus(&machine(0..=1, 0..=1), "numa:0", (1, 1)).unwrap_err().contains("--features hwloc"));
    }

    /// Each thread's CPU and node, on two nodes of two caches of four CPUs.
    #[cfg(feature = "hwloc")]
    fn near(machine: &Machine, cores: &str, shape: (usize, usize)) -> Result<Vec<(usize, usize)>, String> {
        let topology = Topology::synthetic("pack:2 [numa] l3:2 core:4 pu:1").unwrap();
        let affinities = job(cores, shape, |place, share| match place {
            Place::Near(part) => Ok(Region::near(machine, &topology, part)?.affinities(share)),
            other => panic!("{other:?} is no part of the machine"),
        })?;
        Ok(affinities.iter().map(|affinity| (affinity.cpu.unwrap(), affinity.numa_node.unwrap())).collect())
    }

    #[cfg(feature = "hwloc")]
    #[test]
    fn ranks_divide_the_node_or_cache_that_they_name() {
        let machine = machine(0..=15, 0..=15);
        assert_eq!(near(&machine, "numa:1", (2, 1)).unwrap(), [(11, 1), (15, 1)]);
        assert_eq!(near(&machine, "l3:1", (1, 2)).unwrap(), [(7, 0), (6, 0)]);
        assert_eq!(near(&machine, "numa:0;l3:2;numa:0", (3, 1)).unwrap(), [(3, 0), (11, 1), (7, 0)]);
    }

    #[cfg(feature = "hwloc")]
    #[test]
    fn a_node_is_narrowed_to_the_allocation_and_then_to_the_cpuset() {
        assert_eq!(near(&machine(8..=9, 0..=15), "numa:1", (1, 1)).unwrap(), [(9, 1)]);
        assert_eq!(near(&machine(0..=1, 0..=11), "numa:1", (1, 1)).unwrap(), [(11, 1)]);
        let error = near(&machine(0..=1, 0..=3), "numa:1", (1, 1)).unwrap_err();
        assert_eq!(error, "its CPUs are 8-15, and this process may only use CPUs 0-3");
    }

    #[cfg(feature = "hwloc")]
    #[test]
    fn a_part_that_does_not_exist_lists_those_that_do() {
        let refusal = |cores| near(&machine(0..=15, 0..=15), cores, (1, 1)).unwrap_err();
        assert_eq!(refusal("numa:2"), "this machine's NUMA nodes are 0-1");
        assert_eq!(refusal("l3:4"), "this machine's L3 caches are 0-3");
        assert_eq!(refusal("nic:eth0"), "hwloc finds no network cards on this machine");
    }
}
