//! Joining a job, and leaving it.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use ringway::{Config, Engine, Error};

use crate::arguments::{self, RINGWAY_FOREVER, array, output, required};
use crate::comm::{COMMS, Communicator, ringway_comm};
use crate::config::{self, ringway_config};
use crate::error::{Failure, Result, guard, ringway_code};

/// Fills `all` with every rank's `own`, of `bytes` each, in the order of the ranks, as MPI_Allgather does.
/// It returns 0 on success, and must neither throw nor longjmp.
pub type ringway_allgather_fn = Option<
    unsafe extern "C" fn(own: *const c_void, all: *mut c_void, bytes: usize, context: *mut c_void) -> c_int,
>;

/// A message that did not reach its receiver.
#[repr(C)]
pub struct ringway_undelivered {
    /// The receiver's rank in the world.
    pub dest: c_int,
    /// Why its send failed.
    pub error: ringway_code,
    /// The message's tag, or for a collective how many its communicator had started before it.
    pub tag: u64,
    /// The message's length.
    pub bytes: usize,
}

/// The version of the library that is loaded, such as "0.1.0". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Joins the job that the launcher or the settings describe, and waits for all of its ranks. With neither,
/// this is rank 0 of 1. A null `config` stands for ringway_config_from_env().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_start(
    config: *mut ringway_config,
    world: Option<&mut MaybeUninit<*mut ringway_comm>>,
) -> ringway_code {
    guard(|| {
        let world = output("world", world)?;
        *world = COMMS.insert(Communicator::world(Engine::start(settings(config)?)?))?;
        Ok(())
    })
}

/// Joins a job as `rank` of `size` through your own allgather, whatever launcher started it.
///
/// `allgather` is called once, on this thread, with `context`. Its bytes hold the job's secret. A rank with a
/// bad setting calls it too, so that the others fail instead of waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_start_with(
    config: *mut ringway_config,
    rank: c_int,
    size: c_int,
    allgather: ringway_allgather_fn,
    context: *mut c_void,
    world: Option<&mut MaybeUninit<*mut ringway_comm>>,
) -> ringway_code {
    guard(|| {
        let world = output("world", world);
        let (rank, size) = (arguments::rank("rank", rank)?, arguments::rank("size", size)?);
        let allgather = required("allgather", allgather)?;
        let exchange = |own: &[u8], all: &mut [u8]| {
            // SAFETY: `all` has room for every rank's bytes, and the caller vouches for the function.
            match unsafe { allgather(own.as_ptr().cast(), all.as_mut_ptr().cast(), own.len(), context) } {
                0 => Ok(()),
                code => Err(format!("it returned {code}")),
            }
        };
        let (world, config) = world.and_then(|world| Ok((world, settings(config)?))).inspect_err(|_| {
            // The engine refuses this setting, and tells the other ranks that this one will not come.
            let _ = Engine::start_with(Config::default().progress_threads(0), rank, size, exchange);
        })?;
        *world = COMMS.insert(Communicator::world(Engine::start_with(config, rank, size, exchange)?))?;
        Ok(())
    })
}

/// Leaves the job, and releases `world` even if it returns RINGWAY_ERROR_UNDELIVERED.
///
/// It withdraws this rank's receives and tells its peers, whose unmatched sends to it fail. It then waits for
/// its own sends while their peers live. Afterwards the library touches no buffer. Other handles are still to
/// be released. A rank that exits without closing is lost to its peers.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_close(world: *mut ringway_comm) -> ringway_code {
    // SAFETY: the list is empty.
    unsafe { ringway_close_timeout(world, RINGWAY_FOREVER, std::ptr::null_mut(), 0, None) }
}

/// Like ringway_close(), but fails what is left once the time is up, and lists what was not delivered.
///
/// `count`, unless it is null, gets the number of such messages. `list` gets the first of them: at most
/// `capacity`, and at most 100.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_close_timeout(
    world: *mut ringway_comm,
    timeout_ns: i64,
    list: *mut MaybeUninit<ringway_undelivered>,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> ringway_code {
    guard(|| {
        let count = count.map(|count| count.write(0));
        // SAFETY: the caller vouches for the array.
        let list = unsafe { array("list", list, capacity)? };
        let closed = leave(world, |engine| match arguments::timeout(timeout_ns) {
            Some(timeout) => engine.close_timeout(timeout),
            None => engine.close(),
        })?;
        if let Err(Error::Undelivered { count: total, messages, .. }) = &closed {
            if let Some(count) = count {
                *count = *total as usize;
            }
            for (entry, message) in list.iter_mut().zip(messages) {
                entry.write(ringway_undelivered {
                    dest: message.dest as c_int,
                    error: Failure::from(message.error.clone()).code,
                    tag: message.tag,
                    bytes: message.bytes as usize,
                });
            }
        }
        Ok(closed?)
    })
}

/// Leaves the job at once, as a rank that has failed, and releases `world`. This rank's requests fail, and
/// its peers see it as lost. Unlike MPI_Abort, it ends no process.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_abort(world: *mut ringway_comm) -> ringway_code {
    guard(|| leave(world, Engine::abort))
}

fn settings(config: *mut ringway_config) -> Result<Config> {
    if config.is_null() { Ok(Config::from_env()?) } else { config::copy(config) }
}

/// Makes the world's handle stale, and gives its engine to `end`.
fn leave<T>(world: *mut ringway_comm, end: impl FnOnce(Engine) -> T) -> Result<T> {
    // Any other communicator is refused, and keeps its handle.
    drop(COMMS.get(world)?.engine()?);
    let world = COMMS.remove(world)?;
    let engine = world.engine()?.take().expect("a handle is removed only once");
    Ok(end(engine))
}
