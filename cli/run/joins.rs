//! How far each engine has come, going by its reports, and which of them wait for a rank that has exited.

use std::collections::HashMap;

use ringway_supervision::{Absence, Report};

use super::history::History;
use super::ranks::EngineId;

#[derive(Default)]
pub(super) struct Joins {
    /// The rank that each speaks for, and the last step that it reported.
    engines: HashMap<EngineId, (usize, Step)>,
    is_deaf: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Joining,
    /// It has been told that a rank it waits for has exited.
    Refused,
    Joined,
    Closing,
}

impl Joins {
    pub(super) fn handle_report(&mut self, engine: EngineId, report: Report, history: &mut History) {
        match (report, self.engines.get_mut(&engine)) {
            (Report::Joining { rank, size }, None) if size == history.size() && rank < size => {
                self.engines.insert(engine, (rank, Step::Joining));
            }
            (Report::Joined, Some((rank, step))) => {
                history.note_joined(*rank);
                *step = Step::Joined;
            }
            (Report::PeerLeft(peer), Some((rank, Step::Closing))) => {
                peer.into_iter().for_each(|peer| history.note_undelivered(*rank, peer));
            }
            (Report::PeerLeft(peer), Some((rank, _))) => history.note_peer_left(*rank, peer),
            (Report::Closing, Some((_, step))) => *step = Step::Closing,
            (Report::Aborting, Some((rank, _))) => history.note_gave_up(*rank),
            // The program has made a job of its own from our variables.
            _ => _ = self.engines.remove(&engine),
        }
    }

    pub(super) fn handle_disconnect(&mut self, engine: EngineId, history: &mut History) {
        if let Some((rank, _)) = self.engines.remove(&engine).filter(|&(_, step)| step != Step::Closing) {
            history.note_gave_up(rank);
        }
    }

    /// An engine that has not been heard from may be running all the same.
    pub(super) fn note_deafness(&mut self) {
        self.is_deaf = true;
    }

    /// The engines that wait for a rank that has exited, and what to tell them. Each is given once.
    pub(super) fn hopeless(&mut self, history: &History) -> Vec<(EngineId, Absence)> {
        if self.is_deaf || self.engines.values().all(|&(_, step)| step != Step::Joining) {
            return Vec::new();
        }
        // A rank's script may have exited, and left the program running in the background.
        let is_connected = |rank| self.engines.values().any(|&(connected, _)| connected == rank);
        let Some((absent, status)) = history.absentees().find(|&(rank, _)| !is_connected(rank)) else {
            return Vec::new();
        };
        let waiting = self
            .engines
            .iter_mut()
            .filter(|(_, (rank, step))| *step == Step::Joining && history.joins_a_new_job(*rank));
        let refuse = |(&engine, (_, step)): (&EngineId, &mut (usize, Step))| {
            *step = Step::Refused;
            (engine, Absence { rank: absent, status: status.to_string() })
        };
        waiting.map(refuse).collect()
    }
}
