//! Pods, whose annotations reach every container, and the way that CRI-O calls a runtime.

use std::fs;

use serde_json::{Value, json};
use test_bundles::{Bundle, Generation, Host, Run, Runtime, corpus};

use crate::{DEVICES, READ_CARD, cameras, hook, hooked, idle, plugin, releases};

/// The annotations for a container's kind and name: CRI-O's, then containerd's.
const ENGINES: [(&str, &str); 2] = [
    ("io.kubernetes.cri-o.ContainerType", "io.kubernetes.container.name"),
    ("io.kubernetes.cri.container-type", "io.kubernetes.cri.container-name"),
];

fn reporting(host: &Host) -> Bundle {
    hooked(host, &format!("[ -e /run/devlease ] || exec echo nothing; {DEVICES}"))
}

#[test]
fn sandbox_gets_nothing_of_its_pods_request() {
    let host = cameras(Runtime::default(), 1);
    for (kind, _) in ENGINES {
        let bundle = reporting(&host).annotation("devlease.io/request", "cam");
        let sandbox = bundle.annotation(kind, "sandbox");
        assert_eq!(host.runtime().run(&sandbox).ok(), "nothing");
        assert_eq!(host.runtime().run(&sandbox.annotation(kind, "container")).ok(), "cam:cam0");
    }
}

#[test]
fn request_with_a_containers_name_reaches_that_container_alone() {
    let host = cameras(Runtime::default(), 2);
    for (kind, name) in ENGINES {
        let devices_of = |container| {
            let bundle = reporting(&host).annotation("devlease.io/request.train", "cam=2");
            host.runtime()
                .run(&bundle.annotation(kind, "container").annotation(name, container))
                .ok()
        };
        assert_eq!(devices_of("train"), "cam:cam0,cam:cam1");
        assert_eq!(devices_of("sidecar"), "nothing");
    }
}

#[test]
fn request_by_name_is_logged_where_the_engine_gives_no_names() {
    let host = cameras(Runtime::default(), 1);
    let bundle = reporting(&host).annotation("devlease.io/request.train", "cam");
    assert_eq!(host.runtime().run(&bundle).ok(), "nothing");
    assert_eq!(host.syslog("the annotation \"devlease.io/request.train\" is ignored").len(), 1);
}

#[test]
fn replacement_gets_the_device_of_its_dead_predecessor_and_keeps_it_when_that_is_deleted() {
    for runtime in Runtime::runc_and_crun() {
        let host = plugin(runtime, |_| json!({}));
        let predecessor = host.runtime().start(&idle(&host).request("npu"));
        predecessor.kill();
        let replacement = host.runtime().start(&idle(&host).request("npu"));
        assert_eq!(releases(&host), 1);
        predecessor.delete();
        assert_eq!(releases(&host), 1);
        assert_eq!(host.held_by(replacement.id()), ["npu:npu0"]);
        assert_eq!(replacement.exec(&format!("probe {}", host.node("npu0"))).ok(), "allowed");
    }
}

fn crios_hooks(host: &Host) -> Value {
    json!({"createRuntime": [hook(host, &["prestart"])], "poststop": [hook(host, &["poststop"])]})
}

/// CRI-O's own spec, with this host's files in place of those that CRI-O had made.
fn crio_bundle(host: &Host, captured: &Value, id: &str) -> Bundle {
    host.bundle(READ_CARD).edit(|spec| {
        let args = spec["process"]["args"].take();
        *spec = captured.clone();
        spec["process"]["args"] = args;
        spec["root"]["path"] = json!("rootfs");
        spec["linux"]["cgroupsPath"] = json!(format!("/{id}"));
        spec["annotations"]["devlease.io/request"] = json!("fpga=1,ip=vadd");
        spec["hooks"] = crios_hooks(host);
        for namespace in spec["linux"]["namespaces"].as_array_mut().unwrap() {
            namespace.as_object_mut().unwrap().remove("path");
        }
        for mount in spec["mounts"].as_array_mut().unwrap() {
            if mount["type"] == "bind" {
                let is_folder = mount["destination"] == "/dev/shm";
                mount["source"] =
                    json!(if is_folder { host.path("bin") } else { host.write("file", "") });
            }
        }
    })
}

/// Calls each runtime as CRI-O does, with the hooks alone and then through the wrapper too.
fn run_as_crio_does(bundle: impl Fn(&Host, &str) -> Bundle) {
    // The old crun is too old for CRI-O's spec.
    let is_recent = |it: &Runtime| it.generation != Generation::Old || it.name == "runc";
    for runtime in Runtime::all()
        .into_iter()
        .filter(is_recent)
        .filter(|it| it.cgroups == Runtime::default().cgroups)
    {
        let host = Host::on(runtime);
        host.configure(&host.simulated_pool("fpga", 1));
        fs::create_dir_all(host.path("bin")).unwrap();
        for (runner, program) in [
            (host.runtime(), runtime.path()),
            (host.wrapper(), test_bundles::program("devlease-runtime")),
        ] {
            let id = host.id("crio");
            let bundle = bundle(&host, &id);
            host.command(&program).arg("--version").ok();
            let mut create = host.command(&program);
            create.arg(format!("--root={}", host.path("root").display()));
            create.args(["create", "--bundle"]).arg(bundle.path());
            create.arg("--pid-file").arg(host.path("pid")).arg(&id);
            let container = runner.adopt(&id, create.job());
            assert_eq!(container.state()["status"], "created");
            assert_eq!(host.held_by(&id), ["fpga:sim0"]);
            container.start();
            assert_eq!(container.wait(), "vadd-bits");
            container.delete();
            assert_eq!(host.holders(), Vec::<String>::new());
        }
    }
}

#[test]
fn crios_calls_lease_and_release() {
    run_as_crio_does(|host, _| {
        (host.bundle(READ_CARD).set("/hooks", crios_hooks(host)))
            .annotation("io.kubernetes.cri-o.ContainerType", "container")
            .annotation("devlease.io/request", "fpga=1,ip=vadd")
    });
}

#[test]
fn crios_own_spec_leases_and_releases() {
    let Some(path) = corpus("bundles/crio.json") else { return };
    let captured: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    run_as_crio_does(|host, id| crio_bundle(host, &captured, id));
}
