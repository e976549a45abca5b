//! Sizes and durations, written as the settings take them.
//!
//! ```
//! use ringway::units::{format_size, parse_size};
//!
//! assert_eq!(parse_size("64K").map(format_size).as_deref(), Some("64KiB"));
//! ```

use std::time::Duration;

/// Writes a size in the largest unit that states it exactly: `16MiB`.
pub fn format_size(bytes: u64) -> String {
    format_scaled(bytes.into(), &[("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)])
}

/// Writes a duration in the largest unit that states it exactly: `50us`.
pub fn format_duration(duration: Duration) -> String {
    let units = [("h", 3600 * SECOND), ("s", SECOND), ("ms", 1_000_000), ("us", 1_000), ("ns", 1)];
    format_scaled(duration.as_nanos(), &units)
}

/// Digits, which underscores may group. No sign, no fraction.
pub(crate) fn parse_whole<T: std::str::FromStr>(text: &str) -> Option<T> {
    let text = text.trim();
    text.starts_with(|first: char| first.is_ascii_digit()).then(|| text.replace('_', "").parse().ok())?
}

/// Reads a size, such as `4096`, `64K` or `1.5MB`, and rounds it down to whole bytes.
///
/// `kB` to `TB` are powers of 1000. `KiB` to `TiB`, and `K` to `T`, are powers of 1024. Letter case does not
/// matter.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = split_unit(text);
    let bytes = match unit.as_str() {
        // `1.000` is one or a thousand, depending on who wrote it.
        "" | "b" | "byte" | "bytes" => return parse_whole(number),
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        _ => return None,
    };
    scale(number, bytes)
}

/// Reads a duration: a number with `ns`, `us`, `ms`, `s`, `min` or `h`. Only `0` goes without a unit.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let (number, unit) = split_unit(text);
    let nanos = match unit.as_str() {
        "" => return (parse_whole(number) == Some(0u8)).then_some(Duration::ZERO),
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" => 1_000,
        "ms" | "msec" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
        "h" | "hour" | "hours" => 3600 * SECOND,
        _ => return None,
    };
    scale(number, nanos).map(Duration::from_nanos)
}

const SECOND: u128 = 1_000_000_000;

fn format_scaled(amount: u128, units: &[(&str, u128)]) -> String {
    match units.iter().find(|(_, scale)| amount >= *scale && amount.is_multiple_of(*scale)) {
        Some((unit, scale)) => format!("{}{unit}", amount / scale),
        None => "0".to_owned(),
    }
}

fn split_unit(text: &str) -> (&str, String) {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim(), unit.trim().to_lowercase())
}

/// A decimal number times `unit`, rounded down, in integers so that no digit is lost.
fn scale(number: &str, unit: u128) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    if fraction.len() > 18 || !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let whole = if whole.is_empty() && number.contains('.') { 0 } else { parse_whole::<u64>(whole)? };
    let fraction = fraction.parse::<u128>().ok()? * unit / 10u128.pow(fraction.len() as u32);
    (u128::from(whole) * unit + fraction).try_into().ok()
}
