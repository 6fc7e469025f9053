//! The `amd` vendor beside AMD's own rocm-smi and rocminfo, which read the same made-up sysfs.

use std::fs;

use serde_json::{Value, json};
use test_bundles::{Run, compiled, tool};

use crate::amd_machine::TOPOLOGY;
use crate::machine::Machine;

/// What ROCr needs to know of an MI210, besides what devlease reads.
const CHIP: &str = "mem_banks_count 1\ncaches_count 1\nio_links_count 1\nmax_waves_per_simd 8\n\
    wave_front_size 64\narray_count 8\nsimd_arrays_per_engine 1\ncu_per_simd_array 14\nsimd_per_cu 4\n\
    max_slots_scratch_cu 32\nlds_size_in_kb 64\nvendor_id 4098\ndevice_id 29711\ncapability 746037888\n";

const MEMORY: u64 = 68_702_699_520;

/// Two cards, which the driver has taken up against the order of their addresses.
fn machine() -> Machine {
    let cards = [(0xc3, 0xab), (0x03, u64::MAX - 1)];
    let machine = Machine::new().with_agents(&cards.map(|(bus, id)| (bus << 8, id)));
    fs::remove_dir_all(machine.path("/sys/class/drm")).unwrap();
    let write = |file: &str, text: &str| machine.write(&format!("{TOPOLOGY}/{file}"), text);
    write("system_properties", "platform_oem 0\n");
    write("nodes/0/gpu_id", "0\n");
    write("nodes/0/properties", "cpu_cores_count 2\nsimd_count 0\nmem_banks_count 1\n");
    write("nodes/0/mem_banks/0/properties", "heap_type 0\nsize_in_bytes 1073741824\n");
    fs::create_dir(machine.path(&format!("{TOPOLOGY}/nodes/0/io_links"))).unwrap();
    machine.link_up("/sys/devices/virtual/kfd/kfd", "/sys/class/kfd/kfd");
    machine.write("/sys/module/amdgpu/initstate", "live\n");
    for (index, (bus, unique_id)) in cards.into_iter().enumerate() {
        let node = index + 1;
        let known =
            fs::read_to_string(machine.path(&format!("{TOPOLOGY}/nodes/{node}/properties")));
        for (file, text) in [
            ("properties", known.unwrap() + CHIP),
            ("name", "aldebaran\n".into()),
            ("mem_banks/0/properties", format!("heap_type 1\nsize_in_bytes {MEMORY}\n")),
            ("caches/0/properties", "level 1\nsize 16\ntype 9\n".into()),
            (
                "io_links/0/properties",
                format!("type 2\nnode_from {node}\nnode_to 0\nweight 20\nflags 1\n"),
            ),
        ] {
            write(&format!("nodes/{node}/{file}"), &text);
        }
        let files = [
            ("vendor", "0x1002"),
            ("device", "0x740f"),
            ("unique_id", &format!("{unique_id:016x}")),
            ("gpu_busy_percent", &format!("{}", 25 * node)),
            ("mem_info_vram_total", &MEMORY.to_string()),
            ("mem_info_vram_used", &format!("{}", 4096 * node)),
            ("hwmon/hwmon0/name", "amdgpu"),
            ("hwmon/hwmon0/power1_average", &format!("4{node}000000")),
            ("power/runtime_status", "active"),
        ];
        let function =
            machine.pci_function(&format!("pci0001:00/0001:{bus:02x}:00.0"), "amdgpu", &files);
        machine.class_node(&function, "drm", &format!("dri/card{index}"));
        machine.class_node(&function, "drm", &format!("dri/renderD{}", 128 + index));
    }
    // The programs open these, and map memory from them.
    let nodes = "null kfd dri/card0 dri/card1 dri/renderD128 dri/renderD129";
    let script =
        format!("mkdir -p zeros/dri; for it in {nodes}; do cp -a /dev/zero zeros/$it; done");
    machine.host.shell(&script).ok();
    machine
}

#[test]
fn rocm_smi_shows_the_same_ids_memory_and_use() {
    let Some(rocm_smi) = tool("rocm-smi") else { return };
    let machine = machine();
    let mut command = machine.real(&rocm_smi, &machine.host.path("zeros"));
    command.args(
        "--showuniqueid --showbus --showuse --showpower --showmeminfo vram --json".split(' '),
    );
    let shown: Value = serde_json::from_str(&command.ok()).unwrap();
    // It goes by address, and the aliases go by KFD's order, as rocminfo does.
    for (card, ours) in ["card1", "card0"].into_iter().zip(machine.devices()) {
        let text = |key: &str| shown[card][key].as_str().unwrap_or_else(|| panic!("{shown:#}"));
        let number = |key: &str| text(key).parse::<f64>().unwrap();
        assert_eq!(ours["id"], format!("GPU-{:0>16}", &text("Unique ID")[2..]));
        assert_eq!(ours["bus_id"], text("PCI Bus").to_lowercase());
        assert_eq!(ours["memory"].as_f64(), Some(number("VRAM Total Memory (B)")));
        assert_eq!(ours["memory_used"].as_f64(), Some(number("VRAM Total Used Memory (B)")));
        assert_eq!(ours["busy"], number("GPU use (%)") / 100.0);
        assert_eq!(ours["power"], number("Average Graphics Package Power (W)"));
    }
}

#[test]
fn rocminfo_lists_the_same_cards_and_only_the_leased_one_under_run() {
    let Some(rocminfo) = tool("rocminfo") else { return };
    let machine = machine();
    let (host, driver) = (&machine.host, machine.host.path("kfd.so"));
    host.script("lsmod", "echo amdgpu");
    // The kernel's header includes this one, which is in another package, and uses nothing of it.
    host.write("include/drm/drm.h", "#include <linux/types.h>\n");
    let include = format!("-I{}", host.path("include").display());
    host.write(&driver, compiled(include_str!("kfd.c"), &["-shared", "-fPIC", &include]));
    let uuids = |visible: Option<String>| {
        let mut command = machine.real(&rocminfo, &host.path("zeros"));
        let text = command
            .env("THROUGH", format!("env LD_PRELOAD={}", driver.display()))
            .envs(visible.map(|it| ("ROCR_VISIBLE_DEVICES", it)))
            .ok();
        Value::from_iter(text.split_whitespace().filter(|word| word.starts_with("GPU-")))
    };
    let ids = machine.column("id");
    assert_eq!(uuids(None), ids);
    assert_eq!(
        uuids(Some(machine.column("aliases")[1][0].as_str().unwrap().into())),
        json!([ids[1]])
    );
    let leased = machine.variable_on_host("gpu,id=1", "ROCR_VISIBLE_DEVICES");
    assert_eq!(uuids(Some(leased)), json!([ids[1]]));
}
