//! What processes there are, whose they are and how much they work.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::process::pids;
use crate::model::CpuUse;

/// The host's processes at one moment.
pub(crate) struct Activity {
    entries: BTreeMap<u32, Entry>,
    /// By their parent.
    children: BTreeMap<u32, Vec<u32>>,
    /// By their PID namespace.
    inside: BTreeMap<u64, Vec<u32>>,
}

struct Entry {
    parent: u32,
    /// The clock ticks that it has run for, with those of the children that it has reaped.
    ticks: u64,
    is_running: bool,
    namespace: Option<u64>,
}

impl Activity {
    /// This reads all of /proc.
    pub(crate) fn read() -> Self {
        let entries: BTreeMap<_, _> =
            pids().filter_map(|pid| Some((pid, Entry::read(pid)?))).collect();
        let (mut children, mut inside) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (pid, entry) in &entries {
            children.entry(entry.parent).or_default().push(*pid);
            entry.namespace.into_iter().for_each(|it| inside.entry(it).or_default().push(*pid));
        }
        Self { entries, children, inside }
    }

    pub(crate) fn has(&self, pid: u32) -> bool {
        self.entries.contains_key(&pid)
    }

    /// The processes that share a PID namespace with `pid`, as those of `docker exec` do with their
    /// container's first. There are none if that is ours, and it is `None` if that is hidden from us.
    pub(crate) fn beside(&self, pid: u32) -> Option<Vec<u32>> {
        let theirs = self.entries.get(&pid)?.namespace?;
        let ours = self.entries.get(&std::process::id())?.namespace?;
        Some(if theirs == ours { Vec::new() } else { self.inside[&theirs].clone() })
    }

    /// `roots`, their children and so on.
    pub(crate) fn family(&self, roots: impl IntoIterator<Item = u32>) -> BTreeSet<u32> {
        let (mut family, mut open) = (BTreeSet::new(), Vec::from_iter(roots));
        while let Some(pid) = open.pop() {
            if family.insert(pid) {
                open.extend(self.children.get(&pid).into_iter().flatten());
            }
        }
        family
    }

    pub(crate) fn cpu_use(&self, pids: &BTreeSet<u32>) -> CpuUse {
        let entries = || pids.iter().filter_map(|pid| self.entries.get(pid));
        let ticks: u64 = entries().map(|entry| entry.ticks).sum();
        CpuUse {
            time: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
            is_running: entries().any(|entry| entry.is_running),
        }
    }
}

impl Entry {
    /// See proc_pid_stat(5), whose third field is the first after the name.
    fn read(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let namespace = fs::metadata(format!("/proc/{pid}/ns/pid")).ok().map(|it| it.ino());
        Self::parse(&String::from_utf8_lossy(&stat), namespace)
    }

    fn parse(stat: &str, namespace: Option<u64>) -> Option<Self> {
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_ascii_whitespace().take(15).collect();
        let times = fields.get(11..15)?.iter().filter_map(|ticks| ticks.parse::<u64>().ok());
        Some(Self {
            parent: fields[1].parse().ok()?,
            ticks: times.sum(),
            is_running: matches!(fields[0], "R" | "D"),
            namespace,
        })
    }
}

/// A process's real user, and the name of its program.
pub(crate) fn identify(pid: u32) -> Option<(u32, String)> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let uid = field("Uid:")?.split_whitespace().next()?.parse().ok()?;
    Some((uid, field("Name:")?.trim().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_proc_stat_times() {
        devlease_fuzz::seeds([
            "7 (a) b) S 1 7 7 34816 7 4194560 90 0 0 0 5 3 0 0 20 0 1 0 4242 8192 1",
        ])
        .text(|text| Entry::parse(text, None).is_some());
    }
}
