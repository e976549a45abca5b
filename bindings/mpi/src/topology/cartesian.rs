//! Grids, whose ranks are numbered in C's order.

use std::cell::Cell;

use super::{Topology, first_ranks, map};
use crate::abi::{COMM_NULL, PROC_NULL};
use crate::arguments::{List, ListOut, Out, length};
use crate::comm::Comm;
use crate::errors::Result;
use crate::handles::{Handle, Ref};

pub(crate) struct Grid(Vec<Dimension>);

#[derive(Clone, Copy)]
struct Dimension {
    size: i32,
    is_periodic: bool,
}

impl Grid {
    /// Below and above in each dimension.
    pub(super) fn neighbours(&self, rank: usize) -> impl Iterator<Item = i32> {
        (0..self.0.len()).flat_map(move |dimension| [-1, 1].map(|step| self.shifted(rank, dimension, step)))
    }

    fn new(dimensions: i32, sizes: List<i32>, periods: List<i32>) -> Result<Grid> {
        let len = dimension_count(dimensions)?;
        let (sizes, periods) = (sizes.first(len)?, periods.first(len)?);
        ensure!(sizes.iter().all(|&size| size > 0), ERR_DIMS, "a grid cannot have the sizes {sizes:?}");
        Ok(Grid(
            sizes
                .iter()
                .zip(periods)
                .map(|(&size, &period)| Dimension { size, is_periodic: period != 0 })
                .collect(),
        ))
    }

    fn of(comm: &Comm) -> Result<&Grid> {
        let Some(Topology::Cartesian(grid)) = comm.topology() else {
            return Err(error!(ERR_TOPOLOGY, "the communicator has no Cartesian topology"));
        };
        Ok(grid)
    }

    fn size(&self) -> usize {
        self.0.iter().fold(1, |size: usize, dimension| size.saturating_mul(dimension.size as usize))
    }

    fn coordinates(&self, rank: usize) -> Vec<i32> {
        let mut stride = self.size() as i32;
        let coordinate = |dimension: &Dimension| {
            stride /= dimension.size;
            rank as i32 / stride % dimension.size
        };
        self.0.iter().map(coordinate).collect()
    }

    /// `None` is off the grid.
    fn rank_at(&self, coordinates: impl IntoIterator<Item = i64>) -> Option<i32> {
        self.0.iter().zip(coordinates).try_fold(0, |rank, (&Dimension { size, is_periodic }, place)| {
            let wrapped = place.rem_euclid(size.into());
            (is_periodic || wrapped == place).then(|| rank * size + wrapped as i32)
        })
    }

    fn shifted(&self, rank: usize, dimension: usize, step: i64) -> i32 {
        let mut coordinates: Vec<i64> = self.coordinates(rank).into_iter().map(i64::from).collect();
        coordinates[dimension] += step;
        self.rank_at(coordinates).unwrap_or(PROC_NULL)
    }
}

pub(crate) fn dims_create(nodes: i32, dimensions: i32, sizes: ListOut<i32>) -> Result<()> {
    let sizes = sizes.first(dimension_count(dimensions)?)?;
    ensure!(nodes > 0, ERR_ARG, "a grid cannot have {nodes} places");
    let (free, fixed): (Vec<_>, Vec<_>) = sizes.iter().partition(|size| size.get() == 0);
    let divide = |rest: i32, size: i32| (size > 0 && rest % size == 0).then(|| rest / size);
    let factors = fixed.into_iter().map(Cell::get).try_fold(nodes, divide).and_then(|rest| {
        let small = (1..=rest.isqrt()).filter(|divisor| rest % divisor == 0);
        let divisors: Vec<i32> = small.clone().chain(small.rev().map(|divisor| rest / divisor)).collect();
        balanced(rest, free.len(), &divisors)
    });
    let factors =
        factors.ok_or_else(|| error!(ERR_DIMS, "no grid with the given sizes has {nodes} places"))?;
    free.iter()
        .zip(factors.into_iter().rev().chain(std::iter::repeat(1)))
        .for_each(|(out, size)| out.set(size));
    Ok(())
}

pub(crate) fn cart_create(
    comm: Ref<Comm>,
    dimensions: i32,
    sizes: List<i32>,
    periods: List<i32>,
    _may_reorder: bool,
    out: Out<Handle>,
) -> Result<()> {
    out.set(COMM_NULL);
    let grid = Grid::new(dimensions, sizes, periods)?;
    comm.publish_part(&first_ranks(&comm, grid.size())?, Some(Topology::Cartesian(grid)), out)
}

pub(crate) fn cart_map(
    comm: Ref<Comm>,
    dimensions: i32,
    sizes: List<i32>,
    periods: List<i32>,
    rank: Out<i32>,
) -> Result<()> {
    map(&comm, Grid::new(dimensions, sizes, periods)?.size(), rank)
}

pub(crate) fn cart_sub(comm: Ref<Comm>, remains: List<i32>, out: Out<Handle>) -> Result<()> {
    let grid = Grid::of(&comm)?;
    let (remains, own) = (remains.first(grid.0.len())?, grid.coordinates(comm.rank()));
    let is_in_part = |&rank: &usize| {
        grid.coordinates(rank)
            .iter()
            .zip(&own)
            .zip(remains)
            .all(|((theirs, own), &remains)| remains != 0 || theirs == own)
    };
    let part = Grid(
        grid.0.iter().zip(remains).filter(|(_, remains)| **remains != 0).map(|(&kept, _)| kept).collect(),
    );
    comm.publish_part(
        &(0..comm.size()).filter(is_in_part).collect::<Vec<_>>(),
        Some(Topology::Cartesian(part)),
        out,
    )
}

pub(crate) fn cartdim_get(comm: Ref<Comm>, dimensions: Out<i32>) -> Result<()> {
    Grid::of(&comm).map(|grid| dimensions.set(grid.0.len() as i32))
}

pub(crate) fn cart_get(
    comm: Ref<Comm>,
    room: i32,
    sizes: ListOut<i32>,
    periods: ListOut<i32>,
    own: ListOut<i32>,
) -> Result<()> {
    let (rank, grid) = (comm.rank() as i32, &Grid::of(&comm)?.0);
    cart_coords(comm.clone(), rank, room, own)?;
    sizes.fill(&grid.iter().map(|dimension| dimension.size).collect::<Vec<_>>())?;
    periods.fill(&grid.iter().map(|dimension| dimension.is_periodic.into()).collect::<Vec<_>>())
}

pub(crate) fn cart_rank(comm: Ref<Comm>, coordinates: List<i32>, rank: Out<i32>) -> Result<()> {
    let grid = Grid::of(&comm)?;
    let coordinates = coordinates.first(grid.0.len())?;
    let found = grid.rank_at(coordinates.iter().map(|&place| place.into()));
    found.map(|found| rank.set(found)).ok_or_else(|| error!(ERR_ARG, "{coordinates:?} is off the grid"))
}

pub(crate) fn cart_coords(comm: Ref<Comm>, rank: i32, room: i32, coordinates: ListOut<i32>) -> Result<()> {
    let grid = Grid::of(&comm)?;
    ensure!(length(room)? >= grid.0.len(), ERR_ARG, "the grid has {} dimensions, not {room}", grid.0.len());
    coordinates.fill(&grid.coordinates(comm.group().rank(rank)?))
}

pub(crate) fn cart_shift(
    comm: Ref<Comm>,
    dimension: i32,
    step: i64,
    source: Out<i32>,
    dest: Out<i32>,
) -> Result<()> {
    let grid = Grid::of(&comm)?;
    ensure!((0..grid.0.len() as i32).contains(&dimension), ERR_DIMS, "the grid has no dimension {dimension}");
    source.set(grid.shifted(comm.rank(), dimension as usize, -step));
    dest.set(grid.shifted(comm.rank(), dimension as usize, step));
    Ok(())
}

fn dimension_count(dimensions: i32) -> Result<usize> {
    dimensions.try_into().map_err(|_| error!(ERR_DIMS, "a grid cannot have {dimensions} dimensions"))
}

/// At most `len` of the rising `divisors` whose product is `rest`, in rising order and with no ones. The largest is as small as
/// it can be, and then the next.
fn balanced(rest: i32, len: usize, divisors: &[i32]) -> Option<Vec<i32>> {
    if rest == 1 {
        return Some(Vec::new());
    }
    let suffices = |factor: i32| factor.checked_pow(len as u32).is_none_or(|power| power >= rest);
    // What the small divisors leave over must be taken by a large one.
    let leftover = |limit: usize| {
        divisors[1..=limit].iter().fold(rest, |rest, &factor| {
            std::iter::successors(Some(rest), |rest| (rest % factor == 0).then(|| rest / factor))
                .last()
                .unwrap_or(rest)
        })
    };
    let mut candidates =
        divisors.iter().enumerate().filter(|&(_, &factor)| rest % factor == 0 && suffices(factor));
    candidates.find_map(|(place, &factor)| {
        let lower =
            (leftover(place) == 1).then(|| balanced(rest / factor, len - 1, &divisors[..=place]))??;
        Some([lower, vec![factor]].concat())
    })
}
