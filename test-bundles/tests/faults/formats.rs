//! Stores that earlier releases wrote, which every later one must open whole.
//!
//! Each folder in `formats` is what that format's programs left on a host with its `config.toml`.
//! They are never edited: a new format version gets a new folder.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use test_bundles::{Host, Run, assert_mentions};

use crate::rig::boot_folder;

fn examples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/faults/formats")
}

fn read(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Puts the processes in a PID namespace that can't be seen, and the deadlines far off, so that
/// every holder and waiter counts as alive.
fn revive(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(revive),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| match key.as_str() {
            "ns" => *field = json!(1),
            "until" => *field = json!(u32::MAX),
            "wait" | "kept_until" => field["secs"] = json!(u32::MAX),
            _ => revive(field),
        }),
        _ => {}
    }
}

fn revived(file: &Path) -> String {
    let line = |line| {
        let mut value = serde_json::from_str(line).unwrap();
        revive(&mut value);
        format!("{value}\n")
    };
    fs::read_to_string(file).unwrap().lines().map(line).collect()
}

/// A host with the example of this version as its store. Its runtime prints its arguments.
fn host_with(version: &str) -> Host {
    let (host, example) = (Host::new(), examples().join(version));
    for file in ["marks.json", "history.jsonl"] {
        host.write(Path::new("state").join(file), revived(&example.join(file)));
    }
    for file in fs::read_dir(example.join("boot")).unwrap().map(Result::unwrap) {
        host.write(boot_folder(&host).join(file.file_name()), revived(&file.path()));
    }
    host.write("root.devlease/example-train", revived(&example.join("note.json")));
    host.write(
        host.inside("/opt/example/config.toml"),
        fs::read(example.join("config.toml")).unwrap(),
    );
    host.script("runc", "echo \"$*\"");
    host.script(
        "plugin",
        r#"case $1 in
            register) echo '{"api_version": "1.0.0", "verbs": ["program"]}' ;;
            discover) echo '{"devices": [{"id": "c0"}, {"id": "c1"}, {"id": "c2"}]}' ;;
        esac"#,
    );
    host.shell(
        "cp bin/runc bin/plugin /opt/example && cp /opt/example/config.toml etc &&
        rm -rf /var/lib/devlease && ln -s $PWD/state /var/lib/devlease",
    )
    .ok();
    host
}

#[test]
fn format_that_is_written_today_has_an_example() {
    let host = crate::cameras(1);
    host.devlease(&["rebuild"]).ok();
    for file in [boot_folder(&host).join("ledger.json"), host.path("state/marks.json")] {
        assert!(examples().join(read(file)["version"].to_string()).is_dir());
    }
}

#[test]
fn version_1_is_read_whole_and_written_back_without_loss() {
    let host = host_with("1");
    assert_eq!(host.held_by("example-train"), ["fpga:c0"]);
    assert_eq!(host.held_by("example-probe"), ["fpga:c0"]);
    assert_eq!(host.held_by("example-watch"), ["cam:left"]);
    assert_eq!(host.status()["waiting"][0]["owner"], "example-late");
    assert_eq!(host.device("fpga", "c0")["ip"], "vadd");
    assert_eq!(host.device("fpga", "c2")["state"], "quarantined");
    assert_eq!(host.device("cam", "right")["mark"]["reason"], "lens cracked");

    let events = fs::read_to_string(host.path("state/history.jsonl")).unwrap().lines().count();
    let history = host.devlease(&["history", "--json"]).ok();
    let history: Value = serde_json::from_str(&history).unwrap();
    assert_eq!(history["events"].as_array().unwrap().len(), events);

    // Its waiter reads only format 1, so that is what is written back.
    let (status, ledger) = (host.status(), boot_folder(&host).join("ledger.json"));
    let before = read(&ledger);
    host.devlease(&["rebuild"]).ok();
    let after = read(&ledger);
    assert_eq!(host.status(), status);
    assert_eq!((&after["version"], &after["demand"]), (&before["version"], &before["demand"]));
    assert_eq!(after["leases"], before["leases"]);

    host.devlease(&["cancel", "example-late"]).ok();
    assert_eq!(read(&ledger)["waiting"][0]["cancelled"], true);
}

#[test]
fn each_version_is_rebuilt_from_its_records() {
    for version in ["1", "2"] {
        let host = host_with(version);
        let leases = || {
            let mut leases = host.status()["leases"].as_array().unwrap().clone();
            leases.sort_by_key(|lease| lease["lease"].to_string());
            leases
        };
        let before = leases();
        fs::remove_file(boot_folder(&host).join("ledger.json")).unwrap();
        host.devlease(&["rebuild"]).ok();
        assert_eq!((leases(), before.len()), (before, 3));
    }
}

#[test]
fn version_2_is_read_whole_and_written_back_without_loss() {
    let host = host_with("2");
    assert_eq!(host.held_by("example-train"), ["fpga:c0"]);
    assert_eq!(host.status()["waiting"][0]["owner"], "example-late");
    assert_eq!(host.device("cam", "right")["mark"]["reason"], "lens cracked");
    let files = [boot_folder(&host).join("ledger.json"), host.path("state/marks.json")];
    let before = files.each_ref().map(read);
    host.devlease(&["rebuild"]).ok();
    let mut after = files.each_ref().map(read);
    // It follows from the rest.
    after[0].as_object_mut().unwrap().remove("index").unwrap();
    assert_eq!(after, before);
}

#[test]
fn container_with_a_note_of_version_1_can_be_entered_and_deleted() {
    let host = host_with("1");
    let exec = host.wrapper().command(&["exec", "example-train", "true"]).ok();
    assert_mentions(&exec, &["DEVLEASE_DEVICES=fpga:c0", "SDK=3.1"]);
    host.wrapper().command(&["delete", "example-train"]).ok();
    assert_eq!(host.holders(), ["example-probe", "example-watch"]);
}
