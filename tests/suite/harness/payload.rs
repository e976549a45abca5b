//! Payloads that show a misplaced byte, and are quick to make and check without optimisation.

use ringway::{Comm, Source, Status};

/// A prime, so that a piece that is off by any number of pages or chunks does not fit.
const PERIOD_BYTES: usize = 4099;

/// Bytes that differ for each seed, and are never zero.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut state = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len.min(PERIOD_BYTES) {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        bytes.push(((state >> 56) as u8).max(1));
    }
    while bytes.len() < len {
        bytes.extend_from_within(..bytes.len().min(len - bytes.len()));
    }
    bytes
}

/// Asserts that `bytes` is exactly `pattern(len, seed)`.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], len: usize, seed: u64) {
    assert_eq!(bytes.len(), len, "the length of payload {seed}");
    let period = pattern(len.min(PERIOD_BYTES), seed);
    let wrong = bytes.chunks(PERIOD_BYTES).position(|piece| *piece != period[..piece.len()]);
    assert_eq!(
        wrong.map(|index| index * PERIOD_BYTES),
        None,
        "payload {seed} of {len} bytes differs near here"
    );
}

/// Receives `pattern(len, tag)`, and checks it.
#[track_caller]
pub fn recv_pattern(world: &Comm, source: impl Into<Source>, tag: u64, len: usize) -> Status {
    let mut buffer = vec![0; len];
    let status = world.recv(source, tag, &mut buffer).unwrap();
    assert_eq!((status.tag, status.bytes), (tag, len as u64));
    assert_pattern(&buffer, len, tag);
    status
}

/// Sends `len` bytes to a peer that does the same, and checks what comes.
#[track_caller]
pub fn exchange(world: &Comm, peer: usize, len: usize) {
    const TAG: u64 = 555;
    let mut incoming = vec![0u8; len];
    world.sendrecv(peer, TAG, &pattern(len, TAG), peer, TAG, &mut incoming).unwrap();
    assert_pattern(&incoming, len, TAG);
}

/// What this rank has sent over bulk lanes, in any way.
pub fn bulk_bytes(world: &Comm) -> u64 {
    let stats = world.stats();
    stats.zero_copy_bytes + stats.lent_bytes + stats.copied_bytes - stats.control_bytes
}
