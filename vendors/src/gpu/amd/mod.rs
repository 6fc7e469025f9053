//! The `amd` vendor: the GPUs and partitions in the topology of KFD, ROCm's kernel driver.
//!
//! The files are written by drivers/gpu/drm/amd/amdkfd/kfd_topology.c in Linux.

mod health;
mod processes;
mod usage;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Cleared, Condition, Device, Edits, Holding, Inventory, Link, LinkKind,
    Parent, Usage, Vendor,
};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{drm_nodes, field, node_edit, numbering};
use crate::pci::PciCard;
use crate::sysroot::{entries, read_attribute};
use allocator_lib::host::Sysroot;
use devlease_settings::Settings;

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology";

/// The attribute that holds what `ROCR_VISIBLE_DEVICES` calls a device.
const ROCR_NAME: &str = "rocr_name";

/// The attribute that holds what KFD's list of processes calls a device.
const KFD_ID: &str = "kfd_id";

/// The attribute that holds a partition's number within its card.
const PARTITION: &str = "partition";

/// The file, in a card's folder, that wipes the registers and local memory of a partition's compute
/// units. The driver wipes only video memory unasked.
/// See <https://docs.kernel.org/gpu/amdgpu/process-isolation.html>.
const CLEANER: &str = "run_cleaner_shader";

/// `CRAT_IOLINK_TYPE_XGMI` in kfd_crat.h.
const XGMI: u64 = 11;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {}

pub(super) struct Amd {
    root: Sysroot,
}

/// A node of the topology that is a GPU, or a partition of one.
struct Agent {
    dir: PathBuf,
    number: u64,
    render_minor: u64,
    domain: u64,
    /// PCI bus, device and function. A partition has its number in place of the function.
    location: u64,
    unique_id: Option<u64>,
    hive: Option<u64>,
    gfx_version: Option<u64>,
    /// The agents that it has XGMI links to, if it lists its links.
    peers: Option<BTreeSet<u64>>,
}

pub(super) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let Keys {} = settings.parse()?;
    Ok(Arc::new(Amd::new(root)))
}

pub(super) fn present(root: &Sysroot) -> bool {
    root.path(TOPOLOGY).exists()
}

/// Whether the driver refuses to run the cleaner, as it does in a reset, and with its own queues
/// turned off. Then the firmware runs it.
fn is_declined(error: &io::Error) -> bool {
    /// The kernel's own `ENOTSUPP`, which libc lacks.
    const UNSUPPORTED: i32 = 524;
    matches!(error.raw_os_error(), Some(nix::libc::EPERM | nix::libc::EOPNOTSUPP | UNSUPPORTED))
}

impl Vendor for Amd {
    fn kind(&self) -> &str {
        "amd"
    }

    /// The facts are whether any card has a [`CLEANER`].
    fn capabilities(&self, facts: &Value) -> Capabilities {
        let clears = *facts == true;
        Capabilities { inspects: true, reports_usage: true, clears, ..Capabilities::default() }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    /// The generation counts changes, such as repartitioning, but starts again with the module.
    fn fingerprint(&self) -> Option<String> {
        let generation = read_attribute(self.root.path(TOPOLOGY).join("generation_id")).ok()?;
        let version = read_attribute(self.root.path("/sys/module/amdgpu/version"));
        Some(format!("{generation} {}", version.unwrap_or_default()))
    }

    fn diagnose(&self, _call: &Call) -> Result<()> {
        for path in [TOPOLOGY, "/dev/kfd"].map(|path| self.root.path(path)) {
            ensure!(path.exists(), "there is no {}: load the amdgpu module", path.display());
        }
        Ok(())
    }

    fn discover(&self, call: &Call) -> Result<Inventory> {
        self.diagnose(call)?;
        let dirs = entries(self.root.path(TOPOLOGY).join("nodes"), "");
        let agents: Vec<Agent> = dirs.into_iter().filter_map(Agent::read).collect();
        let devices = (0..agents.len()).map(|index| self.device(&agents, index));
        let mut inventory = Inventory::new(devices.collect::<Result<_>>()?);
        let pairs: Vec<_> = agents.iter().zip(&inventory.devices).collect();
        for (index, (agent, a)) in pairs.iter().enumerate() {
            for (_, b) in pairs[index + 1..].iter().filter(|(other, _)| agent.reaches(other)) {
                inventory.links.push(Link::new(a.id.clone(), b.id.clone(), LinkKind::Xgmi));
            }
        }
        inventory.facts = inventory.devices.iter().any(|it| self.cleaner(it).exists()).into();
        Ok(inventory)
    }

    fn inspect(&self, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        let cards = devices.iter().filter_map(|device| device.bus_id.as_ref()).collect();
        let faults = health::faults(&self.root, call, cards)?;
        let processes = processes::read(&self.root);
        let condition = |device: &Device| Condition {
            id: device.id.clone(),
            fault: device.bus_id.as_ref().and_then(|bus_id| faults.get(bus_id)).cloned(),
            pids: processes::on(&processes, device.attributes.get(KFD_ID)),
        };
        Ok(devices.iter().map(condition).collect())
    }

    fn usage(&self, _call: &Call, devices: &[Device]) -> Result<Vec<Usage>> {
        Ok(usage::read(&self.root, devices))
    }

    fn clear(&self, _call: &Call, device: &Device) -> Result<Cleared> {
        let path = self.cleaner(device);
        let partition = device.attributes.get(PARTITION).map_or("0", String::as_str);
        let card = PciCard::at(&self.root, device.bus_id.as_deref().unwrap_or_default());
        let written = match File::options().write(true).open(&path) {
            // Another card of the host has one, or this is a rootless engine, which serves one user.
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) =>
            {
                Ok(())
            }
            file => file.and_then(|mut file| match file.write_all(partition.as_bytes()) {
                Err(error) if is_declined(&error) && health::reset(&card).is_none() => Ok(()),
                written => written,
            }),
        };
        written.with_context(|| format!("cannot write to {}", path.display()))?;
        Ok(Cleared::Done)
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        let mut edits = Edits::default();
        let control = self.root.path("/dev/kfd");
        if holding.on_host {
            let name = |device: &Device| match device.attributes.get(ROCR_NAME)? {
                uuid if uuid.parse::<usize>().is_err() => Some(uuid.clone()),
                _ => Some(numbering::index(holding, device)?.value.to_string()),
            };
            let names = holding.devices.iter().filter_map(name);
            edits.env.insert("ROCR_VISIBLE_DEVICES".into(), Vec::from_iter(names).join(","));
            edits.devices.extend(control.exists().then(|| node_edit(&self.root, &control)));
            return Ok(edits);
        }
        let nodes = holding.devices.iter().flat_map(|device| &device.nodes).chain([&control]);
        edits.devices = nodes.map(|node| node_edit(&self.root, node)).collect();
        // AMD's container runtime, if it comes after us, would add every GPU for `all`.
        edits.env.insert("AMD_VISIBLE_DEVICES".into(), "none".into());
        Ok(edits)
    }
}

impl Amd {
    pub(super) fn new(root: Sysroot) -> Self {
        Self { root }
    }

    fn cleaner(&self, device: &Device) -> PathBuf {
        self.pci_dir(device.bus_id.as_deref().unwrap_or_default()).join(CLEANER)
    }

    fn device(&self, agents: &[Agent], index: usize) -> Result<Device> {
        let agent = &agents[index];
        let partition = self.partition(agents, agent);
        let bus_id = agent.address(if partition.is_some() { 0 } else { agent.location & 7 });
        let twins = || agents.iter().filter(|other| other.unique_id == agent.unique_id);
        let identifies = twins().all(|twin| match partition {
            Some(_) => twin.slot() == agent.slot(),
            None => twin.number == agent.number,
        });
        // ROCr's own spelling, as rocminfo prints it.
        let uuid = agent.unique_id.filter(|_| identifies).map(|id| format!("GPU-{id:016x}"));
        let card = uuid.as_ref().unwrap_or(&bus_id);
        let id = partition.map_or(card.clone(), |partition| format!("{card}/{partition}"));

        let mut device = Device::new(id.parse()?);
        if let Some(partition) = partition {
            device.parent = Some(Parent::new(card.parse()?, Vec::new()));
            device.attributes.insert(PARTITION.into(), partition.to_string());
        }
        let kfd_id = read_attribute(agent.dir.join("gpu_id")).ok();
        device.attributes.extend(kfd_id.map(|id| (KFD_ID.into(), id)));
        let render = format!("renderD{}", agent.render_minor);
        let sysfs = self.root.path("/sys/class/drm").join(&render).join("device");
        device.nodes = vec![self.root.path("/dev/dri").join(&render)];
        device.nodes.extend(drm_nodes(&self.root, &sysfs, "card"));
        device.aliases = vec![index.to_string(), render];
        device.model = self.model(agent, &bus_id);
        device.memory = agent.memory();
        device.bus_id = Some(bus_id);
        // ROCr refuses a UUID that several partitions have.
        let name = uuid.filter(|_| twins().count() == 1).unwrap_or_else(|| index.to_string());
        device.attributes.insert(ROCR_NAME.into(), name);
        Ok(device)
    }

    /// Its number among its card's partitions. Virtual functions share a slot as well, but each is
    /// a PCI device.
    fn partition(&self, agents: &[Agent], agent: &Agent) -> Option<u64> {
        let is_function = |other: &Agent| {
            let function = other.location & 7;
            function != 0 && self.pci_dir(&other.address(function)).join("drm").exists()
        };
        let parts = agents.iter().filter(|other| other.slot() == agent.slot());
        let parts: Vec<_> = parts.filter(|other| !is_function(other)).collect();
        let position = parts.iter().position(|other| other.number == agent.number)?;
        // Some versions of the driver put the number in the top four bits, and some leave it out.
        let is_numbered = parts.iter().any(|other| other.location != agent.location);
        let number = (agent.location & 7) | (agent.location >> 28);
        (parts.len() > 1).then_some(if is_numbered { number } else { position as u64 })
    }

    fn model(&self, agent: &Agent, bus_id: &str) -> Option<String> {
        // Only server cards know their name.
        let name = read_attribute(self.pci_dir(bus_id).join("product_name")).ok();
        let target =
            agent.gfx_version.map(|v| format!("gfx{}{:x}{:x}", v / 10000, v / 100 % 100, v % 100));
        match (name.filter(|name| !name.is_empty()), target) {
            (Some(name), Some(target)) => Some(format!("{name} {target}")),
            (None, Some(target)) => Some(format!("AMD {target}")),
            (name, None) => name,
        }
    }

    fn pci_dir(&self, bus_id: &str) -> PathBuf {
        PciCard::at(&self.root, bus_id).0
    }
}

impl Agent {
    /// `None` for a CPU, and for a GPU that our own device cgroup hides.
    fn read(dir: PathBuf) -> Option<Self> {
        let properties = Properties::read(&dir);
        let set = |key| properties.get(key).filter(|value| *value != 0);
        set("simd_count")?;
        let links = entries(dir.join("io_links"), "");
        let xgmi = links.iter().map(|link| Properties::read(link));
        let peers = xgmi.filter(|link| link.get("type") == Some(XGMI));
        Some(Self {
            number: dir.file_name()?.to_str()?.parse().ok()?,
            render_minor: set("drm_render_minor")?,
            domain: properties.get("domain").unwrap_or(0),
            location: properties.get("location_id")?,
            unique_id: set("unique_id"),
            hive: set("hive_id"),
            gfx_version: set("gfx_target_version"),
            peers: (!links.is_empty()).then(|| peers.filter_map(|l| l.get("node_to")).collect()),
            dir,
        })
    }

    fn slot(&self) -> (u64, u64) {
        (self.domain, self.location & 0xfff8)
    }

    fn address(&self, function: u64) -> String {
        let (bus, device) = ((self.location >> 8) & 0xff, (self.location >> 3) & 0x1f);
        format!("{:04x}:{bus:02x}:{device:02x}.{function}", self.domain)
    }

    fn reaches(&self, other: &Self) -> bool {
        match &self.peers {
            Some(peers) => peers.contains(&other.number),
            None => self.hive.is_some() && self.hive == other.hive,
        }
    }

    fn memory(&self) -> Option<u64> {
        let banks = entries(self.dir.join("mem_banks"), "");
        let banks = banks.iter().map(|bank| Properties::read(bank));
        // Heaps 1 and 2 are the frame buffer, with and without access from the CPU.
        let local = banks.filter(|bank| matches!(bank.get("heap_type"), Some(1 | 2)));
        local.filter_map(|bank| bank.get("size_in_bytes")).reduce(u64::saturating_add)
    }
}

/// The `properties` file of a folder: a name and a decimal number on each line.
struct Properties(String);

impl Properties {
    fn read(dir: &Path) -> Self {
        Self(read_attribute(dir.join("properties")).unwrap_or_default())
    }

    fn get(&self, key: &str) -> Option<u64> {
        field(&self.0, key, ' ')?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_amd_topology() {
        let agent = "simd_count 4\ndrm_render_minor 128\ndomain 0\nlocation_id 768\nunique_id 7\nhive_id 1\ngfx_target_version 90402\n";
        let partition = agent.replace("768", "769");
        let files = [
            ("/dev/kfd", ""),
            ("/sys/class/kfd/kfd/topology/nodes/1/properties", agent),
            ("/sys/class/kfd/kfd/topology/nodes/1/io_links/0/properties", "type 11\nnode_to 2\n"),
            (
                "/sys/class/kfd/kfd/topology/nodes/1/mem_banks/0/properties",
                "heap_type 1\nsize_in_bytes 64\n",
            ),
            ("/sys/class/kfd/kfd/topology/nodes/2/properties", &partition),
            ("/sys/bus/pci/devices/0000:03:00.0/gpu_busy_percent", "40\n"),
            ("/sys/bus/pci/devices/0000:03:00.0/ras/umc_err_count", "ue: 0\nce: 2\n"),
            ("/sys/bus/pci/devices/0000:03:00.0/ras/gpu_vram_bad_pages", "0x1 : 0x1000 : R\n"),
        ];
        devlease_fuzz::files(files, |root| {
            let amd = Amd::new(Sysroot::new(root));
            let call =
                Call::new("gpu".parse().unwrap(), root.into(), std::time::Duration::from_secs(60));
            let Ok(Inventory { devices, .. }) = amd.discover(&call) else { return false };
            amd.usage(&call, &devices).and(amd.inspect(&call, &devices)).is_ok()
                && devices.len() == 2
        });
    }
}
