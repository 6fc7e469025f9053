//! What a pod gets for its claims, and what it is told when it can't.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;
use test_bundles::{IMAGE, Run, assert_mentions};

use crate::cluster::{RESOURCES, SHIPPED};
use crate::workload::{READ_BACK, card, class, config, container, pod_with, request};
use crate::{Cluster, shared};

/// Runs a shipped example, on the one image and network that there are here.
fn run_example(cluster: &Cluster, name: &str) -> String {
    let yaml = fs::read_to_string(format!("{SHIPPED}/examples/{name}.yaml")).unwrap();
    let yaml = yaml.replace("image: busybox", &format!("image: {IMAGE}")) + "  hostNetwork: true\n";
    cluster.kubectl(&["apply", "--filename=-"]).input(yaml).ok();
    let output = cluster.output(name);
    cluster.delete(&[name]);
    output
}

#[test]
fn a_pod_reads_back_its_ip_and_the_next_is_pending_until_it_ends() {
    let cluster = shared();
    cluster.add_cards("turns", 1, "0s");
    cluster.launch("first", "turns", "vadd");
    assert_eq!(cluster.output("first"), "vadd-bits");
    let claim = &cluster.pod("first")["status"]["resourceClaimStatuses"][0]["resourceClaimName"];
    let claim =
        format!("{RESOURCES}/namespaces/default/resourceclaims/{}", claim.as_str().unwrap());
    let uid = cluster.get(&claim)["metadata"]["uid"].as_str().unwrap().to_owned();
    assert_eq!(cluster.host.held_by(&uid), ["turns:sim0"]);
    let node = cluster.host.device("turns", "sim0")["nodes"][0].as_str().unwrap().to_owned();
    let stranger = cluster.host.bundle(&format!("mknod /dev/mine b {} && probe /dev/mine", {
        cluster.host.command("stat").args(["-Lc", "%Hr %Lr", &node]).ok()
    }));
    let stranger =
        stranger.set("/linux/resources/devices", json!([{"allow": true, "access": "rwm"}]));
    assert_eq!(cluster.host.runtime().run(&stranger).ok(), "denied");

    cluster.launch("second", "turns", "gzip");
    cluster.await_event("second", "cannot allocate all claims");
    assert_eq!(cluster.pod("second")["status"]["phase"], "Pending");

    cluster.delete(&["first"]);
    assert_eq!(cluster.output("second"), "gzip-bits");
    assert!(cluster.host.held_by(&uid).is_empty());
    assert!(!cluster.host.shell("ls /run/cdi").ok().contains(&uid));
    cluster.delete(&["second"]);
}

#[test]
fn a_container_gets_only_the_card_of_its_own_request() {
    let cluster = shared();
    cluster.add_cards("split", 2, "0s");
    let (mut gzip, mut vadd) = (config(json!({"ip": "gzip"})), config(json!({"IP": " VAdd "})));
    (gzip["requests"], vadd["requests"]) = (json!(["a"]), json!(["b"]));
    let requests = [request("a", "split"), request("b", "split")];
    let mut objects =
        pod_with("split", &[json!({"requests": requests, "config": [gzip, vadd]})], "");
    let script = format!("echo $({{ {READ_BACK}; }} 2>/dev/null)");
    let using = |request| container(request, &script, json!([{"name": "c0", "request": request}]));
    objects[1]["spec"]["containers"] = json!([using("a"), using("b")]);
    cluster.apply(&objects);
    assert_eq!(cluster.output_of("split", "a"), "gzip-bits");
    assert_eq!(cluster.output_of("split", "b"), "vadd-bits");
    cluster.delete(&["split"]);
}

#[test]
fn a_class_s_ip_goes_to_its_own_requests_unless_the_claim_names_another() {
    let cluster = shared();
    cluster.add_cards("classy", 3, "0s");
    let with_ip = |ip: &str| {
        let mut class = class(ip, "classy");
        class["spec"]["config"] = json!([config(json!({"ip": ip}))]);
        class
    };
    cluster.apply(&[with_ip("gzip"), with_ip("vadd")]);
    let mut own = config(json!({"ip": "vadd"}));
    own["requests"] = json!(["c"]);
    let requests = [request("a", "vadd"), request("b", "gzip"), request("c", "gzip")];
    cluster.apply(&pod_with(
        "classy",
        &[json!({"requests": requests, "config": [own]})],
        READ_BACK,
    ));
    assert_eq!(cluster.output("classy"), "vadd-bitsgzip-bitsvadd-bits");
    cluster.delete(&["classy"]);
}

#[test]
fn bad_parameters_show_in_describe_and_spare_the_pod_s_other_claim() {
    let cluster = shared();
    cluster.add_cards("typos", 3, "0s");
    let parameters = [config(json!({"bitstream": "vadd"}))];
    let bad = json!({"requests": [request("card", "typos")], "config": parameters});
    cluster.apply(&pod_with("bad-key", &[bad, card("typos", "gzip")], ""));
    cluster.await_node("bad-key");
    cluster.launch("bad-ip", "typos", "vad");

    cluster.await_event("bad-key", "bad parameters in the claim");
    let description = cluster.kubectl(&["describe", "pod", "bad-key"]).ok();
    assert_mentions(&description, &["\"bitstream\" is not a parameter", "the only one is ip"]);
    assert_mentions(&cluster.await_event("bad-ip", "cannot use IP \"vad\""), &["vadd"]);
    let leases = cluster.leases("typos");
    assert_eq!(leases.len(), 1);
    assert_mentions(leases[0]["request"].as_str().unwrap(), &["ip=gzip"]);

    cluster.delete(&["bad-key", "bad-ip"]);
    cluster.until("the good claim is released", || cluster.leases("typos").is_empty());
}

#[test]
fn a_load_that_outlasts_the_kubelet_s_limit_is_done_once_and_the_pod_starts() {
    let cluster = shared();
    cluster.add_cards("slow", 1, "47s");
    cluster.launch("slow", "slow", "vadd");
    assert_eq!(cluster.output("slow"), "vadd-bits");
    cluster.await_event("slow", "still being programmed");
    assert_eq!(cluster.loads("slow"), 1);
    cluster.delete(&["slow"]);
}

#[test]
fn the_fpga_examples_load_the_ip_and_prefer_a_card_that_has_it() {
    let cluster = shared();
    cluster.add_cards("fpga", 2, "0s");
    // Left to itself, the scheduler takes the first card.
    cluster
        .host
        .wrapper()
        .run(&cluster.host.bundle("true").request("fpga,id=sim1,ip=vadd,user=default"))
        .ok();
    cluster.until("the slice shows the IP", || {
        cluster.devices("fpga").get(1).is_some_and(|it| it["attributes"]["ip"]["string"] == "vadd")
    });
    assert_eq!(run_example(&cluster, "fpga-prefer-loaded"), "fpga:sim1");
    assert_eq!(cluster.loads("fpga"), 0);

    cluster.host.devlease(&["cordon", "fpga:sim1"]).ok();
    cluster.await_offer("fpga", &["sim0"]);
    assert_eq!(run_example(&cluster, "fpga-ip"), "fpga:sim0");
    assert_eq!(cluster.host.device("fpga", "sim0")["ip"], "vadd");
}

#[test]
fn the_gpu_examples_choose_by_memory_and_pcie_root() {
    let cluster = shared();
    let sysfs = cluster.host.path("gpus/sys/bus/pci/devices");
    fs::create_dir_all(&sysfs).unwrap();
    let mut devices = Vec::new();
    for (index, (root, memory)) in [(1, 80), (2, 16), (2, 80), (2, 40)].into_iter().enumerate() {
        let bus_id = format!("0000:{root}{index}:00.0");
        symlink(format!("../../../devices/pci0000:{root}0/{bus_id}"), sysfs.join(&bus_id)).unwrap();
        devices
            .push(format!("{{ id = 'GPU-{index}', bus_id = '{bus_id}', memory = '{memory}G' }}"));
    }
    let (root, devices) = (cluster.host.path("gpus"), devices.join(", "));
    let pool = format!(
        "[pools.gpu]\nvendor = 'static'\nmax_shared = 2\nsysroot = {root:?}\ndevices = [{devices}]"
    );
    cluster.configure("gpu", &pool);
    let pair = run_example(&cluster, "two-gpus");
    assert_eq!(BTreeSet::from_iter(pair.split(',')), ["gpu:GPU-2", "gpu:GPU-3"].into());
    assert!(run_example(&cluster, "any-gpu").starts_with("gpu:GPU-"));
    assert!(run_example(&cluster, "shared-gpu").ends_with(" 10000000000"));
}
