//! What one rank tells the others about itself, as a record of fixed size.

use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;

use bytes::{Buf, BufMut};
use ringway_protocol::Rank;
use ringway_protocol::handshake::{Refusal, VERSION};

use super::StartupError;
use super::interfaces::MAX_OFFERED;

/// The offered addresses, and loopback.
const MAX_ADDRESSES: usize = MAX_OFFERED + 1;
const ADDRESS_BYTES: usize = 18;
/// The kernel's limit.
const MAX_NAME_BYTES: usize = 64;
pub(super) const MAX_HOST_BYTES: usize = 18 + MAX_NAME_BYTES + MAX_ADDRESSES * ADDRESS_BYTES;
pub(super) const CARD_BYTES: usize = 4 + MAX_HOST_BYTES;

/// Where a rank listens. No two living processes have the same card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Card {
    pub(super) host: Host,
    /// The same on all of the host's addresses.
    pub(super) port: u16,
}

/// The part of a card that the ranks of a host usually share.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Host {
    pub(super) id: HostId,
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

impl Card {
    pub(super) fn encode(&self) -> [u8; CARD_BYTES] {
        let mut record = [0; CARD_BYTES];
        let mut out = &mut record[..];
        out.put_u16_le(VERSION);
        out.put_u16_le(self.port);
        self.host.encode(&mut out);
        record
    }

    /// Reads the card that `rank` sent.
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
    pub(super) fn of_this_thread(addresses: Vec<Address>) -> Self {
        let name = printable(rustix::system::uname().nodename().to_bytes());
        Self { id: HostId::of_this_thread(), name, addresses }
    }

    pub(super) fn encode(&self, out: &mut impl BufMut) {
        assert!(self.addresses.len() <= MAX_ADDRESSES);
        out.put_u64_le(self.id.kernel);
        out.put_u64_le(self.id.network_namespace);
        out.put_u8(self.name.len() as u8);
        out.put_slice(self.name.as_bytes());
        out.put_u8(self.addresses.len() as u8);
        for address in &self.addresses {
            out.put_u128(match address.ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
                IpAddr::V6(ip) => ip.to_bits(),
            });
            out.put_u8(address.nic);
            out.put_u8(address.proven.into());
        }
    }

    pub(super) fn decode(input: &mut &[u8]) -> Option<Self> {
        let id =
            HostId { kernel: input.try_get_u64_le().ok()?, network_namespace: input.try_get_u64_le().ok()? };
        let name_bytes = usize::from(input.try_get_u8().ok()?);
        let name = printable(input.split_off(..name_bytes)?);
        let count = usize::from(input.try_get_u8().ok()?);
        if count > MAX_ADDRESSES || input.len() < count * ADDRESS_BYTES {
            return None;
        }
        let addresses = (0..count).map(|_| Address {
            ip: Ipv6Addr::from_bits(input.get_u128()).to_canonical(),
            nic: input.get_u8(),
            proven: input.get_u8() != 0,
        });
        Some(Self { id, name, addresses: addresses.collect() })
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

/// Makes a host's name safe to print, and short enough for a card.
fn printable(name: &[u8]) -> Box<str> {
    let bytes = name.iter().take(MAX_NAME_BYTES);
    bytes.map(|&byte| if byte.is_ascii_graphic() { char::from(byte) } else { '?' }).collect()
}
