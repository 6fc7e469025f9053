//! Whether a new promise, a booking or a longer lease, can be made without breaking another.

use std::time::Duration;

use super::calendar::{self, Calendar, Want};
use super::decision::Decision;
use super::forecast::{Forecast, Promise};
use super::lines::Blocker;
use super::pool_view::{PoolView, Slot};
use super::snapshot::{Snapshot, Supposed};
use super::tenure::Tenure;
use super::walk::schedule;
use crate::model::{Account, Booking, Lease, PoolName, Waiter};

/// Why a promise can't be made.
pub(crate) enum Objection<'a> {
    /// It is longer than the pool's `max_time`.
    TooLong { pool: &'a PoolName, limit: Duration },
    /// The pool has only so many devices in service that would do.
    TooFew { pool: &'a PoolName, count: usize, found: usize },
    /// It would pass the pool's limit of this name on a count of devices.
    Cap { pool: &'a PoolName, count: usize, cap: usize, key: &'static str },
    /// The user's bookings would come to so many devices times hours.
    Overbooked { pool: &'a PoolName, total: Duration, limit: Duration, counts_from_now: bool },
    /// These are promised the devices. `next` is the first later time that is free, since boot.
    Clash { with: Vec<Blocker<'a>>, next: Option<Duration> },
}

/// Whether `lease` may last `until`, by the time since boot.
pub(crate) fn extension<'a>(
    snapshot: &Snapshot<'a>,
    lease: &'a Lease,
    until: Duration,
) -> Result<(), Objection<'a>> {
    // The clock started when the devices were ready, which `began` tells only to the second.
    let began = lease.began.map_or(snapshot.now, |began| Duration::from_secs(began + 1));
    let total = until.saturating_sub(began);
    for pool in lease.devices.iter().map(|device| &device.pool) {
        let limit = snapshot.rules.pool(pool).and_then(|policy| policy.max_time);
        if let Some(limit) = limit.filter(|limit| total > *limit) {
            return Err(Objection::TooLong { pool, limit });
        }
    }
    if lease.until.is_none_or(|old| until <= old) || lease.terms.is_low() {
        return Ok(());
    }
    let back = Tenure::of(snapshot, lease).leeway.after(until);
    let lasting = |until| {
        let supposed = Supposed { extended: Some((&lease.id, until)), ..Supposed::default() };
        Snapshot { supposed, ..*snapshot }
    };
    let mut with = Vec::new();
    for view in schedule(&lasting(until)).pools.iter().filter(|view| lease.uses(&view.pool.name)) {
        let is_hurt = |slot: &&Slot<'a>| {
            let mut claims = slot.booking.claims.iter().filter(|it| it.pool == view.pool.name);
            let has_one =
                claims.any(|it| view.suited(it).iter().any(|at| view.is_held_by(at, lease)));
            has_one && slot.from < back && !slot.is_taken_by(lease)
        };
        with.extend(view.at_risk.iter().filter(is_hurt).copied().map(Blocker::Booking));
    }
    // A waiter must not be late even if the holder overstays, and has to be ended.
    let longer = lasting(back);
    let (before, after) = (schedule(snapshot), schedule(&longer));
    let (was, will_be) = (Forecast::new(snapshot, &before), Forecast::new(&longer, &after));
    let outlooks = was.outlooks.iter().zip(&will_be.outlooks);
    for ((waiter, decision), (was, will_be)) in before.decisions.iter().zip(outlooks) {
        let is_delayed = match (was.start, will_be.start) {
            _ if matches!(decision, Decision::Cancelled | Decision::Refuse(_)) => false,
            (Some(was), Some(will_be)) => will_be > was,
            (Some(_), None) => true,
            // Whatever else it waits for may be free at any moment.
            (None, _) => wants_one_of(&before.pools, waiter, lease),
        };
        let is_heir = lease.ending.as_ref().is_some_and(|ending| ending.heir == waiter.id);
        if (is_delayed || is_heir) && !waiter.terms.is_low() {
            with.push(Blocker::Waiter(waiter));
        }
    }
    if with.is_empty() { Ok(()) } else { Err(Objection::Clash { with, next: None }) }
}

fn wants_one_of(pools: &[PoolView<'_>], waiter: &Waiter, lease: &Lease) -> bool {
    waiter.claims.iter().any(|resolved| {
        let mut views = pools.iter().filter(|view| view.pool.name == resolved.claim.pool);
        views.any(|view| view.suited(&resolved.claim).iter().any(|at| view.is_held_by(at, lease)))
    })
}

/// Whether `booking`, which is not among the snapshot's, may be made.
pub(crate) fn booking<'a>(
    snapshot: &Snapshot<'a>,
    booking: &'a Booking,
) -> Result<(), Objection<'a>> {
    let (slot, schedule) = (Slot::new(snapshot, booking), schedule(snapshot));
    let (slots, promised) = (calendar::slots(snapshot), Forecast::promises(snapshot, &schedule));
    let pools = schedule.pools.iter().zip(&promised).map(|(view, promised)| {
        let wants = |slot: &Slot<'a>| calendar::wants(snapshot, view, *slot);
        let others: Vec<_> = slots.iter().flat_map(wants).collect();
        let flaws = Calendar::new(snapshot, view, &others).flaws();
        Booked { snapshot, view, promised, ours: wants(&slot), others, flaws }
    });
    let pools: Vec<_> = pools.filter(|pool| !pool.ours.is_empty()).collect();
    pools.iter().try_for_each(|pool| pool.check_limits(slot))?;
    let full = pools.iter().filter(|pool| !pool.has_room(slot));
    let with: Vec<_> = full.clone().flat_map(|pool| pool.blockers(slot)).collect();
    if full.count() == 0 {
        return Ok(());
    }
    let mut times: Vec<_> = pools.iter().flat_map(Booked::openings).collect();
    times.retain(|time| *time > slot.from && *time < Duration::MAX);
    times.sort_unstable();
    times.dedup();
    let at =
        |from: Duration| Slot { from, until: from.saturating_add(slot.until - slot.from), ..slot };
    let next = times.into_iter().find(|time| pools.iter().all(|pool| pool.has_room(at(*time))));
    Err(Objection::Clash { with, next })
}

/// One pool of a booking that is asked for.
struct Booked<'s, 'a> {
    snapshot: &'s Snapshot<'a>,
    view: &'s PoolView<'a>,
    promised: &'s [Promise<'a>],
    ours: Vec<Want<'a>>,
    others: Vec<Want<'a>>,
    /// What the others lack even without it.
    flaws: [usize; 3],
}

impl<'a> Booked<'_, 'a> {
    fn check_limits(&self, slot: Slot<'a>) -> Result<(), Objection<'a>> {
        let (pool, policy) = (&self.view.pool.name, &self.view.pool.policy);
        let count: usize = self.ours.iter().map(|want| want.count).sum();
        let mut usable: Vec<_> = self.devices().filter(|at| self.view.is_in_service(*at)).collect();
        usable.sort_unstable();
        usable.dedup();
        if usable.len() < count {
            return Err(Objection::TooFew { pool, count, found: usable.len() });
        } else if let Some(limit) = policy.max_time.filter(|it| slot.until - slot.from > *it) {
            return Err(Objection::TooLong { pool, limit });
        } else if let Some(cap) = policy.max_per_request.filter(|cap| count > *cap) {
            return Err(Objection::Cap { pool, count, cap, key: "max_per_request" });
        }
        let theirs =
            self.others.iter().filter(|it| it.slot.booking.account == slot.booking.account);
        let all = theirs.chain(&self.ours);
        let at_once = |time: Duration| -> usize {
            let running = all.clone().filter(|it| (it.slot.from..it.slot.until).contains(&time));
            running.map(|want| want.count).sum()
        };
        let starts = all.clone().map(|want| want.slot.from.max(slot.from));
        let count = starts.filter(|time| *time < slot.until).map(at_once).max().unwrap_or(count);
        if let Some(cap) = policy.max_per_user.filter(|cap| count > *cap) {
            return Err(Objection::Cap { pool, count, cap, key: "max_per_user" });
        }
        // Where requests get no time, a booking keeps its devices from them from the moment it is made.
        let counts_from_now = policy.default_time.or(policy.max_time).is_none()
            && slot.booking.account != Account::Uid(0);
        let ahead = |want: &Want<'_>| {
            let from = if counts_from_now { Duration::ZERO } else { want.slot.from };
            let time = want.slot.until.saturating_sub(from.max(self.snapshot.now));
            time.saturating_mul(u32::try_from(want.count).unwrap_or(u32::MAX))
        };
        match all.map(ahead).fold(Duration::ZERO, Duration::saturating_add) {
            total if total <= policy.max_booked => Ok(()),
            total => Err(Objection::Overbooked {
                pool,
                total,
                limit: policy.max_booked,
                counts_from_now,
            }),
        }
    }

    fn devices(&self) -> impl Iterator<Item = usize> {
        self.ours.iter().flat_map(|want| &want.devices).map(|(at, _)| *at)
    }

    /// A booking is no way past the queue, so it gets no device before a waiter is done with it.
    fn free_from(&self, at: usize) -> Duration {
        let promised = self.promised[at].map(|(_, until)| until).unwrap_or_default();
        promised.max(calendar::free(self.snapshot, self.view, at, Tenure::promised))
    }

    fn has_room(&self, slot: Slot<'a>) -> bool {
        let mut wants = self.others.clone();
        for want in &self.ours {
            let mut want = Want { slot, ..want.clone() };
            want.devices.retain(|(at, _)| self.free_from(*at) <= slot.from.max(self.snapshot.now));
            wants.push(want);
        }
        let flaws = Calendar::new(self.snapshot, self.view, &wants).flaws();
        flaws.iter().zip(&self.flaws).all(|(with, without)| with <= without)
    }

    fn blockers(&self, slot: Slot<'a>) -> Vec<Blocker<'a>> {
        let (mut blockers, from) = (Vec::new(), slot.from.max(self.snapshot.now));
        for at in self.devices() {
            let device = &self.view.devices[at];
            let booked = device.booked.iter().filter(|it| it.overlaps(slot.from, slot.until));
            blockers.extend(booked.copied().map(Blocker::Booking));
            let tenures = self.view.tenures(self.snapshot, at);
            let late = tenures.filter(|it| it.promised().is_none_or(|time| time > from));
            blockers.extend(late.map(Blocker::Holder));
            let promised = self.promised[at].filter(|(_, until)| *until > from);
            blockers.extend(promised.map(|(waiter, _)| Blocker::Waiter(waiter)));
        }
        blockers
    }

    /// The times at which a device comes free. Those that may shift are rounded up to the minute.
    fn openings(&self) -> impl Iterator<Item = Duration> {
        let freed = self.devices().map(|at| self.snapshot.on_the_minute(self.free_from(at)));
        freed.chain(self.others.iter().map(|want| want.slot.until))
    }
}
