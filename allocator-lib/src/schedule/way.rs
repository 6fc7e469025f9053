//! A waiter's way to its devices: which holders must go, when they will, and whom to end for it.
//!
//! Whether a set of holders is enough is asked of the planner itself, as if they had gone. So nobody
//! is ended for a request that a cap, a booking or a full NUMA node would still hold back.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::availability::When;
use super::decision::{End, Reason, Shortage, Way};
use super::planner::Planner;
use super::snapshot::{Snapshot, Supposed};
use super::tally::Tally;
use super::tenure::{Leeway, MARGIN, Tenure};
use crate::model::{EndReason, Lease};

/// A booking cuts the notice of a holder that has overstayed, but not below this.
const LEAST_NOTICE: Duration = Duration::from_secs(60);

/// A holder that is in the way, and is known to leave or can be made to.
#[derive(Clone, Copy)]
struct Rival<'a> {
    lease: &'a Lease,
    course: Course,
    /// The ending, if it is this waiter's to carry out.
    end: Option<End<'a>>,
    leeway: Leeway,
    leaves: Duration,
    latest: Duration,
    /// Whether the waiter will still be there by then.
    is_outlasted: bool,
    /// How many of the devices that are lacking it has.
    worth: usize,
}

/// What is to become of a rival. Where there is a choice, the later ones go.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Course {
    /// Its time will be up.
    Expires,
    /// It may be ended now.
    Ends,
    /// It is being ended, for this waiter or another.
    UnderWay,
}

/// There is none if the request's start is unknown.
pub(super) fn find<'a>(planner: &Planner<'_, 'a>, shortage: &Shortage) -> Option<Way<'a>> {
    let rivals = fewest(planner, &shortage.claims, rivals(planner, shortage))?;
    let (waiter, now) = (planner.waiter, planner.snapshot.now);
    let begins = planner.prospect.booking.map_or(now, |slot| slot.from.max(now));
    let start = rivals.iter().map(|it| it.leaves).fold(begins, Duration::max);
    let latest = rivals.iter().map(|it| it.latest).fold(start, Duration::max);
    let expiries = rivals.iter().filter(|it| it.course == Course::Expires).map(|it| it.leaves);
    let expires = expiries.fold(begins, Duration::max);

    // Each ending begins so late that all are over together, since any may yet be called off.
    let is_due = |rival: &&Rival<'a>| match rival.course {
        Course::UnderWay => rival.leaves >= expires || rival.lease.is_signalled(),
        _ => rival.leaves >= start,
    };
    let is_outlasted = rivals.iter().all(|it| it.is_outlasted)
        && (begins == now || begins < waiter.began.saturating_add(waiter.wait));
    let due = rivals.iter().filter(is_due).filter(|_| is_outlasted);
    let ends: Vec<_> = due.filter_map(|rival| rival.end).collect();
    let later = rivals.iter().filter(|it| it.course == Course::Ends && it.leaves < start);
    // A booking may have cut its notice short.
    let leads = later.flat_map(|it| {
        [it.leeway.notice, it.leeway.notice.min(LEAST_NOTICE)]
            .map(|notice| notice + it.leeway.grace)
    });
    let next = leads.map(|lead| start.saturating_sub(lead)).filter(|at| *at > now).min();

    let has_begun = rivals.iter().any(|it| it.course == Course::UnderWay)
        || !planner.snapshot.state.ledger.turn(&waiter.id).inherits.is_empty();
    let is_near = is_outlasted && start <= planner.prospect.leeway.after(now);
    let inherits = (!ends.is_empty() || (has_begun && is_near))
        .then(|| without(planner, &rivals, |it| it.devices_soon(&shortage.claims)))
        .flatten();
    Some(Way { start, latest, ends, next, inherits })
}

/// The holders of the devices that the request is first in line for, if it could end any.
pub(super) fn holders<'a>(planner: &Planner<'_, 'a>, shortage: &Shortage) -> Vec<&'a Lease> {
    let mut holders = Vec::new();
    let is_for_devices = matches!(shortage.reason, Reason::Devices { .. } | Reason::Numa(_));
    if !is_for_devices || planner.waiter.terms.is_low() {
        return holders;
    }
    for (view, held) in planner.contested(&shortage.claims) {
        for at in held.into_iter().filter(|at| !view.devices[*at].is_anothers(planner.waiter)) {
            holders.extend(view.holders(at).iter().map(|(lease, _)| *lease));
        }
    }
    holders.retain(|lease| !planner.snapshot.is_over(lease));
    holders
}

/// How many devices the claims are short of, each by itself.
fn lacking(planner: &Planner<'_, '_>, claims: &[usize]) -> usize {
    let claims = claims.iter().map(|claim| &planner.claims[*claim]);
    claims.map(|it| it.count.saturating_sub(it.within(When::Soon).len())).sum()
}

fn rivals<'a>(planner: &Planner<'_, 'a>, shortage: &Shortage) -> Vec<Rival<'a>> {
    let lacking = lacking(planner, &shortage.claims).max(1);
    let mut holders = holders(planner, shortage);
    holders.sort_by_key(|lease| &lease.id);
    let each = holders.chunk_by(|a, b| a.id == b.id);
    each.filter_map(|held| rival(planner, held[0], held.len().min(lacking))).collect()
}

fn rival<'a>(planner: &Planner<'_, 'a>, lease: &'a Lease, worth: usize) -> Option<Rival<'a>> {
    let (snapshot, waiter, now) = (planner.snapshot, planner.waiter, planner.snapshot.now);
    let tenure = Some(Tenure::of(snapshot, lease)).filter(|it| it.leeway.is_enforced)?;
    let is_heir = !snapshot.state.ledger.turn(&waiter.id).inherits.is_empty();
    let limit = if is_heir { waiter.deadline() } else { waiter.began.saturating_add(waiter.wait) };
    let is_in_time = |latest: Duration| latest.saturating_add(MARGIN) <= limit;
    let Some(reason) = tenure.reason() else {
        let (leaves, course, end) = (tenure.until?, Course::Expires, None);
        let latest = tenure.leeway.after(leaves);
        let is_outlasted = is_in_time(latest);
        let leeway = tenure.leeway;
        return Some(Rival { lease, course, end, leeway, leaves, latest, is_outlasted, worth });
    };

    let booking = planner.prospect.booking.filter(|ours| {
        planner.pools.iter().any(|view| {
            let is_ours = |at: &usize| view.devices[*at].booked.iter().any(|it| it.is(ours));
            view.booked.iter().filter(is_ours).any(|at| view.is_held_by(at, lease))
        })
    });
    let mut leeway = tenure.leeway;
    if let Some(slot) = booking.filter(|_| reason == EndReason::Overdue) {
        // Its time was granted to end before this hour.
        let left = slot.from.saturating_sub(now.saturating_add(leeway.grace));
        leeway.notice = leeway.notice.min(left.max(LEAST_NOTICE));
    }
    let heir = lease.ending.as_ref().map(|ending| &ending.heir);
    let is_ours = heir == Some(&waiter.id);
    let is_anothers = planner.claimed.ends.contains(&lease.id)
        || heir.is_some_and(|heir| !is_ours && snapshot.present(heir).is_some());
    let leaves = tenure.kill_at().unwrap_or(leeway.after(now));
    let can_be_signalled = !lease.is_being_made() && !lease.is_pending();
    // These devices are as good as free, so any request that may wait at all stays for them.
    let is_owed = reason == EndReason::Low || booking.is_some_and(|slot| slot.from <= now);
    let is_patient = (waiter.unsaid.wait || !waiter.wait.is_zero())
        && (waiter.process.is_none() || now < waiter.deadline());
    let end = End { lease, reason, notice: leeway.notice, grace: leeway.grace };
    Some(Rival {
        lease,
        course: if heir.is_some() || is_anothers { Course::UnderWay } else { Course::Ends },
        end: (can_be_signalled && !is_anothers).then_some(end),
        leeway: tenure.leeway,
        leaves,
        latest: leaves,
        is_outlasted: is_ours || is_in_time(leaves) || (is_owed && is_patient),
        worth,
    })
}

/// The rivals that must go for the earliest start, with none among them that could stay.
fn fewest<'a>(
    planner: &Planner<'_, 'a>,
    claims: &[usize],
    rivals: Vec<Rival<'a>>,
) -> Option<Vec<Rival<'a>>> {
    if rivals.is_empty() {
        return None;
    }
    let mut tally = Tally::new(planner, claims);
    let suffice = |tally: &Tally<'_>, parts: &[&[Rival<'a>]]| {
        let ask = || {
            let rivals = parts.concat();
            !rivals.is_empty() && without(planner, &rivals, |it| it.could_start_soon(claims))
        };
        #[cfg(test)]
        if planner.pools.iter().all(|view| view.is_double_checked()) {
            assert!(tally.may_suffice() || !ask());
        }
        tally.may_suffice() && ask()
    };
    // A way that has been taken is kept while it leads there, or its endings would be in vain.
    let soon = planner.prospect.leeway.after(planner.snapshot.now);
    let inherits = &planner.snapshot.state.ledger.turn(&planner.waiter.id).inherits;
    let inherits: BTreeSet<_> = inherits.iter().map(|it| (&it.pool, &it.id)).collect();
    let is_taken = |rival: &Rival<'a>| {
        let has_ours = rival.lease.devices.iter().any(|it| inherits.contains(&(&it.pool, &it.id)));
        has_ours && rival.is_outlasted && (rival.course != Course::Expires || rival.leaves <= soon)
    };
    let (mut chosen, mut rest): (Vec<_>, Vec<_>) = rivals.into_iter().partition(is_taken);
    chosen.iter().for_each(|it| tally.add(it.lease));
    if !suffice(&tally, &[&chosen]) {
        let at_once = rest.extract_if(.., |it| it.is_outlasted && it.course != Course::Expires);
        chosen.extend(at_once.inspect(|it| tally.add(it.lease)));
    }
    rest.sort_by_key(|rival| Reverse(rival.leaves));
    while !suffice(&tally, &[&chosen]) {
        let next = rest.pop()?;
        tally.add(next.lease);
        chosen.push(next);
    }
    if chosen.len() == 1 {
        return Some(chosen);
    }
    // Spared first are those who free the least, then those who are not low, and then the oldest.
    let leases = planner.snapshot.state.ledger.leases.iter().enumerate();
    let places: HashMap<_, _> = leases.map(|(place, lease)| (&lease.id, place)).collect();
    chosen.sort_by_cached_key(|rival| {
        let (lease, is_ours) = (rival.lease, rival.end.is_some());
        let age = (lease.began, places.get(&lease.id));
        (
            rival.is_outlasted,
            rival.course,
            lease.is_signalled(),
            rival.worth,
            lease.terms.is_low(),
            is_ours,
            age,
        )
    });
    // In a large pool many can stay, so they are tried in runs that grow while that works.
    let (mut next, mut run) = (0, chosen.len() / 2);
    while next < chosen.len() {
        let spared = next..chosen.len().min(next + run);
        chosen[spared.clone()].iter().for_each(|it| tally.remove(it.lease));
        if suffice(&tally, &[&chosen[..next], &chosen[spared.end..]]) {
            run = (2 * run).min((chosen.len() - spared.len()) / 2).max(1);
            chosen.drain(spared);
            continue;
        }
        chosen[spared].iter().for_each(|it| tally.add(it.lease));
        if run > 1 {
            run /= 2;
        } else {
            next += 1;
        }
    }
    Some(chosen)
}

/// Asks the planner of a host that `rivals` have left.
fn without<T: Default>(
    planner: &Planner<'_, '_>,
    rivals: &[Rival<'_>],
    ask: impl FnOnce(&Planner<'_, '_>) -> T,
) -> T {
    let mut ended: Vec<_> = rivals.iter().map(|rival| &rival.lease.id).collect();
    ended.sort_unstable();
    let start = rivals.iter().map(|rival| rival.latest).max().unwrap_or_default();
    let supposed = Supposed { ended: &ended, start, ..planner.snapshot.supposed };
    let snapshot = Snapshot { supposed, ..*planner.snapshot };
    let then = Planner::new(&snapshot, planner.pools, planner.claimed, planner.waiter);
    then.as_ref().map(ask).unwrap_or_default()
}
