//! Random calls from several threads on each rank, in rounds. After each round the job comes to rest with no
//! call from anybody, and must then have done all that an unbounded matcher would.

use std::rc::Rc;

use fastrand::Rng;

use super::caller::{Asking, Caller, Letter, Live, Patience, leave};
use super::cluster::{Cluster, Summary};
use super::history::{History, Way, Wish};
use super::setup::Setup;
use super::threads::{self, Joiner};
use super::{chance, for_each_seed, pick, reference};
use crate::Engine;

/// The leanings that all callers of one job share. Chances are in percent.
#[derive(Clone, Copy)]
struct Taste {
    comms: usize,
    tags: u64,
    any_source_percent: u8,
    any_tag_percent: u8,
    cancel_percent: u8,
    /// That a message goes to rank 0, which makes it pace its senders.
    fan_in_percent: u8,
    /// Every message then shows in any buffer, since nothing else tells what a dropped receive took.
    drops_receives: bool,
}

struct Player {
    caller: Caller,
    live: Vec<Live>,
    taste: Taste,
    rng: Rng,
}

#[test]
fn random_calls_end_as_an_unbounded_matcher_allows() {
    let mut reached = [false; 4];
    for_each_seed(900, |rng| {
        let tally = simulate(rng, false).tally;
        let counts = [tally.lent_bytes, tally.zero_copy_bytes, tally.memory_refusals, tally.pulled_bytes];
        reached = std::array::from_fn(|way| reached[way] || counts[way] > 0);
    });
    assert!(super::chosen_seeds().is_some() || reached == [true; 4], "some way to send was never tried");
}

#[test]
fn deaths_and_broken_connections_fail_only_their_own_requests() {
    for_each_seed(600, |rng| _ = simulate(rng, true));
}

#[test]
fn a_seed_replays_exactly() {
    for_each_seed(20, |rng| assert_eq!(simulate(&mut rng.clone(), true), simulate(rng, true)));
}

fn simulate(rng: &mut Rng, is_harmed: bool) -> Summary {
    let size = pick(rng, &[1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5, 6]);
    let mut setup = Setup::draw(rng, size);
    if is_harmed {
        setup.add_harm(rng);
    }
    let taste = Taste {
        comms: pick(rng, &[1, 1, 2]),
        tags: pick(rng, &[1, 2, 4]),
        any_source_percent: pick(rng, &[0, 30, 80]),
        any_tag_percent: pick(rng, &[0, 30, 60]),
        cancel_percent: pick(rng, &[0, 30, 100]),
        fan_in_percent: pick(rng, &[0, 80]),
        drops_receives: chance(rng, 25),
    };
    Cluster::simulate(setup, rng, move |cluster| direct(cluster, taste, is_harmed))
}

fn direct(cluster: &Rc<Cluster>, taste: Taste, is_harmed: bool) {
    let (history, mut rng) = (History::new(cluster.setup.size()), cluster.fork_rng());
    let mut engines = cluster.on_every_rank(|engine, _| Some(engine));
    let mut players = Vec::new();
    for engine in engines.iter().flatten() {
        let comms = [engine.world(), engine.world().dup().expect("it is not forked")];
        for _ in 0..pick(&mut rng, &[1, 1, 2]) {
            let caller = Caller::new(cluster, &history, &comms);
            players.push(Player { caller, live: Vec::new(), taste, rng: rng.fork() });
        }
    }
    let mut closers = Vec::new();
    for rounds_left in (0..rng.usize(2..5)).rev() {
        let closing_percent = if rounds_left == 0 { 100 } else { pick(&mut rng, &[0, 0, 0, 30]) };
        for engine in engines.iter_mut().filter(|_| chance(&mut rng, closing_percent)) {
            closers.extend(engine.take().map(|engine| start_closing(engine, cluster, &history, is_harmed)));
        }
        let steps = rng.usize(..120) / players.len();
        let start =
            |player: Player| threads::spawn("caller", Some(player.caller.rank), move || player.play(steps));
        players = players.into_iter().map(start).collect::<Vec<_>>().into_iter().map(Joiner::join).collect();
        if rounds_left == 0 {
            closers.drain(..).for_each(Joiner::join);
        }
        cluster.settle();
        players.iter_mut().for_each(Player::collect);
        reference::check(&history, cluster);
    }
}

fn start_closing(engine: Engine, cluster: &Rc<Cluster>, history: &History, may_hurry: bool) -> Joiner<()> {
    let (cluster, history) = (cluster.clone(), history.clone());
    threads::spawn("closer", Some(engine.world().rank()), move || {
        cluster.linger();
        cluster.linger();
        let mut rng = cluster.fork_rng();
        let hasty = pick(&mut rng, &[Way::CloseWithin(cluster.draw_delay()), Way::Drop]);
        leave(engine, &history, if may_hurry && chance(&mut rng, 30) { hasty } else { Way::Close });
    })
}

impl Player {
    fn play(mut self, steps: usize) -> Player {
        // A round in which a rank mostly sends, or mostly asks, fills the queues.
        let send_percent = pick(&mut self.rng, &[10, 50, 50, 90]);
        for _ in 0..steps {
            self.caller.cluster.tempt_fate(3);
            match self.rng.u8(..20) {
                0..12 if chance(&mut self.rng, send_percent) => self.send(),
                0..12 => self.ask(),
                12..14 => self.caller.cluster.linger(),
                14 => self.live.extend(self.caller.use_claim(chance(&mut self.rng, 80))),
                _ => self.revisit(),
            }
        }
        self
    }

    fn send(&mut self) {
        let (setup, rng) = (&self.caller.cluster.setup, &mut self.rng);
        let len_bytes = setup.draw_len(rng).max(if self.taste.drops_receives { 8 } else { 0 });
        let (tag, synchronous) = (rng.u64(..self.taste.tags), chance(rng, 15));
        let fans_in = self.caller.rank != 0 && chance(rng, self.taste.fan_in_percent);
        let letter = Letter { dest: if fans_in { 0 } else { self.draw_peer() }, tag, len_bytes, synchronous };
        self.live.push(self.caller.start_send(self.rng.usize(..self.taste.comms), letter));
    }

    fn ask(&mut self) {
        let peer = self.draw_peer();
        let (setup, rng, taste) = (&self.caller.cluster.setup, &mut self.rng, self.taste);
        let source = (!chance(rng, taste.any_source_percent)).then_some(peer);
        let wish = Wish { source, tag: (!chance(rng, taste.any_tag_percent)).then(|| rng.u64(..taste.tags)) };
        let comm = rng.usize(..taste.comms);
        let asking = match rng.u8(..12) {
            0 | 1 => {
                self.caller.try_probe(comm, wish);
                return;
            }
            2 => Asking::Probe,
            3 => Asking::Claim,
            4 => Asking::ToFit,
            5 if !taste.drops_receives => Asking::Into(setup.draw_len(rng)),
            _ => Asking::Into(setup.longest_bytes() + 500),
        };
        self.live.push(self.caller.ask(comm, wish, asking));
    }

    /// Does something to a request in flight, and most often to a recent one.
    fn revisit(&mut self) {
        let Some(last) = self.live.len().checked_sub(1) else { return };
        let live = self.live.remove(if self.rng.bool() { last } else { self.rng.usize(..=last) });
        let kept = match self.rng.u8(..6) {
            0 | 1 if chance(&mut self.rng, self.taste.cancel_percent) => {
                self.caller.cancel(&live);
                Some(live)
            }
            2 => self.caller.abandon(live, self.taste.drops_receives),
            3 => self.caller.wait(live, Patience::None),
            _ => self.caller.wait(live, Patience::For(self.caller.cluster.draw_delay())),
        };
        self.live.extend(kept);
    }

    fn draw_peer(&mut self) -> usize {
        let size = self.caller.cluster.setup.size();
        let step = if size == 1 || chance(&mut self.rng, 8) { 0 } else { self.rng.usize(1..size) };
        (self.caller.rank + step) % size
    }

    fn collect(&mut self) {
        self.live = self.live.drain(..).filter_map(|live| self.caller.wait(live, Patience::None)).collect();
        self.caller.bury_orphans();
    }
}
