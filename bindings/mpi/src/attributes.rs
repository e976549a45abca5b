//! The values that an application caches on communicators and datatypes, and their keys.
//!
//! No lock is held while a callback runs, since callbacks call MPI.

use std::any::TypeId;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::arguments::{Address, Out};
use crate::callbacks::AttributeCallbacks;
use crate::errors::{Result, codes};
use crate::handles::{Handle, Held, Kind, Object, Ref, Table, from_int, to_int};
use crate::job::Job;
use crate::lock;

/// How C sets and gets a value. MPICH's wrappers for Fortran give another number, which says that it is an integer. C then
/// sees the integer's address.
pub(crate) const POINTER: i32 = 0;

/// An object that has attributes.
pub(crate) trait Cached: Object {
    fn attributes(&self) -> &Attributes;
    fn own_handle(&self) -> Handle;

    /// Copies those of `original` that their callbacks want copied.
    fn copy_attributes(&self, original: &Self) -> Result<()> {
        let all = lock(&original.attributes().0).clone();
        for Attribute { key, kind, value } in all.iter().map(|attribute| &**attribute) {
            let (owner, number) = (original.own_handle(), to_int(key.handle()));
            if let Some(copy) = key.callbacks.copy(owner, number, *kind, value)? {
                // A function of C's may hand back the address that it was given.
                let value = if copy == Address::of(value) { *value } else { copy };
                lock(&self.attributes().0).push(Arc::new(Attribute { key: key.clone(), kind: *kind, value }));
            }
        }
        Ok(())
    }

    /// Deletes them all, newest first.
    fn delete_attributes(&self) -> Result<()> {
        let newest = || lock(&self.attributes().0).last().cloned();
        std::iter::from_fn(newest).try_for_each(|attribute| delete(self, &attribute))
    }
}

/// Oldest first.
#[derive(Default)]
pub(crate) struct Attributes(Mutex<Vec<Arc<Attribute>>>);

struct Attribute {
    key: Held<Keyval>,
    kind: i32,
    value: Address,
}

pub(crate) struct Keyval {
    /// The kind of object that it is for.
    owner: TypeId,
    callbacks: AttributeCallbacks,
    /// The application has let go of it. Attributes keep it valid, and some programs then free it again.
    is_freed: AtomicBool,
}

impl Object for Keyval {
    const KIND: Kind = Kind::Keyval;
    const NULL: Handle = Handle::new(KEYVAL_INVALID as u32);
    const NOUN: (&str, i32) = ("attribute key", ERR_KEYVAL);

    fn table() -> &'static Table<Keyval> {
        static TABLE: Table<Keyval> = Table::new();
        &TABLE
    }
}

pub(crate) fn create_keyval<T: Cached>(
    copy: Address,
    delete: Address,
    out: Out<i32>,
    state: Address,
) -> Result<()> {
    let callbacks = AttributeCallbacks::new(copy, delete, state);
    let keyval = Keyval { owner: TypeId::of::<T>(), callbacks, is_freed: AtomicBool::new(false) };
    Keyval::table().insert(|_| Arc::new(keyval)).map(|handle| out.set(to_int(handle)))
}

pub(crate) fn free_keyval<T: Cached>(key: Out<i32>) -> Result<()> {
    let keyval = keyval::<T>(key.get())?;
    if !keyval.is_freed.swap(true, Ordering::Relaxed) {
        Keyval::table().release(keyval.handle());
    }
    key.set(KEYVAL_INVALID);
    Ok(())
}

pub(crate) fn set_attr<T: Cached>(object: Ref<T>, key: i32, value: Address, kind: i32) -> Result<()> {
    let key = keyval::<T>(key)?;
    find(&**object, &key).map_or(Ok(()), |earlier| delete(&**object, &earlier))?;
    lock(&object.attributes().0).push(Arc::new(Attribute { key, kind, value }));
    Ok(())
}

pub(crate) fn get_attr<T: Cached>(
    object: Ref<T>,
    key: i32,
    out: Out<Address>,
    flag: Out<i32>,
    kind: i32,
) -> Result<()> {
    // In MPICH's ABI, Fortran's number for a predefined key is one more than C's.
    let as_fortran =
        || predefined(key.wrapping_sub(1)).filter(|_| cfg!(mpich)).map(|number| (number, !POINTER));
    let own = predefined(key).map(|number| (number, kind)).or_else(as_fortran);
    let value = match own.filter(|_| matches!(T::KIND, Kind::Comm)) {
        Some((number, POINTER)) => Some(Address::of(number)),
        Some((number, _)) => Some(Address::NULL.plus(number.load(Ordering::Relaxed).into())),
        None => find(&**object, &keyval::<T>(key)?)
            .map(|found| if kind == POINTER { seen_by_c(found.kind, &found.value) } else { found.value }),
    };
    flag.set(value.is_some().into());
    value.inspect(|&value| out.set(value));
    Ok(())
}

pub(crate) fn delete_attr<T: Cached>(object: Ref<T>, key: i32) -> Result<()> {
    find(&**object, &keyval::<T>(key)?).map_or(Ok(()), |attribute| delete(&**object, &attribute))
}

#[cfg(mpich)]
pub(crate) fn mpir_dup_fn(
    _: Handle,
    _: i32,
    _: Address,
    value: Address,
    copy: Out<Address>,
    flag: Out<i32>,
) -> Result<()> {
    copy.set(value);
    flag.set(1);
    Ok(())
}

#[cfg(mpich)]
pub(crate) fn mpii_keyval_set_proxy(key: i32, copy: Address, delete: Address) -> Result<()> {
    Keyval::get(from_int(key)).map(|keyval| keyval.callbacks.set_proxies([copy, delete]))
}

/// The attributes that every communicator has.
fn predefined(key: i32) -> Option<&'static AtomicI32> {
    static HIGHEST_TAG: AtomicI32 = AtomicI32::new(i32::MAX);
    static NO_RANK: AtomicI32 = AtomicI32::new(PROC_NULL);
    static ANY_RANK: AtomicI32 = AtomicI32::new(ANY_SOURCE);
    static ZERO: AtomicI32 = AtomicI32::new(0);
    static RANKS: AtomicI32 = AtomicI32::new(0);
    Some(match key {
        TAG_UB => &HIGHEST_TAG,
        HOST => &NO_RANK,
        IO => &ANY_RANK,
        WTIME_IS_GLOBAL | APPNUM => &ZERO,
        LASTUSEDCODE => &codes::LAST_USED,
        UNIVERSE_SIZE => {
            RANKS.store(Job::get().ok()?.root().size() as i32, Ordering::Relaxed);
            &RANKS
        }
        _ => return None,
    })
}

fn keyval<T: Cached>(key: i32) -> Result<Held<Keyval>> {
    ensure!(
        predefined(key).is_none(),
        ERR_KEYVAL,
        "the attribute is predefined, and can only be read from a communicator"
    );
    let keyval = Held::<Keyval>::new(from_int(key))?;
    ensure!(keyval.owner == TypeId::of::<T>(), ERR_KEYVAL, "the key was not made for a {}", T::NOUN.0);
    Ok(keyval)
}

fn find(object: &impl Cached, key: &Held<Keyval>) -> Option<Arc<Attribute>> {
    lock(&object.attributes().0).iter().find(|attribute| attribute.key.handle() == key.handle()).cloned()
}

/// It stays if its callback fails.
fn delete(object: &impl Cached, attribute: &Arc<Attribute>) -> Result<()> {
    let Attribute { key, kind, value } = &**attribute;
    key.callbacks.delete(object.own_handle(), to_int(key.handle()), *kind, value)?;
    lock(&object.attributes().0).retain(|other| !Arc::ptr_eq(other, attribute));
    Ok(())
}

pub(crate) fn seen_by_c(kind: i32, value: &Address) -> Address {
    if kind == POINTER { *value } else { Address::of(value) }
}
