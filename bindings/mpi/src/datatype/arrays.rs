//! Datatypes for a part of an array of several dimensions.

use std::sync::Arc;

use super::Datatype;
use super::contents::Recipe;
use super::layout::{Block, Layout, multiply};
use crate::abi::*;
use crate::arguments::{Counts, List, Out, length};
use crate::errors::Result;
use crate::handles::{Handle, Ref};

/// The indices of one dimension that belong to the part: `each` in a row from `first` on, and again after every `period`.
struct Selection {
    size: i64,
    first: i64,
    each: i64,
    period: i64,
}

pub(crate) fn type_create_subarray(
    dimensions: i32,
    sizes: Counts,
    subsizes: Counts,
    starts: Counts,
    order: i32,
    old: Ref<Datatype>,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let len = length(dimensions)?;
    let (sizes, subsizes, starts) = (sizes.first(len)?, subsizes.first(len)?, starts.first(len)?);
    let select = |dimension: usize| {
        let (size, each, first) = (sizes[dimension], subsizes[dimension], starts[dimension]);
        let fits = (0..=size).contains(&each) && (0..=size - each).contains(&first);
        ensure!(
            fits,
            ERR_ARG,
            "in dimension {dimension}, {each} elements from {first} on are not among {size}"
        );
        Ok(Selection { size, first, each, period: size })
    };
    let layout = part_of_array((0..len).map(select).collect::<Result<_>>()?, order, &old.layout)?;
    let recipe = Recipe::of_form(COMBINER_SUBARRAY, is_large).integers(&[dimensions]);
    recipe
        .counts(&sizes)
        .counts(&subsizes)
        .counts(&starts)
        .integers(&[order])
        .datatypes([old])
        .publish(layout, out)
}

pub(crate) fn type_create_darray(
    ranks: i32,
    rank: i32,
    dimensions: i32,
    sizes: Counts,
    kinds: List<i32>,
    arguments: List<i32>,
    grid: List<i32>,
    order: i32,
    old: Ref<Datatype>,
    out: Out<Handle>,
    is_large: bool,
) -> Result<()> {
    let len = length(dimensions)?;
    let (sizes, kinds, arguments, grid) =
        (sizes.first(len)?, kinds.first(len)?, arguments.first(len)?, grid.first(len)?);
    ensure!((0..ranks).contains(&rank), ERR_RANK, "rank {rank} is not among {ranks}");
    let product =
        grid.iter().try_fold(1, |product: i32, &side| product.checked_mul(side).filter(|_| side > 0));
    ensure!(product == Some(ranks), ERR_ARG, "a grid of {grid:?} does not have {ranks} places");
    let select = |dimension: usize| {
        let (size, side) = (sizes[dimension], i64::from(grid[dimension]));
        ensure!(size >= 0, ERR_ARG, "dimension {dimension} has a size of {size}");
        let least_block = (size as u64).div_ceil(side as u64) as i64;
        let each = match (kinds[dimension], arguments[dimension]) {
            (DISTRIBUTE_NONE, _) => size,
            (DISTRIBUTE_BLOCK, DISTRIBUTE_DFLT_DARG) => least_block,
            (DISTRIBUTE_CYCLIC, DISTRIBUTE_DFLT_DARG) => 1,
            (DISTRIBUTE_BLOCK, each) if i64::from(each) >= least_block => each.into(),
            (DISTRIBUTE_CYCLIC, each @ 1..) => each.into(),
            (kind, each) => {
                return Err(error!(
                    ERR_ARG,
                    "{kind} with blocks of {each} cannot distribute {size} elements"
                ));
            }
        };
        // The grid is in C's order, whatever the array's.
        let place = i64::from(rank / grid[dimension + 1..].iter().product::<i32>()) % side;
        Ok(Selection { size, first: multiply(place, each)?.min(size), each, period: multiply(each, side)? })
    };
    let layout = part_of_array((0..len).map(select).collect::<Result<_>>()?, order, &old.layout)?;
    let recipe =
        Recipe::of_form(COMBINER_DARRAY, is_large).integers(&[ranks, rank, dimensions]).counts(&sizes);
    recipe
        .integers(kinds)
        .integers(arguments)
        .integers(grid)
        .integers(&[order])
        .datatypes([old])
        .publish(layout, out)
}

fn part_of_array(mut selections: Vec<Selection>, order: i32, element: &Arc<Layout>) -> Result<Layout> {
    ensure!(!selections.is_empty(), ERR_ARG, "an array needs a dimension");
    match order {
        ORDER_C => selections.reverse(),
        ORDER_FORTRAN => {}
        _ => return Err(error!(ERR_ARG, "{order} is neither MPI_ORDER_C nor MPI_ORDER_FORTRAN")),
    }
    let whole = Layout::new([Block::new(0, 1, element)])?;
    selections.iter().try_fold(whole, |inner, selection| selection.of(&Arc::new(inner)))
}

impl Selection {
    /// Its extent is that of the whole dimension.
    fn of(&self, inner: &Arc<Layout>) -> Result<Layout> {
        let (&Selection { size, first, each, period }, extent) = (self, inner.extent_bytes());
        let whole_bytes = multiply(size, extent)?;
        let count = if each > 0 && size - first >= each { (size - first - each) / period + 1 } else { 0 };
        let tail = first.saturating_add(count.saturating_mul(period)).min(size);
        let full = Block {
            offset_bytes: first * extent,
            count,
            stride_bytes: period.min(size) * extent,
            inner: Layout::repeated(each.min(size), extent, inner)?,
        };
        Layout::new([full, Block::new(tail * extent, each.min(size - tail), inner)])?.resized(0, whole_bytes)
    }
}
