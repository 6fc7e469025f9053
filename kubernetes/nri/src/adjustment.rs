//! Says in NRI's terms what the guards and a grant add to a spec.
//!
//! NRI can't add a group, and opens every node for reading and writing. A hook makes up for both.

use allocator_lib::{Grant, Node};
use anyhow::Result;
use devlease::guards::Verdict;
use devlease::oci::{OwnHook, Spec};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::messages::{Adjustment, LinuxAdjustment, Variable};

/// What to change in `spec`. A container that `is_unconfined` can open every node as it is.
pub(crate) fn of(
    spec: &Spec,
    is_unconfined: bool,
    verdict: &Verdict,
    grant: Option<&Grant>,
    hook: &OwnHook,
) -> Result<Adjustment> {
    let fit = |grant| verdict.fit(grant).map(|it| within_nri(it, spec, is_unconfined, hook));
    let grant = grant.map(fit).transpose()?;
    let mut edited = spec.clone();
    verdict.apply(&mut edited, grant.as_ref(), hook)?;

    let added = |at: &str| -> Value {
        edited.list(at).iter().filter(|item| !spec.list(at).contains(item)).cloned().collect()
    };
    let stages = edited.0["hooks"].as_object().into_iter().flat_map(Map::keys);
    let hooks = stages.map(|stage| (stage.clone(), added(&format!("/hooks/{stage}")))).collect();
    let env: Vec<String> = read(added("/process/env"))?;
    let env = env.iter().filter_map(|entry| entry.split_once('='));
    Ok(Adjustment {
        mounts: read(added("/mounts"))?,
        env: env.map(|(name, value)| variable(spec, name, value)).collect(),
        hooks: read(Value::Object(hooks))?,
        linux: LinuxAdjustment {
            devices: read(added("/linux/devices"))?,
            resources: grant.and_then(|grant| grant.cpuset).map(Into::into),
        },
    })
}

/// CRI-O lists its own `PATH` before an image's, and of two entries NRI keeps the last as it was. It
/// does append one of a new name, so the value goes into that, and `=` becomes a folder of nothing.
fn variable(spec: &Spec, name: &str, value: &str) -> Variable {
    let entries = spec.list("/process/env").iter().filter_map(Value::as_str);
    if name == "PATH" && entries.filter(|entry| entry.starts_with("PATH=")).count() > 1 {
        return Variable { name: format!("PATH={value}:/dev/null/"), value: String::new() };
    }
    Variable { name: name.into(), value: value.into() }
}

fn read<T: DeserializeOwned>(json: Value) -> Result<T> {
    Ok(serde_json::from_value(json)?)
}

/// Leaves in `grant` what the engine will write just as it stands, so that the wrapper can take it
/// back. The rest becomes hooks.
fn within_nri(mut grant: Grant, spec: &Spec, is_unconfined: bool, hook: &OwnHook) -> Grant {
    let has_users = spec.list("/linux/namespaces").iter().any(|it| it["type"] == "user");
    let is_beyond = |node: &mut Node| {
        // In a user namespace, a runtime binds the host's node of the same path.
        let is_renamed = has_users && node.host != node.container;
        !is_unconfined && (is_renamed || !node.permissions.read || !node.permissions.write)
    };
    let beyond: Vec<_> = grant.nodes.extract_if(.., is_beyond).collect();
    for node in &mut grant.nodes {
        node.permissions.mknod = node.number.block;
    }
    let groups = std::mem::take(&mut grant.groups);
    let closed = grant.nodes.iter().filter(|node| groups.contains(&node.gid)).cloned();
    let lists = [(closed.collect(), None), (beyond, Some(&grant.lease))];
    let hooks = lists.iter().flat_map(|(nodes, lease)| hook.giving(nodes, &groups, *lease));
    // Before the vendors' own, which may open the devices.
    grant.hooks.splice(..0, hooks);
    grant
}
