//! Ordinary users' own engines, and containers that join a lease.

mod commands;
mod docker;
mod images;
mod load;
mod podman;
mod replug;

use std::path::{Path, PathBuf};

use serde_json::Value;
use test_bundles::{Generation, Host, Run, Runtime, program, wait_until};

const DEVICES: &str = "echo $DEVLEASE_DEVICES";
const IMAGE: &str = "localhost/busybox:user";

/// A host with the fence, on which every user can run the built programs and the unpacked tools. It
/// has one device in the pool `cam`, one in `shut` that only root may open, and an FPGA.
fn shared_host(runtime: Runtime) -> Host {
    let host = Host::on(runtime);
    let pools = [host.static_pool("cam", 1), host.static_pool("shut", 1)].concat();
    host.configure(&(pools + &host.simulated_pool("fpga", 1)));
    host.command("chmod").arg("600").arg(host.node("shut0")).ok();
    let tools = Generation::Old.tool("podman").ancestors().nth(3).unwrap().to_owned();
    open_way_to(&host, &[tools, program("devlease").parent().unwrap().into()]);
    host
}

/// Covers what is closed to others above `folders`, such as root's home, with just those folders.
fn open_way_to(host: &Host, folders: &[PathBuf]) {
    let is_closed = |folder: &&Path| {
        std::os::unix::fs::MetadataExt::mode(&folder.metadata().unwrap()) & 0o001 == 0
    };
    let mut steps = [Vec::new(), Vec::new(), Vec::new()];
    for (index, folder) in folders.iter().enumerate() {
        let Some(closed) = folder.ancestors().filter(is_closed).last() else { continue };
        steps[0].push(format!("mount --bind --mkdir {folder:?} /run/kept/{index}"));
        steps[1].push(format!("mount -t tmpfs -o mode=755 open {closed:?}"));
        steps[2].push(format!("mount --bind --mkdir /run/kept/{index} {folder:?}"));
    }
    host.shell(&format!("set -e\n{}", steps.concat().join("\n"))).ok();
}

/// The files of [`IMAGE`], for an engine's `import`.
fn image_files(host: &Host) -> PathBuf {
    let archive = host.path("files.tar");
    host.command("tar")
        .arg("-C")
        .arg(host.idle_bundle().rootfs())
        .arg("-cf")
        .arg(&archive)
        .arg(".")
        .ok();
    archive
}

/// The only entry of the status's `list`, once there is just one.
#[track_caller]
fn only(host: &Host, list: &str) -> Value {
    let mut all = Vec::new();
    wait_until(&format!("the status has one of {list}"), || {
        all = host.status()[list].as_array().unwrap().clone();
        all.len() == 1
    });
    all.remove(0)
}

#[track_caller]
fn await_none(host: &Host, list: &str) {
    wait_until(&format!("the status has no {list}"), || host.status()[list][0].is_null());
}
