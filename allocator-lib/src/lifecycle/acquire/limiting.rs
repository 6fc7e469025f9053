//! Limiting: has a vendor's program hold a sharer to the memory that it has asked for.

use anyhow::{Context, Result};

use super::reservation::Reservation;
use crate::host::limiter::{Home, MEETING_PLACE, Shm};
use crate::host::{crash_point, files};
use crate::model::{Edits, Grant, OwnerKind};
use crate::store::{self, StoreError, records};
use crate::vendor::Sharing;

const RELEASED: &str = "the lease was released";

/// What a sharer that has named its memory gets besides its devices. If nothing holds it to that, it
/// starts all the same, and `grant` says so.
pub(super) fn limit(
    reservation: &mut Reservation<'_>,
    shm: Option<&Shm>,
    grant: &mut Grant,
) -> Edits {
    let devices = &reservation.holding().devices;
    let Some(least) = devices.iter().filter_map(|device| device.memory).min() else {
        return Edits::default();
    };
    // A hold has no process. Each that joins it gets a limiter of its own.
    let is_bare = reservation.lease.owner.kind == OwnerKind::Hold;
    let outcome = if is_bare { Ok(Edits::default()) } else { start(reservation, shm) };
    let mut edits = outcome.unwrap_or_else(|error| {
        let note = format!("memory= is counted, but not enforced: {error:#}");
        log::info!("{}: {note}", reservation.lease.owner);
        grant.notes.push(note);
        Edits::default()
    });
    edits.env.insert("DEVLEASE_MEMORY".into(), least.to_string());
    edits
}

fn start(reservation: &mut Reservation<'_>, shm: Option<&Shm>) -> Result<Edits> {
    let (setup, lease) = (reservation.setup, &reservation.lease);
    let all = || reservation.devices.iter().zip(&reservation.holding().devices);
    let mut limited = all().filter(|(_, leased)| leased.memory.is_some()).map(|(it, _)| it);
    let first = limited.next().context("it names no memory")?;
    let (pool, found) = (first.pool, &reservation.pools[first.pick.pool]);
    anyhow::ensure!(
        first.device.can_limit && limited.all(|it| it.pool.name == pool.name),
        "pool \"{}\" has no means to hold this sharer to it",
        pool.name
    );
    let fence_cgroup = setup.store.fence.as_ref().map(|settings| settings.cgroup.as_path());
    let home = Home::of(lease, fence_cgroup, shm)?;
    let devices = all().filter(|(it, _)| it.pool.name == pool.name);
    let devices = devices.map(|(it, leased)| (it.device.clone(), leased.memory)).collect();
    let sharing = Sharing { devices, folder: home.meeting_place() };
    let call = setup.call(found);
    let deadline = call.deadline;
    let mut limiter = pool.look(call, move |vendor, call| vendor.limiter(call, &sharing))?;
    limiter.edits.mounts.extend(home.mounts());
    limiter.edits.validate()?;
    if !lease.owner.is_on_host() {
        // The container can't make a folder in there to mount it on.
        let folder = setup.store.lease_dir(&lease.id).join(MEETING_PLACE);
        let make = || files::make_dir(&folder, 0o755).map_err(StoreError::at(&folder));
        records::unless_ended(&setup.store, &lease.id, make)?.context(RELEASED)?;
    }

    // It is recorded before it is made, so that whoever releases the lease ends it.
    reservation.lease.access.limiter = Some(home.cgroup.clone());
    record(reservation)?;
    let started = home.start(&limiter.command, &limiter.ready, deadline);
    crash_point("limiter-started");
    let outcome = started.and_then(|cgroup| {
        reservation.lease.access.limiter = Some(cgroup);
        record(reservation)
    });
    if outcome.is_err() {
        crate::host::limiter::stop(&reservation.lease);
        reservation.lease.access.limiter = None;
        record(reservation)?;
    }
    outcome.map(|()| limiter.edits)
}

fn record(Reservation { setup, lease, .. }: &Reservation<'_>) -> Result<()> {
    let mut transaction = store::lock(&setup.store)?;
    let stored = transaction.state.ledger.lease_mut(&lease.id).filter(|it| !it.is_releasing());
    let stored = stored.context(RELEASED)?;
    stored.access.limiter.clone_from(&lease.access.limiter);
    records::write(&setup.store, stored)?;
    Ok(transaction.save_ledger()?)
}
