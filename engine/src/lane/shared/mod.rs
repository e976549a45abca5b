//! Lanes through shared memory, between the ranks of one host.
//!
//! A pair of ranks shares one *segment*, with a ring for each direction, and keeps a Unix socket, which tells of a death
//! and wakes the progress thread. Each rank also has a *board* that all its neighbours map. It shows which rings have
//! news, and whether the rank must be woken for them.
//!
//! Nothing that a peer can write is trusted, and no lock lies in shared memory. No rank ever writes to another's buffers.

mod attention;
mod board;
mod doorbell;
mod driver;
mod exchange;
mod inbox;
mod lane;
mod link;
mod loan;
mod neighbourhood;
mod receivers;
mod record;
mod ring;
mod senders;
mod stores;

pub(super) use self::attention::Leader;
pub(super) use self::driver::Driver;
pub(super) use self::exchange::{Exchange, Setback};
pub(super) use self::lane::Lane;
pub(super) use self::link::Link;
pub(crate) use self::neighbourhood::{Neighbourhood, Sizes};
pub(super) use self::receivers::Receivers;
pub(super) use self::senders::{Senders, Write};
