//! Changes the devices of a container that is already running, after one has been plugged in again.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use allocator_lib::{Node, NodeNumber};
use anyhow::{Context, Result, ensure};
use caps::Capability::{CAP_CHOWN, CAP_MKNOD, CAP_SYS_ADMIN};
use serde_json::Value;

use super::cgroup::Cgroups;
use super::ids::Ids;
use super::running_dev::{Dev, Source};
use super::{Init, act_as, devices, keep_capabilities};

/// A container that has changed to its own root.
pub struct Running {
    init: Init,
    id: String,
    /// An ordinary user's has no device rules. It has the host's own nodes, and the fence guards those.
    is_rootless: bool,
}

impl Running {
    /// The container `id`, which has the process `pid`. There is none while its root is still the host's.
    pub fn find(pid: u32, id: &str, is_rootless: bool) -> Result<Option<Self>> {
        let init = Init::open(pid)?;
        let identity = |root: std::fs::Metadata| (root.dev(), root.ino());
        let ours = identity(std::fs::metadata("/")?);
        // A process whose first thread has ended shows no root, and must lose its numbers all the same.
        let has_our_root = init
            .file("root")
            .and_then(|it| Ok(it.metadata()?))
            .is_ok_and(|it| identity(it) == ours);
        let is_ready = !has_our_root || init.shares("mnt")?;
        Ok(is_ready.then(|| Self { init, id: id.into(), is_rootless }))
    }

    /// Keeps it from opening `numbers`, and takes its nodes for them away.
    pub fn take(&self, numbers: &[NodeNumber]) -> Result<()> {
        if !self.is_rootless {
            devices::deny(&Cgroups::of_running(self.init.pid, &self.id)?, numbers)?;
        }
        // Its files are its own business, so they must not decide whether it keeps the numbers.
        if let Err(error) = self.in_dev(|dev, _| dev.remove(numbers)) {
            log::warn!("container {} keeps nodes that it can no longer open: {error:#}", self.id);
        }
        Ok(())
    }

    /// Whether it has a mount at `path`, whose last name must be like no other's.
    pub fn has_mount(&self, path: &Path) -> Result<bool> {
        let name = path.file_name().context("a mount has no name")?.to_string_lossy();
        let mut mounts = Vec::new();
        self.init.file("mountinfo")?.read_to_end(&mut mounts)?;
        Ok(String::from_utf8_lossy(&mounts).contains(&format!("/{name} ")))
    }

    /// Lets it open `nodes`, and puts each in the place of whatever is at its path.
    pub fn give(&self, nodes: &[Node]) -> Result<()> {
        if !self.is_rootless {
            devices::allow(&Cgroups::of_running(self.init.pid, &self.id)?, &Value::Null, nodes)
                .context("cannot allow the devices in the container's cgroup")?
                .keep();
        }
        let (ids, status) = (Ids::of(&self.init, &Value::Null)?, self.init.read("status")?);
        let source = |node| match self.is_rootless {
            true => Source::host(node),
            false => Source::copy(node, owner_of(node, &ids, &status)),
        };
        let sources = nodes.iter().map(source).collect::<Result<Vec<_>>>()?;
        self.in_dev(|dev, ids| sources.into_iter().try_for_each(|source| dev.put(source, ids)))
    }

    fn in_dev(&self, work: impl FnOnce(&mut Dev, &Ids) -> Result<()> + Send) -> Result<()> {
        // Its files are then the host's.
        if self.init.shares("mnt")? {
            return Ok(());
        }
        let (ids, hosts) = (Ids::of(&self.init, &Value::Null)?, std::fs::metadata("/dev")?.dev());
        // An ordinary user has no root but that of a user namespace, and could make one after this look.
        if self.is_rootless && !ids.are_mapped() {
            return Ok(());
        }
        self.init.enter(|| {
            let mut dev = Dev::open(hosts)?;
            act_as_its_root(&ids)?;
            let outcome = work(&mut dev, &ids);
            dev.keep();
            outcome
        })
    }
}

/// Leaves this thread no more right to files than the container's root has. By its links and mounts,
/// a running container decides where a path leads, and an ordinary user's can have all the host's files.
fn act_as_its_root(ids: &Ids) -> Result<()> {
    if !rustix::process::getgroups()?.is_empty() {
        rustix::thread::set_thread_groups(&[])?;
    }
    let (uid, gid) = ids.root();
    act_as((uid, gid))?;
    // These calls report no failure, only the ids from before.
    let now = (nix::unistd::setfsuid(uid.into()), nix::unistd::setfsgid(gid.into()));
    ensure!(now == (uid.into(), gid.into()), "cannot act as the container's root");
    match ids.are_mapped() {
        true => keep_capabilities(&[CAP_SYS_ADMIN]),
        false => keep_capabilities(&[CAP_CHOWN, CAP_MKNOD, CAP_SYS_ADMIN]),
    }
}

/// The owner and group of the container's copy of `node`, for a process with this `status`. If that
/// would need the node's group and lacks it, the copy gets its own group, as at the start.
fn owner_of(node: &Node, ids: &Ids, status: &str) -> (u32, u32) {
    let field = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        Vec::from_iter(line.split_whitespace().filter_map(|id| id.parse::<u32>().ok()))
    };
    let (uid, gid) = ids.owner_of(node, &[]);
    let is_owner = field("Uid:").iter().any(|user| [uid, ids.root().0].contains(user));
    let has_access = is_owner || node.gid == 0 || field("Groups:").contains(&gid);
    (uid, field("Gid:").first().copied().filter(|_| !has_access).unwrap_or(gid))
}
