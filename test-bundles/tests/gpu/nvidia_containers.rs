//! What real containers get from the `nvidia` vendor.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use test_bundles::{
    Bundle, Docker, Generation, IDLE, Run, Runner, Runtime, Way, assert_mentions, last_release,
    program,
};

use crate::machine::{Machine, project_file};
use crate::nvidia_machine::{VERSION, bus_id, uuid};

/// Builds the CUDA probe into the bundle, with the C library that `compiler` links against.
fn add_probe(bundle: &Bundle, compiler: &str) {
    let probe = bundle.rootfs().join("bin/probe");
    let source = project_file("test-bundles/tests/gpu/probe.c");
    Command::new(compiler).arg("-o").arg(&probe).arg(source).arg("-ldl").ok();
    let musl = format!("/lib/ld-musl-{}.so.1", std::env::consts::ARCH);
    let needs = if compiler == "cc" { Command::new("ldd").arg(&probe).ok() } else { musl };
    for file in needs.split_whitespace().filter(|word| word.starts_with('/')) {
        Command::new("install").args(["-D", file]).arg(bundle.rootfs().join(&file[1..])).ok();
    }
}

/// The files of a root that have any content, with their sizes and times.
fn contents(root: &Path) -> String {
    let not_mount_points = ["(", "-type", "l", "-o", "-type", "f", "!", "-empty", ")"];
    Command::new("find").arg(root).args(not_mount_points).args(["-printf", "%p %s %T@\n"]).ok()
}

#[test]
fn a_read_only_image_loads_the_driver_by_soname_with_glibc_and_musl() {
    let musl = test_bundles::tool("musl-gcc").map(|_| "musl-gcc");
    for compiler in ["cc"].into_iter().chain(musl) {
        for runtime in Runtime::runc_and_crun() {
            let machine = Machine::on(runtime).with_cards(&[1, 0]);
            let debians = format!("/usr/lib/{}-linux-gnu/nvidia/current", std::env::consts::ARCH);
            machine.install_libraries(compiler, &debians, VERSION);
            for way in Way::BOTH {
                // With no variable to help it.
                let bundle = way.bundle(&machine.host, "gpu", "env -i /bin/probe");
                let bundle = bundle.set("/root/readonly", json!(true));
                add_probe(&bundle, compiler);
                let (root, before) = (bundle.rootfs(), contents(&bundle.rootfs()));
                assert_eq!(way.runner(&machine.host).run(&bundle).ok(), "devices=1 answer=42");
                assert_eq!(contents(&root), before);
            }
        }
    }
}

#[test]
fn a_container_gets_its_cards_and_the_control_nodes_and_no_other() {
    let machine = Machine::new().with_cards(&[2, 3, 0]);
    for (index, node) in [(0, "renderD128"), (1, "renderD129")] {
        machine.write(&format!("/sys/bus/pci/devices/{}/drm/{node}/dev", bus_id(index)), "");
        machine.node(&format!("/dev/dri/{node}"));
    }
    for way in Way::BOTH {
        let script = "cd /dev; for n in nvidia* dri/*; do echo $n $(probe $n); done | grep allowed";
        let nodes = machine.run(way, "gpu,id=1", script).replace(" allowed\n", " ");
        assert_eq!(nodes, "nvidia-uvm nvidia-uvm-tools nvidia3 nvidiactl dri/renderD129 allowed");
    }
}

#[test]
fn a_container_gets_the_tools_firmware_and_sockets_read_only() {
    let machine = Machine::new().with_cards(&[0]);
    machine.install_libraries("cc", "/usr/lib64", VERSION);
    machine.write(&format!("/usr/lib/libcuda.so.{VERSION}"), "a 32-bit library");
    machine.write(&format!("/lib/firmware/nvidia/{VERSION}/gsp_ga10x.bin"), "firmware\n");
    machine.write("/etc/OpenCL/vendors/nvidia.icd", "icd\n");
    machine.write("/run/nvidia-persistenced/socket", "socket\n");
    let script = "/usr/bin/nvidia-smi -L
        cat /lib/firmware/nvidia/*/gsp* /etc/OpenCL/vendors/* /run/nvidia-persistenced/socket
        echo /usr/lib64/*; head -c4 /usr/lib/libcuda.so | tail -c3; echo
        touch /usr/lib/libcuda.so.1 /usr/bin/nvidia-smi 2>&1 | grep -c Read-only";
    let expected = format!(
        "GPU 0: Card (UUID: {})\nfirmware\nicd\nsocket\n\
         /usr/lib64/libcuda.so /usr/lib64/libcuda.so.1 /usr/lib64/libcuda.so.{VERSION} \
         /usr/lib64/libnvidia-ml.so.1 /usr/lib64/libnvidia-ml.so.{VERSION}\nELF\n2",
        uuid(0)
    );
    for way in Way::BOTH {
        assert_eq!(machine.run(way, "gpu", script), expected);
    }
}

#[test]
fn an_images_own_variables_are_overruled_or_extended() {
    let machine = Machine::new().with_cards(&[0, 1]);
    machine.install_libraries("cc", "/usr/lib64", VERSION);
    let bundle =
        machine.host.bundle("echo $NVIDIA_VISIBLE_DEVICES $LD_LIBRARY_PATH").request("gpu");
    let bundle = bundle.env("NVIDIA_VISIBLE_DEVICES", "all").env("LD_LIBRARY_PATH", "/opt/lib");
    assert_eq!(machine.host.wrapper().run(&bundle).ok(), "void /usr/local/nvidia/lib64:/opt/lib");
}

#[test]
fn missing_nodes_are_made_as_the_driver_wants_them() {
    let machine = Machine::new().with_cards(&[3]);
    fs::remove_dir_all(machine.path("/dev")).unwrap();
    machine.write("/proc/devices", "Character devices:\n195 nvidia\n");
    let params = "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 44\nDeviceFileMode: 432\n";
    machine.write("/proc/driver/nvidia/params", params);
    let devices = machine.path("/proc/devices");
    let modprobe = format!("#!/bin/sh\necho \"511 $1\" >>{}\n", devices.display());
    machine.install("/sbin/modprobe", &modprobe);
    // They are only looked at: this machine might have the real driver.
    let nodes = machine.run(Way::Wrapper, "gpu", "cd /dev; stat -c '%n %t:%T %a %g' nvidia*");
    let expected = [
        "nvidia-uvm 1ff:0 666 0",
        "nvidia-uvm-tools 1ff:1 666 0",
        "nvidia3 c3:3 660 44",
        "nvidiactl c3:ff 660 44",
    ];
    assert_eq!(nodes, expected.join("\n"));
}

#[test]
fn uvm_nodes_that_an_earlier_driver_left_are_made_anew_or_withheld() {
    let machine = with_toolkit(VERSION);
    machine.write("/proc/devices", "Character devices:\n 60 other\n195 nvidia\n");
    let script = "cd /dev; stat -c %t:%T nvidia-uvm* 2>/dev/null; true";
    assert_eq!(machine.run(Way::Wrapper, "gpu", script), "");
    let report = machine.host.devlease(&["doctor"]).outcome().stdout;
    assert_mentions(&report, &["modprobe nvidia-uvm"]);

    let devices = machine.path("/proc/devices");
    machine.install("/sbin/modprobe", &format!("#!/bin/sh\necho \"511 $1\" >>{devices:?}\n"));
    assert_eq!(machine.run(Way::Wrapper, "gpu", script), "1ff:0\n1ff:1");
    machine.change("/proc/devices", "", "511", "510");
    assert_eq!(machine.run(Way::Wrapper, "gpu", script), "1fe:0\n1fe:1");
}

#[test]
fn capability_nodes_follow_their_drivers_major() {
    let machine = Machine::new().with_cards(&[0]);
    machine.divide_first_card(&[1]);
    for major in [510, 511] {
        machine.write("/proc/devices", format!("195 nvidia\n{major} nvidia-caps\n"));
        let nodes = machine.run(Way::Wrapper, "gpu", "stat -c %t:%T /dev/nvidia-caps/*");
        assert_eq!(nodes, format!("{major:x}:c\n{major:x}:d"));
    }
}

#[test]
fn a_sandbox_that_lists_no_driver_keeps_its_nodes() {
    let machine = Machine::new().with_cards(&[0]);
    machine.write("/proc/devices", "Character devices:\n  1 mem\n");
    assert_eq!(machine.run(Way::Wrapper, "gpu", "probe /dev/nvidia-uvm"), "allowed");
}

#[test]
fn no_node_is_made_where_the_driver_forbids_it() {
    let machine = Machine::new().with_cards(&[0]);
    fs::remove_file(machine.path("/dev/nvidia0")).unwrap();
    machine.write("/proc/driver/nvidia/params", "ModifyDeviceFiles: 0\n");
    assert_mentions(&machine.refusal("gpu"), &["nvidia0 is missing", "administrator"]);
}

#[test]
fn a_mig_instance_brings_its_card_and_only_its_own_capabilities() {
    let machine = Machine::new().with_cards(&[0]);
    machine.change("/smi/query", "", "Disabled", "Enabled");
    machine.write("/smi/report", machine.add_instances(&[(1, 0), (1, 1), (2, 0)]));
    let instances = (0..3).map(|n| format!("\n  MIG 1c.3g.20gb Device {n}: (UUID: MIG-{n})"));
    machine.change("/smi/list", "", ")", &format!("){}", instances.collect::<String>()));
    let _neighbour =
        machine.host.wrapper().start(&machine.host.idle_bundle().request("gpu,id=0:0"));
    for way in Way::BOTH {
        let nodes = machine.run(way, "gpu,id=0:1", "cd /dev; echo nvidia? $(ls nvidia-caps)");
        assert_eq!(nodes, "nvidia0 nvidia-cap12 nvidia-cap14");
    }
}

#[test]
fn a_binding_includes_the_gpus_own_memory_unless_the_users_cpuset_excludes_it() {
    let machine = Machine::new().with_cards(&[0]);
    let matrix = "\tGPU0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\nGPU0\t X \t0\t0\t\t2\n";
    machine.write("/smi/topo", matrix);
    // The real runtime would refuse a node that this machine lacks.
    let runtime = machine.host.script("shows-mems", "jq -r .linux.resources.cpu.mems $(cat spec)");
    machine.configure(&format!(
        "runtime = {runtime:?}\nnuma_nodes = [{{ id = 0, cpus = '0', memory = '1Gi' }}]"
    ));
    for (given, bound) in [("", "0,2"), ("0-3", "0,2"), ("0-1", "0")] {
        let bundle = machine.host.bundle("true").request("gpu,numa=bind");
        let bundle = bundle.set("/linux/resources/cpu/mems", json!(given));
        machine.host.write("spec", bundle.path().join("config.json").to_str().unwrap());
        assert_eq!(machine.host.wrapper().run(&bundle).ok(), bound);
    }
}

/// A machine whose toolkit wrote its spec for `version`, at a time when card 0 had minor 0.
fn with_toolkit(version: &str) -> Machine {
    let machine = Machine::new().with_cards(&[1, 0]);
    machine.install_libraries("cc", "/usr/lib64", VERSION);
    let hook =
        machine.host.hook_script("nvidia-cdi-hook", "echo ran >rootfs/hook || echo ran >hook");
    let library = format!("/usr/lib64/libcuda.so.{version}");
    let card = |n: usize| {
        let nodes = [json!({"path": format!("/dev/nvidia{n}")})];
        json!({"name": n.to_string(), "containerEdits": {"env": [format!("MINOR={n}")], "deviceNodes": nodes}})
    };
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [card(0), card(1)],
        "containerEdits": {
            "deviceNodes": [
                {"path": "/dev/nvidiactl"}, {"path": "/dev/nvidia-modeset"}, {"path": "/dev/nvidia-uvm"},
            ],
            "hooks": [{"hookName": "createContainer", "path": hook}],
            "mounts": [
                {"hostPath": library, "containerPath": library, "options": ["ro", "rbind"]},
                {"hostPath": "/run/gone/socket", "containerPath": "/run/gone/socket"},
            ],
        },
    });
    machine.write("/var/run/cdi/nvidia.json", spec.to_string());
    machine
}

const WHOSE_EDITS: &str = "echo $MINOR /dev/nvidia? $(cat /hook) /usr/lib64/libcuda.so.*";
const OUR_EDITS: &str = "/dev/nvidia1 /usr/lib64/libcuda.so.1 /usr/lib64/libcuda.so.580.95.05";

#[test]
fn the_toolkits_edits_and_hooks_serve_unless_the_pool_says_otherwise() {
    let machine = with_toolkit(VERSION);
    let theirs = format!("1 /dev/nvidia1 ran /usr/lib64/libcuda.so.{VERSION}");
    for way in Way::BOTH {
        assert_eq!(machine.run(way, "gpu,id=0", WHOSE_EDITS), theirs);
    }
    machine.configure("[pools.gpu]\nvendor = \"nvidia\"\ntoolkit_spec = false");
    assert_eq!(machine.run(Way::Wrapper, "gpu,id=0", WHOSE_EDITS), OUR_EDITS);
}

#[test]
fn a_toolkit_spec_for_an_earlier_driver_is_passed_over() {
    assert_eq!(with_toolkit("535.1").run(Way::Wrapper, "gpu,id=0", WHOSE_EDITS), OUR_EDITS);
}

#[test]
fn the_check_for_real_hosts_passes_on_stand_ins_and_fails_without_the_libraries() {
    let machine = Machine::new().with_cards(&[1, 0]);
    machine
        .host
        .script("nvidia-smi", &format!("exec {:?} \"$@\"", machine.path("/usr/bin/nvidia-smi")));
    machine.describe_cards("13.0", "NVIDIA", "8.0");
    // The first card has the check's probe on it, for as long as that runs.
    machine.write("/sys/module/nvidia_uvm/refcnt", "1");
    let apps = format!("pgrep -xf 'probe fill' | sed 's/.*/{}, &, probe/'", bus_id(0));
    machine.break_card(0, &format!("(echo gpu_bus_id, pid, process_name; {apps}) >\"$smi/apps\""));
    machine.write(&format!("/sys/bus/pci/devices/{}/config", bus_id(0)), [0x10; 64]);
    let check = || {
        let mut check = machine.host.command(project_file("scripts/check-gpu"));
        check.arg("--programs").arg(program("devlease").parent().unwrap());
        check.arg("--root").arg(machine.path("/")).outcome()
    };
    let outcome = check();
    outcome.fails();
    assert_mentions(&outcome.stdout, &["FAIL  wrapper: a CUDA kernel runs", "libcuda.so.1"]);
    machine.install_libraries("cc", "/usr/lib64", VERSION);
    let report = check().ok();
    assert_eq!(report.lines().filter(|line| line.starts_with("ok ")).count(), 15, "{report}");
}

#[test]
fn two_docker_containers_that_each_ask_for_two_gpus_get_different_ones() {
    let machine = Machine::new().with_cards(&[2, 3, 0, 1]);
    machine.install_libraries("cc", "/usr/lib64", VERSION);
    let docker = Docker::with_wrapper(&machine.host, Generation::Old);
    let options = ["--runtime=devlease", "--read-only", "-e", "DEVLEASE_REQUEST=gpu=2"];
    let start = || docker.run(&[&options[..], &["--detach"]].concat(), IDLE).ok();
    let script = "echo /dev/nvidia? $NVIDIA_VISIBLE_DEVICES $(ls /usr/lib/libcuda.so.1)";
    let seen = [start(), start()].map(|id| docker.exec(&id, script).ok());
    let nodes = ["/dev/nvidia2 /dev/nvidia3", "/dev/nvidia0 /dev/nvidia1"];
    assert_eq!(seen, nodes.map(|nodes| format!("{nodes} void /usr/lib/libcuda.so.1")));
    assert_mentions(&docker.run(&options, "true").fails(), &["0 of 4"]);
}

#[test]
fn gpus_are_leased_on_a_host_with_no_config_file() {
    let machine = Machine::new().with_cards(&[2, 3, 0]);
    let bundle = machine.host.bundle("echo /dev/nvidia?").request("gpu=2");
    let script = format!(
        "unset DEVLEASE_CONFIG; test ! -e /etc/devlease
        cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty machine/dev
        mount -t tmpfs dev /dev; cp -a machine/dev/* /dev
        mount --bind machine/proc/driver /proc/driver
        devlease-runtime run --bundle {:?} {}",
        bundle.path(),
        machine.host.id("plain")
    );
    let nodes = machine.host.command("unshare").args(["--mount", "sh", "-ec", &script]).ok();
    assert_eq!(nodes, "/dev/nvidia2 /dev/nvidia3");
}

#[test]
fn a_holder_of_the_last_release_keeps_its_card_and_can_be_joined_and_started_again() {
    const LOOK: &str = "echo $DEVLEASE_DEVICES; test -s /usr/lib/libcuda.so.1";
    let Some(earlier) = last_release() else { return };
    let machine = Machine::new().with_cards(&[0, 1]).with_driver();
    let (host, card) = (&machine.host, |index| format!("gpu:{}", uuid(index)));
    let bundle = host.idle_bundle().request("gpu").env("NVIDIA_REQUIRE_DRIVER", "driver>=500");
    let holder = Runner::new(host, earlier.join("devlease-runtime")).start(&bundle);
    assert_eq!(machine.run(Way::Wrapper, &format!("join={}", holder.id()), LOOK), card(0));
    assert_eq!(machine.run(Way::Wrapper, "gpu", LOOK), card(1));
    assert_eq!(holder.exec(LOOK).ok(), card(0));
    host.wrapper().command(&["delete", "--force", holder.id()]).ok();
    assert!(host.holders().is_empty());
    // Its root has the empty files that the libraries were mounted on.
    assert_eq!(host.wrapper().start(&bundle).exec(LOOK).ok(), card(0));
}
