//! The one table of settings. The builder, the file, the variables, the listing and the reference page
//! all come from it.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringway_transport::tcp::RtoMin;
use tracing::Level;

use super::values::*;
use super::{Config, ConfigError, Cores, cores, format_duration, format_size};

/// The most ranks that a job may have. It bounds what start-up allocates.
pub(crate) const MAX_RANKS: usize = 1 << 24;

const SPINS: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(1);
/// The upper end, a year, keeps every deadline far from overflow.
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(365 * 24 * 3600);

pub(super) struct Entry {
    pub(super) name: &'static str,
    pub(super) default: &'static str,
    #[cfg(test)]
    pub(super) help: &'static str,
    pub(super) is_duration: bool,
    pub(super) check: fn(&str) -> Parsed<()>,
}

/// A row is the help, and then `name: parsed type = default, parser, |builder's argument| its text`.
macro_rules! settings {
    ($(
        $(#[doc = $help:literal])+
        $name:ident: $parsed:ty = $default:literal, $parser:expr, |$argument:ident: $accepted:ty| $text:expr
        $(, is_duration: $is_duration:literal)?;
    )+) => {
        pub(super) static TABLE: &[Entry] = &[$(Entry {
            name: stringify!($name),
            default: $default,
            #[cfg(test)]
            help: concat!($($help),+),
            is_duration: false $(|| $is_duration)?,
            check: |text| $parser(text).map(drop),
        }),+];

        /// Every setting, parsed and checked.
        #[derive(Clone, Debug)]
        pub(crate) struct Settings {
            $($(#[doc = $help])+ pub(crate) $name: $parsed,)+
            /// The values as they were given, for errors that quote them.
            pub(super) config: Config,
        }

        impl Config {
            $(
                $(#[doc = $help])+
                #[doc = concat!("\n\nThe default is `", $default, "`.")]
                pub fn $name(mut self, $argument: $accepted) -> Self {
                    self.given.insert(stringify!($name), ($text.into(), super::Origin::Code));
                    self
                }
            )+

            pub(super) fn parse(&self) -> Result<Settings, ConfigError> {
                Ok(Settings { $($name: self.parse_one(stringify!($name), $parser)?,)+ config: self.clone() })
            }
        }
    };
}

settings! {
    /// This process's number in the job, from 0. `auto` takes it from the launcher.
    rank: Option<usize> = "auto", or("auto", whole(0..=MAX_RANKS - 1)), |rank: usize| rank.to_string();

    /// The number of ranks in the job. `auto` takes it from the launcher, and is 1 without one.
    size: Option<usize> = "auto", or("auto", whole(1..=MAX_RANKS)), |ranks: usize| ranks.to_string();

    /// Where rank 0 listens for the others at start-up, as `host:port`.
    root: Option<String> = "auto", or("auto", host_and_port), |address: impl AsRef<str>| address.as_ref();

    /// Text that only the job's ranks know, and that lets them in. `auto` uses one that the launcher
    /// passes round, or else the user's key file.
    secret: Option<Secret> = "auto", or("auto", secret), |secret: impl AsRef<str>| secret.as_ref();

    /// A name that tells this job from others with the same secret. `auto` takes it from the launcher.
    job: Option<String> = "auto", or("auto", line), |name: impl AsRef<str>| name.as_ref();

    /// This rank's number among those on its machine, which `cores` and `compute_cores` go by.
    local_rank: Option<usize> = "auto", or("auto", whole(0..=MAX_RANKS - 1)), |rank: usize| rank.to_string();

    /// The number of the job's ranks on this machine.
    local_size: Option<usize> = "auto", or("auto", whole(1..=MAX_RANKS)), |ranks: usize| ranks.to_string();

    /// The progress threads' CPUs: `auto`, `none`, a list such as `2,3` or `4-7`, or a list per local
    /// rank such as `2;6`. With the `hwloc` feature also `numa:1`, `l3:0` or `nic:eth0`.
    cores: Cores = "auto", cores::parse, |cores: impl AsRef<str>| cores.as_ref();

    /// The CPUs of the thread that starts the engine, in the forms that `cores` takes. The local ranks divide a list into
    /// equal blocks. `none` leaves the thread alone.
    compute_cores: Cores = "none", cores::parse, |cores: impl AsRef<str>| cores.as_ref();

    /// Threads that move data, each with a ring of its own, from 1 to 64. Bulk lanes are spread over them. `auto` gives
    /// each lane one, but takes no more than half of the rank's CPUs.
    progress_threads: Option<usize> = "auto", or("auto", whole(1..=64)), |threads: usize| threads.to_string();

    /// Connections that carry large messages to each peer, from 1 to 16. One transfer is striped over
    /// them, and over several network cards when `interface` lists them. `auto` has one for each 25 Gbit/s of the card's
    /// speed, as far as the rank has CPUs to copy with.
    bulk_lanes: Option<usize> = "auto", or("auto", whole(1..=16)), |lanes: usize| lanes.to_string();

    /// `uring` or `epoll`; naming one that is unavailable is an error. `auto` uses io_uring where the
    /// kernel allows it.
    backend: Backend = "auto", keyword(BACKENDS), |backend: Backend| spelling(BACKENDS, backend);

    /// `auto` picks a way to send large messages for each connection. `always` uses the ring's
    /// zero-copy send even where the kernel copies. `never` copies, and on one host sends everything
    /// through the ring.
    zero_copy: ZeroCopy = "auto", keyword(ZERO_COPY), |when: ZeroCopy| spelling(ZERO_COPY, when);

    /// Whether the ranks of one host reach each other through shared memory. `auto` uses TCP where that
    /// cannot be had, `on` makes that an error, and `off` always uses TCP.
    shared_memory: SharedMemory = "auto", keyword(SHARED_MEMORY), |when: SharedMemory| spelling(SHARED_MEMORY, when);

    /// The longest that a waiting caller spins before it sleeps, up to `1s`. `0` never spins.
    spin: Duration = "50us", duration(SPINS), |longest: Duration| format_duration(longest), is_duration: true;

    /// The ceiling on messages that arrived before their receive, and their entries, over all peers.
    /// With `0` every message waits at its sender.
    memory_budget: u64 = "16MiB", size(0..=1 << 40), |bytes: u64| format_size(bytes);

    /// The largest message that is sent before its receive is posted, up to `16MiB`.
    // A default of 1 MiB would speed a 512 KiB ping-pong by a fifth, but streams of such messages would then be
    // copied, for a quarter more CPU.
    eager_limit: u64 = "256KiB", size(0..=16 << 20), |bytes: u64| format_size(bytes);

    /// How long a peer may be out of reach before it counts as lost. Use `off` under a debugger.
    peer_timeout: Option<Duration> = "30s", or("off", duration(TIMEOUTS)),
        |silence: impl Into<Option<Duration>>| silence.into().map_or("off".to_owned(), format_duration),
        is_duration: true;

    /// How long start-up waits for all ranks.
    start_timeout: Duration = "120s", duration(TIMEOUTS),
        |longest: Duration| format_duration(longest), is_duration: true;

    /// The network to use: interface names or subnets, such as `eth0,eth1` or `10.1.0.0/16`.
    interface: Vec<String> = "auto", interfaces, |names: impl AsRef<str>| names.as_ref();

    /// The ports that ranks listen on, such as `7400-7499`, for firewalls. `auto` takes any free one.
    ports: Option<RangeInclusive<u16>> = "auto", or("auto", ports),
        |ports: RangeInclusive<u16>| format!("{}-{}", ports.start(), ports.end());

    /// Whether TCP may hold a small write back until earlier ones are acknowledged: `on` or `off`.
    nagle: bool = "off", keyword(SWITCH), |on: bool| spelling(SWITCH, on);

    /// A fixed size for each socket's send buffer. It turns the kernel's autotuning off, and
    /// `net.core.wmem_max` caps it.
    send_buffer: Option<usize> = "kernel", or("kernel", socket_buffer), |bytes: u64| format_size(bytes);

    /// A fixed size for each socket's receive buffer. It turns the kernel's autotuning off, and
    /// `net.core.rmem_max` caps it.
    receive_buffer: Option<usize> = "kernel", or("kernel", socket_buffer), |bytes: u64| format_size(bytes);

    /// TCP's congestion control, such as `cubic` or `bbr`.
    congestion: Option<String> = "kernel", or("kernel", congestion), |name: impl AsRef<str>| name.as_ref();

    /// The least that TCP waits before it sends a lost packet again: the `lowest` that the kernel
    /// allows, a duration up to `200ms`, or `kernel` to leave it alone.
    rto_min: RtoMin = "lowest", rto_min, |floor: Duration| format_duration(floor), is_duration: true;

    /// A folder that each rank writes a trace of its messages into.
    trace: Option<PathBuf> = "off", or("off", folder), |folder: impl AsRef<Path>| folder.as_ref();

    /// A signal, such as `USR1`, that makes the rank print its statistics.
    dump_signal: Option<i32> = "off", or("off", signal), |signal: i32| signal.to_string();

    /// Writes the engine's log to standard error, from this level up: `error`, `warn`, `info`, `debug`
    /// or `trace`. A Rust program can install a `tracing` subscriber instead.
    log: Option<Level> = "off", or("off", keyword(LEVELS)), |level: impl AsRef<str>| level.as_ref();
}
