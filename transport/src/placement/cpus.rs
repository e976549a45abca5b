//! Sets of CPUs, and the ones that this process was given.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A set of CPUs by the kernel's numbers. It displays as the kernel writes it: `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(BTreeSet<usize>);

impl CpuList {
    /// One more than the highest CPU that a thread can be pinned to.
    pub const CAPACITY: usize = CpuSet::MAX_CPU;

    /// The CPUs in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().copied()
    }

    /// How many CPUs there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `cpu` is one of them.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.contains(&cpu)
    }

    /// The CPUs in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    /// The CPUs that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    /// Lets the calling thread run on these CPUs alone. It allocates nothing, so a forked child may call it.
    pub fn confine_calling_thread(&self) -> io::Result<()> {
        let mut mask = CpuSet::new();
        self.0.range(..Self::CAPACITY).for_each(|&cpu| mask.set(cpu));
        Ok(sched_setaffinity(None, &mask)?)
    }

    /// The CPUs that the calling thread may run on.
    pub fn of_calling_thread() -> io::Result<Self> {
        let mask = sched_getaffinity(None)?;
        Ok((0..Self::CAPACITY).filter(|&cpu| mask.is_set(cpu)).collect())
    }
}

impl FromIterator<usize> for CpuList {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<usize> = self.iter().collect();
        for (index, run) in cpus.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

/// This machine's CPUs, as one process sees them.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// The CPUs that the launcher bound the process to: the calling thread's affinity.
    pub allocation: CpuList,
    /// The CPUs that a thread could move to: the online part of the cgroup's cpuset.
    pub limit: CpuList,
    /// The package and physical core of each CPU, where the kernel tells.
    pub cores: BTreeMap<usize, (usize, usize)>,
}

impl Machine {
    /// Asks the kernel, leaving the calling thread's affinity as it is. Fails where pinning is forbidden.
    pub fn detect() -> io::Result<Self> {
        let allocation = CpuList::of_calling_thread()?;
        let limit = widest_affinity()?;
        let cores = limit.iter().filter_map(|cpu| Some((cpu, physical_core(cpu)?))).collect();
        Ok(Self { allocation, limit, cores })
    }
}

/// The kernel trims a request for every CPU to the cpuset. That holds for both cgroup versions and
/// where no cgroup file system is mounted. A thread of its own asks, so that no other is disturbed.
fn widest_affinity() -> io::Result<CpuList> {
    let asker = std::thread::Builder::new().name("ringway-cpuset".to_owned()).spawn(|| {
        CpuList::from_iter(0..CpuList::CAPACITY).confine_calling_thread()?;
        CpuList::of_calling_thread()
    })?;
    asker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn physical_core(cpu: usize) -> Option<(usize, usize)> {
    let read = |name| {
        let text =
            std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}")).ok()?;
        text.trim().split([',', '-']).next()?.parse().ok()
    };
    // A core goes by its first CPU, since `core_id` repeats between the dies of some packages.
    Some((read("physical_package_id")?, read("thread_siblings_list")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_written_as_ranges() {
        assert_eq!(CpuList::from_iter([8, 0, 1, 2, 3, 10, 11]).to_string(), "0-3,8,10-11");
        assert_eq!(CpuList::from_iter([5]).to_string(), "5");
    }
}
