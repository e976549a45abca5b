//! Tells from the value of a scope's body whether `?` may have ended it.
//!
//! A body may return any type. A trait cannot have one implementation for `Result` and another for all other
//! types, so this goes by the type's name and the value's variant, both of which safe code can read of any type.

use std::any::type_name;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem::discriminant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Success,
    /// An `Err`, or a panic.
    Failure,
    /// A `None`, which may be a failure or an ordinary answer.
    Unclear,
}

impl Verdict {
    pub(super) fn of<T>(value: &T) -> Verdict {
        if is_variant(value, &Err::<(), ()>(())) {
            Verdict::Failure
        } else if is_variant(value, &None::<()>) {
            Verdict::Unclear
        } else {
            Verdict::Success
        }
    }
}

/// Whether both are the same variant of the same generic enum, whatever its parameters.
fn is_variant<T, Model>(value: &T, model: &Model) -> bool {
    let path = |name: &'static str| name.split('<').next();
    // Discriminants of different types cannot be compared, but their hashes can.
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    path(type_name::<T>()) == path(type_name::<Model>())
        && hasher.hash_one(discriminant(value)) == hasher.hash_one(discriminant(model))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::io;

    use super::*;

    #[test]
    fn an_err_of_any_layout_is_a_failure_and_nothing_else_is() {
        assert_eq!(Verdict::of(&io::Result::<&str>::Err(io::ErrorKind::Other.into())), Verdict::Failure);
        assert_eq!(Verdict::of(&Err::<Infallible, u8>(0)), Verdict::Failure);
        assert_eq!(Verdict::of(&Err::<Box<u8>, ()>(())), Verdict::Failure);
        assert_eq!(Verdict::of(&None::<&u8>), Verdict::Unclear);

        enum Result<T> {
            _First,
            Second(T),
        }
        assert_eq!(Verdict::of(&Result::Second(())), Verdict::Success);
        assert_eq!(Verdict::of(&Ok::<_, ()>(Err::<(), ()>(()))), Verdict::Success);
        assert_eq!(Verdict::of(&Some(Err::<(), ()>(()))), Verdict::Success);
        assert_eq!(Verdict::of(&vec![Err::<(), ()>(())]), Verdict::Success);
        assert_eq!(Verdict::of(&(Err::<(), ()>(()), 1)), Verdict::Success);
    }
}
