//! Starts a collective from the named arguments of its Python method.

use std::cell::Cell;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringway::raw::{Comm, Pattern};
use ringway::{ElementType, Op};

use crate::buffer::{Input, Output, WriteBack, copying};
use crate::channel::{Channel, whole_number};
use crate::element::{Scalar, element_type};
use crate::error::{exception, invalid};
use crate::export::{Export, release_finished};
use crate::mean::Mean;
use crate::operation::{Kind, Operation};
use crate::posted::Posted;
use crate::request::Request;

const OPS: [(&str, Op); 8] = [
    ("sum", Op::Sum),
    ("avg", Op::Sum),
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
    /// Whether the engine has given it a place in the order of collectives.
    counted: Cell<bool>,
    /// Set if the operation is "avg".
    mean: Cell<Option<Mean>>,
    /// Set if the output is a copy, or a mean.
    write_back: Cell<Option<WriteBack>>,
}

/// A call with a wrong argument raises at once. It still takes its place in the order of collectives, as it
/// does when the engine refuses it, so that this rank's next one is not taken for it.
pub(crate) fn start(channel: &Channel, name: &str, arguments: &Bound<'_, PyDict>) -> PyResult<Request> {
    let comm = channel.comm()?;
    let call = Call {
        channel,
        comm,
        name,
        arguments,
        counted: Cell::new(false),
        mean: Cell::new(None),
        write_back: Cell::new(None),
    };
    call.start().inspect_err(|_| {
        if !call.counted.get() {
            comm.refuse_collective();
        }
        call.write_back.take();
        release_finished(arguments.py());
    })
}

impl<'py> Call<'_, 'py> {
    fn start(&self) -> PyResult<Request> {
        let own_rank = self.comm.rank();
        match self.name {
            "barrier" => self.post(Pattern::Barrier, None, None),
            "broadcast" => {
                let root = self.root()?;
                self.in_place(Pattern::Broadcast { root }, root != own_rank)
            }
            "reduce" => {
                let root = self.root()?;
                self.in_place(Pattern::Reduce { root, op: self.op("buffer")? }, root == own_rank)
            }
            "allreduce" => self.in_place(Pattern::Allreduce { op: self.op("buffer")? }, true),
            "gather" | "scatter" => self.rooted(),
            "allgather" => match self.counts("counts")? {
                Some(counts) => self.exchange(Pattern::Allgatherv { counts: &counts }),
                None => self.exchange(Pattern::Allgather),
            },
            "alltoall" => match (&self.counts("input_counts")?, &self.counts("output_counts")?) {
                (Some(input_counts), Some(output_counts)) => {
                    self.exchange(Pattern::Alltoallv { input_counts, output_counts })
                }
                (None, None) => self.exchange(Pattern::Alltoall),
                _ => Err(invalid("alltoall: give both input_counts and output_counts, or neither")),
            },
            "reduce_scatter" => self.exchange(Pattern::ReduceScatter { op: self.op("input")? }),
            "split" => {
                let (color, key) = (whole_number("color", &self.get("color")?)?, self.get("key")?.extract()?);
                self.counted.set(true);
                Ok(Operation::new(Posted::split(self.comm, color, key).map_err(exception)?, Kind::Split)
                    .into())
            }
            other => Err(invalid(format!("no collective is called {other}"))),
        }
    }

    /// A gather or a scatter. Only the root has counts, and both buffers.
    fn rooted(&self) -> PyResult<Request> {
        let (root, is_gather) = (self.root()?, self.name == "gather");
        let is_root = root == self.comm.rank();
        let counts = &if is_root { self.counts("counts")? } else { None }.unwrap_or_default();
        let pattern = match (is_gather, self.get("uneven")?.is_truthy()?) {
            (true, false) => Pattern::Gather { root },
            (true, true) => Pattern::Gatherv { root, counts },
            (false, false) => Pattern::Scatter { root },
            (false, true) => Pattern::Scatterv { root, counts },
        };
        if is_root {
            self.exchange(pattern)
        } else if is_gather {
            self.post(pattern, Some(self.input("input", None)?), None)
        } else {
            self.post(pattern, None, Some(self.output(self.writable("output")?)?))
        }
    }

    /// A collective with one buffer, which may be read-only on a rank where it is not written.
    fn in_place(&self, pattern: Pattern<'_>, is_written: bool) -> PyResult<Request> {
        let output = if is_written {
            let buffer = self.writable("buffer")?;
            let element = self.element("buffer", &buffer)?;
            self.keep_write_back(Output::in_place(self.arguments.py(), buffer)?).holding(element)
        } else {
            Output::unwritten(self.input("buffer", None)?)
        };
        self.post(pattern, None, Some(output))
    }

    /// A collective with an input and an output.
    fn exchange(&self, pattern: Pattern<'_>) -> PyResult<Request> {
        let output = self.writable("output")?;
        self.post(pattern, Some(self.input("input", Some(&output))?), Some(self.output(output)?))
    }

    fn post(&self, pattern: Pattern<'_>, input: Option<Input>, output: Option<Output>) -> PyResult<Request> {
        let (comm, write_back) = (self.comm, self.write_back.take());
        let len_bytes = input.as_ref().or(output.as_ref().map(Output::as_input)).map_or(0, Input::len_bytes);
        self.counted.set(true);
        let operation = copying(self.arguments.py(), len_bytes, || {
            Operation::filling(comm, write_back, || {
                Ok(Operation::new(Posted::collective(comm, pattern, input, output)?, Kind::Plain))
            })
        });
        operation.map(Request::from).map_err(exception)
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

    fn keep_write_back(&self, plain: (Output, Option<WriteBack>)) -> Output {
        let (output, write_back) = match self.mean.get() {
            Some(mean) => WriteBack::averaging(plain, mean),
            None => plain,
        };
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
        if text == "avg" {
            let refusal =
                || invalid(format!("{}: \"avg\" needs floats, but the elements are {element}", self.name));
            self.mean.set(Some(Mean::new(element, self.comm.size()).ok_or_else(refusal)?));
        }
        // For plain numbers, the engine's own refusal says enough.
        if element.reduced_as(op).is_some() || !matches!(element, ElementType::Dtype(_)) {
            return Ok(op);
        }
        let refusal = match Scalar::of(&buffer).filter(|scalar| scalar.is_native()).map(|scalar| scalar.kind)
        {
            Some(b'c') if op != Op::Sum => "complex numbers can only be summed".to_owned(),
            Some(b'b') => "booleans cannot be summed: use \"or\", or integers to count".to_owned(),
            _ => format!(
                "elements of format {:?} cannot be reduced: they are {element}; use integers, or floats of \
                 up to 64 bits, in this machine's byte order",
                String::from_utf8_lossy(buffer.format())
            ),
        };
        Err(invalid(format!("{}: {refusal}", self.name)))
    }
}
