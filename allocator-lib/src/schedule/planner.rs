//! The planner: what one request would get, or what it lacks and for how long.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use super::availability::{Availability, When};
use super::claim_view::ClaimView;
use super::decision::{Pick, Plan, Reason, Shortage};
use super::device_set::DeviceSet;
use super::keep::Claimed;
use super::numa;
use super::placement::{self, Candidate, Need, Offer, Ranking};
use super::pool_view::{DeviceView, PoolView};
use super::prospect::Prospect;
use super::slices;
use super::snapshot::Snapshot;
use crate::model::numa::Binding;
use crate::model::{DeviceId, Lease, NumaMode, Waiter, tenant};

/// One request, beside those ahead of it.
pub(super) struct Planner<'s, 'a> {
    pub(super) snapshot: &'s Snapshot<'a>,
    pub(super) pools: &'s [PoolView<'a>],
    pub(super) claimed: &'s Claimed<'a>,
    pub(super) waiter: &'a Waiter,
    pub(super) prospect: Prospect<'a>,
    pub(super) claims: Vec<ClaimView<'a>>,
}

/// Narrows the devices that a claim may get, given their positions.
type Filter<'f> = &'f dyn Fn(usize, usize) -> bool;

impl<'s, 'a> Planner<'s, 'a> {
    /// There is none if the snapshot lacks something that the request asks for.
    pub(super) fn new(
        snapshot: &'s Snapshot<'a>,
        pools: &'s [PoolView<'a>],
        claimed: &'s Claimed<'a>,
        waiter: &'a Waiter,
    ) -> Option<Self> {
        let prospect = Prospect::new(snapshot, pools, waiter);
        let view = |resolved| ClaimView::new(snapshot, pools, waiter, &prospect, resolved);
        let claims = waiter.claims.iter().map(view).collect::<Option<_>>()?;
        let planner = Self { snapshot, pools, claimed, waiter, prospect, claims };
        (!waiter.binds() || snapshot.numa_nodes.is_some()).then_some(planner)
    }

    /// Optional claims are left out unless they can be met within `patience`.
    pub(super) fn plan(&self, patience: When) -> Result<Plan, Shortage> {
        let (optional, mut claims): (Vec<usize>, Vec<usize>) =
            (0..self.claims.len()).partition(|claim| self.claims[*claim].resolved.claim.optional);
        for claim in optional {
            claims.push(claim);
            if self.foresee(&claims, patience).is_err() {
                claims.pop();
            }
        }
        claims.sort_unstable();
        self.plan_now(&claims).map_err(|reason| {
            let within = |when| self.foresee(&claims, when).map(|room| (when, room));
            let (reason, (when, room)) = match within(When::Soon).or_else(|_| within(When::Later)) {
                Ok(outlook) => (reason, outlook),
                Err(reason) => (reason, (When::Never, None)),
            };
            let room = room.filter(|_| matches!(reason, Reason::Numa(_))).map(Box::new);
            Shortage { reason, when, claims, room }
        })
    }

    /// Whether there would be enough devices if the unhealthy ones recovered.
    pub(super) fn is_curable(&self, shortage: &Shortage) -> bool {
        let claims = || shortage.claims.iter().map(|claim| &self.claims[*claim]);
        let unhealthy = |claim: &ClaimView<'_>| {
            claim.those(|it| matches!(it, Availability::Unhealthy(_))).len()
        };
        matches!(shortage.reason, Reason::Devices { .. })
            && shortage.when == When::Never
            && claims().any(|claim| unhealthy(claim) > 0)
            && claims().all(|it| it.within(When::Later).len() + unhealthy(it) >= it.count)
    }

    /// In each of their pools, the held devices that these claims may be the first to wait for.
    pub(super) fn contested(
        &self,
        claims: &[usize],
    ) -> impl Iterator<Item = (&'s PoolView<'a>, DeviceSet)> {
        let (pools, mut held) = (self.pools, BTreeMap::<_, DeviceSet>::new());
        for claim in claims.iter().map(|claim| &self.claims[*claim]) {
            let held = held.entry(claim.pool).or_default();
            *held = claim.contested(&pools[claim.pool]) | &*held;
        }
        held.into_iter().map(move |(pool, held)| (&pools[pool], held))
    }

    pub(super) fn could_start_soon(&self, claims: &[usize]) -> bool {
        self.foresee(claims, When::Soon).is_ok()
    }

    /// The devices that it would get once those that are being released are free.
    pub(super) fn devices_soon(&self, claims: &[usize]) -> Option<Vec<(usize, usize)>> {
        let is_inherited = |claim, device| self.device(claim, device).heir.is_some();
        let plan = self.attempt(claims, When::Soon, &is_inherited);
        let plan = plan.or_else(|_| self.attempt(claims, When::Soon, &|_, _| true)).ok()?;
        Some(plan.picks.iter().map(|pick| (pick.pool, pick.device)).collect())
    }

    fn device(&self, claim: usize, device: usize) -> &DeviceView<'a> {
        &self.pools[self.claims[claim].pool].devices[device]
    }

    /// A request gets the devices that it has booked, and a container that starts again those that
    /// it had. Cards that have failed come last.
    fn plan_now(&self, claims: &[usize]) -> Result<Plan, Reason> {
        let had = |claim: usize, device: usize| {
            self.device(claim, device).former.iter().any(|(it, _)| it.is(&self.waiter.owner))
        };
        let has_booked = |claim, device| self.prospect.has_booked(self.device(claim, device));
        let has_not_failed = |claim: usize, device| !self.claims[claim].has_failed(device);
        let is_back = self.snapshot.state.ledger.former.iter().any(|it| it.is(&self.waiter.owner));
        let has_failures = self.waiter.claims.iter().any(|claim| !claim.failed.is_empty());
        let preferences: [(bool, Filter<'_>); 3] = [
            (self.prospect.booking.is_some() && !has_failures, &has_booked),
            (is_back && !has_failures, &had),
            (has_failures, &has_not_failed),
        ];
        let mut preferred = preferences.into_iter().filter(|(applies, _)| *applies);
        let plan = preferred.find_map(|(_, filter)| self.attempt(claims, When::Now, filter).ok());
        plan.map_or_else(|| self.attempt(claims, When::Now, &|_, _| true), Ok)
    }

    /// Whether these claims could be met by `when`, and with what binding if they need one.
    fn foresee(&self, claims: &[usize], when: When) -> Result<Option<Binding>, Reason> {
        if self.waiter.numa == NumaMode::Bind {
            return self.attempt(claims, when, &|_, _| true).map(|plan| plan.numa);
        }
        self.check_counts(claims, when)?;
        // Placement is costly, and most claims need only a count: whatever the others take, enough is left.
        let is_tight = |claim: &usize| {
            let (view, all) = (&self.claims[*claim], self.count_in_pool(claims, *claim));
            let has_slices = !self.pools[view.pool].on_demand.is_empty();
            all > 1
                && (has_slices || view.within(when).len() < all || self.choice(*claim).is_some())
        };
        let tight: Vec<_> = claims.iter().copied().filter(is_tight).collect();
        let placed = self.place(&OnceCell::new(), &tight, when, &|_, _| true);
        placed.map(|_| None).map_err(|short| self.too_few(claims, short))
    }

    /// Places these claims as if every device that could be had by `when` were free.
    fn attempt(&self, claims: &[usize], when: When, filter: Filter<'_>) -> Result<Plan, Reason> {
        self.check_counts(claims, when)?;
        let offers = OnceCell::new();
        let plan = self.place(&offers, claims, when, filter);
        let plan = plan.map_err(|short| self.too_few(claims, short))?;
        if !self.waiter.binds() {
            return Ok(plan);
        }
        let problem = match self.bind(&plan, when) {
            Ok(binding) => return Ok(Plan { numa: Some(binding), ..plan }),
            Err(problem) => problem,
        };
        // The nodes of the best devices are full, but another node may have both.
        for node in
            self.snapshot.numa_nodes.unwrap_or_default().iter().filter(|_| !claims.is_empty())
        {
            let is_there = |claim: usize, device: usize| {
                let devices = self.pools[self.claims[claim].pool].pool.devices();
                devices[device].numa_node == Some(node.id) && filter(claim, device)
            };
            if let Ok(plan) = self.place(&offers, claims, when, &is_there)
                && let Ok(binding) = self.bind(&plan, when)
            {
                return Ok(Plan { numa: Some(binding), ..plan });
            }
        }
        match self.waiter.numa {
            NumaMode::Bind => Err(Reason::Numa(problem)),
            _ => Ok(Plan { is_partial: true, ..plan }),
        }
    }

    /// Checks the caps, and that each claim has enough devices by itself.
    fn check_counts(&self, claims: &[usize], when: When) -> Result<(), Reason> {
        for &claim in claims {
            let (position, count) = (self.claims[claim].pool, self.count_in_pool(claims, claim));
            let pool = self.pools[position].pool;
            if let Some(cap) = pool.policy.max_per_request.filter(|cap| count > *cap) {
                return Err(Reason::RequestCap { claim, count, cap });
            }
            if let Some(cap) = self.user_cap(position) {
                let theirs = self.pools[position].held_by(self.snapshot, &self.waiter.account);
                let lasting = theirs.filter(|(lease, _)| self.lasts(lease, when));
                let held: usize = lasting.map(|(_, devices)| devices).sum();
                let awaited = self.awaited(position, when);
                if held + awaited + count > cap {
                    return Err(Reason::UserCap { claim, count, cap, awaited });
                }
            }
        }
        let is_short =
            |claim: &usize| self.claims[*claim].within(when).len() < self.claims[*claim].count;
        claims
            .iter()
            .copied()
            .find(is_short)
            .map_or(Ok(()), |short| Err(self.too_few(claims, short)))
    }

    /// The most devices that the request's user may hold in a pool.
    pub(super) fn user_cap(&self, pool: usize) -> Option<usize> {
        self.pools[pool].pool.policy.max_per_user.filter(|_| !self.waiter.owner.is_maintenance())
    }

    /// What the user's earlier requests wait for. A container that comes back goes ahead of them.
    fn awaited(&self, pool: usize, when: When) -> usize {
        let mut former = self.snapshot.state.ledger.former.iter();
        let is_back =
            former.any(|it| it.is(&self.waiter.owner) && it.is_awaited(self.snapshot.now));
        if when < When::Later && !is_back { self.claimed.awaited(self.waiter, pool) } else { 0 }
    }

    /// `claim` is the first of `claims` that can't be met along with those before it.
    fn too_few(&self, claims: &[usize], claim: usize) -> Reason {
        let so_far = claims.split_inclusive(|it| *it == claim).next().unwrap_or_default();
        Reason::Devices { claim, count: self.count_in_pool(so_far, claim) }
    }

    fn count_in_pool(&self, claims: &[usize], like: usize) -> usize {
        let claims = claims.iter().map(|claim| &self.claims[*claim]);
        claims.filter(|claim| claim.pool == self.claims[like].pool).map(|claim| claim.count).sum()
    }

    /// Whether a lease would still be there by `when`.
    fn lasts(&self, lease: &Lease, when: When) -> bool {
        when < if self.snapshot.is_over(lease) { When::Soon } else { When::Later }
    }

    /// Fails with the first claim that is short. `offers` are kept for the next call with these claims.
    fn place(
        &self,
        offers: &OnceCell<Vec<Offer<'a>>>,
        claims: &[usize],
        when: When,
        filter: Filter<'_>,
    ) -> Result<Plan, usize> {
        let search = || self.by_search(offers, claims, when, filter);
        let ranked = self.by_ranking(claims, when, filter).map(|devices| vec![devices]);
        #[cfg(test)]
        if ranked.is_some() && self.pools.iter().all(PoolView::is_double_checked) {
            assert_eq!(search().ok(), ranked);
        }
        let placed = ranked.map_or_else(search, Ok)?;
        let picks = claims.iter().zip(placed).flat_map(|(claim, devices)| {
            devices.into_iter().map(|device| self.pick(*claim, device))
        });
        Ok(Plan {
            picks: picks.collect(),
            numa: None,
            booking: self.prospect.booking.map(|slot| slot.booking.name.clone()),
            time: self.prospect.time,
            is_partial: claims.len() < self.claims.len(),
        })
    }

    /// The devices for a lone claim that has no favourites. It spares each waiter a look at them all.
    fn by_ranking(&self, claims: &[usize], when: When, filter: Filter<'_>) -> Option<Vec<usize>> {
        let &[position] = claims else { return None };
        let claim = &self.claims[position];
        let (view, eligible) = (&self.pools[claim.pool], claim.within(when));
        let has_favourites = claim.resolved.claim.shared
            || self.may_be_warm(claim)
            || self.choice(position).is_some()
            || !view.on_demand.is_empty();
        if has_favourites || eligible.len() <= claim.count {
            return None;
        }
        let ranking = view.ranking.get_or_init(|| Ranking::new(&self.offer(view)));
        let order = ranking.order(eligible, claim.count)?.filter(|it| filter(position, *it));
        let mut devices: Vec<_> = order.take(claim.count).collect();
        devices.sort_unstable();
        (devices.len() == claim.count).then_some(devices)
    }

    /// The devices for each claim.
    fn by_search(
        &self,
        offers: &OnceCell<Vec<Offer<'a>>>,
        claims: &[usize],
        when: When,
        filter: Filter<'_>,
    ) -> Result<Vec<Vec<usize>>, usize> {
        let pools: BTreeSet<_> = claims.iter().map(|claim| self.claims[*claim].pool).collect();
        let need = |claim: &usize| {
            self.need(*claim, pools.range(..self.claims[*claim].pool).count(), when, filter)
        };
        let mut needs: Vec<Need> = claims.iter().map(need).collect();
        let has_no_choice = needs.len() == pools.len()
            && needs.iter().all(|need| need.eligible.len() == need.count)
            && pools.iter().all(|pool| self.pools[*pool].on_demand.is_empty());
        if has_no_choice {
            return Ok(needs.into_iter().map(|need| need.eligible).collect());
        }
        let offer = |pool: &usize| self.offer(&self.pools[*pool]);
        let offers = offers.get_or_init(|| pools.iter().map(offer).collect());
        let placed =
            slices::narrow(offers, &mut needs).and_then(|()| placement::place(offers, &needs));
        placed.map_err(|unmet| claims[unmet.need])
    }

    /// Without an IP, sparing a clearing is not worth worse links.
    fn spares_clearing(&self, claim: &ClaimView<'_>) -> bool {
        claim.count == 1 && self.pools[claim.pool].pool.clears()
    }

    fn may_be_warm(&self, claim: &ClaimView<'_>) -> bool {
        self.spares_clearing(claim) || !claim.resolved.builds.is_empty()
    }

    /// The claim as placement sees it. A vendor's choice stands while all of it can be had.
    fn need(&self, position: usize, offer: usize, when: When, filter: Filter<'_>) -> Need {
        let claim = &self.claims[position];
        let eligible = claim.within(when).into_iter().filter(|it| filter(position, *it));
        let eligible: Vec<_> = eligible.collect();
        let eligible = self.choice_among(position, &eligible).unwrap_or(eligible);
        let (spares_clearing, may_be_warm) = (self.spares_clearing(claim), self.may_be_warm(claim));
        let is_warm = |device: &usize| {
            let pick = self.pick(position, *device);
            (pick.build.is_some() || spares_clearing) && !pick.needs_load && !pick.needs_clearing
        };
        Need {
            offer,
            count: claim.count,
            warm: eligible.iter().copied().filter(|it| may_be_warm && is_warm(it)).collect(),
            eligible,
            shared: claim.resolved.claim.shared,
            topology: claim.resolved.claim.topology.unwrap_or_default(),
        }
    }

    /// The vendor's choice for the claim, if it has made one and all of that is among `devices`.
    pub(super) fn choice_among(&self, claim: usize, devices: &[usize]) -> Option<Vec<usize>> {
        let ids: BTreeSet<_> = self.choice(claim)?.iter().collect();
        let all = self.pools[self.claims[claim].pool].pool.devices();
        let chosen = devices.iter().copied().filter(|at| ids.contains(&all[*at].id));
        Some(chosen.collect::<Vec<_>>()).filter(|chosen| chosen.len() == self.claims[claim].count)
    }

    fn choice(&self, claim: usize) -> Option<&'a Vec<DeviceId>> {
        let (_, choices) = self.snapshot.asking.filter(|_| self.snapshot.is_asking(self.waiter))?;
        choices.get(&claim)
    }

    fn pick(&self, position: usize, device: usize) -> Pick {
        let (claim, waiter) = (&self.claims[position], self.waiter);
        let view = &self.pools[claim.pool];
        let is_joined = matches!(claim.at(device), Some(Availability::Slot(_)));
        let is_loaded = |ip| view.loaded(device).is_some_and(|loaded| loaded.is_build(ip));
        Pick {
            claim: position,
            pool: claim.pool,
            device,
            build: claim.build_position(device),
            is_joined,
            needs_clearing: view.pool.clears()
                && !is_joined
                && !waiter.owner.is_maintenance()
                && self.snapshot.state.ledger.has_others_data(
                    view.card(device),
                    &view.pool.devices()[device],
                    &tenant(&waiter.user, &waiter.account),
                ),
            needs_load: !is_joined && claim.build(device).is_some_and(|it| !is_loaded(&it.ip)),
        }
    }

    fn offer(&self, view: &PoolView<'a>) -> Offer<'a> {
        let costs = self.snapshot.state.ledger.demand.get(&view.pool.name).map(|demand| {
            let loaded = (0..view.size()).map(|device| view.loaded(device)?.id.as_ref());
            demand.overwrite_costs(&loaded.collect::<Vec<_>>())
        });
        let candidate = |(position, device)| {
            Candidate {
                device,
                free: view.holders(position).is_empty()
                    && view.devices[position].mark.is_none()
                    && view.pool.fault(position).is_none(),
                // A public device is never had whole, so nearness counts for more than gathering.
                sharers: if view.pool.devices()[position].is_public {
                    0
                } else {
                    view.fullness(position)
                },
                demand: costs.as_ref().map_or(0.0, |costs| costs[position]),
            }
        };
        let devices = view.pool.devices().iter().enumerate().map(candidate).collect();
        Offer { devices, links: &view.pool.inventory.links }
    }

    fn bind(&self, plan: &Plan, when: When) -> Result<Binding, String> {
        let all = (&self.snapshot.state.ledger.leases[..], &self.claimed.rooms[..]);
        let (leases, kept) = if when < When::Later { all } else { Default::default() };
        let held = leases.iter().filter_map(|it| it.numa.as_ref().filter(|_| self.lasts(it, when)));
        let taken: Vec<_> = held.chain(kept).collect();
        let picked = plan.picks.iter().map(|it| &self.pools[it.pool].pool.devices()[it.device]);
        let near: Vec<_> = picked.clone().filter_map(|device| device.numa_node).collect();
        let (nodes, limits) = (self.snapshot.numa_nodes.unwrap_or_default(), &self.waiter.limits);
        match numa::bind(nodes, &taken, limits, &near) {
            Ok(binding) => Ok(numa::with_memory_of(binding, picked, limits)),
            Err(error) if kept.is_empty() => Err(error.to_string()),
            Err(error) => {
                Err(format!("{error}\nSome of the room is kept for requests in the queue."))
            }
        }
    }
}
