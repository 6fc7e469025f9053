//! The table that describes a kind of device.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::template::Template;
use crate::udev::Patterns;

/// Files of a device, and the patterns for what they say.
pub(super) type Conditions = BTreeMap<String, Patterns>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Keys {
    /// Required: the folder in /sys/class. The nodes there that share a parent are one device.
    pub(super) class: Option<String>,
    /// Files and patterns, all of which a device must match.
    pub(super) only: Option<Conditions>,
    /// Files and patterns, none of which it may match.
    pub(super) except: Option<Conditions>,
    /// Files and patterns that a healthy device matches, if it has those files.
    pub(super) healthy: Option<Conditions>,
    /// `true`, or files and patterns of which one must match, for devices that stay open to the whole
    /// host while they are leased. Default: `false`.
    pub(super) public: Option<Which>,
    /// Whether `named_devices` and `privileged` apply to it. If not, it leaves to other pools the
    /// devices that they have too. Default: `true`.
    pub(super) guard: Option<bool>,
    /// Patterns for folders, below a device's, that stand for more of its nodes.
    pub(super) nodes: Option<Vec<String>>,
    /// Templates for nodes that a holder gets if they exist, and that nobody holds.
    pub(super) control_nodes: Option<Vec<Template>>,
    /// Templates for other names.
    pub(super) aliases: Option<Vec<Template>>,
    /// Templates for its model. The first counts whose files exist.
    pub(super) model: Option<Vec<Template>>,
    /// Patterns for files that count bytes. Those of the first that has any are added up.
    pub(super) memory: Option<Vec<String>>,
    /// Patterns for folders, each of which takes one `{index}`. The first counts that has any.
    pub(super) tiles: Option<Vec<String>>,
    /// Templates for every holder's variables.
    pub(super) env: Option<BTreeMap<String, Template>>,
    /// Templates for more variables under `devlease run`.
    pub(super) host_env: Option<BTreeMap<String, Template>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "write true, false or a table of files and patterns")]
pub(super) enum Which {
    All(bool),
    Matching(Conditions),
}

impl Keys {
    /// These keys, and those of `table` in place of any that are unset.
    pub(super) fn or(self, table: Self) -> Self {
        Self {
            class: self.class.or(table.class),
            only: self.only.or(table.only),
            except: self.except.or(table.except),
            healthy: self.healthy.or(table.healthy),
            public: self.public.or(table.public),
            guard: self.guard.or(table.guard),
            nodes: self.nodes.or(table.nodes),
            control_nodes: self.control_nodes.or(table.control_nodes),
            aliases: self.aliases.or(table.aliases),
            model: self.model.or(table.model),
            memory: self.memory.or(table.memory),
            tiles: self.tiles.or(table.tiles),
            env: self.env.or(table.env),
            host_env: self.host_env.or(table.host_env),
        }
    }
}
