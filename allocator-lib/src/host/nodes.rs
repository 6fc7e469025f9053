//! Device nodes, as they are now.

use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::model::{MarkedNode, Node, NodeEdit, NodeNumber};

impl NodeNumber {
    /// The numbers of the node at `path`, which may be a link to one.
    pub fn of(path: &Path) -> io::Result<Self> {
        Self::from_metadata(&path.metadata()?)
    }

    fn from_metadata(metadata: &std::fs::Metadata) -> io::Result<Self> {
        let block = metadata.file_type().is_block_device();
        if !block && !metadata.file_type().is_char_device() {
            return Err(io::Error::other("not a character or block device"));
        }
        let device = metadata.rdev();
        Ok(Self { block, major: rustix::fs::major(device), minor: rustix::fs::minor(device) })
    }
}

impl Node {
    /// Looks the node up on the host. Its numbers change between boots.
    pub fn resolve(edit: &NodeEdit) -> io::Result<Self> {
        let (number, mode, uid, gid) = match (edit.host.metadata(), edit.number) {
            (Ok(m), _) => (NodeNumber::from_metadata(&m)?, m.mode() & 0o777, m.uid(), m.gid()),
            (Err(_), Some(number)) => (number, 0o666, 0, 0),
            (Err(error), None) => return Err(error),
        };
        Ok(Self {
            host: edit.host.clone(),
            container: edit.container.as_ref().unwrap_or(&edit.host).clone(),
            number,
            permissions: edit.permissions,
            mode: edit.mode.unwrap_or(mode),
            uid: edit.uid.unwrap_or(uid),
            gid: edit.gid.unwrap_or(gid),
        })
    }
}

impl MarkedNode {
    /// The node that `path` leads to in the boot with this id.
    pub(crate) fn at(path: &Path, boot: &str) -> Option<Self> {
        let target = fs::canonicalize(path).ok()?;
        Some(Self { path: path.to_owned(), stamp: stamp(&target, boot)?, target })
    }

    /// The numbers that it has now. A later node at the link's former target is another device.
    pub(crate) fn number(&self, boot: &str) -> Option<NodeNumber> {
        let is_unchanged = || stamp(&self.target, boot).as_ref() == Some(&self.stamp);
        let by_target = || NodeNumber::of(&self.target).ok().filter(|_| is_unchanged());
        NodeNumber::of(&self.path).ok().or_else(by_target)
    }
}

/// The node that the kernel has made for the device with these numbers, if it has one.
pub(crate) fn kernels_node(NodeNumber { block, major, minor }: NodeNumber) -> Option<PathBuf> {
    let kind = if block { "block" } else { "char" };
    let uevent = fs::read_to_string(format!("/sys/dev/{kind}/{major}:{minor}/uevent")).ok()?;
    Some(Path::new("/dev").join(uevent.lines().find_map(|line| line.strip_prefix("DEVNAME="))?))
}

/// When the node at `path` was made or, before Linux 5.18, last changed.
pub(crate) fn made_at(path: &Path) -> Option<SystemTime> {
    let found = statx(CWD, path, AtFlags::empty(), StatxFlags::BTIME | StatxFlags::CTIME).ok()?;
    let has_birth = found.stx_mask & StatxFlags::BTIME.bits() != 0;
    let time = if has_birth { found.stx_btime } else { found.stx_ctime };
    Some(SystemTime::UNIX_EPOCH + Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec))
}

fn stamp(node: &Path, boot: &str) -> Option<String> {
    let node = node.metadata().ok()?;
    Some(format!("{boot} {} {}", node.ino(), node.rdev()))
}
