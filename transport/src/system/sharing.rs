//! Sharing memory on a real host: sealed memory files, descriptors passed over Unix sockets, and `process_vm_readv`.

use std::ffi::c_void;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use rustix::process::{Resource, getrlimit};

use super::descriptor;
use crate::fork::without_fork;
use crate::sharing::MAX_PASSED;
use crate::{
    Access, Cookie, Descriptor, ForkGeneration, Handle, Mapping, Pool, PoolPlace, Process, Region, Sharing,
    Unshared, memory_file, sys,
};

/// The host's own means of sharing memory.
pub struct SystemSharing {
    pool: Option<Pool>,
    /// A forked child lacks it, and so cannot pass for this process under an id that is used again.
    _cookie_page: OwnMapping,
    cookie: Cookie,
}

/// A mapping that no forked child inherits.
struct OwnMapping {
    memory: Region,
    generation: ForkGeneration,
}

impl SystemSharing {
    /// It offers the buffers of this pool to its peers.
    pub fn new(pool: Option<Pool>) -> io::Result<SystemSharing> {
        let value = u128::from_ne_bytes(super::random()?) as u64;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping disturbs nothing.
        let page = OwnMapping::new(size_of::<u64>(), |len| unsafe {
            mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE)
        })?;
        // SAFETY: it is aligned, and writable.
        unsafe { page.memory.address().cast::<u64>().write(value) };
        let cookie = Cookie { address: page.memory.address().expose_provenance() as u64, value };
        Ok(SystemSharing { pool, _cookie_page: page, cookie })
    }

    /// Reads this process's own cookie, to learn whether the call is allowed at all.
    pub fn probe_reading(&self) -> io::Result<()> {
        let own = Process { id: std::process::id() as i32, cookie: self.cookie() };
        // SAFETY: it names no memory.
        unsafe { self.read_process(own, 0, Region::EMPTY) }
    }
}

impl Sharing for SystemSharing {
    fn create(&self, len_bytes: usize) -> io::Result<Box<dyn Descriptor>> {
        let file = memory_file::create(c"ringway-lane")?;
        memory_file::allocate(&file, 0..len_bytes as u64)?;
        Ok(Box::new(file))
    }

    fn map(&self, file: Handle, range: Range<u64>, access: Access) -> io::Result<Box<dyn Mapping>> {
        memory_file::check_holds(descriptor(file), range.end)?;
        let len = range.end.saturating_sub(range.start) as usize;
        let protection =
            if access == Access::Write { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: a new mapping disturbs nothing.
        let map = |len| unsafe { mmap(null_mut(), len, protection, flags, descriptor(file), range.start) };
        Ok(Box::new(OwnMapping::new(len, map)?))
    }

    fn pass(&self, socket: Handle, message: &[u8], descriptors: &[Handle]) -> io::Result<()> {
        let descriptors: Vec<_> = descriptors.iter().copied().map(descriptor).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match rustix::net::sendmsg(descriptor(socket), &[IoSlice::new(message)], &mut control, flags) {
            Ok(sent_bytes) if sent_bytes == message.len() => Ok(()),
            Ok(_) => Err(ErrorKind::WriteZero.into()),
            Err(Errno::TOOMANYREFS) => Err(ErrorKind::ResourceBusy.into()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn take(&self, socket: Handle, room: &mut [u8]) -> io::Result<(usize, Vec<Box<dyn Descriptor>>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (mut read_bytes, flags) = (0, RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        let passed = Unshared::open_several(|| {
            let mut room = [IoSliceMut::new(room)];
            read_bytes = rustix::net::recvmsg(descriptor(socket), &mut room, &mut control, flags)?.bytes;
            let rights = control.drain().filter_map(|message| match message {
                RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
                _ => None,
            });
            io::Result::Ok(Vec::from_iter(rights.flatten()))
        })?;
        Ok((read_bytes, passed.into_iter().map(|passed| Box::new(passed) as _).collect()))
    }

    /// The kernel gives out the lowest free number, so the number shows how many are in use.
    fn can_spare(&self, descriptor: Handle) -> bool {
        getrlimit(Resource::Nofile).current.is_none_or(|limit| (descriptor.0 as u64) < limit / 4)
    }

    fn interrupt(&self, interrupt: Handle) {
        // It fails only if it is readable already.
        let _ = rustix::io::write(descriptor(interrupt), &1u64.to_ne_bytes());
    }

    fn cookie(&self) -> Cookie {
        self.cookie
    }

    fn process_at(&self, socket: Handle, cookie: Cookie) -> Option<Process> {
        sys::peer_of(descriptor(socket)).ok()?.0.map(|id| Process { id, cookie })
    }

    unsafe fn read_process(
        &self,
        Process { id, cookie }: Process,
        address: u64,
        into: Region,
    ) -> io::Result<()> {
        // One call reads one process, so the cookie shows whose bytes these are.
        let mut found = [0; size_of::<u64>()];
        let remote = |address, len| Region::new(std::ptr::without_provenance_mut(address as usize), len);
        let from = [remote(cookie.address, found.len()), remote(address, into.len())];
        // SAFETY: the caller vouches for `into`, and `found` is ours.
        let read_bytes = unsafe { sys::read_process(id, from, [Region::writing(&mut found), into]) }?;
        match found == cookie.value.to_ne_bytes() {
            true if read_bytes == found.len() + into.len() => Ok(()),
            true => Err(Errno::FAULT.into()),
            false => Err(Errno::SRCH.into()),
        }
    }

    fn locate(&self, memory: Region) -> Option<PoolPlace> {
        self.pool.as_ref()?.block_of(memory)?.locate(memory)
    }
}

impl<T: AsRawFd + Send + Sync> Descriptor for Unshared<T> {
    fn handle(&self) -> Handle {
        Handle(self.as_raw_fd())
    }
}

impl OwnMapping {
    /// `map` must make a new mapping of the length that it is given.
    fn new(len: usize, map: impl FnOnce(usize) -> Result<*mut c_void, Errno>) -> io::Result<OwnMapping> {
        without_fork(|| {
            let address = map(len)?;
            let mapping = OwnMapping {
                memory: Region::new(address.cast(), len),
                generation: ForkGeneration::current(),
            };
            // SAFETY: the advice is for that mapping, which a child never touches.
            unsafe { madvise(address, len, Advice::LinuxDontFork) }?;
            Ok(mapping)
        })
    }
}

impl Mapping for OwnMapping {
    fn memory(&self) -> Region {
        self.memory
    }
}

impl Drop for OwnMapping {
    fn drop(&mut self) {
        // In a forked child something else may have been mapped there.
        if !self.generation.is_forked() {
            // SAFETY: the mapping is this one's alone.
            let _ = unsafe { munmap(self.memory.address().cast(), self.memory.len()) };
        }
    }
}
