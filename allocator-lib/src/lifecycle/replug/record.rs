//! Stores what has become of devices that were unplugged: their nodes, and that their designs are gone.

use std::io::{self, ErrorKind};

use super::{Case, Member};
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{fence, node_names, wake};
use crate::model::{DeviceRef, Lease, LeaseId, Ledger, Node, NodeNumber, PoolDevices};
use crate::store::{self, StoreError, lease_file, records};

pub(super) fn all(
    setup: &Setup,
    pools: &[PoolDevices],
    cases: &mut [Case<'_>],
) -> Result<(), StoreError> {
    let mut transaction = store::lock(&setup.store)?;
    let (before, ledger) = (transaction.state.ledger.leases.clone(), &mut transaction.state.ledger);
    let cards = ledger.cards.clone();
    fence::renote(setup, &ledger.leases, pools);
    forget_designs(setup, ledger, pools);
    for case in cases.iter_mut().filter(|case| case.is_cut_off) {
        // One that has been released or loaded meanwhile is not what was compared.
        let is_as_seen = |it: &Lease| {
            let mut devices = it.devices.iter().zip(&case.holding.devices);
            !it.is_releasing() && devices.all(|(now, then)| now.numbers == then.numbers)
        };
        case.is_cut_off = ledger.lease(&case.holding.id).is_some_and(is_as_seen);
        if case.is_cut_off {
            note_nodes(setup, ledger, pools, case);
        }
    }
    let changed = Vec::from_iter(ledger.leases.iter().filter(|it| !before.contains(it)));
    changed.iter().try_for_each(|lease| records::write(&setup.store, lease))?;
    if changed.is_empty() && ledger.cards == cards {
        transaction.reconcile();
    } else {
        transaction.save_ledger()?;
    }
    for Case { members, report, .. } in cases.iter_mut().filter(|case| case.is_cut_off) {
        let leases = members.iter().filter_map(|it| transaction.state.ledger.lease(&it.lease.id));
        report.errors.extend(leases.filter_map(|lease| fence::open_nodes(lease).err()));
    }
    wake::concerned(setup, &transaction.unlock());
    Ok(())
}

/// For the devices that have been unplugged since they were last seen.
fn forget_designs(setup: &Setup, ledger: &mut Ledger, pools: &[PoolDevices]) {
    for (pool, device) in pools.iter().flat_map(|it| it.devices().iter().map(move |d| (it, d))) {
        // Its vendor is at work on it, and may be turning it off and on.
        let is_busy = |it: &Lease| it.is_being_made() && it.holds(&pool.name, &device.id);
        let card = ledger.cards.get_mut(&pool.name).and_then(|cards| cards.get_mut(&device.id));
        if !ledger.leases.iter().any(is_busy) && card.is_some_and(|it| it.note_connection(device)) {
            forget_ip(setup, ledger, &DeviceRef { pool: pool.name.clone(), id: device.id.clone() });
        }
    }
}

/// Nobody who joins a lease of `device`, or comes to share it, may count on the IP that it was given.
fn forget_ip(setup: &Setup, ledger: &mut Ledger, device: &DeviceRef) {
    let (mut holders, mut counted_on) = (Vec::new(), Vec::new());
    for lease in ledger.leases.iter_mut().filter(|it| !it.is_being_made()) {
        if let Some(held) = lease.devices.iter_mut().find(|held| held.device() == *device) {
            let had_ip = held.ip.take().is_some();
            (held.sha256, held.digest) = (None, None);
            counted_on.extend(had_ip.then(|| lease.id.clone()));
            holders.push(lease.clone());
        }
    }
    // Nor may a container start that has yet to take its lease over.
    for lease in &mut ledger.leases {
        if counted_on.contains(lease.joins.as_ref().unwrap_or(&lease.id)) {
            lease.expire_if_pending();
        }
    }
    for holder in &holders {
        for Lease { id, .. } in ledger.with_joiners(&holder.id) {
            tell(id, lease_file::set_ips(&setup.store.lease_dir(id), &holder.devices));
        }
    }
}

fn note_nodes(setup: &Setup, ledger: &mut Ledger, pools: &[PoolDevices], case: &Case<'_>) {
    for change in &case.changes {
        let Some(lease) = ledger.lease_mut(&case.holding.id) else { return };
        let held = &mut lease.devices[change.position];
        let (name, has_left) = (held.device(), change.lost.len() == held.numbers.len().max(1));
        (held.nodes, held.numbers) = (change.nodes.clone(), change.numbers.clone());
        let card = ledger.cards.get_mut(&name.pool).and_then(|cards| cards.get_mut(&name.id));
        // Where a vendor can't say that a device has been unplugged, the loss of every node does.
        if let Some(card) = card.filter(|card| has_left && card.connection.is_none()) {
            card.design.forget();
            forget_ip(setup, ledger, &name);
        }
    }
    ledger.lease_mut(&case.holding.id).into_iter().for_each(|it| fence::note_common(it, pools));
    for Member { lease, devices } in &case.members {
        let folder = setup.store.lease_dir(&lease.id);
        for change in &case.changes {
            let nodes = devices.iter().find(|(position, _)| *position == change.position);
            let nodes = nodes.map_or(&[][..], |(_, nodes)| nodes);
            let device = case.holding.devices[change.position].device();
            let links = node_names::relink(&folder, &device, nodes);
            tell(&lease.id, links.and(lease_file::set_nodes(&folder, change.position, nodes)));
        }
        let nodes = Vec::from_iter(devices.iter().flat_map(|(_, nodes)| nodes.iter().cloned()));
        note_entries(setup, ledger, &lease.id, &case.lost(), &nodes);
    }
}

/// Notes the entries that the user of a lease needs for `nodes`, beside those for its other nodes.
pub(super) fn note_entries(
    setup: &Setup,
    ledger: &mut Ledger,
    id: &LeaseId,
    lost: &[NodeNumber],
    nodes: &[Node],
) {
    let Some(mut fresh) = ledger.lease(id).cloned() else { return };
    fresh.access.entries.clear();
    fence::record_entries(setup, &mut fresh, ledger, nodes);
    let Some(lease) = ledger.lease_mut(id) else { return };
    let entries = &mut lease.access.entries;
    entries.retain(|entry| !lost.contains(&entry.number));
    for entry in fresh.access.entries {
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
}

/// A holder's folder is lost with the store, and its lease goes on without.
pub(super) fn tell(lease: &LeaseId, written: io::Result<()>) {
    if let Some(error) = written.err().filter(|error| error.kind() != ErrorKind::NotFound) {
        log::warn!("the folder of lease {lease} is out of date: {error}");
    }
}
