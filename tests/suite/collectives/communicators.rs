//! `dup` and `split`.

use std::thread;

use ringway::{Error, Op, Source, Tag};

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
