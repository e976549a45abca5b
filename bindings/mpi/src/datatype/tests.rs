//! Random datatypes, made by the calls that programs make, against a plain model: the standard's type map, as a list.

use std::cell::Cell;
use std::ffi::c_void;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::arrays::*;
use super::constructors::*;
use super::memory::{Buffer, Bytes};
use super::*;
use crate::abi::*;
use crate::arguments::{Address, FromC};

#[derive(Clone, Debug)]
enum Type {
    /// Of so many bytes.
    Integer(i64),
    Contiguous(i64, Box<Type>),
    /// A count, a block's length and a stride, which may be in bytes.
    Vector([i64; 3], bool, Box<Type>),
    /// Lengths and displacements, which may be in bytes.
    Indexed(Vec<(i64, i64)>, bool, Box<Type>),
    Struct(Vec<(i64, i64, Type)>),
    Resized(i64, i64, Box<Type>),
    /// For each dimension: how many elements lie before, in and after the part. Then whether the order is C's.
    Subarray(Vec<[i64; 3]>, bool, Box<Type>),
    /// For each dimension: its size, a cyclic block's length or 0 for one block, the grid's side, and the place in that.
    Darray(Vec<[i32; 4]>, bool, Box<Type>),
}

#[derive(Clone, Default)]
struct Map {
    /// Displacement and length.
    values: Vec<(i64, i64)>,
    /// Bounds that were set, and those of the rest.
    set: Vec<[i64; 2]>,
    natural: Vec<[i64; 2]>,
}

impl Map {
    fn bounds(&self) -> [i64; 2] {
        let all = if self.set.is_empty() { &self.natural } else { &self.set };
        [all.iter().map(|ends| ends[0]).min().unwrap_or(0), all.iter().map(|ends| ends[1]).max().unwrap_or(0)]
    }

    fn extent(&self) -> i64 {
        self.bounds()[1] - self.bounds()[0]
    }

    fn add(&mut self, offset: i64, copies: i64, other: &Map) {
        for shift in (0..copies).map(|copy| offset + copy * other.extent()) {
            self.values.extend(other.values.iter().map(|&(start, len)| (start + shift, len)));
            let list = if other.set.is_empty() { &mut self.natural } else { &mut self.set };
            list.extend(
                (other.set.len() + other.natural.len() > 0).then(|| other.bounds().map(|end| end + shift)),
            );
        }
    }

    fn blocks(blocks: impl IntoIterator<Item = (i64, i64)>, inner: &Map) -> Map {
        let mut map = Map::default();
        blocks.into_iter().for_each(|(len, offset)| map.add(offset, len, inner));
        map
    }

    /// The elements of an array whose every index is chosen.
    fn array(sizes: Vec<i64>, is_c: bool, inner: &Map, is_chosen: impl Fn(usize, i64) -> bool) -> Map {
        let stride = |dimension: usize| -> i64 {
            if is_c { &sizes[dimension + 1..] } else { &sizes[..dimension] }.iter().product()
        };
        let (total, is_in) = (sizes.iter().product::<i64>(), |place: &i64| {
            (0..sizes.len())
                .all(|dimension| is_chosen(dimension, place / stride(dimension) % sizes[dimension]))
        });
        let part = Map::blocks((0..total).filter(is_in).map(|place| (1, place * inner.extent())), inner);
        Map { set: vec![[0, total * inner.extent()]], ..part }
    }
}

impl Type {
    fn map(&self) -> Map {
        let unit = |in_bytes: bool, inner: &Map| if in_bytes { 1 } else { inner.extent() };
        match self {
            &Type::Integer(len) => Map { values: vec![(0, len)], natural: vec![[0, len]], set: vec![] },
            Type::Contiguous(len, old) => Map::blocks([(*len, 0)], &old.map()),
            Type::Vector([len, each, stride], in_bytes, old) => {
                let old = old.map();
                Map::blocks((0..*len).map(|block| (*each, block * stride * unit(*in_bytes, &old))), &old)
            }
            Type::Indexed(blocks, in_bytes, old) => {
                let old = old.map();
                Map::blocks(blocks.iter().map(|&(len, place)| (len, place * unit(*in_bytes, &old))), &old)
            }
            Type::Struct(fields) => {
                let mut map = Map::default();
                fields.iter().for_each(|(len, offset, old)| map.add(*offset, *len, &old.map()));
                if let Some(alignment) = map.values.iter().map(|&(_, len)| len).max() {
                    let ([lower, upper], rest) = (map.bounds(), map.extent().rem_euclid(alignment));
                    map.natural = vec![[lower, upper + (alignment - rest) % alignment]];
                }
                map
            }
            Type::Resized(lower, extent, old) => Map { set: vec![[*lower, lower + extent]], ..old.map() },
            Type::Subarray(parts, is_c, old) => {
                let is_chosen = |dimension: usize, index| {
                    (0..parts[dimension][1]).contains(&(index - parts[dimension][0]))
                };
                Map::array(parts.iter().map(|part| part.iter().sum()).collect(), *is_c, &old.map(), is_chosen)
            }
            Type::Darray(parts, is_c, old) => {
                let is_chosen = |dimension: usize, index: i64| {
                    let [size, block, side, place] = parts[dimension];
                    index as i32 / (if block == 0 { (size + side - 1) / side } else { block }) % side
                        == place % side
                };
                Map::array(parts.iter().map(|part| part[0].into()).collect(), *is_c, &old.map(), is_chosen)
            }
        }
    }

    fn make(&self) -> Ref<Datatype> {
        let out = &*Box::leak(Box::new(Cell::new(DATATYPE_NULL)));
        let order = |is_c: bool| if is_c { ORDER_C } else { ORDER_FORTRAN };
        match self {
            Type::Integer(len) => {
                return Datatype::get([INT8_T, INT16_T, INT32_T, INT64_T][len.ilog2() as usize]).unwrap();
            }
            Type::Contiguous(len, old) => type_contiguous(*len, old.make(), out, true),
            Type::Vector([len, each, stride], in_bytes, old) => {
                (if *in_bytes { type_create_hvector } else { type_vector })(
                    *len,
                    *each,
                    *stride,
                    old.make(),
                    out,
                    true,
                )
            }
            Type::Indexed(blocks, in_bytes, old) => {
                let (lens, places) = (list(blocks, |block| block.0), list(blocks, |block| block.1));
                let make = if *in_bytes { type_create_hindexed } else { type_indexed };
                make(blocks.len() as i64, lens, places, old.make(), out, true)
            }
            Type::Struct(fields) => {
                let (lens, offsets) = (list(fields, |field| field.0), list(fields, |field| field.1));
                type_create_struct(
                    fields.len() as i64,
                    lens,
                    offsets,
                    list(fields, |field| field.2.make().handle),
                    out,
                    true,
                )
            }
            Type::Resized(lower, extent, old) => type_create_resized(old.make(), *lower, *extent, out, true),
            Type::Subarray(parts, is_c, old) => {
                let sizes = list(parts, |part| part.iter().sum::<i64>());
                let (lens, starts) = (list(parts, |part| part[1]), list(parts, |part| part[0]));
                type_create_subarray(
                    parts.len() as i32,
                    sizes,
                    lens,
                    starts,
                    order(*is_c),
                    old.make(),
                    out,
                    true,
                )
            }
            Type::Darray(parts, is_c, old) => type_create_darray(
                parts.iter().map(|part| part[2]).product(),
                parts.iter().fold(0, |rank, part| rank * part[2] + part[3] % part[2]),
                parts.len() as i32,
                list(parts, |part| part[0]),
                list(parts, |part| if part[1] == 0 { DISTRIBUTE_BLOCK } else { DISTRIBUTE_CYCLIC }),
                list(parts, |part| if part[1] == 0 { DISTRIBUTE_DFLT_DARG } else { part[1] }),
                list(parts, |part| part[2]),
                order(*is_c),
                old.make(),
                out,
                false,
            ),
        }
        .unwrap();
        Datatype::get(out.get()).unwrap()
    }
}

fn list<T, U: 'static, L: FromC<*const U>>(items: &[T], field: impl Fn(&T) -> U) -> L {
    // SAFETY: the array is never freed.
    unsafe { L::from_c(items.iter().map(field).collect::<Vec<_>>().leak().as_ptr()) }.unwrap()
}

fn types() -> impl Strategy<Value = Type> {
    (0..4u32).prop_map(|width| Type::Integer(2i64.pow(width))).prop_recursive(3, 12, 3, |old| {
        let (boxed, flag) = (old.clone().prop_map(Box::new), any::<bool>());
        prop_oneof![
            (0..4i64, boxed.clone()).prop_map(|(len, old)| Type::Contiguous(len, old)),
            ([0..4i64, 0..4, -9..9], flag, boxed.clone()).prop_map(|(a, b, c)| Type::Vector(a, b, c)),
            (vec((0..3i64, -9..9i64), 0..4), flag, boxed.clone())
                .prop_map(|(a, b, c)| Type::Indexed(a, b, c)),
            vec((0..3i64, -20..40i64, old), 0..4).prop_map(Type::Struct),
            (-9..9i64, -9..30i64, boxed.clone()).prop_map(|(a, b, c)| Type::Resized(a, b, c)),
            (vec([0..2i64, 1..3, 0..2], 1..3), flag, boxed.clone())
                .prop_map(|(a, b, c)| Type::Subarray(a, b, c)),
            (vec([1..8, 0..4, 1..4, 0..6], 1..3), flag, boxed).prop_map(|(a, b, c)| Type::Darray(a, b, c)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_datatype_packs_as_its_type_map_says(kind in types(), copies in 0..4i64, cut in any::<prop::sample::Index>()) {
        let (datatype, map) = (kind.make(), kind.map());
        prop_assert_eq!(datatype.layout.bounds(), map.bounds());
        let values = Map::blocks([(copies, 0)], &map).values;
        let places: Vec<i64> = values.iter().flat_map(|&(start, len)| start..start + len).collect();
        let lowest = places.iter().copied().min().unwrap_or(0);
        let span = places.iter().max().map_or(0, |highest| highest + 1 - lowest);
        if copies == 1 {
            prop_assert_eq!(datatype.layout.true_bounds(), [lowest, lowest + span]);
        }

        let mut memory: Vec<u8> = (0..span).map(|place| (place % 251) as u8).collect();
        let origin = Address::of(memory.as_mut_ptr().cast::<c_void>()).plus(-lowest);
        let buffer = Buffer::new(origin, copies, datatype.clone()).unwrap();
        let mut packed = vec![0; buffer.len_bytes()];
        buffer.pack(Bytes::of(&raw mut packed[..]));
        prop_assert_eq!(&packed, &places.iter().map(|place| ((place - lowest) % 251) as u8).collect::<Vec<_>>());
        prop_assert!(buffer.as_bytes().is_none() || places.windows(2).all(|pair| pair[0] + 1 == pair[1]));

        // A short message fills only the start, and counts as whole values or as none.
        let len = cut.index(places.len() + 1);
        let (message, mut expected) = ((0..len).map(|place| !(place as u8)).collect::<Vec<_>>(), memory.clone());
        places.iter().zip(&message).for_each(|(place, &byte)| expected[(place - lowest) as usize] = byte);
        buffer.unpack(Bytes::of(&message[..]));
        prop_assert_eq!(memory, expected);
        let ends = values.iter().scan(0, |end, value| Some(*end + value.1).inspect(|&new| *end = new));
        let whole = [0].into_iter().chain(ends).position(|end| end == len as i64).map(|count| count as i64);
        prop_assert_eq!(datatype.layout.elements_in(len as i64), whole);
        prop_assert!(whole.is_none_or(|count| datatype.layout.bytes_of(count) == Some(len as i64)));
    }
}
