//! The types of a CDI spec, to read and to write.
//!
//! <https://github.com/cncf-tags/container-device-interface/blob/main/SPEC.md>. Where that text and
//! the project's Go types differ, these follow the types, since engines do.

use std::collections::BTreeMap;
use std::path::PathBuf;

use allocator_lib::Hook;
use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};

/// One spec file: some devices of one kind.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Spec {
    /// The version of CDI that it is written in.
    pub cdi_version: String,
    /// Its vendor and class, such as `nvidia.com/gpu`.
    pub kind: String,
    /// Notes for the spec's readers. They never reach a container.
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    /// The devices.
    #[serde(deserialize_with = "nullable")]
    pub devices: Vec<Device>,
    /// What a container with any of them gets.
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub container_edits: ContainerEdits,
}

/// A device of a [`Spec`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Device {
    /// What follows `=` in its full name.
    pub name: String,
    /// Notes for the spec's readers.
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub annotations: BTreeMap<String, String>,
    /// What a container with it gets.
    pub container_edits: ContainerEdits,
}

/// Changes to a container.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct ContainerEdits {
    /// Variables, as `NAME=value`.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    /// Nodes.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub device_nodes: Vec<DeviceNode>,
    /// Network interfaces to move into the container.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub net_devices: Vec<NetDevice>,
    /// Programs for the runtime to run.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub hooks: Vec<Hook>,
    /// Mounts.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub mounts: Vec<Mount>,
    /// A class of cache and memory bandwidth.
    #[serde(skip_serializing_if = "is_default")]
    pub intel_rdt: Option<IntelRdt>,
    /// Supplementary groups.
    #[serde(alias = "additionalGIDs")]
    #[serde(deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub additional_gids: Vec<u32>,
}

/// A node in [`ContainerEdits`]. What it leaves out is read from the host's node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceNode {
    /// Its path in the container.
    pub path: PathBuf,
    /// Its path on the host, if that differs.
    #[serde(skip_serializing_if = "is_default")]
    pub host_path: Option<PathBuf>,
    /// `b`, `c`, `u` or `p`, as for mknod(1).
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub kind: Option<String>,
    /// The driver's number.
    #[serde(skip_serializing_if = "is_default")]
    pub major: Option<u32>,
    /// The device's number there.
    #[serde(skip_serializing_if = "is_default")]
    pub minor: Option<u32>,
    /// Its permission bits.
    #[serde(skip_serializing_if = "is_default")]
    pub file_mode: Option<u32>,
    /// Some of `r`, `w` and `m`, or `none`.
    #[serde(skip_serializing_if = "is_default")]
    pub permissions: Option<String>,
    /// Its owner.
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Option<u32>,
    /// Its group.
    #[serde(skip_serializing_if = "is_default")]
    pub gid: Option<u32>,
}

/// A mount in [`ContainerEdits`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// Its source.
    pub host_path: PathBuf,
    /// Where it appears.
    pub container_path: PathBuf,
    /// Its options, which engines pass on as they are. A bind mount needs `bind` or `rbind`.
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "is_default")]
    pub options: Vec<String>,
    /// Its file system.
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub kind: Option<String>,
}

/// A network interface in [`ContainerEdits`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct NetDevice {
    /// Its name on the host.
    pub host_interface_name: String,
    /// Its name in the container.
    pub name: String,
}

/// The resctrl settings in [`ContainerEdits`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct IntelRdt {
    /// The class of service.
    #[serde(rename = "closID", skip_serializing_if = "is_default")]
    pub clos_id: Option<String>,
    /// Its share of the L3 cache.
    #[serde(skip_serializing_if = "is_default")]
    pub l3_cache_schema: Option<String>,
    /// Its share of memory bandwidth.
    #[serde(skip_serializing_if = "is_default")]
    pub mem_bw_schema: Option<String>,
    /// Lines for the class's `schemata` file, from CDI 1.1.0.
    #[serde(skip_serializing_if = "is_default")]
    pub schemata: Option<Vec<String>>,
    /// Whether it is monitored, from CDI 1.1.0.
    #[serde(skip_serializing_if = "is_default")]
    pub enable_monitoring: Option<bool>,
    /// Whether its cache is monitored, before CDI 1.1.0.
    #[serde(rename = "enableCMT", skip_serializing_if = "is_default")]
    pub enable_cmt: Option<bool>,
    /// Whether its bandwidth is monitored, before CDI 1.1.0.
    #[serde(rename = "enableMBM", skip_serializing_if = "is_default")]
    pub enable_mbm: Option<bool>,
}

impl Spec {
    /// The link to a Kubernetes claim's spec, in its lease's folder.
    pub const LINK: &str = "cdi.json";

    /// A checked spec, in the oldest version of CDI that can express it, so that the most engines
    /// load it.
    pub fn new(kind: &str, devices: Vec<Device>, container_edits: ContainerEdits) -> Result<Self> {
        let mut spec = Self { kind: kind.to_owned(), devices, container_edits, ..Self::default() };
        spec.cdi_version = spec.oldest_version().0.to_owned();
        spec.validate()?;
        Ok(spec)
    }

    /// Reads and checks a spec in JSON or YAML.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        ensure!(!text.trim().is_empty(), "it is empty");
        // JSON is YAML too, and engines read both with a YAML parser.
        let spec: Self = serde_yaml_ng::from_str(text)?;
        spec.validate()?;
        Ok(spec)
    }
}

impl Device {
    /// A device without annotations.
    pub fn new(name: impl Into<String>, container_edits: ContainerEdits) -> Self {
        Self { name: name.into(), annotations: BTreeMap::new(), container_edits }
    }
}

impl From<&allocator_lib::Node> for DeviceNode {
    fn from(node: &allocator_lib::Node) -> Self {
        Self {
            path: node.container.clone(),
            host_path: (node.host != node.container).then(|| node.host.clone()),
            kind: Some(if node.number.block { "b" } else { "c" }.to_owned()),
            major: Some(node.number.major),
            minor: Some(node.number.minor),
            file_mode: Some(node.mode),
            permissions: Some(node.permissions.to_string()),
            uid: Some(node.uid),
            gid: Some(node.gid),
        }
    }
}

impl From<&allocator_lib::Mount> for Mount {
    fn from(mount: &allocator_lib::Mount) -> Self {
        let bind = mount.file_system.is_none().then_some("rbind");
        let access = if mount.read_only { "ro" } else { "rw" };
        let ours = bind.into_iter().chain([access]).map(str::to_owned);
        Self {
            host_path: mount.host.clone(),
            container_path: mount.container.clone(),
            options: ours.chain(mount.options.iter().cloned()).collect(),
            kind: mount.file_system.clone(),
        }
    }
}

/// Go writes an empty list as `null`.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
