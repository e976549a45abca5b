//! Turns the `cores` setting into a seat for each progress thread.

use std::ops::RangeInclusive;

use ringway_transport::placement::{Machine, Seat, Share};

use crate::config::{ConfigError, Cores, Place, Settings};

/// One seat for each progress thread of the rank that is `local_rank` of `local_size` on this machine.
pub(crate) fn plan(
    settings: &Settings,
    local_rank: usize,
    local_size: usize,
) -> Result<Vec<Seat>, ConfigError> {
    let share = Share { process: local_rank, processes: local_size, threads: settings.progress_threads };
    let (place, share) = own_place(&settings.cores, share).map_err(|why| settings.refuse("cores", why))?;
    let unpinned = vec![Seat::default(); share.threads];
    if *place == Place::Unpinned {
        return Ok(unpinned);
    }
    match Machine::detect() {
        Ok(machine) => seats(&machine, place, share).map_err(|why| settings.refuse("cores", why)),
        Err(error) if *place == Place::Auto => {
            tracing::warn!(%error, "cannot read this process's CPUs; progress threads stay unpinned");
            Ok(unpinned)
        }
        Err(error) => Err(settings.refuse("cores", format!("cannot read this process's CPUs: {error}"))),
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

fn seats(machine: &Machine, place: &Place, share: Share) -> Result<Vec<Seat>, String> {
    let cpus = match place {
        Place::Unpinned => return Ok(vec![Seat::default(); share.threads]),
        Place::Auto => machine.spread(&machine.allocation, share),
        Place::Cpus(ranges) => deal(machine, ranges, share)?,
        Place::Numa(_) | Place::L3(_) | Place::Nic(_) => {
            return Err("this build lacks the hwloc feature; list the CPUs, or rebuild with it".to_owned());
        }
    };
    Ok(cpus.into_iter().map(|cpu| Seat { cpu: Some(cpu), numa_node: None }).collect())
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

fn only_allowed(machine: &Machine) -> String {
    let plural = if machine.limit.len() == 1 { "" } else { "s" };
    format!("this process may only use CPU{plural} {}", machine.limit)
}
