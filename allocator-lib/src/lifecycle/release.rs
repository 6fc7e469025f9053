//! Releasing: the vendor cleans up, and only then does the store free the devices.

use std::borrow::Cow;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use super::parallel::side_by_side;
use super::setup::Setup;
use super::{discovery, liveness, marking, revive, wake};
use crate::host::{Call, Liveness, clock, crash_point, files, limiter};
use crate::model::{
    Design, Device, DeviceId, EventKind, Inventory, Lease, LeaseId, LeaseState, Ledger, Mark,
    OwnerName, PoolDevices, PoolName, Process, ReleaseCause, Reset, Stage,
};
use crate::store::{self, Focus, StoreError, Transaction, history, records, volumes};
use crate::vendor::{Holding, Pool};

/// What one pool's vendor must do for a lease that has ended.
struct CleanUp<'a> {
    pool: Cow<'a, Pool>,
    found: PoolDevices,
    /// The devices to reset, which are those that nobody else is using.
    resets: Vec<DeviceId>,
    /// The devices that were made for the lease.
    made: Vec<DeviceId>,
}

/// Ends a lease by its id.
pub(super) fn by_id(
    setup: &Setup,
    id: &LeaseId,
    cause: Option<ReleaseCause>,
) -> Result<bool, StoreError> {
    let state = store::read_part(&setup.store, &Focus::lease(id))?;
    state.ledger.lease(id).map_or(Ok(false), |lease| end(setup, lease, cause))
}

/// Ends a lease that was never granted, and so has no place in the history.
pub(super) fn give_up(setup: &Setup, id: &LeaseId) -> Result<bool, StoreError> {
    by_id(setup, id, None)
}

/// Ends a lease that was read earlier, and returns whether this call freed it. A reclaim is called
/// off if the lease has new life signs since. With no `cause`, it was never granted.
///
/// A lease that others have joined stays, and ends with the last of them.
pub(super) fn end(
    setup: &Setup,
    seen: &Lease,
    cause: Option<ReleaseCause>,
) -> Result<bool, StoreError> {
    if seen.is_joined {
        end_dead(setup, |it| it.joins.as_ref() == Some(&seen.id), ReleaseCause::Reclaimed)?;
    }
    let is_freed = end_alone(setup, seen, cause)?;
    if let Some(joined) = seen.joins.as_ref().filter(|_| is_freed) {
        end_dead(setup, |it| it.id == *joined, ReleaseCause::Returned)?;
    }
    Ok(is_freed)
}

fn end_dead(
    setup: &Setup,
    is_meant: impl Fn(&Lease) -> bool,
    cause: ReleaseCause,
) -> Result<(), StoreError> {
    let leases = store::read(&setup.store)?.ledger.leases;
    let is_dead = |it: &&Lease| is_meant(it) && liveness::of_lease(setup, it).0 == Liveness::Dead;
    leases.iter().filter(is_dead).try_for_each(|it| end_alone(setup, it, Some(cause)).map(drop))
}

fn end_alone(setup: &Setup, seen: &Lease, cause: Option<ReleaseCause>) -> Result<bool, StoreError> {
    // A user must not be able to keep a device out of service for longer than their process hangs.
    let is_stuck = seen.ending.as_ref().is_some_and(|ending| ending.stage == Stage::Stuck);
    if is_stuck && !seen.is_joined && seen.caller.as_ref().is_some_and(|caller| !caller.is_root) {
        marking::lift_after(setup, seen)?;
    }
    let mut work = clean_ups(setup, seen);
    let kept_for = may_return(seen).then(|| liveness::returns_within(setup, &seen.owner)).flatten();

    let mut transaction = lock_for(setup, seen)?;
    let ledger = &mut transaction.state.ledger;
    let has_heir = seen.ending.as_ref().is_some_and(|it| ledger.waiter(&it.heir).is_some());
    let Some(lease) = ledger.lease_mut(&seen.id) else { return Ok(false) };
    if lease.is_joined
        || (cause == Some(ReleaseCause::Reclaimed) && lease.owner.life != seen.owner.life)
        || (lease.is_releasing() && liveness::of_lease(setup, lease).0 != Liveness::Dead)
    {
        return Ok(false);
    }
    // It has outlived a signal whose sender has left, and so ends of its own accord.
    if !has_heir && lease.is_forsaken(clock::uptime()) {
        lease.call_off_ending();
    }
    let state_before = lease.state();
    match cause {
        Some(cause) => lease.begin_release(None, cause),
        None => lease.give_up(),
    }
    let lease = lease.clone();
    let Some(lock) = records::work_lock(&setup.store, &lease.id)? else {
        // A vendor's tool still runs. With no releaser, the lease is reclaimed once that has ended.
        if lease.state() != state_before {
            wake::commit_lease(setup, transaction, &lease)?;
        }
        return Ok(false);
    };
    work.iter_mut().for_each(|job| job.choose_resets(&transaction.state.ledger, &lease));
    work.retain(|job| {
        job.found.capabilities.releases || !job.resets.is_empty() || !job.made.is_empty()
    });
    if !work.is_empty() || lease.access.is_limited() {
        transaction = clean_up(setup, transaction, &lease, &work, Arc::new(lock))?;
    }
    let quarantined = revive::due(setup, &transaction.state, &lease);
    free(setup, transaction, &lease, kept_for)?;
    if let Some(cause) = lease.cause() {
        history::record(&setup.store, released(&lease, cause));
    }
    revive::try_once(setup, &quarantined);
    Ok(true)
}

fn lock_for<'a>(setup: &'a Setup, lease: &Lease) -> Result<Transaction<'a>, StoreError> {
    store::lock_part(&setup.store, &Focus::lease(&lease.id).and_rivals())
}

/// Whether its devices are kept for it, should its engine start it again. One that has had notice,
/// or is past its time, would get ahead of the queue that way, and with a new lease's time.
fn may_return(lease: &Lease) -> bool {
    lease.state() != LeaseState::Ending
        && lease.cause() != Some(ReleaseCause::Evicted)
        && lease.ending.is_none()
        && lease.until.is_none_or(|until| clock::uptime() < until)
}

fn released(lease: &Lease, cause: ReleaseCause) -> EventKind {
    let by_the_wall = || clock::now().duration_since(lease.since).unwrap_or_default().as_secs();
    let since_boot = |began| clock::uptime().as_secs().saturating_sub(began);
    let held = Duration::from_secs(lease.began.map_or_else(by_the_wall, since_boot));
    let ending = lease.ending.as_ref().filter(|_| cause == ReleaseCause::Ended);
    let observed = lease.observed.clone().unwrap_or_default();
    EventKind::Released {
        lease: lease.id.clone(),
        who: OwnerName::new(&lease.owner, &lease.user, &lease.caller),
        devices: lease.device_refs(),
        held_seconds: held.as_secs_f64(),
        cause,
        reason: ending.map(|it| it.reason),
        heir: ending.map(|it| it.heir_name.clone()),
        observed_seconds: observed.observed().as_secs_f64(),
        used_seconds: observed.used().as_secs_f64(),
    }
}

/// Whether a vendor has work to do before the lease's devices are free.
pub(super) fn needs_clean_up(setup: &Setup, lease: &Lease) -> bool {
    clean_ups(setup, lease).iter().any(|job| has_clean_up(&job.found) || !job.made.is_empty())
}

fn has_clean_up(pool: &PoolDevices) -> bool {
    pool.capabilities.releases || pool.policy.reset == Reset::Always
}

/// Stores what builds `pool` again, if a lease there needs a clean-up even after the pool has left the
/// configuration. The caller has the lock.
pub(super) fn keep_definition(
    setup: &Setup,
    pool: &Pool,
    found: &PoolDevices,
) -> Result<(), StoreError> {
    let (path, bytes) = (setup.store.definition_file(&pool.name), pool.definition.as_bytes());
    let write = || match files::read_optional(&path)? {
        Some(stored) if stored == bytes => Ok(()),
        _ => {
            path.parent().map_or(Ok(()), |folder| files::make_dir(folder, 0o700))?;
            files::replace(&path, bytes, 0o600, |_| Ok(()))
        }
    };
    let makes = || found.devices().iter().any(Device::is_on_demand);
    if (has_clean_up(found) || makes()) && !bytes.is_empty() {
        write().map_err(StoreError::at(&path))
    } else {
        Ok(())
    }
}

fn former_pool(setup: &Setup, name: &PoolName) -> Option<Pool> {
    let definition = std::fs::read_to_string(setup.store.definition_file(name)).ok()?;
    let pool = setup.source.as_ref()?.former_pool(name, &definition);
    pool.inspect_err(|error| log::warn!("pool \"{name}\" gets no clean-up: {error:#}")).ok()
}

/// The lease's pools that may have work to do.
fn clean_ups<'a>(setup: &'a Setup, lease: &Lease) -> Vec<CleanUp<'a>> {
    let mut names: Vec<&PoolName> = lease.devices.iter().map(|device| &device.pool).collect();
    names.sort_unstable();
    names.dedup();
    let job = |name| {
        let former = || former_pool(setup, name).map(Cow::Owned);
        let pool = setup.pool(name).map(Cow::Borrowed).or_else(former)?;
        let resets = pool.policy.reset == Reset::Always;
        let made = lease.in_pool(name).filter(|it| it.on_demand).map(|it| it.id.clone());
        let made: Vec<_> = made.collect();
        if !resets
            && made.is_empty()
            && pool.vendor.never_blocks()
            && !pool.vendor.capabilities(&serde_json::Value::Null).releases
            && pool.vendor.fingerprint().is_none()
        {
            return None;
        }
        // A reset goes by nodes, which must be current. A plain release needs no vendor tool.
        let known = || discovery::known(setup, &pool);
        let current = || discovery::current(setup, &pool).inspect_err(|it| log::warn!("{it}")).ok();
        let found = if resets { current().or_else(known) } else { known().or_else(current) };
        let found = found.unwrap_or_else(|| discovery::describe(&pool, Inventory::default()));
        Some(CleanUp { pool, found, resets: Vec::new(), made })
    };
    names.into_iter().filter_map(job).collect()
}

/// Has the vendors do their `work` without the lock, and quarantines the devices on which it fails.
fn clean_up<'a>(
    setup: &'a Setup,
    mut transaction: Transaction<'a>,
    lease: &Lease,
    work: &[CleanUp<'_>],
    lock: Arc<File>,
) -> Result<Transaction<'a>, StoreError> {
    let us = Process::current().map_err(StoreError::at("/proc/self".as_ref()))?;
    let resets = || work.iter().flat_map(|job| job.resets.iter().map(|id| (&job.pool.name, id)));
    let ledger = &mut transaction.state.ledger;
    ledger
        .lease_mut(&lease.id)
        .into_iter()
        .for_each(|lease| lease.begin_release(Some(us), ReleaseCause::Returned));
    resets().for_each(|(pool, id)| ledger.card_mut(pool, id).design = Design::Changing);
    wake::commit_lease(setup, transaction, lease)?;
    crash_point("release-begun");

    limiter::stop(lease);
    let failures: Vec<Mark> = work.iter().flat_map(|job| job.run(setup, lease, &lock)).collect();
    crash_point("cleaned-up");

    // A reboot has reset the devices, and their drivers may not be back yet.
    if !matches!(lease.state(), LeaseState::Releasing { earlier_boot: true, .. }) {
        marking::set(setup, failures.clone())?;
    }
    let mut transaction = lock_for(setup, lease)?;
    for (pool, id) in
        resets().filter(|(pool, id)| !failures.iter().any(|it| it.names(pool, Some(id))))
    {
        let card = transaction.state.ledger.card_mut(pool, id);
        if !work.iter().any(|job| job.pool.name == *pool && job.found.capabilities.resets_partly) {
            card.note_cleared();
        }
        // A holder's design that has outlasted the reset may report the identity of any other.
        if !card.has_own_design() {
            card.design = Design::Unknown;
        }
    }
    Ok(transaction)
}

impl CleanUp<'_> {
    fn choose_resets(&mut self, ledger: &Ledger, lease: &Lease) {
        let pool = &self.pool.name;
        let is_in_use =
            |id| ledger.leases.iter().any(|it| !it.is_releasing() && it.holds(pool, id));
        // It can't be reset, and is no worse for that: it is cleared before another user gets it.
        let is_away = |id: &DeviceId| {
            let (can, device) = (self.found.capabilities, self.found.inventory.device(id));
            can.clears
                && device.map_or(can.omits_unplugged, |it| it.unplugged && it.connection.is_none())
                && self.pool.vendor.power_cycle(id).is_none()
        };
        if self.pool.policy.reset == Reset::Always && !lease.owner.is_maintenance() {
            let ids = lease.in_pool(pool).map(|device| &device.id);
            self.resets = ids.filter(|id| !is_in_use(id) && !is_away(id)).cloned().collect();
        }
    }

    /// Goes on past errors, and returns the quarantines that they call for.
    fn run(&self, setup: &Setup, lease: &Lease, lock: &Arc<File>) -> Vec<Mark> {
        let Self { pool, found, resets, made } = self;
        let device = |id: &DeviceId| {
            found.inventory.device(id).cloned().unwrap_or_else(|| Device::new(id.clone()))
        };
        let quarantine = |id: &DeviceId, step: &str, error: &anyhow::Error| {
            let reason = format!("{step} after {} failed: {error:#}", lease.owner);
            log::warn!("{}:{id}: {reason}", pool.name);
            marking::quarantine(&pool.name, id, reason)
        };
        let held = || lease.in_pool(&pool.name).map(|device| &device.id);
        let mut marks = Vec::new();
        if found.capabilities.releases {
            let mut holding =
                Holding::new(lease.id.clone(), &lease.owner.id, held().map(device).collect());
            holding.on_host = lease.owner.is_on_host();
            let call = Call { lock: Some(lock.clone()), ..setup.call(found) };
            if let Err(error) = pool.call(call, move |vendor, call| vendor.release(call, &holding))
            {
                marks.extend(held().map(|id| quarantine(id, "the clean-up", &error)));
            }
        }
        let reset = |id: &DeviceId| {
            let device = device(id);
            let done =
                pool.call(setup.long_call(found, lock), move |v, call| v.reset(call, &device));
            done.err().map(|error| quarantine(id, "the reset", &error))
        };
        marks.extend(side_by_side(resets, reset).into_iter().flatten());
        for id in made {
            let (call, device) = (setup.long_call(found, lock), device(id));
            let done = pool.call(call, move |vendor, call| vendor.unmake(call, &device));
            marks.extend(done.err().map(|error| quarantine(id, "destroying it", &error)));
        }
        if found.capabilities.renumbers && !resets.is_empty() {
            let _ = discovery::renewed(setup, pool).inspect_err(|error| log::warn!("{error}"));
        }
        marks
    }
}

/// `kept_for` is how long its devices are kept for its owner to come back.
fn free(
    setup: &Setup,
    mut transaction: Transaction<'_>,
    lease: &Lease,
    kept_for: Option<Duration>,
) -> Result<(), StoreError> {
    let (ledger, now) = (&mut transaction.state.ledger, clock::uptime());
    // It would come back with a new lease's time, and so could keep a waiter out for ever.
    let is_wanted = || ledger.waiting.iter().any(|it| it.pools().any(|pool| lease.uses(pool)));
    let kept_for = kept_for.filter(|_| lease.until.is_none() || !is_wanted());
    // It may have inherited more during its clean-up.
    let to_delete = ledger.lease(&lease.id).unwrap_or(lease).volumes_to_delete.clone();
    ledger.remove(lease, kept_for.map(|time| now + time), now);
    for volume in &to_delete {
        match ledger.leases.iter_mut().find(|other| other.volumes.contains(volume)) {
            Some(heir) if heir.volumes_to_delete.contains(volume) => {}
            Some(heir) => heir.volumes_to_delete.push(volume.clone()),
            None => volumes::discard(&setup.store, volume, &lease.id),
        }
    }
    records::remove(&setup.store, &lease.id);
    crash_point("files-removed");
    wake::commit_lease(setup, transaction, lease)?;
    crash_point("freed");
    if !to_delete.is_empty() {
        volumes::delete_discarded(&setup.store);
    }
    Ok(())
}
