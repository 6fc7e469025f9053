//! Puts a damaged store together again from the leases' own files.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::error::StoreError;
use super::folders::{LEDGER, RECORD, Store, ids_in};
use super::lock::Lock;
use super::transaction::Transaction;
use super::{bookings, lease_file, ledger, marks, records};
use crate::host::{clock, scan};
use crate::model::{LEASE_DIR, Lease, LeaseId, Ledger, State};

/// What was found damaged.
pub(crate) struct Damage {
    /// Copies of the damaged files.
    pub(crate) kept: Vec<PathBuf>,
    /// Whether the ledger is lost, and with it all that was known of the cards.
    pub(crate) to_ledger: bool,
}

/// Locks a store that may be damaged. Damaged files are copied aside, and the transaction has what
/// their copies say in their place.
pub(crate) fn lock(store: &Store) -> Result<(Transaction<'_>, Damage), StoreError> {
    let mut damage = Damage { kept: mend_bookings(store)?.into_iter().collect(), to_ledger: false };
    match super::transaction::lock(store) {
        Err(StoreError::Damaged { .. }) => {}
        sound => return sound.map(|transaction| (transaction, damage)),
    }
    let lock = Lock::take(store)?;
    let marks = match marks::read(store) {
        Err(StoreError::Damaged { path, .. }) => {
            damage.kept.extend(keep(store, &path)?);
            marks::recover(store)
        }
        marks => marks?,
    };
    let mut ledger = match ledger::read(store) {
        Ok(Some(ledger)) => ledger,
        // It is begun at the next lock, once the marks are sound.
        Ok(None) => {
            marks::write(store, &mut { marks })?;
            drop(lock);
            return Ok((super::transaction::lock(store)?, damage));
        }
        Err(StoreError::Damaged { .. }) => {
            damage.kept.extend(keep(store, &store.boot.join(LEDGER))?);
            damage.to_ledger = true;
            Ledger { leases: leases(store)?, has_gaps: true, ..Ledger::default() }
        }
        Err(error) => return Err(error),
    };
    ledger.note_joiners();
    Ok((
        Transaction::new(store, State { ledger, marks, bookings: bookings::read(store)? }, lock),
        damage,
    ))
}

/// Puts a copy in the place of a file of bookings that is damaged or deleted.
fn mend_bookings(store: &Store) -> Result<Option<PathBuf>, StoreError> {
    let _lock = Lock::take(store)?;
    let (sound, kept) = match bookings::read(store) {
        Err(StoreError::Damaged { path, .. }) => (Vec::new(), keep(store, &path)?),
        sound => (sound?, None),
    };
    let all = if sound.is_empty() { bookings::recover(store) } else { sound };
    if kept.is_some() || !all.is_empty() {
        bookings::write(store, &all)?;
    }
    Ok(kept)
}

fn keep(store: &Store, damaged: &Path) -> Result<Option<PathBuf>, StoreError> {
    let name = damaged.file_name().unwrap_or_default().to_string_lossy();
    let copy =
        store.root.join(format!("damaged-{}-{name}", humantime::format_rfc3339(clock::now())));
    if !damaged.exists() {
        return Ok(None);
    }
    fs::copy(damaged, &copy).map_err(StoreError::at(&copy))?;
    Ok(Some(copy))
}

fn leases(store: &Store) -> Result<Vec<Lease>, StoreError> {
    let mut leases: Vec<Lease> = Vec::new();
    for id in ids_in(&store.boot, RECORD) {
        let path = store.record_file(&id);
        let recorded = records::parse(&fs::read(&path).map_err(StoreError::at(&path))?);
        match recorded.map_or_else(|| from_its_folder(store, &id), |lease| Ok(Some(lease)))? {
            Some(lease) => leases.push(lease),
            None => records::remove(store, &id),
        }
    }
    leases.sort_by_key(|lease| lease.since);
    Ok(leases)
}

/// When the record is damaged too, what the holder was told still names its devices.
fn from_its_folder(store: &Store, id: &LeaseId) -> Result<Option<Lease>, StoreError> {
    let folder = store.lease_dir(id);
    let Some(pid) = scan::first_to_see(&folder, LEASE_DIR) else { return Ok(None) };
    lease_file::recover(&folder, pid).map(Some).ok_or_else(|| StoreError::Io {
        path: folder,
        error: io::Error::other(format!(
            "nothing is left that says which devices the container of process {pid} holds. \
             Stop that container, and rebuild again"
        )),
    })
}
