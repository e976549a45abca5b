//! Python moves values, not memory layouts: the engine sees every buffer as its elements in index order.
//!
//! A buffer in C order is used in place. Any other is copied, to the engine before the operation and back after it.

use std::mem::MaybeUninit;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use ringway::{ElementType, RecvBuffer, SendBuffer};

use crate::export::Export;

/// A copy of up to this size is quicker than getting the GIL back from another thread, or than starting one.
pub(crate) const SHORT_COPY_BYTES: usize = 1 << 20;

/// What the engine reads.
pub(crate) struct Input {
    memory: Contiguous,
    element: ElementType,
}

/// What the engine writes.
pub(crate) struct Output(Input);

/// Takes what the engine wrote to a copy back to the buffer that the copy stands for.
pub(crate) struct WriteBack {
    copy: Arc<Packed>,
    buffer: Export,
}

enum Contiguous {
    InPlace(Export),
    Copy(Arc<Packed>),
}

/// Room for a buffer's elements in index order. Pages that no message fills are never touched.
struct Packed {
    memory: *mut [u8],
    /// Owns `memory`, as spare capacity.
    _allocation: Vec<MaybeUninit<u8>>,
}

// SAFETY: it owns the memory, whose users take turns: a write-back runs only once the engine is done.
unsafe impl Send for Packed {}
// SAFETY: as for `Send`.
unsafe impl Sync for Packed {}

impl Input {
    pub(crate) fn new(py: Python<'_>, buffer: Export) -> PyResult<Input> {
        if buffer.is_in_c_order() {
            Ok(Input::of(Contiguous::InPlace(buffer)))
        } else {
            Input::copy(py, &buffer)
        }
    }

    /// The buffer's values as they are now.
    pub(crate) fn copy(py: Python<'_>, buffer: &Export) -> PyResult<Input> {
        Ok(Input::of(Contiguous::Copy(Packed::from(py, buffer)?)))
    }

    /// An input that stays as it is while `output` is written.
    pub(crate) fn apart_from(py: Python<'_>, buffer: Export, output: &Export) -> PyResult<Input> {
        if buffer.may_overlap(output) { Input::copy(py, &buffer) } else { Input::new(py, buffer) }
    }

    /// For collectives, to which the type matters. A message is only bytes.
    pub(crate) fn holding(self, element: ElementType) -> Input {
        Input { element, ..self }
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.memory().len()
    }

    fn of(memory: Contiguous) -> Input {
        Input { memory, element: ElementType::U8 }
    }
}

impl Output {
    /// The buffer must come from [`Export::writable`].
    pub(crate) fn new(buffer: Export) -> PyResult<(Output, Option<WriteBack>)> {
        Output::through(buffer, |buffer| Packed::allocate(buffer.len_bytes()))
    }

    /// The same, for a collective that reads the buffer too.
    pub(crate) fn in_place(py: Python<'_>, buffer: Export) -> PyResult<(Output, Option<WriteBack>)> {
        Output::through(buffer, |buffer| Packed::from(py, buffer))
    }

    /// For a collective that works in place, on a rank where it promises not to write.
    pub(crate) fn unwritten(input: Input) -> Output {
        Output(input)
    }

    /// As for an input.
    pub(crate) fn holding(self, element: ElementType) -> Output {
        Output(self.0.holding(element))
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.0.len_bytes()
    }

    /// The first bytes of the message of `len_bytes` that it has received, if that has so many.
    pub(crate) fn first_bytes<const N: usize>(&self, len_bytes: u64) -> Option<[u8; N]> {
        // SAFETY: they lie within the memory, and the message has initialised them.
        (len_bytes >= N as u64 && self.len_bytes() >= N)
            .then(|| unsafe { self.0.memory().cast::<[u8; N]>().read() })
    }

    fn through(
        buffer: Export,
        copy: impl FnOnce(&Export) -> PyResult<Arc<Packed>>,
    ) -> PyResult<(Output, Option<WriteBack>)> {
        if buffer.is_in_c_order() {
            return Ok((Output(Input::of(Contiguous::InPlace(buffer))), None));
        }
        let copy = copy(&buffer)?;
        Ok((Output(Input::of(Contiguous::Copy(copy.clone()))), Some(WriteBack { copy, buffer })))
    }
}

impl WriteBack {
    /// For an operation that has succeeded, and so has filled the first `len_bytes`.
    pub(crate) fn perform(&self, len_bytes: usize) {
        let len_bytes = len_bytes.min(self.copy.memory.len());
        // SAFETY: the export keeps the writable buffer alive, and the copy is separate memory of its length.
        unsafe { self.buffer.layout().unpack(self.copy.memory.cast(), len_bytes) }
    }
}

impl Packed {
    fn allocate(len_bytes: usize) -> PyResult<Arc<Packed>> {
        let mut allocation = Vec::<MaybeUninit<u8>>::new();
        allocation.try_reserve_exact(len_bytes).map_err(|_| {
            PyMemoryError::new_err(format!("cannot allocate {len_bytes} bytes for a copy of the buffer"))
        })?;
        let memory = slice_from_raw_parts_mut(allocation.as_mut_ptr().cast(), len_bytes);
        Ok(Arc::new(Packed { memory, _allocation: allocation }))
    }

    fn from(py: Python<'_>, buffer: &Export) -> PyResult<Arc<Packed>> {
        let len_bytes = buffer.len_bytes();
        let packed = Packed::allocate(len_bytes)?;
        // SAFETY: the export keeps the buffer alive, and the allocation is new and of its length.
        copying(py, len_bytes, || unsafe { buffer.layout().pack(packed.memory.cast(), len_bytes) });
        Ok(packed)
    }
}

// SAFETY: an exporter keeps its memory in place until the view is released, which is after the drop. A copy lies
// on the heap, and an input's has been filled.
unsafe impl SendBuffer for Input {
    fn memory(&self) -> *const [u8] {
        match &self.memory {
            Contiguous::InPlace(buffer) => buffer.memory(),
            Contiguous::Copy(copy) => copy.memory,
        }
    }

    fn element_type(&self) -> ElementType {
        self.element
    }
}

// SAFETY: as for `Input`. The memory holds no Python objects, and is writable unless the collective that it is
// for promises not to write on this rank.
unsafe impl RecvBuffer for Output {
    fn memory_mut(&mut self) -> *mut [u8] {
        self.0.memory().cast_mut()
    }

    fn element_type(&self) -> ElementType {
        self.0.element
    }
}

/// Runs work that may copy `len_bytes`, without the GIL if that is long. Posting may, as in a send to oneself.
pub(crate) fn copying<T: Send>(py: Python<'_>, len_bytes: usize, work: impl FnOnce() -> T + Send) -> T {
    if len_bytes <= SHORT_COPY_BYTES { work() } else { py.detach(work) }
}
