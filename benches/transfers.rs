//! One message and a one-byte reply between two threads, over loopback: Ringway, a plain socket and tokio-uring.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use criterion::{Bencher, BenchmarkId, Criterion, Throughput};
use ringway::{Config, Engine, SharedMemory};
use tokio_uring::buf::BoundedBuf;

const DATA: u64 = 1;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("transfer");
    for bytes in [8, 64 << 10, 1 << 20, 8 << 20] {
        group.throughput(Throughput::Bytes(bytes as u64));
        with_ringway(bytes, |run| _ = group.bench_function(BenchmarkId::new("ringway", bytes), run));
        with_socket(bytes, |run| _ = group.bench_function(BenchmarkId::new("socket", bytes), run));
        with_tokio_uring(bytes, |run| _ = group.bench_function(BenchmarkId::new("tokio-uring", bytes), run));
    }
    group.finish();
    criterion.final_summary();
}

/// Criterion calls this once for each sample, so the connection is made around it and stays warm.
type Routine<'a> = &'a mut dyn FnMut(&mut Bencher);

fn with_ringway(bytes: usize, measure: impl FnOnce(Routine)) {
    let root = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let config = Config::from_env().unwrap().size(2).root(root).secret("between two threads");
    let config = config.shared_memory(SharedMemory::Off);
    let receiver = config.clone().rank(1);
    let receiver = thread::spawn(move || {
        let engine = Engine::start(receiver).unwrap();
        let (world, mut buffer) = (engine.world(), vec![0u8; bytes]);
        while world.recv(0, DATA, &mut buffer).is_ok() {
            world.send(0, DATA, &buffer[..1]).unwrap();
        }
        engine.close().unwrap();
    });
    let engine = Engine::start(config.rank(0)).unwrap();
    let (world, buffer) = (engine.world(), vec![1u8; bytes]);
    measure(&mut |bencher| {
        bencher.iter(|| {
            world.send(1, DATA, &buffer).unwrap();
            world.recv(1, DATA, &mut [0u8]).unwrap();
        });
    });
    engine.close().unwrap();
    receiver.join().unwrap();
}

fn with_socket(bytes: usize, measure: impl FnOnce(Routine)) {
    let (mut near, mut far) = connection();
    let receiver = thread::spawn(move || {
        let mut buffer = vec![0u8; bytes];
        while far.read_exact(&mut buffer).is_ok() {
            far.write_all(&buffer[..1]).unwrap();
        }
    });
    let buffer = vec![1u8; bytes];
    measure(&mut |bencher| {
        bencher.iter(|| {
            near.write_all(&buffer).unwrap();
            near.read_exact(&mut [0]).unwrap();
        });
    });
    drop(near);
    receiver.join().unwrap();
}

fn with_tokio_uring(bytes: usize, measure: impl FnOnce(Routine)) {
    let Ok(runtime) = tokio_uring::Runtime::new(&tokio_uring::builder()) else {
        return eprintln!("io_uring is refused here, so tokio-uring is left out");
    };
    let (near, far) = connection();
    let receiver = thread::spawn(move || {
        tokio_uring::start(async {
            let far = tokio_uring::net::TcpStream::from_std(far);
            let mut buffer = vec![0u8; bytes];
            while let Some(filled) = read_exact(&far, buffer).await {
                let (written, reply) = far.write_all(filled.slice(..1)).await;
                written.unwrap();
                buffer = reply.into_inner();
            }
        });
    });
    let near = tokio_uring::net::TcpStream::from_std(near);
    measure(&mut |bencher| {
        bencher.iter_custom(|rounds| {
            runtime.block_on(async {
                let (mut buffer, mut reply) = (vec![1u8; bytes], vec![0u8]);
                let start = Instant::now();
                for _ in 0..rounds {
                    let written;
                    (written, buffer) = near.write_all(buffer).await;
                    written.unwrap();
                    reply = read_exact(&near, reply).await.unwrap();
                }
                start.elapsed()
            })
        });
    });
    near.shutdown(std::net::Shutdown::Both).unwrap();
    receiver.join().unwrap();
}

/// None once the other end has closed.
async fn read_exact(stream: &tokio_uring::net::TcpStream, mut buffer: Vec<u8>) -> Option<Vec<u8>> {
    let mut filled = 0;
    while filled < buffer.len() {
        let (read, slice) = stream.read(buffer.slice(filled..)).await;
        filled += read.ok().filter(|&read| read > 0)?;
        buffer = slice.into_inner();
    }
    Some(buffer)
}

fn connection() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (far, _) = listener.accept().unwrap();
    near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
    (near, far)
}
