//! The container's root: finds and makes paths in it by descriptor, so that no link leads out.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use devlease_vendors::supply::LIBRARY_DIR;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, UnmountFlags, move_mount, unmount};

/// How many links to nowhere are followed for one path: the kernel's own limit on links.
const MAX_LINKS: u32 = 40;

/// How often a look-up is repeated that the kernel gave up because something was renamed or mounted.
const MAX_ATTEMPTS: usize = 1000;

/// A root, seen from inside its mount namespace. Dropped without [`keep`](Self::keep), it takes
/// back every change.
pub(super) struct Root {
    folder: OwnedFd,
    changes: Vec<Change>,
}

enum Change {
    Made { folder: OwnedFd, name: OsString, kind: FileType },
    Mounted(OwnedFd),
}

impl Root {
    pub(super) fn open(rootfs: &Path) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = fs::open(rootfs, flags, Mode::empty()).with_context(|| {
            format!(
                "cannot open the container's root {rootfs:?}; \
                 the hook must run at the prestart or createRuntime stage"
            )
        })?;
        Ok(Self { folder, changes: Vec::new() })
    }

    pub(super) fn keep(mut self) {
        self.changes.clear();
    }

    /// What `path` will mean to the container, if anything. The descriptor opens no device or FIFO.
    pub(super) fn find(&self, path: &Path) -> Result<Option<OwnedFd>> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        for _ in 0..MAX_ATTEMPTS {
            match fs::openat2(&self.folder, path, flags, Mode::empty(), resolve) {
                Ok(found) => return Ok(Some(found)),
                Err(Errno::NOENT) => return Ok(None),
                Err(Errno::AGAIN) => {}
                Err(error) => return Err(error).with_context(|| format!("cannot follow {path:?}")),
            }
        }
        bail!("{path:?} keeps changing")
    }

    /// Finds `path`, or makes it an empty folder or file, with the folders that lead to it.
    pub(super) fn ensure(&mut self, path: &Path, kind: FileType) -> Result<OwnedFd> {
        self.ensure_within(path, kind, &mut { MAX_LINKS })
    }

    fn ensure_within(&mut self, path: &Path, kind: FileType, links: &mut u32) -> Result<OwnedFd> {
        if let Some(found) = self.find(path)? {
            return Ok(found);
        }
        let parent = path.parent().context("the root is gone")?;
        let folder = self.ensure_within(parent, FileType::Directory, links)?;
        if let Some(name) = path.file_name() {
            if let Ok(target) = fs::readlinkat(&folder, name, Vec::new()) {
                // A link to nowhere. Its target is made inside the root, as a runtime would.
                *links = links.checked_sub(1).context("there are too many links on the way")?;
                let target = parent.join(OsStr::from_bytes(target.as_bytes()));
                return self.ensure_within(&target, kind, links);
            }
            let mode = if kind == FileType::Directory { 0o755 } else { 0o644 };
            match self.make(folder, name, kind, mode, 0) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(Errno::ROFS) => bail!(
                    "{path:?} is missing, and its file system is read-only. \
                     Add it to the image, or mount a tmpfs at {parent:?}."
                ),
                Err(error) => return Err(error).with_context(|| format!("cannot make {path:?}")),
            }
        }
        self.find(path)?.with_context(|| format!("{path:?} changed while it was being made"))
    }

    /// Makes the entry `name`. Neither call follows a link of that name.
    pub(super) fn make(
        &mut self,
        folder: OwnedFd,
        name: &OsStr,
        kind: FileType,
        mode: u32,
        device: fs::Dev,
    ) -> rustix::io::Result<()> {
        match kind {
            FileType::Directory => fs::mkdirat(&folder, name, Mode::from_raw_mode(mode))?,
            _ => fs::mknodat(&folder, name, kind, Mode::from_raw_mode(mode), device)?,
        }
        self.changes.push(Change::Made { folder, name: name.into(), kind });
        Ok(())
    }

    /// Mounts the detached `tree` at `path`.
    pub(super) fn attach(&mut self, tree: OwnedFd, path: &Path) -> Result<()> {
        let folder = is_folder(&tree)?;
        let kind = if folder { FileType::Directory } else { FileType::RegularFile };
        let target = self.ensure(path, kind)?;
        let (found, wanted) = if folder { ("file", "folder") } else { ("folder", "file") };
        ensure!(is_folder(&target)? == folder, "the image has a {found} there, not a {wanted}");
        // The runtime has yet to change to this root, and to set security labels through its /proc.
        ensure!(place(&target)? != place(&self.folder)?, "that path leads to the root itself");
        ensure!(fs::fstatfs(&target)?.f_type != fs::PROC_SUPER_MAGIC, "that path leads into /proc");
        mount_on(&tree, &target)?;
        self.changes.push(Change::Mounted(tree));
        Ok(())
    }

    /// Mounts the detached `tree`, which is no folder, on the entry at `path`, even if that is a link.
    pub(super) fn cover(&mut self, tree: OwnedFd, path: &Path) -> Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        let folder = self.ensure(parent, FileType::Directory)?;
        ensure!(fs::fstatfs(&folder)?.f_type != fs::PROC_SUPER_MAGIC, "that path leads into /proc");
        match self.make(folder.try_clone()?, name, FileType::RegularFile, 0o644, 0) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let target = entry(&folder, name)?.context("it changed while it was being made")?;
        ensure!(!is_folder(&target)?, "the image has a folder there");
        mount_on(&tree, &target)?;
        self.changes.push(Change::Mounted(tree));
        Ok(())
    }

    /// Takes away for good the mount of `source` at `path`, and its mount point if that is an empty file.
    /// A link there is not followed, since it may lead to another mount of the same source.
    pub(super) fn unmount(&self, path: &Path, source: &fs::Stat) -> Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        let Some(folder) = self.find(parent)? else { return Ok(()) };
        let is_source = |file: &OwnedFd| {
            fs::fstat(file).is_ok_and(|it| (it.st_dev, it.st_ino) == (source.st_dev, source.st_ino))
        };
        let Some(mounted) = entry(&folder, name)?.filter(is_source) else { return Ok(()) };
        detach(&mounted)?;
        let below = fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // On a volume, other containers may have mounts on that file, and would lose them.
        let is_own =
            place(&folder)?.0 == place(&self.folder)?.0 || parent == Path::new(LIBRARY_DIR);
        if is_own && FileType::from_raw_mode(below.st_mode).is_file() && below.st_size == 0 {
            fs::unlinkat(&folder, name, AtFlags::empty())?;
        }
        Ok(())
    }

    /// Runs `work` while `tree` is mounted. Before Linux 6.15, a detached tree can't be cloned.
    pub(super) fn while_mounted<T>(&self, tree: &OwnedFd, work: impl FnOnce() -> T) -> Result<T> {
        mount_on(tree, &self.folder)?;
        let result = work();
        detach(tree)?;
        Ok(result)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        while let Some(change) = self.changes.pop() {
            // The start fails either way, and the error that says why is already on its way.
            let _ = match change {
                Change::Mounted(tree) => detach(&tree),
                Change::Made { folder, name, kind: FileType::Directory } => {
                    fs::unlinkat(folder, name, AtFlags::REMOVEDIR)
                }
                Change::Made { folder, name, .. } => fs::unlinkat(folder, name, AtFlags::empty()),
            };
        }
    }
}

fn mount_on(tree: &OwnedFd, target: &OwnedFd) -> rustix::io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(tree, "", target, "", flags)
}

fn detach(tree: &OwnedFd) -> rustix::io::Result<()> {
    unmount(path_of(tree), UnmountFlags::DETACH)
}

/// Until the runtime changes the root, /proc in this namespace is still the host's.
pub(super) fn path_of(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// The entry `name` itself, and not what it may lead to.
pub(super) fn entry(folder: &OwnedFd, name: &OsStr) -> Result<Option<OwnedFd>> {
    match fs::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
    {
        Err(Errno::NOENT) => Ok(None),
        found => Ok(Some(found?)),
    }
}

fn is_folder(file: &OwnedFd) -> Result<bool> {
    Ok(FileType::from_raw_mode(fs::fstat(file)?.st_mode).is_dir())
}

/// The mount that `file` lies on, and its inode there.
pub(super) fn place(file: impl AsFd) -> Result<(u64, u64)> {
    let status = fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID | StatxFlags::INO)?;
    Ok((status.stx_mnt_id, status.stx_ino))
}
