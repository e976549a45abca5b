//! Which ranks of a communicator share a host, and the teams that algorithms form from that.

use std::hash::Hash;
use std::sync::Arc;

use super::layout::{Blocks, Place};
use crate::Map;

/// The host of each rank. Clones are cheap, and so is comparing them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosts(Arc<Table>);

#[derive(Debug, PartialEq, Eq)]
struct Table {
    /// Hosts are numbered in the order of their lowest ranks.
    by_rank: Vec<u32>,
    lowest_ranks: Vec<usize>,
}

/// Some ranks that run an algorithm among themselves, numbered from 0.
pub(super) struct Team {
    ranks: Vec<usize>,
    place: Place,
}

impl Hosts {
    /// Takes any name of its host for each rank, in order. Gives `None` if no two ranks share a host.
    pub fn new<Name: Eq + Hash>(names: impl IntoIterator<Item = Name>) -> Option<Hosts> {
        let (mut numbers, mut lowest_ranks) = (Map::default(), Vec::new());
        let number = |(rank, name)| {
            *numbers.entry(name).or_insert_with(|| {
                lowest_ranks.push(rank);
                lowest_ranks.len() as u32 - 1
            })
        };
        let by_rank: Vec<u32> = names.into_iter().enumerate().map(number).collect();
        (lowest_ranks.len() < by_rank.len()).then(|| Hosts(Arc::new(Table { by_rank, lowest_ranks })))
    }

    /// The same for a communicator that is made of these ranks.
    pub fn subset(&self, ranks: impl IntoIterator<Item = usize>) -> Option<Hosts> {
        Hosts::new(ranks.into_iter().map(|rank| self.0.by_rank[rank]))
    }

    pub(super) fn count(&self) -> usize {
        self.0.lowest_ranks.len()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0.by_rank) + size_of_val(&*self.0.lowest_ranks)
    }

    /// The ranks of `rank`'s host. The first is the host's *delegate*: the root if that is there, or else the lowest.
    pub(super) fn neighbours(&self, rank: usize, root: usize) -> Team {
        let by_rank = &self.0.by_rank;
        let mut ranks = Vec::from_iter((0..by_rank.len()).filter(|&other| by_rank[other] == by_rank[rank]));
        let first = ranks.binary_search(&root).unwrap_or(0);
        ranks.rotate_left(first);
        Team::new(ranks, rank).expect("a rank is on its own host")
    }

    /// The delegates of all hosts with the root first, if `rank` is one of them.
    pub(super) fn delegates(&self, rank: usize, root: usize) -> Option<Team> {
        let mut ranks = self.0.lowest_ranks.clone();
        ranks.rotate_left(self.0.by_rank[root] as usize);
        ranks[0] = root;
        Team::new(ranks, rank)
    }

    /// All ranks, one host after another. A ring in this order enters each host once.
    pub(super) fn in_turn(&self, rank: usize) -> Team {
        let mut ranks = Vec::from_iter(0..self.0.by_rank.len());
        ranks.sort_by_key(|&other| self.0.by_rank[other]);
        Team::new(ranks, rank).expect("every rank is there")
    }
}

impl Team {
    fn new(ranks: Vec<usize>, own: usize) -> Option<Team> {
        let place = Place { rank: ranks.iter().position(|&rank| rank == own)?, size: ranks.len() };
        Some(Team { ranks, place })
    }

    /// This rank's number in the team, and the team's size.
    pub(super) fn place(&self) -> Place {
        self.place
    }

    /// A member's rank in the communicator.
    pub(super) fn rank_of(&self, member: usize) -> usize {
        self.ranks[member]
    }

    /// The members' blocks, in the team's order.
    pub(super) fn blocks(&self, all: &Blocks) -> Blocks {
        Blocks::Listed(self.ranks.iter().map(|&rank| all.of(rank)).collect())
    }
}
