//! Python moves values, not memory layouts: the engine sees every buffer as its elements in index order.
//!
//! A buffer in C order is used in place. Any other is copied, to the engine before the operation and back after it.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;
use std::task::Poll;

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use ringway::ElementType;

use crate::background::BackgroundCall;
use crate::export::Export;
use crate::mean::Mean;

/// A copy of up to this size is quicker than getting the GIL back from another thread, or than starting one.
const SHORT_COPY_BYTES: usize = 1 << 20;

/// What the engine reads. Its memory is initialised, and stays in place until this is dropped.
pub(crate) struct Input {
    memory: Contiguous,
    element: ElementType,
}

/// What the engine writes. Its memory has no Python objects in it, and stays in place until this is dropped.
pub(crate) struct Output(Input);

/// Finishes what the engine has written: divides it for a mean, and takes it back to its buffer if it is a copy.
pub(crate) struct WriteBack {
    copy: Option<Arc<Packed>>,
    buffer: Arc<Export>,
    mean: Option<Mean>,
}

enum Contiguous {
    InPlace(Export),
    /// The same, for one that a write-back has too.
    Shared(Arc<Export>),
    Copy(Arc<Packed>),
    Owned(Vec<u8>),
}

/// Room for a buffer's elements in index order. Pages that no message fills are never touched.
struct Packed {
    memory: *mut [u8],
    /// Owns `memory`, as spare capacity.
    _allocation: Vec<MaybeUninit<u8>>,
}

// SAFETY: it owns the memory, which has one user at a time: a write-back runs only once the engine is done.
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

    pub(crate) fn element(&self) -> ElementType {
        self.element
    }

    pub(crate) fn memory(&self) -> *const [u8] {
        match &self.memory {
            Contiguous::InPlace(buffer) => buffer.memory(),
            Contiguous::Shared(buffer) => buffer.memory(),
            Contiguous::Copy(copy) => copy.memory,
            Contiguous::Owned(bytes) => bytes.as_slice(),
        }
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.memory().len()
    }

    fn of(memory: Contiguous) -> Input {
        Input { memory, element: ElementType::U8 }
    }
}

impl From<Vec<u8>> for Input {
    fn from(bytes: Vec<u8>) -> Input {
        Input::of(Contiguous::Owned(bytes))
    }
}

impl Output {
    pub(crate) fn empty() -> Output {
        Output(Vec::new().into())
    }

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

    pub(crate) fn memory(&self) -> *mut [u8] {
        self.0.memory().cast_mut()
    }

    pub(crate) fn as_input(&self) -> &Input {
        &self.0
    }

    fn through(
        buffer: Export,
        copy: impl FnOnce(&Export) -> PyResult<Arc<Packed>>,
    ) -> PyResult<(Output, Option<WriteBack>)> {
        if buffer.is_in_c_order() {
            return Ok((Output(Input::of(Contiguous::InPlace(buffer))), None));
        }
        let copy = copy(&buffer)?;
        Ok((
            Output(Input::of(Contiguous::Copy(copy.clone()))),
            Some(WriteBack { copy: Some(copy), buffer: buffer.into(), mean: None }),
        ))
    }
}

impl WriteBack {
    /// Has an output of sums become their mean.
    pub(crate) fn averaging(
        (output, write_back): (Output, Option<WriteBack>),
        mean: Mean,
    ) -> (Output, Option<WriteBack>) {
        let (Output(Input { memory, element }), mean) = (output, Some(mean));
        let Contiguous::InPlace(buffer) = memory else {
            return (Output(Input { memory, element }), write_back.map(|own| WriteBack { mean, ..own }));
        };
        let buffer = Arc::new(buffer);
        (
            Output(Input { memory: Contiguous::Shared(buffer.clone()), element }),
            Some(WriteBack { copy: None, buffer, mean }),
        )
    }

    /// For an operation that has succeeded, and so has filled the first `len_bytes`.
    pub(crate) async fn perform(self, len_bytes: usize) {
        let this = Arc::new(self);
        let copy = move || {
            let written = this.copy.as_ref().map_or(this.buffer.memory().cast_mut(), |copy| copy.memory);
            let written = slice_from_raw_parts_mut(written.cast::<u8>(), len_bytes.min(written.len()));
            // SAFETY: the export keeps the writable buffer alive, and a copy is separate memory of its length. The engine
            // has finished with both, and the application leaves them alone until this has.
            unsafe {
                this.mean.inspect(|mean| mean.divide(&mut *written));
                if this.copy.is_some() {
                    this.buffer.layout().unpack(written.cast(), written.len());
                }
            }
        };
        // A long copy gets a thread of its own: this one may be a progress thread, or have the GIL.
        match (len_bytes > SHORT_COPY_BYTES).then(|| BackgroundCall::spawn("ringway-copy", copy.clone())) {
            Some(Ok(call)) => {
                poll_fn(|it| if call.watch(it.waker()) { Poll::Ready(()) } else { Poll::Pending }).await
            }
            _ => copy(),
        }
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

/// Runs work that may copy `len_bytes`, without the GIL if that is long. Posting may, as in a send to oneself.
pub(crate) fn copying<T: Send>(py: Python<'_>, len_bytes: usize, work: impl FnOnce() -> T + Send) -> T {
    if len_bytes <= SHORT_COPY_BYTES { work() } else { py.detach(work) }
}
