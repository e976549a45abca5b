//! The poller over real sockets.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use ringway_transport::{
    Backend, Epoll, Network, Operation, Poller, Socket, SystemNetwork, TcpOptions, Token, Unshared,
};

const PATIENCE: Duration = Duration::from_secs(60);

/// Calls `body` with a shut gate and two sockets, under keys 0 and 1. The first has a byte to read, and its caller
/// has just polled beside it.
fn with_one_aside(body: impl FnOnce(&dyn Poller, [Arc<dyn Socket>; 2])) {
    let network = SystemNetwork::new(TcpOptions::default()).unwrap();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let (listener, poller) = (
        network.adopt(Unshared::open(|| io::Result::Ok(listener.into())).unwrap()).unwrap(),
        network.poller(),
    );
    let [(mut writer, first), (_silent, second)] = [0, 1].map(|key| {
        let far = TcpStream::connect(address).unwrap();
        await_readable(listener.handle());
        let near = listener.accept().unwrap();
        poller.add(&*near, key).unwrap();
        (far, near)
    });
    poller.set_gate(false);
    writer.write_all(b"x").unwrap();
    await_readable(first.handle());
    assert_eq!(beside(poller, &*first, 0), []);
    body(poller, [first, second]);
}

fn await_readable(handle: ringway_transport::Handle) {
    let (mut backend, mut completions) = (Epoll::new().unwrap(), Vec::new());
    // SAFETY: the caller keeps the handle open, and the backend ends here.
    unsafe { backend.submit(Token { owner: 0, detail: 0 }, Operation::Readable(handle)) };
    backend.wait(Some(PATIENCE), &mut completions).unwrap();
    assert_eq!(completions.len(), 1, "it did not become readable");
}

/// Each ready socket's key, and whether it is writable.
fn beside(poller: &dyn Poller, socket: &dyn Socket, key: u32) -> Vec<(u32, bool)> {
    let mut ready = Vec::new();
    poller.poll_beside(socket, key, &mut ready);
    ready.iter().map(|ready| (ready.key, ready.writable)).collect()
}

fn poll(poller: &dyn Poller) -> Vec<u32> {
    let mut ready = Vec::new();
    poller.poll(Some(Duration::ZERO), &mut ready);
    ready.iter().map(|ready| ready.key).collect()
}

#[test]
fn a_socket_set_aside_is_watched_again_as_soon_as_anyone_relies_on_that() {
    with_one_aside(|poller, _sockets| assert_eq!(poll(poller), [0]));
    with_one_aside(|poller, sockets| assert_eq!(beside(poller, &*sockets[1], 1), [(0, false)]));
    with_one_aside(|poller, _sockets| {
        poller.set_gate(true);
        await_readable(poller.handle());
    });
}

#[test]
fn a_socket_that_waits_for_room_is_not_set_aside() {
    with_one_aside(|poller, [first, _second]| {
        poller.set_write_interest(&*first, 0, true);
        assert_eq!(beside(poller, &*first, 0), [(0, true)]);
        poller.set_write_interest(&*first, 0, false);
        assert_eq!(beside(poller, &*first, 0), []);
    });
}

#[test]
fn a_socket_removed_while_aside_does_not_come_back() {
    with_one_aside(|poller, [first, _second]| {
        poller.remove(&*first);
        assert_eq!(poll(poller), []);
    });
}
