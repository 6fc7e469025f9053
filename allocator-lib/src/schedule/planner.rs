//! The planner: what one request would get, or what it lacks and for how long.

use super::availability::{Availability, ClaimView, When};
use super::decision::{Pick, Plan, Reason, Shortage};
use super::keep::Claimed;
use super::numa;
use super::placement::{self, Candidate, Need, Offer};
use super::pool_view::{DeviceView, PoolView};
use super::prospect::Prospect;
use super::slices;
use super::snapshot::Snapshot;
use crate::model::numa::Binding;
use crate::model::{Lease, NumaMode, Waiter, tenant};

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
            claim.devices.iter().filter(|it| matches!(it, Availability::Unhealthy(_))).count()
        };
        matches!(shortage.reason, Reason::Devices { .. })
            && shortage.when == When::Never
            && claims().any(|claim| unhealthy(claim) > 0)
            && claims().all(|it| it.within(When::Later).count() + unhealthy(it) >= it.count)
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
        let has_not_failed = |claim: usize, device: usize| {
            let (claim, pool) = (&self.claims[claim], self.pools[self.claims[claim].pool].pool);
            !claim.resolved.failed.contains(&pool.devices()[device].id)
        };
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

    /// Whether these claims could be met by `when`, and with what binding.
    fn foresee(&self, claims: &[usize], when: When) -> Result<Option<Binding>, Reason> {
        let is_alone = |claim: &usize| {
            let view = &self.claims[*claim];
            let devices = self.pools[view.pool].pool.devices();
            self.count_in_pool(claims, *claim) == view.count
                && (view.count == 1 || !view.within(when).any(|at| devices[at].is_on_demand()))
        };
        // Placement is costly, and most waiters need only a count.
        if !self.waiter.binds() && claims.iter().all(is_alone) {
            return self.check_counts(claims, when).map(|()| None);
        }
        self.attempt(claims, when, &|_, _| true).map(|plan| plan.numa)
    }

    /// Places these claims as if every device that could be had by `when` were free.
    fn attempt(&self, claims: &[usize], when: When, filter: Filter<'_>) -> Result<Plan, Reason> {
        self.check_counts(claims, when)?;
        let offers: Vec<_> = self.pools.iter().map(|pool| self.offer(pool)).collect();
        let plan = self.place(&offers, claims, when, filter)?;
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
                let theirs =
                    self.lasting(when).filter(|lease| lease.counts_against(&self.waiter.account));
                let held: usize = theirs.map(|lease| lease.in_pool(&pool.name).count()).sum();
                let awaited = self.awaited(position, when);
                if held + awaited + count > cap {
                    return Err(Reason::UserCap { claim, count, cap, awaited });
                }
            }
        }
        let is_short =
            |claim: &usize| self.claims[*claim].within(when).count() < self.claims[*claim].count;
        claims.iter().position(is_short).map_or(Ok(()), |short| Err(self.too_few(claims, short)))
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

    fn too_few(&self, claims: &[usize], short: usize) -> Reason {
        let claim = claims[short];
        Reason::Devices { claim, count: self.count_in_pool(&claims[..=short], claim) }
    }

    fn count_in_pool(&self, claims: &[usize], like: usize) -> usize {
        let claims = claims.iter().map(|claim| &self.claims[*claim]);
        claims.filter(|claim| claim.pool == self.claims[like].pool).map(|claim| claim.count).sum()
    }

    /// The leases that would still be there by `when`.
    fn lasting(&self, when: When) -> impl Iterator<Item = &'a Lease> {
        let ends =
            |lease: &Lease| if self.snapshot.is_over(lease) { When::Soon } else { When::Later };
        self.snapshot.state.ledger.leases.iter().filter(move |lease| when < ends(lease))
    }

    fn place(
        &self,
        offers: &[Offer<'_>],
        claims: &[usize],
        when: When,
        filter: Filter<'_>,
    ) -> Result<Plan, Reason> {
        let mut needs: Vec<Need> =
            claims.iter().map(|claim| self.need(*claim, when, filter)).collect();
        let placed =
            slices::narrow(offers, &mut needs).and_then(|()| placement::place(offers, &needs));
        let placed = placed.map_err(|it| self.too_few(claims, it.need))?;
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

    /// The claim as placement sees it. A vendor's choice stands while all of it can be had.
    fn need(&self, position: usize, when: When, filter: Filter<'_>) -> Need {
        let claim = &self.claims[position];
        let mut eligible: Vec<_> = claim.within(when).filter(|it| filter(position, *it)).collect();
        let chosen: Vec<_> =
            eligible.iter().copied().filter(|it| self.is_chosen(position, *it)).collect();
        if chosen.len() == claim.count {
            eligible = chosen;
        }
        // Without an IP, sparing a clearing is not worth worse links.
        let is_warm = |device: &usize| {
            let pick = self.pick(position, *device);
            let saves_work =
                pick.build.is_some() || (claim.count == 1 && self.pools[claim.pool].pool.clears());
            saves_work && !pick.needs_load && !pick.needs_clearing
        };
        Need {
            offer: claim.pool,
            count: claim.count,
            warm: eligible.iter().copied().filter(is_warm).collect(),
            eligible,
            shared: claim.resolved.claim.shared,
            topology: claim.resolved.claim.topology.unwrap_or_default(),
        }
    }

    /// Whether the vendor has made a choice for the claim, all of which is among `devices`.
    pub(super) fn has_choice_among(&self, claim: usize, devices: &[usize]) -> bool {
        devices.iter().filter(|it| self.is_chosen(claim, **it)).count() == self.claims[claim].count
    }

    /// Whether the vendor has chosen this device for the claim.
    fn is_chosen(&self, claim: usize, device: usize) -> bool {
        let asking = self.snapshot.asking.filter(|_| self.snapshot.is_asking(self.waiter));
        let id = &self.pools[self.claims[claim].pool].pool.devices()[device].id;
        asking.and_then(|(_, choices)| choices.get(&claim)).is_some_and(|ids| ids.contains(id))
    }

    fn pick(&self, position: usize, device: usize) -> Pick {
        let (claim, waiter) = (&self.claims[position], self.waiter);
        let view = &self.pools[claim.pool];
        let is_joined = matches!(claim.devices[device], Availability::Slot(_));
        let is_loaded = |ip| view.loaded(device).is_some_and(|loaded| loaded.is_build(ip));
        let (ledger, card) = (&self.snapshot.state.ledger, view.devices[device].card);
        Pick {
            claim: position,
            pool: claim.pool,
            device,
            build: claim.builds[device],
            is_joined,
            needs_clearing: view.pool.clears()
                && !is_joined
                && !waiter.owner.is_maintenance()
                && ledger.has_others_data(
                    card,
                    &view.pool.devices()[device],
                    &tenant(&waiter.user, &waiter.account),
                ),
            needs_load: !is_joined && claim.build(device).is_some_and(|it| !is_loaded(&it.ip)),
        }
    }

    fn offer(&self, view: &PoolView<'a>) -> Offer<'a> {
        let costs = self.snapshot.state.ledger.demand.get(&view.pool.name).map(|demand| {
            let loaded = (0..view.devices.len()).map(|device| view.loaded(device)?.id.as_ref());
            demand.overwrite_costs(&loaded.collect::<Vec<_>>())
        });
        let candidate = |(position, device)| {
            let state: &DeviceView<'_> = &view.devices[position];
            Candidate {
                device,
                free: state.holders.is_empty()
                    && state.mark.is_none()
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
        let kept = if when < When::Later { &self.claimed.rooms[..] } else { &[] };
        let held = self.lasting(when).filter_map(|lease| lease.numa.as_ref());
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
