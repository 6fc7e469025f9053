//! What a grant of NVIDIA's cards costs, and what NVIDIA's own wrapper does.
//!
//! The cards, the driver's files and nvidia-smi are stand-ins. The kernel's log is the real one.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use test_bundles::{compiled, from_source};

use crate::rig::{NO_OP, Rig, docker_sized_spec, refresh};
use crate::timing::{medians, report, timed};

const ROUNDS: usize = 150;
const CARDS: u32 = 8;
/// No driver has it.
const MAJOR: u32 = 60;
const VERSION: &str = "580.95.05";
const CONTROL_NODES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// Those of that release of the driver.
const LIBRARIES: &str = "cuda cudadebugger nvcuvid nvoptix EGL_nvidia GLESv1_CM_nvidia GLESv2_nvidia \
    GLX_nvidia nvidia-allocator nvidia-cfg nvidia-eglcore nvidia-encode nvidia-fbc nvidia-glcore \
    nvidia-glsi nvidia-glvkspirv nvidia-gpucomp nvidia-ml nvidia-ngx nvidia-nvvm nvidia-opencl \
    nvidia-opticalflow nvidia-pkcs11 nvidia-present nvidia-ptxjitcompiler nvidia-rtcore \
    nvidia-sandboxutils nvidia-tls nvidia-vksc-core";

pub(crate) fn grant() {
    let rig = with_cards();
    let (one, all) = (rig.bundle("one", "gpu"), rig.bundle("all", &format!("gpu={CARDS}")));
    rig.time_create(&one);
    let calls = || fs::read_to_string(rig.path("machine/smi/calls")).expect("nvidia-smi's calls");
    let of_discovery = calls();
    let [floor, one, all] = medians(
        ROUNDS,
        [&|| timed(&mut rig.floor()), &|| rig.time_create_with_process(&one), &|| {
            rig.time_create_with_process(&all)
        }],
    );
    assert_eq!(calls(), of_discovery, "a grant has run nvidia-smi");
    println!(
        "a create that leases and records a process, on {CARDS} NVIDIA cards, against the floor"
    );
    report("one card", one, floor, None);
    report("all cards", all, floor, None);
}

/// Both wrap the no-op runtime. Theirs takes the same nodes and libraries from a CDI spec, its quickest
/// way, and keeps no record of who has a card.
pub(crate) fn toolkit() {
    let Some(program) = from_source("nvidia-container-runtime") else { return };
    let rig = with_cards();
    rig.install("their-runtime", fs::read(program).expect("NVIDIA's runtime"));
    rig.write("cdi/nvidia.json", cdi_spec(&rig).to_string());
    let config = format!(
        "[nvidia-container-runtime]\nmode = 'cdi'\nruntimes = [{NO_OP:?}]\n\
         [nvidia-container-runtime.modes.cdi]\nspec-dirs = [{:?}]\n",
        rig.path("cdi")
    );
    rig.write("theirs.toml", config);
    let theirs = |args: &[&str]| {
        let mut command = rig.runtime(&rig.path("their-runtime"), args);
        command.env("NVIDIA_CTK_CONFIG_FILE_PATH", rig.path("theirs.toml"));
        command
    };
    let their_create = |bundle: &Path| {
        refresh(bundle);
        timed(theirs(&["create", "--bundle"]).arg(bundle).arg("box"))
    };

    let mut spec = docker_sized_spec("");
    spec["process"]["env"] = json!(["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=0"]);
    let (naming, asking) = (rig.bundle_of("naming", &spec), rig.bundle("asking", "gpu"));
    let plain = rig.bundle("plain", "");
    their_create(&naming);
    let edited = fs::read_to_string(naming.join("config.json")).expect("a spec");
    assert!(edited.contains("/dev/nvidia0") && edited.contains("libcuda"), "it has given no card");
    let times = medians(
        ROUNDS,
        [
            &|| their_create(&naming),
            &|| rig.time_create_with_process(&asking),
            &|| their_create(&plain),
            &|| rig.time_create(&plain),
            &|| timed(&mut theirs(&["state", "box"])),
            &|| timed(&mut rig.wrapper(&["state", "box"])),
        ],
    );
    println!("the wrapper against nvidia-container-runtime");
    let calls = ["create with one card", "create that asks for nothing", "pass-through (state)"];
    for (call, pair) in calls.iter().zip(times.chunks(2)) {
        report(&format!("{call}: theirs"), pair[0], pair[0], None);
        report("  ours", pair[1], pair[0], None);
    }
}

/// A rig that has no pool but that of the cards that it detects.
fn with_cards() -> Rig {
    let rig = Rig::new(NO_OP, "");
    rig.configure(NO_OP, &format!("sysroot = {:?}", rig.path("machine")));
    let write = |file: &str, text: &str| rig.write(&format!("machine{file}"), text);
    write("/proc/driver/nvidia/version", &format!("NVRM version: NVIDIA UNIX  {VERSION}\n"));
    write("/sys/module/nvidia_uvm/refcnt", "0\n");
    write("/smi/report", "CUDA Version : 13.0\nGPU 0\n    Product Brand : NVIDIA\n");
    rig.install("machine/usr/bin/nvidia-smi", include_str!("../../tests/gpu/nvidia-smi.sh"));

    let mut query = "index, pci.bus_id, uuid, name, memory.total [MiB], compute_mode, \
        retired_pages.pending, mig.mode.current, remapped_rows.pending, remapped_rows.failure, \
        gpu_recovery_action, compute_cap\n"
        .to_owned();
    let mut links = String::from_iter((0..CARDS).map(|card| format!("\tGPU{card}")));
    links += "\tCPU Affinity\n";
    for card in 0..CARDS {
        let uuid = format!("GPU-{card:08x}-1111-2222-3333-444444444444");
        let bus_id = format!("0000:1{card}:00.0");
        let information = format!("GPU UUID: {uuid}\nDevice Minor: {card}\nGPU Excluded: No\n");
        write(&format!("/proc/driver/nvidia/gpus/{bus_id}/information"), &information);
        rig.make_node(&format!("machine/dev/nvidia{card}"), MAJOR, card);
        query += &format!(
            "{card}, 0000{bus_id}, {uuid}, NVIDIA A100, 40960 MiB, Default, [N/A], Disabled, No, No, \
             None, 8.0\n"
        );
        let row = (0..CARDS).map(|other| if other == card { "\t X " } else { "\tNV12" });
        links += &format!("GPU{card}{}\t0-7\n", String::from_iter(row));
    }
    write("/smi/query", &query);
    write("/smi/topo", &links);
    for (minor, name) in (CARDS..).zip(CONTROL_NODES) {
        rig.make_node(&format!("machine/dev/{name}"), MAJOR, minor);
    }
    std::os::unix::fs::symlink("/dev/kmsg", rig.path("machine/dev/kmsg")).expect("a link");
    for name in LIBRARIES.split(' ') {
        let options = ["-shared", "-nostdlib", &format!("-Wl,-soname,lib{name}.so.1")];
        rig.write(&format!("machine{}", library(name)), compiled("", &options));
    }
    rig
}

fn library(name: &str) -> String {
    format!("/usr/lib64/lib{name}.so.{VERSION}")
}

fn cdi_spec(rig: &Rig) -> Value {
    let on_host = |path: &str| rig.path(&format!("machine{path}"));
    let node = |name: &str| {
        let path = format!("/dev/{name}");
        json!({ "hostPath": on_host(&path), "path": path })
    };
    let card = |card| {
        let nodes = [node(&format!("nvidia{card}"))];
        json!({ "name": format!("{card}"), "containerEdits": { "deviceNodes": nodes } })
    };
    let mount = |path: String| {
        let options = ["ro", "nosuid", "nodev", "rbind", "rprivate"];
        json!({ "hostPath": on_host(&path), "containerPath": path, "options": options })
    };
    json!({
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": Vec::from_iter((0..CARDS).map(card)),
        "containerEdits": {
            "deviceNodes": CONTROL_NODES.map(node),
            "mounts": Vec::from_iter(LIBRARIES.split(' ').map(library).map(mount)),
        },
    })
}
