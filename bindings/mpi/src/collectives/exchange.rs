//! Collectives that are made of sends and receives, which no receive of the application's can match.

use ringway::raw::{self, SendMode};

use crate::comm::Comm;
use crate::datatype::memory::{Buffer, Bytes};
use crate::errors::Result;
use crate::plan::{Destination, Form, Origin, Plan, Step};

/// The channel of one call.
pub(super) struct Exchange {
    channel: raw::Comm,
    tag: u64,
}

impl Exchange {
    /// Every rank of the communicator makes one for the call, even if it has nothing to do.
    pub(super) fn new(comm: &Comm, form: Form) -> Result<Exchange> {
        comm.private_channel(form).map(|(channel, tag)| Exchange { channel, tag })
    }

    /// Messages in different lanes never match each other.
    pub(super) fn to(&self, rank: usize, lane: u64) -> Destination {
        Destination { comm: self.channel.clone(), rank, tag: self.tag + lane }
    }

    pub(super) fn from(&self, rank: usize, lane: u64) -> Origin {
        Origin::Matching(self.channel.clone(), rank.into(), (self.tag + lane).into())
    }

    /// Sends the same data to each of these ranks.
    pub(super) fn spread(&self, plan: &mut Plan, bytes: Bytes, ranks: impl IntoIterator<Item = usize>) {
        ranks.into_iter().for_each(|rank| plan.push(Step::Send(self.to(rank, 0), bytes, SendMode::Standard)));
    }

    /// Sends each rank its block.
    pub(super) fn deal(
        &self,
        plan: &mut Plan,
        blocks: impl IntoIterator<Item = (usize, Buffer)>,
    ) -> Result<()> {
        blocks
            .into_iter()
            .try_for_each(|(rank, block)| plan.send(self.to(rank, 0), &block, SendMode::Standard))
    }

    /// Receives each rank's block.
    pub(super) fn collect(
        &self,
        plan: &mut Plan,
        blocks: impl IntoIterator<Item = (usize, Buffer)>,
    ) -> Result<()> {
        blocks.into_iter().try_for_each(|(rank, block)| plan.receive(self.from(rank, 0), block))
    }
}
