//! What the guards take out of a spec.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use allocator_lib::host::is_host_root;
use allocator_lib::{Grant, NodeNumber};
use anyhow::Result;
use oci_spec::runtime::Mount;
use serde_json::Value;

use super::gpus;
use super::managed::ManagedNode;
use crate::oci::journal::Journal;
use crate::oci::reach::node_of;
use crate::oci::spec::{bind_source, has_option, items, value_of};
use crate::oci::{OwnHook, supply};

#[derive(Debug, Default)]
pub(super) struct Removals {
    /// The variable of a maker's hook or runtime, whose place the lease takes.
    pub(super) toolkit: Option<&'static str>,
    /// Nodes that go, with their rules.
    pub(super) nodes: BTreeSet<NodeNumber>,
    /// Nodes that a privileged container is kept from, unless it is granted them.
    pub(super) hidden: Vec<ManagedNode>,
}

/// The nodes that a privileged container is kept from.
pub struct Hidden {
    /// Their numbers, for its cgroup to deny.
    pub numbers: Vec<NodeNumber>,
    /// Where it would find them, to be covered.
    pub paths: Vec<PathBuf>,
}

impl Removals {
    pub(super) fn is_empty(&self) -> bool {
        self.toolkit.is_none() && self.nodes.is_empty() && self.hidden.is_empty()
    }

    /// What stays hidden from the container of `spec` once it has `grant`.
    pub(super) fn hidden(&self, spec: &Value, grant: Option<&Grant>) -> Hidden {
        let granted = |number| grant.iter().flat_map(|it| &it.nodes).any(|it| it.number == number);
        let nodes: Vec<_> = self.hidden.iter().filter(|node| !granted(node.number)).collect();
        let paths = paths_inside(spec, &nodes).into_iter().collect();
        Hidden { numbers: nodes.iter().map(|node| node.number).collect(), paths }
    }

    pub(super) fn make(
        &self,
        journal: &mut Journal<'_>,
        grant: Option<&Grant>,
        hook: &OwnHook,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        if let Some(variable) = self.toolkit {
            let capabilities = supply::hooks_capabilities(journal.json());
            for stage in gpus::STAGES {
                journal.remove(stage, gpus::is_nvidia_hook);
            }
            // Without it, a toolkit further down would give an old image every card.
            for (name, value) in [(variable, "void")].into_iter().chain(capabilities) {
                journal.remove("/process/env", |entry| value_of(entry, name).is_some());
                journal.push("/process/env", format!("{name}={value}"))?;
            }
        }

        let hidden = self.hidden(journal.json(), grant);
        let mut gone = self.nodes.clone();
        gone.extend(&hidden.numbers);
        let is_gone = |entry: &Value| node_of(entry).is_some_and(|number| gone.contains(&number));
        journal.remove("/linux/devices", is_gone);
        journal.remove("/linux/resources/devices", |rule| rule["allow"] == true && is_gone(rule));
        journal.remove("/mounts", is_gone);
        hidden.paths.iter().try_for_each(|path| journal.push("/mounts", cover(path)))?;
        // A rule in the spec won't do: systemd can't express "all but", and runc then tells it "none".
        if is_host_root() { hook.hide(journal, &hidden.numbers) } else { Ok(()) }
    }
}

/// A node that can't be opened or replaced, also where there is no device cgroup. Were the path just
/// empty, NVIDIA's libraries would make the node again.
fn cover(path: &Path) -> Mount {
    let options = ["bind", "ro", "nosuid", "nodev", "noexec"].map(String::from);
    let mut cover = Mount::default();
    cover.set_destination(path.into()).set_source(Some("/dev/null".into()));
    cover.set_typ(Some("bind".into())).set_options(Some(options.into()));
    cover
}

/// Where the container would find `nodes`: as devices, or in what it mounts of the host's /dev.
fn paths_inside(spec: &Value, nodes: &[&ManagedNode]) -> BTreeSet<PathBuf> {
    let numbers: BTreeSet<_> = nodes.iter().map(|node| node.number).collect();
    let devices = items(spec, "/linux/devices").iter();
    let devices = devices.filter(|it| node_of(it).is_some_and(|number| numbers.contains(&number)));
    let mut paths: BTreeSet<PathBuf> =
        devices.filter_map(|device| Some(device["path"].as_str()?.into())).collect();

    let on_host: Vec<_> = nodes.iter().filter_map(|node| node.path.canonicalize().ok()).collect();
    for mount in items(spec, "/mounts") {
        let Some(destination) = mount["destination"].as_str().map(Path::new) else { continue };
        let source = bind_source(mount).map(Path::new).filter(|source| source.starts_with("/dev"));
        if has_option(mount, "shared") || has_option(mount, "rshared") {
            // A cover in there would hide the node from the host too.
            paths.retain(|path| !path.starts_with(destination));
        } else if let Some(source) = source.and_then(|source| source.canonicalize().ok()) {
            let below = on_host.iter().filter_map(|path| path.strip_prefix(&source).ok());
            paths.extend(
                below.map(|rest| destination.components().chain(rest.components()).collect()),
            );
        }
    }
    paths
}
