//! MIG instances that are made for a lease, and destroyed afterwards.

use std::fs;

use rustix::process::Signal;
use serde_json::json;
use test_bundles::{Outcome, Run, Runtime, Way, assert_mentions, wait_until};

use crate::machine::Machine;
use crate::nvidia_machine::uuid;

const POOL: &str = "[pools.gpu]\nvendor = 'nvidia'\nmig_on_demand = true";

/// Kills the devlease that runs the stand-in, which is the parent of its supervisor, only once.
const KILL: &str = r#"rm "$here/$1$verb"; kill -KILL "$(cut -d' ' -f4 /proc/$PPID/stat)""#;

/// A machine whose one card is in MIG mode, and has no instances.
fn machine_on(runtime: Runtime) -> Machine {
    let machine = Machine::on(runtime).with_cards(&[0]);
    machine.divide_first_card(&[]);
    machine.write("/smi/report", "GPU 00000000:1A:00.0\n");
    machine.install("/smi/mig/run", include_str!("nvidia-smi-mig.sh"));
    let minors =
        |gi| format!("gpu0/gi{gi}/access {}\ngpu0/gi{gi}/ci0/access {}\n", 3 + 9 * gi, 4 + 9 * gi);
    machine.write("/proc/driver/nvidia-caps/mig-minors", String::from_iter((0..15).map(minors)));
    machine.write("/proc/devices", "Character devices:\n 61 nvidia-caps\n");
    machine.configure(POOL);
    machine
}

fn machine() -> Machine {
    machine_on(Runtime::default())
}

impl Machine {
    fn mig(&self, args: &[&str]) -> Outcome {
        self.host.command(self.path("/usr/bin/nvidia-smi")).arg("mig").args(args).outcome()
    }

    /// Makes an instance by hand, as `PROFILE_ID:START`, which gets the id `gi`.
    fn operator_makes(&self, what: &str, gi: &str) {
        self.mig(&["-cgi", what]).ok();
        self.mig(&["-gi", gi, "-cci"]).ok();
    }

    /// The card's GPU instances, as `3g.40gb 4:4`.
    fn instances(&self) -> Vec<String> {
        let table = self.mig(&["-lgi"]).stdout;
        let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        rows.filter(|row| row.get(2) == Some(&"MIG"))
            .map(|it| format!("{} {}", it[3], it[6]))
            .collect()
    }

    fn run_killed_at(&self, point: &str, request: &str) -> Outcome {
        let (bundle, id) = (self.host.bundle("true").request(request), self.host.id("killed"));
        self.host.wrapper().launch("run", &bundle, &id).env("DEVLEASE_CRASH_AT", point).outcome()
    }

    /// Has other requests come and go, far from the first half of the card, until no lease is left.
    fn reclaim(&self) {
        wait_until("the killed lease is gone", || {
            self.host.devlease(&["run", "gpu,id=0:1g.10gb@6", "--", "true"]).ok();
            let boots = fs::read_dir(self.host.path("state")).unwrap().flatten();
            let ledger =
                boots.filter_map(|it| fs::read_to_string(it.path().join("ledger.json")).ok());
            String::from_iter(ledger).contains(r#""leases":[]"#)
        });
    }
}

#[test]
fn an_instance_is_made_for_a_container_and_destroyed_afterwards() {
    let machine = machine();
    for way in Way::BOTH {
        let script =
            "echo $DEVLEASE_DEVICES /dev/nvidia? /dev/nvidia-caps/*; probe /dev/nvidia-caps/*";
        let nodes = "/dev/nvidia0 /dev/nvidia-caps/nvidia-cap21 /dev/nvidia-caps/nvidia-cap22";
        let expected = format!("gpu:{}/3g.40gb@4 {nodes}\nallowed\nallowed", uuid(0));
        assert_eq!(machine.run(way, "gpu,mig=3g.40gb", script), expected);
        assert_eq!(machine.instances(), [""; 0]);
    }
    let name = machine.variable_on_host("gpu,id=0,mig=1g.10gb", "CUDA_VISIBLE_DEVICES");
    assert_eq!(name, "MIG-00000013-0000-0000-0000-000000000000");
}

#[test]
fn requests_that_come_together_divide_a_card_and_a_large_one_waits_for_them() {
    let machine = machine();
    let run = |profile: &str, script| {
        machine
            .host
            .devlease(&["run", &format!("gpu,mig={profile},wait=9m"), "--", "sh", "-c", script])
            .job()
    };
    let mut small = ["2g.20gb", "1g.10gb+me"].map(|it| run(it, "echo ready; exec sleep 600"));
    small.iter_mut().for_each(|job| job.wait_for("ready"));
    assert_eq!(machine.instances(), ["1g.10gb+me 6:1", "2g.20gb 4:2"]);
    assert_eq!(machine.column("state"), json!(["leased", "leased", "free"]));
    let room = json!(["1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb"]);
    assert_eq!(machine.column("room"), json!([null, null, room]));
    let status = machine.host.devlease(&["status"]).ok();
    assert_mentions(&status, &["gpu:0:2g.20gb@4", "on demand: 1g.10gb, 1g.20gb"]);
    let explanation = machine.host.devlease(&["explain", "gpu,mig=3g.40gb"]).ok();
    assert_mentions(&explanation, &["slices are held by", "Would be granted: gpu:0:3g.40gb@0"]);
    assert!(!explanation.contains("7g.80gb"), "{explanation}");

    let mut large = run("7g.80gb", "echo $DEVLEASE_DEVICES");
    wait_until("it waits", || machine.host.status()["waiting"][0].is_object());
    assert_mentions(&machine.refusal("gpu,mig=1g.10gb"), &["kept for"]);
    small.iter_mut().for_each(|job| job.signal(Signal::TERM));
    assert_mentions(&large.wait().ok(), &["7g.80gb@0"]);
    assert_eq!(machine.instances(), [""; 0]);
}

#[test]
fn a_refusal_says_what_can_be_made_and_where_the_pool_must_allow_it() {
    let machine = machine();
    for request in ["gpu", "gpu,mig=5g.50gb"] {
        assert_mentions(&machine.refusal(request), &["mig=", "3g.40gb, 4g.40gb, 7g.80gb"]);
    }
    assert_mentions(&machine.refusal("gpu,id=0"), &["is divided", "mig="]);
    assert_mentions(&machine.refusal("gpu=2,mig=1g.10gb+me"), &["don't all fit"]);
    machine.host.devlease(&["cordon", "gpu:0", "--reason", "fan failure"]).ok();
    assert_mentions(&machine.refusal("gpu,mig=1g.10gb"), &["fan failure"]);
    assert_eq!(machine.column("state"), json!(["cordoned"]));
    machine.host.devlease(&["uncordon", "gpu:0"]).ok();
    machine.configure("");
    assert_mentions(&machine.refusal("gpu,mig=1g.10gb"), &["mig_on_demand"]);
    assert!(!fs::read_to_string(machine.path("/smi/calls")).unwrap().contains("-cgi"));
}

#[test]
fn the_operators_instance_serves_first_and_is_never_destroyed() {
    let machine = machine();
    machine.operator_makes("9:4", "2");
    let devices = machine.variable_on_host("gpu=2,mig=3g.40gb", "DEVLEASE_DEVICES");
    assert_mentions(&devices, &["gpu:MIG-00000002", "3g.40gb@0"]);
    assert_mentions(&machine.refusal("gpu,mig=7g.80gb"), &["Waiting can't help"]);
    machine.host.devlease(&["cleanup"]).ok();
    assert_eq!(machine.instances(), ["3g.40gb 4:4"]);
}

#[test]
fn an_operators_instance_that_takes_the_place_of_ours_is_left_alone() {
    let machine = machine();
    let replace = |is_there| {
        for verb in ["-dci", "-dgi"].into_iter().filter(|_| is_there) {
            machine.mig(&["-gi", "1", verb]).ok();
        }
    };
    // Before ours is made, while it is held, and once it has been destroyed. All have the same UUID.
    for (point, is_there) in [("reserved", false), ("prepared", true), ("cleaned-up", false)] {
        machine.run_killed_at(point, "gpu,mig=4g.40gb");
        replace(is_there);
        machine.operator_makes("5:0", "1");
        machine.reclaim();
        assert_eq!(machine.instances(), ["4g.40gb 0:4"], "{point}");
        replace(true);
    }
    // At the last moment, and with no compute instance yet.
    machine.write("/smi/mig/before-cgi", r#"rm "$here/before-cgi"; "$0" mig -cgi 5:0 >/dev/null"#);
    assert_mentions(
        &machine.refusal("gpu,mig=4g.40gb"),
        &["cannot make", "Insufficient Resources"],
    );
    assert_eq!(machine.instances(), ["4g.40gb 0:4"]);
}

#[test]
fn a_kill_at_any_step_leaks_no_instance() {
    let machine = machine();
    for point in ["reserve-saved", "made", "prepared", "release-begun", "files-removed"] {
        assert!(!machine.run_killed_at(point, "gpu,mig=4g.40gb").status.success(), "{point}");
        machine.reclaim();
        assert_eq!(machine.instances(), [""; 0], "{point}");
    }
}

#[test]
fn a_kill_while_nvidia_smi_runs_leaks_no_instance_whether_or_not_that_dies_too() {
    let (machine, both) = (machine(), format!("{KILL} $$"));
    let mut kills = vec![("before-cgi", KILL), ("before-cgi", &both), ("before-cci", KILL)];
    kills.extend(["after-cgi", "after-cci", "after-dci", "after-dgi"].map(|it| (it, &*both)));
    for (moment, script) in kills {
        let hook = machine.write(&format!("/smi/mig/{moment}"), script);
        machine.run_killed_at("", "gpu,mig=4g.40gb");
        assert!(!hook.exists(), "{moment} was never reached");
        machine.reclaim();
        assert_eq!(machine.instances(), [""; 0], "{moment}");
    }
}

#[test]
fn an_instance_that_takes_no_mark_is_not_granted_and_does_not_stay() {
    let machine = machine();
    machine.write("/smi/mig/after-cgi", r#"rm -r "$caps/gi$gi"; ln -s nowhere "$caps/gi$gi""#);
    assert_mentions(&machine.refusal("gpu,mig=4g.40gb"), &["cannot mark"]);
    assert_eq!(machine.instances(), [""; 0]);

    fs::remove_file(machine.path("/smi/mig/after-cgi")).unwrap();
    machine.mig(&["-cgi", "5:0"]).ok();
    machine.host.devlease(&["cleanup"]).ok();
    assert_eq!(machine.instances(), ["4g.40gb 0:4"]);
}

#[test]
fn an_instance_that_stays_in_use_takes_only_its_own_slices_out_of_service() {
    let machine = machine();
    let in_use = machine.write("/smi/mig/in-use", "");
    machine.variable_on_host("gpu,mig=3g.40gb", "DEVLEASE_DEVICES");
    assert_eq!(machine.column("state"), json!(["quarantined", "free"]));
    assert_mentions(&machine.refusal("gpu,mig=7g.80gb"), &["In use by another client"]);
    fs::remove_file(in_use).unwrap();
    machine.host.devlease(&["uncordon", "gpu:0:3g.40gb@4"]).ok();
    assert_mentions(&machine.variable_on_host("gpu,mig=7g.80gb", "DEVLEASE_DEVICES"), &["7g.80gb"]);
    assert_eq!(machine.instances(), [""; 0]);
}

#[test]
fn an_instance_is_destroyed_after_its_pool_has_stopped_making_any() {
    let machine = machine();
    let holder =
        machine.host.wrapper().start(&machine.host.idle_bundle().request("gpu,mig=2g.20gb"));
    machine.configure("");
    assert_eq!(machine.column("state"), json!(["leased"]));
    holder.delete();
    assert_eq!(machine.instances(), [""; 0]);
}

#[test]
fn the_fence_opens_an_ordinary_users_instance_to_them_alone() {
    let machine = machine_on(Runtime::fenced());
    let host = &machine.host;
    let (ann, bob, _broker) = (host.person("ann"), host.person("bob"), host.serve());
    let probe = format!("probe {}", machine.path("/dev/nvidia-caps/nvidia-cap22").display());
    let mut holder = ann.holder("train", "gpu,mig=3g.40gb");
    assert_eq!(ann.run(&["--join", "train"], &probe).ok(), "allowed");
    assert_eq!(bob.shell(&probe).ok(), "denied");
    assert_eq!(
        bob.run(&["gpu,mig=4g.40gb"], &format!("{probe} $DEVLEASE_NODES")).ok(),
        "denied\nallowed"
    );
    holder.signal(Signal::TERM);
    // Her own devlease dies, and so can't release it.
    ann.run(&["gpu,mig=1g.10gb"], "kill -KILL $PPID").outcome();
    wait_until("both are destroyed", || machine.instances().is_empty());
}
