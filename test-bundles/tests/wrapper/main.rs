//! Black-box tests of `devlease-runtime`, on real runtimes and on Docker.

mod bad_input;
mod broken_host;
mod cancelled;
mod command_line;
mod dead_holders;
mod docker;
mod exec;
mod forwarding;
mod harness;
mod leases;
mod long_config;
mod programming;
mod spec;
mod static_pools;

use test_bundles::{Host, Runtime};

/// A script that prints the container's devices, as `pool:id`.
const DEVICES: &str = "echo $DEVLEASE_DEVICES";

/// A script that prints what each of the container's simulated cards holds.
const READ_CARDS: &str =
    r#"for card in ${DEVLEASE_NODES//,/ }; do head -c 512 $card | tr -d '\0'; echo; done"#;

/// A host on `runtime` whose static pool `cam` has `count` devices.
fn cameras_on(runtime: Runtime, count: usize) -> Host {
    let host = Host::on(runtime);
    host.configure(&host.static_pool("cam", count));
    host
}

fn cameras(count: usize) -> Host {
    cameras_on(Runtime::default(), count)
}

/// Makes `script` the low-level runtime of a host with one camera.
fn stand_in_runtime(host: &Host, script: &str) {
    let runtime = host.script("stand-in", script);
    host.configure(&format!("runtime = \"{}\"\n{}", runtime.display(), host.static_pool("cam", 1)));
}

/// Shows that no lease is left on `pool`, by leasing all its `count` devices.
#[track_caller]
fn assert_all_free(host: &Host, pool: &str, count: usize) {
    assert_eq!(host.holders(), Vec::<String>::new());
    host.wrapper().run(&host.bundle("true").request(&format!("{pool}={count}"))).ok();
}
