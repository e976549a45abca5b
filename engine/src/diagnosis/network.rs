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
        let floor = if let RtoMin::Fixed(floor) = granted.rto_min {
            format_duration(floor)
        } else {
            "kernel".to_owned()
        };
        self.note("network", "rto_min", Reading::Text(floor));
        for name in
            ["net.ipv4.tcp_sack", "net.ipv4.tcp_recovery"].into_iter().filter(|name| sysctl(name) == Some(0))
        {
            self.warn(
                format!("{name} is 0, so a nudge cannot reveal a lost packet, which may then stall a message for 200ms"),
                format!("on every host, as root: `sysctl {name}=1`"),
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
