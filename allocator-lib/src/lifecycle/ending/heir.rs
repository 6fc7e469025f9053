//! A waiter's work on the holders in its way: notice, signal, SIGKILL and, if that fails, quarantine.
//!
//! It never sleeps here. At each of the scheduler's decisions it [records](Heir::record) what is due,
//! under the lock, and then [acts](Heir::act) on the record. So any waiter can carry on for another.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::process::Signal;

use super::step::{LOOK_EVERY, Step};
use super::workload::Workload;
use super::{call_off, leftovers, loading, notice};
use crate::host::clock::uptime;
use crate::host::{Liveness, crash_point};
use crate::lifecycle::facts::Facts;
use crate::lifecycle::setup::Setup;
use crate::lifecycle::usage::{self, lapses};
use crate::model::{EndReason, Ending, EventKind, Lease, LeaseId, Ledger, Stage, Waiter};
use crate::schedule::Wait;
use crate::store::{StoreError, history};

/// What the scheduler wants of a waiter, in a form that outlasts the ledger that it was decided on.
pub(in crate::lifecycle) struct Duties {
    ends: Vec<Due>,
    warns: Vec<(LeaseId, EndReason)>,
    samples: Vec<LeaseId>,
}

struct Due {
    lease: LeaseId,
    reason: EndReason,
    notice: Duration,
    grace: Duration,
}

impl Duties {
    pub(in crate::lifecycle) fn new(wait: &Wait<'_>) -> Self {
        let ends = wait.ends.iter().map(|end| Due {
            lease: end.lease.id.clone(),
            reason: end.reason,
            notice: end.notice,
            grace: end.grace,
        });
        Self {
            ends: ends.collect(),
            warns: wait.warns.iter().map(|(lease, reason)| (lease.id.clone(), *reason)).collect(),
            samples: wait.samples.iter().map(|(lease, _)| lease.id.clone()).collect(),
        }
    }
}

/// What [`Heir::record`] has changed in the ledger, and has yet to be told.
#[derive(Default)]
pub(in crate::lifecycle) struct Recorded {
    pub(in crate::lifecycle) is_changed: bool,
    /// Whether the decision counted on an ending that has now been called off.
    is_outdated: bool,
    events: Vec<EventKind>,
    spared: Vec<LeaseId>,
    warnings: Vec<(LeaseId, String)>,
}

/// What a waiter remembers between two decisions. No other needs it to carry on.
#[derive(Default)]
pub(in crate::lifecycle) struct Heir {
    /// The leases that it has seen signalled.
    signalled: BTreeMap<LeaseId, Victim>,
}

struct Victim {
    lease: Lease,
    /// When this waiter first sent SIGKILL.
    killed: Option<Duration>,
}

impl Heir {
    /// Makes `ledger` say what `waiter` is to do next. The caller has the lock, and saves it.
    pub(in crate::lifecycle) fn record(
        setup: &Setup,
        ledger: &mut Ledger,
        waiter: &Waiter,
        duties: &Duties,
    ) -> Recorded {
        let now = uptime();
        let mut recorded = Recorded { events: lapses::note(setup, ledger, now), ..<_>::default() };
        let is_in_vain = duties.ends.iter().any(|due| is_hidden(ledger, &due.lease));
        let ends = if is_in_vain { &[] } else { &duties.ends[..] };

        // Those that it no longer needs, and those that it would take over too late.
        let is_dropped = |lease: &&Lease| {
            let is_ours = lease.ending.as_ref().is_some_and(|ending| ending.heir == waiter.id);
            let is_due = ends.iter().any(|due| due.lease == lease.id);
            is_ours != is_due && lease.may_be_spared(!is_due, now)
        };
        let live = ledger.leases.iter().filter(|lease| !lease.is_releasing());
        let dropped: Vec<_> = live.filter(is_dropped).map(|it| it.id.clone()).collect();
        recorded.spared = call_off::spare(setup, ledger, &dropped);
        recorded.is_outdated = !dropped.is_empty();

        for due in ends.iter().filter(|_| dropped.is_empty()) {
            let Some(lease) = ledger.lease_mut(&due.lease) else { continue };
            let before = lease.ending.clone();
            advance(lease, due, waiter, now);
            recorded.is_changed |= lease.ending != before;
        }
        for (id, reason) in &duties.warns {
            let Some(lease) = ledger.lease_mut(id).filter(|it| !it.reported.warned) else {
                continue;
            };
            lease.reported.warned = true;
            let warning = notice::of_warning(lease, *reason, waiter);
            notice::post(setup, ledger, id, &warning);
            recorded.warnings.push((id.clone(), warning));
        }
        recorded.is_changed |=
            !(recorded.events.is_empty() && dropped.is_empty() && recorded.warnings.is_empty());
        recorded
    }

    /// Does what `ledger` now says, without the lock. Returns when to decide again at the latest.
    pub(in crate::lifecycle) fn act(
        &mut self,
        facts: &Facts<'_>,
        ledger: &Ledger,
        waiter: &Waiter,
        duties: &Duties,
        recorded: Recorded,
    ) -> Result<Duration, StoreError> {
        let setup = facts.setup;
        recorded.events.into_iter().for_each(|event| history::record(&setup.store, event));
        call_off::announce(setup, ledger, &recorded.spared);
        for (id, warning) in &recorded.warnings {
            Workload::of(setup, ledger, id).tell(warning);
        }
        if recorded.is_outdated {
            return Ok(uptime());
        }
        let mut next = sample(setup, ledger, &duties.samples)?;
        for lease in ledger.leases.iter().filter(|lease| !lease.is_releasing()) {
            let Some(ending) = lease.ending.as_ref().filter(|it| it.heir == waiter.id) else {
                continue;
            };
            let step = Step { setup, ledger, lease, ending };
            next = next.min(match ending.stage {
                _ if !duties.ends.iter().any(|due| due.lease == lease.id) => ending.forsaken_at(),
                Stage::Recorded => step.give_notice()?,
                Stage::Noticed => step.inform_newcomers()?,
                Stage::Signalling if loading::is_under_way(setup, &lease.id)? => {
                    uptime() + LOOK_EVERY
                }
                Stage::Signalling => {
                    self.victim(lease);
                    step.signal()?
                }
                Stage::Signalled => self.kill(&step)?,
                Stage::Stuck => Duration::MAX,
            });
        }
        Ok(next.min(self.clear_devices(facts, ledger)?))
    }

    fn victim(&mut self, lease: &Lease) -> &mut Victim {
        let new = || Victim { lease: lease.clone(), killed: None };
        self.signalled.entry(lease.id.clone()).or_insert_with(new)
    }

    fn kill(&mut self, step: &Step<'_>) -> Result<Duration, StoreError> {
        let (victim, now) = (self.victim(step.lease), uptime());
        if now < step.ending.kill_at {
            return Ok(step.ending.kill_at);
        }
        crash_point("ending-grace-over");
        let workload = step.workload();
        if now >= *victim.killed.get_or_insert(now) + victim.patience(step.setup) {
            return step.quarantine(&workload);
        }
        workload.signal_all(Signal::KILL);
        workload.rouse();
        crash_point("ending-killed");
        Ok(now + LOOK_EVERY)
    }

    /// Sees to what the holders that are gone have left on their devices.
    fn clear_devices(
        &mut self,
        facts: &Facts<'_>,
        ledger: &Ledger,
    ) -> Result<Duration, StoreError> {
        let (now, mut next, mut done) = (uptime(), Duration::MAX, Vec::new());
        for (id, victim) in self.signalled.iter_mut().filter(|(id, _)| ledger.lease(id).is_none()) {
            let left = leftovers::of(facts, ledger, &victim.lease);
            let kill_at = victim.lease.ending.as_ref().map_or(now, |ending| ending.kill_at);
            if left.is_empty() {
                done.push(id.clone());
            } else if now < kill_at {
                next = next.min(kill_at);
            } else if now < *victim.killed.get_or_insert(now) + victim.patience(facts.setup) {
                leftovers::kill_own(&victim.lease, &left);
                next = next.min(now + LOOK_EVERY);
            } else {
                leftovers::quarantine(facts.setup, &victim.lease, &left)?;
                done.push(id.clone());
            }
        }
        self.signalled.retain(|id, _| !done.contains(id));
        Ok(next)
    }
}

impl Victim {
    /// How long it gets to die. A process that has much memory on a card takes its time.
    fn patience(&self, setup: &Setup) -> Duration {
        let pools = self.lease.devices.iter().filter_map(|device| setup.pool(&device.pool));
        pools.map(|pool| pool.policy.grace.max(pool.policy.timeout)).max().unwrap_or_default()
    }
}

/// Begins the ending of `lease` for `waiter`, takes it over from another, or makes its signal due.
fn advance(lease: &mut Lease, due: &Due, waiter: &Waiter, now: Duration) {
    let signal_at = now.saturating_add(due.notice);
    let mut ending =
        Ending::new(due.reason, waiter, signal_at, signal_at.saturating_add(due.grace));
    if let Some(earlier) = lease.ending.take().filter(|it| it.stage > Stage::Recorded) {
        ending = Ending { heir: ending.heir, heir_name: ending.heir_name, ..earlier };
    }
    let is_time = ending.stage == Stage::Noticed && now >= ending.signal_at;
    if is_time || ending.stage == Stage::Signalling {
        // However late the signal is, the grace is whole.
        (ending.signal_at, ending.kill_at) = (now, now.saturating_add(due.grace));
        ending.stage = Stage::Signalling;
        lease.begin_ending();
    }
    lease.ending = Some(ending);
}

/// Whether the lease `id` has processes in a PID namespace that is hidden from here.
fn is_hidden(ledger: &Ledger, id: &LeaseId) -> bool {
    let mut firsts = ledger.with_joiners(id).filter_map(|part| part.owner.life.process());
    firsts.any(|process| process.liveness() == Liveness::Unknown)
}

/// The one of the holders to be ended that `waiter` runs in, and so would end with.
pub(in crate::lifecycle) fn own_holder<'a>(
    ledger: &Ledger,
    waiter: &Waiter,
    wait: &Wait<'a>,
) -> Option<&'a Lease> {
    if wait.ends.is_empty() {
        return None;
    }
    let life = &waiter.owner.life;
    let ours: Vec<_> = life.process().into_iter().chain(life.starter).collect();
    let has_us = |part: &Lease| part.owner.life.running().iter().any(|it| ours.contains(it));
    wait.ends.iter().map(|end| end.lease).find(|it| ledger.with_joiners(&it.id).any(has_us))
}

/// Takes the samples that are due, and returns when to decide again.
fn sample(setup: &Setup, ledger: &Ledger, leases: &[LeaseId]) -> Result<Duration, StoreError> {
    let next = |lease: &Lease| {
        let last = lease.observed.as_ref().map(|seen| seen.at);
        last.map_or(Duration::ZERO, |at| at + usage::interval(setup, lease))
    };
    let watched = || leases.iter().filter_map(|id| ledger.lease(id));
    let first = watched().map(next).min().unwrap_or(Duration::MAX);
    if uptime() < first {
        return Ok(first);
    }
    usage::sample(setup, leases)?;
    let interval = watched().map(|lease| usage::interval(setup, lease)).min().unwrap_or_default();
    Ok(uptime() + interval)
}
