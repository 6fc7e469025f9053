//! An ordinary user's device comes back to their command and to their container, behind the fence.

use test_bundles::{IDLE, Run, Runtime};

use crate::podman::{Podman, install};
use crate::shared_host;

#[test]
fn a_closed_node_opens_again_to_its_holders_command_and_container_and_to_nobody_else() {
    let runtime = Runtime::fenced();
    let host = shared_host(runtime);
    install(&host, runtime, &["--hook"]);
    let ([ann, bo], _broker) = (["ann", "bo"].map(|name| host.person(name)), host.serve());
    let (podman, node) = (Podman::new(&ann, runtime.generation, true), host.node("shut0"));
    let look = format!("echo $(stat -c %T {node}; probe {node})");
    let watch = format!("while :; do {look} 2>&1; sleep 0.1; done");
    let mut command = ann.run(&["--name", "bench", "shut"], &watch).job();
    command.wait_for("allowed");
    podman.run("join=bench", &["--detach", "--name=box"], IDLE).ok();

    let old = host.unplug("shut0");
    assert_eq!(podman.exec("box", &format!("probe {node}")).ok(), "missing");
    host.plug("modem", old, "666");
    assert_eq!(bo.shell(&format!("probe {}", host.node("modem"))).ok(), "allowed");

    host.plug("shut0", 200, "600");
    command.wait_for("c8 allowed");
    // The second time it has the same numbers, and has lost only its list of users.
    host.plug("shut0", 200, "600");
    assert_eq!(podman.exec("box", &look).ok(), "c8 allowed");
    assert_eq!(ann.shell(&look).ok(), "c8 denied");
    assert_eq!(bo.shell(&look).ok(), "c8 forbidden");
}
