//! A thread that looks at the engine every few seconds, for two troubles that no call of the application's may ever report.
//!
//! A rank can die while this one computes, or waits for a third. Not every launcher ends the job then, but MPI does.
//! And a program that counts on its sends being buffered stops for good once a receiver's budget is full.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use ringway::{PeerState, PeerStats};
use ringway_transport::thread::spawn_quiet;

use crate::comm::Comm;
use crate::errors::Result;
use crate::errors::handlers::is_fatal;
use crate::job;

const PERIOD: Duration = Duration::from_secs(2);

/// Sends that have waited for credit through so many periods, with none leaving, are reported.
const STALLED_PERIODS: u32 = 3;

/// Dropping it ends the thread.
pub(crate) struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

/// For each peer that sends are held for: how many had left at the last look, and for how many periods that has been so.
#[derive(Default)]
struct Stalls(HashMap<usize, (u64, u32)>);

impl Watchdog {
    pub(crate) fn start(engine: ringway::Comm, world: Arc<Comm>) -> Result<Watchdog> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let mut stalls = Stalls::default();
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                for peer in engine.stats().peers {
                    if peer.state == PeerState::Lost && is_fatal(world.errhandler().as_deref()) {
                        job::fail(
                            &format!("rank {} is lost: {}", peer.rank, peer.lost_reason.unwrap_or_default()),
                            true,
                        );
                    }
                    stalls.look_at(&peer);
                }
            }
        };
        let thread = spawn_quiet("ringway-mpi".to_owned(), watch);
        Ok(Watchdog(Some((
            stop,
            thread.map_err(|error| error!(ERR_OTHER, "cannot start a thread: {error}"))?,
        ))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Stalls {
    /// Each peer is reported once.
    fn look_at(&mut self, peer: &PeerStats) {
        let (sent, periods) = self.0.entry(peer.rank).or_default();
        let is_stalled =
            std::mem::replace(sent, peer.sent_messages) == peer.sent_messages && peer.held_send_messages > 0;
        if *periods < STALLED_PERIODS {
            *periods = if is_stalled { *periods + 1 } else { 0 };
            if *periods == STALLED_PERIODS {
                job::say(&format!(
                    "for {:?} no send to rank {} could leave, because its memory_budget is full of messages that it has \
                     not received. If the job is stuck, the program counts on more buffering: raise RINGWAY_MEMORY_BUDGET",
                    PERIOD * STALLED_PERIODS,
                    peer.rank
                ));
            }
        }
    }
}
