//! The parsed settings: the checks that no single value's parser can make, and their form for the transport.

use std::fmt;

use ringway_transport::WayPolicy;
use ringway_transport::tcp::{self, RtoMin, TcpOptions};

use super::{ConfigError, Settings, ZeroCopy, format_duration, names};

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
    pub(crate) fn refuse(&self, name: &str, reason: impl fmt::Display) -> ConfigError {
        let entry = names::find(name).expect("the caller names a setting of the table");
        ConfigError::bad_value(entry, &self.config.given(entry), reason)
    }

    pub(super) fn check_ranks(&self) -> Result<(), ConfigError> {
        let pairs = [
            ("rank", self.rank, "size", self.size),
            ("local_rank", self.local_rank, "local_size", self.local_size),
        ];
        for (name, rank, size_name, size) in pairs {
            if let (Some(rank), Some(size)) = (rank, size)
                && rank >= size
            {
                let last = size - 1;
                return Err(
                    self.refuse(name, format!("{size_name} is {size}, so it must be from 0 to {last}"))
                );
            }
        }
        Ok(())
    }

    /// A failure to make the socket that asks is left for the real sockets to report.
    pub(super) fn check_tcp(&self) -> Result<(), ConfigError> {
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
