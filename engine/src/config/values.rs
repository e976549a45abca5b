//! A parser for each kind of value. Its error says what is allowed, and never repeats the value.

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use ringway_transport::tcp::RtoMin;
use tracing::Level;

use crate::units::{format_duration, format_size, parse_duration, parse_size, parse_whole};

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

/// Whether the ranks of one host reach each other through shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SharedMemory {
    /// Where they can, and otherwise over TCP.
    #[default]
    Auto,
    /// They must.
    On,
    /// They use TCP.
    Off,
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

/// Each choice with its spellings, of which messages show the first.
type Keywords<T> = &'static [(T, &'static [&'static str])];

pub(super) const SWITCH: Keywords<bool> =
    &[(true, &["on", "true", "yes", "1"]), (false, &["off", "false", "no", "0"])];
pub(super) const BACKENDS: Keywords<Backend> = &[
    (Backend::Auto, &["auto"]),
    (Backend::Uring, &["uring", "io_uring", "io-uring"]),
    (Backend::Epoll, &["epoll"]),
];
pub(super) const ZERO_COPY: Keywords<ZeroCopy> = &[
    (ZeroCopy::Auto, &["auto"]),
    (ZeroCopy::Always, &["always"]),
    (ZeroCopy::Never, &["never", "off", "false", "no", "0"]),
];
pub(super) const SHARED_MEMORY: Keywords<SharedMemory> =
    &[(SharedMemory::Auto, &["auto"]), (SharedMemory::On, SWITCH[0].1), (SharedMemory::Off, SWITCH[1].1)];
pub(super) const LEVELS: Keywords<Level> = &[
    (Level::ERROR, &["error"]),
    (Level::WARN, &["warn", "warning"]),
    (Level::INFO, &["info"]),
    (Level::DEBUG, &["debug"]),
    (Level::TRACE, &["trace"]),
];

pub(super) fn keyword<T: Copy>(choices: Keywords<T>) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let names: Vec<_> = choices.iter().map(|(_, spellings)| spellings[0]).collect();
        let (last, others) = names.split_last().expect("there are choices");
        let found = choices.iter().find(|(_, spellings)| is_any_of(text, spellings));
        expect(found.map(|&(choice, _)| choice), format_args!("{} or {last}", others.join(", ")))
    }
}

pub(super) fn spelling<T: PartialEq>(choices: Keywords<T>, choice: T) -> &'static str {
    choices.iter().find(|(known, _)| *known == choice).expect("every choice is listed").1[0]
}

/// Gives `None` for `word` and its synonyms, and otherwise what `parser` makes of the text.
pub(super) fn or<T>(
    word: &'static str,
    parser: impl Fn(&str) -> Parsed<T>,
) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| {
        let synonyms: &[&str] = if word == "off" { &["off", "false", "no", "none"] } else { &[word, "auto"] };
        let parsed = (!is_any_of(text, synonyms)).then(|| parser(text));
        parsed.transpose().map_err(|reason| format!("{reason}, or {word}"))
    }
}

pub(super) fn whole(allowed: RangeInclusive<usize>) -> impl Fn(&str) -> Parsed<usize> {
    let what = format!("a whole number from {} to {}", allowed.start(), allowed.end());
    move |text| expect(parse_whole(text).filter(|number| allowed.contains(number)), &what)
}

pub(super) fn size(allowed: RangeInclusive<u64>) -> impl Fn(&str) -> Parsed<u64> {
    let (least, most) = (format_size(*allowed.start()), format_size(*allowed.end()));
    let what = format!("a size from {least} to {most}, such as 4096, 64KiB or 1.5MB");
    move |text| expect(parse_size(text).filter(|bytes| allowed.contains(bytes)), &what)
}

pub(super) fn duration(allowed: RangeInclusive<Duration>) -> impl Fn(&str) -> Parsed<Duration> {
    let (least, most) = (format_duration(*allowed.start()), format_duration(*allowed.end()));
    let what = format!("a duration from {least} to {most} with its unit (ns, us, ms, s, min, h)");
    move |text| expect(parse_duration(text).filter(|duration| allowed.contains(duration)), &what)
}

pub(super) fn socket_buffer(text: &str) -> Parsed<usize> {
    size(4 << 10..=1 << 30)(text).map(|bytes| bytes as usize)
}

pub(super) fn secret(text: &str) -> Parsed<Secret> {
    expect((!text.is_empty()).then(|| Secret(text.to_owned())), "some text")
}

pub(super) fn line(text: &str) -> Parsed<String> {
    expect((!text.is_empty() && !text.contains(char::is_control)).then(|| text.into()), "one line of text")
}

pub(super) fn folder(text: &str) -> Parsed<PathBuf> {
    // Whoever writes `trace = true` does not want a folder of that name.
    let path = line(text).ok().filter(|_| keyword(SWITCH)(text).is_err());
    expect(path.map(PathBuf::from), "the path of a folder")
}

pub(super) fn host_and_port(text: &str) -> Parsed<String> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok()),
        None => is_word(host, ".-_"),
    };
    let address = text.rsplit_once(':').filter(|(host, _)| is_host(host.trim()));
    let address = address.and_then(|(host, number)| Some(format!("{}:{}", host.trim(), port(number)?)));
    expect(address, "host:port, such as node01:7400 or [fd00::1]:7400")
}

pub(super) fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let range =
        port(first).zip(port(last)).map(|(first, last)| first..=last).filter(|range| !range.is_empty());
    expect(range, "a port or a rising range within 1-65535, such as 7400-7499")
}

/// `auto` gives an empty list.
pub(super) fn interfaces(text: &str) -> Parsed<Vec<String>> {
    let is_valid = |item: &String| item.parse::<IpNet>().is_ok() || line(item).is_ok() && !item.contains('/');
    let list = |text: &str| {
        let items: Vec<_> = text.replace(',', " ").split_whitespace().map(str::to_owned).collect();
        let items = Some(items).filter(|items| !items.is_empty() && items.iter().all(is_valid));
        expect(items, "interface names or subnets, such as eth0,eth1 or 10.1.0.0/16")
    };
    or("auto", list)(text).map(Option::unwrap_or_default)
}

pub(super) fn congestion(text: &str) -> Parsed<String> {
    // The kernel would cut a longer name short, and might then find it.
    let name = (text.len() < 16 && is_word(text, "-_")).then(|| text.to_ascii_lowercase());
    expect(name, "the name of a congestion control, such as cubic or bbr")
}

pub(super) fn rto_min(text: &str) -> Parsed<RtoMin> {
    let fixed = duration(Duration::from_millis(1)..=Duration::from_millis(200));
    match text.to_ascii_lowercase().as_str() {
        "lowest" | "auto" => Ok(RtoMin::Lowest),
        "kernel" | "off" => Ok(RtoMin::Kernel),
        _ => fixed(text).map(RtoMin::Fixed).map_err(|reason| format!("{reason}, or lowest, or kernel")),
    }
}

/// Only signals that a process can catch, and that report no fault and do not ask it to end.
pub(super) fn signal(text: &str) -> Parsed<i32> {
    use libc::{SIGHUP, SIGQUIT, SIGRTMAX, SIGRTMIN, SIGURG, SIGUSR1, SIGUSR2, SIGWINCH};
    let names = ["USR1", "USR2", "HUP", "QUIT", "URG", "WINCH", "RTMIN"].map(str::to_owned);
    let numbers = [SIGUSR1, SIGUSR2, SIGHUP, SIGQUIT, SIGURG, SIGWINCH, SIGRTMIN()];
    let real_time =
        (SIGRTMIN()..=SIGRTMAX()).map(|number| (format!("RTMIN+{}", number - SIGRTMIN()), number));
    let text = text.to_ascii_uppercase();
    let text = text.strip_prefix("SIG").unwrap_or(&text);
    let mut allowed = names.into_iter().zip(numbers).chain(real_time);
    let found = allowed.find(|(name, number)| name == text || parse_whole(text) == Some(*number));
    expect(found.map(|(_, number)| number), "USR1, USR2, HUP, QUIT, URG, WINCH or RTMIN+n, by name or number")
}

fn expect<T>(value: Option<T>, what: impl fmt::Display) -> Parsed<T> {
    value.ok_or_else(|| format!("expected {what}"))
}

fn is_any_of(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

fn port(text: &str) -> Option<u16> {
    parse_whole(text).filter(|&port| port != 0)
}

fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
