//! Error codes, their classes and their texts.
//!
//! A code of the library's has its class in the low bits. The rest number one of the latest messages, which is how
//! `MPI_Error_string` can name the cause. The application's own classes and codes lie above `MPI_ERR_LASTCODE`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

use super::{Error, Result};
use crate::abi::{self, ERR_LASTCODE, MAX_ERROR_STRING};
use crate::arguments::{Out, Text, TextOut};
use crate::lock;

const CLASS_BITS: u32 = 7;

/// The codes of messages begin above those of the tool interface, and end at the standard ABI's `MPI_ERR_LASTCODE`.
const MESSAGE_NUMBERS: std::ops::Range<i32> = 8..127;

macro_rules! classes {
    ($($class:ident $text:literal,)*) => {
        /// Each with its name and its meaning.
        const CLASSES: &[(i32, &str, &str)] = &[$((abi::$class, concat!("MPI_", stringify!($class)), $text),)*];
    };
}

classes! {
    SUCCESS "no error",
    ERR_ABI "the ABI does not allow it",
    ERR_ACCESS "access is denied",
    ERR_AMODE "the access mode is wrong",
    ERR_ARG "an argument is wrong",
    ERR_ASSERT "an assertion is wrong",
    ERR_BAD_FILE "a file's name is wrong",
    ERR_BASE "a base address is wrong",
    ERR_BUFFER "a buffer is wrong",
    ERR_COMM "a communicator is wrong",
    ERR_CONVERSION "a value cannot be converted",
    ERR_COUNT "a count is wrong",
    ERR_DIMS "a dimension is wrong",
    ERR_DISP "a displacement is wrong",
    ERR_DUP_DATAREP "the data representation exists already",
    ERR_ERRHANDLER "an error handler is wrong",
    ERR_FILE "a file's handle is wrong",
    ERR_FILE_EXISTS "the file exists",
    ERR_FILE_IN_USE "the file is in use",
    ERR_GROUP "a group is wrong",
    ERR_INFO "an info object is wrong",
    ERR_INFO_KEY "an info key is wrong",
    ERR_INFO_NOKEY "there is no such info key",
    ERR_INFO_VALUE "an info value is wrong",
    ERR_INTERN "the library has a fault",
    ERR_IN_STATUS "the statuses have the errors",
    ERR_IO "input or output has failed",
    ERR_KEYVAL "an attribute's key is wrong",
    ERR_LOCKTYPE "a lock's type is wrong",
    ERR_NAME "there is no such service",
    ERR_NOT_SAME "the ranks' arguments differ",
    ERR_NO_MEM "memory has run out",
    ERR_NO_SPACE "the disk is full",
    ERR_NO_SUCH_FILE "there is no such file",
    ERR_OP "an operation is wrong",
    ERR_OTHER "the call has failed",
    ERR_PENDING "the request is still pending",
    ERR_PORT "a port's name is wrong",
    ERR_PROC_ABORTED "another rank has died",
    ERR_QUOTA "the quota is used up",
    ERR_RANK "a rank is wrong",
    ERR_READ_ONLY "the file is read-only",
    ERR_REQUEST "a request is wrong",
    ERR_RMA_ATTACH "the memory cannot be attached",
    ERR_RMA_CONFLICT "accesses to a window conflict",
    ERR_RMA_FLAVOR "the window has the wrong flavour",
    ERR_RMA_RANGE "the memory is outside the window",
    ERR_RMA_SHARED "the memory cannot be shared",
    ERR_RMA_SYNC "accesses to a window are not synchronised",
    ERR_ROOT "a root is wrong",
    ERR_SERVICE "a service's name is wrong",
    ERR_SESSION "a session is wrong",
    ERR_SIZE "a size is wrong",
    ERR_SPAWN "processes cannot be started",
    ERR_TAG "a tag is wrong",
    ERR_TOPOLOGY "a topology is wrong",
    ERR_TRUNCATE "a message is too long for its buffer",
    ERR_TYPE "a datatype is wrong",
    ERR_UNKNOWN "the cause is not known",
    ERR_UNSUPPORTED_DATAREP "the data representation is not supported",
    ERR_UNSUPPORTED_OPERATION "the call is not supported",
    ERR_VALUE_TOO_LARGE "a value is too large for its type",
    ERR_WIN "a window is wrong",
}

/// The attribute `MPI_LASTUSEDCODE`.
pub(crate) static LAST_USED: AtomicI32 = AtomicI32::new(ERR_LASTCODE);

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { messages: BTreeMap::new(), last_number: 0, added: BTreeMap::new() });

struct Registry {
    /// By number, each with its class.
    messages: BTreeMap<i32, (i32, String)>,
    last_number: i32,
    /// The application's codes, each with its class and its text.
    added: BTreeMap<i32, (i32, Vec<u8>)>,
}

impl Error {
    /// Its code, whose text names this call.
    pub(crate) fn to_code(&self, call: &str) -> i32 {
        let Some(message) = &self.0.message else { return self.0.code };
        let mut registry = lock(&REGISTRY);
        let next = Some(registry.last_number + 1).filter(|next| MESSAGE_NUMBERS.contains(next));
        let number = next.unwrap_or(MESSAGE_NUMBERS.start);
        registry.last_number = number;
        registry.messages.insert(number, (self.0.code, format!("{call}: {message}")));
        number << CLASS_BITS | self.0.code
    }
}

impl Registry {
    fn class_of(&self, code: i32) -> Option<i32> {
        match code {
            ERR_LASTCODE => Some(code),
            0..ERR_LASTCODE if code >> CLASS_BITS == 0 || MESSAGE_NUMBERS.contains(&(code >> CLASS_BITS)) => {
                Some(code % (1 << CLASS_BITS)).filter(|&class| CLASSES.iter().any(|known| known.0 == class))
            }
            _ => self.added.get(&code).map(|&(class, _)| class),
        }
    }

    fn text_of(&self, code: i32) -> Option<Vec<u8>> {
        if let Some((_, text)) = self.added.get(&code) {
            return Some(text.clone());
        }
        let class = self.class_of(code)?;
        let known = CLASSES.iter().find(|known| known.0 == class);
        let (_, name, meaning) = known.unwrap_or(&(0, "MPI_ERR_LASTCODE", "the last predefined code"));
        let message = self.messages.get(&(code >> CLASS_BITS)).filter(|(own, _)| *own == class);
        Some(format!("{} ({name})", message.map_or(*meaning, |(_, message)| message)).into())
    }

    /// With no class, it is a class itself.
    fn add(&mut self, class: Option<i32>) -> i32 {
        let code = self.added.last_key_value().map_or(ERR_LASTCODE, |(&last, _)| last) + 1;
        self.added.insert(code, (class.unwrap_or(code), Vec::new()));
        LAST_USED.store(code, Ordering::Relaxed);
        code
    }

    fn remove(&mut self, code: i32, is_class: bool) -> Result<()> {
        let (class, text) = self.added.get(&code).ok_or_else(|| not_added(code))?;
        ensure!(
            is_class == (*class == code),
            ERR_ARG,
            "{code} is {}an error class",
            if is_class { "not " } else { "" }
        );
        ensure!(text.is_empty(), ERR_OTHER, "{code} still has a string");
        let has_codes = self.added.iter().any(|(&other, &(class, _))| class == code && other != code);
        ensure!(!has_codes, ERR_OTHER, "class {code} still has codes");
        self.added.remove(&code);
        LAST_USED
            .store(self.added.last_key_value().map_or(ERR_LASTCODE, |(&last, _)| last), Ordering::Relaxed);
        Ok(())
    }
}

/// The text of any code, for a message.
pub(super) fn describe(code: i32) -> String {
    let text = lock(&REGISTRY).text_of(code).filter(|text| !text.is_empty());
    text.map_or_else(|| format!("error code {code}"), |text| String::from_utf8_lossy(&text).into_owned())
}

pub(crate) fn error_class(code: i32, class: Out<i32>) -> Result<()> {
    class.set(lock(&REGISTRY).class_of(code).unwrap_or(abi::ERR_UNKNOWN));
    Ok(())
}

pub(crate) fn error_string(code: i32, string: TextOut, len: Out<i32>) -> Result<()> {
    let text = lock(&REGISTRY).text_of(code).unwrap_or_else(|| format!("{code} is no error code").into());
    string.write(&text, MAX_ERROR_STRING).map(|written| len.set(written))
}

pub(crate) fn add_error_class(class: Out<i32>) -> Result<()> {
    class.set(lock(&REGISTRY).add(None));
    Ok(())
}

pub(crate) fn add_error_code(class: i32, code: Out<i32>) -> Result<()> {
    let mut registry = lock(&REGISTRY);
    ensure!(
        class != abi::SUCCESS && registry.class_of(class) == Some(class),
        ERR_ARG,
        "{class} is not an error class"
    );
    code.set(registry.add(Some(class)));
    Ok(())
}

pub(crate) fn add_error_string(code: i32, string: Text) -> Result<()> {
    let is_short = string.count_bytes() < MAX_ERROR_STRING as usize;
    ensure!(is_short, ERR_ARG, "an error string must be shorter than {MAX_ERROR_STRING} bytes");
    lock(&REGISTRY).added.get_mut(&code).ok_or_else(|| not_added(code))?.1 = string.to_bytes().to_vec();
    Ok(())
}

pub(crate) fn remove_error_class(class: i32) -> Result<()> {
    lock(&REGISTRY).remove(class, true)
}

pub(crate) fn remove_error_code(code: i32) -> Result<()> {
    lock(&REGISTRY).remove(code, false)
}

pub(crate) fn remove_error_string(code: i32) -> Result<()> {
    add_error_string(code, c"")
}

fn not_added(code: i32) -> Error {
    error!(ERR_ARG, "{code} is not a code or a class that the application has added")
}
