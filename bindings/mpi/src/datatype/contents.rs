//! The arguments that a datatype was made from, which a program can ask for.

use super::Datatype;
use super::layout::Layout;
use crate::abi::*;
use crate::arguments::{ListOut, Out};
use crate::errors::Result;
use crate::handles::{Handle, Ref};

#[derive(Default)]
pub(crate) struct Recipe {
    combiner: i32,
    /// The constructor was called in its large-count form.
    is_large: bool,
    integers: Vec<i32>,
    addresses: Vec<i64>,
    large_counts: Vec<i64>,
    datatypes: Vec<Ref<Datatype>>,
}

impl Recipe {
    pub(super) fn new(combiner: i32) -> Recipe {
        Recipe { combiner, ..Recipe::default() }
    }

    pub(super) fn of_form(combiner: i32, is_large: bool) -> Recipe {
        Recipe { is_large, ..Recipe::new(combiner) }
    }

    pub(super) fn integers(mut self, values: &[i32]) -> Recipe {
        self.integers.extend(values);
        self
    }

    /// These are integers, except in the large-count form.
    pub(super) fn counts(mut self, values: &[i64]) -> Recipe {
        match self.is_large {
            true => self.large_counts.extend(values),
            false => self.integers.extend(values.iter().map(|&value| value as i32)),
        }
        self
    }

    /// These are addresses, except in the large-count form.
    pub(super) fn offsets(mut self, values: &[i64]) -> Recipe {
        if self.is_large { &mut self.large_counts } else { &mut self.addresses }.extend(values);
        self
    }

    pub(super) fn datatypes(mut self, datatypes: impl IntoIterator<Item = Ref<Datatype>>) -> Recipe {
        self.datatypes.extend(datatypes);
        self
    }

    /// Gives the application the datatype that results.
    pub(super) fn publish(self, layout: Layout, out: Out<Handle>) -> Result<()> {
        Datatype::create(layout.into(), self.into(), false).map(|handle| out.set(handle))
    }

    pub(super) fn is_predefined(&self) -> bool {
        [COMBINER_NAMED, COMBINER_F90_INTEGER, COMBINER_F90_REAL, COMBINER_F90_COMPLEX]
            .contains(&self.combiner)
    }

    fn lens(&self) -> [i64; 4] {
        [self.integers.len(), self.addresses.len(), self.large_counts.len(), self.datatypes.len()]
            .map(|len| len as i64)
    }

    fn check_small(&self) -> Result<()> {
        ensure!(!self.is_large, ERR_TYPE, "the datatype was made with large counts: use the call's _c form");
        Ok(())
    }
}

pub(crate) fn type_get_envelope(
    datatype: Ref<Datatype>,
    integers: Out<i32>,
    addresses: Out<i32>,
    datatypes: Out<i32>,
    combiner: Out<i32>,
) -> Result<()> {
    datatype.recipe.check_small()?;
    let [first, second, _, third] = datatype.recipe.lens();
    [(integers, first), (addresses, second), (datatypes, third)]
        .iter()
        .for_each(|(out, len)| out.set(*len as i32));
    combiner.set(datatype.recipe.combiner);
    Ok(())
}

pub(crate) fn type_get_envelope_c(
    datatype: Ref<Datatype>,
    integers: Out<i64>,
    addresses: Out<i64>,
    large_counts: Out<i64>,
    datatypes: Out<i64>,
    combiner: Out<i32>,
) -> Result<()> {
    [integers, addresses, large_counts, datatypes]
        .iter()
        .zip(datatype.recipe.lens())
        .for_each(|(out, len)| out.set(len));
    combiner.set(datatype.recipe.combiner);
    Ok(())
}

pub(crate) fn type_get_contents(
    datatype: Ref<Datatype>,
    most_integers: i64,
    most_addresses: i64,
    most_datatypes: i64,
    integers: ListOut<i32>,
    addresses: ListOut<i64>,
    datatypes: ListOut<Handle>,
) -> Result<()> {
    datatype.recipe.check_small()?;
    type_get_contents_c(
        datatype,
        most_integers,
        most_addresses,
        0,
        most_datatypes,
        integers,
        addresses,
        addresses,
        datatypes,
    )
}

pub(crate) fn type_get_contents_c(
    datatype: Ref<Datatype>,
    most_integers: i64,
    most_addresses: i64,
    most_large_counts: i64,
    most_datatypes: i64,
    integers: ListOut<i32>,
    addresses: ListOut<i64>,
    large_counts: ListOut<i64>,
    datatypes: ListOut<Handle>,
) -> Result<()> {
    let recipe = &datatype.recipe;
    ensure!(recipe.combiner != COMBINER_NAMED, ERR_TYPE, "a named datatype has no contents");
    let rooms = [most_integers, most_addresses, most_large_counts, most_datatypes];
    let fits = recipe.lens().into_iter().zip(rooms).all(|(len, room)| len <= room);
    ensure!(fits, ERR_ARG, "an array is shorter than the datatype's envelope says");
    integers.fill(&recipe.integers)?;
    addresses.fill(&recipe.addresses)?;
    large_counts.fill(&recipe.large_counts)?;
    for (out, part) in datatypes.first(recipe.datatypes.len())?.iter().zip(&recipe.datatypes) {
        // The application frees each that is not predefined, and may have freed the original.
        out.set(match part.recipe.is_predefined() {
            true => part.handle,
            false => Datatype::create(part.layout.clone(), part.recipe.clone(), part.is_committed())?,
        });
    }
    Ok(())
}
