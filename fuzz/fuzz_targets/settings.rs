//! Any text as each setting's value, as a name, and as a file. Errors must be safe to show on a terminal.

#![no_main]

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use ringway::{Config, ConfigError, Setting};
use rustix::fs::{MemfdFlags, memfd_create};

static SETTINGS: LazyLock<Vec<Setting>> = LazyLock::new(|| Config::default().settings());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let (name, text) =
        (SETTINGS[usize::from(choice / 4) % SETTINGS.len()].name, String::from_utf8_lossy(bytes));
    let parsed = match choice % 4 {
        0 => Config::default().set(name, &text),
        1 => Config::default().set(&text, "1"),
        2 => from_file(&[name.as_bytes(), b" = ", bytes].concat()),
        _ => from_file(bytes),
    };
    let shown = parsed.map_or_else(|error| error.to_string(), |config| format!("{config:?}"));
    assert!(!shown.contains(|character: char| character.is_control() && character != '\n'), "{shown:?}");
});

fn from_file(content: &[u8]) -> Result<Config, ConfigError> {
    let mut file = File::from(memfd_create("settings", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(content).unwrap();
    Config::from_file(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
