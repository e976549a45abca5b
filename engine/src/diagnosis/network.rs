//! Examines the interfaces, and what the kernel makes of the TCP settings.

use ringway_transport::tcp::{RtoMin, TcpOptions};

use super::{Diagnosis, Reading, Settings, format_size, sysctl};
use crate::config::format_duration;
use crate::startup::survey;

impl Diagnosis {
    pub(super) fn examine_network(&mut self, settings: &Settings) {
        self.examine_interfaces(settings);
        match settings.tcp().granted() {
            Ok(granted) => self.examine_tcp(&settings.tcp(), granted),
            Err(error) => self.fail(
                format!("cannot set up a TCP socket: {error}"),
                "allow TCP sockets in this sandbox, and check `ulimit -n`",
            ),
        }
    }

    fn examine_interfaces(&mut self, settings: &Settings) {
        let offered = match survey::interfaces(settings) {
            Ok(offered) => offered,
            Err(error) => {
                return self.fail(error, "set interface to a name or subnet of this host, or to auto");
            }
        };
        if offered.is_empty() && settings.interface.is_empty() {
            self.warn(
                "no interface but loopback has an address, so a job cannot span hosts",
                "for several hosts, give this one an address; in a container, use the host's network",
            );
        }
        let names = offered.iter().map(|(name, address)| Reading::Text(format!("{name} {address}")));
        self.note("network", "interfaces", Reading::List(names.collect()));
    }

    fn examine_tcp(&mut self, asked: &TcpOptions, granted: TcpOptions) {
        self.note("network", "nagle", Reading::Flag(granted.nagle));
        self.note("network", "congestion", Reading::Text(granted.congestion.unwrap_or_default()));
        self.examine_buffer("send_buffer", "net.core.wmem_max", asked.send_buffer, granted.send_buffer);
        self.examine_buffer(
            "receive_buffer",
            "net.core.rmem_max",
            asked.receive_buffer,
            granted.receive_buffer,
        );
        if let RtoMin::Fixed(floor) = granted.rto_min {
            return self.note("network", "rto_min", Reading::Text(format_duration(floor)));
        }
        self.note("network", "rto_min", Reading::text("kernel"));
        let system_floor_us = sysctl("net.ipv4.tcp_rto_min_us");
        if asked.rto_min != RtoMin::Kernel && system_floor_us.is_none_or(|floor| floor >= 200_000) {
            let or_sysctl = system_floor_us.map_or("", |_| ", or `sysctl net.ipv4.tcp_rto_min_us=8000`");
            self.warn(
                "this kernel cannot lower rto_min per socket, so a lost packet may stall a message for 200ms",
                format!(
                    "on every host, as root: `ip route change ROUTE rto_min 8ms quickack 1` for the \
                     cluster's route{or_sysctl}; or use Linux 6.15 or later"
                ),
            );
        }
    }

    fn examine_buffer(
        &mut self,
        name: &'static str,
        cap: &str,
        asked: Option<usize>,
        granted: Option<usize>,
    ) {
        let Some((asked, granted)) = asked.zip(granted) else {
            return self.note("network", name, Reading::text("autotuned"));
        };
        self.note("network", name, Reading::Bytes(granted as u64));
        if granted < asked {
            self.warn(
                format!(
                    "{name} asks for {}, but the kernel grants {} and stops autotuning",
                    format_size(asked as u64),
                    format_size(granted as u64)
                ),
                format!("leave {name} unset, or as root: `sysctl {cap}={asked}`"),
            );
        }
    }
}
