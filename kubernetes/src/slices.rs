//! What the node offers, and the writes that make its ResourceSlices say so. It does no I/O.

use std::collections::BTreeMap;

use allocator_lib::{DeviceStatus, PoolName};
use k8s_openapi::api::resource::v1::{
    Device, DeviceAttribute, ResourcePool, ResourceSlice, ResourceSliceSpec,
};
use kube::ResourceExt;

use crate::{DRIVER, names};

/// The API's limits on a slice, and on a string attribute.
const MAX_DEVICES: usize = 128;
const MAX_TEXT: usize = 64;

/// The devices that the scheduler may pick, by pool.
pub(crate) type Offer = BTreeMap<PoolName, Vec<Device>>;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Writes {
    /// Slices to create or, if they have a resource version, to replace.
    pub(crate) put: Vec<ResourceSlice>,
    pub(crate) delete: Vec<String>,
}

/// Its name and attributes.
pub(crate) fn describe(device: &DeviceStatus) -> Device {
    // A selector that names a missing attribute is an error, which stops the pod from being
    // scheduled anywhere. So unknown texts are empty.
    let texts = [
        ("pool", Some(device.pool.as_str())),
        ("id", Some(device.id.as_str())),
        ("vendor", device.vendor.as_deref()),
        ("model", device.model.as_deref()),
        ("board", device.board.as_deref()),
        ("ip", device.ip.as_deref()),
    ];
    // Unknown places are left out, or `matchAttribute` would take them for the same place.
    let numa_node = |node: u32| DeviceAttribute { int: Some(node.into()), ..Default::default() };
    let places = [
        ("numaNode", device.numa_node.map(numa_node)),
        ("resource.kubernetes.io/pcieRoot", device.pci_path.first().map(|root| text(root))),
        ("resource.kubernetes.io/pciBusID", device.pci_path.last().map(|address| text(address))),
    ];
    let attributes = (texts.into_iter())
        .map(|(name, value)| (name, Some(text(value.unwrap_or_default()))))
        .chain(places)
        .filter_map(|(name, value)| Some((name.to_owned(), value?)));
    Device {
        name: names::label(device.id.as_str()),
        attributes: Some(attributes.collect()),
        ..Default::default()
    }
}

/// A text that is cut short ends in `...`, so that it equals no other.
fn text(value: &str) -> DeviceAttribute {
    let mut value = value.to_owned();
    if value.len() > MAX_TEXT {
        let end = (0..=MAX_TEXT - 3).rfind(|end| value.is_char_boundary(*end)).unwrap_or_default();
        value.replace_range(end.., "...");
    }
    DeviceAttribute { string: Some(value), ..Default::default() }
}

/// The scheduler uses a pool only when all its slices are there, with the newest generation. So
/// any difference in a pool rewrites all of it, and leaves the other pools alone.
pub(crate) fn writes(node: &str, offer: &Offer, published: Vec<ResourceSlice>) -> Writes {
    let mut published: BTreeMap<_, _> =
        published.into_iter().map(|slice| (slice.name_any(), slice)).collect();
    let mut put = Vec::new();
    for (pool, devices) in offer {
        let name = names::pool(node, pool);
        let pools = published.values().map(|slice| &slice.spec.pool);
        let newest = pools.filter(|it| it.name == name).map(|it| it.generation).max().unwrap_or(0);
        let count = devices.len().div_ceil(MAX_DEVICES).max(1);
        let resource_slice_count = count.try_into().unwrap_or(i64::MAX);
        let pool_now = ResourcePool { name, generation: newest, resource_slice_count };

        let (mut slices, mut differs) = (Vec::new(), false);
        for index in 0..count {
            let spec = ResourceSliceSpec {
                driver: DRIVER.to_owned(),
                node_name: Some(node.to_owned()),
                pool: pool_now.clone(),
                devices: devices.chunks(MAX_DEVICES).nth(index).map(<[Device]>::to_vec),
                ..Default::default()
            };
            let name = names::slice(node, pool, index);
            let mut slice = published.remove(&name).unwrap_or_default();
            differs |= slice.spec != spec;
            (slice.metadata.name, slice.spec) = (Some(name), spec);
            slice.spec.pool.generation = newest.saturating_add(1);
            slices.push(slice);
        }
        if differs {
            put.append(&mut slices);
        }
    }
    Writes { put, delete: published.into_keys().collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(pools: &[(&str, usize)]) -> Offer {
        let device = |index| Device { name: format!("d{index}"), ..Default::default() };
        let pool = |(name, count): &(&str, usize)| {
            (name.parse().unwrap(), (0..*count).map(device).collect())
        };
        pools.iter().map(pool).collect()
    }

    fn shapes(slices: &[ResourceSlice]) -> Vec<(&str, i64, i64, usize)> {
        let specs = slices.iter().map(|slice| (&slice.spec.pool, &slice.spec.devices));
        specs
            .map(|(pool, devices)| {
                let count = devices.as_ref().map_or(0, Vec::len);
                (pool.name.as_str(), pool.generation, pool.resource_slice_count, count)
            })
            .collect()
    }

    #[test]
    fn a_large_pool_is_split_and_an_empty_one_is_still_there() {
        let put = writes("n", &offer(&[("big", 129), ("none", 0)]), Vec::new()).put;
        assert_eq!(shapes(&put), [("n/big", 1, 2, 128), ("n/big", 1, 2, 1), ("n/none", 1, 1, 0)]);
    }

    #[test]
    fn nothing_is_written_when_nothing_has_changed() {
        let offer = offer(&[("big", 300), ("none", 0)]);
        let published = writes("n", &offer, Vec::new()).put;
        assert_eq!(writes("n", &offer, published), Writes::default());
    }

    #[test]
    fn a_change_touches_only_its_own_pool() {
        let published = writes("n", &offer(&[("a", 129), ("b", 1), ("c", 1)]), Vec::new()).put;
        let Writes { put, delete } = writes("n", &offer(&[("a", 128), ("b", 1)]), published);
        assert_eq!(shapes(&put), [("n/a", 2, 1, 128)]);
        assert_eq!(delete, ["n.a.1.devlease.io", "n.c.0.devlease.io"]);
    }

    #[test]
    fn a_half_written_pool_is_written_again_whole() {
        let offer = offer(&[("a", 129)]);
        let mut published = writes("n", &offer, Vec::new()).put;
        published[0].spec.pool.generation = 7;
        let put = writes("n", &offer, published).put;
        assert_eq!(shapes(&put), [("n/a", 8, 2, 128), ("n/a", 8, 2, 1)]);
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        assert_eq!(text(&"x".repeat(64)).string.unwrap(), "x".repeat(64));
        assert_eq!(text(&"é".repeat(40)).string.unwrap(), "é".repeat(30) + "...");
    }
}
