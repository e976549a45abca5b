//! The untyped requests that bindings are written on. `collectives/raw.rs` has their collectives.

use std::alloc::Layout;
use std::ptr::{from_mut, from_ref};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use ringway::raw::{Comm, IdError, NotPopped, Queue, RequestId, SendMode, Unread};
use ringway::{Config, Engine, Error, Source, Tag};

use crate::harness::{Job, announce, assert_pattern, eventually, pattern, recv_pattern, wait_for};

/// Counts how often it is woken.
#[derive(Default)]
struct Counter(AtomicUsize);

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// A receive from this rank itself, into memory that the engine allocates.
fn receive(comm: &Comm, tag: u64) -> RequestId {
    // SAFETY: it names no memory, and its id stays with this engine.
    unsafe { comm.irecv_to_fit(comm.rank().into(), tag.into(), Layout::new::<u8>()) }.unwrap()
}

fn alone(body: impl FnOnce(&ringway::Comm, &Comm)) {
    let engine = Engine::start(Config::default()).unwrap();
    body(&engine.world(), engine.world().as_raw());
    engine.close().unwrap();
}

#[test]
fn an_id_is_stale_once_its_request_is_taken_even_if_another_has_its_slot() {
    alone(|world, comm| {
        let (requests, first) = (comm.requests(), receive(comm, 1));
        assert!(requests.test(first).unwrap().is_none() && requests.peek(first).unwrap().is_none());
        world.send(0, 1, b"abc").unwrap();
        assert_eq!(requests.peek(first).unwrap().unwrap().result.unwrap().bytes, 3);
        // SAFETY: the bits are those of a raw request.
        assert_eq!(unsafe { RequestId::from_bits(first.to_bits()) }, first);
        assert_eq!(requests.test(first).unwrap().unwrap().take_array().unwrap().into_vec::<u8>(), b"abc");

        let second = receive(comm, 2);
        for stale in [first, RequestId::NONE] {
            assert_eq!(requests.test(stale).unwrap_err(), IdError::Stale);
            assert_eq!(requests.cancel(stale), Err(IdError::Stale));
            assert_eq!(requests.detach(stale, Unread::Stays, None), Err(IdError::Stale));
            assert_eq!(requests.wait_all(&[second, stale]).unwrap_err(), IdError::Stale);
        }
        assert_eq!(requests.wait_all(&[second, second]).unwrap_err(), IdError::Reserved);
        requests.cancel(second).unwrap();
        assert_eq!(requests.wait(second).unwrap().result(), Err(Error::Cancelled));
        assert_eq!(requests.is_empty(), Ok(true));
    });
}

#[test]
fn waiting_for_some_gives_all_that_are_done_in_the_order_in_which_they_ended() {
    alone(|world, comm| {
        let (requests, ids) = (comm.requests(), [0, 1, 2, 3].map(|tag| receive(comm, tag)));
        assert_eq!(requests.wait_some(&ids, Some(Duration::from_millis(1))).unwrap(), [0usize; 0]);
        [3, 0, 2].into_iter().for_each(|tag| _ = world.send(0, tag, &[0u8]).unwrap());
        assert_eq!(requests.wait_some(&ids, None).unwrap(), [3, 0, 2]);
        assert_eq!(requests.take_any(&ids, None).unwrap().unwrap().0, 3);
        assert_eq!(requests.wait_some(&ids[..3], None).unwrap(), [0, 2]);
    });
}

#[test]
fn only_one_thread_can_take_a_request_but_any_can_watch_or_cancel_it() {
    alone(|_, comm| {
        let (requests, id) = (comm.requests(), receive(comm, 0));
        thread::scope(|scope| {
            let watcher = scope.spawn(|| requests.wait_until_done(id, None));
            let taker = scope.spawn(|| requests.wait(id).unwrap().result());
            let is_reserved = || requests.wait_some(&[id], Some(Duration::ZERO)) == Err(IdError::Reserved);
            eventually("the wait has begun", is_reserved);
            assert_eq!(requests.detach(id, Unread::Stays, None), Err(IdError::Reserved));
            requests.cancel(id).unwrap();
            assert_eq!(taker.join().unwrap(), Err(Error::Cancelled));
            assert!(matches!(watcher.join().unwrap(), Ok(true) | Err(IdError::Stale)));
        });
    });
}

#[test]
fn a_hook_is_woken_once_with_no_call_and_a_removed_one_never() {
    Job::new(2).run(|world| {
        if world.rank() == 1 {
            wait_for("hooked");
            world.send(0, 0, &[7u8]).unwrap();
            return;
        }
        let (requests, mut byte) = (world.as_raw().requests(), [0u8]);
        // SAFETY: the byte outlives the wait below.
        let id = unsafe { world.as_raw().irecv(1.into(), 0.into(), from_mut(&mut byte[..])) }.unwrap();
        let [kept, removed] = [(); 2].map(|()| Arc::new(Counter::default()));
        let [hook, unwanted] = [&kept, &removed].map(|counter| Waker::from(counter.clone()));
        for hook in [&hook, &unwanted, &hook] {
            assert_eq!(requests.add_hook(id, hook), Ok(false));
        }
        requests.remove_hook(id, &unwanted).unwrap();
        announce("hooked");
        eventually("the hook is woken", || kept.0.load(Ordering::Relaxed) > 0);
        assert_eq!(requests.add_hook(id, &hook), Ok(true));
        requests.wait(id).unwrap().result().unwrap();
        assert_eq!((byte, [kept, removed].map(|counter| counter.0.load(Ordering::Relaxed))), ([7], [1, 0]));
    });
}

#[test]
fn a_detached_send_keeps_its_staging_memory_and_its_communicator_until_it_is_done() {
    const LEN: usize = 3_000_000;
    Job::new(2).run(|world| {
        let comm = world.dup().unwrap();
        if world.rank() == 1 {
            wait_for("detached");
            recv_pattern(&comm, 0, 5, LEN);
            return;
        }
        let (requests, staging) = (world.as_raw().requests(), Arc::new(pattern(LEN, 5)));
        // SAFETY: the request owns the memory before anything could free it.
        let id = unsafe { comm.as_raw().isend(1, 5, from_ref(&staging[..]), SendMode::Standard) }.unwrap();
        let alive = Arc::downgrade(&staging);
        assert!(requests.attach(id, Box::new(staging)).unwrap().is_none());
        requests.detach(id, Unread::Stays, None).unwrap();
        drop(comm);
        assert_eq!(alive.strong_count(), 1);
        announce("detached");
        eventually("the memory is freed", || alive.strong_count() == 0);
    });
}

#[test]
fn a_receive_outlives_the_last_handle_of_its_communicator_and_gives_its_attachment_back() {
    const LEN: usize = 500_000;
    Job::new(2).run(|world| {
        let comm = world.subgroup(&[1, 0]).unwrap();
        if world.rank() == 1 {
            wait_for("dropped");
            comm.ssend(1, 5, &pattern(LEN, 5)).unwrap();
            return;
        }
        let (requests, mut staging) = (world.as_raw().requests(), vec![0u8; LEN]);
        let memory = std::ptr::slice_from_raw_parts_mut(staging.as_mut_ptr(), LEN);
        // SAFETY: the request owns the vector, whose bytes do not move with it.
        let id = unsafe { comm.as_raw().irecv(Source::Any, Tag::Any, memory) }.unwrap();
        requests.attach(id, Box::new(staging)).unwrap();
        drop(comm);
        announce("dropped");
        let mut completion = requests.wait(id).unwrap();
        assert_eq!(completion.result().unwrap().source, 0, "the sender's rank in the subgroup");
        assert_pattern(&completion.take_attachment().unwrap().downcast::<Vec<u8>>().unwrap(), LEN, 5);
    });
}

#[test]
fn a_custom_request_comes_out_of_a_queue_when_another_thread_ends_it() {
    alone(|world, comm| {
        // SAFETY: it names no memory, and its id stays with this engine.
        let (requests, custom) = (comm.requests(), unsafe { comm.begin_custom() }.unwrap());
        let queue = Queue::new();
        queue.push(requests, custom, "custom");
        queue.push(requests, receive(comm, 0), "receive");
        assert_eq!(queue.pop(Some(Duration::ZERO)), Err(NotPopped::TimedOut));
        world.send(0, 0, &[0u8]).unwrap();
        assert_eq!(queue.pop(None), Ok((1, "receive")));
        thread::scope(|scope| {
            scope.spawn(|| requests.end_custom(custom).unwrap());
            assert_eq!(queue.pop(None), Ok((0, "custom")));
        });
        assert_eq!(queue.pop(None), Err(NotPopped::Empty));
        assert!(requests.wait(custom).unwrap().result().is_ok());
    });
}

#[test]
fn requests_can_still_be_taken_after_their_engine_has_closed() {
    let engine = Engine::start(Config::default()).unwrap();
    let world = engine.world();
    let ids = [0, 1].map(|tag| receive(world.as_raw(), tag));
    world.send(0, 0, &[0u8]).unwrap();
    engine.close().unwrap();
    let results =
        ids.map(|id| world.as_raw().requests().wait(id).unwrap().result().map(|status| status.bytes));
    assert_eq!(results, [Ok(1), Err(Error::Closed)]);
}

#[test]
fn a_wait_for_any_request_of_two_engines_starves_none() {
    alone(|first, _| {
        alone(|second, _| {
            let mut requests = vec![first.isend(0, 0, vec![0u8]), second.isend(0, 0, vec![1u8])];
            let mut seen = [false; 2];
            for _ in 0..100 {
                let (index, outcome) = ringway::wait_any(&mut requests).unwrap();
                requests.insert(index, [first, second][index].isend(0, 0, outcome.unwrap().buffer));
                seen[index] = true;
            }
            assert_eq!(seen, [true; 2]);
        });
    });
}
