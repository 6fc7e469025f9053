//! The `amd` vendor, on made-up and on captured KFD topologies.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use test_bundles::{Run, Runtime, Way};

use crate::amd_machine::TOPOLOGY;
use crate::machine::Machine;

#[test]
fn cards_go_by_their_unique_id_or_else_their_address() {
    let machine = Machine::new().with_agents(&[(0x0300, u64::MAX), (0xc108, 0)]);
    machine.write("/sys/bus/pci/devices/0001:03:00.0/product_name", "AMD Instinct MI210\n");
    assert_eq!(machine.column("pool"), json!(["gpu", "gpu"]));
    assert_eq!(machine.column("id"), json!(["GPU-ffffffffffffffff", "0001:c1:01.0"]));
    assert_eq!(machine.column("model"), json!(["AMD Instinct MI210 gfx90a", "AMD gfx90a"]));
    assert_eq!(machine.column("memory"), json!([4096, 4096]));
    assert_eq!(machine.column("aliases")[1], json!(["1", "renderD129"]));
}

#[test]
fn virtual_functions_are_not_taken_for_partitions() {
    let machine = Machine::new().with_agents(&[(0x0300, 7), (0x0301, 7)]);
    machine.write("/sys/bus/pci/devices/0001:03:00.1/drm/renderD129/dev", "");
    assert_eq!(machine.column("id"), json!(["0001:03:00.0", "0001:03:00.1"]));
}

#[test]
fn repartitioning_is_noticed() {
    let machine = Machine::new().with_agents(&[(0x0300, 7)]);
    assert_eq!(machine.column("id"), json!(["GPU-0000000000000007"]));
    let machine = machine.with_agents(&[(0x0300, 7), (0x0301, 7)]);
    assert_eq!(machine.column("id"), json!(["GPU-0000000000000007/0", "GPU-0000000000000007/1"]));
    assert_eq!(machine.column("bus_id"), json!(["0001:03:00.0", "0001:03:00.0"]));
}

#[test]
fn partitions_that_an_older_kernel_does_not_number_are_told_apart() {
    let machine = Machine::new().with_agents(&[(0x0300, 7), (0x0300, 7)]);
    assert_eq!(machine.column("id"), json!(["GPU-0000000000000007/0", "GPU-0000000000000007/1"]));
}

#[test]
fn a_cards_cordon_covers_its_partitions() {
    let machine = Machine::new().with_agents(&[(0x0300, 7)]);
    machine.host.devlease(&["cordon", "gpu:0"]).ok();
    let machine = machine.with_agents(&[(0x0300, 7), (0x0301, 7)]);
    assert_eq!(machine.column("state"), json!(["cordoned", "cordoned"]));
}

#[test]
fn a_container_gets_kfd_and_its_own_cards_nodes() {
    let machine = Machine::new().with_agents(&[(0x0300, 1), (0x0400, 2)]);
    for way in Way::BOTH {
        let script =
            "cd /dev; echo dri/* $(probe kfd dri/*) $AMD_VISIBLE_DEVICES $ROCR_VISIBLE_DEVICES";
        let expected = "dri/card1 dri/renderD129 allowed allowed allowed none";
        assert_eq!(machine.run(way, "gpu,id=1", script), expected);
    }
}

#[test]
fn a_host_process_gets_a_uuid_unless_partitions_share_it() {
    let machine =
        Machine::on(Runtime::fenced()).with_agents(&[(0x0300, 0xab), (0x0400, 2), (0x0401, 2)]);
    let visible = |request| machine.variable_on_host(request, "ROCR_VISIBLE_DEVICES");
    assert_eq!(visible("gpu,id=0"), "GPU-00000000000000ab");
    // ROCr counts only the agents that it can open.
    assert_eq!(visible("gpu,id=2"), "0");
    assert_eq!(visible("gpu,id=0,id=2"), "GPU-00000000000000ab,1");
    machine.configure("fence = 'off'");
    assert_eq!(visible("gpu,id=2"), "2");
}

#[test]
fn beside_nvidias_cards_they_fill_a_pool_of_their_own() {
    let machine = Machine::new().with_cards(&[0]).with_agents(&[(0x0300, 1)]);
    assert_eq!(machine.host.device("amd", "GPU-0000000000000001")["state"], "free");
    assert_eq!(machine.host.device("gpu", &crate::nvidia_machine::uuid(0))["state"], "free");
}

fn captured(name: &str) -> Option<Machine> {
    let nodes = test_bundles::corpus(&format!("gpu/kfd/{name}/nodes"))?;
    let machine = Machine::new();
    fs::create_dir_all(machine.path(TOPOLOGY)).unwrap();
    Command::new("cp").arg("-r").arg(nodes).arg(machine.path(TOPOLOGY)).ok();
    machine.node("/dev/kfd");
    (128..192).for_each(|minor| machine.node(&format!("/dev/dri/renderD{minor}")));
    Some(machine)
}

#[test]
fn captured_topologies_give_their_cards_and_partitions() {
    for (name, partitions, last_minor) in [
        ("mi210-8x", [1; 8], 135),
        ("mi300-cpx", [7, 8, 8, 8, 8, 8, 8, 8], 190),
        ("mi308-partitioned", [4; 8], 187),
    ] {
        let Some(machine) = captured(name) else { return };
        let devices = machine.devices();
        let mut cards = BTreeMap::<_, usize>::new();
        for device in &devices {
            assert_eq!(device["state"], "free", "{device:#}");
            let card = device["id"].as_str().unwrap().split('/').next();
            *cards.entry((card, device["bus_id"].as_str())).or_default() += 1;
        }
        let mut counts = Vec::from_iter(cards.into_values());
        counts.sort_unstable();
        assert_eq!(counts, partitions, "{name}");
        let render = |device: Option<&Value>| device.unwrap()["aliases"][1].clone();
        assert_eq!(render(devices.first()), "renderD128");
        assert_eq!(render(devices.last()), format!("renderD{last_minor}"));
    }
}

#[test]
fn captured_hives_are_linked_within_and_not_between() {
    let Some(machine) = captured("mi210-8x") else { return };
    assert_eq!(machine.column("id")[0], format!("GPU-{:x}", 10_000_000_000_000_000_002_u64));
    assert_eq!(machine.column("bus_id")[0], "0000:63:00.0");
    let matrix = machine.matrix();
    assert_eq!(matrix[0], "X XGMI XGMI XGMI - - - -");
    assert_eq!(matrix[7], "- - - - XGMI XGMI XGMI X");
    assert!(!captured("mi308-partitioned").unwrap().matrix().concat().contains('-'));
}
