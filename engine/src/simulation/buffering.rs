//! Eager sends finish without a receive while all that waits for their receiver is under half of its budget,
//! whatever went before: floods that skewed the credit, and messages left on communicators that are dropped.

use std::rc::Rc;

use fastrand::Rng;
use ringway_protocol::ENTRY_BYTES;

use super::buffer::payload;
use super::cluster::Cluster;
use super::setup::Setup;
use super::threads::{self, Joiner};
use super::{for_each_seed, pick};
use crate::{Comm, Error, Source, Tag};

/// The lengths of the messages that each rank sends to rank 0.
type Plan = Vec<Vec<usize>>;

#[test]
fn eager_sends_finish_while_under_half_of_the_budget() {
    for_each_seed(150, |rng| {
        let size = rng.usize(1..7);
        let mut setup = Setup::draw(rng, size);
        setup.tuning.memory_budget_bytes = pick(rng, &[0, 1200, 8200, 32 << 10, 100_000, 400_000]);
        Cluster::simulate(setup, rng, |cluster| {
            let (engines, mut rng) = (cluster.on_every_rank(|engine, _| engine), cluster.fork_rng());
            let budget_bytes = cluster.setup.tuning.memory_budget_bytes;
            let fresh =
                || engines.iter().map(|engine| engine.world().dup().expect("it is not forked")).collect();
            let mut left_behind = 0;
            for _ in 0..rng.usize(1..4) {
                let flood = plan(cluster, rng.u64(..=2 * budget_bytes + 2000), &mut rng);
                if rng.bool() {
                    let comms: Vec<Comm> = fresh();
                    let senders = send(&comms, &flood);
                    receive(&comms[0], &flood);
                    senders.into_iter().for_each(Joiner::join);
                } else {
                    left_behind += leave_behind(cluster, fresh(), &flood, &mut rng);
                }
                cluster.settle();
                let (comms, modest): (Vec<Comm>, _) = (fresh(), plan(cluster, budget_bytes / 2, &mut rng));
                send(&comms, &modest).into_iter().for_each(Joiner::join);
                receive(&comms[0], &modest);
            }
            let stats = engines[0].stats();
            assert_eq!((stats.discarded_messages, stats.budget_used_bytes), (left_behind, 0));
            engines.into_iter().for_each(|engine| engine.close().expect("every send has ended"));
        });
    });
}

/// Eager messages from some of the ranks, which together take less than so much of a budget.
fn plan(cluster: &Cluster, mut room_bytes: u64, rng: &mut Rng) -> Plan {
    let mut plan = vec![Vec::new(); cluster.setup.size()];
    let senders: Vec<usize> = (0..rng.usize(1..=plan.len())).map(|_| rng.usize(..plan.len())).collect();
    let longest_bytes = cluster.setup.tuning.eager_limit_bytes.min(pick(rng, &[8, 3000, u64::MAX]));
    while let Some(most_bytes) = room_bytes.checked_sub(ENTRY_BYTES + 1) {
        let len_bytes = rng.u64(..=longest_bytes).min(most_bytes);
        room_bytes -= len_bytes + ENTRY_BYTES;
        plan[pick(rng, &senders)].push(len_bytes as usize);
    }
    plan
}

fn send(comms: &[Comm], plan: &Plan) -> Vec<Joiner<()>> {
    let start = |(comm, lens): (&Comm, &Vec<usize>)| {
        let (comm, lens) = (comm.clone(), lens.clone());
        threads::spawn("sender", Some(comm.rank()), move || {
            lens.iter().for_each(|&len| _ = comm.send(0, 0, payload(len, len)).expect("a send failed"))
        })
    };
    comms.iter().zip(plan).map(start).collect()
}

fn receive(comm: &Comm, plan: &Plan) {
    let mut lens: Vec<_> = plan.iter().map(|lens| lens.iter()).collect();
    for _ in plan.iter().flatten() {
        let done = comm.recv_vec::<u8>(Source::Any, Tag::Any).expect("a receive failed");
        assert_eq!(lens[done.status.source].next().map(|&len| payload(len, len)), Some(&done.buffer[..]));
    }
}

/// Has rank 0 drop its communicator before, while or after the others send on it. Returns how many they sent.
fn leave_behind(cluster: &Rc<Cluster>, mut comms: Vec<Comm>, plan: &Plan, rng: &mut Rng) -> u64 {
    let mut unread = Some(comms.remove(0));
    let mut sends = Vec::new();
    for (comm, &len) in
        comms.iter().zip(&plan[1..]).flat_map(|(comm, lens)| lens.iter().map(move |len| (comm, len)))
    {
        if rng.u8(..20) == 0 {
            cluster.linger();
            unread.take_if(|_| rng.bool());
        }
        let is_synchronous = rng.u8(..10) == 0;
        let start = if is_synchronous { Comm::issend } else { Comm::isend };
        sends.push((is_synchronous, start(comm, 0, 0, payload(len, len))));
    }
    cluster.linger();
    drop(unread);
    let count = sends.len() as u64;
    for (is_synchronous, send) in sends {
        let error = send.wait().err().map(|failed| failed.error);
        assert_eq!(error, is_synchronous.then_some(Error::Discarded { rank: 0 }));
    }
    count
}
