//! The file that holds a bundle's spec.

use std::cell::OnceCell;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocator_lib::files;
use allocator_lib::host::is_host_root;
use allocator_lib::json::TooManyValues;
use anyhow::{Context, Result, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde_json::value::RawValue;

use super::own_hook::{is_edited, revert};
use super::seccomp;
use super::spec::{Spec, read_within_limit};

/// How long another start from the same bundle is waited for.
const LOCK_LIMIT: Duration = Duration::from_secs(120);

/// The age up to which a spec is taken to have been written for this start.
const FRESH: Duration = Duration::from_secs(10);

/// A spec, and the file that it was read from.
#[derive(Debug)]
pub struct SpecFile {
    /// The spec, but for its seccomp profile.
    pub spec: Spec,
    /// The spec without devlease's changes, if it has any and somebody has asked.
    reverted: OnceCell<Option<Spec>>,
    profile: Option<Box<RawValue>>,
    path: PathBuf,
    bytes: Vec<u8>,
    metadata: Metadata,
}

impl SpecFile {
    /// Reads the spec at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let (bytes, metadata) = read(path)?;
        Self::parse(path, bytes, metadata)
    }

    /// Like [`read`](Self::read), but text that we can't parse and that doesn't mention devlease is
    /// left for the runtime to judge: its parser forgives more, such as bytes that aren't UTF-8.
    pub fn read_if_ours(path: &Path) -> Result<Option<Self>> {
        let (bytes, metadata) = read(path)?;
        Self::parse(path, bytes, metadata).map(Some).or_else(|error| {
            // An image can fill a spec, and must not get past the guards by that.
            if error.is::<TooManyValues>() {
                return Err(error);
            }
            let text = String::from_utf8_lossy(&read(path)?.0).to_ascii_lowercase();
            if text.contains("devlease") {
                return Err(error);
            }
            log::warn!("a spec that asks for nothing is left to the runtime: {error:#}");
            Ok(None)
        })
    }

    fn parse(path: &Path, bytes: Vec<u8>, metadata: Metadata) -> Result<Self> {
        let (spec, profile) = seccomp::split(&bytes).with_context(|| cannot("read", path))?;
        Ok(Self { spec, reverted: OnceCell::new(), profile, path: path.into(), bytes, metadata })
    }

    /// The spec as its engine wrote it. What an earlier start added must not pass for what the
    /// container asks.
    pub fn plain(&self) -> &Spec {
        let reverted = self.reverted.get_or_init(|| {
            let mut spec = is_edited(&self.spec).then(|| self.spec.clone())?;
            revert(&mut spec);
            Some(spec)
        });
        reverted.as_ref().unwrap_or(&self.spec)
    }

    /// Changes the spec and replaces the file, while no other devlease does. On an error the file
    /// is as it was.
    pub fn edit<T>(mut self, change: impl FnOnce(&mut Spec) -> Result<T>) -> Result<T> {
        // A link is kept, and the file that it leads to is replaced.
        let path = if self.path.is_symlink() { self.path.canonicalize()? } else { self.path };
        let _lock = Lock::beside(&path).with_context(|| cannot("write", &path))?;

        let (bytes, metadata) = read(&path)?;
        if bytes != self.bytes {
            Self { spec: self.spec, profile: self.profile, .. } =
                Self::parse(&path, bytes, metadata.clone())?;
        }
        self.metadata = metadata;
        // Engines write one line, and people indent.
        let indented = self.bytes.trim_ascii().contains(&b'\n');
        // A spec that an engine writes for each start needn't survive a power cut. One that is kept
        // must, so its successor is on the disk before it goes.
        let is_old = self.metadata.modified()?.elapsed().is_ok_and(|age| age > FRESH);
        let is_kept = is_old || (indented && is_edited(&self.spec));
        let result = change(&mut self.spec).with_context(|| cannot("edit", &path))?;

        let json = seccomp::join(&self.spec, self.profile.as_deref());
        let text = match indented {
            true => (serde_json::to_string_pretty(&json)? + "\n").into_bytes(),
            false => serde_json::to_vec(&json)?,
        };
        let finish = |file: &File| {
            keep_owner(file, &self.metadata)?;
            if is_kept { file.sync_data() } else { Ok(()) }
        };
        files::replace(&path, &text, self.metadata.mode() & 0o777, finish)
            .with_context(|| cannot("write", &path))?;
        Ok(result)
    }
}

/// Keeps other editors from a spec. Whoever can open a file can hold it, so this is a private one.
/// It is there only while it is held.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    fn beside(spec: &Path) -> io::Result<Self> {
        let mut path = spec.to_owned();
        path.as_mut_os_string().push(".devlease-lock");
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(O_NOFOLLOW | O_NONBLOCK);
        loop {
            let file = files::lock_within(options.open(&path)?, LOCK_LIMIT)?;
            // The holder before us has removed the file that we waited for.
            if file.metadata()?.nlink() > 0 {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn read(path: &Path) -> Result<(Vec<u8>, Metadata)> {
    let read = || {
        // Without the flag, opening a FIFO would wait for a writer.
        let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        Ok((read_within_limit(file, metadata.len())?, metadata))
    };
    read().with_context(|| cannot("read", path))
}

/// Only root can give a file away. For anyone else it becomes their own, as in any editor.
fn keep_owner(file: &File, old: &Metadata) -> io::Result<()> {
    let given = fchown(file, Some(old.uid()), Some(old.gid()));
    given.or_else(|error| if is_host_root() { Err(error) } else { Ok(()) })
}

fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} the container's spec {path:?}")
}
