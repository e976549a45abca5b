//! The frame decoder, and an endpoint under any frames, chunks and local requests.

#![no_main]

#[path = "../../protocol/src/endpoint/tests/hostile.rs"]
mod hostile;

use ringway_protocol::*;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut rest = bytes;
    while let Ok(Some(frame)) = Frame::decode(&mut rest) {
        let mut encoded = Vec::new();
        frame.encode(&mut encoded);
        assert!(encoded.len() <= MAX_FRAME_BYTES);
        assert_eq!(Frame::decode(&mut &encoded[..]), Ok(Some(frame)));
    }
    hostile::play(bytes);
});
