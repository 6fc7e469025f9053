//! What is leased with a board: its probe's serial ports, and the nodes that the config gives it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use allocator_lib::host::Sysroot;
use allocator_lib::{Device, NodeNumber};
use devlease_settings::Absolute;
use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::udev::{self, Rule};

/// The name of the probe's own node.
pub(super) const PROBE: &str = "probe";

#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Companion>")]
pub(super) struct Companions(BTreeMap<String, Companion>);

#[derive(Clone)]
enum Companion {
    Node(Absolute),
    Matching(Rule),
}

impl Companions {
    /// Gives `device` these, and its probe's `own` nodes that are not among them.
    pub(super) fn add_to(&self, device: &mut Device, root: &Sysroot, own: Vec<(String, PathBuf)>) {
        let listed = self.0.iter().flat_map(|(name, it)| it.nodes(name, device, root));
        let listed: Vec<_> = listed.collect();
        let numbers = Vec::from_iter(listed.iter().filter_map(|(_, it)| NodeNumber::of(it).ok()));
        let is_listed = |node: &PathBuf| NodeNumber::of(node).is_ok_and(|it| numbers.contains(&it));
        let own = own.into_iter().filter(|(_, node)| !is_listed(node)).map(|(name, node)| {
            (if self.0.contains_key(&name) { format!("{PROBE}-{name}") } else { name }, node)
        });
        for (name, node) in own.chain(listed) {
            device.nodes.push(node.clone());
            device.names.insert(name, node);
        }
    }
}

impl Companion {
    /// Its nodes, as `name`, `name.1` and so on. Without them, `board` is out of service.
    fn nodes(&self, name: &str, board: &mut Device, root: &Sysroot) -> Vec<(String, PathBuf)> {
        let rule = match self {
            Self::Node(node) => return vec![(name.to_owned(), root.path(&node.0))],
            Self::Matching(rule) => rule,
        };
        let name_at = |at| if at == 0 { name.to_owned() } else { format!("{name}.{at}") };
        match &udev::find(root, rule)[..] {
            [found] => return (0..).map(name_at).zip(found.nodes.iter().cloned()).collect(),
            _ if !board.healthy => {}
            [] => board.set_unplugged(format!("its {name} is not plugged in: nothing has {rule}")),
            _ => board.set_unhealthy(format!(
                "several devices could be its {name}. Add ID_SERIAL_SHORT or ID_PATH to {rule}"
            )),
        }
        Vec::new()
    }
}

impl TryFrom<BTreeMap<String, Companion>> for Companions {
    type Error = String;

    fn try_from(table: BTreeMap<String, Companion>) -> Result<Self, String> {
        let mut all = BTreeMap::new();
        for (written, companion) in table {
            let name = written.trim().to_ascii_lowercase();
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
            if name.is_empty() || !name.chars().all(is_plain) {
                return Err(format!("{written:?} is no name: use letters, digits, - and _"));
            } else if name == PROBE {
                return Err(format!("{written:?} is the name of the board's own JTAG probe"));
            } else if all.insert(name, companion).is_some() {
                return Err(format!("there are two companions called {written:?}"));
            }
        }
        Ok(Self(all))
    }
}

/// Not an untagged enum, which would hide what is wrong with a path or a table.
impl<'de> Deserialize<'de> for Companion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PathOrTable)
    }
}

struct PathOrTable;

impl<'de> Visitor<'de> for PathOrTable {
    type Value = Companion;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a node's path in quotes, or a table of udev's properties")
    }

    fn visit_str<E: de::Error>(self, path: &str) -> Result<Companion, E> {
        Absolute::deserialize(StrDeserializer::new(path.trim())).map(Companion::Node)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Companion, A::Error> {
        Rule::deserialize(MapAccessDeserializer::new(table)).map(Companion::Matching)
    }
}
