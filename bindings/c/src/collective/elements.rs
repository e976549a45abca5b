//! The element types and the operations of collectives.

use std::ffi::c_int;

use ringway::{ElementType, Op};

use crate::error::{Failure, Result};

/// What a collective's buffers hold: one of RINGWAY_BYTE to RINGWAY_DOUBLE. All ranks must give the same.
pub type ringway_type = c_int;

/// How a reduction combines elements: one of RINGWAY_SUM to RINGWAY_BIT_XOR. Integer arithmetic wraps.
pub type ringway_op = c_int;

/// Untyped bytes, which are the same as RINGWAY_UINT8.
pub const RINGWAY_BYTE: ringway_type = 1;
/// `uint8_t`.
pub const RINGWAY_UINT8: ringway_type = 1;
/// `uint16_t`.
pub const RINGWAY_UINT16: ringway_type = 2;
/// `uint32_t`.
pub const RINGWAY_UINT32: ringway_type = 3;
/// `uint64_t`.
pub const RINGWAY_UINT64: ringway_type = 4;
/// `unsigned __int128`.
pub const RINGWAY_UINT128: ringway_type = 5;
/// `int8_t`.
pub const RINGWAY_INT8: ringway_type = 6;
/// `int16_t`.
pub const RINGWAY_INT16: ringway_type = 7;
/// `int32_t`.
pub const RINGWAY_INT32: ringway_type = 8;
/// `int64_t`.
pub const RINGWAY_INT64: ringway_type = 9;
/// `__int128`.
pub const RINGWAY_INT128: ringway_type = 10;
/// `float`.
pub const RINGWAY_FLOAT: ringway_type = 11;
/// `double`.
pub const RINGWAY_DOUBLE: ringway_type = 12;

// These are apart from the types, so that swapped arguments are refused.

/// Addition.
pub const RINGWAY_SUM: ringway_op = 101;
/// Multiplication.
pub const RINGWAY_PRODUCT: ringway_op = 102;
/// The least value, or NaN if any is.
pub const RINGWAY_MIN: ringway_op = 103;
/// The greatest value, or NaN if any is.
pub const RINGWAY_MAX: ringway_op = 104;
/// Bitwise and, for integers.
pub const RINGWAY_BIT_AND: ringway_op = 105;
/// Bitwise or, for integers.
pub const RINGWAY_BIT_OR: ringway_op = 106;
/// Bitwise exclusive or, for integers.
pub const RINGWAY_BIT_XOR: ringway_op = 107;

/// The engine's name for a type.
pub(super) fn element_type(element: ringway_type) -> Result<ElementType> {
    Ok(match element {
        RINGWAY_UINT8 => ElementType::U8,
        RINGWAY_UINT16 => ElementType::U16,
        RINGWAY_UINT32 => ElementType::U32,
        RINGWAY_UINT64 => ElementType::U64,
        RINGWAY_UINT128 => ElementType::U128,
        RINGWAY_INT8 => ElementType::I8,
        RINGWAY_INT16 => ElementType::I16,
        RINGWAY_INT32 => ElementType::I32,
        RINGWAY_INT64 => ElementType::I64,
        RINGWAY_INT128 => ElementType::I128,
        RINGWAY_FLOAT => ElementType::F32,
        RINGWAY_DOUBLE => ElementType::F64,
        _ => return Err(Failure::argument(format_args!("element = {element} is not a ringway_type"))),
    })
}

pub(super) fn operation(op: ringway_op) -> Result<Op> {
    Ok(match op {
        RINGWAY_SUM => Op::Sum,
        RINGWAY_PRODUCT => Op::Product,
        RINGWAY_MIN => Op::Min,
        RINGWAY_MAX => Op::Max,
        RINGWAY_BIT_AND => Op::BitAnd,
        RINGWAY_BIT_OR => Op::BitOr,
        RINGWAY_BIT_XOR => Op::BitXor,
        _ => return Err(Failure::argument(format_args!("op = {op} is not a ringway_op"))),
    })
}
