//! The `fpga-manager` vendor: the programmable logic of a Zynq or Kria, through the kernel.

mod firmware;
mod overlay;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Cleared, Device, DeviceId, Edits, Holding, Inventory, Ip, Vendor, files,
};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use self::firmware::Link;
use self::overlay::Overlay;
use super::{image, sysfs};
use allocator_lib::host::Sysroot;
use devlease_settings::Absolute;
use devlease_settings::Settings;

pub(super) const NAME: &str = "fpga-manager";

const CLASS: &str = "/sys/class/fpga_manager";
const FIRST: &str = "fpga0";

/// The files of the latest load, in the pool's folder.
const IMAGE: &str = "image.bin";
const OVERLAY: &str = "overlay.dtbo";

/// The starts of the nodes that only reach a design's own registers, buffers and peripherals. Any
/// other, such as /dev/mem or zocl's render node, may be a way to load another design.
const HARMLESS_NODES: [&str; 10] = [
    "/dev/dma_heap/",
    "/dev/gpiochip",
    "/dev/i2c-",
    "/dev/media",
    "/dev/spidev",
    "/dev/tty",
    "/dev/udmabuf",
    "/dev/uio",
    "/dev/v4l-subdev",
    "/dev/video",
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// Its name in /sys/class/fpga_manager. Default: `"fpga0"`.
    manager: Option<DeviceId>,
    /// Patterns of the nodes that holders get, matched after the load.
    #[serde(default)]
    nodes: Vec<String>,
    /// The part, such as `"xc7z020"`.
    board: Option<String>,
    /// The design that a reset loads.
    blank: Option<Absolute>,
}

struct Manager {
    root: Sysroot,
    name: String,
    config: Config,
}

pub(super) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let config: Config = settings.parse()?;
    for pattern in &config.nodes {
        let valid = pattern.starts_with('/') && glob::Pattern::new(pattern).is_ok();
        ensure!(valid, "{pattern:?} in `nodes` must be a path or a pattern, such as /dev/uio[4-7]");
    }
    let name = config.manager.as_ref().map_or(FIRST, DeviceId::as_str).to_ascii_lowercase();
    ensure!(!name.contains('/'), "`manager` must be a name in {CLASS}, such as {FIRST}");
    Ok(Arc::new(Manager { root, name, config }))
}

/// Only Xilinx's kernels have this attribute. The managers of DFL cards don't.
pub(super) fn present(root: &Sysroot) -> bool {
    root.path(CLASS).join(FIRST).join("firmware").exists()
}

impl Vendor for Manager {
    fn kind(&self) -> &str {
        NAME
    }

    /// An overlay brings its own nodes.
    fn capabilities(&self, _facts: &Value) -> Capabilities {
        let (resets, formats) = (self.config.blank.is_some(), &["bit", "bin"]);
        let loads = Capabilities::programming(formats).with_resets(resets).with_renumbers(true);
        let harmless = |node: &String| HARMLESS_NODES.iter().any(|start| node.starts_with(start));
        Capabilities { clears: true, guards_ip: self.config.nodes.iter().all(harmless), ..loads }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn diagnose(&self, _call: &Call) -> Result<()> {
        self.check_kernel()?;
        image::diagnose_blank(self, self.config.blank.as_ref())
    }

    /// A failed load leaves an error in `state` until the next load, so that is no ill health.
    fn discover(&self, _call: &Call) -> Result<Inventory> {
        let Some(model) = sysfs::value(self.attribute("name")) else {
            return Ok(Inventory::default());
        };
        let mut device = Device::new(self.name.parse()?);
        device.model = Some(model);
        device.board.clone_from(&self.config.board);
        let root =
            glob::Pattern::escape(self.root.path("/").to_string_lossy().trim_end_matches('/'));
        for pattern in &self.config.nodes {
            device.nodes.extend(glob::glob(&format!("{root}{pattern}"))?.flatten());
        }
        if let Err(problem) = self.check_kernel() {
            device.set_unhealthy(problem.to_string());
        }
        Ok(Inventory::new(vec![device]))
    }

    fn fits(&self, device: &Device, ip: &Ip) -> Result<(), String> {
        let (family, marks): (_, &[&str]) = match device.model.as_deref() {
            Some("Xilinx Zynq FPGA Manager") => ("Zynq-7000", &["7z"]),
            Some("Xilinx ZynqMP FPGA Manager") => ("Zynq UltraScale+", &["zu", "k24", "k26"]),
            _ => ("", &[""]),
        };
        match ip.board.as_deref().map(str::to_ascii_lowercase) {
            Some(part) if !marks.iter().any(|mark| part.contains(mark)) => {
                Err(format!("it is built for {part}, and this board has a {family}"))
            }
            _ => image::fits_part(device, ip),
        }
    }

    /// The manager can't name its image, but it can tell that none runs, or that the overlay is
    /// not the one that now lies beside the file.
    fn holds(&self, call: &Call, _device: &Device, ip: &Ip) -> Result<Option<bool>> {
        let applied = self.overlay().applied().then(|| fs::read(call.dir.join(OVERLAY)).ok());
        let possible = self.operating().is_ok() && applied.flatten() == overlay::of(ip)?;
        Ok((!possible).then_some(false))
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        Ok(sysfs::node_edits(&self.root, holding))
    }

    fn program(&self, call: &Call, device: &Device, ip: &Ip) -> Result<()> {
        // Everything that can be refused is, before the old design is touched.
        let blob = overlay::of(ip)?;
        let named = blob.as_deref().map(overlay::firmware_name).transpose();
        let named =
            named.with_context(|| format!("cannot use the overlay of {}", ip.id))?.flatten();
        if blob.is_some() && !Overlay::supported(&self.root) {
            bail!("{} has an overlay: mount configfs at /sys/kernel/config", ip.id);
        }
        if named.is_none() && !self.attribute("firmware").exists() {
            bail!("this kernel loads only through an overlay with a firmware-name: add one");
        }
        call.make_dir().context("cannot create the pool's folder")?;
        let for_zynq = device.model.as_ref().is_some_and(|model| model.contains("Zynq"));
        firmware::convert(ip, &call.dir.join(IMAGE), for_zynq)?;
        let own_name = format!("devlease-{}.bin", self.name);
        let name = named.as_ref().unwrap_or(&own_name);
        let _image = Link::new(&self.root, name, &call.dir.join(IMAGE))?;

        self.overlay().remove()?;
        if self.attribute("flags").exists() {
            sysfs::write(&self.attribute("flags"), "0")?;
        }
        if named.is_none() {
            sysfs::write(&self.attribute("firmware"), name)?;
            // Drivers that probe logic which isn't there hang the bus.
            self.operating()?;
        }
        if let Some(blob) = blob {
            self.apply(call, &blob)?;
        }
        self.operating()
    }

    fn reset(&self, call: &Call, device: &Device) -> Result<()> {
        image::load_blank(self, call, device, self.config.blank.as_ref())
    }

    fn clear(&self, call: &Call, device: &Device) -> Result<Cleared> {
        image::clear_by_load(self, call, device, self.config.blank.as_ref())
    }
}

impl Manager {
    fn attribute(&self, name: &str) -> PathBuf {
        self.root.path(CLASS).join(&self.name).join(name)
    }

    fn overlay(&self) -> Overlay {
        Overlay::new(&self.root, &self.name)
    }

    fn check_kernel(&self) -> Result<()> {
        let state = self.attribute("state");
        ensure!(state.exists(), "{} is missing: load the FPGA manager's driver", state.display());
        ensure!(
            self.attribute("firmware").exists() || Overlay::supported(&self.root),
            "this kernel has no way to load a bitstream: use Xilinx's, and mount configfs"
        );
        Ok(())
    }

    fn operating(&self) -> Result<()> {
        let state = sysfs::value(self.attribute("state")).unwrap_or_default();
        ensure!(state == "operating", "the FPGA manager's state is {state:?}: see dmesg");
        Ok(())
    }

    fn apply(&self, call: &Call, blob: &[u8]) -> Result<()> {
        let (file, name) = (call.dir.join(OVERLAY), format!("devlease-{}.dtbo", self.name));
        files::replace(&file, blob, 0o644, |_| Ok(()))
            .with_context(|| format!("cannot write {}", file.display()))?;
        let _overlay = Link::new(&self.root, &name, &file)?;
        self.overlay().apply(&name)
    }
}

#[cfg(test)]
mod tests {
    use super::overlay::tests::blob;
    use super::*;
    use crate::fpga::testing::{Host, device, ip};

    fn host() -> (Host, Arc<dyn Vendor>, Ip) {
        let host = Host::new();
        host.write(format!("{CLASS}/fpga0/state"), "operating\n");
        host.write(format!("{CLASS}/fpga0/firmware"), "");
        host.write("/sys/kernel/config/device-tree/overlays/other", "");
        let (vendor, ip) =
            (host.vendor(build, "").unwrap(), ip(host.write("/vadd.bin", "x"), None));
        (host, vendor, ip)
    }

    #[test]
    fn a_new_overlay_beside_a_loaded_file_calls_for_another_load() {
        let (host, vendor, mut ip) = host();
        assert_eq!(vendor.holds(&host.call(), &device(None), &ip).unwrap(), None);
        let overlay = host.write("/vadd.dtbo", blob("compatible", "generic-uio"));
        ip.details.insert(devlease_ip::header::OVERLAY.into(), overlay.display().to_string());
        assert_eq!(vendor.holds(&host.call(), &device(None), &ip).unwrap(), Some(false));
    }
}
