//! The hosts of a job, as `--hosts` or a host file lists them, and how many ranks each gets.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{MOST_RANKS, MOST_RANKS_HERE};

const MOST_FILE_BYTES: u64 = 4 << 20;
const MOST_HOSTS: usize = 4096;
const MOST_NAME_BYTES: usize = 300;

#[derive(clap::Args)]
#[group(id = "host_list", multiple = false)]
pub(crate) struct HostArgs {
    /// Start the ranks on these hosts, through ssh: a,b or, with the most ranks for each, a:4,b:2
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// The same, from a file with a host on each line, as in `a`, `a:4` or `a slots=4`
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
}

/// At least one entry. A host may be in several.
pub(crate) struct HostList(Vec<Entry>);

#[derive(Debug, PartialEq)]
struct Entry {
    name: String,
    slots: Option<usize>,
}

/// A host, and how many ranks it gets.
#[derive(Debug, PartialEq)]
pub(crate) struct Allotment {
    /// What `ssh` is given.
    pub(crate) host: String,
    pub(crate) ranks: usize,
}

impl HostArgs {
    pub(crate) fn read(&self) -> Result<Option<HostList>> {
        match (&self.hosts, &self.hostfile) {
            (Some(list), _) => HostList::of_option(list).context("--hosts").map(Some),
            (_, Some(path)) => read_text(path)
                .and_then(|text| HostList::of_file(&text))
                .with_context(|| format!("the host file {path:?}"))
                .map(Some),
            _ => Ok(None),
        }
    }
}

impl HostList {
    /// The size of a job that fills every slot. An entry with no number has one.
    pub(crate) fn slots(&self) -> usize {
        self.0.iter().map(|entry| entry.slots.unwrap_or(1)).sum()
    }

    /// Each host once, with one rank.
    pub(crate) fn one_rank_each(&self) -> Result<Vec<Allotment>> {
        let hosts = self.merge(self.0.iter().map(|entry| entry.slots.unwrap_or(1)))?;
        Ok(hosts.into_iter().map(|allotment| Allotment { ranks: 1, ..allotment }).collect())
    }

    /// Fills the entries that have slots, in order, and divides the rest evenly among the others.
    pub(crate) fn deal(&self, size: usize) -> Result<Vec<Allotment>> {
        ensure!(size <= MOST_RANKS, "a job may have {MOST_RANKS} ranks at most, not {size}");
        let slots: usize = self.0.iter().filter_map(|entry| entry.slots).sum();
        let open = self.0.iter().filter(|entry| entry.slots.is_none()).count();
        ensure!(size <= slots || open > 0, "the hosts have {slots} slots, which is too few for {size} ranks");
        let (mut left, mut even) = (size.min(slots), blocks(size.saturating_sub(slots), open));
        let hosts = self.merge(self.0.iter().map(|entry| match entry.slots {
            Some(slots) => {
                let taken = slots.min(left);
                left -= taken;
                taken
            }
            None => even.next().expect("there is a block for each"),
        }))?;
        if let Some(Allotment { host, ranks }) = hosts.iter().find(|host| host.ranks > MOST_RANKS_HERE) {
            bail!("{host} would get {ranks} ranks, and a host may have {MOST_RANKS_HERE} at most");
        }
        Ok(hosts)
    }

    /// Adds up the entries of each host, and leaves out those with no ranks.
    fn merge(&self, ranks: impl Iterator<Item = usize>) -> Result<Vec<Allotment>> {
        let (mut hosts, mut places) = (Vec::<Allotment>::new(), HashMap::new());
        for (entry, ranks) in self.0.iter().zip(ranks).filter(|&(_, ranks)| ranks > 0) {
            let place = *places.entry(entry.name.to_ascii_lowercase()).or_insert_with(|| {
                hosts.push(Allotment { host: entry.name.clone(), ranks: 0 });
                hosts.len() - 1
            });
            hosts[place].ranks += ranks;
        }
        ensure!(!hosts.is_empty(), "no host has a slot");
        ensure!(hosts.len() <= MOST_HOSTS, "a job may have {MOST_HOSTS} hosts at most, not {}", hosts.len());
        Ok(hosts)
    }

    fn of_option(list: &str) -> Result<Self> {
        Self::of(list.split(',').map(str::trim).filter(|word| !word.is_empty()).map(Entry::parse))
    }

    fn of_file(text: &str) -> Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let lines = lines.map(|(line, number)| (line.split('#').next().unwrap_or(line).trim(), number));
        let parse = |(line, number)| Entry::parse(line).with_context(|| format!("line {number}"));
        Self::of(lines.filter(|(line, _)| !line.is_empty()).map(parse))
    }

    fn of(entries: impl Iterator<Item = Result<Entry>>) -> Result<Self> {
        let entries: Vec<_> = entries.collect::<Result<_>>()?;
        ensure!(!entries.is_empty(), "it names no host");
        Ok(Self(entries))
    }
}

impl Entry {
    fn parse(text: &str) -> Result<Self> {
        ensure!(text.len() <= MOST_NAME_BYTES, "an entry may be {MOST_NAME_BYTES} bytes long at most");
        // Spaces around the signs do not part words.
        let tidy = |text: &str, sign| text.split(sign).map(str::trim).collect::<Vec<_>>().join(sign);
        let tidied = tidy(&tidy(text, "="), ":");
        let mut words = tidied.split_whitespace();
        let (name, mut slots) = split_count(words.next().unwrap_or_default());
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@:%".contains(c);
        ensure!(
            name.chars().all(is_plain)
                && name.split('@').all(|part| !part.is_empty() && !part.starts_with('-')),
            "{name:?} is not a host's name or address"
        );
        for word in words {
            match word.split_once('=').map(|(key, count)| (key.to_ascii_lowercase().replace('-', "_"), count))
            {
                Some((key, count)) if key == "slots" && slots.is_none() => slots = Some(count),
                // It limits Open MPI's oversubscription, and slots are never exceeded here.
                Some((key, _)) if key == "max_slots" => {}
                _ => {
                    bail!("{word:?} is not understood; write one host, as in node1, node1:4 or node1 slots=4")
                }
            }
        }
        let parse = |count: &str| {
            let slots = count.parse().ok().filter(|&slots| slots <= MOST_RANKS_HERE);
            slots.with_context(|| format!("{count:?} is not a number of slots, from 0 to {MOST_RANKS_HERE}"))
        };
        Ok(Self { name: name.to_owned(), slots: slots.map(parse).transpose()? })
    }
}

/// The sizes of `count` blocks that add up to `size`. The larger come first.
pub(super) fn blocks(size: usize, count: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| size / count + usize::from(index < size % count))
}

/// Parts `a:4` and `[fd00::1]:4`, but not `fd00::1`.
fn split_count(word: &str) -> (&str, Option<&str>) {
    if let Some((address, rest)) = word.strip_prefix('[').and_then(|word| word.split_once(']')) {
        return (address, (!rest.is_empty()).then(|| rest.strip_prefix(':').unwrap_or(word)));
    }
    let is_ipv6 = word.split(['@', '%']).any(|part| part.parse::<Ipv6Addr>().is_ok());
    word.split_once(':').filter(|_| !is_ipv6).map_or((word, None), |(name, count)| (name, Some(count)))
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MOST_FILE_BYTES,
        "it is larger than the limit of {} MiB",
        MOST_FILE_BYTES >> 20
    );
    ensure!(!bytes.contains(&0), "it is not plain text; save it as UTF-8");
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dealt(list: Result<HostList>, size: usize) -> String {
        let describe = |Allotment { host, ranks }| format!("{host}={ranks}");
        match list.and_then(|list| list.deal(size)) {
            Ok(hosts) => hosts.into_iter().map(describe).collect::<Vec<_>>().join(" "),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn ranks_are_dealt_out_in_blocks() {
        for (list, size, expected) in [
            ("a,b", 8, "a=4 b=4"),
            ("a, b, c,", 7, "a=3 b=2 c=2"),
            ("a,b,c", 2, "a=1 b=1"),
            ("a:4,b:4", 6, "a=4 b=2"),
            ("a,b:1,c:0", 6, "a=5 b=1"),
            ("a,A,b,a", 4, "a=3 b=1"),
            ("me@fd00::1,[fd00::2]:2", 3, "me@fd00::1=1 fd00::2=2"),
            ("a:2,b:2", 5, "the hosts have 4 slots, which is too few for 5 ranks"),
        ] {
            assert_eq!(dealt(HostList::of_option(list), size), expected);
        }
    }

    #[test]
    fn a_file_as_people_save_it_is_read_like_a_clean_one() {
        let text =
            "\u{feff}# rack 1\r\n\r\n  a slots=4  # fast\r\nb:4\r\n\tc\tSlots = 2 max-slots=8\r\nd : 1";
        assert_eq!(dealt(HostList::of_file(text), 11), "a=4 b=4 c=2 d=1");
    }

    #[test]
    fn a_line_that_is_not_understood_is_named() {
        for line in [
            "b c",
            "b:x",
            "b slots=",
            "b:2 slots=2",
            "b:-1",
            "-oProxyCommand=x",
            "b;c",
            "$(b)",
            "b,c",
            ":4",
            "b@",
        ] {
            let message = dealt(HostList::of_file(&format!("a\n\n{line}\n")), 1);
            assert!(message.starts_with("line 3: "), "{line}: {message}");
        }
        assert_eq!(dealt(HostList::of_file("# a\n"), 1), "it names no host");
    }
}
