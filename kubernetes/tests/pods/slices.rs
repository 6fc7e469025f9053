//! What the driver publishes, and what it may.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use test_bundles::{Run, assert_mentions};

use crate::cluster::{ACCOUNT, RESOURCES};
use crate::{alone, shared};

#[test]
fn slices_follow_health_cordons_and_the_configuration() {
    let cluster = shared();
    cluster.configure("cam", &cluster.host.static_pool("cam", 2));
    cluster.await_offer("cam", &["cam0", "cam1"]);
    let slice = || cluster.slice(&cluster, "cam");
    assert_eq!(slice()["metadata"]["ownerReferences"][0]["name"], cluster.name);

    cluster.host.devlease(&["cordon", "cam:cam0"]).ok();
    cluster.await_offer("cam", &["cam1"]);
    cluster.host.devlease(&["uncordon", "cam:cam0"]).ok();
    fs::remove_file(cluster.host.node("cam1")).unwrap();
    cluster.await_offer("cam", &["cam0"]);

    cluster.configure("cam", "");
    cluster.until("the pool's slice is deleted", || slice()["code"] == 404);
}

#[test]
fn a_broken_configuration_withdraws_the_devices_until_it_is_mended() {
    let cluster = alone();
    let pool = cluster.host.static_pool("typo", 1);
    cluster.configure("typo", &pool);
    cluster.await_offer("typo", &["typo0"]);
    cluster.configure("typo", &format!("{pool}max_sharde = 2"));
    cluster.await_offer("typo", &[]);
    cluster.until("the driver says why", || cluster.driver_log().contains("max_sharde"));
    cluster.configure("typo", &pool);
    cluster.await_offer("typo", &["typo0"]);
}

#[test]
fn awkward_pools_fit_the_api_and_are_not_written_again_while_nothing_changes() {
    let cluster = alone();
    let (long, model) = ("Z".repeat(200), "é".repeat(50));
    let mut devices = vec![
        "{ id = '0000:3B:00.0/a', model = 'A100', numa_node = 1, memory = '81559Mi' }".to_owned(),
        format!("{{ id = '{long}', model = '{model}', memory = '1000001000B' }}"),
    ];
    devices.extend((2..130).map(|index| format!("{{ id = '{index}', memory = '{index}G' }}")));
    let devices = devices.join(", ");
    cluster.configure(
        "odd",
        &format!("[pools.'acme.com/n_pu']\nvendor = 'static'\ndevices = [{devices}]"),
    );
    let published = || {
        let mut slices = cluster.list(&format!("{RESOURCES}/resourceslices"));
        slices.retain(|slice| slice["spec"]["pool"]["name"].to_string().contains("acme-com-n-pu"));
        slices
    };
    cluster.until("both slices are there", || published().len() == 2);
    let first = &published()[0]["spec"]["devices"][0];
    assert_eq!(first["capacity"], json!({"memory": {"value": "81559Mi"}, "slots": {"value": "1"}}));
    let attributes = json!({
        "pool": {"string": "acme.com/n_pu"},
        "id": {"string": "0000:3B:00.0/a"},
        "vendor": {"string": "static"},
        "model": {"string": "A100"},
        "board": {"string": ""},
        "ip": {"string": ""},
        "numaNode": {"int": 1},
    });
    assert_eq!(first["attributes"], attributes);

    // The last test's changes may still be on their way. A driver that writes for no reason would
    // do so in every round, and never stay quiet for this long.
    cluster.until("the driver stops writing", || {
        let writes = cluster.driver_writes();
        sleep(Duration::from_secs(4));
        writes > 0 && cluster.driver_writes() == writes
    });
    cluster.configure("odd", "");
}

#[test]
fn the_driver_s_account_can_change_only_its_own_node_s_slices() {
    let cluster = shared();
    let create = |driver: &str, node: &str| {
        let pool = json!({"name": "p", "generation": 1, "resourceSliceCount": 1});
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": "trial"},
            "spec": {"driver": driver, "nodeName": node, "pool": pool},
        });
        let headers = format!(
            "Impersonate-User: {ACCOUNT}\r\n\
             Impersonate-Extra-authentication.kubernetes.io%2Fnode-name: {}\r\n",
            cluster.name
        );
        let path = format!("{RESOURCES}/resourceslices?dryRun=All");
        cluster.call("POST", &path, &headers, &slice.to_string())
    };
    assert_mentions(&create("devlease.io", &cluster.name), &["creationTimestamp"]);
    assert_mentions(
        &create("devlease.io", &cluster.nodes[1].name),
        &["only its own node's slices"],
    );
    assert_mentions(&create("other.example", &cluster.name), &["only its own node's slices"]);
}
