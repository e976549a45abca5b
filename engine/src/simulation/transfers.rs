//! Long messages between two ranks, with a fault aimed at the worst moment: lent pages lie unread at a receiver
//! that has stopped, or a lane breaks that the sender believes it is done with.

use std::rc::Rc;

use fastrand::Rng;
use ringway_transport::WayPolicy;

use super::caller::{Asking, Caller, Letter, Patience, leave};
use super::cluster::Cluster;
use super::history::{History, Way, Wish};
use super::setup::{PEER_TIMEOUT, Setup};
use super::{for_each_seed, pick, reference, threads};

const MESSAGES: u64 = 3;
const LONGEST_BYTES: usize = 140_000;

#[test]
fn a_broken_transfer_ends_and_never_delivers_later_bytes() {
    break_transfers([0, 1]);
}

#[test]
fn a_broken_transfer_through_shared_memory_ends_and_never_delivers_later_bytes() {
    break_transfers([0, 0]);
}

fn break_transfers(hosts: [usize; 2]) {
    for_each_seed(150, |rng| {
        let mut setup = Setup { hosts: hosts.into(), ..Setup::draw(rng, 2) };
        setup.tuning.way_policy = pick(rng, &[WayPolicy::Auto, WayPolicy::Auto, WayPolicy::Never]);
        (setup.tuning.chunk_bytes, setup.conditions.window_bytes) = (pick(rng, &[1 << 16, 1 << 20]), 1 << 20);
        (setup.tuning.peer_timeout, setup.same_host) = (Some(PEER_TIMEOUT), true);
        setup.conditions.latency = setup.conditions.latency.max(threads::MAX_DAWDLE / 8);
        setup.has_dead_route = false;
        setup.add_harm(rng);
        Cluster::simulate(setup, rng, |cluster| {
            let history = History::new(2);
            let (shared, record) = (cluster.clone(), history.clone());
            cluster.on_every_rank(move |engine, rng| {
                let caller = Caller::new(&shared, &record, &[engine.world()]);
                if caller.rank == 0 {
                    send(caller, &shared, rng)
                } else {
                    receive(caller)
                }
                leave(engine, &record, Way::Close);
            });
            reference::check(&history, cluster);
        });
    });
}

fn send(mut caller: Caller, cluster: &Rc<Cluster>, mut rng: Rng) {
    for tag in 0..MESSAGES {
        let letter = Letter { dest: 1, tag, len_bytes: rng.usize(70_001..LONGEST_BYTES), synchronous: false };
        let lent_bytes = || cluster.tally().lent_bytes + cluster.tally().pulled_bytes;
        let earlier_bytes = lent_bytes();
        // The last message is the one that the sender closes behind.
        cluster.tempt_fate(if tag == MESSAGES - 1 { 100 } else { 0 });
        let mut live = Some(caller.start_send(0, letter));
        // A caller that waited would send the payload itself, on the control connection.
        for _ in 0..100 {
            threads::sleep(cluster.setup.conditions.latency / 4);
            live = live.and_then(|live| caller.wait(live, Patience::None));
            if live.is_none() || lent_bytes() > earlier_bytes {
                break;
            }
        }
        threads::freeze(1, cluster.setup.conditions.latency * 40);
        threads::sleep(cluster.setup.conditions.latency * rng.u32(..3));
        cluster.tempt_fate(30);
        live.and_then(|live| caller.wait(live, Patience::Endless));
    }
}

fn receive(mut caller: Caller) {
    for tag in 0..MESSAGES {
        let live = caller.ask(0, Wish { source: Some(0), tag: Some(tag) }, Asking::Into(LONGEST_BYTES));
        caller.wait(live, Patience::Endless);
    }
}
