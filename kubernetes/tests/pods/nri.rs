//! The NRI plugin under a real kubelet, beside the driver.

use serde_json::json;
use test_bundles::{Run, program};

use crate::alone;
use crate::workload::{READ_BACK, pod_with};

#[test]
fn the_kubelet_s_next_try_gets_a_load_that_has_outlasted_the_engine_s_limit() {
    // The plugin judges every pod of the node.
    let cluster = alone();
    cluster.configure_cards("annotated", 1, "3s");
    cluster.add_cards("claimed", 1, "0s");
    let _plugin = cluster.host.command(program("devlease-nri")).job();
    cluster.until("the plugin connects", || !cluster.host.syslog("connected").is_empty());

    let mut pod = pod_with("annotated", &[], READ_BACK);
    pod[0]["metadata"]["annotations"] = json!({"devlease.io/request": "annotated,ip=gzip"});
    pod[0]["spec"]["nodeName"] = json!(cluster.name);
    cluster.apply(&pod);
    cluster.launch("claimed", "claimed", "vadd");
    cluster.await_event("annotated", "not ready yet");
    assert_eq!(
        [cluster.output("annotated"), cluster.output("claimed")],
        ["gzip-bits", "vadd-bits"]
    );
    let loads = cluster.host.syslog("programmed");
    assert_eq!(loads.iter().filter(|line| line.contains("annotated:sim0")).count(), 1);
    let leases = [cluster.leases("annotated"), cluster.leases("claimed")].concat();
    let holders: Vec<_> = leases.iter().map(|it| json!([it["kind"], it["user"]])).collect();
    assert_eq!(holders, [json!(["container", "default"]), json!(["claim", "default"])]);

    cluster.delete(&["annotated", "claimed"]);
    assert!(cluster.host.syslog("released").iter().any(|line| line.contains("annotated:sim0")));
}
