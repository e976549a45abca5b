//! Reading one rank's file, as `docs/trace-format.md` defines it, as far as it is whole.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ringway::trace_format::{KIND_BITS, VERSION};
use serde::Deserialize;

use super::record::Record;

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

#[derive(Deserialize)]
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

/// Holds one block. It opens the file for each, since a job may have more ranks than a process has descriptors.
pub(super) struct Reader {
    path: PathBuf,
    block: Block,
    /// Of the last record. A damaged file's times may fall, and these do not.
    time_ns: i64,
}

/// The block that is being read.
#[derive(Default)]
struct Block {
    /// Where it starts in the file, and where the next does.
    position: u64,
    end: u64,
    body: Vec<u8>,
    read_bytes: usize,
    is_cut_short: bool,
    /// The numbers of the records that are left, counted over all that the rank made.
    records: Range<u64>,
    time_ns: u64,
}

impl TraceFile {
    pub(super) fn open(path: &Path) -> Result<TraceFile> {
        ensure!(path.is_file(), "it is not a file");
        let mut lines = BufReader::new(File::open(path)?.take(MAX_HEADER_BYTES));
        let (mut first, mut second) = (Vec::new(), Vec::new());
        let header_bytes = lines.read_until(b'\n', &mut first)? + lines.read_until(b'\n', &mut second)?;
        match String::from_utf8_lossy(&first).trim_end().strip_prefix("ringway trace ") {
            Some(version) if version == VERSION.to_string() => {}
            Some(other) => bail!("its format is version {other}, and this command reads {VERSION}"),
            None => bail!("it is not a Ringway trace"),
        }
        let header: Header = serde_json::from_slice(&second).context("its header is damaged")?;
        ensure!(header.rank < header.size && header.origin_ns < MAX_TIME_NS, "its header is damaged");
        Ok(TraceFile { path: path.to_owned(), header, header_bytes: header_bytes as u64 })
    }

    pub(super) fn reader(&self) -> Reader {
        Reader {
            path: self.path.clone(),
            block: Block { end: self.header_bytes, ..Block::default() },
            time_ns: 0,
        }
    }
}

impl Reader {
    /// The next record, and its time since the header's origin. A last block that is cut short is no error, since
    /// a rank may be killed while it writes.
    pub(super) fn read(&mut self) -> Result<Option<(i64, Record)>> {
        loop {
            let block = &mut self.block;
            if let Some(record) = block.decode() {
                self.time_ns = self.time_ns.max(block.time_ns as i64);
                return Ok(Some((self.time_ns, record)));
            }
            if block.is_cut_short {
                return Ok(None);
            }
            ensure!(
                block.read_bytes == block.body.len() && block.records.start == block.records.end,
                damaged(block.position)
            );
            let expected = block.records.end;
            let Some(next) = Block::read(&self.path, block.end, expected)? else { return Ok(None) };
            *block = next;
            if block.records.start > expected {
                return Ok(Some((self.time_ns, Record::Gap { records: block.records.start - expected })));
            }
        }
    }
}

impl Block {
    /// `None` at the end of the file.
    fn read(path: &Path, position: u64, earlier_records: u64) -> Result<Option<Block>> {
        let (mut file, mut head) = (File::open(path)?, [0; 24]);
        file.seek(SeekFrom::Start(position))?;
        match file.read_exact(&mut head) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            result => result?,
        }
        let [sizes, first, time_ns] = [0, 1, 2].map(|word| u64::from_le_bytes(head.as_chunks().0[word]));
        let (len, count) = (sizes as u32 as usize, sizes >> 32);
        ensure!(
            len <= MAX_BLOCK_BYTES && (earlier_records..u64::MAX / 2).contains(&first),
            damaged(position)
        );
        let mut body = Vec::with_capacity(len);
        let is_cut_short = file.take(len as u64).read_to_end(&mut body)? < len;
        let (end, records) = (position + (head.len() + len) as u64, first..first + count);
        Ok(Some(Block { position, end, body, read_bytes: 0, is_cut_short, records, time_ns }))
    }

    /// `None` if no whole record is left.
    fn decode(&mut self) -> Option<Record> {
        let (&first, mut rest) = self.body[self.read_bytes..].split_first()?;
        let time_ns =
            self.time_ns.checked_add(number(&mut rest)?).filter(|&time_ns| time_ns < MAX_TIME_NS)?;
        let mut fields = [0; 7];
        for field in &mut fields[..usize::from(first >> KIND_BITS)] {
            *field = number(&mut rest)?;
        }
        (self.read_bytes, self.time_ns) = (self.body.len() - rest.len(), time_ns);
        self.records.start += 1;
        Some(Record::new(first % (1 << KIND_BITS), fields))
    }
}

fn damaged(position: u64) -> String {
    format!("it is damaged after byte {position}")
}

fn number(input: &mut &[u8]) -> Option<u64> {
    let (mut value, mut shift) = (0, 0);
    while let ([byte, rest @ ..], ..64) = (*input, shift) {
        value |= ((*byte & 0x7f) as u64) << shift;
        (*input, shift) = (rest, shift + 7);
        if *byte < 0x80 {
            return Some(value);
        }
    }
    None
}
