//! Starts a collective from the named arguments of its Python method.

use std::cell::Cell;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringway::{Comm, ElementType, Op};

use crate::buffer::{Input, Output, WriteBack, copying};
use crate::channel::{Channel, whole_number};
use crate::element::{Scalar, element_type};
use crate::error::{Failure, invalid};
use crate::export::{Export, release_finished};
use crate::object::Comms;
use crate::operation::{Single, Yield};
use crate::request::{Request, WhenDropped};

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
    /// Set if the output is a copy.
    write_back: Cell<Option<WriteBack>>,
}

/// A call with a wrong argument raises at once. It still takes its place in the order of collectives, as it
/// does when the engine refuses it, so that this rank's next one is not taken for it.
pub(crate) fn start(channel: &Channel, name: &str, arguments: &Bound<'_, PyDict>) -> PyResult<Request> {
    let comm = channel.comm()?;
    let no_such_root = comm.size();
    let call =
        Call { channel, comm, name, arguments, counted: Cell::new(false), write_back: Cell::new(None) };
    call.start().inspect_err(|_| {
        if !call.counted.get() {
            drop(comm.ibroadcast(no_such_root, Vec::<u8>::new()));
        }
        call.write_back.take();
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
                self.post(data.len_bytes(), || comm.ibroadcast(root, data))
            }
            "reduce" => {
                let root = self.root()?;
                let (op, data) = (self.op("buffer")?, self.data(root == comm.rank())?);
                self.post(data.len_bytes(), || comm.ireduce(root, data, op))
            }
            "allreduce" => {
                let (op, data) = (self.op("buffer")?, self.data(true)?);
                self.post(data.len_bytes(), || comm.iallreduce(data, op))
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
                let op = self.op("input")?;
                self.exchange(|input, output| comm.ireduce_scatter(input, output, op))
            }
            "split" => {
                let request =
                    comm.isplit(whole_number("color", &self.get("color")?)?, self.get("key")?.extract()?);
                Ok(Request::new(Single::yielding(request, |split| {
                    let comm = split.into_comm().expect("a split that succeeds makes one");
                    Yield::Comm(Comms::new(comm).expect("the split ended in this process"))
                })))
            }
            other => Err(invalid(format!("no collective is called {other}"))),
        }
    }

    /// Only the root has an output and counts.
    fn gather(&self) -> PyResult<Request> {
        let (comm, root, uneven) = (self.comm, self.root()?, self.get("uneven")?.is_truthy()?);
        if root != comm.rank() {
            let (input, nothing) = (self.input("input", None)?, Vec::<u8>::new());
            return self.post(input.len_bytes(), || match uneven {
                true => comm.igatherv(root, input, nothing, &[]),
                false => comm.igather(root, input, nothing),
            });
        }
        let counts = self.counts("counts")?.unwrap_or_default();
        self.exchange(|input, output| match uneven {
            true => comm.igatherv(root, input, output, &counts),
            false => comm.igather(root, input, output),
        })
    }

    /// Only the root has an input and counts.
    fn scatter(&self) -> PyResult<Request> {
        let (comm, root, uneven) = (self.comm, self.root()?, self.get("uneven")?.is_truthy()?);
        if root != comm.rank() {
            let (nothing, output) = (Vec::<u8>::new(), self.output(self.writable("output")?)?);
            return self.post(output.len_bytes(), || match uneven {
                true => comm.iscatterv(root, nothing, &[], output),
                false => comm.iscatter(root, nothing, output),
            });
        }
        let counts = self.counts("counts")?.unwrap_or_default();
        self.exchange(|input, output| match uneven {
            true => comm.iscatterv(root, input, &counts, output),
            false => comm.iscatter(root, input, output),
        })
    }

    fn exchange<B: Send + 'static>(
        &self,
        start: impl FnOnce(Input, Output) -> ringway::Request<B> + Send,
    ) -> PyResult<Request> {
        let output = self.writable("output")?;
        let (input, output) = (self.input("input", Some(&output))?, self.output(output)?);
        self.post(input.len_bytes(), || start(input, output))
    }

    fn post<B: Send + 'static>(
        &self,
        len_bytes: usize,
        start: impl FnOnce() -> ringway::Request<B> + Send,
    ) -> PyResult<Request> {
        let request = copying(self.arguments.py(), len_bytes, start);
        self.counted.set(true);
        if let Some(error) = request.refusal() {
            return Err(Failure::from(error.clone()).into());
        }
        Ok(Request::filling(Single::new(request), self.write_back.take(), WhenDropped::CarryOn))
    }

    fn get(&self, name: &str) -> PyResult<Bound<'py, PyAny>> {
        self.arguments.as_any().get_item(name)
    }

    fn root(&self) -> PyResult<usize> {
        self.channel.member("root", &self.get("root")?)
    }

    fn input(&self, name: &str, output: Option<&Export>) -> PyResult<Input> {
        let (py, buffer) = (self.arguments.py(), Export::new(&self.get(name)?)?);
        let element = self.element(name, &buffer)?;
        let input = match output {
            Some(output) => Input::apart_from(py, buffer, output),
            None => Input::new(py, buffer),
        };
        Ok(input?.holding(element))
    }

    fn output(&self, buffer: Export) -> PyResult<Output> {
        let element = self.element("output", &buffer)?;
        Ok(self.keep_write_back(Output::new(buffer)?).holding(element))
    }

    /// The buffer of a collective that works in place. It may be read-only on a rank where it is not `written`.
    fn data(&self, written: bool) -> PyResult<Output> {
        if !written {
            return self.input("buffer", None).map(Output::unwritten);
        }
        let buffer = self.writable("buffer")?;
        let element = self.element("buffer", &buffer)?;
        Ok(self.keep_write_back(Output::in_place(self.arguments.py(), buffer)?).holding(element))
    }

    fn keep_write_back(&self, (output, write_back): (Output, Option<WriteBack>)) -> Output {
        self.write_back.set(write_back);
        output
    }

    fn writable(&self, name: &str) -> PyResult<Export> {
        Export::writable(&self.get(name)?)
    }

    fn element(&self, name: &str, buffer: &Export) -> PyResult<ElementType> {
        element_type(&self.get(name)?, buffer)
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

    /// The reduction, if it is defined on the elements of the argument called `name`.
    fn op(&self, name: &str) -> PyResult<Op> {
        let given = self.get("op")?;
        let text = given.extract::<&str>().unwrap_or_default();
        let Some(&(_, op)) = OPS.iter().find(|(name, _)| *name == text) else {
            let names = OPS.map(|(name, _)| name).join(", ");
            return Err(invalid(format!("{}: op = {}: expected one of {names}", self.name, given.repr()?)));
        };
        let buffer = Export::new(&self.get(name)?)?;
        let element = self.element(name, &buffer)?;
        // For plain numbers, the engine's own refusal says enough.
        if element.reduced_as(op).is_some() || !matches!(element, ElementType::Dtype(_)) {
            return Ok(op);
        }
        let refusal = match Scalar::of(&buffer).filter(|scalar| scalar.is_native()).map(|scalar| scalar.kind)
        {
            Some(b'c') if op != Op::Sum => "complex numbers can only be summed".to_owned(),
            Some(b'b') => "booleans cannot be summed: use \"or\", or integers to count".to_owned(),
            _ => format!(
                "elements of format {:?} cannot be reduced: they are {element}; use integers, float32 or \
                 float64 in this machine's byte order",
                String::from_utf8_lossy(buffer.format())
            ),
        };
        Err(invalid(format!("{}: {refusal}", self.name)))
    }
}
