//! A client of PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve, through a library loaded at run time.
//!
//! The layouts are those of `pmix_common.h`, which `libpmix.so.2` keeps stable.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::{env, ptr};

use ringway_protocol::Rank;
use ringway_supervision::processes::ancestors;
use rustix::process::getpid;

use super::StartupError;
use super::deadline::Deadline;
use super::host_lock::HostLock;
use super::pmix_library::{NAME as LIBRARY, PmixLibrary};
use super::session::{Farewell, LauncherSession};
use super::store::Store;

const SUCCESS: Status = 0;
/// A non-blocking call has finished at once, and will not call back.
const OPERATION_SUCCEEDED: Status = -157;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_BYTES: u16 = 27;

/// The library may read a fence's options until it calls back, which can be after we have given up.
static COLLECT_DATA: Info = Info::flag(b"pmix.collect");
static IMMEDIATE: Info = Info::flag(b"pmix.immediate");
/// Counts this process's exchanges, since a key may be put only once.
static EXCHANGES: AtomicU32 = AtomicU32::new(0);
/// How many of the library's references are ours.
static REFERENCES: AtomicU32 = AtomicU32::new(0);
/// Held from one exchange until this process begins the next, or has finalized. The server drops a rank that
/// finalizes from any fence in progress, so a later engine or program must not fence while a local rank still may.
static IN_EARLIER_EXCHANGE: Mutex<Option<HostLock>> = Mutex::new(None);

type Status = c_int;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [c_char; 256],
    rank: Rank,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    bytes: Bytes,
    /// Stands for the members that give the union its size and alignment.
    widest: [usize; 3],
    aligned: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    start: *mut u8,
    len: usize,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

// SAFETY: the only values are the statics above, which hold no pointer and are never written.
unsafe impl Sync for Info {}

impl Info {
    const fn flag(name: &[u8]) -> Self {
        let mut key = [0; 512];
        key.split_at_mut(name.len()).0.copy_from_slice(name);
        let mut data = Data { widest: [0; 3] };
        data.flag = true;
        Self { key, flags: 0, value: Value { kind: TYPE_BOOL, data } }
    }
}

type Callback = unsafe extern "C" fn(Status, *mut c_void);

struct Functions {
    initialized: unsafe extern "C" fn() -> c_int,
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence_nb:
        unsafe extern "C" fn(*const Process, usize, *const Info, usize, Callback, *mut c_void) -> Status,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> Status,
    abort: unsafe extern "C" fn(Status, *const c_char, *const Process, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
}

/// One reference to the initialised library, which counts them, so MPI may hold another.
pub(super) struct Pmix {
    functions: Functions,
    own: Process,
    exchange: u32,
    deadline: Deadline,
    /// The job's size if it has a single node, whose server then knows who is missing.
    size_on_one_node: Option<u32>,
    first_key: String,
    /// Another user, such as MPI, was there first, and will report this process's end to the launcher.
    is_shared: bool,
}

impl Pmix {
    pub(super) fn connect(size_on_one_node: Option<u32>, deadline: Deadline) -> Result<Self, StartupError> {
        let functions = load()?;
        leave_earlier_exchange();
        await_local_ranks(deadline);
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: it may be called at any time.
        let is_connected = unsafe { (functions.initialized)() } != 0;
        let is_shared = is_connected && REFERENCES.load(Ordering::Relaxed) == 0;
        if !is_connected && EXCHANGES.load(Ordering::Relaxed) > 0 && server_forgets_a_finalized_job() {
            let problem =
                "is below 4, and such a launcher starts only one engine in each rank: set RINGWAY_ROOT";
            return Err(StartupError::environment("PMIX_VERSION", problem));
        }
        // SAFETY: `own` has the layout that the call fills in, and there are no options.
        check("Init", unsafe { (functions.init)(&mut own, ptr::null_mut(), 0) })?;
        REFERENCES.fetch_add(1, Ordering::Relaxed);
        let exchange = EXCHANGES.fetch_add(1, Ordering::Relaxed);
        Ok(Self { functions, own, exchange, deadline, size_on_one_node, first_key: String::new(), is_shared })
    }

    /// Call it after an exchange that has succeeded. After one that failed we never finalize, so that the launcher
    /// ends the job when this rank exits.
    pub(super) fn into_session(self) -> LauncherSession {
        if self.is_shared {
            // MPI may tear down what the library depends on before the engine closes.
            self.finalize();
            return LauncherSession::keep(drop);
        }
        let is_first = self.exchange == 0;
        let session = LauncherSession::keep(move |farewell| match farewell {
            Farewell::Finalize => self.finalize(),
            Farewell::Abort(status) => {
                // SAFETY: the text is a C string, and no processes stand for the whole job.
                _ = unsafe { (self.functions.abort)(status.into(), c"".as_ptr(), ptr::null(), 0) }
            }
        });
        // The server of PMIx 4.2 now and then counts a rank that has finalized as dead, and later fences then end
        // without it, or never. So a process that has shown that it starts several engines stays connected until
        // it exits.
        if is_first { session } else { LauncherSession::keep(drop) }
    }

    /// A launcher that does not hear this is gone, and has no job left to end.
    fn finalize(self) {
        let is_last = REFERENCES.fetch_sub(1, Ordering::Relaxed) == 1;
        // SAFETY: it pairs with the `init` in `connect`, and there are no options.
        unsafe { (self.functions.finalize)(ptr::null(), 0) };
        if is_last {
            leave_earlier_exchange();
        }
    }

    fn key(&self, key: &str) -> CString {
        CString::new(format!("ringway.{}.{key}", self.exchange)).expect("keys hold no NUL")
    }

    fn fetch(
        &self,
        owner: Rank,
        key: &str,
        max_bytes: usize,
        option: Option<&Info>,
    ) -> Result<Vec<u8>, StartupError> {
        let (process, name) = (Process { rank: owner, ..self.own }, self.key(key));
        let (options, count) = option.map_or((ptr::null(), 0), |option| (ptr::from_ref(option), 1));
        let mut value = ptr::null_mut();
        // SAFETY: every pointer is valid until the call returns, which is when it is done with them.
        check("Get", unsafe { (self.functions.get)(&process, name.as_ptr(), options, count, &mut value) })?;
        let mut copy = None;
        // SAFETY: a successful call hands over a value from `malloc`. If its kind is bytes, that member is
        // the one in use, and its `len` bytes are from `malloc` and ours too.
        unsafe {
            if !value.is_null() && (*value).kind == TYPE_BYTES {
                let Bytes { start, len } = (*value).data.bytes;
                if !start.is_null() && len <= max_bytes {
                    copy = Some(std::slice::from_raw_parts(start, len).to_vec());
                }
                libc::free(start.cast());
            }
            libc::free(value.cast());
        }
        copy.ok_or_else(|| StartupError::Exchange(format!("PMIx gave a malformed {key} for rank {owner}")))
    }

    fn timed_out(&self) -> StartupError {
        let waited = self.deadline.elapsed();
        let is_absent =
            |&rank: &Rank| self.fetch(rank, &self.first_key, usize::MAX, Some(&IMMEDIATE)).is_err();
        let ranks: Vec<_> =
            (0..self.size_on_one_node.unwrap_or(0)).filter(is_absent).map(|rank| rank as usize).collect();
        match ranks.len() {
            0 => StartupError::Exchange(format!(
                "some rank did not join within {waited:.1?} (start_timeout); PMIx does not say which"
            )),
            count => StartupError::Missing { ranks, count, waited, detail: String::new() },
        }
    }
}

impl Store for Pmix {
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), StartupError> {
        let bytes = Bytes { start: value.as_ptr().cast_mut(), len: value.len() };
        let mut value = Value { kind: TYPE_BYTES, data: Data { bytes } };
        // SAFETY: the call only reads the key and the bytes, and copies them before it returns.
        check("Put", unsafe { (self.functions.put)(SCOPE_GLOBAL, self.key(key).as_ptr(), &mut value) })?;
        if self.first_key.is_empty() {
            self.first_key = key.to_owned();
        }
        // SAFETY: the library is initialised.
        check("Commit", unsafe { (self.functions.commit)() })
    }

    fn fence(&mut self) -> Result<(), StartupError> {
        unsafe extern "C" fn finished(status: Status, sender: *mut c_void) {
            // SAFETY: this is the box that `fence` gave away, and the library calls back once.
            let _ = unsafe { Box::from_raw(sender.cast::<mpsc::Sender<Status>>()) }.send(status);
        }
        let (sender, receiver) = mpsc::channel::<Status>();
        let sender = Box::into_raw(Box::new(sender)).cast();
        // SAFETY: no processes means the whole job, the option is static, and `finished` owns the box.
        let status = unsafe { (self.functions.fence_nb)(ptr::null(), 0, &COLLECT_DATA, 1, finished, sender) };
        if status != SUCCESS {
            // SAFETY: the library calls back only after `SUCCESS`, so the box is still ours.
            unsafe { finished(if status == OPERATION_SUCCEEDED { SUCCESS } else { status }, sender) };
        }
        check("Fence", receiver.recv_timeout(self.deadline.remaining()).map_err(|_| self.timed_out())?)?;
        // Every rank has passed the wait in `connect`, and none can finish the exchange without us.
        let mut lock = IN_EARLIER_EXCHANGE.lock().unwrap_or_else(PoisonError::into_inner);
        *lock = lock.take().or_else(|| HostLock::acquire(&job_name()));
        Ok(())
    }

    fn get(&mut self, owner: Rank, key: &str, max_bytes: usize) -> Result<Vec<u8>, StartupError> {
        self.fetch(owner, key, max_bytes, None)
    }
}

fn leave_earlier_exchange() {
    IN_EARLIER_EXCHANGE.lock().unwrap_or_else(PoisonError::into_inner).take();
}

/// Waits until no rank of this host may still finalize from an earlier exchange.
fn await_local_ranks(deadline: Deadline) {
    let owners: Vec<_> = HostLock::owners(&job_name()).collect();
    // Ranks that stay connected while their children form a job will not leave before those have.
    if !ancestors(getpid()).any(|ancestor| owners.iter().any(|owner| owner.process == ancestor)) {
        owners.into_iter().for_each(|owner| owner.await_release(deadline));
    }
}

/// Tells this job from the others on this host, by whichever of these variables its server sets.
pub(super) fn job_name() -> String {
    format!("{:?}", ["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "PMIX_SERVER_TMPDIR"].map(env::var_os))
}

/// Loads the library, and stops there: a server before version 4 would not serve this rank a second time.
pub(super) fn check_library() -> Result<(), StartupError> {
    load().map(drop)
}

fn server_forgets_a_finalized_job() -> bool {
    let major =
        env::var("PMIX_VERSION").ok().and_then(|version| version.split('.').next()?.parse::<u32>().ok());
    major.is_some_and(|major| major < 4)
}

fn load() -> Result<Functions, StartupError> {
    PmixLibrary::load().and_then(|library| functions_of(&library)).map_err(|error| {
        StartupError::Exchange(format!(
            "the launcher speaks PMIx, but its library cannot be loaded ({error}): add the folder of its \
             {LIBRARY} to LD_LIBRARY_PATH, or set RINGWAY_ROOT to do without"
        ))
    })
}

fn functions_of(library: &PmixLibrary) -> Result<Functions, libloading::Error> {
    // SAFETY: the types are those of `pmix.h`.
    unsafe {
        Ok(Functions {
            initialized: library.function("PMIx_Initialized")?,
            init: library.function("PMIx_Init")?,
            put: library.function("PMIx_Put")?,
            commit: library.function("PMIx_Commit")?,
            fence_nb: library.function("PMIx_Fence_nb")?,
            get: library.function("PMIx_Get")?,
            abort: library.function("PMIx_Abort")?,
            finalize: library.function("PMIx_Finalize")?,
        })
    }
}

fn check(function: &str, status: Status) -> Result<(), StartupError> {
    if status == SUCCESS {
        return Ok(());
    }
    Err(StartupError::Exchange(format!(
        "PMIx_{function} failed with status {status}: the launcher that set PMIX_NAMESPACE cannot be reached, \
         or has lost a rank"
    )))
}
