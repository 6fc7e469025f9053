//! Starts a program that nobody waits for, and that is no part of whoever has started it.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::libc;
use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, fork, setsid};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::cgroup;
use super::privilege::is_host_root;
use super::tool::PATH;

/// How the names of the cgroups that devlease makes for holders begin.
const HOLDERS: &str = "devlease-";

/// Starts the program `$2` as a service, for `$1` seconds at most. That outlasts the unit that we run
/// in, and is free of its sandbox, in which no mail could be sent. systemd 252 refuses the plainer
/// `StandardInputText`.
const AS_SERVICE: &str = r#"exec systemd-run --quiet --collect --description="devlease notify" \
    --property=StandardInputData="$(base64 -w0)" --property=SyslogIdentifier=devlease-notify \
    --property=RuntimeMaxSec="$1" --property=TimeoutStopSec=1 "$2""#;

/// Starts `program` with `input`, and returns at once. It is killed after `limit`, with its process
/// group. What it prints goes to `log` or, under systemd, to the journal.
pub(crate) fn start(program: &Path, input: &[u8], limit: Duration, log: File) -> io::Result<()> {
    let (mut command, seconds) = (Command::new("timeout"), limit.as_secs_f64().to_string());
    command.args(["-s", "KILL", &seconds]);
    let has_systemd = is_host_root() && Path::new("/run/systemd/system").is_dir();
    if has_systemd {
        command.args(["sh", "-c", AS_SERVICE, "sh", &seconds]);
    }
    // A file, not a pipe: a program that never reads its input can't block us.
    let mut stdin = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
    stdin.write_all(input).and_then(|()| stdin.rewind())?;
    command.arg(program).env_clear().env("PATH", PATH).env("LC_ALL", "C.UTF-8").current_dir("/");
    command.stdin(stdin).stdout(Stdio::from(log.try_clone()?)).stderr(log);
    let exits: Vec<_> =
        cgroup::folders(std::process::id()).iter().map(|it| way_out(it, has_systemd)).collect();
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || break_away(&exits)) };
    command.spawn()?.wait().map(drop)
}

/// If the cgroup `folder` is a holder's or inside one, the `cgroup.procs` of those above that, the
/// nearest first. One that has controllers for its children takes no process. `to_the_top` leads out
/// of every unit, which systemd could stop before it has heard of the service.
fn way_out(folder: &Path, to_the_top: bool) -> Vec<File> {
    let open = |it: &Path| File::options().write(true).open(it.join("cgroup.procs")).ok();
    if to_the_top {
        return Vec::from_iter(folder.ancestors().filter_map(open).last());
    }
    let is_holders =
        |it: &&Path| it.file_name().is_some_and(|it| it.to_string_lossy().starts_with(HOLDERS));
    let above = folder.ancestors().filter(is_holders).last().and_then(Path::parent);
    above.into_iter().flat_map(Path::ancestors).filter_map(open).collect()
}

/// Returns in a grandchild, which init is left to reap.
pub(super) fn break_away(exits: &[Vec<File>]) -> io::Result<()> {
    for files in exits {
        let _ = files.iter().find(|file| rustix::io::write(file, b"0").is_ok());
    }
    // This limit is what marks a holder's lineage.
    let locks = getrlimit(Resource::Locks);
    setrlimit(Resource::Locks, Rlimit { current: locks.maximum, ..locks })?;
    setsid()?;
    // SAFETY: this process has one thread, and both sides go on with system calls alone. The flag
    // closes no descriptor before the exec.
    unsafe {
        if let ForkResult::Parent { .. } = fork()? {
            libc::_exit(0);
        }
        // An engine waits for the end of the pipes that it has given us. The flag is Linux 5.11's.
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
            for fd in 3..getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 16) {
                libc::syscall(libc::SYS_fcntl, fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_program_that_hangs_is_killed_with_its_children() {
        let (mut printed, log) = io::pipe().unwrap();
        let (script, limit) = (b"sleep 100 && echo survived & wait\n", Duration::from_millis(300));
        start(Path::new("/bin/sh"), script, limit, OwnedFd::from(log).into()).unwrap();
        let mut text = String::new();
        // The pipe ends when the last of them has.
        printed.read_to_string(&mut text).unwrap();
        assert_eq!(text, "");
    }
}
