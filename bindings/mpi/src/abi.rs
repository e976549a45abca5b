//! What differs between the ABIs: the constants, the width of a handle, the layout of a status, and a few data symbols.
#![allow(dead_code, reason = "the table has every constant of the header")]

pub(crate) use self::own::*;
use crate::arguments::Address;
use crate::handles::Handle;

include!(concat!(env!("OUT_DIR"), "/constants.rs"));

#[cfg(mpich)]
mod own {
    use std::sync::atomic::{AtomicI32, AtomicUsize};

    use super::Address;

    pub(crate) type HandleBits = u32;

    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    pub(crate) struct Status {
        pub(crate) internal: [u32; 2],
        pub(crate) source: i32,
        pub(crate) tag: i32,
        pub(crate) error: i32,
    }

    pub(crate) const NAME: &str = "MPICH's ABI";
    /// What `MPI_Abi_get_version` says.
    pub(crate) const STANDARD_VERSION: [i32; 2] = [-1, -1];
    /// Here `MPI_DUP_FN` is a real function.
    pub(crate) const DUP_FN: Option<Address> = None;

    // Programs take these values from the data symbols, so any will do that is no address.
    pub(crate) const UNWEIGHTED: Address = Address::new(10);
    pub(crate) const WEIGHTS_EMPTY: Address = Address::new(11);

    /// The wrappers of MPICH 4.0 for Fortran 2008 define two symbols, and leave it to `MPI_Init` to give them their values.
    pub(crate) fn prepare_wrappers() {
        for (name, value) in
            [(c"MPIR_C_MPI_UNWEIGHTED", UNWEIGHTED), (c"MPIR_C_MPI_WEIGHTS_EMPTY", WEIGHTS_EMPTY)]
        {
            // SAFETY: a symbol of that name is a pointer, which no call can use before `MPI_Init`.
            let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<Address>().as_mut() };
            if let Some(symbol) = symbol {
                *symbol = value;
            }
        }
    }

    macro_rules! export {
        ($($name:ident: $type:ty = $value:expr;)*) => {$(
            #[allow(non_upper_case_globals)]
            #[unsafe(no_mangle)]
            static $name: $type = $value;
        )*};
    }

    // Fortran's wrappers write to those that are atomic, or have definitions of their own that take their place.
    export! {
        MPI_UNWEIGHTED: Address = UNWEIGHTED;
        MPI_WEIGHTS_EMPTY: Address = WEIGHTS_EMPTY;
        MPI_T_PVAR_ALL_HANDLES: Address = Address::new(1);
        MPI_F_STATUS_IGNORE: AtomicUsize = AtomicUsize::new(0);
        MPI_F_STATUSES_IGNORE: AtomicUsize = AtomicUsize::new(0);
        MPI_F08_STATUS_IGNORE: &[AtomicI32; 5] = &MPIR_F08_MPI_STATUS_IGNORE_OBJ;
        MPI_F08_STATUSES_IGNORE: &[AtomicI32; 5] = &MPIR_F08_MPI_STATUSES_IGNORE_OBJ;
        MPIR_F08_MPI_STATUS_IGNORE_OBJ: [AtomicI32; 5] = [const { AtomicI32::new(0) }; 5];
        MPIR_F08_MPI_STATUSES_IGNORE_OBJ: [AtomicI32; 5] = [const { AtomicI32::new(0) }; 5];
        MPIR_fortran_true: AtomicI32 = AtomicI32::new(1);
        MPIR_fortran_false: AtomicI32 = AtomicI32::new(0);
    }
}

#[cfg(not(mpich))]
mod own {
    use super::Address;

    pub(crate) type HandleBits = u64;

    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    pub(crate) struct Status {
        pub(crate) source: i32,
        pub(crate) tag: i32,
        pub(crate) error: i32,
        pub(crate) internal: [u32; 5],
    }

    pub(crate) const NAME: &str = "the standard ABI";
    pub(crate) const STANDARD_VERSION: [i32; 2] = [super::ABI_VERSION, super::ABI_SUBVERSION];
    pub(crate) const DUP_FN: Option<Address> = Some(Address::new(1));
    pub(crate) const UNWEIGHTED: Address = Address::new(10);
    pub(crate) const WEIGHTS_EMPTY: Address = Address::new(11);
}
