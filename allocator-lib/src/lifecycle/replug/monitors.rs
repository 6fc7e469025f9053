//! Keeps a monitor's numbers those of the devices that it observes, as they come and go.

use anyhow::{Context, Result};

use super::record::{note_entries, tell};
use super::{Containers, Followed, Occasion, give, is_live, nodes_among, prepare, take};
use crate::lifecycle::fence::observe::{self, Observed};
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{fence, node_names};
use crate::model::{Device, DeviceRef, Edits, Lease, Node, NodeNumber};
use crate::store::{self, StoreError, records};

/// Does for a monitor what is done for a holder. There is `None` if `lease` needs nothing of the kind.
pub(super) fn follow(
    setup: &Setup,
    lease: &Lease,
    occasion: Occasion,
    containers: &dyn Containers,
) -> Result<Option<Followed>, StoreError> {
    let Some(observed) = observe::known(setup, lease) else { return Ok(None) };
    let devices = observed.iter().flat_map(|it| &it.devices);
    let (now, before) = (Vec::from_iter(devices.flat_map(numbers)), &lease.access.observes);
    let mut lost = Vec::from_iter(before.iter().copied().filter(|it| !now.contains(it)));
    let is_new = |it: &NodeNumber| !before.contains(it) || occasion == Occasion::Added(*it);
    if (lost.is_empty() && !now.iter().any(is_new)) || !is_live(setup, lease) {
        return Ok(None);
    }
    // They may have gone to a device that it holds.
    let ledger = store::read(&setup.store)?.ledger;
    let Some(holding) = ledger.lease(lease.joins.as_ref().unwrap_or(&lease.id)) else {
        return Ok(None);
    };
    lost.retain(|it| !holding.devices.iter().any(|held| held.numbers.contains(it)));

    let (left, returned, errors) = (Vec::new(), Vec::new(), Vec::new());
    let mut report = Followed { owner: lease.owner.clone(), left, returned, errors };
    if let Some(error) = take(setup, lease, &lost, containers)? {
        report.errors.push(error);
        return Ok(Some(report));
    }
    let mut nodes = Vec::new();
    for pool in &observed {
        match nodes_of(setup, lease, holding, pool) {
            Ok(more) => nodes.extend(more),
            Err(error) => report.errors.push(error),
        }
    }
    let all = Vec::from_iter(nodes.iter().flat_map(|(_, nodes)| nodes.iter().cloned()));

    let mut transaction = store::lock(&setup.store)?;
    let ledger = &mut transaction.state.ledger;
    let Some(stored) = ledger.lease_mut(&lease.id).filter(|it| !it.is_releasing()) else {
        return Ok(None);
    };
    // What could not be prepared stays new, for the next call.
    let is_given = |it: &NodeNumber| before.contains(it) || all.iter().any(|n| n.number == *it);
    stored.access.observes = now.into_iter().filter(is_given).collect();
    note_entries(setup, ledger, &lease.id, &lost, &all);
    let stored = ledger.lease(&lease.id).cloned();
    stored.iter().try_for_each(|it| records::write(&setup.store, it))?;
    transaction.save_ledger()?;
    report.errors.extend(stored.and_then(|it| fence::open_nodes(&it).err()));
    let folder = setup.store.lease_dir(&lease.id);
    for Observed { pool, found, .. } in &observed {
        for device in found.devices() {
            let name = DeviceRef { pool: pool.name.clone(), id: device.id.clone() };
            let own = nodes.iter().find(|(it, _)| *it == name).map_or(&[][..], |(_, it)| it);
            tell(&lease.id, node_names::relink(&folder, &name, own));
        }
    }
    drop(transaction);

    report.errors.extend(give(lease, &[(lease.devices.len(), all)], containers));
    nodes.retain(|(_, nodes)| nodes.iter().any(|node| !before.contains(&node.number)));
    report.returned.extend(nodes.into_iter().map(|(name, _)| name));
    Ok(Some(report))
}

/// The nodes that a grant to `lease` would have now, for each device that it observes in one pool.
fn nodes_of(
    setup: &Setup,
    lease: &Lease,
    holding: &Lease,
    Observed { pool, found, devices }: &Observed<'_>,
) -> Result<Vec<(DeviceRef, Vec<Node>)>> {
    // As at the grant, a vendor that has something to undo afterwards is not asked.
    let edits = match found.capabilities.releases || devices.is_empty() {
        true => Edits::default(),
        false => prepare(setup, (pool, found), lease, holding, devices.clone())
            .with_context(|| format!("cannot prepare {} for {}", pool.name, lease.owner))?,
    };
    let of = |device: &Device| {
        let nodes =
            nodes_among(edits.clone(), setup, lease, (&pool.name, device), &numbers(device));
        (DeviceRef { pool: pool.name.clone(), id: device.id.clone() }, nodes)
    };
    Ok(devices.iter().map(of).collect())
}

fn numbers(device: &Device) -> Vec<NodeNumber> {
    device.nodes.iter().filter_map(|node| NodeNumber::of(node).ok()).collect()
}
