//! What should be the same on every node: the kernel, its limits and TCP settings, and Ringway's settings.

use std::collections::BTreeMap;
use std::fs;

use ringway::Config;
use ringway::diagnosis::{Diagnosis, Reading};
use ringway::units::format_size;

/// The sections of a diagnosis that do not depend on a rank's place in its job.
const SECTIONS: [&str; 2] = ["kernel", "limits"];

/// Settings that differ by their nature.
const PERSONAL: [&str; 8] =
    ["rank", "size", "root", "secret", "job", "local_rank", "local_size", "interface"];

/// Those that bound what a connection carries, or how soon it recovers.
const SYSCTLS: [&str; 9] = [
    "net.core.rmem_max",
    "net.core.wmem_max",
    "net.ipv4.tcp_congestion_control",
    "net.ipv4.tcp_recovery",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_sack",
    "net.ipv4.tcp_timestamps",
    "net.ipv4.tcp_window_scaling",
    "net.ipv4.tcp_wmem",
];

pub(super) fn gather(config: &Config) -> BTreeMap<String, String> {
    // As a job of one, so that it does not try the port at which the others are about to call.
    let findings = Diagnosis::of(&config.clone().rank(0).size(1)).findings.into_iter();
    let findings = findings.filter(|finding| SECTIONS.contains(&finding.section)).map(|finding| {
        let value = match finding.value {
            // The limit on locked memory may be a share of the RAM, of which no two nodes report quite the same.
            Reading::Bytes(bytes @ 1..) => {
                format!("about {}", format_size((bytes as f64).log2().round().exp2() as u64))
            }
            value => value.to_string(),
        };
        (format!("{}.{}", finding.section, finding.name), value)
    });
    let settings = config.settings().into_iter().filter(|setting| !PERSONAL.contains(&setting.name));
    let sysctls = SYSCTLS.into_iter().filter_map(|name| {
        let text = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?;
        Some((format!("sysctl.{name}"), text.split_whitespace().collect::<Vec<_>>().join(" ")))
    });
    let version = ("ringway.version".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
    let settings = settings.map(|setting| (format!("setting.{}", setting.name), setting.value));
    findings.chain(settings).chain(sysctls).chain([version]).collect()
}
