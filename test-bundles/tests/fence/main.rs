//! The fence, on hosts whose root of cgroup v2 is a private subtree.

mod access;
mod commands;
mod containers;
mod crowds;
mod kills;
mod modes;
mod observers;

use std::process::Command;

use test_bundles::{Host, Job, PROBE, Run, Runtime};

/// A host with the pool `cam`, of `cam0` and `cam1`.
fn host() -> Host {
    host_on(Runtime::fenced())
}

fn host_on(runtime: Runtime) -> Host {
    let host = Host::on(runtime);
    configure(&host, "", "");
    host
}

fn configure(host: &Host, top_level: &str, pool: &str) {
    host.configure(&format!("{top_level}\n{}{pool}", host.static_pool("cam", 2)));
}

/// A script that prints on one line whether it can open each camera.
fn look(host: &Host) -> String {
    format!("echo $(probe {} {})", host.node("cam0"), host.node("cam1"))
}

/// What that prints for an ordinary user with no lease.
fn outsider_sees(host: &Host) -> String {
    let mut command = host.command("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "sh", "-c"]);
    command.arg(format!("{PROBE}{}", look(host))).ok()
}

/// Root's `devlease run REQUEST -- sh -c SCRIPT`.
fn run(host: &Host, request: &str, script: &str) -> Command {
    host.devlease(&["run", request, "--", "sh", "-c", &format!("{PROBE}{script}")])
}

/// A command of root's that holds `request` until it is ended.
fn holder(host: &Host, request: &str) -> Job {
    let mut job = run(host, request, "echo ready; exec sleep 86400").job();
    job.wait_for("ready");
    job
}
