//! The ledger's file.

mod focus;
mod index;
mod taken;
mod text;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

pub(crate) use self::focus::Focus;
pub(crate) use self::taken::{Glance, Taken};
pub(super) use self::text::Unread;
use super::error::StoreError;
use super::folders::{LEDGER, RECORD, Store, ids_in};
use super::{format_1, json, records};
use crate::host::clock::uptime;
use crate::host::{Liveness, files};
use crate::model::Ledger;

/// The version that this release writes, and the highest that it reads. A field that can be left
/// out is added without a new one.
const FORMAT: u32 = 2;

/// Today's ledger, while the file of that name is in format 1.
const SPARE: &str = "ledger.2.json";

/// This boot's ledger, unless there is none yet.
pub(super) fn read(store: &Store) -> Result<Option<Ledger>, StoreError> {
    match load(&store.boot)? {
        // The ledger is written before any record, so it is either lost or brand new.
        None if !ids_in(&store.boot, RECORD).is_empty() => {
            let (path, problem) = (store.boot.join(LEDGER), "it is missing".into());
            load(&store.boot)?.ok_or(StoreError::Damaged { path, problem }).map(Some)
        }
        ledger => Ok(ledger),
    }
}

/// This boot's ledger as far as it concerns `focus`, unless all of it may, or it must be read whole.
pub(super) fn read_part(
    store: &Store,
    focus: &Focus,
    glance: Option<Glance>,
) -> Option<(Ledger, Unread)> {
    let path = store.boot.join(LEDGER);
    let known = glance.map(|it| it.0).filter(|it| it.is_at(&path));
    let mut unread = known.or_else(|| Unread::open(&path))?;
    let wanted = unread.index.wanted.clone();
    let concerns_queue = |leases: &[_]| match &wanted {
        Some(wanted) => wanted.iter().any(|pool| focus.concerns_queue_for(pool, leases)),
        None => focus.has_rivals(),
    };
    let ledger = (!concerns_queue(&[])).then(|| unread.read(focus))??;
    // The shares are counted over all leases.
    let counts_shares = focus.has_rivals() && ledger.shares.is_some();
    (is_migrated(&ledger) && !counts_shares && !concerns_queue(&ledger.leases))
        .then_some((ledger, unread))
}

/// The ledger that a boot begins with.
pub(super) fn first(store: &Store) -> Result<Ledger, StoreError> {
    let mut ledger = Ledger::default();
    for boot in store.earlier_boots() {
        let mut earlier = match load(&boot) {
            Err(newer @ StoreError::Newer { .. }) => return Err(newer),
            // A power cut tears the ledger if it has just been replaced. Records are only added to.
            earlier => earlier.ok().flatten().unwrap_or_default(),
        };
        records::add_missing(&mut earlier, &boot);
        ledger.inherit(earlier, uptime());
    }
    Ok(ledger)
}

/// Whether the ledger was read in today's format, or has been written since.
pub(super) fn is_migrated(ledger: &Ledger) -> bool {
    ledger.version == FORMAT
}

pub(super) fn write(
    store: &Store,
    ledger: &mut Ledger,
    unread: Option<&Unread>,
) -> Result<(), StoreError> {
    ledger.version = FORMAT;
    let path = store.boot.join(LEDGER);
    let had_readers = !ledger.format_1_readers.is_empty();
    ledger.format_1_readers.retain(|process| process.liveness() != Liveness::Dead);
    if !ledger.format_1_readers.is_empty() {
        json::save(&store.boot.join(SPARE), ledger, |_| Ok(()))?;
        return json::save(&path, &format_1::of(ledger), |_| Ok(()));
    }
    let fill = |file: &File| {
        let mut file = BufWriter::with_capacity(32 << 10, file);
        text::write(ledger, unread, &mut file).and_then(|()| file.flush())
    };
    files::replace(&path, b"", 0o644, fill).map_err(StoreError::at(&path))?;
    if had_readers {
        let _ = fs::remove_file(store.boot.join(SPARE));
    }
    Ok(())
}

fn load(boot: &Path) -> Result<Option<Ledger>, StoreError> {
    let spare = || serde_json::from_slice(&fs::read(boot.join(SPARE)).ok()?).ok();
    let migrate = |version, text: &str| (version == 1).then(|| format_1::ledger(text, spare));
    json::load(&boot.join(LEDGER), FORMAT, |ledger: &Ledger| ledger.version, migrate)
}
