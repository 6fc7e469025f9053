//! Runs a vendor's program beside one holder, in a cgroup and a folder that go with the lease.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{Gid, Signal, Uid};
use rustix::thread;

use super::cgroup::{self, FREEZER_MOUNT};
use super::detached::break_away;
use super::tool::PATH;
use crate::model::{Lease, LeaseId, MountEdit, OwnCgroup, Process};

const SHM: &str = "/dev/shm";
/// The folder in the holder's [`SHM`] in which it meets the program.
const MEETING_PLACE: &str = ".devlease";

const PAUSE: Duration = Duration::from_millis(5);
/// How long the killed program gets to leave its devices.
const DYING: Duration = Duration::from_secs(10);

/// A program that stays in the foreground.
#[derive(Debug, Clone)]
pub struct Program {
    /// Its file.
    pub path: PathBuf,
    /// Its arguments.
    pub args: Vec<String>,
    /// Its variables, besides `PATH`.
    pub env: BTreeMap<String, String>,
}

/// Where and as whom a lease's program runs.
pub(crate) struct Home {
    /// It has no inode yet.
    pub(crate) cgroup: OwnCgroup,
    folder: PathBuf,
    on_host: bool,
    user: Option<User>,
}

/// An ordinary user.
#[derive(Clone)]
struct User {
    uid: u32,
    /// Theirs, or the subordinate one of their container.
    runs_as: Uid,
    /// The primary one comes last.
    groups: Vec<Gid>,
}

impl Home {
    /// The cgroup lies directly below that of the fence, so the program is no part of whatever has
    /// started the holder.
    pub(crate) fn of(lease: &Lease, fence_cgroup: Option<&Path>) -> Self {
        let parent = fence_cgroup.or(cgroup::v2_root());
        let path = parent.unwrap_or(FREEZER_MOUNT.as_ref()).join(name(&lease.id));
        let user = lease.caller.as_ref().filter(|caller| !caller.is_root).map(|caller| User {
            uid: caller.uid,
            runs_as: Uid::from_raw(lease.owner.runs_as.unwrap_or(caller.uid)),
            groups: caller.gids.iter().copied().map(Gid::from_raw).collect(),
        });
        Self {
            cgroup: OwnCgroup { path, inode: 0, is_v1: parent.is_none(), is_made: true },
            folder: folder(&lease.id),
            on_host: lease.owner.is_on_host(),
            user,
        }
    }

    /// The folder for sockets, by the path that both the holder and the program know.
    pub(crate) fn meeting_place(&self) -> PathBuf {
        if self.on_host { self.shm() } else { SHM.into() }.join(MEETING_PLACE)
    }

    /// What gives a container the program's /dev/shm.
    pub(crate) fn mount(&self) -> Option<MountEdit> {
        let options = ["nosuid", "nodev"].map(String::from).into();
        let mount =
            MountEdit { read_only: false, options, ..MountEdit::read_only(self.shm(), SHM) };
        (!self.on_host).then_some(mount)
    }

    fn shm(&self) -> PathBuf {
        self.folder.join("shm")
    }

    /// Starts `program`, and returns its cgroup once it has made the file `ready`.
    pub(crate) fn start(
        &self,
        program: &Program,
        ready: &str,
        deadline: Instant,
    ) -> Result<OwnCgroup> {
        let path = &self.cgroup.path;
        let inode = fs::create_dir(path).and_then(|()| Ok(path.metadata()?.ino()));
        let inode = inode.with_context(|| format!("cannot make the cgroup {}", path.display()))?;
        let (cgroup, name) = (OwnCgroup { inode, ..self.cgroup.clone() }, program.path.display());
        self.make_folders().with_context(|| format!("cannot make {}", self.folder.display()))?;
        self.spawn(program).with_context(|| format!("cannot run {name}"))?;
        while self.shm().join(MEETING_PLACE).join(ready).symlink_metadata().is_err() {
            ensure!(!cgroup.pids().is_empty(), "{name} ended as soon as it had started");
            ensure!(Instant::now() < deadline, "{name} was not ready within the pool's timeout");
            std::thread::sleep(PAUSE);
        }
        Ok(cgroup)
    }

    /// The outermost keeps other users out. Within it, a container may have any number of users.
    fn make_folders(&self) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(&self.folder)?;
        for inner in [self.shm(), self.shm().join(MEETING_PLACE)] {
            fs::create_dir(&inner)?;
            fs::set_permissions(inner, Permissions::from_mode(0o1777))?;
        }
        Ok(())
    }

    fn spawn(&self, program: &Program) -> io::Result<()> {
        let mut command = Command::new(&program.path);
        command.args(&program.args).env_clear().env("PATH", PATH).envs(&program.env);
        command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let members = File::options().write(true).open(self.cgroup.path.join("cgroup.procs"))?;
        let shm = CString::new(self.shm().into_os_string().into_vec())?;
        let (shm, user) = ((!self.on_host).then_some(shm), self.user.clone());
        let prepare = move || {
            rustix::io::write(&members, b"0")?;
            shm.as_ref().map_or(Ok(()), use_as_shm)?;
            user.as_ref().map_or(Ok(()), User::become_them)?;
            break_away(&[])
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(prepare) };
        // Root mounts nothing from a folder that is already a user's.
        let hand_over = || chown(&self.folder, self.user.as_ref().map(|user| user.uid), None);
        if self.on_host {
            hand_over()?;
        }
        command.spawn()?.wait().and_then(|_| hand_over())
    }
}

impl User {
    fn become_them(&self) -> io::Result<()> {
        let gid = self.groups.last().copied().unwrap_or(Gid::from_raw(65534));
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        Ok(thread::set_thread_res_uid(self.runs_as, self.runs_as, self.runs_as)?)
    }
}

/// A container writes there too, so no link or node in it may lead the program to the host's files.
fn use_as_shm(folder: &CString) -> io::Result<()> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
    mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount::mount_bind(folder.as_c_str(), c"/dev/shm")?;
    let plain = MountFlags::NOSYMFOLLOW | MountFlags::NODEV | MountFlags::NOSUID;
    Ok(mount::mount_remount(c"/dev/shm", MountFlags::BIND | plain, c"")?)
}

/// Kills the program of `lease` and all that it has started, and removes what it had. It can be repeated.
pub(crate) fn stop(lease: &Lease) {
    let Some(OwnCgroup { path, .. }) = &lease.access.limiter else { return };
    let deadline = Instant::now() + DYING;
    while fs::remove_dir(path).is_err() && path.exists() {
        if Instant::now() >= deadline {
            log::warn!("what has limited {} would not die: see {}", lease.owner, path.display());
            break;
        }
        let members = cgroup::members(path).into_iter().filter_map(|it| Process::with_pid(it).ok());
        // A PID may have passed to another process since it was read.
        let members: Vec<_> = members.collect();
        let still = cgroup::members(path);
        members
            .iter()
            .filter(|it| still.contains(&it.pid()))
            .for_each(|it| it.signal(Signal::KILL));
        std::thread::sleep(PAUSE);
    }
    let _ = fs::remove_dir_all(folder(&lease.id));
}

fn name(lease: &LeaseId) -> String {
    format!("devlease-limiter-{lease}")
}

fn folder(lease: &LeaseId) -> PathBuf {
    Path::new(SHM).join(name(lease))
}
