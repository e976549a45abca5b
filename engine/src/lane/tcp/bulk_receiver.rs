//! The receiving end of one bulk lane, and what it tells the core.
//!
//! The kernel's copy into the receive's buffer is what limits a fast link. So when a progress thread falls behind on one of
//! several lanes while a caller only waits, it passes that lane to the caller, which reads it until it is empty.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use ringway_protocol::{CHUNK_HEADER_BYTES, Chunk, Rank};
use ringway_transport::{Backend, BulkReceiver, Region, Socket};

use super::silence::SilenceTimer;
use super::stall::sever;
use crate::core::Port;
use crate::lane::Order;
use crate::requests::Pin;
use crate::runtime::Runtime;
use crate::stats::Received;

pub(super) const KIND: &str = "bulk connection";

/// A chunk, and a pin on its request.
pub(super) type Cookie = (Chunk, Pin);

pub(crate) struct ReceivingLane {
    peer: Rank,
    /// The progress thread that it belongs to.
    thread: usize,
    receiver: BulkReceiver<Cookie, CHUNK_HEADER_BYTES>,
    silence: SilenceTimer,
}

impl ReceivingLane {
    pub(super) fn new(peer: Rank, thread: usize, socket: Arc<dyn Socket>) -> Box<ReceivingLane> {
        Box::new(ReceivingLane {
            peer,
            thread,
            receiver: BulkReceiver::new(socket),
            silence: SilenceTimer::new(),
        })
    }

    pub(super) fn peer(&self) -> Rank {
        self.peer
    }

    /// Whether its last receive left bytes in the socket.
    pub(super) fn has_backlog(&self) -> bool {
        self.receiver.has_backlog()
    }

    /// When to call [`nudge_if_silent`](Self::nudge_if_silent).
    pub(super) fn next_look(&self) -> Option<Instant> {
        self.silence.due()
    }

    pub(super) fn nudge_if_silent(&mut self, now: Instant, runtime: &Runtime) {
        if self.silence.look(self.receiver.socket(), now) && self.receiver.nudge() {
            runtime.inspect(|core| core.port().parts().peers.traffic_mut(self.peer).count_nudge());
        }
    }

    /// Ends its operation, with an error.
    pub(super) fn reset(&self) {
        self.receiver.socket().reset();
    }

    /// # Safety
    /// It must have no operation, and must be kept until this one's result is passed to [`handle`](Self::handle).
    pub(super) unsafe fn resume(&mut self, backend: &mut dyn Backend, owner: u32) {
        // SAFETY: the caller vouches for it.
        unsafe { self.receiver.resume(backend, owner) };
    }

    /// Takes the result of a receive, and gives the lane back unless that has ended it.
    pub(super) fn handle(
        mut self: Box<Self>,
        result: io::Result<usize>,
        runtime: &Runtime,
    ) -> Option<Box<ReceivingLane>> {
        let reception = match self.receiver.handle(result) {
            Ok(reception) => reception,
            Err(error) => {
                let trouble = format!("its {KIND} at {} broke: {error}", self.receiver.socket().remote());
                self.end(trouble, false, &mut runtime.lock().port());
                return None;
            }
        };
        if reception.finished.as_ref().is_some_and(|(chunk, _)| !chunk.lent) {
            // A zero-copy send is not released until it is acknowledged.
            self.receiver.socket().acknowledge();
        }
        let mut core = runtime.lock();
        match report(&mut core.port(), self.peer, reception.finished, reception.header) {
            Ok(None) => {}
            // SAFETY: the pin in the cookie keeps the payload.
            Ok(Some(cookie)) => unsafe { self.receiver.expect(payload(&cookie), cookie) },
            Err(violation) => {
                self.end(violation, true, &mut core.port());
                return None;
            }
        }
        let is_watched = self.receiver.is_in_payload()
            && core.port().tcp_lane(self.peer).is_some_and(|lane| lane.is_lossy());
        self.silence.handle_read(is_watched.then(|| runtime.network().now()));
        Some(self)
    }

    /// For a caller, with the lock free: reads once. Gives the lane back if there is more to read.
    pub(crate) fn help(mut self: Box<Self>, runtime: &Runtime) -> Option<Box<ReceivingLane>> {
        // SAFETY: a lane leaves its thread only when it has no operation.
        let result = unsafe { self.receiver.receive_now() };
        result.iter().for_each(|&len_bytes| {
            runtime.inspect(|core| core.meter().ways().count_helped(len_bytes as u64))
        });
        let lane = self.handle(result, runtime)?;
        if lane.has_backlog() {
            return Some(lane);
        }
        lane.pass_to_thread(&mut runtime.lock().port());
        None
    }

    /// Gives it to its thread, which ends it in turn if its peer is disconnected after this.
    pub(crate) fn pass_to_thread(self: Box<Self>, port: &mut Port<'_>) {
        if port.tcp_lane(self.peer).is_some() {
            port.parts().work.order(self.thread, Order::AdoptReceiver(self));
        } else {
            self.end(String::new(), false, port);
        }
    }

    fn end(self, trouble: String, is_violation: bool, port: &mut Port<'_>) {
        let unfinished = self.receiver.end();
        if is_violation || unfinished.is_some() {
            sever(port, self.peer, trouble);
        } else if let Some(lane) = port.tcp_lane(self.peer) {
            // Only the sender can tell whether more was on its way, and it then ends the whole lane.
            lane.bulk().handle_receiver_ended();
        }
        unfinished.into_iter().for_each(|(_, pin)| port.parts().requests.unpin(pin));
    }
}

pub(super) fn payload((chunk, pin): &Cookie) -> Region {
    pin.memory().after(chunk.offset_bytes as usize).first(chunk.len_bytes as usize)
}

/// Returns the next chunk to expect, or what is wrong with its header.
fn report(
    port: &mut Port<'_>,
    peer: Rank,
    finished: Option<Cookie>,
    header: Option<[u8; CHUNK_HEADER_BYTES]>,
) -> Result<Option<Cookie>, String> {
    port.handle_heard(peer);
    if let Some(lane) = port.tcp_lane(peer) {
        lane.bulk().count_arriving(header.is_some(), finished.is_some());
    }
    if let Some((chunk, pin)) = finished {
        port.parts().meter.ways().count_received(Received::Direct, chunk.len_bytes.into());
        port.handle_chunk_received(peer, &chunk);
        port.parts().requests.unpin(pin);
    }
    let Some(header) = header else { return Ok(None) };
    let chunk = Chunk::decode(&header).map_err(|violation| violation.to_string())?;
    let pin = port.handle_chunk_header(peer, &chunk).map_err(|violation| violation.to_string())?;
    port.mark_chunked(&pin, peer);
    port.parts().senders.hand_over();
    Ok(Some((chunk, pin)))
}
