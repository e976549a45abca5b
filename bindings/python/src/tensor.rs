//! What a tensor of PyTorch's needs besides DLPack.
//!
//! A capsule keeps a tensor's storage alive, but not that storage's memory: `resize_` and `share_memory_` free it. So while a
//! storage is in flight, a second one owns its memory, and it has only a borrowed pointer, which PyTorch refuses to resize.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::error::invalid;
use crate::lock;

/// By the addresses of the storage and of its memory. It is locked only under the GIL. No Python code runs meanwhile, and nothing
/// is allocated that could start the garbage collector, so no thread sees an entry without its swap.
static LOANS: Mutex<BTreeMap<(usize, usize), Loan>> = Mutex::new(BTreeMap::new());

/// Keeps the memory of a tensor's storage in place. It is dropped under the GIL.
pub(crate) struct Pinned {
    memory: Range<usize>,
    /// `None` if there is nothing to undo.
    key: Option<(usize, usize)>,
}

/// A storage whose memory another one owns for now.
struct Loan {
    users: usize,
    /// Two bound methods of the storage.
    data_ptr: Py<PyAny>,
    swap: Py<PyAny>,
    /// The other storage, as the arguments of `swap`.
    owner: Py<PyTuple>,
}

/// Gives a view whose memory holds the tensor's values, and that may be exported, or `None` if this is no tensor.
pub(crate) fn plain_view<'py>(given: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = given.py();
    if !given.hasattr(intern!(py, "untyped_storage"))? {
        return Ok(None);
    }
    // The result of a functional collective, which may not be there yet.
    let tensor =
        given.getattr_opt(intern!(py, "trigger_wait"))?.map_or(Ok(given.clone()), |wait| wait.call0())?;
    if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        return Err(invalid("the tensor is a negated view of another: use its resolve_neg()"));
    }
    if tensor.hasattr(intern!(py, "__tensor_flatten__"))? {
        return Err(invalid("the tensor only wraps others, as a DTensor does: pass the local one"));
    }
    // A view of its own has no gradient, and keeps the storage if the program gives the tensor another.
    tensor.call_method0(intern!(py, "detach")).map(Some)
}

impl Pinned {
    pub(crate) fn new(tensor: &Bound<'_, PyAny>) -> PyResult<Pinned> {
        static BORROWING: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = tensor.py();
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let data_ptr = storage.getattr(intern!(py, "data_ptr"))?;
        let start: usize = data_ptr.call0()?.extract()?;
        let len_bytes: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        let mut pinned = Pinned { memory: start..start + len_bytes, key: None };
        if len_bytes == 0 {
            return Ok(pinned);
        }
        // Shared memory would no longer look shared once it was borrowed.
        let is_shared = storage.call_method0(intern!(py, "is_shared"))?.is_truthy()?;
        let Some(swap) = storage.getattr_opt(intern!(py, "_swap_data_ptr_"))?.filter(|_| !is_shared) else {
            return forbid_resizing(&storage).map(|()| pinned);
        };
        let borrowing = BORROWING.import(py, "torch._C", "_construct_storage_from_data_pointer")?;
        let owner = PyTuple::new(
            py,
            [borrowing.call1((start, storage.getattr(intern!(py, "device"))?, len_bytes))?],
        )?;
        let key = (storage.as_ptr().addr(), start);
        match lock(&LOANS).entry(key) {
            Entry::Occupied(loan) => loan.into_mut().users += 1,
            Entry::Vacant(place) => {
                swap.call1(&owner)?;
                place.insert(Loan {
                    users: 1,
                    data_ptr: data_ptr.unbind(),
                    swap: swap.unbind(),
                    owner: owner.unbind(),
                });
            }
        }
        pinned.key = Some(key);
        Ok(pinned)
    }

    /// A tensor keeps its shape when its storage shrinks, and takes a new one even if the storage then refuses to grow.
    pub(crate) fn check_covers(&self, extent: Range<usize>) -> PyResult<()> {
        if extent.is_empty() || self.memory.start <= extent.start && extent.end <= self.memory.end {
            return Ok(());
        }
        Err(invalid(format!("the tensor reaches beyond its storage, which has {} bytes", self.memory.len())))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Some(key @ (_, start)) = self.key else { return };
        let mut loans = lock(&LOANS);
        let Entry::Occupied(mut entry) = loans.entry(key) else { unreachable!("a loan outlives its users") };
        entry.get_mut().users -= 1;
        if entry.get().users == 0 {
            let loan = entry.remove();
            let result = Python::attach(|py| loan.give_back(py, start));
            // Freeing a storage may run Python code.
            drop(loans);
            if result.is_err() {
                // The storage may still point to that memory.
                std::mem::forget(loan);
            }
        }
    }
}

impl Loan {
    /// It does nothing if the storage has moved to shared memory meanwhile.
    fn give_back(&self, py: Python<'_>, start: usize) -> PyResult<()> {
        if self.data_ptr.call0(py)?.extract::<usize>(py)? == start {
            self.swap.call1(py, self.owner.bind(py))?;
        }
        Ok(())
    }
}

/// For a storage that cannot be lent, as in PyTorch's older releases. It lasts, as for any storage that NumPy has seen.
fn forbid_resizing(storage: &Bound<'_, PyAny>) -> PyResult<()> {
    if storage.call_method0(intern!(storage.py(), "resizable"))?.is_truthy()? {
        let bytes = storage.py().import("torch")?.call_method0("ByteTensor")?;
        bytes.call_method1("set_", (storage,))?.call_method0("numpy")?;
    }
    Ok(())
}
