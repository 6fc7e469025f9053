//! The ways around the ledger, hostile input, and rootless Podman: see docs/reference/security.md.

mod amd;
#[path = "../gpu/amd_machine.rs"]
mod amd_machine;
mod engines;
mod gpus;
mod hooks;
mod hostile;
#[path = "../gpu/machine.rs"]
#[expect(dead_code, reason = "the GPU tests use the rest")]
mod machine;
mod named;
#[path = "../gpu/nvidia_machine.rs"]
#[expect(dead_code, reason = "the GPU tests use the rest")]
mod nvidia_machine;
mod options;
mod privileged;
mod rootless;

use std::os::unix::fs::MetadataExt;

use rustix::fs::{major, minor};
use serde_json::{Value, json};
use test_bundles::{Bundle, Host, Runtime};

/// A script that prints the container's devices, as `pool:id`.
const DEVICES: &str = "echo $DEVLEASE_DEVICES";

/// A host with the top-level `keys`, whose static pool `cam` has `count` devices.
fn cameras(keys: &str, count: usize) -> Host {
    cameras_on(Runtime::default(), keys, count)
}

fn cameras_on(runtime: Runtime, keys: &str, count: usize) -> Host {
    let host = Host::on(runtime);
    host.configure(&format!("{keys}\n{}", host.static_pool("cam", count)));
    host
}

/// The cgroup rule that allows the host's character `node`.
fn rule(node: &str) -> Value {
    let number = std::fs::metadata(node).unwrap().rdev();
    json!({ "allow": true, "type": "c", "major": major(number), "minor": minor(number), "access": "rwm" })
}

/// Does what an engine does for `--device NODE:PATH`.
fn with_device(bundle: Bundle, node: &str, path: &str) -> Bundle {
    let rule = rule(node);
    let device = json!({
        "path": path, "type": "c", "major": rule["major"], "minor": rule["minor"], "fileMode": 0o666,
    });
    bundle.push("/linux/devices", device).push("/linux/resources/devices", rule)
}

fn break_store(host: &Host) {
    let _ = std::fs::remove_dir_all(host.path("state"));
    host.write("state", "a file where the folder was");
}

/// What a script printed, on one line.
fn words(output: &str) -> String {
    output.split_whitespace().collect::<Vec<_>>().join(" ")
}
