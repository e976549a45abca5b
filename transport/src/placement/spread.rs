//! Chooses CPUs for one process's threads so that the processes of a machine, each choosing alone,
//! stay out of each other's way.

use std::collections::HashMap;

use super::{CpuList, Machine};

/// One process's claim on CPUs that others may be choosing from too.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// This process's number among those of the machine.
    pub process: usize,
    /// How many processes the machine has.
    pub processes: usize,
    /// How many threads each of them pins.
    pub threads: usize,
}

impl Machine {
    /// One CPU of `candidates` for each thread, or nothing if there are no candidates.
    ///
    /// The candidates are cut into runs of neighbouring cores, one per process. Threads sit at the end
    /// of their run, since applications and OpenMP fill an allocation from its start.
    pub fn spread(&self, candidates: &CpuList, share: Share) -> Vec<usize> {
        if candidates.is_empty() {
            return Vec::new();
        }
        let (processes, threads) = (share.processes.max(1), share.threads.max(1));
        let mut cpus: Vec<usize> = candidates.iter().collect();
        cpus.sort_by_key(|&cpu| self.core_of(cpu));

        // A launcher that binds makes several sets like ours, and divides the processes among them.
        let sets = (self.limit.len() / cpus.len()).max(1);
        let bound = candidates.len() < self.limit.len();
        if bound && processes.div_ceil(sets) * threads < cpus.len() {
            cpus.remove(0);
        }
        let runs = processes.min(cpus.len() / threads).max(1);
        let run = run_of(share.process, sets, runs);
        let own = self.whole_cores_first(&cpus[run * cpus.len() / runs..(run + 1) * cpus.len() / runs]);
        own.into_iter().cycle().take(threads).collect()
    }

    /// The process's part of the allocation: all of it, unless other processes are bound to the same CPUs.
    pub fn portion(&self, share: Share) -> CpuList {
        let mut cpus: Vec<usize> = self.allocation.iter().collect();
        cpus.sort_by_key(|&cpu| self.core_of(cpu));
        let sets = (self.limit.len() / cpus.len().max(1)).max(1);
        let runs = share.processes.div_ceil(sets).min(cpus.len()).max(1);
        let run = run_of(share.process, sets, runs);
        cpus[run * cpus.len() / runs..(run + 1) * cpus.len() / runs].iter().copied().collect()
    }

    fn core_of(&self, cpu: usize) -> (usize, usize) {
        self.cores.get(&cpu).copied().unwrap_or((0, cpu))
    }

    /// `run` from its end, with one CPU of every core before a second of any.
    fn whole_cores_first(&self, run: &[usize]) -> Vec<usize> {
        let mut taken = HashMap::new();
        let mut order = Vec::with_capacity(run.len());
        for &cpu in run.iter().rev() {
            let siblings = taken.entry(self.core_of(cpu)).or_insert(0);
            order.push((*siblings, cpu));
            *siblings += 1;
        }
        order.sort_by_key(|&(siblings, _)| siblings);
        order.into_iter().map(|(_, cpu)| cpu).collect()
    }
}

/// Which run of its CPU set a process takes. Launchers assign processes to sets in blocks or round-robin, and do
/// not say which. With round-robin, a set gets every `sets`-th process, and `process % runs` would reach only
/// some of its runs. So the result is shifted by one each time that it would begin to repeat.
fn run_of(process: usize, sets: usize, runs: usize) -> usize {
    if sets == 1 {
        return process % runs;
    }
    let period = (1..=runs).map(|n| n * sets).find(|multiple| multiple % runs == 0).unwrap_or(runs);
    (process + process / period) % runs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(cpus: usize) -> Machine {
        Machine { limit: (0..cpus).collect(), ..Machine::default() }
    }

    /// Every thread's CPU, when process `p` may use `bound_to(p)`.
    fn job<I: IntoIterator<Item = usize>>(
        machine: &Machine,
        processes: usize,
        threads: usize,
        bound_to: impl Fn(usize) -> I,
    ) -> Vec<usize> {
        let choose = |process| {
            let candidates = CpuList::from_iter(bound_to(process));
            let chosen = machine.spread(&candidates, Share { process, processes, threads });
            assert!(chosen.len() == threads && chosen.iter().all(|&cpu| candidates.contains(cpu)));
            chosen
        };
        (0..processes).flat_map(choose).collect()
    }

    fn distinct(cpus: &[usize]) -> usize {
        cpus.iter().copied().collect::<CpuList>().len()
    }

    #[test]
    fn a_process_bound_to_one_cpu_shares_it() {
        assert_eq!(job(&machine(8), 2, 2, |p| [p]), [0, 0, 1, 1]);
    }

    #[test]
    fn the_first_cpu_of_a_private_allocation_is_left_to_the_application() {
        assert_eq!(job(&machine(8), 4, 1, |p| 2 * p..2 * p + 2), [1, 3, 5, 7]);
        assert!(job(&machine(64), 16, 2, |p| 4 * p..4 * p + 4).iter().all(|cpu| cpu % 4 != 0));
    }

    #[test]
    fn unbound_processes_spread_over_the_whole_machine() {
        assert_eq!(job(&machine(16), 4, 1, |_| 0..16), [3, 7, 11, 15]);
        assert_eq!(job(&machine(2), 1, 1, |_| 0..2), [1]);
    }

    #[test]
    fn more_processes_than_cpus_take_turns() {
        assert_eq!(job(&machine(2), 6, 1, |_| 0..2), [0, 1, 0, 1, 0, 1]);
    }

    #[test]
    fn unbound_threads_never_meet_while_there_are_cpus_enough() {
        for cpus in 1..=24 {
            for threads in 1..=4 {
                for processes in 1..=cpus / threads {
                    let chosen = job(&machine(cpus), processes, threads, |_| 0..cpus);
                    assert_eq!(distinct(&chosen), processes * threads, "{chosen:?} of {cpus}");
                }
            }
        }
    }

    #[test]
    fn processes_bound_to_sockets_never_meet_however_they_were_dealt() {
        for sockets in 2..=4 {
            for width in 2..=12 {
                let socket = |n: usize| n * width..(n + 1) * width;
                let machine = machine(sockets * width);
                for each in 1..=width {
                    let processes = sockets * each;
                    let in_turn = job(&machine, processes, 1, |p| socket(p % sockets));
                    assert_eq!(distinct(&in_turn), processes, "{in_turn:?} on {sockets} x {width}");
                    let in_blocks = job(&machine, processes, 1, |p| socket(p / each));
                    assert_eq!(distinct(&in_blocks), processes, "{in_blocks:?} on {sockets} x {width}");
                }
            }
        }
    }

    #[test]
    fn hyperthreads_of_one_core_are_used_last() {
        // The usual numbering: CPUs n and n + 8 are one core.
        let machine = Machine { cores: (0..16).map(|cpu| (cpu, (0, cpu % 8))).collect(), ..machine(16) };
        for (processes, threads) in [(2, 1), (4, 2), (1, 8), (8, 1)] {
            let cores: Vec<_> = job(&machine, processes, threads, |_| 0..16).iter().map(|c| c % 8).collect();
            assert_eq!(distinct(&cores), processes * threads);
        }
    }
}
