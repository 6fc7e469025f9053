//! The keys of a `jtag` pool, and what they say of each board.

use std::collections::BTreeSet;

use allocator_lib::{DeviceId, PowerCycle};
use anyhow::{Result, ensure};
use devlease_settings::{Absolute, Program, Settings};
use serde::Deserialize;

use super::companions::Companions;
use super::usb::{self, Probe};

/// The FT2232, which most boards have.
const DEFAULT_USB_ID: &str = "0403:6010";

/// There is no key for openFPGALoader's `--board`: with some boards it writes flash whatever else
/// it is told, while a cable alone always means JTAG.
#[derive(Deserialize)]
struct Keys {
    /// The tool.
    openfpgaloader: Option<Program>,
    /// A name from `openFPGALoader --list-cables`. Required, unless each of `boards` has one.
    cable: Option<String>,
    /// The probes' USB id. Default: `"0403:6010"`, and any for those that are listed.
    usb_id: Option<String>,
    /// Only these serial numbers or USB ports, and `boards`.
    probes: Option<Vec<String>>,
    /// Only these boards, and `probes`. What one leaves out is as for the pool.
    boards: Option<Vec<Board>>,
    /// The loader's `--pins`.
    pins: Option<String>,
    /// Its `--freq`, in hertz.
    frequency: Option<u32>,
    /// Which chip to load, of several.
    chain_index: Option<usize>,
    /// The part, such as `"xc7a35t"`. Chips and bitstreams are checked against it.
    board: Option<String>,
    /// The design that a reset loads.
    blank: Option<Absolute>,
    /// Give holders the probe itself, with which they can also write flash. Default: `false`.
    #[serde(default)]
    debug: bool,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct Board {
    /// Required: its probe's serial number, or its USB port, such as `"1-1.4"`.
    pub(super) serial: String,
    /// Its name. Default: its `serial`.
    id: Option<DeviceId>,
    /// What kind of board it is, such as `"Arty A7"`. Default: what its probe says.
    pub(super) model: Option<String>,
    /// Its part.
    pub(super) board: Option<String>,
    /// Its chip's IDCODE, such as `0x020f30dd`, which is then checked in place of the part.
    pub(super) idcode: Option<u32>,
    /// Its cable.
    cable: Option<String>,
    /// Its `--pins`.
    pins: Option<String>,
    /// Its `--freq`.
    frequency: Option<u32>,
    /// Which of its chips to load.
    pub(super) chain_index: Option<usize>,
    /// The design that its reset loads.
    pub(super) blank: Option<Absolute>,
    /// What is leased with it: a table of names, each with a node or a table of udev's properties.
    #[serde(default)]
    pub(super) companions: Companions,
    /// A command that turns it off and on, to reset it and to end a quarantine.
    pub(super) power_cycle: Option<PowerCycle>,
}

pub(super) struct Config {
    pub(super) openfpgaloader: Option<Program>,
    pub(super) debug: bool,
    usb_id: Option<String>,
    /// With none, the pool has every probe of its USB id.
    pub(super) listed: Option<Vec<Board>>,
    /// What the pool says of all its boards.
    pub(super) any: Board,
}

impl Config {
    pub(super) fn read(settings: Settings<'_>) -> Result<Self> {
        let keys: Keys = settings.parse()?;
        let Keys { cable, board, pins, frequency, chain_index, blank, .. } = keys;
        let any = Board { cable, board, pins, frequency, chain_index, blank, ..Board::default() };
        let is_listed = keys.probes.is_some() || keys.boards.is_some();
        let mut probes = Vec::from_iter(keys.probes.iter().flatten().map(|it| usb::plain(it)));
        probes.sort();
        probes.dedup();
        let probes = probes.into_iter().map(|serial| Board { serial, ..Board::default() });
        let boards = keys.boards.into_iter().flatten().chain(probes).map(|it| it.within(&any));
        let listed = is_listed.then(|| boards.collect::<Vec<_>>());
        listed.as_deref().map_or(Ok(()), check_distinct)?;
        let usb_id = keys.usb_id.as_deref().or((!is_listed).then_some(DEFAULT_USB_ID));
        let usb_id = usb_id.map(read_usb_id).transpose()?;
        let config =
            Self { openfpgaloader: keys.openfpgaloader, debug: keys.debug, usb_id, listed, any };
        ensure!(
            config.written().iter().all(|board| !board.cable().is_empty()),
            "it lacks the key cable: give the pool, or each of its boards, a name from \
             `openFPGALoader --list-cables`"
        );
        Ok(config)
    }

    /// The boards that it lists, or else the one that stands for any.
    pub(super) fn written(&self) -> &[Board] {
        self.listed.as_deref().unwrap_or(std::slice::from_ref(&self.any))
    }

    /// Whether `probe` has the pool's USB id, if it has one.
    pub(super) fn admits(&self, probe: &Probe) -> bool {
        self.usb_id.as_ref().is_none_or(|id| *id == probe.usb_id)
    }

    /// The pool's boards: as listed, or else those that are `attached`, by their serial numbers.
    pub(super) fn boards(&self, attached: &[Probe]) -> Vec<Board> {
        self.listed.clone().unwrap_or_else(|| {
            let ours = attached.iter().filter(|probe| self.admits(probe));
            let names: BTreeSet<_> =
                ours.map(|it| it.serial.as_ref().unwrap_or(&it.port)).collect();
            names.into_iter().map(|name| self.unlisted(name)).collect()
        })
    }

    pub(super) fn find_listed(&self, id: &DeviceId) -> Option<&Board> {
        self.listed.iter().flatten().find(|board| board.id() == id.as_str())
    }

    /// The board that is called `id`.
    pub(super) fn board(&self, id: &DeviceId) -> Board {
        self.find_listed(id).cloned().unwrap_or_else(|| self.unlisted(id.as_str()))
    }

    fn unlisted(&self, serial: &str) -> Board {
        Board { serial: usb::plain(serial), ..self.any.clone() }
    }
}

impl Board {
    fn within(self, pool: &Self) -> Self {
        let pool = pool.clone();
        Self {
            serial: usb::plain(&self.serial),
            board: self.board.or(pool.board),
            cable: self.cable.or(pool.cable),
            pins: self.pins.or(pool.pins),
            frequency: self.frequency.or(pool.frequency),
            chain_index: self.chain_index.or(pool.chain_index),
            blank: self.blank.or(pool.blank),
            ..self
        }
    }

    pub(super) fn id(&self) -> &str {
        self.id.as_ref().map_or(&self.serial, |id| id.as_str())
    }

    pub(super) fn cable(&self) -> &str {
        self.cable.as_deref().unwrap_or_default().trim()
    }

    /// The loader's arguments that choose its `probe` and its chip.
    pub(super) fn options(&self, probe: &Probe) -> Vec<String> {
        let options = [
            ("--cable", Some(self.cable().to_owned())),
            ("--busdev-num", Some(probe.address.clone())),
            ("--pins", self.pins.clone()),
            ("--freq", self.frequency.map(|hertz| hertz.to_string())),
            ("--index-chain", self.chain_index.map(|index| index.to_string())),
        ];
        let set = options.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?]));
        set.flatten().collect()
    }
}

fn check_distinct(boards: &[Board]) -> Result<()> {
    for (position, board) in boards.iter().enumerate() {
        ensure!(!board.serial.is_empty(), "a board has an empty serial: give its probe's");
        for earlier in &boards[..position] {
            let (serial, id) = (&board.serial, board.id());
            ensure!(!earlier.serial.eq_ignore_ascii_case(serial), "{serial} is listed twice");
            ensure!(!earlier.id().eq_ignore_ascii_case(id), "two boards have the id {id}");
        }
    }
    Ok(())
}

fn read_usb_id(text: &str) -> Result<String> {
    let id = text.trim().to_ascii_lowercase().replace("0x", "");
    let hex = |half: &str| half.len() == 4 && u16::from_str_radix(half, 16).is_ok();
    let valid = id.split_once(':').is_some_and(|(vendor, product)| hex(vendor) && hex(product));
    ensure!(valid, "usb_id is {id:?}: write it as lsusb does, such as {DEFAULT_USB_ID}");
    Ok(id)
}
