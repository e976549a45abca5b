//! The examples, started as their own instructions say.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use image::{Rgb, RgbImage};

use crate::harness::{self, Ended, Job, Signal, finish, ringway, scratch};

/// None if the example is not built: `cargo test` builds them, but not when it is given `--test`.
fn example(name: &str) -> Option<PathBuf> {
    let program = Path::new(env!("CARGO_BIN_EXE_ringway")).with_file_name("examples").join(name);
    if !program.exists() {
        harness::skip("it needs `cargo build --examples` first");
        return None;
    }
    Some(program)
}

fn run_example(ranks: usize, name: &str, argument: impl AsRef<Path>) -> Option<Ended> {
    let program = example(name)?;
    Some(finish(ringway(&format!("run -n {ranks} --")).arg(program).arg(argument.as_ref()).spawn().unwrap()))
}

#[test]
fn frames_deals_generated_frames() {
    let Some(ended) = run_example(3, "frames", "2") else { return };
    assert!(ended.code == Some(0) && ended.stdout.contains("2 frames, 5.5 MB, all checked"), "{ended:?}");
}

#[test]
fn frames_deals_a_folder_and_names_a_file_that_it_cannot_decode() {
    for (number, name) in (1..).zip(["a.png", "b.jpg", "c.PNG", "d.png", "e.png", "f.png"]) {
        let frame = RgbImage::from_fn(40 * number, 90, |x, y| Rgb([x as u8, y as u8, number as u8]));
        frame.save(scratch().join(name)).unwrap();
    }
    fs::write(scratch().join("notes.txt"), "not a frame").unwrap();
    let Some(ended) = run_example(3, "frames", scratch()) else { return };
    assert!(ended.code == Some(0) && ended.stdout.contains("master: 6 frames"), "{ended:?}");

    fs::write(scratch().join("broken.png"), "not a frame").unwrap();
    let ended = run_example(3, "frames", scratch()).unwrap();
    assert!(ended.code == Some(1) && ended.stderr.contains("broken.png"), "{ended:?}");
}

#[test]
fn the_examples_of_many_ranks_check_their_own_results() {
    for (name, count, words) in [
        ("gather", "20", "20 jobs from 3 workers, all checked"),
        ("render", "20", "20 frames on 5 ranks, all checked"),
        ("flood", "5000", "20000 operations, all checked"),
        ("farm", "10", "78498 primes below 1000000, all checked"),
    ] {
        let Some(ended) = run_example(5, name, count) else { return };
        assert!(ended.code == Some(0) && ended.stdout.contains(words), "{ended:?}");
    }
}

/// Runs `farm` with `worker` in the place of rank 2, which must fail with a task in hand.
fn assert_farm_survives(job: Job, worker: impl Fn()) {
    let Some(farm) = example("farm") else { return };
    let printed = job.set("backend", "auto").run_processes(|rank| {
        if rank < 2 {
            panic!("{}", Command::new(&farm).arg("3").exec());
        }
        worker();
    });
    let words = ["worker 2 is lost", "25997 primes below 300000, all checked"];
    assert!(words.iter().all(|words| printed[0].contains(words)), "{printed:?}");
}

#[test]
fn farm_deals_a_dead_workers_task_again() {
    assert_farm_survives(Job::new(3).expect_killed(2), || {
        let engine = harness::start();
        engine.world().recv(0, ringway::Tag::Any, &mut [0u64]).unwrap();
        harness::signal(2, Signal::KILL);
    });
}

#[test]
fn farm_deals_a_task_again_when_its_worker_returns_an_error() {
    let work = || -> Result<(), Box<dyn std::error::Error>> {
        let engine = harness::start();
        engine.world().recv(0, ringway::Tag::Any, &mut [0u64])?;
        fs::read(scratch().join("an input that is missing"))?;
        Ok(engine.close()?)
    };
    assert_farm_survives(Job::new(3), || assert!(work().unwrap_err().is::<std::io::Error>()));
}

#[test]
fn a_file_read_with_tokio_uring_arrives_whole() {
    if let Err(error) = io_uring::IoUring::new(2) {
        return harness::skip(&format!("io_uring is refused here: {error}"));
    }
    for bytes in [0, 3_500_000] {
        let path = scratch().join("file");
        fs::write(&path, (0..bytes).map(|index| (index % 251) as u8).collect::<Vec<_>>()).unwrap();
        let Some(ended) = run_example(2, "tokio_uring_file", path) else { return };
        assert!(
            ended.code == Some(0) && ended.stdout.contains(&format!("received {bytes} bytes")),
            "{ended:?}"
        );
    }
}

#[test]
fn a_short_soak_of_eight_ranks_checks_every_payload() {
    let Some(ended) = run_example(8, "soak", "3") else { return };
    assert!(ended.code == Some(0) && ended.stdout.contains("every payload was checked"), "{ended:?}");
}
