//! What a container can say, and how far it gets. The tests of the hooks, IP, plugins and commands
//! have more.

use std::fs::{self, File};

use serde_json::{Value, json};
use test_bundles::{Host, Run, Runtime, Way, assert_mentions};

use crate::cameras;

/// A pool with one device, whose plugin answers `prepare` with `edits`.
fn plugin_pool(host: &Host, edits: &Value) -> String {
    let register =
        json!({ "api_version": "1.0.0", "name": "npu", "version": "1", "verbs": ["prepare"] });
    let discover = json!({ "devices": [{ "id": "npu0", "healthy": true }] });
    for (verb, answer) in [("register", &register), ("discover", &discover), ("prepare", edits)] {
        host.write(format!("answers/{verb}"), answer.to_string());
    }
    let plugin = host.script("npu", &format!("cat {:?}/$1", host.path("answers")));
    format!("[pools.npu]\nvendor = \"plugin\"\npath = {plugin:?}\n")
}

#[test]
fn every_added_hook_has_an_absolute_path_and_an_environment_of_its_own() {
    for runtime in Runtime::runc_and_crun() {
        let host = Host::on(runtime);
        let log = host.path("environment");
        let path =
            host.hook_script("vendor-hook", &format!("tr '\\0' '\\n' </proc/$$/environ >{log:?}"));
        let edits = json!({ "hooks": [{ "hookName": "createRuntime", "path": path }] });
        host.configure(&plugin_pool(&host, &edits));
        let bundle = host.bundle("true").request("npu").env("LD_PRELOAD", "/from-the-image.so");
        let by_precreate = host.hook("precreate").input(bundle.spec().to_string()).ok();
        fs::write(bundle.config(), by_precreate).unwrap();
        host.wrapper().launch("run", &bundle, &host.id("run")).env("FROM_ENGINE", "1").ok();

        let spec = bundle.spec();
        let stages = spec["hooks"].as_object().unwrap().values();
        let hooks: Vec<_> = stages.flat_map(|stage| stage.as_array().unwrap()).collect();
        assert_eq!(hooks.len(), 3);
        for hook in hooks {
            assert!(hook["path"].as_str().unwrap().starts_with('/'), "{hook}");
            assert!(hook["env"][0].as_str().unwrap().starts_with("PATH=/usr/"), "{hook}");
            assert!(!hook.to_string().contains("from-the-image"), "{hook}");
        }
        let seen = fs::read_to_string(log).unwrap();
        assert!(seen.starts_with("PATH=/usr/") && seen.lines().count() == 1, "{seen}");
    }
}

#[test]
fn container_id_names_no_file_outside_its_folder() {
    let host = cameras("", 1);
    let victim = host.write("victim", "kept");
    fs::create_dir(host.path("root.devlease")).unwrap();
    let bundle = host.bundle("true").request("cam");
    for id in ["../victim", victim.to_str().unwrap(), ".."] {
        let message = host.wrapper().launch("create", &bundle, id).fails();
        assert_mentions(&message, &["not a valid container id"]);
        host.wrapper().command(&["delete", "--force", id]).outcome();
        let state = json!({ "id": id, "bundle": bundle.path() });
        host.hook("poststop").input(state.to_string()).ok();
    }
    assert_eq!(fs::read_to_string(victim).unwrap(), "kept");
    assert_eq!(host.syslog("granted"), [""; 0]);
}

#[test]
fn volume_name_names_no_folder_outside_the_stores() {
    let host = Host::new();
    let victim = host.write("victim/file", "kept");
    for edits in [
        json!({ "volumes": [{ "name": "../../victim", "operation": "delete" }] }),
        json!({ "mounts": [{ "volume": host.path("victim"), "container": "/data" }] }),
    ] {
        host.configure(&plugin_pool(&host, &edits));
        let message = host.wrapper().refusal(&host.idle_bundle().request("npu"));
        assert_mentions(&message, &["not a valid volume name"]);
    }
    assert_eq!(fs::read_to_string(victim).unwrap(), "kept");
}

#[test]
fn containers_text_stays_text_wherever_it_is_shown() {
    const TEXT: &str = "x'\"$(touch /tmp/ran)`touch /tmp/ran`\x1b[2J\u{202e}\r\nforged 1\\";
    let host = cameras("user_variable = \"WHO\"\nnamed_devices = \"log\"", 1);
    let hostile = |script| {
        let bundle = crate::with_device(host.bundle(script), &host.node("cam0"), "/dev/mine");
        bundle.request("cam").env("WHO", TEXT).annotation("nerdctl/name", TEXT)
    };
    let holder = host.wrapper().start(&hostile(test_bundles::IDLE));
    assert_eq!(holder.exec(". /run/devlease/env; ls /tmp").ok(), "");
    let lease: Value = holder.exec("cat /run/devlease/lease.json").ok().parse().unwrap();
    assert_eq!(lease["user"], TEXT.to_lowercase());

    let mut shown = vec![host.wrapper().refusal(&hostile("true"))];
    for command in [&["status"][..], &["history"], &["metrics"]] {
        shown.push(host.devlease(command).ok());
    }
    shown.push(host.devlease(&["explain", "cam"]).outcome().stdout);
    shown.push(host.syslog("").join("\n"));
    for text in shown {
        assert_mentions(&text, &["forged"]);
        assert!(
            !text.contains(['\x1b', '\r', '\u{202e}']) && !text.contains("\nforged"),
            "{text:?}"
        );
    }
}

#[test]
fn request_of_4_kib_is_the_largest() {
    let host = cameras("", 1);
    let padded = |length: usize| format!("cam{}cam=0", ",".repeat(length - 8));
    assert_eq!(Way::Wrapper.run(&host, &padded(4096), crate::DEVICES), "cam:cam0");
    for length in [4097, 4 << 20] {
        let bundle = host.idle_bundle().annotation("devlease.io/request", &padded(length));
        let message = host.wrapper().refusal(&bundle);
        assert!(message.contains("4096") && message.len() < 300, "{message}");
    }
}

/// A terabyte would take longer to read than the tests wait.
#[test]
fn oversized_spec_state_and_ip_are_refused_unread() {
    let host = Host::new();
    host.configure(&host.simulated_pool("fpga", 1));
    let enlarge = |path| File::create(path).and_then(|file| file.set_len(1 << 40)).unwrap();
    enlarge(host.path("ip/huge.bin"));
    let bundle = host.idle_bundle().request("fpga,ip=huge");
    assert_mentions(&host.wrapper().refusal(&bundle), &["huge.bin", "max_ip_size"]);

    enlarge(bundle.config());
    assert_mentions(&host.wrapper().refusal(&bundle), &["config.json", "16 MiB"]);
    for stage in ["precreate", "prestart"] {
        assert_mentions(
            &host.hook(stage).stdin(File::open("/dev/zero").unwrap()).fails(),
            &["16 MiB"],
        );
    }
}

/// Left to the runtime, it would get any device that it names.
#[test]
fn spec_of_too_many_values_is_refused_though_it_asks_for_nothing() {
    let host = Host::new();
    let bundle = host.idle_bundle();
    let spec = format!(r#"{{"linux":{{"seccomp":{{}}}},"more":[{}0]}}"#, "0,".repeat(250_000));
    std::fs::write(bundle.config(), spec).unwrap();
    assert_mentions(&host.wrapper().refusal(&bundle), &["config.json", "250,000"]);
}

#[test]
fn bad_user_stops_only_a_container_that_asks() {
    for numa in ["off", "prefer"] {
        let host = cameras(&format!("user_variable = \"WHO\"\nnuma = {numa:?}"), 1);
        let long = host.bundle("echo in").env("WHO", &"x".repeat(201));
        let torn = (host.bundle("echo in"))
            .annotation("io.kubernetes.cri.sandbox-namespace", "a")
            .annotation("io.kubernetes.cri-o.Labels", r#"{"io.kubernetes.pod.namespace":"b"}"#);
        for (bundle, cause) in [(long, "201 bytes"), (torn, "two namespaces")] {
            assert_eq!(host.wrapper().run(&bundle).ok(), "in");
            assert_mentions(&host.wrapper().refusal(&bundle.request("cam")), &[cause]);
        }
    }
}
