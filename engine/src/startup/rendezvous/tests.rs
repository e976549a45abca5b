use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use ringway_protocol::handshake::{Answering, Caller, Dialing, Purpose, Refusal};
use socket2::{Domain, Socket, Type};

use super::mac::SessionKey;
use super::message::Reply;
use crate::Config;
use crate::startup::{Job, StartupError, join};

/// A loopback port that only a rendezvous can take.
fn reserve() -> (Socket, String) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address.to_string())
}

fn join_as(rank: usize, size: usize, root: &str) -> Result<Job, StartupError> {
    let config = Config::default().rank(rank).size(size).root(root).secret("the same secret every time");
    join(&config.start_timeout(Duration::from_secs(60)).resolve().unwrap())
}

fn run(size: usize, root: &str) -> Vec<Job> {
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || join_as(rank, size, root))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap().unwrap()).collect()
    })
}

#[test]
fn every_rank_learns_where_the_others_listen() {
    let (_reservation, root) = reserve();
    let jobs = run(20, &root);
    for (rank, job) in jobs.iter().enumerate() {
        assert_eq!((job.rank, job.size, job.local_rank, job.local_size), (rank as u32, 20, rank, 20));
        let [listener] = &job.listeners[..] else { panic!("{:?}", job.listeners) };
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        assert!(address.ip().is_loopback());
        assert!(jobs.iter().all(|other| other.directory.routes(job.rank, 0)[0].remote == address));
    }
}

#[test]
fn two_runs_with_the_same_settings_cannot_mix() {
    let (_reservation, root) = reserve();
    let (first, second) = (run(2, &root), run(2, &root));
    let caller = Caller { rank: 1, purpose: Purpose::Control };
    let (_, hello) = Dialing::start(&first[1].credentials, caller, 0, [1; 16]);
    let refusal = |job: &Job| Answering::start(&job.credentials, 0, [2; 16], &hello).0.err();
    assert_eq!((refusal(&first[0]), refusal(&second[0])), (None, Some(Refusal::Job)));
}

#[test]
fn a_root_that_is_some_other_service_is_named() {
    let service = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let root = service.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut client in service.incoming().flatten() {
            let _ = client.read(&mut [0; 512]);
            let _ = std::io::Write::write_all(
                &mut client,
                b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n",
            );
        }
    });
    for rank in [0, 1] {
        let message = join_as(rank, 2, &root).unwrap_err().to_string();
        assert!(message.contains(&root) && message.contains("not Ringway"), "{message}");
    }
}

#[test]
fn an_overlong_reply_is_refused_before_its_body_is_read() {
    for kind in 0..=u8::MAX {
        let header = [kind, 0, 0, 1, 0];
        let mut input = header.chain(std::io::repeat(0).take(1 << 20));
        assert!(Reply::read(&mut input, 4, &SessionKey::new([0; 32])).is_err());
        assert_eq!(input.get_ref().1.limit(), 1 << 20);
    }
}
