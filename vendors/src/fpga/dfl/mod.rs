//! The `dfl` vendor: Intel PAC and Open FPGA Stack cards, one device for each port.

mod ioctl;
mod port;

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Cleared, Device, Edits, Holding, Inventory, Ip, LoadedIp, Unavailable,
    Vendor,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use self::port::Port;
use super::{image, sysfs, tools};
use allocator_lib::host::Sysroot;
use allocator_lib::host::tool::Tool;
use devlease_ip::header;
use devlease_settings::Settings;
use devlease_settings::{Absolute, Program};

pub(super) const NAME: &str = "dfl";

/// The attribute of a port that has no management engine to load it, as in a virtual function.
const FIXED: &str = "fixed";

const CLOCKS: [&str; 2] = [header::CLOCK_HIGH, header::CLOCK_LOW];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// OPAE's tool.
    fpgaconf: Option<Program>,
    /// The interface id of cards that report none.
    board: Option<String>,
    /// The design that a reset loads.
    blank: Option<Absolute>,
    /// `true` lets such cards take any file. A wrong one can bring the host down.
    #[serde(default)]
    any_interface: bool,
    /// `true` trusts a matching AFU id, though a rebuilt file has the same.
    #[serde(default)]
    trust_afu_id: bool,
}

struct Dfl {
    root: Sysroot,
    config: Config,
}

pub(super) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let mut config: Config = settings.parse()?;
    if let Some(board) = &mut config.board {
        *board = sysfs::uuid(board).with_context(|| {
            format!(
                "`board` is {board:?}: give the interface id, as `devlease ip inspect` shows it"
            )
        })?;
    }
    Ok(Arc::new(Dfl { root, config }))
}

pub(super) fn present(root: &Sysroot) -> bool {
    port::all(root).next().is_some()
}

/// Whether `node` is the name of a port's node, which is the one that tenants may have.
pub(super) fn is_port(node: &str) -> bool {
    port::DRIVERS.iter().any(|driver| node.starts_with(driver.port))
}

/// Whether `node` is the name of a management engine's node, which no tenant may have.
pub(super) fn is_engine(node: &str) -> bool {
    port::DRIVERS.iter().any(|driver| node.starts_with(driver.fme))
}

/// The nodes of all ports.
pub(super) fn nodes(root: &Sysroot) -> impl Iterator<Item = PathBuf> {
    port::all(root).map(|port| node(root, &port.dir))
}

/// The port that is the device's node, if that is one.
pub(super) fn port_of(root: &Sysroot, device: &Device) -> Option<Port> {
    port::all(root).find(|port| device.nodes.contains(&node(root, &port.dir)))
}

/// The node of a port or a management engine, which has the name of its sysfs folder.
fn node(root: &Sysroot, dir: &Path) -> PathBuf {
    root.path("/dev").join(sysfs::name(dir))
}

impl Vendor for Dfl {
    fn kind(&self) -> &str {
        NAME
    }

    /// Only the management engine can load a port. The driver resets a port at its last close, which
    /// leaves its memory as it is.
    fn capabilities(&self, _facts: &Value) -> Capabilities {
        let loads = Capabilities::programming(&["gbs"]).with_resets(true);
        let resets_partly = self.config.blank.is_none();
        Capabilities { clears: true, guards_ip: true, resets_partly, ..loads }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn diagnose(&self, _call: &Call) -> Result<()> {
        ensure!(present(&self.root), "no card has a port: load the dfl-pci and dfl-afu modules");
        self.fpgaconf()?;
        image::diagnose_blank(self, self.config.blank.as_ref())
    }

    fn discover(&self, _call: &Call) -> Result<Inventory> {
        let devices = port::all(&self.root).map(|port| self.device(&port));
        Ok(Inventory::new(devices.collect::<Result<_>>()?))
    }

    fn fits(&self, device: &Device, ip: &Ip) -> Result<(), String> {
        let fixed = device.attributes.contains_key(FIXED);
        let same_afu = device.ip.as_ref().is_some_and(|loaded| loaded.is(ip));
        let why = match (&device.board, &ip.board) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                &format!("it is built for the interface {theirs}, and this card has {ours}")
            }
            _ if fixed && !same_afu => "this port has no management engine to load it with",
            _ if fixed && !self.config.trust_afu_id => {
                "this port has no management engine to load it with, and may hold another build \
                 with the same AFU id: set `trust_afu_id = true` in the pool to take it for this one"
            }
            (None, _) if !fixed && !self.config.any_interface => {
                "this card reports no interface id, and a file for another can bring the host down: \
                 set `board` in the pool to its id, or `any_interface = true` to load any file"
            }
            _ if fixed || !CLOCKS.iter().any(|key| ip.details.contains_key(*key)) => return Ok(()),
            _ if device.id.as_str().contains('/') => {
                "it asks for user clocks, which fpgaconf sets only on a card's first port: use \
                 that, or a file without clock frequencies"
            }
            _ if self.port(device).is_ok_and(|port| port.interface_id().is_none()) => {
                "it asks for user clocks, which fpgaconf sets only on a card that reports an \
                 interface id: use a file without clock frequencies"
            }
            _ if matches!(self.fpgaconf(), Ok(None)) => {
                "it asks for user clocks, which only fpgaconf can set: install OPAE, or set \
                 `fpgaconf` in the pool to its path"
            }
            _ => return Ok(()),
        };
        Err(why.to_owned())
    }

    /// A rebuilt file keeps its AFU id, so the same id proves nothing.
    fn holds(&self, _call: &Call, device: &Device, ip: &Ip) -> Result<Option<bool>> {
        let loaded = self.port(device)?.afu_id();
        let same = loaded.zip(ip.identity.as_ref()).map(|(loaded, wanted)| loaded == *wanted);
        Ok(same.filter(|same| !same || self.config.trust_afu_id))
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        Ok(sysfs::node_edits(&self.root, holding))
    }

    fn program(&self, call: &Call, device: &Device, ip: &Ip) -> Result<()> {
        let port = self.port(device)?;
        match (self.fpgaconf()?, &port.address) {
            // It fits only if it holds the function already.
            _ if port.fme.is_none() => Ok(()),
            // fpgaconf knows only a card's first port, and finds the card by its interface id.
            (Some(fpgaconf), Some(address)) if port.index == 0 && port.interface_id().is_some() => {
                Tool::new(fpgaconf).arg(address).arg(&ip.path).run(call).map(drop)
            }
            _ => self.reconfigure(&port, ip),
        }
    }

    fn reset(&self, call: &Call, device: &Device) -> Result<()> {
        let port = self.port(device)?;
        if let Some(blank) = &self.config.blank {
            image::load_blank(self, call, device, Some(blank))?;
        } else {
            ioctl::reset(&self.take(&port)?, port.driver.magic).context("cannot reset the port")?;
        }
        port.zero_memory()
    }

    fn clear(&self, call: &Call, device: &Device) -> Result<Cleared> {
        let port = self.port(device)?;
        if port.fme.is_none() {
            bail!(Unavailable(anyhow!(
                "this port has no management engine, and only a load wipes it: set \
                 `reset = false` in the pool to pass it on as it is"
            )));
        }
        let cleared = image::clear_by_load(self, call, device, self.config.blank.as_ref())?;
        port.zero_memory().map(|()| cleared)
    }
}

impl Dfl {
    fn fpgaconf(&self) -> Result<Option<PathBuf>> {
        match self.config.fpgaconf.as_ref() {
            None => Ok(tools::find(&self.root, &[], &["fpgaconf"])),
            setting => tools::choose("fpgaconf", setting, || None).map(Some),
        }
    }

    fn device(&self, port: &Port) -> Result<Device> {
        let mut device = Device::new(port.id().parse()?);
        device.aliases.push(sysfs::name(&port.dir));
        device.bus_id.clone_from(&port.address);
        device.model = self.model(port).map(str::to_owned);
        device.board = port.interface_id().or_else(|| self.config.board.clone());
        device.attributes.extend(port.fme.is_none().then(|| (FIXED.into(), "true".into())));
        device.ip = port.afu_id().map(LoadedIp::with_identity);
        device.nodes.push(node(&self.root, &port.dir));
        if let Some(problem) = port.problem() {
            device.set_unhealthy(problem);
        }
        Ok(device)
    }

    /// The names of the PCI ids in Linux's `drivers/fpga/dfl-pci.c`.
    fn model(&self, port: &Port) -> Option<&'static str> {
        let function = sysfs::pci_function(&self.root, port.address.as_ref()?);
        match sysfs::number(function.join("device"))? {
            0x09c4 | 0x09c5 => Some("Intel PAC Arria 10 GX"),
            0x0b2b | 0x0b2c => Some("Intel PAC D5005"),
            0x0b30 => Some("Intel PAC N3000"),
            0xbcce | 0xbccf => Some("Intel OFS"),
            _ => None,
        }
    }

    fn port(&self, device: &Device) -> Result<Port> {
        let found = port::all(&self.root).find(|port| port.id() == device.id.as_str());
        found.with_context(|| format!("the port {} has vanished from sysfs", device.id))
    }

    /// Opens the port exclusively, which the driver refuses while anyone has it open, and clears
    /// the errors that its last user left.
    fn take(&self, port: &Port) -> Result<File> {
        let node = node(&self.root, &port.dir);
        let open =
            OpenOptions::new().read(true).write(true).custom_flags(nix::libc::O_EXCL).open(&node);
        let file = open.with_context(|| format!("cannot have {} to ourselves", node.display()))?;
        if let Some(errors @ 1..) = sysfs::number(port.dir.join("errors/errors")) {
            sysfs::write(&port.dir.join(port.driver.clear), &format!("{errors:#x}"))?;
        }
        Ok(file)
    }

    fn reconfigure(&self, port: &Port, ip: &Ip) -> Result<()> {
        let node =
            node(&self.root, port.fme.as_ref().context("this port has no management engine")?);
        let mut bitstream = Vec::new();
        image::payload(ip)?.read_to_end(&mut bitstream)?;
        // The ioctl itself doesn't check that the port is idle.
        let _port = self.take(port)?;
        let open = OpenOptions::new().read(true).write(true).open(&node);
        let fme = open.with_context(|| format!("cannot open {}", node.display()))?;
        ioctl::reconfigure(&fme, port.driver.magic, port.index, &bitstream).with_context(|| {
            let status = port.load_status().map(|s| format!(" ({s})")).unwrap_or_default();
            format!("{} refused the reconfiguration{status}", node.display())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fpga::testing::{Host, ip};

    const CARD: &str = "/sys/class/fpga_region/region0";

    fn host(afu_id: &str) -> (Host, Arc<dyn Vendor>) {
        let host = Host::new();
        host.write(format!("{CARD}/dfl-port.0/afu_id"), afu_id);
        host.write("/dev/dfl-port.0", "");
        let vendor = host.vendor(build, "").unwrap();
        (host, vendor)
    }

    fn card(host: &Host, vendor: &Arc<dyn Vendor>) -> Device {
        vendor.discover(&host.call()).unwrap().devices.remove(0)
    }

    #[test]
    fn a_card_that_does_not_answer_or_has_fatal_errors_is_unhealthy() {
        let (dead, vendor) = host(&"f".repeat(32));
        assert!(!card(&dead, &vendor).healthy);
        let (host, vendor) = host(&"a".repeat(32));
        assert!(card(&host, &vendor).healthy);
        host.write(format!("{CARD}/dfl-fme.0/errors/catfatal_errors"), "0x40\n");
        assert!(card(&host, &vendor).status.unwrap().contains("0x40"));
    }

    #[test]
    fn a_port_without_a_management_engine_fits_only_what_it_holds() {
        let (host, vendor) = host(&"a".repeat(32));
        let mut ip = ip("/vadd.gbs", Some(&"c".repeat(32)));
        ip.identity = Some("a".repeat(32));
        assert!(vendor.fits(&card(&host, &vendor), &ip).unwrap_err().contains("trust_afu_id"));
        let vendor = host.vendor(build, "trust_afu_id = true").unwrap();
        assert_eq!(vendor.fits(&card(&host, &vendor), &ip), Ok(()));
        ip.identity = Some("b".repeat(32));
        assert!(vendor.fits(&card(&host, &vendor), &ip).unwrap_err().contains("no management"));
    }

    #[test]
    fn fuzz_dfl_sysfs() {
        let files = [
            ("/sys/class/fpga/card/intel-fpga-port.0/id", "0\n"),
            ("/sys/class/fpga/card/intel-fpga-port.0/afu_id", test_bundles::samples::AFU),
            (
                "/sys/class/fpga/card/intel-fpga-fme.0/pr/interface_id",
                test_bundles::samples::INTERFACE,
            ),
            ("/sys/class/fpga/card/intel-fpga-fme.0/errors/catfatal_errors", "0x0\n"),
        ];
        devlease_fuzz::files(files, |root| {
            let port = port::all(&Sysroot::new(root)).next().unwrap();
            port.problem().is_none() & port.interface_id().is_some()
        });
    }
}
