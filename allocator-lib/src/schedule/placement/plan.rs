//! Takes a request's needs one at a time, and scores each one's options against the others.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::choice::{Choice, Score};
use super::fabric::Fabric;
use super::matching::Matching;
use super::problem::{Candidate, Need, Offer, Unmet};
use super::search::Search;

/// So many needs, the first to be placed, also look at where the others of them could go. That is
/// costly, and the rest have placed devices to be near.
const LOOKAHEAD: usize = 4;

/// A request that can be met, part of the way to being placed.
pub(super) struct Plan<'a> {
    offers: &'a [Offer<'a>],
    needs: &'a [Need],
    /// One for each offer.
    pools: Vec<Pool>,
}

struct Pool {
    fabric: Fabric,
    matching: Matching,
    /// For each device, whether the next request could still have it.
    free: Vec<bool>,
    /// For each device, the cost of its links to the devices placed so far.
    distance: Vec<i64>,
}

impl<'a> Plan<'a> {
    pub(super) fn new(offers: &'a [Offer<'a>], needs: &'a [Need]) -> Result<Self, Unmet> {
        let matching = |(index, offer)| Matching::new(index, offer, needs);
        let matchings: Vec<_> = offers.iter().enumerate().map(matching).collect();
        let unmet = matchings.iter().filter_map(|matching| matching.as_ref().err());
        if let Some(&first) = unmet.min_by_key(|unmet| unmet.need) {
            return Err(first);
        }
        let pool = |(offer, matching): (&Offer<'_>, Matching)| Pool {
            fabric: Fabric::new(offer),
            matching,
            free: offer.devices.iter().map(|candidate| candidate.free).collect(),
            distance: vec![0; offer.devices.len()],
        };
        let pools = offers.iter().zip(matchings.into_iter().flatten()).map(pool).collect();
        Ok(Self { offers, needs, pools })
    }

    /// The devices of each need.
    pub(super) fn settle(mut self) -> Vec<Vec<usize>> {
        // A large need has the most to lose by its links, and small ones fit in around it.
        let mut order: Vec<usize> = (0..self.needs.len()).collect();
        order.retain(|&need| self.needs[need].count > 0);
        order.sort_by_key(|&need| Reverse(self.needs[need].count));
        let mut placed = vec![Vec::new(); self.needs.len()];
        for (turn, &need) in order.iter().enumerate() {
            let later = order.get(turn + 1..order.len().min(LOOKAHEAD)).unwrap_or_default();
            placed[need] = self.choose(need, later);
            if turn + 1 < order.len() {
                self.take(need, &placed[need]);
            }
        }
        placed
    }

    fn choose(&mut self, index: usize, later: &[usize]) -> Vec<usize> {
        let need = &self.needs[index];
        let (mut chosen, options) = self.pools[need.offer].matching.split_options(index);
        let count = need.count - chosen.len();
        if count == options.len() {
            chosen.extend(options);
        } else if count > 0 {
            let scores = self.scores(need, &options, later);
            let Pool { fabric, matching, .. } = &mut self.pools[need.offer];
            let choice = &Choice::new(fabric, need.topology, &chosen, options, scores);
            chosen.extend(Search { choice, matching, need: index, count }.run());
        }
        chosen.sort_unstable();
        chosen
    }

    /// What each of `options` scores by itself.
    fn scores(&self, need: &Need, options: &[usize], later: &[usize]) -> Vec<Score> {
        let pool = &self.pools[need.offer];
        let mut own = own_scores(&self.offers[need.offer], &pool.fabric, &pool.free);
        need.warm.iter().for_each(|&device| own[device].demand = 0);
        let score = |&device: &usize| Score { distance: pool.distance[device], ..own[device] };
        let mut scores: Vec<Score> = options.iter().map(score).collect();

        for &index in later {
            let other = &self.needs[index];
            let theirs = self.pools[other.offer].matching.options(index);
            let mut by_class = BTreeMap::new();
            for (&device, score) in options.iter().zip(&mut scores) {
                // Taking a device that the other need could have leaves it one fewer.
                let rivalled = other.offer == need.offer && theirs.binary_search(&device).is_ok();
                let class = by_class.entry((pool.fabric.class(device), rivalled));
                score.distance += *class.or_insert_with(|| {
                    let costs = self.costs(need.offer, device, other.offer);
                    let left = theirs.iter().filter(|&&d| !rivalled || d != device);
                    sum_of_least(left.map(|&d| costs[d]).collect(), other.count)
                });
            }
        }
        scores
    }

    /// The cost of the link from a device of one pool to each device of another, or of the same.
    fn costs(&self, from: usize, device: usize, to: usize) -> Vec<i32> {
        let fabric = &self.pools[from].fabric;
        if from == to {
            return fabric.costs_from(device);
        }
        self.pools[to].fabric.costs_from_seat(fabric.seat(device))
    }

    /// Keeps `devices` from the needs that follow, and draws those towards them.
    fn take(&mut self, index: usize, devices: &[usize]) {
        let need = &self.needs[index];
        let pool = &mut self.pools[need.offer];
        for &device in devices {
            pool.matching.pin(index, device);
            pool.free[device] = false;
        }
        let mut by_class: BTreeMap<usize, (usize, i64)> = BTreeMap::new();
        for &device in devices {
            by_class.entry(pool.fabric.class(device)).or_insert((device, 0)).1 += 1;
        }
        for to in 0..self.pools.len() {
            for &(device, times) in by_class.values() {
                let costs = self.costs(need.offer, device, to);
                for (distance, cost) in self.pools[to].distance.iter_mut().zip(costs) {
                    *distance += times * i64::from(cost);
                }
            }
        }
    }
}

/// What taking each device costs, whoever takes it.
pub(super) fn own_scores(offer: &Offer<'_>, fabric: &Fabric, free: &[bool]) -> Vec<Score> {
    let score = |(candidate, loss): (&Candidate<'_>, _)| Score {
        demand: thousandths(candidate.demand),
        loss,
        ..Score::default()
    };
    offer.devices.iter().zip(fabric.losses(free)).map(score).collect()
}

fn sum_of_least(mut costs: Vec<i32>, count: usize) -> i64 {
    if count < costs.len() {
        costs.select_nth_unstable(count);
    }
    costs.into_iter().take(count).map(i64::from).sum()
}

/// Whole numbers add up the same in any order, which keeps ties exact.
#[expect(clippy::cast_possible_truncation, reason = "the cast saturates, and rounding is meant")]
fn thousandths(demand: f64) -> i64 {
    i64::from((demand * 1000.0).ceil() as i32)
}
