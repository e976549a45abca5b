//! The table of all ranks' addresses, with each host stored once, and the random seed that makes this run of the
//! job unique.

use std::collections::HashMap;

use bytes::{Buf, BufMut};
use ringway_protocol::Rank;

use super::rank_info::{Host, MAX_HOST_BYTES, RankInfo};

pub(super) const SEED_BYTES: usize = 32;
const MEMBER_BYTES: usize = 6;

pub(super) type Seed = [u8; SEED_BYTES];

pub(super) struct Roster {
    /// Drawn by rank 0.
    pub(super) seed: Seed,
    pub(super) hosts: Vec<Host>,
    members: Vec<Member>,
}

struct Member {
    host: u32,
    port: u16,
}

impl Roster {
    /// Takes each rank's info, in the order of the ranks.
    pub(super) fn new(seed: Seed, infos: impl IntoIterator<Item = RankInfo>) -> Self {
        let mut hosts = Vec::new();
        let mut indices = HashMap::new();
        let members = infos.into_iter().map(|RankInfo { host, port }| {
            let host = *indices.entry(host).or_insert_with_key(|host| {
                hosts.push(host.clone());
                hosts.len() as u32 - 1
            });
            Member { host, port }
        });
        let members = members.collect();
        Self { seed, hosts, members }
    }

    /// The longest encoding of a job of `size` ranks.
    pub(super) fn max_bytes(size: u32) -> usize {
        SEED_BYTES + size as usize * (MEMBER_BYTES + MAX_HOST_BYTES)
    }

    pub(super) fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// The host and the port of `rank`.
    pub(super) fn find(&self, rank: Rank) -> (&Host, u16) {
        let member = &self.members[rank as usize];
        (&self.hosts[member.host as usize], member.port)
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.seed);
        for member in &self.members {
            out.put_u32_le(member.host);
            out.put_u16_le(member.port);
        }
        for host in &self.hosts {
            host.encode(out);
        }
    }

    pub(super) fn decode(input: &[u8], size: u32) -> Option<Self> {
        let (&seed, input) = input.split_first_chunk()?;
        let (members, mut input) = input.split_at_checked(size as usize * MEMBER_BYTES)?;
        let members: Vec<_> = members
            .chunks(MEMBER_BYTES)
            .map(|mut member| Member { host: member.get_u32_le(), port: member.get_u16_le() })
            .collect();
        let mut hosts = Vec::new();
        while !input.is_empty() {
            hosts.push(Host::decode(&mut input)?);
        }
        let complete = members.iter().all(|member| (member.host as usize) < hosts.len());
        complete.then_some(Self { seed, hosts, members })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::rank_info::{Address, HostId};
    use super::*;

    fn info(rank: Rank) -> RankInfo {
        let host = rank / 64;
        let ips = [Ipv4Addr::LOCALHOST.into(), Ipv4Addr::from(host).into(), Ipv6Addr::from(1 << 100).into()];
        let addresses = ips.map(|ip| Address { ip, nic: 1, proven: host < 9 }).to_vec();
        let id = HostId { kernel: host.into(), network_namespace: 7 };
        RankInfo {
            host: Host {
                id,
                shared_memory: Default::default(),
                name: format!("node{host}").into(),
                addresses,
            },
            port: rank as u16,
        }
    }

    fn encoded(size: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        let infos = (0..size).map(|rank| RankInfo::decode(rank, &info(rank).encode()).unwrap());
        Roster::new([9; SEED_BYTES], infos).encode(&mut bytes);
        bytes
    }

    #[test]
    fn ten_thousand_ranks_fit_in_70_kilobytes() {
        let bytes = encoded(10_000);
        assert!(bytes.len() < 70_000, "{}", bytes.len());
        let roster = Roster::decode(&bytes, 10_000).unwrap();
        assert!((0..10_000).all(|rank| roster.find(rank) == (&info(rank).host, info(rank).port)));
    }

    #[test]
    fn no_truncated_roster_is_accepted() {
        let bytes = encoded(130);
        assert!((0..bytes.len()).all(|len| Roster::decode(&bytes[..len], 130).is_none()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_roster_is_refused_or_has_a_host_for_every_rank(at: prop::sample::Index, byte: u8) {
            let mut bytes = encoded(3);
            *at.get_mut(&mut bytes) = byte;
            if let Some(roster) = Roster::decode(&bytes, 3) {
                prop_assert!((0..3).all(|rank| roster.hosts.contains(roster.find(rank).0)));
            }
        }
    }
}
