//! The names under which a holder finds the nodes of hardware that can be plugged in again.

use std::path::{Path, PathBuf};

use allocator_lib::host::Sysroot;
use allocator_lib::{Device, NodeEdit, NodeNumber, PoolName};

use super::{Folder, properties};

/// In a container, each node is first at a name that lasts, such as /dev/devlease/cam/A1B2/video0 for
/// the host's video4, and then at the host's own name and links. On the host, it is at its link by id.
pub(crate) fn edits(
    root: &Sysroot,
    pool: &PoolName,
    device: &Device,
    on_host: bool,
) -> Vec<NodeEdit> {
    let folder =
        Path::new("/dev/devlease").join(step(pool.as_str())).join(step(device.id.as_str()));
    let mut edits = Vec::new();
    for (position, node) in device.nodes.iter().enumerate() {
        let (own, mut links) = (root.host_path(node), links_to(root, node));
        let names = if on_host {
            links.retain(|link| link.parent().is_some_and(|it| it.ends_with("by-id")));
            vec![links.into_iter().next().unwrap_or(own)]
        } else {
            let before = device.nodes[..position].iter().filter(|it| kind(it) == kind(node));
            [vec![folder.join(format!("{}{}", kind(node), before.count())), own], links].concat()
        };
        edits.extend(names.into_iter().map(|name| {
            let mut edit = NodeEdit::new(node);
            edit.container = Some(name);
            edit
        }));
    }
    edits
}

/// A name as one step of a path.
fn step(name: &str) -> String {
    let escaped = name.replace('%', "%25").replace('/', "%2F");
    if escaped.starts_with('.') { escaped.replace('.', "%2E") } else { escaped }
}

/// A node's name up to its number. Those in /dev/bus/usb have only a number.
fn kind(node: &Path) -> &str {
    let name = node.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    match name.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default() {
        "" => "usb",
        // The letters of a disk are its number.
        disk if disk.starts_with("sd") => "sd",
        kind => kind,
    }
}

/// Twins with one serial number claim the same links, which then lead to only one of them.
fn links_to(root: &Sysroot, node: &Path) -> Vec<PathBuf> {
    let Ok(number) = NodeNumber::of(node) else { return Vec::new() };
    let kind = if number.block { "block" } else { "char" };
    let link = root.path(format!("/sys/dev/{kind}/{}:{}", number.major, number.minor));
    let found = Folder::behind(&link).and_then(|folder| properties::read(root, &folder));
    let links = found.iter().flat_map(properties::links);
    links.filter(|link| NodeNumber::of(&root.path(link)).is_ok_and(|it| it == number)).collect()
}
