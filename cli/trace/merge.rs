//! Reads all ranks' files side by side, and joins each send to its receive.
//!
//! A message is kept only until both of its ends are finished, so memory follows the messages in flight. Either end
//! may come first, since clocks are never exact.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::message::{Arrival, Message, Outcome, Send};
use super::numbers::Numbers;
use super::rank::{self, Lane, Ranks};
use super::record::Record;
use super::replay::{Half, Replay};

/// Checkpoints are further apart while more is in flight, since each walks all of that.
const RECORDS_PER_CHECKPOINT: usize = 16 << 10;

pub(super) enum Event<'a> {
    /// Messages come as they finish, which is not the order in which they began.
    Message(&'a Message),
    /// When it left and when it came, each on that rank's clock.
    Beacon {
        sender: u32,
        receiver: u32,
        left: i64,
        came: i64,
    },
    Retransmits {
        rank: u32,
        time: i64,
        peer: u32,
        segments: u64,
    },
    /// A chance to summarise the past.
    Checkpoint(&'a OpenTimes),
}

/// For each rank, the times up to now that can still turn up in a message from it or to it, in rising order.
pub(super) struct OpenTimes {
    by_rank: BTreeMap<u32, Vec<i64>>,
    /// Only the present.
    otherwise: Vec<i64>,
}

/// A frame's sender, its receiver, and its number on their lane.
type Key = (u32, u32, u64);

struct Merge<'a, F> {
    ranks: &'a Ranks,
    replays: BTreeMap<u32, Replay<'a>>,
    /// Those of which one end is finished.
    messages: HashMap<Key, Message>,
    /// The time at the end that was read first.
    beacons: HashMap<Key, i64>,
    take: F,
}

/// Gives every event that begins no later than `until`, and perhaps others.
pub(super) fn run(ranks: &Ranks, until: i64, take: impl FnMut(Event)) {
    let replays = ranks.iter().map(|(&number, rank)| (number, Replay::new(rank))).collect();
    let mut merge = Merge { ranks, replays, messages: HashMap::default(), beacons: HashMap::default(), take };
    let (mut finished, mut checkpoint) = (Vec::new(), RECORDS_PER_CHECKPOINT);
    for (count, (rank, time, record)) in rank::interleave(ranks).enumerate() {
        match record {
            Record::BeaconSent { peer, number } => merge.beacon_sent((rank, peer, number), time),
            Record::BeaconHeard { peer, number } => merge.beacon_heard((peer, rank, number), time),
            Record::Retransmits { peer, segments } => {
                (merge.take)(Event::Retransmits { rank, time, peer, segments })
            }
            _ => merge.replays.get_mut(&rank).expect("each rank has one").apply(time, record, &mut finished),
        }
        finished.drain(..).for_each(|half| merge.join(rank, half));
        if count == checkpoint {
            merge.withdraw_cancelled();
            if time > until && merge.unfinished().all(|message| message.times().all(|time| time > until)) {
                return;
            }
            let open = merge.open_times(time);
            (merge.take)(Event::Checkpoint(&open));
            checkpoint += RECORDS_PER_CHECKPOINT.max(open.by_rank.values().map(Vec::len).sum::<usize>() / 2);
        }
    }
    // Only a damaged file leaves any.
    merge.messages.values().for_each(|message| (merge.take)(Event::Message(message)));
}

impl OpenTimes {
    pub(super) fn of(&self, rank: u32) -> &[i64] {
        self.by_rank.get(&rank).unwrap_or(&self.otherwise)
    }
}

impl<F: FnMut(Event)> Merge<'_, F> {
    fn join(&mut self, rank: u32, half: Half) {
        let message = partial(rank, &half);
        let other_end = match half {
            Half::Send(Send { peer, number, .. }) | Half::Declined { peer, number } => {
                self.has(peer, rank, number, |lane| &lane.arrived).then_some((rank, peer, number))
            }
            Half::Receive(_, Some(Arrival { source, number, .. }))
            | Half::Unmatched(Arrival { source, number, .. }) => {
                self.has(source, rank, number, |lane| &lane.departed).then_some((source, rank, number))
            }
            Half::Receive(_, None) => None,
        };
        let whole = match other_end.map(|key| self.messages.entry(key)) {
            None => message,
            Some(Entry::Occupied(entry)) => message.with(entry.remove()),
            Some(Entry::Vacant(entry)) => {
                entry.insert(message);
                return;
            }
        };
        (self.take)(Event::Message(&whole));
    }

    fn beacon_sent(&mut self, key @ (sender, receiver, number): Key, left: i64) {
        if let Some(came) = self.beacons.remove(&key) {
            (self.take)(Event::Beacon { sender, receiver, left, came });
        } else if self.has(receiver, sender, number, |lane| &lane.beacons_heard) {
            self.beacons.insert(key, left);
        }
    }

    fn beacon_heard(&mut self, key @ (sender, receiver, number): Key, came: i64) {
        if let Some(left) = self.beacons.remove(&key) {
            (self.take)(Event::Beacon { sender, receiver, left, came });
        } else if self.has(sender, receiver, number, |lane| &lane.beacons_sent) {
            self.beacons.insert(key, came);
        }
    }

    /// Whether the file of `rank` has a frame of its lane to `peer`.
    fn has(&self, rank: u32, peer: u32, number: u64, frames: fn(&Lane) -> &Numbers) -> bool {
        let lane = self.ranks.get(&rank).and_then(|rank| rank.lanes.get(&peer));
        lane.is_some_and(|lane| frames(lane).contains(number))
    }

    /// The receiver's file does not say that an envelope was taken back, so it would be kept to the end.
    fn withdraw_cancelled(&mut self) {
        let cancelled = (self.messages.iter()).filter(|(_, message)| {
            message.send.is_some_and(|send| send.request.outcome == Outcome::CANCELLED)
        });
        for (sender, receiver, number) in cancelled.map(|(&key, _)| key).collect::<Vec<_>>() {
            if let Some(half) =
                self.replays.get_mut(&receiver).and_then(|replay| replay.withdraw(sender, number))
            {
                self.join(receiver, half);
            }
        }
    }

    fn unfinished(&self) -> impl Iterator<Item = Message> {
        let halves = self
            .replays
            .iter()
            .flat_map(|(&rank, replay)| replay.unfinished().map(move |half| partial(rank, &half)));
        halves.chain(self.messages.values().copied())
    }

    fn open_times(&self, now: i64) -> OpenTimes {
        let mut open = BTreeMap::<u32, Vec<i64>>::new();
        let mut add = |ranks: [Option<u32>; 2], time: i64| {
            ranks.into_iter().flatten().for_each(|rank| open.entry(rank).or_default().push(time));
        };
        for (&number, rank) in self.ranks {
            add([Some(number), None], rank.end);
            rank.lanes.keys().for_each(|&peer| add([Some(number), Some(peer)], rank.opened(peer)));
        }
        for message in self.unfinished() {
            message.times().for_each(|time| add([message.sender, Some(message.receiver)], time));
        }
        for times in open.values_mut() {
            times.push(now);
            times.sort_unstable();
        }
        OpenTimes { by_rank: open, otherwise: vec![now] }
    }
}

/// The message as far as one rank knows it.
fn partial(rank: u32, half: &Half) -> Message {
    let between = |sender, receiver| Message { sender, receiver, send: None, arrival: None, receive: None };
    match *half {
        Half::Send(send) => Message { send: Some(send), ..between(Some(rank), send.peer) },
        Half::Declined { peer, .. } => between(Some(rank), peer),
        Half::Receive(receive, arrival) => {
            Message { arrival, receive: Some(receive), ..between(receive.source, rank) }
        }
        Half::Unmatched(arrival) => Message { arrival: Some(arrival), ..between(Some(arrival.source), rank) },
    }
}
