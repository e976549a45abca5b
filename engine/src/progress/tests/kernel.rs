//! The least kernel that a core can run on, made of loom's primitives: one socket, the poller, a doorbell and a
//! backend. Each call is one atomic step, as a system call is.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use loom::sync::{Condvar, Mutex};
use ringway_transport::{
    Backend, Completion, Doorbell, Event, Handle, Network, Operation, Poller, Ready, Region, Route, Socket,
    Token,
};

use super::PEER;

const BELL: Handle = Handle(0);
const GATE: Handle = Handle(1);

#[derive(Clone)]
pub(super) struct Kernel(Arc<Shared>);

struct Shared {
    devices: Mutex<Devices>,
    /// For those who sleep in the poller, in the backend, and as the peer.
    sleepers: [Condvar; 3],
    /// Moves only when the alarm goes off. Reading it is no point of interest to loom.
    clock: std::sync::Mutex<Instant>,
}

#[derive(Default)]
pub(super) struct Devices {
    pub(super) inbound: VecDeque<u8>,
    pub(super) outbound: Vec<u8>,
    /// The alarm never goes off, so whatever needs it hangs.
    pub(super) frozen: bool,
    reset: bool,
    removed: bool,
    interrupted: bool,
    gate_shut: bool,
    alarm: Option<Instant>,
    rung: bool,
}

/// The backend.
pub(super) struct Ring {
    kernel: Kernel,
    polls: Vec<(Token, Handle)>,
    cancelled: Vec<Token>,
}

impl Devices {
    fn socket_is_ready(&self) -> bool {
        !self.removed && (self.reset || !self.inbound.is_empty())
    }

    fn poller_is_ready(&self) -> bool {
        self.interrupted || self.socket_is_ready()
    }

    /// An alarm that is set may go off at any step.
    fn due_alarm(&self) -> Option<Instant> {
        self.alarm.filter(|_| !self.frozen)
    }

    fn is_readable(&self, handle: Handle) -> bool {
        match handle {
            BELL => self.rung,
            _ => self.due_alarm().is_some() || !self.gate_shut && self.poller_is_ready(),
        }
    }
}

impl Kernel {
    pub(super) fn new() -> Kernel {
        let (devices, sleepers) = Default::default();
        Kernel(Arc::new(Shared { devices, sleepers, clock: Instant::now().into() }))
    }

    pub(super) fn ring_backend(&self) -> Ring {
        Ring { kernel: self.clone(), polls: Vec::new(), cancelled: Vec::new() }
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Devices) -> T) -> T {
        let mut devices = self.0.devices.lock().unwrap();
        let written = devices.outbound.len();
        let result = change(&mut devices);
        let for_backend = devices.is_readable(BELL) || devices.is_readable(GATE);
        let news = [devices.poller_is_ready(), for_backend, devices.outbound.len() > written];
        self.0
            .sleepers
            .iter()
            .zip(news)
            .filter(|(_, news)| *news)
            .for_each(|(sleepers, _)| sleepers.notify_all());
        result
    }

    /// Waits until so many bytes have been sent.
    pub(super) fn await_outbound(&self, len_bytes: usize) {
        self.sleep(2, |devices| (devices.outbound.len() >= len_bytes).then_some(()));
    }

    fn sleep<T>(&self, sleepers: usize, mut look: impl FnMut(&Devices) -> Option<T>) -> T {
        let mut devices = self.0.devices.lock().unwrap();
        loop {
            if let Some(found) = look(&devices) {
                return found;
            }
            devices = self.0.sleepers[sleepers].wait(devices).unwrap();
        }
    }
}

impl Backend for Ring {
    unsafe fn submit(&mut self, token: Token, operation: Operation) {
        let Operation::Readable(handle) = operation else { unreachable!("there are no bulk lanes") };
        self.polls.push((token, handle));
    }

    fn cancel(&mut self, token: Token) {
        self.cancelled.push(token);
    }

    fn wait(&mut self, timeout: Option<Duration>, completions: &mut Vec<Completion>) -> io::Result<()> {
        self.kernel.sleep(1, |devices| {
            let ended =
                |&mut (token, handle): &mut _| devices.is_readable(handle) || self.cancelled.contains(&token);
            for (token, _) in self.polls.extract_if(.., ended) {
                completions
                    .push(Completion { token, event: Event::Done { result: Ok(0), release_follows: false } });
            }
            devices.due_alarm().inspect(|&alarm| *self.kernel.0.clock.lock().unwrap() = alarm);
            (timeout == Some(Duration::ZERO) || !completions.is_empty()).then_some(Ok(()))
        })
    }

    fn has_zero_copy(&self) -> bool {
        false
    }
}

impl Network for Kernel {
    fn now(&self) -> Instant {
        *self.0.clock.lock().unwrap()
    }
    fn random(&self) -> io::Result<[u8; 16]> {
        Err(ErrorKind::Unsupported.into())
    }
    fn connect(&self, _: &Route) -> io::Result<Arc<dyn Socket>> {
        Err(ErrorKind::Unsupported.into())
    }
    fn check_room(&self) -> io::Result<()> {
        Ok(())
    }
    fn doorbell(&self) -> io::Result<Box<dyn Doorbell>> {
        Ok(Box::new(self.clone()))
    }
    fn poller(&self) -> &dyn Poller {
        self
    }
}

impl Doorbell for Kernel {
    fn handle(&self) -> Handle {
        BELL
    }
    fn ring(&self) {
        self.change(|devices| devices.rung = true);
    }
    fn silence(&self) {
        self.change(|devices| devices.rung = false);
    }
}

impl Poller for Kernel {
    fn add(&self, _: &dyn Socket, _: u32) -> io::Result<()> {
        Ok(())
    }
    fn set_write_interest(&self, _: &dyn Socket, _: u32, _: bool) {}
    fn remove(&self, _: &dyn Socket) {
        self.change(|devices| devices.removed = true);
    }
    fn poll(&self, timeout: Option<Duration>, ready: &mut Vec<Ready>) {
        let readable = self.sleep(0, |devices| {
            (timeout.is_some() || devices.poller_is_ready()).then(|| devices.socket_is_ready())
        });
        ready.extend(readable.then_some(Ready { key: PEER, readable, writable: false }));
    }
    fn interrupt(&self) {
        self.change(|devices| devices.interrupted = true);
    }
    fn interrupt_handle(&self) -> Handle {
        unreachable!("no memory is shared")
    }
    fn clear_interrupt(&self) {
        self.change(|devices| devices.interrupted = false);
    }
    fn handle(&self) -> Handle {
        GATE
    }
    fn set_gate(&self, open: bool) {
        self.change(|devices| devices.gate_shut = !open);
    }
    fn set_alarm(&self, after: Option<Duration>) {
        self.change(|devices| devices.alarm = after.map(|after| self.now() + after));
    }
}

impl Socket for Kernel {
    fn handle(&self) -> Handle {
        Handle(2)
    }
    unsafe fn send(&self, regions: &[Region], _: bool) -> io::Result<usize> {
        self.change(|devices| {
            // SAFETY: the caller vouches for the regions.
            regions.iter().for_each(|region| unsafe { region.append_to(&mut devices.outbound) })
        });
        Ok(regions.iter().map(|region| region.len()).sum())
    }
    unsafe fn recv(&self, regions: &[Region]) -> io::Result<usize> {
        self.change(|devices| {
            let bytes = Vec::from(std::mem::take(&mut devices.inbound));
            // SAFETY: the caller vouches for the region, and `copy_from` checks that it is long enough.
            unsafe { regions[0].copy_from(Region::reading(&bytes)) };
            if bytes.is_empty() && !devices.reset {
                Err(ErrorKind::WouldBlock.into())
            } else {
                Ok(bytes.len())
            }
        })
    }
    fn shutdown(&self, _: Shutdown) {}
    fn reset(&self) {
        self.change(|devices| devices.reset = true);
    }
    fn remote(&self) -> std::net::IpAddr {
        std::net::Ipv4Addr::LOCALHOST.into()
    }
}
