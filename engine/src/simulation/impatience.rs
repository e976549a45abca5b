//! A receiver that drops its requests at any moment still gets every message, in order, or a prefix of them if its
//! sender is lost.

use std::rc::Rc;

use fastrand::Rng;

use super::buffer::payload;
use super::cluster::Cluster;
use super::setup::Setup;
use super::{for_each_seed, pick};
use crate::{Comm, Error, Result, Source, Tag};

#[test]
fn dropped_receives_lose_no_message_and_change_no_order() {
    for_each_seed(200, |rng| {
        let mut setup = Setup::draw(rng, 2);
        let is_harmed = rng.bool();
        if is_harmed {
            setup.add_harm(rng);
        }
        let lens: Vec<usize> = (0..12).map(|_| setup.draw_len(rng)).collect();
        Cluster::simulate(setup, rng, move |cluster| {
            let shared = cluster.clone();
            cluster.on_every_rank(move |engine, mut rng| {
                let world = engine.world();
                let mut is_whole = true;
                for (number, &len) in lens.iter().enumerate() {
                    if world.rank() == 1 {
                        drop(world.isend(0, number as u64 % 2, shared.arena.holding(payload(number, len))));
                        continue;
                    }
                    shared.tempt_fate(15);
                    (0..pick(&mut rng, &[0, 1, 3])).for_each(|_| lose_patience(&world, &shared, &mut rng));
                    match world.recv_vec::<u8>(1, Tag::Any) {
                        Ok(done) => {
                            assert!(is_whole && done.buffer == payload(number, len), "message {number}")
                        }
                        Err(Error::PeerLost { .. }) if is_harmed => is_whole = false,
                        Err(error) => panic!("message {number}: {error}"),
                    }
                }
                let closed: Result<()> = engine.close();
                assert!(is_harmed || closed.is_ok(), "{closed:?}");
            });
            cluster.settle();
        });
    });
}

/// Posts a few receives, and drops them after a while. Should one pass its message to another that is dropped later,
/// that passes it on again.
fn lose_patience(world: &Comm, cluster: &Rc<Cluster>, rng: &mut Rng) {
    let post = |_| {
        let source = if rng.bool() { Source::Any } else { Source::Rank(1) };
        match rng.u8(..3) {
            0 => world.irecv_vec::<u8>(source, Tag::Any).erase(),
            1 => world.iclaim(source, Tag::Any).erase(),
            _ => world.irecv(source, Tag::Any, vec![0u8; cluster.setup.longest_bytes()]).erase(),
        }
    };
    let mut requests: Vec<_> = (0..pick(&mut cluster.fork_rng(), &[1, 1, 3])).map(post).collect();
    rng.shuffle(&mut requests);
    for request in requests {
        cluster.linger();
        drop(request);
    }
}
