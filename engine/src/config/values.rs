//! A parser for each kind of value. Its error says what is allowed, and never repeats the value.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ringway_transport::tcp::RtoMin;
use tracing::Level;

use super::units::{format_duration, format_size, parse_duration, parse_size, parse_whole};

/// How the progress threads talk to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// io_uring where the kernel allows it, and otherwise epoll.
    #[default]
    Auto,
    /// io_uring, or an error.
    Uring,
    /// epoll, even where io_uring works.
    Epoll,
}

/// When large messages are sent without a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// In whichever way suits each connection.
    #[default]
    Auto,
    /// By the ring's zero-copy send, even where the kernel goes on to copy.
    Always,
    /// Never: every send copies.
    Never,
}

/// The job's secret, which `Debug` does not show.
#[derive(Clone)]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

pub(super) type Parsed<T> = Result<T, String>;

/// `None` for `word`, and otherwise what `parser` makes of the text.
pub(super) fn unless<T>(word: &str, text: &str, parser: impl Fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    let absent = match word {
        "off" => switch(text) == Ok(false) && text != "0" || text.eq_ignore_ascii_case("none"),
        _ => text.eq_ignore_ascii_case(word) || text.eq_ignore_ascii_case("auto"),
    };
    if absent { Ok(None) } else { parser(text).map(Some).map_err(|reason| format!("{reason}, or {word}")) }
}

pub(super) fn whole(text: &str, allowed: RangeInclusive<usize>) -> Parsed<usize> {
    parse_whole(text)
        .filter(|number| allowed.contains(number))
        .ok_or_else(|| format!("expected a whole number from {} to {}", allowed.start(), allowed.end()))
}

pub(super) fn size(text: &str, allowed: RangeInclusive<u64>) -> Parsed<u64> {
    parse_size(text).filter(|bytes| allowed.contains(bytes)).ok_or_else(|| {
        let (least, most) = (format_size(*allowed.start()), format_size(*allowed.end()));
        format!("expected a size from {least} to {most}, such as 4096, 64KiB or 1.5MB")
    })
}

pub(super) fn socket_buffer(text: &str) -> Parsed<usize> {
    size(text, 4 << 10..=1 << 30).map(|bytes| bytes as usize)
}

pub(super) fn duration(text: &str, allowed: RangeInclusive<Duration>) -> Parsed<Duration> {
    parse_duration(text).filter(|duration| allowed.contains(duration)).ok_or_else(|| {
        let (least, most) = (format_duration(*allowed.start()), format_duration(*allowed.end()));
        format!("expected a duration from {least} to {most} with its unit (ns, us, ms, s, min, h)")
    })
}

/// The upper end, a year, keeps every deadline far from overflow.
pub(super) fn timeout(text: &str) -> Parsed<Duration> {
    duration(text, Duration::from_millis(10)..=Duration::from_secs(365 * 24 * 3600))
}

pub(super) fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("expected on or off".to_owned()),
    }
}

pub(super) fn backend(text: &str) -> Parsed<Backend> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(Backend::Auto),
        "uring" | "io_uring" | "io-uring" => Ok(Backend::Uring),
        "epoll" => Ok(Backend::Epoll),
        _ => Err("expected auto, uring or epoll".to_owned()),
    }
}

pub(super) fn zero_copy(text: &str) -> Parsed<ZeroCopy> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(ZeroCopy::Auto),
        "always" => Ok(ZeroCopy::Always),
        _ if switch(text) == Ok(false) => Ok(ZeroCopy::Never),
        "never" => Ok(ZeroCopy::Never),
        _ => Err("expected auto, always or never".to_owned()),
    }
}

pub(super) fn level(text: &str) -> Parsed<Level> {
    match text.to_ascii_lowercase().as_str() {
        "error" => Ok(Level::ERROR),
        "warn" | "warning" => Ok(Level::WARN),
        "info" => Ok(Level::INFO),
        "debug" => Ok(Level::DEBUG),
        "trace" => Ok(Level::TRACE),
        _ => Err("expected error, warn, info, debug, trace".to_owned()),
    }
}

pub(super) fn secret(text: &str) -> Parsed<Secret> {
    if text.is_empty() { Err("expected some text".to_owned()) } else { Ok(Secret(text.to_owned())) }
}

pub(super) fn line(text: &str) -> Parsed<String> {
    let plain = !text.is_empty() && !text.contains(char::is_control);
    plain.then(|| text.to_owned()).ok_or_else(|| "expected one line of text".to_owned())
}

pub(super) fn folder(text: &str) -> Parsed<PathBuf> {
    // Whoever writes `trace = true` does not want a folder of that name.
    let path = line(text).ok().filter(|_| switch(text).is_err());
    path.map(PathBuf::from).ok_or_else(|| "expected the path of a folder".to_owned())
}

pub(super) fn host_and_port(text: &str) -> Parsed<String> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok()),
        None => is_word(host, ".-_"),
    };
    text.rsplit_once(':')
        .and_then(|(host, number)| Some((host.trim(), port(number)?)))
        .filter(|(host, _)| is_host(host))
        .map(|(host, port)| format!("{host}:{port}"))
        .ok_or_else(|| "expected host:port, such as node01:7400 or [fd00::1]:7400".to_owned())
}

pub(super) fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    port(first)
        .zip(port(last))
        .filter(|(first, last)| first <= last)
        .map(|(first, last)| first..=last)
        .ok_or_else(|| "expected a port or a rising range within 1-65535, such as 7400-7499".to_owned())
}

pub(super) fn interfaces(text: &str) -> Parsed<Vec<String>> {
    let is_valid = |item: &str| match item.split_once('/') {
        Some((address, bits)) => match (address.parse(), bits.parse::<u8>()) {
            (Ok(IpAddr::V4(_)), Ok(bits)) => bits <= 32,
            (Ok(IpAddr::V6(_)), Ok(bits)) => bits <= 128,
            _ => false,
        },
        None => !item.contains(char::is_control),
    };
    let items = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty());
    let items: Vec<String> = items.map(str::to_owned).collect();
    if items.is_empty() || !items.iter().all(|item| is_valid(item)) {
        return Err("expected interface names or subnets, such as eth0,eth1 or 10.1.0.0/16".to_owned());
    }
    Ok(items)
}

pub(super) fn congestion(text: &str) -> Parsed<String> {
    // The kernel would cut a longer name short, and might then find it.
    let plausible = text.len() < 16 && is_word(text, "-_");
    plausible
        .then(|| text.to_ascii_lowercase())
        .ok_or_else(|| "expected the name of a congestion control, such as cubic or bbr".to_owned())
}

pub(super) fn rto_min(text: &str) -> Parsed<RtoMin> {
    match text.to_ascii_lowercase().as_str() {
        "lowest" | "auto" => Ok(RtoMin::Lowest),
        "kernel" | "off" => Ok(RtoMin::Kernel),
        _ => duration(text, Duration::from_millis(1)..=Duration::from_millis(200))
            .map(RtoMin::Fixed)
            .map_err(|reason| format!("{reason}, or lowest, or kernel")),
    }
}

/// Only signals that a process can catch, and that report no fault and do not ask it to end.
pub(super) fn signal(text: &str) -> Parsed<i32> {
    const NAMED: [(&str, i32); 6] = [
        ("USR1", libc::SIGUSR1),
        ("USR2", libc::SIGUSR2),
        ("HUP", libc::SIGHUP),
        ("QUIT", libc::SIGQUIT),
        ("URG", libc::SIGURG),
        ("WINCH", libc::SIGWINCH),
    ];
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let number = match name.strip_prefix("RTMIN") {
        Some("") => Some(libc::SIGRTMIN()),
        Some(offset) => {
            offset.strip_prefix('+').and_then(parse_whole::<u8>).map(|n| libc::SIGRTMIN() + i32::from(n))
        }
        None => NAMED.iter().find(|named| named.0 == name).map(|named| named.1).or_else(|| parse_whole(name)),
    };
    number
        .filter(|n| {
            NAMED.iter().any(|named| named.1 == *n) || (libc::SIGRTMIN()..=libc::SIGRTMAX()).contains(n)
        })
        .ok_or_else(|| "expected USR1, USR2, HUP, QUIT, URG, WINCH or RTMIN+n, by name or number".to_owned())
}

fn port(text: &str) -> Option<u16> {
    parse_whole(text).filter(|&port| port != 0)
}

fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
