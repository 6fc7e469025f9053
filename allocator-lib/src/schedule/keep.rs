//! What is kept for a waiter, so that later and smaller requests can't starve it.
//!
//! Waiters hold nothing, so they can't deadlock. Each only keeps devices from those behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::availability::{Availability, When};
use super::claim_view::ClaimView;
use super::decision::{Decision, Reason, Shortage, Way};
use super::device_set::DeviceSet;
use super::pool_view::{Kept, Lending, PoolView, Sharers};
use super::slices::apart;
use super::tenure::MARGIN;
use crate::model::numa::Binding;
use crate::model::{Account, LeaseId, Waiter};

/// What the waiters so far have a claim to, besides the devices that are kept for them.
#[derive(Default)]
pub(super) struct Claimed<'a> {
    /// How many devices each user waits for, by the pool's position.
    awaited: BTreeMap<(&'a Account, usize), usize>,
    /// Room on NUMA nodes.
    pub(super) rooms: Vec<Binding>,
    /// The leases that they are to end.
    pub(super) ends: BTreeSet<&'a LeaseId>,
}

impl<'a> Claimed<'a> {
    pub(super) fn awaited(&self, waiter: &Waiter, pool: usize) -> usize {
        self.awaited.get(&(&waiter.account, pool)).copied().unwrap_or(0)
    }

    /// Keeps from those behind `waiter` what `decision` makes due to it.
    pub(super) fn keep(
        &mut self,
        pools: &mut [PoolView<'a>],
        waiter: &'a Waiter,
        claims: &[ClaimView<'a>],
        (decision, way): (&Decision<'a>, Option<&Way<'a>>),
    ) {
        match decision {
            Decision::Grant(plan) => {
                for pick in &plan.picks {
                    self.count(waiter, pick.pool, 1);
                    keep_device(pools, waiter, &claims[pick.claim], pick.device, None);
                }
                self.rooms.extend(plan.numa.clone());
            }
            Decision::Wait(wait) => {
                self.ends.extend(wait.ends.iter().map(|end| &end.lease.id));
                self.keep_for_later(pools, waiter, claims, &wait.shortage, way);
            }
            _ => {}
        }
    }

    fn keep_for_later(
        &mut self,
        pools: &mut [PoolView<'a>],
        waiter: &'a Waiter,
        claims: &[ClaimView<'a>],
        shortage: &Shortage,
        way: Option<&Way<'a>>,
    ) {
        let inherits = way.and_then(|way| way.inherits.as_ref());
        if matches!(shortage.reason, Reason::Booking) && inherits.is_none() {
            return;
        }
        let usable = |claim: &ClaimView<'a>| match inherits {
            Some(all) => {
                claim.usable()
                    & &all.iter().filter(|it| it.0 == claim.pool).map(|it| it.1).collect()
            }
            None => claim.usable(),
        };
        let claims = shortage.claims.iter().map(|claim| &claims[*claim]);
        let mut claims: Vec<_> = claims.map(|claim| (claim, usable(claim))).collect();
        for (claim, _) in &claims {
            for device in claim.those(|it| matches!(it, Availability::Unhealthy(_))) {
                keep_device(pools, waiter, claim, device, Some(Lending::default()));
            }
        }
        // One that a cordon, a booking or its user's cap holds back would keep devices idle for nothing.
        // It does keep its place under the cap, or the user's own later requests could starve it.
        if claims.iter().any(|(claim, usable)| usable.len() < claim.count) {
            return;
        }
        claims.iter().for_each(|(claim, _)| self.count(waiter, claim.pool, claim.count));
        if matches!(shortage.reason, Reason::UserCap { .. }) {
            return;
        }
        self.rooms.extend(shortage.room.as_deref().cloned());

        let is_first = claims.iter().all(|(claim, usable)| {
            usable.iter().all(|at| !pools[claim.pool].devices[at].is_anothers(waiter))
        });
        let lending = lending(waiter, shortage, way, is_first);

        // Just enough for a claim that could be met now or soon, and otherwise all that it could use.
        claims.sort_by_key(|(_, usable)| usable.len());
        let mut ours = BTreeMap::<usize, DeviceSet>::new();
        for (claim, usable) in claims {
            let (view, ours) = (&pools[claim.pool], ours.entry(claim.pool).or_default());
            let usable = usable - ours;
            let kept = match best(view, claim, &usable) {
                Some(best) => {
                    ours.extend(best.iter().flat_map(|device| view.overlapping(device)));
                    best
                }
                // Keeping those a second time would change nothing.
                None if lending.is_some() => usable - &view.groups.kept,
                None => usable,
            };
            for device in kept {
                keep_device(pools, waiter, claim, device, lending);
            }
        }
    }

    fn count(&mut self, waiter: &'a Waiter, pool: usize, count: usize) {
        if !waiter.owner.is_maintenance() {
            *self.awaited.entry((&waiter.account, pool)).or_default() += count;
        }
    }
}

/// Just enough of `usable` for a claim, if it can have them soon. Slots come first.
fn best(view: &PoolView<'_>, claim: &ClaimView<'_>, usable: &DeviceSet) -> Option<DeviceSet> {
    let slots = claim.those(|it| matches!(it, Availability::Slot(_) | Availability::Joining));
    let now = claim.within(When::Now) - &slots;
    let soon = claim.within(When::Soon) - &slots - &now;
    let near = [slots, now, soon].into_iter().flat_map(|it| it & usable);
    let best: DeviceSet = apart(view.pool.devices(), near).take(claim.count).collect();
    (best.len() == claim.count).then_some(best)
}

/// Whether devices stand idle for a request that waits for more.
pub(super) fn keeps_free(claims: &[ClaimView<'_>], shortage: &Shortage) -> bool {
    let claims = || shortage.claims.iter().map(|claim| &claims[*claim]);
    matches!(shortage.reason, Reason::Devices { .. })
        && claims().all(|claim| claim.usable().len() >= claim.count)
        && claims().any(|claim| !claim.within(When::Now).is_empty())
}

/// Backfill: on what terms others may use what is kept for `waiter`. There are none if it is about
/// to be served. Its way tells its start only if it `is_first` in line for all that it could use.
fn lending(
    waiter: &Waiter,
    shortage: &Shortage,
    way: Option<&Way<'_>>,
    is_first: bool,
) -> Option<Lending> {
    // A low waiter could not end a borrower.
    let lends = matches!(shortage.reason, Reason::Devices { .. })
        && !waiter.terms.is_low()
        && way.is_none_or(|way| way.inherits.is_none());
    let gives_up = waiter.began.saturating_add(waiter.wait).saturating_sub(MARGIN);
    let start = way.map(|way| way.start);
    let lending = Lending {
        until: start.filter(|_| is_first).unwrap_or_default(),
        low_until: start.unwrap_or(Duration::MAX).min(gives_up),
    };
    (shortage.when != When::Soon).then(|| if lends { lending } else { Lending::default() })
}

/// There is no `lending` if the waiter is about to be served. Only then may other sharers follow it.
fn keep_device<'a>(
    pools: &mut [PoolView<'a>],
    waiter: &'a Waiter,
    claim: &ClaimView<'a>,
    device: usize,
    lending: Option<Lending>,
) {
    let is_due = lending.is_none();
    let sha256 = claim.build(device).and_then(|build| build.ip.sha256.as_deref());
    let takes_a_slot = is_due
        && claim.resolved.claim.shared
        && claim.at(device).is_some_and(|it| it.when() <= When::Soon);
    let view = &mut pools[claim.pool];
    let portion = view.portion(device, claim.resolved.claim.portion());
    for at in view.overlapping(device) {
        let kept = view.devices[at].kept.get_or_insert(Kept {
            waiter,
            sharers: Some(Sharers { sha256, ..Sharers::default() }),
            lending: lending.unwrap_or_default(),
        });
        if is_due {
            kept.lending = Lending::default();
        }
        kept.sharers = kept.sharers.filter(|_| takes_a_slot).map(|ahead| Sharers {
            count: ahead.count + 1,
            memory: ahead.memory.saturating_add(portion),
            ..ahead
        });
        view.groups.keep(at, kept);
    }
}
