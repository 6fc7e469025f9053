//! How `--gpus` reaches a runtime.
//!
//! Docker 20.10 to 28 set `NVIDIA_VISIBLE_DEVICES` and add NVIDIA's hook, which reads it (moby's
//! daemon/nvidia_linux.go). containerd's clients put the cards in a hook's arguments (its
//! contrib/nvidia). Docker 29 resolves NVIDIA's or AMD's CDI names and sends the nodes themselves, or
//! else falls back on the hook or on AMD's variable (daemon/devices_nvidia_linux.go and
//! devices_amd_linux.go). Each maker's runtime reads its variable too, and adds cards after the wrapper.

use std::path::Path;

use allocator_lib::{
    Count, Device, DeviceRef, Inventory, MAX_REQUEST_BYTES, NodeNumber, Pool, PoolName,
};
use anyhow::{Result, bail, ensure};
use devlease_config::{GpusFlag, Guards, NamedDevices};
use serde_json::Value;

use super::amd;
use crate::oci::docker::Record;
use crate::oci::spec::{Spec, arguments, flag_values};

pub(super) const VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

/// The stages at which NVIDIA's hook works.
pub(super) const STAGES: [&str; 2] = ["/hooks/prestart", "/hooks/createRuntime"];

/// The cards that a maker's hook or runtime would hand out.
pub(super) struct Gpus<'a> {
    /// The one that this maker's programs read.
    pub(super) variable: &'static str,
    /// There are none for all cards.
    names: Vec<&'a str>,
}

/// What the container `id` asks of the makers' programs, if anything.
pub(super) fn by_toolkit<'a>(
    spec: &'a Spec,
    id: &str,
    runtime: Option<&Path>,
) -> Result<Option<Gpus<'a>>> {
    // As in NVIDIA's internal/config/image/cuda_image.go.
    let variable = spec.variable(VARIABLE).or(is_legacy(spec).then_some("all"));
    let hooks = STAGES.iter().flat_map(|stage| spec.list(stage)).filter(|it| is_nvidia_hook(it));
    let by_hooks = hooks.flat_map(|hook| match calls_cli(hook) {
        true => flag_values(&arguments(hook), "--device"),
        false => Vec::from_iter(variable),
    });
    let lists = by_hooks.chain(variable.filter(|_| runtime.is_some_and(is_nvidia_runtime)));
    if let Some(gpus) = Gpus::read(VARIABLE, lists)? {
        return Ok(Some(gpus));
    }
    // With nodes from CDI, the variable is only the image's.
    let is_dockers = || {
        !has_node(spec, "/dev/kfd")
            && !has_cdi_edits(spec)
            && Record::of(spec, id).is_some_and(|it| it.has_gpus_flag())
    };
    let list = spec.variable(amd::VARIABLE);
    Gpus::read(amd::VARIABLE, list.filter(|_| runtime.is_some_and(amd::is_runtime) || is_dockers()))
}

/// Whether the first N cards stand for any N. In the spec, `--gpus 1` and `device=0` look the same.
pub(super) fn is_count(spec: &Spec, id: &str, guards: &Guards) -> bool {
    guards.gpus_flag == GpusFlag::Count || dockers_count(spec, id, guards).is_some()
}

/// What Docker was given for `--gpus`, if that is a count and this host takes it as one.
pub(super) fn dockers_count(spec: &Spec, id: &str, guards: &Guards) -> Option<Count> {
    match (guards.gpus_flag, guards.named_devices) {
        // Such a host leaves `--gpus` to the maker's programs.
        (GpusFlag::Exact, _) | (GpusFlag::Auto, NamedDevices::Allow | NamedDevices::Log) => None,
        _ => Record::of(spec, id)?.gpu_count(),
    }
}

impl<'a> Gpus<'a> {
    fn read(
        variable: &'static str,
        lists: impl IntoIterator<Item = &'a str>,
    ) -> Result<Option<Self>> {
        let mut names = Vec::new();
        for list in lists {
            ensure!(
                list.len() <= MAX_REQUEST_BYTES,
                "{variable} is longer than the limit of 4 KiB"
            );
            // NVIDIA's runtime also takes CDI names.
            let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
            let items =
                items.map(|it| it.split_once("nvidia.com/gpu=").map_or(it, |(_, card)| card));
            // To NVIDIA's toolkit such a word stands for the whole list, and AMD's passes over it.
            let is_nothing = |item: &&str| matches!(*item, "none" | "void");
            let word = items.clone().find(|it| is_nothing(it) || it.eq_ignore_ascii_case("all"));
            match word.filter(|word| variable == VARIABLE || !is_nothing(word)) {
                Some(word) if is_nothing(&word) => {}
                Some(_) => return Ok(Some(Self { variable, names: Vec::new() })),
                None => names.extend(items.filter(|item| !is_nothing(item))),
            }
        }
        names.sort_unstable();
        names.dedup();
        Ok((!names.is_empty()).then_some(Self { variable, names }))
    }

    /// Engines spell a count as the indices from 0.
    pub(super) fn as_count(&self) -> Option<Count> {
        let is_named = |index: usize| self.names.contains(&index.to_string().as_str());
        match self.names.len() {
            0 => Some(Count::All),
            count => (0..count).all(is_named).then_some(Count::Exactly(count)),
        }
    }

    /// The devices of a pool that are meant. There are none if all the cards lie outside it.
    pub(super) fn devices(&self, pool: &PoolName, inventory: &Inventory) -> Result<Vec<DeviceRef>> {
        let name_of = |device: &Device| DeviceRef { pool: pool.clone(), id: device.id.clone() };
        if self.names.is_empty() {
            return Ok(inventory.devices.iter().map(name_of).collect());
        }
        let meant = |name: &str| match self.variable {
            amd::VARIABLE => amd::devices(inventory, name),
            _ => Vec::from_iter(inventory.position(name).map(|at| &inventory.devices[at])),
        };
        let mut unknown = self.names.iter().filter(|name| meant(name).is_empty());
        unknown.clone().try_for_each(|name| refuse_divided(inventory, name))?;
        let is_outside = |name: &&str| self.variable == VARIABLE && is_plain(name);
        match unknown.clone().next() {
            None => Ok(self.names.iter().flat_map(|name| meant(name)).map(name_of).collect()),
            Some(_) if unknown.clone().count() == self.names.len() && unknown.all(is_outside) => {
                Ok(Vec::new())
            }
            Some(name) => bail!(
                "the container names the GPU {name:?}, which pool \"{pool}\" doesn't have. Name \
                 cards by index or whole UUID, and either all in the pool or all outside it"
            ),
        }
    }
}

/// The hook would hand out such a card's own node, on which nothing can compute.
fn refuse_divided(inventory: &Inventory, name: &str) -> Result<()> {
    let Some(card) = inventory.parent(name) else { return Ok(()) };
    let parts = inventory.devices.iter().filter(|device| device.parent_id() == Some(&card.id));
    let parts: Vec<_> = parts.map(|part| part.id.label(&part.aliases)).collect();
    bail!(
        "the container names the GPU {name:?}, which is divided into instances. Name one of those: {}",
        parts.join(", ")
    )
}

fn has_node(spec: &Spec, path: &str) -> bool {
    spec.list("/linux/devices").iter().any(|device| device["path"] == path)
}

/// The hook also takes other spellings, such as the start of a UUID, which could mean one of ours.
fn is_plain(name: &str) -> bool {
    name.parse::<u32>().is_ok_and(|index| index.to_string() == name)
        || name.strip_prefix("GPU-").is_some_and(|uuid| uuid.len() == 36)
}

/// An image from before the variable existed gets every card.
fn is_legacy(spec: &Spec) -> bool {
    let is_set = |name| spec.variable(name).is_some_and(|value| !value.is_empty());
    is_set("CUDA_VERSION") && !is_set("NVIDIA_REQUIRE_CUDA")
}

/// It also comes with `.cdi` and `.legacy` after its name.
fn is_nvidia_runtime(program: &Path) -> bool {
    let is_it = |path: &Path| path.file_stem().is_some_and(|it| it == "nvidia-container-runtime");
    is_it(program) || program.canonicalize().is_ok_and(|path| is_it(&path))
}

pub(super) fn is_nvidia_hook(hook: &Value) -> bool {
    runs(hook, &["nvidia-container-runtime-hook", "nvidia-container-toolkit"]) || calls_cli(hook)
}

fn calls_cli(hook: &Value) -> bool {
    arguments(hook).iter().any(|arg| Path::new(arg).ends_with("nvidia-container-cli"))
}

/// Whether the nodes came from the toolkit's CDI spec, which brings these hooks with them.
pub(super) fn has_cdi_edits(spec: &Spec) -> bool {
    let mut hooks = spec.list("/hooks/createContainer").iter();
    hooks.any(|hook| runs(hook, &["nvidia-cdi-hook", "nvidia-ctk"]))
}

fn runs(hook: &Value, programs: &[&str]) -> bool {
    let path = Path::new(hook["path"].as_str().unwrap_or_default());
    programs.iter().any(|program| path.ends_with(program))
}

/// The nodes that the toolkit's spec has for a card: its own, and those in /dev/dri.
pub(super) fn numbers_of(card: &Device, pool: &Pool) -> Vec<NodeNumber> {
    let sysfs = card.bus_id.iter().map(|bus| pool.sysroot.join("sys/bus/pci/devices").join(bus));
    let drm = sysfs.flat_map(|folder| folder.join("drm").read_dir()).flatten().flatten();
    let drm = drm.map(|entry| pool.sysroot.join("dev/dri").join(entry.file_name()));
    card.nodes.iter().cloned().chain(drm).filter_map(|node| NodeNumber::of(&node).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_visible_devices() {
        let inventory = Inventory::new(
            ["0", "GPU-00000000000000af"].map(|id| Device::new(id.parse().unwrap())).into(),
        );
        let pool = "gpu".parse().unwrap();
        devlease_fuzz::texts(["nvidia.com/gpu=0, 0", "0-1,0xAF,none"], |[nvidias, amds]| {
            let is_read = |(variable, list)| {
                let Ok(Some(gpus)) = Gpus::read(variable, [list]) else { return false };
                gpus.as_count();
                gpus.devices(&pool, &inventory).is_ok()
            };
            [(VARIABLE, nvidias), (amd::VARIABLE, amds)].map(is_read) == [true; 2]
        });
    }
}
