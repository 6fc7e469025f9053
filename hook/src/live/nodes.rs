//! Puts a grant's device nodes into the container's root.
//!
//! A node is made in place only in the container's own /dev. Anywhere else it might not work (in a
//! user namespace), or would outlast the lease (in the image, a volume or the host's /dev). There
//! it is made in a file system of its own, and mounted.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use allocator_lib::Node;
use allocator_lib::host::is_host_root;
use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, StatVfsMountFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_change};
use serde_json::Value;

use super::ids::Ids;
use super::mounts::{clone_tree, new_file_system};
use super::root::{Root, place};

pub(super) type Owner = (u32, u32);

pub(super) fn create(
    root: &mut Root,
    ids: &Ids,
    spec: &Value,
    nodes: &[Node],
    groups: &[u32],
) -> Result<()> {
    let failed =
        |node: &Node| format!("cannot make the node {:?} in the container", node.container);
    let can_make = is_host_root();
    let dev = if can_make && !ids.are_mapped() { own_dev(root, spec)? } else { None };
    let mut to_mount = Vec::new();
    for node in nodes {
        let owner = ids.owner_of(node, groups);
        if !put_in_place(root, dev, node, owner).with_context(|| failed(node))? {
            to_mount.push((node, owner));
        }
    }
    if to_mount.is_empty() {
        return Ok(());
    }
    let trees = if can_make {
        copies(root, spec, &to_mount)
    } else {
        to_mount.iter().map(|(node, _)| clone_tree(CWD, &node.host, false)).collect()
    };
    let trees = trees.context("cannot prepare the container's device nodes")?;
    for ((node, _), tree) in to_mount.into_iter().zip(trees) {
        root.attach(tree, &node.container).with_context(|| failed(node))?;
    }
    Ok(())
}

/// The mount at /dev, if it is a tmpfs that the runtime made and that nodes work on.
fn own_dev(root: &Root, spec: &Value) -> Result<Option<u64>> {
    let at_dev =
        |mount: &&Value| mount["destination"].as_str().map(Path::new) == Some("/dev".as_ref());
    let mount = spec["mounts"].as_array().into_iter().flatten().rfind(at_dev);
    if mount.is_none_or(|mount| mount["type"] != "tmpfs") {
        return Ok(None);
    }
    let Some(dev) = root.find("/dev".as_ref())? else { return Ok(None) };
    let usable = !fs::fstatvfs(&dev)?.f_flag.contains(StatVfsMountFlags::NODEV);
    let status = fs::statx(&dev, "", AtFlags::EMPTY_PATH, fs::StatxFlags::MNT_ID)?;
    let is_mount = status.stx_attributes.contains(fs::StatxAttributes::MOUNT_ROOT);
    Ok((usable && is_mount).then_some(status.stx_mnt_id))
}

/// Whether the container has the node now, with no need for a mount.
pub(super) fn put_in_place(
    root: &mut Root,
    dev: Option<u64>,
    node: &Node,
    owner: Owner,
) -> Result<bool> {
    if let Some(found) = root.find(&node.container)? {
        let it = fs::fstat(&found)?;
        let usable = !fs::fstatvfs(&found)?.f_flag.contains(StatVfsMountFlags::NODEV);
        let wanted = (kind(node).as_raw_mode() | node.mode, number(node), owner);
        return Ok(usable && (it.st_mode, it.st_rdev, (it.st_uid, it.st_gid)) == wanted);
    }
    let (Some(parent), Some(name)) = (node.container.parent(), node.container.file_name()) else {
        return Ok(false);
    };
    let folder = root.ensure(parent, FileType::Directory)?;
    if Some(place(&folder)?.0) != dev {
        return Ok(false);
    }
    match root.make(folder.try_clone()?, name, kind(node), node.mode, number(node)) {
        Ok(()) => set_owner(&folder, name.as_ref(), owner).map(|()| true),
        Err(Errno::EXIST) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// A detached mount of a new copy of each node. Their file system belongs to the host's user
/// namespace, so they work in any container, and their owners are ours to choose.
fn copies(root: &Root, spec: &Value, nodes: &[(&Node, Owner)]) -> Result<Vec<OwnedFd>> {
    let folder = new_file_system("tmpfs", ["source=devlease", "mode=700"], spec)?;
    let copy = |(index, (node, owner)): (usize, &(&Node, Owner))| {
        let name = index.to_string();
        fs::mknodat(&folder, &name, kind(node), Mode::from_raw_mode(node.mode), number(node))?;
        set_owner(&folder, name.as_ref(), *owner)?;
        clone_tree(&folder, name.as_ref(), false)
    };
    root.while_mounted(&folder, || nodes.iter().enumerate().map(copy).collect())?
}

/// Like [`copies`], for a container that runs. Its namespace is no place for our own mounts any more, so
/// this is done in one that ends with a thread.
pub(super) fn detached_copy(node: &Node, owner: Owner) -> Result<OwnedFd> {
    let copy = || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        rustix::process::umask(Mode::empty());
        let mut trees = copies(&Root::open("/dev".as_ref())?, &Value::Null, &[(node, owner)])?;
        trees.pop().context("there is no copy")
    };
    let copied = std::thread::scope(|scope| scope.spawn(copy).join());
    let copied = copied.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    copied.with_context(|| format!("cannot copy the node {:?}", node.host))
}

fn set_owner(folder: impl AsFd, name: &Path, (uid, gid): Owner) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    Ok(fs::chownat(folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn kind(node: &Node) -> FileType {
    if node.number.block { FileType::BlockDevice } else { FileType::CharacterDevice }
}

fn number(node: &Node) -> fs::Dev {
    fs::makedev(node.number.major, node.number.minor)
}
