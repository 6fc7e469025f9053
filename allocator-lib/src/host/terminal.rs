//! Writes to the terminals of other processes.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{FileType, Mode, OFlags, fcntl_getfl, fstat};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::model::Process;

/// Writes `line` once to each controlling terminal of `processes`. A terminal that is full or
/// stopped misses it.
pub(crate) fn tell(processes: &[Process], line: &str) {
    let mut told = BTreeSet::new();
    for (theirs, identity) in processes.iter().filter_map(|it| terminal_of(it, &[2, 1, 0])) {
        if told.insert(identity)
            && let Some(ours) = reopen(&theirs)
        {
            let _ = rustix::io::write(ours, format!("\r\n{line}\r\n").as_bytes());
        }
    }
}

/// The standard error of `process`, if that is its controlling terminal. Writing to it never blocks.
pub fn stderr_of(process: &Process) -> Option<OwnedFd> {
    reopen(&terminal_of(process, &[2])?.0)
}

/// Their open file is shared with us, and must stay as it is. So we open one that doesn't block.
fn reopen(theirs: &OwnedFd) -> Option<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::open(format!("/proc/self/fd/{}", theirs.as_raw_fd()), flags, Mode::empty()).ok()
}

/// A copy of the one of its `streams` that is its controlling terminal, with that file's identity.
///
/// Terminals of different containers share their numbers, and a path can be made to lead anywhere.
/// So it must be a file that the process itself has open for writing.
fn terminal_of(process: &Process, streams: &[i32]) -> Option<(OwnedFd, (u64, u64))> {
    let (number, pidfd) = (process.terminal_number()?, process.watch()?);
    streams.iter().find_map(|&stream| {
        let file = pidfd_getfd(&pidfd, stream, PidfdGetfdFlags::empty()).ok()?;
        let is_writable = fcntl_getfl(&file).ok()?.intersects(OFlags::WRONLY | OFlags::RDWR);
        let stat = fstat(&file).ok()?;
        let is_device = FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice;
        (is_writable && is_device && stat.st_rdev == number)
            .then_some((file, (stat.st_dev, stat.st_ino)))
    })
}
