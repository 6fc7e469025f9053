//! The `aws` vendor: the slots of an EC2 F1 or F2 instance, loaded by the global id of an image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Cleared, Condition, Device, Edits, Holding, Inventory, Ip, IpId, MountEdit,
    Vendor,
};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{sysfs, tools};
use crate::sysroot::{drm_nodes, entries, stamp};
use allocator_lib::host::Sysroot;
use allocator_lib::host::tool::Tool;
use devlease_ip::header::{AGFI, is_agfi};
use devlease_settings::Absolute;
use devlease_settings::Settings;

pub(super) const NAME: &str = "aws";

const LIST: &str = "fpga-describe-local-image-slots";
const DESCRIBE: &str = "fpga-describe-local-image";
const LOAD: &str = "fpga-load-local-image";
const CLEAR: &str = "fpga-clear-local-image";

/// Amazon's PCI vendor id.
const AMAZON: u64 = 0x1d0f;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// The folder of `fpga-load-local-image`.
    tools_dir: Option<Absolute>,
    /// IP names for image ids: `{ vadd = "agfi-…" }`.
    #[serde(default)]
    images: BTreeMap<IpId, String>,
}

struct Aws {
    root: Sysroot,
    config: Config,
}

pub(super) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let mut config: Config = settings.parse()?;
    for (name, id) in &mut config.images {
        *id = id.trim().to_ascii_lowercase();
        ensure!(is_agfi(id), "the image {name} is {id:?}: give its global id, which starts agfi-");
    }
    Ok(Arc::new(Aws { root, config }))
}

/// The tools alone prove nothing: developers install them on machines with other cards.
pub(super) fn present(root: &Sysroot) -> bool {
    let amazons = |function: &PathBuf| sysfs::number(function.join("vendor")) == Some(AMAZON);
    ["/usr/local/bin", "/usr/bin"].iter().any(|dir| root.path(dir).join(LIST).exists())
        && entries(root.path("/sys/bus/pci/devices"), "").iter().any(amazons)
}

impl Vendor for Aws {
    fn kind(&self) -> &str {
        NAME
    }

    /// A load removes the slot's PCI function and scans it again. AWS scrubs a card's memory only
    /// between instances.
    fn capabilities(&self, _facts: &Value) -> Capabilities {
        let formats = &["awsxclbin"];
        let loads = Capabilities::programming(formats).with_resets(true).with_renumbers(true);
        Capabilities { clears: true, inspects: true, ..loads }
    }

    fn fingerprint(&self) -> Option<String> {
        let folders = ["/sys/bus/pci/devices", "/sys/class/xdma", "/sys/class/drm"];
        let listed = folders.into_iter().flat_map(|dir| entries(self.root.path(dir), ""));
        let names: Vec<String> = listed.map(|path| sysfs::name(&path)).collect();
        Some(stamp(self.program_path(LIST)) + &names.join(" "))
    }

    fn diagnose(&self, call: &Call) -> Result<()> {
        [DESCRIBE, LOAD, CLEAR].iter().try_for_each(|name| self.program_path(name).map(drop))?;
        ensure!(!self.discover(call)?.devices.is_empty(), "no slots: this is no F1 or F2 instance");
        Ok(())
    }

    /// Asks no slot for its state: each takes one command at a time, and may be loading.
    fn discover(&self, call: &Call) -> Result<Inventory> {
        let listing = Tool::new(self.program_path(LIST)?).run(call)?;
        let devices = slots(&listing).map(|(slot, address)| self.device(slot, address));
        Ok(Inventory::new(devices.collect::<Result<_>>()?))
    }

    fn inspect(&self, _call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        Ok(devices.iter().map(|device| sysfs::pci_condition(&self.root, device)).collect())
    }

    fn builtin_ip(&self, id: &IpId) -> Option<Ip> {
        let named = self.config.images.get(id).map(String::as_str);
        let agfi = named.or(Some(id.as_str()).filter(|id| is_agfi(id)))?;
        // An image never changes, so the hash of its id stands for its content.
        let mut ip = Ip::new(id.clone(), PathBuf::new(), hex::encode(Sha256::digest(agfi)));
        ip.details.insert(AGFI.to_owned(), agfi.to_owned());
        Some(ip)
    }

    /// Only AWS knows which instances an image is for, and refuses the load on others.
    fn fits(&self, _device: &Device, _ip: &Ip) -> Result<(), String> {
        Ok(())
    }

    fn holds(&self, call: &Call, device: &Device, ip: &Ip) -> Result<Option<bool>> {
        let state = self.command(call, DESCRIBE, device, &[])?;
        Ok(Some(state.status == "loaded" && state.image == agfi(ip)?))
    }

    fn program(&self, call: &Call, device: &Device, ip: &Ip) -> Result<()> {
        self.command(call, LOAD, device, &["-I", agfi(ip)?])?.require("loaded")
    }

    fn reset(&self, call: &Call, device: &Device) -> Result<()> {
        self.command(call, CLEAR, device, &[])?.require("cleared")
    }

    /// A lease that names no IP finds the slot's image loaded afresh. Anyone could ask for it by id.
    fn clear(&self, call: &Call, device: &Device) -> Result<Cleared> {
        let State { image, .. } = self.command(call, DESCRIBE, device, &[])?;
        self.reset(call, device)?;
        Ok(if is_agfi(&image) { Cleared::NeedsLoad(image.parse().ok()) } else { Cleared::Done })
    }

    /// AWS's library maps a slot's memory regions from sysfs, which containers have read-only.
    /// The rest of the function's folder could remove or reconfigure it, so it stays that way.
    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        let mut edits = sysfs::node_edits(&self.root, holding);
        for address in holding.devices.iter().filter_map(|device| device.bus_id.as_ref()) {
            let function = sysfs::pci_function(&self.root, address).canonicalize();
            let function =
                function.with_context(|| format!("{address} has vanished from sysfs"))?;
            let regions = entries(function, "resource").into_iter().filter(|file| is_region(file));
            edits.mounts.extend(regions.map(|f| MountEdit::writable(&f, self.root.host_path(&f))));
        }
        Ok(edits)
    }
}

impl Aws {
    fn program_path(&self, name: &str) -> Result<PathBuf> {
        let found = match &self.config.tools_dir {
            Some(Absolute(dir)) => Some(dir.join(name)).filter(|path| path.is_file()),
            None => tools::find(&self.root, &[], &[name]),
        };
        let cure = "install the AWS FPGA SDK, or set `tools_dir` in the pool";
        found.ok_or_else(|| tools::missing(name, cure))
    }

    fn command(&self, call: &Call, name: &str, device: &Device, args: &[&str]) -> Result<State> {
        let tool = Tool::new(self.program_path(name)?).args(["-S", slot(device)]).args(args);
        State::parse(&tool.run(call)?).with_context(|| format!("{name} printed no AFI row"))
    }

    fn device(&self, slot: u32, address: &str) -> Result<Device> {
        let mut device = Device::new(format!("slot{slot}").parse()?);
        device.aliases = vec![slot.to_string(), address.to_owned()];
        device.bus_id = Some(address.to_owned());
        let function = sysfs::pci_function(&self.root, address);
        if !function.exists() {
            device.set_unhealthy(format!("{address} is missing from sysfs"));
        }
        // The control and XVC nodes manage the DMA engines and the debug bridge.
        let channels = entries(function.join("xdma"), "xdma").into_iter().map(|d| sysfs::name(&d));
        let channels =
            channels.filter(|name| !name.ends_with("_control") && !name.ends_with("_xvc"));
        device.nodes.extend(channels.map(|name| self.root.path("/dev").join(name)));
        device.nodes.extend(drm_nodes(&self.root, &function, "renderD"));
        Ok(device)
    }
}

fn slot(device: &Device) -> &str {
    device.id.as_str().trim_start_matches("slot")
}

fn agfi(ip: &Ip) -> Result<&str> {
    Ok(ip.details.get(AGFI).context("it names no agfi- image")?)
}

/// Whether `file` is `resourceN` or `resourceN_wc`.
fn is_region(file: &Path) -> bool {
    let name = sysfs::name(file);
    name.trim_start_matches("resource").trim_end_matches("_wc").parse::<u8>().is_ok()
}

/// The slot and PCI address of each `AFIDEVICE` row.
fn slots(listing: &str) -> impl Iterator<Item = (u32, &str)> {
    listing.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["AFIDEVICE", slot, _, _, address] if sysfs::is_pci_address(address) => {
            Some((slot.parse().ok()?, address))
        }
        _ => None,
    })
}

/// The `AFI` row that the tools print about a slot.
#[derive(Debug, PartialEq)]
struct State {
    image: String,
    status: String,
    error: String,
}

impl State {
    /// An empty slot's image is `none` or `No AFI`, so the status is found by the code after it.
    fn parse(output: &str) -> Option<Self> {
        let row = output.lines().find(|line| line.split_whitespace().next() == Some("AFI"))?;
        let words: Vec<&str> = row.split_whitespace().skip(2).collect();
        let code = words.iter().position(|word| word.parse::<i32>().is_ok())?;
        let (status, image) = words[..code].split_last()?;
        let error = words.get(code + 1)?.to_string();
        Some(Self { image: image.join(" "), status: status.to_string(), error })
    }

    fn require(self, wanted: &str) -> Result<()> {
        ensure!(
            self.status == wanted,
            "the slot is {} ({}), not {wanted}",
            self.status,
            self.error
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fpga::testing::Host;

    #[test]
    fn a_row_is_read_whether_its_image_is_one_word_or_two() {
        let empty = State::parse("AFI  0  No AFI  cleared  1  ok  0  0x10162423\n").unwrap();
        assert_eq!((&*empty.image, &*empty.status), ("No AFI", "cleared"));
        let failed = State::parse("AFI 3 none load-failed 7 afi-power-violation 17 0x04261818");
        let message = failed.unwrap().require("loaded").unwrap_err().to_string();
        assert_eq!(message, "the slot is load-failed (afi-power-violation), not loaded");
        assert_eq!(State::parse("AFIDEVICE 0 0x1d0f 0x1042 0000:00:0f.0"), None);
    }

    #[test]
    fn an_image_goes_by_its_global_id_or_a_configured_name() {
        let host = Host::new();
        let vendor = host.vendor(build, "images = { Vadd = ' AGFI-0fedcba9876543210' }").unwrap();
        let hash = |name: &str| Some(vendor.builtin_ip(&name.parse().unwrap())?.sha256);
        assert!(hash("vadd").is_some());
        assert_eq!(hash("vadd"), hash("agfi-0fedcba9876543210"));
        assert_eq!(hash("afi-0fedcba9876543210"), None);
        let regional = host.vendor(build, "images = { vadd = 'afi-0fed' }").err().unwrap();
        assert!(regional.to_string().contains("global id"));
    }

    #[test]
    fn fuzz_aws_tools() {
        let seed =
            "AFI 0 agfi-0fed loaded 0 ok 0 0x04261818\nAFIDEVICE 0 0x1d0f 0x1042 0000:00:0f.0\n";
        devlease_fuzz::seeds([seed])
            .and_corpus(&["fpga/aws"])
            .text(|output| State::parse(output).is_some() & (slots(output).count() > 0));
    }
}
