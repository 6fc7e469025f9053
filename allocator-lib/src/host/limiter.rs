//! Runs a vendor's program beside one holder, in a cgroup and a folder that go with the lease.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Gid, Signal, Uid};
use rustix::thread;

use super::cgroup::{self, FREEZER_MOUNT};
use super::detached::break_away;
use super::tool::PATH;
use crate::model::{LEASE_DIR, Lease, MountEdit, OwnCgroup, Process};

const SHM: &str = "/dev/shm";
/// The folder for sockets: in the limiter's own folder, and in a container's [`LEASE_DIR`].
pub const MEETING_PLACE: &str = "limiter";
/// The file system that becomes a container's [`SHM`], beside that.
const NEW_SHM: &str = "shm";
/// What `statvfs` calls a mount that follows no link. Before Linux 5.10, asking for one does nothing.
const ST_NOSYMFOLLOW: u64 = 0x2000;

const PAUSE: Duration = Duration::from_millis(5);
/// How long a program that never gets ready holds up its sharer.
const STARTING: Duration = Duration::from_secs(10);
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

/// A container's /dev/shm, which the program must have too.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Shm {
    /// A folder of the host, as a pod's is. The container's mount stays as it is.
    Folder(PathBuf),
    /// A tmpfs that the runtime would make for it alone. One that is just like it is made in its place.
    New {
        /// Its option, such as `size=65536k`.
        size: Option<String>,
        /// Whether its files can't be run.
        noexec: bool,
    },
}

/// Where and as whom a lease's program runs.
pub(crate) struct Home {
    /// It has no inode yet.
    pub(crate) cgroup: OwnCgroup,
    folder: PathBuf,
    /// A process of the host has none of its own.
    shm: Option<Shm>,
    user: Option<User>,
}

/// An ordinary user.
#[derive(Clone)]
struct User {
    uid: u32,
    /// The primary one comes last.
    groups: Vec<Gid>,
}

impl Home {
    /// The cgroup lies directly below that of the fence, so the program is no part of whatever has
    /// started the holder.
    pub(crate) fn of(
        lease: &Lease,
        fence_cgroup: Option<&Path>,
        shm: Option<&Shm>,
    ) -> Result<Self> {
        let on_host = lease.owner.is_on_host();
        ensure!(on_host || shm.is_some(), "this container's {SHM} can't be shared with a daemon");
        let parent = fence_cgroup.or(cgroup::v2_root());
        let path = parent.unwrap_or(FREEZER_MOUNT.as_ref()).join(name(lease));
        let user = lease.caller.as_ref().filter(|caller| !caller.is_root).map(|caller| User {
            uid: caller.uid,
            groups: caller.gids.iter().copied().map(Gid::from_raw).collect(),
        });
        Ok(Self {
            cgroup: OwnCgroup { path, inode: 0, is_v1: parent.is_none(), is_made: true },
            folder: folder(lease),
            shm: shm.filter(|_| !on_host).cloned(),
            user,
        })
    }

    /// The folder for sockets, by the path that both the holder and the program know.
    pub(crate) fn meeting_place(&self) -> PathBuf {
        if self.shm.is_some() { Path::new(LEASE_DIR) } else { &self.folder }.join(MEETING_PLACE)
    }

    /// What a container needs to reach the program.
    pub(crate) fn mounts(&self) -> Vec<MountEdit> {
        let mount = |name, container: PathBuf, noexec: bool| {
            let options = ["nosuid", "nodev"].into_iter().chain(noexec.then_some("noexec"));
            let options = options.map(String::from).collect();
            let mount = MountEdit::read_only(self.folder.join(name), container);
            MountEdit { read_only: false, options, ..mount }
        };
        let sockets = mount(MEETING_PLACE, self.meeting_place(), true);
        match &self.shm {
            None => Vec::new(),
            Some(Shm::Folder(_)) => vec![sockets],
            Some(Shm::New { noexec, .. }) => vec![sockets, mount(NEW_SHM, SHM.into(), *noexec)],
        }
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
        let deadline = deadline.min(Instant::now() + STARTING);
        while self.folder.join(MEETING_PLACE).join(ready).symlink_metadata().is_err() {
            ensure!(!cgroup.pids().is_empty(), "{name} ended as soon as it had started");
            ensure!(Instant::now() < deadline, "{name} was not ready in time");
            std::thread::sleep(PAUSE);
        }
        Ok(cgroup)
    }

    /// The outermost keeps other users out. Within it, a container may have any number of users.
    fn make_folders(&self) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(&self.folder)?;
        let make = |name, size: Option<&str>| {
            let inner = self.folder.join(name);
            fs::create_dir(&inner)?;
            if self.shm.is_some() {
                let (flags, size) = (MountFlags::NOSUID | MountFlags::NODEV, size.unwrap_or(""));
                mount::mount("shm", &inner, "tmpfs", flags, CString::new(size)?.as_c_str())?;
            }
            fs::set_permissions(inner, Permissions::from_mode(0o1777))
        };
        if let Some(Shm::New { size, .. }) = &self.shm {
            make(NEW_SHM, size.as_deref())?;
        }
        make(MEETING_PLACE, Some("size=16m"))
    }

    fn spawn(&self, program: &Program) -> io::Result<()> {
        let mut command = Command::new(&program.path);
        command.args(&program.args).env_clear().env("PATH", PATH).envs(&program.env);
        command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let members = File::options().write(true).open(self.cgroup.path.join("cgroup.procs"))?;
        let (view, user) = (self.view()?, self.user.clone());
        let prepare = move || {
            rustix::io::write(&members, b"0")?;
            view.as_ref().map_or(Ok(()), View::enter)?;
            user.as_ref().map_or(Ok(()), User::become_them)?;
            break_away(&[])
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(prepare) };
        // Root mounts nothing from a folder that is a user's.
        let owner = self.user.as_ref().filter(|_| self.shm.is_none()).map(|user| user.uid);
        chown(&self.folder, owner, None)?;
        command.spawn()?.wait().map(drop)
    }

    fn view(&self) -> io::Result<Option<View>> {
        let shm = match &self.shm {
            None => return Ok(None),
            Some(Shm::Folder(folder)) => folder.clone(),
            Some(Shm::New { .. }) => self.folder.join(NEW_SHM),
        };
        DirBuilder::new().recursive(true).mode(0o755).create(LEASE_DIR)?;
        let text = |path: PathBuf| CString::new(path.into_os_string().into_vec());
        let (sockets, meeting_place) = (self.folder.join(MEETING_PLACE), self.meeting_place());
        Ok(Some(View {
            shm: text(shm)?,
            sockets: text(sockets)?,
            lease_dir: text(LEASE_DIR.into())?,
            meeting_place: text(meeting_place)?,
        }))
    }
}

impl User {
    fn become_them(&self) -> io::Result<()> {
        let gid = self.groups.last().copied().unwrap_or(Gid::from_raw(65534));
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        let uid = Uid::from_raw(self.uid);
        Ok(thread::set_thread_res_uid(uid, uid, uid)?)
    }
}

/// The mounts by which a program has two folders where its container has them.
struct View {
    shm: CString,
    sockets: CString,
    lease_dir: CString,
    meeting_place: CString,
}

impl View {
    fn enter(&self) -> io::Result<()> {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
        mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        bind(&self.shm, c"/dev/shm")?;
        mount::mount(c"tmpfs", &*self.lease_dir, c"tmpfs", MountFlags::empty(), c"mode=755")?;
        rustix::fs::mkdir(&*self.meeting_place, Mode::RWXU)?;
        bind(&self.sockets, &self.meeting_place)
    }
}

/// A container writes there too, so no link or node in it may lead the program to the host's files.
fn bind(folder: &CStr, place: &CStr) -> io::Result<()> {
    mount::mount_bind(folder, place)?;
    let plain = MountFlags::NOSYMFOLLOW | MountFlags::NODEV | MountFlags::NOSUID;
    mount::mount_remount(place, MountFlags::BIND | plain, c"")?;
    let is_safe = rustix::fs::statvfs(place)?.f_flag.bits() & ST_NOSYMFOLLOW != 0;
    if is_safe { Ok(()) } else { Err(rustix::io::Errno::NOTSUP.into()) }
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
    let folder = folder(lease);
    for name in [MEETING_PLACE, NEW_SHM].into_iter().filter(|_| !lease.owner.is_on_host()) {
        let _ = mount::unmount(folder.join(name), UnmountFlags::DETACH);
    }
    let _ = fs::remove_dir_all(folder);
}

fn name(lease: &Lease) -> String {
    format!("devlease-limiter-{}", lease.id)
}

/// A user can't fill /run with theirs, and a container that has the host's /dev/shm can't move its own.
fn folder(lease: &Lease) -> PathBuf {
    Path::new(if lease.owner.is_on_host() { SHM } else { "/run" }).join(name(lease))
}
