//! Settings.

use std::ffi::{OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use ringway::Config;
use ringway::raw::ForkSafeMutex;
use serde_json::{Map, Value, json};

use crate::arguments::{c_string, output, text};
use crate::error::{Result, guard, ringway_code};
use crate::handles::{Kind, Table};
use crate::memory::give_text;

static CONFIGS: Table<ringway_config, ForkSafeMutex<Config>> = Table::new(Kind::Config);

/// Settings to start with. It is the one kind of handle that a forked child may use.
pub struct ringway_config;

/// Makes the default settings, and reads neither variables nor a file.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_new(config: Option<&mut MaybeUninit<*mut ringway_config>>) -> ringway_code {
    make(config, || Ok(Config::default()))
}

/// Reads the file that RINGWAY_CONFIG names, if any, and then the other RINGWAY_ variables.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_from_env(
    config: Option<&mut MaybeUninit<*mut ringway_config>>,
) -> ringway_code {
    make(config, || Ok(Config::from_env()?))
}

/// Reads a TOML file of settings, and no variables.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_from_file(
    path: *const c_char,
    config: Option<&mut MaybeUninit<*mut ringway_config>>,
) -> ringway_code {
    make(config, || {
        // SAFETY: the caller vouches for the string.
        let path = unsafe { c_string("path", path)? };
        Ok(Config::from_file(OsStr::from_bytes(path.to_bytes()))?)
    })
}

/// Sets a setting from the text that its variable would hold, as in ("memory_budget", "64MiB"). A refusal
/// changes nothing. Two threads must not set one config at once, or one's change may be lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_set(
    config: *mut ringway_config,
    name: *const c_char,
    value: *const c_char,
) -> ringway_code {
    guard(|| {
        // SAFETY: the caller vouches for the strings.
        let (name, value) = unsafe { (text("name", name)?, text("value", value)?) };
        let changed = copy(config)?.set(name, value)?;
        *CONFIGS.get(config)?.lock() = changed;
        Ok(())
    })
}

/// Lists every setting as JSON: {"spin": {"value": "50us", "origin": ...}, ...}. The secret is hidden.
/// Release the text with ringway_free().
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_json(
    config: *mut ringway_config,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> ringway_code {
    guard(|| {
        let json = output("json", json)?;
        let settings = copy(config)?.settings().into_iter().map(|setting| {
            (setting.name.to_owned(), json!({ "value": setting.value, "origin": setting.origin.to_string() }))
        });
        *json = give_text(Value::from(Map::from_iter(settings)).to_string());
        Ok(())
    })
}

/// Releases settings. A job that started with them does not need them.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_free(config: *mut ringway_config) -> ringway_code {
    guard(|| CONFIGS.remove(config).map(drop))
}

pub(crate) fn copy(config: *mut ringway_config) -> Result<Config> {
    Ok(CONFIGS.get(config)?.lock().clone())
}

fn make(
    config: Option<&mut MaybeUninit<*mut ringway_config>>,
    read: impl FnOnce() -> Result<Config>,
) -> ringway_code {
    guard(|| {
        let config = output("config", config)?;
        *config = CONFIGS.insert(ForkSafeMutex::new(read()?))?;
        Ok(())
    })
}
