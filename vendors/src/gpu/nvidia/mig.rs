//! The MIG instances that a card is divided into, and those that it could be given on demand.

use std::collections::BTreeMap;
use std::thread;

use allocator_lib::host::is_host_root;
use allocator_lib::{Call, Device, Parent};
use anyhow::{Context, Result, anyhow, ensure};

use super::Found;
use super::cards::Card;
use super::kernel::Kernel;
use super::on_demand::{self, Divided, Possible};
use super::processes::instance_name;
use super::smi::{Smi, mebibytes};
use crate::gpu::field;

/// The attribute that tells which of its card's instances a device is.
pub(super) const INSTANCE: &str = "mig_instance";

/// The attribute that has the UUID of an instance whose id is its place.
const UUID: &str = "mig_uuid";

/// The parts of each card in MIG mode, by its PCI address.
pub(super) struct Instances(BTreeMap<String, Result<Parts>>);

struct Parts {
    operators: Vec<Instance>,
    on_demand: Vec<(Possible, Option<Instance>)>,
}

struct Instance {
    uuid: String,
    profile: String,
    /// Its number within the card.
    index: u32,
    gpu_instance: u32,
    compute_instance: u32,
    memory: Option<u64>,
}

/// What CUDA knows a card or an instance by.
pub(super) fn cuda_name(device: &Device) -> &str {
    device.attributes.get(UUID).map_or(device.id.as_str(), String::as_str)
}

impl Instances {
    /// `nvidia-smi -L` has the UUIDs and profiles, and only `-q` has the ids that lead to nodes.
    pub(super) fn read(
        kernel: &Kernel,
        smi: &Smi,
        call: &Call,
        cards: &[Card],
        on_demand: bool,
    ) -> Self {
        let divided: Vec<_> = cards.iter().filter(|c| c.mig && c.problem.is_none()).collect();
        if divided.is_empty() {
            return Self(BTreeMap::new());
        }
        let _turn = on_demand.then(|| on_demand::take_turn(call));
        let list = smi.listing(call, &["-L"]);
        let read = |card: &Card| {
            let list = list.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            let instances = parse(card, list, &smi.report(call, &card.bus_id)?)?;
            Parts::sort(instances, &Divided::new(kernel, smi, call, card)?, on_demand)
        };
        Self(thread::scope(|scope| {
            let threads: Vec<_> = divided
                .iter()
                .map(|card| scope.spawn(|| (card.bus_id.clone(), read(card))))
                .collect();
            threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
        }))
    }

    /// A device for each instance that `card` has or could have. CUDA can't use the whole of a card in
    /// MIG mode, so one with neither is out of service.
    pub(super) fn divide(&self, kernel: &Kernel, card: &Card, mut whole: Found) -> Vec<Found> {
        let parts = match self.0.get(&card.bus_id) {
            Some(Ok(Parts { operators, on_demand })) => {
                let existing = operators.iter().map(|it| it.found(kernel, card, &whole));
                let possible = on_demand.iter().map(|it| possible(kernel, card, &whole, it));
                existing.chain(possible).collect()
            }
            Some(Err(error)) => Err(anyhow!("{error:#}")),
            None => Err(anyhow!("its instances are unknown")),
        };
        parts.unwrap_or_else(|error| {
            whole.device.set_unhealthy(format!("it is in MIG mode, but {error:#}"));
            vec![whole]
        })
    }
}

impl Parts {
    fn sort(instances: Vec<Instance>, card: &Divided<'_>, is_allowed: bool) -> Result<Self> {
        let (mut ours, operators): (Vec<_>, Vec<_>) =
            instances.into_iter().partition(|it| card.is_ours(it.gpu_instance));
        let possible = match card.possible(is_allowed) {
            // Only root may list a card's layout, and others can still see these.
            Err(_) if !operators.is_empty() && !is_host_root() => Vec::new(),
            possible => possible?,
        };
        let with_instance = |possible: Possible| {
            let made =
                ours.extract_if(.., |it| Some(it.gpu_instance) == possible.gpu_instance).next();
            (possible, made)
        };
        let on_demand: Vec<_> = possible.into_iter().map(with_instance).collect();
        ensure!(
            !operators.is_empty() || !on_demand.is_empty(),
            "it has no instances: create some with `nvidia-smi mig`, or set mig_on_demand in the pool"
        );
        Ok(Self { operators, on_demand })
    }
}

/// A part of the card `whole`, with no name or nodes yet.
fn part(card: &Card, whole: &Found, profile: &str) -> Device {
    let mut device = whole.device.clone();
    let mut parent = Parent::new(device.id.clone(), std::mem::take(&mut device.aliases));
    parent.model.clone_from(&card.model);
    (device.parent, device.nodes) = (Some(parent), Vec::new());
    device.model = Some(format!("{} MIG {profile}", card.model.as_deref().unwrap_or("NVIDIA")));
    device.profile = Some(profile.to_owned());
    device
}

/// It has the same id before, while and after it exists.
fn possible(
    kernel: &Kernel,
    card: &Card,
    whole: &Found,
    (possible, made): &(Possible, Option<Instance>),
) -> Result<Found> {
    let mut found = Found { device: part(card, whole, &possible.profile), more_nodes: Vec::new() };
    // Without one, the processes of the whole card would count as its own.
    found.device.attributes.insert(INSTANCE.into(), "none".into());
    if let Some(made) = made {
        found = made.found(kernel, card, whole)?;
        found.device.attributes.insert(UUID.into(), made.uuid.clone());
    }
    let (device, name) = (&mut found.device, &possible.name);
    device.id = format!("{}/{name}", whole.device.id).parse()?;
    device.aliases = Vec::from_iter(card.index.map(|index| format!("{index}:{name}")));
    (device.slices, device.memory) = (possible.slices, possible.memory);
    device.profile = Some(possible.profile.clone());
    Ok(found)
}

impl Instance {
    fn found(&self, kernel: &Kernel, card: &Card, whole: &Found) -> Result<Found> {
        let minor = card.minor.context("its minor number is unknown")?;
        let shared = format!("gi{}", self.gpu_instance);
        let own = format!("{shared}/ci{}", self.compute_instance);
        let mut device = part(card, whole, &self.profile);
        device.id = self.uuid.parse()?;
        device.nodes = vec![kernel.capability_node(minor, &own)?];
        device.aliases = Vec::from_iter(card.index.map(|index| format!("{index}:{}", self.index)));
        device.memory = self.memory;
        let name = instance_name(self.gpu_instance, self.compute_instance);
        device.attributes.insert(INSTANCE.into(), name);
        let mut more_nodes = whole.device.nodes.clone();
        more_nodes.push(kernel.capability_node(minor, &shared)?);
        Ok(Found { device, more_nodes })
    }
}

fn parse(card: &Card, list: &str, report: &str) -> Result<Vec<Instance>> {
    let heading = format!("(UUID: {})", card.id()?);
    let after = list.lines().skip_while(|line| !line.contains(&heading)).skip(1);
    let lines = after.map(str::trim).take_while(|line| line.starts_with("MIG "));
    let read =
        |line| instance(line, report).with_context(|| format!("`-q` doesn't explain {line:?}"));
    lines.map(read).collect()
}

/// Reads a line such as `MIG 3g.40gb     Device  0: (UUID: MIG-…)`.
fn instance(line: &str, report: &str) -> Option<Instance> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let ["MIG", profile, "Device", index, "(UUID:", uuid] = words[..] else { return None };
    let index = index.trim_end_matches(':');
    let mut sections = report.split("MIG Device").skip(1);
    let section = sections.find(|section| field(section, "Index", ':') == Some(index))?;
    let number = |key| field(section, key, ':')?.parse().ok();
    let memory = section.split_once("FB Memory Usage").and_then(|(_, s)| field(s, "Total", ':'));
    Some(Instance {
        uuid: uuid.trim_end_matches(')').to_owned(),
        profile: profile.to_owned(),
        index: index.parse().ok()?,
        gpu_instance: number("GPU Instance ID")?,
        compute_instance: number("Compute Instance ID")?,
        memory: memory.and_then(mebibytes),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nvidia_smi_instances() {
        let list = "GPU 0: H100 (UUID: GPU-a)\n  MIG 1g.10gb Device 0: (UUID: MIG-b)\n";
        let report = "MIG Device\nIndex : 0\nGPU Instance ID : 7\nCompute Instance ID : 0\nFB Memory Usage\nTotal : 9984 MiB\n";
        let mut card = Card::default();
        card.set_uuid(Some("GPU-a"));
        devlease_fuzz::texts([list, report], |[list, report]| {
            parse(&card, list, report).is_ok_and(|instances| !instances.is_empty())
        });
    }
}
