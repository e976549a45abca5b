//! The parsed settings: the checks that no single value's parser can make, and their form for the transport.

use std::fmt;

use ringway_transport::WayPolicy;
use ringway_transport::tcp::{self, RtoMin, TcpOptions};

use super::{Config, ConfigError, Settings, ZeroCopy, format_duration};

impl Config {
    /// Parses every value, and checks them against each other and against this machine's kernel.
    pub(crate) fn resolve(&self) -> Result<Settings, ConfigError> {
        let settings = self.parse()?;
        settings.check_rank("rank", settings.rank, "size", settings.size)?;
        settings.check_rank("local_rank", settings.local_rank, "local_size", settings.local_size)?;
        settings.check_tcp().map(|()| settings)
    }
}

impl Settings {
    pub(crate) fn tcp(&self) -> TcpOptions {
        TcpOptions {
            nagle: self.nagle,
            send_buffer: self.send_buffer,
            receive_buffer: self.receive_buffer,
            congestion: self.congestion.clone(),
            rto_min: self.rto_min,
        }
    }

    pub(crate) fn way_policy(&self) -> WayPolicy {
        match self.zero_copy {
            ZeroCopy::Auto => WayPolicy::Auto,
            ZeroCopy::Always => WayPolicy::Always,
            ZeroCopy::Never => WayPolicy::Never,
        }
    }

    /// An error that names a setting, its value and its origin, for a value that proves unusable.
    pub(crate) fn refuse(&self, name: &'static str, reason: impl fmt::Display) -> ConfigError {
        self.config.refuse(name, reason)
    }

    fn check_rank(
        &self,
        name: &'static str,
        rank: Option<usize>,
        size_name: &str,
        size: Option<usize>,
    ) -> Result<(), ConfigError> {
        let Some(size) = size.filter(|&size| rank >= Some(size)) else { return Ok(()) };
        Err(self.refuse(name, format!("{size_name} is {size}, so it must be from 0 to {}", size - 1)))
    }

    /// Asks the kernel through a trial socket. If that cannot be made, the real sockets will report why.
    fn check_tcp(&self) -> Result<(), ConfigError> {
        if let Some(name) = &self.congestion
            && let Ok(false) = tcp::may_use_congestion(name)
        {
            let usable = tcp::usable_congestion_controls().join(", ");
            let reason = format!(
                "this process may only use {usable}; an administrator can load others and add them to \
                 the sysctl net.ipv4.tcp_allowed_congestion_control"
            );
            return Err(self.refuse("congestion", reason));
        }
        if let RtoMin::Fixed(floor) = self.rto_min
            && let Ok(Some(lowest)) = tcp::lowest_rto_min()
            && floor < lowest
        {
            let lowest = format_duration(lowest);
            return Err(self.refuse("rto_min", format!("this kernel allows from {lowest} to 200ms")));
        }
        Ok(())
    }
}
