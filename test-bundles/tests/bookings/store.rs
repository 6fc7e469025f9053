//! The bookings' file: what it costs, its format, and its recovery.

use std::fs;

use serde_json::Value;
use test_bundles::{Host, Run, assert_mentions};

use crate::{cameras, listed, names, users};

const FILE: &str = "state/bookings.json";
const COPY: &str = "state/bookings.copy.json";

fn booked() -> Host {
    let host = cameras(1, "", "");
    users(&host)[0].book("demo", "cam,for=1h", "in 1h").ok();
    host
}

#[test]
fn host_without_bookings_pays_one_failed_open_for_each_look_at_the_store() {
    let host = booked();
    host.devlease(&["unbook", "demo"]).ok();
    let trace = host.shell("strace -f -e trace=%file devlease run cam -- true 2>&1").ok();
    let opens = |name| trace.lines().filter(|line| line.contains(name)).count();
    assert!((1..=opens("/ledger.json\", O_RDONLY")).contains(&opens("/bookings.")), "{trace}");
}

#[test]
fn damaged_file_stops_grants_until_a_rebuild_recovers_it() {
    for damaged in [&[FILE][..], &[FILE, COPY]] {
        let host = booked();
        let before = listed(&host);
        damaged.iter().for_each(|file| drop(host.write(file, r#"{"version":1,"book"#)));
        assert_mentions(
            &users(&host)[1].run("cam").fails(),
            &["bookings.json", "devlease rebuild"],
        );
        host.wrapper().run(&host.bundle("true")).ok();
        assert_mentions(&host.devlease(&["rebuild"]).ok(), &["-bookings.json", "1 booking"]);
        assert_eq!(listed(&host), before);
    }
}

#[test]
fn rebuild_with_no_copy_left_says_that_the_bookings_are_lost() {
    let host = booked();
    host.shell(&format!("rm -r /run/devlease.copies {COPY} && echo >{FILE}")).ok();
    assert_mentions(&host.devlease(&["rebuild"]).ok(), &["No copy", "devlease history"]);
    users(&host)[1].run("cam").ok();
}

#[test]
fn deleted_file_or_store_comes_back_from_its_copies() {
    let host = booked();
    let [ann, bob] = users(&host);
    fs::remove_file(host.path(FILE)).unwrap();
    ann.book("later", "cam,for=1h", "in 5h").ok();
    fs::remove_file(host.path(FILE)).unwrap();
    host.devlease(&["rebuild"]).ok();
    assert_eq!(names(&host), ["demo", "later"]);

    fs::remove_dir_all(host.path("state")).unwrap();
    assert_mentions(&bob.run("cam").fails(), &["demo"]);
    host.configure(&format!("state_dir = {:?}\n{}", host.path("new"), host.static_pool("cam", 1)));
    assert_mentions(&bob.run("cam").fails(), &["demo"]);
    assert_eq!(names(&host), ["demo", "later"]);
}

#[test]
fn newer_format_is_refused_and_left_untouched() {
    let (host, newer) = (booked(), r#"{"version": 2, "slots": []}"#);
    host.write(FILE, newer);
    for args in [&["rebuild"][..], &["unbook", "demo"], &["run", "cam", "--", "true"]] {
        assert_mentions(&host.devlease(args).fails(), &["format version 2"]);
    }
    assert_eq!(fs::read_to_string(host.path(FILE)).unwrap(), newer);
}

/// The example is never edited: a new format version gets a new one.
#[test]
fn version_1_is_read_whole_and_written_back_without_loss() {
    let example = include_str!("../faults/formats/bookings/1.json");
    let host = booked();
    let read = || serde_json::from_slice::<Value>(&fs::read(host.path(FILE)).unwrap()).unwrap();
    let mut stored: Value = serde_json::from_str(example).unwrap();
    assert_eq!(read()["version"], stored["version"]);
    host.write(FILE, example);
    assert_eq!(names(&host), ["demo", "root-1"]);
    host.devlease(&["rebuild"]).ok();
    stored["bookings"][1]["is_taken_up"] = false.into();
    assert_eq!(read(), stored);
}
