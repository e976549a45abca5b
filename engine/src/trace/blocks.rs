//! Packing records into blocks, and dropping whole blocks rather than waiting for the file.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::SyncSender;

use super::format::KIND_BITS;

const BLOCK_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 24;

/// The kind, and at most ten bytes each for the time and seven fields.
const MAX_RECORD_BYTES: usize = 81;

/// A block with its header, ready for the file.
pub(super) struct Block {
    pub(super) bytes: Vec<u8>,
    pub(super) records: u32,
}

/// The block being filled, and the way out for those that are full.
pub(super) struct Blocks {
    bytes: Vec<u8>,
    len: usize,
    records: u32,
    /// The records in all earlier blocks. A reader learns from it how many are missing.
    earlier_records: u64,
    start_ns: u64,
    last_ns: u64,
    /// `None` tells the writer to finish.
    out: SyncSender<Option<Block>>,
    pub(super) dropped_records: Arc<AtomicU64>,
}

impl Blocks {
    pub(super) fn new(out: SyncSender<Option<Block>>, dropped_records: Arc<AtomicU64>) -> Blocks {
        let bytes = vec![0; BLOCK_BYTES];
        Blocks {
            bytes,
            len: HEADER_BYTES,
            records: 0,
            earlier_records: 0,
            start_ns: 0,
            last_ns: 0,
            out,
            dropped_records,
        }
    }

    /// Times must not fall.
    #[inline(always)]
    pub(super) fn push<const N: usize>(&mut self, kind: u8, time_ns: u64, fields: [u64; N]) {
        const { assert!(N < 8) };
        if self.len + MAX_RECORD_BYTES > BLOCK_BYTES {
            self.flush();
        }
        let record = &mut self.bytes[self.len..][..MAX_RECORD_BYTES];
        record[0] = (N as u8) << KIND_BITS | kind;
        let mut len = 1;
        let mut put = |mut value: u64| {
            while value >= 0x80 {
                record[len] = value as u8 | 0x80;
                (value, len) = (value >> 7, len + 1);
            }
            record[len] = value as u8;
            len += 1;
        };
        put(time_ns - self.last_ns);
        fields.into_iter().for_each(put);
        (self.len, self.records, self.last_ns) = (self.len + len, self.records + 1, time_ns);
    }

    /// Passes the block to the writer, unless that is too far behind.
    #[cold]
    pub(super) fn flush(&mut self) {
        let block = self.seal();
        let records = block.records;
        if self.out.try_send(Some(block)).is_err() {
            self.dropped_records.fetch_add(records.into(), Ordering::Relaxed);
        }
    }

    /// Ends the block, and begins the next.
    pub(super) fn seal(&mut self) -> Block {
        let mut bytes = std::mem::replace(&mut self.bytes, vec![0; BLOCK_BYTES]);
        bytes.truncate(self.len);
        bytes[0..4].copy_from_slice(&((self.len - HEADER_BYTES) as u32).to_le_bytes());
        bytes[4..8].copy_from_slice(&self.records.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.earlier_records.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.start_ns.to_le_bytes());
        self.earlier_records += u64::from(self.records);
        (self.len, self.start_ns) = (HEADER_BYTES, self.last_ns);
        Block { bytes, records: std::mem::take(&mut self.records) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.records == 0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::sync_channel;

    use super::*;

    #[test]
    fn a_writer_that_is_behind_costs_whole_blocks_and_they_are_counted() {
        let (out, queue) = sync_channel(2);
        let mut blocks = Blocks::new(out, Arc::default());
        (0..100_000).for_each(|time_ns| blocks.push(1, time_ns, [u64::MAX; 7]));
        let kept: u64 = queue.try_iter().flatten().map(|block| u64::from(block.records)).sum();
        let (last, dropped) = (blocks.seal(), blocks.dropped_records.load(Ordering::Relaxed));
        assert!(kept > 0 && kept * 72 <= 2 * BLOCK_BYTES as u64);
        assert_eq!(kept + dropped + u64::from(last.records), 100_000);
        assert_eq!(last.bytes[8..16], (kept + dropped).to_le_bytes());
    }
}
