//! A process's identity, which outlasts the reuse of its PID.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};

use crate::model::Process;

/// Whether something still runs. The greatest of several is the verdict on all of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    /// It has ended.
    Dead,
    /// That can't be told.
    Unknown,
    /// It runs.
    Alive,
}

impl Process {
    /// This process.
    pub fn current() -> io::Result<Self> {
        Self::with_pid(std::process::id())
    }

    /// The process that has this PID now, in our PID namespace.
    pub fn with_pid(pid: u32) -> io::Result<Self> {
        Ok(Self { pid, start: Stat::read(pid)?.start, ns: our_namespace() })
    }

    /// Its PID.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether it still runs.
    pub fn liveness(&self) -> Liveness {
        if self.ns != our_namespace() {
            return Liveness::Unknown;
        }
        match Stat::read(self.pid) {
            Ok(stat) if stat.start == self.start && !stat.exited => Liveness::Alive,
            Ok(_) => Liveness::Dead,
            // /proc may hide other users' processes, but kill doesn't.
            Err(_) if self.raw().map(test_kill_process) == Some(Err(Errno::SRCH)) => Liveness::Dead,
            Err(_) => Liveness::Unknown,
        }
    }

    /// Whether a signal has stopped it.
    pub(crate) fn is_stopped(&self) -> bool {
        self.stat().is_some_and(|stat| stat.stopped)
    }

    /// The PID of its parent.
    pub(crate) fn parent(&self) -> Option<u32> {
        Some(self.stat()?.parent)
    }

    /// The device number of its controlling terminal, if it has one.
    pub(super) fn terminal_number(&self) -> Option<u64> {
        Some(self.stat()?.terminal.into()).filter(|number| *number != 0)
    }

    fn stat(&self) -> Option<Stat> {
        Stat::read(self.pid).ok().filter(|it| it.start == self.start && self.ns == our_namespace())
    }

    /// A descriptor that becomes readable when it exits, if it is known to run now.
    pub fn watch(&self) -> Option<OwnedFd> {
        let pidfd = pidfd_open(self.raw()?, PidfdFlags::empty()).ok()?;
        (self.liveness() == Liveness::Alive).then_some(pidfd)
    }

    /// Those of `roots` that still run, with their children and so on, in order of PID. This reads
    /// all of /proc.
    pub fn with_descendants(roots: &[Self]) -> Vec<Self> {
        let mut children: BTreeMap<u32, Vec<Self>> = BTreeMap::new();
        for (pid, stat) in pids().filter_map(|pid| Some((pid, Stat::read(pid).ok()?))) {
            let child = Self { pid, start: stat.start, ns: our_namespace() };
            children.entry(stat.parent).or_default().push(child);
        }
        let (mut family, mut unvisited) = (BTreeMap::new(), roots.to_vec());
        while let Some(member) = unvisited.pop() {
            // Alive after the scan, it had its PID during the scan, so these children are its own.
            if member.liveness() == Liveness::Alive {
                family.insert(member.pid, member);
                unvisited.extend(children.remove(&member.pid).unwrap_or_default());
            }
        }
        family.into_values().collect()
    }

    pub(super) fn raw(&self) -> Option<Pid> {
        Pid::from_raw(self.pid.try_into().ok()?)
    }
}

/// Every PID, in ascending order.
pub(super) fn pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Whether a read in a process's folder of /proc failed because the process has ended.
pub(super) fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::SRCH))
}

fn our_namespace() -> u64 {
    static INODE: OnceLock<u64> = OnceLock::new();
    *INODE.get_or_init(|| fs::metadata("/proc/self/ns/pid").map_or(0, |ns| ns.ino()))
}

/// What we need of /proc/PID/stat. See proc_pid_stat(5).
struct Stat {
    parent: u32,
    terminal: u32,
    start: u64,
    exited: bool,
    stopped: bool,
}

impl Stat {
    fn read(pid: u32) -> io::Result<Self> {
        let mut buffer = [0; 1024];
        let length = File::open(format!("/proc/{pid}/stat"))?.read(&mut buffer)?;
        Self::parse(&String::from_utf8_lossy(&buffer[..length]))
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(text: &str) -> Option<Self> {
        // The name is the process's own choice, and may contain anything.
        let fields: Vec<&str> =
            text.rsplit_once(')')?.1.split_ascii_whitespace().take(20).collect();
        let (state, threads, start) = (fields.first()?, fields.get(17)?, fields.get(19)?);
        // A main thread that has left others running is a zombie too.
        let exited = matches!(*state, "Z" | "X") && matches!(*threads, "0" | "1");
        let stopped = *state == "T";
        let (parent, terminal) = (fields[1].parse().ok()?, fields[4].parse::<i32>().ok()?);
        let terminal = terminal.cast_unsigned();
        Some(Self { stopped, parent, terminal, start: start.parse().ok()?, exited })
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{WaitId, WaitIdOptions, waitid};

    use super::*;

    #[test]
    fn a_reused_pid_is_not_the_same_process() {
        let us = Process::current().unwrap();
        assert_eq!(us.liveness(), Liveness::Alive);
        assert_eq!(Process { start: us.start - 1, ..us }.liveness(), Liveness::Dead);
    }

    #[test]
    fn a_pid_from_another_namespace_cannot_be_judged() {
        assert_eq!(
            Process { ns: 1, start: 0, ..Process::current().unwrap() }.liveness(),
            Liveness::Unknown
        );
    }

    #[test]
    fn a_process_is_dead_before_and_after_it_is_reaped() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let process = Process::with_pid(child.id()).unwrap();
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&child)), options).unwrap();
        assert_eq!(process.liveness(), Liveness::Dead);
        child.wait().unwrap();
        assert_eq!(process.liveness(), Liveness::Dead);
    }

    #[test]
    fn a_process_cannot_pass_for_dead_by_its_name_or_its_main_thread() {
        let line =
            |state, threads| format!("7 (a) Z (b) {state} {}{threads} 0 4242 0", "0 ".repeat(16));
        let stat = Stat::parse(&line("S", 1)).unwrap();
        assert_eq!((stat.start, stat.exited), (4242, false));
        assert!(!Stat::parse(&line("Z", 2)).unwrap().exited);
        assert!(Stat::parse(&line("Z", 1)).unwrap().exited);
    }

    #[test]
    fn fuzz_proc_stat() {
        devlease_fuzz::seeds([
            "7 (a) b) S 1 7 7 34816 7 4194560 90 0 0 0 5 3 0 0 20 0 1 0 4242 8192 1",
        ])
        .text(|text| Stat::parse(text).is_some());
    }
}
