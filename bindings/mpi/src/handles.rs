//! Handles, and the tables of the objects that they name.
//!
//! A handle that is made at run time has 32 bits in both ABIs, so that it is its own integer form. From the top they are
//! two ones, which no predefined handle has, the kind of object, a generation, and an index. So a handle of the wrong kind
//! is always refused, and one that was freed is unless its place has been reused a multiple of eight times.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use slab::Slab;

use crate::abi::HandleBits;
use crate::arguments::{FromC, Out};
use crate::errors::{Error, Result};

const INDEX_BITS: u32 = 23;
const GENERATION_BITS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(HandleBits);

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Comm,
    Datatype,
    Errhandler,
    Group,
    Info,
    Keyval,
    Message,
    Op,
    Request,
}

/// A predefined object is borrowed, which spares the commonest calls any atomic operation.
pub(crate) type Ref<T> = Cow<'static, Arc<T>>;

/// What a handle can name. An object that is in use outlives its handle.
pub(crate) trait Object: Sized + Send + Sync + 'static {
    const KIND: Kind;
    const NULL: Handle;
    /// Its name in messages, and the class of the error for a handle that names none.
    const NOUN: (&'static str, i32);

    fn table() -> &'static Table<Self>;

    fn predefined(_: Handle) -> Result<Option<&'static Arc<Self>>> {
        Ok(None)
    }

    #[inline(always)]
    fn get(handle: Handle) -> Result<Ref<Self>> {
        match Self::predefined(handle)? {
            Some(object) => Ok(Cow::Borrowed(object)),
            None => Self::table().get(handle).map(Cow::Owned),
        }
    }

    /// Gives it a new handle.
    fn publish(self, out: Out<Handle>) -> Result<()> {
        Self::table().insert(|_| Arc::new(self)).map(|handle| out.set(handle))
    }

    /// Gives up one of the application's references. A predefined object has none.
    fn free(handle: Out<Handle>) -> Result<()> {
        Self::table().get(handle.get())?;
        Self::table().release(handle.replace(Self::NULL));
        Ok(())
    }
}

pub(crate) struct Table<T>(RwLock<Entries<T>>);

struct Entries<T> {
    slab: Slab<Entry<T>>,
    generation: u32,
}

struct Entry<T> {
    object: Arc<T>,
    handle: Handle,
    references: usize,
}

/// Keeps a handle valid, for an object that will be named to the application later.
pub(crate) struct Held<T: Object> {
    handle: Handle,
    object: Ref<T>,
}

impl Handle {
    pub(crate) const fn new(bits: u32) -> Handle {
        Handle(bits as HandleBits)
    }

    /// A predefined handle that this ABI lacks.
    #[allow(dead_code, reason = "one ABI may have them all")]
    pub(crate) const fn absent(number: u32) -> Handle {
        Handle::new(0xbfff_0000 | number)
    }

    pub(crate) fn is_absent(self) -> bool {
        self.0 >> 16 == 0xbfff
    }

    #[inline]
    pub(crate) fn made(kind: Kind, generation: u32, index: usize) -> Result<Handle> {
        ensure!(
            index < 1 << INDEX_BITS,
            ERR_NO_MEM,
            "a rank can have {} handles of one kind",
            1 << INDEX_BITS
        );
        let top = (0b11_0000 | kind as u32) << GENERATION_BITS | (generation % (1 << GENERATION_BITS));
        Ok(Handle::new(top << INDEX_BITS | index as u32))
    }

    /// The one of the next generation, for the same place.
    #[inline]
    pub(crate) fn successor(self) -> Handle {
        let field = ((1 << GENERATION_BITS) - 1) << INDEX_BITS;
        Handle::new(self.bits() & !field | self.bits().wrapping_add(1 << INDEX_BITS) & field)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize % (1 << INDEX_BITS)
    }

    #[inline]
    #[allow(clippy::unnecessary_cast, reason = "the width differs by ABI")]
    pub(crate) fn bits(self) -> u32 {
        self.0 as u32
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl From<Handle> for usize {
    fn from(handle: Handle) -> usize {
        handle.0 as usize
    }
}

impl<T: Object> Table<T> {
    pub(crate) const fn new() -> Table<T> {
        Table(RwLock::new(Entries { slab: Slab::new(), generation: 0 }))
    }

    /// `make` runs under the table's lock.
    pub(crate) fn insert(&self, make: impl FnOnce(Handle) -> Arc<T>) -> Result<Handle> {
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        entries.generation = entries.generation.wrapping_add(1);
        let handle = Handle::made(T::KIND, entries.generation, entries.slab.vacant_key())?;
        entries.slab.insert(Entry { object: make(handle), handle, references: 1 });
        Ok(handle)
    }

    /// Adds a reference, unless the handle is predefined.
    pub(crate) fn retain(&self, handle: Handle) {
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        entries.find(handle).into_iter().for_each(|entry| entry.references += 1);
    }

    pub(crate) fn release(&self, handle: Handle) {
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let Some(entry) = entries.find(handle) else { return };
        entry.references -= 1;
        let last = (entry.references == 0).then(|| entries.slab.remove(handle.index()));
        // Dropping an object may run the application's code.
        drop((entries, last));
    }

    fn get(&self, handle: Handle) -> Result<Arc<T>> {
        let entries = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let entry = entries.slab.get(handle.index()).filter(|entry| entry.handle == handle);
        entry.map(|entry| entry.object.clone()).ok_or_else(|| refusal::<T>(handle))
    }
}

impl<T> Entries<T> {
    fn find(&mut self, handle: Handle) -> Option<&mut Entry<T>> {
        self.slab.get_mut(handle.index()).filter(|entry| entry.handle == handle)
    }
}

impl<T: Object> Held<T> {
    pub(crate) fn new(handle: Handle) -> Result<Held<T>> {
        Ok(Held::retaining(handle, T::get(handle)?))
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handle
    }

    fn retaining(handle: Handle, object: Ref<T>) -> Held<T> {
        if matches!(object, Cow::Owned(_)) {
            T::table().retain(handle);
        }
        Held { handle, object }
    }
}

impl<T: Object> std::ops::Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.object
    }
}

impl<T: Object> Clone for Held<T> {
    fn clone(&self) -> Held<T> {
        Held::retaining(self.handle, self.object.clone())
    }
}

impl<T: Object> Drop for Held<T> {
    fn drop(&mut self) {
        if matches!(self.object, Cow::Owned(_)) {
            T::table().release(self.handle);
        }
    }
}

impl<T: Object> FromC<Handle> for Ref<T> {
    #[inline(always)]
    unsafe fn from_c(handle: Handle) -> Result<Ref<T>> {
        T::get(handle)
    }
}

pub(crate) fn to_int(handle: impl Into<usize>) -> i32 {
    handle.into() as i32
}

pub(crate) fn from_int(number: i32) -> Handle {
    Handle::new(number as u32)
}

pub(crate) fn file_from_int(number: i32) -> usize {
    from_int(number).into()
}

#[cold]
fn refusal<T: Object>(handle: Handle) -> Error {
    let (noun, class) = T::NOUN;
    Error::new(
        class,
        match T::predefined(handle) {
            _ if handle == T::NULL => format!("the {noun} is the null handle"),
            Ok(Some(_)) => format!("a predefined {noun} cannot be freed"),
            _ => format!("{handle} is no {noun}, or one that has been freed"),
        },
    )
}
