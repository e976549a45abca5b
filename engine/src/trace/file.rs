//! A rank's trace file, which stays readable whichever writes the disk refuses.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ringway_transport::Unshared;

/// Only a thread that blocks SIGXFSZ may write it, since the limit on file size raises that.
pub(super) struct TraceFile {
    path: PathBuf,
    header: String,
    /// `None` until the header has been written.
    file: Option<Unshared<File>>,
    len_bytes: u64,
}

impl TraceFile {
    /// Does not touch the disk.
    pub(super) fn new(path: PathBuf, header: String) -> TraceFile {
        // The file may be made later, when the program has changed its directory.
        let path = std::path::absolute(&path).unwrap_or(path);
        TraceFile { path, len_bytes: header.len() as u64, header, file: None }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the file, unless an earlier call has.
    pub(super) fn create(&mut self) -> io::Result<&File> {
        let file = self.file.take().map_or_else(|| self.write_header(), Ok)?;
        Ok(self.file.insert(file))
    }

    /// A block that does not fit is cut off again, so that later blocks may still follow.
    pub(super) fn append(&mut self, block: &[u8]) -> io::Result<()> {
        let end = self.len_bytes;
        let file = self.create()?;
        file.write_all_at(block, end).inspect_err(|_| _ = file.set_len(end))?;
        self.len_bytes += block.len() as u64;
        Ok(())
    }

    /// Leaves no file if it fails.
    fn write_header(&self) -> io::Result<Unshared<File>> {
        self.path.parent().map(fs::create_dir_all).transpose()?;
        let file = Unshared::open(|| File::create_new(&self.path))?;
        file.write_all_at(self.header.as_bytes(), 0).inspect_err(|_| _ = fs::remove_file(&self.path))?;
        Ok(file)
    }
}
