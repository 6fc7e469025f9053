//! Reaches the containers of a lease whose device has been unplugged, or plugged in again.

use std::time::{Duration, Instant};

use allocator_lib::{Allocator, Containers, Lease, Liveness, Node, NodeNumber, OwnerKind, files};
use anyhow::{Context, Result, ensure};
use devlease_vendors::cdi::Spec;

use crate::live::Running;

/// How long a container that is just being started gets to do so.
const STARTING: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The containers of an allocator's leases, as they run.
pub struct Live<'a>(pub &'a Allocator);

impl Containers for Live<'_> {
    fn take(&self, lease: &Lease, numbers: &[NodeNumber]) -> Result<()> {
        self.running(lease)?.iter().try_for_each(|container| container.take(numbers))
    }

    fn give(&self, lease: &Lease, devices: &[(usize, Vec<Node>)]) -> Result<()> {
        if lease.owner.kind == OwnerKind::Kubernetes {
            self.renew_spec(lease, devices).context("cannot renew its CDI spec")?;
        }
        let nodes = Vec::from_iter(devices.iter().flat_map(|(_, nodes)| nodes.iter().cloned()));
        self.running(lease)?.iter().try_for_each(|container| container.give(&nodes))
    }
}

impl Live<'_> {
    fn running(&self, lease: &Lease) -> Result<Vec<Running>> {
        let began = Instant::now();
        // A container's process is recorded only once it exists.
        while let Some(lease) = self.0.lease(&lease.id)?
            && self.0.liveness(&lease.owner) != Liveness::Dead
        {
            let is_rootless = lease.caller.as_ref().is_some_and(|caller| !caller.is_root);
            if let Some(all) = self.0.containers_of(&lease) {
                let found = all.iter().map(|(pid, id)| Running::find(*pid, id, is_rootless));
                if let Some(running) = found.collect::<Result<Option<_>>>()? {
                    return Ok(running);
                }
            }
            ensure!(began.elapsed() < STARTING, "its processes are unknown");
            std::thread::sleep(LOOK_EVERY);
        }
        Ok(Vec::new())
    }

    /// A claim's later containers get their nodes from its spec, to which the driver has left a link.
    fn renew_spec(&self, lease: &Lease, devices: &[(usize, Vec<Node>)]) -> Result<()> {
        let path = self.0.folder_of(lease).join(Spec::LINK).read_link()?;
        let mut spec = Spec::parse(&std::fs::read_to_string(&path)?)?;
        for (position, nodes) in devices {
            let device = spec.devices.get_mut(*position).context("it lacks a device")?;
            device.container_edits.device_nodes = nodes.iter().map(Into::into).collect();
        }
        Ok(files::replace(&path, &serde_json::to_vec_pretty(&spec)?, 0o644, |_| Ok(()))?)
    }
}
