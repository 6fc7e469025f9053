//! Reaches the containers of a lease whose device has been unplugged, or plugged in again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use allocator_lib::{
    Allocator, Containers, Lease, Liveness, Node, NodeNumber, OwnerKind, Process, files,
};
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
        match self.for_each(lease, |container| container.take(numbers)) {
            // Such a container has no device rules to change, and the fence follows the ledger.
            Err(error) if is_rootless(lease) => {
                log::warn!("{} keeps the nodes of an unplugged device: {error:#}", lease.owner);
                Ok(())
            }
            taken => taken,
        }
    }

    fn give(&self, lease: &Lease, devices: &[(usize, Vec<Node>)]) -> Result<()> {
        let is_claim = lease.owner.kind == OwnerKind::Kubernetes;
        let spec = is_claim.then(|| self.renew_spec(lease, devices)).transpose();
        let spec = spec.context("cannot renew its CDI spec")?;
        self.for_each(lease, |container| {
            let mut nodes = Vec::new();
            for (position, more) in devices {
                // A container may have asked for a part of its claim. It has that part's mounts.
                let own = spec.iter().flat_map(|it| &it.devices[*position].container_edits.mounts);
                let found = own.map(|mount| container.has_mount(&mount.container_path));
                if !found.collect::<Result<Vec<_>>>()?.contains(&false) {
                    nodes.extend_from_slice(more);
                }
            }
            container.give(&nodes)
        })
    }
}

fn is_rootless(lease: &Lease) -> bool {
    lease.caller.as_ref().is_some_and(|caller| !caller.is_root)
}

impl Live<'_> {
    /// Does `work` on each container of `lease`, even after it has failed on one.
    fn for_each(&self, lease: &Lease, work: impl Fn(&Running) -> Result<()>) -> Result<()> {
        let (began, mut outcomes) = (Instant::now(), BTreeMap::new());
        // A container's process is recorded only once it exists. A pending lease has none yet.
        while let Some(lease) = self.0.lease(&lease.id)?
            && !lease.is_pending()
            && self.0.liveness(&lease.owner) != Liveness::Dead
        {
            if let Some(all) = self.0.containers_of(&lease) {
                for (pid, id) in &all {
                    if !outcomes.contains_key(pid)
                        && let Some(outcome) = visit(*pid, id, is_rootless(&lease), &work)
                    {
                        outcomes.insert(*pid, outcome);
                    }
                }
                if all.iter().all(|(pid, _)| outcomes.contains_key(pid)) {
                    break;
                }
            }
            ensure!(began.elapsed() < STARTING, "its processes are unknown");
            std::thread::sleep(LOOK_EVERY);
        }
        outcomes.into_values().collect()
    }

    /// A claim's later containers get their nodes from its spec, to which the driver has left a link.
    fn renew_spec(&self, lease: &Lease, devices: &[(usize, Vec<Node>)]) -> Result<Spec> {
        let path = self.0.folder_of(lease).join(Spec::LINK).read_link()?;
        let mut spec = Spec::parse(&std::fs::read_to_string(&path)?)?;
        for (position, nodes) in devices {
            let device = spec.devices.get_mut(*position).context("it lacks a device")?;
            device.container_edits.device_nodes = nodes.iter().map(Into::into).collect();
        }
        files::replace(&path, &serde_json::to_vec_pretty(&spec)?, 0o644, |_| Ok(()))?;
        Ok(spec)
    }
}

/// Does `work` on the container of a process. There is no outcome if that is still starting, or has just
/// ended. Its container may have others, and so is to be looked for again.
fn visit(
    pid: u32,
    id: &str,
    is_rootless: bool,
    work: impl Fn(&Running) -> Result<()>,
) -> Option<Result<()>> {
    let outcome = Running::find(pid, id, is_rootless).transpose()?.and_then(|it| work(&it));
    let runs = || Process::with_pid(pid).is_ok_and(|it| it.liveness() != Liveness::Dead);
    (outcome.is_ok() || runs()).then_some(outcome)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

    use super::*;

    #[test]
    fn a_failure_counts_only_while_the_process_runs() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let (pid, raw) = (child.id(), Pid::from_child(&child));
        let fail = |_: &Running| anyhow::bail!("no");
        assert!(visit(pid, "c", false, fail).unwrap().is_err());

        let end_and_fail = |container: &Running| {
            rustix::process::kill_process(raw, rustix::process::Signal::KILL).unwrap();
            waitid(WaitId::Pid(raw), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
            container.has_mount("/run/devlease".as_ref()).map(drop)
        };
        assert!(visit(pid, "c", false, end_and_fail).is_none());
        child.wait().unwrap();
        assert!(visit(pid, "c", false, fail).is_none());
    }
}
