//! Turns the `compute_cores` setting into CPUs for the application's thread.

use std::io;
use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};

use ringway_transport::placement::{Affinity, CpuList, Machine, Share};

use super::{Region, only_allowed, own_place};
use crate::config::{Cores, Place};

/// The allocation that the last [`ComputeCpus::apply`] went by, and the CPUs that it left the thread with.
static LAST_PIN: Mutex<Option<(CpuList, CpuList)>> = Mutex::new(None);

/// Where one rank computes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ComputeCpus {
    cpus: CpuList,
    numa_node: Option<usize>,
    allocation: CpuList,
}

impl ComputeCpus {
    /// Gives `None` if the thread is to be left alone. CPUs that the user has not listed one by one are those that the
    /// `progress` threads leave free, if they leave any.
    pub(super) fn choose(
        machine: &Machine,
        cores: &Cores,
        share: Share,
        progress: &[Affinity],
    ) -> Result<Option<Self>, String> {
        let (place, share) = own_place(cores, share)?;
        let (cpus, numa_node) = match place {
            Place::Unpinned => return Ok(None),
            Place::Cpus(ranges) => (deal(machine, ranges, share)?, None),
            Place::Auto | Place::Near(_) => {
                let region = Region::of(machine, place)?;
                let portion = region.machine.portion(share);
                let free = portion.difference(&progress.iter().filter_map(|thread| thread.cpu).collect());
                let cpus = if free.is_empty() { portion } else { free };
                let numa_node = cpus.iter().next().and_then(|cpu| region.node_of(cpu));
                (cpus, numa_node)
            }
        };
        Ok(Some(Self { cpus, numa_node, allocation: machine.allocation.clone() }))
    }

    pub(crate) fn cpus(&self) -> &CpuList {
        &self.cpus
    }

    /// Pins the calling thread. The threads that it starts from now on inherit that.
    pub(crate) fn apply(&self) -> io::Result<()> {
        self.cpus.confine_calling_thread()?;
        *LAST_PIN.lock().unwrap_or_else(PoisonError::into_inner) =
            Some((self.allocation.clone(), self.cpus.clone()));
        Affinity { cpu: None, numa_node: self.numa_node }.apply()
    }

    /// Gives the calling thread its allocation back, if an earlier engine has pinned it. A second engine would otherwise
    /// take the compute CPUs for all that the rank has.
    pub(crate) fn release() {
        let last = LAST_PIN.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some((allocation, pinned)) = last
            && CpuList::of_calling_thread().is_ok_and(|now| now == pinned)
        {
            let _ = allocation.confine_calling_thread();
        }
    }
}

/// The CPUs that the setting lists for any of the machine's `ranks`.
pub(super) fn listed(cores: &Cores, ranks: usize) -> CpuList {
    let places = match cores {
        Cores::Shared(place) => std::slice::from_ref(place),
        Cores::PerLocalRank(places) => &places[..ranks.min(places.len())],
    };
    let ranges =
        places.iter().flat_map(|place| if let Place::Cpus(ranges) = place { &ranges[..] } else { &[] });
    ranges.cloned().flatten().collect()
}

/// Cuts a list into equal blocks, in the order written. With more ranks than CPUs, they take one each in turn.
fn deal(machine: &Machine, ranges: &[RangeInclusive<usize>], share: Share) -> Result<CpuList, String> {
    let listed: Vec<usize> = ranges.iter().cloned().flatten().collect();
    let blocks = share.processes.clamp(1, listed.len());
    let block = share.process % blocks;
    let own = &listed[block * listed.len() / blocks..(block + 1) * listed.len() / blocks];
    if own.iter().all(|&cpu| machine.limit.contains(cpu)) {
        return Ok(own.iter().copied().collect());
    }
    Err(only_allowed(machine))
}
