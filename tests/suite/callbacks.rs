//! The application's code that the engine runs: wakers, destructors and log subscribers.

use std::net::TcpStream;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};
use std::thread::sleep;
use std::time::Duration;

use ringway::{Comm, Engine, Error};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::doctor::deny;
use crate::harness::{Job, Signal, announce, eventually, exchange, process, signal, start, wait_for};

#[test]
fn a_waker_may_drop_the_engine_under_a_waiting_caller() {
    struct Task(Engine);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            assert_eq!(self.0.world().rank(), 0);
        }
    }
    Job::new(2).set("peer_timeout", "off").run_processes(|rank| {
        let engine = start();
        let world = engine.world();
        if rank == 0 {
            let mut request = world.irecv(1, 1, vec![0u8]);
            let waker = Waker::from(Arc::new(Task(engine)));
            assert!(Pin::new(&mut request).poll(&mut Context::from_waker(&waker)).is_pending());
            drop(waker);
            announce("polled");
            assert_eq!(world.recv(1, 2, &mut [0u8]), Err(Error::Closed));
            wait_for("heard");
        } else {
            wait_for("polled");
            // Any order must work, but the caller that reads the lanes itself is the one to try.
            sleep(Duration::from_millis(100));
            world.send(0, 1, &[1u8]).unwrap();
            assert!(matches!(world.recv(0, 3, &mut [0u8]), Err(Error::PeerLost { rank: 0, .. })));
            announce("heard");
        }
    });
}

/// Uses the engine and then panics, at each event whose level is this one.
struct Curious(Comm, Level);

static EVENTS: AtomicUsize = AtomicUsize::new(0);

impl Subscriber for Curious {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == self.1
    }
    fn event(&self, _: &Event<'_>) {
        self.0.stats();
        EVENTS.fetch_add(1, Ordering::Relaxed);
        panic!("on purpose");
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_may_use_the_engine_and_panic_when_a_peer_is_lost() {
    Job::new(2).expect_killed(1).run(|world| {
        if world.rank() == 1 {
            wait_for("subscribed");
            signal(1, Signal::KILL);
        }
        tracing::subscriber::set_global_default(Curious(world.clone(), Level::WARN)).unwrap();
        announce("subscribed");
        assert!(matches!(world.recv(1, 0, &mut [0u8]), Err(Error::PeerLost { rank: 1, .. })));
        eventually("the loss is logged", || EVENTS.load(Ordering::Relaxed) == 1);
    });
}

#[test]
fn a_subscriber_may_panic_at_a_fallback_a_stranger_and_the_close() {
    Job::new(2).over_tcp().run_processes(|rank| {
        deny(libc::SYS_vmsplice);
        let engine = start();
        let world = engine.world();
        tracing::subscriber::set_global_default(Curious(world.clone(), Level::INFO)).unwrap();
        exchange(&world, 1 - rank, 8 << 20);
        let before = EVENTS.load(Ordering::Relaxed);
        assert!(before > 0, "the fallback to copying is logged");
        drop(TcpStream::connect(process::listeners()[0]).unwrap());
        eventually("the stranger is logged", || EVENTS.load(Ordering::Relaxed) > before);
        exchange(&world, 1 - rank, 8);
        engine.close().unwrap();
    });
}
