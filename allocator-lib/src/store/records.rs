//! The files of each lease: a folder for its holder to see, and a record.
//!
//! The record is a second copy of the lease, from which a damaged ledger is rebuilt. It is also
//! the lease's work lock, which a vendor's tool inherits, so that a load or reset that outlives
//! devlease keeps the devices taken.
//!
//! A lease's files are made after the ledger names it, and removed before the ledger forgets it.
//! So whatever a killed process leaves is found, and no rebuild brings back a lease that has ended.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::error::StoreError;
use super::folders::{RECORD, Store, ids_in};
use super::format_1;
use super::lock::Lock;
use crate::host::files;
use crate::model::{Lease, LeaseId, Ledger};

/// Whether the lease is still there, for the price of one `stat`.
pub(crate) fn exists(store: &Store, id: &LeaseId) -> bool {
    store.record_file(id).exists()
}

/// Runs `write`, which adds to the lease's files, under the store's lock. If the lease has been
/// released, nobody would ever remove those, so what there is of them goes instead.
pub(crate) fn unless_ended<T>(
    store: &Store,
    id: &LeaseId,
    write: impl FnOnce() -> Result<T, StoreError>,
) -> Result<Option<T>, StoreError> {
    let _lock = Lock::take(store)?;
    if !exists(store, id) {
        remove(store, id);
        return Ok(None);
    }
    write().map(Some)
}

/// Appends, as replacing the file would lose its lock. The last whole line counts.
pub(crate) fn write(store: &Store, lease: &Lease) -> Result<(), StoreError> {
    let path = store.record_file(&lease.id);
    let mut line =
        serde_json::to_vec(lease).map_err(io::Error::from).map_err(StoreError::at(&path))?;
    line.push(b'\n');
    let append = |path: &Path| {
        File::options().append(true).create(true).mode(0o600).open(path)?.write_all(&line)
    };
    if let Some(copy) = copy_file(store, &lease.id)
        && let Err(error) = append(&copy)
    {
        log::warn!("{}: {error}", copy.display());
    }
    append(&path).map_err(StoreError::at(&path))
}

/// The lease that a record's bytes describe, unless they are damaged.
pub(super) fn parse(bytes: &[u8]) -> Option<Lease> {
    let parse = |line| {
        let earlier = |_| serde_json::from_slice(line).and_then(format_1::lease);
        serde_json::from_slice(line).or_else(earlier).ok()
    };
    bytes.rsplit(|byte| *byte == b'\n').find_map(parse)
}

/// Adds to `ledger` the leases that only the records in `folder` know.
pub(super) fn add_missing(ledger: &mut Ledger, folder: &Path) {
    for id in ids_in(folder, RECORD)
        .into_iter()
        .filter(|id| ledger.lease(id).is_none())
        .collect::<Vec<_>>()
    {
        let record = fs::read(folder.join(format!("{id}{RECORD}"))).unwrap_or_default();
        ledger.leases.extend(parse(&record));
    }
}

/// The lease's work lock, unless someone has it.
pub(crate) fn work_lock(store: &Store, id: &LeaseId) -> Result<Option<File>, StoreError> {
    let path = store.record_file(id);
    let file = files::open_lock(&path).map_err(StoreError::at(&path))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(StoreError::at(&path)(error)),
    }
}

/// Whether someone has the work lock. It takes no lock itself, so that any user can ask.
pub(crate) fn is_worked_on(store: &Store, id: &LeaseId) -> bool {
    let locked = |record: fs::Metadata| {
        let (major, minor) = (rustix::fs::major(record.dev()), rustix::fs::minor(record.dev()));
        let file = format!(" {major:02x}:{minor:02x}:{} ", record.ino());
        fs::read_to_string("/proc/locks").is_ok_and(|locks| locks.contains(&file))
    };
    store.record_file(id).metadata().is_ok_and(locked)
}

/// Removes all the files of a lease.
pub(crate) fn remove(store: &Store, id: &LeaseId) {
    for file in [store.record_file(id), store.fifo(id)].into_iter().chain(copy_file(store, id)) {
        let _ = fs::remove_file(file);
    }
    for folder in [store.lease_dir(id), store.copies_dir(id)] {
        let _ = fs::remove_dir_all(folder);
    }
}

fn copy_file(store: &Store, id: &LeaseId) -> Option<PathBuf> {
    Some(store.copies.as_ref()?.folder.join(format!("{id}{RECORD}")))
}
