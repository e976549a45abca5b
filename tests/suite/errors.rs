//! How errors look to the user.

use std::error::Error;
use std::process::Termination;

use ringway::{Config, Engine};

use crate::harness::{self, Job};

#[test]
fn an_error_returned_from_main_shows_its_message() {
    let printed = Job::new(1).run_processes(|_| {
        // `report` is what the runtime calls on the value of `main`.
        let engine = harness::start();
        let world = engine.world();
        world.send(1, 0, b"").map(drop).report();
        Err::<(), Box<dyn Error>>(world.isend(2, 0, vec![0u8]).wait().unwrap_err().into()).report();
        Engine::start(Config::default().progress_threads(0)).map(drop).report();
        engine.close().unwrap();
    });
    for start in ["dest = 1: this communicator has ranks 0 to 0", "dest = 2: this", "progress_threads = "] {
        assert!(printed[0].contains(&format!("Error: {start}")), "{printed:?}");
    }
}
