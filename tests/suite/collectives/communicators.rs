//! `dup`, `split`, `subgroup` and intercommunicators.

use std::thread;

use ringway::{Comm, Error, Op, Source, Tag, wait_all};

use super::{block, total};
use crate::harness::{self, Job, Signal};

#[test]
fn a_duplicate_keeps_its_messages_to_itself() {
    Job::new(2).run(|world| {
        let first = world.dup().unwrap();
        let comms = [world.clone(), world.dup().unwrap(), first.dup().unwrap(), first];
        let other = 1 - world.rank();
        (0u8..).zip(&comms).for_each(|(nth, comm)| drop(comm.isend(other, 7, vec![nth])));
        for (nth, comm) in comms.iter().enumerate().rev() {
            assert_eq!(comm.recv_vec::<u8>(Source::Any, Tag::Any).unwrap().buffer, [nth as u8]);
        }
    });
}

#[test]
fn threads_run_collectives_on_their_own_duplicates() {
    Job::new(3).run(|world| {
        thread::scope(|scope| {
            for (len, comm) in [1, 900, 20_000].map(|len| (len, world.dup().unwrap())) {
                scope.spawn(move || {
                    for _ in 0..20 {
                        let mut data = block(comm.rank(), len);
                        comm.allreduce(&mut data, Op::Sum).unwrap();
                        assert!(data == total(3, len));
                    }
                });
            }
        });
    });
}

#[test]
fn split_groups_by_color_and_orders_by_key() {
    Job::new(5).run(|world| {
        let rank = world.rank();
        let half = world.split(rank as u64 % 2, -(rank as i64)).unwrap();
        let expected: &[usize] = if rank % 2 == 0 { &[4, 2, 0] } else { &[3, 1] };
        let mut members = vec![0; half.size()];
        half.allgather(&[rank], &mut members).unwrap();
        assert_eq!((&members[..], members[half.rank()]), (expected, rank));

        let (next, mut got) = ((half.rank() + 1) % half.size(), [0usize]);
        let status = half.sendrecv(next, 0, &[rank], Source::Any, 0, &mut got).unwrap();
        assert_eq!(members[status.source], got[0]);

        // Equal keys keep the parent's order, and ranks are translated through both levels.
        let again = half.isplit(0, 0).wait().unwrap().buffer.into_comm().unwrap().dup().unwrap();
        again.allgather(&[rank], &mut members).unwrap();
        assert_eq!(members, expected);
        assert_eq!(half.split(rank as u64, 0).unwrap().size(), 1);
    });
}

#[test]
fn a_loss_touches_only_the_communicators_of_the_lost_rank() {
    Job::new(4).expect_killed(3).run(|world| {
        let half = world.split(world.rank() as u64 / 2, 0).unwrap();
        harness::announce(&format!("{} has split", world.rank()));
        match world.rank() {
            3 => {
                (0..3).for_each(|rank| harness::wait_for(&format!("{rank} has split")));
                harness::signal(3, Signal::KILL);
            }
            2 => {
                let error = half.recv(Source::Any, 0, &mut [0u8]).unwrap_err();
                assert!(matches!(error, Error::PeerLost { rank: 1, .. }), "{error}");
                assert!(matches!(half.barrier(), Err(Error::PeerLost { rank: 1, .. })));
            }
            rank => {
                assert!(matches!(world.recv(3, 0, &mut [0u8]), Err(Error::PeerLost { rank: 3, .. })));
                half.sendrecv(1 - rank, 0, &[0u8], Source::Any, 0, &mut [0u8]).unwrap();
                half.barrier().unwrap();
            }
        }
    });
}

#[test]
fn a_subgroup_is_made_by_its_members_alone_in_the_order_listed() {
    Job::new(4).run(|world| {
        let list = [3, 0, 2];
        if world.rank() != 1 {
            // Another list leaves the count of this list's communicators alone.
            (0..world.rank()).for_each(|_| assert_eq!(world.subgroup(&[world.rank()]).unwrap().size(), 1));
            let [first, second] = [(); 2].map(|()| world.subgroup(&list).unwrap());
            let next = (first.rank() + 1) % 3;
            drop([first.isend(next, 0, vec![1u8]), second.isend(next, 0, vec![2u8])]);
            assert_eq!(
                [&second, &first].map(|comm| comm.recv_vec::<u8>(Source::Any, 0).unwrap().buffer),
                [[2], [1]]
            );
            let mut members = [0; 3];
            first.allgather(&[world.rank()], &mut members).unwrap();
            assert_eq!((members, list[first.rank()]), (list, world.rank()));
        }
        // Nor does a subgroup count among its parent's duplicates or collectives.
        world.dup().unwrap().barrier().unwrap();
        world.barrier().unwrap();
    });
}

#[test]
fn a_wrong_list_of_ranks_is_refused_with_its_cause() {
    Job::new(2).run(|world| {
        let (own, other) = (world.rank(), 1 - world.rank());
        let cases: [(&[usize], &str); 4] = [
            (&[], "leaves out rank"),
            (&[other], "leaves out rank"),
            (&[own, other, own], "is listed twice"),
            (&[own, 2], "rank = 2: this communicator has ranks 0 to 1"),
        ];
        for (list, cause) in cases {
            let refused = world.subgroup(list).unwrap_err();
            assert!(matches!(&refused, Error::InvalidArgument(text) if text.contains(cause)), "{refused}");
        }
    });
}

#[test]
fn the_survivors_of_a_loss_go_on_with_collectives_in_a_subgroup() {
    Job::new(5).expect_killed(2).run(|world| {
        harness::meet("started", world.rank(), 5);
        if world.rank() == 2 {
            harness::signal(2, Signal::KILL);
        }
        let error = world.allreduce(&mut block(world.rank(), 100_000), Op::Sum).unwrap_err();
        let Error::PeerLost { rank: lost, .. } = error else { panic!("{error}") };
        let rest = world.subgroup(&(0..5).filter(|&rank| rank != lost).collect::<Vec<_>>()).unwrap();
        for len in [1, 100_000] {
            let mut data = block(rest.rank(), len);
            rest.allreduce(&mut data, Op::Sum).unwrap();
            assert!(data == total(4, len));
        }
        // A receive from any source hears nothing of a rank that is no member.
        let status = rest.sendrecv((rest.rank() + 1) % 4, 0, &[0u8], Source::Any, 0, &mut [0u8]).unwrap();
        assert_eq!(status.source, (rest.rank() + 3) % 4);
    });
}

#[test]
fn an_intercommunicator_addresses_the_other_group() {
    Job::new(5).run(|world| {
        let (left, right): (&[usize], &[usize]) = (&[4, 0], &[1, 3, 2]);
        let (local, remote) = if left.contains(&world.rank()) { (left, right) } else { (right, left) };
        let inter = Comm::from(world.as_raw().intercomm(local, remote, 7).unwrap()).dup().unwrap();
        assert_eq!((local[inter.rank()], inter.size()), (world.rank(), remote.len()));
        let sends: Vec<_> = (0..inter.size()).map(|dest| inter.isend(dest, 0, vec![world.rank()])).collect();
        for (source, &world_rank) in remote.iter().enumerate() {
            let done = inter.recv_vec::<usize>(source, 0).unwrap();
            assert_eq!((done.status.source, done.buffer[0]), (source, world_rank));
        }
        assert!(wait_all(sends).iter().all(Result::is_ok));
        assert!(matches!(inter.barrier(), Err(Error::InvalidArgument(_))));
        assert!(matches!(world.as_raw().intercomm(local, local, 7), Err(Error::InvalidArgument(_))));
    });
}
