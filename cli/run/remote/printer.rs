//! The one queue through which the hosts' output and the supervisor's messages reach our own files.

use std::fmt;
use std::fs::File;
use std::io;
use std::sync::mpsc;

use super::wire::{Order, Outbox};
use crate::run::output::{Copying, Stream, Streams};
use crate::run::pipes::Sink;

#[derive(Clone)]
pub(super) struct Printer(mpsc::Sender<Task>);

enum Task {
    /// With the agent that gets credit for it.
    Write(Stream, Vec<u8>, Option<Outbox>),
    NoteLoss,
    Leave,
}

impl Printer {
    /// The thread ends when so many `writers` have left.
    pub(super) fn start(mut writers: usize, results: Option<File>) -> io::Result<(Self, Copying)> {
        let (sender, tasks) = mpsc::channel();
        let copy = move |streams: &mut Streams| {
            while writers > 0 {
                match tasks.recv() {
                    Ok(Task::Write(stream, bytes, agent)) => {
                        let credit = Order::Credit(bytes.len());
                        streams.write(stream, bytes);
                        let close = (!streams.is_open(stream)).then_some(Order::Close(stream));
                        agent.inspect(|agent| {
                            close.iter().chain([&credit]).for_each(|order| agent.send(order))
                        });
                    }
                    Ok(Task::NoteLoss) => streams.note_loss(),
                    Ok(Task::Leave) | Err(_) => writers -= 1,
                }
            }
        };
        Ok((Self(sender), Copying::start(results, copy)?))
    }

    pub(super) fn write(&self, stream: Stream, bytes: Vec<u8>, agent: Option<Outbox>) {
        let _ = self.0.send(Task::Write(stream, bytes, agent));
    }

    pub(super) fn say(&self, message: fmt::Arguments) {
        self.write(
            Stream::Error,
            format!("ringway: {}\n", crate::text::printable(&message.to_string())).into(),
            None,
        );
    }

    /// Some output will never come.
    pub(super) fn note_loss(&self) {
        let _ = self.0.send(Task::NoteLoss);
    }

    pub(super) fn leave(&self) {
        let _ = self.0.send(Task::Leave);
    }
}
