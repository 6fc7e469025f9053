//! A claim's device is unplugged and plugged in again.

use serde_json::json;

use crate::shared;
use crate::workload::{class, pod_with, request};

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
    cluster.delete("bench");
}
