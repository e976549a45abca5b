//! Starts one rank's process, and tells it who it is and where to meet the others.

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ringway_transport::placement::CpuList;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::signals::Mask;
use super::{Binding, MOST_RANKS_HERE};
use crate::mpi;

/// What every rank runs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Program {
    /// The file, and then its arguments.
    pub(crate) command: Vec<OsString>,
    pub(crate) is_mpi: bool,
    pub(crate) label: bool,
    pub(crate) binding: Binding,
    /// The CPUs are divided among so many of a host's ranks at most. The rest are not bound.
    pub(crate) bound_ranks: usize,
}

/// Where a job's ranks meet, and which of them run on this host.
#[derive(Serialize, Deserialize)]
pub(crate) struct Meeting {
    pub(super) root: String,
    pub(super) secret: Option<String>,
    pub(super) size: usize,
    pub(super) ranks: Range<usize>,
}

/// A port that is bound but not listening. That keeps it from other programs, yet lets rank 0 listen on it.
pub(super) struct Reservation(Socket);

pub(super) struct Starter {
    program: Program,
    meeting: Meeting,
    /// The one that loads Ringway's MPI.
    variable: Option<(&'static str, OsString)>,
    /// Those of this host's first ranks.
    cpus: Vec<Vec<usize>>,
    mask: Mask,
    /// The limit that the user set.
    descriptors: Rlimit,
}

impl Program {
    pub(crate) fn new(command: Vec<OsString>, binding: Binding) -> Self {
        Self { command, is_mpi: false, label: false, binding, bound_ranks: usize::MAX }
    }
}

impl Meeting {
    /// The reservation must outlive the ranks' start-up.
    pub(super) fn on_loopback(size: usize) -> Result<(Self, Reservation)> {
        ensure!(size <= MOST_RANKS_HERE, "a host may have {MOST_RANKS_HERE} ranks at most, not {size}");
        let reservation =
            Reservation::new(Ipv4Addr::LOCALHOST, 0).context("cannot reserve a port on 127.0.0.1")?;
        let root = format!("{}:{}", Ipv4Addr::LOCALHOST, reservation.port());
        Ok((Self { root, secret: Some(draw_secret()?), size, ranks: 0..size }, reservation))
    }
}

impl Reservation {
    pub(super) fn new(ip: Ipv4Addr, port: u16) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((ip, port)).into())?;
        Ok(Self(socket))
    }

    pub(super) fn port(&self) -> u16 {
        self.0.local_addr().ok().and_then(|address| address.as_socket()).expect("it is bound").port()
    }
}

impl Starter {
    pub(super) fn new(
        program: Program,
        meeting: Meeting,
        libraries: &mpi::Libraries,
        mask: Mask,
    ) -> Result<Self> {
        let variable =
            program.is_mpi.then(|| mpi::environment(&program.command[0], libraries)).transpose()?;
        let bound_ranks = meeting.ranks.len().min(program.bound_ranks);
        let cpus = program.binding.plan(bound_ranks).context("cannot read this process's CPUs")?;
        // The supervisor holds descriptors for every rank.
        Ok(Self { program, meeting, variable, cpus, mask, descriptors: crate::raise_descriptor_limit() })
    }

    pub(super) fn program(&self) -> &Program {
        &self.program
    }

    pub(super) fn meeting(&self) -> &Meeting {
        &self.meeting
    }

    /// Where the ranks' engines will look for the supervisor.
    pub(super) fn address(&self) -> SockAddr {
        let Meeting { root, secret, ranks, .. } = &self.meeting;
        ringway_supervision::address(
            root.trim(),
            secret.as_deref().unwrap_or("").trim().as_bytes(),
            ranks.start,
        )
    }

    /// Without an `output`, the rank shares our standard output and error.
    pub(super) fn start(&self, rank: usize, input: Stdio, output: Option<[OwnedFd; 2]>) -> io::Result<Pid> {
        let Meeting { root, secret, size, ranks } = &self.meeting;
        let local_rank = rank - ranks.start;
        let numbers =
            [("RANK", rank), ("SIZE", *size), ("LOCAL_RANK", local_rank), ("LOCAL_SIZE", ranks.len())];
        let mut command = Command::new(&self.program.command[0]);
        command
            .args(&self.program.command[1..])
            .envs(numbers.map(|(name, number)| (format!("RINGWAY_{name}"), number.to_string())))
            .env("RINGWAY_ROOT", root)
            .envs(secret.iter().map(|secret| ("RINGWAY_SECRET", secret)))
            .envs(self.variable.clone())
            .stdin(input);
        if let Some([stdout, stderr]) = output {
            command.stdout(stdout).stderr(stderr);
        }

        let cpus = self.cpus.get(local_rank).map(|cpus| cpus.iter().copied().collect::<CpuList>());
        let Self { mask, descriptors, .. } = *self;
        let prepare = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            cpus.as_ref().map_or(Ok(()), CpuList::confine_calling_thread)?;
            process::setrlimit(Resource::Nofile, descriptors)?;
            mask.install();
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls; it takes no lock and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        command.spawn().map(|child| Pid::from_child(&child))
    }
}

pub(super) fn draw_secret() -> Result<String> {
    let random: [u8; 32] = crate::random().context("cannot draw a secret for the job")?;
    Ok(random.iter().map(|byte| format!("{byte:02x}")).collect())
}
