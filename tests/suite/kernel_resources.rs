//! What sending takes from the kernel: pinned pages, locked memory and pipes. Each may be refused, and all go back.

use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr, slice};

use ringway::Comm;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::process::{Rlimit, getrlimit, setrlimit};

use crate::doctor::deny;
use crate::harness::{self, Job, Resource, assert_pattern, eventually, pattern, process, recv_pattern};

/// Too long for the control connection, even when the receiver is waiting.
const LEN: usize = 4 << 20;

/// Sends until the bytes that `counter` reads have grown. Rank 1 must be in `receive_until_told`.
fn send_until_counted(world: &Comm, data: &[u8], counter: fn(ringway::Stats) -> u64) {
    let before = counter(world.stats());
    eventually("the way is used", || {
        world.send(1, 0, data).unwrap();
        counter(world.stats()) > before
    });
}

/// Checks each message against the pattern that its tag names, until an empty one comes.
fn receive_until_told(world: &Comm) {
    loop {
        let done = world.recv_vec::<u8>(0, ringway::Tag::Any).unwrap();
        if done.buffer.is_empty() {
            return;
        }
        assert_pattern(&done.buffer, LEN, done.status.tag);
    }
}

fn secret_memory() -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointers, and nothing else owns the descriptor that it makes.
    unsafe {
        match libc::syscall(libc::SYS_memfd_secret, 0) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}

#[test]
fn memory_that_cannot_be_pinned_is_copied_and_other_memory_is_not() {
    if let Err(error) = secret_memory() {
        return harness::skip(&format!("it needs memfd_secret: {error}"));
    }
    for zero_copy in ["auto", "always"] {
        Job::new(2).over_tcp().set("zero_copy", zero_copy).run(|world| {
            if world.rank() == 1 {
                return (0..2).for_each(|tag| _ = recv_pattern(world, 0, tag, LEN));
            }
            let (file, access) = (secret_memory().unwrap(), ProtFlags::READ | ProtFlags::WRITE);
            rustix::fs::ftruncate(&file, LEN as u64).unwrap();
            // SAFETY: the mapping is new, has this length, and is never unmapped.
            let secret = unsafe {
                let address = mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, &file, 0).unwrap();
                slice::from_raw_parts_mut(address.cast::<u8>(), LEN)
            };
            secret.copy_from_slice(&pattern(LEN, 0));
            world.send(1, 0, secret).unwrap();
            world.send(1, 1, &pattern(LEN, 1)).unwrap();
            assert_eq!(harness::bulk_bytes(world), 2 * LEN as u64);
            assert_eq!(world.stats().copied_bytes, LEN as u64);
        });
    }
}

#[test]
fn pages_that_a_socket_will_not_take_from_a_pipe_are_copied() {
    Job::new(2).over_tcp().run_processes(|rank| {
        deny(libc::SYS_splice);
        let engine = harness::start();
        if rank == 0 {
            engine.world().send(1, 0, &pattern(LEN, 0)).unwrap();
            assert_eq!(engine.stats().copied_bytes, LEN as u64);
        } else {
            recv_pattern(&engine.world(), 0, 0, LEN);
        }
        engine.close().unwrap();
    });
}

#[test]
fn lending_resumes_after_a_passing_lack_of_pipes() {
    Job::new(2).over_tcp().run(|world| {
        if world.rank() == 1 {
            return receive_until_told(world);
        }
        let (data, pipes_before) = (pattern(LEN, 0), pipe_count());
        world.send(1, 0, &data).unwrap();
        eventually("the pipes are closed", || pipe_count() == pipes_before);
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        send_until_counted(world, &data, |stats| stats.copied_bytes);
        setrlimit(Resource::Nofile, limit).unwrap();
        send_until_counted(world, &data, |stats| stats.lent_bytes);
        world.send::<u8>(1, 0, &[]).unwrap();
    });
}

#[test]
fn a_pool_buffer_is_sent_as_it_is_whatever_was_done_to_its_pages() {
    Job::new(2).over_tcp().set("backend", "uring").set("zero_copy", "always").run_processes(|rank| {
        let engine = harness::start();
        let world = engine.world();
        if rank == 1 {
            receive_until_told(&world);
            return engine.close().unwrap();
        }
        // SAFETY: each only discards the buffer's bytes or changes its locking, and the child only exits.
        let disturbances: [fn(*mut libc::c_void); 5] = unsafe {
            [
                |address| _ = libc::madvise(address, LEN, libc::MADV_DONTNEED),
                |address| _ = libc::madvise(address, LEN, libc::MADV_REMOVE),
                |address| {
                    _ = [libc::MADV_FREE, libc::MADV_PAGEOUT]
                        .map(|advice| libc::madvise(address, LEN, advice))
                },
                |_| match libc::fork() {
                    0 => libc::_exit(0),
                    child => _ = libc::waitpid(child, ptr::null_mut(), 0),
                },
                |address| _ = (libc::munlockall(), libc::madvise(address, LEN, libc::MADV_DONTNEED)),
            ]
        };
        let (mut buffer, first) = (engine.buffer(LEN).unwrap(), pattern(LEN, 0));
        for (tag, disturb) in (1..).zip(disturbances) {
            let second = pattern(LEN, tag);
            buffer.copy_from_slice(&first);
            send_until_counted(&world, &buffer, |stats| stats.registered_bytes);
            disturb(buffer.as_mut_ptr().cast());
            buffer.copy_from_slice(&second);
            world.send(1, tag, &buffer).unwrap();
        }
        world.send::<u8>(1, 0, &[]).unwrap();
        engine.close().unwrap();
    });
}

fn pipe_count() -> usize {
    process::descriptors().iter().filter(|target| target.starts_with("pipe:")).count()
}

#[test]
fn an_idle_rank_holds_no_pipe_and_no_locked_buffer() {
    let held = || (pipe_count(), ["VmPin", "VmLck"].map(|name| process::field("/proc/self/status", name)));
    for zero_copy in ["auto", "always"] {
        // Without heartbeats, nothing else would wake the progress threads.
        let job =
            Job::new(2).over_tcp().set("peer_timeout", "off").set("bulk_lanes", 2).set("progress_threads", 2);
        job.set("backend", "uring").set("zero_copy", zero_copy).run_processes(|rank| {
            let engine = harness::start();
            let world = engine.world();
            if rank == 1 {
                receive_until_told(&world);
                return engine.close().unwrap();
            }
            let (before, mut buffer) = (held(), engine.buffer(LEN).unwrap());
            buffer.copy_from_slice(&pattern(LEN, 0));
            for _ in 0..2 {
                send_until_counted(&world, &buffer, |stats| stats.lent_bytes + stats.registered_bytes);
                eventually("everything is given back", || held() == before);
            }
            world.send::<u8>(1, 0, &[]).unwrap();
            engine.close().unwrap();
        });
    }
}
