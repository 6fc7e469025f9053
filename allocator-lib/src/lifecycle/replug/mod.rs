//! Follows devices that are unplugged and plugged in again, so that they come back to their holders.
//!
//! The kernel knows a device by its numbers, and may give it others each time. So a holder first loses
//! the numbers that have left its device, only then does the ledger free them, and last it gets the
//! new ones. Each step can be repeated, so the next call mends one that was killed.

mod compare;
mod monitors;
mod record;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use self::compare::{Change, Comparison};
use super::setup::{Allocator, Setup};
use super::{discovery, liveness, node_names, wake};
use crate::host::{Liveness, files, mounters};
use crate::model::{
    Device, DeviceRef, Edits, Lease, Node, NodeNumber, Owner, OwnerKind, PoolDevices, PoolName,
    State,
};
use crate::store::{self, StoreError};
use crate::vendor::{Holding, Pool};

/// How long to wait for the calls that udev has made for a device's other nodes.
const LOCK_LIMIT: Duration = Duration::from_secs(120);

/// Why devices are looked at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// A node with these numbers has appeared.
    Added(NodeNumber),
    /// A node has gone.
    Removed,
    /// Anything may have happened.
    Refresh,
}

/// Changes what the containers of a lease can open. The core knows no containers.
pub trait Containers {
    /// Takes their nodes with these `numbers` away, and their right to open any such.
    fn take(&self, lease: &Lease, numbers: &[NodeNumber]) -> Result<()>;

    /// Gives them what they lack of the nodes of some devices, each with its position in the lease.
    fn give(&self, lease: &Lease, devices: &[(usize, Vec<Node>)]) -> Result<()>;
}

/// What has become of one holder's devices.
#[derive(Debug)]
pub struct Followed {
    /// The holder.
    pub owner: Owner,
    /// The devices whose former numbers it has lost.
    pub left: Vec<DeviceRef>,
    /// Those whose new nodes it has been given.
    pub returned: Vec<DeviceRef>,
    /// What has gone wrong.
    pub errors: Vec<anyhow::Error>,
}

/// A lease whose devices have changed.
struct Case<'a> {
    holding: &'a Lease,
    changes: Vec<Change<'a>>,
    /// The lease itself and its joiners, as far as they live.
    members: Vec<Member<'a>>,
    report: Followed,
    /// Whether nobody can use its lost numbers any more.
    is_cut_off: bool,
}

struct Member<'a> {
    lease: &'a Lease,
    /// For each change, the device's position and the nodes that a grant would have now.
    devices: Vec<(usize, Vec<Node>)>,
}

impl Allocator {
    /// Brings holders, the ledger and the fence in line with the devices that are plugged in now, and
    /// wakes those who wait for one. It runs a vendor's tool only if a held device's nodes have changed.
    pub fn follow(
        &self,
        occasion: Occasion,
        containers: &dyn Containers,
    ) -> Result<Vec<Followed>, StoreError> {
        let setup = self.setup();
        if !setup.store.has_begun() {
            return Ok(Vec::new());
        }
        let path = setup.store.lock_file("replug");
        let lock = files::open_lock(&path).and_then(|file| files::lock_within(file, LOCK_LIMIT));
        let _lock = lock.map_err(StoreError::at(&path))?;

        let state = store::read(&setup.store)?;
        let has_holder = |it: &&Lease| !it.is_being_made() && !it.is_releasing();
        let leases = Vec::from_iter(state.ledger.leases.iter().filter(has_holder));
        let pools = setup.pools.iter().filter_map(|pool| look(setup, pool, &leases, occasion));
        let pools = Vec::from_iter(pools);
        let comparison = Comparison::new(setup, &leases, &pools, occasion);
        let cases = leases.iter().filter_map(|it| Case::new(setup, &state, it, &comparison));
        let mut cases = Vec::from_iter(cases);

        cases.iter_mut().try_for_each(|case| case.take(setup, containers))?;
        record::all(setup, &pools, &mut cases)?;
        let mut followed = Vec::from_iter(cases.into_iter().map(|case| case.give(containers)));
        for lease in &leases {
            followed.extend(monitors::follow(setup, lease, occasion, containers)?);
        }
        Ok(followed)
    }

    /// A process and the id of each running container of `lease`. There is `None` while that is unknown.
    pub fn containers_of(&self, lease: &Lease) -> Option<Vec<(u32, String)>> {
        if lease.owner.kind != OwnerKind::Kubernetes {
            return Some(vec![(self.pid_of(&lease.owner)?, lease.owner.id.clone())]);
        }
        let admitted = Vec::from_iter(lease.access.cgroups.iter().flat_map(|it| it.pids()));
        let pids = mounters::of(&self.folder_of(lease), &admitted);
        // Their cgroups are named after them.
        let with_id = |pid: u32| {
            let paths = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
            let id = paths.rsplit(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64);
            Some((pid, id.unwrap_or(&lease.owner.id).to_owned()))
        };
        Some(pids.into_iter().filter_map(with_id).collect())
    }

    /// The folder that the holder of `lease` sees as /run/devlease.
    pub fn folder_of(&self, lease: &Lease) -> PathBuf {
        self.setup().store.lease_dir(&lease.id)
    }
}

/// The pool's devices, if they are cheap to find or those that are held may have changed.
fn look(setup: &Setup, pool: &Pool, leases: &[&Lease], occasion: Occasion) -> Option<PoolDevices> {
    let mut held = leases.iter().flat_map(|lease| lease.in_pool(&pool.name));
    let found = if held.any(|device| compare::is_stirred(device, occasion)) {
        discovery::renewed(setup, pool)
    } else if pool.vendor.never_blocks() {
        discovery::current(setup, pool)
    } else {
        return discovery::known(setup, pool).filter(|_| occasion == Occasion::Refresh);
    };
    found.inspect_err(|error| log::warn!("{error}")).ok()
}

impl<'a> Case<'a> {
    fn new(
        setup: &Setup,
        state: &'a State,
        holding: &'a Lease,
        comparison: &Comparison<'a>,
    ) -> Option<Self> {
        let changes = Some(comparison.changes(holding)).filter(|it| !it.is_empty())?;
        let (left, returned, mut errors) = (Vec::new(), Vec::new(), Vec::new());
        let member = |lease| {
            let devices = changes.iter().filter_map(|change| {
                let nodes =
                    nodes(setup, lease, holding, change).map_err(|error| errors.push(error));
                Some((change.position, nodes.ok()?))
            });
            Member { lease, devices: devices.collect() }
        };
        let members =
            state.ledger.with_joiners(&holding.id).filter(|it| is_live(setup, it)).map(member);
        let members = Some(Vec::from_iter(members)).filter(|it| !it.is_empty())?;
        let report = Followed { owner: holding.owner.clone(), left, returned, errors };
        Some(Self { holding, changes, members, report, is_cut_off: true })
    }

    fn lost(&self) -> Vec<NodeNumber> {
        self.changes.iter().flat_map(|change| change.lost.iter().copied()).collect()
    }

    fn take(&mut self, setup: &Setup, containers: &dyn Containers) -> Result<(), StoreError> {
        let lost = self.lost();
        for member in &self.members {
            if let Some(error) = take(setup, member.lease, &lost, containers)? {
                self.is_cut_off = false;
                self.report.errors.push(error);
            }
        }
        Ok(())
    }

    fn give(mut self, containers: &dyn Containers) -> Followed {
        if !self.is_cut_off {
            return self.report;
        }
        let failures = self.members.iter().filter_map(|it| give(it.lease, &it.devices, containers));
        self.report.errors.extend(failures);
        for change in &self.changes {
            let device = || self.holding.devices[change.position].device();
            self.report.left.extend((!change.lost.is_empty()).then(device));
            self.report.returned.extend(change.has_gained.then(device));
        }
        self.report
    }
}

fn is_live(setup: &Setup, lease: &Lease) -> bool {
    !lease.is_releasing() && liveness::of_owner(setup, &lease.owner).0 != Liveness::Dead
}

/// A process of the host needs only the fence, which follows the ledger.
fn has_containers(lease: &Lease) -> bool {
    !lease.owner.is_on_host() && !lease.owner.is_maintenance()
}

/// Keeps the containers of `lease` from the `lost` numbers, or returns why they still have them.
fn take(
    setup: &Setup,
    lease: &Lease,
    lost: &[NodeNumber],
    containers: &dyn Containers,
) -> Result<Option<anyhow::Error>, StoreError> {
    // A container that is yet to be created has the numbers in its spec, and so must never start.
    let expire = || wake::change_lease(setup, &lease.id, Lease::expire_if_pending);
    if lost.is_empty() || !has_containers(lease) || (lease.is_pending() && expire()?) {
        return Ok(None);
    }
    let failure = || format!("{} keeps its device's old numbers. Restart it", lease.owner);
    Ok(containers.take(lease, lost).with_context(failure).err())
}

/// Gives the containers of `lease` the nodes of `devices`, or returns why they lack them.
fn give(
    lease: &Lease,
    devices: &[(usize, Vec<Node>)],
    containers: &dyn Containers,
) -> Option<anyhow::Error> {
    let failure = || format!("cannot give {} its device's new nodes", lease.owner);
    has_containers(lease).then(|| containers.give(lease, devices).with_context(failure))?.err()
}

/// Those nodes of a changed device that a grant to `lease` would have now.
fn nodes(setup: &Setup, lease: &Lease, holding: &Lease, change: &Change<'_>) -> Result<Vec<Node>> {
    let Some((found, device)) = change.now.filter(|_| !change.numbers.is_empty()) else {
        return Ok(Vec::new());
    };
    let (held, pool) = (&holding.devices[change.position], setup.pool(&found.name));
    // A vendor may name a node by its device's place among the holder's.
    let all = holding.in_pool(&held.pool).filter_map(|other| {
        if other.id == held.id { Some(device) } else { found.inventory.device(&other.id) }
    });
    let pool = pool.context("its pool has gone")?;
    let edits = prepare(setup, (pool, found), lease, holding, all.cloned().collect())
        .with_context(|| format!("cannot prepare {} for {}", held.device(), lease.owner))?;
    Ok(nodes_among(edits, setup, lease, (&held.pool, device), &change.numbers))
}

/// What the vendor of `pool` has for `devices`, if `lease` has them through `holding`.
fn prepare(
    setup: &Setup,
    (pool, found): (&Pool, &PoolDevices),
    lease: &Lease,
    holding: &Lease,
    devices: Vec<Device>,
) -> Result<Edits> {
    let mut asked = Holding::new(holding.id.clone(), &holding.owner.id, devices);
    asked.on_host = lease.owner.is_on_host();
    let edits = pool.look(setup.call(found), move |vendor, call| vendor.prepare(call, &asked))?;
    edits.validate().map(|()| edits)
}

/// The nodes with these `numbers` that a vendor's `edits` and their lasting names give `device`.
fn nodes_among(
    mut edits: Edits,
    setup: &Setup,
    lease: &Lease,
    (pool, device): (&PoolName, &Device),
    numbers: &[NodeNumber],
) -> Vec<Node> {
    node_names::complete(&mut edits, &setup.store, lease, pool, std::slice::from_ref(device));
    let mut paths = BTreeSet::new();
    let nodes = edits.devices.iter().filter_map(|edit| Node::resolve(edit).ok());
    let own = nodes.filter(|node| numbers.contains(&node.number));
    own.filter(|node| paths.insert(node.container.clone())).collect()
}
