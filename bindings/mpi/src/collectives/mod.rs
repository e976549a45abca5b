//! Collectives. Each function writes a plan, and its `Form` then runs, starts or keeps that.
//!
//! Most are one of the engine's collectives, with packing before it and unpacking after it where the data is not in one
//! piece. Those of neighbourhoods and intercommunicators are made of sends and receives.

mod exchange;
pub(crate) mod moving;
pub(crate) mod neighbourhood;
pub(crate) mod reducing;
mod side;
mod staged;

use crate::abi::{PROC_NULL, ROOT};
use crate::comm::Comm;
use crate::errors::Result;

/// A rank's part in a collective that has a root.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Root,
    /// It exchanges data with this root.
    Member(usize),
    /// It is in the root's group of an intercommunicator, and has nothing to do.
    Bystander,
}

impl Role {
    fn new(root: i32, comm: &Comm) -> Result<Role> {
        match usize::try_from(root).ok().filter(|&root| root < comm.peers()) {
            Some(root) if !comm.is_inter() && root == comm.rank() => Ok(Role::Root),
            Some(root) => Ok(Role::Member(root)),
            None if comm.is_inter() && root == ROOT => Ok(Role::Root),
            None if comm.is_inter() && root == PROC_NULL => Ok(Role::Bystander),
            None => {
                Err(error!(ERR_ROOT, "root {root} is not among the communicator's {} ranks", comm.peers()))
            }
        }
    }
}
