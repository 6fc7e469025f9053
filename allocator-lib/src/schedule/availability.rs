//! Where each device stands towards a claim: free for it, or what is in the way.

use super::matching::{Mismatch, suits};
use super::pool_view::{DeviceView, Kept, PoolView, Sharers, Slot};
use super::prospect::Prospect;
use super::slices::apart;
use super::snapshot::Snapshot;
use crate::model::{
    Build, Count, Lease, LeaseState, LeasedDevice, Mark, MarkKind, Owner, ResolvedClaim, Stage,
    Waiter,
};

#[derive(Debug, Clone, Copy)]
pub(crate) enum Availability<'a> {
    Free,
    /// It has a slot to spare, beside this many holders.
    Slot(usize),
    /// It is being cleaned up.
    Settling,
    /// It will have a slot once its first sharer has it, and has loaded their IP.
    Joining,
    /// It is free, and stays whole because the claim can soon join other sharers.
    Spared,
    Held,
    Kept(&'a Waiter),
    /// The request might still have it when this booking begins.
    Booked(Slot<'a>),
    /// Its last holder is about to be started again.
    Awaited(&'a Owner),
    /// These processes are using it without a lease.
    InUse(&'a [u32]),
    Marked(&'a Mark),
    /// It is quarantined until a holder that has outlived its kill is gone.
    Stuck(&'a Mark),
    Unhealthy(&'a str),
    /// This request has already failed to program it.
    Failed,
    Mismatch(Mismatch<'a>),
}

/// How long it could take until a claim can have a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum When {
    Now,
    Soon,
    Later,
    Never,
}

impl Availability<'_> {
    pub(crate) fn when(&self) -> When {
        match self {
            Self::Free | Self::Slot(_) => When::Now,
            Self::Settling | Self::Joining | Self::Spared => When::Soon,
            Self::Held | Self::Kept(_) | Self::Awaited(_) | Self::InUse(_) | Self::Booked(_) => {
                When::Later
            }
            Self::Stuck(_) => When::Later,
            Self::Marked(mark) if mark.kind == MarkKind::Cordoned => When::Later,
            Self::Marked(_) | Self::Unhealthy(_) | Self::Failed | Self::Mismatch(_) => When::Never,
        }
    }

    /// Whether it suits the claim, and neither an operator nor a fault keeps it from work.
    pub(super) fn is_in_service(&self) -> bool {
        !matches!(self, Self::Marked(_) | Self::Stuck(_) | Self::Unhealthy(_) | Self::Mismatch(_))
    }
}

/// One claim, and the devices of its pool.
pub(crate) struct ClaimView<'a> {
    pub(crate) resolved: &'a ResolvedClaim,
    /// The position of its pool in the snapshot.
    pub(crate) pool: usize,
    /// How many devices it takes.
    pub(crate) count: usize,
    pub(crate) devices: Vec<Availability<'a>>,
    /// For each device, the position of the build to load there.
    pub(crate) builds: Vec<Option<usize>>,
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
        let (view, mut devices, mut builds) = (&pools[pool], Vec::new(), Vec::new());
        let is_lenient = view.pool.policy.is_lenient_to(&waiter.owner);
        for (position, suit) in suits(resolved, view.pool, is_lenient).into_iter().enumerate() {
            let has_failed = resolved.failed.contains(&view.pool.devices()[position].id);
            // In a lenient pool, a card that didn't take the IP is the last resort, unprogrammed.
            let build = suit.ok().flatten().filter(|_| !has_failed);
            let sha256 = build.and_then(|it| resolved.builds[it].ip.sha256.as_deref());
            let (shared, memory) = (resolved.claim.shared, resolved.claim.portion());
            let asked = Asked { snapshot, view, waiter, prospect, shared, memory, sha256 };
            builds.push(build);
            devices.push(match (suit, view.devices[position].mark) {
                (Err(mismatch), _) => Availability::Mismatch(mismatch),
                (_, Some(mark)) if view.devices[position].holders.iter().any(is_stuck) => {
                    Availability::Stuck(mark)
                }
                (_, Some(mark)) => Availability::Marked(mark),
                _ if has_failed && !is_lenient => Availability::Failed,
                _ => asked.availability(position),
            });
        }
        let count = match resolved.claim.count {
            Count::Exactly(count) => count,
            Count::All => {
                let in_service = (0..devices.len()).filter(|at| devices[*at].is_in_service());
                apart(view.pool.devices(), in_service).len().max(1)
            }
        };
        if snapshot.now < waiter.began.saturating_add(waiter.settle) {
            spare_whole_devices(&mut devices, count);
        }
        Some(Self { resolved, pool, count, devices, builds })
    }

    /// The devices that it could have by `when`.
    pub(crate) fn within(&self, when: When) -> impl Iterator<Item = usize> {
        let all = self.devices.iter().enumerate();
        all.filter(move |(_, it)| it.when() <= when).map(|(position, _)| position)
    }

    pub(crate) fn build(&self, device: usize) -> Option<&'a Build> {
        Some(&self.resolved.builds[self.builds[device]?])
    }
}

fn is_stuck((lease, _): &(&Lease, &LeasedDevice)) -> bool {
    lease.ending.as_ref().is_some_and(|ending| ending.stage == Stage::Stuck)
}

/// Replicas start together, and would take a card each while the first one's is being loaded.
fn spare_whole_devices(devices: &mut [Availability<'_>], count: usize) {
    let number = |test: fn(&&Availability<'_>) -> bool| devices.iter().filter(test).count();
    let joining = number(|it| matches!(it, Availability::Joining));
    if joining > 0 && joining + number(|it| matches!(it, Availability::Slot(_))) >= count {
        let whole = devices.iter_mut().filter(|it| matches!(it, Availability::Free));
        whole.for_each(|it| *it = Availability::Spared);
    }
}

/// What is asked of a device that suits a claim.
struct Asked<'s, 'a> {
    snapshot: &'s Snapshot<'a>,
    view: &'s PoolView<'a>,
    waiter: &'a Waiter,
    prospect: &'s Prospect<'a>,
    shared: bool,
    memory: Option<u64>,
    sha256: Option<&'a str>,
}

impl<'a> Asked<'_, 'a> {
    fn availability(&self, position: usize) -> Availability<'a> {
        let (pool, device) = (self.view.pool, &self.view.devices[position]);
        let by_holders = self.by_holders(position);
        if let Some(slot) = self.prospect.clash(device) {
            return Availability::Booked(slot);
        } else if let Some(fault) = pool.fault(position) {
            // A card in use, or in mid-reset, can look broken. So it is judged once it is free.
            return match by_holders {
                Availability::Free => Availability::Unhealthy(fault),
                // But nobody is ended on the chance that it is sound.
                Availability::Settling if !self.snapshot.supposed.ended.is_empty() => {
                    Availability::Unhealthy(fault)
                }
                Availability::Settling => by_holders,
                _ => Availability::Held,
            };
        }
        let users = pool.unleased_pids(position);
        let awaited = || device.former.iter().filter(|it| it.0.is_awaited(self.snapshot.now));
        // A sharer that comes back needs only a slot.
        let in_the_way = awaited().find(|(_, shared)| !(*shared && self.shared));
        let in_the_way = in_the_way.filter(|_| !self.prospect.has_booked(device));
        match by_holders {
            Availability::Held => by_holders,
            Availability::Free if pool.policy.skip_open && !users.is_empty() => {
                Availability::InUse(users)
            }
            _ if device.heir.is_some() => match device.heir {
                Some(heir) if heir.id != self.waiter.id => Availability::Kept(heir),
                _ => by_holders,
            },
            // Those who come back go ahead of the queue.
            _ if awaited().any(|(former, _)| former.is(&self.waiter.owner)) => by_holders,
            _ => match (in_the_way, device.kept) {
                (Some((former, _)), _) => Availability::Awaited(&former.owner),
                (None, Some(kept)) if self.prospect.may_borrow(kept.lending) => by_holders,
                (None, Some(kept)) => self.behind(kept, position, by_holders),
                (None, None) => by_holders,
            },
        }
    }

    fn by_holders(&self, position: usize) -> Availability<'a> {
        let device = &self.view.devices[position];
        let live = || self.live(device);
        let is_alike = |(lease, leased): &(&Lease, &LeasedDevice)| {
            leased.shared
                && leased.sha256.as_deref() == self.sha256
                && lease.state() != LeaseState::Ending
        };
        let has_room = self.has_room(position, Sharers::default());
        match live().count() {
            1.. if !has_room || !live().all(is_alike) => Availability::Held,
            count if count < device.holders.len() || self.view.closed_by.is_some() => {
                Availability::Settling
            }
            0 => Availability::Free,
            // Only the first sharer loads a card, and nobody joins it before it is done.
            _ if live().all(|(lease, _)| lease.is_being_made()) => Availability::Joining,
            count => Availability::Slot(count),
        }
    }

    /// Sharers follow a waiter that is about to get a slot, as far as the slots go.
    fn behind(
        &self,
        kept: Kept<'a>,
        position: usize,
        by_holders: Availability<'a>,
    ) -> Availability<'a> {
        let has_room = |it: Sharers<'_>| it.sha256 == self.sha256 && self.has_room(position, it);
        match by_holders {
            _ if !kept.sharers.is_some_and(has_room) => Availability::Kept(kept.waiter),
            Availability::Slot(_) => by_holders,
            _ => Availability::Joining,
        }
    }

    /// Whether it is a sharer for which the holders, and those `ahead`, leave a slot and its memory.
    fn has_room(&self, position: usize, ahead: Sharers<'_>) -> bool {
        let (view, live) = (self.view, || self.live(&self.view.devices[position]));
        self.shared
            && live().count() + ahead.count < view.pool.policy.max_shared
            && view.portion(position, self.memory).saturating_add(ahead.memory)
                <= view.memory_left(position, live().map(|(_, leased)| *leased))
    }

    fn live<'d>(
        &'d self,
        device: &'d DeviceView<'a>,
    ) -> impl Iterator<Item = &'d (&'a Lease, &'a LeasedDevice)> {
        device.holders.iter().filter(|(lease, _)| !self.snapshot.is_over(lease))
    }
}
