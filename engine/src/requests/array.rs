//! The buffer of a receive that allocates to fit its message.

use std::alloc::Layout;

use ringway_transport::Region;

/// Memory that a receive has allocated to fit its message. A last element that the message only partly fills is
/// padded with zeroes.
#[derive(Debug)]
pub struct Array {
    memory: Region,
    layout: Layout,
}

impl Array {
    /// The fewest elements that hold `len_bytes`, unless the allocator refuses.
    pub(crate) fn zeroed(element: Layout, len_bytes: u64) -> Option<Array> {
        let size = usize::try_from(len_bytes).ok()?.checked_next_multiple_of(element.size())?;
        let layout = Layout::from_size_align(size, element.align()).ok()?;
        if size == 0 {
            return Some(Array { memory: Region::EMPTY, layout });
        }
        // SAFETY: the size is not zero.
        let address = unsafe { std::alloc::alloc_zeroed(layout) };
        (!address.is_null()).then(|| Array { memory: Region::new(address, size), layout })
    }

    pub(crate) fn memory(&self) -> Region {
        self.memory
    }

    /// Its elements.
    ///
    /// # Panics
    /// If `T` does not have the layout that the receive was posted with.
    pub fn into_vec<T: bytemuck::Pod>(mut self) -> Vec<T> {
        let memory = std::mem::replace(&mut self.memory, Region::EMPTY);
        if memory.is_empty() {
            return Vec::new();
        }
        let len = memory.len() / size_of::<T>();
        assert_eq!(Layout::array::<T>(len), Ok(self.layout), "the array was made for this element");
        // SAFETY: the global allocator gave this memory for that very layout, and any bytes are a `T`.
        unsafe { Vec::from_raw_parts(memory.address().cast(), len, len) }
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        if !self.memory.is_empty() {
            // SAFETY: it was allocated with this layout, and `into_vec` has not taken it.
            unsafe { std::alloc::dealloc(self.memory.address(), self.layout) };
        }
    }
}
