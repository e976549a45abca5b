//! Lists and ranges of numbers on the command line, and sizes as people write them.

use std::iter;

/// The units in which reports show a size.
const UNITS: [(&str, usize); 7] = [
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
    ("GB", 1_000_000_000),
    ("MB", 1_000_000),
    ("kB", 1_000),
    ("B", 1),
];
const MOST_BYTES: u64 = 16 << 30;
const MOST_DEPTH: usize = 10_000_000;

/// One or more positive numbers.
#[derive(Clone, Debug)]
pub(super) struct Sweep(Vec<usize>);

impl Sweep {
    pub(super) fn of_sizes(text: &str) -> Result<Self, String> {
        Self::parse(text, parse_size)
    }

    pub(super) fn of_depths(text: &str) -> Result<Self, String> {
        Self::parse(text, |text| {
            let depth = text.parse().ok().filter(|depth| (1..=MOST_DEPTH).contains(depth));
            depth.ok_or_else(|| format!("{text:?} is not a number from 1 to {MOST_DEPTH}"))
        })
    }

    pub(super) fn values(&self) -> &[usize] {
        &self.0
    }

    fn parse(text: &str, number: impl Fn(&str) -> Result<usize, String>) -> Result<Self, String> {
        let mut values = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once("..").unwrap_or((part, part));
            let (first, last) = (number(first.trim())?, number(last.trim())?);
            if first > last {
                return Err(format!("the range {part:?} runs backwards"));
            }
            values.extend(
                iter::successors(Some(first), |value| value.checked_mul(2)).take_while(|&value| value < last),
            );
            values.push(last);
        }
        Ok(Self(values))
    }
}

/// The size in the unit that needs the fewest digits to give it exactly.
pub(super) fn format_size(bytes: usize) -> String {
    let exact = UNITS.iter().filter(|(_, factor)| bytes.is_multiple_of(*factor));
    let (unit, factor) = exact.max_by_key(|(_, factor)| factor).expect("every size is a number of bytes");
    format!("{} {unit}", bytes / factor)
}

fn parse_size(text: &str) -> Result<usize, String> {
    let Some(bytes) = ringway::units::parse_size(text) else {
        return Err(format!("{text:?} is not a size; write it as in 2500, 64KiB or 10MB"));
    };
    if !(1..=MOST_BYTES).contains(&bytes) {
        return Err(format!("{text:?} is not between 1 byte and {} GiB", MOST_BYTES >> 30));
    }
    Ok(bytes as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_double_and_include_both_ends() {
        assert_eq!(Sweep::of_sizes("3..20, 1.5 kib,10MB").unwrap().0, [3, 6, 12, 20, 1536, 10_000_000]);
        assert_eq!(Sweep::of_sizes("64K..128k,1M").unwrap().0, [64 << 10, 128 << 10, 1 << 20]);
        assert_eq!(
            Sweep::of_sizes("1..64MiB").unwrap().0,
            (0..=26).map(|power| 1 << power).collect::<Vec<_>>()
        );
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "0", "-1", "8..1", "1..", "1,,2", "1XB", "nan", "17GiB", "1..2..4", "µ"] {
            assert!(Sweep::of_sizes(text).is_err(), "{text}");
            assert!(Sweep::of_depths(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_exactly() {
        assert_eq!([25, 2500, 65536, 10_000_000].map(format_size), ["25 B", "2500 B", "64 KiB", "10 MB"]);
    }
}
