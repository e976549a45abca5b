//! Tests that drive a runtime by hand, with rank 1 played by the test.

#[cfg(feature = "model-check")]
mod kernel;
#[cfg(feature = "model-check")]
mod models;

use std::io::Write;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use ringway_protocol::{Class, Frame, Rank};
use ringway_transport::{Network, Route, Socket, SystemNetwork, TcpOptions, WayPolicy};

use crate::runtime::Runtime;
use crate::tuning::Tuning;

const PEER: Rank = 1;

/// Rank 0 of 2, whose control connection is this socket.
fn connected(network: Arc<dyn Network>, socket: Arc<dyn Socket>) -> Arc<Runtime> {
    let tuning = Tuning {
        rank: 0,
        size: 2,
        hosts: None,
        memory_budget_bytes: 1 << 20,
        eager_limit_bytes: 1 << 10,
        spin: Duration::ZERO,
        peer_timeout: None,
        progress_threads: 1,
        bulk_lanes: 1,
        callers_help: false,
        chunk_bytes: 1 << 20,
        way_policy: WayPolicy::Never,
        crowded: false,
        thresholds: Default::default(),
    };
    let runtime = Runtime::new(tuning, network, None, Default::default()).unwrap();
    // Forgets the order to dial.
    runtime.lock().work().collect_orders(0, &mut Vec::new(), false);
    assert!(runtime.receivers().tcp().open(&runtime, PEER, &socket, &[], |_| true));
    Arc::new(runtime)
}

/// Reads what has come, and returns whether anything had.
fn read_ready(runtime: &Runtime) -> bool {
    let mut core = runtime.lock();
    core.unlock();
    runtime.receivers().poll_all(&mut core)
}

#[test]
fn a_peer_that_asks_and_never_reads_is_dropped() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let network =
        SystemNetwork::new(TcpOptions { send_buffer: Some(4096), ..TcpOptions::default() }).unwrap();
    let route =
        Route { local: None, remote: listener.local_addr().unwrap(), same_host: true, is_shared: false };
    let socket = network.connect(&route).unwrap();
    let (mut peer, _) = listener.accept().unwrap();
    let runtime = connected(Arc::new(network), socket);

    let mut questions = Vec::new();
    (0..1000).for_each(|_| Frame::Want { class: Class::User, payload_bytes: 1 }.encode(&mut questions));
    for _ in 0..500 {
        let _ = peer.write_all(&questions);
        while read_ready(&runtime) {}
    }
    let failure = runtime.lock().port().endpoint().failure_of(PEER);
    assert!(format!("{failure:?}").contains("without reading"), "{failure:?}");
}
