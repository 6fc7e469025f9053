//! Puts links and small files into the container's root.
//!
//! They are made in place where the root is the container's to write, since ldconfig, which package
//! managers run, fails on a cache that is a mount. Anywhere else (a read-only root, a volume, the
//! host's own files) they are made in a file system of their own, and mounted.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatVfsMountFlags};
use serde_json::Value;

use super::mounts::{clone_tree, new_file_system};
use super::root::{Root, entry, place};

pub(super) enum Content {
    Link(PathBuf),
    File(Vec<u8>),
}

pub(super) struct Writer<'a> {
    pub(super) root: &'a mut Root,
    spec: &'a Value,
    /// The root's own mount, if files may be written there.
    writable: Option<u64>,
    to_mount: Vec<(PathBuf, Content)>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(root: &'a mut Root, spec: &'a Value) -> Result<Self> {
        let top = root.find("/".as_ref())?.context("the root is gone")?;
        let (its, hosts) = (fs::fstat(&top)?, fs::stat("/")?);
        let is_writable = spec["root"]["readonly"] != true
            && !fs::fstatvfs(&top)?.f_flag.contains(StatVfsMountFlags::RDONLY)
            && (its.st_dev, its.st_ino) != (hosts.st_dev, hosts.st_ino);
        // Before Linux 5.8 every mount is number 0, and a volume can't be told from the root.
        let writable = Some(place(&top)?.0).filter(|mount| is_writable && *mount != 0);
        Ok(Self { root, spec, writable, to_mount: Vec::new() })
    }

    /// Gives `path` the content. It replaces only what is of its own type, and covers anything else.
    pub(super) fn put(&mut self, path: &Path, content: Content) -> Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        let folder = self.root.ensure(parent, FileType::Directory)?;
        if let (Content::Link(target), Ok(now)) =
            (&content, fs::readlinkat(&folder, name, Vec::new()))
            && now.as_bytes() == target.as_os_str().as_encoded_bytes()
        {
            return Ok(());
        }
        let is_own = |file: &OwnedFd| place(file).is_ok_and(|(id, _)| Some(id) == self.writable);
        let is_replaceable = |file: OwnedFd| {
            let kind = fs::fstat(&file).map(|status| FileType::from_raw_mode(status.st_mode));
            is_own(&file) && kind == Ok(content.kind())
        };
        if !is_own(&folder) || !entry(&folder, name)?.is_none_or(is_replaceable) {
            self.cover(path, content);
            return Ok(());
        }
        // Other containers may be running on the same root.
        let unfinished = format!(".devlease-{}", std::process::id());
        let made = content.make(&folder, unfinished.as_ref());
        let made = made.and_then(|()| Ok(fs::renameat(&folder, &unfinished, &folder, name)?));
        made.inspect_err(|_| _ = fs::unlinkat(&folder, &unfinished, AtFlags::empty()))
    }

    /// Has the content hide what is at `path`, for as long as the container lives.
    pub(super) fn cover(&mut self, path: &Path, content: Content) {
        self.to_mount.push((path.to_owned(), content));
    }

    /// Makes the mounts, and returns those that have failed.
    pub(super) fn finish(self) -> Result<Vec<(PathBuf, anyhow::Error)>> {
        if self.to_mount.is_empty() {
            return Ok(Vec::new());
        }
        let folder = new_file_system("tmpfs", ["source=devlease", "mode=700"], self.spec)?;
        let tree = |(index, (_, content)): (usize, &(PathBuf, Content))| {
            let name = index.to_string();
            content.make(&folder, name.as_ref())?;
            clone_tree(entry(&folder, name.as_ref())?.context("it is gone")?, "".as_ref(), false)
        };
        let trees = || self.to_mount.iter().enumerate().map(tree).collect::<Result<Vec<_>>>();
        let trees = self.root.while_mounted(&folder, trees)??;
        let failure = |((path, _), tree): ((PathBuf, _), _)| {
            self.root.cover(tree, &path).err().map(|error| (path, error))
        };
        Ok(self.to_mount.into_iter().zip(trees).filter_map(failure).collect())
    }
}

impl Content {
    fn kind(&self) -> FileType {
        match self {
            Self::Link(_) => FileType::Symlink,
            Self::File(_) => FileType::RegularFile,
        }
    }

    /// Neither call follows a link of that name.
    fn make(&self, folder: &OwnedFd, name: &OsStr) -> Result<()> {
        match self {
            Self::Link(target) => fs::symlinkat(target, folder, name)?,
            Self::File(bytes) => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = fs::openat(folder, name, flags, Mode::from_raw_mode(0o644))?;
                File::from(file).write_all(bytes)?;
            }
        }
        Ok(())
    }
}
