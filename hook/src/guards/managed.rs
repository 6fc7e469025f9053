//! The nodes that stand for a managed device.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{Allocator, DeviceRef, Inventory, Lease, NodeNumber, OwnerKind, Pool};
use serde_json::Value;

use crate::oci::spec::{Spec, bind_source, has_option};

/// A node that belongs to one device alone.
#[derive(Debug)]
pub(super) struct ManagedNode {
    pub(super) device: DeviceRef,
    pub(super) path: PathBuf,
    pub(super) number: NodeNumber,
}

#[derive(Clone, Copy)]
pub(super) enum Effort {
    /// Run no vendor's tool, so that one that hangs delays nobody.
    Recall,
    AskVendors,
}

/// The nodes of all guarded pools, device by device, less those that Kubernetes has granted to `spec`.
pub(super) fn nodes(allocator: &Allocator, spec: &Spec, effort: Effort) -> Vec<ManagedNode> {
    let mut nodes = Vec::new();
    for pool in allocator.pools().iter().filter(|pool| pool.vendor.is_guarded()) {
        let inventory = match effort {
            Effort::Recall => allocator.known_inventory(pool),
            Effort::AskVendors => inventory(allocator, pool),
        };
        for found in inventory.iter().flat_map(|inventory| &inventory.devices) {
            let device = DeviceRef { pool: pool.name.clone(), id: found.id.clone() };
            nodes.extend(nodes_of(device, &found.nodes));
        }
    }
    guarded(nodes, allocator, spec)
}

/// The same for the devices of `leases`, by the store alone.
pub(super) fn held(allocator: &Allocator, spec: &Spec, leases: &[Lease]) -> Vec<ManagedNode> {
    let devices = leases.iter().flat_map(|lease| &lease.devices);
    guarded(devices.flat_map(|it| nodes_of(it.device(), &it.nodes)).collect(), allocator, spec)
}

/// Those of a device's `paths` that exist.
pub(super) fn nodes_of(device: DeviceRef, paths: &[PathBuf]) -> impl Iterator<Item = ManagedNode> {
    paths.iter().filter_map(move |path| {
        let number = NodeNumber::of(path).ok()?;
        Some(ManagedNode { device: device.clone(), path: path.clone(), number })
    })
}

fn guarded(mut nodes: Vec<ManagedNode>, allocator: &Allocator, spec: &Spec) -> Vec<ManagedNode> {
    // A node that several devices have is their control node, and stands for none.
    let mut owners = HashMap::new();
    for ManagedNode { device, number, .. } in &nodes {
        let owner = owners.entry(*number).or_insert_with(|| Some(device.clone()));
        owner.take_if(|owner| owner != device);
    }
    let mounts = spec.list("/mounts").iter();
    let claims: Vec<_> = mounts.filter_map(|mount| claim_behind(allocator, mount)).collect();
    let is_claimed = |it: &DeviceRef| claims.iter().any(|lease| lease.holds(&it.pool, &it.id));
    nodes.retain(|node| owners[&node.number].is_some() && !is_claimed(&node.device));
    nodes
}

/// A broken vendor's devices are those that it last listed. They are all that can be held.
pub(super) fn inventory(allocator: &Allocator, pool: &Pool) -> Option<Arc<Inventory>> {
    let found = allocator.inventory(pool).inspect_err(|error| log::warn!("{error}"));
    found.ok().or_else(|| allocator.known_inventory(pool))
}

/// The Kubernetes claim whose folder in the store is the source of `mount`. A pod with a host path
/// can choose the source, but only the driver's CDI spec can set the options.
fn claim_behind(allocator: &Allocator, mount: &Value) -> Option<Lease> {
    let source = Path::new(bind_source(mount).filter(|_| has_option(mount, "noexec"))?);
    let lease_id = source.file_name()?.to_str()?.parse().ok()?;
    let store = allocator.state_dir().canonicalize().ok()?;
    let lease = allocator.lease(&lease_id).ok()??;
    let is_confirmed = lease.owner.kind == OwnerKind::Kubernetes && !lease.is_releasing();
    (is_confirmed && source.canonicalize().ok()?.starts_with(store)).then_some(lease)
}
