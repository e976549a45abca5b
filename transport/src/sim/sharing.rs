//! Sharing memory between simulated hosts, which all live in one address space. The files and mappings are real.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::World;
use super::kernel::{Kernel, Object};
use super::tcp::SendMode;
use crate::{
    Access, Cookie, Descriptor, Handle, Mapping, PoolPlace, Process, Region, Sharing, SystemSharing,
};

/// Stands for every host's pool. The high half of an offset in it is the number of a block.
const POOL: Handle = Handle(-1);

pub(super) struct HostSharing {
    pub(super) world: World,
    pub(super) host: usize,
    pub(super) system: SystemSharing,
}

/// What a descriptor that can be passed leads to.
#[derive(Clone)]
pub(super) enum Shareable {
    File(Arc<dyn Descriptor>),
    Pool,
    /// That of this poller.
    Interrupt(usize),
}

/// What the hosts share.
#[derive(Default)]
pub(super) struct SharedMemory {
    /// Each mapping of a file, with its host.
    pub(super) mappings: Vec<(usize, Region)>,
    /// Copies, which outlive their host's death as a real pool does.
    pool_blocks: Vec<Arc<[u8]>>,
}

struct FileView {
    mapping: Box<dyn Mapping>,
    world: World,
}

struct PoolView(Arc<[u8]>);

impl Kernel {
    /// The threads of a dead host run on to clean up, and nobody may see what they write.
    pub(super) fn unshare(&mut self, host: usize) {
        for (_, memory) in self.shared.mappings.extract_if(.., |&mut (owner, _)| owner == host) {
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
            let mut contents = Vec::new();
            // SAFETY: it is mapped, and has the same bytes again before any simulated thread runs.
            unsafe {
                memory.append_to(&mut contents);
                mmap_anonymous(memory.address().cast(), memory.len(), access, flags)
                    .expect("it replaces a mapping");
                memory.copy_from(Region::reading(&contents));
            }
        }
    }
}

impl HostSharing {
    fn resolve(&self, handle: Handle) -> Shareable {
        match (handle != POOL).then(|| self.world.kernel()).as_ref().map(|kernel| kernel.object(handle)) {
            None => Shareable::Pool,
            Some(Object::Poller(_)) => Shareable::Interrupt(handle.0 as usize),
            Some(Object::Shareable(shareable)) => shareable.clone(),
            Some(_) => panic!("{handle:?} cannot be shared"),
        }
    }

    fn may_refuse(&self, error: ErrorKind) -> io::Result<()> {
        let mut kernel = self.world.kernel();
        let percent = kernel.conditions.refusal_percent / 8;
        if kernel.chance(percent) { Err(error.into()) } else { Ok(()) }
    }

    fn open(&self, shareable: Shareable) -> Box<dyn Descriptor> {
        Box::new(self.world.open(self.host, Object::Shareable(shareable)))
    }
}

impl Sharing for HostSharing {
    fn create(&self, len_bytes: usize) -> io::Result<Box<dyn Descriptor>> {
        self.may_refuse(ErrorKind::OutOfMemory)?;
        Ok(self.open(Shareable::File(self.system.create(len_bytes)?.into())))
    }

    fn map(&self, file: Handle, range: Range<u64>, access: Access) -> io::Result<Box<dyn Mapping>> {
        self.may_refuse(ErrorKind::OutOfMemory)?;
        let (file, mut kernel) = (self.resolve(file), self.world.kernel());
        match file {
            Shareable::File(_) if kernel.deaths[self.host].is_some() => Err(ErrorKind::Other.into()),
            Shareable::File(file) => {
                let mapping = self.system.map(file.handle(), range, access)?;
                kernel.shared.mappings.push((self.host, mapping.memory()));
                Ok(Box::new(FileView { mapping, world: self.world.clone() }))
            }
            Shareable::Pool => {
                Ok(Box::new(PoolView(kernel.shared.pool_blocks[(range.start >> 32) as usize].clone())))
            }
            Shareable::Interrupt(_) => panic!("an interrupt cannot be mapped"),
        }
    }

    fn pass(&self, socket: Handle, message: &[u8], descriptors: &[Handle]) -> io::Result<()> {
        if !descriptors.is_empty() {
            self.may_refuse(ErrorKind::ResourceBusy)?;
        }
        let passed: Vec<_> = descriptors.iter().map(|&handle| self.resolve(handle)).collect();
        let (mut kernel, socket) = (self.world.kernel(), socket.0 as usize);
        let position = kernel.end(socket).sent_bytes;
        // SAFETY: the call copies the message.
        let sent_bytes = unsafe { kernel.send(socket, &[Region::reading(message)], SendMode::Copy) }?;
        assert!(sent_bytes == message.len() && kernel.end(socket).is_local);
        let peer = kernel.end(socket).peer.expect("it has taken bytes");
        kernel.end_mut(peer).passed.extend(passed.into_iter().map(|shareable| (position, shareable)));
        Ok(())
    }

    fn take(&self, socket: Handle, room: &mut [u8]) -> io::Result<(usize, Vec<Box<dyn Descriptor>>)> {
        let (mut kernel, socket) = (self.world.kernel(), socket.0 as usize);
        // SAFETY: the room is borrowed for the call.
        let read_bytes = unsafe { kernel.recv(socket, &[Region::writing(room)]) }?;
        let end = kernel.end_mut(socket);
        let count = end.passed.partition_point(|&(position, _)| position < end.taken_bytes);
        let passed: Vec<_> = end.passed.drain(..count).collect();
        drop(kernel);
        let has_room = |_: &_| self.may_refuse(ErrorKind::Other).is_ok();
        Ok((
            read_bytes,
            passed.into_iter().take_while(has_room).map(|(_, passed)| self.open(passed)).collect(),
        ))
    }

    fn can_spare(&self, _: Handle) -> bool {
        self.world.kernel().chance(80)
    }

    fn interrupt(&self, interrupt: Handle) {
        let Shareable::Interrupt(poller) = self.resolve(interrupt) else {
            panic!("{interrupt:?} is no interrupt")
        };
        let mut kernel = self.world.kernel();
        kernel.mark_changed(poller);
        if let Object::Poller(set) = &mut kernel.entries[poller].object {
            set.interrupted = true;
        }
    }

    fn cookie(&self) -> Cookie {
        Cookie { address: 0, value: self.host as u64 }
    }

    fn process_at(&self, _: Handle, cookie: Cookie) -> Option<Process> {
        self.world.kernel().chance(80).then_some(Process { id: cookie.value as i32, cookie })
    }

    unsafe fn read_process(&self, process: Process, address: u64, into: Region) -> io::Result<()> {
        self.may_refuse(ErrorKind::PermissionDenied)?;
        let mut kernel = self.world.kernel();
        // The threads of a killed host run on, but no longer see the flag that ends a loan.
        if [self.host, process.id as usize].iter().any(|&host| kernel.deaths[host].is_some()) {
            return Err(ErrorKind::NotFound.into());
        }
        kernel.tally.pulled_bytes += into.len() as u64;
        // SAFETY: the caller vouches for `into`, and `World::new`'s for lent memory.
        unsafe {
            into.copy_from(Region::new(std::ptr::with_exposed_provenance_mut(address as usize), into.len()))
        };
        Ok(())
    }

    fn locate(&self, memory: Region) -> Option<PoolPlace> {
        let mut kernel = self.world.kernel();
        kernel.chance(25).then(|| {
            let (mut bytes, number) = (Vec::new(), kernel.shared.pool_blocks.len() as u64);
            let start = number << 32;
            // SAFETY: the engine asks only about the memory of a send that is pending.
            unsafe { memory.append_to(&mut bytes) };
            kernel.shared.pool_blocks.push(bytes.into());
            PoolPlace { file: POOL, block: start..start + memory.len() as u64, offset_bytes: 0 }
        })
    }
}

impl Descriptor for super::devices::Descriptor {
    fn handle(&self) -> Handle {
        Handle(self.handle as i32)
    }
}

impl Mapping for FileView {
    fn memory(&self) -> Region {
        self.mapping.memory()
    }
}

impl Drop for FileView {
    fn drop(&mut self) {
        self.world.kernel().shared.mappings.retain(|(_, memory)| memory.address() != self.memory().address());
    }
}

impl Mapping for PoolView {
    fn memory(&self) -> Region {
        Region::reading(&self.0)
    }
}
