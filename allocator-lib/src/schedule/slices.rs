//! Devices that are made on demand: which of them go together, and which spoil the least.
//!
//! Each takes some slices of its card, and no slice serves two at once. Placement knows only devices
//! that are independent, so the choice among these is made first, and here.

use std::cmp::Reverse;

use super::placement::{Need, Offer, Unmet};
use crate::model::{Device, Topology};

/// The choices that one search may try. The first ones nearly always lead to an answer.
const STEPS: usize = 2000;

/// Those of `positions` that overlap none before them.
pub(super) fn apart(
    devices: &[Device],
    positions: impl Iterator<Item = usize>,
) -> impl Iterator<Item = usize> {
    let mut kept: Vec<&Device> = Vec::new();
    positions.filter(move |at| {
        let device = &devices[*at];
        let is_apart = !device.is_on_demand() || !kept.iter().any(|other| device.overlaps(other));
        kept.extend(is_apart.then_some(device));
        is_apart
    })
}

/// Leaves each need that could have devices on demand only those that it is to get.
pub(super) fn narrow(offers: &[Offer<'_>], needs: &mut [Need]) -> Result<(), Unmet> {
    for (pool, offer) in offers.iter().enumerate() {
        let size = |need: &Need| {
            need.eligible.iter().map(|at| offer.devices[*at].device.slices.count_ones()).max()
        };
        let mut order: Vec<usize> =
            (0..needs.len()).filter(|it| needs[*it].offer == pool).collect();
        let Some(&last) = order.last() else { continue };
        // Small ones fit in around large ones.
        order.sort_by_key(|need| Reverse(size(&needs[*need])));
        if size(&needs[order[0]]) <= Some(0) {
            continue;
        }
        let devices: Vec<_> = offer.devices.iter().map(|it| it.device).collect();
        let mut search = Search { offer, devices, needs, taken: Vec::new(), steps: STEPS };
        let open = order.iter().map(|need| (*need, needs[*need].eligible.clone()));
        if !search.fill(open.collect()) {
            return Err(Unmet { need: last });
        }
        let taken = search.taken;
        for index in order {
            if size(&needs[index]) > Some(0) {
                needs[index].eligible.retain(|at| taken.contains(&(index, *at)));
                needs[index].warm.retain(|at| taken.contains(&(index, *at)));
            }
        }
    }
    Ok(())
}

/// A search in one pool, which takes a choice back if it leaves another need too little.
struct Search<'s> {
    offer: &'s Offer<'s>,
    devices: Vec<&'s Device>,
    needs: &'s [Need],
    /// Each need that has been given a device, with that device.
    taken: Vec<(usize, usize)>,
    steps: usize,
}

impl Search<'_> {
    /// Meets the `open` needs, each from the devices that come with it.
    fn fill(&mut self, mut open: Vec<(usize, Vec<usize>)>) -> bool {
        open.retain(|(need, _)| self.lacking(*need) > 0);
        open.iter_mut().for_each(|(_, options)| options.retain(|at| !self.is_taken(*at)));
        let Some((need, options)) = open.first_mut() else { return true };
        let need = *need;
        options.sort_by_cached_key(|at| Reverse(self.cost(need, *at)));
        while self.steps > 0 && open.iter().all(|(it, options)| self.may_do(*it, options)) {
            self.steps -= 1;
            self.taken.extend(open[0].1.pop().map(|best| (need, best)));
            if self.fill(open.clone()) {
                return true;
            }
            self.taken.pop();
        }
        false
    }

    fn lacking(&self, need: usize) -> usize {
        self.needs[need].count - self.taken.iter().filter(|(taker, _)| *taker == need).count()
    }

    fn is_taken(&self, at: usize) -> bool {
        self.taken.iter().any(|(_, it)| *it == at || self.devices[at].overlaps(self.devices[*it]))
    }

    /// Whether `options` can be enough. Two that have the same last slice overlap.
    fn may_do(&self, need: usize, options: &[usize]) -> bool {
        let key = |at: &usize| match self.devices[*at] {
            device if device.is_on_demand() => Ok((device.parent_id(), device.slices.ilog2())),
            _ => Err(*at),
        };
        let distinct: std::collections::BTreeSet<_> = options.iter().map(key).collect();
        distinct.len() >= self.lacking(need)
    }

    /// One that is there already costs nothing. Another costs the free ones that it overlaps, and the
    /// largest of those counts before all others.
    fn cost(&self, need: usize, at: usize) -> (usize, bool, Vec<u32>, usize) {
        let device = self.devices[at];
        let is_lost = |other: &usize| {
            device.overlaps(self.devices[*other])
                && self.offer.devices[*other].free
                && !self.is_taken(*other)
        };
        let lost = (0..self.devices.len()).filter(is_lost);
        let mut lost: Vec<_> = lost.map(|other| self.devices[other].slices.count_ones()).collect();
        lost.sort_unstable_by_key(|size| Reverse(*size));
        let is_too_near = |(taker, other): &&(usize, usize)| {
            self.needs[need].topology == Topology::Spread
                && *taker == need
                && self.devices[*other].parent_id() == device.parent_id()
        };
        (self.taken.iter().filter(is_too_near).count(), device.is_on_demand(), lost, at)
    }
}
