//! Diagnostics that cannot be written: the job goes on.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::process::{Rlimit, getrlimit, setrlimit};

use super::{assert_says, report, traced};
use crate::harness::{self, Job, Resource, eventually, finish, skip};

/// Runs a traced job of two ranks after these shell commands, which have the traces' folder in `$RINGWAY_TRACE`.
fn assert_job_runs_and_says_once(shell: &mut Command, setup: &str, log: &str, cause: &str) {
    let script = format!(r#"{setup}; exec "$0" bench stream --bytes 25 --count 100 --json"#);
    shell.args(["-ec", &script, env!("CARGO_BIN_EXE_ringway")]);
    shell.env("RINGWAY_TRACE", harness::scratch()).env("RINGWAY_LOG", log);
    let output = std::process::Stdio::piped;
    let ended = finish(shell.stdout(output()).stderr(output()).spawn().unwrap());
    assert!(ended.code == Some(0) && ended.stdout.contains("mb_per_s"), "{ended:?}");
    let said: Vec<_> = ended.stderr.lines().filter(|line| line.contains("the trace")).collect();
    assert_eq!(said.len(), 2, "once for each rank: {ended:?}");
    said.iter().for_each(|line| assert_says(line, cause));
}

#[test]
fn a_disk_that_is_full_or_fills_stops_no_job_and_is_reported_once() {
    if !Command::new("unshare").args(["--mount", "true"]).output().is_ok_and(|output| output.status.success())
    {
        return skip("it needs root and mount namespaces");
    }
    let mount = r#"mount -t tmpfs -o size=16k none "$RINGWAY_TRACE""#;
    let fill = format!(r#"{mount}; head -c 16k /dev/zero > "$RINGWAY_TRACE/other""#);
    for (setup, log) in [(mount, "off"), (&fill, "off"), (&fill, "warn")] {
        let mut shell = Command::new("unshare");
        assert_job_runs_and_says_once(shell.args(["--mount", "sh"]), setup, log, "No space left");
    }
}

#[test]
fn a_limit_on_file_size_or_a_folder_that_cannot_be_made_stops_no_job() {
    for (setup, cause) in [
        ("ulimit -f 0", "File too large"),
        ("ulimit -f 8", "File too large"),
        ("RINGWAY_TRACE=/dev/null/traces", "/dev/null/traces"),
    ] {
        assert_job_runs_and_says_once(&mut Command::new("sh"), setup, "off", cause);
    }
}

#[test]
fn a_trace_that_could_not_start_begins_once_it_can() {
    let (job, folder) = traced(1);
    job.run_processes(|_| {
        fs::write(&folder, "in the folder's way").unwrap();
        let engine = harness::start();
        let world = engine.world();
        let to_itself = || world.sendrecv(0, 0, &[0u8], 0, 0, &mut [0u8]).unwrap();
        to_itself();
        eventually("its records are dropped", || world.stats().trace_dropped_records >= Some(7));
        fs::remove_file(&folder).unwrap();
        to_itself();
        engine.close().unwrap();
    });
    let report = report(&folder);
    assert!(report["received_messages"] == 1 && report["dropped_records"].as_u64() >= Some(7), "{report}");
}

/// Runs `body` with another standard error, and with the signal dispositions that a C program has.
fn with_stderr(stderr: impl AsFd, body: impl FnOnce()) {
    let signals = [libc::SIGPIPE, libc::SIGXFSZ];
    let original = io::stderr().as_fd().try_clone_to_owned().unwrap();
    // SAFETY: both descriptors are open, and no handler is installed.
    unsafe {
        libc::dup2(stderr.as_fd().as_raw_fd(), 2);
        signals.iter().for_each(|&signal| _ = libc::signal(signal, libc::SIG_DFL));
    }
    body();
    // SAFETY: as above.
    let dispositions = unsafe {
        libc::dup2(original.as_raw_fd(), 2);
        signals.map(|signal| libc::signal(signal, libc::SIG_DFL))
    };
    assert_eq!(dispositions, [libc::SIG_DFL; 2]);
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    assert_says(&status, "SigBlk:\t0000000000000000");
}

fn start_and_close() {
    let engine = harness::start();
    engine.world().barrier().unwrap();
    engine.close().unwrap();
}

fn logged(size: usize) -> Job {
    Job::new(size).set("backend", "auto").set("log", "debug")
}

#[test]
fn a_log_on_a_closed_pipe_kills_no_rank() {
    logged(2).run_processes(|_| {
        let (_, writer) = io::pipe().unwrap();
        with_stderr(writer, start_and_close);
    });
}

#[test]
fn a_log_past_the_limit_on_file_size_kills_no_rank() {
    logged(1).run_processes(|_| {
        let (file, limit) =
            (File::create(harness::scratch().join("log")).unwrap(), getrlimit(Resource::Fsize));
        setrlimit(Resource::Fsize, Rlimit { current: Some(0), ..limit }).unwrap();
        with_stderr(file, start_and_close);
        setrlimit(Resource::Fsize, limit).unwrap();
    });
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_rank_and_says_what_it_lacks() {
    logged(1).run_processes(|_| {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut filling = vec![0; rustix::pipe::fcntl_getpipe_size(&writer).unwrap()];
        assert_eq!(rustix::io::write(&writer, &filling), Ok(filling.len()));
        with_stderr(writer, || {
            let engine = harness::start();
            reader.read_exact(&mut filling).unwrap();
            engine.close().unwrap();
        });
        let log = io::read_to_string(reader).unwrap();
        assert_says(&log, "standard error was full, and lacks");
        assert_says(&log, "engine closed");
    });
}
