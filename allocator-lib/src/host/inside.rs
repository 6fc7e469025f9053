//! Where a process is: in which namespaces, below which process, and with what in its root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, fstat, open, openat2};

use crate::model::Process;

impl Process {
    /// Whether it is in the same namespace of this `kind`, such as `mnt`, as `other`.
    pub(crate) fn shares(&self, kind: &str, other: &Self) -> bool {
        self.namespace(kind).is_some_and(|ours| Some(ours) == other.namespace(kind))
    }

    /// The number of its namespace of this `kind`.
    pub fn namespace(&self, kind: &str) -> Option<u64> {
        let found = fs::metadata(format!("/proc/{}/ns/{kind}", self.pid)).ok()?;
        self.watch().map(|_| found.ino())
    }

    /// Whether it is `ancestor`, or its child, and so on.
    pub(crate) fn descends_from(&self, ancestor: &Self) -> bool {
        let parent = |child: &Self| {
            Self::with_pid(child.parent()?).ok().filter(|parent| parent.start <= child.start)
        };
        std::iter::successors(Some(*self), parent).any(|it| it == *ancestor)
    }

    /// Whether the host's `folder` is at `inside` in its root. A link there doesn't count, as an
    /// image could aim one at any folder of the host that its container has.
    pub(crate) fn has_mounted(&self, folder: &Path, inside: &str) -> bool {
        let is_same = || {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let root = open(format!("/proc/{}/root", self.pid), flags, Mode::empty())?;
            let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            let theirs =
                fstat(openat2(root, inside, flags | OFlags::NOFOLLOW, Mode::empty(), resolve)?)?;
            rustix::fs::stat(folder)
                .map(|it| (it.st_dev, it.st_ino) == (theirs.st_dev, theirs.st_ino))
        };
        is_same() == Ok(true) && self.watch().is_some()
    }
}
