//! Replaces and removes the nodes of a running container, from inside its mount namespace.
//!
//! Files are removed only from the container's own /dev. Anywhere else a node is covered by a mount, and
//! what the container shares of the host's /dev is left to the kernel.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use allocator_lib::{Node, NodeNumber};
use anyhow::{Context, Result};
use nix::libc::TMPFS_MAGIC;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Stat, StatVfsMountFlags};
use rustix::mount::{UnmountFlags, unmount};

use super::ids::Ids;
use super::mounts::clone_tree;
use super::nodes::{self, Owner};
use super::root::{Root, place};

/// How deep nodes are looked for, and among how many entries of a folder. No real /dev comes near either.
const MAX_DEPTH: usize = 6;
const MAX_ENTRIES: usize = 1 << 16;

/// A node to put into a container, as it is prepared outside.
pub(super) struct Source<'a> {
    node: &'a Node,
    /// A detached mount of it.
    tree: OwnedFd,
    /// The owner of a copy. With none, it is the host's own node, with its list of users.
    owner: Option<Owner>,
}

impl<'a> Source<'a> {
    pub(super) fn host(node: &'a Node) -> Result<Self> {
        Ok(Self { node, tree: clone_tree(CWD, &node.host, false)?, owner: None })
    }

    pub(super) fn copy(node: &'a Node, owner: Owner) -> Result<Self> {
        Ok(Self { node, tree: nodes::detached_copy(node, owner)?, owner: Some(owner) })
    }

    fn is_at(&self, found: &OwnedFd) -> Result<bool> {
        let identity = |it: Stat| match self.owner {
            Some(_) => (it.st_rdev, it.st_mode, it.st_uid, it.st_gid, None),
            None => (it.st_rdev, 0, 0, 0, Some((it.st_dev, it.st_ino))),
        };
        Ok(identity(fs::fstat(found)?) == identity(fs::fstat(&self.tree)?))
    }
}

pub(super) struct Dev {
    root: Root,
    /// The file system of the host's /dev.
    hosts: fs::Dev,
    /// The mount at /dev, if it is a tmpfs of the container's own that can be changed.
    own: Option<u64>,
}

impl Dev {
    pub(super) fn open(hosts: fs::Dev) -> Result<Self> {
        let root = Root::open("/".as_ref())?;
        let mut own = None;
        if let Some(dev) = root.find("/dev".as_ref())?
            && fs::fstatfs(&dev)?.f_type == TMPFS_MAGIC
            && fs::fstat(&dev)?.st_dev != hosts
            && !fs::fstatvfs(&dev)?.f_flag.contains(StatVfsMountFlags::RDONLY)
        {
            own = Some(place(&dev)?.0);
        }
        Ok(Self { root, hosts, own })
    }

    pub(super) fn keep(self) {
        self.root.keep();
    }

    /// Removes the nodes with these `numbers`, under all their names.
    pub(super) fn remove(&self, numbers: &[NodeNumber]) -> Result<()> {
        self.root.find("/dev".as_ref())?.map_or(Ok(()), |dev| self.sweep(&dev, numbers, MAX_DEPTH))
    }

    fn sweep(&self, folder: &OwnedFd, numbers: &[NodeNumber], depth: usize) -> Result<()> {
        if depth == 0 || !self.is_own(folder)? {
            return Ok(());
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let entries = fs::Dir::new(fs::openat(folder, ".", flags, Mode::empty())?)?;
        for entry in Vec::from_iter(entries.map_while(Result::ok).take(MAX_ENTRIES)) {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let Ok(found) = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            if number(&found).is_some_and(|number| numbers.contains(&number)) {
                self.clear(folder, name).with_context(|| format!("cannot remove {name:?}"))?;
            } else if !matches!(name.as_bytes(), b"." | b"..")
                && let Ok(inner) = fs::openat(folder, name, flags | OFlags::PATH, Mode::empty())
            {
                self.sweep(&inner, numbers, depth - 1)?;
            }
        }
        Ok(())
    }

    /// Has the node of `source` at its path, unless it is there already.
    pub(super) fn put(&mut self, source: Source<'_>, ids: &Ids) -> Result<()> {
        let (node, path) = (source.node, &source.node.container);
        let put = || {
            let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
            let found = self.root.find(path)?;
            if self.is_the_hosts(parent)? || found.map_or(Ok(false), |it| source.is_at(&it))? {
                return Ok(());
            }
            let folder = self.root.ensure(parent, FileType::Directory)?;
            self.clear(&folder, name)?;
            // A node on a file system of a user namespace would not work.
            if let Some(owner) = source.owner.filter(|_| !ids.are_mapped())
                && nodes::put_in_place(&mut self.root, self.own, node, owner)?
            {
                return Ok(());
            }
            self.root.attach(source.tree, path)
        };
        put().with_context(|| format!("cannot make the node {path:?} in the container"))
    }

    /// Takes away what is mounted on `name` and, in the container's own /dev, the file too.
    fn clear(&self, folder: &OwnedFd, name: &OsStr) -> Result<()> {
        // The container's /proc can't be trusted to lead here. This thread has a folder of its own.
        rustix::process::fchdir(folder)?;
        while unmount(name, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        match self.is_own(folder)?.then(|| fs::unlinkat(folder, name, AtFlags::empty())) {
            None | Some(Err(rustix::io::Errno::NOENT)) => Ok(()),
            Some(removed) => Ok(removed?),
        }
    }

    fn is_own(&self, folder: &OwnedFd) -> Result<bool> {
        Ok(Some(place(folder)?.0) == self.own)
    }

    /// Whether `folder` is, or would be made, in the host's /dev.
    fn is_the_hosts(&self, folder: &Path) -> Result<bool> {
        for path in folder.ancestors() {
            if let Some(found) = self.root.find(path)? {
                return Ok(fs::fstat(found)?.st_dev == self.hosts);
            }
        }
        Ok(false)
    }
}

fn number(file: &Stat) -> Option<NodeNumber> {
    let kind = FileType::from_raw_mode(file.st_mode);
    let (major, minor) = (fs::major(file.st_rdev), fs::minor(file.st_rdev));
    let block = kind == FileType::BlockDevice;
    (block || kind == FileType::CharacterDevice).then_some(NodeNumber { block, major, minor })
}
