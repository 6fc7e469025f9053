//! Pods and plain containers draw on one store.

use serde_json::json;
use test_bundles::{Run, assert_mentions};

use crate::workload::{READ_BACK, card, pod_with};
use crate::{alone, shared};

#[test]
fn a_plain_container_and_a_pod_never_share_a_card() {
    // Another test's command could notice the container's end in the driver's place.
    let cluster = alone();
    cluster.add_cards("both", 1, "0s");
    let bundle = cluster.host.idle_bundle().request("both,ip=gzip");
    let container = cluster.host.wrapper().start(&bundle);
    cluster.await_offer("both", &[]);
    cluster.launch("after", "both", "vadd");
    cluster.await_event("after", "cannot allocate all claims");
    assert_eq!(container.exec(READ_BACK).ok(), "gzip-bits");

    // Killed and not deleted, so that no hook tells the store.
    container.kill();
    assert_eq!(cluster.output("after"), "vadd-bits");
    let bundle = cluster.host.bundle("true").request("both");
    assert_mentions(&cluster.host.wrapper().refusal(&bundle), &["held by default/after-c0-"]);

    cluster.delete(&["after"]);
    cluster.until("the card is released", || cluster.leases("both").is_empty());
    cluster.host.wrapper().run(&bundle).ok();
}

#[test]
fn a_pod_that_loses_the_race_is_told_to_whom_and_starts_later() {
    let cluster = shared();
    cluster.add_cards("race", 1, "0s");
    // A missing volume holds the pod between the scheduler's choice and the prepare.
    let mut objects = pod_with("loser", &[card("race", "vadd")], READ_BACK);
    objects[1]["spec"]["volumes"] = json!([{"name": "gate", "configMap": {"name": "gate"}}]);
    objects[1]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "gate", "mountPath": "/g"}]);
    cluster.apply(&objects);
    cluster.await_event("loser", "Successfully assigned");
    let winner = cluster.host.wrapper().start(&cluster.host.idle_bundle().request("race,ip=gzip"));
    cluster.kubectl(&["create", "configmap", "gate"]).ok();

    let message = cluster.await_event("loser", "cannot lease");
    assert_mentions(&message, &[&format!("held by {}", winner.id()), "delete the pod"]);
    assert!(!message.contains("wait="), "{message}");
    assert_eq!(winner.exec(READ_BACK).ok(), "gzip-bits");
    winner.delete();
    assert_eq!(cluster.output("loser"), "vadd-bits");
    cluster.delete(&["loser"]);
}

#[test]
fn the_wrapper_lets_a_pod_have_its_claims_cards_without_a_second_lease() {
    let cluster = shared();
    cluster.add_cards("wrapped", 2, "0s");
    let script =
        format!("echo $(for env in /run/devlease-claims/*/env; do . $env; {READ_BACK}; done)");
    let claims = [card("wrapped", "gzip"), card("wrapped", "vadd")];
    let mut objects = pod_with("wrapped", &claims, &script);
    objects[2]["spec"]["runtimeClassName"] = json!("devlease");
    let (version, name) = ("node.k8s.io/v1", json!({"name": "devlease"}));
    objects.insert(0, json!({"apiVersion": version, "kind": "RuntimeClass", "metadata": name, "handler": "devlease"}));
    cluster.apply(&objects);
    assert_eq!(cluster.output("wrapped"), "gzip-bits vadd-bits");
    let kinds: Vec<_> = cluster.leases("wrapped").iter().map(|it| it["kind"].clone()).collect();
    assert_eq!(kinds, ["claim", "claim"]);
    cluster.delete(&["wrapped"]);
}

#[test]
fn a_free_card_that_is_kept_for_the_node_s_queue_is_not_offered() {
    let cluster = shared();
    cluster.add_cards("queue", 2, "0s");
    let wrapper = cluster.host.wrapper();
    let _holder = wrapper.start(&cluster.host.idle_bundle().request("queue,id=sim0"));
    cluster.await_offer("queue", &["sim1"]);
    let bundle = cluster.host.idle_bundle().request("queue=2,wait=10m");
    let waiter = wrapper.launch("create", &bundle, &cluster.host.id("waiter")).job();
    cluster.await_offer("queue", &[]);
    drop(waiter);
    cluster.await_offer("queue", &["sim1"]);
}
