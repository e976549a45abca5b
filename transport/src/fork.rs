//! Closes our descriptors in a forked child. A copy left open there would keep a dead rank's connections
//! alive, so that its peers would not notice its death. Also keeps a fork from copying a held lock.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::pool;

type Registry = MutexGuard<'static, BTreeSet<RawFd>>;
type ShutGate = RwLockWriteGuard<'static, ()>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
/// Shared by the holders of every [`ForkSafeMutex`], and taken before the pools' list and `OPEN`.
static GATE: RwLock<()> = RwLock::new(());
static FORKS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The locks that the thread that forks holds across the fork.
    static HELD: Cell<Option<ManuallyDrop<(Registry, ShutGate)>>> = const { Cell::new(None) };
}

/// Tells the process in which it was made from that process's forked children.
#[derive(Clone, Copy, Debug)]
pub struct ForkGeneration(u64);

impl ForkGeneration {
    /// This process.
    pub fn current() -> ForkGeneration {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers live as long as this library, and the child's neither blocks nor allocates.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        ForkGeneration(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is in a forked child.
    #[inline]
    pub fn is_forked(self) -> bool {
        FORKS.load(Ordering::Relaxed) != self.0
    }
}

/// The owner of a descriptor that a forked child closes at the fork, and not again when dropping this.
#[derive(Debug)]
pub struct Unshared<T: AsRawFd> {
    owner: ManuallyDrop<T>,
    generation: ForkGeneration,
}

impl<T: AsRawFd> Unshared<T> {
    /// Opens a descriptor with no fork in between. `open` must not open or drop another `Unshared`.
    pub fn open<E: Into<io::Error>>(open: impl FnOnce() -> Result<T, E>) -> io::Result<Unshared<T>> {
        Ok(Unshared::open_several(|| open().map(|owner| vec![owner]))?.remove(0))
    }

    /// The same for a call that opens several at once.
    pub fn open_several<E: Into<io::Error>>(
        open: impl FnOnce() -> Result<Vec<T>, E>,
    ) -> io::Result<Vec<Unshared<T>>> {
        let generation = ForkGeneration::current();
        let mut registry = registry();
        let owners = open().map_err(Into::into)?;
        registry.extend(owners.iter().map(T::as_raw_fd));
        Ok(owners.into_iter().map(|owner| Unshared { owner: ManuallyDrop::new(owner), generation }).collect())
    }
}

impl<T: AsRawFd> Deref for Unshared<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsRawFd> DerefMut for Unshared<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.owner
    }
}

impl<T: AsRawFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        if !self.generation.is_forked() {
            let mut registry = registry();
            registry.remove(&self.owner.as_raw_fd());
            // SAFETY: this is the only place that drops the owner.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}

/// A mutex that a fork waits for, so that the child finds it free and its contents whole. A thread may hold
/// only one at a time, and must not wait for or test a request meanwhile.
pub struct ForkSafeMutex<T>(Mutex<T>);

/// Holds a [`ForkSafeMutex`].
pub struct ForkSafeGuard<'a, T> {
    // Fields are dropped in order, and the gate must be the last.
    contents: MutexGuard<'a, T>,
    _gate: RwLockReadGuard<'static, ()>,
}

impl<T> ForkSafeMutex<T> {
    /// A free one.
    pub fn new(contents: T) -> ForkSafeMutex<T> {
        // This installs the handlers.
        ForkGeneration::current();
        ForkSafeMutex(Mutex::new(contents))
    }

    /// Takes it, even if a holder has panicked.
    pub fn lock(&self) -> ForkSafeGuard<'_, T> {
        let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
        ForkSafeGuard { contents: self.0.lock().unwrap_or_else(PoisonError::into_inner), _gate }
    }
}

impl<T> Deref for ForkSafeGuard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.contents
    }
}

impl<T> DerefMut for ForkSafeGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.contents
    }
}

/// Keeps other threads from forking during `step`, which must not take a [`ForkSafeMutex`].
pub(crate) fn without_fork<T>(step: impl FnOnce() -> T) -> T {
    // This installs the handlers.
    ForkGeneration::current();
    let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
    step()
}

fn registry() -> Registry {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let gate = GATE.write().unwrap_or_else(PoisonError::into_inner);
    pool::file::before_fork();
    HELD.set(Some(ManuallyDrop::new((registry(), gate))));
}

extern "C" fn in_parent() {
    pool::file::in_parent();
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    pool::file::in_child();
    let Some((mut registry, _gate)) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    for &descriptor in registry.iter() {
        // SAFETY: its owner sees the fork, and never closes it again.
        unsafe { libc::close(descriptor) };
    }
    // Freeing is left out: the allocator may not be ready for use in the child yet.
    std::mem::forget(std::mem::take(&mut *registry));
}
