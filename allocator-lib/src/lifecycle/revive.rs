//! Turns quarantined devices off and on, which mends most that can be wrong with a board.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::setup::{Allocator, Setup};
use super::{discovery, marking};
use crate::host::files;
use crate::model::{Design, DeviceId, DeviceRef, Lease, Mark, MarkKind, PoolName, State};
use crate::store;

impl Allocator {
    /// Power-cycles the device and lifts its quarantine, if it has both and nobody holds it. Returns
    /// whether it did. On an error the quarantine stands.
    pub fn revive(&self, pool: &PoolName, id: &DeviceId) -> Result<bool> {
        revive(self.setup(), &DeviceRef { pool: pool.clone(), id: id.clone() }, true)
    }
}

/// The quarantined devices of the pools of `lease` that have a power switch, and have not had their try.
pub(super) fn due(setup: &Setup, state: &State, lease: &Lease) -> Vec<DeviceRef> {
    let marks = state.marks.iter().filter(|mark| is_quarantine(mark) && lease.uses(&mark.pool));
    let devices =
        marks.filter_map(|it| Some(DeviceRef { pool: it.pool.clone(), id: it.id.clone()? }));
    let has_switch = |it: &DeviceRef| {
        setup.pool(&it.pool).is_some_and(|pool| pool.vendor.power_cycle(&it.id).is_some())
    };
    devices.filter(|device| has_switch(device) && !has_had_its_try(state, device)).collect()
}

/// Gives each of `devices` its one try. One that fails again before it has taken a design stays out.
pub(super) fn try_once(setup: &Setup, devices: &[DeviceRef]) {
    for device in devices {
        if let Err(error) = revive(setup, device, false) {
            log::warn!("{error:#}");
        }
    }
}

fn revive(setup: &Setup, device: &DeviceRef, is_asked_for: bool) -> Result<bool> {
    let DeviceRef { pool: name, id } = device;
    let Some(pool) = setup.pool(name) else { return Ok(false) };
    let Some(switch) = pool.vendor.power_cycle(id).cloned() else { return Ok(false) };
    // The quarantine keeps holders away. This keeps it from being lifted while the command runs.
    let lock = files::open_lock(&setup.store.lock_file("power"))
        .and_then(|file| files::lock_within(file, pool.policy.program_timeout))
        .with_context(|| format!("{device} stays quarantined, as it can't be power-cycled now"))?;

    let mut transaction = store::lock(&setup.store)?;
    let state = &mut transaction.state;
    let is_its = |mark: &Mark| is_quarantine(mark) && mark.names(name, Some(id));
    if !state.marks.iter().any(is_its)
        || state.ledger.leases.iter().any(|lease| lease.holds(name, id))
        || (!is_asked_for && has_had_its_try(state, device))
    {
        return Ok(false);
    }
    let card = state.ledger.card_mut(name, id);
    (card.was_revived, card.design, card.strikes) = (!is_asked_for, Design::Changing, 0);
    transaction.save_ledger()?;
    drop(transaction);

    let (found, id, lock) = (discovery::current(setup, pool)?, id.clone(), Arc::new(lock));
    pool.call(setup.long_call(&found, &lock), move |vendor, call| {
        switch.run(call, &id, || vendor.discover(call))
    })
    .with_context(|| format!("{device} stays quarantined"))?;
    marking::lift_where(setup, |stored| is_its(&stored.mark))?;
    Ok(true)
}

fn is_quarantine(mark: &Mark) -> bool {
    mark.kind == MarkKind::Quarantined
}

fn has_had_its_try(state: &State, device: &DeviceRef) -> bool {
    state.ledger.card(&device.pool, &device.id).is_some_and(|card| card.was_revived)
}
