//! The order in which lone needs take a pool's devices, which is worked out once for a whole queue.

use std::collections::BTreeMap;

use super::fabric::Fabric;
use super::plan::own_scores;
use super::problem::Offer;
use crate::schedule::device_set::DeviceSet;

/// What [`place`](super::place) would give a request's only need, if that neither shares nor has
/// warm devices.
pub(in crate::schedule) struct Ranking {
    /// The devices that score alike, the best first.
    tiers: Vec<DeviceSet>,
    is_flat: bool,
}

impl Ranking {
    pub(in crate::schedule) fn new(offer: &Offer<'_>) -> Self {
        let (fabric, mut tiers) = (Fabric::new(offer), BTreeMap::<_, DeviceSet>::new());
        let free: Vec<_> = offer.devices.iter().map(|candidate| candidate.free).collect();
        for (device, score) in own_scores(offer, &fabric, &free).into_iter().enumerate() {
            tiers.entry(score).or_default().insert(device);
        }
        Self { tiers: tiers.into_values().collect(), is_flat: fabric.is_flat() }
    }

    /// The `eligible` devices, the best first, unless the links among `count` of them would matter.
    pub(in crate::schedule) fn order(
        &self,
        eligible: DeviceSet,
        count: usize,
    ) -> Option<impl Iterator<Item = usize>> {
        let order = self.tiers.iter().flat_map(move |tier| tier.clone() & &eligible);
        (count == 1 || self.is_flat).then_some(order)
    }
}
