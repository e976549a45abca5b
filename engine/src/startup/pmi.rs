//! A client of PMI-1, which Hydra and `srun --mpi=pmi2` speak: lines of `key=value` words on an inherited socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ringway_protocol::Rank;
use ringway_transport::Unshared;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::sockopt::socket_domain;
use rustix::net::{AddressFamily, getpeername};

use super::StartupError;
use super::deadline::{Deadline, Timed};
use super::session::{Farewell, LauncherSession};
use super::store::Store;

/// The longest line that we accept. Launchers accept 1,024 bytes.
const MAX_LINE_BYTES: u64 = 4096;
/// Leaves room on a line for the command, the store's name and the key.
const MAX_VALUE_CHARS: usize = 640;
/// Begins every piece of a value but the last, which begins with [`LAST`].
const MORE: char = '+';
const LAST: char = '.';
const FINALIZE_WITHIN: Duration = Duration::from_secs(10);

/// The socket can be used only once, since the launcher closes it after the first exchange.
static USED: AtomicBool = AtomicBool::new(false);

pub(super) struct Pmi {
    line: BufReader<Timed<&'static OwnedFd>>,
    rank: Rank,
    store_name: String,
    piece_bytes: usize,
}

impl Pmi {
    pub(super) fn connect(fd: RawFd, rank: Rank, deadline: Deadline) -> Result<Self, StartupError> {
        if USED.swap(true, Ordering::Relaxed) {
            return Err(unusable(fd, "has already started an engine, and serves only one: set RINGWAY_ROOT"));
        }
        check(fd)?;
        // SAFETY: it is open, the launcher gave it to whoever speaks PMI, and `USED` lets us take it only once.
        let socket = unsafe { OwnedFd::from_raw_fd(fd) };
        // The launcher learns of a failure by the socket's closing. So it stays open until the process has
        // printed its error and exited, and no child keeps a copy.
        let socket = Unshared::open(|| fcntl_setfd(&socket, FdFlags::CLOEXEC).map(|()| socket))
            .map_err(|error| StartupError::system("take PMI_FD", error))?;
        Self::greet(Box::leak(Box::new(socket)), rank, deadline)
    }

    /// Call it after an exchange that has succeeded.
    pub(super) fn into_session(mut self) -> LauncherSession {
        LauncherSession::keep(move |farewell| {
            self.line.get_mut().deadline = Deadline::after(FINALIZE_WITHIN);
            // A launcher that does not answer is gone, and has no job left to end.
            match farewell {
                Farewell::Finalize => _ = self.ask("finalize", "", "finalize_ack"),
                Farewell::Abort(status) => {
                    _ = self.line.get_mut().write_all(format!("cmd=abort exitcode={status}\n").as_bytes())
                }
            }
        })
    }

    fn greet(socket: &'static OwnedFd, rank: Rank, deadline: Deadline) -> Result<Self, StartupError> {
        let line = BufReader::new(Timed { socket, deadline });
        let mut pmi = Self { line, rank, store_name: String::new(), piece_bytes: 0 };
        pmi.ask("init", " pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let maxes = pmi.ask("get_maxes", "", "maxes")?;
        // The launcher's limit counts a terminator, and each piece begins with `MORE` or `LAST`.
        let value_chars = word(&maxes, "vallen_max").and_then(|chars| chars.parse::<usize>().ok());
        pmi.piece_bytes = value_chars.unwrap_or(0).min(MAX_VALUE_CHARS).saturating_sub(2) / 2;
        if pmi.piece_bytes == 0 {
            return Err(failed("get_maxes", "the answer allows no values"));
        }
        let answer = pmi.ask("get_my_kvsname", "", "my_kvsname")?;
        let name =
            word(&answer, "kvsname").ok_or_else(|| failed("get_my_kvsname", "the answer has no name"))?;
        pmi.store_name = name.to_owned();
        Ok(pmi)
    }

    /// Errors never quote a whole answer, which may hold the job's secret.
    fn ask(&mut self, command: &str, arguments: &str, expected: &str) -> Result<String, StartupError> {
        let answer = self.round_trip(&format!("cmd={command}{arguments}\n")).map_err(|error| match error
            .kind()
        {
            ErrorKind::TimedOut => {
                let waited = self.line.get_ref().deadline.elapsed();
                let suspect = if command == "barrier_in" { "some rank did not join" } else { "no answer" };
                failed(command, &format!("{suspect} within {waited:.1?} (start_timeout)"))
            }
            _ => failed(
                command,
                &format!(
                    "{error}; the socket serves one user, once: beside MPI use `Engine::start_with`, \
                         and for a second program set RINGWAY_ROOT"
                ),
            ),
        })?;
        if word(&answer, "cmd") != Some(expected) {
            return Err(failed(command, &format!("the answer is not `{expected}`")));
        }
        match word(&answer, "rc") {
            None | Some("0") => Ok(answer),
            Some(code) => {
                Err(failed(command, &format!("code {code:?}, {:?}", word(&answer, "msg").unwrap_or(""))))
            }
        }
    }

    fn round_trip(&mut self, request: &str) -> io::Result<String> {
        self.line.get_mut().write_all(request.as_bytes())?;
        let mut answer = String::new();
        self.line.by_ref().take(MAX_LINE_BYTES).read_line(&mut answer)?;
        match answer.ends_with('\n') {
            true => Ok(answer),
            false if answer.len() as u64 == MAX_LINE_BYTES => Err(io::Error::other("the answer is too long")),
            false => Err(io::Error::other("the launcher hung up")),
        }
    }

    fn locate(&self, owner: Rank, key: &str, piece: usize) -> String {
        format!(" kvsname={} key=ringway-{key}-{owner}-{piece}", self.store_name)
    }
}

impl Store for Pmi {
    fn put(&mut self, key: &str, value: &[u8]) -> Result<(), StartupError> {
        let pieces = value.chunks(self.piece_bytes);
        let count = pieces.len();
        for (index, piece) in pieces.enumerate() {
            let mark = if index + 1 == count { LAST } else { MORE };
            let arguments =
                format!("{} value={mark}{}", self.locate(self.rank, key, index), hex::encode(piece));
            self.ask("put", &arguments, "put_result")?;
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<(), StartupError> {
        self.ask("barrier_in", "", "barrier_out").map(drop)
    }

    fn get(&mut self, owner: Rank, key: &str, max_bytes: usize) -> Result<Vec<u8>, StartupError> {
        let mut value = Vec::new();
        for index in 0..max_bytes {
            let answer = self.ask("get", &self.locate(owner, key, index), "get_result")?;
            let text = word(&answer, "value").unwrap_or_default();
            match text.strip_prefix([MORE, LAST]).and_then(|digits| hex::decode(digits).ok()) {
                Some(piece) if value.len() + piece.len() <= max_bytes => value.extend(piece),
                _ => break,
            }
            if text.starts_with(LAST) {
                return Ok(value);
            }
        }
        Err(failed("get", &format!("the {key} of rank {owner} is malformed")))
    }
}

/// Fails unless `fd` could be the launcher's socket. It sends nothing, since the socket serves only one exchange.
pub(super) fn check(fd: RawFd) -> Result<(), StartupError> {
    let problem =
        "is not the launcher's socket: a program between the launcher and this one may have closed it";
    duplicate(fd).filter(is_local_connection).map(drop).ok_or_else(|| unusable(fd, problem))
}

fn unusable(fd: RawFd, problem: &str) -> StartupError {
    StartupError::environment("PMI_FD", format!("= {fd} {problem}"))
}

/// Copies a descriptor that is not ours to close, if it is open.
pub(super) fn duplicate(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the call touches no memory, and fails if the number is not an open descriptor.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: the copy is new, so nothing else owns it.
    (copy >= 0).then(|| unsafe { OwnedFd::from_raw_fd(copy) })
}

/// An inherited `PMI_FD` may outlive its socket, and then name one of the application's.
fn is_local_connection(socket: &OwnedFd) -> bool {
    socket_domain(socket) == Ok(AddressFamily::UNIX) && getpeername(socket).is_ok()
}

fn word<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_ascii_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn failed(command: &str, cause: &str) -> StartupError {
    StartupError::Exchange(format!("the request `{command}` to the launcher on PMI_FD failed: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    const GREETING: &str = "cmd=response_to_init rc=0\ncmd=maxes vallen_max=64\ncmd=my_kvsname kvsname=k\n";

    /// Reads a value of at most three bytes from a launcher that gives `answers`, and then nothing.
    fn get_from(answers: &str) -> Result<Vec<u8>, String> {
        let (ours, mut launcher) = UnixStream::pair().unwrap();
        launcher.write_all(answers.as_bytes()).unwrap();
        let pmi = Pmi::greet(Box::leak(Box::new(ours.into())), 1, Deadline::after(Duration::from_millis(20)));
        pmi.and_then(|mut pmi| pmi.get(0, "info", 3)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_value_is_joined_from_its_pieces() {
        let answers = format!("{GREETING}cmd=get_result rc=0 value=+0102\ncmd=get_result value=.03\n");
        assert_eq!(get_from(&answers), Ok(vec![1, 2, 3]));
    }

    #[test]
    fn a_broken_launcher_gives_an_error_that_names_the_variable() {
        for (answers, cause) in [
            (String::new(), "no answer"),
            ("x".repeat(5000), "too long"),
            ("cmd=response_to_init rc=-1\n".to_owned(), "code \"-1\""),
            ("cmd=response_to_init\ncmd=maxes vallen_max=1\n".to_owned(), "allows no values"),
            (format!("{GREETING}cmd=put_result\n"), "not `get_result`"),
            (format!("{GREETING}cmd=get_result value=.01020304\n"), "malformed"),
        ] {
            let message = get_from(&answers).unwrap_err();
            assert!(message.contains("PMI_FD") && message.contains(cause), "{message}");
        }
    }
}
