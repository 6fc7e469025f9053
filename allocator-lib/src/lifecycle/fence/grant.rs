//! What a new lease needs of the kernel, from its reservation to its grant.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use anyhow::Context;
use rustix::fs::{Access, access};

use crate::host::{acl, crash_point, enclosure, is_host_root};
use crate::lifecycle::setup::Setup;
use crate::model::{AclEntry, Device, Lease, Ledger, Node, NodeNumber, PoolDevices};
use crate::schedule::sole_owners;
use crate::store::access::entries;
use crate::store::fence::{self, Notes};

/// Has the devices of `lease` closed from its first save on. The caller has the lock.
pub(crate) fn plan(setup: &Setup, lease: &mut Lease, pools: &[PoolDevices]) {
    if setup.store.fence.is_none() || lease.devices.is_empty() {
        return;
    }
    lease.access.is_fenced = true;
    let used: Vec<_> = pools.iter().filter(|pool| lease.uses(&pool.name)).collect();
    Notes::change(&setup.store, |notes| {
        notes.pools.extend(used.iter().map(|pool| (pool.name.clone(), own_nodes(pool))));
        for device in &lease.devices {
            let is_common = |it: &&NodeNumber| {
                let own = notes.pools.get(&device.pool);
                own.is_some_and(|own| own.binary_search(it).is_err())
            };
            lease.access.common.extend(device.numbers.iter().filter(is_common));
        }
    });
}

/// Notes the nodes that `pools` have now, for those that `leases` use. The caller has the lock.
pub(crate) fn renote(setup: &Setup, leases: &[Lease], pools: &[PoolDevices]) {
    let is_used = |pool: &&PoolDevices| leases.iter().any(|lease| lease.uses(&pool.name));
    let used = pools.iter().filter(is_used).map(|pool| (pool.name.clone(), own_nodes(pool)));
    if setup.store.fence.is_some() {
        Notes::change(&setup.store, |notes| notes.pools.extend(used));
    }
}

/// Notes which nodes of `lease` are never closed, now that its devices have other numbers.
pub(crate) fn note_common(lease: &mut Lease, pools: &[PoolDevices]) {
    let mut common = Vec::<NodeNumber>::new();
    for pool in pools.iter().filter(|pool| lease.uses(&pool.name)) {
        let own = own_nodes(pool);
        common.extend(pool.numbers.iter().flatten().filter(|it| own.binary_search(it).is_err()));
    }
    let before = std::mem::take(&mut lease.access.common);
    let numbers = lease.devices.iter().flat_map(|device| &device.numbers);
    lease.access.common.extend(numbers.filter(|it| common.contains(it) || before.contains(it)));
}

/// The nodes of a pool that belong to one device alone, unless that is public. They are sorted.
pub(super) fn own_nodes(pool: &PoolDevices) -> Vec<NodeNumber> {
    let owners = sole_owners(pool.numbers.iter().map(|numbers| numbers.iter().copied()));
    let is_closed = |owner: &Option<usize>| owner.is_some_and(|at| !pool.devices()[at].is_public);
    let own = owners.into_iter().filter(|(_, owner)| is_closed(owner)).map(|(number, _)| number);
    let mut own = Vec::from_iter(pool.left_out.iter().flatten().copied().chain(own));
    own.sort();
    own.dedup();
    own
}

/// For `lease` of a process on the host, which is to have the devices of `holding`: those of `pool` that
/// it will never be able to open. There is `None` if no fence will keep it from any.
pub(crate) fn closed_to(
    setup: &Setup,
    lease: &Lease,
    holding: &Lease,
    pool: &PoolDevices,
) -> Option<Vec<Device>> {
    let settings = setup.store.fence.as_ref().filter(|_| lease.owner.is_on_host())?;
    if !setup.store.is_fenced(&pool.name) || !fence::open(&setup.store).ok()?.is_up() {
        return None;
    }
    let life = &lease.owner.life;
    let folder = life.process.or(life.starter).and_then(enclosure::v2_folder);
    let will_be_confined = holding.access.is_fenced
        && holding.uses(&pool.name)
        && folder.is_some_and(|it| {
            it.starts_with(&settings.cgroup) && access(&it, Access::WRITE_OK).is_ok()
        });
    let own = own_nodes(pool);
    let held = BTreeSet::from_iter(holding.in_pool(&pool.name).map(|it| &it.id));
    let devices = pool.devices().iter().zip(&pool.numbers).filter(|(device, numbers)| {
        !held.contains(&device.id) && numbers.iter().any(|it| own.binary_search(it).is_ok())
    });
    Some(devices.filter(|_| will_be_confined).map(|(device, _)| device.clone()).collect())
}

/// The verified user of `lease`, unless that is root.
pub(super) fn ordinary_user(lease: &Lease) -> Option<u32> {
    lease.caller.as_ref().filter(|caller| !caller.is_root).map(|caller| caller.uid)
}

/// Whether any of `nodes` is closed to some users, and `lease` is such a user's.
pub(crate) fn may_need_entries(lease: &Lease, nodes: &[Node]) -> bool {
    let is_closed = |node: &Node| node.host.metadata().is_ok_and(|it| it.mode() & 0o006 != 0o006);
    ordinary_user(lease).is_some() && nodes.iter().any(is_closed)
}

/// Notes in `lease` the entries that its user needs to open `nodes`. The caller has the lock, under
/// which those that `ledger` has can be told from those that were there before.
pub(crate) fn record_entries(setup: &Setup, lease: &mut Lease, ledger: &Ledger, nodes: &[Node]) {
    let Some(uid) =
        ordinary_user(lease).filter(|_| is_host_root() && !Notes::read(&setup.store).is_removed)
    else {
        return;
    };
    let needed = |(uid, node): (u32, &Node)| {
        let Node { number, permissions, .. } = *node;
        let entry = AclEntry { node: node.host.canonicalize().ok()?, number, uid, permissions };
        let is_ours = entries(&ledger.leases).any(|it| it.is(&entry));
        (is_ours || acl::is_needed(&entry.node, uid, permissions).ok()?).then_some(entry)
    };
    let uids = [uid].into_iter().chain(lease.owner.runs_as);
    let pairs = uids.flat_map(|uid| nodes.iter().map(move |node| (uid, node)));
    lease.access.entries = pairs.filter_map(needed).collect();
}

/// Makes the entries that `lease` has recorded. The caller still has the lock.
pub(crate) fn open_nodes(lease: &Lease) -> anyhow::Result<()> {
    for AclEntry { node, uid, permissions, .. } in &lease.access.entries {
        acl::add(node, *uid, *permissions).with_context(|| {
            format!("cannot let user {uid} open {}. Add them to its group", node.display())
        })?;
        crash_point("fence-access-given");
    }
    Ok(())
}
