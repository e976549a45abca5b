//! Datatypes: their handles, and what a program can ask about one.

pub(crate) mod arrays;
pub(crate) mod constructors;
pub(crate) mod contents;
pub(crate) mod external;
pub(crate) mod layout;
pub(crate) mod memory;
pub(crate) mod packing;
pub(crate) mod predefined;
pub(crate) mod scalar;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use self::contents::Recipe;
use self::layout::Layout;
use crate::abi::{DATATYPE_NULL, ERR_TYPE};
use crate::arguments::{CountOut, Out, Text, TextOut};
use crate::attributes::{Attributes, Cached};
use crate::errors::Result;
use crate::handles::{Handle, Kind, Object, Ref, Table};
use crate::name::Name;

pub(crate) struct Datatype {
    handle: Handle,
    layout: Arc<Layout>,
    recipe: Arc<Recipe>,
    is_committed: AtomicBool,
    name: Name,
    attributes: Attributes,
}

impl Object for Datatype {
    const KIND: Kind = Kind::Datatype;
    const NULL: Handle = DATATYPE_NULL;
    const NOUN: (&str, i32) = ("datatype", ERR_TYPE);

    fn table() -> &'static Table<Datatype> {
        static TABLE: Table<Datatype> = Table::new();
        &TABLE
    }

    #[inline(always)]
    fn predefined(handle: Handle) -> Result<Option<&'static Arc<Datatype>>> {
        Ok(predefined::find(handle))
    }
}

impl Cached for Datatype {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn own_handle(&self) -> Handle {
        self.handle
    }
}

impl Datatype {
    #[inline]
    pub(crate) fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// For a call that moves data.
    #[inline(always)]
    pub(crate) fn committed(handle: Handle) -> Result<Ref<Datatype>> {
        let datatype = Datatype::get(handle)?;
        ensure!(datatype.is_committed(), ERR_TYPE, "the datatype has not been committed");
        Ok(datatype)
    }

    fn new(handle: Handle, layout: Arc<Layout>, recipe: Arc<Recipe>, is_committed: bool) -> Datatype {
        let (name, attributes) = Default::default();
        Datatype { handle, layout, recipe, is_committed: is_committed.into(), name, attributes }
    }

    /// Makes one with a new handle.
    fn create(layout: Arc<Layout>, recipe: Arc<Recipe>, is_committed: bool) -> Result<Handle> {
        Datatype::table().insert(|handle| Arc::new(Datatype::new(handle, layout, recipe, is_committed)))
    }

    #[inline]
    fn is_committed(&self) -> bool {
        self.is_committed.load(Ordering::Relaxed)
    }
}

pub(crate) fn type_commit(handle: Out<Handle>) -> Result<()> {
    Datatype::get(handle.get()).map(|datatype| datatype.is_committed.store(true, Ordering::Relaxed))
}

pub(crate) fn type_free(handle: Out<Handle>) -> Result<()> {
    let datatype = Datatype::get(handle.get())?;
    ensure!(!datatype.recipe.is_predefined(), ERR_TYPE, "a predefined datatype cannot be freed");
    datatype.delete_attributes()?;
    Datatype::free(handle)
}

pub(crate) fn type_size(datatype: Ref<Datatype>, size: CountOut) -> Result<()> {
    size.set(datatype.layout.size_bytes());
    Ok(())
}

pub(crate) fn type_get_extent(datatype: Ref<Datatype>, lower: Out<i64>, extent: Out<i64>) -> Result<()> {
    lower.set(datatype.layout.bounds()[0]);
    type_extent(datatype, extent)
}

pub(crate) fn type_get_true_extent(datatype: Ref<Datatype>, lower: Out<i64>, extent: Out<i64>) -> Result<()> {
    let [start, end] = datatype.layout.true_bounds();
    lower.set(start);
    extent.set(end - start);
    Ok(())
}

pub(crate) fn type_extent(datatype: Ref<Datatype>, extent: Out<i64>) -> Result<()> {
    extent.set(datatype.layout.extent_bytes());
    Ok(())
}

#[cfg(mpich)]
pub(crate) fn type_lb(datatype: Ref<Datatype>, lower: Out<i64>) -> Result<()> {
    lower.set(datatype.layout.bounds()[0]);
    Ok(())
}

#[cfg(mpich)]
pub(crate) fn type_ub(datatype: Ref<Datatype>, upper: Out<i64>) -> Result<()> {
    upper.set(datatype.layout.bounds()[1]);
    Ok(())
}

pub(crate) fn type_set_name(datatype: Ref<Datatype>, name: Text) -> Result<()> {
    datatype.name.set(name);
    Ok(())
}

pub(crate) fn type_get_name(handle: Handle, name: TextOut, len: Out<i32>) -> Result<()> {
    match handle {
        DATATYPE_NULL => Name::new("MPI_DATATYPE_NULL").get(name, len),
        _ => Datatype::get(handle)?.name.get(name, len),
    }
}
