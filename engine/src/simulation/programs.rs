//! Programs that would finish if every send were synchronous. They wait with no timeout, and each rank closes
//! as soon as it is done, so a deadlock or a lost wake-up keeps the simulation from ending.

use std::rc::Rc;

use fastrand::Rng;

use super::caller::{Asking, Caller, Letter, Live, Patience, leave};
use super::cluster::Cluster;
use super::history::{End, History, Way, Wish};
use super::setup::Setup;
use super::threads::{self, Joiner};
use super::{chance, for_each_seed, pick, reference};

#[derive(Clone, Copy)]
enum Step {
    Send(Letter),
    StartSend(Letter),
    /// Gets the message of about this length, in any way that waits for it.
    Take(Wish, usize),
    StartReceive(Wish, usize),
    WaitAll,
    /// Returns with whatever is in flight, as a `?` does.
    GiveUp,
}

/// What goes wrong in a job.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    None,
    Harm,
    /// Some ranks give up at some step, and leave in this way.
    GivingUp(Way),
}

/// Each rank's steps on one communicator.
type Program = Vec<Vec<Step>>;

#[test]
fn correct_programs_finish_and_close_without_an_error() {
    for_each_seed(400, |rng| simulate(rng, Trouble::None));
}

#[test]
fn correct_programs_end_despite_deaths_and_broken_connections() {
    for_each_seed(200, |rng| simulate(rng, Trouble::Harm));
}

#[test]
fn correct_programs_end_though_ranks_give_up_and_close() {
    for_each_seed(200, |rng| simulate(rng, Trouble::GivingUp(Way::Close)));
}

#[test]
fn ranks_that_give_up_without_a_close_are_lost() {
    for_each_seed(100, |rng| simulate(rng, Trouble::GivingUp(Way::Drop)));
}

fn simulate(rng: &mut Rng, trouble: Trouble) {
    let size = pick(rng, &[1, 2, 2, 2, 2, 3, 3, 3, 4, 5, 8]);
    let mut setup = Setup::draw(rng, size);
    if trouble == Trouble::Harm {
        setup.add_harm(rng);
    }
    // The news of a loss may fail any wildcard, whose message would then never be received. And a wildcard waits
    // on for others when its sender has given up.
    let has_any_source = trouble == Trouble::None;
    // A rank leaves once all its threads have returned, so one that gave up would hold up the others' peers.
    let threads = if matches!(trouble, Trouble::GivingUp(_)) { 1 } else { pick(rng, &[1, 1, 2, 3]) };
    let mut programs: Vec<_> = (0..threads).map(|_| write(&setup, has_any_source, rng)).collect();
    let mut ways = vec![Way::Close; size];
    if let Trouble::GivingUp(way) = trouble {
        for _ in 0..pick(rng, &[1, 1, 2, size]) {
            let rank = rng.usize(..size);
            ways[rank] = way;
            let steps = &mut programs[0][rank];
            steps.insert(rng.usize(..=steps.len()), Step::GiveUp);
        }
    }
    Cluster::simulate(setup, rng, move |cluster| {
        let history = History::new(size);
        let (shared, record) = (cluster.clone(), history.clone());
        cluster.on_every_rank(move |engine, mut rng| {
            let (world, rank) = (engine.world(), engine.world().rank());
            let comms: Vec<_> = programs.iter().map(|_| world.dup().expect("it is not forked")).collect();
            let start = |(comm, program): (usize, &Program)| {
                let (caller, rng) = (Caller::new(&shared, &record, &comms), rng.fork());
                let steps = program[rank].clone();
                threads::spawn("caller", Some(rank), move || run(caller, comm, &steps, rng))
            };
            let callers: Vec<_> = programs.iter().enumerate().map(start).collect();
            let unfinished: Vec<_> = callers.into_iter().map(Joiner::join).collect();
            leave(engine, &record, ways[rank]);
            for (mut caller, live) in unfinished {
                live.into_iter().for_each(|live| finish(&mut caller, live, &mut rng));
            }
        });
        conclude(&history, cluster, trouble);
    });
}

fn conclude(history: &History, cluster: &Rc<Cluster>, trouble: Trouble) {
    reference::check(history, cluster);
    let annals = history.0.borrow();
    let failed = annals.records.iter().find(|record| matches!(record.end, End::Failed(_)));
    assert!(
        trouble != Trouble::None || failed.is_none(),
        "a request of a correct program failed: {failed:?}"
    );
}

/// Every rank goes through the same phases, so the earliest unfinished phase can always finish.
fn write(setup: &Setup, has_any_source: bool, rng: &mut Rng) -> Program {
    let mut program = vec![Vec::new(); setup.size()];
    let mut tags = 0..;
    for _ in 0..rng.usize(1..6) {
        let count = pick(rng, &[1, 1, 4, 12]);
        let [busy_source, busy_dest] = [(); 2].map(|()| rng.usize(..setup.size()));
        let draw = |tag| {
            let [source, dest] = [busy_source, busy_dest]
                .map(|busy| if rng.bool() { busy } else { rng.usize(..setup.size()) });
            (source, Letter { dest, tag, len_bytes: setup.draw_len(rng), synchronous: chance(rng, 15) })
        };
        let mut letters: Vec<_> = tags.by_ref().take(count).map(draw).collect();
        // A wildcard fails once all other ranks are gone, even if this one will yet send to itself.
        let wish = |source, letter: Letter, rng: &mut Rng| Wish {
            source: (!has_any_source || source == letter.dest || rng.bool()).then_some(source),
            tag: Some(letter.tag),
        };
        match rng.u8(..3) {
            // One blocking pair after another.
            0 => {
                for (source, letter) in letters.into_iter().filter(|(source, letter)| *source != letter.dest)
                {
                    let next = Wish { source: Some(source), tag: None };
                    let wish = if rng.bool() { next } else { wish(source, letter, rng) };
                    program[source].push(Step::Send(letter));
                    program[letter.dest].push(Step::Take(wish, letter.len_bytes));
                }
            }
            // All sends first, then the receives in another order.
            1 => {
                letters.iter().for_each(|&(source, letter)| program[source].push(Step::StartSend(letter)));
                if rng.bool() {
                    letters.reverse()
                } else {
                    rng.shuffle(&mut letters)
                }
                for (source, letter) in letters {
                    program[letter.dest].push(Step::Take(wish(source, letter, rng), letter.len_bytes));
                }
            }
            // All receives first.
            _ => {
                for &(source, letter) in &letters {
                    program[letter.dest]
                        .push(Step::StartReceive(wish(source, letter, rng), letter.len_bytes));
                }
                rng.shuffle(&mut letters);
                letters.iter().for_each(|&(source, letter)| program[source].push(Step::Send(letter)));
            }
        }
        program.iter_mut().filter(|_| rng.bool()).for_each(|steps| steps.push(Step::WaitAll));
    }
    program
}

/// Returns what is still in flight.
fn run(mut caller: Caller, comm: usize, steps: &[Step], mut rng: Rng) -> (Caller, Vec<Live>) {
    let mut live = Vec::new();
    for &step in steps.iter().chain([&Step::WaitAll]) {
        caller.cluster.tempt_fate(8);
        if chance(&mut rng, 10) {
            caller.cluster.linger();
        }
        match step {
            Step::Send(letter) => caller.send(comm, letter),
            Step::StartSend(letter) => {
                let send = caller.start_send(comm, letter);
                live.push(send);
            }
            Step::Take(wish, len_bytes) => take(&mut caller, comm, wish, len_bytes, &mut rng),
            Step::StartReceive(wish, len_bytes) => live.push(caller.ask(comm, wish, Asking::Into(len_bytes))),
            Step::WaitAll => live.drain(..).for_each(|live| finish(&mut caller, live, &mut rng)),
            Step::GiveUp => break,
        }
    }
    (caller, live)
}

fn take(caller: &mut Caller, comm: usize, wish: Wish, len_bytes: usize, rng: &mut Rng) {
    let asking = match rng.u8(..8) {
        0 => Asking::ToFit,
        1 => Asking::Claim,
        2 => Asking::Probe,
        way => {
            let mut pause = caller.cluster.draw_delay();
            while way == 3 && !caller.try_probe(comm, wish) {
                threads::sleep(pause);
                pause += pause / 2 + threads::MAX_DAWDLE / 100;
            }
            return caller.recv(comm, wish, len_bytes);
        }
    };
    finish(caller, caller.ask(comm, wish, asking), rng);
    if let Asking::Probe = asking {
        caller.recv(comm, wish, len_bytes);
    } else if let Some(fetch) = caller.use_claim(true) {
        finish(caller, fetch, rng);
    }
}

fn finish(caller: &mut Caller, live: Live, rng: &mut Rng) {
    let patience = pick(rng, &[Patience::Endless, Patience::Endless, Patience::Awaits]);
    assert!(caller.wait(live, patience).is_none(), "a wait with no timeout gave up");
}
