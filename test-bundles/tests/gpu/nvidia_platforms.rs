//! Jetson and WSL, with no config.

use serde_json::json;
use test_bundles::{Run, Way, assert_mentions};

use crate::machine::Machine;
use crate::nvidia_files::{Image, libcuda_with_note, library, multiarch};

#[test]
fn a_jetson_gives_what_its_lists_name() {
    let machine = Machine::new().with_jetpack();
    assert_eq!(machine.nodes(), json!([["/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-gpu"]]));
    assert_eq!(machine.column("model"), json!(["Orin (nvgpu)"]));
    let script = format!(
        "env -i /bin/whose libcuda.so.1 libnvrm_gpu.so {}/libcuda.so; cat /lib/firmware/*/*; echo
        cd /dev; echo $(probe nvhost-gpu nvmap dri/renderD128 unlisted)",
        multiarch()
    );
    for way in Way::BOTH {
        let bundle = way.bundle(&machine.host, "gpu", &script);
        Image::of(&bundle).with_stale_driver();
        let seen = way.runner(&machine.host).run(&bundle).ok();
        assert_eq!(seen, "host host host\nfirmware\nallowed allowed allowed missing");
    }
    let bundle = machine.host.idle_bundle().request("gpu").env("NVIDIA_REQUIRE_CUDA", "cuda>=13.0");
    assert_mentions(&machine.host.wrapper().refusal(&bundle), &["cuda=12.6"]);
}

#[test]
fn an_orin_uses_its_own_forward_compatibility_libraries_if_their_cuda_is_newer() {
    let machine = Machine::new().with_jetpack();
    for (folder, cuda, whose) in [
        ("compat_orin", "13.2", "compat"),
        ("compat_orin", "12.6", "host"),
        ("compat", "13.2", "host"),
    ] {
        let bundle = machine.host.bundle("whose libcuda.so.1").request("gpu");
        let libcuda = libcuda_with_note(&format!(r#"{{"format":1,"CUDA version":"{cuda}"}}"#));
        Image::of(&bundle).add_compat(folder, "1.1", &libcuda);
        assert_eq!(machine.host.wrapper().run(&bundle).ok(), whose, "{folder} {cuda}");
    }
}

#[test]
fn wsl_gives_its_node_its_libraries_and_only_nvidias_driver_folders() {
    let machine = Machine::new();
    machine.node("/dev/dxg");
    for (file, soname) in [
        ("libcuda.so.1", "libcuda.so.1"),
        ("libcuda.so.1.1", "libcuda.so.1"),
        ("libdxcore.so", "libdxcore.so"),
    ] {
        machine.write(&format!("/usr/lib/wsl/lib/{file}"), library(soname, "host"));
    }
    let report =
        "CUDA Version : 13.4 [Deprecated]\nKMD Version : 616.56\nCUDA UMD Version : 13.4\nGPU 0";
    machine.install("/usr/lib/wsl/lib/nvidia-smi", &format!("#!/bin/sh\necho '{report}'\n"));
    for file in ["nv_dispi.inf_amd64_1/libcuda.so.1.1", "nvraid.inf_amd64_2/nvraid.sys"] {
        machine.write(&format!("/usr/lib/wsl/drivers/{file}"), "driver");
    }
    let script = "env -i /bin/whose libcuda.so.1 libcuda.so libdxcore.so; probe /dev/dxg
        cd /usr/lib/wsl/drivers; echo */*; /usr/bin/nvidia-smi | grep -c Version";
    for way in Way::BOTH {
        let bundle = way.bundle(&machine.host, "gpu", script);
        Image::of(&bundle).with_stale_driver();
        let seen = way.runner(&machine.host).run(&bundle).ok();
        assert_eq!(seen, "host host host\nallowed\nnv_dispi.inf_amd64_1/libcuda.so.1.1\n3");
    }
    let bundle = machine.host.idle_bundle().request("gpu").env("NVIDIA_REQUIRE_CUDA", "cuda>=14");
    assert_mentions(&machine.host.wrapper().refusal(&bundle), &["cuda=13.4, driver=616.56"]);
    assert_eq!(machine.host.devlease(&["run", "gpu", "--", "echo", "ran"]).ok(), "ran");
}
