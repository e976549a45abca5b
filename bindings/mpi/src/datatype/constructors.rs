//! Datatypes that are made of blocks of others.

use super::Datatype;
use super::contents::Recipe;
use super::layout::{Block, Layout, multiply};
use crate::abi::*;
use crate::arguments::{Counts, List, Out, count};
use crate::attributes::Cached;
use crate::errors::Result;
use crate::handles::{Handle, Object, Ref};

type Old = Ref<Datatype>;

pub(crate) fn type_contiguous(len: i64, old: Old, out: Out<Handle>, is_large: bool) -> Result<()> {
    let layout = Layout::new([Block::new(0, len, &old.layout)])?;
    Recipe::of_form(COMBINER_CONTIGUOUS, is_large).counts(&[len]).datatypes([old]).publish(layout, out)
}

pub(crate) fn type_vector(
    len: i64,
    each: i64,
    stride: i64,
    old: Old,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let layout = strided(len, each, multiply(stride, old.layout.extent_bytes())?, &old)?;
    Recipe::of_form(COMBINER_VECTOR, is_large)
        .counts(&[len, each, stride])
        .datatypes([old])
        .publish(layout, out)
}

pub(crate) fn type_create_hvector(
    len: i64,
    each: i64,
    stride_bytes: i64,
    old: Old,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let layout = strided(len, each, stride_bytes, &old)?;
    let recipe = Recipe::of_form(COMBINER_HVECTOR, is_large).counts(&[len, each]).offsets(&[stride_bytes]);
    recipe.datatypes([old]).publish(layout, out)
}

pub(crate) fn type_indexed(
    len: i64,
    lens: Counts,
    places: Counts,
    old: Old,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let (lens, places) = (lens.first(count(len)?)?, places.first(count(len)?)?);
    let layout = listed(lens.iter().copied(), &in_bytes(&places, &old)?, &old)?;
    let recipe = Recipe::of_form(COMBINER_INDEXED, is_large).counts(&[len]).counts(&lens).counts(&places);
    recipe.datatypes([old]).publish(layout, out)
}

pub(crate) fn type_create_hindexed(
    len: i64,
    lens: Counts,
    offsets: Counts,
    old: Old,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let (lens, offsets) = (lens.first(count(len)?)?, offsets.first(count(len)?)?);
    let layout = listed(lens.iter().copied(), &offsets, &old)?;
    let recipe = Recipe::of_form(COMBINER_HINDEXED, is_large).counts(&[len]).counts(&lens).offsets(&offsets);
    recipe.datatypes([old]).publish(layout, out)
}

pub(crate) fn type_create_indexed_block(
    len: i64,
    each: i64,
    places: Counts,
    old: Old,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let places = places.first(count(len)?)?;
    let layout = listed(std::iter::repeat(count(each)? as i64), &in_bytes(&places, &old)?, &old)?;
    let recipe = Recipe::of_form(COMBINER_INDEXED_BLOCK, is_large).counts(&[len, each]).counts(&places);
    recipe.datatypes([old]).publish(layout, out)
}

pub(crate) fn type_create_hindexed_block(
    len: i64,
    each: i64,
    offsets: Counts,
    old: Old,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let offsets = offsets.first(count(len)?)?;
    let layout = listed(std::iter::repeat(count(each)? as i64), &offsets, &old)?;
    let recipe = Recipe::of_form(COMBINER_HINDEXED_BLOCK, is_large).counts(&[len, each]).offsets(&offsets);
    recipe.datatypes([old]).publish(layout, out)
}

pub(crate) fn type_create_struct(
    len: i64,
    lens: Counts,
    offsets: Counts,
    handles: List<Handle>,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let (lens, offsets) = (lens.first(count(len)?)?, offsets.first(count(len)?)?);
    let olds =
        handles.first(lens.len())?.iter().map(|&handle| Datatype::get(handle)).collect::<Result<Vec<_>>>()?;
    let blocks =
        olds.iter().enumerate().map(|(place, old)| Block::new(offsets[place], lens[place], &old.layout));
    let layout = Layout::new(blocks)?.padded()?;
    let recipe = Recipe::of_form(COMBINER_STRUCT, is_large).counts(&[len]).counts(&lens).offsets(&offsets);
    recipe.datatypes(olds).publish(layout, out)
}

pub(crate) fn type_create_resized(
    old: Old,
    lower: i64,
    extent: i64,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let layout = Layout::new([Block::new(0, 1, &old.layout)])?.resized(lower, extent)?;
    Recipe::of_form(COMBINER_RESIZED, is_large)
        .offsets(&[lower, extent])
        .datatypes([old])
        .publish(layout, out)
}

pub(crate) fn type_dup(old: Old, out: Out<Handle>) -> Result<()> {
    let recipe = Recipe::new(COMBINER_DUP).datatypes([old.clone()]);
    out.set(Datatype::create(Layout::repeated(1, 0, &old.layout)?, recipe.into(), old.is_committed())?);
    Datatype::get(out.get())?.copy_attributes(&old).inspect_err(|_| _ = super::type_free(out))
}

fn strided(len: i64, each: i64, stride_bytes: i64, old: &Datatype) -> Result<Layout> {
    let inner = Layout::repeated(each, old.layout.extent_bytes(), &old.layout)?;
    Layout::new([Block { offset_bytes: 0, count: len, stride_bytes, inner }])
}

fn listed(lens: impl Iterator<Item = i64>, offsets: &[i64], old: &Datatype) -> Result<Layout> {
    Layout::new(offsets.iter().zip(lens).map(|(&offset, len)| Block::new(offset, len, &old.layout)))
}

fn in_bytes(places: &[i64], old: &Datatype) -> Result<Vec<i64>> {
    places.iter().map(|&place| multiply(place, old.layout.extent_bytes())).collect()
}
