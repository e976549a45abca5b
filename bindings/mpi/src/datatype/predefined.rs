//! The datatypes that have names, and those that a program asks for by their properties.

use std::ffi::c_char;
use std::sync::{Arc, LazyLock, Mutex};

use super::Datatype;
use super::contents::Recipe;
use super::layout::Layout;
use super::scalar::Format::{Brain, Double, Half, Quad, Single};
use super::scalar::{Class, Format, Scalar};
use crate::abi::*;
use crate::arguments::Out;
use crate::errors::Result;
use crate::handles::{Handle, Ref};
use crate::lock;
use crate::name::Name;

const C_INT: Scalar = signed(4);
const C_LONG: Scalar = Scalar { external_bytes: 4, ..signed(8) };
const C_CHAR: Scalar = if c_char::MIN == 0 { unsigned(1) } else { signed(1) };

/// By [`slot`].
static NAMED: LazyLock<[Option<Arc<Datatype>>; 256]> = LazyLock::new(|| {
    let mut table = [const { None }; 256];
    for (handle, name, layout) in named().into_iter().filter(|(handle, ..)| !handle.is_absent()) {
        let plain = Datatype::new(handle, Arc::new(layout), Arc::new(Recipe::new(COMBINER_NAMED)), true);
        let name = Name::new(&if name.starts_with("MPI") { name.to_owned() } else { format!("MPI_{name}") });
        assert!(table[slot(handle)].replace(Arc::new(Datatype { name, ..plain })).is_none());
    }
    table
});

/// Those that have no name, each with what it was asked for by. Asking again gives the same handle.
static UNNAMED: Mutex<Vec<([i32; 3], Handle)>> = Mutex::new(Vec::new());

#[inline(always)]
pub(super) fn find(handle: Handle) -> Option<&'static Arc<Datatype>> {
    NAMED[slot(handle)].as_ref().filter(|datatype| datatype.handle == handle)
}

/// In both ABIs the low byte tells them apart, except that MPICH numbers five pairs anew, with the top bit set.
#[inline(always)]
fn slot(handle: Handle) -> usize {
    usize::from(handle.bits() as u8 ^ (handle.bits() >> 24) as u8 & 0x80)
}

fn named() -> Vec<(Handle, &'static str, Layout)> {
    macro_rules! rows {
        ($($($name:ident)+ = $layout:expr;)*) => { vec![$($(($name, stringify!($name), $layout),)+)*] };
    }
    let (one, pair) = (Layout::scalar, Layout::pair);
    let (real, complex, long_double) = (Scalar::real, Scalar::complex, Format::LONG_DOUBLE);
    let logical = |bytes| Scalar::new(Class::Logical, bytes);
    rows! {
        BYTE = one(Scalar::new(Class::Byte, 1));
        PACKED = one(Scalar::new(Class::Opaque, 1));
        WCHAR = one(Scalar { class: Class::Opaque, bytes: 4, external_bytes: 2 });
        CHAR CHARACTER = one(C_CHAR);
        SIGNED_CHAR INT8_T INTEGER1 = one(signed(1));
        SHORT INT16_T INTEGER2 = one(signed(2));
        INT INT32_T INTEGER INTEGER4 = one(C_INT);
        LONG = one(C_LONG);
        LONG_LONG_INT INT64_T INTEGER8 AINT COUNT OFFSET = one(signed(8));
        INTEGER16 = one(signed(16));
        UNSIGNED_CHAR UINT8_T = one(unsigned(1));
        UNSIGNED_SHORT UINT16_T = one(unsigned(2));
        UNSIGNED UINT32_T = one(unsigned(4));
        UNSIGNED_LONG = one(Scalar { class: Class::Unsigned, ..C_LONG });
        UNSIGNED_LONG_LONG UINT64_T = one(unsigned(8));
        REAL2 MPIX_C_FLOAT16 = one(real(Half));
        MPIX_BFLOAT16 = one(real(Brain));
        FLOAT REAL REAL4 = one(real(Single));
        DOUBLE DOUBLE_PRECISION REAL8 = one(real(Double));
        LONG_DOUBLE = one(real(long_double));
        REAL16 = one(real(Quad));
        COMPLEX4 = one(complex(Half));
        C_FLOAT_COMPLEX CXX_FLOAT_COMPLEX COMPLEX COMPLEX8 = one(complex(Single));
        C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX DOUBLE_COMPLEX COMPLEX16 = one(complex(Double));
        C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX = one(complex(long_double));
        COMPLEX32 = one(complex(Quad));
        C_BOOL CXX_BOOL LOGICAL1 = one(logical(1));
        LOGICAL2 = one(logical(2));
        LOGICAL LOGICAL4 = one(logical(4));
        LOGICAL8 = one(logical(8));
        LOGICAL16 = one(logical(16));
        SHORT_INT = pair(signed(2), C_INT);
        MPI_2INT MPI_2INTEGER = pair(C_INT, C_INT);
        LONG_INT = pair(C_LONG, C_INT);
        FLOAT_INT = pair(real(Single), C_INT);
        DOUBLE_INT = pair(real(Double), C_INT);
        LONG_DOUBLE_INT = pair(real(long_double), C_INT);
        MPI_2REAL = pair(real(Single), real(Single));
        MPI_2DOUBLE_PRECISION = pair(real(Double), real(Double));
        LB = Layout::marker(false);
        UB = Layout::marker(true);
    }
}

const fn signed(bytes: usize) -> Scalar {
    Scalar::new(Class::Signed, bytes)
}

const fn unsigned(bytes: usize) -> Scalar {
    Scalar::new(Class::Unsigned, bytes)
}

pub(crate) fn type_create_f90_integer(range: i32, out: Out<Handle>) -> Result<()> {
    let kind = [(2, 1), (4, 2), (9, 4), (18, 8), (38, 16)].into_iter().find(|&(digits, _)| range <= digits);
    let (_, bytes) = kind.ok_or_else(|| error!(ERR_ARG, "no integer has {range} digits"))?;
    let recipe = Recipe::new(COMBINER_F90_INTEGER).integers(&[range]);
    unnamed([COMBINER_F90_INTEGER, range, 0], Layout::scalar(signed(bytes)), recipe, out)
}

pub(crate) fn type_create_f90_real(precision: i32, range: i32, out: Out<Handle>) -> Result<()> {
    fortran_number(COMBINER_F90_REAL, Scalar::real, [precision, range], out)
}

pub(crate) fn type_create_f90_complex(precision: i32, range: i32, out: Out<Handle>) -> Result<()> {
    fortran_number(COMBINER_F90_COMPLEX, Scalar::complex, [precision, range], out)
}

pub(crate) fn type_match_size(class: i32, size_bytes: i32, out: Out<Handle>) -> Result<()> {
    let candidates: &[Handle] = match class {
        TYPECLASS_INTEGER => &[INTEGER1, INTEGER2, INTEGER4, INTEGER8, INTEGER16],
        TYPECLASS_REAL => &[REAL2, REAL4, REAL8, REAL16],
        TYPECLASS_COMPLEX => &[COMPLEX4, COMPLEX8, COMPLEX16, COMPLEX32],
        MPIX_TYPECLASS_LOGICAL => &[LOGICAL1, LOGICAL2, LOGICAL4, LOGICAL8, LOGICAL16],
        _ => return Err(error!(ERR_ARG, "{class} is no class of types")),
    };
    let mut datatypes = candidates.iter().filter_map(|&handle| find(handle));
    let found = datatypes.find(|datatype| datatype.layout.size_bytes() == i64::from(size_bytes));
    found
        .map(|found| out.set(found.handle))
        .ok_or_else(|| error!(ERR_ARG, "no such type has {size_bytes} bytes"))
}

/// It gives only the pairs that have names.
pub(crate) fn type_get_value_index(
    value: Ref<Datatype>,
    index: Ref<Datatype>,
    out: Out<Handle>,
) -> Result<()> {
    let with_int =
        [(FLOAT, FLOAT_INT), (DOUBLE, DOUBLE_INT), (LONG, LONG_INT), (INT, MPI_2INT), (SHORT, SHORT_INT)];
    let mut with_int = with_int.into_iter().chain([(LONG_DOUBLE, LONG_DOUBLE_INT)]);
    let named = match (value.handle, index.handle) {
        (value, INT) => with_int.find(|&(own, _)| own == value).map(|(_, pair)| pair),
        (INTEGER, INTEGER) => Some(MPI_2INTEGER),
        (REAL, REAL) => Some(MPI_2REAL),
        (DOUBLE_PRECISION, DOUBLE_PRECISION) => Some(MPI_2DOUBLE_PRECISION),
        _ => None,
    };
    out.set(named.unwrap_or(DATATYPE_NULL));
    Ok(())
}

/// It is the type that GNU Fortran selects.
fn fortran_number(
    combiner: i32,
    make: fn(Format) -> Scalar,
    [digits, range]: [i32; 2],
    out: Out<Handle>,
) -> Result<()> {
    ensure!(digits != UNDEFINED || range != UNDEFINED, ERR_ARG, "neither a precision nor a range is given");
    let kinds = [(6, 37, Single), (15, 307, Double), (18, 4931, Format::LONG_DOUBLE), (33, 4931, Quad)];
    let kind =
        kinds.into_iter().find(|&(most_digits, most_range, _)| digits <= most_digits && range <= most_range);
    let (.., format) =
        kind.ok_or_else(|| error!(ERR_ARG, "no number has precision {digits} and range {range}"))?;
    let recipe = Recipe::new(combiner).integers(&[digits, range]);
    unnamed([combiner, digits, range], Layout::scalar(make(format)), recipe, out)
}

fn unnamed(key: [i32; 3], layout: Layout, recipe: Recipe, out: Out<Handle>) -> Result<()> {
    let mut known = lock(&UNNAMED);
    match known.iter().find(|(own, _)| *own == key) {
        Some(&(_, handle)) => out.set(handle),
        None => {
            out.set(Datatype::create(Arc::new(layout), Arc::new(recipe), true)?);
            known.push((key, out.get()));
        }
    }
    Ok(())
}
