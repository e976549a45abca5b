//! A rank's info: its host, addresses and port, which it tells the other ranks in a record of limited size.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;

use bytes::{Buf, BufMut};
use ringway_protocol::Rank;
use ringway_protocol::handshake::{Refusal, VERSION};

use super::StartupError;
use crate::SharedMemory;

/// The longest encoding of a [`RankInfo`]. An allgather moves this much for every rank.
pub(super) const INFO_BYTES: usize = 516;
/// The encoding is a version, a port and a host.
pub(super) const MAX_HOST_BYTES: usize = INFO_BYTES - 4;
/// The kernel's limit.
const MAX_NAME_BYTES: usize = 64;
/// The room that is left beside the longest name. It is enough for loopback and 70 IPv4 addresses, or 23 of IPv6.
const MAX_ADDRESS_LIST_BYTES: usize = MAX_HOST_BYTES - 19 - MAX_NAME_BYTES;

const IPV6: u8 = 1;
const PROVEN: u8 = 2;

/// Each is sent as its place here.
const SHARING: [SharedMemory; 3] = [SharedMemory::Off, SharedMemory::Auto, SharedMemory::On];

/// Where a rank listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct RankInfo {
    pub(super) host: Host,
    /// The same on all of the host's addresses.
    pub(super) port: u16,
}

/// The part of a rank's info that the ranks of a host usually share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Host {
    pub(super) id: HostId,
    /// The rank's setting, or `Off` if it cannot share any.
    pub(super) shared_memory: SharedMemory,
    /// For messages only. It is never looked up.
    pub(super) name: Box<str>,
    /// Best first.
    pub(super) addresses: Vec<Address>,
}

/// Equal for two processes if they can reach each other over loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct HostId {
    /// One boot of one kernel. Containers that share it share CPUs.
    pub(super) kernel: u64,
    pub(super) network_namespace: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub(super) ip: IpAddr,
    pub(super) nic: u8,
    /// Whether it carried a connection between two hosts during the rendezvous.
    pub(super) proven: bool,
}

impl RankInfo {
    /// Gives at most [`INFO_BYTES`]. Padding may be added.
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u16_le(VERSION);
        out.put_u16_le(self.port);
        self.host.encode(&mut out);
        out
    }

    /// Whether both come from one process. No two living processes have the same host and port.
    pub(super) fn is_same_process(&self, other: &Self) -> bool {
        (self.host.id, self.port) == (other.host.id, other.port)
    }

    /// Reads the info that `rank` sent.
    pub(super) fn decode(rank: Rank, mut record: &[u8]) -> Result<Self, StartupError> {
        let malformed = || StartupError::Exchange(format!("the address record of rank {rank} is malformed"));
        match record.try_get_u16_le().map_err(|_| malformed())? {
            VERSION => {}
            theirs => {
                let refusal = Refusal::Version { theirs };
                return Err(StartupError::Refused(format!("cannot work with rank {rank}: {refusal}")));
            }
        }
        let port = record.try_get_u16_le().map_err(|_| malformed())?;
        Ok(Self { host: Host::decode(&mut record).ok_or_else(malformed)?, port })
    }
}

impl Host {
    pub(super) fn of_this_thread(addresses: Vec<Address>, shared_memory: SharedMemory) -> Self {
        let name = printable(rustix::system::uname().nodename().to_bytes());
        Self { id: HostId::of_this_thread(), shared_memory, name, addresses }
    }

    pub(super) fn encode(&self, out: &mut impl BufMut) {
        assert!(fit_in_info(&self.addresses));
        out.put_u64_le(self.id.kernel);
        out.put_u64_le(self.id.network_namespace);
        out.put_u8(SHARING.iter().position(|&mode| mode == self.shared_memory).expect("all are listed") as u8);
        out.put_u8(self.name.len() as u8);
        out.put_slice(self.name.as_bytes());
        out.put_u8(self.addresses.len() as u8);
        self.addresses.iter().for_each(|address| address.encode(out));
    }

    pub(super) fn decode(input: &mut &[u8]) -> Option<Self> {
        let id =
            HostId { kernel: input.try_get_u64_le().ok()?, network_namespace: input.try_get_u64_le().ok()? };
        let shared_memory = *SHARING.get(usize::from(input.try_get_u8().ok()?))?;
        let name_bytes = usize::from(input.try_get_u8().ok()?);
        let name = printable(input.split_off(..name_bytes)?);
        let count = input.try_get_u8().ok()?;
        let addresses: Vec<_> = (0..count).map(|_| Address::decode(input)).collect::<Option<_>>()?;
        fit_in_info(&addresses).then_some(Self { id, shared_memory, name, addresses })
    }
}

impl Address {
    fn encode(&self, out: &mut impl BufMut) {
        out.put_u8(if self.ip.is_ipv6() { IPV6 } else { 0 } | if self.proven { PROVEN } else { 0 });
        out.put_u8(self.nic);
        match self.ip {
            IpAddr::V4(ip) => out.put_u32(ip.to_bits()),
            IpAddr::V6(ip) => out.put_u128(ip.to_bits()),
        }
    }

    fn decode(input: &mut &[u8]) -> Option<Self> {
        let (flags, nic) = (input.try_get_u8().ok()?, input.try_get_u8().ok()?);
        let ip = match flags & IPV6 {
            0 => Ipv4Addr::from_bits(input.try_get_u32().ok()?).into(),
            _ => Ipv6Addr::from_bits(input.try_get_u128().ok()?).into(),
        };
        Some(Self { ip, nic, proven: flags & PROVEN != 0 })
    }
}

impl HostId {
    fn of_this_thread() -> Self {
        // Without /proc the host's name is the best sign left.
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id")
            .unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec());
        Self {
            kernel: blake3::hash(&boot).as_bytes().as_slice().get_u64_le(),
            network_namespace: std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |link| link.ino()),
        }
    }
}

pub(super) fn fit_in_info<'a>(addresses: impl IntoIterator<Item = &'a Address>) -> bool {
    let encoded_bytes = |address: &Address| if address.ip.is_ipv6() { 18 } else { 6 };
    addresses.into_iter().map(encoded_bytes).sum::<usize>() <= MAX_ADDRESS_LIST_BYTES
}

/// Makes a host's name safe to print, and short enough for a rank's info.
fn printable(name: &[u8]) -> Box<str> {
    let bytes = name.iter().take(MAX_NAME_BYTES);
    bytes.map(|&byte| if byte.is_ascii_graphic() { char::from(byte) } else { '?' }).collect()
}
