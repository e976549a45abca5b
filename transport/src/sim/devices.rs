//! The network's traits, as calls into the simulated kernel.

use std::io;
use std::net::{IpAddr, Shutdown};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::World;
use super::kernel::{Kernel, NetworkEvent, Object, PollSet, Watch};
use super::tcp::SendMode;
use crate::{Doorbell, Handle, Health, Listener, Network, Poller, Ready, Region, Route, Socket};

/// Reading the clock takes this long, so that a spin ends.
const CLOCK_READING: Duration = Duration::from_micros(1);

pub(super) struct Host {
    poller: Descriptor,
}

/// An open object of any kind, which closes when this is dropped.
pub(super) struct Descriptor {
    pub(super) world: World,
    pub(super) host: usize,
    pub(super) handle: usize,
}

impl Host {
    pub(super) fn new(world: &World, host: usize) -> Host {
        Host { poller: world.open(host, Object::Poller(PollSet::default())) }
    }
}

impl Descriptor {
    fn beside(&self, handle: usize) -> Descriptor {
        Descriptor { world: self.world.clone(), host: self.host, handle }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Object) -> T) -> T {
        let mut kernel = self.world.kernel();
        kernel.mark_changed(self.handle);
        change(&mut kernel.entries[self.handle].object)
    }

    fn change_set<T>(&self, change: impl FnOnce(&mut PollSet) -> T) -> T {
        self.change(|object| if let Object::Poller(set) = object { change(set) } else { unreachable!() })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.world.kernel().close(self.handle);
    }
}

impl Network for Host {
    fn now(&self) -> Instant {
        let mut kernel = self.poller.world.kernel();
        let now = kernel.now + CLOCK_READING;
        kernel.advance_to(now);
        now
    }

    fn random(&self) -> io::Result<[u8; 16]> {
        Ok(self.poller.world.kernel().rng.u128(..).to_le_bytes())
    }

    fn connect(&self, route: &Route) -> io::Result<Arc<dyn Socket>> {
        let socket =
            self.poller.world.kernel().dial(self.poller.host, route.remote.port().into(), route.is_shared);
        Ok(Arc::new(self.poller.beside(socket)))
    }

    fn check_room(&self) -> io::Result<()> {
        Ok(())
    }

    fn doorbell(&self) -> io::Result<Box<dyn Doorbell>> {
        Ok(Box::new(self.poller.world.open(self.poller.host, Object::Doorbell { rung: false })))
    }

    fn poller(&self) -> &dyn Poller {
        &self.poller
    }
}

impl Listener for Descriptor {
    fn handle(&self) -> Handle {
        Handle(self.handle as i32)
    }

    fn accept(&self) -> io::Result<Arc<dyn Socket>> {
        let take = |object: &mut Object| {
            if let Object::Listener(backlog) = object { backlog.pop_front() } else { None }
        };
        Ok(Arc::new(self.beside(self.change(take).ok_or(io::ErrorKind::WouldBlock)?)))
    }
}

impl Socket for Descriptor {
    fn handle(&self) -> Handle {
        Handle(self.handle as i32)
    }

    unsafe fn send(&self, regions: &[Region], _more: bool) -> io::Result<usize> {
        // SAFETY: the caller vouches for the regions during the call, which copies them.
        unsafe { self.world.kernel().send(self.handle, regions, SendMode::Copy) }
    }

    unsafe fn recv(&self, regions: &[Region]) -> io::Result<usize> {
        // SAFETY: the caller vouches for the regions, and `World::new`'s for lent pages.
        unsafe { self.world.kernel().recv(self.handle, regions) }
    }

    unsafe fn lend(&self, region: Region) -> io::Result<usize> {
        let mut kernel = self.world.kernel();
        let refusal_percent = kernel.conditions.refusal_percent / 8;
        if kernel.chance(refusal_percent) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // SAFETY: `World::new`'s caller keeps lent memory allocated.
        unsafe { kernel.send(self.handle, &[region], SendMode::Lend) }
    }

    fn set_wake_threshold(&self, bytes: usize) {
        self.world.kernel().end_mut(self.handle).wake_bytes = bytes;
    }

    fn keep_alive(&self, _: Option<Duration>) {
        self.world.kernel().keep_alive(self.handle);
    }

    fn shutdown(&self, how: Shutdown) {
        let mut kernel = self.world.kernel();
        if how != Shutdown::Read {
            kernel.shut_writing(self.handle);
        }
        if how != Shutdown::Write {
            kernel.shut_reading(self.handle);
        }
    }

    fn reset(&self) {
        self.world.kernel().reset(self.handle);
    }

    fn remote(&self) -> IpAddr {
        World::route(self.world.kernel().end(self.handle).remote_host, false).remote.ip()
    }

    fn health(&self) -> Health {
        self.world.kernel().end(self.handle).health()
    }
}

impl Doorbell for Descriptor {
    fn handle(&self) -> Handle {
        Handle(self.handle as i32)
    }

    fn ring(&self) {
        self.change(|doorbell| *doorbell = Object::Doorbell { rung: true });
    }

    fn silence(&self) {
        self.change(|doorbell| *doorbell = Object::Doorbell { rung: false });
    }
}

impl Poller for Descriptor {
    fn add(&self, socket: &dyn Socket, key: u32) -> io::Result<()> {
        self.change_set(|set| {
            set.watches.push(Watch { socket: socket.handle().0 as usize, key, writes: false })
        });
        Ok(())
    }

    fn set_write_interest(&self, socket: &dyn Socket, key: u32, writes: bool) {
        let socket = socket.handle().0 as usize;
        self.change_set(|set| {
            if let Some(watch) = set.watches.iter_mut().find(|watch| watch.socket == socket) {
                *watch = Watch { socket, key, writes };
            }
        });
    }

    fn remove(&self, socket: &dyn Socket) {
        self.change_set(|set| set.watches.retain(|watch| watch.socket != socket.handle().0 as usize));
    }

    fn poll(&self, timeout: Option<Duration>, ready: &mut Vec<Ready>) {
        let before = ready.len();
        self.world.wait_for(self.host, timeout, |kernel: &mut Kernel| {
            let Object::Poller(set) = &kernel.entries[self.handle].object else { unreachable!() };
            ready.extend(kernel.ready(set));
            let interrupted = set.interrupted;
            kernel.rng.shuffle(&mut ready[before..]);
            interrupted || ready.len() > before
        });
    }

    fn interrupt(&self) {
        self.change_set(|set| set.interrupted = true);
    }

    fn interrupt_handle(&self) -> Handle {
        Handle(self.handle as i32)
    }

    fn clear_interrupt(&self) {
        self.change_set(|set| set.interrupted = false);
    }

    fn handle(&self) -> Handle {
        Handle(self.handle as i32)
    }

    fn set_gate(&self, open: bool) {
        self.change_set(|set| set.gate_shut = !open);
    }

    fn set_alarm(&self, after: Option<Duration>) {
        let alarm = after.map(|after| self.world.now() + after);
        self.change_set(|set| set.alarm = alarm);
        if let Some(alarm) = alarm {
            self.world.kernel().schedule(alarm, NetworkEvent::Alarm(self.handle));
        }
    }
}
