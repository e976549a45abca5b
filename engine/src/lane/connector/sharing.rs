//! The end of a handshake for a shared lane: the two ranks exchange their memory, and only then open the lane.

use ringway_protocol::{Admission, Endpoint, Rank};
use ringway_transport::{Backend, shielded};

use super::Connector;
use super::handshake::Side;
use crate::lane::shared::Setback;
use crate::runtime::Runtime;

impl Connector {
    /// Each has made a pair of rings, so a peer has only one at a time.
    pub(super) fn drop_answering_exchange(&mut self, caller: Rank, backend: &mut dyn Backend) {
        let is_it = |side: &Side| matches!(side, &Side::Sharing { peer, dial: None, .. } if peer == caller);
        if let Some(key) =
            self.handshakes.iter().find_map(|(key, handshake)| is_it(&handshake.side).then_some(key))
        {
            self.drop_handshake(key, backend);
        }
    }

    /// Returns whether the exchange waits for its socket. If not, its handshake is gone.
    pub(super) fn advance_exchange(
        &mut self,
        key: usize,
        runtime: &Runtime,
        backend: &mut dyn Backend,
    ) -> bool {
        let Side::Sharing { exchange, .. } = &mut self.handshakes[key].side else {
            unreachable!("it shares")
        };
        let Some(link) = exchange.advance(runtime).transpose() else { return true };
        let Side::Sharing { peer, dial, exchange } = self.handshakes.remove(key).side else {
            unreachable!("it shares")
        };
        dial.into_iter().for_each(|(dial, _)| self.forget_attempt(dial, key));
        // The peer's own dial may have come first, at any time until now.
        let wants = |endpoint: &Endpoint| match dial {
            Some(_) => endpoint.is_dialing(peer),
            None => endpoint.admit(peer) == Admission::Accept,
        };
        let receivers = runtime.receivers().shared().expect("only neighbours exchange memory");
        let outcome =
            link.and_then(|link| receivers.open(runtime, link, wants).then_some(()).ok_or(Setback::Busy));
        if dial.is_none() {
            exchange.conclude(outcome.as_ref().copied());
        }
        match (outcome, dial) {
            (Ok(()), _) => self.drop_control_dial(peer, backend),
            (Err(setback), Some((dial, route))) => {
                self.handle_setback(dial, route, setback, runtime, backend)
            }
            (Err(Setback::Unable(reason)), None) => {
                shielded(|| tracing::info!(peer, "no shared memory, since {reason}"))
            }
            (Err(_), None) => {}
        }
        false
    }
}
