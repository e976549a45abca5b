//! Matching and framing alone, with no I/O.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use ringway_protocol::{Action, Context, Endpoint, Envelope, Frame, Intent, Pattern, RequestId, Subject};

const PAYLOAD: [u8; 25] = [7; 25];
const BATCH: u64 = 64;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    matching(&mut criterion);
    framing(&mut criterion);
    criterion.final_summary();
}

/// One match behind a queue of unrelated entries. The time must not depend on how many there are.
fn matching(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("match");
    let orders: [(_, Post, Post); 3] = [
        ("posted", receive, send),
        ("posted-any-source", receive_from_any, send),
        ("unexpected", send, receive),
    ];
    for (name, first, second) in orders {
        for depth in [100, 1_000, 10_000, 100_000] {
            group.bench_function(BenchmarkId::new(name, depth), |bencher| {
                let (mut endpoint, mut actions) = (Endpoint::new(0, 1, 1 << 30), Vec::new());
                (1..=depth).for_each(|tag| first(&mut endpoint, tag, &mut actions));
                assert_eq!(deliveries(&mut actions), 0);
                bencher.iter(|| {
                    first(&mut endpoint, 0, &mut actions);
                    second(&mut endpoint, 0, &mut actions);
                    assert_eq!(deliveries(&mut actions), 1);
                });
            });
        }
    }
}

/// Posts a request with this tag, from the only rank to itself.
type Post = fn(&mut Endpoint, u64, &mut Vec<Action>);

fn send(endpoint: &mut Endpoint, tag: u64, actions: &mut Vec<Action>) {
    endpoint.send(RequestId(2 * tag), 0, envelope(tag), false, || PAYLOAD.to_vec(), actions);
}

fn receive(endpoint: &mut Endpoint, tag: u64, actions: &mut Vec<Action>) {
    post_receive(endpoint, Some(0), tag, actions);
}

fn receive_from_any(endpoint: &mut Endpoint, tag: u64, actions: &mut Vec<Action>) {
    post_receive(endpoint, None, tag, actions);
}

fn post_receive(endpoint: &mut Endpoint, source: Option<u32>, tag: u64, actions: &mut Vec<Action>) {
    let pattern = Pattern { source, subject: Subject { context: Context::WORLD, tag: Some(tag) } };
    endpoint.receive(RequestId(2 * tag + 1), pattern, Intent::Receive(PAYLOAD.len() as u64), actions);
}

fn deliveries(actions: &mut Vec<Action>) -> usize {
    actions
        .drain(..)
        .filter(|action| matches!(action, Action::Deliver(..) | Action::CopyLocal { .. }))
        .count()
}

/// A batch of small messages, to bytes and back.
fn framing(criterion: &mut Criterion) {
    let encode = |wire: &mut Vec<u8>| {
        wire.clear();
        for tag in 0..BATCH {
            Frame::Eager { envelope: envelope(black_box(tag)) }.encode(wire);
            wire.extend_from_slice(&PAYLOAD);
        }
    };
    let mut wire = Vec::new();
    let mut group = criterion.benchmark_group("frame");
    group.throughput(Throughput::Elements(BATCH));
    group.bench_function("encode", |bencher| bencher.iter(|| encode(black_box(&mut wire))));
    encode(&mut wire);
    group.bench_function("decode", |bencher| {
        bencher.iter(|| {
            let mut rest = black_box(&wire[..]);
            while let Some(frame) = Frame::decode(&mut rest).expect("our own frames") {
                rest = &rest[black_box(frame).payload_bytes() as usize..];
            }
            assert!(rest.is_empty());
        });
    });
}

fn envelope(tag: u64) -> Envelope {
    Envelope::new(Context::WORLD, tag, PAYLOAD.len() as u64)
}
