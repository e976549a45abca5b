//! Bulk lanes over real sockets, on epoll and on rings that lack each of the newer features.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use ringway_transport::placement::Affinity;
use ringway_transport::{
    Backend, BulkReceiver, BulkSender, Completion, Epoll, Event, Network, Operation, Pool, Region,
    RingFeatures, Route, SystemNetwork, TcpOptions, Token, Unshared, Uring, Way, WayPolicy,
};

const PATIENCE: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = (1 << 20) + 1;
const CHUNKS: u8 = 12;
const SENDER: u32 = 0;
const RECEIVER: u32 = 1;

/// Calls `body` with epoll, the oldest ring, that ring with each feature alone, and the newest.
fn on_every_backend(body: impl Fn(&mut dyn Backend, &Pool)) {
    let pool = Pool::new(Affinity::default());
    body(&mut Epoll::new().unwrap(), &pool);
    let mut rings = [RingFeatures::NONE; 6];
    rings[1].deferred_task_work = true;
    rings[2].zero_copy_send = true;
    rings[3].registered_buffers = true;
    rings[4].no_iowait = true;
    rings[5] = RingFeatures::ALL;
    for allowed in rings {
        println!("{allowed:?}");
        match Uring::new(allowed, pool.clone()) {
            Ok(mut ring) => {
                assert!(allowed != RingFeatures::NONE || ring.features() == allowed);
                body(&mut ring, &pool);
            }
            Err(error) => {
                assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI needs io_uring: {error}");
                // `eprintln!` would be captured, and a skip must be seen.
                return std::io::stderr()
                    .write_all(format!("SKIPPED the rings: {error}\n").as_bytes())
                    .unwrap();
            }
        }
    }
}

fn wait(backend: &mut dyn Backend) -> Vec<Completion> {
    let (start, mut completions) = (Instant::now(), Vec::new());
    while completions.is_empty() {
        assert!(start.elapsed() < PATIENCE, "nothing completed");
        backend.wait(Some(PATIENCE), &mut completions).unwrap();
    }
    completions
}

/// Both ends of a lane, whose headers and cookies are the chunks' numbers.
fn lane(backend: &mut dyn Backend, policy: WayPolicy) -> (BulkSender<u8, 1>, BulkReceiver<u8, 1>) {
    let network = SystemNetwork::new(TcpOptions::default()).unwrap();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let route =
        Route { local: None, remote: listener.local_addr().unwrap(), same_host: true, is_shared: false };
    let (listener, near) = (
        network.adopt(Unshared::open(|| io::Result::Ok(listener.into())).unwrap()).unwrap(),
        network.connect(&route).unwrap(),
    );
    // SAFETY: the listener outlives the wait.
    unsafe { backend.submit(Token { owner: RECEIVER, detail: 0 }, Operation::Readable(listener.handle())) };
    wait(backend);
    let way = policy.first_way(backend.has_zero_copy(), route.same_host);
    (BulkSender::new(near, SENDER, policy, way), BulkReceiver::new(listener.accept().unwrap()))
}

/// Moves `from` to `to` in chunks, and returns the way that each went.
fn transfer(backend: &mut dyn Backend, policy: WayPolicy, from: &[u8], to: &mut [u8]) -> Vec<Option<Way>> {
    let (mut sender, mut receiver) = lane(backend, policy);
    let chunk = |all: Region, number: u8| all.after(usize::from(number) * CHUNK_BYTES).first(CHUNK_BYTES);
    let (from, to) = (Region::reading(from), Region::writing(to));
    let (mut unsent, mut ways, mut received) = (0..CHUNKS, Vec::new(), 0);
    // SAFETY: the loop goes on until both ends have given back every chunk, and so have no operation.
    unsafe {
        receiver.resume(backend, RECEIVER);
        while received < CHUNKS || !sender.is_drained() {
            while let Some(number) = sender.is_free().then(|| unsent.next()).flatten() {
                sender.start(backend, [number], chunk(from, number), number, Instant::now());
            }
            for Completion { token, event } in wait(backend) {
                match event {
                    Event::Done { result, .. } if token.owner == RECEIVER => {
                        let reception = receiver.handle(result).unwrap();
                        received += u8::from(reception.finished.is_some());
                        if let Some([number]) = reception.header {
                            receiver.expect(chunk(to, number), number);
                        }
                        if received < CHUNKS {
                            receiver.resume(backend, RECEIVER);
                        }
                    }
                    event => sender.handle(backend, token, event),
                }
            }
            ways.extend(std::iter::from_fn(|| sender.poll_departed()).map(|departed| departed.way));
        }
    }
    ways
}

#[test]
fn every_backend_moves_chunks_intact_in_the_best_way_that_it_has() {
    let len = usize::from(CHUNKS) * CHUNK_BYTES;
    let payload = Vec::from_iter(1..=251).repeat(len / 251 + 1);
    on_every_backend(|backend, pool| {
        let mut from = pool.take(len).unwrap();
        from.copy_from_slice(&payload[..len]);
        for policy in [WayPolicy::Auto, WayPolicy::Always, WayPolicy::Never] {
            let mut to = vec![0; len];
            let ways = transfer(backend, policy, &from, &mut to);
            assert!(to == *from, "{policy:?} changed the bytes");
            let expected: &[Way] = match policy {
                WayPolicy::Never => &[Way::Copied],
                // Locked memory, which this user's other processes share, decides among these.
                WayPolicy::Always if backend.has_zero_copy() => {
                    &[Way::Registered, Way::ZeroCopy, Way::Copied]
                }
                _ => &[Way::Lent],
            };
            assert!(ways.iter().all(|way| expected.contains(&way.unwrap())), "{policy:?}: {ways:?}");
            assert_eq!(ways.len(), usize::from(CHUNKS));
        }
    });
}

#[test]
fn an_aborted_lane_gives_its_chunk_back_though_nobody_reads() {
    let payload = vec![0; 64 << 20];
    on_every_backend(|backend, _| {
        for policy in [WayPolicy::Auto, WayPolicy::Always, WayPolicy::Never] {
            let (mut sender, _receiver) = lane(backend, policy);
            // SAFETY: the payload outlives the loop below, which waits for the cookie.
            unsafe { sender.start(backend, [0], Region::reading(&payload), 7, Instant::now()) };
            let mut completions = Vec::new();
            backend.wait(Some(Duration::from_millis(5)), &mut completions).unwrap();
            sender.abort();
            let departed = loop {
                completions.into_iter().for_each(|done| sender.handle(backend, done.token, done.event));
                match sender.poll_departed() {
                    Some(departed) => break departed,
                    None => completions = wait(backend),
                }
            };
            assert_eq!((departed.cookie, departed.way, sender.is_drained()), (7, None, true));
        }
    });
}

/// Refuses zero-copy sends with an errno, as the kernel does, and completes all other sends at once.
struct Refusing {
    errno: Option<i32>,
    completions: Vec<Completion>,
}

impl Backend for Refusing {
    unsafe fn submit(&mut self, token: Token, operation: Operation) {
        let (result, release_follows) = match (operation, self.errno) {
            (Operation::SendZeroCopy(..), Some(errno)) => (Err(io::Error::from_raw_os_error(errno)), true),
            (Operation::SendZeroCopy(_, region, _), None) => (Ok(region.len()), true),
            (Operation::Send(_, region), _) => (Ok(region.len()), false),
            _ => (Ok(0), false),
        };
        let release = release_follows.then_some(Event::Released { copied: result.is_err() });
        let events = [Event::Done { result, release_follows }].into_iter().chain(release);
        self.completions.extend(events.map(|event| Completion { token, event }));
    }

    fn cancel(&mut self, _: Token) {}

    fn wait(&mut self, _: Option<Duration>, completions: &mut Vec<Completion>) -> io::Result<()> {
        completions.append(&mut self.completions);
        Ok(())
    }

    fn has_zero_copy(&self) -> bool {
        true
    }
}

/// Loopback always copies, so a lane to another host needs a stand-in for the ring.
#[test]
fn a_lane_to_another_host_copies_a_refused_chunk_and_goes_back_to_zero_copy() {
    let (listener, payload) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), vec![0; CHUNK_BYTES]);
    let route =
        Route { local: None, remote: listener.local_addr().unwrap(), same_host: false, is_shared: false };
    let socket = SystemNetwork::new(TcpOptions::default()).unwrap().connect(&route).unwrap();
    let mut sender = BulkSender::<(), 0>::new(socket, SENDER, WayPolicy::Auto, Way::ZeroCopy);
    let mut now = Instant::now();
    let mut send = |errno| {
        let mut backend = Refusing { errno, completions: Vec::new() };
        now += Duration::from_secs(1);
        // SAFETY: the payload outlives the sender's use of it, since this waits for the cookie.
        unsafe { sender.start(&mut backend, [], Region::reading(&payload), (), now) };
        loop {
            match sender.poll_departed() {
                Some(departed) => return departed.way,
                None => wait(&mut backend)
                    .into_iter()
                    .for_each(|done| sender.handle(&mut backend, done.token, done.event)),
            }
        }
    };
    for errno in [libc::ENOMEM, libc::ENOBUFS, libc::EFAULT, libc::EPERM, libc::EREMOTEIO] {
        assert_eq!(
            [send(Some(errno)), send(None)],
            [Some(Way::Copied), Some(Way::ZeroCopy)],
            "errno {errno}"
        );
    }
    assert_eq!(send(Some(libc::ECONNRESET)), None);
}

/// The socket's pipe still holds pages of the chunk, which would go out as the start of the next lent one.
#[test]
fn a_lane_that_cannot_wait_for_room_while_it_lends_breaks() {
    let (listener, payload) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), vec![0; 64 << 20]);
    let route =
        Route { local: None, remote: listener.local_addr().unwrap(), same_host: true, is_shared: false };
    let socket = SystemNetwork::new(TcpOptions::default()).unwrap().connect(&route).unwrap();
    let mut sender = BulkSender::<(), 0>::new(socket, SENDER, WayPolicy::Always, Way::Lent);
    let mut backend = Refusing { errno: None, completions: Vec::new() };
    // SAFETY: the payload outlives the sender, and this backend reads none of it.
    unsafe { sender.start(&mut backend, [], Region::reading(&payload), (), Instant::now()) };
    let result = Err(io::Error::from_raw_os_error(libc::ENOMEM));
    let token = backend.completions[0].token;
    sender.handle(&mut backend, token, Event::Done { result, release_follows: false });
    assert_eq!(sender.error().and_then(io::Error::raw_os_error), Some(libc::ENOMEM));
}

#[test]
fn a_wait_times_out_and_a_cancelled_poll_completes() {
    on_every_backend(|backend, _| {
        let doorbell = SystemNetwork::new(TcpOptions::default()).unwrap().doorbell().unwrap();
        let (token, mut completions) = (Token { owner: 3, detail: 4 }, Vec::new());
        // SAFETY: the doorbell outlives the completion.
        unsafe { backend.submit(token, Operation::Readable(doorbell.handle())) };
        backend.wait(Some(Duration::from_millis(5)), &mut completions).unwrap();
        assert!(completions.is_empty(), "{completions:?}");
        backend.cancel(token);
        assert!(matches!(wait(backend)[..], [Completion { token: done, .. }] if done == token));
    });
}
