//! The test's side of a job: starts the ranks, judges how they end, and leaves none behind.

use std::fs::{self, File, Permissions};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use socket2::{Domain, Socket, Type};

use super::SCRATCH_VARIABLE;
use super::command::without_settings;
use super::job::{Fate, Job};
use super::rank::{FOLDER_VARIABLE, RANK_VARIABLE, log_path, pid_path, read_log};

/// Runs the job to its end. On failure, panics with everything that the ranks printed.
pub(super) fn run(job: &Job, test: &str, folder: &Path) {
    let (_reservation, root) = reserve_port();
    if job.unprivileged && rustix::process::geteuid().is_root() {
        // The ranks become the folder's owner. The port makes that user differ from other running jobs'.
        let user = u32::from(root.port());
        chown(folder, Some(user), Some(user)).expect("root can give a folder away");
        let scratch = folder.parent().expect("jobs lie in the scratch folder");
        fs::set_permissions(scratch, Permissions::from_mode(0o1777)).expect("the folder is ours");
    }
    let mut ranks = Ranks(Vec::new());
    for rank in 0..job.size {
        ranks.0.push(command(job, test, folder, rank, root).spawn().expect("the test binary starts"));
    }
    let verdict = ranks.watch(job, folder);
    drop(ranks);
    if let Err(complaint) = verdict {
        let logs: String = (0..job.size)
            .map(|rank| format!("\n---- rank {rank} ----\n{}", read_log(folder, rank)))
            .collect();
        let [backend, shared] = ["backend", "shared_memory"].map(|name| job.setting(name).unwrap_or("auto"));
        panic!(
            "with backend = {backend}, shared_memory = {}: {complaint}{logs}",
            if job.is_mixed { "mixed" } else { shared }
        );
    }
}

/// A bound socket that does not listen keeps the port from others, yet lets rank 0 listen on it.
fn reserve_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("a socket");
    socket.set_reuse_address(true).expect("SO_REUSEADDR");
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).expect("a free port");
    let address = socket.local_addr().ok().and_then(|address| address.as_socket()).expect("an IP address");
    (socket, address)
}

fn command(job: &Job, test: &str, folder: &Path, rank: usize, root: SocketAddr) -> Command {
    let mut command = without_settings(Command::new(env::current_exe().expect("the test binary's path")));
    command
        .args([test, "--exact", "--nocapture"])
        .env(SCRATCH_VARIABLE, folder.parent().expect("jobs lie in the scratch folder"))
        .env(FOLDER_VARIABLE, folder)
        .envs([RANK_VARIABLE, "RINGWAY_RANK", "RINGWAY_LOCAL_RANK"].map(|name| (name, rank.to_string())))
        .envs(["RINGWAY_SIZE", "RINGWAY_LOCAL_SIZE"].map(|name| (name, job.size.to_string())))
        .env("RINGWAY_ROOT", root.to_string())
        .env("RINGWAY_SECRET", format!("the secret of {}", folder.display()))
        .envs(job.variables.iter().cloned())
        .envs((job.is_mixed && rank % 3 == 2).then_some(("RINGWAY_SHARED_MEMORY", "off")))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(log_path(folder, rank)).expect("a log file"));
    command
}

/// The ranks' processes, which end when this is dropped.
struct Ranks(Vec<Child>);

impl Ranks {
    fn watch(&mut self, job: &Job, folder: &Path) -> Result<(), String> {
        let start = Instant::now();
        loop {
            let mut awaited = Vec::new();
            for (rank, (child, &fate)) in self.0.iter_mut().zip(&job.fates).enumerate() {
                match (child.try_wait().expect("the rank is our child"), fate) {
                    (None, Fate::Abandoned) => {}
                    (None, _) => awaited.push(rank),
                    (Some(_), _) if !pid_path(folder, rank).exists() => {
                        return Err(format!("rank {rank} ended before it reached its closure"));
                    }
                    (Some(status), Fate::Succeeds) if status.success() => {}
                    (Some(status), Fate::Killed) if status.signal() == Some(libc::SIGKILL) => {}
                    (Some(status), _) => return Err(format!("rank {rank} ended unexpectedly ({status})")),
                }
            }
            if awaited.is_empty() {
                return Ok(());
            }
            if start.elapsed() > job.deadline {
                return Err(format!("ranks {awaited:?} were still running after {:?}", job.deadline));
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // All die before any is awaited, or the survivors would fill their logs with lost peers.
        for child in &mut self.0 {
            let _ = child.kill();
        }
        for child in &mut self.0 {
            let _ = child.wait();
        }
    }
}
