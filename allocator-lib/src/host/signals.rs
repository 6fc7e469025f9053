//! Signals that reach the process that was meant, and never a later one with its PID.

use std::fs;

use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use super::process::Liveness;
use crate::model::{EndSignal, Process};

impl From<EndSignal> for Signal {
    fn from(signal: EndSignal) -> Self {
        match signal {
            EndSignal::Term => Self::TERM,
            EndSignal::Int => Self::INT,
            EndSignal::Hup => Self::HUP,
            EndSignal::Quit => Self::QUIT,
            EndSignal::Usr1 => Self::USR1,
            EndSignal::Usr2 => Self::USR2,
            EndSignal::Kill => Self::KILL,
        }
    }
}

impl Process {
    /// Sends `signal`, if it still runs. One that can't be signalled shows by staying alive.
    pub(crate) fn signal(&self, signal: Signal) {
        let Some(pid) = self.raw() else { return };
        let pidfd = pidfd_open(pid, PidfdFlags::empty());
        if self.liveness() == Liveness::Alive {
            let _ = match pidfd {
                Ok(pidfd) => pidfd_send_signal(pidfd, signal),
                Err(Errno::SRCH) => return,
                // Linux has had pidfds since 5.3.
                Err(_) => kill_process(pid, signal),
            };
        }
    }

    /// Whether the kernel would drop `signal`, as it does for the first process of a PID namespace
    /// that has made no provision for it. See pid_namespaces(7).
    pub(crate) fn is_deaf_to(&self, signal: Signal) -> bool {
        let read = |file| fs::read(format!("/proc/{}/{file}", self.pid())).unwrap_or_default();
        let by_masks = || is_unprepared_init(&String::from_utf8_lossy(&read("status")), signal);
        // An init such as tini blocks its signals, but that doesn't show while it waits for one.
        let may_await_it = || {
            let call = read("syscall");
            call.is_empty()
                || call.starts_with(format!("{} ", nix::libc::SYS_rt_sigtimedwait).as_bytes())
        };
        signal != Signal::KILL && by_masks() && !may_await_it() && by_masks()
    }
}

fn is_unprepared_init(status: &str, signal: Signal) -> bool {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let lacks_it = |name| {
        let mask = field(name).and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
        mask.is_some_and(|mask| mask & 1 << (signal.as_raw() - 1) == 0)
    };
    field("NSpid:").and_then(|pids| pids.split_ascii_whitespace().next_back()) == Some("1")
        && ["SigCgt:", "SigBlk:", "SigIgn:"].into_iter().all(lacks_it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_proc_status() {
        let seed = "NSpid:\t70\t1\nSigBlk:\t0000\nSigIgn:\t0004\nSigCgt:\t0002\n";
        devlease_fuzz::seeds([seed]).text(|status| is_unprepared_init(status, Signal::TERM));
    }
}
