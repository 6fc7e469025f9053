//! Files and folders that are whole or absent, and whose modes don't depend on the umask.

use std::borrow::Borrow;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, FlockOperation, RenameFlags, flock, renameat_with};
use rustix::io::Errno;

use super::alarm;

/// Makes a folder and its parents, unless they exist. Engines run us with any umask.
pub fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    match (fs::DirBuilder::new().mode(mode).create(path), path.parent()) {
        (Ok(()), _) => fs::set_permissions(path, Permissions::from_mode(mode)),
        (Err(error), _) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound && !parent.exists() => {
            make_dir(parent, 0o755)?;
            make_dir(path, mode)
        }
        (Err(error), _) => Err(error),
    }
}

/// Writes a file that must not exist yet.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<File> {
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(bytes)?;
    Ok(file)
}

/// Replaces a file, so that readers see all of the old or all of the new. `finish` sees the new
/// one first. The caller must keep other writers out.
pub fn replace(
    path: &Path,
    bytes: &[u8],
    mode: u32,
    finish: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    let mut draft = path.as_os_str().to_owned();
    draft.push(".devlease-new");
    let draft = PathBuf::from(draft);
    let created = create(&draft, bytes, mode).or_else(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            fs::remove_file(&draft).and_then(|()| create(&draft, bytes, mode))
        }
        _ => Err(error),
    });
    // A rename over a file makes ext4 and btrfs start writing it to disk, which costs more than
    // the rest of a lease. An exchange doesn't.
    let swap = || renameat_with(CWD, &draft, CWD, path, RenameFlags::EXCHANGE);
    let replaced = created
        .and_then(|file| finish(&file))
        .and_then(|()| swap().or_else(|_| fs::rename(&draft, path)));
    let _ = fs::remove_file(&draft);
    replaced
}

/// Opens a file that serves as a lock. It is private, as whoever can open it can hold it.
pub fn open_lock(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Locks `file`, or fails with [`ErrorKind::TimedOut`] after `limit`.
pub fn lock_within<F: Borrow<File>>(file: F, limit: Duration) -> io::Result<F> {
    match file.borrow().try_lock() {
        Ok(()) => return Ok(file),
        Err(TryLockError::Error(error)) => return Err(error),
        Err(TryLockError::WouldBlock) => {}
    }
    let began = Instant::now();
    let wait = || loop {
        match flock(file.borrow(), FlockOperation::LockExclusive) {
            Err(Errno::INTR) if began.elapsed() < limit => {}
            Err(Errno::INTR) => return Err(io::Error::from(ErrorKind::TimedOut)),
            locked => return Ok(locked?),
        }
    };
    alarm::interrupted_after(limit, wait)?.map(|()| file)
}

/// A file's bytes, or `None` if it doesn't exist.
pub fn read_optional(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}
