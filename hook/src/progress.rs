//! Shows how a load goes, without ever holding it up.

use std::io::{self, Write};
use std::os::fd::AsFd;

use allocator_lib::Progress;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Prints each line on stderr.
pub(crate) fn on_stderr() -> Progress {
    Progress::new(|line| {
        let mut stderr = io::stderr().lock();
        if has_room(&stderr) {
            let _ = stderr.write_all(format!("devlease: {line}\n").as_bytes());
        }
    })
}

/// Whether a line can be written to `file` at once. It can't if the reader has stopped, or gone.
pub(crate) fn has_room(file: impl AsFd) -> bool {
    let mut fds = [PollFd::new(&file, PollFlags::OUT)];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents() == PollFlags::OUT
}
