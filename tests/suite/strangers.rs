//! Connections to a rank's data port that do not come from Ringway, with and without the job's secret.

use std::convert::Infallible;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use ringway::{Comm, Config, Engine, Error};
use ringway_protocol::handshake::{Caller, Credentials, Dialing, Purpose, Refusal, Verdict};
use ringway_protocol::{Chunk, Class, Context, Envelope, Frame, RequestId};

use crate::harness::{self, Job, PATIENCE, exchange, heap, pattern, process};

const LARGE: usize = 1 << 20;

fn connect(port: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(port).unwrap();
    stream.set_read_timeout(Some(PATIENCE / 3)).unwrap();
    stream
}

#[track_caller]
fn assert_dropped(mut stream: TcpStream) {
    let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

pub fn hello_of_another_job() -> (Dialing, [u8; 64]) {
    let caller = Caller { rank: 2, purpose: Purpose::Control };
    Dialing::start(&Credentials::new(b"another secret", b"another job"), caller, 0, [1; 16])
}

#[test]
fn strangers_are_dropped_and_counted_and_a_crowd_of_them_keeps_no_peer_out() {
    Job::new(4).run(|world| {
        if world.rank() == 0 {
            let (port, (mut dialing, hello)) = (process::listeners()[0], hello_of_another_job());
            socket2::SockRef::from(&connect(port)).set_linger(Some(Duration::ZERO)).unwrap();
            let http =
                b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nUser-Agent: scanner\r\nAccept: */*\r\n\r\n";
            for bytes in [&http[..], &pattern(5000, 0), &hello[..20]] {
                let mut stream = connect(port);
                let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
                assert_dropped(stream);
            }
            let (mut stream, mut challenge) = (connect(port), [0; 32]);
            stream.write_all(&hello).and_then(|()| stream.read_exact(&mut challenge)).unwrap();
            assert_eq!(dialing.handle_challenge(&challenge), Err(Refusal::Job));
            harness::eventually("all five are counted", || world.stats().refused_connections == 5);

            let (before, _crowd) =
                (process::sockets().len(), Vec::from_iter((0..300).map(|_| connect(port))));
            harness::announce("crowded");
            exchange(world, 2, LARGE);
            harness::eventually("most are let go", || process::sockets().len() < before + 300 + 80);
            harness::announce("reached");
        } else if world.rank() == 2 {
            harness::wait_for("crowded");
            exchange(world, 0, LARGE);
        }
        harness::wait_for("reached");
    });
}

#[test]
fn a_stranger_that_falls_silent_is_dropped_by_a_deadline() {
    Job::new(2).over_tcp().set("backend", "auto").run(|world| {
        if world.rank() == 0 {
            let [mute, mut halting] = [(); 2].map(|()| connect(process::listeners()[0]));
            halting.write_all(&hello_of_another_job().1[..20]).unwrap();
            [mute, halting].into_iter().for_each(assert_dropped);
            assert_eq!(world.stats().refused_connections, 2);
        }
        exchange(world, 1 - world.rank(), LARGE);
    });
}

/// Rank 0 of a job of four, which has no link to rank 2, and all that it takes to call it in that rank's name.
struct Target {
    world: Comm,
    port: SocketAddr,
    seed: Vec<u8>,
}

impl Target {
    /// Starts a second job among the same processes, runs `body` on rank 0, and shows that the others carry on.
    /// The first job carries the addresses, and with them the seed that the credentials come from.
    fn with(outer: &Comm, body: impl FnOnce(&Target)) {
        let (known, mut seed) = (process::listeners(), Vec::new());
        let engine = Engine::start_with(Config::from_env().unwrap(), outer.rank(), 4, |own, all| {
            (0..4).for_each(|peer| drop(outer.isend(peer, 0, own.to_vec())));
            (0..)
                .zip(all.chunks_mut(own.len()))
                .for_each(|(peer, record)| _ = outer.recv(peer, 0, record).unwrap());
            seed = all[8..40].to_vec();
            Ok::<_, Infallible>(())
        });
        let engine = engine.unwrap();
        let world = engine.world();
        // A rank that had yet to reach the real rank 2 would believe the news of its loss.
        outer.barrier().unwrap();
        if world.rank() == 0 {
            let port = process::listeners().into_iter().find(|port| !known.contains(port)).unwrap();
            body(&Target { world: world.clone(), port, seed });
            [1, 3].into_iter().for_each(|neighbour| exchange(&world, neighbour, LARGE));
        } else {
            // Rank 2 stays until the end, or rank 0 would learn that it has left.
            let neighbours = if world.rank() == 2 { [1, 3] } else { [0, 2] };
            neighbours.into_iter().for_each(|neighbour| exchange(&world, neighbour, LARGE));
        }
        engine.close().unwrap();
    }

    fn call(
        &self,
        secret: &[u8],
        rank: u32,
        purpose: Purpose,
    ) -> (TcpStream, Option<Result<Verdict, Refusal>>) {
        let credentials = Credentials::new(secret, &self.seed);
        let (mut dialing, hello) = Dialing::start(&credentials, Caller { rank, purpose }, 0, [7; 16]);
        let (mut stream, mut challenge, mut verdict) = (connect(self.port), [0; 32], [0; 33]);
        stream.write_all(&hello).and_then(|()| stream.read_exact(&mut challenge)).unwrap();
        stream.write_all(&dialing.handle_challenge(&challenge).unwrap()).unwrap();
        let verdict = stream.read_exact(&mut verdict).ok().map(|()| dialing.handle_verdict(&verdict));
        (stream, verdict)
    }

    /// Opens a lane as rank 2, and writes to it.
    fn write(&self, purpose: Purpose, bytes: &[u8]) -> TcpStream {
        let (mut stream, verdict) = self.call(&self.seed, 2, purpose);
        assert_eq!(verdict, Some(Ok(Verdict::Accepted)));
        stream.write_all(bytes).unwrap();
        stream
    }

    #[track_caller]
    fn assert_rank_2_lost(&self, why: &str) {
        let error = self.world.probe(2, 99).unwrap_err();
        assert!(matches!(&error, Error::PeerLost { rank: 2, reason, .. } if reason.contains(why)), "{error}");
    }
}

fn with_targets(body: impl Fn(&Comm)) {
    // Such a job listens on every interface while it starts.
    Job::new(4).on_link("").run(body);
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut bytes));
    bytes
}

fn envelope(len_bytes: u64) -> Envelope {
    Envelope::new(Context::WORLD, 1, len_bytes)
}

const ID: RequestId = RequestId(1);

#[test]
fn a_wrong_secret_an_unknown_rank_or_a_lane_out_of_turn_is_turned_away() {
    with_targets(|outer| {
        Target::with(outer, |target| {
            let (stream, verdict) = target.call(b"a guess", 2, Purpose::Control);
            assert_eq!(verdict, Some(Err(Refusal::Secret)));
            assert_dropped(stream);
            assert_eq!(target.world.stats().refused_connections, 1);
            let calls =
                [(0, Purpose::Control), (4, Purpose::Control), (u32::MAX, Purpose::Bulk), (2, Purpose::Bulk)];
            for (rank, purpose) in calls.into_iter().chain([(2, Purpose::Rendezvous)]) {
                let (stream, verdict) = target.call(&target.seed, rank, purpose);
                assert_eq!(verdict, Some(Err(Refusal::Unwelcome)), "{rank} {purpose:?}");
                assert_dropped(stream);
            }
            assert_eq!(target.call(&target.seed, 1, Purpose::Control).1, Some(Ok(Verdict::Crossed)));
        });
    });
}

#[test]
fn bad_frames_after_the_handshake_end_that_one_link() {
    let announce = Frame::Announce { id: ID, envelope: envelope(1) };
    let class = Class::User;
    let announcements = (0..2000).map(|id| Frame::Announce { id: RequestId(id), envelope: envelope(1) });
    let cases = [
        (vec![0xff; 100], "unknown kind"),
        (encode(&[Frame::Eager { envelope: envelope(u64::MAX) }]), "credit"),
        (encode(&[Frame::Eager { envelope: envelope(1 << 30) }]), "credit"),
        (encode(&announcements.collect::<Vec<_>>()), "credit"),
        (encode(&[Frame::Return { class, credit_bytes: u64::MAX }]), "credit"),
        (encode(&[announce, announce]), "one name for two"),
        (encode(&[Frame::Data { id: ID, len_bytes: u64::MAX }]), "not cleared"),
        (encode(&[Frame::Clear { id: ID, up_to_bytes: u64::MAX }]), "not announced"),
        (encode(&[Frame::Skip { id: ID }]), "skipped"),
        (encode(&[Frame::Read { id: ID }]), "not lent"),
        (encode(&[Frame::Confirm { id: ID }]), "not read"),
        (encode(&[Frame::Revoked { id: ID }]), "unasked"),
        (encode(&[Frame::Answer { class, accepted: true }]), "offer"),
        (encode(&[Frame::Lost { rank: 4 }]), "outside the job"),
    ];
    with_targets(|outer| {
        for (bytes, why) in &cases {
            Target::with(outer, |target| {
                let growth_bytes =
                    heap::peak_growth_bytes(|| assert_dropped(target.write(Purpose::Control, bytes)));
                target.assert_rank_2_lost(why);
                assert!(growth_bytes < LARGE, "{why}: it allocated {growth_bytes} bytes");
            });
        }
    });
}

#[test]
fn noise_after_the_handshake_ends_that_one_link() {
    with_targets(|outer| {
        for kind in 1..=28 {
            Target::with(outer, |target| {
                // Flags must be 0 or 1 for a frame to get past the decoder.
                let fields = pattern(200, kind.into())
                    .into_iter()
                    .map(|byte| if byte < 128 { byte % 2 } else { byte });
                let stream =
                    target.write(Purpose::Control, &Vec::from_iter([kind].into_iter().chain(fields)));
                let _ = stream.shutdown(Shutdown::Write);
                assert_dropped(stream);
                let error = target.world.probe(2, 99).unwrap_err();
                assert!(matches!(error, Error::PeerLost { rank: 2, .. } | Error::PeerClosed { rank: 2, .. }));
            });
        }
    });
}

#[test]
fn a_chunk_outside_its_message_ends_the_link_and_writes_nothing() {
    let chunk = |id, offset_bytes, len_bytes| Chunk { id, offset_bytes, len_bytes, lent: false }.encode();
    let len = LARGE as u32;
    let cases = [
        (chunk(RequestId(2), 0, len), "not cleared"),
        (chunk(ID, 0, len + 1), "not cleared"),
        (chunk(ID, len.into(), 1), "not cleared"),
        (chunk(ID, u64::MAX, 2), "not cleared"),
        (chunk(ID, 0, 0), "not cleared"),
        ([0xfe; 21], "malformed"),
    ];
    let announcement = encode(&[Frame::Announce { id: ID, envelope: envelope(len.into()) }]);
    with_targets(|outer| {
        for (header, why) in cases {
            Target::with(outer, |target| {
                let _control = target.write(Purpose::Control, &announcement);
                target.world.probe(2, 1).unwrap();
                let receive = target.world.irecv(2, 1, vec![0u8; 2 * LARGE]);
                assert_dropped(target.write(Purpose::Bulk, &[&header[..], &[1; 100]].concat()));
                target.assert_rank_2_lost(why);
                assert!(receive.wait().map(drop).unwrap_err().buffer == vec![0; 2 * LARGE]);
            });
        }
    });
}

#[test]
fn a_message_too_large_to_allocate_fails_its_receive_alone() {
    with_targets(|outer| {
        for len_bytes in [1 << 60, u64::MAX] {
            Target::with(outer, |target| {
                let announcement = encode(&[Frame::Announce { id: ID, envelope: envelope(len_bytes) }]);
                let control = target.write(Purpose::Control, &announcement);
                let error = target.world.recv_vec::<u64>(2, 1).unwrap_err();
                assert!(error.to_string().contains(&format!("cannot allocate {len_bytes} bytes")), "{error}");
                drop(control);
                target.assert_rank_2_lost("its connection");
            });
        }
    });
}
