//! The deterministic simulator: whole jobs of real engines in one thread, over a simulated network.
//!
//! To add a scenario, call [`for_each_seed`] from a test, draw a [`Setup`](setup::Setup), and give
//! [`Cluster::simulate`](cluster::Cluster::simulate) a script that uses the public interface.

mod buffer;
mod buffering;
mod caller;
mod cluster;
mod collectives;
mod flood;
mod heap;
mod history;
mod impatience;
mod programs;
mod reference;
mod setup;
mod stragglers;
pub(crate) mod sync;
pub(crate) mod threads;
mod traffic;
mod transfers;

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Once};

use fastrand::Rng;

/// One seed, or a range such as `0..100000`, to run instead of each scenario's own.
const SEEDS_VARIABLE: &str = "SIMULATION_SEEDS";

/// A scenario stops after this many seeds have failed.
const MAX_FAILURES: usize = 5;

thread_local! {
    static SEED: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Runs a scenario with the first `count` seeds, or with those that the environment names.
fn for_each_seed(count: u64, mut scenario: impl FnMut(&mut Rng)) {
    static HOOK: Once = Once::new();
    HOOK.call_once(name_seed_on_panic);
    let fails = |&seed: &u64| {
        SEED.set(Some(seed));
        catch_unwind(AssertUnwindSafe(|| scenario(&mut Rng::with_seed(seed)))).is_err()
    };
    let failed: Vec<u64> = chosen_seeds().unwrap_or(0..count).filter(fails).take(MAX_FAILURES).collect();
    SEED.set(None);
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// Prints a line of the story, if one seed is being replayed.
pub(crate) fn narrate(line: std::fmt::Arguments<'_>) {
    if is_replay() && threads::is_simulated() {
        // Buffered payloads would fill the screen.
        println!("{} {:.250}", threads::whereabouts(), line.to_string());
    }
}

fn is_replay() -> bool {
    static IS_REPLAY: LazyLock<bool> =
        LazyLock::new(|| chosen_seeds().is_some_and(|seeds| seeds.end == seeds.start + 1));
    *IS_REPLAY
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var(SEEDS_VARIABLE).ok()?;
    let number = |part: &str| -> u64 {
        part.trim().parse().unwrap_or_else(|_| panic!("{SEEDS_VARIABLE}={text}: give a seed, or FIRST..END"))
    };
    Some(
        text.split_once("..")
            .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end)),
    )
}

/// The engine aborts on some panics, which loses captured output, so this writes past the capture.
fn name_seed_on_panic() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match SEED.take() {
        Some(seed) => {
            let test = std::thread::current().name().unwrap_or("simulation").to_owned();
            let replay = format!("{SEEDS_VARIABLE}={seed} cargo test -p ringway --lib {test} -- --nocapture");
            let trace =
                if is_replay() { std::backtrace::Backtrace::capture().to_string() } else { String::new() };
            let _ = writeln!(std::io::stderr(), "\nseed {seed} {panic}\nreplay it with: {replay}\n{trace}");
        }
        None => usual(panic),
    }));
}

/// One of these, each as likely.
fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn chance(rng: &mut Rng, percent: u8) -> bool {
    rng.u8(..100) < percent
}
