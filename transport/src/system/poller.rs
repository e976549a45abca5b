//! The poller: one epoll set of sockets, inside a second that also holds the alarm.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::EventBell;
use crate::backend::epoll_timeout;
use crate::{Bell, Handle, Poller, Ready, Socket, Unshared};

/// No socket's key is as large.
const INTERRUPT: u64 = u64::MAX;

pub(super) struct GatedEpoll {
    sockets: Unshared<OwnedFd>,
    interrupt: EventBell,
    alarm: Unshared<OwnedFd>,
    outer: Unshared<OwnedFd>,
}

impl GatedEpoll {
    pub(super) fn new() -> io::Result<GatedEpoll> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let poller = GatedEpoll {
            sockets: Unshared::open(|| epoll::create(CreateFlags::CLOEXEC))?,
            interrupt: EventBell::new()?,
            alarm: Unshared::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags))?,
            outer: Unshared::open(|| epoll::create(CreateFlags::CLOEXEC))?,
        };
        epoll::add(&*poller.sockets, &poller.interrupt, EventData::new_u64(INTERRUPT), EventFlags::IN)?;
        for inner in [&*poller.sockets, &*poller.alarm] {
            epoll::add(&*poller.outer, inner, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(poller)
    }
}

impl Poller for GatedEpoll {
    fn add(&self, socket: &dyn Socket, key: u32) -> io::Result<()> {
        Ok(epoll::add(&*self.sockets, descriptor(socket), EventData::new_u64(key.into()), EventFlags::IN)?)
    }

    fn set_write_interest(&self, socket: &dyn Socket, key: u32, interested: bool) {
        let flags = if interested { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        let _ = epoll::modify(&*self.sockets, descriptor(socket), EventData::new_u64(key.into()), flags);
    }

    fn remove(&self, socket: &dyn Socket) {
        let _ = epoll::delete(&*self.sockets, descriptor(socket));
    }

    fn poll(&self, timeout: Option<Duration>, ready: &mut Vec<Ready>) {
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

    fn interrupt(&self) {
        self.interrupt.ring();
    }

    fn clear_interrupt(&self) {
        self.interrupt.silence();
    }

    fn handle(&self) -> Handle {
        Handle(self.outer.as_raw_fd())
    }

    fn set_gate(&self, open: bool) {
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

fn descriptor(socket: &dyn Socket) -> BorrowedFd<'_> {
    // SAFETY: a socket's handle is open while the socket lives.
    unsafe { BorrowedFd::borrow_raw(socket.handle().0) }
}
