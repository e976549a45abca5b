//! One rank's half of the measurement of a pair: the path's MTU, latency, loss, and bandwidth each way.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringway::{Comm, PeerStats};
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::path::{self, Path};
use super::survey::{Link, median};
use crate::payload::{self, check_stamp, stamp};

/// A pair that needs longer has failed.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(15);

/// Each has the size of its messages, the most round trips, and the longest that they may take.
const FOR_LATENCY: (usize, u64, Duration) = (8, 300, Duration::from_millis(60));
const FOR_LOSS: (usize, u64, Duration) = (1024, 1500, Duration::from_millis(300));

/// A second look sends so many times as many packets.
const THOROUGH: u32 = 4;

const STREAM_TIME: Duration = Duration::from_millis(300);
const MESSAGE_BYTES: usize = 1 << 20;
const MOST_IN_FLIGHT: usize = 8;

/// What rank 0 tells one end of a pair to do.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Task {
    /// No two tasks of a rank share it, so what a failed one leaves behind does no harm.
    pub(super) tag: u64,
    pub(super) partner: usize,
    pub(super) is_second_look: bool,
}

/// What one end knows of the link to its partner, and the rate of the link from it.
#[derive(Serialize, Deserialize)]
pub(super) struct Half {
    pub(super) outgoing: Link,
    pub(super) incoming_mbit_per_s: Option<f64>,
}

/// Keeps its buffers from one task to the next.
pub(super) struct Meter<'a> {
    world: &'a Comm,
    /// Those to receive into, and those to send.
    spare: [Vec<Vec<u8>>; 2],
}

impl<'a> Meter<'a> {
    pub(super) fn new(world: &'a Comm) -> Self {
        Self { world, spare: Default::default() }
    }

    pub(super) fn measure(&mut self, task: Task) -> Half {
        let link = Link { from: self.world.rank(), to: task.partner, ..Link::default() };
        let mut half = Half { outgoing: link, incoming_mbit_per_s: None };
        // The text must fit a small packet.
        let brief = |error: anyhow::Error| format!("{:.200}", format!("{error:#}"));
        half.outgoing.failure = self.fill_in(&mut half, task).err().map(brief);
        half
    }

    fn fill_in(&mut self, half: &mut Half, Task { tag, partner: peer, is_second_look }: Task) -> Result<()> {
        let channel = Channel { world: self.world, peer, tag, deadline: Some(Instant::now() + TIME_LIMIT) };
        let (link, leads) = (&mut half.outgoing, self.world.rank() < peer);
        channel.swap(())?;
        let address = stats(&channel).address.filter(|address| !address.ip().is_loopback());
        link.is_local = address.is_none();
        match address.map(path::probe) {
            Some(Ok(Path::Carries(mtu))) => link.path_mtu = Some(mtu),
            Some(Ok(Path::DropsAbove(mtu))) => (link.path_mtu, link.is_black_hole) = (Some(mtu), true),
            // A firewall may let only one side dial, and a lane needs no more.
            Some(Err(_)) | None => {}
        }
        let would_stall = channel.swap(link.is_black_hole)? | link.is_black_hole;
        link.latency_us = median(ping(&channel, leads, FOR_LATENCY)?.into_iter());
        if would_stall {
            return Ok(());
        }

        let ((bytes, trips, time), times) = (FOR_LOSS, if is_second_look { THOROUGH } else { 1 });
        let before = stats(&channel);
        link.probes = ping(&channel, leads, (bytes, trips * u64::from(times), time * times))?.len() as u64;
        channel.swap(())?;
        let after = stats(&channel);
        let lost = |peer: &PeerStats| peer.retransmits.saturating_sub(peer.needless_retransmits);
        link.lost = lost(&after).saturating_sub(lost(&before));

        for (spare, is_source) in self.spare.iter_mut().zip([false, true]) {
            (spare.len()..MOST_IN_FLIGHT)
                .try_for_each(|_| payload::new(MESSAGE_BYTES, is_source).map(|it| spare.push(it)))?;
        }
        channel.swap(())?;
        for sends in [leads, !leads] {
            if sends {
                self.send_stream(&channel).context("sending")?;
            } else {
                half.incoming_mbit_per_s = Some(self.receive_stream(&channel).context("receiving")?);
            }
            channel.swap(())?;
        }
        link.retransmits = stats(&channel).retransmits.saturating_sub(after.retransmits);
        Ok(())
    }

    /// More is in flight the more has gone, so that a slow link has little left when the time is up.
    fn send_stream(&mut self, channel: &Channel) -> Result<()> {
        let (start, mut in_flight) = (Instant::now(), VecDeque::new());
        for number in 0.. {
            if in_flight.len() >= (2 + number / 4).min(MOST_IN_FLIGHT) {
                self.spare[1].push(channel.wait(in_flight.pop_front().expect("it is not empty"))?.buffer);
            }
            if number >= 2 && start.elapsed() >= STREAM_TIME {
                break;
            }
            let mut buffer = self.spare[1].pop().expect("there is one for each send in flight");
            stamp(&mut buffer, number as i64);
            in_flight.push_back(self.world.issend(channel.peer, channel.tag + 1, buffer));
        }
        // An empty message for each receive that is still posted.
        let ends = (0..MOST_IN_FLIGHT).map(|_| self.world.isend(channel.peer, channel.tag + 1, Vec::new()));
        in_flight.extend(ends);
        for request in in_flight {
            self.spare[1].extend(Some(channel.wait(request)?.buffer).filter(|buffer| !buffer.is_empty()));
        }
        Ok(())
    }

    /// Nothing leaves before a receive is posted, so the rate is never more than the link's.
    fn receive_stream(&mut self, channel: &Channel) -> Result<f64> {
        let (world, start) = (self.world, Instant::now());
        let post = |buffer| world.irecv(channel.peer, channel.tag + 1, buffer);
        let mut posted: VecDeque<_> = self.spare[0].drain(..).map(post).collect();
        let (mut messages, mut took) = (0, Duration::MAX);
        while let Some(request) = posted.pop_front() {
            let done = channel.wait(request)?;
            if done.status.bytes == 0 {
                self.spare[0].push(done.buffer);
            } else {
                check_stamp(&done.buffer, messages)?;
                (messages, took) = (messages + 1, start.elapsed());
                posted.push_back(post(done.buffer));
            }
        }
        // The buffers come back in turn, so the last of them has the last message.
        self.spare[0].last().map_or(Ok(()), |buffer| payload::verify(buffer))?;
        Ok(messages as f64 * (8 * MESSAGE_BYTES) as f64 / took.as_secs_f64() / 1e6)
    }
}

/// Gives half of each round trip, in microseconds. The leader's first byte says whether another follows.
fn ping(
    channel: &Channel,
    leads: bool,
    (bytes, most_trips, time): (usize, u64, Duration),
) -> Result<Vec<f64>> {
    let Channel { world, peer, tag, .. } = *channel;
    let (start, mut buffer, mut half_trips_us) = (Instant::now(), vec![1u8; bytes], Vec::new());
    while buffer[0] == 1 {
        let sent = Instant::now();
        if leads {
            buffer[0] = u8::from((half_trips_us.len() as u64) < most_trips - 1 && sent < start + time);
            buffer = channel.wait(world.isend(peer, tag, buffer))?.buffer;
        }
        buffer = channel.wait(world.irecv(peer, tag, buffer))?.buffer;
        if !leads {
            buffer = channel.wait(world.isend(peer, tag, buffer))?.buffer;
        }
        half_trips_us.push(sent.elapsed().as_secs_f64() * 0.5e6);
    }
    Ok(half_trips_us)
}

fn stats(channel: &Channel) -> PeerStats {
    channel.world.stats().peers.into_iter().find(|peer| peer.rank == channel.peer).unwrap_or_default()
}
