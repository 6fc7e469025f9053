//! Tells by counting that some holders are too few to make way, which spares asking the planner.

use std::collections::{BTreeMap, HashMap};

use super::availability::When;
use super::calendar::is_meant_for;
use super::device_set::DeviceSet;
use super::planner::Planner;
use super::pool_view::PoolView;
use crate::model::{Lease, LeaseId};

/// What a request lacks, and how much of that the holders who are counted would free.
#[derive(Default)]
pub(super) struct Tally<'a> {
    shortfalls: Vec<Shortfall>,
    /// The devices of each lease, by pool and position.
    held: HashMap<&'a LeaseId, Vec<(usize, usize)>>,
}

/// That of one claim, or of all the claims on one pool.
struct Shortfall {
    pool: usize,
    suited: DeviceSet,
    lacking: usize,
    freed: usize,
}

impl<'a> Tally<'a> {
    pub(super) fn new(planner: &Planner<'_, 'a>, claims: &[usize]) -> Self {
        let (mut tally, mut by_pool) = (Self::default(), BTreeMap::<_, Vec<_>>::new());
        for claim in claims.iter().map(|it| &planner.claims[*it]) {
            by_pool.entry(claim.pool).or_default().push(claim);
        }
        for (pool, claims) in &by_pool {
            for together in claims.chunks(1).chain((claims.len() > 1).then_some(&claims[..])) {
                let (mut suited, mut near, mut count) = <(DeviceSet, DeviceSet, usize)>::default();
                for claim in together {
                    (suited, near) = (suited | &claim.suited, near | &claim.within(When::Soon));
                    count += claim.count;
                }
                let lacking = count.saturating_sub(near.len());
                tally.shortfalls.push(Shortfall { pool: *pool, suited, lacking, freed: 0 });
            }
        }
        // A holder that leaves can open a booking, or change how many parts `all` means.
        let may_open_more = |view: &PoolView<'_>| {
            !view.on_demand.is_empty()
                || view.bookings.iter().any(|it| is_meant_for(it.booking, planner.waiter))
        };
        let mut pools = planner.claims.iter().map(|claim| &planner.pools[claim.pool]);
        let lacking: usize = tally.shortfalls.iter().map(|it| it.lacking).sum();
        if lacking <= 1 || pools.any(may_open_more) {
            return Self::default();
        }
        for (pool, view) in by_pool.into_keys().map(|pool| (pool, &planner.pools[pool])) {
            for at in 0..view.size() {
                for (lease, _) in view.holders(at) {
                    tally.held.entry(&lease.id).or_default().push((pool, at));
                }
            }
        }
        tally
    }

    pub(super) fn add(&mut self, lease: &Lease) {
        self.change(lease, |freed| *freed += 1);
    }

    /// Takes back one that has been added.
    pub(super) fn remove(&mut self, lease: &Lease) {
        self.change(lease, |freed| *freed -= 1);
    }

    pub(super) fn may_suffice(&self) -> bool {
        self.shortfalls.iter().all(|it| it.freed >= it.lacking)
    }

    fn change(&mut self, lease: &Lease, change: fn(&mut usize)) {
        for &(pool, at) in self.held.get(&lease.id).into_iter().flatten() {
            let eased = self.shortfalls.iter_mut();
            let eased = eased.filter(|it| it.pool == pool && it.suited.contains(at));
            eased.for_each(|it| change(&mut it.freed));
        }
    }
}
