//! Lanes over TCP.
//!
//! A pair of ranks has one *control connection*, opened on first use. It carries every frame and short payload, so it
//! alone defines order. Callers write and read it themselves. Long payloads go in chunks over *bulk lanes*, which
//! progress threads drive through their backends. Those are one-way, so that only the control connection needs a rule for
//! two ranks that dial at once.

mod batch;
mod bulk;
mod bulk_plan;
mod burst;
mod connector;
mod delivery;
mod driver;
mod lane;
mod lease;
mod loss;
mod pacer;
mod pacing;
mod reader;
mod senders;
mod stall;
mod writer;

pub(crate) use self::connector::ConnectorSetup;
pub(crate) use self::driver::{Driver, Order};
pub(crate) use self::lane::{Gauge, Lane};
pub(crate) use self::reader::{Interrupter, Receivers};
pub(crate) use self::senders::Senders;
pub(crate) use self::writer::Write;
