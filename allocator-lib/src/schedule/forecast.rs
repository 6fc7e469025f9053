//! The forecast: when each waiter starts, if every holder and waiter takes just the time that it has.

use std::time::Duration;

use super::availability::{Availability, ClaimView, When};
use super::calendar::is_meant_for;
use super::decision::{Decision, Reason, Schedule, Shortage};
use super::keep;
use super::pool_view::{PoolView, Slot};
use super::prospect::Prospect;
use super::slices::apart;
use super::snapshot::Snapshot;
use super::tenure::Tenure;
use crate::model::Waiter;

const NEVER: Duration = Duration::MAX;

/// What one waiter can expect.
#[derive(Clone, Default)]
pub(crate) struct Outlook<'a> {
    /// When it starts, by the time since boot, if that is known.
    pub(crate) start: Option<Duration>,
    /// The devices that it would get, by pool and position.
    pub(crate) devices: Vec<(usize, usize)>,
    /// What it starts after or, if its start is unknown, what makes it so.
    pub(crate) blockers: Vec<Blocker<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Blocker<'a> {
    Holder(Tenure<'a>),
    Waiter(&'a Waiter),
    Booking(Slot<'a>),
}

/// One device's future.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    free: Duration,
    /// When it is free if everyone until then overstays, and has to be ended.
    latest: Duration,
    /// Who has it until then.
    last: Option<Blocker<'a>>,
    /// The last waiter to get it, and when it is back from that one at the worst.
    pub(super) promised: Option<(&'a Waiter, Duration)>,
}

pub(crate) struct Forecast<'s, 'a> {
    snapshot: &'s Snapshot<'a>,
    pools: &'s [PoolView<'a>],
    /// By pool and position.
    pub(super) lines: Vec<Vec<Line<'a>>>,
    /// Those for whom holders are being ended, who start wherever they stand in the queue.
    heirs: Vec<(&'a Waiter, Outlook<'a>)>,
    /// One for each of the schedule's decisions.
    pub(crate) outlooks: Vec<Outlook<'a>>,
}

impl<'s, 'a> Forecast<'s, 'a> {
    pub(crate) fn new(snapshot: &'s Snapshot<'a>, schedule: &'s Schedule<'a>) -> Self {
        let lines = |view| -> Vec<_> {
            let view: &PoolView<'a> = view;
            (0..view.devices.len()).map(|at| line(snapshot, view, at)).collect()
        };
        let (pools, lines) = (&schedule.pools[..], schedule.pools.iter().map(lines).collect());
        let mut forecast = Self { snapshot, pools, lines, heirs: Vec::new(), outlooks: Vec::new() };
        forecast.serve_heirs();
        for (waiter, decision) in &schedule.decisions {
            let outlook = match decision {
                Decision::Grant(plan) => {
                    let devices = plan.picks.iter().map(|pick| (pick.pool, pick.device)).collect();
                    let outlook =
                        Outlook { start: Some(snapshot.now), devices, blockers: Vec::new() };
                    forecast.take(waiter, &outlook);
                    outlook
                }
                Decision::Wait(wait) => forecast.next(waiter, &wait.shortage),
                _ => Outlook::default(),
            };
            forecast.outlooks.push(outlook);
        }
        forecast
    }

    fn serve_heirs(&mut self) {
        let mut heirs: Vec<(&Waiter, Outlook<'a>)> = Vec::new();
        for (pool, view) in self.pools.iter().enumerate() {
            for (at, heir) in
                view.devices.iter().enumerate().filter_map(|(at, it)| Some((at, it.heir?)))
            {
                // It is also in line for what its own devices overlap, and won't have those.
                let theirs = &self.snapshot.state.ledger.turn(&heir.id).inherits;
                if !theirs.iter().any(|it| it.id == view.pool.devices()[at].id) {
                    continue;
                }
                let known = heirs.iter().position(|(other, _)| other.id == heir.id);
                let index = known.unwrap_or_else(|| {
                    heirs.push((heir, Outlook::default()));
                    heirs.len() - 1
                });
                let (outlook, line) = (&mut heirs[index].1, self.lines[pool][at]);
                outlook.start = outlook.start.max(Some(line.free));
                outlook.devices.push((pool, at));
                outlook.blockers.extend(line.last);
            }
        }
        heirs.retain(|(_, outlook)| outlook.start != Some(NEVER));
        heirs.iter().for_each(|(heir, outlook)| self.take(heir, outlook));
        self.heirs = heirs;
    }

    /// The outlook of a request that waits behind all so far.
    pub(crate) fn next(&mut self, waiter: &'a Waiter, shortage: &Shortage) -> Outlook<'a> {
        if let Some((_, outlook)) = self.heirs.iter().find(|(heir, _)| heir.id == waiter.id) {
            return outlook.clone();
        }
        let (snapshot, pools) = (self.snapshot, self.pools);
        let prospect = Prospect::new(snapshot, pools, waiter);
        let view =
            |at: &usize| ClaimView::new(snapshot, pools, waiter, &prospect, &waiter.claims[*at]);
        let claims: Vec<_> = shortage.claims.iter().filter_map(view).collect();
        let mut needs: Vec<_> = claims.iter().map(|claim| self.need(waiter, claim)).collect();
        needs.sort_by_key(|need| need.devices.len());
        let is_held_back = needs.iter().any(|need| need.devices.len() < need.count)
            || matches!(shortage.reason, Reason::UserCap { .. } | Reason::Numa(_));
        if is_held_back || shortage.when == When::Never {
            return Outlook::default();
        }
        let outlook = self.earliest(waiter, &prospect, &needs);
        // All that it could use is kept for it until then, unless it is a booking that it waits for.
        let keeps = claims.iter().all(|claim| keep::usable(claim).count() >= claim.count);
        if keeps && !matches!(shortage.reason, Reason::Booking) {
            let start = outlook.start.unwrap_or(NEVER);
            for need in &needs {
                for &(_, at) in &need.devices {
                    let line = &mut self.lines[need.pool][at];
                    if start == NEVER && !waiter.terms.is_low() && prospect.booking.is_none() {
                        let back = waiter.deadline().saturating_add(prospect.length);
                        line.promised =
                            line.promised.filter(|it| it.1 > back).or(Some((waiter, back)));
                    }
                    if line.free < start {
                        (line.free, line.last) = (start, Some(Blocker::Waiter(waiter)));
                    }
                }
            }
        }
        self.take(waiter, &outlook);
        outlook
    }

    fn need(&self, waiter: &Waiter, claim: &ClaimView<'a>) -> Need {
        let view = &self.pools[claim.pool];
        let free = |at: usize| match self.lines[claim.pool][at] {
            _ if matches!(claim.devices[at], Availability::Slot(_) | Availability::Joining) => {
                self.snapshot.now
            }
            // A low request ends nobody.
            Line { last: Some(Blocker::Holder(it)), .. } if waiter.terms.is_low() => {
                it.until.filter(|until| *until > self.snapshot.now).unwrap_or(NEVER)
            }
            line => line.free,
        };
        let is_usable = |at: &usize| {
            claim.devices[*at].is_in_service() && claim.devices[*at].when() != When::Never
        };
        let usable = (0..view.devices.len()).filter(is_usable);
        let mut devices: Vec<_> = usable.map(|at| (free(at), at)).collect();
        devices.sort_unstable();
        Need { pool: claim.pool, count: claim.count, devices }
    }

    fn earliest(&self, waiter: &Waiter, prospect: &Prospect<'a>, needs: &[Need]) -> Outlook<'a> {
        let all = || needs.iter().flat_map(|need| need.devices.iter().map(|it| (need.pool, *it)));
        let booked = |pool: usize, at: usize| self.pools[pool].devices[at].booked.iter();
        let begins = prospect.booking.map_or(self.snapshot.now, |slot| slot.from);
        let least = needs.iter().map(|need| need.devices[need.count - 1].0);
        let least = least.fold(begins.max(self.snapshot.now), Duration::max);
        let slots = || all().flat_map(|(pool, (_, at))| booked(pool, at));
        let edges = slots().flat_map(|slot| [slot.from, slot.until]);
        let mut times: Vec<_> =
            all().map(|(_, (free, _))| free).chain(edges).chain([least]).collect();
        times.retain(|time| (least..NEVER).contains(time));
        times.sort_unstable();
        times.dedup();
        for start in times {
            let is_theirs =
                |slot: &Slot<'_>| slot.from <= start && is_meant_for(slot.booking, waiter);
            let is_open = |pool, at| {
                let end = start.saturating_add(prospect.length);
                booked(pool, at).any(|slot| is_theirs(slot) && start < slot.until)
                    || !booked(pool, at).any(|slot| slot.overlaps(start, end))
            };
            let mut devices = Vec::new();
            for need in needs {
                let free =
                    need.devices.iter().take_while(|it| it.0 <= start).map(|it| (need.pool, it.1));
                let view = &self.pools[need.pool];
                let is_ours =
                    |at| view.overlapping(at).any(|it| devices.contains(&(need.pool, it)));
                let open = free.filter(|it| is_open(it.0, it.1) && !is_ours(it.1)).map(|it| it.1);
                let open = apart(view.pool.devices(), open);
                devices.extend(open.into_iter().take(need.count).map(|at| (need.pool, at)));
            }
            if devices.len() == needs.iter().map(|need| need.count).sum::<usize>() {
                let lines = devices.iter().map(|&(pool, at)| &self.lines[pool][at]);
                let before =
                    lines.filter(|it| it.free > self.snapshot.now).filter_map(|it| it.last);
                let edge =
                    slots().find(|it| it.until == start || (it.from == start && is_theirs(it)));
                let blockers = before.chain(edge.copied().map(Blocker::Booking)).collect();
                return Outlook { start: Some(start), devices, blockers };
            }
        }
        let endless = all().filter(|(_, (free, _))| *free == NEVER);
        let blockers = endless.filter_map(|(pool, (_, at))| self.lines[pool][at].last).collect();
        Outlook { blockers, ..Outlook::default() }
    }

    fn take(&mut self, waiter: &'a Waiter, outlook: &Outlook<'a>) {
        let Some(start) = outlook.start else { return };
        let prospect = Prospect::new(self.snapshot, self.pools, waiter);
        let end = start.saturating_add(prospect.time.unwrap_or(NEVER));
        let latest = outlook.devices.iter().map(|&(pool, at)| self.lines[pool][at].latest);
        let back = latest.fold(start, Duration::max).saturating_add(prospect.length);
        let pools = self.pools;
        let around =
            |&(pool, at): &(usize, usize)| pools[pool].overlapping(at).map(move |it| (pool, it));
        for (pool, at) in outlook.devices.iter().flat_map(around) {
            let line = &mut self.lines[pool][at];
            line.latest = back;
            if line.free <= end {
                (line.free, line.last) = (end, Some(Blocker::Waiter(waiter)));
            }
            if !waiter.terms.is_low() && prospect.booking.is_none() {
                line.promised = Some((waiter, back));
            }
        }
    }
}

/// One claim, with the devices that it could use, each after the time when it comes free.
struct Need {
    pool: usize,
    count: usize,
    devices: Vec<(Duration, usize)>,
}

fn line<'a>(snapshot: &Snapshot<'a>, view: &PoolView<'a>, at: usize) -> Line<'a> {
    let device = &view.devices[at];
    let tenures = device.holders.iter().map(|(lease, _)| Tenure::of(snapshot, lease));
    let ends = tenures.map(|tenure| (tenure.expected().unwrap_or(NEVER), tenure));
    let is_taken = (view.pool.policy.skip_open && !view.pool.unleased_pids(at).is_empty())
        || (device.heir.is_none() && device.former.iter().any(|it| it.0.is_awaited(snapshot.now)));
    let (free, last) = match ends.max_by_key(|(end, _)| *end) {
        Some((end, tenure)) => (end, Some(Blocker::Holder(tenure))),
        None if is_taken => (NEVER, None),
        None => (snapshot.now, None),
    };
    let holders = device.holders.iter().map(|(lease, _)| Tenure::of(snapshot, lease));
    let latest = holders.filter_map(|it| it.promised()).fold(free, Duration::max);
    Line { free, latest, last, promised: None }
}
