//! Connections: packets on the wire, windows, and the ways in which they end.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use super::FaultSign;
use super::backend::Release;
use super::kernel::{Kernel, NetworkEvent, Object};
use super::sharing::Shareable;
use crate::{Health, Region};

/// The longest that a stalled packet is held up.
const RETRANSMISSION: Duration = Duration::from_millis(200);

/// How long a connection is idle before a keepalive is sent.
const KEEPALIVE: Duration = Duration::from_secs(2);

/// The most delay that a Unix socket draws.
const LOCAL_LATENCY: Duration = Duration::from_micros(10);

/// One end of a connection.
pub(super) struct End {
    /// None until the dial has been answered.
    pub(super) peer: Option<usize>,
    pub(super) remote_host: usize,
    /// It is a Unix socket, which no trouble of the network's reaches.
    pub(super) is_local: bool,
    /// The descriptors that are on their way to it, each with the position of its message in the stream.
    pub(super) passed: VecDeque<(u64, Shareable)>,
    pub(super) taken_bytes: u64,
    pub(super) latency: Duration,
    window_bytes: usize,
    /// What it has sent, in order of arrival.
    wire: VecDeque<(Instant, Packet)>,
    wire_bytes: usize,
    /// What has arrived, and how much of the first piece has been read.
    inbox: VecDeque<Piece>,
    read_bytes: usize,
    inbox_bytes: usize,
    pub(super) wake_bytes: usize,
    pub(super) sent_bytes: u64,
    acked_bytes: u64,
    retransmits: u64,
    keeps_alive: bool,
    /// The other end's reset was lost.
    missed_reset: bool,
    sent_end: bool,
    heard_end: bool,
    /// It is closed or shut for reading, so it answers bytes with a reset.
    pub(super) resets_on_data: bool,
    /// Its packets no longer get through.
    muted: bool,
    /// How many times in a row an outage has taken its oldest packet, and when it sends that again.
    pub(super) timeouts: u32,
    retry_at: Instant,
    error: Option<i32>,
}

enum Packet {
    Bytes(Piece),
    /// The pages of a zero-copy send, which are read on arrival.
    Pages(Region, Release),
    End,
    Reset,
}

enum Piece {
    Copied(Vec<u8>),
    Lent(Region),
}

/// How a send treats the sender's memory.
#[derive(Clone, Copy)]
pub(super) enum SendMode {
    Copy,
    Lend,
    Pin(Release),
}

impl End {
    pub(super) fn health(&self) -> Health {
        let unacked_bytes = self.sent_bytes - self.acked_bytes;
        Health {
            retransmits: self.retransmits,
            acked_bytes: self.acked_bytes,
            unacked_bytes,
            timeouts: self.timeouts.max(u32::from(self.muted && unacked_bytes > 0)),
            has_ended: self.error.is_some() || self.heard_end || self.sent_end,
            ..Health::default()
        }
    }

    fn awaits_keepalive(&self) -> bool {
        self.keeps_alive && self.missed_reset && !self.muted && self.error.is_none()
    }

    pub(super) fn is_readable(&self) -> bool {
        // The kernel ignores the threshold when the window is all but shut.
        self.inbox_bytes >= self.wake_bytes.min(self.window_bytes / 2).max(1)
            || self.heard_end
            || self.error.is_some()
    }
}

impl Piece {
    fn region(&self) -> Region {
        match self {
            Piece::Copied(bytes) => Region::reading(bytes),
            Piece::Lent(pages) => *pages,
        }
    }

    /// # Safety
    /// The regions must be readable, and hold `len_bytes` between them.
    unsafe fn copy_of(regions: &[Region], len_bytes: usize) -> Piece {
        let mut bytes = Vec::with_capacity(len_bytes);
        for region in regions {
            // SAFETY: the caller vouches for it.
            unsafe { region.first(region.len().min(len_bytes - bytes.len())).append_to(&mut bytes) };
        }
        Piece::Copied(bytes)
    }
}

impl Kernel {
    pub(super) fn end(&self, socket: usize) -> &End {
        let Object::Socket(end) = &self.entries[socket].object else { panic!("{socket} is no socket") };
        end
    }

    pub(super) fn end_mut(&mut self, socket: usize) -> &mut End {
        let Object::Socket(end) = &mut self.entries[socket].object else { panic!("{socket} is no socket") };
        end
    }

    pub(super) fn is_retrying(&self) -> bool {
        let is_calling = |end: &End| end.peer.is_none() && end.error.is_none() && !end.resets_on_data;
        let is_retrying = |end: &End| is_calling(end) || end.retry_at > self.now || end.awaits_keepalive();
        self.entries.iter().any(|entry| matches!(&entry.object, Object::Socket(end) if is_retrying(end)))
    }

    pub(super) fn is_isolated(&self, host: usize) -> bool {
        self.isolated_until[host] > self.now
    }

    /// Counts a lost packet, and returns when it is sent again.
    pub(super) fn back_off(&mut self, socket: usize, first_pause: Duration) -> Instant {
        let (now, end) = (self.now, self.end_mut(socket));
        end.retry_at = now + first_pause * (1 << end.timeouts.min(9));
        end.timeouts += 1;
        end.retry_at
    }

    pub(super) fn is_writable(&self, socket: usize) -> bool {
        let end = self.end(socket);
        end.error.is_some() || end.sent_end || self.room(socket) > 0
    }

    /// # Safety
    /// The regions must be readable for as long as the mode implies. Only a copy may have several.
    pub(super) unsafe fn send(
        &mut self,
        socket: usize,
        regions: &[Region],
        mode: SendMode,
    ) -> io::Result<usize> {
        let end = self.end(socket);
        if let Some(errno) = end.error.or(end.sent_end.then_some(libc::EPIPE)) {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let room_bytes = self.room(socket);
        if room_bytes == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let len_bytes = self.shorten(socket, room_bytes.min(regions.iter().map(|region| region.len()).sum()));
        let packet = match mode {
            // SAFETY: the caller vouches for the regions.
            SendMode::Copy => Packet::Bytes(unsafe { Piece::copy_of(regions, len_bytes) }),
            SendMode::Lend => {
                self.tally.lent_bytes += len_bytes as u64;
                Packet::Bytes(Piece::Lent(regions[0].first(len_bytes)))
            }
            SendMode::Pin(release) => {
                self.tally.zero_copy_bytes += len_bytes as u64;
                Packet::Pages(regions[0].first(len_bytes), release)
            }
        };
        self.end_mut(socket).wire_bytes += len_bytes;
        self.end_mut(socket).sent_bytes += len_bytes as u64;
        self.transmit(socket, packet);
        Ok(len_bytes)
    }

    /// # Safety
    /// The regions must be writable, and pages lent to this socket still mapped.
    pub(super) unsafe fn recv(&mut self, socket: usize, regions: &[Region]) -> io::Result<usize> {
        let end = self.end(socket);
        match (end.inbox_bytes, end.heard_end, end.error) {
            (0, true, _) => return Ok(0),
            (0, _, Some(errno)) => return Err(io::Error::from_raw_os_error(errno)),
            (0, ..) => return Err(io::ErrorKind::WouldBlock.into()),
            _ => {}
        }
        let len_bytes =
            self.shorten(socket, end.inbox_bytes.min(regions.iter().map(|region| region.len()).sum()));
        let end = self.end_mut(socket);
        let mut left_bytes = len_bytes;
        for region in regions {
            let mut target = region.first(region.len().min(left_bytes));
            left_bytes -= target.len();
            while !target.is_empty() {
                let unread = end.inbox[0].region().after(end.read_bytes);
                let step_bytes = unread.len().min(target.len());
                // SAFETY: the caller vouches for the target and for lent pages.
                unsafe { target.copy_from(unread.first(step_bytes)) };
                target = target.after(step_bytes);
                end.read_bytes += step_bytes;
                if step_bytes == unread.len() {
                    end.inbox.pop_front();
                    end.read_bytes = 0;
                }
            }
        }
        end.inbox_bytes -= len_bytes;
        end.taken_bytes += len_bytes as u64;
        end.peer.into_iter().for_each(|peer| self.mark_changed(peer));
        Ok(len_bytes)
    }

    pub(super) fn deliver(&mut self, socket: usize) {
        let (now, Some(peer)) = (self.now, self.end(socket).peer) else { return };
        if self.end(socket).muted {
            return;
        }
        let is_due = |end: &End| end.wire.front().is_some_and(|&(at, _)| at.max(end.retry_at) <= now);
        while is_due(self.end(socket)) {
            if !self.end(socket).is_local
                && [socket, peer].iter().any(|&end| self.is_isolated(self.entries[end].host))
            {
                let retry_at = self.back_off(socket, RETRANSMISSION);
                return self.schedule(retry_at, NetworkEvent::Arrival(socket));
            }
            self.end_mut(socket).timeouts = 0;
            self.tally.packets += 1;
            self.mark_changed(peer);
            match self.end_mut(socket).wire.pop_front().expect("it was just seen").1 {
                Packet::Bytes(piece) => self.arrive(socket, peer, piece),
                Packet::Pages(pages, release) => {
                    // SAFETY: a zero-copy send's memory stays valid until its release.
                    let piece = unsafe { Piece::copy_of(&[pages], pages.len()) };
                    self.schedule_release(release);
                    self.arrive(socket, peer, piece);
                }
                Packet::End if self.end(peer).error.is_some() => self.transmit(peer, Packet::Reset),
                Packet::End => self.end_mut(peer).heard_end = true,
                Packet::Reset => self.fail(peer, libc::ECONNRESET),
            }
        }
    }

    pub(super) fn shut_writing(&mut self, socket: usize) {
        let end = self.end_mut(socket);
        if !std::mem::replace(&mut end.sent_end, true) && end.error.is_none() {
            self.transmit(socket, Packet::End);
        }
        self.mark_changed(socket);
    }

    pub(super) fn shut_reading(&mut self, socket: usize) {
        let end = self.end_mut(socket);
        (end.resets_on_data, end.heard_end) = (true, true);
        self.mark_changed(socket);
    }

    /// Closes one end, as the `close` system call does.
    pub(super) fn close_socket(&mut self, socket: usize) {
        if self.end(socket).inbox_bytes > 0 {
            return self.reset(socket);
        }
        self.shut_writing(socket);
        self.shut_reading(socket);
    }

    pub(super) fn reset(&mut self, socket: usize) {
        let end = self.end_mut(socket);
        (end.inbox, end.inbox_bytes, end.read_bytes, end.resets_on_data) = (VecDeque::new(), 0, 0, true);
        self.abort(socket);
    }

    /// Breaks one end, which says so once. What has arrived there can still be read.
    fn abort(&mut self, socket: usize) {
        if self.end(socket).error.is_some() {
            return;
        }
        self.fail(socket, libc::ECONNRESET);
        if self.end(socket).is_local || !self.chance(self.conditions.lost_reset_percent) {
            self.transmit(socket, Packet::Reset);
        } else if let Some(peer) = self.end(socket).peer {
            self.end_mut(peer).missed_reset = true;
            self.plan_keepalive(peer);
        }
    }

    pub(super) fn keep_alive(&mut self, socket: usize) {
        self.end_mut(socket).keeps_alive = true;
        self.plan_keepalive(socket);
    }

    /// The only keepalive that makes a difference here is one that draws a second reset.
    fn plan_keepalive(&mut self, socket: usize) {
        if self.end(socket).awaits_keepalive() {
            self.schedule(self.now + KEEPALIVE, NetworkEvent::Keepalive(socket));
        }
    }

    /// Breaks one end. Of what it has sent, some had left the host already, and the rest is dropped.
    pub(super) fn fail(&mut self, socket: usize, errno: i32) {
        if self.end(socket).error.is_some() {
            return;
        }
        let mut wire = std::mem::take(&mut self.end_mut(socket).wire);
        let departed = self.rng.usize(..=wire.len());
        for (_, packet) in &mut wire {
            if let Packet::Pages(pages, release) = *packet {
                // SAFETY: a zero-copy send's memory stays valid until its release.
                *packet = Packet::Bytes(unsafe { Piece::copy_of(&[pages], pages.len()) });
                self.schedule_release(release);
            }
        }
        wire.truncate(departed);
        let end = self.end_mut(socket);
        (end.wire, end.error) = (wire, Some(errno));
        self.mark_changed(socket);
    }

    pub(super) fn kill(&mut self, host: usize, sign: FaultSign) {
        self.deaths[host] = Some(sign);
        self.unshare(host);
        for socket in self.sockets(|kernel, socket| kernel.entries[socket].host == host) {
            if sign == FaultSign::Silent {
                self.mute(socket);
            }
            // Its own threads run on, to clean up, and find every socket broken.
            self.close_socket(socket);
            if sign == FaultSign::Silent {
                self.fail(socket, libc::ENETDOWN);
            }
        }
    }

    pub(super) fn cut(&mut self, sign: FaultSign) -> Option<[usize; 2]> {
        let connected = self.sockets(|kernel, socket| kernel.end(socket).peer.is_some());
        let socket = self.rng.choice(connected)?;
        let peer = self.end(socket).peer?;
        match sign {
            FaultSign::Silent if !self.end(socket).is_local => self.mute(socket),
            _ => self.abort(socket),
        }
        Some([socket, peer].map(|end| self.entries[end].host))
    }

    fn sockets(&self, wanted: impl Fn(&Kernel, usize) -> bool) -> Vec<usize> {
        let is_socket = |handle: usize| matches!(self.entries[handle].object, Object::Socket(_));
        let open = (0..self.entries.len()).filter(|&handle| self.entries[handle].is_open);
        open.filter(|&handle| is_socket(handle) && wanted(self, handle)).collect()
    }

    fn mute(&mut self, socket: usize) {
        for end in [socket].into_iter().chain(self.end(socket).peer) {
            self.end_mut(end).muted = true;
        }
    }

    pub(super) fn open_end(
        &mut self,
        host: usize,
        remote_host: usize,
        peer: Option<usize>,
        is_local: bool,
    ) -> usize {
        let end = End {
            remote_host,
            peer,
            is_local,
            passed: VecDeque::new(),
            taken_bytes: 0,
            latency: self.up_to(if is_local { LOCAL_LATENCY } else { self.conditions.latency }),
            window_bytes: self.rng.usize(self.conditions.window_bytes / 4..=self.conditions.window_bytes),
            wire: VecDeque::new(),
            wire_bytes: 0,
            inbox: VecDeque::new(),
            read_bytes: 0,
            inbox_bytes: 0,
            wake_bytes: 1,
            sent_bytes: 0,
            acked_bytes: 0,
            keeps_alive: false,
            missed_reset: false,
            retransmits: 0,
            sent_end: false,
            heard_end: false,
            resets_on_data: false,
            muted: false,
            timeouts: 0,
            retry_at: self.now,
            error: None,
        };
        self.open(host, Object::Socket(end))
    }

    fn room(&self, socket: usize) -> usize {
        let end = self.end(socket);
        let Some(peer) = end.peer.map(|peer| self.end(peer)) else { return 0 };
        peer.window_bytes.saturating_sub(end.wire_bytes + peer.inbox_bytes)
    }

    fn transmit(&mut self, socket: usize, packet: Packet) {
        let latency = self.end(socket).latency;
        self.end_mut(socket).retransmits += u64::from(self.chance(self.conditions.loss_percent));
        let spread = if !self.end(socket).is_local && self.chance(self.conditions.stall_percent) {
            RETRANSMISSION
        } else {
            latency
        };
        let at = self.now + latency / 2 + self.up_to(spread);
        let wire = &mut self.end_mut(socket).wire;
        let at = wire.back().map_or(at, |&(last, _)| at.max(last));
        wire.push_back((at, packet));
        self.schedule(at, NetworkEvent::Arrival(socket));
    }

    fn arrive(&mut self, socket: usize, peer: usize, piece: Piece) {
        let len_bytes = piece.region().len();
        self.end_mut(socket).wire_bytes -= len_bytes;
        let end = self.end_mut(peer);
        if end.resets_on_data || end.error.is_some() {
            self.fail(peer, libc::ECONNRESET);
            self.transmit(peer, Packet::Reset);
        } else {
            end.inbox_bytes += len_bytes;
            end.inbox.push_back(piece);
            self.end_mut(socket).acked_bytes += len_bytes as u64;
        }
    }
}
