//! What large input costs: at ten times the usual size, and in its worst shape at and past the limits.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::capped::{Cost, cost, single, tenfold};
use crate::rig::{NO_OP, Rig, small_spec};

const MIB: usize = 1 << 20;

pub(crate) fn all() {
    println!("large inputs, under a cap of 256 MB");
    specs();
    plugins();
    history();
    configurations();
}

/// A JSON list of `count` times `item`.
fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

/// Just under 250,000 values, in the shape that takes the most memory.
fn worst_json() -> String {
    list(&format!("{}0{}", r#"{"a":"#.repeat(61), "}".repeat(61)), 4000)
}

fn specs() {
    let rig = Rig::with_devices(NO_OP, 8);
    let create = |spec: String| {
        let bundle = rig.bundle("large", "");
        fs::write(bundle.join("config.json"), spec).expect("write a spec");
        let cost = cost(&rig.create(&bundle, "box"));
        rig.delete("box");
        cost
    };
    tenfold("a spec's mounts and variables", 1000, |count| {
        let mut spec = small_spec("cam");
        for index in 0..count {
            let (path, options) = (format!("/m{index}"), ["rbind", "rprivate"]);
            let mount = json!({ "destination": path, "source": path, "options": options });
            spec["mounts"].as_array_mut().expect("mounts").push(mount);
            spec["process"]["env"]
                .as_array_mut()
                .expect("a list")
                .push(format!("V{index}=1").into());
        }
        create(spec.to_string())
    });
    let with_more = |mut spec: Value, more: &str| {
        spec["more"] = "MORE".into();
        create(spec.to_string().replace("\"MORE\"", more))
    };
    let (tiny, mut plain) = (list(r#"{"a":0}"#, 15 * MIB / 8), small_spec(""));
    plain["process"]["env"] = json!([]);
    single("the costliest spec within the limit", || with_more(small_spec("cam"), &worst_json()));
    single("15 MiB of tiny objects in a spec", || with_more(small_spec("cam"), &tiny));
    single("  that asks for nothing", || with_more(plain.clone(), &tiny));
}

fn plugins() {
    let discover = |answer: &str| {
        let folder = tempfile::tempdir().expect("a folder");
        let plugin = folder.path().join("plugin");
        fs::write(folder.path().join("plugin.register"), r#"{"api_version":"1.0.0"}"#)
            .expect("write");
        fs::write(folder.path().join("plugin.discover"), answer).expect("write an answer");
        fs::write(&plugin, "#!/bin/sh\nexec cat \"$0.$1\"\n").expect("write a plugin");
        fs::set_permissions(&plugin, fs::Permissions::from_mode(0o755)).expect("chmod");
        let rig = Rig::new(NO_OP, &format!("[pools.npu]\nvendor = 'plugin'\npath = {plugin:?}"));
        cost(&rig.create(&rig.bundle("asking", "npu"), "box"))
    };
    let devices = |count: usize, more: &str| {
        let all = Vec::from_iter((0..count).map(|id| format!(r#"{{"id":"{id}"{more}}}"#)));
        format!(r#"{{"devices":[{}]}}"#, all.join(","))
    };
    let described = r#","healthy":true,"model":"NPU","memory":1024,"attributes":{"core":"a"}"#;
    tenfold("a plugin's devices", 400, |count| discover(&devices(count, described)));
    let with_more = |more: &str| devices(1, &format!(r#","healthy":true,"more":{more}"#));
    single("the costliest answer within the limit", || discover(&with_more(&worst_json())));
    let (tiny, million) = (with_more(&list(r#"{"a":0}"#, 15 * MIB / 8)), devices(1_000_000, ""));
    single("15 MiB of tiny objects in an answer", || discover(&tiny));
    single("a million devices", || discover(&million));
}

/// The history keeps 12 MiB, which is some 50,000 such events. These files are longer than it lets them get.
fn history() {
    let rig = Rig::with_devices(NO_OP, 8);
    rig.time_create(&rig.bundle("asking", "cam,user=ann"));
    let file = rig.path("state/history.jsonl");
    let lease = fs::read_to_string(&file).expect("a grant and a release");
    assert_eq!(lease.lines().count(), 2);
    for view in
        ["history", "history --since 1d", "history --json", "history --holder ann", "metrics"]
    {
        tenfold(&format!("`{view}`, events"), 10_000, |count| {
            fs::write(&file, lease.repeat(count / 2)).expect("write the history");
            cost(&rig.devlease(&Vec::from_iter(view.split(' '))))
        });
    }
}

fn configurations() {
    tenfold("a configuration's devices", 400, |count| {
        plain_start(&Rig::with_devices(NO_OP, count))
    });
    let tables = format!("more = {}", list("{a=0}", 4 * MIB / 6 - 1000));
    single("4 MiB of tiny tables in a configuration", || plain_start(&Rig::new(NO_OP, &tables)));

    let rig = Rig::new(NO_OP, "");
    let import = |more: String| {
        let (file, name) = (rig.path("yarn-site.xml"), "yarn.nodemanager.resource-plugins");
        let gpus = format!("<property name='{name}' value='yarn.io/gpu'/>");
        fs::write(&file, format!("<configuration>{gpus}{more}</configuration>")).expect("write");
        cost(rig.devlease(&["import-yarn"]).arg(file))
    };
    let property = |index| format!("<property><name>p{index}</name><value>1</value></property>");
    tenfold("YARN's properties", 1000, |count| import((0..count).map(property).collect()));
    single("1 MiB of tiny elements in YARN's file", || import("<a/>".repeat(MIB / 4 - 100)));
}

fn plain_start(rig: &Rig) -> Cost {
    cost(&rig.create(&rig.bundle("plain", ""), "box"))
}
