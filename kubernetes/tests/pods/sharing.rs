//! Pods share a device by slots and by memory, with each other and with plain containers.

use serde_json::{Value, json};
use test_bundles::assert_mentions;

use crate::workload::{READ_BACK, card, class, container, pod_with, request};
use crate::{Cluster, shared};

const LOOK: &str = "echo $DEVLEASE_DEVICES $DEVLEASE_MEMORY";
const NO_ROOM: &str = "cannot allocate all claims";

/// A request that names this capacity.
pub(crate) fn taking(name: &str, class: &str, capacity: Value) -> Value {
    let mut request = request(name, class);
    request["exactly"]["capacity"] = json!({"requests": capacity});
    request
}

fn launch(cluster: &Cluster, pod: &str, class: &str, capacity: Value) {
    let claim = json!({"requests": [taking("card", class, capacity)]});
    cluster.apply(&pod_with(pod, &[claim], LOOK));
}

/// Adds a pool of cards that have 80 GB and three slots.
fn add_pool(cluster: &Cluster, pool: &str, ids: &[&str]) {
    let node = |id| cluster.host.node(&format!("{pool}-{id}"));
    let device = |id| format!("{{ id = '{id}', memory = '80G', nodes = ['{}'] }}", node(id));
    let devices = Vec::from_iter(ids.iter().map(device)).join(", ");
    let keys = format!("vendor = 'static'\nmax_shared = 3\ndevices = [{devices}]");
    cluster.configure(pool, &format!("[pools.{pool}]\n{keys}"));
    cluster.apply(&[class(pool, pool)]);
    cluster.await_offer(pool, ids);
}

#[test]
fn sharers_fill_a_card_s_slots_and_never_mix_with_a_pod_that_wants_it_whole() {
    let cluster = shared();
    cluster.configure("slots", &format!("{}max_shared = 2", cluster.host.static_pool("slots", 1)));
    cluster.apply(&[class("slots", "slots")]);
    let launch = |pod, capacity| {
        let claim = json!({"requests": [taking("card", "slots", capacity)]});
        cluster.apply(&pod_with(pod, &[claim], "probe $DEVLEASE_NODES"));
    };
    for pod in ["slot-a", "slot-b"] {
        launch(pod, json!({"slots": 1}));
    }
    assert_eq!([cluster.output("slot-a"), cluster.output("slot-b")], ["allowed"; 2]);
    assert_eq!(cluster.host.device("slots", "slots0")["state"], "shared");
    launch("slot-c", json!({"slots": 1}));
    launch("whole", json!({}));
    cluster.await_event("slot-c", NO_ROOM);
    cluster.await_event("whole", NO_ROOM);

    cluster.delete(&["slot-a"]);
    assert_eq!(cluster.output("slot-c"), "allowed");
    cluster.delete(&["slot-b", "slot-c"]);
    assert_eq!(cluster.output("whole"), "allowed");
    assert_eq!(cluster.host.device("slots", "slots0")["state"], "leased");
    launch("slot-d", json!({"slots": 1}));
    cluster.await_event("slot-d", NO_ROOM);
    cluster.delete(&["slot-d", "whole"]);
}

#[test]
fn pods_and_plain_containers_share_a_card_by_memory() {
    let cluster = shared();
    add_pool(&cluster, "mixed", &["a"]);
    let (host, wrapper) = (cluster.host, cluster.host.wrapper());
    let plain = wrapper.start(&host.idle_bundle().request("mixed,shared,memory=30G"));
    cluster.until("the slice has what is left", || {
        let devices = cluster.devices("mixed");
        devices.first().is_some_and(|it| it["capacity"]["slots"]["value"] == "2")
    });
    launch(&cluster, "mixed-whole", "mixed", json!({}));
    launch(&cluster, "mixed-51", "mixed", json!({"slots": 1, "memory": "51G"}));
    cluster.await_event("mixed-whole", NO_ROOM);
    cluster.await_event("mixed-51", NO_ROOM);
    cluster.delete(&["mixed-whole", "mixed-51"]);

    launch(&cluster, "mixed-40", "mixed", json!({"slots": 1, "memory": "37.3Gi"}));
    assert_eq!(cluster.output("mixed-40"), "mixed:a 40050570036");
    let more = host.bundle("true").request("mixed,shared,memory=10G");
    assert_mentions(&wrapper.refusal(&more), &["default/mixed-40-c0-"]);
    // It names no memory, and so counts as a third of the card.
    launch(&cluster, "mixed-slot", "mixed", json!({"slots": 1}));
    cluster.await_event("mixed-slot", NO_ROOM);
    plain.delete();
    assert_eq!(cluster.output("mixed-slot"), "mixed:a");
    wrapper.run(&more).ok();
    cluster.delete(&["mixed-40", "mixed-slot"]);
}

#[test]
fn a_card_that_is_taken_keeps_no_pod_from_the_others() {
    let cluster = shared();
    add_pool(&cluster, "row", &["a", "b", "c"]);
    let large = json!({"slots": 1, "memory": "50G"});
    let pods = [("row-0", json!({"memory": "50G"})), ("row-1", large.clone()), ("row-2", large)];
    for (pod, capacity) in &pods {
        launch(&cluster, pod, "row", capacity.clone());
        cluster.await_node(pod);
    }
    let outputs = pods.map(|(pod, _)| cluster.output(pod));
    let mut cards = outputs.each_ref().map(|output| &output[..5]);
    cards.sort_unstable();
    assert_eq!(cards, ["row:a", "row:b", "row:c"]);
    // Without slots, memory only selects.
    assert_eq!(outputs.each_ref().map(|it| &it[5..]), ["", " 50000000000", " 50000000000"]);

    // Two containers of a pod have a share each, by a claim each.
    let part = json!({"requests": [taking("card", "row", json!({"slots": 1, "memory": "10G"}))]});
    let mut objects = pod_with("row-3", &[part.clone(), part], "");
    let using = |claim| container(claim, LOOK, json!([{"name": claim}]));
    let pod = objects.last_mut().unwrap();
    pod["spec"]["containers"] = json!([using("c0"), using("c1")]);
    cluster.apply(&objects);
    for output in ["c0", "c1"].map(|name| cluster.output_of("row-3", name)) {
        assert!(output.ends_with(" 10000000000"), "{output}");
    }
    cluster.delete(&["row-0", "row-1", "row-2", "row-3"]);
}

#[test]
fn an_fpga_is_shared_for_one_ip_and_loaded_once() {
    let cluster = shared();
    let keys = "vendor = 'simulated'\ncount = 1\nprogram_time = '1s'\nmax_shared = 3";
    cluster.configure("design", &format!("[pools.design]\n{keys}"));
    cluster.apply(&[class("design", "design")]);
    let launch = |pod, ip| {
        let mut claim = card("design", ip);
        claim["requests"] = json!([taking("card", "design", json!({"slots": 1}))]);
        cluster.apply(&pod_with(pod, &[claim], READ_BACK));
    };
    launch("vadd-a", "vadd");
    launch("vadd-b", "vadd");
    assert_eq!([cluster.output("vadd-a"), cluster.output("vadd-b")], ["vadd-bits"; 2]);
    launch("other-ip", "gzip");
    cluster.await_event("other-ip", "cannot lease");
    assert_eq!(cluster.loads("design"), 1);
    cluster.delete(&["vadd-a", "vadd-b"]);
    assert_eq!(cluster.output("other-ip"), "gzip-bits");
    cluster.delete(&["other-ip"]);
}
