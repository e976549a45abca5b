//! What a launcher makes of a rank that fails, never joins, or has a child that starts an engine too.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use ringway::Engine;

use super::launchers::{HYDRA, OPEN_MPI, launched, under, when_launched};
use super::{config, exchange, failure};
use crate::harness::{PATIENCE, eventually, finish};

/// Long enough for a peer to notice that a rank has left, and exit.
const TIDYING: Duration = Duration::from_millis(700);

fn ringway_run(options: &str) -> String {
    format!("{} run {options} --", env!("CARGO_BIN_EXE_ringway"))
}

/// Which of a test's cases this rank is in. [`in_case`] says so.
fn case() -> String {
    env::var("CASE").unwrap_or_default()
}

fn in_case(case: &str, launcher: &str) -> String {
    format!("env CASE={case} {launcher}")
}

/// The last rank leaves as its case says, and takes a while to exit with status 7. Each other rank waits for the
/// next, and exits with status 1 as soon as that has left.
fn fail_in_a_chain() {
    let engine = Engine::start(config()).unwrap();
    let world = engine.world();
    world.barrier().unwrap();
    if world.rank() + 1 < world.size() {
        eprintln!("{}", world.recv(world.rank() + 1, 0, &mut [0u8]).unwrap_err());
        process::exit(1);
    }
    match case().as_str() {
        "close" => drop(engine.close()),
        "crash" => process::exit(7),
        // As `?` and a panic do.
        "drop" => drop(engine),
        _ => engine.abort(),
    }
    thread::sleep(if case() == "hang" { 2 * PATIENCE } else { TIDYING });
    eprintln!("the real cause");
    process::exit(7);
}

#[test]
fn the_first_failure_is_shown_and_named_though_other_ranks_exit_first() {
    when_launched(fail_in_a_chain);
    for (case, options) in [("drop", ""), ("close", "--label"), ("abort", "--keep-going")] {
        under(&in_case(case, &ringway_run(&format!("-n 3 --grace 50 {options}"))), "", |code, output| {
            let verdict = output.find("ringway: rank 2 failed (exit status: 7)");
            assert!(code == Some(7) && output.find("ringway: ") == verdict, "{case}: {output}");
            assert!(output[..verdict.unwrap()].contains("the real cause"), "{case}: {output}");
        });
    }
}

#[test]
fn a_rank_whose_close_fails_for_a_peer_that_left_is_not_the_first_failure() {
    when_launched(|| {
        let engine = Engine::start(config()).unwrap();
        let world = engine.world();
        if world.rank() == 0 {
            drop(world.isend(1, 0, vec![0u8; 8 << 20]));
            engine.close().unwrap_err();
            process::exit(1);
        }
        world.probe(0, 0).unwrap();
        engine.close().unwrap();
        thread::sleep(TIDYING);
        process::exit(7);
    });
    under(&ringway_run("-n 2 --grace 50"), "", |code, output| assert_eq!(code, Some(7), "{output}"));
}

#[test]
fn a_rank_that_dies_inside_a_slow_wrapper_is_the_first_failure() {
    when_launched(fail_in_a_chain);
    let wrapper = crate::harness::scratch().join("wrapper");
    fs::write(&wrapper, "\"$@\"; status=$?; if [ $status = 7 ]; then sleep 0.7; fi; exit $status").unwrap();
    let launcher = format!("{} sh {}", ringway_run("-n 2 --grace 50"), wrapper.display());
    under(&in_case("crash", &launcher), "", |code, output| {
        assert!(code == Some(7) && output.contains("ringway: rank 1 failed (exit status: 7)"), "{output}");
    });
}

#[test]
fn a_rank_that_gives_up_and_then_hangs_is_named_and_ended() {
    when_launched(fail_in_a_chain);
    under(&in_case("hang", &ringway_run("-n 2 --grace 1")), "", |code, output| {
        assert!(code == Some(1) && output.contains("ringway: rank 1 left the job first"), "{output}");
    });
}

#[test]
fn a_rank_that_closed_earlier_is_not_awaited_when_another_fails_by_itself() {
    when_launched(|| {
        let engine = Engine::start(config()).unwrap();
        let closed = env::temp_dir().join("closed");
        if engine.world().rank() == 0 {
            eventually("rank 1 has closed", || closed.exists());
            process::exit(3);
        }
        engine.close().unwrap();
        fs::write(closed, "").unwrap();
        thread::sleep(2 * PATIENCE);
    });
    under(&ringway_run("-n 2 --grace 100"), "", |code, output| assert_eq!(code, Some(3), "{output}"));
}

#[test]
fn mpi_launchers_let_the_first_failure_be_shown() {
    when_launched(fail_in_a_chain);
    for launcher in [HYDRA, OPEN_MPI] {
        under(&format!("{launcher} -n 2"), "", |code, output| {
            assert!(code != Some(0) && output.contains("the real cause"), "{launcher}: {output}");
        });
    }
}

#[test]
fn hydra_ends_a_job_whose_rank_fails() {
    when_launched(|| {
        let engine = Engine::start(config()).unwrap();
        engine.world().barrier().unwrap();
        if engine.world().rank() == 1 {
            thread::sleep(2 * PATIENCE);
        }
        // It must not keep the launcher's socket open.
        let child = Command::new("sleep").arg("120").spawn();
        if case() == "abort" {
            engine.abort();
        }
        process::exit(if child.is_ok() { 3 } else { 0 });
    });
    for case in ["exit", "abort"] {
        under(&in_case(case, &format!("{HYDRA} -n 2")), "", |code, output| {
            assert_ne!(code, Some(0), "{output}")
        });
    }
}

#[test]
fn mpi_launchers_let_the_others_finish_when_a_rank_succeeds_without_closing() {
    when_launched(|| {
        let engine = Engine::start(config()).unwrap();
        let world = engine.world();
        if world.rank() == 0 {
            process::exit(0);
        }
        world.recv(0, 0, &mut [0u8]).unwrap_err();
        thread::sleep(TIDYING);
        println!("finished");
        engine.close().unwrap();
    });
    for launcher in [HYDRA, OPEN_MPI] {
        under(&format!("{launcher} -n 2"), "", |code, output| {
            assert!(code == Some(0) && output.contains("finished"), "{launcher}: {output}");
        });
    }
}

#[test]
fn ranks_fail_at_once_when_one_exits_before_joining() {
    when_launched(|| {
        let case: Vec<u8> = case().split(',').map(|number| number.parse().unwrap()).collect();
        let [absent, code, earlier_jobs] = case[..] else { unreachable!() };
        (0..earlier_jobs).for_each(|_| Engine::start(config()).unwrap().close().unwrap());
        if env::var("RINGWAY_RANK").unwrap() == absent.to_string() {
            process::exit(code.into());
        }
        // Standard output is written a line at a time, so no other process can split this.
        println!("error: {}", failure(config().start_timeout(2 * PATIENCE)));
        process::exit(1);
    });
    for (absent, code, earlier_jobs, options) in [(1, 0, 0, ""), (0, 0, 1, ""), (2, 5, 0, "--keep-going")] {
        let launcher = ringway_run(&format!("-n 3 {options}"));
        under(&in_case(&format!("{absent},{code},{earlier_jobs}"), &launcher), "", |job_code, output| {
            assert_eq!(job_code, Some(code.max(1)), "{output}");
            assert!(output.contains(&format!("error: rank {absent} exited before it joined")), "{output}");
        });
    }
}

#[test]
fn a_ranks_child_is_told_at_once_that_its_rank_is_taken() {
    when_launched(|| {
        let config = || config().start_timeout(PATIENCE / 3);
        if case() == "child" {
            return println!("{}", failure(config()));
        }
        let engine = Engine::start(config()).unwrap();
        if case() == "crowded" {
            // Each looks at the first one's lock, which must still be found afterwards.
            (0..14).for_each(|_| Engine::start(config()).unwrap().close().unwrap());
        }
        if engine.world().rank() == 1 {
            // The shell stays between the two.
            let mut child = Command::new("sh");
            assert!(
                child
                    .args(["-c", "CASE=child \"$@\"; true", "sh"])
                    .args(env::args())
                    .status()
                    .unwrap()
                    .success()
            );
        }
        exchange(&engine.world(), 1);
        engine.close().unwrap();
    });
    let refusal = "rank 1 was started twice: it is already taken by process";
    let as_srun = crate::harness::scratch().join("as-srun");
    let script = "unset MPI_LOCALRANKID MPI_LOCALNRANKS; export SLURM_PROCID=$PMI_RANK SLURM_STEP_NUM_TASKS=2 \
        SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost SLURM_TASK_PID=$$; exec \"$@\"";
    fs::write(&as_srun, script).unwrap();
    let pmi2 = format!("{HYDRA} -n 2 sh {}", as_srun.display());
    let crowded = in_case("crowded", &ringway_run("-n 2"));
    for launcher in [crowded, format!("{HYDRA} -n 2"), format!("{OPEN_MPI} -n 2"), pmi2] {
        under(&launcher, "", |code, output| assert!(code == Some(0) && output.contains(refusal), "{output}"));
    }
    for variables in [
        "RINGWAY_SIZE=2 RINGWAY_ROOT=127.0.0.1:7400 RINGWAY_RANK",
        "WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 RANK",
    ] {
        let mut ranks = [0, 1].map(|rank| launched(&format!("env {variables}={rank}")));
        crate::harness::in_namespace("", || {
            let [_, ended] = ranks.each_mut().map(|rank| rank.spawn().unwrap()).map(finish);
            assert!(ended.code == Some(0) && ended.stdout.contains(refusal), "{ended:?}");
        });
    }
}

#[test]
fn a_rank_may_start_several_engines_and_its_script_several_programs() {
    when_launched(|| {
        let first = Engine::start(config()).unwrap();
        let second = Engine::start(config()).unwrap();
        first.close().unwrap();
        // One rank is still in each job when the others begin the next.
        let close_last = |engine: Engine| {
            thread::sleep(TIDYING / 3 * u32::from(engine.world().rank() == 1));
            engine.close().unwrap();
        };
        close_last(second);
        close_last(Engine::start(config()).unwrap());
    });
    let twice = crate::harness::scratch().join("twice");
    fs::write(&twice, "\"$@\" && \"$@\"").unwrap();
    // Under Open MPI a second program would follow a disconnection, which PMIx's server may miscount.
    for launcher in [format!("{} sh {}", ringway_run("-n 3"), twice.display()), format!("{OPEN_MPI} -n 3")] {
        under(&launcher, "", |code, output| assert_eq!(code, Some(0), "{output}"));
    }
}

#[test]
fn a_rank_that_has_closed_under_open_mpi_holds_up_no_later_program() {
    when_launched(|| {
        let start = || Engine::start(config().start_timeout(PATIENCE / 3)).unwrap();
        let first = start();
        if case() == "parent" {
            // A rank with two engines stays connected. The child thus follows no disconnection, which PMIx's
            // server may miscount.
            let second = start();
            first.close().unwrap();
            second.close().unwrap();
            let mut child = Command::new(env::current_exe().unwrap());
            return assert!(child.args(env::args().skip(1)).env("CASE", "child").status().unwrap().success());
        }
        exchange(&first.world(), 1);
        first.close().unwrap();
        if case() == "alone" {
            let sockets = || fs::read_to_string("/proc/thread-self/net/unix").unwrap();
            eventually("no lock is left to wait for", || !sockets().contains("@ringway-lock"));
        }
    });
    for case in ["parent", "alone"] {
        under(&in_case(case, &format!("{OPEN_MPI} -n 2")), "", |code, output| {
            assert_eq!(code, Some(0), "{case}: {output}")
        });
    }
}
