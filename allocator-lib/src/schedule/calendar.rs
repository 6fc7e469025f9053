//! The calendar: which devices stand ready for each booking.
//!
//! A booking is for a count, so its devices are chosen anew at every decision. They are those that
//! others miss least, and it moves off a device that is cordoned or held for too long.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::device_set::DeviceSet;
use super::pool_view::{PoolView, Slot};
use super::slices::apart;
use super::snapshot::Snapshot;
use super::tenure::Tenure;
use crate::model::{Account, Booking, Claim, Count, Lease, Ledger, PoolName, Waiter};

/// How often the bookings of a pool are placed again, in search of a better way.
const RETRIES: usize = 16;

impl<'a> Slot<'a> {
    pub(super) fn new(snapshot: &Snapshot<'_>, booking: &'a Booking) -> Self {
        let (from, until) = (snapshot.since_boot(booking.from), snapshot.since_boot(booking.until));
        Self { booking, from, until }
    }

    pub(super) fn is(&self, other: &Slot<'_>) -> bool {
        self.booking.name == other.booking.name
    }

    pub(crate) fn overlaps(&self, from: Duration, until: Duration) -> bool {
        from < self.until && self.from < until
    }

    /// Whether the request would take it up.
    fn is_due_to(&self, waiter: &Waiter, now: Duration) -> bool {
        (waiter.terms.booking.is_some() || self.from <= now) && is_meant_for(self.booking, waiter)
    }

    pub(super) fn is_taken_by(&self, lease: &Lease) -> bool {
        lease.terms.booking.as_ref() == Some(&self.booking.name)
    }
}

/// Whether a booking has neither ended nor lapsed. It doesn't lapse while its user waits for it.
pub(crate) fn is_live(
    booking: &Booking,
    ledger: &Ledger,
    clocks: (SystemTime, Duration),
    lapse_after: Duration,
) -> bool {
    let has_it = |lease: &Lease| lease.terms.booking.as_ref() == Some(&booking.name);
    let waits = |waiter: &Waiter| {
        waiter.since < booking.ends(clocks, lapse_after) && is_meant_for(booking, waiter)
    };
    let is_wanted = || ledger.leases.iter().any(has_it) || ledger.waiting.iter().any(waits);
    !booking.is_over(clocks, lapse_after) || (clocks.0 < booking.until && is_wanted())
}

/// Whether a request names the booking and may, or names none and is its user's and fits in it.
pub(super) fn is_meant_for(booking: &Booking, waiter: &Waiter) -> bool {
    let may = match &waiter.terms.booking {
        Some(name) => *name == booking.name && may_name(booking, waiter),
        None if waiter.terms.is_low() || waiter.owner.is_maintenance() => false,
        None => {
            booking.account == waiter.account
                && booking.user == waiter.user
                && fits(booking, waiter)
        }
    };
    may && waiter.pools().any(|pool| booking.claims.iter().any(|claim| claim.pool == *pool))
}

/// Whether a request wants no more of the booking's pools than is booked.
fn fits(booking: &Booking, waiter: &Waiter) -> bool {
    fn total<'c>(claims: impl Iterator<Item = &'c Claim>, pool: &PoolName) -> usize {
        let count = |claim: &Claim| match claim.count {
            Count::Exactly(count) => count,
            Count::All => usize::MAX,
        };
        claims.filter(|claim| claim.pool == *pool).map(count).fold(0, usize::saturating_add)
    }
    booking.claims.iter().all(|Claim { pool, .. }| {
        total(waiter.claims.iter().map(|it| &it.claim), pool) <= total(booking.claims.iter(), pool)
    })
}

pub(crate) fn may_name(booking: &Booking, waiter: &Waiter) -> bool {
    booking.account == waiter.account
        || match &waiter.caller {
            Some(caller) => caller.may_change(&booking.account),
            // Whoever can start root's containers is as good as root.
            None => waiter.account.is_shared() && booking.account == Account::Uid(0),
        }
}

/// The live bookings, the earliest first.
pub(crate) fn slots<'a>(snapshot: &Snapshot<'a>) -> Vec<Slot<'a>> {
    let (state, lapse_after) = (snapshot.state, snapshot.rules.host().lapse_after);
    let clocks = (snapshot.wall, snapshot.now);
    let live = state.bookings.iter().filter(|it| is_live(it, &state.ledger, clocks, lapse_after));
    let mut slots: Vec<_> = live.map(|booking| Slot::new(snapshot, booking)).collect();
    slots.sort_by_key(|slot| slot.booking.from);
    slots
}

/// One claim of a booking.
#[derive(Clone)]
pub(super) struct Want<'a> {
    pub(super) slot: Slot<'a>,
    pub(super) count: usize,
    /// The devices that would do, each with how much the queue would miss it.
    pub(super) devices: Vec<(usize, isize)>,
}

/// The claims of `slot` on the pool of `view`, those with the least choice first.
pub(super) fn wants<'a>(
    snapshot: &Snapshot<'_>,
    view: &PoolView<'_>,
    slot: Slot<'a>,
) -> Vec<Want<'a>> {
    let is_here = |claim: &&Claim| claim.pool == view.pool.name;
    if !slot.booking.claims.iter().any(|claim| is_here(&claim)) {
        return Vec::new();
    }
    let mut missed = vec![0; view.size()];
    for waiter in snapshot.everyone() {
        let claims = waiter.claims.iter().map(|it| &it.claim).filter(is_here);
        for claim in claims.filter(|it| it.is_choosy()) {
            let weight = if slot.is_due_to(waiter, snapshot.now) { -1000 } else { 1 };
            view.suited(claim).into_iter().for_each(|device| missed[device] += weight);
        }
    }
    let want = |claim: &Claim| {
        let devices: Vec<_> = view.suited(claim).into_iter().map(|at| (at, missed[at])).collect();
        let count = match claim.count {
            Count::Exactly(count) => count,
            Count::All => {
                let in_service = devices.iter().map(|it| it.0).filter(|at| view.is_in_service(*at));
                apart(view.pool.devices(), in_service).count().max(1)
            }
        };
        Want { slot, count, devices }
    };
    let mut wants: Vec<_> = slot.booking.claims.iter().filter(is_here).map(want).collect();
    wants.sort_by_key(|want| want.devices.len());
    wants
}

/// The bookings of one pool, on its devices.
pub(super) struct Calendar<'a> {
    /// For each device.
    booked: Vec<Vec<Slot<'a>>>,
    /// The wants that come off badly, once for each device.
    flaws: Vec<(Flaw, usize)>,
}

/// The worst comes last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Flaw {
    /// The device is an heir's, for whom a holder would then have been ended in vain.
    Inherited,
    /// It may not be free in time.
    Late,
    /// There is none.
    Unmet,
}

impl<'a> Calendar<'a> {
    /// Serving the earliest first is best where any device would do. Where not, a want that comes
    /// off badly is tried again ahead of the others.
    pub(super) fn new(snapshot: &Snapshot<'_>, view: &PoolView<'_>, wants: &[Want<'a>]) -> Self {
        let times = |at| [Tenure::granted, Tenure::promised].map(|it| free(snapshot, view, at, it));
        let free: Vec<_> = (0..view.size()).map(times).collect();
        let mut order: Vec<usize> = (0..wants.len()).collect();
        order.sort_by_key(|want| wants[*want].slot.from);
        let fill = |order: &[usize]| Self::fill(snapshot.now, view, &free, wants, order);
        let mut best = fill(&order);
        let mut worst = best.flaws.iter().max().copied();
        for _ in 0..RETRIES {
            let Some((_, want)) = worst.filter(|(_, want)| *want != order[0]) else { break };
            order.retain(|other| *other != want);
            order.insert(0, want);
            let next = fill(&order);
            worst = next.flaws.iter().max().copied();
            if next.flaws() < best.flaws() {
                best = next;
            }
        }
        best
    }

    /// How many there are of each kind, the worst first.
    pub(super) fn flaws(&self) -> [usize; 3] {
        [Flaw::Unmet, Flaw::Late, Flaw::Inherited]
            .map(|kind| self.flaws.iter().filter(|(flaw, _)| *flaw == kind).count())
    }

    fn fill(
        now: Duration,
        view: &PoolView<'_>,
        free: &[[Duration; 2]],
        wants: &[Want<'a>],
        order: &[usize],
    ) -> Self {
        let (mut booked, mut flaws) = (vec![Vec::<Slot<'a>>::new(); free.len()], Vec::new());
        for &index in order {
            let Want { slot, count, ref devices } = wants[index];
            let rank = |&(at, missed): &(usize, isize)| {
                let (device, [granted, promised]) = (&view.devices[at], free[at]);
                let is_taken_up = view.holders(at).iter().any(|(lease, _)| slot.is_taken_by(lease));
                let is_its_own =
                    is_taken_up || device.heir.is_some_and(|it| slot.is_due_to(it, now));
                let flaw = match device.heir {
                    _ if is_taken_up => None,
                    _ if granted > slot.from.max(now) => Some((Flaw::Late, granted)),
                    Some(_) if !is_its_own => Some((Flaw::Inherited, granted)),
                    _ => None,
                };
                let needs_ending = promised > slot.from.max(now);
                // The device that comes free last leaves the others free for longest.
                let earlier = booked[at].iter().map(|it| it.until).filter(|it| *it <= slot.from);
                let busy = Reverse(earlier.fold(promised, Duration::max));
                (flaw, !is_its_own, needs_ending, missed, busy, Reverse(at))
            };
            let is_open =
                |at: usize| !booked[at].iter().any(|it| it.overlaps(slot.from, slot.until));
            let mut ranks: Vec<_> = devices.iter().filter(|it| is_open(it.0)).map(rank).collect();
            ranks.sort_unstable();
            if ranks.iter().any(|it| view.pool.devices()[it.5.0].is_on_demand()) {
                let best = apart(view.pool.devices(), ranks.iter().map(|(.., Reverse(at))| *at));
                let best: DeviceSet = best.collect();
                ranks.retain(|(.., Reverse(at))| best.contains(*at));
            }
            flaws.extend((ranks.len()..count).map(|_| (Flaw::Unmet, index)));
            for (flaw, .., Reverse(at)) in ranks.into_iter().take(count) {
                flaws.extend(flaw.map(|(flaw, _)| (flaw, index)));
                view.overlapping(at).for_each(|at| booked[at].push(slot));
            }
        }
        Self { booked, flaws }
    }
}

/// From when a device is free, if each holder leaves when `end` says. That may be never.
pub(super) fn free<'a>(
    snapshot: &Snapshot<'_>,
    view: &PoolView<'a>,
    at: usize,
    end: fn(&Tenure<'a>) -> Option<Duration>,
) -> Duration {
    let ends = view.tenures(snapshot, at).map(|tenure| end(&tenure));
    let start = if view.is_in_service(at) { snapshot.now } else { Duration::MAX };
    ends.map(|end| end.unwrap_or(Duration::MAX)).fold(start, Duration::max)
}

/// Notes on each device the bookings that it stands ready for.
pub(super) fn enter<'a>(snapshot: &Snapshot<'a>, pools: &mut [PoolView<'a>]) {
    let slots = slots(snapshot);
    for view in pools.iter_mut().filter(|_| !slots.is_empty()) {
        let wants: Vec<_> = slots.iter().flat_map(|slot| wants(snapshot, view, *slot)).collect();
        if wants.is_empty() {
            continue;
        }
        let calendar = Calendar::new(snapshot, view, &wants);
        view.at_risk = calendar.flaws.iter().map(|(_, want)| wants[*want].slot).collect();
        let names: BTreeSet<_> =
            calendar.booked.iter().flatten().map(|it| &it.booking.name).collect();
        view.bookings =
            slots.iter().filter(|it| names.contains(&it.booking.name)).copied().collect();
        for (at, booked) in calendar.booked.into_iter().enumerate().filter(|it| !it.1.is_empty()) {
            view.devices[at].booked = booked;
            view.booked.insert(at);
        }
    }
}
