//! The memory that a task's steps work on: the caller's two buffers, and scratch memory of its own.

use std::collections::TryReserveError;

use ringway_protocol::collective::{Buffer, Span};
use ringway_transport::Region;

/// Scratch memory is aligned as this is, which is enough for any C type and any vector register.
#[repr(align(64))]
struct CacheLine {
    _bytes: [u8; 64],
}

pub(super) struct Memory {
    input: Region,
    output: Region,
    scratch: Region,
    /// Owns `scratch`, as spare capacity: zeroing it would cost a pass over memory for nothing.
    _allocation: Vec<CacheLine>,
}

/// If two buffers overlap, how many bytes after the output the input begins.
pub(crate) fn input_offset([input, output]: [Region; 2]) -> Option<isize> {
    let [(input, input_end), (output, output_end)] =
        [input, output].map(|memory| (memory.address().addr(), end(memory)));
    (input.max(output) < input_end.min(output_end)).then(|| input.wrapping_sub(output) as isize)
}

fn end(memory: Region) -> usize {
    memory.address().addr() + memory.len()
}

impl Memory {
    pub(super) fn new(scratch_bytes: usize) -> Result<Memory, TryReserveError> {
        let mut allocation = Vec::<CacheLine>::new();
        allocation.try_reserve_exact(scratch_bytes.div_ceil(size_of::<CacheLine>()))?;
        let scratch = Region::new(allocation.as_mut_ptr().cast(), scratch_bytes);
        Ok(Memory { input: Region::EMPTY, output: Region::EMPTY, scratch, _allocation: allocation })
    }

    /// Sets the caller's buffers. A schedule treats two that overlap as one output, so that it sees every conflict
    /// between its steps.
    pub(super) fn bind(&mut self, buffers @ [input, output]: [Region; 2]) {
        (self.input, self.output) = match input_offset(buffers) {
            None => (input, output),
            Some(offset) => {
                let is_input_first = offset < 0 || offset == 0 && input.len() > output.len();
                let start = if is_input_first { input.address() } else { output.address() };
                (Region::EMPTY, Region::new(start, end(input).max(end(output)) - start.addr()))
            }
        };
    }

    #[inline(always)]
    pub(super) fn at(&self, span: Span) -> Region {
        let whole = match span.buffer {
            Buffer::Input => self.input,
            Buffer::Output => self.output,
            Buffer::Scratch => self.scratch,
        };
        whole.after(span.start).first(span.len)
    }

    pub(super) fn longest_buffer(&self) -> Region {
        std::cmp::max_by_key(self.input, self.output, |memory| memory.len())
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.scratch.len()
    }
}
