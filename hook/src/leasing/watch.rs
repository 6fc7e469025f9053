//! Ends the wait of a request that nobody wants any more.
//!
//! Engines and runtimes leave their children running when they are killed. A parent-death signal
//! won't do: it follows the parent's thread, and Go ends threads as it likes.

use std::fs;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use allocator_lib::{Cancel, Owner, Process};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use rustix::time::{ClockId, clock_gettime};

use super::descriptors::{open_files, peer_of};
use super::docker_clients::Clients;
pub use super::docker_command::is_ending_signal;
use super::dockerd::Dockerd;
use crate::oci::ancestors;
use crate::oci::docker::Record;

/// The shortest pause between two looks for the signs that wake nobody.
const PAUSE: Duration = Duration::from_millis(250);

/// A pause is at least this many times as long as the look before it, since many may be waiting.
const IDLE_SHARE: u32 = 500;

const GONE: &str = "whoever asked for its container has gone";

/// The reason when the runtime's `delete` or `kill` ends a wait.
pub const DELETED: &str = "its container was deleted or killed";

/// The signs of which any one ends a wait.
#[derive(Default)]
pub struct CancelSigns {
    /// Each becomes readable when a process exits.
    exits: Vec<OwnedFd>,
    /// Whether our output is for the caller, which may be behind a script.
    has_reader: bool,
    /// It goes when the container is deleted.
    file: Option<PathBuf>,
    docker: Option<Clients>,
}

impl CancelSigns {
    /// Those for a hook that asks for `owner`.
    pub fn of_hook(owner: &Owner) -> Self {
        let init = owner.life.process();
        // A forced `delete` in mid-creation kills nothing, and only removes the runtime's folder.
        // The FIFO on which the container's first process will await `start` lies in that.
        let fifo = init.and_then(|init| {
            let (fd, _) = open_files(init.pid()).find(|(_, path)| path.ends_with("exec.fifo"))?;
            Some(format!("/proc/{}/fd/{fd}", init.pid()).into())
        });
        let exits = init.and_then(|init| init.watch()).into_iter().collect();
        Self { exits, has_reader: true, file: fifo, docker: None }.or_callers_exit()
    }

    /// The removal of `file`.
    pub fn removal_of(file: PathBuf) -> Self {
        Self { file: Some(file), ..Self::default() }
    }

    /// Also the exit of our parent, or of an engine that has called by way of conmon.
    pub fn or_callers_exit(mut self) -> Self {
        self.exits.extend(
            [Some(parent_id()), conmons_caller()].into_iter().flatten().filter_map(exit_of),
        );
        self
    }

    /// Also what dockerd and its clients do, for a container of Docker's.
    pub(super) fn or_dockers(mut self, docker: Option<(Dockerd, Record)>) -> Self {
        let Some((dockerd, record)) = docker else { return self };
        self.exits.extend(dockerd.exit());
        Self { docker: Some(Clients::new(dockerd, record)), ..self }
    }

    /// Runs `wait`, and uses `cancel` at the first sign. There is a last look after it, since what
    /// frees a device may be the very shutdown that ends the wait.
    pub(super) fn during<T>(mut self, cancel: &Cancel, wait: impl FnOnce() -> T) -> io::Result<T> {
        // The first look notes who has started the container, so it must come before the queue.
        if let Some(why) = self.look() {
            cancel.cancel(why);
        }
        thread::scope(|scope| {
            let (ended, _end) = io::pipe()?;
            let watch = move || self.await_one(&ended).map(|why| cancel.cancel(why));
            thread::Builder::new().spawn_scoped(scope, watch)?;
            Ok(wait())
        })
    }

    fn await_one(mut self, ended: &PipeReader) -> Option<&'static str> {
        let (stdout, mut is_last) = (io::stdout(), false);
        loop {
            let began = cpu_time();
            match self.look() {
                None if !is_last => {}
                why => return why,
            }
            let pause = Timespec::try_from(PAUSE.max((cpu_time() - began) * IDLE_SHARE)).ok()?;
            let mut fds = vec![PollFd::new(ended, PollFlags::IN)];
            fds.extend(self.exits.iter().map(|exit| PollFd::new(exit, PollFlags::IN)));
            // A pipe without a reader is reported unasked.
            let output = self.has_reader.then(|| stdout.as_fd());
            fds.extend(output.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::empty())));
            let needs_looks = self.file.is_some() || self.docker.is_some();
            retry_on_intr(|| poll(&mut fds, needs_looks.then_some(&pause))).ok()?;
            if fds[1..].iter().any(|fd| !fd.revents().is_empty()) {
                return Some(GONE);
            }
            is_last = !fds[0].revents().is_empty();
        }
    }

    fn look(&mut self) -> Option<&'static str> {
        let is_removed = |file: &PathBuf| match fs::metadata(file) {
            Ok(found) => found.nlink() == 0,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if self.file.as_ref().is_some_and(is_removed) {
            return Some(DELETED);
        }
        self.docker.as_mut()?.look()
    }
}

/// conmon detaches itself from Podman or CRI-O, which awaits the outcome on a socket.
pub(super) fn conmons_caller() -> Option<u32> {
    let read = |pid, name| fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let conmon = ancestors().take(4).find(|pid| read(*pid, "comm").starts_with(b"conmon"))?;
    let environment = read(conmon, "environ");
    let environment = String::from_utf8_lossy(&environment);
    let fd =
        environment.split('\0').find_map(|it| it.strip_prefix("_OCI_SYNCPIPE=")?.parse().ok())?;
    peer_of(&pidfd_getfd(exit_of(conmon)?, fd, PidfdGetfdFlags::empty()).ok()?)
}

fn exit_of(pid: u32) -> Option<OwnedFd> {
    Process::with_pid(pid).ok()?.watch()
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
