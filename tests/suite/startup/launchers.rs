//! Starting under real launchers, and under the variables of those too heavy to install here.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, process, thread};

use ringway::Engine;

use super::hosts::{become_host, cluster, ipv4};
use super::{config, exchange, failure};
use crate::harness::{self, finish, in_namespace, skip};

const LAUNCHED_VARIABLE: &str = "SUITE_LAUNCHED";
pub(super) const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";
pub(super) const HYDRA: &str = "mpiexec.hydra";

/// This test again, as a rank that `launcher` starts, with no setting and a `HOME` in the scratch folder.
pub(super) fn launched(launcher: &str) -> Command {
    let mut words = launcher.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).arg(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).env(LAUNCHED_VARIABLE, "1");
    command.env("HOME", harness::scratch()).env("TMPDIR", harness::scratch());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs `body` and exits, if this process came from [`launched`].
pub(super) fn when_launched(body: impl FnOnce()) {
    if env::var_os(LAUNCHED_VARIABLE).is_some() {
        body();
        process::exit(0);
    }
}

pub(super) fn report_after_exchange() {
    let engine = Engine::start(config()).unwrap();
    let world = engine.world();
    exchange(&world, 100_000);
    println!("rank {} of {} is done", world.rank(), world.size());
    engine.close().unwrap();
}

/// Runs this test under `launcher` in a private network, and gives the exit code and output to `check`.
pub(super) fn under(launcher: &str, extra_arguments: &str, check: impl FnOnce(Option<i32>, &str) + Send) {
    let mut command = launched(launcher);
    command.args(extra_arguments.split_whitespace());
    in_namespace("", || match command.spawn() {
        Ok(child) => {
            let ended = finish(child);
            check(ended.code, &(ended.stdout + &ended.stderr));
        }
        Err(error) => skip(&format!("{launcher} cannot be run: {error}")),
    });
}

fn four_ranks_run_under(launcher: &str) {
    when_launched(report_after_exchange);
    under(&format!("{launcher} -n 4"), "", |code, output| {
        assert_eq!(code, Some(0), "{output}");
        assert!((0..4).all(|rank| output.contains(&format!("rank {rank} of 4 is done"))), "{output}");
    });
    assert!(!harness::scratch().join(".ringway").exists(), "the launcher carries the secret");
}

#[test]
fn open_mpi_starts_a_job_by_pmix() {
    four_ranks_run_under(OPEN_MPI);
}

#[test]
fn hydra_starts_a_job_by_pmi() {
    four_ranks_run_under(HYDRA);
}

#[test]
fn a_rank_that_never_joins_under_open_mpi_is_named() {
    when_launched(|| {
        println!("{}", failure(config().start_timeout(Duration::from_secs(1))));
        process::exit(1);
    });
    under(&format!("{OPEN_MPI} -n 1"), ": -n 1 sleep 50", |code, output| {
        assert!(code == Some(1) && output.contains("rank 1 did not join"), "{output}");
    });
}

#[test]
fn a_closed_pmi_socket_names_the_variable() {
    when_launched(|| println!("{}", failure(config())));
    under("env PMI_RANK=0 PMI_SIZE=2 PMI_FD=99", "", |_, output| {
        assert!(output.contains("PMI_FD = 99 is not the launcher's socket"), "{output}");
    });
}

/// Runs two hosts that share a home directory, each with one rank that has `variables`.
fn two_hosts_run_with(variables: impl Fn(usize) -> String) {
    when_launched(report_after_exchange);
    cluster(2, "unused:1").run_processes(|rank| {
        become_host(rank, "", &ipv4(rank, 1), ["127.0.1.1 node0\n", "10.0.0.1 node0\n"][rank]);
        let ended = finish(launched(&format!("env {}", variables(rank))).spawn().unwrap());
        assert!(ended.code == Some(0) && ended.stdout.contains(&format!("rank {rank} of 2")), "{ended:?}");
        let key = fs::metadata(harness::scratch().join(".ringway/key")).unwrap();
        assert_eq!(key.permissions().mode() & 0o777, 0o600);
    });
}

#[test]
fn the_variables_of_plain_srun_start_a_job_on_two_hosts() {
    two_hosts_run_with(|rank| {
        format!(
            "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=node[0-1]"
        )
    });
}

#[test]
fn the_variables_of_torchrun_start_a_job_on_two_hosts() {
    two_hosts_run_with(|rank| {
        format!(
            "RANK={rank} WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=node0 MASTER_PORT=29500"
        )
    });
}

#[test]
fn the_variables_of_an_indexed_kubernetes_job_start_it_on_two_hosts() {
    two_hosts_run_with(|rank| format!("JOB_COMPLETION_INDEX={rank} RINGWAY_SIZE=2 RINGWAY_ROOT=node0:7400"));
}

#[test]
fn a_rendezvous_of_our_own_choosing_avoids_a_port_that_is_taken() {
    when_launched(report_after_exchange);
    let mut ranks = [0, 1].map(|rank| {
        launched(&format!("env RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 RINGWAY_PORTS=7400-7403"))
    });
    in_namespace("", || {
        let _silent_service = TcpListener::bind("127.0.0.1:7400").unwrap();
        for ended in ranks.each_mut().map(|rank| rank.spawn().unwrap()).map(finish) {
            assert!(ended.code == Some(0) && ended.stdout.contains("of 2 is done"), "{ended:?}");
        }
    });
}
