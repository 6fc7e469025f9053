//! The variables that CUDA images set: their requirements, capabilities and IMEX channels.

use test_bundles::{Outcome, Runtime, Way, assert_mentions};

use crate::machine::{Machine, corpus_text};
use crate::nvidia_files::multiarch;
use crate::nvidia_machine::{VERSION, uuid};

/// What the image of CUDA 13.2 requires: that version, or a data centre card on one of four drivers.
fn cuda_13_2() -> String {
    let brands =
        "unknown grid tesla nvidia quadro quadrortx nvidiartx vapps vpc vcs vws cloudgaming";
    let on = |series: u32| {
        brands
            .split(' ')
            .map(move |it| format!(" brand={it},driver>={series},driver<{}", series + 1))
    };
    ["cuda>=13.2".to_owned()]
        .into_iter()
        .chain([535, 570, 580, 590].into_iter().flat_map(on))
        .collect()
}

fn run(machine: &Machine, request: &str, variables: &[(&str, &str)], script: &str) -> Outcome {
    let bundle = machine.host.bundle(script).request(request);
    let bundle = variables.iter().fold(bundle, |bundle, (name, value)| bundle.env(name, value));
    machine.host.wrapper().run(&bundle)
}

fn with_card(runtime: Runtime, brand: &str) -> Machine {
    let machine = Machine::on(runtime).with_cards(&[0]);
    machine.describe_cards("13.0", brand, "8.6");
    machine
}

#[test]
fn a_newer_cuda_image_starts_on_a_card_that_it_lists_and_is_refused_on_another() {
    let text = cuda_13_2();
    let image = [("NVIDIA_REQUIRE_CUDA", text.as_str())];
    for brand in ["NVIDIA RTX", "NVIDIA RTX Virtual Workstation"] {
        run(&with_card(Runtime::default(), brand), "gpu", &image, "true").ok();
    }
    for runtime in Runtime::runc_and_crun() {
        let machine = with_card(runtime, "GeForce");
        let host = format!("cuda=13.0, driver={VERSION}, arch=8.6, brand=geforce");
        let said = ["needs cuda>=13.2", "NVIDIA_REQUIRE_CUDA", &host, "NVIDIA_DISABLE_REQUIRE=1"];
        assert_mentions(&run(&machine, "gpu", &image, "true").fails(), &said);
        let hooked = Way::Prestart.bundle(&machine.host, "gpu", "true").env(image[0].0, &text);
        machine.host.runtime().run(&hooked).fails();
        assert!(machine.host.holders().is_empty());
        run(&machine, "gpu", &[image[0], ("NVIDIA_DISABLE_REQUIRE", "True")], "true").ok();
    }
}

#[test]
fn conditions_are_read_as_libnvidia_container_reads_them() {
    let machine = with_card(Runtime::default(), "Tesla");
    let met = [
        ("NVIDIA_REQUIRE_A", "cuda=13,cuda<=13.0.0,cuda>12.10"),
        ("NVIDIA_REQUIRE_B", " arch<8.0  ARCH>=8.6,Brand=TESLA,driver>580,driver!=580.95\r\n"),
        ("NVIDIA_REQUIRE_C", ""),
        ("NVIDIA_REQUIRE_JETPACK", "csv-mounts=all"),
        ("CUDA_VERSION", "13.0.2"),
    ];
    run(&machine, "gpu", &met, "true").ok();
    for (name, value, said) in [
        ("NVIDIA_REQUIRE_ARCH", "arch>=9.0", "needs arch>=9.0"),
        ("NVIDIA_REQUIRE_X", "cuda>=12,brand!=tesla", "brand=tesla"),
        ("CUDA_VERSION", "13.1.0", "needs cuda>=13.1 (CUDA_VERSION)"),
        ("NVIDIA_REQUIRE_X", "memory>8", "only cuda, driver, arch and brand"),
        ("NVIDIA_REQUIRE_X", "cuda>=twelve", "numbers with dots"),
        ("NVIDIA_REQUIRE_X", &"cuda>99 ".repeat(9000), "64 KiB"),
    ] {
        assert_mentions(&run(&machine, "gpu", &[(name, value)], "true").fails(), &[name, said]);
    }
}

#[test]
fn an_image_that_no_card_would_do_for_does_not_wait_for_one() {
    let machine = with_card(Runtime::default(), "Tesla");
    let _holder = machine.host.wrapper().start(&machine.host.idle_bundle().request("gpu"));
    let refusal =
        run(&machine, "gpu,wait=1h", &[("NVIDIA_REQUIRE_CUDA", "cuda>=14")], "true").fails();
    assert_mentions(&refusal, &["needs cuda>=14"]);
}

#[test]
fn in_a_mixed_pool_an_image_gets_a_card_that_it_can_use() {
    const NEWER: [(&str, &str); 1] = [("NVIDIA_REQUIRE_ARCH", "arch>=9.0")];
    let machine = Machine::new().with_cards(&[0, 1]);
    machine.describe_cards("13.0", "NVIDIA", "8.0");
    machine.change("/smi/query", &uuid(1), "A100", "H100");
    machine.change("/smi/query", &uuid(1), ", 8.0", ", 9.0");
    let asking = |request| run(&machine, request, &NEWER, "echo $DEVLEASE_DEVICES");
    for request in ["gpu", "gpu=1,id=0,id=1", "gpu=all"] {
        assert_eq!(asking(request).ok(), format!("gpu:{}", uuid(1)), "{request}");
    }
    assert_eq!(asking("gpu,id=0,optional").ok(), "");
    assert_mentions(&asking("gpu,id=0").fails(), &["needs arch>=9.0", "arch=8.0"]);
    assert_mentions(&asking("gpu=2").fails(), &["does not meet the image's requirements"]);
    let _holder = machine.host.wrapper().start(&machine.host.idle_bundle().request("gpu,id=1"));
    assert_mentions(&asking("gpu").fails(), &["held by", "does not meet"]);
}

#[test]
fn a_real_report_tells_the_cuda_version_and_the_brand() {
    let Some(capture) = corpus_text("gpu/full/l40s.txt") else { return };
    let machine = Machine::new().with_cards(&[0]);
    machine.write("/smi/report", &capture[capture.find("=NVSMI LOG=").unwrap()..]);
    let refusal = run(&machine, "gpu", &[("NVIDIA_REQUIRE_CUDA", "cuda>=14")], "true").fails();
    assert_mentions(&refusal, &["cuda=13.2,", "brand=nvidia."]);
}

#[test]
fn capabilities_choose_the_parts_of_the_driver() {
    const PARTS: &str = "cd /usr/local/nvidia/lib64
        test -e libcuda.so.1 && printf 'compute '; test -s /usr/bin/nvidia-smi && printf 'utility '
        test -e libnvcuvid.so.1 && printf 'video '; test -e libnvidia-ngx.so.1 && printf 'ngx '
        test -s /etc/vulkan/icd.d/nvidia_icd.json -a -e libGLX_nvidia.so.0 && printf graphics; true";
    const ALL: &str = "compute utility video ngx graphics";
    let machine = Machine::new().with_cards(&[0]).with_driver();
    let with = |value| run(&machine, "gpu", &[("NVIDIA_DRIVER_CAPABILITIES", value)], PARTS);
    assert_eq!(run(&machine, "gpu", &[], PARTS).ok().trim(), ALL);
    for (value, parts) in [
        ("", "compute utility"),
        ("utility", "utility"),
        (" Video ,ngx", "compute video ngx"),
        ("display", "graphics"),
        ("none", ""),
        ("all", ALL),
    ] {
        assert_eq!(with(value).ok().trim(), parts, "{value}");
    }
    assert_mentions(&with("compute,vidoe").fails(), &["CAPABILITIES", "\"vidoe\"", "video"]);
    machine.configure("[pools.gpu]\nvendor = 'nvidia'\ncapabilities = 'video'");
    assert_eq!(with("utility").ok().trim(), "compute utility video");
}

#[test]
fn graphics_gets_its_loaders_files_its_links_and_a_profile_of_its_own_card() {
    let machine = Machine::new().with_cards(&[2, 0]).with_driver();
    let script = format!(
        "cd {}; for file in gbm/nvidia-drm_gbm.so libGLX_indirect.so.0 vdpau/libvdpau_nvidia.so.1 \
            libnvidia-egl-wayland.so.1 /usr/share/egl/*/15_nvidia_gbm.json /etc/vulkan/*/nvidia_layers.json \
            /etc/vulkan/icd.d/nvidia_icd.*.json /usr/lib/xorg/modules/extensions/libglxserver_nvidia.so
        do test -s $file || echo no $file; done
        echo $(probe /dev/dri/by-path/*); grep -o '0x[0-9a-f]*' /etc/nvidia/*/10-container.conf",
        multiarch()
    );
    for way in Way::BOTH {
        assert_eq!(machine.run(way, "gpu,id=0", &script), "allowed allowed\n0x4");
    }
    assert_mentions(&machine.run(Way::Wrapper, "gpu,id=1", &script), &["missing\n0x1"]);
}

#[test]
fn the_folder_of_mps_is_given_only_if_it_is_roots_own() {
    let machine = Machine::new().with_cards(&[0]).with_driver();
    let look = || machine.run(Way::Wrapper, "gpu", "ls /tmp/nvidia-mps 2>/dev/null; true");
    assert_eq!(look(), "control");
    std::fs::rename(machine.path("/tmp/nvidia-mps"), machine.path("/tmp/other")).unwrap();
    machine.link("/tmp/nvidia-mps", "other");
    assert_eq!(look(), "");
}

#[test]
fn an_imex_channel_is_leased_like_any_device() {
    const CHANNELS: &str = "cd /dev/nvidia-caps-imex-channels && echo * $(probe *)";
    let machine = Machine::new().with_cards(&[0, 1]);
    let naming =
        |request, value| run(&machine, request, &[("NVIDIA_IMEX_CHANNELS", value)], CHANNELS);
    assert_mentions(&naming("gpu", "0").fails(), &["no pool of them"]);
    for number in [0, 7] {
        machine.node(&format!("/dev/nvidia-caps-imex-channels/channel{number}"));
    }
    assert_eq!(naming("gpu", " 7,").ok(), "channel7 allowed");
    assert_eq!(machine.run(Way::Prestart, "gpu,imex", CHANNELS), "channel0 allowed");
    assert_mentions(&naming("gpu", "../nvidia1").fails(), &["not a channel's number"]);
    for (request, value) in [("gpu", "all"), ("", "7")] {
        assert_mentions(&naming(request, value).fails(), &["can't cd"]);
    }
    let holder = machine.host.wrapper().start(&machine.host.idle_bundle().request("imex,id=7"));
    assert_mentions(&naming("gpu", "7").fails(), &["channel7", "held by"]);
    holder.delete();

    machine.configure("[pools.imex]\nvendor = 'imex'\nusers = ['ann']");
    assert_mentions(&naming("gpu,user=bo", "7").fails(), &["imex"]);
}
