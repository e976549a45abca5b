//! Finds the CPUs that a process may use, and puts threads and their memory on them.

mod cpus;
mod spread;
#[cfg(feature = "hwloc")]
mod topology;

use std::io;

use crate::shielded;

pub use cpus::{CpuList, Machine};
pub use spread::Share;
#[cfg(feature = "hwloc")]
pub use topology::Topology;

/// Where one thread runs. The default leaves it to the scheduler.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affinity {
    /// The CPU, by the kernel's number.
    pub cpu: Option<usize>,
    /// The NUMA node that its buffers should come from.
    pub numa_node: Option<usize>,
}

impl Affinity {
    /// Pins the calling thread, and has what it allocates from now on come from the affinity's node.
    pub fn apply(&self) -> io::Result<()> {
        if let Some(cpu) = self.cpu {
            CpuList::from_iter([cpu]).confine_calling_thread()?;
        }
        self.prefer_node(|mask, bits| {
            // SAFETY: `mask` points to `bits` readable bits, and a memory policy changes no contents.
            unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask, bits) }
        });
        Ok(())
    }

    /// Prefers the affinity's node for the untouched pages of a mapping. `ptr` is page-aligned.
    pub(crate) fn bind_memory(&self, ptr: *mut u8, len: usize) {
        let address = ptr.addr();
        self.prefer_node(|mask, bits| {
            // SAFETY: `mask` points to `bits` readable bits. The kernel checks the range, and a memory
            // policy changes no contents.
            unsafe { libc::syscall(libc::SYS_mbind, address, len, libc::MPOL_PREFERRED, mask, bits, 0) }
        });
    }

    /// Containers often forbid memory policies, which only affect speed, so a refusal is not an error.
    fn prefer_node(&self, set_policy: impl FnOnce(*const libc::c_ulong, usize) -> libc::c_long) {
        const WORD_BITS: usize = libc::c_ulong::BITS as usize;
        let Some(node) = self.numa_node else { return };
        // The kernel ignores the last bit that it is told of, hence the spare word.
        let mut mask: Vec<libc::c_ulong> = vec![0; node / WORD_BITS + 2];
        mask[node / WORD_BITS] = 1 << (node % WORD_BITS);
        if set_policy(mask.as_ptr(), mask.len() * WORD_BITS) != 0 {
            let error = io::Error::last_os_error();
            shielded(
                || tracing::warn!(node, %error, "cannot prefer the NUMA node; memory stays where it is first used"),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

    use super::*;

    #[test]
    fn a_pinned_thread_has_one_cpu_but_still_sees_the_whole_cpuset() {
        let before = Machine::detect().unwrap();
        let cpu = before.allocation.iter().last().unwrap();
        let pinned = std::thread::spawn(move || {
            Affinity { cpu: Some(cpu), numa_node: None }.apply().unwrap();
            Machine::detect().unwrap()
        });
        let after = pinned.join().unwrap();
        assert_eq!(after.allocation, CpuList::from_iter([cpu]));
        assert_eq!(after.limit, before.limit);
    }

    #[test]
    fn a_cpu_that_does_not_exist_is_an_error() {
        for cpu in [CpuList::CAPACITY - 1, CpuList::CAPACITY, usize::MAX] {
            let error = Affinity { cpu: Some(cpu), numa_node: None }.apply().unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn a_bound_mapping_prefers_the_seats_node() {
        let Ok(before) = std::fs::read_to_string("/proc/thread-self/numa_maps") else {
            assert!(std::env::var_os("CI").is_none(), "this kernel has no NUMA support");
            return eprintln!("skipped: this kernel has no NUMA support");
        };
        let len = 4 * rustix::param::page_size();
        // SAFETY: a fresh anonymous mapping aliases nothing.
        let ptr = unsafe { mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE) };
        let ptr = ptr.unwrap();
        Affinity { cpu: None, numa_node: Some(0) }.bind_memory(ptr.cast(), len);
        let after = std::fs::read_to_string("/proc/thread-self/numa_maps").unwrap();
        // SAFETY: the mapping is ours, and nothing refers to it.
        unsafe { munmap(ptr, len) }.unwrap();
        let line = format!("{:x} prefer:0", ptr.addr());
        assert!(after.contains(&line) && !before.contains(&line), "{after}");
    }
}
