//! Info objects: keys with values, in the order in which they were first set.

use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, LazyLock, Mutex};
use std::{env, ffi::OsString};

use crate::abi::*;
use crate::arguments::{FromC, Out, Text, TextOut, Unused, length};
use crate::errors::Result;
use crate::handles::{Handle, Kind, Object, Ref, Table};
use crate::job::Job;
use crate::lock;

/// The ABIs differ in whether `MPI_MAX_INFO_KEY` counts the terminator.
const LONGEST_KEY_BYTES: usize = 255;

#[derive(Default)]
pub(crate) struct Info(Mutex<Vec<(Vec<u8>, Vec<u8>)>>);

impl Object for Info {
    const KIND: Kind = Kind::Info;
    const NULL: Handle = INFO_NULL;
    const NOUN: (&str, i32) = ("info object", ERR_INFO);

    fn table() -> &'static Table<Info> {
        static TABLE: Table<Info> = Table::new();
        &TABLE
    }

    fn predefined(handle: Handle) -> Result<Option<&'static Arc<Info>>> {
        static ENVIRONMENT: LazyLock<Arc<Info>> = LazyLock::new(|| Arc::new(Info::environment()));
        Ok((handle == INFO_ENV).then(|| &*ENVIRONMENT))
    }
}

impl Info {
    pub(crate) fn of<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Info {
        Info(Mutex::new(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()))
    }

    pub(crate) fn value(&self, key: &str) -> Option<Vec<u8>> {
        self.find(key.as_bytes())
    }

    pub(crate) fn set(&self, key: &[u8], value: &[u8]) {
        let mut pairs = lock(&self.0);
        match pairs.iter_mut().find(|(own, _)| own == key) {
            Some((_, own)) => *own = value.to_vec(),
            None => pairs.push((key.to_vec(), value.to_vec())),
        }
    }

    fn find(&self, key: &[u8]) -> Option<Vec<u8>> {
        lock(&self.0).iter().find(|(own, _)| own == key).map(|(_, value)| value.clone())
    }

    fn environment() -> Info {
        let (info, system, mut words) = (Info::default(), rustix::system::uname(), env::args_os());
        let set = |key: &str, value: &[u8]| {
            (1..MAX_INFO_VAL as usize).contains(&value.len()).then(|| info.set(key.as_bytes(), value));
        };
        set("command", words.next().unwrap_or_default().as_bytes());
        set("argv", words.collect::<Vec<OsString>>().join(" ".as_ref()).as_bytes());
        set("host", system.nodename().to_bytes());
        set("arch", system.machine().to_bytes());
        set("wdir", env::current_dir().unwrap_or_default().as_os_str().as_bytes());
        set("mpi_memory_alloc_kinds", b"mpi,system");
        if let Ok(job) = Job::get() {
            set("maxprocs", job.root().size().to_string().as_bytes());
            set(
                "thread_level",
                match job.thread_level() {
                    THREAD_SINGLE => b"MPI_THREAD_SINGLE",
                    THREAD_FUNNELED => b"MPI_THREAD_FUNNELED",
                    THREAD_SERIALIZED => b"MPI_THREAD_SERIALIZED",
                    _ => b"MPI_THREAD_MULTIPLE",
                },
            );
        }
        info
    }
}

impl Clone for Info {
    fn clone(&self) -> Info {
        Info(Mutex::new(lock(&self.0).clone()))
    }
}

/// Hints, which may be `MPI_INFO_NULL`.
impl FromC<Handle> for Option<Ref<Info>> {
    unsafe fn from_c(handle: Handle) -> Result<Self> {
        (handle != INFO_NULL).then(|| Info::get(handle)).transpose()
    }
}

pub(crate) fn info_create(out: Out<Handle>) -> Result<()> {
    Info::default().publish(out)
}

pub(crate) fn info_create_env(_: Unused, _: Unused, out: Out<Handle>) -> Result<()> {
    Info::environment().publish(out)
}

pub(crate) fn info_dup(info: Ref<Info>, out: Out<Handle>) -> Result<()> {
    Info::clone(&info).publish(out)
}

pub(crate) fn info_free(info: Out<Handle>) -> Result<()> {
    Info::free(info)
}

pub(crate) fn info_set(info: Ref<Info>, key: Text, value: Text) -> Result<()> {
    let is_short = value.count_bytes() <= MAX_INFO_VAL as usize;
    ensure!(is_short, ERR_INFO_VALUE, "a value may have {MAX_INFO_VAL} bytes at most");
    checked(key).map(|key| info.set(key, value.to_bytes()))
}

pub(crate) fn info_delete(info: Ref<Info>, key: Text) -> Result<()> {
    let (bytes, mut pairs) = (checked(key)?, lock(&info.0));
    let place = pairs.iter().position(|(own, _)| own == bytes);
    place
        .map(|place| drop(pairs.remove(place)))
        .ok_or_else(|| error!(ERR_INFO_NOKEY, "it has no key {key:?}"))
}

pub(crate) fn info_get(
    info: Ref<Info>,
    key: Text,
    most_bytes: i32,
    out: TextOut,
    flag: Out<i32>,
) -> Result<()> {
    length(most_bytes)?;
    look_up(&info, key, flag, |value| out.write(value, most_bytes.saturating_add(1)).map(drop))
}

pub(crate) fn info_get_string(
    info: Ref<Info>,
    key: Text,
    room: Out<i32>,
    out: TextOut,
    flag: Out<i32>,
) -> Result<()> {
    look_up(&info, key, flag, |value| out.write(value, room.get()).map(|_| room.set(value.len() as i32 + 1)))
}

pub(crate) fn info_get_valuelen(info: Ref<Info>, key: Text, len: Out<i32>, flag: Out<i32>) -> Result<()> {
    look_up(&info, key, flag, |value| {
        len.set(value.len() as i32);
        Ok(())
    })
}

pub(crate) fn info_get_nkeys(info: Ref<Info>, count: Out<i32>) -> Result<()> {
    count.set(lock(&info.0).len() as i32);
    Ok(())
}

pub(crate) fn info_get_nthkey(info: Ref<Info>, number: i32, out: TextOut) -> Result<()> {
    let pairs = lock(&info.0);
    let pair = pairs.get(length(number)?).ok_or_else(|| error!(ERR_ARG, "it has no key number {number}"))?;
    out.write(&pair.0, LONGEST_KEY_BYTES as i32 + 1).map(drop)
}

fn look_up(info: &Info, key: Text, flag: Out<i32>, found: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
    let value = info.find(checked(key)?);
    flag.set(value.is_some().into());
    value.map_or(Ok(()), |value| found(&value))
}

fn checked(key: Text) -> Result<&'static [u8]> {
    let fits = (1..=LONGEST_KEY_BYTES).contains(&key.count_bytes());
    ensure!(fits, ERR_INFO_KEY, "a key must have from 1 to {LONGEST_KEY_BYTES} bytes");
    Ok(key.to_bytes())
}
