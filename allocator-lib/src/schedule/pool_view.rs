//! One pool's devices, each with what the ledger and the marks say of it under any of its names.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::compact::{Few, Sparse};
use super::device_set::DeviceSet;
use super::index::Index;
use super::placement::Ranking;
use super::snapshot::Snapshot;
use super::tenure::{Leeway, Tenure};
use crate::model::{
    Account, Booking, Card, DeviceId, FormerHolder, Lease, LeaseId, LeasedDevice, LoadedIp, Mark,
    PoolDevices, Waiter,
};

/// A lease, with one of its devices.
pub(super) type Holding<'a> = (&'a Lease, &'a LeasedDevice);

/// The devices that stand alike towards every request.
#[derive(Default)]
pub(super) struct Groups {
    /// Those with no mark, fault, booking, heir, slices or holder that is about to come back. The
    /// next three are among these.
    pub(super) plain: DeviceSet,
    /// Any request that they suit can have them.
    pub(super) free: DeviceSet,
    /// Their holders leave no room for anybody.
    pub(super) held: DeviceSet,
    /// They are kept for a waiter that no sharer may follow.
    pub(super) kept: DeviceSet,
    /// They wait for an operator, and for nothing else.
    pub(super) cordoned: DeviceSet,
    /// The best terms on which any of those is lent.
    pub(super) lending: Lending,
}

/// What claims that name no device have asked for, and the devices that suit each.
#[derive(Default)]
pub(super) struct Suited(pub(super) RefCell<BTreeMap<Wishes, DeviceSet>>);

/// A model, a profile and a board, the least memory, and whether it is to share.
type Wishes = ([Option<String>; 3], Option<u64>, bool);

/// A lease's place in the ledger, and how many devices it has in one pool.
type Counted = (usize, usize);

pub(crate) struct PoolView<'a> {
    pub(crate) pool: &'a PoolDevices,
    /// What there is to say of each device besides its holders, by its position.
    pub(crate) devices: Sparse<DeviceView<'a>>,
    holders: Vec<Few<Holding<'a>>>,
    cards: Option<&'a BTreeMap<DeviceId, Card>>,
    /// The lease under which the vendor is cleaning up the whole pool.
    pub(crate) closed_by: Option<&'a Lease>,
    /// The bookings that have devices here, and those devices.
    pub(super) bookings: Vec<Slot<'a>>,
    pub(super) booked: DeviceSet,
    /// The bookings that may not find all their devices here free, or only at the cost of an heir.
    pub(super) at_risk: Vec<Slot<'a>>,
    pub(super) on_demand: DeviceSet,
    pub(super) groups: Groups,
    /// The position of each id, if anybody in the queue names one.
    ids: HashMap<&'a str, usize>,
    /// The rest is what the first request to need it has worked out, for those behind it.
    pub(super) suited: Suited,
    leeways: RefCell<HashMap<LeaseId, Leeway>>,
    users: OnceCell<BTreeMap<Account, Vec<Counted>>>,
    pub(super) ranking: OnceCell<Ranking>,
}

#[derive(Default)]
pub(crate) struct DeviceView<'a> {
    pub(crate) mark: Option<&'a Mark>,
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
    /// One for each of the snapshot's pools, with no bookings or groups yet.
    pub(super) fn all(snapshot: &Snapshot<'a>) -> Vec<Self> {
        let mut views: Vec<_> = snapshot.pools.iter().map(|it| Self::new(snapshot, it)).collect();
        let (ledger, index) = (&snapshot.state.ledger, Index::new(snapshot.pools));
        let mut found = Vec::new();
        for lease in &ledger.leases {
            for leased in &lease.devices {
                index.find(leased, &mut found);
                found.iter().for_each(|&(pool, at)| views[pool].holders[at].push((lease, leased)));
            }
            if let Some(pool) = lease.whole_pool.as_ref().and_then(|name| index.pool(name)) {
                views[pool].closed_by.get_or_insert(lease);
            }
        }
        for former in &ledger.former {
            for had in &former.devices {
                if let Some((pool, at)) = index.by_name(&had.pool, &had.id) {
                    views[pool].devices[at].former.push((former, had.shared));
                }
            }
        }
        for (id, turn) in ledger.turns.iter().filter(|(_, turn)| !turn.inherits.is_empty()) {
            let Some(heir) = snapshot.present(id) else { continue };
            for (pool, at) in turn.inherits.iter().filter_map(|it| index.by_name(&it.pool, &it.id))
            {
                views[pool].devices[at].heir.get_or_insert(heir);
            }
        }
        let claims = ledger.waiting.iter().flat_map(|waiter| &waiter.claims).map(|it| &it.claim);
        for pool in claims.filter(|it| !it.ids.is_empty()).filter_map(|it| index.pool(&it.pool)) {
            if views[pool].ids.is_empty() {
                views[pool].ids = index.ids(pool).clone();
            }
        }
        views.iter_mut().for_each(|view| view.spread_over_slices(snapshot.now));
        views
    }

    fn new(snapshot: &Snapshot<'a>, pool: &'a PoolDevices) -> Self {
        let (marks, mut devices) = (&snapshot.state.marks, Sparse::<DeviceView<'a>>::default());
        let all = || pool.devices().iter().enumerate();
        if marks.iter().next().is_some() {
            for ((at, device), numbers) in all().zip(&pool.numbers) {
                if let Some(mark) = marks.on(&pool.name, device, numbers) {
                    devices[at].mark = Some(mark);
                }
            }
        }
        Self {
            pool,
            devices,
            holders: vec![Few::default(); pool.devices().len()],
            cards: snapshot.state.ledger.cards.get(&pool.name),
            closed_by: None,
            bookings: Vec::new(),
            booked: DeviceSet::default(),
            at_risk: Vec::new(),
            on_demand: all().filter(|(_, it)| it.is_on_demand()).map(|(at, _)| at).collect(),
            groups: Groups::default(),
            ids: HashMap::new(),
            suited: Suited::default(),
            leeways: RefCell::default(),
            users: OnceCell::new(),
            ranking: OnceCell::new(),
        }
    }

    /// Whoever has a device that is made on demand, or is in line for it, is in the way of all that it
    /// overlaps. So is a mark, as a failed clean-up may have left the device there.
    fn spread_over_slices(&mut self, now: Duration) {
        let own = |at: usize| {
            let DeviceView { mark, former, heir, .. } = &self.devices[at];
            let awaited = former.iter().filter(|(it, _)| it.is_awaited(now)).copied();
            (at, self.holders[at].clone(), *mark, awaited.collect::<Vec<_>>(), *heir)
        };
        let own: Vec<_> = self.on_demand.iter().map(own).collect();
        for (at, holders, mark, awaited, heir) in own {
            if holders.is_empty() && mark.is_none() && awaited.is_empty() && heir.is_none() {
                continue;
            }
            for other in self.overlapping(at).filter(|other| *other != at) {
                holders.iter().for_each(|holding| self.holders[other].push(*holding));
                let other = &mut self.devices[other];
                other.former.extend(&awaited);
                (other.mark, other.heir) = (other.mark.or(mark), other.heir.or(heir));
            }
        }
    }

    /// How many devices it has.
    pub(crate) fn size(&self) -> usize {
        self.holders.len()
    }

    /// The position of the device that a user means by `name`.
    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.ids.get(name).copied().or_else(|| self.pool.inventory.position(name))
    }

    /// Every lease that has a device or one that it overlaps, those that are over too.
    pub(crate) fn holders(&self, position: usize) -> &[Holding<'a>] {
        &self.holders[position]
    }

    /// Where each of those stands in time.
    pub(crate) fn tenures(
        &self,
        snapshot: &Snapshot<'_>,
        position: usize,
    ) -> impl Iterator<Item = Tenure<'a>> {
        self.holders(position).iter().map(move |(lease, _)| {
            // Finding a lease's leeway takes a look at all its devices.
            let known = self.leeways.borrow().get(&lease.id).copied();
            let leeway = known.unwrap_or_else(|| {
                let leeway = Leeway::of_lease(snapshot, lease);
                self.leeways.borrow_mut().insert(lease.id.clone(), leeway);
                leeway
            });
            Tenure::new(snapshot, lease, leeway)
        })
    }

    /// The leases that count against a user's cap, each with how many devices it has here.
    pub(super) fn held_by(
        &self,
        snapshot: &Snapshot<'a>,
        account: &Account,
    ) -> impl Iterator<Item = (&'a Lease, usize)> {
        let leases = &snapshot.state.ledger.leases;
        let users = self.users.get_or_init(|| {
            let mut users = BTreeMap::<_, Vec<_>>::new();
            for (place, lease) in leases.iter().enumerate() {
                let here = lease.in_pool(&self.pool.name).count();
                if here > 0 && lease.counts_against(&lease.account) {
                    users.entry(lease.account.clone()).or_default().push((place, here));
                }
            }
            users
        });
        users.get(account).into_iter().flatten().map(|(place, here)| (&leases[*place], *here))
    }

    /// Whether a test is to check each short cut against the long way. The benchmark's pools are larger.
    #[cfg(test)]
    pub(super) fn is_double_checked(&self) -> bool {
        self.size() < 100
    }

    pub(super) fn card(&self, position: usize) -> Option<&'a Card> {
        self.cards?.get(&self.pool.devices()[position].id)
    }

    /// Whether a process without a lease keeps a device from being granted.
    pub(crate) fn is_occupied(&self, position: usize) -> bool {
        self.pool.policy.skip_open && !self.pool.unleased_pids(position).is_empty()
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
        self.devices[position].mark.is_none()
            && (self.pool.fault(position).is_none() || !self.holders(position).is_empty())
    }

    pub(super) fn is_held_by(&self, position: usize, lease: &Lease) -> bool {
        self.holders(position).iter().any(|(holder, _)| holder.id == lease.id)
    }

    /// The best guess at what the card at `position` holds.
    pub(crate) fn loaded(&self, position: usize) -> Option<&'a LoadedIp> {
        let device = &self.pool.devices()[position];
        match self.card(position) {
            Some(card) => card.design.guess(device, self.pool.is_fresh),
            None => device.ip.as_ref(),
        }
    }

    /// The devices that must be inspected before one of them is granted.
    pub(super) fn uninspected(&self) -> Vec<usize> {
        let is_open = |position: &usize| {
            self.holders(*position).is_empty()
                && self.pool.devices()[*position].healthy
                && self.devices[*position].mark.is_none()
                && !self.pool.conditions.contains_key(position)
        };
        if self.pool.needs_inspection {
            (0..self.size()).filter(is_open).collect()
        } else {
            Vec::new()
        }
    }

    /// The leases that have anything here, each as often as it has.
    pub(super) fn leases(&self) -> impl Iterator<Item = &'a Lease> {
        let holders = self.holders.iter().flat_map(|holders| holders.iter());
        holders.map(|(lease, _)| *lease).chain(self.closed_by)
    }
}
