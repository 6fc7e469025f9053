//! Checks and hashes an IP file once per change, and remembers the result on disk.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use allocator_lib::{Ip, IpId, files};
use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::stream::{self, Progress};
use super::{header, lock};

/// File times advance with the kernel's tick, so two writes this close may share a time.
const TICK: Duration = Duration::from_millis(20);

/// How long to wait for another process's hash before making our own.
const PATIENCE: Duration = Duration::from_secs(30);

/// Whether a file's header is read. A plugin's files are its own business.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    HashOnly,
    Header,
}

impl Depth {
    pub(super) fn for_formats(formats: &[&str]) -> Self {
        if formats.is_empty() { Self::HashOnly } else { Self::Header }
    }
}

/// The hashes of the files that have been seen. It works without write access, only more slowly.
#[derive(Debug, Clone)]
pub(super) struct Index {
    pub(super) dir: PathBuf,
    pub(super) max_size: u64,
}

impl Index {
    /// The file at `path` as a build of `id`.
    pub(super) fn examine(
        &self,
        id: &IpId,
        path: &Path,
        depth: Depth,
        progress: Progress<'_>,
    ) -> Result<Ip> {
        let (file, metadata) = self.open(path)?;
        let mut ip = Ip::new(id.clone(), path.to_owned(), String::new());
        if depth == Depth::Header {
            header::read(&file, &mut ip)?;
        }
        ip.sha256 = self.hash(path, &file, &metadata, progress)?;
        Ok(ip)
    }

    pub(super) fn sha256(&self, path: &Path) -> Result<String> {
        let (file, metadata) = self.open(path)?;
        self.hash(path, &file, &metadata, stream::SILENT)
    }

    /// Opens a regular file of an acceptable size.
    pub(super) fn open(&self, path: &Path) -> Result<(File, Metadata)> {
        // Opening a device can have effects, and opening a FIFO waits for a writer.
        self.check(&fs::metadata(path)?)?;
        let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        self.check(&metadata)?;
        Ok((file, metadata))
    }

    pub(super) fn check(&self, metadata: &Metadata) -> Result<()> {
        ensure!(metadata.is_file(), "it is not a regular file");
        ensure!(metadata.len() > 0, "it is empty");
        ensure!(metadata.len() <= self.max_size, stream::too_large(self.max_size));
        Ok(())
    }

    fn hash(
        &self,
        path: &Path,
        file: &File,
        metadata: &Metadata,
        progress: Progress<'_>,
    ) -> Result<String> {
        let (entry, before) = (self.entry(path), stamp(metadata));
        if let Some(sha256) = recall(&entry, &before) {
            return Ok(sha256);
        }
        let turn = lock::acquire(&self.lock(path), Instant::now() + PATIENCE);
        if let Some(sha256) = recall(&entry, &before) {
            return Ok(sha256);
        }
        settle(metadata);
        let size = metadata.len();
        // A header's parser may have moved the file's position.
        io::Seek::rewind(&mut &*file)?;
        let sha256 = stream::copy(file, io::sink(), self.max_size, |n| progress(n, Some(size)))?;
        ensure!(
            stamp(&file.metadata()?) == before,
            "it changed while it was read: try again once it is complete"
        );
        let text = before + &sha256;
        let remember = |_turn| Ok(files::replace(&entry, text.as_bytes(), 0o644, |_| Ok(()))?);
        if let Err(error) = turn.and_then(remember) {
            log::debug!("cannot remember the hash of {}: {error:#}", path.display());
        }
        Ok(sha256)
    }

    /// Drops what is remembered of a file that has been deleted.
    pub(super) fn forget(&self, path: &Path) {
        let _ = [self.entry(path), self.lock(path)].map(fs::remove_file);
    }

    /// Everyone may read it, so it can't be its own lock: whoever can open a lock can hold it.
    fn entry(&self, path: &Path) -> PathBuf {
        self.lock(path).with_extension("sha256")
    }

    fn lock(&self, path: &Path) -> PathBuf {
        self.dir.join(hex::encode(Sha256::digest(path.as_os_str().as_bytes())))
    }
}

/// An entry is a stamp and a hash. One that a power cut has damaged lacks some of the hash.
fn recall(entry: &Path, stamp: &str) -> Option<String> {
    let text = fs::read_to_string(entry).ok()?;
    let sha256 = text.strip_prefix(stamp)?;
    (sha256.len() == 64 && sha256.bytes().all(|b| b.is_ascii_hexdigit())).then(|| sha256.to_owned())
}

/// A text that changes with the file. The change time is the part that no program can set.
pub(super) fn stamp(m: &Metadata) -> String {
    let times = [m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec()];
    format!("{} {} {} {times:?} ", m.dev(), m.ino(), m.len())
}

/// Waits until any further write is sure to change the stamp.
pub(super) fn settle(metadata: &Metadata) {
    let changed = Duration::from_secs(metadata.ctime().unsigned_abs())
        + Duration::from_nanos(metadata.ctime_nsec().unsigned_abs());
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    std::thread::sleep(TICK.saturating_sub(now.saturating_sub(changed)));
}
