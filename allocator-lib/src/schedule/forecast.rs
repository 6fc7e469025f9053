//! The forecast: when each waiter starts, if every holder and waiter takes just the time that it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::availability::{Availability, When};
use super::calendar::is_meant_for;
use super::claim_view::ClaimView;
use super::decision::{Decision, Reason, Schedule, Shortage};
use super::device_set::DeviceSet;
use super::lines::{Blocker, Lines, NEVER};
use super::pool_view::{PoolView, Slot};
use super::prospect::Prospect;
use super::slices::apart;
use super::snapshot::Snapshot;
use crate::model::{LeaseId, Waiter};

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

/// The last waiter to get a device, and when it is back from that one at the worst.
pub(super) type Promise<'a> = Option<(&'a Waiter, Duration)>;

pub(crate) struct Forecast<'s, 'a> {
    snapshot: &'s Snapshot<'a>,
    pools: &'s [PoolView<'a>],
    /// By pool.
    lines: Vec<Lines<'a>>,
    /// By pool and position, if they have been asked for.
    promises: Option<Vec<Vec<Promise<'a>>>>,
    /// Those for whom holders are being ended, who start wherever they stand in the queue.
    heirs: BTreeMap<&'a LeaseId, Outlook<'a>>,
    /// One for each of the schedule's decisions. Where a start is unknown, they have only some blockers.
    pub(crate) outlooks: Vec<Outlook<'a>>,
}

impl<'s, 'a> Forecast<'s, 'a> {
    pub(crate) fn new(snapshot: &'s Snapshot<'a>, schedule: &'s Schedule<'a>) -> Self {
        Self::of_the_queue(snapshot, schedule, None)
    }

    /// To whom each device is promised, by pool and position.
    pub(super) fn promises(
        snapshot: &'s Snapshot<'a>,
        schedule: &'s Schedule<'a>,
    ) -> Vec<Vec<Promise<'a>>> {
        let none = schedule.pools.iter().map(|view| vec![None; view.size()]).collect();
        Self::of_the_queue(snapshot, schedule, Some(none)).promises.unwrap_or_default()
    }

    fn of_the_queue(
        snapshot: &'s Snapshot<'a>,
        schedule: &'s Schedule<'a>,
        promises: Option<Vec<Vec<Promise<'a>>>>,
    ) -> Self {
        let (pools, heirs, outlooks) = (&schedule.pools[..], BTreeMap::new(), Vec::new());
        let lines = pools.iter().map(|view| Lines::new(snapshot, view)).collect();
        let mut forecast = Self { snapshot, pools, lines, promises, heirs, outlooks };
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
                Decision::Wait(wait) => forecast.serve(waiter, &wait.shortage, false),
                _ => Outlook::default(),
            };
            forecast.outlooks.push(outlook);
        }
        forecast
    }

    fn serve_heirs(&mut self) {
        let (mut heirs, mut known) = (Vec::<(&Waiter, Outlook<'a>)>::new(), BTreeMap::new());
        for (pool, view) in self.pools.iter().enumerate() {
            for (at, heir) in view.devices.written().filter_map(|(at, it)| Some((at, it.heir?))) {
                let (theirs, index): &mut (BTreeSet<_>, Option<usize>) =
                    known.entry(&heir.id).or_insert_with(|| {
                        let inherits = &self.snapshot.state.ledger.turn(&heir.id).inherits;
                        (inherits.iter().map(|it| &it.id).collect(), None)
                    });
                // It is also in line for what its own devices overlap, and won't have those.
                if !theirs.contains(&view.pool.devices()[at].id) {
                    continue;
                }
                let index = *index.get_or_insert_with(|| {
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
        self.heirs = heirs.into_iter().map(|(heir, outlook)| (&heir.id, outlook)).collect();
    }

    /// The outlook of a request that waits behind all so far, with all its blockers.
    pub(crate) fn next(&mut self, waiter: &'a Waiter, shortage: &Shortage) -> Outlook<'a> {
        self.serve(waiter, shortage, true)
    }

    fn serve(&mut self, waiter: &'a Waiter, shortage: &Shortage, in_full: bool) -> Outlook<'a> {
        if let Some(outlook) = self.heirs.get(&waiter.id) {
            return outlook.clone();
        } else if shortage.when == When::Never
            || matches!(shortage.reason, Reason::UserCap { .. } | Reason::Numa(_))
        {
            return Outlook::default();
        }
        let (snapshot, pools) = (self.snapshot, self.pools);
        let prospect = Prospect::new(snapshot, pools, waiter);
        let view =
            |at: &usize| ClaimView::new(snapshot, pools, waiter, &prospect, &waiter.claims[*at]);
        let claims: Vec<_> = shortage.claims.iter().filter_map(view).collect();
        let enough = if in_full { usize::MAX } else { claims.iter().map(|it| it.count).sum() };
        let mut needs: Vec<_> = claims.iter().map(|it| self.need(waiter, it, enough)).collect();
        needs.sort_by_key(|need| need.usable.len());
        if needs.iter().any(|need| need.usable.len() < need.count) {
            return Outlook::default();
        }
        let outlook = self.earliest(waiter, &prospect, &needs);
        // All that it could use is kept for it until then, unless it is a booking that it waits for.
        let keeps = claims.iter().all(|claim| claim.usable().len() >= claim.count);
        if keeps && !matches!(shortage.reason, Reason::Booking) {
            let start = outlook.start.unwrap_or(NEVER);
            let is_promised =
                start == NEVER && !waiter.terms.is_low() && prospect.booking.is_none();
            let back = waiter.deadline().saturating_add(prospect.length);
            for need in &needs {
                self.lines[need.pool].keep(&need.usable, start, waiter);
                if let Some(promises) = self.promises.as_mut().filter(|_| is_promised) {
                    for at in need.usable.iter() {
                        let promise = &mut promises[need.pool][at];
                        *promise = promise.filter(|it| it.1 > back).or(Some((waiter, back)));
                    }
                }
            }
        }
        self.take(waiter, &outlook);
        outlook
    }

    /// Of the devices that stand alike, it lists the first to come free: `enough` for the whole request.
    fn need(&self, waiter: &Waiter, claim: &ClaimView<'a>, enough: usize) -> Need {
        let (lines, is_low) = (&self.lines[claim.pool], waiter.terms.is_low());
        let (mut usable, mut devices) =
            (claim.alike(), lines.first(&claim.alike(), is_low, enough));
        for &(at, availability) in &claim.others {
            let free = match availability {
                Availability::Slot(_) | Availability::Joining => self.snapshot.now,
                it if it.is_in_service() && it.when() != When::Never => lines.free_for(at, is_low),
                _ => continue,
            };
            usable.insert(at);
            devices.push((free, at));
        }
        devices.sort_unstable();
        Need { pool: claim.pool, count: claim.count, usable, devices }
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
            let (mut devices, mut ours) = (Vec::new(), BTreeSet::new());
            for need in needs {
                let free =
                    need.devices.iter().take_while(|it| it.0 <= start).map(|it| (need.pool, it.1));
                let view = &self.pools[need.pool];
                let is_ours = |at| view.overlapping(at).any(|it| ours.contains(&(need.pool, it)));
                let open = free.filter(|it| is_open(it.0, it.1) && !is_ours(it.1)).map(|it| it.1);
                let taken = apart(view.pool.devices(), open).take(need.count);
                let taken: Vec<_> = taken.map(|at| (need.pool, at)).collect();
                devices.extend(&taken);
                ours.extend(taken);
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
            self.lines[pool].lend(at, waiter, end, back);
            if let Some(promises) = &mut self.promises
                && !waiter.terms.is_low()
                && prospect.booking.is_none()
            {
                promises[pool][at] = Some((waiter, back));
            }
        }
    }
}

/// One claim, with the devices that it could use.
struct Need {
    pool: usize,
    count: usize,
    usable: DeviceSet,
    /// Those that it may get, in order, each after the time when it comes free.
    devices: Vec<(Duration, usize)>,
}
