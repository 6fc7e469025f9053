//! Kills the programs at each named crash point, which only debug builds have.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use test_bundles::{Bundle, Host, Outcome, Run, Runtime, Way, assert_mentions};

use crate::rig::{Rig, workload};
use crate::side_by_side;

/// The steps that every way in takes to acquire.
const ACQUIRE: [&str; 7] =
    ["reserve-locked", "queued", "reserve-saved", "reserved", "load-begun", "loaded", "prepared"];
const RELEASE: [&str; 4] = ["release-begun", "cleaned-up", "files-removed", "freed"];
const WRAPPER: [&str; 2] = ["spec-written", "runtime-ended"];
const PRESTART: [&str; 3] = ["prestart-leased", "access-allowed", "prestart-applied"];
const PRECREATE: [&str; 2] = ["precreate-leased", "precreate-bound"];
const HAND_OVER: [&str; 1] = ["prestart-adopted"];

const CRASH_AT: &str = "DEVLEASE_CRASH_AT";

/// At each point, has `crash` kill a program that deals with `vadd` on the only card. The card held
/// `gzip` before, and the next holder asks for that again.
fn at_each(points: &[&[&str]], crash: impl Fn(&Rig, &str)) {
    let rig = Rig::new(Runtime::default(), 1);
    let gzip = bundle(&rig, Way::Wrapper, "gzip");
    rig.host.wrapper().run(&gzip).ok();
    for point in points.concat() {
        println!("at {point}");
        let rival = (point == "queued").then(|| rig.host.wrapper().create(&gzip));
        crash(&rig, point);
        if let Some(rival) = rival {
            rival.start();
            rival.wait();
            rival.delete();
        }
        rig.host.wrapper().run(&gzip).ok();
        rig.check();
        // The check's own lease has named no IP, so the card's was forgotten.
        rig.host.devlease(&["run", "fpga,ip=gzip", "--", "true"]).ok();
    }
}

fn bundle(rig: &Rig, way: Way, ip: &str) -> Bundle {
    way.bundle(&rig.host, &format!("fpga,ip={ip},wait=2m"), &workload(ip))
}

#[track_caller]
fn assert_killed(command: &mut Command, point: &str) {
    let outcome = command.env(CRASH_AT, point).outcome();
    assert_eq!(outcome.status.signal(), Some(9), "{outcome:?}");
}

/// Has the bundle's first hook of `stage` killed at `point`, in a `run` on the bare runtime.
#[track_caller]
fn kill_hook(rig: &Rig, bundle: Bundle, stage: &str, point: &str) -> Outcome {
    let env = json!([format!("{CRASH_AT}={point}")]);
    let outcome = rig.host.runtime().run(&bundle.edit(|spec| spec["hooks"][stage][0]["env"] = env));
    assert_mentions(&outcome.stderr, &["signal: killed"]);
    outcome
}

#[test]
fn every_crash_point_has_a_case() {
    let grep = |arguments: &[&str]| {
        let mut grep = Command::new("grep");
        grep.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
        grep.args(["-rhoP", "--include=*.rs", "--exclude-dir=target"]).args(arguments).ok()
    };
    let points = grep(&["--exclude-dir=test-bundles", r#"(?<!fn )crash_point\("?\K[^")]*"#, "."]);
    let words = grep(&[r#""\K[a-z-]+(?=")"#, "test-bundles/tests"]);
    let (points, words) = (BTreeSet::from_iter(points.lines()), BTreeSet::from_iter(words.lines()));
    assert!(points.len() > ACQUIRE.len() && points.is_subset(&words), "{:?}", &points - &words);
}

#[test]
fn wrapper_may_be_killed_at_any_step_of_a_run() {
    at_each(&[&ACQUIRE, &WRAPPER, &RELEASE], |rig, point| {
        let (wrapper, id) = (rig.host.wrapper(), rig.host.id("killed"));
        assert_killed(&mut wrapper.launch("run", &bundle(rig, Way::Wrapper, "vadd"), &id), point);
        assert_mentions(&wrapper.command(&["delete", &id]).fails(), &["does not exist"]);
    });
}

#[test]
fn container_of_a_killed_create_keeps_its_card_and_can_be_started() {
    at_each(&[&["runtime-ended"]], |rig, point| {
        let (wrapper, id) = (rig.host.wrapper(), rig.host.id("orphan"));
        let script = format!("sleep 86400 | {}", workload("vadd"));
        let bundle = rig.host.bundle(&script).request("fpga,ip=vadd");
        assert_killed(&mut wrapper.launch("create", &bundle, &id), point);
        assert_mentions(&wrapper.refusal(&rig.host.idle_bundle().request("fpga")), &[&id]);
        wrapper.command(&["start", &id]).ok();
        wrapper.command(&["delete", "--force", &id]).ok();
    });
}

#[test]
fn wrapper_may_be_killed_at_any_step_of_a_delete() {
    at_each(&[&RELEASE], |rig, point| {
        let bundle = bundle(rig, Way::Wrapper, "vadd");
        let container = rig.host.wrapper().start(&bundle);
        container.wait();
        // With no poststop to come first, the release falls to the wrapper.
        let hook = rig.host.script("no-hook", "");
        let installed = test_bundles::program("devlease-hook");
        rig.host.command("mount").arg("--bind").arg(hook).arg(&installed).ok();
        assert_killed(&mut rig.host.wrapper().command(&["delete", container.id()]), point);
        rig.host.command("umount").arg(installed).ok();
        container.delete();
    });
}

#[test]
fn start_may_be_killed_at_any_step_of_reclaiming_from_a_dead_holder() {
    at_each(&[&RELEASE], |rig, point| {
        let bundle = bundle(rig, Way::Wrapper, "vadd");
        let dead = rig.host.wrapper().start(&bundle);
        dead.wait();
        assert_killed(&mut rig.host.wrapper().launch("run", &bundle, &rig.host.id("heir")), point);
        dead.delete();
    });
}

#[test]
fn prestart_may_be_killed_at_any_step() {
    at_each(&[&ACQUIRE, &PRESTART], |rig, point| {
        // As on crun, no poststop follows the failed create.
        let bundle = bundle(rig, Way::Prestart, "vadd").set("/hooks/poststop", json!([]));
        kill_hook(rig, bundle, "prestart", point).fails();
    });
}

#[test]
fn poststop_may_be_killed_at_any_step() {
    at_each(&[&RELEASE], |rig, point| {
        kill_hook(rig, bundle(rig, Way::Prestart, "vadd"), "poststop", point);
    });
}

#[test]
fn precreate_may_be_killed_at_any_step() {
    at_each(&[&ACQUIRE, &PRECREATE], |rig, point| {
        let spec = bundle(rig, Way::Wrapper, "vadd").spec().to_string();
        assert_killed(rig.host.hook("precreate").arg("--expire-after=0s").input(spec), point);
    });
}

#[test]
fn hook_that_hands_a_lease_over_may_be_killed() {
    at_each(&[&HAND_OVER], |rig, point| {
        let (bundle, mut precreate) =
            (bundle(rig, Way::Wrapper, "vadd"), rig.host.hook("precreate"));
        let printed = precreate.arg("--expire-after=1h").input(bundle.spec().to_string()).ok();
        let bundle = bundle.edit(|spec| *spec = serde_json::from_str::<Value>(&printed).unwrap());
        kill_hook(rig, bundle, "createRuntime", point).fails();
    });
}

#[test]
fn note_that_a_killed_create_left_empty_goes_with_the_delete() {
    let (host, id) = (crate::cameras(1), "torn");
    host.write(format!("root.devlease/{id}"), "");
    host.wrapper().command(&["delete", "--force", id]).ok();
    crate::assert_all_free(&host, 1);
}

/// crun's `run` starts the workload first, and then writes the file by which it knows the container.
#[test]
fn workload_that_a_killed_crun_has_no_record_of_keeps_its_device() {
    let cruns = Runtime::all().into_iter().filter(|runtime| runtime.name == "crun");
    side_by_side(
        cruns.flat_map(|crun| [(crun, true), (crun, false)]),
        |(runtime, with_wrapper)| {
            let host = Host::on(runtime);
            host.configure(&host.static_pool("cam", 1));
            let id = host.id("unrecorded");
            // A FIFO in the place of that file's draft holds crun up at just that step.
            let draft = host.path(format!("root/{id}/status.tmp"));
            let stall = host.hook_script("stall", &format!("mkfifo {}", draft.display()));
            let stall = json!({"path": stall});
            let script = "echo running; until [ -e /end ]; do sleep 0.05; done";
            let bundle = host.bundle(script).request("cam").push("/hooks/createRuntime", stall);
            let mut run = host.wrapper().launch("run", &bundle, &id).job();
            run.wait_for("running");
            if with_wrapper {
                run.signal(Signal::KILL);
            } else {
                let crun = fs::read_to_string(format!("/proc/{0}/task/{0}/children", run.pid()));
                let crun = Pid::from_raw(crun.unwrap().trim().parse().unwrap()).unwrap();
                kill_process(crun, Signal::KILL).unwrap();
            }
            run.wait();

            assert_mentions(&host.wrapper().refusal(&crate::asking(&host, "cam")), &[&id]);
            host.wrapper().command(&["delete", "--force", &id]).ok();
            assert_mentions(&host.wrapper().refusal(&crate::asking(&host, "cam")), &[&id]);
            host.write(bundle.rootfs().join("end"), "");
            host.wrapper().run(&crate::asking(&host, "cam,wait=2m")).ok();
        },
    );
}
