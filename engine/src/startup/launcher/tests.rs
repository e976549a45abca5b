use super::*;
use crate::Config;

const SLURM: &str = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=5 SLURM_STEP_ID=0 \
                     SLURM_STEP_NODELIST=node[01-03,07]";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_RANK=1";
const HYDRA: &str = "PMI_RANK=3 PMI_SIZE=6 PMI_FD=9 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const TORCH: &str = "RANK=4 WORLD_SIZE=5 MASTER_ADDR=head MASTER_PORT=29500";

/// Detects in an environment of `NAME=value` words, of which later ones win.
fn detect(words: &[&str]) -> Result<Launcher, StartupError> {
    let variables: Vec<_> =
        words.iter().flat_map(|words| words.split(' ')).filter_map(|word| word.split_once('=')).collect();
    let mut config = Config::default();
    for (name, value) in &variables {
        if let Some(setting) = name.strip_prefix("RINGWAY_") {
            config = config.set(&setting.to_lowercase(), value).unwrap();
        }
    }
    let lookup = |name: &str| Some(variables.iter().rfind(|(key, _)| *key == name)?.1.to_owned());
    Launcher::detect_in(&config.resolve().unwrap(), &lookup)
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
fn the_innermost_launcher_gives_every_value() {
    let manual = "RINGWAY_RANK=0 RINGWAY_SIZE=2 RINGWAY_ROOT=head:7000";
    assert_eq!(place(&[SLURM, HYDRA, OPEN_MPI, TORCH, manual]), ("manual", 0, 2));
    assert_eq!(place(&[SLURM, HYDRA, OPEN_MPI, TORCH]), ("torchrun", 4, 5));
    assert_eq!(place(&[SLURM, HYDRA, OPEN_MPI]), ("Open MPI", 1, 4));
    assert_eq!(place(&[SLURM, HYDRA]), ("Hydra", 3, 6));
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
