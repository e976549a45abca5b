//! Starting under one launcher with the variables of another.

use std::process::Command;

use super::launchers::{HYDRA, OPEN_MPI, launched, report_after_exchange, when_launched};
use crate::harness::{Ended, finish, in_namespace};

const POD: &str = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost";
const STALE_PMI: &str = "PMI_RANK=0 PMI_SIZE=1 PMI_FD=99";
const STALE_OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1";
const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=node0";

/// Runs the commands side by side in a private network, and gives how they ended to `check`.
fn run<const COUNT: usize>(commands: [String; COUNT], check: impl Fn(Ended) + Send) {
    let mut commands: [Command; COUNT] = commands.map(|command| launched(&command));
    in_namespace("", move || {
        commands.each_mut().map(|command| command.spawn().unwrap()).map(finish).into_iter().for_each(&check);
    });
}

fn is_a_job_of_two(ended: Ended) {
    assert!(ended.code == Some(0) && ended.stdout.contains("of 2 is done"), "{ended:?}");
}

#[test]
fn a_real_launcher_wins_over_the_variables_that_it_inherits() {
    when_launched(report_after_exchange);
    let step = format!("{STEP} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=5");
    let torchrun = format!("{POD} TORCHELASTIC_RUN_ID=earlier");
    for (inherited, launcher) in [
        (POD, HYDRA),
        (&torchrun, HYDRA),
        (STALE_OPEN_MPI, HYDRA),
        (&step, &format!("{HYDRA} -launcher fork -hosts 127.0.0.1")),
        (&format!("{POD} {STALE_PMI}"), OPEN_MPI),
    ] {
        run([format!("env {inherited} {launcher} -n 2")], is_a_job_of_two);
    }
}

#[test]
fn a_stale_pmi_socket_does_not_split_a_slurm_step() {
    when_launched(report_after_exchange);
    run([0, 1].map(|rank| format!("env {STALE_PMI} {STEP} SLURM_PROCID={rank}")), is_a_job_of_two);
}

#[test]
fn ringway_run_wins_inside_another_launchers_rank() {
    when_launched(report_after_exchange);
    let ringway_run = format!("{} run -n 2 --", env!("CARGO_BIN_EXE_ringway"));
    run([format!("env {STEP} SLURM_PROCID=1 {ringway_run}")], is_a_job_of_two);
    run([format!("{HYDRA} -n 1 {ringway_run}")], is_a_job_of_two);
}

#[test]
fn variables_that_contradict_the_launcher_are_named() {
    when_launched(report_after_exchange);
    for (command, names) in [
        (format!("env {POD} {STEP} SLURM_PROCID=1"), ["WORLD_SIZE = 1", "SLURM_STEP_NUM_TASKS = 2"]),
        (format!("env RINGWAY_SIZE=1 {HYDRA} -n 2"), ["RINGWAY_SIZE = 1", "PMI_SIZE = 2"]),
    ] {
        run([command], |ended| {
            assert!(
                ended.code != Some(0) && names.iter().all(|name| ended.stderr.contains(name)),
                "{ended:?}"
            );
        });
    }
}
