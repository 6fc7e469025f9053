//! The `sysfs` vendor: Intel's GPUs, the accel class, RDMA adapters, and a table of one's own.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;
use test_bundles::{Bundle, Run, Runtime, Way, assert_mentions, program, tool};

use crate::machine::Machine;
use crate::nvidia_machine::bus_id;

const INTEGRATED: &str = "pci0000:00/0000:00:02.0";

impl Machine {
    fn add_intel(&self, path: &str, driver: &str, number: usize, files: &[(&str, &str)]) {
        let ids = [("vendor", "0x8086"), ("device", "0x56c0"), ("class", "0x030000")];
        let function = self.pci_function(path, driver, &[&ids, files].concat());
        self.class_node(&function, "drm", &format!("dri/card{number}"));
        self.class_node(&function, "drm", &format!("dri/renderD{}", 128 + number));
        self.sysfs_device(
            &format!("{function}/drm/card{number}/card{number}-DP-1"),
            "class/drm",
            &[],
        );
    }

    /// Gives the function at `path` the RDMA device `name`, with one port that is up.
    pub(crate) fn add_adapter(
        &self,
        path: &str,
        driver: &str,
        name: &str,
        number: usize,
    ) -> String {
        let function = self.pci_function(path, driver, &[]);
        let files = [("ports/1/state", "4: ACTIVE"), ("hca_type", "MT4123")];
        self.sysfs_device(&format!("{function}/infiniband/{name}"), "class/infiniband", &files);
        self.class_node(&function, "infiniband_verbs", &format!("infiniband/uverbs{number}"));
        self.class_node(&function, "infiniband_mad", &format!("infiniband/umad{number}"));
        self.write(&format!("{function}/infiniband_verbs/uverbs{number}/ibdev"), name);
        self.node("/dev/infiniband/rdma_cm");
        function
    }

    /// Does what an engine does for `--device NODE`.
    fn naming(&self, node: &str, script: &str) -> Bundle {
        let number = self.path(node).metadata().unwrap().rdev();
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        let device = json!({ "path": node, "type": "c", "major": major, "minor": minor });
        let rule =
            json!({ "allow": true, "type": "c", "major": major, "minor": minor, "access": "rw" });
        let bundle = self.host.bundle(&format!("echo $(probe {node}) {script}"));
        bundle.push("/linux/devices", device).push("/linux/resources/devices", rule)
    }
}

#[test]
fn intels_gpus_take_the_pool_gpu_only_where_no_better_card_is_on_the_bus() {
    let machine = Machine::new();
    machine.add_intel(INTEGRATED, "i915", 0, &[]);
    assert_eq!(machine.column("pool"), json!(["gpu"]));
    machine.add_intel("pci0000:00/0000:03:00.0", "xe", 1, &[]);
    assert_eq!(machine.column("pool"), json!(["gpu", "igpu"]));
    assert_eq!(machine.column("id"), json!(["0000:03:00.0", "0000:00:02.0"]));
    // Its driver has yet to load.
    let nvidias = [("vendor", "0x10de"), ("class", "0x030200")];
    machine.sysfs_device("/sys/devices/pci0000:00/0000:05:00.0", "bus/pci", &nvidias);
    assert_eq!(machine.column("pool"), json!(["intel", "igpu"]));
    assert_eq!(machine.with_cards(&[0]).column("pool"), json!(["gpu", "intel", "igpu"]));
}

#[test]
fn intel_card_has_the_model_and_memory_that_the_host_knows() {
    let machine = Machine::new();
    let tile = |number| format!("tile{number}/physical_vram_size_bytes");
    let tiles = [(tile(0), "0x1000"), (tile(1), "0x1000")];
    machine.add_intel(
        "pci0000:00/0000:03:00.0",
        "xe",
        1,
        &tiles.each_ref().map(|it| (&*it.0, it.1)),
    );
    machine.add_intel(
        "pci0000:00/0000:04:00.0",
        "i915",
        0,
        &[("drm/card0/lmem_total_bytes", "512")],
    );
    machine.write("/run/udev/data/+pci:0000:04:00.0", "E:ID_MODEL_FROM_DATABASE=DG2 [Arc A770]\n");
    machine.link_up("/dev/dri/by-path/pci-0000:04:00.0-render", "/dev/dri/renderD128");
    assert_eq!(machine.column("model"), json!(["Intel GPU 0x56c0", "Intel DG2 [Arc A770]"]));
    assert_eq!(machine.column("memory"), json!([8192, 512]));
    for way in Way::BOTH {
        let script = "cd /dev/dri; echo [cr]* by-path/* $(probe renderD128) $ZE_AFFINITY_MASK";
        let expected = "card0 renderD128 by-path/pci-0000:04:00.0-render allowed";
        assert_eq!(machine.run(way, "gpu,model=A770", script), expected);
    }
}

#[test]
fn host_process_gets_level_zeros_indices_of_the_tiles_that_it_can_open() {
    let machine = Machine::on(Runtime::fenced());
    machine.add_intel(INTEGRATED, "i915", 0, &[]);
    machine.add_intel("pci0000:00/0000:03:00.0", "xe", 2, &[("tile0/x", ""), ("tile1/x", "")]);
    machine.add_intel("pci0000:00/0000:04:00.0", "xe", 1, &[("tile0/x", ""), ("tile1/x", "")]);
    let mask = |request| machine.variable_on_host(request, "ZE_AFFINITY_MASK");
    assert_eq!([mask("gpu,id=1"), mask("gpu=2"), mask("igpu")], ["0,1", "0,1,2,3", "0"]);
    machine.configure("fence = 'off'");
    assert_eq!(mask("gpu,id=1"), "2,3");
}

#[test]
fn containers_and_programs_that_take_no_lease_go_on_as_before() {
    let machine = Machine::on(Runtime::fenced());
    machine.add_intel(INTEGRATED, "i915", 0, &[]);
    machine.add_intel("pci0000:00/0000:03:00.0", "xe", 1, &[("boot_vga", "1")]);
    machine.add_intel("pci0000:00/0000:04:00.0", "xe", 2, &[("boot_vga", "0")]);
    machine.add_adapter("pci0000:00/0000:05:00.0", "mlx5_core", "mlx5_0", 0);
    machine.configure("fence = 'all'\nnamed_devices = 'deny'");
    let nodes = ["dri/renderD128", "dri/renderD129", "dri/renderD130", "infiniband/uverbs0"];
    let wrapper = machine.host.wrapper();
    let probe =
        |node| wrapper.run(&machine.naming(&format!("/dev/{node}"), "$DEVLEASE_DEVICES")).ok();
    machine.host.devlease(&["refresh"]).ok();
    assert_eq!(nodes.map(probe), ["allowed"; 4]);

    // Only a card that serves nobody else is closed, and only while it is leased.
    let _holder = wrapper.start(&machine.host.idle_bundle().request("gpu=2,igpu,rdma"));
    assert_eq!(nodes.map(probe), ["allowed", "allowed", "denied", "allowed"]);
    assert_mentions(&machine.refusal("rdma"), &["held by"]);
}

#[test]
fn start_on_another_pool_neither_looks_at_these_nor_closes_them() {
    let machine = Machine::on(Runtime::fenced()).with_cards(&[0]);
    machine.add_intel("pci0000:00/0000:03:00.0", "xe", 0, &[]);
    machine.add_intel("pci0000:00/0000:04:00.0", "xe", 1, &[]);
    machine.add_adapter("pci0000:00/0000:05:00.0", "mlx5_core", "mlx5_0", 0);
    let (host, wrapper) = (&machine.host, machine.host.wrapper());
    let bundle = machine.naming("/dev/dri/renderD129", "").request("gpu");
    let mut traced = host.command("strace");
    traced.args(["-e", "trace=file", "-o", "trace"]).arg(program("devlease-runtime"));
    traced.arg("--root").arg(host.path("root")).args(["run", "--bundle"]).arg(bundle.path());
    assert_eq!(traced.arg(host.id("traced")).ok(), "allowed");
    let trace = std::fs::read_to_string(host.path("trace")).unwrap();
    let (trace, _after_the_grant) = trace.split_once("lease.json").unwrap();
    assert_mentions(trace, &["/proc/driver/nvidia"]);
    assert!(!trace.contains("/sys/class/infiniband") && !trace.contains("drivers/xe"), "{trace}");

    machine.configure("fence = 'all'");
    let holder = wrapper.start(&host.idle_bundle().request("intel,id=0"));
    assert_eq!(wrapper.run(&bundle).ok(), "allowed");
    let joiner =
        host.devlease(&["run", "--join", holder.id(), "--", "printenv", "DEVLEASE_DEVICES"]).ok();
    assert_eq!(joiner, "intel:0000:03:00.0");
}

#[test]
fn desktop_and_mpi_job_are_no_use_but_a_job_on_a_card_is() {
    let machine = Machine::new();
    machine.add_intel("pci0000:00/0000:03:00.0", "xe", 0, &[("boot_vga", "1")]);
    machine.add_intel("pci0000:00/0000:04:00.0", "xe", 1, &[]);
    machine.add_adapter("pci0000:00/0000:05:00.0", "mlx5_core", "mlx5_0", 0);
    let _user = machine.keep_open(&[
        "/dev/dri/renderD128",
        "/dev/dri/renderD129",
        "/dev/infiniband/uverbs0",
    ]);
    assert_eq!(machine.column("state"), json!(["free", "occupied", "free"]));
}

#[test]
fn pool_of_the_config_keeps_a_device_that_is_detected_too() {
    let machine = Machine::new();
    machine.add_intel(INTEGRATED, "i915", 0, &[]);
    machine.configure("[pools.video]\nvendor = 'static'\npaths = ['/dev/dri/renderD*']");
    assert_eq!(machine.column("pool"), json!(["video"]));
    assert_eq!(machine.run(Way::Wrapper, "video", "echo $DEVLEASE_DEVICES"), "video:renderD128");
    let findings = machine.host.devlease(&["doctor"]).outcome();
    assert_mentions(&findings.stdout, &["no device is in service"]);
}

#[test]
fn cards_get_the_adapter_on_their_switch() {
    let machine = Machine::new().with_cards(&[0, 1, 2, 3]);
    let switches = ["pci0000:00/0000:00:01.0/0000:80:00.0", "pci0000:00/0000:00:03.0/0000:90:00.0"];
    for card in 0..4 {
        let path = format!("{}/0000:a0:0{card}.0/{}", switches[card / 2], bus_id(card));
        machine.pci_function(&path, "nvidia", &[]);
    }
    let adapter = |at: usize| format!("{}/0000:a0:1{at}.0/0000:e{}:00.0", switches[at], 1 - at);
    machine.add_adapter(&adapter(0), "mlx5_core", "mlx5_0", 0);
    machine.add_adapter(&adapter(1), "mlx5_core", "mlx5_1", 1);
    let script = "cd /dev; echo nvidia[0-9] infiniband/* $(probe infiniband/*)";
    let near = |cards, number| {
        format!("{cards} infiniband/rdma_cm infiniband/uverbs{number} allowed allowed")
    };
    assert_eq!(machine.run(Way::Wrapper, "gpu=2,rdma", script), near("nvidia0 nvidia1", 0));
    let _holder =
        machine.host.wrapper().create(&machine.host.idle_bundle().request("gpu,id=0,rdma,shared"));
    assert_eq!(machine.run(Way::Prestart, "gpu=2,rdma", script), near("nvidia2 nvidia3", 1));
    assert_eq!(machine.run(Way::Wrapper, "gpu=2,rdma,shared", script), near("nvidia2 nvidia3", 1));
}

#[test]
fn libibverbs_lists_the_adapter_that_was_granted_and_no_other() {
    let Some(ibv_devices) = tool("ibv_devices") else { return };
    let machine = Machine::new();
    for at in [0, 1] {
        let (path, name) = (format!("pci0000:00/0000:0{at}:00.0"), format!("mlx5_{at}"));
        let function = machine.add_adapter(&path, "mlx5_core", &name, at);
        let alias = "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00";
        machine.write(&format!("{function}/modalias"), alias);
        machine.write(&format!("{function}/infiniband_verbs/uverbs{at}/abi_version"), "1");
        machine.write(&format!("{function}/infiniband/{name}/node_type"), "1: CA");
        machine.link_up(&format!("{function}/infiniband/{name}/device"), &function);
    }
    machine.write("/sys/class/infiniband_verbs/abi_version", "6");
    let holder =
        machine.host.wrapper().start(&machine.host.idle_bundle().request("rdma,id=mlx5_1"));
    // It reads sysfs only where the kernel has no RDMA to ask.
    let no_netlink = "strace -e trace=socket -e inject=socket:error=EPROTONOSUPPORT";
    let variables = [("RDMAV_DRIVERS", "mlx5"), ("THROUGH", no_netlink)];
    let list = |dev: &Path| machine.real(&ibv_devices, dev).envs(variables).ok();
    assert_mentions(&list(&machine.path("/dev")), &["mlx5_0", "mlx5_1"]);
    let granted = holder.exec("ls /dev/infiniband").ok();
    for name in granted.lines() {
        machine.node(&format!("/granted/infiniband/{name}"));
    }
    let listed = list(&machine.path("/granted"));
    assert!(listed.contains("mlx5_1") && !listed.contains("mlx5_0"), "{listed}");
}

#[test]
fn adapter_whose_port_is_down_is_passed_over() {
    let machine = Machine::new();
    let [first, ..] = [0, 1, 2].map(|at| {
        machine.add_adapter(
            &format!("pci0000:00/0000:0{at}:00.0"),
            "mlx5_core",
            &format!("mlx5_{at}"),
            at,
        )
    });
    machine.write(&format!("{first}/infiniband/mlx5_0/ports/1/state"), "1: DOWN\n");
    assert_eq!(machine.variable_on_host("rdma=all", "NCCL_IB_HCA"), "=mlx5_1,mlx5_2");
    assert_eq!(machine.variable_on_host("rdma=2", "UCX_NET_DEVICES"), "mlx5_1:1,mlx5_2:1");
    assert_mentions(&machine.refusal("rdma,id=mlx5_0"), &["1: DOWN"]);
}

#[test]
fn gaudi_brings_its_control_node_its_ports_and_its_variables() {
    let machine = Machine::new();
    for (at, module, status) in [(0, "6", "Needs reset"), (1, "3", "Operational")] {
        let path = format!("pci0000:00/0000:1{at}:00.0");
        machine.add_adapter(&path, "habanalabs", &format!("hlib_{at}"), 4 + at);
        let files = [("module_id", module), ("status", status), ("device_type", "GAUDI2")];
        let function = machine.pci_function(&path, "habanalabs", &files);
        machine.class_node(&function, "accel", &format!("accel/accel{at}"));
        machine.class_node("/sys/devices/virtual", "accel", &format!("accel/accel_controlD{at}"));
    }
    let npu = machine.pci_function("pci0000:00/0000:00:0b.0", "intel_vpu", &[("device", "0x7d1d")]);
    machine.class_node(&npu, "accel", "accel/accel2");
    assert_eq!(machine.column("pool"), json!(["gaudi", "gaudi", "npu"]));
    assert_eq!(
        machine.column("model"),
        json!(["Intel GAUDI2", "Intel GAUDI2", "intel_vpu 0x7d1d"])
    );
    let script =
        "cd /dev; echo accel/* infiniband/* $HABANA_VISIBLE_DEVICES $HABANA_VISIBLE_MODULES";
    let expected = "accel/accel1 accel/accel_controlD1 infiniband/uverbs5 1 3";
    assert_eq!(machine.run(Way::Wrapper, "gaudi", script), expected);
    assert_eq!(machine.run(Way::Wrapper, "npu", "echo /dev/accel/*"), "/dev/accel/accel2");
}

#[test]
fn config_writes_a_table_of_its_own_or_changes_one() {
    let machine = Machine::new();
    for (at, board) in ["n150", "n300"].into_iter().enumerate() {
        let function = machine.pci_function(&format!("pci0000:00/0000:0{at}:00.0"), "tt", &[]);
        machine.class_node(&function, "tenstorrent", &format!("tenstorrent/{at}"));
        machine.write(&format!("{function}/tenstorrent/{at}/tt_card_type"), board);
    }
    machine.add_adapter("pci0000:00/0000:05:00.0", "mlx5_core", "mlx5_0", 0);
    let own = "[pools.tt]\nvendor = 'sysfs'\nclass = '/sys/class/tenstorrent/'\n";
    machine.configure(&format!(
        "{own}model = ['{{tt_card_type}}']\nenv = {{ CARDS = '{{number}}' }}\n\
         [pools.fabric]\nvendor = 'rdma'\nguard = true\nnodes = ['infiniband_mad/umad*']"
    ));
    assert_eq!(machine.run(Way::Wrapper, "tt,model=n300", "echo $CARDS"), "1");
    let named = machine.naming("/dev/infiniband/uverbs0", "/dev/infiniband/um* $DEVLEASE_DEVICES");
    let expected = "allowed /dev/infiniband/umad0 fabric:0000:05:00.0";
    assert_eq!(machine.host.wrapper().run(&named).ok(), expected);

    for (keys, why) in
        [("model = ['{a']", "brace"), ("public = 3", "true, false"), ("clas = 1", "class")]
    {
        machine.configure(&format!("{own}{keys}"));
        assert_mentions(&machine.host.devlease(&["status"]).fails(), &[why]);
    }
}
