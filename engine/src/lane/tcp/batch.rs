//! Frames and payloads queued for a control connection, gathered so that many share one system call.

use std::collections::VecDeque;

use ringway_protocol::Frame;
use ringway_transport::Region;
use smallvec::SmallVec;

use crate::requests::Pin;

/// A payload up to this length is cheaper to copy next to its frame than to name in a vector of its own.
const COPY_BYTES: usize = 512;

/// From this length on, a payload that leaves alone is [aligned](Batch::align).
const ALIGN_FROM_BYTES: usize = 16 << 10;
const CACHE_LINE_BYTES: usize = 64;

const MAX_REGIONS: usize = 256;

/// One write looks at no more sends than this, or a long backlog would be searched again for every write.
const MAX_SENDS: usize = 4096;

/// An emptied batch keeps this much memory at most.
const KEEP_BYTES: usize = 16 << 10;
const KEEP_SENDS: usize = 256;

#[derive(Default)]
pub(super) struct Batch {
    /// Frames and copied payloads.
    bytes: Vec<u8>,
    written: usize,
    sends: VecDeque<Send>,
    /// All that is left to write, payloads included.
    len_bytes: usize,
}

/// A send that succeeds once `bytes[..end]` and then `payload` are written.
struct Send {
    end: usize,
    payload: Region,
    pin: Pin,
}

impl Batch {
    pub(super) fn starting_with(bytes: &[u8]) -> Batch {
        Batch { bytes: bytes.to_vec(), len_bytes: bytes.len(), ..Batch::default() }
    }

    #[inline]
    pub(super) fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    #[inline(always)]
    pub(super) fn push(&mut self, frame: &Frame, send: Option<Pin>) {
        let before = self.bytes.len();
        frame.encode(&mut self.bytes);
        if let Some(pin) = send {
            let mut payload = pin.memory().first(frame.payload_bytes() as usize);
            if payload.len() <= COPY_BYTES {
                // SAFETY: the pin keeps the payload.
                unsafe { payload.append_to(&mut self.bytes) };
                payload = Region::EMPTY;
            } else if before == 0 && payload.len() >= ALIGN_FROM_BYTES {
                self.align(frame, payload);
            }
            self.len_bytes += payload.len();
            self.sends.push_back(Send { end: self.bytes.len(), payload, pin });
        }
        self.len_bytes += self.bytes.len() - before;
    }

    /// Puts padding before its only frame, until the payload lies in the stream as it
    /// does in its cache line. The kernel tends to copy a lone write to the start of a page, and its copy can be slow if it
    /// moves data by a few bytes within one. On an EPYC this halves the latency of 256 KiB from memory that `malloc` has mapped.
    #[inline(never)]
    fn align(&mut self, frame: &Frame, payload: Region) {
        let padding_bytes = payload.address().addr().wrapping_sub(self.bytes.len()) % CACHE_LINE_BYTES;
        self.bytes.clear();
        (0..padding_bytes).for_each(|_| Frame::Pad.encode(&mut self.bytes));
        frame.encode(&mut self.bytes);
    }

    /// Calls `write` with what to write next.
    #[inline]
    pub(super) fn with_regions<T>(&self, write: impl FnOnce(&[Region]) -> T) -> T {
        let mut start = self.written;
        if self.len_bytes == self.bytes.len() - start {
            return write(&[Region::reading(&self.bytes[start..])]);
        }
        let mut regions = SmallVec::<[Region; 64]>::new();
        for send in self.sends.iter().take(MAX_SENDS).filter(|send| !send.payload.is_empty()) {
            regions.extend([Region::reading(&self.bytes[start..send.end]), send.payload]);
            start = send.end;
            if regions.len() >= MAX_REGIONS {
                return write(&regions);
            }
        }
        let end = if self.sends.len() > MAX_SENDS { self.sends[MAX_SENDS - 1].end } else { self.bytes.len() };
        if start < end {
            regions.push(Region::reading(&self.bytes[start..end]));
        }
        write(&regions)
    }

    /// Drops what has been written, and hands over the sends that this finishes.
    pub(super) fn advance(&mut self, mut written_bytes: usize, mut finished: impl FnMut(Pin)) {
        self.len_bytes -= written_bytes;
        while let Some(send) = self.sends.front_mut() {
            let own_bytes = written_bytes.min(send.end - self.written);
            let payload_bytes = (written_bytes - own_bytes).min(send.payload.len());
            self.written += own_bytes;
            send.payload = send.payload.after(payload_bytes);
            written_bytes -= own_bytes + payload_bytes;
            if self.written < send.end || !send.payload.is_empty() {
                return;
            }
            finished(self.sends.pop_front().expect("it is the front").pin);
        }
        self.written += written_bytes;
        if self.len_bytes == 0 {
            self.written = 0;
            self.bytes.clear();
            self.bytes.shrink_to(KEEP_BYTES);
            self.sends.shrink_to(KEEP_SENDS);
        }
    }

    /// The sends that will never be written.
    pub(super) fn into_pins(self) -> impl Iterator<Item = Pin> {
        self.sends.into_iter().map(|send| send.pin)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::requests::{Owner, Requests, Role};

    #[test]
    fn a_long_payload_that_leaves_alone_keeps_its_place_in_the_cache_line() {
        let (memory, mut requests) = ([7; ALIGN_FROM_BYTES + CACHE_LINE_BYTES], Requests::default());
        for payload in memory.windows(ALIGN_FROM_BYTES) {
            let (id, mut batch) = (
                requests.insert(Owner::Nobody, Role::Send, None, Region::reading(payload)).id(),
                Batch::default(),
            );
            batch.push(&Frame::Data { id, len_bytes: payload.len() as u64 }, Some(requests.pin(id)));
            let header_bytes = batch.with_regions(|regions| regions[0].len());
            assert_eq!(header_bytes % CACHE_LINE_BYTES, payload.as_ptr().addr() % CACHE_LINE_BYTES);
            batch.advance(header_bytes + payload.len(), |pin| requests.unpin(pin));
            assert_eq!(batch.len_bytes(), 0);
        }
    }

    #[test]
    fn a_write_gathers_a_bounded_part_of_a_long_backlog_and_the_next_go_on_from_there() {
        let (payload, mut requests, mut batch) = ([7; COPY_BYTES + 1], Requests::default(), Batch::default());
        for len in std::iter::repeat_n(1, 2 * MAX_SENDS).chain([payload.len()]) {
            let id = requests.insert(Owner::Nobody, Role::Send, None, Region::reading(&payload)).id();
            batch.push(&Frame::Data { id, len_bytes: len as u64 }, Some(requests.pin(id)));
        }
        for expected_sends in [MAX_SENDS, MAX_SENDS, 1] {
            let mut sends = 0;
            let gathered_bytes =
                batch.with_regions(|regions| regions.iter().map(|region| region.len()).sum());
            batch.advance(gathered_bytes, |_| sends += 1);
            assert_eq!(sends, expected_sends);
        }
        assert_eq!(batch.len_bytes(), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn short_writes_keep_the_bytes_and_finish_each_send_with_its_last(
            lens in vec(prop::option::weighted(0.9, prop_oneof![0..3usize, COPY_BYTES - 1..COPY_BYTES + 9]), 1..500),
            writes in vec(prop_oneof![0..30usize, 0..2000usize, 0..300_000usize], 0..20),
        ) {
            let payloads: Vec<u8> = (0..2000u32).map(|index| (index % 251) as u8).collect();
            let (mut requests, mut batch) = (Requests::default(), Batch::starting_with(b"hello"));
            let (mut expected, mut ends) = (b"hello".to_vec(), Vec::new());
            for (start, len) in lens.into_iter().enumerate() {
                let memory = Region::reading(&payloads[start..]);
                let id = requests.insert(Owner::Nobody, Role::Send, None, memory).id();
                let frame = len.map_or(Frame::Ping, |len| Frame::Data { id, len_bytes: len as u64 });
                batch.push(&frame, len.map(|_| requests.pin(id)));
                frame.encode(&mut expected);
                expected.extend(&payloads[start..][..len.unwrap_or(0)]);
                ends.extend(len.map(|_| (id, expected.len())));
            }
            let (mut wire, mut finished) = (Vec::new(), Vec::new());
            for room in writes.into_iter().chain([1 << 20; 4]) {
                let before = wire.len();
                // SAFETY: the batch and the payloads are alive.
                batch.with_regions(|regions| regions.iter().for_each(|region| unsafe { region.append_to(&mut wire) }));
                wire.truncate(before + room);
                batch.advance(wire.len() - before, |pin| finished.push(pin.id()));
                let due = ends.iter().filter(|&&(_, end)| end <= wire.len()).map(|&(id, _)| id);
                prop_assert!(due.eq(finished.iter().copied()));
                prop_assert_eq!(batch.len_bytes(), expected.len() - wire.len());
            }
            prop_assert!(wire == expected);
        }
    }
}
