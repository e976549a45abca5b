use super::super::interfaces::tests::choose;
use super::super::rank_info::RankInfo;
use super::*;

/// Rank 0's directory in a job whose ranks have these `(kernel, namespace, links)`.
fn directory(ranks: &[(u64, u64, &str)], wanted: &[&str]) -> Result<Directory, StartupError> {
    let infos = ranks.iter().map(|&(kernel, network_namespace, links)| {
        let chosen = choose(links, wanted).unwrap().chosen;
        let offered = chosen.iter().map(|(link, nic)| (link.subnet.addr(), *nic, link.name == "proven"));
        let addresses = [([127, 0, 0, 1].into(), 0, false)].into_iter().chain(offered);
        let addresses = addresses.map(|(ip, nic, proven)| Address { ip, nic, proven }).collect();
        let (id, name) = (HostId { kernel, network_namespace }, format!("node{kernel}").into());
        RankInfo { host: Host { id, shared_memory: Default::default(), name, addresses }, port: 9 }
    });
    Directory::new(Roster::new([0; 32], infos), 0, choose(ranks[0].2, wanted)?)
}

fn dialled(directory: &Directory, peer: Rank, lane: usize) -> Vec<String> {
    let describe = |route: Route| match route.local {
        Some(local) => format!("{local}>{}", route.remote.ip()),
        None => route.remote.ip().to_string(),
    };
    directory.routes(peer, lane).into_iter().map(describe).collect()
}

#[test]
fn loopback_needs_the_same_kernel_and_namespace() {
    let ranks =
        [(1, 1, "e=10.0.0.1/8"), (2, 1, "e=10.0.0.2/8"), (1, 1, "e=10.0.0.1/8"), (1, 2, "e=10.0.0.3/8")];
    let directory = directory(&ranks, &[]).unwrap();
    assert_eq!(
        [1, 2, 3].map(|peer| dialled(&directory, peer, 0)),
        [["10.0.0.2"], ["127.0.0.1"], ["10.0.0.3"]]
    );
    assert_eq!([1, 2, 3].map(|peer| directory.routes(peer, 0)[0].same_host), [false, true, false]);
    assert!(!directory.is_one_host());
    assert_eq!(directory.local_place(3), (2, 3));
}

#[test]
fn an_address_that_two_hosts_own_is_never_dialled() {
    let ranks = [
        (1, 1, "a=172.17.0.1/16 e=10.0.0.1/8"),
        (2, 1, "a=172.17.0.1/16 b=192.168.122.1/24 e=10.0.0.2/8"),
        (3, 1, "b=192.168.122.1/24 e=10.0.0.3/8"),
    ];
    assert_eq!(dialled(&directory(&ranks, &[]).unwrap(), 1, 0), ["10.0.0.2"]);
}

#[test]
fn a_proven_address_beats_a_neighbouring_one_which_beats_the_rest() {
    let ranks =
        [(1, 1, "e=10.0.0.1/24"), (2, 1, "a=10.9.0.2/24 e=10.0.0.2/24 proven=10.5.0.2/24 f=fd00::2/64")];
    assert_eq!(dialled(&directory(&ranks, &[]).unwrap(), 1, 1), ["10.5.0.2", "10.0.0.2", "10.9.0.2"]);
}

#[test]
fn lanes_take_turns_over_the_listed_nics() {
    let ranks = [(1, 1, "a=10.0.0.1/8 b=10.0.1.1/8"), (2, 1, "a=10.0.0.2/8 b=10.0.1.2/8")];
    let directory = directory(&ranks, &["b", "a"]).unwrap();
    let (a, b) = ("10.0.0.1>10.0.0.2", "10.0.1.1>10.0.1.2");
    assert_eq!([0, 1, 2].map(|lane| dialled(&directory, 1, lane)), [[b, a], [a, b], [b, a]]);
}

#[test]
fn hosts_with_no_network_in_common_fail_at_once() {
    let message = directory(&[(1, 1, "e=10.0.0.1/8"), (2, 1, "e=fd00::2/64")], &[]).unwrap_err().to_string();
    assert!(message.starts_with("rank 1 is on node2,") && message.contains("`interface`"), "{message}");
}
