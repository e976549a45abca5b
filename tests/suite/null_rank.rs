//! The rank that stands for "no neighbour".

use ringway::{CompletionQueue, Error, NULL_RANK, Source, Status, Tag, wait_all, wait_any};

use crate::harness::Job;

#[track_caller]
fn assert_empty(status: Status) {
    assert_eq!((status.source, status.tag, status.bytes), (NULL_RANK, 0, 0));
}

#[test]
fn the_ends_of_a_chain_exchange_with_the_null_rank() {
    Job::new(3).run(|world| {
        // Ranks in another order than the job's are translated, and the null rank must not be.
        let chain = world.split(0, -(world.rank() as i64)).unwrap();
        let left = chain.rank().checked_sub(1).unwrap_or(NULL_RANK);
        let right = if chain.rank() + 1 < chain.size() { chain.rank() + 1 } else { NULL_RANK };
        let mut halo = [NULL_RANK];
        let status = chain.sendrecv(right, 1, &[chain.rank()], left, 1, &mut halo).unwrap();
        assert_eq!((status.source, halo), (left, [left]));
    });
}

#[test]
fn every_call_with_the_null_rank_ends_at_once_and_takes_no_message() {
    Job::new(1).run(|world| {
        world.send(0, 1, b"kept").unwrap();
        let mut data = [7u8; 4];
        assert_empty(world.ssend(NULL_RANK, 1, &data).unwrap());
        assert_empty(world.recv(NULL_RANK, 1, &mut data).unwrap());
        assert_empty(world.probe(NULL_RANK, Tag::Any).unwrap());
        assert_empty(world.try_probe(NULL_RANK, 1).unwrap().unwrap());
        assert_empty(world.claim(NULL_RANK, 1).unwrap().recv(&mut data).unwrap());
        assert_empty(world.try_claim(NULL_RANK, 1).unwrap().unwrap().irecv(vec![7u8]).wait().unwrap().status);
        world.scope(|scope| drop(scope.irecv(NULL_RANK, 1, &mut data))).unwrap();
        assert_eq!(data, [7; 4]);
        assert_eq!(world.recv_vec::<u8>(NULL_RANK, 1).unwrap().buffer, b"");

        let post = || vec![world.issend(NULL_RANK, 1, vec![7u8]), world.irecv(NULL_RANK, 1, vec![7u8])];
        let queue = CompletionQueue::new();
        post().into_iter().for_each(|request| queue.cancel(queue.push(request)));
        let mut outcomes = wait_all(post());
        outcomes.extend([wait_any(&mut post()).unwrap().1, queue.wait().unwrap().1]);
        for done in outcomes.into_iter().map(Result::unwrap) {
            assert_empty(done.status);
            assert_eq!(done.buffer, [7]);
        }

        assert!(matches!(world.send(usize::MAX, 1, &data), Err(Error::InvalidArgument(_))));
        assert!(matches!(world.broadcast(NULL_RANK, &mut data), Err(Error::InvalidArgument(_))));
        assert_eq!(world.recv_vec::<u8>(Source::Any, Tag::Any).unwrap().buffer, b"kept");
        assert_eq!(world.try_probe(Source::Any, Tag::Any).ok().flatten(), None);
    });
}
