//! One pool's devices, each with what the ledger and the marks say of it under any of its names.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::path::Path;
use std::time::Duration;

use super::snapshot::Snapshot;
use crate::model::{
    Booking, Card, DeviceId, FormerHolder, Lease, LeasedDevice, LoadedIp, Mark, NodeNumber,
    PoolDevices, Waiter, are_one_device,
};

pub(crate) struct PoolView<'a> {
    pub(crate) pool: &'a PoolDevices,
    /// In the pool's order.
    pub(crate) devices: Vec<DeviceView<'a>>,
    /// The lease under which the vendor is cleaning up the whole pool.
    pub(crate) closed_by: Option<&'a Lease>,
    /// The bookings that may not find all their devices here free, or only at the cost of an heir.
    pub(super) at_risk: Vec<Slot<'a>>,
}

#[derive(Default)]
pub(crate) struct DeviceView<'a> {
    /// Every lease that has it or a device that it overlaps, those that are over too.
    pub(crate) holders: Vec<(&'a Lease, &'a LeasedDevice)>,
    pub(crate) mark: Option<&'a Mark>,
    pub(crate) card: Option<&'a Card>,
    /// The containers that had it last, and whether they shared it.
    pub(crate) former: Vec<(&'a FormerHolder, bool)>,
    /// Whom it is kept for, of the waiters that have been decided on so far.
    pub(crate) kept: Option<Kept<'a>>,
    /// The waiter whose alone it is, wherever that stands in the queue.
    pub(crate) heir: Option<&'a Waiter>,
    /// The bookings that it stands ready for.
    pub(crate) booked: Vec<Slot<'a>>,
}

impl DeviceView<'_> {
    /// Whether another waiter is in line for it before this one.
    pub(super) fn is_anothers(&self, waiter: &Waiter) -> bool {
        self.heir.map_or(self.kept.is_some(), |heir| heir.id != waiter.id)
    }
}

/// A booking, with its times counted from the boot.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Slot<'a> {
    pub(crate) booking: &'a Booking,
    pub(crate) from: Duration,
    pub(crate) until: Duration,
}

/// By when since boot a kept device must be back, if it is lent. The default lends it to nobody.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lending {
    /// From a request that has a time limit.
    pub(super) until: Duration,
    /// From a low request, were that ended at once.
    pub(super) low_until: Duration,
}

#[derive(Clone, Copy)]
pub(crate) struct Kept<'a> {
    /// The first of them.
    pub(crate) waiter: &'a Waiter,
    /// If they are about to get slots on it, what they will take.
    pub(super) sharers: Option<Sharers<'a>>,
    pub(super) lending: Lending,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sharers<'a> {
    /// The hash of their IP.
    pub(super) sha256: Option<&'a str>,
    pub(super) count: usize,
    pub(super) memory: u64,
}

impl<'a> PoolView<'a> {
    pub(super) fn new(snapshot: &Snapshot<'a>, pool: &'a PoolDevices) -> Self {
        let (ledger, marks) = (&snapshot.state.ledger, &snapshot.state.marks);
        let view = |(device, numbers): (_, &Vec<NodeNumber>)| DeviceView {
            mark: marks.on(&pool.name, device, numbers),
            card: ledger.card(&pool.name, &device.id),
            ..DeviceView::default()
        };
        let mut devices: Vec<_> = pool.devices().iter().zip(&pool.numbers).map(view).collect();
        let index = Index::new(pool);
        for lease in &ledger.leases {
            for leased in &lease.devices {
                for position in index.find(leased) {
                    devices[position].holders.push((lease, leased));
                }
            }
        }
        for former in &ledger.former {
            for had in &former.devices {
                if let Some(position) = index.by_name(had) {
                    devices[position].former.push((former, had.shared));
                }
            }
        }
        for (id, turn) in &ledger.turns {
            for device in turn.inherits.iter().filter(|device| device.pool == pool.name) {
                if let Some(position) = index.ids.get(&device.id) {
                    devices[*position].heir = devices[*position].heir.or(snapshot.present(id));
                }
            }
        }
        let closed_by = ledger.leases.iter().find(|it| it.whole_pool.as_ref() == Some(&pool.name));
        let mut view = Self { pool, devices, closed_by, at_risk: Vec::new() };
        view.spread_over_slices(snapshot.now);
        view
    }

    /// Whoever has a device that is made on demand, or is in line for it, is in the way of all that it
    /// overlaps. So is a mark, as a failed clean-up may have left the device there.
    fn spread_over_slices(&mut self, now: Duration) {
        let on_demand = self.pool.devices().iter().enumerate().filter(|(_, it)| it.is_on_demand());
        let own = |at: usize| {
            let DeviceView { holders, mark, former, heir, .. } = &self.devices[at];
            let awaited = former.iter().filter(|(it, _)| it.is_awaited(now)).copied();
            (at, holders.clone(), *mark, awaited.collect::<Vec<_>>(), *heir)
        };
        let own: Vec<_> = on_demand.map(|(at, _)| own(at)).collect();
        for (at, holders, mark, awaited, heir) in own {
            if holders.is_empty() && mark.is_none() && awaited.is_empty() && heir.is_none() {
                continue;
            }
            for other in self.overlapping(at).filter(|other| *other != at) {
                let other = &mut self.devices[other];
                other.holders.extend(&holders);
                other.former.extend(&awaited);
                (other.mark, other.heir) = (other.mark.or(mark), other.heir.or(heir));
            }
        }
    }

    /// The device at `position`, and all that have a slice in common with it.
    pub(super) fn overlapping(&self, position: usize) -> impl Iterator<Item = usize> + use<'a> {
        let devices = self.pool.devices();
        let near = if devices[position].is_on_demand() {
            0..devices.len()
        } else {
            position..position + 1
        };
        near.filter(move |at| *at == position || devices[*at].overlaps(&devices[position]))
    }

    /// Whether neither an operator nor a fault keeps a device from work. One in use can look broken.
    pub(super) fn is_in_service(&self, position: usize) -> bool {
        let device = &self.devices[position];
        device.mark.is_none() && (self.pool.fault(position).is_none() || !device.holders.is_empty())
    }

    pub(super) fn is_held_by(&self, position: usize, lease: &Lease) -> bool {
        self.devices[position].holders.iter().any(|(holder, _)| holder.id == lease.id)
    }

    /// The best guess at what the card at `position` holds.
    pub(crate) fn loaded(&self, position: usize) -> Option<&'a LoadedIp> {
        let device = &self.pool.devices()[position];
        match self.devices[position].card {
            Some(card) => card.design.guess(device, self.pool.is_fresh),
            None => device.ip.as_ref(),
        }
    }

    /// The devices that must be inspected before one of them is granted.
    pub(crate) fn uninspected(&self) -> Vec<usize> {
        let is_open = |position: &usize| {
            let device = &self.devices[*position];
            self.pool.devices()[*position].healthy
                && device.holders.is_empty()
                && device.mark.is_none()
                && !self.pool.conditions.contains_key(position)
        };
        (0..self.devices.len()).filter(|_| self.pool.needs_inspection).filter(is_open).collect()
    }

    /// The leases that have anything here, each as often as it has.
    pub(super) fn leases(&self) -> impl Iterator<Item = &'a Lease> {
        let holders = self.devices.iter().flat_map(|device| &device.holders);
        holders.map(|(lease, _)| *lease).chain(self.closed_by)
    }
}

/// Finds leased devices in a pool. A node that several devices have tells nothing.
struct Index<'a> {
    pool: &'a PoolDevices,
    ids: HashMap<&'a DeviceId, usize>,
    paths: OnceCell<HashMap<&'a Path, Option<usize>>>,
    numbers: OnceCell<HashMap<NodeNumber, Option<usize>>>,
}

impl<'a> Index<'a> {
    fn new(pool: &'a PoolDevices) -> Self {
        let ids = pool.devices().iter().enumerate().map(|(at, device)| (&device.id, at)).collect();
        Self { pool, ids, paths: OnceCell::new(), numbers: OnceCell::new() }
    }

    fn by_name(&self, leased: &LeasedDevice) -> Option<usize> {
        self.ids.get(&leased.id).copied().filter(|_| leased.pool == self.pool.name)
    }

    /// Every device that the holder of `leased` may be using: the one of its name, the one at its
    /// paths, and any that has numbers which it was given. None of them is free.
    fn find(&self, leased: &LeasedDevice) -> Vec<usize> {
        let (devices, numbers) = (self.pool.devices(), &self.pool.numbers);
        let mut found = Vec::from_iter(self.by_name(leased));
        let is_unchanged =
            |at: &usize| devices[*at].nodes == leased.nodes && numbers[*at] == leased.numbers;
        if leased.nodes.is_empty() || found.iter().any(is_unchanged) {
            return found;
        }
        let paths = self.paths.get_or_init(|| {
            sole_owners(devices.iter().map(|device| device.nodes.iter().map(|node| node.as_path())))
        });
        let at_its_paths = leased.nodes.iter().filter_map(|node| *paths.get(node.as_path())?);
        found.extend(at_its_paths.filter(|at| are_one_device(&leased.nodes, &devices[*at].nodes)));

        let owners = self.numbers.get_or_init(|| sole_owners(numbers.iter().map(Vec::clone)));
        for (node, number) in leased.nodes.iter().zip(&leased.numbers) {
            // Parts of one card may be in two pools, and then have a node in common.
            let is_other_part = |at: &usize| {
                leased.pool != self.pool.name
                    && devices[*at].nodes.contains(node)
                    && !are_one_device(&leased.numbers, &numbers[*at])
            };
            found.extend(owners.get(number).copied().flatten().filter(|at| !is_other_part(at)));
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

/// For each node, the position of its device, unless several devices have it.
pub(crate) fn sole_owners<N: Eq + Hash>(
    devices: impl Iterator<Item = impl IntoIterator<Item = N>>,
) -> HashMap<N, Option<usize>> {
    let mut owners = HashMap::new();
    for (position, nodes) in devices.enumerate() {
        for node in nodes {
            let owner = owners.entry(node).or_insert(Some(position));
            *owner = owner.filter(|first| *first == position);
        }
    }
    owners
}
