//! One application thread. It makes calls of the public interface, and enters each in the history.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use super::buffer::{Block, Buffer, payload};
use super::cluster::Cluster;
use super::history::{Call, End, History, Way, Wish};
use super::threads::{self, Channel};
use crate::{Comm, Engine, Error, Message, Outcome, Request, Source, Status, Tag};

pub(super) struct Caller {
    pub(super) cluster: Rc<Cluster>,
    pub(super) rank: usize,
    /// Messages that it has claimed, each with the claim's record.
    pub(super) claims: Vec<(usize, Message)>,
    history: History,
    comms: Vec<Comm>,
    /// The records and buffers of dropped requests that have not been seen to end.
    orphans: Vec<(usize, Arc<Block>)>,
}

/// A request in flight.
pub(super) struct Live {
    record: usize,
    handle: Handle,
}

/// A message to send. Its length may be raised a little, to tell it from the others.
#[derive(Clone, Copy, Debug)]
pub(super) struct Letter {
    pub(super) dest: usize,
    pub(super) tag: u64,
    pub(super) len_bytes: usize,
    pub(super) synchronous: bool,
}

/// How to ask for a message.
#[derive(Clone, Copy, Debug)]
pub(super) enum Asking {
    Into(usize),
    ToFit,
    Claim,
    Probe,
}

/// How to wait for a request.
#[derive(Clone, Copy, Debug)]
pub(super) enum Patience {
    /// `is_done`.
    None,
    For(Duration),
    Endless,
    /// As a future, until it ends.
    Awaits,
}

enum Handle {
    Send(Request<Buffer>, Arc<Block>),
    Receive(Request<Buffer>, Arc<Block>),
    ToFit(Request<Vec<u8>>),
    Claim(Request<Option<Message>>),
    Probe(Request<()>),
}

/// The waker of a thread that awaits a future.
#[derive(Default)]
struct Alarm(std::sync::atomic::AtomicBool);

impl Caller {
    /// All of a rank's callers must be given the same communicators, in the same order.
    pub(super) fn new(cluster: &Rc<Cluster>, history: &History, comms: &[Comm]) -> Caller {
        let (cluster, history, rank) = (cluster.clone(), history.clone(), comms[0].rank());
        Caller { cluster, rank, claims: Vec::new(), history, comms: comms.to_vec(), orphans: Vec::new() }
    }

    pub(super) fn start_send(&self, comm: usize, letter: Letter) -> Live {
        let (record, buffer) = self.prepare_send(comm, letter);
        let (block, start) = (buffer.block(), if letter.synchronous { Comm::issend } else { Comm::isend });
        Live {
            record,
            handle: Handle::Send(start(&self.comms[comm], letter.dest, letter.tag, buffer), block),
        }
    }

    pub(super) fn send(&self, comm: usize, letter: Letter) {
        let (record, buffer) = self.prepare_send(comm, letter);
        let send = if letter.synchronous { Comm::ssend } else { Comm::send };
        self.history.finish(record, send(&self.comms[comm], letter.dest, letter.tag, &buffer), None);
    }

    pub(super) fn ask(&self, comm: usize, wish: Wish, asking: Asking) -> Live {
        let call = match asking {
            Asking::Into(_) | Asking::ToFit => Call::Receive(wish),
            Asking::Claim => Call::Claim { wish, is_held: true },
            Asking::Probe => Call::Probe(wish),
        };
        let (record, comm, (source, tag)) =
            (self.history.begin(self.rank, comm, call), &self.comms[comm], terms(wish));
        let handle = match asking {
            Asking::Into(len_bytes) => {
                let buffer = self.cluster.arena.blank(len_bytes);
                let block = buffer.block();
                Handle::Receive(comm.irecv(source, tag, buffer), block)
            }
            Asking::ToFit => Handle::ToFit(comm.irecv_vec(source, tag)),
            Asking::Claim => Handle::Claim(comm.iclaim(source, tag)),
            Asking::Probe => Handle::Probe(comm.iprobe(source, tag)),
        };
        Live { record, handle }
    }

    pub(super) fn recv(&self, comm: usize, wish: Wish, len_bytes: usize) {
        let (mut buffer, (source, tag)) = (self.cluster.arena.blank(len_bytes), terms(wish));
        let record = self.history.begin(self.rank, comm, Call::Receive(wish));
        let outcome = self.comms[comm].recv(source, tag, &mut buffer);
        self.history.finish(record, outcome, Some(&buffer));
    }

    /// Returns whether it found a message or failed.
    pub(super) fn try_probe(&self, comm: usize, wish: Wish) -> bool {
        let (record, (source, tag)) = (self.history.begin(self.rank, comm, Call::Probe(wish)), terms(wish));
        let Some(outcome) = self.comms[comm].try_probe(source, tag).transpose() else {
            self.history.end(record, threads::moment(), End::Unknown);
            return false;
        };
        self.history.finish(record, outcome, None);
        true
    }

    /// Starts to receive the newest claimed message, or else drops it.
    pub(super) fn use_claim(&mut self, is_wanted: bool) -> Option<Live> {
        let (claim, message) = self.claims.pop()?;
        let number = self.history.release_claim(claim);
        if !is_wanted {
            return None;
        }
        let buffer = self.cluster.arena.blank(message.status().bytes as usize + 1);
        let comm = self.history.0.borrow().records[claim].comm;
        let (record, block) = (self.history.begin(self.rank, comm, Call::Fetch(number)), buffer.block());
        Some(Live { record, handle: Handle::Receive(message.irecv(buffer), block) })
    }

    /// Gives the request back if it has not ended.
    pub(super) fn wait(&mut self, Live { record, handle }: Live, patience: Patience) -> Option<Live> {
        let finish = |outcome, filled: Option<&[u8]>| self.history.finish(record, outcome, filled);
        let ended = match handle {
            Handle::Send(request, block) => wait(request, patience)
                .map(|(outcome, _)| finish(outcome, None))
                .map_err(|request| Handle::Send(request, block)),
            Handle::Receive(request, block) => wait(request, patience)
                .map(|(outcome, buffer)| finish(outcome, Some(&buffer)))
                .map_err(|request| Handle::Receive(request, block)),
            Handle::ToFit(request) => wait(request, patience)
                .map(|(outcome, array)| finish(outcome.clone(), outcome.is_ok().then_some(&array)))
                .map_err(Handle::ToFit),
            Handle::Claim(request) => wait(request, patience)
                .map(|(outcome, message)| {
                    finish(outcome, None);
                    self.claims.extend(message.map(|message| (record, message)));
                })
                .map_err(Handle::Claim),
            Handle::Probe(request) => {
                wait(request, patience).map(|(outcome, ())| finish(outcome, None)).map_err(Handle::Probe)
            }
        };
        ended.err().map(|handle| Live { record, handle })
    }

    pub(super) fn cancel(&self, live: &Live) {
        self.history.withdraw(live.record);
        match &live.handle {
            Handle::Send(request, _) | Handle::Receive(request, _) => request.cancel(),
            Handle::ToFit(request) => request.cancel(),
            Handle::Claim(request) => request.cancel(),
            Handle::Probe(request) => request.cancel(),
        }
    }

    /// Drops a send, or a receive whose buffer would show what it got. Any other request is given back.
    pub(super) fn abandon(&mut self, live: Live, receives_too: bool) -> Option<Live> {
        let is_fetch = matches!(self.history.0.borrow().records[live.record].call, Call::Fetch(_));
        match &live.handle {
            Handle::Send(_, block) => self.orphans.push((live.record, block.clone())),
            Handle::Receive(_, block) if receives_too && !is_fetch => {
                self.history.withdraw(live.record);
                self.orphans.push((live.record, block.clone()));
            }
            _ => return Some(live),
        }
        self.orphans.last()?.1.bequeath();
        None
    }

    /// Records the dropped requests that have ended.
    pub(super) fn bury_orphans(&mut self) {
        self.orphans.retain(|(record, block)| {
            let remains = block.take_remains();
            remains
                .map(|(moment, contents)| self.history.finish_abandoned(*record, moment, &contents))
                .is_none()
        });
    }

    fn prepare_send(
        &self,
        comm: usize,
        Letter { dest, tag, len_bytes, synchronous }: Letter,
    ) -> (usize, Buffer) {
        let len_bytes = self.history.unique_len([self.rank, dest, comm], tag, len_bytes);
        let record = self.history.begin(self.rank, comm, Call::Send { dest, tag, len_bytes, synchronous });
        (record, self.cluster.arena.holding(payload(record, len_bytes)))
    }
}

/// Takes a rank out of its job.
pub(super) fn leave(engine: Engine, history: &History, way: Way) {
    let rank = engine.world().rank();
    history.change_exit(rank, |exit| (exit.began, exit.way) = (Some(threads::moment()), way));
    let result = match way {
        Way::Close => engine.close(),
        Way::CloseWithin(timeout) => engine.close_timeout(timeout),
        Way::Drop => {
            drop(engine);
            Ok(())
        }
    };
    assert!(matches!(result, Ok(()) | Err(Error::Undelivered { .. })), "rank {rank} closed with {result:?}");
    history.change_exit(rank, |exit| exit.is_over = true);
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.store(true, std::sync::atomic::Ordering::Relaxed);
        threads::wake(Channel::Address(Arc::as_ptr(&self).addr()));
    }
}

fn wait<B>(request: Request<B>, patience: Patience) -> Result<(Result<Status, Error>, B), Request<B>> {
    let outcome = match patience {
        Patience::None if !request.is_done() => return Err(request),
        Patience::None | Patience::Endless => request.wait(),
        Patience::For(timeout) => request.wait_timeout(timeout)?,
        Patience::Awaits => block_on(request),
    };
    Ok(outcome
        .map_or_else(|failed| (Err(failed.error), failed.buffer), |done| (Ok(done.status), done.buffer)))
}

fn block_on<B>(mut request: Request<B>) -> Outcome<B> {
    loop {
        let alarm = Arc::new(Alarm::default());
        if let Poll::Ready(outcome) =
            Pin::new(&mut request).poll(&mut Context::from_waker(&alarm.clone().into()))
        {
            return outcome;
        }
        while !alarm.0.load(std::sync::atomic::Ordering::Relaxed) {
            threads::park(Channel::Address(Arc::as_ptr(&alarm).addr()), None);
        }
    }
}

fn terms(wish: Wish) -> (Source, Tag) {
    (wish.source.map_or(Source::Any, Source::Rank), wish.tag.map_or(Tag::Any, Tag::Is))
}
