//! Turns each rank of a job into a host of its own, cabled to switches in the job's namespace.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{io, process};

use super::shell;
use crate::harness::{self, Job};

/// A job whose ranks will call [`become_host`], with rank 0 at `root`.
pub fn cluster(size: usize, root: &str) -> Job {
    super::job(size).on_link("").set("root", root)
}

/// Moves this thread, and the threads that it starts, into a new host called `nodeRANK`.
///
/// The host runs `first`, and then gets `eth0`, `eth1`... with `addresses`, each on a switch of its own.
/// It has no name server, and `hosts_file` for its `/etc/hosts`.
pub fn become_host(rank: usize, first: &str, addresses: &[String], hosts_file: &str) {
    let switches = File::open("/proc/thread-self/ns/net").unwrap();
    let switches_path = format!("/proc/{}/fd/{}", process::id(), switches.as_raw_fd());
    if rank == 0 {
        for nic in 0..addresses.len() {
            shell(&format!("ip link add switch{nic} up type bridge mcast_snooping 0"));
        }
        harness::announce("switches");
    }
    harness::wait_for("switches");

    // SAFETY: the new namespaces affect only what this thread does from now on.
    let failed = unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWUTS | libc::CLONE_NEWNS) } != 0;
    assert!(!failed, "cannot become a host: {}", io::Error::last_os_error());
    shell(&format!("mount --make-rprivate /; hostname node{rank}; ip link set lo up; {first}"));
    for (name, text) in [("hosts", hosts_file), ("nsswitch.conf", "hosts: files\n")] {
        let path = harness::scratch().join(format!("{name}-{rank}"));
        fs::write(&path, text).unwrap();
        shell(&format!("mount --bind '{}' /etc/{name}", path.display()));
    }
    for (nic, address) in addresses.iter().enumerate() {
        let at_once = if address.contains(':') { "nodad" } else { "" };
        shell(&format!(
            "ip link add eth{nic} type veth peer port{rank}-{nic} netns {switches_path}
             nsenter --net={switches_path} ip link set port{rank}-{nic} master switch{nic} up
             ip address add {address} dev eth{nic} {at_once}
             ip link set eth{nic} up"
        ));
        // Packets sent before the kernel has noticed the cable are lost, which would favour another route.
        let cable =
            format!("ip link show eth{nic}; nsenter --net={switches_path} ip -d link show port{rank}-{nic}");
        harness::eventually("the switch forwards", || shell(&cable).contains("state forwarding"));
    }
    let own = Path::new("/proc").join(fs::read_link("/proc/thread-self").unwrap()).join("ns/net");
    symlink(own, harness::scratch().join(format!("network-{}", harness::pid_of(rank).as_raw_pid()))).unwrap();
    harness::announce(&format!("host-{rank}"));
}

/// Moves this thread, and the threads that it starts, into the network of the host that this rank has become.
pub fn join_host(rank: usize) {
    harness::wait_for(&format!("host-{rank}"));
    let network =
        File::open(harness::scratch().join(format!("network-{}", harness::pid_of(rank).as_raw_pid())));
    rustix::thread::move_into_link_name_space(network.unwrap().as_fd(), None).unwrap();
}

/// The addresses of `rank` on the first `nics` networks.
pub fn ipv4(rank: usize, nics: usize) -> Vec<String> {
    (0..nics).map(|nic| format!("10.0.{nic}.{}/24", rank + 1)).collect()
}

/// Commands that give a host a network which leads nowhere.
pub fn dead_end(name: &str, address: &str) -> String {
    format!(
        "ip link add {name} up type veth peer {name}-end; ip link set {name}-end up
         ip address add {address} dev {name}\n"
    )
}
