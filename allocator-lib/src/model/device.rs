//! Devices, and the links between them, as a vendor discovers them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};

use super::ip::LoadedIp;
use super::names::DeviceId;

/// The most devices that a pool may have.
pub const MAX_DEVICES: usize = 4096;

/// Something that can be leased.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Device {
    /// An identity that survives reboots and renumbering.
    pub id: DeviceId,
    /// The host's nodes that belong to this device alone. A licence has none.
    #[serde(default)]
    pub nodes: Vec<PathBuf>,
    /// Names for some of those nodes, such as `uart`, which outlast an unplugging.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub names: BTreeMap<String, PathBuf>,
    /// A text that changes whenever it is plugged in, if it is known by its hardware and not by a path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection: Option<String>,
    /// Whether it is unhealthy only for being unplugged, so that a request can wait for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unplugged: bool,
    /// Whether it serves the host too, so that the fence leaves its nodes open.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_public: bool,
    /// Only a healthy device is leased.
    #[serde(default)]
    pub healthy: bool,
    /// The vendor's word on its state, above all why it is unhealthy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
    /// Its PCI address, such as `0000:3b:00.0`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bus_id: Option<String>,
    /// The way down to it, from the root complex (`pci0000:3a`) to its own address. Discovery
    /// fills this in from `bus_id`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pci_path: Vec<String>,
    /// The NUMA node that it is attached to. Discovery fills this in from `bus_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<u32>,
    /// The NUMA nodes that are its own memory. A binding includes them, and counts nothing there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub memory_nodes: Vec<u32>,
    /// What `model=` is matched against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Its memory, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// Other names that `id=` accepts, such as an index.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// The card that it is a part of. A cordon on that covers it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
    /// What size of part it is, such as `3g.40gb`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// The slices of its parent that it takes, a bit for each, if it is made on demand. It then has
    /// nodes only while it exists, and excludes every device that has one of the same slices.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub slices: u64,
    /// Whether its vendor can hold a sharer to the memory that it has asked for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub can_limit: bool,
    /// The board, shell or part that an IP must be built for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub board: Option<String>,
    /// What the hardware says is loaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ip: Option<LoadedIp>,
    /// Whatever else its vendor wants to know again in later calls.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
}

impl Device {
    /// A healthy device of which nothing else is known.
    pub fn new(id: DeviceId) -> Self {
        Self {
            id,
            nodes: Vec::new(),
            names: BTreeMap::new(),
            connection: None,
            unplugged: false,
            is_public: false,
            healthy: true,
            status: None,
            bus_id: None,
            pci_path: Vec::new(),
            numa_node: None,
            memory_nodes: Vec::new(),
            model: None,
            memory: None,
            aliases: Vec::new(),
            parent: None,
            profile: None,
            slices: 0,
            can_limit: false,
            board: None,
            ip: None,
            attributes: BTreeMap::new(),
        }
    }

    /// The id of the card that it is a part of.
    pub fn parent_id(&self) -> Option<&DeviceId> {
        self.parent.as_ref().map(|parent| &parent.id)
    }

    /// Whether its vendor makes it for a lease, and destroys it afterwards.
    pub fn is_on_demand(&self) -> bool {
        self.slices != 0
    }

    /// Whether it is there now, as all are but those that are yet to be made.
    pub(crate) fn exists(&self) -> bool {
        !self.is_on_demand() || !self.nodes.is_empty()
    }

    /// Whether both are made on demand, and take a slice in common.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.slices & other.slices != 0 && self.parent_id() == other.parent_id()
    }

    /// The card that it is a part of, as far as it tells of that.
    pub(crate) fn card(&self) -> Self {
        let Some(Parent { id, aliases, model }) = self.parent.clone() else { return self.clone() };
        let (bus_id, pci_path) = (self.bus_id.clone(), self.pci_path.clone());
        Self { aliases, model, bus_id, pci_path, numa_node: self.numa_node, ..Self::new(id) }
    }

    /// Takes the device out of service, and says why.
    pub fn set_unhealthy(&mut self, why: impl Into<String>) {
        self.healthy = false;
        self.status = Some(why.into());
    }

    /// Takes it out of service until it is plugged in again.
    pub fn set_unplugged(&mut self, why: impl Into<String>) {
        self.set_unhealthy(why);
        self.unplugged = true;
    }
}

fn is_zero(slices: &u64) -> bool {
    *slices == 0
}

/// Whether two sets of nodes are those of one device. Parts of a card have a node in common, but
/// each also has one of its own.
pub(crate) fn are_one_device<T: PartialEq>(ours: &[T], theirs: &[T]) -> bool {
    let is_within =
        |part: &[T], whole: &[T]| !part.is_empty() && part.iter().all(|node| whole.contains(node));
    is_within(ours, theirs) || is_within(theirs, ours)
}

/// What a vendor's `inspect` found on one device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition {
    /// The device.
    pub id: DeviceId,
    /// Why it is unfit for work, if it is.
    pub fault: Option<String>,
    /// The processes that work on it, by the host's PIDs, and 0 for one that has none there. With
    /// `None` the vendor can't say, and any process counts that has a node of its own open.
    pub pids: Option<Vec<u32>>,
}

/// A card that is divided into devices, and so is not leased itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parent {
    /// The id that it has as a device, while it is undivided.
    pub id: DeviceId,
    /// Its other names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    /// Its model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
}

impl Parent {
    /// The card with these names.
    pub fn new(id: DeviceId, aliases: Vec<String>) -> Self {
        Self { id, aliases, model: None }
    }

    /// Whether a user means it by `name`.
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        let mut names = self.aliases.iter().map(String::as_str).chain([self.id.as_str()]);
        names.any(|known| known.eq_ignore_ascii_case(name))
    }
}

/// Everything that one discovery found.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inventory {
    /// The devices, in the order in which they are handed out when nothing else decides.
    pub devices: Vec<Device>,
    /// The links that the vendor knows. Others are derived from the PCI tree.
    #[serde(default)]
    pub links: Vec<Link>,
    /// The vendor's own findings, such as its driver's files. They are cached with the rest, and
    /// come back in each call.
    #[serde(default)]
    pub facts: serde_json::Value,
    /// Whether something was left out for now, such as the links, so that discovery is soon renewed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incomplete: bool,
}

impl Inventory {
    /// Refuses too many devices, a repeated id, a relative node and a link to no device.
    pub fn validate(&self) -> anyhow::Result<()> {
        let count = self.devices.len();
        ensure!(count <= MAX_DEVICES, "it has {count} devices, and the limit is {MAX_DEVICES}");
        let mut ids = BTreeSet::new();
        for device in &self.devices {
            ensure!(ids.insert(&device.id), "two devices have the id \"{}\"", device.id);
            if let Some(node) = device.nodes.iter().find(|node| !node.is_absolute()) {
                bail!("the node {node:?} of device \"{}\" is not an absolute path", device.id);
            }
        }
        let ends = self.links.iter().flat_map(|link| [&link.a, &link.b]);
        match ends.into_iter().find(|id| !ids.contains(id)) {
            Some(id) => bail!("a link names \"{id}\", which is not one of its devices"),
            None => Ok(()),
        }
    }

    /// Whether nothing in it is likely to mend itself.
    pub(crate) fn is_all_well(&self) -> bool {
        !self.incomplete && self.devices.iter().all(|device| device.healthy)
    }

    /// These devices, with no links or facts.
    pub fn new(devices: Vec<Device>) -> Self {
        Self { devices, ..Self::default() }
    }

    /// The position of the device that a user means by `name`: an id, else an id in another
    /// letter case, else an alias.
    pub fn position(&self, name: &str) -> Option<usize> {
        let find = |test: &dyn Fn(&Device) -> bool| self.devices.iter().position(test);
        find(&|d| d.id.as_str() == name)
            .or_else(|| find(&|d| d.id.as_str().eq_ignore_ascii_case(name)))
            .or_else(|| find(&|d| d.aliases.iter().any(|a| a.eq_ignore_ascii_case(name))))
    }

    /// The divided card that a user means by `name`.
    pub fn parent(&self, name: &str) -> Option<&Parent> {
        self.devices.iter().filter_map(|it| it.parent.as_ref()).find(|it| it.answers_to(name))
    }

    /// The devices that are there now. A card that has none of them stands for those that it can make.
    pub(crate) fn existing(self: Arc<Self>) -> Arc<Self> {
        if self.devices.iter().all(Device::exists) {
            return self;
        }
        let mut devices = Vec::new();
        for parts in self.devices.chunk_by(|a, b| a.parent_id() == b.parent_id()) {
            devices.extend(parts.iter().filter(|it| it.exists()).cloned());
            devices.extend((!parts.iter().any(Device::exists)).then(|| parts[0].card()));
        }
        Arc::new(Self { devices, ..Self::clone(&self) })
    }

    /// The device with exactly this id.
    pub fn device(&self, id: &DeviceId) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == *id)
    }
}

/// How two devices of a pool are connected. It holds in both directions.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// One end.
    pub a: DeviceId,
    /// The other end.
    pub b: DeviceId,
    /// What lies between.
    pub kind: LinkKind,
}

impl Link {
    /// A link of this kind between two devices.
    pub fn new(a: DeviceId, b: DeviceId, kind: LinkKind) -> Self {
        Self { a, b, kind }
    }
}

/// A kind of link, named as in `nvidia-smi topo -m`. The best comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum LinkKind {
    /// This many bonded NVLinks.
    Nv(u8),
    /// AMD's Infinity Fabric.
    Xgmi,
    /// One PCIe switch.
    Pix,
    /// Several PCIe switches.
    Pxb,
    /// A PCIe host bridge.
    Phb,
    /// Two host bridges of one NUMA node.
    Node,
    /// The interconnect between NUMA nodes.
    Sys,
}

impl FromStr for LinkKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.trim().to_ascii_uppercase().as_str() {
            "XGMI" => Self::Xgmi,
            "PIX" => Self::Pix,
            "PXB" => Self::Pxb,
            "PHB" => Self::Phb,
            "NODE" => Self::Node,
            // Older drivers say SOC.
            "SYS" | "SOC" => Self::Sys,
            other => match other.strip_prefix("NV").and_then(|n| n.parse().ok()) {
                Some(links @ 1..) => Self::Nv(links),
                _ => {
                    return Err(format!(
                        "{text:?} is not a link kind: use NV<n>, XGMI, PIX, PXB, PHB, NODE or SYS"
                    ));
                }
            },
        })
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nv(links) => return f.pad(&format!("NV{links}")),
            Self::Xgmi => "XGMI",
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Node => "NODE",
            Self::Sys => "SYS",
        })
    }
}

impl TryFrom<String> for LinkKind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<LinkKind> for String {
    fn from(kind: LinkKind) -> Self {
        kind.to_string()
    }
}
