//! The setting `log`: a `tracing` subscriber that writes the engine's events to standard error, for programs
//! that cannot install one of their own.

use std::fmt::{self, Write as _};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::config::Settings;
use crate::stderr;

/// Does nothing unless `log` is set, nor if the process already has a subscriber.
pub(crate) fn install(settings: &Settings) {
    if let Some(level) = settings.log {
        let _ = tracing::subscriber::set_global_default(Lines(level));
    }
}

/// One line for each of our events from this level up. We open no spans.
struct Lines(Level);

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0 && metadata.target().starts_with("ringway")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, millis) = (time.as_secs(), time.subsec_millis());
        let line = format!(
            "{:02}:{:02}:{:02}.{millis:03}Z ringway[{}] {}{}\n",
            seconds / 3600 % 24,
            seconds / 60 % 60,
            seconds % 60,
            std::process::id(),
            event.metadata().level(),
            text.replace(char::is_control, " "),
        );
        stderr::write(&line);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
