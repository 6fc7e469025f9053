//! What a claim's containers get of NVIDIA's driver, and of its daemon that limits a sharer.

use std::fs;

use serde_json::{Value, json};
use test_bundles::{Host, PROBE, Run, assert_mentions};

use crate::sharing::taking;
use crate::workload::{class, container, pod_with, request};
use crate::{alone, shared};

const LOOK: &str = "echo $(ls /usr/local/nvidia/lib64) $(strings /etc/ld.so.cache | grep -c ^libcuda.so.1) \
    $(find /usr/lib /usr/lib64 -name 'libcuda*' -type f)";

/// Where a container has libcuda if the hook can't enter it, as under gVisor or Kata.
fn in_a_sandbox(host: &Host) -> String {
    let spec = host.shell("cat $(grep -l libcuda /run/cdi/*.json | head -1)").ok();
    let edits = &serde_json::from_str::<Value>(&spec).unwrap()["containerEdits"];
    let script = "echo $(find /usr/lib /usr/local -name libcuda.so.1 -type f -size +0)";
    let mut bundle = host.bundle(script);
    for mount in edits["mounts"].as_array().unwrap() {
        let mount = json!({
            "source": mount["hostPath"], "destination": mount["containerPath"],
            "type": mount["type"].as_str().unwrap_or("bind"), "options": mount["options"],
        });
        bundle = bundle.push("/mounts", mount);
    }
    let hook = edits["hooks"].as_array().unwrap().last().unwrap();
    let line = format!(r#"sed 's/"pid":[0-9]*/"pid":'$$/ | {} {}"#, hook["path"], hook["args"][1]);
    let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", line], "env": hook["env"]});
    host.runtime().run(&bundle.push("/hooks/createRuntime", hook)).ok()
}

#[test]
fn each_container_gets_the_driver_by_its_own_variables() {
    let cluster = alone();
    let (host, root) = (cluster.host, cluster.host.path("machine"));
    for minor in 0..2 {
        let card = format!(
            "GPU UUID: GPU-0000000{minor}-1111-2222-3333-444444444444\nDevice Minor: {minor}\n"
        );
        host.write(format!("machine/proc/driver/nvidia/gpus/0000:1{minor}:00.0/information"), card);
    }
    host.write("machine/proc/driver/nvidia/version", "NVRM version: 580.95.05\n");
    let nodes =
        ["nvidia0", "nvidia1", "nvidiactl"].map(|name| host.node(name).to_string()).join(" ");
    host.shell(&format!(
        "set -e; cd machine; mkdir -p dev usr/lib64; cp -a {nodes} dev
        for name in libcuda libnvidia-ml; do
            cc -shared -xc /dev/null -Wl,-soname,$name.so.1 -o usr/lib64/$name.so.580.95.05
        done"
    ))
    .ok();
    cluster.configure("cuda", &format!("sysroot = {root:?}\n[pools.cuda]\nvendor = 'nvidia'\n"));
    cluster.apply(&[class("cuda", "cuda")]);
    cluster.until("the pool is published", || cluster.devices("cuda").len() == 2);

    let claim = json!({"requests": [request("card", "cuda")]});
    let mut objects = pod_with("cuda", &[claim.clone(), claim], LOOK);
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
    assert_eq!(
        cluster.output("cuda"),
        "libcuda.so libcuda.so.1 libnvidia-ml.so.1 1 /usr/lib64/libcuda.so.580.95.05"
    );
    assert_eq!(cluster.output_of("cuda", "monitor"), "libnvidia-ml.so.1 0");
    assert_mentions(&cluster.await_event("cuda", "needs driver"), &["driver=580.95.05"]);
    assert_eq!(in_a_sandbox(host), "/usr/lib/libcuda.so.1 /usr/local/nvidia/lib64/libcuda.so.1");
    cluster.delete(&["cuda"]);
    fs::remove_file(host.path("etc/conf.d/cuda.toml")).unwrap();
    cluster.await_offer("cuda", &[]);
}

/// Makes a machine with one card of 40 GiB in the folder `mps`. In the place of its socket, its daemon
/// notes its limit and whether it can open the card.
fn add_machine_with_mps(host: &Host) {
    let uuid = "GPU-00000007-1111-2222-3333-444444444444";
    let card = format!("GPU UUID: {uuid}\nDevice Minor: 0\n");
    host.write("mps/proc/driver/nvidia/gpus/0000:17:00.0/information", card);
    host.write("mps/proc/driver/nvidia/version", "NVRM version: 580.95.05\n");
    let query = format!(
        "index, pci.bus_id, uuid, name, memory.total [MiB], compute_mode, retired_pages.pending, \
         mig.mode.current, remapped_rows.pending, remapped_rows.failure, gpu_recovery_action\n\
         0, 00000000:17:00.0, {uuid}, A100, 40960 MiB, Default, [N/A], Disabled, No, No, None\n"
    );
    host.write("mps/smi/query", query);
    host.write("mps/smi/list", format!("GPU 0: A100 (UUID: {uuid})\n"));
    host.write("mps/smi/apps", "gpu_bus_id, pid, process_name\n");
    let [card, control] = ["mps/nvidia0", "mps/nvidiactl"].map(|name| host.node(name));
    let daemon = format!(
        "{PROBE}cd \"$CUDA_MPS_PIPE_DIRECTORY\" && touch /dev/shm/cuda.shm || exit
        echo \"${{CUDA_MPS_PINNED_DEVICE_MEM_LIMIT#*=}} $(probe {card})\" >new
        mv new control; exec sleep 600"
    );
    let daemon = host.script("mps-daemon", &daemon);
    let smi = concat!(env!("CARGO_MANIFEST_DIR"), "/../test-bundles/tests/gpu/nvidia-smi.sh");
    host.shell(&format!(
        "set -e; cd mps; mkdir -p dev usr/lib64; cp -a {card} {control} dev
        install -D {smi:?} usr/bin/nvidia-smi; mv {daemon:?} usr/bin/nvidia-cuda-mps-control
        for name in libcuda libnvidia-ml; do
            cc -shared -xc /dev/null -Wl,-soname,$name.so.1 -o usr/lib64/$name.so.580.95.05
        done"
    ))
    .ok();
}

#[test]
fn a_sharer_is_held_to_its_memory_by_a_daemon_that_goes_with_its_claim() {
    let cluster = shared();
    let host = cluster.host;
    add_machine_with_mps(host);
    let keys = format!("vendor = 'nvidia'\nmax_shared = 4\nsysroot = {:?}", host.path("mps"));
    cluster.configure("mps", &format!("[pools.mps]\n{keys}"));
    cluster.apply(&[class("mps", "mps")]);
    let script = "echo $(cat $CUDA_MPS_PIPE_DIRECTORY/control; ls /dev/shm)";
    let share = |memory| json!({"requests": [taking("card", "mps", json!({"slots": 1, "memory": memory}))]});
    cluster.apply(&pod_with("mps-10", &[share("10Gi")], script));
    // The last claim's folder is the container's /run/devlease.
    cluster.configure("beside", &host.static_pool("beside", 1));
    cluster.apply(&[class("beside", "beside")]);
    let other = json!({"requests": [crate::workload::request("card", "beside")]});
    cluster.apply(&pod_with("mps-20", &[share("20Gi"), other], script));
    assert_eq!(cluster.output("mps-10"), "10240M allowed cuda.shm");
    assert_eq!(cluster.output("mps-20"), "20480M allowed cuda.shm");
    let enforced =
        Vec::from_iter(cluster.leases("mps").iter().map(|it| it["memory_enforced"].clone()));
    assert_eq!(enforced, [true; 2]);

    cluster.delete(&["mps-10", "mps-20"]);
    cluster.until("the daemons' cgroups and folders have gone", || {
        let folders = [host.cgroup_root().into(), host.inside("/run")];
        let mut all = folders.into_iter().flat_map(|it| fs::read_dir(it).unwrap().flatten());
        !all.any(|it| it.file_name().to_string_lossy().starts_with("devlease-limiter-"))
    });
    cluster.configure("mps", "");
}
