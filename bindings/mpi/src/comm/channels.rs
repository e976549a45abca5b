//! Where a communicator's collectives run. Blocking ones never match those of another form, so each form has an order of its
//! own. Some programs count on that.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use ringway::raw;

use super::Comm;
use super::constructors::COLLECTIVE_TAG;
use crate::errors::Result;
use crate::lock;
use crate::plan::Form;

/// A call that is made of sends and receives has so many tags to itself.
const TAGS_PER_CALL: u64 = 1 << 32;

/// Each is made when it is first needed.
#[derive(Default)]
pub(super) struct Channels {
    /// For the library's own messages.
    companion: Mutex<Option<raw::Comm>>,
    /// How many blocking calls have used that, and how many others.
    call_counts: [AtomicU64; 2],
    /// For the own group, and for both groups.
    nonblocking: [OnceLock<raw::Comm>; 2],
}

impl Comm {
    /// For one of the engine's collectives within its own group.
    #[inline]
    pub(crate) fn channel(&self, form: Form) -> Result<raw::Comm> {
        choose(self.local(), &self.channels.nonblocking[0], form)
    }

    /// The same, for all its ranks.
    pub(crate) fn channel_of_everyone(&self, form: Form) -> Result<raw::Comm> {
        choose(self.everyone(), &self.channels.nonblocking[usize::from(self.is_inter())], form)
    }

    /// For a collective that is made of messages: where to send them, and the first of its tags.
    pub(crate) fn private_channel(&self, form: Form) -> Result<(raw::Comm, u64)> {
        let kind = usize::from(!matches!(form, Form::Blocking));
        // The lowest tags are the application's own, in `MPI_Intercomm_create`.
        let number = self.channels.call_counts[kind].fetch_add(1, Ordering::Relaxed) + 1;
        Ok((self.companion()?, (2 * number + kind as u64).wrapping_mul(TAGS_PER_CALL)))
    }

    pub(super) fn companion(&self) -> Result<raw::Comm> {
        match &mut *lock(&self.channels.companion) {
            Some(companion) => Ok(companion.clone()),
            none => Ok(none.insert(self.raw.companion()?).clone()),
        }
    }
}

#[inline]
fn choose(blocking: &raw::Comm, nonblocking: &OnceLock<raw::Comm>, form: Form) -> Result<raw::Comm> {
    Ok(match (form, nonblocking.get()) {
        (Form::Blocking, _) => blocking.clone(),
        // These may be started in any order, so each has its own.
        (Form::Persistent(_), _) => blocking.dup()?,
        (Form::Nonblocking(_), Some(made)) => made.clone(),
        (Form::Nonblocking(_), None) => {
            let made = blocking.subgroup(&Vec::from_iter(0..blocking.size()), COLLECTIVE_TAG + 1)?;
            nonblocking.get_or_init(|| made).clone()
        }
    })
}
