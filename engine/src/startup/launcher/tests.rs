use rustix::process::Pid;

use super::nesting::Ancestor;
use super::*;
use crate::Config;

const SLURM: &str = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=5 SLURM_STEP_ID=0 \
                     SLURM_STEP_NODELIST=node[01-03,07]";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_RANK=1";
const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=6 PMI_FD=9 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const TORCH: &str = "RANK=4 WORLD_SIZE=5 MASTER_ADDR=head MASTER_PORT=29500";
const TORCHRUN: &str = "RANK=4 WORLD_SIZE=5 MASTER_ADDR=head TORCHELASTIC_RUN_ID=run";
const POD: &str = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=pod";
const MANUAL: &str = "RINGWAY_RANK=0 RINGWAY_SIZE=2 RINGWAY_ROOT=head:7000";
/// Descriptor 99 is closed.
const STALE_PMI: &str = "PMI_RANK=0 PMI_SIZE=1 PMI_FD=99";

/// A chain of processes, numbered from 1, of which each adds `NAME=value` words to its parent's environment.
struct Chain<'a>(&'a [&'a str]);

impl Ancestry for Chain<'_> {
    fn own_pid(&self) -> Pid {
        Pid::from_raw(self.0.len() as i32).unwrap()
    }

    fn parent(&self, child: Pid) -> Option<Ancestor> {
        let pid = Pid::from_raw(child.as_raw_nonzero().get() - 1)?;
        let words = self.0[..pid.as_raw_nonzero().get() as usize].iter().flat_map(|words| words.split(' '));
        Some(Ancestor { pid, environment: words.rev().collect::<Vec<_>>().join("\0") })
    }

    fn has_pmi_socket(&self, fd: RawFd) -> bool {
        fd != 99
    }
}

/// Detects in an environment of `NAME=value` words, of which later ones win, and which all arrived together.
fn detect(words: &[&str]) -> Result<Launcher, StartupError> {
    detect_nested(&[&words.join(" ")])
}

/// Detects in the last process of a [`Chain`].
fn detect_nested(words: &[&str]) -> Result<Launcher, StartupError> {
    let variables: Vec<_> =
        words.iter().flat_map(|words| words.split(' ')).filter_map(|word| word.split_once('=')).collect();
    let mut config = Config::default();
    for (name, value) in &variables {
        if let Some(setting) = name.strip_prefix("RINGWAY_") {
            config = config.set(&setting.to_lowercase(), value).unwrap();
        }
    }
    let lookup = |name: &str| Some(variables.iter().rfind(|(key, _)| *key == name)?.1.to_owned());
    Environment { settings: &config.resolve().unwrap(), lookup: &lookup }.detect(&Chain(words))
}

fn place(words: &[&str]) -> (&'static str, Rank, u32) {
    let launcher = detect(words).unwrap();
    (launcher.name, launcher.rank, launcher.size)
}

fn rendezvous(words: &[&str]) -> (String, String) {
    match detect(words).unwrap().exchange {
        Exchange::Rendezvous { root, job } => (root.to_string(), job.name),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_launcher_that_set_its_variables_last_gives_every_value() {
    let launchers = [
        (SLURM, "Slurm"),
        (HYDRA, "Hydra"),
        (OPEN_MPI, "Open MPI"),
        (TORCHRUN, "torchrun"),
        (MANUAL, "manual"),
    ];
    for outer in [SLURM, HYDRA, OPEN_MPI, TORCHRUN, TORCH, POD, STALE_PMI] {
        // `srun --mpi=none` does not replace a `PMIX_RANK`, which gives an error of its own.
        for (inner, name) in
            launchers.into_iter().filter(|&(inner, _)| inner != outer && (outer, inner) != (OPEN_MPI, SLURM))
        {
            let launcher = detect_nested(&[outer, "", inner, "A_WRAPPER=1", ""]).unwrap();
            let alone = detect(&[inner]).unwrap();
            assert_eq!(
                (launcher.name, launcher.rank, launcher.size),
                (name, alone.rank, alone.size),
                "{outer}"
            );
        }
    }
}

#[test]
fn what_srun_forwards_from_another_launcher_is_ignored() {
    for stale in [STALE_PMI, HYDRA, TORCHRUN, "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"] {
        assert_eq!(place(&[stale, SLURM, "SLURM_TASK_PID=1"]), ("Slurm", 2, 8), "{stale}");
    }
}

#[test]
fn a_doubt_about_the_launcher_is_an_error_that_names_both() {
    let together = |stale: &str, real: &str| detect(&[stale, real]);
    for (outcome, variables) in [
        (together(POD, HYDRA), ["WORLD_SIZE = 1", "PMI_SIZE = 6"]),
        (together(TORCH, SLURM), ["WORLD_SIZE = 5", "SLURM_STEP_NUM_TASKS = 8"]),
        (together("RINGWAY_SIZE=1", SLURM), ["RINGWAY_SIZE = 1", "SLURM_STEP_NUM_TASKS = 8"]),
        (
            together(&format!("{POD} TORCHELASTIC_RUN_ID=1"), OPEN_MPI),
            ["WORLD_SIZE = 1", "COMM_WORLD_SIZE = 4"],
        ),
        (detect_nested(&[MANUAL, HYDRA]), ["RINGWAY_SIZE = 2", "PMI_SIZE = 6"]),
        (detect_nested(&[HYDRA, POD]), ["WORLD_SIZE = 1", "PMI_SIZE = 6"]),
        (detect_nested(&[SLURM, STALE_PMI]), ["PMI_SIZE = 1", "SLURM_STEP_NUM_TASKS = 8"]),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(variables.iter().all(|variable| message.contains(variable)), "{message}");
    }
}

#[test]
fn an_unknown_pmix_server_gives_way_to_any_job_but_a_pods_job_of_one() {
    assert_eq!(detect_nested(&[TORCHRUN, "PMIX_RANK=0"]).unwrap().name, "torchrun");
    assert!(detect_nested(&[POD, "PMIX_RANK=0"]).unwrap_err().to_string().starts_with("PMIX_RANK "));
}

#[test]
fn a_rank_may_run_a_job_of_one_and_a_job_of_one_may_carry_a_rank() {
    let size = |words: &[&str]| detect_nested(words).unwrap().size;
    assert_eq!(size(&[HYDRA, "RINGWAY_RANK=0 RINGWAY_SIZE=1"]), 1);
    assert_eq!(size(&[SLURM, "PMI_RANK=0 PMI_SIZE=1 PMI_FD=9"]), 1);
    assert_eq!(size(&[MANUAL, "PMI_RANK=0 PMI_SIZE=1 PMI_FD=9"]), 2);
}

#[test]
fn variables_that_arrive_together_are_taken_in_the_usual_order_of_nesting() {
    assert_eq!(place(&[SLURM, HYDRA, OPEN_MPI, TORCH, MANUAL]), ("manual", 0, 2));
    assert_eq!(place(&[SLURM, STALE_PMI, OPEN_MPI, TORCHRUN]), ("torchrun", 4, 5));
    assert_eq!(place(&[SLURM, STALE_PMI, OPEN_MPI]), ("Open MPI", 1, 4));
    assert_eq!(place(&[SLURM, HYDRA, TORCHRUN]), ("Hydra", 3, 6));
    assert_eq!(place(&[SLURM, STALE_PMI]), ("Slurm", 2, 8));
    assert_eq!(place(&[SLURM, "RANK=2 WORLD_SIZE=8 MASTER_ADDR=head"]), ("torchrun", 2, 8));
    assert_eq!(place(&[SLURM, "RANK=2 WORLD_SIZE=8"]), ("Slurm", 2, 8));
    assert_eq!(place(&[SLURM, "WORLD_SIZE=3 PMI_RANK=2"]), ("Slurm", 2, 8));
    assert_eq!(
        place(&["RINGWAY_SIZE=3 RINGWAY_ROOT=head:7000 JOB_COMPLETION_INDEX=2"]),
        ("Kubernetes", 2, 3)
    );
}

#[test]
fn a_shell_or_batch_script_is_alone() {
    for words in
        [&[][..], &["RANK=captain"], &["SLURM_PROCID=0 SLURM_NTASKS=8"], &[SLURM, "SLURM_STEP_ID=4294967290"]]
    {
        assert_eq!(place(words), ("none", 0, 1));
    }
}

#[test]
fn srun_uses_the_exchange_that_it_was_asked_for() {
    assert_eq!(detect(&[SLURM, "PMIX_RANK=2"]).unwrap().exchange, Exchange::Pmix);
    assert_eq!(detect(&[SLURM, "PMI_RANK=2 PMI_SIZE=8 PMI_FD=7"]).unwrap().exchange, Exchange::Pmi(7));
    assert!(rendezvous(&[SLURM]).0.starts_with("node01:"));
    assert!(rendezvous(&[SLURM, "SLURM_STEP_NODELIST=node01"]).0.starts_with("localhost:"));
}

#[test]
fn root_replaces_the_launchers_exchange() {
    assert_eq!(rendezvous(&[OPEN_MPI, "RINGWAY_ROOT=[fd00::1]:7000"]).0, "[fd00::1]:7000");
}

#[test]
fn another_step_or_a_restart_of_the_only_node_is_another_job() {
    assert_ne!(rendezvous(&[SLURM]).1, rendezvous(&[SLURM, "SLURM_STEP_ID=1"]).1);
    let (one_node, restarted) = ("LOCAL_RANK=4 LOCAL_WORLD_SIZE=5", "TORCHELASTIC_RESTART_COUNT=1");
    assert_ne!(rendezvous(&[TORCH, one_node]).1, rendezvous(&[TORCH, one_node, restarted]).1);
    assert_eq!(rendezvous(&[TORCH]), rendezvous(&[TORCH, "RANK=0", restarted]));
}

#[test]
fn the_port_of_torch_is_never_taken() {
    assert_eq!(rendezvous(&[TORCH, "RINGWAY_PORTS=29500-29502"]).0, "head:29501/29502");
}

#[test]
fn a_broken_environment_names_the_variable() {
    for (words, culprit) in [
        (&["RINGWAY_RANK=1"][..], "RINGWAY_SIZE"),
        (&["RINGWAY_ROOT=head:7000"], "RINGWAY_SIZE"),
        (&["RINGWAY_SIZE=2", OPEN_MPI], "RINGWAY_RANK"),
        (&["RINGWAY_RANK=1 RINGWAY_SIZE=2"], "RINGWAY_ROOT"),
        (&["RINGWAY_SIZE=2 JOB_COMPLETION_INDEX=2"], "JOB_COMPLETION_INDEX"),
        (&[TORCH, "RANK=-1"], "RANK"),
        (&[TORCH, "WORLD_SIZE=0"], "WORLD_SIZE"),
        (&[TORCH, "WORLD_SIZE=99999999999"], "WORLD_SIZE"),
        (&[TORCH, "MASTER_ADDR="], "MASTER_ADDR"),
        (&[TORCH, "LOCAL_RANK=2 LOCAL_WORLD_SIZE=2"], "LOCAL_RANK"),
        (&[OPEN_MPI, "OMPI_COMM_WORLD_SIZE="], "OMPI_COMM_WORLD_SIZE"),
        (&[OPEN_MPI, "PMIX_RANK=2"], "PMIX_RANK"),
        (&["PMIX_RANK=2"], "PMIX_RANK"),
        (&[HYDRA, "PMI_FD="], "PMI_FD"),
        (&["PMI_PORT=head:1 PMI_ID=0"], "PMI_PORT"),
        (&[SLURM, "SLURM_PROCID=8"], "SLURM_PROCID"),
        (&[SLURM, "SLURM_STEP_NODELIST=node[01"], "SLURM_STEP_NODELIST"),
    ] {
        let message = detect(words).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{culprit} ")), "{words:?}: {message}");
    }
}

#[test]
fn the_first_node_of_a_compressed_list_keeps_its_zeros() {
    for (list, first) in
        [("a", "a"), ("a,b[1-2]", "a"), ("n[007,9]", "n007"), ("r[1-2]n[01-03].x,z", "r1n01.x")]
    {
        assert_eq!(first_node(list).as_deref(), Some(first));
    }
    for list in [",a", "n[]", "n]", "n[x]"] {
        assert_eq!(first_node(list), None);
    }
}
