//! Chooses, from the addresses that a peer offers, which to dial and in what order.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ringway_protocol::Rank;
use ringway_protocol::collective::Hosts;
use ringway_transport::Route;

use super::StartupError;
use super::interfaces::Interfaces;
use super::rank_info::{Address, Host, HostId};
use super::roster::Roster;
use crate::SharedMemory;
use crate::parallelism::Cards;

/// How to reach every rank of the job from this one.
pub(crate) struct Directory {
    roster: Roster,
    here: HostId,
    interfaces: Interfaces,
    /// Addresses that may not lead to the host that offers them, because this host or a third has them too.
    ambiguous: HashSet<IpAddr>,
}

impl Directory {
    /// The ways to reach `peer`, best first and at least one. Lane `i` prefers the `i`th listed NIC.
    pub(crate) fn routes(&self, peer: Rank, lane: usize) -> Vec<Route> {
        let (host, port) = self.roster.find(peer);
        let same_host = host.id == self.here;
        let nics = host.addresses.iter().map(|address| usize::from(address.nic) + 1).max().unwrap_or(1);
        let mut addresses: Vec<_> = self.usable(host).collect();
        addresses.sort_by_key(|address| {
            let nic_order = (usize::from(address.nic) + nics - lane % nics) % nics;
            let off_link = !self.is_on_link(address.ip);
            (nic_order, self.interfaces.by_user && off_link, !address.proven, off_link)
        });
        let route = |address: &Address| Route {
            local: if same_host { None } else { self.source_for(address) },
            remote: SocketAddr::new(address.ip, port),
            same_host,
            is_shared: false,
        };
        addresses.into_iter().map(route).collect()
    }

    /// Which ranks the collectives treat as sharing a host. In a job that has only one, a rank that shares no memory stands
    /// for a host of its own, so that loopback carries what a network would.
    pub(crate) fn hosts(&self) -> Option<Hosts> {
        let is_one_host = self.is_one_host();
        Hosts::new((0..self.roster.size()).map(|rank| {
            let host = self.roster.find(rank).0;
            (host.id, (is_one_host && host.shared_memory == SharedMemory::Off).then_some(rank))
        }))
    }

    /// The cards that this rank's lanes take.
    pub(crate) fn cards(&self) -> Cards {
        if self.is_one_host() { Cards::default() } else { self.interfaces.cards() }
    }

    /// What the host of `peer` calls itself, for messages.
    pub(crate) fn host_name(&self, peer: Rank) -> &str {
        &self.roster.find(peer).0.name
    }

    /// The port that `peer` listens on.
    pub(crate) fn port(&self, peer: Rank) -> u16 {
        self.roster.find(peer).1
    }

    /// The host of `peer` and the addresses that it is dialled at, for messages.
    pub(crate) fn whereabouts(&self, peer: Rank) -> String {
        let addresses: Vec<_> = self.routes(peer, 0).iter().map(|route| route.remote.to_string()).collect();
        format!("on {} at {}", self.host_name(peer), addresses.join(" or "))
    }

    /// Fails if some rank offers no address that this one could dial.
    pub(super) fn new(roster: Roster, rank: Rank, interfaces: Interfaces) -> Result<Self, StartupError> {
        let mut ambiguous: HashSet<_> = interfaces.owned.iter().copied().collect();
        let mut owners = HashMap::new();
        for host in &roster.hosts {
            let shared = |ip: &IpAddr| *owners.entry(*ip).or_insert(host.id) != host.id;
            ambiguous.extend(host.addresses.iter().map(|address| address.ip).filter(shared));
        }
        let directory = Self { here: roster.find(rank).0.id, roster, interfaces, ambiguous };
        let mut peers = (0..directory.roster.size()).filter(|&peer| peer != rank);
        match peers.find(|&peer| directory.usable(directory.roster.find(peer).0).next().is_none()) {
            Some(peer) => Err(directory.no_route(peer)),
            None => Ok(directory),
        }
    }

    pub(super) fn is_one_host(&self) -> bool {
        self.roster.hosts.iter().all(|host| host.id == self.here)
    }

    /// The position of `rank` among the ranks that share this machine's CPUs, and their number.
    pub(crate) fn local_place(&self, rank: Rank) -> (usize, usize) {
        let is_local = |&rank: &Rank| self.roster.find(rank).0.id.kernel == self.here.kernel;
        ((0..rank).filter(is_local).count(), (0..self.roster.size()).filter(is_local).count())
    }

    fn usable<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a Address> {
        host.addresses.iter().filter(move |&&Address { ip, .. }| {
            if host.id == self.here {
                return ip.is_loopback();
            }
            let mut own = self.interfaces.chosen.iter().map(|(link, _)| link.subnet.addr());
            !ip.is_loopback() && !self.ambiguous.contains(&ip) && own.any(|own| own.is_ipv4() == ip.is_ipv4())
        })
    }

    fn is_on_link(&self, ip: IpAddr) -> bool {
        self.interfaces.chosen.iter().any(|(link, _)| link.subnet.contains(&ip))
    }

    /// The kernel chooses the source, unless the user has chosen the interfaces.
    fn source_for(&self, remote: &Address) -> Option<IpAddr> {
        let chosen = self.interfaces.chosen.iter().filter(|_| self.interfaces.by_user);
        chosen
            .filter(|(link, _)| link.subnet.addr().is_ipv4() == remote.ip.is_ipv4())
            .min_by_key(|(link, nic)| (!link.subnet.contains(&remote.ip), *nic != remote.nic))
            .map(|(link, _)| link.subnet.addr())
    }

    fn no_route(&self, peer: Rank) -> StartupError {
        let host = self.roster.find(peer).0;
        if host.id == self.here {
            return StartupError::Network(format!(
                "rank {peer} is on this host, whose loopback interface is down: `ip link set lo up`"
            ));
        }
        let theirs: Vec<_> = host.addresses.iter().map(|address| address.ip).collect();
        let ours: Vec<_> = self.interfaces.chosen.iter().map(|(link, _)| link.subnet.addr()).collect();
        StartupError::Network(format!(
            "rank {peer} is on {}, and none of its addresses {theirs:?} can be used from {ours:?}: \
             each is loopback, is shared by several hosts or is of another IP version; \
             set `interface` to a network that joins the hosts, with addresses other than IPv6 link-local ones",
            self.host_name(peer)
        ))
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The roster's seed may be the job's secret.
        f.debug_struct("Directory").field("hosts", &self.roster.hosts).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
