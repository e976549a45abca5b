//! Drops, cancels, panics and teardown with transfers in flight. Both ranks live in this process, so that
//! `tests/run valgrind` sees all that they do.
//!
//! No memory checker sees the ring's writes. So every other buffer is a [`Tripwire`], which finds them itself.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use ringway::{Comm, CompletionQueue, Config, Engine, Error, Op, RecvBuffer, Request, wait_all};

/// Copied beside its frame, eager, on the control connection, and in several chunks.
const SIZES: [usize; 4] = [8, 20_000, 300_000, 2_500_000];
const SENT: u8 = 7;
const RETURNED: u8 = 9;

#[derive(Default)]
struct Tripwires {
    made: AtomicUsize,
    dropped: Mutex<Vec<Vec<u8>>>,
}

/// A buffer whose memory is marked and kept when it is dropped.
struct Tripwire(Vec<u8>, Option<Arc<Tripwires>>);

// SAFETY: the bytes are on the heap, and the value's alone.
unsafe impl RecvBuffer for Tripwire {
    fn memory_mut(&mut self) -> *mut [u8] {
        slice_from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len())
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        if let Some(tripwires) = &self.1 {
            self.0.fill(RETURNED);
            tripwires.dropped.lock().unwrap().push(std::mem::take(&mut self.0));
        }
    }
}

struct Rank {
    world: Comm,
    peer: usize,
    tripwires: Arc<Tripwires>,
}

impl Rank {
    /// Posts two receives and two sends of every size.
    fn exchange(&self) -> (Vec<Request<Tripwire>>, Vec<Request<Vec<u8>>>) {
        self.tripwires.made.fetch_add(SIZES.len(), Ordering::Relaxed);
        let buffers = SIZES.into_iter().flat_map(|len| [(len, None), (len, Some(self.tripwires.clone()))]);
        let post = |(len, tripwires)| {
            let receive = self.world.irecv(self.peer, len as u64, Tripwire(vec![0; len], tripwires));
            (receive, self.world.isend(self.peer, len as u64, vec![SENT; len]))
        };
        buffers.map(post).unzip()
    }

    /// Returns once what the peer had posted before its own call has been matched here.
    fn meet(&self) {
        self.world.barrier().unwrap();
    }
}

/// Runs `body` as both ranks of a job. Then every tripwire must have been dropped, and not written since.
fn on_two_ranks(body: impl Fn(Engine, &Rank) + Sync) {
    let (cards, barrier, tripwires) = (Mutex::new([vec![], vec![]]), Barrier::new(2), Arc::default());
    let play = |rank: usize| {
        let allgather = |own: &[u8], all: &mut [u8]| {
            cards.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            all.copy_from_slice(&cards.lock().unwrap().concat());
            Ok::<_, Error>(())
        };
        let config =
            Config::from_env().unwrap().set("cores", "none").unwrap().set("interface", "lo").unwrap();
        let engine = Engine::start_with(config, rank, 2, allgather).unwrap();
        let rank = Rank { world: engine.world(), peer: 1 - rank, tripwires: Arc::clone(&tripwires) };
        body(engine, &rank);
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| play(1));
        play(0);
        other.join().unwrap();
    });
    let dropped = tripwires.dropped.lock().unwrap();
    assert_eq!(dropped.len(), tripwires.made.load(Ordering::Relaxed));
    assert!(dropped.iter().all(|memory| *memory == vec![RETURNED; memory.len()]), "a late write");
}

#[test]
fn requests_are_dropped_in_flight() {
    on_two_ranks(|engine, rank| {
        let (receives, sends) = rank.exchange();
        let queue = CompletionQueue::new();
        sends.into_iter().for_each(|send| _ = queue.push(send));
        let pooled = rank.world.isend(rank.peer, 1, engine.buffer(SIZES[3]).unwrap());
        let allocating = rank.world.irecv_vec::<u64>(rank.peer, 1);
        let collective = rank.world.iallreduce(vec![1u64; 100_000], Op::Sum);
        rank.meet();
        drop((receives, queue, pooled, allocating, collective));
        rank.meet();
    });
}

#[test]
fn cancels_race_with_transfers() {
    on_two_ranks(|_engine, rank| {
        for matched in [true, false] {
            let (receives, sends) = rank.exchange();
            if matched {
                rank.meet();
            }
            receives.iter().for_each(Request::cancel);
            sends.iter().for_each(Request::cancel);
            for outcome in wait_all(receives) {
                match outcome {
                    Ok(done) => assert!(done.buffer.0 == vec![SENT; done.buffer.0.len()]),
                    Err(failed) => assert_eq!((matched, failed.error), (false, Error::Cancelled)),
                }
            }
            wait_all(sends);
            rank.meet();
        }
    });
}

#[test]
fn claimed_messages_are_dropped_before_and_after_the_close() {
    on_two_ranks(|engine, rank| {
        let sends =
            [SIZES, SIZES].concat().into_iter().map(|len| rank.world.isend(rank.peer, 1, vec![SENT; len]));
        let sends: Vec<_> = sends.collect();
        let kept = SIZES.map(|_| rank.world.claim(rank.peer, 1).unwrap());
        drop(SIZES.map(|_| rank.world.claim(rank.peer, 1).unwrap()));
        rank.meet();
        drop((engine, sends));
        let [short, .., long] = kept;
        assert_eq!(short.irecv(vec![0u8; 8]).wait().unwrap().buffer, [SENT; 8]);
        assert!(long.irecv(vec![0u8; SIZES[3]]).wait().is_err());
    });
}

#[test]
fn a_panic_leaves_a_scope_whose_requests_were_forgotten() {
    on_two_ranks(|_engine, rank| {
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            let (outgoing, mut incoming) = (vec![SENT; SIZES[3]], [SIZES[3]; 2].map(|len| vec![0u8; len]));
            rank.world.scope(|scope| {
                let receives = incoming.each_mut().map(|buffer| scope.irecv(rank.peer, 1, buffer));
                let send = scope.isend(rank.peer, 1, &outgoing);
                // Kept within reach, so that the handles that they hold count as no leak.
                static FORGOTTEN: Mutex<Vec<Comm>> = Mutex::new(Vec::new());
                FORGOTTEN.lock().unwrap().push(rank.world.clone());
                std::mem::forget((receives, send));
                rank.meet();
                resume_unwind(Box::new("on purpose"));
            })
        }));
        assert!(unwound.is_err());
        rank.meet();
        assert_eq!(rank.world.stats().pending_requests, 0);
    });
}

#[test]
fn one_rank_tears_down_in_mid_transfer() {
    on_two_ranks(|engine, rank| {
        let (mut receives, sends) = rank.exchange();
        // The peer may already have gone.
        let _ = rank.world.barrier();
        receives.truncate(SIZES.len() + 2);
        if rank.peer == 1 {
            let _ = engine.close_timeout(Duration::ZERO);
            assert!(receives.iter().all(Request::is_done) && sends.iter().all(Request::is_done));
        }
        for done in wait_all(receives).into_iter().flatten() {
            assert!(done.buffer.0 == vec![SENT; done.buffer.0.len()]);
        }
    });
}
