//! The host's copies of IP that others could change, within a bound on the disk that they take.
//!
//! A copy is named `SHA256.FORMAT`, and is locked while a request uses it. A link named after the
//! original's stamp leads to it, so that a file that hasn't changed isn't copied again.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use allocator_lib::files::make_dir;
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use sha2::{Digest, Sha256};

use crate::{index, lock, stream};

/// The most copies, and the most links, that are kept.
const MAX_KEPT: usize = 256;

/// How long to wait for other containers' copying.
const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Copies {
    pub(super) dir: PathBuf,
    pub(super) max_size: u64,
}

/// A copy that won't be deleted while `file` is open.
pub(super) struct LockedCopy {
    pub(super) file: File,
    pub(super) path: PathBuf,
    pub(super) sha256: String,
}

impl Copies {
    pub(super) fn obtain(&self, original: &File, format: &str) -> Result<LockedCopy> {
        ensure!(
            format.len() <= 16 && format.bytes().all(|byte| byte.is_ascii_alphanumeric()),
            "its suffix must be at most 16 letters and digits"
        );
        let metadata = original.metadata()?;
        let stamp = index::stamp(&metadata);
        let link = self.dir.join(hex::encode(Sha256::digest(format!("{stamp}{format}"))) + "-link");
        let known = || self.hold(&fs::read_link(&link).ok()?);
        if let Some(copy) = known() {
            return Ok(copy);
        }

        // Tenants' designs are none of other users' business.
        make_dir(&self.dir, 0o700)
            .with_context(|| format!("cannot create {}", self.dir.display()))?;
        let _turn = lock::acquire(&self.dir.with_extension("lock"), Instant::now() + PATIENCE)?;
        if let Some(copy) = known() {
            return Ok(copy);
        }
        ensure!(metadata.len() <= self.max_size, stream::too_large(self.max_size));
        self.make_room(metadata.len())?;
        index::settle(&metadata);
        let part = tempfile::NamedTempFile::new_in(&self.dir)?;
        let sha256 = stream::copy(original.take(metadata.len()), &part, self.max_size, |_| ())?;
        ensure!(index::stamp(&original.metadata()?) == stamp, "it changed while it was copied");

        let name = PathBuf::from(sha256).with_extension(format);
        if !self.dir.join(&name).exists() {
            // Its name vouches for its contents, after a power cut too.
            part.as_file().sync_data()?;
            part.persist(self.dir.join(&name))?;
        }
        let _ = fs::remove_file(&link);
        symlink(&name, &link)?;
        self.hold(&name).context("its copy has vanished")
    }

    fn hold(&self, name: &Path) -> Option<LockedCopy> {
        let path = self.dir.join(name);
        let file = File::open(&path).ok()?;
        file.try_lock_shared().ok()?;
        if file.metadata().ok()?.nlink() == 0 {
            return None;
        }
        // This only orders the copies for deletion.
        let _ = file.set_modified(SystemTime::now());
        Some(LockedCopy { file, path, sha256: name.file_stem()?.to_str()?.to_owned() })
    }

    /// Deletes the least recently used, until `size` more bytes fit.
    fn make_room(&self, size: u64) -> Result<()> {
        let budget = self.max_size.saturating_mul(2);
        let entries = fs::read_dir(&self.dir)?.flatten();
        let mut entries: Vec<_> =
            entries.filter_map(|e| Some((e.path(), e.metadata().ok()?))).collect();
        entries.sort_by_key(|(_, metadata)| metadata.modified().ok());
        let (links, copies): (Vec<_>, Vec<_>) = entries.iter().partition(|(_, m)| m.is_symlink());
        for (link, _) in links.iter().rev().skip(MAX_KEPT - 1) {
            fs::remove_file(link)?;
        }

        let mut count = copies.len() + 1;
        let mut total = size + copies.iter().map(|(_, metadata)| metadata.len()).sum::<u64>();
        for (path, metadata) in copies {
            if total <= budget && count <= MAX_KEPT {
                break;
            }
            let file = File::open(path)?;
            if file.try_lock().is_ok() {
                fs::remove_file(path)?;
                (total, count) = (total - metadata.len(), count - 1);
            }
        }
        ensure!(
            total <= budget && count <= MAX_KEPT,
            "the {} and {MAX_KEPT} files kept for copies of IP are all in use: \
             try again, or raise max_ip_size",
            ByteSize(budget)
        );
        Ok(())
    }
}
