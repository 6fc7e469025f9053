//! One claim, and where the devices of its pool stand towards it.

use super::availability::{Asked, Availability, When};
use super::device_set::DeviceSet;
use super::matching::{self, build_for};
use super::pool_view::PoolView;
use super::prospect::Prospect;
use super::slices::apart;
use super::snapshot::Snapshot;
use crate::model::{Build, Count, PoolDevices, ResolvedClaim, Waiter};

/// Each device that suits it is among `free`, `taken`, `cordoned` or `others`.
pub(crate) struct ClaimView<'a> {
    pub(crate) resolved: &'a ResolvedClaim,
    /// The position of its pool in the snapshot.
    pub(crate) pool: usize,
    /// How many devices it takes.
    pub(crate) count: usize,
    found: &'a PoolDevices,
    pub(crate) suited: DeviceSet,
    pub(super) free: DeviceSet,
    /// Those that are held. For all requests but the one that asks, also those that are kept for others.
    pub(super) taken: DeviceSet,
    /// It is empty for the request that asks, which is to be told of each mark.
    cordoned: DeviceSet,
    /// Those that needed a look of their own, in the pool's order.
    pub(super) others: Vec<(usize, Availability<'a>)>,
}

impl<'a> ClaimView<'a> {
    /// There is none if the snapshot lacks its pool.
    pub(super) fn new(
        snapshot: &Snapshot<'a>,
        pools: &[PoolView<'a>],
        waiter: &'a Waiter,
        prospect: &Prospect<'a>,
        resolved: &'a ResolvedClaim,
    ) -> Option<Self> {
        let pool = pools.iter().position(|view| view.pool.name == resolved.claim.pool)?;
        let (view, found) = (&pools[pool], pools[pool].pool);
        let is_lenient = found.policy.is_lenient_to(&waiter.owner);
        let mut suited = view.suited(&resolved.claim);
        if !is_lenient && resolved.builds.first().is_some_and(|it| !it.unfit.is_empty()) {
            let fits = |at: &usize| build_for(resolved, &found.devices()[*at]).is_some();
            suited = suited.into_iter().filter(fits).collect();
        }
        let (free, taken) = match resolved.failed[..] {
            [] => (
                suited.clone() & &view.groups.free,
                taken(snapshot, view, waiter, prospect, &suited),
            ),
            _ => Default::default(),
        };
        let cordoned = match snapshot.is_asking(waiter) {
            true => DeviceSet::default(),
            false => view.groups.cordoned.clone() & &suited,
        };
        let rest = suited.clone() - &free - &taken - &cordoned;
        let others = Vec::with_capacity(rest.len());
        let mut claim =
            Self { resolved, pool, count: 0, found, suited, free, taken, cordoned, others };
        let (shared, memory) = (resolved.claim.shared, resolved.claim.portion());
        for at in rest {
            let sha256 = claim.build(at).and_then(|build| build.ip.sha256.as_deref());
            let asked = Asked { snapshot, view, waiter, prospect, shared, memory, sha256 };
            claim.others.push((at, asked.availability(at, claim.has_failed(at) && !is_lenient)));
        }
        #[cfg(test)]
        if view.is_double_checked() {
            let sha256 = None;
            claim.check_groups(Asked { snapshot, view, waiter, prospect, shared, memory, sha256 });
        }
        claim.count = match resolved.claim.count {
            Count::Exactly(count) => count,
            Count::All => {
                let in_service = claim.alike() | &claim.those(Availability::is_in_service);
                apart(found.devices(), in_service.into_iter()).count().max(1)
            }
        };
        if snapshot.now < waiter.began.saturating_add(waiter.settle) {
            claim.spare_whole_devices();
        }
        Some(claim)
    }

    /// Has every test of the scheduler check that a look at each device would have said the same.
    #[cfg(test)]
    fn check_groups(&self, asked: Asked<'_, 'a>) {
        for at in self.alike() | &self.cordoned {
            match asked.availability(at, false) {
                Availability::Free => assert!(self.free.contains(at)),
                Availability::Held => assert!(self.taken.contains(at)),
                Availability::Kept(_) | Availability::InUse(_) => {
                    assert!(self.taken.contains(at) && asked.view.groups.kept.contains(at));
                }
                it @ Availability::Marked(_) => {
                    assert!(self.cordoned.contains(at) && it.when() == When::Later);
                }
                other => panic!("device {at} is in a group, but {other:?}"),
            }
        }
    }

    /// Replicas start together, and would take a card each while the first one's is being loaded.
    fn spare_whole_devices(&mut self) {
        let joining = self.those(|it| matches!(it, Availability::Joining)).len();
        let slots = || self.those(|it| matches!(it, Availability::Slot(_))).len();
        if joining > 0 && joining + slots() >= self.count {
            let free = std::mem::take(&mut self.free).into_iter();
            self.others.extend(free.map(|at| (at, Availability::Free)));
            self.others.sort_by_key(|(at, _)| *at);
            let whole = self.others.iter_mut().filter(|(_, it)| matches!(it, Availability::Free));
            whole.for_each(|(_, it)| *it = Availability::Spared);
        }
    }

    /// Those of `others` that stand like this.
    pub(super) fn those(&self, test: impl Fn(&Availability<'a>) -> bool) -> DeviceSet {
        self.others.iter().filter(|(_, it)| test(it)).map(|(at, _)| *at).collect()
    }

    /// Those in service that are not among `others`. None is booked.
    pub(super) fn alike(&self) -> DeviceSet {
        self.free.clone() | &self.taken
    }

    /// The devices that it could have by `when`.
    pub(crate) fn within(&self, when: When) -> DeviceSet {
        let near = self.those(|it| it.when() <= when) | &self.free;
        if when < When::Later { near } else { near | &self.taken | &self.cordoned }
    }

    /// The devices that it can wait for.
    pub(super) fn usable(&self) -> DeviceSet {
        let is_usable = |it: &Availability<'_>| {
            it.when() <= When::Later && it.is_in_service() && !matches!(it, Availability::Booked(_))
        };
        self.those(is_usable) | &self.free | &self.taken
    }

    /// The held devices that it may be the first to wait for. `view` is that of its pool.
    pub(super) fn contested(&self, view: &PoolView<'_>) -> DeviceSet {
        (self.taken.clone() - &view.groups.kept)
            | &self.those(|it| matches!(it, Availability::Held))
    }

    /// Where a device stands, if it suits the claim and is not among `cordoned`.
    pub(super) fn at(&self, position: usize) -> Option<Availability<'a>> {
        match self.others.binary_search_by_key(&position, |(at, _)| *at) {
            Ok(index) => Some(self.others[index].1),
            Err(_) if self.free.contains(position) => Some(Availability::Free),
            Err(_) => self.taken.contains(position).then_some(Availability::Held),
        }
    }

    /// Where each device of its pool stands, for a report. `view` is that of its pool.
    pub(crate) fn each(&self, view: &PoolView<'_>) -> Vec<Availability<'a>> {
        let mismatches = matching::mismatches(self.resolved, view).into_iter().enumerate();
        let stands =
            |(at, mismatch): (_, Option<_>)| self.at(at).or(mismatch.map(Availability::Mismatch));
        mismatches.map(|it| stands(it).expect("a device suits, or has a mismatch")).collect()
    }

    pub(super) fn has_failed(&self, device: usize) -> bool {
        self.resolved.failed.contains(&self.found.devices()[device].id)
    }

    /// The position of the build to load on a device. In a lenient pool, a card that didn't take the
    /// IP is the last resort, unprogrammed.
    pub(super) fn build_position(&self, device: usize) -> Option<usize> {
        let build = build_for(self.resolved, &self.found.devices()[device]);
        build.filter(|_| self.suited.contains(device) && !self.has_failed(device))
    }

    pub(crate) fn build(&self, device: usize) -> Option<&'a Build> {
        Some(&self.resolved.builds[self.build_position(device)?])
    }
}

/// Those of `suited` that the request can have only later, whatever else is known of them.
fn taken(
    snapshot: &Snapshot<'_>,
    view: &PoolView<'_>,
    waiter: &Waiter,
    prospect: &Prospect<'_>,
    suited: &DeviceSet,
) -> DeviceSet {
    // The request that asks is to be told what is in its way.
    let is_barred = !snapshot.is_asking(waiter) && !prospect.may_borrow(view.groups.lending);
    let kept = if is_barred { suited.clone() & &view.groups.kept } else { DeviceSet::default() };
    let mut held = (suited.clone() & &view.groups.held) - &kept;
    if !snapshot.supposed.ended.is_empty() {
        let stays = |at: &usize| !view.holders(*at).iter().any(|it| snapshot.is_over(it.0));
        held = held.into_iter().filter(stays).collect();
    }
    held | &kept
}
