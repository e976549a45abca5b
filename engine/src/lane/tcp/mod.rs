//! Lanes over TCP.
//!
//! A pair of ranks has one *control connection*, opened on first use. It carries every frame and short payload, so it
//! alone defines order. Callers write and read it themselves. Long payloads go in chunks over *bulk lanes*, which
//! progress threads drive through their backends. Those are one-way, so that only the control connection needs a rule for
//! two ranks that dial at once.

mod batch;
mod bulk;
mod bulk_plan;
mod bulk_receiver;
mod burst;
mod delivery;
mod lane;
mod loss;
mod nudge;
mod pacer;
mod pacing;
mod reader;
mod recovery;
mod senders;
mod silence;
pub(super) mod stall;
mod writer;

pub(super) use self::bulk::BulkLanes;
pub(crate) use self::bulk_receiver::ReceivingLane;
pub(crate) use self::lane::Gauge;
pub(super) use self::lane::Lane;
pub(super) use self::pacer::PACE_TICK;
pub(crate) use self::reader::Interrupter;
pub(super) use self::reader::Receivers;
pub(super) use self::senders::Senders;
pub(super) use self::writer::Write;
