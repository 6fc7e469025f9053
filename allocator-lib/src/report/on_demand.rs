//! Shows devices that are made on demand, of which a card has dozens, by their card.

use super::status::{DeviceState, DeviceStatus, Status};
use crate::model::{Device, Inventory, PoolDevices};

/// Has one entry for each card stand for those of its devices that nobody has. A card whose slices are
/// all held gets none. The devices of `status` begin with those of `pools`.
pub(crate) fn fold_on_demand(mut status: Status, pools: &[PoolDevices]) -> Status {
    let mut entries = std::mem::take(&mut status.devices).into_iter();
    for pool in pools {
        let of_pool = entries.by_ref().take(pool.devices().len());
        status.devices.extend(fold(&pool.inventory, of_pool.collect()));
    }
    status.devices.extend(entries);
    status
}

fn fold(inventory: &Inventory, entries: Vec<DeviceStatus>) -> Vec<DeviceStatus> {
    let all: Vec<_> = inventory.devices.iter().zip(entries).collect();
    let is_idle = |(device, entry): &(&Device, DeviceStatus)| {
        let is_marked = entry.mark.as_ref().is_some_and(|it| it.id.as_ref() == Some(&device.id));
        let is_held = entry.state <= DeviceState::Releasing;
        device.is_on_demand() && !is_held && !is_marked && entry.unleased_pids.is_empty()
    };
    let mut folded = Vec::new();
    for card in all.chunk_by(|(a, _), (b, _)| a.parent_id() == b.parent_id()) {
        let (idle, shown): (Vec<_>, Vec<_>) = card.iter().partition(|it| is_idle(it));
        folded.extend(shown.iter().map(|(_, entry)| entry.clone()));
        let open = || idle.iter().filter(|(_, entry)| entry.room.is_some());
        let Some((device, best)) = open().max_by_key(|(_, entry)| entry.state) else { continue };
        let free = open().filter(|(_, entry)| entry.state == DeviceState::Free);
        let mut room: Vec<_> = free.filter_map(|(device, _)| device.profile.clone()).collect();
        room.dedup();
        let Device { id, aliases, model, .. } = device.card();
        let (memory, profile, nodes, room) = (None, None, Vec::new(), Some(room));
        folded.push(DeviceStatus {
            id,
            aliases,
            model,
            memory,
            profile,
            nodes,
            room,
            ..best.clone()
        });
    }
    folded
}
