//! containerd's CRI plugin, with the wrapper and with hooks in its base runtime spec.

use std::fs;

use serde_json::Value;
use test_bundles::{Containerd, Generation, Host, Run, Runtime, assert_mentions, program};

use crate::cri::{Cri, Options, Pods};
use crate::story::{self, Containers, HOOKS, WRAPPER};

fn cri<'h>(host: &'h Host, containerd: &Containerd) -> Cri<'h> {
    Cri { host, socket: containerd.socket() }
}

fn on_each_containerd(test: impl Fn(&Host, &mut Containerd)) {
    for generation in Generation::all() {
        let host = story::host_on(Runtime { generation, ..Runtime::default() });
        test(&host, &mut Containerd::new(&host, generation));
    }
}

fn configure_and_start(host: &Host, containerd: &mut Containerd, options: &[&str]) {
    story::configure(host, "containerd", &containerd.config()).args(options).ok();
    containerd.start();
}

#[test]
fn the_wrapper_leases_by_name_and_then_as_the_default_with_hooks_too() {
    on_each_containerd(|host, containerd| {
        configure_and_start(host, containerd, &[]);
        story::tell(host, WRAPPER, &Pods(&cri(host, containerd), "devlease"));
        Pods(&cri(host, containerd), "").start(Some("vadd")).unwrap();
        assert_eq!(host.holders(), [""; 0], "runc is still the default");

        let wrapper = format!("--runc-binary={}", program("devlease-runtime").display());
        let options = ["--rm", &wrapper, "--env=DEVLEASE_REQUEST=cam,id=cam1"];
        let mut ctr = containerd.run(&options, &host.id("ctr"), "echo $DEVLEASE_DEVICES");
        assert_eq!(ctr.ok(), "cam:cam1");

        story::configure(host, "containerd", &containerd.config()).arg("--as-default").ok();
        configure_and_start(host, containerd, &["--hook"]);
        let cri = cri(host, containerd);
        let pod = cri.run_pod("", &[("devlease.io/request.main", "cam=2")]);
        let [_, main] =
            ["sidecar", "main"].map(|name| cri.start(&pod, name, &Options::default()).unwrap());
        assert_eq!(host.holders(), [main.as_str()]);
        assert_eq!(host.held_by(&main), ["cam:cam0", "cam:cam1"]);
        // Only the wrapper can set the variables of the container's own process.
        let environment = containerd.exec(&main, "cat /proc/1/environ").ok();
        assert_mentions(&environment, &["DEVLEASE_DEVICES="]);
    });
}

#[test]
fn hooks_in_the_base_spec_lease_and_are_all_that_it_changes() {
    on_each_containerd(|host, containerd| {
        let original = fs::read_to_string(containerd.config()).unwrap();
        configure_and_start(host, containerd, &["--hook"]);
        story::tell(host, HOOKS, &Pods(&cri(host, containerd), ""));
        let (has_hooks, ours) = spec_of_a_container(host, containerd);
        assert!(has_hooks);

        configure_and_start(host, containerd, &["--remove"]);
        assert_eq!(fs::read_to_string(containerd.config()).unwrap(), original);
        assert_eq!(spec_of_a_container(host, containerd), (false, ours));
    });
}

#[test]
fn containerd_reads_its_own_default_file_after_the_edit_and_gets_it_back_on_removal() {
    for generation in Generation::all() {
        let host = Host::new();
        let containerd = || host.command(generation.tool("containerd"));
        let original = containerd().args(["config", "default"]).ok() + "\n";
        let original = original.replace("SystemdCgroup = false", "SystemdCgroup = true");
        let file = host.write(host.inside("/etc/containerd/config.toml"), &original);
        host.devlease(&["configure", "containerd", "--as-default"]).ok();

        let dump = containerd().args(["config", "dump"]).ok().replace('\'', "\"");
        assert_mentions(&dump, &["default_runtime_name = \"devlease\"", "devlease-launcher"]);
        assert_eq!(dump.matches("SystemdCgroup = true").count(), 2, "{dump}");
        host.devlease(&["configure", "containerd", "--remove"]).ok();
        assert_eq!(fs::read_to_string(&file).unwrap(), original);

        // A new file is in version 2, which containerd 2 converts.
        fs::remove_file(file).unwrap();
        host.devlease(&["configure", "containerd"]).ok();
        let dump = containerd().args(["config", "dump"]).ok();
        assert_mentions(&dump, &["runtimes.runc]", "runtimes.devlease]", "devlease-launcher"]);
    }
}

/// Whether a new container has hooks, and the rest of its spec.
fn spec_of_a_container(host: &Host, containerd: &Containerd) -> (bool, Value) {
    let id = Pods(&cri(host, containerd), "").start(None).unwrap();
    let info = containerd.ctr(&["containers", "info", &id]).ok();
    let mut spec = serde_json::from_str::<Value>(&info).unwrap()["Spec"].take();
    let has_hooks = spec["hooks"].take().is_object();
    // These name the container, its pod, or the spec's own version.
    for path in ["/ociVersion", "/annotations", "/linux/cgroupsPath"] {
        spec.pointer_mut(path).unwrap().take();
    }
    for (list, key) in [("/mounts", "source"), ("/linux/namespaces", "path")] {
        let items = spec.pointer_mut(list).unwrap().as_array_mut().unwrap();
        items.iter_mut().for_each(|item| item[key] = Value::Null);
    }
    (has_hooks, spec)
}
