//! Memory and text that the library allocates, and C releases.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::LazyLock;

use ringway::raw::ForkSafeMutex;
use ringway::{Error, RecvBuffer};

use crate::arguments::output;
use crate::comm::{COMMS, ringway_comm};
use crate::error::{Failure, guard, ringway_code};

/// What owns the memory at each address that C has been given.
static OWNERS: LazyLock<ForkSafeMutex<BTreeMap<usize, Box<dyn Send>>>> =
    LazyLock::new(|| ForkSafeMutex::new(BTreeMap::new()));

/// Allocates page-aligned memory that is cheaper to send from than other memory: it lies in huge pages where
/// it can, and is registered with the ring. It holds zeroes, or what an earlier such buffer held.
/// Release it with ringway_free(), before or after ringway_close().
///
/// On a host with several ranks, one of more than 256 KiB lies in a memory file instead, and the others
/// copy large messages straight out of it. They can then read all such buffers of this engine. Never map
/// other memory over one. A fork copies those that are in use, and the child may lack what other threads
/// write to them meanwhile.
///
/// While it is registered, which ends a tenth of a second after the last large send, it is locked in memory,
/// and an madvise() that would discard its pages fails. Do not get round that, by MADV_DONTNEED_LOCKED or by
/// unlocking or remapping a part of it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_alloc(
    world: *mut ringway_comm,
    bytes: usize,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> ringway_code {
    guard(|| {
        let data = output("data", data)?;
        let world = COMMS.get(world)?;
        let buffer = world.engine()?.as_ref().ok_or(Error::Closed)?.buffer_of::<u8>(bytes)?;
        *data = give(buffer);
        Ok(())
    })
}

/// Releases memory or text that this library gave out. No request may be using it. Null is allowed. Any other
/// address that is not the start of such memory gives RINGWAY_ERROR_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_free(data: *mut c_void) -> ringway_code {
    guard(|| {
        let owner = OWNERS.lock().remove(&data.addr());
        if owner.is_none() && !data.is_null() {
            return Err(Failure::argument(format_args!(
                "{data:p} is not Ringway's memory, or was freed before"
            )));
        }
        Ok(())
    })
}

/// Keeps a buffer until `ringway_free`, and gives its address. An empty one has none.
pub(crate) fn give(mut buffer: impl RecvBuffer) -> *mut c_void {
    let memory = buffer.memory_mut();
    if memory.is_empty() {
        return null_mut();
    }
    let owner = Box::new(buffer);
    OWNERS.lock().insert(memory.addr(), owner);
    memory.cast()
}

pub(crate) fn give_text(text: String) -> *mut c_char {
    give((text + "\0").into_bytes()).cast()
}
