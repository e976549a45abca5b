//! Tests that drive a core by hand, with rank 1 played by the test.

#[cfg(feature = "model-check")]
mod kernel;
#[cfg(feature = "model-check")]
mod models;

use std::io::Write;
use std::net::TcpListener;

use ringway_protocol::{Class, Frame};
use ringway_transport::{Route, Socket, SystemNetwork, TcpOptions};

use super::mail::Mailbox;
use super::*;

const PEER: Rank = 1;

/// Rank 0 of 2, whose control lane is this socket.
fn connected(network: Arc<dyn Network>, socket: Arc<dyn Socket>) -> Arc<Core> {
    let tuning = Tuning {
        rank: 0,
        size: 2,
        limits: Limits { memory_budget_bytes: 1 << 20, eager_limit_bytes: 1 << 10 },
        spin: Duration::ZERO,
        peer_timeout: None,
        progress_threads: 1,
        bulk_lanes: 1,
        chunk_bytes: 1 << 20,
        way_policy: WayPolicy::Never,
        crowded: false,
        thresholds: Default::default(),
    };
    let core = Core::new(tuning, network).unwrap();
    core.network.poller().add(&*socket, PEER).unwrap();
    core.reader.lock().add(PEER, socket.clone());
    core.with(|state| {
        state.apply_actions();
        // Forgets the order to dial.
        state.mail[0] = Mailbox::default();
        state.open_link(PEER, socket, &[]);
        state.endpoint.handle_connected(PEER);
    });
    Arc::new(core)
}

#[test]
fn a_peer_that_asks_and_never_reads_is_dropped() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let network =
        SystemNetwork::new(TcpOptions { send_buffer: Some(4096), ..TcpOptions::default() }).unwrap();
    let route = Route { local: None, remote: listener.local_addr().unwrap(), same_host: true };
    let socket = network.connect(&route).unwrap();
    let (mut peer, _) = listener.accept().unwrap();
    let core = connected(Arc::new(network), socket);

    let mut questions = Vec::new();
    (0..1000).for_each(|_| Frame::Want { class: Class::User, payload_bytes: 1 }.encode(&mut questions));
    for _ in 0..500 {
        let _ = peer.write_all(&questions);
        while core.read_ready() {}
    }
    let failure = core.inspect(|state| state.endpoint.failure_of(PEER));
    assert!(format!("{failure:?}").contains("without reading"), "{failure:?}");
}
