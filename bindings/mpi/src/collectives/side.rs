//! What a collective sends, or what it receives. Some ranks do not use one of the two, so it is checked only when asked for.

use crate::abi::{BYTE, IN_PLACE};
use crate::arguments::{Address, Counts, FromC, List};
use crate::datatype::Datatype;
use crate::datatype::layout::multiply;
use crate::datatype::memory::Buffer;
use crate::errors::Result;
use crate::handles::Handle;

#[derive(Clone, Copy)]
pub(crate) struct Side {
    address: Address,
    blocks: Blocks,
}

#[derive(Clone, Copy)]
enum Blocks {
    /// A count for each, and no gaps.
    Even(i64, Handle),
    /// Counts, and displacements in extents.
    Listed(Counts, Counts, Handle),
    /// Counts, displacements in bytes, and a datatype for each.
    Typed(Counts, Counts, List<Handle>),
}

impl Side {
    pub(super) fn is_in_place(self) -> bool {
        self.address == IN_PLACE
    }

    pub(super) fn is_even(self) -> bool {
        matches!(self.blocks, Blocks::Even(..))
    }

    /// The first `len` blocks of an even side, as one buffer.
    #[inline]
    pub(super) fn whole(self, len: usize) -> Result<Buffer> {
        let Blocks::Even(count, datatype) = self.blocks else {
            unreachable!("the call has one count for this side")
        };
        Buffer::new(self.address, multiply(count, len as i64)?, Datatype::committed(datatype)?)
    }

    /// The only block of an even side.
    #[inline]
    pub(super) fn one(self) -> Result<Buffer> {
        self.whole(1)
    }

    pub(super) fn blocks(self, len: usize) -> Result<Vec<Buffer>> {
        // The address must be checked by itself, since a displacement would hide what it is.
        let block = |offset_bytes, count, datatype| {
            ensure!(
                !self.is_in_place() || count == 0,
                ERR_BUFFER,
                "MPI_IN_PLACE is not allowed for this buffer"
            );
            Buffer::new(self.address.plus(offset_bytes), count, datatype)
        };
        match self.blocks {
            Blocks::Even(count, _) => {
                let whole = self.whole(len)?;
                Ok((0..len).map(|place| whole.part(place * count as usize, count as usize)).collect())
            }
            Blocks::Listed(counts, places, datatype) => {
                let datatype = Datatype::committed(datatype)?;
                let listed = |(count, place)| {
                    block(multiply(place, datatype.layout().extent_bytes())?, count, datatype.clone())
                };
                counts.first(len)?.into_iter().zip(places.first(len)?).map(listed).collect()
            }
            Blocks::Typed(counts, offsets, datatypes) => {
                // Programs leave the datatype of an empty block null.
                let typed = |((count, offset), &datatype)| {
                    block(offset, count, Datatype::committed(if count == 0 { BYTE } else { datatype })?)
                };
                counts
                    .first(len)?
                    .into_iter()
                    .zip(offsets.first(len)?)
                    .zip(datatypes.first(len)?)
                    .map(typed)
                    .collect()
            }
        }
    }
}

impl<P, N: Into<i64>> FromC<(P, N, Handle)> for Side
where
    Address: FromC<P>,
{
    #[inline]
    unsafe fn from_c((pointer, count, datatype): (P, N, Handle)) -> Result<Side> {
        // SAFETY: the caller vouches for it.
        Ok(Side { address: unsafe { FromC::from_c(pointer)? }, blocks: Blocks::Even(count.into(), datatype) })
    }
}

impl<P, N, D> FromC<(P, N, D, Handle)> for Side
where
    Address: FromC<P>,
    Counts: FromC<N> + FromC<D>,
{
    unsafe fn from_c((pointer, counts, places, datatype): (P, N, D, Handle)) -> Result<Side> {
        // SAFETY: the caller vouches for them.
        unsafe {
            let blocks = Blocks::Listed(FromC::from_c(counts)?, FromC::from_c(places)?, datatype);
            Ok(Side { address: FromC::from_c(pointer)?, blocks })
        }
    }
}

impl<P, N, D> FromC<(P, N, D, *const Handle)> for Side
where
    Address: FromC<P>,
    Counts: FromC<N> + FromC<D>,
{
    unsafe fn from_c((pointer, counts, offsets, datatypes): (P, N, D, *const Handle)) -> Result<Side> {
        // SAFETY: the caller vouches for them.
        unsafe {
            let blocks =
                Blocks::Typed(FromC::from_c(counts)?, FromC::from_c(offsets)?, FromC::from_c(datatypes)?);
            Ok(Side { address: FromC::from_c(pointer)?, blocks })
        }
    }
}
