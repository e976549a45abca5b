//! Finds the CPUs of a NUMA node, a cache or a network card, through hwloc.

use std::path::Path;

use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::types::{OSDeviceType, ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use super::CpuList;

/// A machine's nodes, caches and devices.
pub struct Topology(hwlocality::Topology);

/// A part of the machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locality {
    /// Its CPUs, whether or not this process may use them.
    pub cpus: CpuList,
    /// The NUMA node that was asked for, if one was. It may be a second one of these CPUs, such as HBM.
    pub numa_node: Option<usize>,
}

/// Why a part of the machine was not found. The message lists the parts that exist.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct TopologyError(String);

impl Topology {
    /// This machine, or the one that `HWLOC_SYNTHETIC` or `HWLOC_XMLFILE` describes. Listing devices
    /// is slow, so they are left out unless asked for.
    pub fn load(with_devices: bool) -> Result<Self, TopologyError> {
        Self::build(TopologyBuilder::new(), with_devices)
    }

    /// The machine of a description in hwloc's synthetic form, such as `numa:2 core:4 pu:2`.
    pub fn synthetic(description: &str) -> Result<Self, TopologyError> {
        Self::build(TopologyBuilder::new().from_synthetic(description).map_err(failure)?, false)
    }

    /// The NUMA node with the kernel's number `node`, as `numactl` shows it.
    pub fn numa(&self, node: usize) -> Result<Locality, TopologyError> {
        let found = self.0.node_with_os_index(node).ok_or_else(|| {
            let nodes = self.0.objects_with_type(ObjectType::NUMANode).filter_map(TopologyObject::os_index);
            missing("NUMA nodes", nodes.collect::<CpuList>().to_string())
        })?;
        Ok(Locality { cpus: cpus_of(found), numa_node: Some(node) })
    }

    /// The level 3 cache with hwloc's logical number `index`, as `lstopo` shows it.
    pub fn l3(&self, index: usize) -> Result<Locality, TopologyError> {
        let caches = || self.0.objects_with_type(ObjectType::L3Cache);
        let found = caches()
            .nth(index)
            .ok_or_else(|| missing("L3 caches", (0..caches().count()).collect::<CpuList>().to_string()))?;
        Ok(Locality { cpus: cpus_of(found), numa_node: None })
    }

    /// The CPUs nearest to a network interface. A bond or a VLAN stands for the cards beneath it.
    pub fn nic(&self, name: &str) -> Result<Locality, TopologyError> {
        self.nic_under(Path::new("/sys/class/net"), name)
    }

    /// The NUMA node nearest to a CPU.
    pub fn node_of(&self, cpu: usize) -> Option<usize> {
        let mut nodes = self.0.pu_with_os_index(cpu)?.ancestors().flat_map(TopologyObject::memory_children);
        nodes.next()?.nodeset()?.first_set().map(usize::from)
    }

    fn build(builder: TopologyBuilder, with_devices: bool) -> Result<Self, TopologyError> {
        let devices = if with_devices { TypeFilter::KeepImportant } else { TypeFilter::KeepNone };
        // With what the cpuset forbids left out, `l3:1` would mean another cache to each rank.
        let builder = builder.with_flags(BuildFlags::INCLUDE_DISALLOWED).map_err(failure)?;
        builder.with_io_type_filter(devices).map_err(failure)?.build().map(Self).map_err(failure)
    }

    fn nic_under(&self, interfaces: &Path, name: &str) -> Result<Locality, TopologyError> {
        let names = with_lower_interfaces(interfaces, name);
        let cpus: CpuList = self
            .cards()
            .filter(|(name, _)| names.contains(name))
            .filter_map(|(_, card)| card.first_non_io_ancestor())
            .flat_map(|near| cpus_of(near).iter().collect::<Vec<_>>())
            .collect();
        if cpus.is_empty() {
            let cards: Vec<String> = self.cards().map(|(name, _)| name).collect();
            return Err(missing("network cards", cards.join(", ")));
        }
        Ok(Locality { cpus, numa_node: None })
    }

    fn cards(&self) -> impl Iterator<Item = (String, &TopologyObject)> {
        self.0.os_devices().filter_map(|device| {
            let ObjectAttributes::OSDevice(kind) = device.attributes()? else { return None };
            let name = device.name()?.to_string_lossy().into_owned();
            (kind.device_type() == OSDeviceType::Network).then_some((name, device))
        })
    }
}

/// `name`, and every interface that it is stacked on.
fn with_lower_interfaces(interfaces: &Path, name: &str) -> Vec<String> {
    let mut names = vec![name.to_owned()];
    let mut next = 0;
    while let Some(upper) = names.get(next) {
        for entry in std::fs::read_dir(interfaces.join(upper)).into_iter().flatten().flatten() {
            if let Some(lower) = entry.file_name().to_string_lossy().strip_prefix("lower_")
                && !names.iter().any(|name| name == lower)
            {
                names.push(lower.to_owned());
            }
        }
        next += 1;
    }
    names
}

fn cpus_of(object: &TopologyObject) -> CpuList {
    object.cpuset().map(|set| set.iter_set().map(usize::from).collect()).unwrap_or_default()
}

fn missing(kind: &str, existing: String) -> TopologyError {
    TopologyError(if existing.is_empty() {
        format!("hwloc finds no {kind} on this machine")
    } else {
        format!("this machine's {kind} are {existing}")
    })
}

fn failure(error: impl std::fmt::Display) -> TopologyError {
    TopologyError(format!("hwloc cannot read the machine's topology: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two packages of one CPU and one node each. `eth0` hangs on the first and `eth1` on the second.
    fn machine_with_cards() -> Topology {
        let sets = |mask: u32| {
            format!(
                r#"cpuset="{mask:#x}" complete_cpuset="{mask:#x}" nodeset="{mask:#x}" complete_nodeset="{mask:#x}""#
            )
        };
        let package = |n: u32| {
            let sets = sets(1 << n);
            format!(
                r#"<object type="Package" os_index="{n}" {sets}>
                  <object type="NUMANode" os_index="{n}" {sets}/>
                  <object type="PU" os_index="{n}" {sets}/>
                  <object type="OSDev" name="eth{n}" osdev_type="2"/>
                </object>"#
            )
        };
        let xml = format!(
            r#"<topology version="2.0"><object type="Machine" os_index="0" {}>{}{}</object></topology>"#,
            sets(3),
            package(0),
            package(1)
        );
        Topology::build(TopologyBuilder::new().from_xml(&xml).unwrap(), true).unwrap()
    }

    #[test]
    fn a_card_is_near_the_cpus_of_its_package() {
        let topology = machine_with_cards();
        assert_eq!(topology.nic("eth1").unwrap().cpus.to_string(), "1");
        assert_eq!(topology.node_of(1), Some(1));
        assert_eq!(
            topology.nic("lo").unwrap_err().to_string(),
            "this machine's network cards are eth0, eth1"
        );
    }

    #[test]
    fn a_vlan_on_a_bond_stands_for_the_cards_beneath() {
        let interfaces = tempfile::tempdir().unwrap();
        for link in ["bond0.7/lower_bond0", "bond0/lower_eth0", "bond0/lower_eth1", "eth1.7/lower_eth1"] {
            std::fs::create_dir_all(interfaces.path().join(link)).unwrap();
        }
        let cpus = |name| machine_with_cards().nic_under(interfaces.path(), name).unwrap().cpus.to_string();
        assert_eq!((cpus("bond0.7"), cpus("eth1.7")), ("0-1".to_owned(), "1".to_owned()));
    }

    #[test]
    fn a_cpus_node_is_its_nearest_even_beside_memory_that_all_share() {
        let topology = Topology::synthetic("[numa] pack:2 [numa] pu:2").unwrap();
        for cpu in 0..4 {
            let near = topology.numa(topology.node_of(cpu).unwrap()).unwrap().cpus;
            assert!(near.contains(cpu) && near.len() == 2, "{near}");
        }
    }
}
