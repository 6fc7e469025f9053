//! What a waiter must watch, since a death changes no file.
//!
//! It watches the nearest waiters ahead, and the holders of only those devices that are not kept for
//! one of them. So a long queue has few watchers for each holder.

use std::collections::BTreeSet;
use std::time::Duration;

use super::availability::{Availability, When};
use super::calendar::is_meant_for;
use super::decision::{Decision, Reason, Shortage, Wait, Way};
use super::keep;
use super::planner::Planner;
use super::pool_view::PoolView;
use super::queue::Stay;
use super::tenure::{MARGIN, Tenure};
use super::way;
use crate::model::{DeviceRef, Lease, Waiter};

pub(super) fn wait<'a>(
    planner: &Planner<'_, 'a>,
    ahead: &[(&'a Waiter, Decision<'a>)],
    shortage: Shortage,
    (way, stay): (Option<&Way<'a>>, Stay),
    mut until: Duration,
) -> Wait<'a> {
    let waiter = planner.waiter;
    let (mut leases, mut polls) = (Vec::<&Lease>::new(), false);
    let mut heirs = Vec::new();
    let mut note = |view: &PoolView<'a>, at: usize, availability| {
        let (device, holders) = (&view.devices[at], view.holders(at).iter().map(|it| it.0));
        match availability {
            Availability::Spared => until = until.min(waiter.began + waiter.settle),
            Availability::Failed | Availability::Booked(_) | Availability::Marked(_) => {}
            _ if device.kept.is_some() && device.is_anothers(waiter) => {}
            _ if device.is_anothers(waiter) => {
                heirs.extend(device.heir);
                leases.extend(holders);
            }
            Availability::Unhealthy(_) | Availability::InUse(_) | Availability::Awaited(_) => {
                polls = true;
            }
            _ => leases.extend(holders),
        }
    };
    let claims = || shortage.claims.iter().map(|claim| &planner.claims[*claim]);
    for claim in claims() {
        let unheld = claim.others.iter().filter(|(_, it)| !matches!(it, Availability::Held));
        unheld.for_each(|(at, it)| note(&planner.pools[claim.pool], *at, *it));
    }
    // Until it is under its cap, the end of another user's lease is nothing to it.
    let is_capped = matches!(shortage.reason, Reason::UserCap { .. });
    for (view, held) in planner.contested(&shortage.claims).filter(|_| !is_capped) {
        held.into_iter().for_each(|at| note(view, at, Availability::Held));
    }
    leases.extend(claims().filter_map(|claim| planner.pools[claim.pool].closed_by));
    let all = planner.snapshot.state.ledger.leases.iter();
    match shortage.reason {
        Reason::UserCap { claim, .. } => {
            let view = &planner.pools[planner.claims[claim].pool];
            leases.extend(view.held_by(planner.snapshot, &waiter.account).map(|it| it.0));
        }
        Reason::Numa(_) => leases.extend(all.filter(|lease| lease.numa.is_some())),
        _ => {}
    }
    let joined: BTreeSet<_> = leases.iter().filter(|it| it.is_joined).map(|it| &it.id).collect();
    if !joined.is_empty() {
        let all = planner.snapshot.state.ledger.leases.iter();
        leases.extend(all.filter(|it| it.joins.as_ref().is_some_and(|id| joined.contains(id))));
    }
    leases.sort_by_key(|lease| &lease.id);
    leases.dedup_by_key(|lease| &lease.id);

    let is_there =
        |(_, it): &&(_, Decision<'_>)| !matches!(it, Decision::Absent | Decision::Cancelled);
    let nearest_first = || ahead.iter().rev().filter(is_there).map(|(other, _)| *other);
    let nearest_for = |pool| nearest_first().find(|other| other.pools().any(|it| it == pool));
    let nearest_for_room =
        waiter.binds().then(|| nearest_first().find(|other| other.binds())).flatten();
    let mut waiters: Vec<_> = waiter.pools().filter_map(nearest_for).collect();
    let is_head = waiters.len() < waiter.claims.len() || waiter.claims.len() > 1;
    heirs.dedup_by_key(|heir| &heir.id);
    waiters.extend(nearest_for_room.into_iter().chain(heirs));

    let mut holders = way::holders(planner, &shortage);
    holders.sort_by_key(|lease| &lease.id);
    holders.dedup_by_key(|lease| &lease.id);
    let tenures = || holders.iter().map(|lease| Tenure::of(planner.snapshot, lease));
    let unheeded = tenures().filter(|it| !it.leeway.is_enforced);
    let warns = unheeded.filter_map(|it| Some((it.lease, it.lapse?))).collect();
    let samples = tenures().filter_map(|it| Some((it.lease, it.leeway.idle_after?))).collect();
    let ends = way.map(|way| way.ends.clone()).unwrap_or_default();
    let steps = ends.iter().filter_map(|end| end.lease.ending.as_ref());
    let moments = (leases.iter().filter_map(|lease| lease.until))
        .chain(steps.flat_map(|ending| [ending.signal_at, ending.kill_at]))
        .chain(way.and_then(|way| way.next))
        .chain(booking_times(planner, is_head));
    until = moments.filter(|at| *at > planner.snapshot.now).fold(until, Duration::min);
    Wait { shortage, until, leases, waiters, polls, ends, warns, samples, stay }
}

/// When the bookings in its pools begin, lapse and end, and when one moves off an overdue holder. The
/// head of a queue looks then, and wakes the rest.
fn booking_times(planner: &Planner<'_, '_>, is_head: bool) -> impl Iterator<Item = Duration> {
    let (snapshot, leeway) = (planner.snapshot, planner.prospect.leeway);
    let slots = planner.claims.iter().flat_map(|claim| &planner.pools[claim.pool].bookings);
    slots.filter(move |it| is_head || is_meant_for(it.booking, planner.waiter)).flat_map(
        move |slot| {
            let ends =
                slot.booking.ends((snapshot.wall, snapshot.now), snapshot.rules.host().lapse_after);
            let warning = slot.from.saturating_sub(leeway.after(Duration::ZERO));
            [
                warning.saturating_add(Duration::from_nanos(1)),
                slot.from,
                snapshot.since_boot(ends),
                slot.until,
            ]
        },
    )
}

/// What the queue is to record if the request waits.
pub(super) fn stay(planner: &Planner<'_, '_>, shortage: &Shortage, way: Option<&Way<'_>>) -> Stay {
    let (snapshot, keeps_free) = (planner.snapshot, keep::keeps_free(&planner.claims, shortage));
    let had = &snapshot.state.ledger.turn(&planner.waiter.id).inherits;
    let Some((way, devices)) = way.and_then(|way| Some((way, way.inherits.as_ref()?))) else {
        // The holders that were ended for it have gone, and their devices are being cleaned up.
        let inherits = if shortage.when == When::Soon { had.clone() } else { Vec::new() };
        return Stay { keeps_free, inherits, until: Duration::ZERO };
    };
    let name = |&(pool, at): &(usize, usize)| {
        let pool = planner.pools[pool].pool;
        DeviceRef { pool: pool.name.clone(), id: pool.devices()[at].id.clone() }
    };
    let is_new = had.is_empty() || way.ends.iter().any(|end| end.lease.ending.is_none());
    let until = way.latest.saturating_add(snapshot.rules.host().settle.max(MARGIN));
    let until = if is_new { until } else { Duration::ZERO };
    Stay { keeps_free, inherits: devices.iter().map(name).collect(), until }
}
