//! Preparing: gathers the vendors' edits, makes the lease ready, and resolves the edits into a grant.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::asking::Asking;
use super::own_ip;
use super::reservation::{Reservation, Reserved};
use crate::host::{crash_point, files};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::fence::observe::{self, Observed};
use crate::lifecycle::{fence, node_names, wake};
use crate::model::{
    Device, DeviceRef, Edits, Grant, LEASE_DIR, Lease, Mount, MountEdit, Node, PoolDevices,
    VolumeOperation,
};
use crate::store::{self, Store, StoreError, lease_file, records};
use crate::vendor::{Holding, Pool, VendorError};

/// The kernel starts no program with a variable this long.
const MAX_VARIABLE_BYTES: usize = 128 << 10;

pub(super) fn prepare(
    reservation: &mut Reservation<'_>,
    asking: &Asking,
) -> Result<Grant, AcquireError> {
    let shares = shares(reservation)?;
    let (mut grant, mut edits) = (Grant::new(reservation.lease.id.clone()), Edits::default());
    for share in &shares {
        let more = edits_of(reservation, share, &mut grant);
        edits.append(more.map_err(VendorError::of(share.pool, "prepare"))?);
    }
    edits.mounts.extend(own_ip::mounts(reservation));
    let observed = shares.iter().filter(|share| share.is_observed).flat_map(|it| &it.devices);
    let observed: Vec<_> = observed.flat_map(|device| &device.nodes).collect();
    let is_observed = HashSet::<_>::from_iter(observed.iter().copied());
    let observes = grant.nodes.iter().filter(|node| is_observed.contains(&node.host));
    let observes = observes.map(|node| node.number).collect();
    let own_nodes = reservation.devices.iter().flat_map(|reserved| &reserved.device.nodes);
    let own_nodes: Vec<_> = own_nodes.chain(observed).cloned().collect();
    grant.devices = reservation.holding().device_refs();
    for Share { pool, devices, .. } in shares.iter().filter(|share| share.is_observed) {
        let name = |device: &Device| DeviceRef { pool: pool.name.clone(), id: device.id.clone() };
        grant.devices.extend(devices.iter().map(name));
    }
    drop(shares);
    edits.append(super::limiting::limit(reservation, asking.shm.as_ref(), &mut grant));
    reservation.lease.access.observes = observes;
    crash_point("prepared");
    make_ready(reservation, &edits, &grant.nodes)?;

    let (store, lease) = (&reservation.setup.store, &reservation.lease);
    let supplies = std::mem::take(&mut edits.supplies);
    let mut grant = complete(grant, edits, &own_nodes, reservation);
    let folder = store.lease_dir(&lease.id);
    let devices = reservation.devices.iter().map(|it| (it.pool.vendor.kind(), &it.device));
    let write = || {
        for folder in lease.volumes.iter().map(|volume| store.volume_dir(volume)) {
            files::make_dir(&folder, 0o755).map_err(StoreError::at(&folder))?;
        }
        lease_file::write(&folder, reservation.holding(), devices, &grant)
            .and_then(|()| node_names::link(&folder, &grant.nodes))
            .and_then(|()| lease_file::write_supplies(&folder, &supplies))
            .map_err(StoreError::at(&folder))
    };
    grant.supply_file =
        records::unless_ended(store, &lease.id, write)?.ok_or_else(AcquireError::released_early)?;
    Ok(grant)
}

/// What a lease has of one pool.
struct Share<'a> {
    pool: &'a Pool,
    found: Cow<'a, PoolDevices>,
    devices: Vec<Device>,
    is_observed: bool,
}

fn shares<'a>(reservation: &'a Reservation<'_>) -> Result<Vec<Share<'a>>, AcquireError> {
    let (mut shares, lease) = (Vec::<Share<'_>>::new(), &reservation.lease);
    for Reserved { pool, pick, device, .. } in &reservation.devices {
        let (found, devices) = (Cow::Borrowed(&reservation.pools[pick.pool]), vec![device.clone()]);
        match shares.iter_mut().find(|share| share.pool.name == pool.name) {
            Some(share) => share.devices.extend(devices),
            None => shares.push(Share { pool, found, devices, is_observed: false }),
        }
    }
    for Observed { pool, found, devices } in observe::of_lease(reservation.setup, lease)? {
        shares.push(Share { pool, found: Cow::Owned(found), devices, is_observed: true });
    }
    Ok(shares)
}

/// One pool's edits. Its nodes go straight into the grant.
fn edits_of(
    reservation: &Reservation<'_>,
    Share { pool, found, devices, is_observed }: &Share<'_>,
    grant: &mut Grant,
) -> anyhow::Result<Edits> {
    let (setup, lease, holder) = (reservation.setup, &reservation.lease, reservation.holding());
    let mut holding = Holding::new(holder.id.clone(), &holder.owner.id, devices.clone());
    holding.on_host = lease.owner.is_on_host();
    holding.closed = fence::closed_to(setup, lease, holder, found);
    // A vendor that has something to undo afterwards would be changing devices that others hold.
    let mut edits = if *is_observed && found.capabilities.releases {
        Edits::default()
    } else {
        pool.look(setup.call(found), move |vendor, call| vendor.prepare(call, &holding))?
    };
    edits.validate()?;

    node_names::complete(&mut edits, &setup.store, lease, &pool.name, devices);
    let mut places: HashMap<_, _> =
        grant.nodes.iter().map(|it| it.container.clone()).zip(0..).collect();
    for edit in std::mem::take(&mut edits.devices) {
        let node =
            Node::resolve(&edit).with_context(|| format!("cannot use {}", edit.host.display()))?;
        let place = *places.entry(node.container.clone()).or_insert(grant.nodes.len());
        match grant.nodes.get(place) {
            Some(other) => ensure!(
                other.number == node.number,
                "{} and {} would both be {} in the container",
                other.host.display(),
                node.host.display(),
                node.container.display()
            ),
            None => grant.nodes.push(node),
        }
    }
    let binds = edits.mounts.iter().filter(|mount| mount.file_system.is_none());
    for host in binds.filter_map(|mount| mount.host.as_ref()) {
        host.metadata().with_context(|| format!("cannot mount {}", host.display()))?;
    }
    Ok(edits)
}

/// Stores the lease as ready, unless it is so already and has nothing new. Volumes and a user's access to
/// `nodes` are recorded before they are made, so that a crash can't leave one that nobody takes away.
fn make_ready(
    reservation: &mut Reservation<'_>,
    edits: &Edits,
    nodes: &[Node],
) -> Result<(), AcquireError> {
    let mounted = edits.mounts.iter().filter_map(|mount| mount.volume.clone());
    let named = |operation| {
        edits.volumes.iter().filter(move |it| it.operation == operation).map(|it| it.name.clone())
    };
    let (setup, lease) = (reservation.setup, &mut reservation.lease);
    lease.volumes = mounted.chain(named(VolumeOperation::Create)).collect();
    lease.volumes_to_delete = named(VolumeOperation::Delete).collect();
    let was_ready = !lease.is_being_made();
    let has_volumes = !lease.volumes.is_empty() || !lease.volumes_to_delete.is_empty();
    if was_ready
        && !has_volumes
        && !lease.access.is_observer()
        && !fence::may_need_entries(lease, nodes)
    {
        return Ok(());
    }
    let mut transaction = store::lock(&setup.store)?;
    let ledger = &mut transaction.state.ledger;
    let is_ours =
        |it: &Lease| it.id == lease.id && (it.is_being_made() || it.state() == lease.state());
    let Some(position) = ledger.leases.iter().position(is_ours) else {
        return Err(AcquireError::released_early());
    };
    fence::record_entries(setup, lease, ledger, nodes);
    if !was_ready {
        reservation.make_ready(ledger);
    }
    let (stored, lease) = (&mut ledger.leases[position], &mut reservation.lease);
    // Since it has been ready, others may have joined it.
    lease.is_joined = stored.is_joined;
    stored.clone_from(lease);
    records::write(&setup.store, lease)?;
    if lease.access.opens_nodes() {
        transaction.save_ledger()?;
        fence::open_nodes(lease)
            .map_err(|it| AcquireError::Impossible(format!("{it:#}").into()))?;
    }
    Ok(wake::commit_lease(setup, transaction, lease)?)
}

/// Adds to the grant all of `edits` but their nodes, and what every holder gets.
fn complete(
    mut grant: Grant,
    mut edits: Edits,
    own_nodes: &[PathBuf],
    reservation: &Reservation<'_>,
) -> Grant {
    let (store, lease) = (&reservation.setup.store, &reservation.lease);
    let firsts: HashMap<_, _> = grant.nodes.iter().rev().map(|node| (&node.host, node)).collect();
    let inside = own_nodes.iter().filter_map(|own| firsts.get(own));
    let nodes: Vec<_> = inside.map(|node| node.container.to_string_lossy()).collect();
    let devices: Vec<_> = grant.devices.iter().map(ToString::to_string).collect();
    let lists = [("DEVLEASE_NODES", nodes.join(",")), ("DEVLEASE_DEVICES", devices.join(","))];
    for (name, mut list) in lists {
        if name.len() + "=".len() + list.len() >= MAX_VARIABLE_BYTES {
            let note = format!("{name} is empty, as no variable holds so much. See lease.json");
            log::info!("{}: {note}", lease.owner);
            grant.notes.push(note);
            list.clear();
        }
        edits.env.insert(name.into(), list);
    }
    if lease.owner.is_on_host() {
        let folder = store.lease_dir(&lease.id);
        edits.env.insert("DEVLEASE_DIR".into(), folder.to_string_lossy().into());
    }

    let mut own_mount = MountEdit::read_only(store.lease_dir(&lease.id), LEASE_DIR);
    own_mount.options = ["nosuid", "nodev", "noexec"].map(String::from).into();
    grant.mounts = edits.mounts.into_iter().chain([own_mount]).map(|it| mount(store, it)).collect();
    grant.mounts.sort_by_key(|mount| mount.container.components().count());
    grant.groups = edits.groups;
    // A user other than root can open such a node only through its group.
    let group_only = |node: &&Node| node.gid != 0 && node.mode & 0o060 > (node.mode & 0o006) << 3;
    grant.groups.extend(grant.nodes.iter().filter(group_only).map(|node| node.gid));
    grant.groups.sort_unstable();
    grant.groups.dedup();
    (grant.env, grant.prepend_env) = (edits.env, edits.prepend_env);
    (grant.hooks, grant.runtime) = (edits.hooks, edits.runtime);
    grant.cpuset = reservation.holding().numa.as_ref().map(|binding| binding.cpuset.clone());
    grant
}

fn mount(store: &Store, edit: MountEdit) -> Mount {
    Mount {
        host: edit.volume.map(|volume| store.volume_dir(&volume)).or(edit.host).unwrap_or_default(),
        container: edit.container,
        read_only: edit.read_only,
        options: edit.options,
        file_system: edit.file_system,
    }
}
