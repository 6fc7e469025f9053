//! A damaged store grants nothing until it is rebuilt, and a newer one is left alone.

use std::fs;
use std::path::PathBuf;

use serde_json::json;
use test_bundles::{Host, Run, Runtime, Way, assert_mentions, wait_until};

use crate::rig::{Rig, boot_folder, workload};
use crate::{asking, assert_all_free, cameras, holder};

fn ledger(host: &Host) -> PathBuf {
    boot_folder(host).join("ledger.json")
}

/// Overwrites this boot's files that match `pattern`.
fn spoil(host: &Host, pattern: &str) {
    host.shell(&format!("for file in state/boot-*/{pattern}; do echo junk >$file; done")).ok();
}

#[test]
fn damaged_ledger_grants_nothing_is_kept_and_is_rebuilt_with_its_holders() {
    let host = cameras(3);
    let holders = Way::BOTH.map(|way| holder(&host, way, "cam"));
    let (sound, bundle) = (fs::read(ledger(&host)).unwrap(), asking(&host, "cam"));
    let wrong_version = String::from_utf8_lossy(&sound).replace("\"version\":2", "\"version\":0");
    let damages: [Option<&[u8]>; 6] = [
        Some(b""),
        Some(&sound[..sound.len() / 2]),
        Some(&vec![0; sound.len()]),
        Some(br#"{"version": 1}"#),
        Some(wrong_version.as_bytes()),
        None,
    ];
    for damage in damages {
        match damage {
            Some(bytes) => fs::write(ledger(&host), bytes).unwrap(),
            None => fs::remove_file(ledger(&host)).unwrap(),
        }
        assert_mentions(&host.wrapper().refusal(&bundle), &["ledger.json", "devlease rebuild"]);
        assert_eq!(fs::read(ledger(&host)).ok().as_deref(), damage);

        let report = host.devlease(&["rebuild"]).ok();
        let kept = report.lines().find_map(|line| line.strip_prefix("Kept a damaged file as "));
        assert_eq!(kept.map(|copy| fs::read(copy).unwrap()).as_deref(), damage);
        assert_eq!(host.wrapper().run(&bundle).ok(), "cam:cam2");
    }
    holders.iter().for_each(|holder| holder.delete());
    assert_all_free(&host, 3);
}

#[test]
fn containers_that_are_deleted_during_the_damage_are_cleaned_up_after_by_the_rebuild() {
    let rig = Rig::new(Runtime::default(), 2);
    let holders = Way::BOTH.map(|way| {
        way.runner(&rig.host).start(&way.bundle(&rig.host, "fpga,ip=vadd", &workload("vadd")))
    });
    spoil(&rig.host, "ledger.json");
    for holder in holders {
        holder.wait();
        holder.delete();
    }
    assert_mentions(&rig.host.devlease(&["rebuild"]).ok(), &["0 leases"]);
    assert_eq!(rig.check(), 2);
}

#[test]
fn holder_whose_record_is_damaged_too_is_found_by_what_it_was_told() {
    let host = cameras(3);
    let holders = Way::BOTH.map(|way| holder(&host, way, "cam"));
    holder(&host, Way::Prestart, "cam").kill();
    spoil(&host, "*.json");
    host.devlease(&["rebuild"]).ok();
    assert_eq!(host.holders().len(), 2);
    assert_eq!(host.wrapper().run(&asking(&host, "cam")).ok(), "cam:cam2");
    holders.iter().for_each(|holder| holder.delete());
    host.wrapper().run(&asking(&host, "cam=3")).ok();
    assert_eq!(crate::rig::leftovers(&host), Vec::<String>::new());
}

#[test]
fn rebuild_refuses_while_a_container_runs_whose_devices_nothing_names() {
    let host = cameras(1);
    let holder = holder(&host, Way::Wrapper, "cam");
    spoil(&host, "*.json");
    spoil(&host, "*/lease.json");
    let pid = holder.state()["pid"].to_string();
    assert_mentions(&host.devlease(&["rebuild"]).fails(), &[&pid, "Stop that container"]);
    assert_mentions(&host.wrapper().refusal(&asking(&host, "cam")), &["devlease rebuild"]);
    holder.delete();
    host.devlease(&["rebuild"]).ok();
    assert_all_free(&host, 1);
}

#[test]
fn damaged_marks_let_no_cordoned_device_out_before_the_rebuild() {
    let host = cameras(1);
    host.devlease(&["cordon", "cam:cam0"]).ok();
    host.write("state/marks.json", "{\"version\": 1, \"mar");
    let refusal = host.wrapper().refusal(&asking(&host, "cam"));
    assert_mentions(&refusal, &["marks.json", "devlease rebuild"]);
    assert_mentions(&host.devlease(&["rebuild"]).ok(), &["marks.json", "cordons", "history"]);
    assert_mentions(&host.devlease(&["history"]).ok(), &["cordoned", "cam0"]);
}

#[test]
fn waiter_joins_the_queue_again_after_a_rebuild() {
    let host = cameras(1);
    host.devlease(&["cordon", "cam:cam0"]).ok();
    let bundle = asking(&host, "cam,wait=1h");
    let mut waiter = host.wrapper().launch("run", &bundle, &host.id("waiter")).job();
    let waits = || host.status()["waiting"] != json!([]);
    wait_until("it waits", waits);
    spoil(&host, "ledger.json");
    host.devlease(&["rebuild"]).ok();
    wait_until("it waits again", waits);
    host.devlease(&["uncordon", "cam:cam0"]).ok();
    assert_eq!(waiter.wait().ok(), "cam:cam0");
}

#[test]
fn card_is_loaded_again_after_a_rebuild_whatever_it_says() {
    let host = Host::new();
    host.configure(&host.simulated_pool("fpga", 1));
    let bundle = asking(&host, "fpga,ip=vadd");
    let loads_after_a_run = || {
        host.wrapper().run(&bundle).ok();
        host.syslog("programmed").len()
    };
    assert_eq!(loads_after_a_run(), 1);
    host.devlease(&["rebuild"]).ok();
    assert_eq!(loads_after_a_run(), 1, "a sound store loses nothing");
    spoil(&host, "ledger.json");
    host.devlease(&["rebuild"]).ok();
    assert_eq!(loads_after_a_run(), 2);
}

#[test]
fn newer_store_is_refused_and_left_untouched() {
    for file in ["ledger", "marks", "an earlier boot's ledger"] {
        let host = cameras(2);
        let holder = holder(&host, Way::Wrapper, "cam");
        let newer = r#"{"version": 9, "leases": "in another shape"}"#;
        host.write(if file == "marks" { "state/marks.json".into() } else { ledger(&host) }, newer);
        if file.contains("earlier") {
            fs::rename(boot_folder(&host), host.path("state/boot-earlier")).unwrap();
        }
        let contents = || host.shell("find state | sort; cat $(find state -type f | sort)").ok();
        let before = contents();

        let reason = ["format version 9", "install the newer devlease"];
        assert_mentions(&host.wrapper().refusal(&asking(&host, "cam")), &reason);
        for command in [&["status"][..], &["rebuild"], &["cordon", "cam"]] {
            assert_mentions(&host.devlease(command).fails(), &reason);
        }
        holder.delete();
        assert_eq!(contents(), before, "{file}");
    }
}

#[test]
fn ledger_that_a_power_cut_has_torn_still_owes_its_clean_ups() {
    let host = cameras(1);
    let holder = holder(&host, Way::Wrapper, "cam");
    holder.kill();
    spoil(&host, "ledger.json");
    host.shell("mv state/boot-* state/boot-earlier && rm -r /run/devlease.copies").ok();
    host.wrapper().run(&asking(&host, "cam")).ok();
    assert_mentions(&host.syslog("released").concat(), &[holder.id(), "reclaimed"]);
}
