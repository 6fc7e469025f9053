//! The `xrt` vendor: AMD Alveo cards under the `xocl` driver, loaded with `xrt-smi` or `xbutil`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Cleared, Condition, Device, Edits, Holding, Inventory, Ip, Usage, Vendor,
};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{aws, sysfs, tools};
use crate::pci::PciCard;
use crate::sysroot::{drm_nodes, entries, read_attribute};
use allocator_lib::host::tool::{Output, Tool};
use allocator_lib::host::{Sysroot, is_surely_closed};
use devlease_ip::header;
use devlease_settings::Program;
use devlease_settings::Settings;

pub(super) const NAME: &str = "xrt";

/// Attributes: the shell's interface UUIDs, and the time stamp of older shells.
const INTERFACES: &str = "interface_uuids";
const TIMESTAMP: &str = "rom_timestamp";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    /// The tool. Default: xrt-smi, else xbutil.
    xrt_smi: Option<Program>,
}

struct Xrt {
    root: Sysroot,
    config: Config,
}

pub(super) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    Ok(Arc::new(Xrt { root: settings.root.clone(), config: settings.parse()? }))
}

/// An F1 instance may run XRT's driver too, but its slots belong to the `aws` vendor.
pub(super) fn present(root: &Sysroot) -> bool {
    !user_functions(root).is_empty() && !aws::present(root)
}

/// The addresses that `xocl` drives. Management functions have another driver, `xclmgmt`.
fn user_functions(root: &Sysroot) -> Vec<String> {
    let bound = entries(root.path("/sys/bus/pci/drivers/xocl"), "");
    bound.iter().map(|dir| sysfs::name(dir)).filter(|name| sysfs::is_pci_address(name)).collect()
}

impl Vendor for Xrt {
    fn kind(&self) -> &str {
        NAME
    }

    /// A load can bring a QDMA node. The driver hands out card memory as it finds it.
    fn capabilities(&self, _facts: &Value) -> Capabilities {
        let formats = &["xclbin"];
        let loads = Capabilities::programming(formats).with_resets(true).with_renumbers(true);
        Capabilities { clears: true, inspects: true, reports_usage: true, ..loads }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn diagnose(&self, _call: &Call) -> Result<()> {
        let bound = !user_functions(&self.root).is_empty();
        ensure!(bound, "no card is bound to xocl: install XRT and load that module");
        self.tool().map(drop)
    }

    fn discover(&self, _call: &Call) -> Result<Inventory> {
        let devices = user_functions(&self.root).into_iter().map(|address| self.device(address));
        Ok(Inventory::new(devices.collect::<Result<_>>()?))
    }

    /// Monitors keep the render node open too, but only a workload has a context on a kernel.
    fn inspect(&self, _call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        let condition = |device: &Device| {
            let function = sysfs::pci_function(&self.root, device.id.as_str());
            let pids = clients(&read_attribute(function.join("kdsstat")).unwrap_or_default());
            Condition { pids, ..sysfs::pci_condition(&self.root, device) }
        };
        Ok(devices.iter().map(condition).collect())
    }

    /// Nobody can run a kernel without a context. With one, a design can work with no command from
    /// the driver, so an empty queue says nothing.
    fn usage(&self, _call: &Call, devices: &[Device]) -> Result<Vec<Usage>> {
        let usage = |device: &Device| {
            let card = PciCard::at(&self.root, device.id.as_str());
            let read = |file| read_attribute(card.0.join(file)).unwrap_or_default();
            let queue = read("kdsstat");
            let commands = queue.lines().find_map(|line| line.strip_prefix("outstanding execs:"));
            let (commands, pids) =
                (commands.and_then(|it| it.trim().parse().ok()), clients(&queue));
            let busy = match (commands, pids.as_deref()) {
                (Some(1_u32..), _) => Some(1.0),
                (_, Some([])) => Some(0.0),
                _ => None,
            };
            let (memory_used, power) = (memory_used(&read("memstat_raw")), card.power());
            Usage { id: device.id.clone(), busy, memory_used, power, pids }
        };
        Ok(devices.iter().map(usage).collect())
    }

    /// Judges as the driver does. The names of a shell and of the platforms built on it differ, so
    /// they decide only when nothing more exact is known, and only by the card that they name.
    fn fits(&self, device: &Device, ip: &Ip) -> Result<(), String> {
        if ip.identity.is_none() {
            return Err("it has no UUID, which the driver requires: link it again".to_owned());
        }
        let both =
            |ours: &str, theirs: &str| device.attributes.get(ours).zip(ip.details.get(theirs));
        let fits = match (
            both(INTERFACES, header::INTERFACE_UUID),
            both(TIMESTAMP, header::ROM_TIMESTAMP),
        ) {
            (Some((ours, theirs)), _) => ours.split(' ').any(|interface| interface == theirs),
            (None, Some((ours, theirs))) => ours == theirs,
            (None, None) => same_card(device.board.as_deref(), ip.board.as_deref()),
        };
        let [ours, theirs] =
            [&device.board, &ip.board].map(|b| b.as_deref().unwrap_or("(unnamed)"));
        match fits {
            true => Ok(()),
            false => {
                Err(format!("it is built for another shell ({theirs}) than this card's {ours}"))
            }
        }
    }

    /// A tenant can load an xclbin of its own through the render node, so this is never cached.
    /// Every link gives an xclbin a new UUID.
    fn holds(&self, _call: &Call, device: &Device, ip: &Ip) -> Result<Option<bool>> {
        let loaded = uuids(&sysfs::pci_function(&self.root, device.id.as_str()).join("xclbinuuid"));
        Ok(ip.identity.as_ref().map(|wanted| loaded.contains(wanted)))
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        Ok(sysfs::node_edits(&self.root, holding))
    }

    fn program(&self, call: &Call, device: &Device, ip: &Ip) -> Result<()> {
        // Unless it is forced to, the driver skips an xclbin whose UUID is loaded already. As root,
        // newer tools ignore XRT_INI_PATH, and older ones have scripts that drop the other variable.
        let ini = tempfile::NamedTempFile::new().context("cannot create an xrt.ini")?;
        sysfs::write(ini.path(), "[Runtime]\nforce_program_xclbin=true\n")?;
        let tool = self.tool()?.env("XRT_INI_PATH", ini.path());
        let tool = tool.env("Runtime.force_program_xclbin", "true");
        let tool = tool.args(["program", "--device", device.id.as_str(), "--user"]).arg(&ip.path);
        confirm(tool.output(call)?, "program succeeded")
    }

    fn reset(&self, call: &Call, device: &Device) -> Result<()> {
        ensure!(
            !has_twin(device),
            "a reset of a U30 also hits its other FPGA, which may be leased: take `reset` out"
        );
        let tool = self.tool()?.args(["reset", "--device", device.id.as_str(), "--force"]);
        confirm(tool.output(call)?, "Successfully reset")
    }

    /// A card that can't be reset restarts its memory controllers with the load that follows. In a
    /// virtual machine, which has no management function, the host may refuse a reset. And the
    /// driver sends SIGBUS to all who have the card open, as XRT programs on other cards may.
    fn clear(&self, call: &Call, device: &Device) -> Result<Cleared> {
        let slot = device.id.as_str().trim_end_matches(|c: char| c.is_ascii_digit());
        let functions = entries(self.root.path("/sys/bus/pci/devices"), slot);
        let is_managed = functions.iter().any(|it| it.join("mgmt_pf").exists());
        match is_managed && !has_twin(device) && is_surely_closed(&device.nodes) {
            true => self.reset(call, device).map(|()| Cleared::Done),
            false => Ok(Cleared::NeedsLoad(None)),
        }
    }
}

impl Xrt {
    fn tool(&self) -> Result<Tool> {
        let search = || tools::find(&self.root, &["/opt/xilinx/xrt/bin"], &["xrt-smi", "xbutil"]);
        let found = tools::choose("xrt_smi", self.config.xrt_smi.as_ref(), search)?;
        Ok(unwrapped(&found).unwrap_or_else(|| Tool::new(found)))
    }

    /// Leaves `xclbinuuid` alone. Reading it waits for the lock that the driver holds throughout a
    /// load, so one card's load would hold up the leases of all the others.
    fn device(&self, address: String) -> Result<Device> {
        let function = sysfs::pci_function(&self.root, &address);
        let mut device = Device::new(address.parse()?);
        let rom = |file| entries(&function, "rom").iter().find_map(|d| sysfs::value(d.join(file)));
        device.board = rom("VBNV");
        device.model.clone_from(&device.board);
        let timestamp = rom("timestamp").filter(|stamp| stamp != "0");
        let interfaces =
            Some(uuids(&function.join(INTERFACES)).join(" ")).filter(|i| !i.is_empty());
        let known = [(TIMESTAMP, timestamp), (INTERFACES, interfaces)];
        device.attributes.extend(known.into_iter().filter_map(|(k, v)| Some((k.to_owned(), v?))));

        device.nodes = drm_nodes(&self.root, &function, "renderD");
        if device.nodes.is_empty() {
            device.set_unhealthy("it has no render node");
        }
        device.nodes.extend(self.queue_node(&address).filter(|node| node.exists()));
        if device.board.is_none() || sysfs::number(function.join("ready")) == Some(0) {
            device.set_unhealthy("it is not ready: check its shell with `xbmgmt examine`");
        }
        if sysfs::number(function.join("device_bad_state")) == Some(1) {
            device.set_unhealthy("a kernel has hung it: reset it with `xrt-smi reset`");
        }
        device.bus_id = Some(address);
        Ok(device)
    }

    /// The node that shells with QDMA have. It is numbered after the PCI address.
    fn queue_node(&self, address: &str) -> Option<PathBuf> {
        let mut parts = address.split([':', '.']).zip([16, 8, 3, 0]);
        let instance = parts.try_fold(0, |sum, (hex, shift)| {
            Some(sum + (u64::from_str_radix(hex, 16).ok()? << shift))
        })?;
        Some(self.root.path(format!("/dev/xfpga/dma.qdma.u{instance}.0")))
    }
}

/// The program behind the `xrt-smi` script of AMD's packages, with the variables that it would get
/// from that. The script's shell would drop those that have a dot in their names.
fn unwrapped(script: &Path) -> Option<Tool> {
    let script = script.canonicalize().ok()?;
    let (program, prefix) =
        (script.with_file_name("unwrapped/xrt-smi"), script.ancestors().nth(2)?);
    let tool = Tool::new(&program).env("XILINX_XRT", prefix);
    program.is_file().then(|| tool.env("LD_LIBRARY_PATH", prefix.join("lib")))
}

/// The processes that have a context, from the end of `kdsstat`.
fn clients(kdsstat: &str) -> Option<Vec<u32>> {
    kdsstat.split_once("client pid:")?.1.split_whitespace().map(|pid| pid.parse().ok()).collect()
}

/// `memstat_raw` has each bank's bytes and buffers, up to a line with a negative count of buffers.
fn memory_used(memstat: &str) -> Option<u64> {
    let banks = memstat.lines().take_while(|line| !line.contains('-'));
    banks.filter_map(|line| line.split(' ').next()?.parse().ok()).reduce(u64::saturating_add)
}

/// Whether it is one of the two FPGAs of a U30, which are only reset together.
fn has_twin(device: &Device) -> bool {
    device.board.as_ref().is_some_and(|shell| shell.contains("_u30_"))
}

/// An attribute with a UUID on each line. Newer drivers put a slot's number in front.
fn uuids(path: &Path) -> Vec<String> {
    read_attribute(path).unwrap_or_default().split_whitespace().filter_map(sysfs::uuid).collect()
}

/// Whether a platform is for the card of a shell, whose name is `vendor_card_...`.
fn same_card(shell: Option<&str>, platform: Option<&str>) -> bool {
    let card = shell.and_then(|shell| shell.split(['_', ':']).nth(1));
    card.zip(platform).is_none_or(|(card, platform)| {
        platform.split(['_', ':']).any(|word| word.eq_ignore_ascii_case(card))
    })
}

/// Goes by the tool's words, because a failed reset exits with 0.
fn confirm(output: Output, success: &str) -> Result<()> {
    if output.stdout.contains(success) { output.success().map(drop) } else { Err(output.failure()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fpga::testing::{Host, device, ip};

    const SHELL: &str = "xilinx_u250_gen3x16_xdma_shell_4_1";

    #[test]
    fn a_platform_fits_by_interface_then_time_stamp_then_card() {
        let vendor = Host::new().vendor(build, "").unwrap();
        let mut card = device(Some(SHELL));
        let mut ip = ip("/a.xclbin", Some("xilinx_u250_gen3x16_xdma_4_1_202210_1"));
        assert!(vendor.fits(&card, &ip).unwrap_err().contains("no UUID"));
        ip.identity = Some("ab".repeat(16));
        assert_eq!(vendor.fits(&card, &ip), Ok(()));
        card.attributes.insert(TIMESTAMP.into(), "1561465320".into());
        ip.details.insert(header::ROM_TIMESTAMP.into(), "1561656294".into());
        assert!(vendor.fits(&card, &ip).is_err());
        card.attributes.insert(INTERFACES.into(), "aa bb".into());
        ip.details.insert(header::INTERFACE_UUID.into(), "bb".into());
        assert_eq!(vendor.fits(&card, &ip), Ok(()));
        ip.details.insert(header::INTERFACE_UUID.into(), "cc".into());
        assert!(vendor.fits(&card, &ip).is_err());
        assert!(!same_card(Some("xilinx_u50_gen3x16"), Some("xilinx_u50lv_gen3x4")));
    }

    #[test]
    fn a_u30_is_never_reset_because_its_twin_may_be_leased() {
        let host = Host::new();
        let card = device(Some("xilinx_u30_gen3x4_base_2"));
        let error = host.vendor(build, "").unwrap().reset(&host.call(), &card).unwrap_err();
        assert!(error.to_string().contains("its other FPGA"), "{error}");
    }

    #[test]
    fn fuzz_xrt_sysfs() {
        let files = [
            ("/sys/bus/pci/drivers/xocl/0000:3b:00.1", ""),
            ("/sys/bus/pci/devices/0000:3b:00.1/rom.u/VBNV", "xilinx_u250_gen3x16\n"),
            (
                "/sys/bus/pci/devices/0000:3b:00.1/interface_uuids",
                "69528db6eb31577a8c3668f9faa081f6\n",
            ),
            ("/sys/bus/pci/devices/0000:3b:00.1/ready", "0x1\n"),
            (
                "/sys/bus/pci/devices/0000:3b:00.1/kdsstat",
                "outstanding execs: 1\nclient pid:\n 42\n",
            ),
            ("/sys/bus/pci/devices/0000:3b:00.1/memstat_raw", "4096 1 0\n-\n"),
        ];
        devlease_fuzz::files(files, |root| {
            let xrt = Xrt { root: Sysroot::new(root), config: Config { xrt_smi: None } };
            let call = Call::new("fpga".parse().unwrap(), root.into(), Default::default());
            let devices = xrt.discover(&call).unwrap().devices;
            same_card(devices[0].board.as_deref(), Some("xilinx_u250"))
                & xrt.usage(&call, &devices).unwrap()[0].pids.is_some()
        });
    }
}
