//! The node as the driver sees it: its files, its configuration and its store.

use std::fs::File;
use std::os::fd::{AsFd, IntoRawFd};
use std::os::unix::fs::{MetadataExt, chroot};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use allocator_lib::{Allocator, NumaMode};
use anyhow::{Context, Result};
use devlease_config::Config;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub(crate) struct Host {
    pub(crate) node: String,
    pub(crate) config: Option<PathBuf>,
    pub(crate) cdi_dir: PathBuf,
    /// The program of the claims' hooks.
    pub(crate) hook: PathBuf,
    /// Whether the engine sees what this process mounts, as a sharer's limiter needs.
    pub(crate) shares_mounts: bool,
}

impl Host {
    /// Does `work` on a thread that may block. Like the programs that start containers, it reads
    /// the configuration each time, so that they never disagree about the pools.
    pub(crate) async fn with_allocator<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &Allocator) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let host = self.clone();
        let blocking = move || {
            let mut config = Config::load(host.config.as_deref())?;
            // Pods queue in the scheduler, and their CPUs are the kubelet's to assign.
            (config.policy.default_wait, config.policy.numa) = (Duration::ZERO, NumaMode::Off);
            config.policy.boot_grace = Duration::ZERO;
            // Only its runtime can tell the end of a container whose process was never recorded.
            work(&host, &devlease::oci::allocator(&config)?)
        };
        tokio::task::spawn_blocking(blocking).await?
    }
}

/// Makes `root` this process's `/`. Plugins, vendors' tools, IP files and the store then have the
/// paths that they have for the node's other programs, and for the engine that reads our specs.
/// Returns whether it has the engine's mounts too.
pub(crate) fn enter(root: &Path, api: &mut kube::Config) -> Result<bool> {
    // The kubelet renews these files, and the client reads them again.
    if let Some(token) = &mut api.auth_info.token_file {
        *token = keep_in_reach(token.as_ref())?.to_string_lossy().into_owned();
    }
    if let Some(certificates) = &mut api.root_cert_file {
        *certificates = keep_in_reach(certificates)?;
    }
    let enter = || {
        let engine_root = join_engine(root);
        match &engine_root {
            Some(folder) => rustix::process::fchdir(folder)?,
            None => std::env::set_current_dir(root)?,
        }
        chroot(".").map(|()| engine_root.is_some())
    };
    enter().with_context(|| {
        format!("cannot enter {}: mount the node's / there, and run privileged", root.display())
    })
}

/// Moves into the mount namespace of the engine's shim, which is a container's parent, and returns its
/// `/`. It does nothing unless that is the same folder as `root`, and this is the only thread.
fn join_engine(root: &Path) -> Option<File> {
    let of_parent = |name| File::open(format!("/proc/{}/{name}", parent_id())).ok();
    let (folder, namespace) = (of_parent("root")?, of_parent("ns/mnt")?);
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    if identity(folder.metadata().ok()?) != identity(root.metadata().ok()?) {
        return None;
    }
    // The container's own mounts, with the credentials, last while this is open.
    let _ = File::open("/proc/self/ns/mnt").ok()?.into_raw_fd();
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount)).ok()?;
    Some(folder)
}

/// Another path to `file`, through a descriptor of its folder that stays open.
fn keep_in_reach(file: &Path) -> Result<PathBuf> {
    let (folder, name) = file.parent().zip(file.file_name()).context("a credential has no file")?;
    let folder = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
    Ok(Path::new("/proc/self/fd").join(folder.into_raw_fd().to_string()).join(name))
}
