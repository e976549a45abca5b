//! Many ranks connecting at once.

use std::fs::File;
use std::thread;
use std::time::Duration;

use ringway::{Comm, Error, LaneKind, Source, Tag};
use rustix::process::{Rlimit, getrlimit, setrlimit};

use crate::harness::{self, Job, PATIENCE, Resource, process};

/// A rank that has neighbours maps the two pages of its board, and for each lane the segment and another board.
fn shared_mappings(lanes: usize) -> usize {
    2 * lanes.min(1) + 3 * lanes
}

#[test]
fn simultaneous_first_messages_make_one_link_per_pair() {
    // A hundred times in each kind of job.
    let printed = Job::new(8).set("log", "warn").deadline(3 * PATIENCE).run_processes(|rank| {
        let peers = || (0..8).filter(move |&peer| peer != rank);
        for _ in 0..100 {
            let engine = harness::start();
            let world = engine.world();
            (0..3).for_each(|tag| peers().for_each(|peer| drop(world.isend(peer, tag, vec![rank]))));
            for (peer, tag) in peers().flat_map(|peer| (0..3).map(move |tag| (peer, tag))) {
                let done = world.recv_vec::<usize>(peer, Tag::Any).unwrap();
                assert_eq!((done.status.tag, done.buffer), (tag, vec![peer]));
            }
            let over_tcp = world.stats().peers.iter().filter(|peer| peer.lane == Some(LaneKind::Tcp)).count();
            harness::eventually("there is a listener and a link to each peer", || {
                process::sockets().len() == 1 + over_tcp
                    && process::mappings("ringway-lane") == shared_mappings(7 - over_tcp)
            });
            assert_eq!(world.stats().refused_connections, 0);
            peers().for_each(|peer| _ = world.send::<u8>(peer, 3, &[]).unwrap());
            peers().for_each(|peer| assert_eq!(world.recv_vec::<u8>(peer, Tag::Any).unwrap().status.tag, 3));
            engine.close().unwrap();
        }
    });
    assert_eq!(printed.concat(), "");
}

#[test]
fn a_hundred_peers_against_64_descriptors_get_an_error_that_names_the_limit_and_the_need() {
    const SIZE: usize = 101;
    const HELLO: u64 = 0;
    const TOKEN: u64 = 1;
    let explains = |error: &Error| {
        matches!(error, Error::NoConnection { .. }) && error.to_string().contains("needs up to 3")
    };
    // A rank that lacks descriptors for shared memory goes on to TCP.
    let job = |shared_memory| Job::new(SIZE).set("shared_memory", shared_memory).deadline(3 * PATIENCE);
    let body = |world: &Comm| {
        let (rank, next) = (world.rank(), (world.rank() + 1) % SIZE);
        // It goes round the ring, on links that exist from the start.
        let pass_token = || {
            let receive = || world.recv::<u8>((rank + SIZE - 1) % SIZE, TOKEN, &mut []).unwrap();
            (rank > 0).then(receive);
            world.send::<u8>(next, TOKEN, &[]).unwrap();
            (rank == 0).then(receive);
        };
        if rank > 0 {
            pass_token();
            let refusal = world.send::<u8>(0, HELLO, &[]).err();
            assert!(refusal.as_ref().is_none_or(explains), "{refusal:?}");
            (0..2).for_each(|_| pass_token());
            return refusal.into_iter().for_each(|_| _ = world.send::<u8>(0, HELLO, &[]).unwrap());
        }
        let usual = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..usual }).unwrap();
        (0..2).for_each(|_| pass_token());
        let before = process::cpu_time();
        thread::sleep(Duration::from_millis(500));
        assert!(process::cpu_time() - before < Duration::from_millis(50), "it spins");

        setrlimit(Resource::Nofile, usual).unwrap();
        pass_token();
        let (mut greeted, mut refusals) = (0, 0);
        while greeted < SIZE - 1 {
            match world.recv::<u8>(Source::Any, HELLO, &mut []) {
                Ok(_) => greeted += 1,
                Err(error) if explains(&error) && error.to_string().contains("limit of 64") => refusals += 1,
                Err(error) => panic!("{error}"),
            }
        }
        assert!(refusals > 0);
    };
    job("off").run(body);
    job("auto").set("backend", "auto").run(body);
}

/// Leaves rank 0 of two with no descriptor to spare, while the files live.
pub fn use_up_descriptors(world: &Comm) -> Vec<File> {
    // Lets a dial that crossed at start-up end first, so that its descriptor is taken too.
    world.barrier().unwrap();
    let taken = std::iter::from_fn(|| File::open("/dev/null").ok().filter(|_| world.rank() == 0)).collect();
    world.barrier().unwrap();
    taken
}

#[test]
fn large_messages_cross_an_open_link_when_no_descriptor_is_left() {
    Job::new(2).limit(Resource::Nofile, 64).run(|world| {
        let (peer, _taken) = (1 - world.rank(), use_up_descriptors(world));
        for round in 0..2u8 {
            let mut received = vec![0u8; 8 << 20];
            world.sendrecv(peer, 0, &vec![round + 1; 8 << 20], peer, 0, &mut received).unwrap();
            assert!(received == vec![round + 1; 8 << 20]);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_message_that_takes_longer_than_the_timeout_on_the_control_lane_loses_no_peer() {
    let job = Job::new(2).set("backend", "auto").set("peer_timeout", "3s").on_link("--rate 100mbit");
    job.limit(Resource::Nofile, 64).run(|world| {
        const LEN: usize = 64 << 20;
        let _taken = use_up_descriptors(world);
        match world.rank() {
            0 => _ = world.send(1, 0, &vec![1u8; LEN]).unwrap(),
            _ => assert!(world.recv_vec::<u8>(0, 0).unwrap().buffer == vec![1; LEN]),
        }
        world.barrier().unwrap();
    });
}
