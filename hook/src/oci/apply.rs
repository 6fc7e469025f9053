//! The applier that writes a grant into a spec.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use allocator_lib::host::is_host_root;
use allocator_lib::{Grant, Hook, Mount, Node};
use anyhow::Result;
use oci_spec::runtime::{self as oci, LinuxDeviceType};
use serde_json::Value;

use super::journal::Journal;
use super::own_hook::{OwnHook, default_path};
use super::spec::{items, value_of, variable};

/// Writes `grant` into a spec that has none, with hooks that check and release its lease. `journal`
/// has the spec's changes so far.
pub(crate) fn write(mut journal: Journal<'_>, grant: &Grant, hook: &OwnHook) -> Result<()> {
    let privileged = is_host_root();
    let mut namespaces = items(journal.json(), "/linux/namespaces").iter();
    let makes_nodes = privileged && !namespaces.any(|namespace| namespace["type"] == "user");
    // Only a path that the spec has already is sought, since a grant can have thousands.
    let paths = |list, key| -> BTreeSet<PathBuf> {
        items(journal.json(), list)
            .iter()
            .filter_map(|it| it[key].as_str())
            .map(Into::into)
            .collect()
    };
    let bound = if makes_nodes { BTreeSet::new() } else { paths("/mounts", "destination") };
    let made = paths("/linux/devices", "path");
    for node in &grant.nodes {
        if bound.contains(&node.container) {
            // The engine may have bound it already, and runc would open that to bind it again.
            journal.remove("/mounts", |it| it["destination"].as_str() == node.container.to_str());
        }
        // A runtime that can't make nodes binds the host's, and looks for them at the same path.
        if !makes_nodes && node.host != node.container {
            journal.push("/mounts", mount(&node_as_mount(node)))?;
        } else if made.contains(&node.container) {
            let same = |device: &Value| device["path"].as_str() == node.container.to_str();
            journal.put("/linux/devices", device(node), same)?;
        } else {
            journal.push("/linux/devices", device(node))?;
        }
        if privileged {
            journal.push("/linux/resources/devices", rule(node))?;
        }
    }
    for each in &grant.mounts {
        journal.push("/mounts", mount(each))?;
    }
    let groups = groups_inside(journal.json(), grant);
    add_to_process(&mut journal, "/process", grant, &groups)?;
    if let Some(cpuset) = &grant.cpuset {
        journal.set("/linux/resources/cpu/cpus", cpuset.cpus.as_str().into())?;
        journal.set("/linux/resources/cpu/mems", cpuset.mems.as_str().into())?;
    }
    hook.add_check(&mut journal, grant)?;
    if privileged && !makes_nodes {
        let closed: Vec<_> = grant.nodes.iter().filter(|node| !is_open_to_all(node)).collect();
        hook.copy_nodes(&mut journal, &closed, &grant.groups)?;
    }
    if let Some(file) = &grant.supply_file {
        hook.supply(&mut journal, file)?;
    }
    for each in &grant.hooks {
        journal.push(&format!("/hooks/{}", each.stage), vendor_hook(each))?;
    }
    hook.add_undo_record(journal, Some(&grant.lease))
}

/// Gives the variables and groups of `grant` to a `process` object of its own.
pub fn edit_process(process: &mut Value, grant: &Grant) -> Result<()> {
    add_to_process(&mut Journal::new(process), "", grant, &grant.groups)
}

fn add_to_process(journal: &mut Journal<'_>, at: &str, grant: &Grant, gids: &[u32]) -> Result<()> {
    let process = journal.json().pointer(at).unwrap_or(&Value::Null);
    let variables = grant.variables(|name| variable(process, name).map(String::from));
    let (env, groups) = (format!("{at}/env"), format!("{at}/user/additionalGids"));
    for (name, value) in variables {
        journal.put(&env, format!("{name}={value}"), |entry| value_of(entry, &name).is_some())?;
    }
    gids.iter().try_for_each(|gid| journal.put(&groups, gid, |other| other == gid))
}

/// The grant's groups, by their ids in the container. A runtime fails on one that has none.
pub fn groups_inside(spec: &Value, grant: &Grant) -> Vec<u32> {
    let ranges = spec["linux"]["gidMappings"].as_array().filter(|ranges| !ranges.is_empty());
    let inside = |gid: &u32| {
        let Some(ranges) = ranges else { return is_host_root().then_some(*gid) };
        ranges.iter().find_map(|range| {
            let offset = u64::from(*gid).checked_sub(range["hostID"].as_u64()?)?;
            let id = range["containerID"].as_u64()? + offset;
            (offset < range["size"].as_u64()?).then(|| id.try_into().ok())?
        })
    };
    grant.groups.iter().filter_map(inside).collect()
}

/// Whether the host's node serves a user namespace as it is.
fn is_open_to_all(node: &Node) -> bool {
    node.host.metadata().is_ok_and(|node| node.mode() & 0o006 == 0o006)
}

fn kind(node: &Node) -> LinuxDeviceType {
    if node.number.block { LinuxDeviceType::B } else { LinuxDeviceType::C }
}

fn device(node: &Node) -> oci::LinuxDevice {
    let mut device = oci::LinuxDevice::default();
    device.set_path(node.container.clone()).set_typ(kind(node));
    device.set_major(node.number.major.into()).set_minor(node.number.minor.into());
    device.set_file_mode(Some(node.mode)).set_uid(Some(node.uid)).set_gid(Some(node.gid));
    device
}

fn rule(node: &Node) -> oci::LinuxDeviceCgroup {
    let mut rule = oci::LinuxDeviceCgroup::default();
    rule.set_allow(true).set_typ(Some(kind(node))).set_access(Some(node.permissions.to_string()));
    rule.set_major(Some(node.number.major.into())).set_minor(Some(node.number.minor.into()));
    rule
}

fn node_as_mount(node: &Node) -> Mount {
    Mount::bind(&node.host, &node.container)
}

fn mount(ours: &Mount) -> oci::Mount {
    let binding = ["rbind", "rprivate"].into_iter().filter(|_| ours.file_system.is_none());
    let options = binding.chain(ours.options.iter().map(String::as_str));
    let options = options.chain([if ours.read_only { "ro" } else { "rw" }]);
    let mut mount = oci::Mount::default();
    mount.set_destination(ours.container.clone()).set_source(Some(ours.host.clone()));
    mount.set_typ(Some(ours.file_system.as_deref().unwrap_or("bind").into()));
    mount.set_options(Some(options.map(String::from).collect()));
    mount
}

fn vendor_hook(ours: &Hook) -> oci::Hook {
    let env = if ours.env.is_empty() { vec![default_path()] } else { ours.env.clone() };
    let mut hook = oci::Hook::default();
    hook.set_path(ours.path.clone()).set_env(Some(env)).set_timeout(ours.timeout.map(i64::from));
    hook.set_args(Some(ours.args.clone()).filter(|args| !args.is_empty()));
    hook
}
