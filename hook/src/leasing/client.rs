//! Tells the engine's client, at which somebody waits, what the engine itself would not.
//!
//! Engines show nothing of a runtime or a hook until it has ended, and a runtime's own output would land
//! in the container's log. So a load's progress goes straight to the client's terminal.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::parent_id;
use std::sync::{Mutex, OnceLock};

use allocator_lib::host::terminal;
use allocator_lib::{Process, Progress};
use rustix::fs::{fstat, stat};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use super::docker_clients::Clients;
use super::dockerd::Dockerd;
use super::watch::conmons_caller;
use crate::oci::Spec;
use crate::oci::docker::Record;
use crate::progress::has_room;

/// For the container `id`. Nobody is looked for until there is something to say.
pub(super) fn progress(spec: &Spec, id: &str) -> Progress {
    let (docker, terminal) = (Mutex::new(Record::of(spec, id)), OnceLock::new());
    Progress::new(move |line| {
        let find = || starters_terminal(docker.lock().ok()?.take());
        if let Some(terminal) = terminal.get_or_init(find) {
            // The client may have put it in raw mode already.
            let _ = rustix::io::write(terminal, format!("devlease: {line}\r\n").as_bytes());
        }
    })
}

/// Prints a hook's last `message` on the stderr of Podman or of the runtime, if they drop the hook's own.
pub fn report_if_dropped(message: &str) {
    let is_dropped = fstat(io::stderr()).ok().zip(stat("/dev/null").ok());
    let stderr = is_dropped.filter(|(ours, null)| ours.st_rdev == null.st_rdev).and_then(|_| {
        let caller = Process::with_pid(conmons_caller().unwrap_or_else(parent_id)).ok()?;
        pidfd_getfd(caller.watch()?, 2, PidfdGetfdFlags::empty()).ok()
    });
    if let Some(stderr) = stderr.filter(|it| has_room(it)) {
        let end = if rustix::termios::isatty(&stderr) { "\r\n" } else { "\n" };
        let _ = rustix::io::write(stderr, (message.replace('\n', end) + end).as_bytes());
    }
}

fn starters_terminal(docker: Option<Record>) -> Option<OwnedFd> {
    let of = |pid| terminal::stderr_of(&Process::with_pid(pid).ok()?);
    if let Some(record) = docker {
        return of(Clients::new(Dockerd::find(record.data_root())?, record).sole_starter()?);
    }
    // Without conmon, it is the wrapper itself, or the runtime or Podman that has called a hook.
    conmons_caller().into_iter().chain([std::process::id()]).chain([parent_id()]).find_map(of)
}
