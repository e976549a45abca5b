//! Starts one rank's process, and tells it who it is and where to meet the others.

use std::io::{self, PipeWriter};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::thread::{CpuSet, sched_setaffinity};
use socket2::{Domain, SockAddr, Socket, Type};

use super::Launch;
use super::signals::Mask;

/// What all ranks of a job are started with. It must outlive their start-up.
pub(super) struct Starter<'a> {
    launch: &'a Launch,
    /// Bound but not listening: that keeps the port from other programs, yet lets rank 0 listen on it.
    _reservation: Socket,
    root: SocketAddr,
    secret: String,
    mask: Mask,
    /// The limit that the user set. The supervisor raises its own, since it holds descriptors for every rank.
    descriptors: Rlimit,
}

impl<'a> Starter<'a> {
    pub(super) fn new(launch: &'a Launch, mask: Mask) -> Result<Self> {
        let (_reservation, root) = reserve_port().context("cannot reserve a port on 127.0.0.1")?;
        let mut random = [0u8; 32];
        getrandom(&mut random, GetRandomFlags::empty()).context("cannot draw a secret for the job")?;
        let secret = random.iter().map(|byte| format!("{byte:02x}")).collect();
        let descriptors = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });
        Ok(Self { launch, _reservation, root, secret, mask, descriptors })
    }

    /// Where the ranks' engines will look for the supervisor.
    pub(super) fn address(&self) -> SockAddr {
        ringway_supervision::address(&self.root.to_string(), self.secret.as_bytes(), 0)
    }

    /// Without an `output`, the rank shares our standard output and error.
    pub(super) fn start(&self, rank: usize, output: Option<[PipeWriter; 2]>) -> io::Result<Pid> {
        let launch = self.launch;
        let mut command = Command::new(&launch.program);
        command
            .arg0(&launch.arguments[0])
            .args(&launch.arguments[1..])
            .envs(["RINGWAY_RANK", "RINGWAY_LOCAL_RANK"].map(|name| (name, rank.to_string())))
            .envs(["RINGWAY_SIZE", "RINGWAY_LOCAL_SIZE"].map(|name| (name, launch.ranks.to_string())))
            .env("RINGWAY_ROOT", self.root.to_string())
            .env("RINGWAY_SECRET", &self.secret)
            .envs(launch.variable.clone())
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        if let Some([stdout, stderr]) = output {
            command.stdout(stdout).stderr(stderr);
        }

        let cpus = launch.cpus.get(rank).map(|cpus| {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|&cpu| set.set(cpu));
            set
        });
        let Self { mask, descriptors, .. } = *self;
        let prepare = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if let Some(cpus) = &cpus {
                sched_setaffinity(None, cpus)?;
            }
            process::setrlimit(Resource::Nofile, descriptors)?;
            mask.install();
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls; it takes no lock and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        command.spawn().map(|child| Pid::from_child(&child))
    }
}

fn reserve_port() -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().expect("an IPv4 socket has an IP address");
    Ok((socket, address))
}
