//! `devlease load` in an ordinary user's own containers.

use test_bundles::{Generation, Run, Runtime, assert_mentions};

use crate::docker::Docker;
use crate::podman::{Podman, install};
use crate::shared_host;

#[test]
fn a_users_container_loads_its_card_under_either_engine() {
    let runtime = Runtime::fenced();
    let host = shared_host(runtime);
    host.configure(&(host.simulated_pool("fpga", 1) + "own_ip_users = ['ann']"));
    install(&host, runtime, &["--as-default"]);
    let ann = host.person("ann");
    ann.shell("install -D /dev/null .config/systemd/user/docker.service").ok();
    ann.devlease(&["configure", "docker"]).ok();
    let (podman, docker) =
        (Podman::new(&ann, runtime.generation, false), Docker::start(&ann, Generation::Old));
    // After dockerd, whose copy of /run then lacks the broker's folder.
    let _broker = host.serve();
    let script = |design| {
        format!(
            "echo {design} >/top.bin; /usr/bin/devlease load /top.bin; head -c 3 $DEVLEASE_NODES"
        )
    };
    assert_mentions(
        &podman.run("fpga", &["--rm"], &script("one")).ok(),
        &["sim0 holds top.bin", "\none"],
    );
    let options = ["--rm", "--runtime=devlease"];
    assert_mentions(
        &docker.run("fpga", &options, &script("two")).ok(),
        &["sim0 holds top.bin", "\ntwo"],
    );
}
