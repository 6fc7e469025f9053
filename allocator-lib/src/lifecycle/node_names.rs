//! The names under which a holder finds its nodes, whatever the kernel calls them after an unplugging.
//!
//! A container has a node at /dev/devlease/POOL/ID/NAME. A process of the host has a link at
//! dev/POOL/ID/NAME in its lease's folder.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::host::files;
use crate::model::{Device, DeviceRef, Edits, Lease, Node, NodeEdit, PoolName};
use crate::store::Store;
use crate::store::lease_file::LASTING_NAMES;

const IN_LEASE_FOLDER: &str = "dev";

/// Adds to a vendor's `edits` the nodes of `devices` that they leave out, and in front of all each
/// node under its lasting name, with a variable that has that path.
pub(super) fn complete(
    edits: &mut Edits,
    store: &Store,
    lease: &Lease,
    pool: &PoolName,
    devices: &[Device],
) {
    let vendors = std::mem::take(&mut edits.devices);
    let firsts: HashMap<_, _> = vendors.iter().rev().map(|it| (it.host.as_path(), it)).collect();
    let edit_of = |node: &Path| firsts.get(node).copied();
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for device in devices {
        for (name, node) in &device.names {
            let folder = match lease.owner.is_on_host() {
                true => store.lease_dir(&lease.id).join(IN_LEASE_FOLDER),
                false => LASTING_NAMES.into(),
            };
            let steps = [pool.as_str(), device.id.as_str(), name].map(step);
            let path = steps.iter().fold(folder, |path, step| path.join(step));
            paths.entry(variable(name)).or_default().push(path.to_string_lossy().into_owned());
            let edit = edit_of(node).cloned().unwrap_or_else(|| NodeEdit::new(node));
            edits.devices.push(NodeEdit { container: Some(path), ..edit });
        }
    }
    let own = devices.iter().flat_map(|device| &device.nodes);
    edits.devices.extend(own.filter(|node| edit_of(node).is_none()).map(NodeEdit::new));
    edits.devices.extend(vendors);
    edits.env.extend(paths.into_iter().map(|(name, paths)| (name, paths.join(","))));
}

/// Makes the links among `nodes`, which are those whose paths lie in the lease's `folder`.
pub(super) fn link(folder: &Path, nodes: &[Node]) -> io::Result<()> {
    for Node { host, container: link, .. } in nodes {
        if !link.starts_with(folder) || link.read_link().is_ok_and(|target| target == *host) {
            continue;
        }
        link.parent().map_or(Ok(()), |parent| files::make_dir(parent, 0o755))?;
        match std::fs::remove_file(link) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => std::os::unix::fs::symlink(host, link)?,
        }
    }
    Ok(())
}

/// The same for the `nodes` that one `device` has now. Its other links could lead to another device.
pub(super) fn relink(folder: &Path, device: &DeviceRef, nodes: &[Node]) -> io::Result<()> {
    let steps = [IN_LEASE_FOLDER, &step(device.pool.as_str()), &step(device.id.as_str())];
    let links = std::fs::read_dir(folder.join(steps.join("/"))).into_iter().flatten().flatten();
    let is_stale = |link: &PathBuf| !nodes.iter().any(|node| node.container == *link);
    links.map(|entry| entry.path()).filter(is_stale).try_for_each(std::fs::remove_file)?;
    link(folder, nodes)
}

/// A name as one step of a path.
fn step(name: &str) -> String {
    let escaped = name.replace('%', "%25").replace('/', "%2F");
    if escaped.starts_with('.') { escaped.replace('.', "%2E") } else { escaped }
}

fn variable(name: &str) -> String {
    let word = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    format!("DEVLEASE_NODE_{}", word.to_ascii_uppercase())
}
