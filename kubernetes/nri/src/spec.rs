//! As much of a container's spec as NRI shows, for the code that all ways in share.

use std::collections::BTreeMap;

use devlease::oci::Spec;
use serde_json::{Value, json};

use crate::messages::{Container, Pod};

/// Stands for the container's bundle and root, which don't exist yet. Nothing can lie below it.
pub(crate) const NOWHERE: &str = "/proc/self/nowhere";

const OURS: &str = "devlease.io/";

pub(crate) fn of(pod: &Pod, container: &Container) -> Spec {
    // containerd copies none of a pod's annotations unless it is told to.
    let inherited = pod.annotations.iter().filter(|(key, _)| key.starts_with(OURS));
    let given = inherited.chain(&container.annotations);
    let given = given.map(|(key, value)| (key.as_str(), value.as_str()));
    // These come last, so that a pod can't forge them.
    let vouched = [
        ("io.kubernetes.cri.sandbox-namespace", pod.namespace.as_str()),
        ("io.kubernetes.cri.sandbox-name", &pod.name),
        ("io.kubernetes.cri.container-name", &container.name),
    ];
    Spec(json!({
        "annotations": given.chain(vouched).collect::<BTreeMap<_, _>>(),
        "root": {"path": NOWHERE},
        "process": {"args": container.args, "env": container.env},
        "mounts": container.mounts,
        "hooks": container.hooks,
        "linux": container.linux,
    }))
}

/// What a lease depends on. It is the same for each try to create one container, though the ids and
/// paths differ, and the kubelet lists the cluster's services as they are, in any order.
pub(crate) fn essence(spec: &Spec) -> Value {
    let is_services = |entry: &&str| {
        let name = entry.split('=').next().unwrap_or_default();
        name.contains("_SERVICE_") || name.contains("_PORT")
    };
    let env = spec.list("/process/env").iter().filter_map(Value::as_str);
    let mut env: Vec<_> = env.filter(|entry| !is_services(entry)).collect();
    env.sort_unstable();
    let annotations = spec.0["annotations"].as_object().into_iter().flatten();
    let annotations = annotations.filter(|(key, _)| key.starts_with(OURS));
    let hooks: Vec<_> = spec.creation_hooks().collect();
    json!([env, Vec::from_iter(annotations), hooks, spec.0["linux"]])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_env(id: &str, env: &[&str]) -> Value {
        let env = env.iter().map(|entry| (*entry).into()).collect();
        essence(&of(&Pod::default(), &Container { id: id.into(), env, ..Container::default() }))
    }

    #[test]
    fn a_later_try_is_the_same_container_unless_its_own_variables_differ() {
        let first = with_env("a", &["DEVLEASE_REQUEST=gpu", "A=1"]);
        let services = ["DB_SERVICE_HOST=10.0.0.1", "A=1", "DB_PORT=x", "DEVLEASE_REQUEST=gpu"];
        assert_eq!(with_env("b", &services), first);
        assert_ne!(with_env("b", &["DEVLEASE_REQUEST=gpu=2", "A=1"]), first);
    }
}
