//! Access to one of Python's buffers, which any thread may use and drop.

use std::ffi::{CStr, c_int};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::dlpack;
use crate::error::invalid;
use crate::layout::{Axis, Layout};
use crate::tensor::Pinned;

/// Views that wait to be released under the GIL. It is a stack without a lock, so a fork cannot leave it locked.
static FINISHED: AtomicPtr<View> = AtomicPtr::new(ptr::null_mut());

/// A buffer of plain data. Its owner can be neither freed nor resized until this has been dropped, on any thread,
/// and [`release_finished`] has run.
pub(crate) struct Export {
    view: NonNull<View>,
    is_in_c_order: bool,
}

struct View {
    raw: ffi::Py_buffer,
    next_finished: *mut View,
    /// What `raw` points to, if it was made from DLPack.
    lens_and_strides: [Vec<isize>; 2],
    pinned: Option<Pinned>,
}

// SAFETY: the view is only read until it is released, which happens under the GIL.
unsafe impl Send for Export {}
// SAFETY: as for `Send`.
unsafe impl Sync for Export {}

/// Gives their buffers back to the owners of the exports that have been dropped. That may run Python code, and so other threads.
/// It takes one view at a time, so that none of those threads returns from here with its own buffer still held.
pub(crate) fn release_finished(_: Python<'_>) {
    // SAFETY: a view is freed only by the thread that has taken it off the stack, under the GIL, which this thread has.
    let below = |top: *mut View| unsafe { top.as_ref() }.map(|view| view.next_finished);
    while let Ok(view) = FINISHED.fetch_update(Ordering::Acquire, Ordering::Acquire, below) {
        // SAFETY: the stack holds boxed views that nothing else points to.
        unsafe {
            (*view).pinned = None;
            ffi::PyBuffer_Release(&raw mut (*view).raw);
            drop(Box::from_raw(view));
        }
    }
}

impl Export {
    pub(crate) fn new(owner: &Bound<'_, PyAny>) -> PyResult<Export> {
        release_finished(owner.py());
        // SAFETY: the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(owner.as_ptr()) } == 0 {
            return Export::through_dlpack(owner);
        }
        let export = Export::acquire(owner, ffi::PyBUF_FULL_RO).or_else(|error| untyped(owner, error))?;
        if holds_objects(export.format()) {
            return Err(export.refuse(owner.py(), objects_refused()));
        }
        Ok(export)
    }

    pub(crate) fn writable(owner: &Bound<'_, PyAny>) -> PyResult<Export> {
        let export = Export::new(owner)?;
        if export.raw().readonly != 0 {
            let advice = "the buffer is read-only, so nothing can be received into it: use a bytearray or a \
                          writable array";
            return Err(export.refuse(owner.py(), invalid(advice)));
        }
        Ok(export)
    }

    pub(crate) fn is_in_c_order(&self) -> bool {
        self.is_in_c_order
    }

    /// Its bytes, provided that it is in C order.
    pub(crate) fn memory(&self) -> *const [u8] {
        // An empty buffer may have no address.
        let address = NonNull::new(self.raw().buf.cast()).unwrap_or(NonNull::dangling());
        ptr::slice_from_raw_parts(address.as_ptr(), self.len_bytes())
    }

    pub(crate) fn layout(&self) -> Layout {
        let raw = self.raw();
        if self.is_in_c_order {
            return Layout::new(raw.buf.cast(), Vec::new(), self.len_bytes());
        }
        // SAFETY: a view that is not in C order has a length and a stride for each dimension, and a suboffset
        // for each or for none.
        let axis = |index| unsafe {
            let suboffset = (!raw.suboffsets.is_null()).then(|| *raw.suboffsets.add(index));
            Axis {
                len: *raw.shape.add(index),
                stride_bytes: *raw.strides.add(index),
                suboffset_bytes: suboffset.filter(|&bytes| bytes >= 0),
            }
        };
        Layout::new(raw.buf.cast(), (0..raw.ndim as usize).map(axis).collect(), self.item_bytes())
    }

    /// Buffers whose elements interleave count too.
    pub(crate) fn may_overlap(&self, other: &Export) -> bool {
        let (one, other) = (self.layout().extent(), other.layout().extent());
        one.start.max(other.start) < one.end.min(other.end)
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.raw().len as usize
    }

    pub(crate) fn item_bytes(&self) -> usize {
        self.raw().itemsize.max(1) as usize
    }

    /// The element type, in the notation of the `struct` module. Empty if the owner has none for it.
    pub(crate) fn format(&self) -> &[u8] {
        let format = self.raw().format;
        // SAFETY: a format is a C string that lives as long as the view.
        if format.is_null() { b"" } else { unsafe { CStr::from_ptr(format) }.to_bytes() }
    }

    fn acquire(owner: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Export> {
        // A view may point into itself, so it is filled in where it stays.
        let view = Box::into_raw(View::empty());
        // SAFETY: the box is freed here only if nothing was exported.
        unsafe {
            if ffi::PyObject_GetBuffer(owner.as_ptr(), &raw mut (*view).raw, flags) != 0 {
                drop(Box::from_raw(view));
                return Err(PyErr::fetch(owner.py()));
            }
            let is_in_c_order = ffi::PyBuffer_IsContiguous(&raw const (*view).raw, b'C' as _) != 0;
            Ok(Export { view: NonNull::new_unchecked(view), is_in_c_order })
        }
    }

    /// Its view holds the capsule, as another holds its exporter.
    fn through_dlpack(owner: &Bound<'_, PyAny>) -> PyResult<Export> {
        if !owner.hasattr("__dlpack__")? {
            return Err(PyTypeError::new_err(format!(
                "expected a buffer, such as bytes, a bytearray, a NumPy array or a tensor, not {}; send_object, \
                 recv_object and the collectives named _object carry other objects",
                owner.get_type().name()?
            )));
        }
        let (array, mut view) = (dlpack::Array::of(owner)?, View::empty());
        (view.lens_and_strides, view.pinned) = ([array.lens, array.strides_bytes], array.pinned);
        let View { raw, lens_and_strides: [lens, strides], .. } = &mut *view;
        let len_bytes = lens.iter().try_fold(array.item_bytes, |product, &len| product.checked_mul(len));
        raw.len = len_bytes.ok_or_else(|| invalid("the array is larger than any memory"))?;
        (raw.buf, raw.itemsize, raw.format) =
            (array.start, array.item_bytes, array.format.as_ptr().cast_mut());
        (raw.ndim, raw.readonly, raw.obj) =
            (lens.len() as c_int, array.is_read_only.into(), array.capsule.into_ptr());
        (raw.shape, raw.strides) =
            (lens.as_mut_ptr(), if strides.is_empty() { ptr::null_mut() } else { strides.as_mut_ptr() });
        // SAFETY: the view is complete.
        let is_in_c_order = unsafe { ffi::PyBuffer_IsContiguous(raw, b'C' as _) } != 0;
        let export = Export { view: NonNull::from(Box::leak(view)), is_in_c_order };
        match export.view().pinned.iter().try_for_each(|pinned| pinned.check_covers(export.layout().extent()))
        {
            Ok(()) => Ok(export),
            Err(error) => Err(export.refuse(owner.py(), error)),
        }
    }

    /// Lets go at once, so that the caller's handler can close a mapping, say.
    fn refuse(self, py: Python<'_>, error: PyErr) -> PyErr {
        drop(self);
        release_finished(py);
        error
    }

    fn raw(&self) -> &ffi::Py_buffer {
        &self.view().raw
    }

    fn view(&self) -> &View {
        // SAFETY: the view lives, unchanged, until this is dropped.
        unsafe { self.view.as_ref() }
    }
}

impl View {
    fn empty() -> Box<View> {
        Box::new(View {
            raw: ffi::Py_buffer::new(),
            next_finished: ptr::null_mut(),
            lens_and_strides: Default::default(),
            pinned: None,
        })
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

/// Exports an array whose type the buffer protocol cannot describe, such as NumPy's dates, or explains `error`.
fn untyped(owner: &Bound<'_, PyAny>, error: PyErr) -> PyResult<Export> {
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
