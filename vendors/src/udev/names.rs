//! The names under which a holder finds the nodes of hardware that can be plugged in again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocator_lib::host::Sysroot;
use allocator_lib::{Device, NodeEdit, NodeNumber};

use super::{Folder, properties};

/// A name that lasts for each of a device's `nodes`, such as video0 for the host's video4.
pub(super) fn lasting(nodes: &[PathBuf]) -> BTreeMap<String, PathBuf> {
    let named = nodes.iter().enumerate().map(|(position, node)| {
        let before = nodes[..position].iter().filter(|it| kind(it) == kind(node));
        (format!("{}{}", kind(node), before.count()), node.clone())
    });
    named.collect()
}

/// Each node is also at the host's own name and links.
pub(crate) fn edits(root: &Sysroot, device: &Device) -> Vec<NodeEdit> {
    let mut edits = Vec::new();
    for node in &device.nodes {
        let names = [root.host_path(node)].into_iter().chain(links_to(root, node));
        edits.extend(names.map(|name| {
            let mut edit = NodeEdit::new(node);
            edit.container = Some(name);
            edit
        }));
    }
    edits
}

/// A node's name up to its number. Those in /dev/bus/usb have only a number.
fn kind(node: &Path) -> &str {
    let name = node.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    match name.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default() {
        "" => "usb",
        // The letters of a disk are its number.
        disk if disk.starts_with("sd") || disk.starts_with("vd") => &disk[..2],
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
