//! A claim's device is unplugged and plugged in again.

use serde_json::json;

use crate::shared;
use crate::workload::{class, container, pod_with, request};

#[test]
fn a_device_comes_back_to_a_running_pod_and_to_its_next_container() {
    let cluster = shared();
    let (host, node) = (&cluster.host, cluster.host.node("uart0"));
    cluster.configure("uart", &host.static_pool("uart", 1));
    cluster.apply(&[class("uart", "uart")]);
    cluster.await_offer("uart", &["uart0"]);
    // The first container ends once it has seen the new node, and is started again.
    let look = format!("$(stat -c %T {node}; probe {node})");
    let script = format!(
        "echo {look}; case \"{look}\" in c8*) ;; *) \
         until [ \"$(echo {look})\" = 'c8 allowed' ]; do sleep 0.1; done; exit ;; esac"
    );
    cluster.apply(&pod_with("bench", &[json!({"requests": [request("port", "uart")]})], &script));
    assert!(cluster.output("bench").ends_with(" allowed"));

    host.unplug("uart0");
    host.plug("uart0", 200, "666");
    cluster.until("the next container has it", || cluster.output("bench") == "c8 allowed");
    cluster.delete(&["bench"]);
}

#[test]
fn a_device_comes_back_only_to_the_container_that_has_asked_for_its_part_of_a_claim() {
    let cluster = shared();
    let (host, nodes) = (&cluster.host, ["port0", "port1"].map(|it| cluster.host.node(it)));
    cluster.configure("port", &host.static_pool("port", 2));
    cluster.apply(&[class("port", "port")]);
    cluster.await_offer("port", &["port0", "port1"]);
    let claim = json!({"requests": [request("a", "port"), request("b", "port")]});
    let mut objects = pod_with("halves", &[claim], "");
    // Each device is plugged in twice, so the first round has reached both when they look.
    let look = format!("$(echo $(stat -c %T {} {} 2>/dev/null))", nodes[0], nodes[1]);
    let script = format!(
        "echo ready; until echo {look} | grep -qw 'd[01]'; do sleep 0.1; done; echo saw {look} in all"
    );
    let using = |request| container(request, &script, json!([{"name": "c0", "request": request}]));
    objects[1]["spec"]["containers"] = json!([using("a"), using("b")]);
    cluster.apply(&objects);
    let outputs = || ["a", "b"].map(|name| cluster.output_of("halves", name));
    assert_eq!(outputs(), ["ready"; 2]);

    for (name, minor) in [("port0", 0xc9), ("port1", 0xca), ("port0", 0xd0), ("port1", 0xd1)] {
        host.plug(name, minor, "666");
    }
    cluster.until("both have looked", || outputs().iter().all(|it| it.ends_with("in all")));
    let mut seen = outputs();
    seen.sort();
    assert_eq!(seen, ["ready\nsaw d0 in all", "ready\nsaw d1 in all"]);
    cluster.delete(&["halves"]);
}
