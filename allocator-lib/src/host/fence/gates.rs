//! The gates: all that the fence must enforce, as it follows from the leases.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{
    FenceMode, FenceModes, Lease, LeaseState, NodeNumber, OwnerKind, PoolName, PoolNodes,
};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Gates<'a> {
    /// The nodes that anyone is kept from.
    pub(crate) devices: BTreeMap<NodeNumber, Gate<'a>>,
    /// Which cgroups may open which.
    pub(crate) admitted: BTreeSet<(NodeNumber, u64)>,
    /// Which may open no others in a pool, even if they are not closed.
    pub(crate) confined: BTreeSet<(&'a PoolName, u64)>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Gate<'a> {
    pub(crate) pool: &'a PoolName,
    /// Until when it is closed, in seconds since boot.
    pub(crate) closed_until: u64,
}

/// A node of an active lease that has not been read, and that has nothing else for the fence.
#[derive(Clone, Copy)]
pub(crate) struct Held<'a> {
    pub(crate) pool: &'a PoolName,
    pub(crate) number: NodeNumber,
    pub(crate) cgroup: Option<u64>,
    pub(crate) is_fenced: bool,
    pub(crate) is_confined: bool,
}

const OPEN: u64 = 0;
const FOR_GOOD: u64 = u64::MAX;

impl<'a> Gates<'a> {
    pub(crate) fn of(
        leases: &'a [Lease],
        unread: &[Held<'a>],
        modes: &FenceModes,
        pools: &'a PoolNodes,
    ) -> Self {
        let mut gates = Self::default();
        // The numbers of an earlier boot may be any device's now.
        let is_stale =
            |it: &Lease| matches!(it.state(), LeaseState::Releasing { earlier_boot: true, .. });
        let leases = leases.iter().filter(move |lease| !lease.access.is_over && !is_stale(lease));
        // A device that is being cleaned up is still closed, and no longer to its holder's benefit.
        let holders = leases.clone().filter(|lease| !lease.is_releasing());
        for lease in holders.clone() {
            let (pools, cgroups) = (&lease.access.confined_in, lease.access.cgroup_ids());
            gates.confined.extend(cgroups.flat_map(|id| pools.iter().map(move |pool| (pool, id))));
        }
        let confined = unread.iter().filter(|it| it.is_confined);
        gates.confined.extend(confined.filter_map(|it| Some((it.pool, it.cgroup?))));
        let mut wishes = Vec::new();
        let mut add =
            |number, pool, closed_until| wishes.push((number, Gate { pool, closed_until }));
        for (pool, numbers) in pools {
            // An earlier release didn't record the nodes, so they could be any that look free.
            let has_unknown_nodes = |lease: &Lease| {
                !lease.access.is_fenced && lease.in_pool(pool).any(|it| it.numbers.is_empty())
            };
            let is_closed =
                modes.of(pool) == FenceMode::All && !holders.clone().any(has_unknown_nodes);
            if is_closed || gates.confined.iter().any(|(its_pool, _)| *its_pool == pool) {
                numbers
                    .iter()
                    .for_each(|number| add(*number, pool, if is_closed { FOR_GOOD } else { OPEN }));
            }
        }
        for lease in leases.clone().filter(|it| it.access.is_fenced) {
            let nodes = own_nodes(lease).filter(|(pool, _)| modes.of(pool) != FenceMode::Off);
            nodes.for_each(|(pool, number)| add(number, pool, end_of(lease)));
        }
        for it in unread.iter().filter(|it| it.is_fenced && modes.of(it.pool) != FenceMode::Off) {
            add(it.number, it.pool, FOR_GOOD);
        }
        gates.devices = longest(wishes);
        let unfenced = holders.clone().filter(|it| !it.access.is_fenced).flat_map(own_nodes);
        let more = unread.iter().filter(|it| !it.is_fenced).map(|it| it.number);
        for number in unfenced.map(|(_, number)| number).chain(more) {
            gates.devices.entry(number).and_modify(|gate| gate.closed_until = OPEN);
        }
        for lease in holders.clone() {
            let joined =
                lease.joins.as_ref().and_then(|id| holders.clone().find(|it| it.id == *id));
            let held = nodes(joined.unwrap_or(lease)).map(|(_, number)| number);
            let numbers = held.chain(lease.access.observes.iter().copied());
            for number in numbers.filter(|number| gates.devices.contains_key(number)) {
                gates.admitted.extend(lease.access.cgroup_ids().map(|id| (number, id)));
            }
        }
        let admitted = unread.iter().filter_map(|it| Some((it.number, it.cgroup?)));
        gates.admitted.extend(admitted.filter(|(number, _)| gates.devices.contains_key(number)));
        gates
    }

    /// Whether a lease's change leaves them as they are.
    pub(crate) fn are_alike_for(before: &Lease, after: &Lease) -> bool {
        (before.state(), end_of(before)) == (after.state(), end_of(after))
            && (&before.access, &before.devices) == (&after.access, &after.devices)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.devices.is_empty()
    }

    pub(crate) fn closed(&self) -> usize {
        self.devices.values().filter(|gate| gate.closed_until != OPEN).count()
    }
}

/// One gate for each node: that of its first pool, closed for as long as any of `wishes` has it.
fn longest(mut wishes: Vec<(NodeNumber, Gate<'_>)>) -> BTreeMap<NodeNumber, Gate<'_>> {
    wishes.retain(|(number, _)| !is_everyones(*number));
    wishes.sort_by_key(|(number, _)| *number);
    wishes.dedup_by(|(number, later), (first_number, first)| {
        if number == first_number {
            first.closed_until = first.closed_until.max(later.closed_until);
        }
        number == first_number
    });
    wishes.into_iter().collect()
}

/// A hold that nobody has joined has no process to open its devices at its end, so the kernel does.
fn end_of(lease: &Lease) -> u64 {
    let is_bare = lease.owner.kind == OwnerKind::Hold && !lease.is_joined && !lease.is_releasing();
    lease.owner.life.until.filter(|_| is_bare).unwrap_or(FOR_GOOD)
}

fn nodes(lease: &Lease) -> impl Iterator<Item = (&PoolName, NodeNumber)> {
    lease
        .devices
        .iter()
        .flat_map(|device| device.numbers.iter().map(|number| (&device.pool, *number)))
}

fn own_nodes(lease: &Lease) -> impl Iterator<Item = (&PoolName, NodeNumber)> {
    nodes(lease).filter(|(_, number)| !lease.access.common.contains(number))
}

/// /dev/null, zero, full, random, urandom, tty and ptmx. A pool that is only a trial may list them,
/// and no host runs without them.
fn is_everyones(NodeNumber { block, major, minor }: NodeNumber) -> bool {
    !block && matches!((major, minor), (1, 3 | 5 | 7..=9) | (5, 0 | 2))
}
