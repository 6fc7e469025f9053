//! Shows a container's load to whoever has started it.
//!
//! Engines show nothing of a runtime or a hook until it has ended, and a runtime's own output would land
//! in the container's log. So the lines go straight to the terminal of the engine's client.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, OnceLock};

use allocator_lib::host::terminal;
use allocator_lib::{Process, Progress};

use super::docker_clients::Clients;
use super::dockerd::Dockerd;
use super::watch::conmons_caller;
use crate::oci::docker::Record;
use crate::oci::{Spec, ancestors};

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

fn starters_terminal(docker: Option<Record>) -> Option<OwnedFd> {
    let of = |pid| terminal::stderr_of(&Process::with_pid(pid).ok()?);
    if let Some(record) = docker {
        return of(Clients::new(Dockerd::find(record.data_root())?, record).sole_starter()?);
    }
    // Without conmon, it is the wrapper itself, or the runtime or Podman that has called a hook.
    conmons_caller().into_iter().chain([std::process::id()]).chain(ancestors().take(1)).find_map(of)
}
