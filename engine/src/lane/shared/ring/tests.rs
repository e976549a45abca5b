use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const CAPACITY: usize = 1 << 10;

#[derive(Clone, Copy)]
#[repr(align(128))]
struct Lines(#[expect(dead_code, reason = "it is used through its address")] [u8; APART_BYTES]);

/// Runs `body` on both ends of a new ring, and on all of its memory.
fn with_ring(body: impl FnOnce(RingWriter, RingReader, Region)) {
    let mut lines = vec![Lines([0; APART_BYTES]); ring_bytes(CAPACITY) / APART_BYTES];
    let memory = Region::new(lines.as_mut_ptr().cast(), ring_bytes(CAPACITY));
    // SAFETY: the memory is aligned, and outlives the call.
    unsafe { body(RingWriter::new(memory, CAPACITY), RingReader::new(memory, CAPACITY), memory) }
}

/// Writes as much of the bytes as one record takes, and says how much.
fn write(writer: &mut RingWriter, bytes: &[u8]) -> Option<usize> {
    let room = writer.reserve(bytes.len())?;
    // SAFETY: the room lies in the ring.
    unsafe { room.copy_from(Region::reading(&bytes[..room.len()])) };
    writer.commit(7, room.len());
    Some(room.len())
}

fn bytes_of(record: Record) -> Vec<u8> {
    let mut bytes = Vec::new();
    // SAFETY: the body lies in the ring.
    unsafe { record.body.append_to(&mut bytes) };
    bytes
}

#[test]
fn a_payload_of_the_last_lap_is_never_taken_for_a_header() {
    with_ring(|mut writer, mut reader, _| {
        let mut pass = |bytes: &[u8]| {
            write(&mut writer, bytes).unwrap();
            reader.consume(reader.peek().unwrap().unwrap());
            assert!(!reader.has_record());
        };
        // Four records fill a lap, and each of their words is the number of the sixth, which begins inside the first.
        (0..4).for_each(|_| pass(bytemuck::bytes_of(&[6u64; 31])));
        pass(&[]);
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn records_come_out_as_they_went_in_and_a_blocked_writer_is_always_told_of_room(
        steps in vec(prop::option::weighted(0.55, vec(0..9u8, 0..CAPACITY / 4)), 0..300),
    ) {
        with_ring(|mut writer, mut reader, _| {
            let (mut written, mut is_blocked) = (VecDeque::new(), false);
            for step in steps {
                match step.filter(|_| !is_blocked) {
                    Some(bytes) => match write(&mut writer, &bytes) {
                        Some(len) => {
                            assert!(len >= bytes.len().min(SURE_BODY_BYTES));
                            written.push_back(bytes[..len].to_vec());
                        }
                        None => is_blocked = !writer.await_room(),
                    },
                    None => {
                        let record = reader.peek().unwrap();
                        assert_eq!(record.map(bytes_of), written.pop_front());
                        if record.is_some_and(|record| reader.consume(record)) {
                            assert!(!is_blocked || writer.has_room());
                            is_blocked = false;
                        }
                        assert!(!is_blocked || !written.is_empty(), "the writer would wait for ever");
                    }
                }
            }
        });
    }

    #[test]
    fn no_bytes_lead_either_side_out_of_the_ring(
        steps in vec((any::<prop::sample::Index>(), any::<u32>(), 0..400usize), 0..200),
    ) {
        with_ring(|mut writer, mut reader, memory| {
            let is_inside = |part: Region| {
                part.address() >= memory.address() && part.after(part.len()).address() <= memory.after(memory.len()).address()
            };
            for (place, high, len) in steps {
                let word = memory.after(place.index(memory.len() / LINE_BYTES) * LINE_BYTES).address().cast::<u64>();
                // SAFETY: it lies in the ring.
                unsafe { word.write(u64::from(high >> (high % 24)) << 32 | u64::from(reader.cursor.number)) };
                if let Some(room) = writer.reserve(len) {
                    assert!(is_inside(room));
                    writer.commit(0, room.len());
                }
                if let Ok(Some(record)) = reader.peek() {
                    assert!(is_inside(record.body) && is_inside(Region::at(record.body.address(), SURE_BODY_BYTES)));
                    reader.consume(record);
                }
            }
        });
    }
}
