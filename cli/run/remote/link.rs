//! The connection to one host: an `ssh` that runs the agent there, and the threads that attend to it.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{self, Resource, Rlimit, Signal};

use super::mailbox::Mailbox;
use super::printer::Printer;
use super::wire::{self, GREETING, Inbox, Outbox, Reply, Setup, VERSION, Welcome};
use crate::run::output::Stream;
use crate::run::ranks::News;
use crate::run::signals::{self, Mask};
use crate::text::printable;

/// The most that a login script may print, and that is taken as one line of ssh's.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// How long ssh has to say why, once the connection has ended.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// What has happened on a link.
pub(super) enum Event {
    Ready(Welcome),
    News(News),
    /// It has ended before its work was done.
    Broken(String),
}

/// What all links of a job are opened with.
pub(super) struct Dialer {
    /// The words that start the agent.
    pub(super) agent: Vec<OsString>,
    pub(super) setup: Arc<Setup>,
    pub(super) start_timeout: Option<Duration>,
    pub(super) mask: Mask,
    pub(super) descriptors: Rlimit,
    pub(super) printer: Printer,
    /// Each event comes with the number of its link.
    pub(super) events: Arc<Mailbox<(usize, Event)>>,
    /// Tells that rank 0 has taken a piece of its input.
    pub(super) input_taken: mpsc::Sender<()>,
}

/// The thread that reads one link.
struct Reader {
    number: usize,
    host: String,
    inbox: BufReader<Inbox>,
    outbox: Outbox,
    is_ready: bool,
    setup: Arc<Setup>,
    printer: Printer,
    events: Arc<Mailbox<(usize, Event)>>,
    input_taken: mpsc::Sender<()>,
}

impl Dialer {
    /// The link ends when its outbox is closed, or with this thread.
    pub(super) fn open(&self, number: usize, host: &str) -> Result<Outbox> {
        let mut child = self.command(host)?.spawn().context("cannot run ssh")?;
        let outbox = Outbox::open(OwnedFd::from(child.stdin.take().expect("it is piped")).into())?;
        outbox.send(&*self.setup);
        let file = OwnedFd::from(child.stdout.take().expect("it is piped")).into();
        let last_words = self.relay_errors(host, child.stderr.take().expect("it is piped"))?;
        let reader = Reader {
            number,
            host: host.to_owned(),
            inbox: BufReader::new(Inbox { file, patience: self.start_timeout }),
            outbox: outbox.clone(),
            is_ready: false,
            setup: self.setup.clone(),
            printer: self.printer.clone(),
            events: self.events.clone(),
            input_taken: self.input_taken.clone(),
        };
        thread::Builder::new().spawn(move || reader.run(child, &last_words))?;
        Ok(outbox)
    }

    /// Nothing of the job is on this command line: the agent reads all that from its input.
    fn command(&self, host: &str) -> Result<Command> {
        let mut command;
        if host.eq_ignore_ascii_case("localhost") {
            command = Command::new(&self.agent[0]);
            command.args(&self.agent[1..]).env_remove("SSH_CONNECTION");
        } else {
            // The agent itself may need these, before it can read the others.
            let assign = |name| {
                Some(
                    [name, "="]
                        .concat()
                        .into_bytes()
                        .into_iter()
                        .chain(env::var_os(name)?.into_vec())
                        .collect(),
                )
            };
            let mut words: Vec<Vec<u8>> =
                ["LD_LIBRARY_PATH", "PYTHONPATH"].into_iter().filter_map(assign).collect();
            words.splice(..0, (!words.is_empty()).then(|| b"env".into()));
            words.extend(self.agent.iter().map(|word| word.as_bytes().into()));
            let for_shell = shlex::bytes::try_join(words.iter().map(Vec::as_slice))?;
            // It may use a shared connection. But if it were that connection's master, its end would cut other sessions.
            command = Command::new("ssh");
            command.args(["-T", "-oControlMaster=no", host]).arg(OsString::from_vec(for_shell));
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let Self { mask, descriptors, .. } = *self;
        let prepare = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            process::setrlimit(Resource::Nofile, descriptors)?;
            // It stays in the terminal's group, where it can ask for a passphrase. Ctrl-C is for the ranks, though.
            mask.install();
            signals::set_shielded(true);
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls; it takes no lock and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        Ok(command)
    }

    /// Prints what ssh and the host's shell have to say. Gives their last line, once there are no more.
    fn relay_errors(&self, host: &str, errors: ChildStderr) -> io::Result<mpsc::Receiver<String>> {
        let (host, printer, (sender, last_words)) = (host.to_owned(), self.printer.clone(), mpsc::channel());
        thread::Builder::new().spawn(move || {
            let (mut errors, mut last) = (BufReader::new(errors), String::new());
            while let Ok(Some(line)) = read_line(&mut errors.by_ref().take(MAX_TEXT_BYTES)) {
                last = quote(&printer, &host, &line).unwrap_or(last);
            }
            sender.send(last)
        })?;
        Ok(last_words)
    }
}

impl Reader {
    fn run(mut self, mut child: Child, last_words: &mpsc::Receiver<String>) {
        let outcome = self.greet().and_then(|()| self.relay());
        self.outbox.close();
        let last_words = last_words.recv_timeout(LAST_WORDS).unwrap_or_default();
        let _ = child.kill();
        let status = child.wait().ok().and_then(|status| status.code());
        if let Err(error) = outcome {
            let has_hung_up =
                error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::UnexpectedEof);
            let reason = match status {
                _ if !has_hung_up => error.to_string(),
                Some(126 | 127) => {
                    "it cannot run this command, which must be at the same path on every host".to_owned()
                }
                _ if last_words.is_empty() => "the connection has ended".to_owned(),
                _ => last_words,
            };
            if self.is_ready {
                self.printer.say(format_args!("lost {}, and the ranks on it: {reason}", self.host));
                self.printer.note_loss();
            }
            self.events.post((self.number, Event::Broken(reason)));
        }
        self.printer.leave();
    }

    fn greet(&mut self) -> Result<()> {
        let mut text = self.inbox.by_ref().take(MAX_TEXT_BYTES);
        loop {
            let Some(line) = read_line(&mut text)? else {
                ensure!(text.limit() > 0, "its login prints more than {MAX_TEXT_BYTES} bytes");
                return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
            };
            match line.strip_prefix(GREETING) {
                Some(VERSION) => return Ok(()),
                Some(theirs) => bail!("it has version {theirs} of Ringway, and this host {VERSION}"),
                None => _ = quote(&self.printer, &self.host, &line),
            }
        }
    }

    fn relay(&mut self) -> Result<()> {
        loop {
            match wire::receive(&mut self.inbox)? {
                Reply::Ready(welcome) => {
                    (self.is_ready, self.inbox.get_mut().patience) = (true, self.setup.patience);
                    self.events.post((self.number, Event::Ready(welcome)));
                }
                Reply::Failed(reason) => return Err(anyhow!(reason)),
                Reply::News(news) => self.events.post((self.number, Event::News(news))),
                Reply::Output(stream, bytes) => self.printer.write(stream, bytes, Some(self.outbox.clone())),
                Reply::InputTaken => _ = self.input_taken.send(()),
                Reply::Finished => return Ok(()),
            }
        }
    }
}

fn read_line(text: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut line = Vec::new();
    text.read_until(b'\n', &mut line)?;
    Ok((!line.is_empty()).then(|| printable(String::from_utf8_lossy(&line).trim_end())))
}

/// Prints a line of a host's own, and gives it back, unless it is empty.
fn quote(printer: &Printer, host: &str, line: &str) -> Option<String> {
    (!line.is_empty()).then(|| {
        printer.write(Stream::Error, format!("{host}: {line}\n").into(), None);
        line.to_owned()
    })
}
