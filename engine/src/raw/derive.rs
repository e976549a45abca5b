//! Making communicators from others. Every member works out the new one's context alone, from what they all know.

use std::ptr::from_mut;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use ringway_protocol::{Descent, Map, Rank, digest};

use super::{Collective, Comm, Operand, Pattern, RequestId};
use crate::core::Posting;
use crate::groups::Group;
use crate::requests::Product;
use crate::{ElementType, Error, Result};

/// Every rank's color and key in a split, and then this rank's own once more.
type SplitTable = Vec<[u64; 2]>;

impl Comm {
    /// The same ranks, with messages and collectives that never meet this communicator's.
    pub fn dup(&self) -> Result<Comm> {
        let number = self.requests().runtime()?.lock().count_child(self.key(), None);
        self.register(self.group().duplicate(Descent::Dup { number }))
    }

    /// A duplicate for a library's own messages. It leaves the count of [`dup`](Self::dup) alone, so ranks that do
    /// not use the library need not know of it. Make at most one for each communicator.
    pub fn companion(&self) -> Result<Comm> {
        self.register(self.group().duplicate(Descent::Companion))
    }

    /// [`Comm::subgroup`](crate::Comm::subgroup), where calls with different tags are counted apart. So threads that
    /// make communicators of the same ranks at once each use a tag of their own.
    pub fn subgroup(&self, ranks: &[usize], tag: u64) -> Result<Comm> {
        let [members] = self.job_ranks_of([ranks])?;
        let rank = self.place_in(ranks)?;
        let descent = self.descent([tag, 0], [&members, &[]])?;
        self.register(self.group().subset(descent, rank, members))
    }

    /// An intercommunicator between two lists of this one's ranks that have none in common. This rank is in `local`,
    /// and the ranks in `remote` make the same call with the lists swapped. As [`subgroup`](Self::subgroup), it sends
    /// nothing.
    ///
    /// Its [`rank`](Self::rank) is this rank's place in `local`. Destinations and sources are places in `remote`, whose
    /// length is its [`size`](Self::size). It can be duplicated, but has no collectives.
    pub fn intercomm(&self, local: &[usize], remote: &[usize], tag: u64) -> Result<Comm> {
        let [near, far] = self.job_ranks_of([local, remote])?;
        let rank = self.place_in(local)?;
        if far.is_empty() {
            return Err(Error::InvalidArgument("the remote list of an intercommunicator is empty".into()));
        }
        let [first, second] = if near[0] < far[0] { [&near, &far] } else { [&far, &near] };
        let descent = self.descent([tag, second.len() as u64], [first, second])?;
        self.register(self.group().subset(descent, rank, far))
    }

    /// Starts a split, for [`Completion::take_comm`](super::Completion::take_comm).
    ///
    /// # Safety
    /// See [the module](super#safety).
    pub unsafe fn isplit(&self, color: u64, key: i64) -> Result<RequestId> {
        let mut table: SplitTable = vec![[color, key as u64]; self.size() + 1];
        let (all, own) = table.split_at_mut(self.size());
        let element = ElementType::of::<[u64; 2]>();
        let [input, output] = [own, all].map(|part| Operand::new(from_mut(cast_slice_mut(part)), element));
        let split = Collective::new(Pattern::Split, input, output);
        // SAFETY: the request owns the table, whose elements do not move with it.
        let post =
            |task, posting: &mut Posting<'_>| unsafe { posting.collective(task, Product::Split(table)) };
        self.start_with(|core| self.plan(core, &split), post)
    }

    /// The communicator that results from this one's split, which was its collective of this `number`.
    pub(super) fn conclude_split(&self, table: &SplitTable, number: u64) -> Result<Comm> {
        let [color, _] = table[self.size()];
        // The table has this rank's own color too, so it is among the members.
        let mut ranks: Vec<usize> = (0..self.size()).filter(|&rank| table[rank][0] == color).collect();
        ranks.sort_by_key(|&rank| table[rank][1] as i64);
        let [members] = self.job_ranks_of([&ranks])?;
        self.register(self.group().subset(Descent::Split { number, color }, self.place_in(&ranks)?, members))
    }

    /// Checks lists of this communicator's ranks, and translates them.
    fn job_ranks_of<const N: usize>(&self, lists: [&[usize]; N]) -> Result<[Vec<Rank>; N]> {
        if self.group().is_inter() {
            return Err(Error::InvalidArgument("an intercommunicator can only be duplicated".into()));
        }
        let (mut seen, mut translated) = (Map::default(), [const { Vec::new() }; N]);
        for (list, job_ranks) in lists.into_iter().zip(&mut translated) {
            for &rank in list {
                job_ranks.push(self.group().job_rank("rank", rank)?);
                if seen.insert(rank, ()).is_some() {
                    return Err(Error::InvalidArgument(format!("rank {rank} is listed twice")));
                }
            }
        }
        Ok(translated)
    }

    fn place_in(&self, ranks: &[usize]) -> Result<usize> {
        let own = self.rank();
        ranks.iter().position(|&rank| rank == own).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "the list leaves out rank {own}: only its members make a communicator"
            ))
        })
    }

    /// Counts one more child with this description.
    fn descent(&self, header: [u64; 2], lists: [&[Rank]; 2]) -> Result<Descent> {
        let digest = digest(header.into_iter().chain(lists.into_iter().flatten().map(|&rank| rank.into())));
        let number = self.requests().runtime()?.lock().count_child(self.key(), Some(digest));
        Ok(Descent::Members { digest, number })
    }

    fn register(&self, group: Group) -> Result<Comm> {
        let group = Arc::new(group);
        let job_ranks = group.participants();
        let key = self.requests().runtime()?.lock().add_group(group.clone(), &job_ranks);
        Ok(Comm::adopt(self.requests().clone(), key, group))
    }
}
