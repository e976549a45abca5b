//! Reads the description of an array that offers DLPack, as tensors do, in the place of the buffer protocol.

use std::ffi::{CStr, c_void};
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};

use crate::error::invalid;
use crate::tensor::{self, Pinned};

/// Ordinary memory, and that which CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const READ_ONLY_FLAG: u64 = 1;

/// An array in the host's memory. That stays valid for as long as the capsule lives, and a tensor's pin.
pub(crate) struct Array<'py> {
    pub(crate) capsule: Bound<'py, PyAny>,
    pub(crate) pinned: Option<Pinned>,
    pub(crate) start: *mut c_void,
    pub(crate) lens: Vec<isize>,
    /// Empty for C order.
    pub(crate) strides_bytes: Vec<isize>,
    pub(crate) item_bytes: isize,
    /// In the notation of the `struct` module, with `E` for bfloat16.
    pub(crate) format: &'static CStr,
    pub(crate) is_read_only: bool,
}

/// `DLTensor`, with which the older kind of capsule begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const isize,
    strides: *const isize,
    offset_bytes: usize,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    owner: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

const _: () = assert!(size_of::<isize>() == 8, "DLPack's lengths have 64 bits");

impl<'py> Array<'py> {
    pub(crate) fn of(owner: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        check_on_host(owner)?;
        let view = tensor::plain_view(owner)?;
        let capsule = capsule_of(view.as_ref().unwrap_or(owner))?;
        let pinned = view.as_ref().map(Pinned::new).transpose()?;
        let content = |name: &CStr| {
            // SAFETY: the object is alive, and the first call checks that it is a capsule with this name.
            unsafe {
                (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
                    .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
            }
        };
        // SAFETY: a capsule's name says what it holds. It keeps that name, and so frees its content when it dies.
        let (tensor, flags) = unsafe {
            match (content(c"dltensor_versioned").map(|it| &*it.cast::<Versioned>()), content(c"dltensor")) {
                (Some(Versioned { version: [1, _], flags, tensor, .. }), _) => (tensor, *flags),
                (_, Some(tensor)) => (&*tensor.cast::<Tensor>(), 0),
                _ => return Err(PyTypeError::new_err("__dlpack__ gave no capsule of DLPack 0 or 1")),
            }
        };
        let item_bits = isize::from(tensor.bits) * tensor.lanes as isize;
        if item_bits == 0 || item_bits % 8 != 0 {
            return Err(invalid(format!("the array's elements have {item_bits} bits: view them as bytes")));
        }
        let list = |start: *const isize| match tensor.dimensions {
            // SAFETY: a list that is there has an entry for each dimension.
            len @ 1.. if !start.is_null() => unsafe { slice::from_raw_parts(start, len as usize) },
            _ => &[],
        };
        if tensor.data.is_null() && !list(tensor.shape).contains(&0) {
            return Err(invalid("the array has elements, but no memory"));
        }
        Ok(Array {
            start: tensor.data.wrapping_byte_add(tensor.offset_bytes),
            lens: list(tensor.shape).to_vec(),
            strides_bytes: list(tensor.strides)
                .iter()
                .map(|stride| stride.wrapping_mul(item_bits / 8))
                .collect(),
            item_bytes: item_bits / 8,
            format: format_of(tensor),
            is_read_only: flags & READ_ONLY_FLAG != 0,
            capsule,
            pinned,
        })
    }
}

fn check_on_host(owner: &Bound<'_, PyAny>) -> PyResult<()> {
    let (device, _) =
        owner.call_method0(intern!(owner.py(), "__dlpack_device__"))?.extract::<(i32, i64)>()?;
    if !HOST_DEVICES.contains(&device) {
        return Err(invalid(format!(
            "the array is on a GPU or another device (DLPack's type {device}), and Ringway moves only the host's memory: \
             copy it there, as with .cpu()"
        )));
    }
    Ok(())
}

fn capsule_of<'py>(owner: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, method) = (owner.py(), intern!(owner.py(), "__dlpack__"));
    match owner.call_method(method, (), Some(&[(intern!(py, "max_version"), (1, 0))].into_py_dict(py)?)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => owner.call_method0(method),
        result => result,
    }
}

fn format_of(tensor: &Tensor) -> &'static CStr {
    let width = tensor.bits.trailing_zeros().wrapping_sub(3) as usize;
    let formats: &[&CStr] = match tensor.code {
        _ if tensor.lanes != 1 || !tensor.bits.is_power_of_two() => &[],
        0 => &[c"b", c"h", c"i", c"q"],
        1 => &[c"B", c"H", c"I", c"Q"],
        2 => &[c"", c"e", c"f", c"d"],
        4 => &[c"", c"E"],
        5 => &[c"", c"", c"", c"Zf", c"Zd"],
        6 => &[c"?"],
        _ => &[],
    };
    formats.get(width).copied().unwrap_or(c"")
}
