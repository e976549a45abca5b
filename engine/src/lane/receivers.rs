//! Polling both kinds of lane. Looking at a ring is far cheaper than asking the kernel, so a rank that has both asks the
//! kernel only now and then while its news comes through the rings.
//!
//! Each call is made with the lock free, and returns whether any lane had news. If so, it may leave the lock held.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use ringway_transport::Network;

use super::shared::Leader;
use super::{Interrupter, Neighbourhood, shared, tcp};
use crate::runtime::Locked;
use crate::tuning::Tuning;

/// One step of a spin looks at the rings this many times, which covers a round trip. With TCP to poll too, steps are shorter.
const LOOKS_PER_STEP: u32 = 128;
const LOOKS_PER_STEP_BESIDE_TCP: u32 = 32;

/// After news from a ring, TCP is polled once in so many steps. On a host with more ranks than CPUs spins are short.
const STEPS_PER_TCP_POLL: u32 = 16;
const STEPS_PER_TCP_POLL_IF_CROWDED: u32 = 2;

pub(crate) struct Receivers {
    shared: Option<shared::Receivers>,
    tcp: tcp::Receivers,
    is_crowded: bool,
    /// The steps that are left until TCP is polled. It stays 0 while the latest news is TCP's. Only the leader uses it.
    steps_to_tcp: AtomicU32,
}

impl Receivers {
    pub(crate) fn new(
        tuning: &Tuning,
        network: Arc<dyn Network>,
        neighbourhood: Option<Arc<Neighbourhood>>,
    ) -> Receivers {
        Receivers {
            shared: neighbourhood.map(shared::Receivers::new),
            tcp: tcp::Receivers::new(tuning, network),
            is_crowded: tuning.crowded,
            steps_to_tcp: AtomicU32::new(0),
        }
    }

    /// Polls every lane.
    pub(crate) fn poll_all(&self, core: &mut Locked<'_>) -> bool {
        let has_news = self.poll_shared(core);
        if !self.tcp.has_connections() {
            return has_news;
        }
        core.unlock();
        self.tcp.poll_all(core) || has_news
    }

    pub(crate) fn poll_shared(&self, core: &mut Locked<'_>) -> bool {
        self.shared.as_ref().is_some_and(|shared| shared.poll(core, 1))
    }

    /// For the leader: polls what is cheapest and likeliest to have news, and every lane now and then. If it `spins`, it
    /// may take a little longer over that.
    #[inline]
    pub(crate) fn poll_likeliest(&self, core: &mut Locked<'_>, spins: bool) -> bool {
        let Some(shared) = &self.shared else { return self.tcp.poll_likeliest(core) };
        let looks = if spins && !self.is_crowded { LOOKS_PER_STEP } else { 1 };
        if self.tcp.has_connections() {
            self.poll_both(shared, core, looks.min(LOOKS_PER_STEP_BESIDE_TCP))
        } else {
            shared.poll(core, looks)
        }
    }

    /// For the leader: gives `wrap` a call that sleeps until a lane has news, the [`Interrupter`] is used or the time is
    /// up. It then reads those lanes.
    pub(crate) fn sleep(
        &self,
        core: &mut Locked<'_>,
        timeout: Option<Duration>,
        wrap: impl FnOnce(&mut dyn FnMut()),
    ) -> bool {
        let Some(shared) = &self.shared else { return self.tcp.sleep(core, timeout, wrap) };
        let has_news = !shared.has_missed(true) && self.tcp.sleep(core, timeout, wrap);
        core.relock();
        core.port().parts().senders.set_leader(Leader::Polling);
        core.unlock_leaving_work();
        shared.poll(core, 1) || has_news
    }

    /// Delivers the eager messages and heartbeats that have been left lying in the rings.
    pub(crate) fn catch_up(&self, core: &mut Locked<'_>) {
        if let Some(shared) = &self.shared {
            core.unlock();
            shared.catch_up(core);
        }
    }

    /// What ends the leader's sleep from another thread.
    pub(crate) fn interrupter(&self) -> Interrupter {
        self.tcp.interrupter()
    }

    pub(super) fn shared(&self) -> Option<&shared::Receivers> {
        self.shared.as_ref()
    }

    pub(crate) fn tcp(&self) -> &tcp::Receivers {
        &self.tcp
    }

    #[inline(never)]
    fn poll_both(&self, shared: &shared::Receivers, core: &mut Locked<'_>, looks: u32) -> bool {
        let set_steps = |steps| self.steps_to_tcp.store(steps, Ordering::Relaxed);
        let all_steps = if self.is_crowded { STEPS_PER_TCP_POLL_IF_CROWDED } else { STEPS_PER_TCP_POLL };
        match self.steps_to_tcp.load(Ordering::Relaxed) {
            0 if shared.poll(core, 1) => {
                set_steps(all_steps);
                true
            }
            0 => self.tcp.poll_likeliest(core),
            1 if self.tcp.poll_all(core) => {
                set_steps(0);
                true
            }
            steps => {
                set_steps(if steps == 1 { all_steps } else { steps - 1 });
                shared.poll(core, looks)
            }
        }
    }
}
