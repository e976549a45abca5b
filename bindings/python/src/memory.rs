//! Shows the engine's memory to Python, with no copy.

use std::ffi::c_int;
use std::ops::DerefMut;
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// Bytes that Python may read and write for as long as it has a view of them.
#[pyclass(frozen, module = "ringway._ringway")]
#[derive(Clone)]
pub(crate) struct Memory(Arc<Block>);

struct Block {
    bytes: NonNull<[u8]>,
    _owner: Box<dyn Send>,
}

// SAFETY: Rust never reads or writes through the pointer, and the owner is only dropped.
unsafe impl Send for Block {}
// SAFETY: as for `Send`.
unsafe impl Sync for Block {}

impl Memory {
    /// The owner's bytes from `start` on.
    pub(crate) fn new(owner: impl DerefMut<Target = [u8]> + Send + 'static, start: usize) -> Memory {
        let mut owner = Box::new(owner);
        Memory(Arc::new(Block { bytes: NonNull::from(&mut owner[start..]), _owner: owner }))
    }

    pub(crate) fn view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        PyMemoryView::from(Bound::new(py, self.clone())?.as_any())
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let bytes = this.get().0.bytes;
        let (address, len) = (bytes.as_ptr().cast(), bytes.len() as ffi::Py_ssize_t);
        // SAFETY: Python gave the view, which takes a reference to this object and so keeps the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), address, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
