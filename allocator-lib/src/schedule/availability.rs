//! Where one device stands towards a claim: free for it, or what is in the way.

use super::matching::Mismatch;
use super::pool_view::{Holding, Kept, PoolView, Sharers, Slot};
use super::prospect::Prospect;
use super::snapshot::Snapshot;
use crate::model::{LeaseState, Mark, MarkKind, Owner, Stage, Waiter};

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

pub(super) fn is_stuck((lease, _): &Holding<'_>) -> bool {
    lease.ending.as_ref().is_some_and(|ending| ending.stage == Stage::Stuck)
}

/// What is asked of a device that suits a claim. The [`Groups`](super::pool_view::Groups) are those
/// for which the answer is known without asking, so a new rule here may need a word there.
pub(super) struct Asked<'s, 'a> {
    pub(super) snapshot: &'s Snapshot<'a>,
    pub(super) view: &'s PoolView<'a>,
    pub(super) waiter: &'a Waiter,
    pub(super) prospect: &'s Prospect<'a>,
    pub(super) shared: bool,
    pub(super) memory: Option<u64>,
    pub(super) sha256: Option<&'a str>,
}

impl<'a> Asked<'_, 'a> {
    pub(super) fn availability(&self, position: usize, has_failed: bool) -> Availability<'a> {
        match self.view.devices[position].mark {
            Some(mark) if self.view.holders(position).iter().any(is_stuck) => {
                Availability::Stuck(mark)
            }
            Some(mark) => Availability::Marked(mark),
            None if has_failed => Availability::Failed,
            None => self.unmarked(position),
        }
    }

    fn unmarked(&self, position: usize) -> Availability<'a> {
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
        let awaited = || device.former.iter().filter(|it| it.0.is_awaited(self.snapshot.now));
        // A sharer that comes back needs only a slot.
        let in_the_way = awaited().find(|(_, shared)| !(*shared && self.shared));
        let in_the_way = in_the_way.filter(|_| !self.prospect.has_booked(device));
        match by_holders {
            Availability::Held => by_holders,
            Availability::Free if self.view.is_occupied(position) => {
                Availability::InUse(pool.unleased_pids(position))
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
        let (holders, live) = (self.view.holders(position), || self.live(position));
        let is_alike = |(lease, leased): &Holding<'_>| {
            leased.shared
                && leased.sha256.as_deref() == self.sha256
                && lease.state() != LeaseState::Ending
        };
        let has_room = self.has_room(position, Sharers::default());
        match live().count() {
            1.. if !has_room || !live().all(is_alike) => Availability::Held,
            count if count < holders.len() || self.view.closed_by.is_some() => {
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
        let (view, live) = (self.view, || self.live(position));
        self.shared
            && live().count() + ahead.count < view.pool.policy.max_shared
            && view.portion(position, self.memory).saturating_add(ahead.memory)
                <= view.memory_left(position, live().map(|(_, leased)| *leased))
    }

    fn live(&self, position: usize) -> impl Iterator<Item = &Holding<'a>> {
        self.view.holders(position).iter().filter(|(lease, _)| !self.snapshot.is_over(lease))
    }
}
