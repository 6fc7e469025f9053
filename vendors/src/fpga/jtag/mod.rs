//! The `jtag` vendor: lab boards on USB, loaded into SRAM with openFPGALoader.

mod chain;
mod companions;
mod config;
mod identity;
mod loader;
mod usb;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Cleared, Device, DeviceId, Edits, Holding, Inventory, Ip, PowerCycle,
    Unavailable, Vendor, files,
};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::chain::{Chip, Reset};
use self::config::{Board, Config};
use self::loader::Loader;
use self::usb::Probe;
use super::{image, sysfs, tools};
use allocator_lib::host::Sysroot;
use allocator_lib::host::tool::Tool;
use devlease_settings::Settings;

pub(super) const NAME: &str = "jtag";

const UNPLUGGED: &str = "it is not plugged in";

/// What is known of a board's latest load.
#[derive(Serialize, Deserialize)]
struct Load {
    /// The board's [`Probe::connection`] at the time.
    address: String,
    /// Whether the chip confirmed the load, and has no processor that could make another.
    lasting: bool,
}

struct Jtag {
    root: Sysroot,
    config: Config,
}

pub(super) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    Ok(Arc::new(Jtag { root: settings.root.clone(), config: Config::read(settings)? }))
}

impl Vendor for Jtag {
    fn kind(&self) -> &str {
        NAME
    }

    /// A load takes the JTAG channel from the serial driver. Other suffixes mean flash. A serial
    /// port can't drive the JTAG pins.
    fn capabilities(&self, _facts: &Value) -> Capabilities {
        let formats = &["bit", "bin", "rbf", "fs"];
        Capabilities {
            clears: true,
            guards_ip: !self.config.debug,
            lends_probe: self.config.debug,
            omits_unplugged: self.config.listed.is_none(),
            ..Capabilities::programming(formats).with_resets(true).with_renumbers(true)
        }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn diagnose(&self, call: &Call) -> Result<()> {
        let cables = Tool::new(self.tool()?).arg("--list-cables").run(call)?;
        for board in self.config.written() {
            let cable = board.cable();
            ensure!(
                cables.lines().any(|line| line.split_whitespace().next() == Some(cable)),
                "openFPGALoader has no cable {cable:?}: see `openFPGALoader --list-cables`"
            );
            image::diagnose_blank(self, board.blank.as_ref())?;
        }
        let devices = self.discover(call)?.devices;
        ensure!(!devices.is_empty(), "no probe is plugged in: check `usb_id` against lsusb");
        Ok(())
    }

    fn discover(&self, _call: &Call) -> Result<Inventory> {
        let attached = usb::all(&self.root);
        let (boards, mut devices) = (self.config.boards(&attached), Vec::new());
        for (position, board) in boards.iter().enumerate() {
            let mut device = Device::new(board.id().parse()?);
            (device.board, device.model) = (board.board.clone(), board.model.clone());
            device.aliases.push(board.serial.clone());
            let own = match self.probe(&attached, board) {
                Ok(Some(probe)) => {
                    if let Some(twin) = boards[..position].iter().find(|it| probe.is(&it.serial)) {
                        bail!("one board is listed twice, as {} and {}", twin.serial, board.serial);
                    }
                    self.describe(&mut device, board, probe)
                }
                Ok(None) => {
                    device.set_unplugged(UNPLUGGED);
                    Vec::new()
                }
                Err(problem) => {
                    device.set_unhealthy(problem.to_string());
                    Vec::new()
                }
            };
            board.companions.add_to(&mut device, &self.root, own);
            device.aliases.dedup();
            device.aliases.retain(|alias| alias != board.id());
            devices.push(device);
        }
        Ok(Inventory::new(devices))
    }

    fn fits(&self, device: &Device, ip: &Ip) -> Result<(), String> {
        image::fits_part(device, ip)
    }

    /// A board can't name its design, but one that was plugged in again has lost it.
    fn holds(&self, call: &Call, device: &Device, _ip: &Ip) -> Result<Option<bool>> {
        Ok(self.latest_load(call, &self.config.board(&device.id))?.is_none().then_some(false))
    }

    fn vouches(&self, call: &Call, device: &Device) -> bool {
        let load = self.latest_load(call, &self.config.board(&device.id));
        matches!(load, Ok(Some(Load { lasting: true, .. })))
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        Ok(sysfs::node_edits(&self.root, holding))
    }

    fn program(&self, call: &Call, device: &Device, ip: &Ip) -> Result<()> {
        let board = self.config.board(&device.id);
        let load = self.with_chip(call, &board, |loader, chip, probe| {
            let lasting = loader.load(chip, ip)? && !chip.has_processor();
            Ok(serde_json::to_vec(&Load { address: probe.connection(), lasting })?)
        })?;
        call.make_dir()
            .and_then(|()| files::replace(&record(call, &board), &load, 0o644, |_| Ok(())))
            .context("cannot note the load in the pool's folder")
    }

    fn power_cycle(&self, device: &DeviceId) -> Option<&PowerCycle> {
        self.config.find_listed(device)?.power_cycle.as_ref()
    }

    fn reset(&self, call: &Call, device: &Device) -> Result<()> {
        let board = self.config.board(&device.id);
        if let Some(power_cycle) = &board.power_cycle {
            forget_load(call, &board)?;
            power_cycle.run(call, &device.id, || self.discover(call))?;
        }
        if board.blank.is_some() {
            return image::load_blank(self, call, device, board.blank.as_ref());
        }
        let done = board.power_cycle.is_some()
            || self.with_chip(call, &board, |loader, chip, _| loader.reset(chip))?;
        ensure!(done, "openFPGALoader can't reset this chip: set `blank` or `power_cycle`");
        Ok(())
    }

    /// A chip that can't be reset loses its data with the load that follows.
    fn clear(&self, call: &Call, device: &Device) -> Result<Cleared> {
        let board = self.config.board(&device.id);
        if board.blank.is_some() || board.power_cycle.is_some() {
            return self.reset(call, device).map(|()| Cleared::Done);
        }
        // An erased Zynq stays empty, so the logic that it booted with is left to it.
        let booted = self.latest_load(call, &board)?.is_none();
        let done = self.with_chip(call, &board, |loader, chip, _| match chip.reset() {
            Reset::Erase if booted && chip.has_processor() => Ok(false),
            _ => loader.reset(chip),
        })?;
        Ok(if done { Cleared::Done } else { Cleared::NeedsLoad(None) })
    }
}

impl Jtag {
    fn tool(&self) -> Result<PathBuf> {
        let search = || tools::find(&self.root, &[], &["openFPGALoader"]);
        tools::choose("openfpgaloader", self.config.openfpgaloader.as_ref(), search)
    }

    /// Tells `device` what its `probe` says. Returns the probe's nodes for a holder, with their names.
    fn describe(
        &self,
        device: &mut Device,
        board: &Board,
        probe: &Probe,
    ) -> Vec<(String, PathBuf)> {
        device.model = device.model.take().or_else(|| probe.product());
        device.connection = Some(probe.connection());
        device.aliases.push(probe.port.clone());
        let mut nodes = probe.terminals(&self.root, board.cable());
        if probe.is_arriving(&self.root, &nodes) {
            device.set_unplugged("it is just being plugged in");
        }
        nodes.extend(self.config.debug.then(|| (companions::PROBE.into(), probe.node(&self.root))));
        nodes
    }

    /// The board's latest load, unless it has been unplugged since.
    fn latest_load(&self, call: &Call, board: &Board) -> Result<Option<Load>> {
        let attached = usb::all(&self.root);
        let address = self.plugged(&attached, board)?.connection();
        let bytes = files::read_optional(&record(call, board))?.unwrap_or_default();
        Ok(serde_json::from_slice(&bytes).ok().filter(|load: &Load| load.address == address))
    }

    /// Detects the board's chip, and does `work` on it.
    fn with_chip<T>(
        &self,
        call: &Call,
        board: &Board,
        work: impl FnOnce(&Loader, &Chip, &Probe) -> Result<T>,
    ) -> Result<T> {
        let attached = usb::all(&self.root);
        let probe = self.plugged(&attached, board)?;
        let loader = Loader::new(call, self.tool()?, board.options(probe))?;
        // A wrong `cable`, or no right to the USB node, fails like a dead board.
        let chain = loader.detect().map_err(Unavailable)?;
        let chip = Chip::choose(&chain, board.chain_index).map_err(Unavailable)?;
        identity::check(board, chip.maker, chip.model, chip.idcode).map_err(Unavailable)?;
        work(&loader, &chip, probe)
    }

    /// That a board has been unplugged says nothing against it.
    fn plugged<'a>(&self, attached: &'a [Probe], board: &Board) -> Result<&'a Probe> {
        Ok(self.probe(attached, board)?.context(UNPLUGGED).map_err(Unavailable)?)
    }

    /// The board's probe, if it is plugged in, provided that a load is sure to reach it and no other.
    fn probe<'a>(&self, attached: &'a [Probe], board: &Board) -> Result<Option<&'a Probe>> {
        let is_its = |probe: &&Probe| self.config.admits(probe) && probe.is(&board.serial);
        let found: Vec<&Probe> = attached.iter().filter(is_its).collect();
        let probe = match found[..] {
            [] => return Ok(None),
            [probe] => probe,
            _ => {
                let ports: Vec<&str> = found.iter().map(|probe| probe.port.as_str()).collect();
                bail!("several boards have this serial number: set probes = {ports:?}")
            }
        };
        ensure!(
            probe.addressable()
                || attached.iter().filter(|p| p.usb_id == probe.usb_id).count() == 1,
            "openFPGALoader can't tell probes of the kind {} apart: plug in only one",
            probe.usb_id
        );
        Ok(Some(probe))
    }
}

/// The file that has the board's latest [`Load`].
fn record(call: &Call, board: &Board) -> PathBuf {
    call.dir.join(format!("{}.load", board.serial))
}

fn forget_load(call: &Call, board: &Board) -> Result<()> {
    match std::fs::remove_file(record(call, board)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context("cannot remove the note of its load from the pool's folder"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fpga::testing::Host;

    /// Each board's id and, if it is unhealthy, the reason.
    fn discover(settings: &str, probes: &[(&str, &str, &str)]) -> Vec<String> {
        let host = Host::new();
        for (port, usb_id, serial) in probes {
            let (vendor, product) = usb_id.split_once(':').unwrap();
            let files = [("idVendor", vendor), ("idProduct", product), ("serial", serial)];
            for (name, value) in files.into_iter().chain([("busnum", "1"), ("devnum", "9")]) {
                host.write(format!("/sys/bus/usb/devices/{port}/{name}"), value);
            }
        }
        let vendor = host.vendor(build, &format!("cable = 'ft2232'\n{settings}")).unwrap();
        let line = |d: Device| format!("{} {}", d.id, d.status.as_deref().unwrap_or("ok"));
        vendor.discover(&host.call()).unwrap().devices.into_iter().map(line).collect()
    }

    #[test]
    fn boards_that_share_a_serial_number_are_leased_only_by_port() {
        let twins = [("1-1", "0403:6010", "Factory Pro"), ("1-2", "0403:6010", "Factory Pro")];
        let advice =
            r#"Factory_Pro several boards have this serial number: set probes = ["1-1", "1-2"]"#;
        assert_eq!(discover("", &twins), [advice]);
        let listed = discover("probes = ['1-1', '1-2', '1-3']", &twins);
        assert_eq!(listed, ["1-1 ok", "1-2 ok", "1-3 it is not plugged in"]);
    }

    #[test]
    fn two_probes_that_the_loader_cannot_tell_apart_are_unhealthy() {
        let blasters = [("1-1", "09fb:6001", "a"), ("1-2", "09fb:6001", "b")];
        assert_eq!(discover("usb_id = '09FB:6001'", &blasters[..1]), ["a ok"]);
        assert!(discover("probes = ['a']", &blasters)[0].contains("can't tell"));
    }
}
