//! Discovery: asks a vendor for its devices, checks the answer, and caches it for the boot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::seen;
use super::setup::Setup;
use crate::host::clock::uptime;
use crate::host::{Call, DeviceIds, files, locate};
use crate::model::{Device, Inventory, LeaseId, LeasedDevice, NodeNumber, PoolDevices};
use crate::schedule::sole_owners;
use crate::store::{self, Taken, records};
use crate::vendor::{Pool, VendorError};

/// How long a finding of ill health stands. Many are passing, such as a card in mid-reset.
const UNHEALTHY_SECONDS: u64 = 30;

const NODE_PROBLEM: &str = "its node ";

#[derive(Serialize, Deserialize)]
struct Cached {
    key: String,
    /// Seconds since boot.
    at: u64,
    /// Whether a later discovery has failed.
    doubted: bool,
    /// The leases that had devices which were found unhealthy, perhaps only for being in use.
    suspects: Vec<LeaseId>,
    inventory: Inventory,
}

/// Why a pool's devices are wanted.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Look,
    Lease,
    Renewal,
}

/// The pool's devices. The vendor is asked only if something may have changed, and only to look.
pub(super) fn current(setup: &Setup, pool: &Pool) -> Result<PoolDevices, VendorError> {
    find(setup, pool, Purpose::Look, None)
}

/// Like [`current`], but the vendor may set its devices up. Those that are `taken` may be left out.
pub(super) fn for_lease(
    setup: &Setup,
    pool: &Pool,
    taken: Option<&Arc<Taken>>,
) -> Result<PoolDevices, VendorError> {
    find(setup, pool, Purpose::Lease, taken)
}

/// The pool's devices, from the vendor itself.
pub(super) fn renewed(setup: &Setup, pool: &Pool) -> Result<PoolDevices, VendorError> {
    find(setup, pool, Purpose::Renewal, None)
}

/// What the pool was last known to have, however long ago, if that needs no vendor tool.
pub(super) fn known(setup: &Setup, pool: &Pool) -> Option<PoolDevices> {
    match cached(setup, pool) {
        Some(cached) if cached.key.starts_with(&cache_key(pool, "")) => {
            Some(describe(pool, cached.inventory))
        }
        _ if pool.vendor.never_blocks() => current(setup, pool).ok(),
        _ => None,
    }
}

/// Like [`known`], but also from before the pool's settings changed.
pub(super) fn former(setup: &Setup, pool: &Pool) -> Option<PoolDevices> {
    former_less(setup, pool, None)
}

/// Like [`former`], but those that are `taken` may be left out.
pub(super) fn former_less(
    setup: &Setup,
    pool: &Pool,
    taken: Option<&Arc<Taken>>,
) -> Option<PoolDevices> {
    if pool.vendor.never_blocks() {
        return find(setup, pool, Purpose::Look, taken).ok();
    }
    Some(describe_rest(pool, cached(setup, pool)?.inventory, taken))
}

/// The pool with these devices, which are not fresh from its vendor.
pub(super) fn describe(pool: &Pool, inventory: Inventory) -> PoolDevices {
    let numbers = |device: &Device| {
        device.nodes.iter().filter_map(|node| NodeNumber::of(node).ok()).collect()
    };
    PoolDevices {
        name: pool.name.clone(),
        vendor: pool.vendor.kind().to_owned(),
        policy: pool.policy.clone(),
        capabilities: pool.vendor.capabilities(&inventory.facts),
        numbers: inventory.devices.iter().map(numbers).collect(),
        inventory: Arc::new(inventory),
        is_fresh: false,
        conditions: BTreeMap::new(),
        needs_inspection: false,
        left_out: None,
    }
}

/// Like [`describe`], less the devices that are `taken`.
fn describe_rest(pool: &Pool, mut inventory: Inventory, taken: Option<&Arc<Taken>>) -> PoolDevices {
    if let Some(taken) = taken {
        inventory.devices.retain(|device| !taken.has(device.id.as_str()));
        inventory.links.retain(|it| !taken.has(it.a.as_str()) && !taken.has(it.b.as_str()));
    }
    PoolDevices { left_out: taken.map(|it| it.numbers.clone()), ..describe(pool, inventory) }
}

fn find(
    setup: &Setup,
    pool: &Pool,
    purpose: Purpose,
    taken: Option<&Arc<Taken>>,
) -> Result<PoolDevices, VendorError> {
    let renew = purpose == Purpose::Renewal;
    let Some(fingerprint) = pool.vendor.fingerprint() else {
        return discover(setup, pool, purpose, taken);
    };
    let key = cache_key(pool, &fingerprint);
    let from_cache = || {
        let cached = cached(setup, pool).filter(|it| !renew && it.is_current(setup, pool, &key))?;
        Some(describe_rest(pool, cached.inventory, taken)).filter(has_its_nodes_as_before)
    };
    if let Some(devices) = from_cache() {
        return Ok(devices);
    }
    // One of a burst of starts runs the vendor's tool, and the others take its result. Whoever
    // can't write to the store just goes without a cache.
    let path = setup.store.inventory_file(&pool.name);
    let lock = (path.parent().map_or(Ok(()), |folder| files::make_dir(folder, 0o755)))
        .and_then(|()| files::open_lock(&path.with_extension("lock")))
        .and_then(|file| files::lock_within(file, pool.policy.timeout));
    if let Some(devices) = from_cache() {
        return Ok(devices);
    }
    let save = |cached: &Cached| {
        if let (Ok(_), Ok(bytes)) = (&lock, serde_json::to_vec(cached)) {
            let _ = files::replace(&path, &bytes, 0o644, |_| Ok(()));
        }
    };
    let leases = store::read(&setup.store).map(|state| state.ledger.leases).unwrap_or_default();
    // After a failure nothing is leased from the earlier findings, but releases still use them.
    let found = discover(setup, pool, purpose, None).inspect_err(|_| {
        if let Some(earlier) = cached(setup, pool).filter(|earlier| !earlier.doubted) {
            save(&Cached { doubted: true, ..earlier });
        }
    })?;
    let inventory = Inventory::clone(&found.inventory);
    let is_unhealthy = |it: &LeasedDevice| inventory.device(&it.id).is_some_and(|it| !it.healthy);
    let suspects = leases.into_iter().filter(|lease| lease.in_pool(&pool.name).any(is_unhealthy));
    let suspects = suspects.map(|lease| lease.id).collect();
    save(&Cached { key, at: uptime().as_secs(), doubted: false, suspects, inventory });
    Ok(found)
}

fn discover(
    setup: &Setup,
    pool: &Pool,
    purpose: Purpose,
    taken: Option<&Arc<Taken>>,
) -> Result<PoolDevices, VendorError> {
    let unwanted = taken.map(|it| it.clone() as Arc<dyn DeviceIds>);
    let call = Call { looking: purpose == Purpose::Look, unwanted, ..setup.bare_call(pool) };
    let inventory = pool.look(call, |vendor, call| {
        let inventory = vendor.discover(call)?;
        inventory.validate().map(|()| inventory)
    });
    let mut inventory = inventory.map_err(VendorError::of(pool, "discovery"))?;
    if !pool.vendor.is_guarded() {
        leave_out_guarded(setup, &mut inventory);
    }
    let mut found = describe_rest(pool, inventory, taken);
    let owners = found
        .capabilities
        .follows_links
        .then(|| sole_owners(found.numbers.iter().map(|it| it.iter())));
    let devices = &mut Arc::make_mut(&mut found.inventory).devices;
    for (device, numbers) in devices.iter_mut().zip(&found.numbers) {
        locate(&pool.sysroot, device);
        let is_a_twin = |owners: &std::collections::HashMap<_, Option<_>>| {
            !numbers.is_empty() && numbers.iter().all(|number| owners[number].is_none())
        };
        let problem = match () {
            () if !device.healthy => None,
            () if numbers.len() < device.nodes.len() => device.nodes.iter().find_map(|node| {
                let error = NodeNumber::of(node).err()?;
                Some(format!("{NODE_PROBLEM}{} is unusable: {error}", node.display()))
            }),
            () => owners.as_ref().is_some_and(is_a_twin).then(|| {
                format!("it has no node of its own: {} is another's too", device.nodes[0].display())
            }),
        };
        let is_missing = || device.nodes.iter().any(|node| matches!(node.try_exists(), Ok(false)));
        device.unplugged |= problem.is_some() && is_missing();
        problem.into_iter().for_each(|problem| device.set_unhealthy(problem));
    }
    drop(owners);
    if found.capabilities.omits_unplugged && (purpose != Purpose::Look || setup.store.has_begun()) {
        seen::note(setup, pool, &found);
    }
    Ok(PoolDevices { is_fresh: true, ..found })
}

/// Another way to a guarded pool's device would be a way around that pool's rules.
fn leave_out_guarded(setup: &Setup, inventory: &mut Inventory) {
    let guarded = setup.pools.iter().filter(|pool| pool.vendor.is_guarded());
    let taken = guarded.filter_map(|pool| former(setup, pool)).flat_map(|pool| pool.numbers);
    let taken: BTreeSet<NodeNumber> = taken.flatten().collect();
    if taken.is_empty() {
        return;
    }
    let is_taken = |number: NodeNumber| taken.contains(&number);
    inventory
        .devices
        .retain(|device| !device.nodes.iter().any(|it| NodeNumber::of(it).is_ok_and(is_taken)));
}

/// A node that has gone, or has come back, says that the devices have changed.
fn has_its_nodes_as_before(pool: &PoolDevices) -> bool {
    pool.devices().iter().zip(&pool.numbers).all(|(device, numbers)| {
        let lacked_one = device.status.as_ref().is_some_and(|it| it.starts_with(NODE_PROBLEM));
        let lacks_one = numbers.len() < device.nodes.len();
        if lacked_one { lacks_one } else { !lacks_one || !device.healthy }
    })
}

fn cached(setup: &Setup, pool: &Pool) -> Option<Cached> {
    serde_json::from_slice(&std::fs::read(setup.store.inventory_file(&pool.name)).ok()?).ok()
}

fn cache_key(pool: &Pool, fingerprint: &str) -> String {
    format!("{} {} {fingerprint}", env!("CARGO_PKG_VERSION"), pool.revision)
}

impl Cached {
    fn is_current(&self, setup: &Setup, pool: &Pool, key: &str) -> bool {
        let limit = pool.policy.refresh_after.as_secs();
        let limit = if self.inventory.is_all_well() { limit } else { limit.min(UNHEALTHY_SECONDS) };
        self.key == key
            && !self.doubted
            && uptime().as_secs().saturating_sub(self.at) < limit
            && self.suspects.iter().all(|lease| records::exists(&setup.store, lease))
    }
}
