//! Making: has the vendors make those devices of a reservation that exist only on demand.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::Context;

use super::reservation::Reservation;
use crate::host::crash_point;
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::{discovery, fence};
use crate::model::{Lease, PoolDevices};
use crate::store::{self, records};

/// Returns why a device could not be made, by its position in the reservation. The lease names each
/// from before it is made, so whoever releases that has it destroyed.
pub(super) fn make(
    reservation: &mut Reservation<'_>,
) -> Result<BTreeMap<usize, anyhow::Error>, AcquireError> {
    let devices = &reservation.lease.devices;
    let indices = Vec::from_iter((0..devices.len()).filter(|it| devices[*it].on_demand));
    if indices.is_empty() {
        return Ok(BTreeMap::new());
    }
    let (store, id) = (&reservation.setup.store, reservation.lease.id.clone());
    let ended = AcquireError::released_early;
    let mut transaction = store::lock(store)?;
    transaction.state.ledger.lease(&id).filter(|it| it.is_being_made()).ok_or_else(ended)?;
    // It keeps the slices taken while a tool of ours is at work on them, even after our death.
    let lock = Arc::new(records::work_lock(store, &id)?.ok_or_else(ended)?);
    drop(transaction);

    let mut all = indices.iter().map(|index| (*index, make_one(reservation, *index, &lock)));
    let mut failure = all.find_map(|(index, outcome)| Some((index, outcome.err()?)));
    crash_point("made");
    if failure.is_none() {
        failure = look_again(reservation, &indices).err();
    }

    transaction = store::lock(store)?;
    let stored = transaction.state.ledger.lease_mut(&id).filter(|it| Lease::is_being_made(it));
    let stored = stored.ok_or_else(ended)?;
    reservation.lease.access.common.clear();
    fence::plan(reservation.setup, &mut reservation.lease, &reservation.pools);
    stored.devices.clone_from(&reservation.lease.devices);
    stored.access.clone_from(&reservation.lease.access);
    transaction.save_ledger()?;
    // A process that another thread has just forked may still have a copy.
    if !failure.as_ref().is_some_and(|(_, error)| error.is::<crate::vendor::Abandoned>()) {
        let _ = lock.unlock();
    }
    Ok(failure.into_iter().collect())
}

fn make_one(reservation: &Reservation<'_>, index: usize, lock: &Arc<File>) -> anyhow::Result<()> {
    let reserved = &reservation.devices[index];
    let call = reservation.setup.long_call(&reservation.pools[reserved.pick.pool], lock);
    let device = reserved.device.clone();
    reserved.pool.call(call, move |vendor, call| vendor.make(call, &device))
}

/// Gives the devices at `indices` the nodes that they have now.
fn look_again(
    reservation: &mut Reservation<'_>,
    indices: &[usize],
) -> Result<(), (usize, anyhow::Error)> {
    let mut renewed = Vec::new();
    for &index in indices {
        let (pool, at) = (reservation.devices[index].pool, reservation.devices[index].pick.pool);
        if !renewed.contains(&at) {
            let found = discovery::renewed(reservation.setup, pool);
            reservation.pools[at] = found.map_err(|error| (index, error.into()))?;
            renewed.push(at);
            for other in reservation.devices.iter_mut().filter(|it| it.pick.pool == at) {
                let now = reservation.pools[at].inventory.position(other.device.id.as_str());
                other.pick.device = now.unwrap_or_default();
            }
        }
        let found: &PoolDevices = &reservation.pools[at];
        let reserved = &mut reservation.devices[index];
        let mut all = found.devices().iter().zip(&found.numbers);
        let made = all.find(|(it, _)| it.id == reserved.device.id && it.healthy && it.exists());
        let (device, numbers) =
            made.context("it was made, and then not found").map_err(|error| (index, error))?;
        let leased = &mut reservation.lease.devices[index];
        (leased.nodes, leased.numbers) = (device.nodes.clone(), numbers.clone());
        reserved.device = device.clone();
    }
    Ok(())
}
