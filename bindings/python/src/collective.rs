//! Starts a collective from the named arguments of its Python method.

use std::cell::Cell;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringway::{Comm, ElementType, Op};

use crate::buffer::{Export, Kind, Output, element_type, release_finished};
use crate::channel::{Channel, post, whole_number};
use crate::error::{Failure, invalid};
use crate::operation::{Single, Yield};
use crate::request::Request;

const OPS: [(&str, Op); 7] = [
    ("sum", Op::Sum),
    ("product", Op::Product),
    ("min", Op::Min),
    ("max", Op::Max),
    ("and", Op::BitAnd),
    ("or", Op::BitOr),
    ("xor", Op::BitXor),
];

struct Call<'a, 'py> {
    channel: &'a Channel,
    comm: &'a Comm,
    name: &'a str,
    arguments: &'a Bound<'py, PyDict>,
    /// Whether the engine has seen it.
    counted: Cell<bool>,
}

/// A call with a wrong argument raises at once. It still takes its place in the order of collectives, as it
/// does when the engine refuses it, so that this rank's next one is not taken for it.
pub(crate) fn start(channel: &Channel, name: &str, arguments: &Bound<'_, PyDict>) -> PyResult<Request> {
    let comm = channel.comm()?;
    let no_such_root = comm.size();
    let call = Call { channel, comm, name, arguments, counted: Cell::new(false) };
    call.start().inspect_err(|_| {
        if !call.counted.get() {
            drop(comm.ibroadcast(no_such_root, Vec::<u8>::new()));
        }
        release_finished(arguments.py());
    })
}

impl<'py> Call<'_, 'py> {
    fn start(&self) -> PyResult<Request> {
        let comm = self.comm;
        match self.name {
            "barrier" => Ok(Request::new(Single::new(comm.ibarrier()))),
            "broadcast" => {
                let root = self.root()?;
                let data = self.data(root != comm.rank())?;
                self.post(data.0.len_bytes(), || comm.ibroadcast(root, data))
            }
            "reduce" => {
                let root = self.root()?;
                let mut data = self.data(root == comm.rank())?;
                let op = self.op([&mut data.0])?;
                self.post(data.0.len_bytes(), || comm.ireduce(root, data, op))
            }
            "allreduce" => {
                let mut data = self.data(true)?;
                let op = self.op([&mut data.0])?;
                self.post(data.0.len_bytes(), || comm.iallreduce(data, op))
            }
            "gather" => self.gather(),
            "scatter" => self.scatter(),
            "allgather" => match self.counts("counts")? {
                Some(counts) => self.exchange(|input, output| comm.iallgatherv(input, output, &counts)),
                None => self.exchange(|input, output| comm.iallgather(input, output)),
            },
            "alltoall" => match (self.counts("input_counts")?, self.counts("output_counts")?) {
                (Some(sent), Some(received)) => {
                    self.exchange(|input, output| comm.ialltoallv(input, &sent, output, &received))
                }
                (None, None) => self.exchange(|input, output| comm.ialltoall(input, output)),
                _ => Err(invalid("alltoall: give both input_counts and output_counts, or neither")),
            },
            "reduce_scatter" => {
                let (mut input, mut output) = (self.input()?, self.output()?);
                let op = self.op([&mut input, &mut output.0])?;
                self.post(input.len_bytes(), || comm.ireduce_scatter(input, output, op))
            }
            "split" => {
                let request =
                    comm.isplit(whole_number("color", &self.get("color")?)?, self.get("key")?.extract()?);
                Ok(Request::new(Single::yielding(request, |split| {
                    Yield::Comm(split.into_comm().expect("a split that succeeds makes one"))
                })))
            }
            other => Err(invalid(format!("no collective is called {other}"))),
        }
    }

    /// Only the root has an output and counts.
    fn gather(&self) -> PyResult<Request> {
        let (comm, root, input, uneven) =
            (self.comm, self.root()?, self.input()?, self.get("uneven")?.is_truthy()?);
        if root != comm.rank() {
            let nothing = Vec::<u8>::new();
            return self.post(input.len_bytes(), || match uneven {
                true => comm.igatherv(root, input, nothing, &[]),
                false => comm.igather(root, input, nothing),
            });
        }
        let (output, counts) = (self.output()?, self.counts("counts")?.unwrap_or_default());
        self.post(input.len_bytes(), || match uneven {
            true => comm.igatherv(root, input, output, &counts),
            false => comm.igather(root, input, output),
        })
    }

    /// Only the root has an input and counts.
    fn scatter(&self) -> PyResult<Request> {
        let (comm, root, output, uneven) =
            (self.comm, self.root()?, self.output()?, self.get("uneven")?.is_truthy()?);
        if root != comm.rank() {
            let nothing = Vec::<u8>::new();
            return self.post(output.0.len_bytes(), || match uneven {
                true => comm.iscatterv(root, nothing, &[], output),
                false => comm.iscatter(root, nothing, output),
            });
        }
        let (input, counts) = (self.input()?, self.counts("counts")?.unwrap_or_default());
        self.post(input.len_bytes(), || match uneven {
            true => comm.iscatterv(root, input, &counts, output),
            false => comm.iscatter(root, input, output),
        })
    }

    fn exchange<B: Send + 'static>(
        &self,
        start: impl FnOnce(Export, Output) -> ringway::Request<B> + Send,
    ) -> PyResult<Request> {
        let (input, output) = (self.input()?, self.output()?);
        self.post(input.len_bytes(), || start(input, output))
    }

    fn post<B: Send + 'static>(
        &self,
        len_bytes: usize,
        start: impl FnOnce() -> ringway::Request<B> + Send,
    ) -> PyResult<Request> {
        let request = post(self.arguments.py(), len_bytes, start);
        self.counted.set(true);
        if let Some(error) = request.refusal() {
            return Err(Failure::from(error.clone()).into());
        }
        Ok(Request::new(Single::new(request)))
    }

    fn get(&self, name: &str) -> PyResult<Bound<'py, PyAny>> {
        self.arguments.as_any().get_item(name)
    }

    fn root(&self) -> PyResult<usize> {
        self.channel.member("root", &self.get("root")?)
    }

    fn input(&self) -> PyResult<Export> {
        Export::new(&self.get("input")?)
    }

    fn output(&self) -> PyResult<Output> {
        Output::new(&self.get("output")?)
    }

    /// The buffer of a collective that works in place. It may be read-only on a rank where it is not `written`.
    fn data(&self, written: bool) -> PyResult<Output> {
        let buffer = self.get("buffer")?;
        if written { Output::new(&buffer) } else { Export::new(&buffer).map(Output) }
    }

    fn counts(&self, name: &str) -> PyResult<Option<Vec<usize>>> {
        let counts = self.get(name)?;
        if counts.is_none() {
            return Ok(None);
        }
        let count = |count: PyResult<Bound<'py, PyAny>>| {
            Ok(usize::try_from(whole_number(&format!("an entry of {name}"), &count?)?)?)
        };
        // One too many is enough for the engine to refuse them.
        counts.try_iter()?.take(self.comm.size() + 1).map(count).collect::<PyResult<_>>().map(Some)
    }

    /// The reduction, with the buffers' elements recast as the numbers that it works on.
    fn op<const N: usize>(&self, buffers: [&mut Export; N]) -> PyResult<Op> {
        let given = self.get("op")?;
        let text = given.extract::<&str>().unwrap_or_default();
        let Some(&(_, op)) = OPS.iter().find(|(name, _)| *name == text) else {
            let names = OPS.map(|(name, _)| name).join(", ");
            return Err(invalid(format!("{}: op = {}: expected one of {names}", self.name, given.repr()?)));
        };
        for buffer in buffers {
            let refusal = match (buffer.kind(), op) {
                (Kind::Complex, Op::Sum) => {
                    buffer.element = element_type(Kind::Float, buffer.item_bytes() / 2);
                    continue;
                }
                (Kind::Complex, _) => "complex numbers can only be summed".to_owned(),
                (Kind::Bool, Op::Sum) => {
                    "booleans cannot be summed: use \"or\", or integers to count".to_owned()
                }
                _ if matches!(buffer.element, ElementType::Other(_)) => format!(
                    "elements of format {:?} cannot be reduced: use integers, float32 or float64 in this \
                     machine's byte order",
                    String::from_utf8_lossy(buffer.format())
                ),
                _ => continue,
            };
            return Err(invalid(format!("{}: {refusal}", self.name)));
        }
        Ok(op)
    }
}
