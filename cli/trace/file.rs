//! Reading one rank's file, as `docs/trace-format.md` defines it, as far as it is whole.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const FORMAT_VERSION: &str = "1";
const MAX_HEADER_BYTES: u64 = 4096;
const MAX_BLOCK_BYTES: usize = 64 << 10;

/// About 36 years. Sums and differences of such times cannot overflow.
const MAX_TIME_NS: u64 = 1 << 60;

/// A file whose header has been read.
pub(super) struct TraceFile {
    pub(super) path: PathBuf,
    pub(super) header: Header,
    header_bytes: u64,
}

#[derive(Clone, Deserialize)]
pub(super) struct Header {
    pub(super) job: String,
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) host: String,
    /// Ranks with the same share a clock.
    pub(super) clock: Option<String>,
    pub(super) origin_ns: u64,
    pub(super) origin_unix_ns: u64,
}

pub(super) enum Entry {
    /// Its time counts from the header's origin, and the fields that it lacks are zero.
    Record { kind: u8, time_ns: i64, fields: [u64; 7] },
    /// So many records were dropped here.
    Gap(u64),
}

impl TraceFile {
    pub(super) fn open(path: &Path) -> Result<TraceFile> {
        ensure!(path.is_file(), "it is not a file");
        let mut lines = BufReader::new(File::open(path)?.take(MAX_HEADER_BYTES));
        let (mut first, mut second) = (Vec::new(), Vec::new());
        let header_bytes = lines.read_until(b'\n', &mut first)? + lines.read_until(b'\n', &mut second)?;
        match String::from_utf8_lossy(&first).trim_end().strip_prefix("ringway trace ") {
            Some(FORMAT_VERSION) => {}
            Some(other) => bail!("its format is version {other}, and this command reads {FORMAT_VERSION}"),
            None => bail!("it is not a Ringway trace"),
        }
        let header: Header = serde_json::from_slice(&second).context("its header is damaged")?;
        ensure!(header.rank < header.size && header.origin_ns < MAX_TIME_NS, "its header is damaged");
        Ok(TraceFile { path: path.to_owned(), header, header_bytes: header_bytes as u64 })
    }

    /// A last block that is cut short is no error, since a rank may be killed while it writes.
    pub(super) fn read(&self, mut take: impl FnMut(Entry)) -> Result<()> {
        let mut file = File::open(&self.path)?;
        let mut position = file.seek(SeekFrom::Start(self.header_bytes))?;
        let (mut head, mut body, mut next_record) = ([0; 24], Vec::new(), 0);
        loop {
            match file.read_exact(&mut head) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
                result => result?,
            }
            let [sizes, first_record, time_ns] =
                [0, 1, 2].map(|word| u64::from_le_bytes(head.as_chunks().0[word]));
            let (len, records) = (sizes as u32 as usize, sizes >> 32);
            let damaged = || format!("it is damaged after byte {position}");
            ensure!(len <= MAX_BLOCK_BYTES && (next_record..u64::MAX / 2).contains(&first_record), damaged());
            body.clear();
            file.by_ref().take(len as u64).read_to_end(&mut body)?;
            if first_record > next_record {
                take(Entry::Gap(first_record - next_record));
            }
            let decoded = decode(&body, time_ns, &mut take);
            if body.len() < len {
                return Ok(());
            }
            ensure!(decoded == Some(records), damaged());
            (position, next_record) = (position + (head.len() + len) as u64, first_record + records);
        }
    }
}

/// Returns the number of records, unless one is not whole.
fn decode(mut block: &[u8], mut time_ns: u64, take: &mut impl FnMut(Entry)) -> Option<u64> {
    let mut records = 0;
    while let Some(&first) = block.split_off_first() {
        time_ns = time_ns.checked_add(number(&mut block)?).filter(|&time_ns| time_ns < MAX_TIME_NS)?;
        let mut fields = [0; 7];
        for field in &mut fields[..usize::from(first >> 5)] {
            *field = number(&mut block)?;
        }
        take(Entry::Record { kind: first & 31, time_ns: time_ns as i64, fields });
        records += 1;
    }
    Some(records)
}

fn number(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
