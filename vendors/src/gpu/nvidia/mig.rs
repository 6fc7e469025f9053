//! The MIG instances that a card is divided into. devlease leases them, and never changes them.

use std::collections::BTreeMap;
use std::thread;

use allocator_lib::{Call, Parent};
use anyhow::{Context, Result, anyhow, ensure};

use super::Found;
use super::cards::Card;
use super::kernel::Kernel;
use super::processes::instance_name;
use super::smi::{Smi, mebibytes};
use crate::gpu::field;

/// The attribute that tells which of its card's instances a device is.
pub(super) const INSTANCE: &str = "mig_instance";

/// The instances of each card in MIG mode, by its PCI address.
pub(super) struct Instances(BTreeMap<String, Result<Vec<Instance>>>);

struct Instance {
    uuid: String,
    profile: String,
    /// Its number within the card.
    index: u32,
    gpu_instance: u32,
    compute_instance: u32,
    memory: Option<u64>,
}

impl Instances {
    /// `nvidia-smi -L` has the UUIDs and profiles, and only `-q` has the ids that lead to nodes.
    pub(super) fn read(smi: &Smi, call: &Call, cards: &[Card]) -> Self {
        let divided: Vec<_> = cards.iter().filter(|c| c.mig && c.problem.is_none()).collect();
        if divided.is_empty() {
            return Self(BTreeMap::new());
        }
        let list = smi.listing(call, &["-L"]);
        let read = |card: &Card| {
            let list = list.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            parse(card, list, &smi.report(call, &card.bus_id)?)
        };
        Self(thread::scope(|scope| {
            let threads: Vec<_> = divided
                .iter()
                .map(|card| scope.spawn(|| (card.bus_id.clone(), read(card))))
                .collect();
            threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
        }))
    }

    /// A device for each instance of `card`. CUDA can't use the whole of a card in MIG mode, so
    /// one without instances is out of service.
    pub(super) fn divide(&self, kernel: &Kernel, card: &Card, mut whole: Found) -> Vec<Found> {
        let parts = match self.0.get(&card.bus_id) {
            Some(Ok(instances)) => {
                instances.iter().map(|i| i.found(kernel, card, &whole)).collect()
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

impl Instance {
    fn found(&self, kernel: &Kernel, card: &Card, whole: &Found) -> Result<Found> {
        let minor = card.minor.context("its minor number is unknown")?;
        let shared = format!("gi{}", self.gpu_instance);
        let own = format!("{shared}/ci{}", self.compute_instance);
        let mut device = whole.device.clone();
        device.parent = Some(Parent::new(device.id, device.aliases));
        device.id = self.uuid.parse()?;
        device.nodes = vec![kernel.capability_node(minor, &own)?];
        device.aliases = Vec::from_iter(card.index.map(|index| format!("{index}:{}", self.index)));
        let model = card.model.as_deref().unwrap_or("NVIDIA");
        device.model = Some(format!("{model} MIG {}", self.profile));
        (device.memory, device.profile) = (self.memory, Some(self.profile.clone()));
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
    let instances: Vec<_> = lines.map(read).collect::<Result<_>>()?;
    ensure!(!instances.is_empty(), "it has no instances: create some with `nvidia-smi mig`");
    Ok(instances)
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
