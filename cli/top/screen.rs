//! Taking over the terminal, and giving it back however the command ends.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use console::Term;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";

/// `q`, and Control with C, D, Z or a backslash.
const LEAVING_KEYS: &[u8] = b"qQ\x03\x04\x1a\x1c";

static TOLD_TO_LEAVE: AtomicBool = AtomicBool::new(false);

pub(super) struct Screen {
    /// How the keyboard was set, if standard input is one.
    keyboard: Option<Termios>,
}

impl Screen {
    pub(super) fn open() -> Result<Screen> {
        // Any handler interrupts the wait, which is all that a change of size needs.
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGWINCH] {
            let note = move || _ = TOLD_TO_LEAVE.fetch_or(signal != libc::SIGWINCH, Ordering::Relaxed);
            // SAFETY: the action only changes an atomic.
            unsafe { signal_hook_registry::register(signal, note) }?;
        }
        let screen = Screen { keyboard: tcgetattr(io::stdin()).ok() };
        if let Some(mut keys) = screen.keyboard.clone() {
            keys.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
            tcsetattr(io::stdin(), OptionalActions::Now, &keys)?;
        }
        write(ENTER)?;
        Ok(screen)
    }

    /// Shows the lines that `draw` gives for a width and height, for so long. Returns whether to go on.
    pub(super) fn show(
        &self,
        period: Duration,
        draw: impl Fn((usize, usize)) -> Vec<String>,
    ) -> Result<bool> {
        let (end, stdin) = (Instant::now() + period, io::stdin());
        while !TOLD_TO_LEAVE.load(Ordering::Relaxed) {
            let Some(left) = end.checked_duration_since(Instant::now()) else { return Ok(true) };
            let (height, width) = Term::stdout().size();
            // The last column stays free: erasing to the end of a full line would take its last character.
            let lines = draw((usize::from(width).saturating_sub(1).max(1), height.into()));
            write(&format!("\x1b[H{}\x1b[J", lines.join("\x1b[K\r\n")))?;
            let mut keyboard: Vec<_> =
                self.keyboard.iter().map(|_| PollFd::new(&stdin, PollFlags::IN)).collect();
            if poll(&mut keyboard, Some(&Timespec::try_from(left)?)) == Ok(1) {
                let mut keys = [0; 64];
                let len = rustix::io::read(&stdin, &mut keys).unwrap_or(0);
                if len == 0 || keys[..len].iter().any(|key| LEAVING_KEYS.contains(key)) {
                    break;
                }
            }
        }
        Ok(false)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        if let Some(keyboard) = &self.keyboard {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, keyboard);
        }
    }
}

fn write(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()
}
