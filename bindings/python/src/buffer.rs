//! Python's buffers, lent to the engine in place.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use ringway::{ElementType, RecvBuffer, SendBuffer};

use crate::error::invalid;

/// Views that await the GIL. It is a stack without a lock, so a fork cannot leave it locked.
static FINISHED: AtomicPtr<View> = AtomicPtr::new(ptr::null_mut());

/// A contiguous buffer of plain data. Its owner can be neither freed nor resized until this has been dropped,
/// on any thread, and [`release_finished`] has run.
pub(crate) struct Export {
    view: NonNull<View>,
    pub(crate) element: ElementType,
}

/// An export that the engine may be given as an output.
pub(crate) struct Output(pub(crate) Export);

/// What the elements are, as far as a reduction cares.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Unsigned,
    Signed,
    Float,
    Complex,
    Bool,
    Opaque,
}

struct View {
    raw: ffi::Py_buffer,
    next_finished: *mut View,
}

// SAFETY: the view is only read until it is released, which happens under the GIL.
unsafe impl Send for Export {}

/// Gives their buffers back to the owners of the exports that have been dropped. It may run Python code.
pub(crate) fn release_finished(_: Python<'_>) {
    if FINISHED.load(Ordering::Relaxed).is_null() {
        return;
    }
    let mut next = FINISHED.swap(ptr::null_mut(), Ordering::Acquire);
    while !next.is_null() {
        // SAFETY: the stack holds boxed views that nothing else points to, and this thread has the GIL.
        unsafe {
            ffi::PyBuffer_Release(&raw mut (*next).raw);
            next = Box::from_raw(next).next_finished;
        }
    }
}

impl Export {
    pub(crate) fn new(owner: &Bound<'_, PyAny>) -> PyResult<Export> {
        release_finished(owner.py());
        let mut export = Export::acquire(owner, ffi::PyBUF_FULL_RO).or_else(|error| untyped(owner, error))?;
        if holds_objects(export.format()) {
            return Err(export.refuse(owner.py(), objects_refused()));
        }
        // SAFETY: the view is filled in.
        if unsafe { ffi::PyBuffer_IsContiguous(export.raw(), b'A' as _) } == 0 {
            let advice = "the buffer is not contiguous, so it cannot be used in place: use a contiguous copy, \
                          such as numpy.ascontiguousarray makes";
            return Err(export.refuse(owner.py(), invalid(advice)));
        }
        export.element = element_type(export.kind(), export.item_bytes());
        Ok(export)
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.raw().len as usize
    }

    pub(crate) fn item_bytes(&self) -> usize {
        self.raw().itemsize.max(1) as usize
    }

    pub(crate) fn kind(&self) -> Kind {
        let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let code = match self.format() {
            [order, code @ ..] if [b'@', b'=', native].contains(order) => code,
            code => code,
        };
        match code {
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Kind::Unsigned,
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Kind::Signed,
            [b'f' | b'd'] => Kind::Float,
            [b'Z', b'f' | b'd'] | [b'F' | b'D'] => Kind::Complex,
            [b'?'] => Kind::Bool,
            _ => Kind::Opaque,
        }
    }

    /// The element type, in the notation of the `struct` module. Empty if the owner has none for it.
    pub(crate) fn format(&self) -> &[u8] {
        let format = self.raw().format;
        // SAFETY: a format is a C string that lives as long as the view.
        if format.is_null() { b"" } else { unsafe { CStr::from_ptr(format) }.to_bytes() }
    }

    fn acquire(owner: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Export> {
        // A view may point into itself, so it is filled in where it stays.
        let view = Box::into_raw(Box::new(MaybeUninit::<View>::zeroed())).cast::<View>();
        // SAFETY: all zeroes is a valid `View`, and the box is freed here only if nothing was exported.
        unsafe {
            if ffi::PyObject_GetBuffer(owner.as_ptr(), &raw mut (*view).raw, flags) != 0 {
                drop(Box::from_raw(view));
                return Err(PyErr::fetch(owner.py()));
            }
            Ok(Export { view: NonNull::new_unchecked(view), element: ElementType::U8 })
        }
    }

    /// Lets go at once, so that the caller's handler can close a mapping, say.
    fn refuse(self, py: Python<'_>, error: PyErr) -> PyErr {
        drop(self);
        release_finished(py);
        error
    }

    fn raw(&self) -> &ffi::Py_buffer {
        // SAFETY: the view lives, unchanged, until this is dropped.
        unsafe { &self.view.as_ref().raw }
    }
}

impl Output {
    pub(crate) fn new(owner: &Bound<'_, PyAny>) -> PyResult<Output> {
        let export = Export::new(owner)?;
        if export.raw().readonly != 0 {
            let advice = "the buffer is read-only, so nothing can be received into it: use a bytearray or a \
                          writable array";
            return Err(export.refuse(owner.py(), invalid(advice)));
        }
        Ok(Output(export))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let view = self.view.as_ptr();
        let _ = FINISHED.fetch_update(Ordering::Release, Ordering::Relaxed, |top| {
            // SAFETY: the view is this export's alone until the update succeeds.
            unsafe { (*view).next_finished = top };
            Some(view)
        });
    }
}

// SAFETY: an exporter keeps its memory in place until the view is released, which is after the drop.
unsafe impl SendBuffer for Export {
    fn memory(&self) -> *const [u8] {
        // An empty buffer may have no address.
        let address = NonNull::new(self.raw().buf.cast()).unwrap_or(NonNull::dangling());
        ptr::slice_from_raw_parts(address.as_ptr(), self.len_bytes())
    }

    fn element_type(&self) -> ElementType {
        self.element
    }
}

// SAFETY: as for `Export`. The memory holds no Python objects, and is writable unless the collective that it is
// for promises not to write on this rank.
unsafe impl RecvBuffer for Output {
    fn memory_mut(&mut self) -> *mut [u8] {
        self.0.memory().cast_mut()
    }

    fn element_type(&self) -> ElementType {
        self.0.element
    }
}

pub(crate) fn element_type(kind: Kind, size_bytes: usize) -> ElementType {
    match (kind, size_bytes) {
        (Kind::Unsigned | Kind::Bool, 1) => ElementType::U8,
        (Kind::Unsigned, 2) => ElementType::U16,
        (Kind::Unsigned, 4) => ElementType::U32,
        (Kind::Unsigned, 8) => ElementType::U64,
        (Kind::Signed, 1) => ElementType::I8,
        (Kind::Signed, 2) => ElementType::I16,
        (Kind::Signed, 4) => ElementType::I32,
        (Kind::Signed, 8) => ElementType::I64,
        (Kind::Float, 4) => ElementType::F32,
        (Kind::Float, 8) => ElementType::F64,
        _ => ElementType::Other(size_bytes),
    }
}

/// Exports an array whose type the buffer protocol cannot describe, such as NumPy's dates, or explains `error`.
fn untyped(owner: &Bound<'_, PyAny>, error: PyErr) -> PyResult<Export> {
    // SAFETY: the object is alive.
    if unsafe { ffi::PyObject_CheckBuffer(owner.as_ptr()) } == 0 {
        return Err(PyTypeError::new_err(format!(
            "expected a buffer, such as bytes, a bytearray or a NumPy array, not {}; send_object and \
             recv_object carry other objects",
            owner.get_type().name()?
        )));
    }
    match owner.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject")?.is_truthy()) {
        Ok(false) => Export::acquire(owner, ffi::PyBUF_INDIRECT),
        Ok(true) => Err(objects_refused()),
        Err(_) => Err(error),
    }
}

/// A record's format has the names of its fields between colons.
fn holds_objects(format: &[u8]) -> bool {
    format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
}

fn objects_refused() -> PyErr {
    invalid(
        "the array holds Python objects, whose addresses mean nothing to another rank: use send_object and \
         recv_object",
    )
}
