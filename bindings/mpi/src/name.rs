//! The name that an application can give to a communicator or a datatype.

use std::sync::Mutex;

use crate::abi::MAX_OBJECT_NAME;
use crate::arguments::{Out, Text, TextOut};
use crate::errors::Result;
use crate::lock;

#[derive(Default)]
pub(crate) struct Name(Mutex<Vec<u8>>);

impl Name {
    pub(crate) fn new(text: &str) -> Name {
        Name(Mutex::new(text.into()))
    }

    /// MPI says to cut a name that is too long, and that spaces at its end do not count.
    pub(crate) fn set(&self, text: Text) {
        let bytes = text.to_bytes();
        *lock(&self.0) = bytes[..bytes.len().min(MAX_OBJECT_NAME as usize - 1)].trim_ascii_end().to_vec();
    }

    pub(crate) fn get(&self, out: TextOut, len: Out<i32>) -> Result<()> {
        out.write(&lock(&self.0), MAX_OBJECT_NAME).map(|written| len.set(written))
    }
}
