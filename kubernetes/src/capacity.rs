//! Puts a device's slots and memory as consumable capacity, so that the scheduler counts sharers
//! as the store does. It does no I/O.
//!
//! A request that names no `slots` consumes them all, and so has the device to itself.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use allocator_lib::PoolName;
use k8s_openapi::api::resource::v1::{
    CapacityRequestPolicy, CapacityRequestPolicyRange, Device, DeviceCapacity,
};

use crate::quantity::spell;
use crate::slices::Offer;

pub(crate) const SLOTS: &str = "slots";
pub(crate) const MEMORY: &str = "memory";

/// What the cluster makes of consumable capacity.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Support {
    /// Its feature gate is off, and the API server drops the fields.
    Off,
    /// The scheduler of 1.34 gives a request's nth device only if the slice's nth has room too. See
    /// `allocateDevice` in its `allocator_experimental.go`.
    ByPosition,
    Full,
}

/// Some of a device.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Room {
    pub(crate) slots: u64,
    /// None at all if its size is unknown.
    pub(crate) memory: u64,
}

impl Room {
    /// What is left of this whole device beside sharers that have each named this memory, or none.
    pub(crate) fn beside(self, sharers: impl Iterator<Item = Option<u64>>) -> Self {
        sharers.fold(self, |left, memory| Self {
            slots: left.slots.saturating_sub(1),
            memory: left.memory.saturating_sub(memory.unwrap_or(self.per_slot())),
        })
    }

    fn per_slot(self) -> u64 {
        self.memory / self.slots.max(1)
    }
}

/// A device that is in service, and that nobody outside the cluster has to themselves.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Stock {
    /// It has no capacity yet.
    pub(crate) device: Device,
    pub(crate) whole: Room,
    /// What sharers outside the cluster leave. The scheduler counts its own against that.
    pub(crate) for_pods: Room,
    /// What all its holders leave.
    pub(crate) free: Room,
}

impl Stock {
    pub(crate) fn can_be_shared(&self) -> bool {
        self.whole.slots > 1
    }

    /// The device as a slice has it, unless no pod could get it.
    pub(crate) fn offered(&self, support: Support) -> Option<Device> {
        let Self { whole, for_pods, .. } = *self;
        let is_shared = self.can_be_shared() && support != Support::Off;
        let capacities = if is_shared {
            // A default may exceed the value, and is then met by nobody.
            let slots = consumable(for_pods.slots, whole.slots, None)?;
            // With a step, the scheduler rounds to whole bytes.
            let memory = match whole.per_slot() {
                0 => None,
                default => Some(consumable(for_pods.memory, default, Some(1))?),
            };
            [(SLOTS, Some(slots)), (MEMORY, memory)]
        } else if for_pods == whole {
            let fixed = |value| DeviceCapacity { value: spell(value), request_policy: None };
            [(SLOTS, Some(fixed(1))), (MEMORY, (whole.memory > 0).then(|| fixed(whole.memory)))]
        } else {
            return None;
        };
        let known = capacities.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it?)));
        Some(Device {
            allow_multiple_allocations: is_shared.then_some(true),
            capacity: Some(known.collect()),
            ..self.device.clone()
        })
    }
}

/// There is none if `value` is less than the API allows: one unit, and one step more.
fn consumable(value: u64, default: u64, step: Option<u64>) -> Option<DeviceCapacity> {
    let range = CapacityRequestPolicyRange { min: spell(1), max: None, step: step.map(spell) };
    let policy = CapacityRequestPolicy {
        default: Some(spell(default)),
        valid_range: Some(range),
        valid_values: None,
    };
    (value > step.unwrap_or(0))
        .then(|| DeviceCapacity { value: spell(value), request_policy: Some(policy) })
}

/// What the node has, by pool.
pub(crate) type Survey = BTreeMap<PoolName, Vec<Stock>>;

/// The scheduler takes the first device that has room, so in a steady order sharers gather. Where the
/// first must always have room, the emptiest goes there.
pub(crate) fn offer(survey: &Survey, support: Support) -> Offer {
    let devices = |stocks: &[Stock]| {
        let mut stocks = Vec::from_iter(stocks);
        if support == Support::ByPosition && stocks.iter().any(|it| it.can_be_shared()) {
            stocks.sort_by_key(|Stock { whole, free, .. }| {
                (free.slots == 0, free != whole, Reverse((free.memory, free.slots)))
            });
        }
        stocks.into_iter().filter_map(|stock| stock.offered(support)).collect()
    };
    survey.iter().map(|(pool, stocks)| (pool.clone(), devices(stocks))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const WHOLE: Room = Room { slots: 4, memory: 80 };

    fn stock(name: &str, outside: &[Option<u64>], pods: &[Option<u64>]) -> Stock {
        Stock {
            device: Device { name: name.into(), ..Default::default() },
            whole: WHOLE,
            for_pods: WHOLE.beside(outside.iter().copied()),
            free: WHOLE.beside(outside.iter().chain(pods).copied()),
        }
    }

    fn names(stocks: &[Stock], support: Support) -> Vec<String> {
        let survey = [("gpu".parse().unwrap(), stocks.to_vec())].into();
        offer(&survey, support).into_values().flatten().map(|device| device.name).collect()
    }

    #[test]
    fn sharers_outside_the_cluster_lessen_the_capacity_and_not_the_defaults() {
        let device = stock("a", &[None, Some(45)], &[Some(5)]).offered(Support::Full).unwrap();
        let slots = json!({"default": "4", "validRange": {"min": "1"}});
        let memory = json!({"default": "20", "validRange": {"min": "1", "step": "1"}});
        let expected = json!({
            "slots": {"value": "2", "requestPolicy": slots},
            "memory": {"value": "15", "requestPolicy": memory},
        });
        assert_eq!(json!(device.capacity), expected);
    }

    #[test]
    fn a_device_that_no_pod_could_join_is_left_out() {
        let stocks = [
            stock("no-slot", &[Some(1); 4], &[]),
            stock("no-memory", &[Some(79)], &[]),
            stock("joined", &[None], &[]),
            stock("pods", &[], &[None; 4]),
        ];
        assert_eq!(names(&stocks, Support::Full), ["joined", "pods"]);
        assert_eq!(names(&stocks, Support::Off), ["pods"]);
    }

    #[test]
    fn only_a_scheduler_that_goes_by_position_gets_the_emptiest_first() {
        let stocks = [
            stock("full", &[], &[Some(1); 4]),
            stock("large", &[], &[Some(70)]),
            stock("small", &[], &[Some(10)]),
            stock("empty", &[], &[]),
        ];
        assert_eq!(names(&stocks, Support::Full), ["full", "large", "small", "empty"]);
        assert_eq!(names(&stocks, Support::ByPosition), ["empty", "small", "large", "full"]);
    }
}
