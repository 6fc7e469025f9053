//! Has vendors clear or load the cards of a lease, and stores what came of it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};

use super::own_ip;
use super::reservation::{Reservation, Reserved};
use crate::host::{Call, Progress, crash_point};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::parallel::side_by_side;
use crate::lifecycle::{discovery, marking};
use crate::model::{Brought, Design, EventKind, Ip, IpId, Ledger};
use crate::schedule::blame;
use crate::store::{self, StoreError, history, records};
use crate::vendor::{Abandoned, Cleared, Unavailable};

const NOT_HELD: &str = "the load reported success, but the card does not hold the IP";

/// The devices that are [`Cleared::NeedsLoad`], by their position in the reservation.
pub(super) type Unfinished = BTreeMap<usize, Option<IpId>>;

/// Why devices are not ready, by their position in the reservation.
pub(super) type Failures = BTreeMap<usize, anyhow::Error>;

/// What a vendor is to do to a device.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    Clear,
    Load,
}

/// Works on these devices at once. The lease's work lock keeps them from being freed until the
/// outcome is in the store or, should we be killed, until the vendor's tools have ended.
pub(super) fn work_on(
    reservation: &mut Reservation<'_>,
    work: Work,
    indices: &[usize],
    progress: Option<&Progress>,
) -> Result<(Failures, Unfinished), AcquireError> {
    if indices.is_empty() {
        return Ok(Default::default());
    }
    let ended = || AcquireError::Programming("the lease was released during programming".into());
    let lock = Arc::new(begin(reservation, work, indices)?.ok_or_else(ended)?);
    let (failures, unfinished) = carry_out(reservation, work, indices, &lock, progress);
    let is_live = record(reservation, work, indices, &failures, &unfinished);
    unlock(&lock, &failures);
    is_live?.then_some((failures, unfinished)).ok_or_else(ended)
}

/// Has the vendors do the work that has been [noted](note_start).
pub(super) fn carry_out(
    reservation: &mut Reservation<'_>,
    work: Work,
    indices: &[usize],
    lock: &Arc<File>,
    progress: Option<&Progress>,
) -> (Failures, Unfinished) {
    crash_point("load-begun");
    let copies = reservation.setup.store.copies_dir(&reservation.lease.id);
    let mut copied = BTreeMap::new();
    let own = indices.iter().filter_map(|index| reservation.devices[*index].ip.as_ref());
    for ip in own.filter(|ip| ip.is_own && work == Work::Load) {
        copied.entry(&ip.path).or_insert_with(|| own_ip::copy_into(&copies, ip));
    }
    let results = side_by_side(indices, |index| {
        let reserved = &reservation.devices[*index];
        let ip = match reserved.ip.as_ref().filter(|_| work == Work::Load) {
            Some(ip) if ip.is_own => Some(
                copied[&ip.path]
                    .as_ref()
                    .map_err(|it| anyhow!("cannot copy it to {copies:?}: {it}"))?,
            ),
            ip => ip,
        };
        call(reservation, reserved, ip, lock, progress)
    });
    if !copied.is_empty() {
        let _ = fs::remove_dir_all(&copies);
    }
    let (mut failures, mut unfinished) = (Failures::new(), Unfinished::new());
    for (index, result) in indices.iter().zip(results) {
        match result {
            Ok(Cleared::Done) => {}
            Ok(Cleared::NeedsLoad(ip)) => _ = unfinished.insert(*index, ip),
            Err(error) => _ = failures.insert(*index, error),
        }
    }
    crash_point("loaded");
    rediscover(reservation, work, indices, &mut failures);
    (failures, unfinished)
}

/// Gives up the work lock, unless a vendor may still be at work.
pub(super) fn unlock(lock: &File, failures: &Failures) {
    if !any_stuck(failures) {
        // A process that another thread has just forked may still have a copy.
        let _ = lock.unlock();
    }
}

/// Returns the work lock, unless an operator has ended the lease meanwhile.
fn begin(
    reservation: &Reservation<'_>,
    work: Work,
    indices: &[usize],
) -> Result<Option<File>, StoreError> {
    let (store, id) = (&reservation.setup.store, &reservation.lease.id);
    let mut transaction = store::lock(store)?;
    let ledger = &mut transaction.state.ledger;
    if !ledger.lease_mut(id).is_some_and(|lease| lease.begin_programming()) {
        return Ok(None);
    }
    note_start(reservation, work, indices, ledger);
    transaction.save_ledger()?;
    records::work_lock(store, id)
}

/// Makes `ledger` doubt what the cards hold, before anything is done to them.
pub(super) fn note_start(
    reservation: &Reservation<'_>,
    work: Work,
    indices: &[usize],
    ledger: &mut Ledger,
) {
    for Reserved { pool, device, ip, .. } in
        indices.iter().map(|index| &reservation.devices[*index])
    {
        let card = ledger.card_mut(&pool.name, &device.id);
        if ip.as_ref().is_some_and(|ip| ip.is_own) {
            own_ip::begin(card, (work == Work::Load).then(|| own_ip::user_of(&reservation.lease)));
        }
        card.design = Design::Changing;
    }
}

/// Loads `ip` or, with none, clears the device.
fn call(
    reservation: &Reservation<'_>,
    reserved: &Reserved<'_>,
    ip: Option<&Ip>,
    lock: &Arc<File>,
    progress: Option<&Progress>,
) -> anyhow::Result<Cleared> {
    let (setup, found) = (reservation.setup, &reservation.pools[reserved.pick.pool]);
    let (began, device) = (Instant::now(), reserved.device.clone());
    if ip.is_none() && !found.capabilities.clears && !found.capabilities.resets {
        return Ok(Cleared::NeedsLoad(None));
    }
    let (is_load, progress) = (ip.is_some(), progress.map(|it| it.about(reserved.name())));
    if let Some(progress) = &progress {
        progress.tell(&ip.map_or("clearing it".into(), |ip| format!("loading {}", ip.id)));
    }
    let (ip, call) = (ip.cloned(), Call { progress, ..setup.long_call(found, lock) });
    let build = ip.clone();
    let result = reserved.pool.call(call, move |vendor, call| {
        let Some(ip) = ip else { return vendor.clear(call, &device) };
        vendor.program(call, &device, &ip)?;
        ensure!(vendor.holds(call, &device, &ip)? != Some(false), NOT_HELD);
        Ok(Cleared::Done)
    });
    let (device, seconds) = (reserved.name(), began.elapsed().as_secs_f64());
    let (vendor, error) = (found.vendor.clone(), result.as_ref().err().map(|it| format!("{it:#}")));
    let event = match build {
        Some(Ip { id: ip, sha256, digest, .. }) => {
            let (sha256, load_seconds) = (Some(sha256), seconds);
            EventKind::Programmed { device, vendor, ip, sha256, digest, load_seconds, error }
        }
        None => EventKind::Cleared { device, clear_seconds: seconds, error },
    };
    history::record(&setup.store, event);
    if is_load { result } else { result.context("clearing it of its last user's data failed") }
}

/// Looks the devices' nodes up again, where the work can change them.
fn rediscover(
    reservation: &mut Reservation<'_>,
    work: Work,
    indices: &[usize],
    failures: &mut Failures,
) {
    let mut renewed = BTreeMap::new();
    for &index in indices {
        let reserved = &mut reservation.devices[index];
        if !reservation.pools[reserved.pick.pool].capabilities.renumbers {
            continue;
        }
        let found = renewed
            .entry(reserved.pick.pool)
            .or_insert_with(|| discovery::renewed(reservation.setup, reserved.pool));
        let outcome =
            found.as_ref().map_err(|error| anyhow!("afterwards, {error}")).and_then(|found| {
                let mut all = found.devices().iter().zip(&found.numbers);
                let same = all.find(|(device, _)| device.id == reserved.device.id);
                let (device, numbers) = same.context("it vanished when it was programmed")?;
                // A vendor that says nothing of a blank card is not asked by `holds`.
                let differs = device
                    .ip
                    .as_ref()
                    .zip(reserved.ip.as_ref())
                    .is_some_and(|(now, ip)| !now.is(ip));
                let leased = &mut reservation.lease.devices[index];
                (leased.nodes, leased.numbers) = (device.nodes.clone(), numbers.clone());
                reserved.device = device.clone();
                ensure!(work == Work::Clear || !differs, NOT_HELD);
                Ok(())
            });
        if let Err(problem) = outcome {
            failures.entry(index).or_insert(problem);
        }
    }
}

/// Stores what the work has made of each card. Returns whether the lease is still being made.
pub(super) fn record(
    reservation: &mut Reservation<'_>,
    work: Work,
    indices: &[usize],
    failures: &Failures,
    unfinished: &Unfinished,
) -> Result<bool, StoreError> {
    let mut transaction = store::lock(&reservation.setup.store)?;
    let (ledger, mut quarantines) = (&mut transaction.state.ledger, Vec::new());
    for index in indices {
        let Reserved { pool, pick, device, ip, design } = &mut reservation.devices[*index];
        let card = ledger.card_mut(&pool.name, &device.id);
        match (ip.as_ref().filter(|_| work == Work::Load), failures.get(index)) {
            (None, None) if unfinished.contains_key(index) => {}
            (None, Some(error)) if is_the_hosts(error) => {}
            (None, None) => card.note_cleared(),
            (None, Some(error)) => {
                quarantines.push(marking::quarantine(&pool.name, &device.id, format!("{error:#}")))
            }
            (Some(ip), None) => {
                card.design = Design::Certain { ip: ip.into(), nodes: device.nodes.clone() };
                if !reservation.lease.is_being_made() {
                    // Its holder is at work, and may have other ways to load.
                    card.design.lend(!reservation.pools[pick.pool].capabilities.lends_probe);
                }
                let by = own_ip::user_of(&reservation.lease);
                card.brought =
                    card.brought.take().filter(|_| ip.is_own).map(|it| Brought { by, ..it });
            }
            (Some(_), Some(_)) => {}
        }
        design.clone_from(&card.design);
        // With a file that only some cards take, anybody could have the others quarantined.
        let counts = |ip: &&Ip| work == Work::Load && !(ip.is_own && failures.contains_key(index));
        if let Some(ip) = ip.as_ref().filter(counts) {
            let cards = ledger.cards.entry(pool.name.clone()).or_default();
            blame::note(cards, &device.id, &ip.sha256, !failures.contains_key(index));
        }
    }
    for pool in reservation.pools.iter().filter(|pool| reservation.lease.uses(&pool.name)) {
        let cards = ledger.cards.get_mut(&pool.name);
        let blamed =
            cards.map(|cards| blame::quarantines(cards, pool.devices().len())).unwrap_or_default();
        quarantines
            .extend(blamed.into_iter().map(|(id, why)| marking::quarantine(&pool.name, &id, why)));
    }
    let stored = ledger.lease_mut(&reservation.lease.id);
    let is_live = stored.as_ref().is_some_and(|lease| lease.is_being_made());
    if let Some(lease) = stored.filter(|_| reservation.lease.is_being_made()) {
        lease.devices.clone_from(&reservation.lease.devices);
    }
    transaction.save_ledger()?;
    drop(transaction);
    marking::set(reservation.setup, quarantines).map(|()| is_live)
}

/// Whether a clearing could not be tried. Quarantining for that would take out card after card.
fn is_the_hosts(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    error.is::<Unavailable>()
        || matches!(kind, Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem))
}

/// A call that never returned may still be writing, so its card can't be let go.
pub(super) fn any_stuck(failures: &Failures) -> bool {
    failures.values().any(|error| error.is::<Abandoned>())
}
