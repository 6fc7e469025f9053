//! Tenure: until when a holder has its devices, or a request would, and on what terms it is ended.

use std::time::Duration;

use super::snapshot::Snapshot;
use crate::model::{EndReason, Lease, Owner, OwnerKind, PoolName, Reset, Stage, Terms, Waiter};

/// A waiter must have this long left after a kill, to find the devices free.
pub(super) const MARGIN: Duration = Duration::from_secs(1);

/// How a holder is ended. Of several pools' rules, the gentlest apply.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Leeway {
    pub(crate) notice: Duration,
    pub(crate) grace: Duration,
    pub(crate) idle_after: Option<Duration>,
    /// Whether it can be made to leave, rather than only be warned.
    pub(crate) is_enforced: bool,
}

impl Leeway {
    fn new<'p>(
        snapshot: &Snapshot<'_>,
        pools: impl Iterator<Item = &'p PoolName>,
        owner: &Owner,
        terms: &Terms,
    ) -> Self {
        let is_enforced = !matches!(owner.kind, OwnerKind::Kubernetes | OwnerKind::Maintenance);
        let mut leeway = Self { is_enforced, ..Self::default() };
        for pool in pools.filter_map(|pool| snapshot.rules.pool(pool)) {
            leeway.grace = leeway.grace.max(pool.grace);
            leeway.idle_after = leeway.idle_after.max(pool.idle_after);
            // A low holder has agreed to give way at any time.
            if !terms.is_low() {
                leeway.notice = leeway.notice.max(pool.notice);
                leeway.is_enforced &= !pool.warn_only;
            }
        }
        leeway
    }

    pub(super) fn of_lease(snapshot: &Snapshot<'_>, lease: &Lease) -> Self {
        let pools = lease.devices.chunk_by(|a, b| a.pool == b.pool).map(|same| &same[0].pool);
        let mut leeway = Self::new(snapshot, pools, &lease.owner, &lease.terms);
        leeway.is_enforced &= lease.ending.as_ref().is_none_or(|it| it.stage != Stage::Stuck);
        leeway
    }

    pub(super) fn of_request(snapshot: &Snapshot<'_>, waiter: &Waiter) -> Self {
        Self::new(snapshot, waiter.pools(), &waiter.owner, &waiter.terms)
    }

    /// When an ending that begins at `start` is over.
    pub(crate) fn after(&self, start: Duration) -> Duration {
        start.saturating_add(self.notice).saturating_add(self.grace)
    }
}

/// Where a lease stands in time. Moments count from the boot.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tenure<'a> {
    pub(crate) lease: &'a Lease,
    pub(crate) leeway: Leeway,
    /// When its time is up.
    pub(crate) until: Option<Duration>,
    /// Whether it is past that time, or has been idle for too long.
    pub(crate) lapse: Option<EndReason>,
    now: Duration,
    is_over: bool,
}

impl<'a> Tenure<'a> {
    pub(crate) fn of(snapshot: &Snapshot<'_>, lease: &'a Lease) -> Self {
        Self::new(snapshot, lease, Leeway::of_lease(snapshot, lease))
    }

    pub(super) fn new(snapshot: &Snapshot<'_>, lease: &'a Lease, leeway: Leeway) -> Self {
        let now = snapshot.now;
        let extended = snapshot.supposed.extended.filter(|(id, _)| **id == lease.id);
        // The clock of a lease starts once its devices are ready.
        let ahead = lease.terms.time.filter(|_| lease.is_being_made());
        let until = extended.map(|(_, until)| until).or(lease.until);
        let until = until.or(ahead.map(|time| now.saturating_add(time)));
        let idle = lease.observed.as_ref().map(|it| it.idle_for(now)).filter(|it| !it.is_zero());
        let is_idle = idle.zip(leeway.idle_after).is_some_and(|(idle, limit)| idle >= limit);
        let lapse = match until {
            Some(until) if until <= now => Some(EndReason::Overdue),
            _ => is_idle.then_some(EndReason::Idle),
        };
        Self { lease, leeway, until, lapse, now, is_over: snapshot.is_over(lease) }
    }

    /// Why a waiter may end it now, if one may.
    pub(crate) fn reason(&self) -> Option<EndReason> {
        match &self.lease.ending {
            _ if !self.leeway.is_enforced => None,
            // An idle holder gets busy when it saves its work.
            Some(ending) if self.lease.is_signalled() => Some(ending.reason),
            _ if self.lease.terms.is_low() => Some(EndReason::Low),
            _ => self.lapse,
        }
    }

    /// When it is killed, if it is being ended and that still stands.
    pub(super) fn kill_at(&self) -> Option<Duration> {
        self.reason().and(self.lease.ending.as_ref()).map(|ending| ending.kill_at.max(self.now))
    }

    /// When a waiter can expect its devices, if it keeps to its time or is ended.
    pub(super) fn expected(&self) -> Option<Duration> {
        let ended = self.kill_at().or(self.reason().map(|_| self.leeway.after(self.now)));
        let in_time = self.until.filter(|until| *until > self.now);
        self.is_over.then_some(self.now).or(ended.into_iter().chain(in_time).min())
    }

    /// From when its devices can be promised to a booking, even if it has to be ended.
    pub(crate) fn promised(&self) -> Option<Duration> {
        let is_to_be_ended = self.leeway.is_enforced
            && !self.is_over
            && (self.lease.terms.is_low() || self.lapse == Some(EndReason::Overdue));
        self.granted().map(|time| if is_to_be_ended { self.leeway.after(self.now) } else { time })
    }

    /// Until when it was meant to keep its devices from bookings. That doesn't move as it overstays.
    pub(super) fn granted(&self) -> Option<Duration> {
        match self.until {
            _ if self.is_over || self.lease.owner.is_maintenance() => Some(self.now),
            _ if self.lease.owner.kind == OwnerKind::Kubernetes => None,
            until if !self.leeway.is_enforced => {
                until.filter(|until| *until > self.now && self.lease.terms.booking.is_some())
            }
            _ if self.lease.terms.is_low() => Some(self.now),
            // One booking may follow right on another.
            until if self.lease.terms.booking.is_some() => until,
            until => until.map(|until| self.leeway.after(until)),
        }
    }
}

/// For how long a request may keep its devices from others if it is granted `time`: while they are
/// loaded, used, taken back and reset.
pub(crate) fn length(
    snapshot: &Snapshot<'_>,
    waiter: &Waiter,
    time: Option<Duration>,
) -> Option<Duration> {
    let leeway = Leeway::of_request(snapshot, waiter);
    let is_maintenance = waiter.owner.is_maintenance();
    let work = waiter.claims.iter().filter_map(|resolved| {
        let pool = snapshot.rules.pool(&resolved.claim.pool)?;
        let steps = [!resolved.builds.is_empty() || is_maintenance, pool.reset == Reset::Always];
        Some(pool.program_timeout.saturating_mul(steps.into_iter().map(u32::from).sum()))
    });
    match waiter.owner.kind {
        OwnerKind::Maintenance => work.max(),
        _ if !leeway.is_enforced => None,
        _ if waiter.terms.is_low() => Some(leeway.after(work.max().unwrap_or_default())),
        _ => Some(leeway.after(time?.saturating_add(work.max().unwrap_or_default()))),
    }
}
