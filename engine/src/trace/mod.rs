//! The setting `trace`: each message's life, recorded under the engine's lock into blocks of memory that a
//! thread of its own writes to a file. `docs/trace-format.md` defines the format.

mod blocks;
mod file;
pub mod format;
mod recorder;
mod writer;

pub(crate) use self::recorder::Recorder;
pub(crate) use self::writer::Writer;
