//! The user's own secret, for jobs that are given none. A shared home directory carries it to every host.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{StartupError, random};

const MAX_KEY_BYTES: u64 = 4096;

pub(super) fn path() -> Result<PathBuf, StartupError> {
    let home = std::env::home_dir().filter(|home| home.is_absolute()).ok_or_else(|| {
        StartupError::environment("HOME", "names no directory to keep a key in: set RINGWAY_SECRET")
    })?;
    Ok(home.join(".ringway/key"))
}

/// Reads the key at `path`, which the first process to need it generates.
pub(super) fn load(path: &Path) -> Result<Vec<u8>, StartupError> {
    let fresh = hex::encode(random::<32>()?);
    let key = match read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => create(path, &fresh).and_then(|()| read(path)),
        key => key,
    };
    key.map_err(|error| {
        StartupError::System(format!(
            "RINGWAY_SECRET is not set, and the key file {} cannot be used in its place: {error}",
            path.display()
        ))
    })
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    if file.metadata()?.mode() & 0o077 != 0 {
        return Err(io::Error::other("other users have access to it; delete it, or `chmod 600` it"));
    }
    let mut key = Vec::new();
    file.take(MAX_KEY_BYTES).read_to_end(&mut key)?;
    match key.trim_ascii() {
        [] => Err(io::Error::other("it is empty; delete it")),
        key => Ok(key.to_vec()),
    }
}

/// Publishes a whole key or none. A link is atomic on NFS too, and unlike a rename it never replaces a key
/// that another process has just published.
fn create(path: &Path, key: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let draft = path.with_extension(&blake3::hash(key.as_bytes()).to_hex()[..16]);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked =
        writeln!(file, "{key}").and_then(|()| file.sync_all()).and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(&draft)?;
    linked.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn racing_first_users_agree_on_one_private_key() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join(".ringway/key");
        let keys = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| load(&path).unwrap())).map(|user| user.join().unwrap())
        });
        assert!(keys.iter().all(|key| key.len() == 64 && *key == keys[0]));
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn an_exposed_or_empty_key_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(load(file.path()).unwrap_err().to_string().contains("empty"));
        fs::write(file.path(), "copied by hand\r\n").unwrap();
        assert_eq!(load(file.path()).unwrap(), b"copied by hand");
        fs::set_permissions(file.path(), PermissionsExt::from_mode(0o640)).unwrap();
        assert!(load(file.path()).unwrap_err().to_string().contains("chmod 600"));
    }
}
