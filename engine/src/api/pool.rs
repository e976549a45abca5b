//! Buffers from the engine's pool, and the record of those whose element type is unknown.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use ringway_transport::{ForkSafeMutex, Region};

use crate::{Engine, Error, Result};

/// The end of each buffer from [`Engine::buffer`], by its start. It goes by address, because a blocking call
/// sees only a slice, and it is the whole process's, because a buffer may outlive its engine.
static UNTYPED: LazyLock<ForkSafeMutex<BTreeMap<usize, usize>>> =
    LazyLock::new(|| ForkSafeMutex::new(BTreeMap::new()));

/// Elements from [`Engine::buffer_of`], or bytes from [`Engine::buffer`]. They go back to the engine's pool when
/// dropped.
pub struct PoolBuffer<T = u8> {
    // Fields are dropped in order, and the entry must go before the pool can give the memory out again.
    untyped: Option<UntypedEntry>,
    memory: ringway_transport::PoolBuffer,
    element: PhantomData<T>,
}

/// Keeps the buffer that starts at this address in [`UNTYPED`].
struct UntypedEntry(usize);

impl Engine {
    /// A buffer of `len` elements that is cheaper to send from than other memory: it lies in huge pages where it
    /// can, near the progress thread, and is registered with the ring instead of being pinned for every send.
    ///
    /// On a host with several ranks, one of more than 256 KiB lies in a memory file instead, and the others copy large
    /// messages straight out of it. They can then read all such buffers of this engine. Never map other memory over one. A
    /// fork copies those that are in use, and the child may lack what other threads write to them meanwhile.
    ///
    /// It holds zeroes, or what an earlier buffer of this engine held.
    ///
    /// While it is registered, which ends a tenth of a second after the last large send, it is locked in memory,
    /// and an `madvise` that would discard its pages fails. Do not get round that, by `MADV_DONTNEED_LOCKED` or
    /// by unlocking or remapping a part of it.
    ///
    /// ```
    /// # let engine = ringway::Engine::start(ringway::Config::default())?;
    /// # let world = engine.world();
    /// let mut gradient = engine.buffer_of::<f32>(1 << 20)?;
    /// gradient.fill(1.5);
    /// let sums = world.iallreduce(gradient, ringway::Op::Sum).wait()?.buffer;
    /// assert_eq!(sums[0], 1.5 * world.size() as f32);
    /// # engine.close()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn buffer_of<T: Pod>(&self, len: usize) -> Result<PoolBuffer<T>> {
        const {
            assert!(size_of::<T>() > 0, "elements of size zero cannot hold a message");
            assert!(align_of::<T>() <= 4096, "a pool buffer is aligned to a page");
        };
        // A length that overflows is refused, as any other is that does not fit in memory.
        let len_bytes = len.saturating_mul(size_of::<T>());
        let memory = self
            .pool()?
            .take(len_bytes)
            .map_err(|error| Error::system(format!("map {len_bytes} bytes"), error))?;
        Ok(PoolBuffer { untyped: None, memory, element: PhantomData })
    }

    /// Like [`buffer_of`](Self::buffer_of), for bytes that may stand for anything.
    ///
    /// A reduction that would take these bytes for numbers fails with [`Error::InvalidArgument`]. Bitwise
    /// operations work, and so does a slice of it that has been cast to another type.
    pub fn buffer(&self, len_bytes: usize) -> Result<PoolBuffer> {
        let mut buffer = self.buffer_of::<u8>(len_bytes)?;
        let start = buffer.as_ptr().addr();
        UNTYPED.lock().insert(start, start + len_bytes);
        buffer.untyped = Some(UntypedEntry(start));
        Ok(buffer)
    }
}

/// Whether this memory lies in a buffer from [`Engine::buffer`].
pub(crate) fn is_untyped(memory: Region) -> bool {
    let address = memory.address().addr();
    UNTYPED.lock().range(..=address).next_back().is_some_and(|(_, &end)| address < end)
}

impl<T: Pod> Deref for PoolBuffer<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        cast_slice(&self.memory)
    }
}

impl<T: Pod> DerefMut for PoolBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(&mut self.memory)
    }
}

impl<T: Pod> fmt::Debug for PoolBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuffer").field("len", &self.len()).finish()
    }
}

impl Drop for UntypedEntry {
    fn drop(&mut self) {
        UNTYPED.lock().remove(&self.0);
    }
}
