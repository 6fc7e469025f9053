//! The devices that a table describes, and what their files in sysfs say.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};

use allocator_lib::host::Sysroot;
use glob::Pattern;

use super::table::{Conditions, Keys, Which};
use crate::sysroot::{entries, read_attribute};
use crate::udev::{self, Folder, Patterns};

/// One device.
pub(super) struct Found {
    root: Sysroot,
    /// That of its hardware.
    pub(super) folder: Folder,
    /// Its members of the class, each with its node.
    members: Vec<(Folder, PathBuf)>,
}

/// Those of a table, in the order of their addresses.
pub(super) fn all(root: &Sysroot, keys: &Keys) -> Vec<Found> {
    let mut by_address = BTreeMap::<_, Found>::new();
    for part in parts(root, keys) {
        // The domains of Intel's VMD have a digit more.
        match by_address.entry((part.folder.name().len(), part.folder.name())) {
            Entry::Occupied(mut whole) => whole.get_mut().members.extend(part.members),
            Entry::Vacant(place) => _ = place.insert(part),
        }
    }
    by_address.into_values().filter(|found| found.is_wanted(keys)).collect()
}

/// Whether a table has any. It looks no further than the first.
pub(super) fn any(root: &Sysroot, keys: &Keys) -> bool {
    parts(root, keys).any(|part| part.is_wanted(keys))
}

/// A device for each member of the class that has a node.
fn parts(root: &Sysroot, keys: &Keys) -> impl Iterator<Item = Found> {
    let class = root.path("/sys/class").join(keys.class.as_deref().unwrap_or_default());
    entries(class, "").into_iter().map(Folder).filter_map(|member| {
        let node = node_of(root, &member)?;
        let folder =
            Folder::behind(&member.0.join("device")).or_else(|| Folder::behind(&member.0))?;
        Some(Found { root: root.clone(), folder, members: vec![(member, node)] })
    })
}

fn node_of(root: &Sysroot, folder: &Folder) -> Option<PathBuf> {
    Some(root.path("/dev").join(folder.uevent().get("DEVNAME")?))
}

impl Found {
    /// Its members' nodes, and those of the folders that `more` matches.
    pub(super) fn nodes(&self, more: &[String]) -> Vec<PathBuf> {
        let more = more.iter().flat_map(|pattern| self.files(pattern));
        let more = more.filter_map(|folder| node_of(&self.root, &Folder(folder)));
        self.members.iter().map(|(_, node)| node.clone()).chain(more).collect()
    }

    /// What `name` stands for. A link or a folder says its name, and an empty file nothing.
    pub(super) fn values(&self, name: &str) -> Vec<String> {
        let node = self.root.host_path(&self.members[0].1).to_string_lossy().into_owned();
        let says = |file: PathBuf| match file.read_link() {
            Ok(target) => Some(Folder(target).name()),
            Err(_) if file.is_dir() => Some(Folder(file).name()),
            Err(_) => read_attribute(file).ok().filter(|text| !text.is_empty()),
        };
        match name {
            "address" => vec![self.folder.name()],
            "number" => vec![node.rsplit(|c: char| !c.is_ascii_digit()).take(1).collect()],
            "node" => vec![node],
            _ if name.starts_with("ID_") => {
                Vec::from_iter(udev::recorded(&self.root, &self.folder, name))
            }
            _ => self.files(name).into_iter().filter_map(says).collect(),
        }
    }

    /// What `pattern` matches in the hardware's folder, or else in that of the first member with any.
    pub(super) fn files(&self, pattern: &str) -> Vec<PathBuf> {
        let within = |folder: &Path| {
            let whole = format!("{}/{pattern}", Pattern::escape(&folder.to_string_lossy()));
            Vec::from_iter(glob::glob(&whole).into_iter().flatten().flatten())
        };
        let folders = [&self.folder].into_iter().chain(self.members.iter().map(|it| &it.0));
        folders.map(|folder| within(&folder.0)).find(|files| !files.is_empty()).unwrap_or_default()
    }

    pub(super) fn is_among(&self, which: Option<&Which>) -> bool {
        which.is_some_and(|which| match which {
            Which::All(all) => *all,
            Which::Matching(conditions) => self.matches_any(conditions),
        })
    }

    /// The first of `conditions` that it has the files for and doesn't meet.
    pub(super) fn fault(&self, conditions: &Conditions) -> Option<String> {
        conditions.iter().find_map(|(name, patterns)| {
            let values = self.values(name);
            let is_well = values.is_empty() || values.iter().any(|it| patterns.matches(it));
            (!is_well).then(|| format!("its {name} is {:?}, and not {patterns}", values.join(", ")))
        })
    }

    fn is_wanted(&self, keys: &Keys) -> bool {
        keys.only.iter().flatten().all(|(name, patterns)| self.matches(name, patterns))
            && !keys.except.as_ref().is_some_and(|except| self.matches_any(except))
    }

    fn matches(&self, name: &str, patterns: &Patterns) -> bool {
        self.values(name).iter().any(|value| patterns.matches(value))
    }

    fn matches_any(&self, conditions: &Conditions) -> bool {
        conditions.iter().any(|(name, patterns)| self.matches(name, patterns))
    }
}
