//! Mends the terminal after an ssh that was ended while it asked for a password.

use std::fs::File;

use ringway_supervision::processes::is_in_background;
use rustix::process::Pid;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

/// A terminal that showed what was typed.
pub(super) struct Keyboard {
    terminal: File,
    launcher: Pid,
}

impl Keyboard {
    pub(super) fn note(launcher: Pid) -> Option<Self> {
        let terminal = File::open("/dev/tty").ok()?;
        tcgetattr(&terminal)
            .ok()?
            .local_modes
            .contains(LocalModes::ECHO)
            .then_some(Self { terminal, launcher })
    }

    pub(super) fn restore_echo(&self) {
        // Without whole lines, it is a pager or the shell that has turned the echo off.
        if let Ok(mut modes) = tcgetattr(&self.terminal)
            && modes.local_modes.contains(LocalModes::ICANON)
            && !is_in_background(self.launcher)
        {
            modes.local_modes |= LocalModes::ECHO;
            let _ = tcsetattr(&self.terminal, OptionalActions::Now, &modes);
        }
    }
}
