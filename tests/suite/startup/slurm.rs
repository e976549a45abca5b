//! Steps of plain `srun` whose node list does not lead straight to rank 0.

use super::hosts::{become_host, cluster, ipv4};
use super::launchers::{launched, report_after_exchange, when_launched};
use crate::harness::{Ended, finish};

/// Runs two tasks of a step of four on this node.
fn run_tasks(node: usize, ranks: [usize; 2]) -> [Ended; 2] {
    let start = |task: usize| {
        let variables = format!(
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=node[0-1] \
             SLURMD_NODENAME=node{node} SLURM_LOCALID={task} SLURM_PROCID={}",
            ranks[task]
        );
        launched(&format!("env {variables}")).spawn().unwrap()
    };
    [0, 1].map(start).map(finish)
}

#[test]
fn a_step_starts_when_rank_0_is_not_on_its_first_node() {
    when_launched(report_after_exchange);
    cluster(2, "unused:1").run_processes(|node| {
        become_host(node, "", &ipv4(node, 1), "10.0.0.1 node0\n10.0.0.2 node1\n");
        let ranks = [[2, 3], [0, 1]][node];
        for (rank, ended) in ranks.into_iter().zip(run_tasks(node, ranks)) {
            assert!(
                ended.code == Some(0) && ended.stdout.contains(&format!("rank {rank} of 4")),
                "{ended:?}"
            );
        }
    });
}

#[test]
fn every_task_says_what_to_set_when_node_names_do_not_resolve() {
    when_launched(report_after_exchange);
    cluster(2, "unused:1").run_processes(|node| {
        become_host(node, "", &ipv4(node, 1), "");
        for ended in run_tasks(node, [2 * node, 2 * node + 1]) {
            assert!(
                ended.stderr.contains("does not resolve") && ended.stderr.contains("RINGWAY_ROOT"),
                "{ended:?}"
            );
        }
    });
}
