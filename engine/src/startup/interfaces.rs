//! Lists this host's addresses, and chooses those to offer to other hosts. The host's name plays no part.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::StartupError;
use crate::parallelism::Cards;

/// Names that container and virtual-machine managers give to networks that usually end at this host.
const PRIVATE_BRIDGES: [&str; 9] =
    ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr", "kube-", "nodelocaldns"];

/// One address of one of this host's interfaces.
#[derive(Clone, Debug)]
pub(super) struct Link {
    pub(super) name: String,
    pub(super) subnet: IpNet,
    pub(super) running: bool,
    pub(super) speed_mbit: u32,
}

/// This host's addresses.
#[derive(Debug, Default)]
pub(super) struct Interfaces {
    /// Every address, whether chosen or not.
    pub(super) owned: Vec<IpAddr>,
    /// Those to offer, best first, each with the number of its NIC: all 0 unless the user listed several.
    pub(super) chosen: Vec<(Link, u8)>,
    /// Further addresses of the chosen subnets. One is offered only if it reaches the rendezvous.
    pub(super) aliases: Vec<(Link, u8)>,
    /// Whether the `interface` setting made the choice.
    pub(super) by_user: bool,
}

impl Interfaces {
    /// Chooses the addresses that match `wanted`, or all that might be of use if it is empty.
    pub(super) fn discover(wanted: &[String]) -> Result<Self, StartupError> {
        let found = if_addrs::get_if_addrs()
            .map_err(|error| StartupError::system("list the network interfaces", error))?;
        Self::choose(found.into_iter().filter_map(Link::new).collect(), wanted)
    }

    pub(super) fn choose(mut links: Vec<Link>, wanted: &[String]) -> Result<Self, StartupError> {
        let owned = links.iter().map(|link| link.subnet.addr()).collect();
        // An IPv6 link-local address means nothing on another host without that host's scope.
        links.retain(|link| !matches!(link.subnet.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
        links
            .sort_by_key(|link| (link.is_doubtful(), Reverse(link.speed_mbit), link.subnet.addr().is_ipv6()));
        let mut matching = if wanted.is_empty() { links.iter().collect() } else { Vec::new() };
        for entry in wanted {
            let before = matching.len();
            matching.extend(links.iter().filter(|link| link.matches(entry)));
            if matching.len() == before {
                return Err(no_such_interface(entry, &links));
            }
        }

        let by_user = !wanted.is_empty();
        let (mut chosen, mut aliases) = (Vec::new(), Vec::new());
        let (mut nics, mut subnets) = (HashMap::new(), HashSet::new());
        for link in matching.into_iter().filter(|link| !link.subnet.addr().is_loopback()) {
            let next_nic = if by_user { u8::try_from(nics.len()).unwrap_or(u8::MAX) } else { 0 };
            let nic = *nics.entry(&link.name).or_insert(next_nic);
            let is_first = subnets.insert((&link.name, link.subnet.trunc()));
            if is_first { &mut chosen } else { &mut aliases }.push((link.clone(), nic));
        }
        Ok(Self { owned, chosen, aliases, by_user })
    }

    /// The cards that the user has listed, or else the best.
    pub(super) fn cards(&self) -> Cards {
        let mut speeds_mbit = HashMap::new();
        self.chosen.iter().for_each(|(link, nic)| _ = speeds_mbit.entry(nic).or_insert(link.speed_mbit));
        Cards { count: speeds_mbit.len(), speed_mbit: speeds_mbit.into_values().fold(0, u32::saturating_add) }
    }
}

impl Link {
    fn new(interface: if_addrs::Interface) -> Option<Self> {
        let prefix_len = match &interface.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        let speed = std::fs::read_to_string(format!("/sys/class/net/{}/speed", interface.name));
        Some(Self {
            subnet: IpNet::new(interface.ip(), prefix_len).ok()?,
            running: interface.is_oper_up(),
            speed_mbit: speed.ok().and_then(|speed| speed.trim().parse().ok()).unwrap_or(0),
            name: interface.name,
        })
    }

    /// Whether the address is unlikely to lead to other hosts. It is still offered, but last.
    fn is_doubtful(&self) -> bool {
        !self.running
            || PRIVATE_BRIDGES.iter().any(|prefix| self.name.starts_with(prefix))
            || matches!(self.subnet.addr(), IpAddr::V4(ip) if ip.is_link_local())
    }

    fn matches(&self, entry: &str) -> bool {
        let address = self.subnet.addr();
        self.name == entry
            || entry.parse() == Ok(address)
            || entry.parse::<IpNet>().is_ok_and(|subnet| subnet.contains(&address))
    }
}

fn no_such_interface(entry: &str, links: &[Link]) -> StartupError {
    let real: Vec<_> = links.iter().map(|link| format!("{} ({})", link.name, link.subnet)).collect();
    let real = if real.is_empty() { "none".to_owned() } else { real.join(", ") };
    StartupError::Network(format!(
        "interface = {entry:?} matches no interface with an address; this host has {real}"
    ))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Chooses among links written as `name=subnet` words.
    pub(in crate::startup) fn choose(links: &str, wanted: &[&str]) -> Result<Interfaces, StartupError> {
        let links = links.split(' ').map(|link| {
            let (name, subnet) = link.split_once('=').unwrap();
            let speed_mbit = if name == "fast" { 100_000 } else { 1_000 };
            Link { name: name.to_owned(), subnet: subnet.parse().unwrap(), running: true, speed_mbit }
        });
        Interfaces::choose(links.collect(), &wanted.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    const HOST: &str = "lo=127.0.0.1/8 docker0=172.17.0.1/16 eth0=fd00::1/64 eth0=fd00::2/64 eth0=fe80::1/64 \
                        eth0=10.0.0.1/24 fast=10.0.1.1/24";

    fn chosen(wanted: &[&str]) -> Vec<String> {
        let chosen = choose(HOST, wanted).unwrap().chosen;
        chosen.iter().map(|(link, nic)| format!("{nic}:{}", link.subnet.addr())).collect()
    }

    #[test]
    fn fast_links_come_first_and_bridges_last() {
        assert_eq!(chosen(&[]), ["0:10.0.1.1", "0:10.0.0.1", "0:fd00::1", "0:172.17.0.1"]);
    }

    #[test]
    fn a_list_numbers_the_nics_in_its_order() {
        assert_eq!(chosen(&["eth0", "10.0.1.0/24"]), ["0:10.0.0.1", "0:fd00::1", "1:10.0.1.1"]);
        assert_eq!(chosen(&["fd00::2"]), ["0:fd00::2"]);
        assert!(chosen(&["lo"]).is_empty());
    }

    #[test]
    fn one_wrong_entry_fails_and_lists_the_real_interfaces() {
        let message = choose(HOST, &["eth0", "eth9"]).unwrap_err().to_string();
        assert!(message.contains("\"eth9\"") && message.contains("fast (10.0.1.1/24)"), "{message}");
    }
}
