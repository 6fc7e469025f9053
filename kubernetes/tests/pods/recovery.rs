//! The driver, the kubelet and the API server each go down and come back.

use rustix::process::Signal;
use serde_json::json;
use test_bundles::{Run, assert_mentions, program};

use crate::cluster::{ADMIN, Component, RESOURCES};
use crate::{alone, shared};

#[test]
fn a_driver_killed_during_a_prepare_recovers() {
    let cluster = alone();
    cluster.add_cards("crash", 1, "170s");
    cluster.launch("crash", "crash", "vadd");
    cluster.until("the load begins", || cluster.leases("crash").len() == 1);
    let cut_short = cluster.leases("crash")[0]["lease"].clone();
    cluster.configure_cards("crash", 1, "0s");
    cluster.signal_driver(Signal::KILL);

    assert_eq!(cluster.output("crash"), "vadd-bits");
    let leases = cluster.leases("crash");
    assert_eq!(leases.len(), 1);
    assert_ne!(leases[0]["lease"], cut_short);
    cluster.delete(&["crash"]);
}

#[test]
fn a_driver_told_to_stop_ends_its_load_first_and_the_lease_outlives_it() {
    let cluster = alone();
    cluster.add_cards("gentle", 1, "2s");
    cluster.launch("gentle", "gentle", "vadd");
    cluster.until("the load begins", || cluster.leases("gentle").len() == 1);
    let tokens = || Vec::from_iter(cluster.leases("gentle").iter().map(|it| it["lease"].clone()));
    let (before, driver) = (tokens(), cluster.driver_pid());
    cluster.signal_driver(Signal::TERM);

    assert_eq!(cluster.output("gentle"), "vadd-bits");
    cluster.until("a new driver runs", || ![None, driver].contains(&cluster.driver_pid()));
    assert_eq!(tokens(), before);
    cluster.delete(&["gentle"]);
    cluster.until("the new driver releases it", || cluster.leases("gentle").is_empty());
}

#[test]
fn a_claim_that_goes_while_the_kubelet_is_down_is_released_once_its_container_ends() {
    let cluster = alone();
    cluster.add_cards("gone", 2, "0s");
    for pod in ["ended", "running"] {
        cluster.launch(pod, "gone", "vadd");
        cluster.await_node(pod);
    }
    assert_eq!([cluster.output("ended"), cluster.output("running")], ["vadd-bits"; 2]);
    cluster.kill(Component::Kubelet);
    cluster.kubectl(&["delete", "pod", "--force", "ended", "running"]).ok();
    let claims = format!("{RESOURCES}/resourceclaims");
    cluster.until("the claims have gone", || {
        let claims = cluster.fetch(&claims);
        !claims.contains("ended-c0") && !claims.contains("running-c0")
    });
    cluster.kill_containers(r#"labels."io.kubernetes.pod.name"==ended"#);
    cluster.until("a lease is swept", || cluster.leases("gone").len() < 2);
    assert_mentions(&cluster.leases("gone")[0]["name"].to_string(), &["default/running-c0"]);

    // A kubelet that starts deletes the node's slices, and registers the driver anew.
    let uid = || cluster.slice(&cluster, "gone")["metadata"]["uid"].as_str().map(str::to_owned);
    let before = uid();
    cluster.run(Component::Kubelet);
    cluster.until("the slice is made again", || ![&None, &before].contains(&&uid()));
    cluster.until("the other is released", || cluster.leases("gone").is_empty());
    cluster.launch("later", "gone", "gzip");
    assert_eq!(cluster.output("later"), "gzip-bits");
    cluster.delete(&["later"]);
}

#[test]
fn an_api_server_that_comes_back_is_told_what_has_changed_as_far_as_its_features_go() {
    let cluster = alone();
    cluster.add_cards("outage", 2, "0s");
    let driver = cluster.driver_pid();
    cluster.kill(Component::ApiServer);
    cluster.host.devlease(&["cordon", "outage:sim0"]).ok();
    cluster.configure("gate", &format!("{}max_shared = 2", cluster.host.static_pool("gate", 1)));
    cluster.until("the driver notices", || cluster.driver_log().contains("cannot publish"));
    cluster.run_with(Component::ApiServer, &["--feature-gates=DRAConsumableCapacity=false"]);
    cluster.await_api();
    cluster.await_offer("outage", &["sim1"]);
    // Had the server dropped any of what was written, the driver would write it again and again.
    cluster.await_offer("gate", &["gate0"]);
    assert_eq!(cluster.devices("gate")[0]["capacity"], json!({"slots": {"value": "1"}}));

    cluster.kill(Component::ApiServer);
    cluster.run(Component::ApiServer);
    cluster.await_api();
    cluster.until("the card can be shared", || {
        cluster.devices("gate").first().is_some_and(|it| it["allowMultipleAllocations"] == true)
    });
    assert_eq!(cluster.driver_pid(), driver);
}

#[test]
fn a_second_driver_on_the_node_is_refused() {
    let cluster = shared();
    let mut second = cluster.host.command(program("devlease-dra"));
    second.args(["--node-name", &cluster.name]).env("KUBECONFIG", ADMIN);
    assert_mentions(&second.fails(), &["another devlease-dra is running"]);
}

#[test]
fn a_pod_s_lease_is_its_namespace_s_and_outlasts_the_loss_of_the_store() {
    let cluster = alone();
    cluster.add_cards("lost", 1, "0s");
    cluster.launch("lost", "lost", "vadd");
    assert_eq!(cluster.output("lost"), "vadd-bits");
    assert_eq!(cluster.leases("lost")[0]["user"], "default");

    // The driver works in the node's root, so the copy that it has left is in the node's /run.
    cluster.host.shell("rm -r state/boot-*").ok();
    let bundle = cluster.host.bundle("true").request("lost");
    assert_mentions(&cluster.host.wrapper().refusal(&bundle), &["held by default/lost-c0-"]);
    cluster.delete(&["lost"]);
}
