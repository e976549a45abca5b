//! Moves bytes for Ringway, and knows nothing of tags or ranks.
//!
//! This crate serves the `ringway` crate, and its interface may change with any release.

mod backend;
mod bulk;
mod callback;
mod fork;
mod memory_file;
mod network;
pub mod placement;
mod pool;
mod region;
mod route;
mod sharing;
#[cfg(feature = "simulation")]
pub mod sim;
mod sys;
mod system;
pub mod tcp;
pub mod thread;

pub use backend::{Backend, Completion, Epoll, Event, Operation, RingFeatures, Token, Uring};
pub use bulk::{BulkReceiver, BulkSender, Departed, Way, WayPolicy};
pub use callback::{is_shielded, shielded};
pub use fork::{ForkGeneration, ForkSafeGuard, ForkSafeMutex, Unshared};
pub use network::{Doorbell, Handle, Health, Listener, Network, Poller, Ready, Socket};
pub use pool::{Pool, PoolBuffer};
pub use region::Region;
pub use route::Route;
pub use sharing::{Access, Cookie, Descriptor, Mapping, PoolPlace, Process, Sharing};
pub use sys::{peer_of, unacked_bytes};
pub use system::{
    EventDoorbell, SystemNetwork, SystemSharing, is_out_of_descriptors, listen_locally, probe_lending,
};
pub use tcp::TcpOptions;
