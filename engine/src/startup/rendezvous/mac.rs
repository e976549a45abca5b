//! The MACs on a registration and its reply.
//!
//! The handshake shows that the other end holds the secret, but not that nobody stands in between. Its
//! key covers both ends' nonces, so a relay can neither make a MAC nor reuse one from another connection.

pub(super) const MAC_BYTES: usize = blake3::OUT_LEN;

pub(super) type Mac = [u8; MAC_BYTES];

/// The key of one connection.
#[derive(Clone, Copy)]
pub(super) struct SessionKey {
    key: [u8; blake3::KEY_LEN],
}

/// Each has its own label, so that a message cannot be reflected to its sender.
#[derive(Clone, Copy)]
pub(super) enum Sender {
    Client = 1,
    Server = 2,
}

impl SessionKey {
    pub(super) fn new(key: [u8; blake3::KEY_LEN]) -> Self {
        Self { key }
    }

    /// Takes a message's digest, so that a roster for many ranks is hashed only once.
    pub(super) fn sign(&self, sender: Sender, digest: blake3::Hash) -> Mac {
        let mut mac = blake3::Hasher::new_keyed(&self.key);
        mac.update(&[sender as u8]).update(digest.as_bytes()).finalize().into()
    }

    pub(super) fn verify(&self, sender: Sender, message: &[u8], mac: &Mac) -> bool {
        // A `Hash` compares in constant time.
        blake3::Hash::from(self.sign(sender, blake3::hash(message))) == *mac
    }
}
