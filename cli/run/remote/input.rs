//! Carries our standard input to rank 0, one piece at a time.

use std::io::{self, IsTerminal};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ringway_supervision::processes::is_in_background;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read};
use rustix::process::Pid;

use super::wire::{Order, Outbox};

const PIECE_BYTES: usize = 256 << 10;

/// How soon to look again whether the job is back in the foreground.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(100);

pub(super) fn forward(agent: Outbox, taken: mpsc::Receiver<()>, launcher: Pid) -> io::Result<()> {
    let carry = move || {
        let (stdin, mut piece) = (io::stdin(), vec![0; PIECE_BYTES]);
        loop {
            let _ = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None);
            // This process has left the terminal's session, so nothing else keeps it from taking what is typed for the shell.
            if stdin.is_terminal() && is_in_background(launcher) {
                thread::sleep(BACKGROUND_PAUSE);
                continue;
            }
            let len_bytes = match read(&stdin, &mut piece) {
                Err(Errno::AGAIN | Errno::INTR) => continue,
                result => result.unwrap_or(0),
            };
            agent.send(&Order::Input(piece[..len_bytes].to_vec()));
            if len_bytes == 0 || taken.recv().is_err() {
                return;
            }
        }
    };
    thread::Builder::new().spawn(carry).map(drop)
}
