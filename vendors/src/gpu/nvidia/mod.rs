//! The `nvidia` vendor: GPUs and MIG instances, with the driver's files that a container needs.

mod allowed;
pub(super) mod by_nodes;
mod capabilities;
mod cards;
mod driver;
mod elf;
pub(super) mod imex;
mod inspect;
pub(super) mod jetson;
mod kernel;
mod kernel_log;
mod mig;
mod mps;
mod on_demand;
mod places;
mod processes;
mod properties;
mod single;
mod smi;
pub mod supply;
mod toolkit;
mod topology;
mod usage;
pub(super) mod wsl;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use allocator_lib::{
    Call, Capabilities, Condition, Device, Edits, Holding, Inventory, Limiter, NodeNumber,
    PoolName, Request, Sharing, Usage, Vendor,
};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::allowed::Allowed;
use self::cards::Card;
use self::driver::Driver;
use self::kernel::Kernel;
use self::kernel_log::KernelLog;
use self::places::Places;
use self::properties::Properties;
use self::smi::{Smi, TooSlow};
use self::supply::compat::Compat;
use self::supply::{Supply, Variables, Verdicts};
use self::toolkit::Toolkit;
use super::{drm_nodes, node_edit, numbering};
use crate::pci::PciCard;
use crate::sysroot::{entries, stamp};
use allocator_lib::host::Sysroot;
use devlease_settings::Absolute;
use devlease_settings::Settings;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    /// YARN's `index:minor` list, such as `"0:0,3:4"`. Default: `"auto"`.
    #[serde(default)]
    allowed_devices: Allowed,
    /// What every container gets besides its `NVIDIA_DRIVER_CAPABILITIES`, such as `"all"`.
    #[serde(default, deserialize_with = "capabilities::Capabilities::from_key")]
    capabilities: capabilities::Capabilities,
    /// Folders to search first for the driver's files.
    #[serde(default)]
    driver_dirs: Vec<Absolute>,
    /// `true` makes an instance for each `mig=` on a card in MIG mode, and destroys it afterwards.
    #[serde(default)]
    mig_on_demand: bool,
    /// `false` runs no MPS daemon to hold sharers to their `memory=`.
    mps: Option<bool>,
    /// The tool, or its folder.
    nvidia_smi: Option<Absolute>,
    /// `false` ignores the container toolkit's CDI spec.
    toolkit_spec: Option<bool>,
}

pub(super) struct Nvidia {
    root: Sysroot,
    kernel: Kernel,
    places: Places,
    allowed: Allowed,
    capabilities: capabilities::Capabilities,
    uses_toolkit: bool,
    mig_on_demand: bool,
    uses_mps: bool,
}

/// A device, with what discovery learnt about handing it out.
struct Found {
    device: Device,
    /// The nodes that it needs besides its own and the control nodes.
    more_nodes: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Facts {
    version: String,
    driver: Driver,
    /// Those of each card, by its address.
    properties: BTreeMap<String, Properties>,
    toolkit: Option<Toolkit>,
    more_nodes: BTreeMap<String, Vec<PathBuf>>,
    /// Whether CUDA, told to sort by bus, numbers the host's cards as nvidia-smi does.
    indices_agree: bool,
    /// What had to be left out for lack of time.
    left_out: Option<String>,
    /// How far the kernel's log had come before the cards were asked for their health.
    #[serde(default)]
    log_position: u64,
}

pub(super) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    Ok(Arc::new(Nvidia::new(root, settings.parse()?)))
}

pub(super) fn present(root: &Sysroot) -> bool {
    root.path(kernel::VERSION).exists() && !jetson::present(root)
}

impl Vendor for Nvidia {
    fn kind(&self) -> &str {
        "nvidia"
    }

    /// The driver scrubs memory as it is freed, so there is nothing to clear.
    fn capabilities(&self, _facts: &Value) -> Capabilities {
        Capabilities { inspects: true, reports_usage: true, ..Capabilities::default() }
    }

    /// Without persistence mode, each run of nvidia-smi starts every card, at seconds apiece.
    fn default_timeout(&self) -> Duration {
        Duration::from_secs(60)
    }

    fn fingerprint(&self) -> Option<String> {
        // Installing or removing a library rewrites the linker's cache.
        let programs = self.places.tool("nvidia-smi").into_iter();
        let files = programs.chain([self.root.path("/etc/ld.so.cache")]).chain(self.spec_files());
        // The number is that of the facts' layout.
        Some(format!("2 {} {}", self.kernel.fingerprint()?, stamp(files)))
    }

    fn diagnose(&self, call: &Call) -> Result<()> {
        let version = self.kernel.version()?;
        let smi = self.smi()?.context("there is no nvidia-smi: install it, or set nvidia_smi")?;
        smi.run(call, &["-L"])?;
        Driver::find(&self.places, &version).check(&version)?;
        ensure!(
            self.kernel.has_uvm(),
            "CUDA needs the nvidia-uvm module, which is not loaded. The first lease tries to load \
             it: to be sure, run `modprobe nvidia-uvm`"
        );
        match Facts::deserialize(&*call.facts).ok().and_then(|facts| facts.left_out) {
            Some(left_out) => bail!(left_out),
            None => Ok(()),
        }
    }

    fn discover(&self, call: &Call) -> Result<Inventory> {
        let version = self.kernel.version()?;
        let smi = self.smi()?;
        let log_position = KernelLog::read(&self.root).map_or(0, |log| log.next);
        let mut cards = cards::find(&self.kernel, smi.as_ref(), call)?;
        let indices_agree = cards.iter().all(|card| card.problem.is_none() && !card.mig);
        self.allowed.filter(&mut cards);
        let links = smi.as_ref().map(|smi| topology::read(smi, call, &mut cards));
        let mut left_out = None;
        // Without the matrix, the PCI tree serves. Some hosts never have one.
        let links = links.transpose().unwrap_or_else(|error| {
            let problem = format!("NVLinks are unknown: {error:#}");
            log::warn!("{problem}");
            left_out = error.is::<TooSlow>().then_some(problem);
            None
        });
        let instances = smi
            .as_ref()
            .map(|smi| mig::Instances::read(&self.kernel, smi, call, &cards, self.mig_on_demand));

        let (properties, failure) = Properties::of_cards(smi.as_ref(), call, &cards, &version);
        if let Some(error) = failure {
            let problem = format!("only the driver's version can be required: {error:#}");
            log::warn!("{problem}");
            left_out = left_out.or(error.is::<TooSlow>().then_some(problem));
        }

        let mut found = Vec::new();
        for card in &cards {
            let mut whole = self.whole(card)?;
            whole.device.can_limit =
                self.uses_mps && mps::can_limit(&self.places, card, properties.get(&card.bus_id));
            match instances.as_ref().filter(|_| card.mig && whole.device.healthy) {
                Some(instances) => found.extend(instances.divide(&self.kernel, card, whole)),
                None => found.push(whole),
            }
        }
        let more_nodes = found.iter().map(|f| (f.device.id.to_string(), f.more_nodes.clone()));
        let facts = Facts {
            driver: Driver::find(&self.places, &version),
            toolkit: Toolkit::find(&self.root, &self.spec_files(), &version, &found),
            version,
            properties,
            more_nodes: more_nodes.collect(),
            indices_agree,
            left_out,
            log_position,
        };
        let mut inventory = Inventory::new(found.into_iter().map(|found| found.device).collect());
        inventory.links = links.unwrap_or_default();
        inventory.incomplete = facts.left_out.is_some();
        inventory.facts = serde_json::to_value(facts)?;
        Ok(inventory)
    }

    fn inspect(&self, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        let (smi, since) = (self.smi()?, call.facts["log_position"].as_u64());
        Ok(inspect::conditions(&self.kernel, smi.as_ref(), call, devices, since, |_, _| ()))
    }

    fn usage(&self, call: &Call, devices: &[Device]) -> Result<Vec<Usage>> {
        usage::read(&self.kernel, self.smi()?, call, devices)
    }

    fn make(&self, call: &Call, device: &Device) -> Result<()> {
        on_demand::make(&self.kernel, &self.smi()?.context("there is no nvidia-smi")?, call, device)
    }

    fn unmake(&self, call: &Call, device: &Device) -> Result<()> {
        on_demand::unmake(
            &self.kernel,
            &self.smi()?.context("there is no nvidia-smi")?,
            call,
            device,
        )
    }

    fn cleanup(&self, call: &Call) -> Result<()> {
        let mut cards = cards::listed(&self.kernel, |_| true);
        self.allowed.filter(&mut cards);
        self.smi()?.map_or(Ok(()), |smi| on_demand::clean_up(&self.kernel, &smi, call, &cards))
    }

    fn limiter(&self, _call: &Call, sharing: &Sharing) -> Result<Limiter> {
        mps::limiter(&self.places, sharing)
    }

    fn add_companions(
        &self,
        request: &mut Request,
        variables: &Variables<'_>,
        pools_of: &mut dyn FnMut(&str) -> Result<Vec<PoolName>>,
    ) -> Result<()> {
        let channels = variables.get(imex::VARIABLE);
        channels.map_or(Ok(()), |value| imex::add_claim(request, value, &pools_of(imex::KIND)?))
    }

    fn has_requirements(&self, variables: &Variables<'_>) -> bool {
        supply::requirements::has_requirements(variables)
    }

    fn judge_cards(&self, inventory: &Inventory, variables: &Variables<'_>) -> Verdicts {
        supply::judge_cards(inventory, variables)
    }

    fn prepare(&self, call: &Call, holding: &Holding) -> Result<Edits> {
        let facts = Facts::deserialize(&*call.facts)?;
        if holding.on_host {
            let mut edits = visibility(holding, facts.indices_agree);
            let control = CONTROL_NODES.iter().map(|name| self.root.path("/dev").join(name));
            let control = control.filter(|node| NodeNumber::of(node).is_ok());
            edits.devices = control.map(|node| node_edit(&self.root, &node)).collect();
            return Ok(edits);
        }
        let mut nodes = self.kernel.control_nodes(&self.places, call)?;
        for device in &holding.devices {
            let more = facts.more_nodes.get(device.id.as_str()).into_iter().flatten();
            nodes.extend(device.nodes.iter().chain(more.filter(|node| node.exists())).cloned());
        }
        let addresses = holding.devices.iter().map(|device| device.bus_id.as_ref());
        let cards = addresses.filter_map(|card| facts.properties.get(card?).cloned()).collect();
        let mut supply = Supply { cards, capabilities: self.capabilities, ..Supply::default() };
        let mut edits = match facts.toolkit {
            Some(toolkit) => toolkit.edits(&holding.devices),
            None => {
                if let Err(error) = facts.driver.check(&facts.version) {
                    log::warn!("the image must bring NVIDIA's libraries, since {error}");
                }
                supply.driver = facts.driver.with_daemons(&self.root);
                (supply.compat, supply.node_links) =
                    (Some(Compat::Discrete), self.links_to(&nodes));
                Edits::default()
            }
        };
        edits.append(supply.into_edits()?);
        // The toolkit's spec names these even if they now lead to another driver.
        let is_uvm =
            |node: &Path| node.to_string_lossy().contains(&format!("/dev/{}", kernel::UVM));
        edits.devices.retain(|edit| nodes.contains(&edit.host) || !is_uvm(&edit.host));
        for node in nodes {
            if edits.devices.iter().all(|edit| edit.host != node) {
                edits.devices.push(node_edit(&self.root, &node));
            }
        }
        Ok(edits)
    }
}

impl Nvidia {
    fn new(root: Sysroot, keys: Keys) -> Self {
        let dirs = keys.driver_dirs.into_iter().map(|dir| dir.0).collect();
        Self {
            kernel: Kernel(root.clone()),
            places: Places { root: root.clone(), dirs, smi: keys.nvidia_smi.map(|smi| smi.0) },
            allowed: keys.allowed_devices,
            capabilities: keys.capabilities,
            uses_toolkit: keys.toolkit_spec.unwrap_or(true),
            mig_on_demand: keys.mig_on_demand,
            uses_mps: keys.mps.unwrap_or(true),
            root,
        }
    }

    fn smi(&self) -> Result<Option<Smi>> {
        let program = self.places.tool("nvidia-smi");
        if let (Some(named), None) = (&self.places.smi, &program) {
            bail!("nvidia_smi is {}, and there is no such program", named.display());
        }
        program.map(|program| Smi::new(program, &self.places.dirs)).transpose()
    }

    fn spec_files(&self) -> Vec<PathBuf> {
        if self.uses_toolkit { toolkit::spec_files(&self.root) } else { Vec::new() }
    }

    /// The links that udev has made to the DRM nodes among `nodes`.
    fn links_to(&self, nodes: &[PathBuf]) -> BTreeMap<PathBuf, PathBuf> {
        let link = |path: PathBuf| {
            let target = path.read_link().ok()?;
            let node = self.root.path("/dev/dri").join(target.file_name()?);
            nodes.contains(&node).then(|| (self.root.host_path(&path), target))
        };
        entries(self.root.path("/dev/dri/by-path"), "pci-").into_iter().filter_map(link).collect()
    }

    /// The card as one device.
    fn whole(&self, card: &Card) -> Result<Found> {
        let mut device = Device::new(card.id()?);
        device.aliases.extend(card.index.map(|index| index.to_string()));
        device.bus_id = Some(card.bus_id.clone());
        device.model.clone_from(&card.model);
        (device.memory, device.numa_node) = (card.memory, card.numa_node);
        device.memory_nodes.clone_from(&card.memory_nodes);
        let minor = card.minor.context("its minor number is unknown");
        match minor.and_then(|minor| self.kernel.card_node(minor)) {
            Ok(node) => device.nodes.push(node),
            Err(error) => device.set_unhealthy(format!("{error:#}")),
        }
        if let Some(problem) = &card.problem {
            device.set_unhealthy(problem);
        }
        // These are no use without /dev/nvidiaN, so a container that names /dev/dri for the sake of
        // another make's GPU isn't taken to be asking for this one.
        let sysfs = PciCard::at(&self.root, &card.bus_id).0;
        let more_nodes = ["card", "renderD"].map(|name| drm_nodes(&self.root, &sysfs, name));
        Ok(Found { device, more_nodes: more_nodes.concat() })
    }
}

/// What a user needs besides a card's own node, where the driver has closed them to all but a group.
const CONTROL_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// What has CUDA use the held devices in a process of the host. Some frameworks take only indices, so
/// UUIDs serve only where an index could mean another card.
fn visibility(holding: &Holding, indices_agree: bool) -> Edits {
    let names = holding.devices.iter().map(|device| match numbering::index(holding, device) {
        Some(index) if indices_agree && index.is_certain => index.value.to_string(),
        _ => mig::cuda_name(device).to_owned(),
    });
    let mut edits = Edits::default();
    edits.env.insert("CUDA_VISIBLE_DEVICES".into(), Vec::from_iter(names).join(","));
    edits.env.insert("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into());
    edits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nvidia_lists() {
        devlease_fuzz::texts(
            ["0:0, 1:3", "compute,Video", "0,channel7,none"],
            |[cards, words, channels]| {
                capabilities::Capabilities::of_library(words);
                Allowed::try_from(cards.to_owned()).is_ok()
                    & words.parse::<capabilities::Capabilities>().is_ok()
                    & imex::claim("imex".parse().unwrap(), channels).is_ok()
            },
        );
    }
}
