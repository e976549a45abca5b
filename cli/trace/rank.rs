//! What must be known of a rank's whole file before its records can be joined to those of other ranks.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};
use std::iter;

use anyhow::Result;
use ringway::LaneKind;

use super::clocks::Retiming;
use super::file::{Header, TraceFile};
use super::message::NEVER;
use super::numbers::Numbers;
use super::record::Record;

pub(super) type Ranks = BTreeMap<u32, Rank>;

/// Its size follows the number of peers and of gaps, and not that of messages.
pub(super) struct Rank {
    file: TraceFile,
    /// Later readings stop here too, though a running job's file grows.
    records: usize,
    retiming: Retiming,
    pub(super) lanes: BTreeMap<u32, Lane>,
    pub(super) sends: u64,
    pub(super) dropped_records: u64,
    /// Every record after this is in the file.
    pub(super) whole_since: i64,
    pub(super) end: i64,
    pub(super) has_closed: bool,
}

/// Which frames of the lane to one peer are in the file, so that nothing waits for one that is not.
#[derive(Default)]
pub(super) struct Lane {
    opened: Option<i64>,
    /// Unknown if the record of its opening was dropped.
    pub(super) kind: Option<LaneKind>,
    /// Only those whose send is in the file too.
    pub(super) departed: Numbers,
    pub(super) arrived: Numbers,
    /// The envelopes that have a gap between their arrival and their match.
    pub(super) matched_after_gap: Numbers,
    /// The highest number to arrive before the last gap.
    before_gap: u64,
    pub(super) beacons_sent: Numbers,
    pub(super) beacons_heard: Numbers,
}

impl Rank {
    /// Gives what the file holds up to the first error, and that error.
    pub(super) fn survey(file: TraceFile) -> (Rank, Result<()>) {
        let mut reader = file.reader();
        let mut rank = Rank {
            file,
            records: 0,
            retiming: Retiming::NONE,
            lanes: BTreeMap::new(),
            sends: 0,
            dropped_records: 0,
            whole_since: 0,
            end: 0,
            has_closed: false,
        };
        let mut destinations = foldhash::HashMap::default();
        loop {
            match reader.read() {
                Ok(Some((time, record))) => rank.note(time, record, &mut destinations),
                end => return (rank, end.map(drop)),
            }
        }
    }

    pub(super) fn header(&self) -> &Header {
        &self.file.header
    }

    /// Reads the file again. Times never fall, and the last record is [`Record::End`].
    pub(super) fn records(&self) -> impl Iterator<Item = (i64, Record)> {
        let mut reader = self.file.reader();
        let records = iter::from_fn(move || reader.read().ok().flatten()).take(self.records);
        records.map(|(time, record)| (self.retiming.apply(time), record)).chain([(self.end, Record::End)])
    }

    /// When the lane to a peer opened. A send cannot lack credit before that.
    pub(super) fn opened(&self, peer: u32) -> i64 {
        self.lanes.get(&peer).and_then(|lane| lane.opened).map_or(NEVER, |time| self.retiming.apply(time))
    }

    /// Moves every time from the file's own clock to the job's.
    pub(super) fn retime(&mut self, retiming: Retiming) {
        (self.retiming, self.end) = (retiming, retiming.apply(self.end));
        if self.whole_since != NEVER {
            self.whole_since = retiming.apply(self.whole_since);
        }
    }

    /// `destinations` has those of the sends that are not done.
    fn note(&mut self, time: i64, record: Record, destinations: &mut foldhash::HashMap<u64, u32>) {
        (self.records, self.end, self.whole_since) = (self.records + 1, time, self.whole_since.min(time));
        match record {
            Record::Send { id, peer, .. } => {
                self.sends += 1;
                destinations.insert(id, peer);
            }
            Record::Receive { id, .. } | Record::Done { id, .. } => _ = destinations.remove(&id),
            Record::Departed { id, number, .. } => {
                if let Some(&peer) = destinations.get(&id) {
                    self.lanes.entry(peer).or_default().departed.insert(number);
                }
            }
            Record::Arrived { source, number, .. } => self.open_lane(source).arrived.insert(number),
            Record::Matched { source, number, .. } => {
                if let Some(lane) = self.lanes.get_mut(&source).filter(|lane| number <= lane.before_gap) {
                    lane.matched_after_gap.insert(number);
                }
            }
            Record::LinkOpened { peer, kind } => {
                let lane = self.open_lane(peer);
                (lane.opened, lane.kind) = (Some(time), Some(kind));
            }
            Record::BeaconSent { peer, number } => self.open_lane(peer).beacons_sent.insert(number),
            Record::BeaconHeard { peer, number } => self.open_lane(peer).beacons_heard.insert(number),
            Record::Closed => self.has_closed = true,
            Record::Gap { records } => {
                (self.dropped_records, self.whole_since) = (self.dropped_records + records, NEVER);
                self.lanes.values_mut().for_each(|lane| lane.before_gap = lane.arrived.highest());
                destinations.clear();
            }
            Record::Awaited { .. } | Record::Retransmits { .. } | Record::Alive | Record::End => {}
        }
    }

    /// If the record of its opening was dropped, it counts as open from the start.
    fn open_lane(&mut self, peer: u32) -> &mut Lane {
        let lane = self.lanes.entry(peer).or_default();
        lane.opened.get_or_insert(0);
        lane
    }
}

/// The records of all ranks in the order of time, each with its rank.
pub(super) fn interleave(ranks: &Ranks) -> impl Iterator<Item = (u32, i64, Record)> {
    let mut files: Vec<_> = ranks.iter().map(|(&rank, file)| (rank, file.records().peekable())).collect();
    let mut queue: BinaryHeap<_> = (files.iter_mut().enumerate())
        .filter_map(|(index, (_, records))| Some(Reverse((records.peek()?.0, index))))
        .collect();
    iter::from_fn(move || {
        let mut earliest = queue.peek_mut()?;
        let (rank, records) = &mut files[earliest.0.1];
        let (time, record) = records.next()?;
        match records.peek() {
            Some(&(next, _)) if next == time => {}
            Some(&(next, _)) => earliest.0.0 = next,
            None => _ = PeekMut::pop(earliest),
        }
        Some((*rank, time, record))
    })
}
