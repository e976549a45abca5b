//! What a program can ask about the library and its host, the clock, and memory.

use std::sync::{Mutex, OnceLock};

use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

use crate::abi::{self, INFO_NULL, MAX_LIBRARY_VERSION_STRING, MAX_PROCESSOR_NAME};
use crate::arguments::{Address, ListOut, Out, TextOut, Unused, length};
use crate::errors::Result;
use crate::handles::{Handle, Object, Ref};
use crate::info::Info;
use crate::lock;

/// A cache line, which suits any vector too.
const ALIGNMENT_BYTES: usize = 64;

/// What a Fortran binding has said of its compiler: its sizes, and its true and false for each size of a logical.
static FORTRAN_INFO: OnceLock<Info> = OnceLock::new();
static FORTRAN_BOOLEANS: Mutex<Vec<[Vec<u8>; 2]>> = Mutex::new(Vec::new());

pub(crate) fn get_version(version: Out<i32>, subversion: Out<i32>) -> Result<()> {
    version.set(abi::VERSION);
    subversion.set(abi::SUBVERSION);
    Ok(())
}

pub(crate) fn get_library_version(version: TextOut, len: Out<i32>) -> Result<()> {
    let text = format!("Ringway {}, with {}", env!("CARGO_PKG_VERSION"), abi::NAME);
    version.write(text.as_bytes(), MAX_LIBRARY_VERSION_STRING).map(|written| len.set(written))
}

pub(crate) fn get_processor_name(name: TextOut, len: Out<i32>) -> Result<()> {
    name.write(rustix::system::uname().nodename().to_bytes(), MAX_PROCESSOR_NAME)
        .map(|written| len.set(written))
}

/// The library splits communicators by no hardware but the host.
pub(crate) fn get_hw_resource_info(out: Out<Handle>) -> Result<()> {
    Info::default().publish(out)
}

pub(crate) fn abi_get_version(major: Out<i32>, minor: Out<i32>) -> Result<()> {
    [major, minor].into_iter().zip(abi::STANDARD_VERSION).for_each(|(out, number)| out.set(number));
    Ok(())
}

pub(crate) fn abi_get_info(out: Out<Handle>) -> Result<()> {
    Info::of(["mpi_aint_size", "mpi_count_size", "mpi_offset_size"].map(|key| (key, "8"))).publish(out)
}

pub(crate) fn abi_get_fortran_info(out: Out<Handle>) -> Result<()> {
    out.set(INFO_NULL);
    FORTRAN_INFO.get().map_or(Ok(()), |info| info.clone().publish(out))
}

pub(crate) fn abi_set_fortran_info(info: Ref<Info>) -> Result<()> {
    for (kind, bytes) in [("logical", b"4"), ("integer", b"4"), ("real", b"4"), ("double_precision", b"8")] {
        let is_usual = info.value(&format!("mpi_{kind}_size")).is_none_or(|given| given == bytes);
        ensure!(is_usual, ERR_ABI, "Fortran's {kind} must have {} bytes", bytes.escape_ascii());
    }
    FORTRAN_INFO.set(Info::clone(&info)).map_err(|_| error!(ERR_ABI, "it has been set before"))
}

pub(crate) fn abi_get_fortran_booleans(
    size: i32,
    yes: ListOut<u8>,
    no: ListOut<u8>,
    is_set: Out<i32>,
) -> Result<()> {
    let (size, known) = (length(size)?, lock(&FORTRAN_BOOLEANS));
    let found = known.iter().find(|values| values[0].len() == size);
    is_set.set(found.is_some().into());
    found.map_or(Ok(()), |values| yes.fill(&values[0]).and(no.fill(&values[1])))
}

pub(crate) fn abi_set_fortran_booleans(size: i32, yes: ListOut<u8>, no: ListOut<u8>) -> Result<()> {
    let (size, mut known) = (length(size)?, lock(&FORTRAN_BOOLEANS));
    ensure!(known.iter().all(|values| values[0].len() != size), ERR_ABI, "they have been set before");
    let values = [yes.first(size)?, no.first(size)?]
        .map(|bytes| bytes.iter().map(|byte| byte.get()).collect::<Vec<_>>());
    // Those are what the logical operations give.
    let is_number =
        |bytes: &[u8], number| bytes.first() == Some(&number) && bytes[1..].iter().all(|&byte| byte == 0);
    ensure!(is_number(&values[0], 1) && is_number(&values[1], 0), ERR_ABI, "true must be 1, and false 0");
    known.push(values);
    Ok(())
}

pub(crate) fn wtime() -> f64 {
    seconds(clock_gettime(ClockId::Monotonic))
}

pub(crate) fn wtick() -> f64 {
    seconds(clock_getres(ClockId::Monotonic))
}

/// It is there for profilers to take its place.
pub(crate) fn pcontrol(_: Unused) -> Result<()> {
    Ok(())
}

pub(crate) fn alloc_mem(size_bytes: i64, hints: Option<Ref<Info>>, out: Out<Address>) -> Result<()> {
    ensure!(size_bytes >= 0, ERR_ARG, "a size of {size_bytes} is negative");
    let wanted = hints
        .and_then(|hints| String::from_utf8(hints.value("mpi_minimum_memory_alignment")?).ok()?.parse().ok());
    let alignment = wanted.filter(|bytes: &usize| bytes.is_power_of_two()).unwrap_or(0).max(ALIGNMENT_BYTES);
    let mut memory = std::ptr::null_mut();
    // SAFETY: the alignment is a power of two and a multiple of a pointer's size, and `memory` takes the result.
    let status = unsafe { libc::posix_memalign(&mut memory, alignment, size_bytes as usize) };
    ensure!(status == 0, ERR_NO_MEM, "cannot allocate {size_bytes} bytes");
    out.set(Address::of(memory));
    Ok(())
}

pub(crate) fn free_mem(memory: Address) -> Result<()> {
    // SAFETY: the application vouches that `MPI_Alloc_mem` has given it.
    unsafe { libc::free(memory.pointer()) };
    Ok(())
}

pub(crate) fn get_address(location: Address, address: Out<i64>) -> Result<()> {
    address.set(location.bits() as i64);
    Ok(())
}

pub(crate) fn aint_add(base: i64, displacement: i64) -> i64 {
    base.wrapping_add(displacement)
}

pub(crate) fn aint_diff(first: i64, second: i64) -> i64 {
    first.wrapping_sub(second)
}

#[cfg(mpich)]
pub(crate) fn has_gpu_support() -> i32 {
    0
}

#[cfg(mpich)]
pub(crate) fn mpix_gpu_query_support(_: Unused, is_supported: Out<i32>) -> Result<()> {
    is_supported.set(has_gpu_support());
    Ok(())
}

fn seconds(time: Timespec) -> f64 {
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}
