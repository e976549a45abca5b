//! What a rank keeps for as long as it is in its job, and what it tells its launcher on the way out.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ringway_protocol::Rank;
use ringway_supervision::Report;
use ringway_transport::ForkGeneration;

use super::host_lock::HostLock;
use super::session::LauncherSession;
use super::supervisor::Supervisor;

/// The default belongs to a rank that no launcher knows of. In a forked child every method does nothing.
#[derive(Default)]
pub(crate) struct Membership(Option<(ForkGeneration, Mutex<Resources>)>);

struct Resources {
    rank_lock: Option<HostLock>,
    supervisor: Option<Supervisor>,
    session: Option<LauncherSession>,
    /// The peers that the launcher has been told of.
    reported: HashSet<Option<Rank>>,
}

impl Membership {
    pub(super) fn new(
        rank_lock: Option<HostLock>,
        supervisor: Option<Supervisor>,
        session: Option<LauncherSession>,
    ) -> Self {
        supervisor.iter().for_each(|supervisor| supervisor.tell(Report::Joined));
        let resources = Resources { rank_lock, supervisor, session, reported: HashSet::new() };
        Self(Some((ForkGeneration::current(), Mutex::new(resources))))
    }

    /// The application is being given an error because `peer` has left, or with `None` because all have.
    /// If this rank goes on to fail, the cause probably lies there.
    #[cold]
    pub(crate) fn note_peer_left(&self, peer: Option<Rank>) {
        if let Some(mut resources) = self.resources()
            && resources.reported.insert(peer)
        {
            resources.tell(Report::PeerLeft(peer.map(|peer| peer as usize)));
            resources.session.iter().for_each(LauncherSession::note_peer_left);
        }
    }

    /// Must come before the peers can hear of the close.
    pub(crate) fn begin_close(&self) {
        self.resources().inspect(|resources| resources.tell(Report::Closing));
    }

    /// Must come before the peers can hear of the abort. There is nothing to tell the launcher after it.
    pub(crate) fn begin_abort(&self) {
        if let Some(mut resources) = self.resources() {
            resources.tell(Report::Aborting);
            // An exit that has not finalized is how a launcher of MPI learns of the failure.
            (resources.supervisor, resources.session) = (None, None);
        }
    }

    /// A launcher that is not told ends the job too, but not all of them do so at once or with this status.
    pub(crate) fn abort_job(&self, status: u8) {
        if let Some(resources) = self.resources() {
            resources.tell(Report::Aborting);
            resources.session.iter().for_each(|session| session.abort_job(status));
        }
    }

    /// The engine has stopped, so another process may be this rank.
    pub(crate) fn end(&self, delivered_everything: bool) {
        if let Some(mut resources) = self.resources() {
            resources.rank_lock = None;
            resources.session.iter().filter(|_| delivered_everything).for_each(LauncherSession::finalize);
        }
    }

    fn resources(&self) -> Option<MutexGuard<'_, Resources>> {
        let (_, resources) = self.0.as_ref().filter(|(generation, _)| !generation.is_forked())?;
        Some(resources.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Resources {
    fn tell(&self, report: Report) {
        self.supervisor.iter().for_each(|supervisor| supervisor.tell(report));
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Membership").finish_non_exhaustive()
    }
}
