//! How the `nvidia` vendor finds cards, judges them, and knows when to look again.

use std::fs;
use std::path::Path;

use serde_json::json;
use test_bundles::{Run, Runtime, Way, assert_mentions, skip, wait_until};

use crate::machine::Machine;
use crate::nvidia_machine::{VERSION, bus_id, uuid};

const LOST: &str =
    "echo 'Unable to determine the device handle for GPU1: 0000:1B:00.0: Unknown Error'";

#[test]
fn a_host_without_a_driver_has_no_pool() {
    assert_eq!(Machine::new().devices().len(), 0);
}

#[test]
fn cards_fill_the_gpu_pool_unasked_and_their_minors_come_from_proc() {
    let machine = Machine::new().with_cards(&[2, 3, 0]);
    assert_eq!(machine.column("pool"), json!(["gpu", "gpu", "gpu"]));
    assert_eq!(machine.column("id"), json!([0, 1, 2].map(uuid)));
    assert_eq!(machine.column("aliases"), json!([["0"], ["1"], ["2"]]));
    assert_eq!(machine.nodes(), json!([["/dev/nvidia2"], ["/dev/nvidia3"], ["/dev/nvidia0"]]));
}

#[test]
fn a_container_that_asks_for_nothing_starts_no_tool() {
    let machine = Machine::new().with_cards(&[0]);
    machine.host.wrapper().run(&machine.host.bundle("true")).ok();
    assert_eq!(machine.smi_calls(), 0);
}

#[test]
fn a_second_start_runs_no_tool() {
    let machine = Machine::new().with_cards(&[0, 1]);
    machine.describe_cards("13.0", "NVIDIA", "8.0");
    machine.run(Way::Wrapper, "gpu", "true");
    assert_eq!(machine.smi_calls(), 4, "one query, one matrix, and two for each model");
    machine.run(Way::Wrapper, "gpu=2", "true");
    assert_eq!(machine.smi_calls(), 4);
}

#[test]
fn a_driver_upgrade_renews_the_libraries() {
    let machine = Machine::new().with_cards(&[0]);
    for version in ["570.1", "580.2.3"] {
        machine.install_libraries("cc", "/usr/lib64", version);
    }
    for version in ["570.1", "580.2.3"] {
        machine.load_module(version);
        let mount =
            machine.run(Way::Wrapper, "gpu", "grep lib64/libcuda.so.1 /proc/self/mountinfo");
        assert_mentions(&mount, &[&format!("libcuda.so.{version} ")]);
    }
}

#[test]
fn new_mig_instances_are_noticed() {
    let machine = Machine::new().with_cards(&[0]);
    machine.change("/smi/query", "", "Disabled", "Enabled");
    machine.write("/smi/report", "GPU\n");
    assert_mentions(&machine.refusal("gpu"), &["MIG mode", "no instances"]);
    machine.write("/smi/report", machine.add_instances(&[(7, 0)]));
    machine.change("/smi/list", "", ")", ")\n  MIG 1g.5gb Device 0: (UUID: MIG-a)");
    assert_eq!(machine.column("id"), json!(["MIG-a"]));
}

#[test]
fn a_dead_card_hides_no_other_however_nvidia_smi_takes_it() {
    let fails = format!("{LOST}; exit 15");
    for (fault, reason) in
        [(&*fails, "Unknown Error"), (LOST, "Unknown Error"), ("sleep 600", "did not finish")]
    {
        let machine = Machine::new().with_cards(&[0, 1, 2]);
        // Only the hang waits for this.
        let timeout = if fault.starts_with("sleep") { "8s" } else { "2m" };
        machine.configure(&format!("[pools.gpu]\nvendor = \"nvidia\"\ntimeout = \"{timeout}\""));
        machine.change("/smi/query", &uuid(1), "1, 0000", "");
        machine.change("/smi/query", &uuid(1), "0000:1B:00.0", "1, lost");
        machine.break_card(1, fault);
        let devices = machine.devices();
        let states: Vec<_> = devices.iter().map(|device| &device["state"]).collect();
        assert_eq!(states, ["free", "unhealthy", "free"], "{fault}: {devices:#?}");
        assert_eq!(devices[1]["id"], uuid(1));
        assert_mentions(&devices[1].to_string(), &[reason]);
    }
}

#[test]
fn a_card_that_never_started_goes_by_its_address() {
    let machine = Machine::new().with_cards(&[0]);
    machine.add_card(&bus_id(1), "GPU-????????-????-????-????-????????????", 1);
    assert_eq!(machine.column("id"), json!([uuid(0), bus_id(1)]));
    assert_eq!(machine.column("state"), json!(["free", "unhealthy"]));
}

#[test]
fn cards_that_the_driver_warns_of_are_not_leased() {
    let faults = [
        (", None", ", Reset", "Reset"),
        ("No, None", "Yes, None", "could not be remapped"),
        ("No, No", "Yes, No", "until a reset"),
        ("Default", "Prohibited", "Prohibited"),
        ("40960 MiB", "[GPU requires reset]", "requires reset"),
    ];
    let machine = Machine::new().with_cards(&[0, 1, 2, 3, 4, 5]);
    for (index, (from, to, _)) in faults.iter().enumerate() {
        machine.change("/smi/query", &uuid(index), from, to);
    }
    for (device, (_, _, reason)) in machine.devices().iter().zip(faults) {
        assert_mentions(&device.to_string(), &["unhealthy", reason]);
    }
    assert_eq!(machine.run(Way::Wrapper, "gpu=all", "ls /dev/nvidia?"), "/dev/nvidia5");
}

#[test]
fn a_driver_that_answers_for_no_card_is_asked_again_next_time() {
    let machine = Machine::new().with_cards(&[0]);
    machine.break_card(
        0,
        "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18",
    );
    assert_mentions(&machine.refusal("gpu"), &["version mismatch"]);
    fs::remove_file(machine.path("/smi/fault")).unwrap();
    assert_eq!(machine.column("state"), json!(["free"]));
}

#[test]
fn without_nvidia_smi_the_kernels_files_serve() {
    let machine = Machine::new().with_cards(&[1, 0]);
    fs::remove_file(machine.path("/usr/bin/nvidia-smi")).unwrap();
    assert_eq!(machine.run(Way::Wrapper, "gpu,id=0", "ls /dev/nvidia?"), "/dev/nvidia1");
}

#[test]
fn yarns_list_allows_only_its_cards() {
    let machine = Machine::new().with_cards(&[2, 3, 0]);
    let allow = |list| {
        machine
            .configure(&format!("[pools.gpu]\nvendor = \"nvidia\"\nallowed_devices = \"{list}\""));
    };
    allow(" 0:2 ,, 2: 0,");
    assert_eq!(machine.column("id"), json!([0, 2].map(uuid)));
    allow("AUTO");
    assert_eq!(machine.devices().len(), 3);
    for (list, problem) in [("0:2,0:2", "twice"), ("0,1", "index:minor"), ("", "no GPU is listed")]
    {
        allow(list);
        assert_mentions(&machine.host.devlease(&["status"]).fails(), &["config.toml", problem]);
    }
}

#[test]
fn a_host_process_gets_indices_while_they_are_sure_and_else_uuids() {
    let machine = Machine::on(Runtime::fenced()).with_cards(&[2, 3, 0]);
    let visible = |request| machine.variable_on_host(request, "CUDA_VISIBLE_DEVICES");
    // CUDA counts only the cards that it can open, and another pool's may close at any time.
    assert_eq!(visible("gpu,id=0,id=2"), "0,1");
    machine.configure("[pools.gpu]\nvendor = 'nvidia'\nallowed_devices = '1:3,2:0'");
    assert_eq!(visible("gpu,id=2"), uuid(2));
    machine.configure("fence = 'off'");
    assert_eq!(visible("gpu,id=2"), "2");
    assert_eq!(machine.variable_on_host("gpu", "CUDA_DEVICE_ORDER"), "PCI_BUS_ID");
    machine.change("/smi/query", &uuid(0), ", None", ", Reset");
    machine.host.devlease(&["refresh"]).ok();
    assert_eq!(machine.variable_on_host("gpu,id=2", "CUDA_VISIBLE_DEVICES"), uuid(2));
}

#[test]
fn doctor_names_the_library_that_the_loaded_driver_lacks() {
    let machine = Machine::new().with_cards(&[0]);
    machine.install_libraries("cc", "/usr/lib64", "570.1");
    let report = machine.host.devlease(&["doctor"]).outcome().stdout;
    assert_mentions(&report, &[&format!("no libcuda.so.{VERSION}"), "reboot"]);
}

#[test]
fn a_card_in_the_detected_pool_and_in_a_cdi_pool_is_refused_until_that_takes_its_place() {
    let machine = Machine::new().with_cards(&[0]);
    let device =
        json!({"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0"}]}});
    let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]});
    machine.write("/etc/cdi/cards.json", spec.to_string());
    machine.configure("[pools.cards]\nvendor = \"cdi\"");
    assert_mentions(&machine.refusal("gpu"), &[&uuid(0), "detected", "cards:0", "config.toml"]);
    machine.configure("[pools.gpu]\nvendor = \"cdi\"");
    assert_eq!(machine.run(Way::Wrapper, "gpu", "echo $DEVLEASE_DEVICES"), "gpu:0");
}

#[test]
fn an_nvidia_smi_that_cannot_be_killed_hides_no_other_card() {
    let machine = Machine::new().with_cards(&[0, 1]);
    // A frozen process outlasts SIGKILL, as one does that is stuck in a driver.
    let freezer = Path::new("/sys/fs/cgroup/freezer").join(machine.host.name());
    if fs::create_dir(&freezer).is_err() || !freezer.join("freezer.state").exists() {
        return skip("there is no freezer of cgroup v1");
    }
    fs::write(freezer.join("freezer.state"), "FROZEN").unwrap();
    machine.configure("[pools.gpu]\nvendor = \"nvidia\"\ntimeout = \"8s\"");
    let freeze = format!("echo $$ >{:?}; sleep 600", freezer.join("cgroup.procs"));
    machine.break_card(1, &format!("[ $1 = topo ] || {{ {freeze}; }}"));
    let devices = machine.devices();
    assert_eq!([&devices[0]["state"], &devices[1]["state"]], ["free", "unhealthy"]);
    assert_mentions(&devices[1].to_string(), &["stuck in the kernel"]);
}

#[test]
fn a_slow_nvidia_smi_needs_no_config() {
    let machine = Machine::new().with_cards(&[0, 1]);
    machine.break_card(0, "[ $1 = topo ] || sleep 6");
    assert_eq!(machine.column("state"), json!(["free", "free"]));
}

#[test]
fn links_that_took_too_long_are_reported_and_soon_asked_for_again() {
    let machine = Machine::new().with_cards(&[0, 1]);
    machine.install_libraries("cc", "/usr/lib64", VERSION);
    machine.write("/smi/topo", "\tGPU0\tGPU1\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n");
    machine.configure("[pools.gpu]\nvendor = \"nvidia\"\ntimeout = \"6s\"");
    machine.break_card(0, "[ $1 != topo ] || sleep 600");
    let report = machine.host.devlease(&["doctor"]).outcome().stdout;
    assert_mentions(&report, &["NVLinks are unknown", "in 6s,", "persistence mode", "`timeout`"]);
    fs::remove_file(machine.path("/smi/fault")).unwrap();
    // Sooner than `refresh_after`, which the wait doesn't last.
    wait_until("the links are known", || machine.matrix() == ["X NV4", "NV4 X"]);
}
