//! The process between us and a tool, which ends all that the tool has started, even after our death.
//!
//! It is a subreaper, so a process that detaches from the tool becomes its child. It lasts only as
//! long as the tool. It is forked from a process with threads and runs no new program, so nothing
//! here may allocate or take a lock.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal, kill, killpg};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{ForkResult, Pid, alarm, fork, getpid, getppid, setsid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{fcntl_dupfd_cloexec, retry_on_intr};
use rustix::process::{Resource, WaitId, WaitIdOptions, WaitIdStatus, WaitOptions, getrlimit};

/// Has a supervisor end its tool now. Its own alarm sends the same.
pub(super) const END: Signal = Signal::SIGALRM;

/// Tells a supervisor that we have died.
const ORPHANED: Signal = Signal::SIGHUP;

pub(super) struct Supervisor {
    parent: Pid,
    deadline: Instant,
    /// With these the tool is changing a device, and may go on without us until the deadline.
    kept: Option<Kept>,
}

/// The work lock, and the ends of the tool's two pipes that are read. The tool never gets the lock,
/// since a daemon that it leaves would keep it. Without the pipes, its next line would kill it.
pub(super) struct Kept([OwnedFd; 3]);

impl Kept {
    pub(super) fn copy(lock: &File, [stdout, stderr]: [&PipeReader; 2]) -> io::Result<Self> {
        // None is one of the three that they will replace.
        let copy = |fd: BorrowedFd<'_>| fcntl_dupfd_cloexec(fd, 3);
        Ok(Self([copy(lock.as_fd())?, copy(stdout.as_fd())?, copy(stderr.as_fd())?]))
    }
}

impl Supervisor {
    pub(super) fn new(deadline: Instant, kept: Option<Kept>) -> Self {
        Self { parent: getpid(), deadline, kept }
    }

    /// Makes this new process the supervisor, and returns only in its child, which is to be the tool.
    pub(super) fn split(&self) -> io::Result<()> {
        setsid()?;
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        prctl::set_child_subreaper(true)?;
        prctl::set_pdeathsig(ORPHANED)?;
        // SAFETY: this process has one thread, and both sides go on with system calls alone.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            self.supervise(child);
        }
        setsid()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(mask.thread_set_mask()?)
    }

    fn supervise(&self, tool: Pid) -> ! {
        // Under our name, whoever kills us by it would kill a load too.
        let _ = prctl::set_name(c"tool-supervisor");
        self.close_all_but_the_kept();
        let left = self.deadline.saturating_duration_since(Instant::now()).as_secs();
        alarm::set(u32::try_from(left).unwrap_or(u32::MAX).saturating_add(1));
        let status = self.await_end(tool);
        // The tool is not reaped yet, so its id still names its own group.
        let _ = killpg(tool, Signal::SIGKILL);
        // A daemon that a tool has left on purpose stays, if we are there to use it.
        if status.and_then(|status| status.exit_status()) != Some(0) || self.is_orphan() {
            let _ = kill(tool, Signal::SIGKILL);
            kill_descendants();
        }
        let _ = waitpid(tool, None);
        end_as(status)
    }

    /// How the tool ended, or `None` if it has to be killed.
    fn await_end(&self, tool: Pid) -> Option<WaitIdStatus> {
        let id = rustix::process::Pid::from_raw(tool.as_raw())?;
        let signals = SigSet::from_iter([END, ORPHANED, Signal::SIGCHLD]);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        loop {
            // To a tool that waits for its daemon to go, a zombie would look alive.
            while let Some(pid) = peek(Id::All).ok().flatten().filter(|pid| *pid != tool) {
                let _ = waitpid(pid, None);
            }
            if let Some(status) = rustix::process::waitid(WaitId::Pid(id), options).ok()? {
                return Some(status);
            }
            if self.is_orphan() {
                self.kept.as_ref()?;
                discard_output_until(&signals);
            }
            if signals.wait().ok()? == END {
                return None;
            }
        }
    }

    fn is_orphan(&self) -> bool {
        getppid() != self.parent
    }

    /// Our locks and pipes must close when we die, and `spawn` waits for one of them to close.
    fn close_all_but_the_kept(&self) {
        // SAFETY: the descriptors' owners are never used or dropped again, as we never return.
        unsafe {
            let mut first = 0;
            for fd in self.kept.iter().flat_map(|kept| &kept.0) {
                libc::dup2(fd.as_raw_fd(), first);
                first += 1;
            }
            // Linux has this call since 5.9.
            if libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) != 0 {
                let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
                for fd in u64::from(first.cast_unsigned())..limit.min(1 << 16) {
                    libc::syscall(libc::SYS_close, fd);
                }
            }
        }
    }
}

/// Reads the [`Kept`] pipes in place of our dead parent, until one of `signals` is pending.
fn discard_output_until(signals: &SigSet) {
    let Ok(pending) = SignalFd::new(signals) else { return };
    // SAFETY: the supervisor has put the pipes there, and never closes them.
    let mut pipes = [1, 2].map(|fd| Some(unsafe { BorrowedFd::borrow_raw(fd) }));
    loop {
        let watched = [None, pipes[0], pipes[1]].map(|pipe| pipe.unwrap_or(pending.as_fd()));
        let mut fds = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        if retry_on_intr(|| poll(&mut fds, None)).is_err() || !fds[0].revents().is_empty() {
            return;
        }
        for (pipe, _) in pipes.iter_mut().zip(&fds[1..]).filter(|(_, fd)| !fd.revents().is_empty())
        {
            pipe.take_if(|pipe| matches!(rustix::io::read(pipe, &mut [0; 4096]), Ok(0) | Err(_)));
        }
    }
}

/// One of these children that has ended, and stays unreaped. It fails if we have no such child.
fn peek(children: Id<'_>) -> nix::Result<Option<Pid>> {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    Ok(waitid(children, flags)?.pid())
}

/// Kills our children, and theirs as they become ours, and returns when all are dead.
fn kill_descendants() {
    let mut list = [0; 4096];
    loop {
        let file = rustix::fs::open(c"/proc/thread-self/children", OFlags::RDONLY, Mode::empty());
        let length = file.and_then(|file| rustix::io::read(file, &mut list)).unwrap_or(0);
        let words = str::from_utf8(&list[..length]).unwrap_or_default().split(' ');
        for pid in words.filter_map(|word| word.parse().ok()).map(Pid::from_raw) {
            // The last number may be cut short, and /proc may be another PID namespace's.
            if peek(Id::Pid(pid)).is_ok() {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
        // A kernel without that file leaves us only the tool's group, which is killed already.
        let options = if length == 0 { WaitOptions::NOHANG } else { WaitOptions::empty() };
        if !matches!(rustix::process::wait(options), Ok(Some(_))) {
            return;
        }
    }
}

/// Ends this process as the tool ended, so that its parent needn't know the two apart.
fn end_as(status: Option<WaitIdStatus>) -> ! {
    let code = status.and_then(|status| status.exit_status());
    if code.is_none() {
        let number = status.and_then(|status| status.terminating_signal());
        let fatal = number.and_then(|n| Signal::try_from(n).ok()).unwrap_or(Signal::SIGKILL);
        let _ = prctl::set_dumpable(false);
        // SAFETY: the default action runs no code of ours.
        let _ = unsafe { signal::signal(fatal, SigHandler::SigDfl) };
        let _ = kill(getpid(), fatal);
        let _ = SigSet::from(fatal).thread_unblock();
    }
    // SAFETY: it runs no handlers, and flushes none of the buffers that are our parent's.
    unsafe { libc::_exit(code.unwrap_or(1)) }
}
