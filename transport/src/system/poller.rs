//! The poller: one epoll set of sockets, inside a second that also holds the alarm.

use std::collections::HashSet;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::{EventDoorbell, descriptor};
use crate::backend::epoll_timeout;
use crate::{Doorbell, Handle, Poller, Ready, Socket, Unshared};

/// The interrupt's key in the set. Those of sockets have 32 bits.
const INTERRUPT: u64 = u64::MAX;

pub(super) struct GatedEpoll {
    sockets: Unshared<OwnedFd>,
    interrupt: EventDoorbell,
    alarm: Unshared<OwnedFd>,
    outer: Unshared<OwnedFd>,
    exceptions: Mutex<Exceptions>,
}

/// The sockets that are not simply watched for reading.
#[derive(Default)]
struct Exceptions {
    /// The socket that a caller spins on, which leaves the epoll set meanwhile. Each packet for a socket in the set
    /// runs epoll's callbacks with that socket locked, which costs a ping-pong 8%.
    aside: Option<(Handle, u32)>,
    /// Watched for writing too, and so never set aside.
    blocked: HashSet<Handle>,
}

impl GatedEpoll {
    pub(super) fn new() -> io::Result<GatedEpoll> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let poller = GatedEpoll {
            sockets: Unshared::open(|| epoll::create(CreateFlags::CLOEXEC))?,
            interrupt: EventDoorbell::new()?,
            alarm: Unshared::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags))?,
            outer: Unshared::open(|| epoll::create(CreateFlags::CLOEXEC))?,
            exceptions: Mutex::default(),
        };
        epoll::add(&*poller.sockets, &poller.interrupt, EventData::new_u64(INTERRUPT), EventFlags::IN)?;
        for inner in [&*poller.sockets, &*poller.alarm] {
            epoll::add(&*poller.outer, inner, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(poller)
    }

    fn exceptions(&self) -> MutexGuard<'_, Exceptions> {
        self.exceptions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts back the socket that was set aside. If the kernel has no memory for that, it gives the socket's key
    /// and interrupts, so that the socket is tried until this succeeds.
    fn restore(&self, exceptions: &mut Exceptions) -> Option<u32> {
        let (handle, key) = exceptions.aside?;
        if self.watch(handle, key, exceptions.blocked.contains(&handle)).is_ok() {
            exceptions.aside = None;
            return None;
        }
        self.interrupt();
        Some(key)
    }

    fn watch(&self, handle: Handle, key: u32, writing: bool) -> io::Result<()> {
        Ok(epoll::add(&*self.sockets, descriptor(handle), EventData::new_u64(key.into()), interest(writing))?)
    }

    fn wait(&self, timeout: Option<Duration>, ready: &mut Vec<Ready>) {
        let mut events = [MaybeUninit::uninit(); 64];
        // A signal ends the wait early, which every caller allows for.
        let Ok((events, _)) = epoll::wait(&*self.sockets, &mut events, epoll_timeout(timeout).as_ref())
        else {
            return;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            if let Ok(key) = u32::try_from(data.u64()) {
                ready.push(Ready {
                    key,
                    readable: flags != EventFlags::OUT,
                    writable: flags.contains(EventFlags::OUT),
                });
            }
        }
    }
}

impl Poller for GatedEpoll {
    fn add(&self, socket: &dyn Socket, key: u32) -> io::Result<()> {
        self.watch(socket.handle(), key, false)
    }

    fn set_write_interest(&self, socket: &dyn Socket, key: u32, interested: bool) {
        let (handle, mut exceptions) = (socket.handle(), self.exceptions());
        let data = EventData::new_u64(key.into());
        let is_added = exceptions.aside == Some((handle, key))
            || epoll::modify(&*self.sockets, descriptor(handle), data, interest(interested)).is_ok();
        if interested && is_added {
            exceptions.blocked.insert(handle);
        } else {
            exceptions.blocked.remove(&handle);
        }
        self.restore(&mut exceptions);
    }

    fn remove(&self, socket: &dyn Socket) {
        let (handle, mut exceptions) = (socket.handle(), self.exceptions());
        exceptions.aside.take_if(|(aside, _)| *aside == handle);
        exceptions.blocked.remove(&handle);
        let _ = epoll::delete(&*self.sockets, descriptor(handle));
    }

    fn poll(&self, timeout: Option<Duration>, ready: &mut Vec<Ready>) {
        let stranded = self.restore(&mut self.exceptions());
        ready.extend(stranded.map(|key| Ready { key, readable: true, writable: true }));
        self.wait(timeout, ready);
    }

    fn poll_beside(&self, socket: &dyn Socket, key: u32, ready: &mut Vec<Ready>) {
        let (handle, mut exceptions) = (socket.handle(), self.exceptions());
        if exceptions.aside != Some((handle, key))
            && self.restore(&mut exceptions).is_none()
            && !exceptions.blocked.contains(&handle)
            && epoll::delete(&*self.sockets, descriptor(handle)).is_ok()
        {
            exceptions.aside = Some((handle, key));
        }
        drop(exceptions);
        self.wait(Some(Duration::ZERO), ready);
    }

    fn interrupt(&self) {
        self.interrupt.ring();
    }

    fn interrupt_handle(&self) -> Handle {
        self.interrupt.handle()
    }

    fn clear_interrupt(&self) {
        self.interrupt.silence();
    }

    fn handle(&self) -> Handle {
        Handle(self.outer.as_raw_fd())
    }

    fn set_gate(&self, open: bool) {
        self.restore(&mut self.exceptions());
        let flags = if open { EventFlags::IN } else { EventFlags::empty() };
        epoll::modify(&*self.outer, &*self.sockets, EventData::new_u64(0), flags)
            .expect("the inner set stays added");
    }

    fn set_alarm(&self, after: Option<Duration>) {
        // Zero would disarm it.
        let after = after.map_or(Duration::ZERO, |after| after.max(Duration::from_nanos(1)));
        let it_value = Timespec::try_from(after).expect("alarms are short");
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        rustix::time::timerfd_settime(&*self.alarm, TimerfdTimerFlags::empty(), &once)
            .expect("the timer is valid");
    }
}

fn interest(writing: bool) -> EventFlags {
    if writing { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
}
