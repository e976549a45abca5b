//! Where a datatype's values lie: MPI's type map, as a tree whose size is that of the constructors' arguments.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::scalar::{Element, Scalar};
use crate::errors::Result;

/// Walking and dropping a tree both recurse. A constructor adds one or two levels, and an array's some for each dimension.
const MOST_LEVELS: u32 = 2048;

pub(crate) struct Layout {
    shape: Shape,
    size_bytes: i64,
    external_bytes: i64,
    scalar_count: i64,
    /// The first byte of data, and the end of the last. `None` if there is none.
    data: Option<[i64; 2]>,
    bounds: [Option<Bound>; 2],
    alignment: i64,
    /// The data lies in one piece, and in order.
    is_run: bool,
    /// What all of it is made of, if that is one thing.
    element: Option<Element>,
    levels: u32,
}

enum Shape {
    Scalar(Scalar),
    /// Only those that have data.
    Blocks(Vec<Block>),
}

/// Copies of a layout at even distances.
pub(crate) struct Block {
    pub(crate) offset_bytes: i64,
    pub(crate) count: i64,
    pub(crate) stride_bytes: i64,
    pub(crate) inner: Arc<Layout>,
}

/// A lower or an upper bound. One that the application has set counts before any that only follows from data.
#[derive(Clone, Copy)]
struct Bound {
    is_set: bool,
    offset_bytes: i64,
}

/// Pieces of memory of one length, at even distances.
#[derive(Clone, Copy)]
pub(crate) struct Runs {
    pub(crate) offset_bytes: i64,
    pub(crate) len_bytes: usize,
    pub(crate) count: usize,
    pub(crate) stride_bytes: i64,
}

impl Block {
    /// The copies lie one extent apart.
    pub(crate) fn new(offset_bytes: i64, count: i64, inner: &Arc<Layout>) -> Block {
        Block { offset_bytes, count, stride_bytes: inner.extent_bytes(), inner: inner.clone() }
    }

    /// Where the lowest and the highest copy begin.
    fn reach(&self) -> Result<[i64; 2]> {
        let last = add(self.offset_bytes, multiply(self.count - 1, self.stride_bytes)?)?;
        Ok([self.offset_bytes.min(last), self.offset_bytes.max(last)])
    }
}

impl Layout {
    const EMPTY: Layout = Layout {
        shape: Shape::Blocks(Vec::new()),
        size_bytes: 0,
        external_bytes: 0,
        scalar_count: 0,
        data: None,
        bounds: [None; 2],
        alignment: 1,
        is_run: true,
        element: None,
        levels: 0,
    };

    pub(crate) fn scalar(scalar: Scalar) -> Layout {
        let size_bytes = scalar.bytes as i64;
        Layout {
            shape: Shape::Scalar(scalar),
            size_bytes,
            external_bytes: scalar.external_bytes as i64,
            scalar_count: 1,
            data: Some([0, size_bytes]),
            bounds: [0, size_bytes].map(|offset_bytes| Some(Bound { is_set: false, offset_bytes })),
            alignment: scalar.part().bytes as i64,
            element: Some(Element::One(scalar)),
            ..Layout::EMPTY
        }
    }

    /// A C struct of a value and an index.
    pub(crate) fn pair(value: Scalar, index: Scalar) -> Layout {
        let places = [(0, value), (value.bytes.next_multiple_of(index.bytes), index)];
        let blocks =
            places.map(|(offset, scalar)| Block::new(offset as i64, 1, &Arc::new(Layout::scalar(scalar))));
        let layout = Layout::new(blocks).and_then(Layout::padded).expect("it is small");
        Layout { element: Some(Element::Pair(value, index)), ..layout }
    }

    /// `MPI_LB` or `MPI_UB`.
    pub(crate) fn marker(is_upper: bool) -> Layout {
        let bounds = [!is_upper, is_upper].map(|is_set| Some(Bound { is_set, offset_bytes: 0 }));
        Layout { bounds, ..Layout::EMPTY }
    }

    pub(crate) fn new(blocks: impl IntoIterator<Item = Block>) -> Result<Layout> {
        let (mut layout, mut kept) = (Layout::EMPTY, Vec::new());
        for block in blocks {
            ensure!(block.count >= 0, ERR_COUNT, "a count of {} is negative", block.count);
            layout.levels = layout.levels.max(block.inner.levels + 1);
            if block.count > 0 {
                layout.include(&block)?;
                kept.extend((block.inner.size_bytes > 0).then_some(block));
            }
        }
        ensure!(
            layout.levels <= MOST_LEVELS,
            ERR_TYPE,
            "a datatype may be nested {MOST_LEVELS} levels deep at most"
        );
        for [lower, upper] in [layout.bounds(), layout.true_bounds()] {
            upper.checked_sub(lower).ok_or_else(too_large)?;
        }
        Ok(Layout { shape: Shape::Blocks(kept), ..layout })
    }

    pub(crate) fn repeated(count: i64, stride_bytes: i64, inner: &Arc<Layout>) -> Result<Arc<Layout>> {
        Layout::new([Block { offset_bytes: 0, count, stride_bytes, inner: inner.clone() }]).map(Arc::new)
    }

    /// With its extent rounded up as a C struct's is, unless the application has set the upper bound.
    pub(crate) fn padded(mut self) -> Result<Layout> {
        let padding = (self.alignment - self.extent_bytes().rem_euclid(self.alignment)) % self.alignment;
        add(self.extent_bytes(), padding)?;
        if let Some(Bound { is_set: false, offset_bytes }) = &mut self.bounds[1] {
            *offset_bytes = add(*offset_bytes, padding)?;
        }
        Ok(self)
    }

    pub(crate) fn resized(self, lower_bytes: i64, extent_bytes: i64) -> Result<Layout> {
        let ends = [lower_bytes, add(lower_bytes, extent_bytes)?];
        Ok(Layout { bounds: ends.map(|offset_bytes| Some(Bound { is_set: true, offset_bytes })), ..self })
    }

    #[inline]
    pub(crate) fn size_bytes(&self) -> i64 {
        self.size_bytes
    }

    pub(crate) fn external_bytes(&self) -> i64 {
        self.external_bytes
    }

    #[inline]
    pub(crate) fn bounds(&self) -> [i64; 2] {
        self.bounds.map(|bound| bound.map_or(0, |bound| bound.offset_bytes))
    }

    #[inline]
    pub(crate) fn true_bounds(&self) -> [i64; 2] {
        self.data.unwrap_or_default()
    }

    #[inline]
    pub(crate) fn extent_bytes(&self) -> i64 {
        let [lower, upper] = self.bounds();
        upper - lower
    }

    pub(crate) fn element(&self) -> Option<Element> {
        self.element
    }

    /// Whether the data of so many copies lies in one piece, and in order.
    #[inline]
    pub(crate) fn is_contiguous(&self, count: usize) -> bool {
        self.is_run && (count <= 1 || self.extent_bytes() == self.size_bytes)
    }

    /// Visits the data of `count` copies in order.
    pub(crate) fn walk(
        &self,
        origin: i64,
        count: i64,
        stride_bytes: i64,
        visit: &mut impl FnMut(Runs) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        if self.is_run {
            let (len_bytes, count) = (self.size_bytes as usize, count as usize);
            let (len_bytes, count) =
                if stride_bytes == self.size_bytes { (len_bytes * count, 1) } else { (len_bytes, count) };
            return visit(Runs {
                offset_bytes: origin.wrapping_add(self.true_bounds()[0]),
                len_bytes,
                count,
                stride_bytes,
            });
        }
        for copy in 0..count {
            let origin = origin.wrapping_add(copy.wrapping_mul(stride_bytes));
            for Block { offset_bytes, count, stride_bytes, inner } in self.blocks() {
                inner.walk(origin.wrapping_add(*offset_bytes), *count, *stride_bytes, visit)?;
            }
        }
        ControlFlow::Continue(())
    }

    /// Visits the scalars of `count` copies in order, each with how many of it come in a row.
    pub(crate) fn each_scalar(
        &self,
        count: i64,
        visit: &mut impl FnMut(Scalar, usize) -> Result<()>,
    ) -> Result<()> {
        match (&self.shape, self.element) {
            _ if self.size_bytes == 0 => Ok(()),
            (&Shape::Scalar(scalar), _) | (_, Some(Element::One(scalar))) => {
                visit(scalar, (count * self.scalar_count) as usize)
            }
            (Shape::Blocks(blocks), _) => (0..count)
                .flat_map(|_| blocks)
                .try_for_each(|block| block.inner.each_scalar(block.count, visit)),
        }
    }

    /// How many scalars so many bytes of packed copies hold, unless they end inside one.
    pub(crate) fn elements_in(&self, len_bytes: i64) -> Option<i64> {
        self.convert(len_bytes, |layout| [layout.size_bytes, layout.scalar_count])
    }

    /// The reverse.
    pub(crate) fn bytes_of(&self, scalars: i64) -> Option<i64> {
        self.convert(scalars, |layout| [layout.scalar_count, layout.size_bytes])
    }

    /// Takes a length of packed copies from the first of two measures to the second.
    fn convert(&self, amount: i64, measures: fn(&Layout) -> [i64; 2]) -> Option<i64> {
        let [from, to] = measures(self);
        if amount == 0 {
            return Some(0);
        }
        let (mut result, mut rest) = (amount.checked_div(from)?.checked_mul(to)?, amount % from);
        for block in self.blocks() {
            let part = rest.min(block.count * measures(&block.inner)[0]);
            result = result.checked_add(block.inner.convert(part, measures)?)?;
            rest -= part;
        }
        (rest == 0).then_some(result)
    }

    fn blocks(&self) -> &[Block] {
        if let Shape::Blocks(blocks) = &self.shape { blocks } else { &[] }
    }

    /// Adds a block of at least one copy to all but the shape.
    fn include(&mut self, block: &Block) -> Result<()> {
        let (inner, reach) = (&*block.inner, block.reach()?);
        for side in 0..2 {
            let Some(Bound { is_set, offset_bytes }) = inner.bounds[side] else { continue };
            let new = Bound { is_set, offset_bytes: add(reach[side], offset_bytes)? };
            let weight = |bound: &Bound| (bound.is_set, i128::from(bound.offset_bytes) * [-1, 1][side]);
            self.bounds[side] = self.bounds[side].into_iter().chain([new]).max_by_key(weight);
        }
        let Some([start, end]) = inner.data else { return Ok(()) };
        let [start, end] = [add(reach[0], start)?, add(reach[1], end)?];
        self.is_run &= inner.is_run
            && (block.count == 1 || block.stride_bytes == inner.size_bytes)
            && self.data.is_none_or(|[_, own_end]| own_end == start);
        self.element = inner.element.filter(|_| self.data.is_none() || self.element == inner.element);
        self.data = Some(self.data.map_or([start, end], |own| [own[0].min(start), own[1].max(end)]));
        self.size_bytes = add(self.size_bytes, multiply(block.count, inner.size_bytes)?)?;
        // Neither exceeds the size.
        self.external_bytes += block.count * inner.external_bytes;
        self.scalar_count += block.count * inner.scalar_count;
        self.alignment = self.alignment.max(inner.alignment);
        Ok(())
    }
}

pub(crate) fn add(first: i64, second: i64) -> Result<i64> {
    first.checked_add(second).ok_or_else(too_large)
}

#[inline]
pub(crate) fn multiply(first: i64, second: i64) -> Result<i64> {
    first.checked_mul(second).ok_or_else(too_large)
}

#[cold]
fn too_large() -> crate::errors::Error {
    error!(ERR_COUNT, "a size or a displacement does not fit 64 bits")
}
