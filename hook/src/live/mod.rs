//! The applier that edits a container that has been created, and has not yet changed its root.
//!
//! It needs Linux 5.12, for `mount_setattr`.

pub(crate) mod cgroup;
mod cpuset;
mod devices;
mod driver;
mod filter;
mod ids;
mod ld_cache;
mod mounts;
mod nodes;
mod privileges;
mod root;
mod running;
mod running_dev;
mod unit;
mod writer;

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use allocator_lib::{Grant, Mount, Node, NodeNumber, crash_point};
use anyhow::{Context, Result, ensure};
use caps::Capability;
use devlease_vendors::supply::Supply;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, Mode, OFlags};
use serde_json::Value;

use self::cgroup::Cgroups;
pub use self::devices::Access;
use self::ids::Ids;
pub use self::privileges::{ensure_privileged, keep_capabilities};
use self::root::Root;
pub use self::running::Running;
use crate::oci::{self, Spec};

/// Gives `grant` to the container whose first process is `pid`, and whose root will be `rootfs`.
///
/// On an error the container has no access to the devices, and its files are as they were.
pub fn apply(pid: u32, rootfs: &Path, spec: &Value, grant: &Grant) -> Result<Access> {
    let init = Init::open(pid)?;
    let cgroups = Cgroups::of_created(pid, spec)?;
    if let Some(wanted) = &grant.cpuset {
        cpuset::narrow(&cgroups, wanted).context("cannot bind the container to its NUMA nodes")?;
    }
    let access = devices::allow(&cgroups, spec, &grant.nodes)
        .context("cannot allow the devices in the container's cgroup")?;
    crash_point("access-allowed");
    add_files(&init, rootfs, spec, &grant.mounts, &grant.nodes, &grant.groups)?;
    Ok(access)
}

/// Gives such a container nodes that its own users can open, as a grant with `groups` would.
pub fn copy_nodes(
    pid: u32,
    rootfs: &Path,
    spec: &Value,
    nodes: &[Node],
    groups: &[u32],
) -> Result<()> {
    add_files(&Init::open(pid)?, rootfs, spec, &[], nodes, groups)
}

/// Gives such a container `mounts`, and what else `supplies` have for it, and takes away the `surplus`
/// that its runtime has mounted. With no `pid`, this process is in the container's namespaces already.
pub(crate) fn supply(
    pid: Option<u32>,
    rootfs: &Path,
    spec: &Spec,
    mounts: &[Mount],
    surplus: &[Mount],
    supplies: &[Supply],
) -> Result<()> {
    let with_source = |it: &Mount| Some((it.container.clone(), rustix::fs::stat(&it.host).ok()?));
    let surplus: Vec<_> = surplus.iter().filter_map(with_source).collect();
    let install = |root: &mut Root| {
        for (path, source) in &surplus {
            if let Err(error) = root.unmount(path, source) {
                log::warn!("a container keeps the driver's {path:?}: {error:#}");
            }
        }
        let variables = oci::supply::variables(spec);
        supplies.iter().filter(|supply| !supply.is_empty()).try_for_each(|supply| {
            let additions = supply.additions(&variables, root)?;
            driver::install(root, &spec.0, additions)
        })
    };
    let Some(pid) = pid else {
        let mut root = Root::open(rootfs)?;
        rustix::process::umask(Mode::empty());
        install(&mut root)?;
        root.keep();
        return Ok(());
    };
    edit_root(&Init::open(pid)?, rootfs, &spec.0, mounts, |root, _| install(root))
}

/// Keeps such a container from opening `numbers`, and covers its nodes at `paths`.
pub fn hide(
    pid: u32,
    rootfs: &Path,
    spec: &Value,
    numbers: &[NodeNumber],
    paths: &[PathBuf],
) -> Result<()> {
    let cover = |path| {
        let mut cover = Mount::bind("/dev/null", path);
        (cover.read_only, cover.options) = (true, vec!["nodev".into()]);
        cover
    };
    let covers: Vec<_> = paths.iter().map(cover).collect();
    devices::deny(&Cgroups::of_created(pid, spec)?, numbers)?;
    if covers.is_empty() {
        Ok(())
    } else {
        add_files(&Init::open(pid)?, rootfs, spec, &covers, &[], &[])
    }
}

/// Runs `work` in the mount namespace of `pid`, where the programs that it starts run too. If `pid`
/// has a user namespace of its own, which only a whole process can enter, `work` is given that.
pub fn in_mount_namespace<T: Send>(
    pid: u32,
    work: impl FnOnce(Option<File>) -> Result<T> + Send,
) -> Result<T> {
    let init = Init::open(pid)?;
    let users = if init.shares("user")? { None } else { Some(init.file("ns/user")?) };
    init.enter(|| work(users))
}

fn add_files(
    init: &Init,
    rootfs: &Path,
    spec: &Value,
    mounts: &[Mount],
    nodes: &[Node],
    groups: &[u32],
) -> Result<()> {
    edit_root(init, rootfs, spec, mounts, |root, ids| nodes::create(root, ids, spec, nodes, groups))
}

/// Makes `mounts`, and then does `more` in the container's root.
fn edit_root(
    init: &Init,
    rootfs: &Path,
    spec: &Value,
    mounts: &[Mount],
    more: impl FnOnce(&mut Root, &Ids) -> Result<()> + Send,
) -> Result<()> {
    let ids = Ids::of(init, spec)?;
    // Sources are opened out here, where the container has no say in what a path means.
    let mounts = mounts.iter().map(|mount| {
        let tree = mounts::prepare(mount, &ids, spec);
        Ok((mount, tree.with_context(|| format!("cannot mount {:?}", mount.host))?))
    });
    let mounts = mounts.collect::<Result<Vec<_>>>()?;
    init.enter(|| {
        let mut root = Root::open(rootfs)?;
        act_as(ids.root())?;
        for (mount, tree) in mounts {
            root.attach(tree, &mount.container).with_context(|| {
                format!("cannot mount {:?} at {:?} in the container", mount.host, mount.container)
            })?;
        }
        more(&mut root, &ids)?;
        root.keep();
        Ok(())
    })
}

/// Makes this thread create files as the container's root, since the file systems of a user
/// namespace refuse any other owner, and leaves it only the capabilities for nodes and mounts.
fn act_as((uid, gid): (u32, u32)) -> Result<()> {
    use Capability::{CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_MKNOD, CAP_SYS_ADMIN};
    nix::unistd::setfsgid(gid.into());
    nix::unistd::setfsuid(uid.into());
    rustix::process::umask(Mode::empty());
    keep_capabilities(&[CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_MKNOD, CAP_SYS_ADMIN])
}

/// The container's first process, held by its folder in /proc so that a reused PID is never meant.
struct Init {
    pid: u32,
    folder: OwnedFd,
}

impl Init {
    fn open(pid: u32) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let folder = rustix::fs::open(format!("/proc/{pid}"), flags, Mode::empty())
            .with_context(|| format!("cannot find the container's process {pid}"))?;
        Ok(Self { pid, folder })
    }

    fn file(&self, name: &str) -> Result<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.folder, name, flags, Mode::empty());
        Ok(file.with_context(|| format!("cannot open /proc/{}/{name}", self.pid))?.into())
    }

    fn read(&self, name: &str) -> Result<String> {
        let mut text = String::with_capacity(4096);
        self.file(name)?.read_to_string(&mut text)?;
        Ok(text)
    }

    /// Whether it is in our own namespace of this kind. A kernel without the kind has only one.
    fn shares(&self, kind: &str) -> Result<bool> {
        let Ok(own) = rustix::fs::stat(format!("/proc/self/ns/{kind}")) else { return Ok(true) };
        let its = rustix::fs::statat(&self.folder, format!("ns/{kind}"), AtFlags::empty())
            .with_context(|| format!("cannot read /proc/{}/ns/{kind}", self.pid))?;
        Ok(its.st_ino == own.st_ino)
    }

    /// Runs `work` in its mount namespace, on a thread whose namespace, ids and capabilities
    /// end with it.
    fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        ensure!(
            !self.shares("mnt")?,
            "the container has no mount namespace of its own, so its mounts would be the host's. \
             Add one to linux.namespaces."
        );
        let namespace = self.file("ns/mnt")?;
        let inside = || {
            unshare(CloneFlags::CLONE_FS)?;
            setns(namespace, CloneFlags::CLONE_NEWNS)
                .context("cannot enter the container's mount namespace")?;
            work()
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, inside)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}
