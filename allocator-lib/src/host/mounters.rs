//! Finds the containers that have a folder of the host mounted.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, fstat, openat2, stat};

use super::process::pids;

/// A process of each mount namespace that has `folder` mounted. Anybody can do that in a user namespace
/// of their own, so there only the `known` ones count.
pub(crate) fn of(folder: &Path, known: &[u32]) -> Vec<u32> {
    let namespace = |process: &str, kind| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok();
    let mut seen = BTreeSet::from([namespace("self", "mnt")]);
    let is_new = |pid: &u32| {
        let process = pid.to_string();
        (known.contains(pid) || namespace(&process, "user") == namespace("self", "user"))
            && seen.insert(namespace(&process, "mnt"))
    };
    pids().filter(is_new).filter(|pid| has_mounted(*pid, folder) == Some(true)).collect()
}

fn has_mounted(pid: u32, folder: &Path) -> Option<bool> {
    let (wanted, name) = (stat(folder).ok()?, folder.file_name()?.to_str()?);
    let root = File::open(format!("/proc/{pid}/root")).ok()?;
    let mounts = fs::read(format!("/proc/{pid}/mountinfo")).ok()?;
    // A container chooses the names of its mounts and its links, so only the folder itself counts.
    let is_it = |target: &str| {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let found =
            openat2(&root, target, flags, Mode::empty(), ResolveFlags::IN_ROOT).and_then(fstat);
        found.is_ok_and(|it| (it.st_dev, it.st_ino) == (wanted.st_dev, wanted.st_ino))
    };
    let mounts = String::from_utf8_lossy(&mounts);
    let named = mounts.lines().filter(|line| line.contains(name));
    Some(named.filter_map(|line| line.split(' ').nth(4)).any(is_it))
}
