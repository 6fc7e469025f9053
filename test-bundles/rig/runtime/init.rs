//! A container's first process, from its birth to its workload.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::process::Pid;
use serde_json::Value;

use super::variables;
use crate::{items, text};

/// Moving a process there afterwards would wait for every CPU.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Returns when the process has its mounts. It goes on after a byte from the pipe, and another from
/// any FIFO `start`. It ends if the pipe is closed before.
pub(super) fn spawn(
    spec: &Value,
    bundle: &Path,
    cgroup: &Path,
    start: Option<File>,
) -> Result<(Pid, PipeWriter)> {
    let ((mut is_ready, ready), (may_go_on, go_on)) = (io::pipe()?, io::pipe()?);
    let has_own_pids = items(&spec["linux"]["namespaces"]).iter().any(|it| it["type"] == "pid");
    let namespaces = libc::CLONE_NEWNS | if has_own_pids { libc::CLONE_NEWPID } else { 0 };
    let Some(pid) = fork_into(&File::open(cgroup)?, namespaces)? else {
        drop(go_on);
        let root = bundle.join(text(&spec["root"]["path"]));
        let Err(error) = live(spec, &root, ready, may_go_on, start);
        eprintln!("rig: init: {error:#}");
        std::process::exit(1);
    };
    drop(ready);
    is_ready.read_exact(&mut [0]).context("the container's process has ended")?;
    Ok((pid, go_on))
}

#[expect(unsafe_code, reason = "no crate has clone3")]
fn fork_into(cgroup: &File, namespaces: i32) -> Result<Option<Pid>> {
    // The kernel's `struct clone_args`, with its `flags`, `exit_signal` and `cgroup`.
    let mut args = [0; 11];
    args[0] = u64::try_from(namespaces)? | CLONE_INTO_CGROUP;
    args[4] = libc::SIGCHLD.try_into()?;
    args[10] = cgroup.as_raw_fd().try_into()?;
    // SAFETY: Without CLONE_VM or a stack this is a fork, and the runtime has only one thread.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) };
    ensure!(pid >= 0, "cannot clone: {}", io::Error::last_os_error());
    Ok(Pid::from_raw(pid.try_into()?))
}

fn live(
    spec: &Value,
    root: &Path,
    mut ready: PipeWriter,
    mut may_go_on: PipeReader,
    start: Option<File>,
) -> Result<Infallible> {
    furnish(spec, root)?;
    ready.write_all(b"\n")?;
    may_go_on.read_exact(&mut [0])?;
    rustix::process::chroot(root)?;
    std::env::set_current_dir("/")?;
    start.map_or(Ok(()), |mut fifo| fifo.read_exact(&mut [0]))?;
    let args: Vec<_> = items(&spec["process"]["args"]).iter().map(text).collect();
    let env = variables(&spec["process"]["env"]);
    Err(Command::new(args[0]).args(&args[1..]).env_clear().envs(env).exec().into())
}

/// The root is an empty tmpfs, with the spec's bound folders and its nodes.
fn furnish(spec: &Value, root: &Path) -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("root", root, "tmpfs", MountFlags::empty(), None)?;
    let inside = |path: &Value| root.join(text(path).trim_start_matches('/'));
    let is_bound = |it: &&Value| items(&it["options"]).iter().any(|it| text(it).ends_with("bind"));
    for entry in items(&spec["mounts"]).iter().filter(is_bound) {
        let target = inside(&entry["destination"]);
        fs::create_dir_all(&target)?;
        mount_bind(text(&entry["source"]), target).with_context(|| format!("mount {entry}"))?;
    }
    for node in items(&spec["linux"]["devices"]) {
        let number = |part: &str| serde_json::from_value(node[part].clone());
        let (path, number) = (inside(&node["path"]), makedev(number("major")?, number("minor")?));
        fs::create_dir_all(path.with_file_name(""))?;
        mknodat(CWD, path, FileType::CharacterDevice, Mode::RWXU, number)?;
    }
    Ok(())
}
