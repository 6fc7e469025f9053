//! The vendors of hosts whose GPUs can only be handed out as one device: Jetson and WSL.

use std::path::PathBuf;
use std::sync::Arc;

use allocator_lib::host::Sysroot;
use allocator_lib::{
    Call, Capabilities, Condition, Device, Edits, Holding, Inventory, NodeNumber, Vendor,
};
use anyhow::Result;
use devlease_settings::Settings;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::capabilities;
use super::driver::Driver;
use super::properties::Properties;
use super::smi::{self, Smi};
use super::supply::{self, Supply, Variables, Verdicts};
use crate::sysroot::{node_edit, stamp};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    /// What every container gets besides its `NVIDIA_DRIVER_CAPABILITIES`, such as `"all"`.
    #[serde(default, deserialize_with = "capabilities::Capabilities::from_key")]
    capabilities: capabilities::Capabilities,
}

/// What tells one kind of such hosts from another.
pub(super) struct Platform {
    pub(super) kind: &'static str,
    /// The files that change with the driver.
    pub(super) signs: fn(&Sysroot) -> Vec<PathBuf>,
    pub(super) find: fn(&Sysroot, &Call) -> Result<(Device, Facts)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Facts {
    pub(super) supply: Supply,
    /// Patterns of the nodes that it needs besides its own.
    pub(super) more_nodes: Vec<PathBuf>,
}

struct Single {
    platform: Platform,
    root: Sysroot,
    keys: Keys,
}

pub(super) fn build(platform: Platform, settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    Ok(Arc::new(Single { platform, root, keys: settings.parse()? }))
}

/// The properties and the model of the first GPU, if the driver has an nvidia-smi that answers.
pub(super) fn ask(driver: &Driver, call: &Call) -> (Properties, Option<String>) {
    let Some(program) = driver.files.iter().find(|file| file.host.ends_with("nvidia-smi")) else {
        return Default::default();
    };
    let call = smi::with_half_the_time(call);
    let asked =
        Smi::new(program.host.clone(), &[]).and_then(|smi| Properties::ask(&smi, &call, &[]));
    asked
        .inspect_err(|error| log::warn!("images' requirements go unchecked: {error:#}"))
        .unwrap_or_default()
}

/// The nodes that match a pattern of the host's paths.
pub(super) fn nodes_matching(root: &Sysroot, pattern: &std::path::Path) -> Vec<PathBuf> {
    let start = glob::Pattern::escape(&root.path("/").to_string_lossy());
    let pattern = Sysroot::new(start).path(pattern);
    let paths = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
    paths.filter(|path| NodeNumber::of(path).is_ok()).collect()
}

impl Vendor for Single {
    fn kind(&self) -> &str {
        self.platform.kind
    }

    fn capabilities(&self, _facts: &Value) -> Capabilities {
        Capabilities { inspects: true, ..Capabilities::default() }
    }

    fn fingerprint(&self) -> Option<String> {
        Some(stamp((self.platform.signs)(&self.root)))
    }

    fn discover(&self, call: &Call) -> Result<Inventory> {
        let (mut device, facts) = (self.platform.find)(&self.root, call)?;
        device.aliases.push("0".into());
        if device.nodes.is_empty() {
            device.set_unhealthy("it has no node, so its driver may not be loaded");
        }
        let mut inventory = Inventory::new(vec![device]);
        inventory.facts = serde_json::to_value(facts)?;
        Ok(inventory)
    }

    /// The desktop has the nodes open at all times, and nothing tells who computes.
    fn inspect(&self, _call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        let unused =
            |it: &Device| Condition { id: it.id.clone(), fault: None, pids: Some(Vec::new()) };
        Ok(devices.iter().map(unused).collect())
    }

    fn has_requirements(&self, variables: &Variables<'_>) -> bool {
        supply::requirements::has_requirements(variables)
    }

    fn judge_cards(&self, inventory: &Inventory, variables: &Variables<'_>) -> Verdicts {
        supply::judge_cards(inventory, variables)
    }

    fn prepare(&self, call: &Call, holding: &Holding) -> Result<Edits> {
        let Facts { mut supply, more_nodes } = Facts::deserialize(&*call.facts)?;
        supply.capabilities = self.keys.capabilities;
        let mut edits = if holding.on_host { Edits::default() } else { supply.into_edits()? };
        let own = holding.devices.iter().flat_map(|device| device.nodes.iter().cloned());
        // The others include the screen, which is not for a user of the host to be given.
        let more = more_nodes.iter().filter(|it| !holding.on_host || it.ends_with("nvmap"));
        let more = more.flat_map(|pattern| nodes_matching(&self.root, pattern));
        edits.devices = own.chain(more).map(|node| node_edit(&self.root, &node)).collect();
        Ok(edits)
    }
}
