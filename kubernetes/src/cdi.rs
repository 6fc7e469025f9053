//! The CDI spec through which the engine gives a claim's devices to its containers.

use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use allocator_lib::host::limiter::MEETING_PLACE;
use allocator_lib::{Grant, LEASE_DIR, Node, files};
use anyhow::{Context, Result};
use devlease_vendors::cdi::{ContainerEdits, Device, Mount, Spec};

use crate::names;

const KIND: &str = "dra.devlease.io/claim";

/// A container with several claims keeps only one's `/run/devlease`, and has all of them here. The
/// sweep and the wrapper's guard both go by these mounts.
const CLAIMS_DIR: &str = "/run/devlease-claims";

/// Of a claim with several devices, a container has a mount here for each that it has asked for. By
/// that, `devlease refresh` knows who is to get one that is plugged in again.
const DEVICES_DIR: &str = "/run/devlease-devices";

/// One claim's spec. Its names depend on the claim alone, as the kubelet keeps them over a reboot.
pub(crate) struct ClaimSpec {
    claim: String,
    folder: PathBuf,
}

impl ClaimSpec {
    pub(crate) fn new(folder: &Path, uid: &str) -> Self {
        Self { claim: names::label(uid), folder: folder.to_owned() }
    }

    /// What the engine knows one of the claim's devices by.
    pub(crate) fn id(&self, index: usize) -> String {
        format!("{KIND}={}", self.name(index))
    }

    pub(crate) fn exists(&self) -> bool {
        self.path().exists()
    }

    /// `own` has, for each device, the nodes that only a container with that device gets.
    pub(crate) fn write(
        &self,
        claim_name: &str,
        grant: &Grant,
        own: &[Vec<PathBuf>],
    ) -> Result<()> {
        let nodes = |wanted: &dyn Fn(&Node) -> bool| {
            grant.nodes.iter().filter(|node| wanted(node)).map(Into::into).collect()
        };
        let mut common = ContainerEdits::default();
        common.device_nodes = nodes(&|node| !own.iter().any(|own| own.contains(&node.host)));
        common.mounts = grant.mounts.iter().map(Into::into).collect();
        let mut lease_folder =
            grant.mounts.iter().filter(|it| it.container == Path::new(LEASE_DIR));
        let (folders, has_parts) = (Vec::from_iter(lease_folder.clone()), own.len() > 1);
        let again = |parent: &str, name: &str| {
            let mut mounts = Vec::from_iter(folders.iter().copied().map(Mount::from));
            mounts.iter_mut().for_each(|it| it.container_path = Path::new(parent).join(name));
            mounts
        };
        common.mounts.extend(again(CLAIMS_DIR, claim_name));
        common.hooks.clone_from(&grant.hooks);
        common.additional_gids.clone_from(&grant.groups);
        let device = |(index, own): (usize, &Vec<PathBuf>)| {
            let mut edits = ContainerEdits::default();
            edits.device_nodes = nodes(&|node| own.contains(&node.host));
            if has_parts {
                edits.mounts = again(DEVICES_DIR, &self.name(index));
            }
            // These go here because CDI refuses a device with no edits, and a licence has no node.
            // CDI can't add to the image's own value, so `prepend_env` is left to the `env` file.
            edits.env = grant.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
            Device::new(self.name(index), edits)
        };
        let spec = Spec::new(KIND, own.iter().enumerate().map(device).collect(), common)?;
        // `devlease refresh` renews the nodes of a device that is plugged in again.
        let link =
            |folder: &allocator_lib::Mount| symlink(self.path(), folder.host.join(Spec::LINK));
        lease_folder.try_for_each(link).context("cannot link the lease to its spec")?;
        // Another claim of the container may mount its limiter's folder in this one's, which is read-only.
        for folder in &folders {
            files::make_dir(&folder.host.join(MEETING_PLACE), 0o755)?;
        }
        let json = serde_json::to_vec_pretty(&spec)?;
        files::make_dir(&self.folder, 0o755)
            .and_then(|()| files::replace(&self.path(), &json, 0o644, |_| Ok(())))
            .with_context(|| format!("cannot write {}", self.path().display()))
    }

    pub(crate) fn remove(&self) -> Result<()> {
        match std::fs::remove_file(self.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", self.path().display())),
        }
    }

    fn name(&self, index: usize) -> String {
        format!("{}-{index}", self.claim)
    }

    fn path(&self) -> PathBuf {
        self.folder.join(format!("{}_{}.json", KIND.replace('/', "-"), self.claim))
    }
}
