//! Finds the signs that Docker or its user has given up on a queued container.
//!
//! dockerd holds a container's lock while it is being created. A stop, kill or removal waits for that
//! lock before it writes a file or calls containerd, and the start ignores a closed connection
//! (moby's daemon/{start,stop,kill,delete}.go). What can be seen is the client that waits.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags, major, minor};

use super::docker_command::{Command, Intent, stat_field};
use super::dockerd::{Dockerd, Socket};
use crate::oci::docker::Record;

const CTRL_C: u8 = 3;

/// The watch on dockerd for one container.
pub(super) struct Clients {
    dockerd: Dockerd,
    record: Record,
    /// What the last look found.
    sockets: BTreeMap<u64, Socket>,
    /// Those of which one has started the container, as long as each is undisturbed. `None` if that
    /// isn't known.
    starters: Option<Vec<Starter>>,
    has_looked: bool,
}

/// A client that may have started the container.
struct Starter {
    pid: u32,
    /// Whether a new connection can only be a signal that it passes on, as for Ctrl-C.
    passes_signals: bool,
    window: Option<[u16; 4]>,
}

impl Clients {
    pub(super) fn new(dockerd: Dockerd, record: Record) -> Self {
        Self { dockerd, record, sockets: BTreeMap::new(), starters: None, has_looked: false }
    }

    /// The PID of the client that has started the container, if it can be only one.
    pub(super) fn sole_starter(mut self) -> Option<u32> {
        self.look();
        self.starters.filter(|all| all.len() == 1).map(|all| all[0].pid)
    }

    /// Why the wait should end, if it should.
    pub(super) fn look(&mut self) -> Option<&'static str> {
        let before = std::mem::replace(&mut self.sockets, self.dockerd.sockets().clone());
        if before
            .iter()
            .any(|(inode, it)| *it == Socket::Listener && !self.sockets.contains_key(inode))
        {
            return Some("Docker is shutting down");
        }
        let newcomers = pids(self.sockets.iter().filter(|(inode, _)| !before.contains_key(inode)));
        let intent = |pid: &u32| {
            let command = Command::of(*pid)?;
            Some((*pid, command.began, command.intent(&self.record)?))
        };
        let intents: Vec<_> = newcomers.iter().filter_map(intent).collect();
        // An older command is about an earlier run, and only still busy with other containers.
        let since = self.record.idle_since();
        if intents.iter().any(|(_, began, intent)| *intent == Intent::End && *began > since) {
            return Some("its container is being stopped or removed");
        }
        if !std::mem::replace(&mut self.has_looked, true) {
            self.starters = Some(starters(&intents, &self.record)).filter(|it| !it.is_empty());
            return None;
        }
        let (starters, connected) = (self.starters.as_mut()?, pids(self.sockets.iter()));
        starters.retain_mut(|starter| {
            // A resized window is passed on too, and the client then passes on nothing more.
            starter.passes_signals &=
                starter.window.is_some() && window(starter.pid) == starter.window;
            // With a terminal Ctrl-C is input, which backs up in dockerd from the third key on.
            let has_typed_it =
                self.record.has_terminal() && self.dockerd.has_unread(starter.pid, CTRL_C);
            // dockerd keeps the connection of a client that has ended until it can answer.
            connected.contains(&starter.pid)
                && Command::of(starter.pid).is_some()
                && !has_typed_it
                && !(starter.passes_signals && newcomers.contains(&starter.pid))
        });
        starters.is_empty().then_some("the command that started it was interrupted")
    }
}

fn pids<'a>(sockets: impl Iterator<Item = (&'a u64, &'a Socket)>) -> BTreeSet<u32> {
    let pid = |(_, socket): (_, &Socket)| match socket {
        Socket::Client(pid) => Some(*pid),
        _ => None,
    };
    sockets.filter_map(pid).collect()
}

fn starters(intents: &[(u32, SystemTime, Intent)], record: &Record) -> Vec<Starter> {
    let starter = |pid, passes_signals| Starter { pid, passes_signals, window: window(pid) };
    let (mut starters, mut runs) = (Vec::new(), Vec::new());
    for &(pid, began, intent) in intents.iter().filter(|_| !record.is_restarting()) {
        match intent {
            Intent::Start { by_compose } => starters.push(starter(pid, !by_compose)),
            Intent::RunImage => runs.push((began, pid)),
            Intent::End => {}
        }
    }
    if starters.is_empty() && !runs.is_empty() {
        let is_sibling = |other: &Record| other.image() == record.image();
        let siblings = Record::all(record.data_root()).filter(is_sibling);
        let created = siblings.map(|it| it.created()).filter(|time| *time < record.created());
        starters.extend(unserved(runs, created).into_iter().map(|pid| starter(pid, true)));
    }
    starters
}

/// Those of the `runs` that the containers `created` earlier don't account for. Each run creates
/// one container, but runs that overlap may do so in any order, and then all of them are left.
fn unserved(runs: Vec<(SystemTime, u32)>, created: impl Iterator<Item = SystemTime>) -> Vec<u32> {
    let runs = runs.into_iter().map(|(began, pid)| (began, Some(pid)));
    let events: BTreeSet<_> = runs.chain(created.map(|time| (time, None))).collect();
    let (mut left, mut served) = (Vec::new(), 0);
    for (_, run) in events {
        match run {
            Some(pid) => left.push(pid),
            None if served + 1 < left.len() => served += 1,
            None => (left, served) = (Vec::new(), 0),
        }
    }
    left
}

/// The size of the controlling terminal of the process `pid`, if that can be read. The kernel
/// signals a change wherever the process's streams lead. Without a terminal it never changes.
fn window(pid: u32) -> Option<[u16; 4]> {
    let device = stat_field(pid, 7)?;
    let name = match (major(device), minor(device)) {
        (0, 0) => return Some([0; 4]),
        (136, number) => format!("pts/{number}"),
        (4, number @ ..64) => format!("tty{number}"),
        _ => return None,
    };
    let path = format!("/proc/{pid}/root/dev/{name}");
    std::fs::metadata(&path).ok().filter(|node| node.rdev() == device)?;
    let flags = OFlags::RDONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(path, flags, Mode::empty()).ok()?;
    let size = rustix::termios::tcgetwinsize(terminal).ok()?;
    Some([size.ws_row, size.ws_col, size.ws_xpixel, size.ws_ypixel])
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn left(runs: &[u32], created: &[u32]) -> Vec<u32> {
        let at = |second: &u32| SystemTime::UNIX_EPOCH + Duration::from_secs((*second).into());
        unserved(runs.iter().map(|it| (at(it), *it)).collect(), created.iter().map(at))
    }

    #[test]
    fn runs_are_ruled_out_only_once_all_that_overlap_have_their_containers() {
        assert_eq!(left(&[1, 5], &[0, 2]), [5]);
        assert_eq!(left(&[1, 2], &[3]), [1, 2]);
        assert_eq!(left(&[1, 2, 5], &[3, 4]), [5]);
        assert_eq!(left(&[1], &[2]), [0; 0]);
    }
}
