//! Models of the doorbell, for `tests/run loom`. In each, some side must notice the other, in every order and with every
//! stale value that the memory model allows.

use std::sync::Arc;

use loom::thread::spawn;

use super::*;

#[derive(Default)]
struct Shared {
    words: [AtomicU64; 3],
    seats: [AtomicU64; 1],
    /// By seat: how many records have been published, and the doorbell that was last rung.
    rings: [(AtomicU64, AtomicU64); 2],
}

impl Shared {
    fn doorbells(&self) -> Doorbells<'_> {
        let [for_eager, for_urgent, urgent_news] = &self.words;
        Doorbells { for_eager, for_urgent, urgent_news, active_seats: &self.seats }
    }

    fn send(&self, seat: usize, number: u64, priority: Priority) -> Option<Sleeper> {
        self.rings[seat].0.store(number, Ordering::Release);
        self.doorbells().notify(seat, priority, &self.rings[seat].1)
    }

    fn written(&self, seat: usize) -> u64 {
        self.rings[seat].0.load(Ordering::Acquire)
    }

    /// What a poller reads after urgent news.
    fn read_urgent(&self) -> [u64; 2] {
        let mut read = [0; 2];
        if self.doorbells().has_urgent_news() {
            self.doorbells().take_urgent_news();
            self.doorbells().find_active(0, |seat| {
                read[seat] = self.written(seat);
                false
            });
        }
        read
    }
}

fn beside<T: 'static>(shared: &Arc<Shared>, body: fn(&Shared) -> T) -> loom::thread::JoinHandle<T> {
    let shared = shared.clone();
    spawn(move || body(&shared))
}

#[test]
fn a_rank_that_falls_asleep_sees_each_record_or_is_rung_for_it() {
    loom::model(|| {
        let shared = Arc::<Shared>::default();
        let sender = beside(&shared, |shared| [1, 2].map(|number| shared.send(0, number, Priority::Eager)));
        let mut seen = 0;
        for count in 1..=2 {
            shared.doorbells().disarm(Sleeper::Leader);
            shared.doorbells().arm(Sleeper::Leader, true, count);
            seen = shared.written(0);
        }
        let rung = sender.join().unwrap();
        let is_rung_now = shared.rings[0].1.load(Ordering::Relaxed) >> 2 == 2;
        assert!(seen == 2 || is_rung_now && rung.contains(&Some(Sleeper::Leader)));
    });
}

#[test]
fn a_caller_that_leaves_strands_no_urgent_record() {
    loom::model(|| {
        let shared = Arc::<Shared>::default();
        let senders = [
            beside(&shared, |shared| shared.send(0, 1, Priority::Urgent)),
            beside(&shared, |shared| shared.send(1, 1, Priority::Urgent)),
        ];
        let read = shared.read_urgent();
        shared.doorbells().arm(Sleeper::ProgressThread, false, 1);
        let is_behind = shared.doorbells().has_urgent_news();
        for (sender, read) in senders.into_iter().zip(read) {
            assert!(sender.join().unwrap() == Some(Sleeper::ProgressThread) || read == 1 || is_behind);
        }
    });
}

#[test]
fn an_eager_message_wakes_no_rank_that_does_not_listen() {
    loom::model(|| {
        let shared = Arc::<Shared>::default();
        let sender = beside(&shared, |shared| shared.send(0, 1, Priority::Eager));
        shared.doorbells().arm(Sleeper::ProgressThread, false, 1);
        assert_eq!(sender.join().unwrap(), None);
    });
}

#[test]
fn a_ring_with_a_record_never_stays_idle() {
    loom::model(|| {
        let shared = Arc::<Shared>::default();
        shared.doorbells().mark_active(0);
        let sender = beside(&shared, |shared| shared.send(0, 1, Priority::Quiet));
        shared.doorbells().mark_idle(0);
        if shared.written(0) > 0 {
            shared.doorbells().mark_active(0);
        }
        sender.join().unwrap();
        assert!(shared.doorbells().is_active(0));
    });
}

#[test]
fn a_blocked_writer_sees_its_room_or_is_told_of_it() {
    fn room(shared: &Shared) -> Room<'_> {
        Room { freed: &shared.words[0], awaited: &shared.words[1] }
    }
    loom::model(|| {
        let shared = Arc::<Shared>::default();
        let reader = beside(&shared, |shared| room(shared).free(0, 4) | room(shared).free(4, 8));
        room(&shared).wait_for(6);
        let freed = room(&shared).freed();
        assert!(reader.join().unwrap() || freed >= 6);
    });
}
