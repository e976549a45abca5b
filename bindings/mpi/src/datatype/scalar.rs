//! The values that every datatype is made of.

/// One of MPI's basic types, as far as operations and `external32` tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scalar {
    pub(crate) class: Class,
    pub(crate) bytes: usize,
    /// Its size in `external32`.
    pub(crate) external_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Signed,
    Unsigned,
    Real(Format),
    Complex(Format),
    Logical,
    Byte,
    /// No operation is defined on it.
    Opaque,
}

/// How a floating-point number is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Half,
    Brain,
    Single,
    Double,
    /// The 80 bits of x87, in 16 bytes.
    Extended,
    Quad,
}

/// What a predefined operation combines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    One(Scalar),
    /// A value and its index.
    Pair(Scalar, Scalar),
}

impl Scalar {
    pub(crate) const fn new(class: Class, bytes: usize) -> Scalar {
        Scalar { class, bytes, external_bytes: bytes }
    }

    pub(crate) const fn real(format: Format) -> Scalar {
        Scalar::new(Class::Real(format), format.bytes())
    }

    pub(crate) const fn complex(format: Format) -> Scalar {
        Scalar::new(Class::Complex(format), 2 * format.bytes())
    }

    /// What one of a complex number's halves is, or else all of it.
    pub(crate) fn part(self) -> Scalar {
        if let Class::Complex(format) = self.class { Scalar::real(format) } else { self }
    }
}

impl Format {
    pub(crate) const LONG_DOUBLE: Format =
        if cfg!(target_arch = "x86_64") { Format::Extended } else { Format::Quad };

    pub(crate) const fn bytes(self) -> usize {
        match self {
            Format::Half | Format::Brain => 2,
            Format::Single => 4,
            Format::Double => 8,
            Format::Extended | Format::Quad => 16,
        }
    }
}
