//! One call of a program, and the kill that may land in it.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use test_bundles::PROGRAMS;

use super::{DEADLINE, Worker};
use crate::log;

pub(super) struct Call {
    kind: String,
    child: Child,
    pidfd: OwnedFd,
    stderr: File,
    /// Whether it, or a hook below it, has been sent SIGKILL.
    pub(super) was_hit: bool,
    /// The line for a kill of the program itself, which counts only if that wasn't ending anyway.
    fatal_kill: Option<String>,
}

/// Whom a kill is meant for.
#[derive(Clone, Copy)]
pub(super) enum Victim {
    Program,
    Hook,
    BrokersWorkers,
    Broker,
}

/// How a call has ended.
#[derive(Debug)]
pub(super) enum End {
    Done,
    /// By a kill, which may have been meant for another user of the broker.
    Cut,
    Failed(String),
}

impl Worker<'_> {
    /// Starts `command`. It counts as an operation if it is one of devlease's programs.
    pub(super) fn call(&self, kind: &str, mut command: Command) -> Call {
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC).expect("a file"));
        let child = command.stderr(stderr.try_clone().expect("dup")).spawn().expect(kind);
        let is_ours = Path::new(command.get_program()).starts_with(PROGRAMS);
        self.storm.calls.fetch_add(is_ours.into(), Ordering::Relaxed);
        let (verb, args) = (if is_ours { "call" } else { "note" }, command.get_args());
        log(format!("{verb} {kind}: process {} {:?}", child.id(), Vec::from_iter(args)));
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).expect("a pidfd");
        Call { kind: kind.into(), child, pidfd, stderr, was_hit: false, fatal_kill: None }
    }

    /// Runs `command` to its end, unless one of `victims` is killed in it.
    pub(super) fn run(&mut self, kind: &str, command: Command, victims: &[Victim]) -> End {
        let mut call = self.call(kind, command);
        self.strike(&mut call, "", victims, None);
        call.end()
    }

    /// Every other time, kills one of `victims` at a random moment of this `stage` of the call. That
    /// lasts until the call ends or `until` can be read.
    pub(super) fn strike(
        &mut self,
        call: &mut Call,
        stage: &str,
        victims: &[Victim],
        until: Option<BorrowedFd<'_>>,
    ) {
        if victims.is_empty() || self.one_in(2) {
            return;
        }
        let victim = victims[self.below(victims.len().try_into().expect("a few")) as usize];
        let (kind, mut thousandths) =
            (format!("{}{stage}, {}", call.kind, victim.name()), self.below(1000));
        let ends: Vec<_> = until.into_iter().chain([call.pidfd.as_fd()]).collect();
        let mut count = 0;
        while self.is_in_time(&kind, thousandths, &ends) {
            count = match victim {
                Victim::Program => kill(&call.pidfd).into(),
                Victim::Hook => kill_hook(call.child.id()).into(),
                Victim::BrokersWorkers => self.storm.broker.kill_workers(),
                Victim::Broker => {
                    self.storm.broker.kill_and_restart();
                    1
                }
            };
            // A hook is there for only a small part of the call, so it is looked for again.
            if count > 0 || !matches!(victim, Victim::Hook) {
                break;
            }
            thousandths = 1000;
        }
        call.was_hit |= count > 0 && matches!(victim, Victim::Program | Victim::Hook);
        let line = format!("kill {kind}: process {}", call.child.id());
        match victim {
            Victim::Program if count > 0 => call.fatal_kill = Some(line),
            _ => (0..count).for_each(|_| log(&line)),
        }
    }

    /// Waits for a part of the reach of this `kind` of kill, and returns whether none of `ends` has come.
    fn is_in_time(&self, kind: &str, thousandths: u32, ends: &[BorrowedFd<'_>]) -> bool {
        let reaches = || self.storm.reach.lock().expect("the reaches");
        let reach = *reaches().entry(kind.into()).or_insert(Duration::from_millis(10));
        let is_in_time = !is_ready(ends, reach * thousandths / 1000);
        // This settles where one kill in four comes too late, so that kills land all through a
        // call on a machine of any speed.
        reaches().insert(kind.into(), reach.mul_f64(if is_in_time { 1.1 } else { 0.75 }));
        is_in_time
    }
}

impl Victim {
    fn name(self) -> &'static str {
        match self {
            Self::Program => "the program",
            Self::Hook => "its hook",
            Self::BrokersWorkers => "a worker",
            Self::Broker => "the broker",
        }
    }
}

impl Call {
    pub(super) fn end(mut self) -> End {
        let (kind, was_hit) = (&self.kind, self.was_hit);
        let pid = self.child.id();
        assert!(is_ready(&[self.pidfd.as_fd()], DEADLINE), "{kind} hangs, as process {pid}");
        let status = self.child.wait().expect("reap a child");
        let said = self.stderr.rewind().and_then(|()| io::read_to_string(&self.stderr));
        let said = said.expect("read its stderr");
        let report = format!("{kind}, process {pid}, ended with {status} {said}");
        log(format!("note {report}"));
        let was_killed = status.signal() == Some(Signal::KILL.as_raw());
        self.fatal_kill.iter().filter(|_| was_killed).for_each(log);
        // crun 1.8 dies of writing to a hook that has been killed.
        let has_lost_hook = was_hit && status.signal() == Some(Signal::PIPE.as_raw());
        let has_crashed = status.signal().is_some() && !was_killed && !has_lost_hook;
        assert!(
            !said.contains("panicked at") && (!has_crashed || kind.ends_with("run")),
            "{report}"
        );
        match status.success() {
            true => End::Done,
            false if was_hit || (kind.starts_with("user") && said.contains("the broker")) => {
                End::Cut
            }
            false => End::Failed(report),
        }
    }
}

impl End {
    /// Whether the call was done. It may have been cut short, but must not have failed by itself.
    #[track_caller]
    pub(super) fn is_done(&self) -> bool {
        if let Self::Failed(report) = self {
            panic!("{report}");
        }
        matches!(self, Self::Done)
    }
}

pub(super) fn installed(program: &str) -> Command {
    Command::new(Path::new(PROGRAMS).join(program))
}

/// `devlease`, by root or an ordinary user.
pub(super) fn devlease(user: Option<u32>, args: &[&str]) -> Command {
    let mut command = installed("devlease");
    if let Some(uid) = user {
        command.uid(uid).gid(uid);
    }
    command.args(args);
    command
}

/// Waits at most `time` for one of `files` to be readable, or for a process behind one to end.
pub(super) fn is_ready(files: &[BorrowedFd<'_>], time: Duration) -> bool {
    let mut files: Vec<_> = files.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    poll(&mut files, Some(&time.try_into().expect("a short time"))).expect("poll") > 0
}

/// Returns whether the process was still running.
pub(super) fn kill(pidfd: &OwnedFd) -> bool {
    !is_ready(&[pidfd.as_fd()], Duration::ZERO) && pidfd_send_signal(pidfd, Signal::KILL).is_ok()
}

/// Each comes with a pidfd that is surely its own, as it is still listed after that was opened.
pub(super) fn children(parent: u32) -> Vec<(u32, OwnedFd)> {
    let list = || -> Vec<u32> {
        let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        let lists: String =
            threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
        lists.split_whitespace().flat_map(str::parse).collect()
    };
    let open = |pid: u32| {
        Some((pid, pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?))
    };
    let mut found: Vec<_> = list().into_iter().filter_map(open).collect();
    let still = list();
    found.retain(|(pid, _)| still.contains(pid));
    found
}

fn kill_hook(above: u32) -> bool {
    children(above).iter().any(|(pid, pidfd)| match fs::read(format!("/proc/{pid}/comm")) {
        Ok(name) if name == b"devlease-hook\n" => kill(pidfd),
        _ => kill_hook(*pid),
    })
}
