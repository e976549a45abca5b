//! What the messages hold, and how it is checked.
//!
//! Every message carries its number in its first and last byte, which is cheap to check while the clock runs.
//! The bytes between follow a pattern, which is checked afterwards.

use anyhow::{Context, Result, ensure};

/// A buffer that holds the pattern at the source, and elsewhere differs from it in every byte.
pub(crate) fn new(bytes: usize, is_source: bool) -> Result<Vec<u8>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(bytes).with_context(|| format!("no memory for a buffer of {bytes} bytes"))?;
    buffer.resize(bytes, 0);
    fill(&mut buffer, is_source);
    Ok(buffer)
}

pub(crate) fn fill(buffer: &mut [u8], is_source: bool) {
    let flip = if is_source { 0 } else { 0xff };
    for (index, byte) in buffer.iter_mut().enumerate() {
        *byte = pattern(index) ^ flip;
    }
}

pub(crate) fn stamp(buffer: &mut [u8], number: i64) {
    buffer[0] = number as u8;
    buffer[buffer.len() - 1] = number as u8;
}

pub(crate) fn check_stamp(buffer: &[u8], number: i64) -> Result<()> {
    ensure!([buffer[0], buffer[buffer.len() - 1]] == [number as u8; 2], "a message is stale or out of order");
    Ok(())
}

pub(crate) fn verify(buffer: &[u8]) -> Result<()> {
    let between_stamps = buffer[..buffer.len() - 1].iter().enumerate().skip(1);
    let difference = between_stamps.fold(0, |difference, (index, byte)| difference | (byte ^ pattern(index)));
    ensure!(difference == 0, "a payload arrived changed");
    Ok(())
}

fn pattern(index: usize) -> u8 {
    index.wrapping_mul(131).wrapping_add(index >> 12) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_any_byte_is_noticed() {
        let mut sent = new(300, true).unwrap();
        stamp(&mut sent, -7);
        let check = |buffer: &[u8]| check_stamp(buffer, -7).and(verify(buffer));
        check(&sent).unwrap();
        for index in 0..sent.len() {
            let mut received = sent.clone();
            received[index] ^= 1;
            assert!(check(&received).is_err(), "byte {index}");
        }
        assert!(verify(&new(300, false).unwrap()).is_err());
    }
}
