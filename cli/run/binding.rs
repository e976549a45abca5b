//! Divides this process's CPUs among the ranks.

use std::collections::BTreeMap;
use std::{fs, io};

use ringway_transport::placement::CpuList;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub(crate) enum Binding {
    /// An equal share of the allowed CPUs
    Share,
    /// One core, as mpirun does for a small job
    Core,
    /// All of them: the kernel decides
    None,
}

impl Binding {
    /// The CPUs of each rank, or nothing if the ranks are not to be bound.
    pub(super) fn plan(self, ranks: usize) -> io::Result<Vec<Vec<usize>>> {
        Ok(self.divide(allowed_cores()?, ranks))
    }

    /// For a rank that another launcher has started: binds the calling thread as [`plan`](Self::plan) would have.
    pub(crate) fn apply(self, local_rank: usize, local_size: usize) -> io::Result<()> {
        let cpus = match self {
            // The kernel trims this to the cpuset.
            Self::None => Some(Vec::from_iter(0..CpuList::CAPACITY)),
            _ => self.plan(local_size)?.into_iter().nth(local_rank),
        };
        cpus.map_or(Ok(()), |cpus| CpuList::from_iter(cpus).confine_calling_thread())
    }

    fn divide(self, cores: Vec<Vec<usize>>, ranks: usize) -> Vec<Vec<usize>> {
        // Ranks share a core's hardware threads only when there are too few cores.
        let units = if ranks <= cores.len() {
            cores
        } else {
            cores.concat().into_iter().map(|cpu| vec![cpu]).collect()
        };
        if self == Self::None || ranks > units.len() {
            return Vec::new();
        }
        let each = if self == Self::Share { units.len() / ranks } else { 1 };
        units.chunks(each).take(ranks).map(<[_]>::concat).collect()
    }
}

/// The CPUs that this process may use, grouped by core, with the cores of a package together.
fn allowed_cores() -> io::Result<Vec<Vec<usize>>> {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in CpuList::of_calling_thread()?.iter() {
        let first_number = |file| {
            let text =
                fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
            text.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok()
        };
        let core = (first_number("physical_package_id"), first_number("thread_siblings_list").unwrap_or(cpu));
        cores.entry(core).or_default().push(cpu);
    }
    Ok(cores.into_values().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn divide(binding: Binding, ranks: usize) -> Vec<Vec<usize>> {
        binding.divide((0..5).map(|core| vec![core, core + 5]).collect(), ranks)
    }

    #[test]
    fn shares_are_equal_and_made_of_whole_cores() {
        assert_eq!(divide(Binding::Share, 2), [[0, 5, 1, 6], [2, 7, 3, 8]]);
        assert_eq!(divide(Binding::Core, 2), [[0, 5], [1, 6]]);
    }

    #[test]
    fn hardware_threads_are_handed_out_when_cores_run_short() {
        assert_eq!(divide(Binding::Share, 6), [[0], [5], [1], [6], [2], [7]]);
    }

    #[test]
    fn ranks_that_do_not_fit_are_not_bound() {
        assert!(divide(Binding::Share, 11).is_empty());
        assert!(divide(Binding::None, 2).is_empty());
    }
}
