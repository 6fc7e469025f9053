//! Inspects the GPUs that other vendors' pools hand out, which are known by their nodes.
//!
//! Going by who has those open would pass over every card that a monitor or NVIDIA's persistence
//! daemon watches.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use allocator_lib::host::Sysroot;
use allocator_lib::{Call, Condition, Device, NodeNumber, Usage, Vendor};
use anyhow::Result;

use super::amd::{self, Amd};
use super::nvidia;

/// Lets a tool that has used all of its time be ended, and the other findings be told.
const GRACE: Duration = Duration::from_secs(1);

/// Whether the host has a driver that [`inspect`] could ask.
pub(crate) fn has_driver(root: &Sysroot) -> bool {
    nvidia::present(root) || amd::present(root)
}

/// The condition of those `devices` that are GPUs of a make that we know.
pub(crate) fn inspect(root: &Sysroot, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
    let [nvidias, amds] = by_make(root, devices);
    let idle = |gpu: &Device| Condition { id: gpu.id.clone(), fault: None, pids: Some(vec![]) };
    let mut conditions = Vec::from_iter(nvidias.iter().map(idle));
    conditions.extend(ask(nvidia::by_nodes::conditions, root, call, nvidias)?);
    conditions.extend(ask(amd_conditions, root, call, amds)?);
    Ok(merge(conditions))
}

/// The use of those GPUs. A device that has several is as busy as the busiest.
pub(crate) fn usage(root: &Sysroot, call: &Call, devices: &[Device]) -> Result<Vec<Usage>> {
    let [nvidias, amds] = by_make(root, devices);
    let mut parts = Amd::new(root.clone()).usage(call, &amd_cards(root, call, &amds))?;
    if !nvidias.is_empty() {
        parts.extend(nvidia::by_nodes::usages(root, call, &nvidias)?);
    }
    let both = |a: Usage, b: Usage| Usage {
        id: a.id,
        busy: a.busy.zip(b.busy).map(|(a, b)| a.max(b)),
        memory_used: a.memory_used.zip(b.memory_used).map(|(a, b)| a.saturating_add(b)),
        power: a.power.zip(b.power).map(|(a, b)| a + b),
        pids: a.pids.zip(b.pids).map(|(a, b)| [a, b].concat()),
    };
    let whole =
        |device: &Device| parts.iter().filter(|it| it.id == device.id).cloned().reduce(both);
    Ok(devices.iter().filter_map(whole).collect())
}

/// The devices that may be NVIDIA's GPUs, and those that may be AMD's.
fn by_make(root: &Sysroot, devices: &[Device]) -> [Vec<Device>; 2] {
    let has = |device: &Device, prefix| {
        let mut names = device.nodes.iter().filter_map(|node| node.canonicalize().ok());
        names.any(|path| root.host_path(&path).to_string_lossy().starts_with(prefix))
    };
    [(nvidia::present(root), "/dev/nvidia"), (amd::present(root), "/dev/dri/")].map(
        |(is_present, prefix)| {
            devices.iter().filter(|it| is_present && has(it, prefix)).cloned().collect()
        },
    )
}

/// These pools promise not to block, and a driver's files can. So a driver is asked on a thread,
/// and one that is too slow has nothing to say.
fn ask(
    maker: fn(&Sysroot, &Call, &[Device]) -> Result<Vec<Condition>>,
    root: &Sysroot,
    call: &Call,
    devices: Vec<Device>,
) -> Result<Vec<Condition>> {
    if devices.is_empty() {
        return Ok(Vec::new());
    }
    let (root, theirs, (sender, receiver)) = (root.clone(), call.clone(), mpsc::channel());
    thread::Builder::new().spawn(move || sender.send(maker(&root, &theirs, &devices)))?;
    receiver.recv_timeout(call.limit + GRACE).unwrap_or_else(|_| Ok(Vec::new()))
}

fn amd_conditions(root: &Sysroot, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
    Amd::new(root.clone()).inspect(call, &amd_cards(root, call, devices))
}

/// Each card is asked about under the id of the device that it is part of.
fn amd_cards(root: &Sysroot, call: &Call, devices: &[Device]) -> Vec<Device> {
    if devices.is_empty() {
        return Vec::new();
    }
    let numbers = |device: &Device| {
        Vec::from_iter(device.nodes.iter().filter_map(|node| NodeNumber::of(node).ok()))
    };
    let owners: Vec<_> = devices.iter().map(|device| (&device.id, numbers(device))).collect();
    let amd = Amd::new(root.clone());
    let mut cards = amd.discover(call).map(|inventory| inventory.devices).unwrap_or_default();
    cards.retain_mut(|card| {
        let own = numbers(card);
        let owner = owners.iter().find(|(_, nodes)| nodes.iter().any(|node| own.contains(node)));
        owner.inspect(|(id, _)| card.id = (*id).clone()).is_some()
    });
    cards
}

/// One condition for each device, from those of its parts.
fn merge(parts: Vec<Condition>) -> Vec<Condition> {
    let mut merged: Vec<Condition> = Vec::new();
    for part in parts {
        match merged.iter_mut().find(|whole| whole.id == part.id) {
            Some(whole) => {
                whole.fault = whole.fault.take().or(part.fault);
                whole.pids = whole.pids.take().zip(part.pids).map(|(a, b)| [a, b].concat());
            }
            None => merged.push(part),
        }
    }
    merged
}
