//! The `imex` vendor: the channels over which GPUs of several hosts share memory.
//!
//! Whoever has a channel can import what others export on it, so each is a device, with one holder.

use std::sync::Arc;

use allocator_lib::host::Sysroot;
use allocator_lib::{
    Call, Claim, Count, Device, Edits, Holding, Inventory, PoolName, Request, Vendor,
};
use anyhow::{Context, Result, ensure};
use devlease_settings::Settings;
use serde::Deserialize;

use crate::sysroot::{entries, node_edit};

/// The vendor's name, and that of the pool that it is detected as.
pub(in crate::gpu) const KIND: &str = "imex";

/// What the toolkit's users name channels in.
pub(super) const VARIABLE: &str = "NVIDIA_IMEX_CHANNELS";

const FOLDER: &str = "/dev/nvidia-caps-imex-channels";

/// As many as the driver has by default.
const MAX_CHANNELS: usize = 2048;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {}

struct Imex(Sysroot);

pub(in crate::gpu) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let Keys {} = settings.parse()?;
    Ok(Arc::new(Imex(root)))
}

pub(in crate::gpu) fn present(root: &Sysroot) -> bool {
    !entries(root.path(FOLDER), "channel").is_empty()
}

/// Asks for the channels that a value of [`VARIABLE`] names, unless `request` has a word on their `pools`.
pub(super) fn add_claim(request: &mut Request, value: &str, pools: &[PoolName]) -> Result<()> {
    if request.claims.iter().any(|claim| pools.contains(&claim.pool)) {
        return Ok(());
    }
    let claim = claim(pools.first().cloned().map_or_else(|| KIND.parse(), Ok)?, value)
        .with_context(|| format!("cannot use the container's {VARIABLE}"))?;
    ensure!(
        claim.is_none() || !pools.is_empty(),
        "the container names IMEX channels in {VARIABLE}, and this host has no pool of them. Make \
         their nodes, or empty the variable"
    );
    request.claims.extend(claim);
    Ok(())
}

/// As in the toolkit, `all` makes no claim.
pub(super) fn claim(pool: PoolName, value: &str) -> Result<Option<Claim>> {
    let mut numbers = Vec::new();
    for word in value.split(',').map(|word| word.trim().to_ascii_lowercase()) {
        ensure!(numbers.len() < MAX_CHANNELS, "it names more than {MAX_CHANNELS} channels");
        if !["", "all", "none", "void"].contains(&word.as_str()) {
            let number = word.trim_start_matches("channel").parse::<u32>().ok();
            numbers
                .push(number.with_context(|| format!("\"{word:.40}\" is not a channel's number"))?);
        }
    }
    numbers.sort_unstable();
    numbers.dedup();
    let mut claim = Claim::new(pool, Count::Exactly(numbers.len()));
    claim.ids = numbers.iter().map(|number| format!("channel{number}")).collect();
    Ok(Some(claim).filter(|claim| !claim.ids.is_empty()))
}

impl Vendor for Imex {
    fn kind(&self) -> &str {
        KIND
    }

    fn never_blocks(&self) -> bool {
        true
    }

    /// Only the channels that the operator has made are on offer.
    fn discover(&self, _call: &Call) -> Result<Inventory> {
        let channel = |node: std::path::PathBuf| {
            let name = node.file_name()?.to_str()?;
            let number: u32 = name.strip_prefix("channel")?.parse().ok()?;
            let mut device = Device::new(name.parse().ok()?);
            (device.aliases, device.nodes) = (vec![number.to_string()], vec![node]);
            Some(device)
        };
        let nodes = entries(self.0.path(FOLDER), "channel");
        Ok(Inventory::new(nodes.into_iter().filter_map(channel).collect()))
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        let mut edits = Edits::default();
        let nodes = holding.devices.iter().flat_map(|device| &device.nodes);
        edits.devices = nodes.map(|node| node_edit(&self.0, node)).collect();
        Ok(edits)
    }
}
