//! Finds a process's cgroups, and the processes of a cgroup.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::statfs;

use crate::model::Cgroup;

/// Where the v2 hierarchy may be mounted: alone, or beside those of v1.
const V2_MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
pub(super) const FREEZER_MOUNT: &str = "/sys/fs/cgroup/freezer";

/// The root of the v2 hierarchy, if that is mounted.
pub fn v2_root() -> Option<&'static Path> {
    V2_MOUNTS.into_iter().map(Path::new).find(|mount| is_v2(mount))
}

pub(crate) fn is_v2(folder: &Path) -> bool {
    use nix::libc::CGROUP2_SUPER_MAGIC;
    statfs(folder).is_ok_and(|found| found.f_type == CGROUP2_SUPER_MAGIC)
}

/// The folders of the cgroups that `pid` is in, in the hierarchies that can freeze: v2, and then v1's
/// freezer. A new cgroup in either changes no limit.
pub fn folders(pid: u32) -> Vec<PathBuf> {
    let text = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let mounts = [("", v2_root()), ("freezer", Some(FREEZER_MOUNT.as_ref()))];
    let find = |(name, mount): (_, Option<_>)| locate(mount?, path_in(&text, name)?.as_ref(), pid);
    mounts.into_iter().filter_map(find).collect()
}

/// The folder below `mount` of the cgroup `path`, which `pid` is in. In a container, only the end of
/// the path may be mounted.
pub fn locate(mount: &Path, path: &Path, pid: u32) -> Option<PathBuf> {
    (1..=path.iter().count())
        .map(|skip| mount.join(path.iter().skip(skip).collect::<PathBuf>()))
        .find(|folder| members(folder).contains(&pid))
}

/// The processes in the cgroup itself.
pub fn members(folder: &Path) -> Vec<u32> {
    let text = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// The cgroups directly below it.
pub fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

/// The path for `controller` in the text of /proc/PID/cgroup. That of v2 has an empty name.
fn path_in<'a>(text: &'a str, controller: &str) -> Option<&'a str> {
    let mut lines = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    lines.find(|(name, _)| *name == controller).map(|(_, path)| path)
}

impl Cgroup {
    /// The cgroup to watch besides `pid`. There is none if `pid` is the init of a PID namespace,
    /// whose end the kernel makes the end of all, or if it has no cgroup of its own.
    pub(super) fn to_watch(pid: u32) -> io::Result<Option<Self>> {
        let status = fs::read(format!("/proc/{pid}/status"))?;
        let status = String::from_utf8_lossy(&status);
        let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
        if pids.split_ascii_whitespace().next_back() == Some("1") {
            return Ok(None);
        }
        let ours = folder("self")?;
        let theirs = folder(&pid.to_string())?.filter(|path| Some(path) != ours.as_ref());
        theirs.map(Self::at).transpose()
    }

    pub(super) fn at(path: PathBuf) -> io::Result<Self> {
        Ok(Self { inode: path.metadata()?.ino(), path })
    }

    /// The processes in it and below it.
    pub(super) fn pids(&self) -> io::Result<Vec<u32>> {
        let mut pids = Vec::new();
        match self.path.metadata() {
            Ok(metadata) if metadata.ino() == self.inode => collect(&self.path, &mut pids)?,
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        Ok(pids)
    }
}

/// The folder of the cgroup that governs a process's devices.
fn folder(process: &str) -> io::Result<Option<PathBuf>> {
    let text = fs::read_to_string(format!("/proc/{process}/cgroup"))?;
    let v1 = path_in(&text, "devices").map(|path| format!("/sys/fs/cgroup/devices{path}"));
    let v2 = path_in(&text, "").map(|path| format!("/sys/fs/cgroup{path}"));
    Ok(v1.into_iter().chain(v2).map(PathBuf::from).find(|path| path.join("cgroup.procs").exists()))
}

fn collect(folder: &Path, pids: &mut Vec<u32>) -> io::Result<()> {
    let procs = fs::read_to_string(folder.join("cgroup.procs"))?;
    pids.extend(procs.lines().filter_map(|line| line.parse::<u32>().ok()));
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            collect(&entry.path(), pids)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_proc_cgroup() {
        devlease_fuzz::seeds(["5:devices:/a\n0::/a:b/c\n"])
            .text(|text| path_in(text, "").is_some());
    }
}
