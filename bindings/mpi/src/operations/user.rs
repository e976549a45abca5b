//! Calls an application's operation on packed data. It expects the data as its datatype lays it out.

use std::borrow::Cow;
use std::sync::Arc;

use ringway::raw::Reducer;

use super::Operation;
use crate::arguments::Address;
use crate::attributes::Cached;
use crate::callbacks::ReduceCallback;
use crate::datatype::Datatype;
use crate::datatype::layout::{add, multiply};
use crate::datatype::memory::{Buffer, Bytes, Staging};
use crate::errors::Result;
use crate::handles::Held;

/// Unpacked copies are aligned as well as any C type needs.
const ALIGNMENT_BYTES: i64 = 16;

pub(super) fn reducer(
    operation: Arc<Operation>,
    commutes: bool,
    datatype: &Arc<Datatype>,
) -> Result<Reducer> {
    // The function is given the handle, which the application may free meanwhile.
    let (held, datatype) = (Held::<Datatype>::new(datatype.own_handle())?, datatype.clone());
    let size_bytes = datatype.layout().size_bytes() as usize;
    Ok(Reducer::new(size_bytes, commutes, move |left, right| {
        let Operation::User { callback, .. } = &*operation else { unreachable!("it has a function") };
        let (count, packed) = (left.len() / size_bytes, [Bytes::of(left), Bytes::of(&raw mut *right)]);
        // Even a single element must have its padding, since a function may assign whole structs.
        if held.layout().is_contiguous(2) && held.layout().bounds() == held.layout().true_bounds() {
            let start = held.layout().true_bounds()[0];
            return call(callback, packed.map(|bytes| bytes.address().plus(-start)), count, &held);
        }
        // The engine turns a panic into an error of the collective.
        let [left, right] =
            packed.map(|bytes| unpacked(bytes, count, &datatype).expect("there is memory to unpack in"));
        call(callback, [left.1, right.1], count, &held);
        right.2.pack(packed[1]);
    }))
}

/// Calls it on as many elements at a time as an `int` can count.
pub(super) fn call(callback: &ReduceCallback, operands: [Address; 2], count: usize, datatype: &Datatype) {
    for first in (0..count).step_by(i32::MAX as usize) {
        let [left, right] =
            operands.map(|start| start.plus((first as i64).wrapping_mul(datatype.layout().extent_bytes())));
        callback.call(left, right, (count - first).min(i32::MAX as usize) as i32, datatype.own_handle());
    }
}

/// New memory that holds the data, the address from which the datatype's displacements count, and both as a buffer.
fn unpacked(packed: Bytes, count: usize, datatype: &Arc<Datatype>) -> Result<(Staging, Address, Buffer)> {
    let layout = datatype.layout();
    let ([start, end], last) = (layout.true_bounds(), multiply(count as i64 - 1, layout.extent_bytes())?);
    let (start, end) = (start.min(layout.bounds()[0]), end.max(layout.bounds()[1]));
    let start = add(start, last.min(0))? & -ALIGNMENT_BYTES;
    let staging = Staging::new(add(end, last.max(0))?.abs_diff(start) as usize)?;
    let origin = staging.bytes().address().plus(-start);
    let buffer = Buffer::new(origin, count as i64, Cow::Owned(datatype.clone()))?;
    buffer.unpack(packed);
    Ok((staging, origin, buffer))
}
