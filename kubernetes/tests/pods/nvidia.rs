//! What NVIDIA's driver becomes in the containers of one claim, which share a CDI spec.

use std::fs;

use serde_json::json;
use test_bundles::{Run, assert_mentions};

use crate::alone;
use crate::workload::{class, container, pod_with, request};

const LOOK: &str =
    "echo $(ls /usr/local/nvidia/lib64) $(strings /etc/ld.so.cache | grep -c ^libcuda.so.1)";

#[test]
fn each_container_gets_the_driver_by_its_own_variables() {
    let cluster = alone();
    let (host, root) = (cluster.host, cluster.host.path("machine"));
    let card = "GPU UUID: GPU-00000000-1111-2222-3333-444444444444\nDevice Minor: 0\n";
    host.write("machine/proc/driver/nvidia/gpus/0000:1a:00.0/information", card);
    host.write("machine/proc/driver/nvidia/version", "NVRM version: 580.95.05\n");
    let (own, control) = (host.node("nvidia0"), host.node("nvidiactl"));
    host.shell(&format!(
        "set -e; cd machine; mkdir -p dev usr/lib64; cp -a {own} dev/nvidia0; cp -a {control} dev/nvidiactl
        for name in libcuda libnvidia-ml; do
            cc -shared -xc /dev/null -Wl,-soname,$name.so.1 -o usr/lib64/$name.so.580.95.05
        done"
    ))
    .ok();
    cluster.configure("cuda", &format!("sysroot = {root:?}\n[pools.cuda]\nvendor = 'nvidia'\n"));
    cluster.apply(&[class("cuda", "cuda")]);
    cluster.until("the pool is published", || cluster.devices("cuda").len() == 1);

    let mut objects = pod_with("cuda", &[json!({"requests": [request("card", "cuda")]})], LOOK);
    let containers = &mut objects.last_mut().unwrap()["spec"]["containers"];
    for (name, variable, value) in [
        ("monitor", "NVIDIA_DRIVER_CAPABILITIES", "utility"),
        ("newer", "NVIDIA_REQUIRE_DRIVER", "driver>600"),
    ] {
        let mut more = container(name, LOOK, json!([{"name": "c0"}]));
        more["env"] = json!([{"name": variable, "value": value}]);
        containers.as_array_mut().unwrap().push(more);
    }
    cluster.apply(&objects);
    assert_eq!(cluster.output("cuda"), "libcuda.so libcuda.so.1 libnvidia-ml.so.1 1");
    assert_eq!(cluster.output_of("cuda", "monitor"), "libnvidia-ml.so.1 0");
    assert_mentions(&cluster.await_event("cuda", "needs driver"), &["driver=580.95.05"]);
    cluster.delete("cuda");
    fs::remove_file(host.path("etc/conf.d/cuda.toml")).unwrap();
    cluster.await_offer("cuda", &[]);
}
