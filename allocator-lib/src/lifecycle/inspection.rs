//! The look at free devices before a grant: whether they are well, and whether anyone is on them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::fence;
use super::setup::Setup;
use crate::host::scan;
use crate::model::{Condition, Device, NodeNumber, PoolDevices};
use crate::schedule::sole_owners;
use crate::store;
use crate::vendor::VendorError;

/// udev's probes, and processes that are just ending, have a device for less time than this.
const BRIEFLY: Duration = Duration::from_millis(50);

/// Notes whether an inspection could find anything. Most starts then need none.
pub(super) fn note_need(pool: &mut PoolDevices) {
    let numbers = pool.numbers.iter().flatten().copied();
    pool.needs_inspection =
        pool.capabilities.inspects || (pool.policy.skip_open && scan::may_be_open(numbers));
}

/// Gives each device at `positions` its condition.
pub(super) fn inspect(setup: &Setup, pool: &mut PoolDevices, positions: &[usize]) {
    inspect_all(setup, vec![(pool, positions)]);
}

/// The same for several pools, with one search of the host's processes.
pub(super) fn inspect_all(setup: &Setup, pools: Vec<(&mut PoolDevices, &[usize])>) {
    let (mut found, mut sought) = (Vec::new(), Vec::new());
    for (pool, positions) in &pools {
        let conditions = by_vendor(setup, pool, positions);
        sought.extend(nodes_to_seek(pool, positions, &conditions));
        found.extend(conditions);
    }
    let nodes: BTreeSet<_> = sought.iter().flatten().copied().collect();
    let is_searched = scan::may_be_open(nodes.iter().copied());
    let openers = if is_searched { scan::openers(&nodes) } else { Default::default() };

    if !openers.is_empty() || found.iter().flat_map(|it| &it.pids).any(|pids| !pids.is_empty()) {
        std::thread::sleep(BRIEFLY);
    }
    for (own, condition) in sought.iter().zip(&mut found) {
        if let Some(pids) = &mut condition.pids {
            pids.retain(|pid| !scan::has_ended(*pid));
            continue;
        }
        let pids: BTreeSet<u32> =
            own.iter().filter_map(|it| openers.get(it)).flatten().copied().collect();
        let still_there = pids.into_iter().filter(|pid| !scan::open_nodes(*pid, own).is_empty());
        condition.pids = Some(still_there.collect());
    }
    if found.iter().flat_map(|it| &it.pids).any(|pids| !pids.is_empty()) {
        let leases = store::read(&setup.store).map(|state| state.ledger.leases);
        let monitors = fence::observers(&leases.unwrap_or_default());
        found
            .iter_mut()
            .flat_map(|it| &mut it.pids)
            .for_each(|it| it.retain(|pid| !monitors.contains(pid)));
    }
    let mut found = found.into_iter();
    for (pool, positions) in pools {
        pool.conditions.extend(positions.iter().copied().zip(&mut found));
    }
}

/// For each position, the nodes that are its device's alone, unless the vendor has said who is on it.
fn nodes_to_seek(
    pool: &PoolDevices,
    positions: &[usize],
    conditions: &[Condition],
) -> Vec<BTreeSet<NodeNumber>> {
    let owners = LazyCell::new(|| sole_owners(pool.numbers.iter().map(|it| it.iter().copied())));
    let nodes = |(position, condition): (&usize, &Condition)| {
        let is_sought = pool.policy.skip_open && condition.pids.is_none();
        let numbers = pool.numbers[*position].iter().copied();
        numbers.filter(|it| is_sought && owners[it].is_some()).collect()
    };
    positions.iter().zip(conditions).map(nodes).collect()
}

/// One condition for each position. A vendor that can't look at its devices has none to lease.
fn by_vendor(setup: &Setup, found: &PoolDevices, positions: &[usize]) -> Vec<Condition> {
    let devices = || positions.iter().map(|position| &found.devices()[*position]);
    let answer = setup.pool(&found.name).filter(|_| found.capabilities.inspects).map(|pool| {
        let asked: Vec<_> = devices().cloned().collect();
        let answer = pool.look(setup.call(found), move |vendor, call| vendor.inspect(call, &asked));
        answer.map_err(VendorError::of(pool, "the inspection"))
    });
    let (conditions, fault) = match answer.transpose() {
        Ok(conditions) => (conditions.unwrap_or_default(), None),
        Err(error) => (Vec::new(), Some(error.to_string())),
    };
    let conditions = BTreeMap::from_iter(conditions.iter().rev().map(|it| (&it.id, it)));
    let condition = |device: &Device| {
        let unknown = || Condition { id: device.id.clone(), fault: fault.clone(), pids: None };
        conditions.get(&device.id).map_or_else(unknown, |it| Condition::clone(it))
    };
    devices().map(condition).collect()
}
