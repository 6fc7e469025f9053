//! An upgrade from the last release's own .deb, while its programs hold devices and wait for them.

use std::process::Command;

use serde_json::{Value, json};
use test_bundles::{
    Container, Host, IDLE, Job, Run, Runner, Runtime, assert_mentions, last_release, wait_until,
};

use crate::machine::{Kind, Machine};

const RUNTIME: &str = "/usr/bin/devlease-runtime";

/// What the installed `devlease` lists under `key`.
fn listed(machine: &Machine, command: &str, key: &str) -> Vec<Value> {
    let printed = machine.sh(&format!("devlease {command} --json")).ok();
    serde_json::from_str::<Value>(&printed).unwrap()[key].as_array().unwrap().clone()
}

fn queue(machine: &Machine) -> Vec<Value> {
    listed(machine, "status", "waiting").iter().map(|it| it["owner"].clone()).collect()
}

/// All that the upgrade must keep.
fn records(machine: &Machine) -> Value {
    let status = |key| listed(machine, "status", key);
    let marks: Vec<_> = status("devices").iter().map(|it| it["mark"].clone()).collect();
    json!([status("leases"), status("waiting"), marks, listed(machine, "history", "events")])
}

/// A later release may add fields, and nothing else.
#[track_caller]
fn assert_kept(before: &Value, after: &Value) {
    match (before, after) {
        (Value::Object(fields), _) => fields.iter().for_each(|(k, it)| assert_kept(it, &after[k])),
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new));
        }
        _ => assert_eq!(before, after),
    }
}

fn by_hooks<'m>(machine: &'m Machine, request: &str) -> Container<'m> {
    let hook =
        |stage| json!([{"path": "/usr/bin/devlease-hook", "args": ["devlease-hook", stage]}]);
    let hooks = json!({"prestart": hook("prestart"), "poststop": hook("poststop")});
    machine.runtime().start(&machine.idle_bundle().request(request).set("/hooks", hooks))
}

/// Starts `waiter`, and returns when it is in the queue.
fn queued(machine: &Machine, waiter: &mut Command) -> Job {
    let (before, job) = (queue(machine).len(), waiter.job());
    wait_until("it queues", || queue(machine).len() > before);
    job
}

#[test]
fn holders_and_waiters_of_the_last_releases_package_lose_nothing() {
    let Some(earlier) = last_release() else { return };
    let machine = Machine::on(Host::on(Runtime::fenced()), Kind::Deb);
    machine
        .sh("dpkg --install \"$0\"")
        .arg(Kind::Deb.file_in(&earlier.with_file_name("packages")))
        .ok();
    let is_old = || !machine.sh("devlease --help").ok().contains("unbook");
    // Each waiter loads its card, and so needs the store again after it has left the queue.
    let cards = machine.simulated_pool("fpga", 3).replace("0s", "300ms") + "reprogram = true";
    let cameras = machine.static_pool("cam", 2);
    machine.configure(&format!("state_dir = \"/var/lib/devlease\"\n{cameras}{cards}"));
    let wrapper = Runner::new(&machine, RUNTIME.into());

    machine.sh("devlease run cam -- true && devlease cordon fpga:sim2 --reason cracked").ok();
    let [mut holder, stays] =
        [(); 2].map(|()| wrapper.start(&machine.idle_bundle().request("fpga,ip=vadd")));
    let hooked = by_hooks(&machine, "cam,id=cam0");
    let run = |request: &str, script: &str| {
        machine
            .sh(&format!("exec devlease run {request} -- sh -c 'echo $DEVLEASE_DEVICES; {script}'"))
    };
    let mut command = run("cam,id=cam1", "until [ -e done ]; do sleep 0.1; done").job();
    command.wait_for("cam:cam1");
    let mut next_command = queued(&machine, &mut run("cam=2,wait=1h", "true"));
    let ids = ["old", "old", "new"].map(|name| machine.id(name));
    let join = |id: &str| {
        let bundle = machine.bundle(IDLE).request("fpga,ip=gzip,wait=1h");
        queued(&machine, &mut wrapper.launch("create", &bundle, id))
    };
    let [first, second] = [join(&ids[0]), join(&ids[1])];
    let before = records(&machine);
    assert!(is_old());

    machine.install();

    assert!(!is_old());
    assert_kept(&before, &records(&machine));
    // The package has this run where there is systemd.
    machine.sh("devlease refresh").ok();
    let third = join(&ids[2]);
    let refusal = wrapper.refusal(&machine.idle_bundle().request("fpga"));
    assert_mentions(&refusal, &[holder.id(), stays.id(), "cracked"]);
    assert_eq!(hooked.exec(&format!("probe {}", machine.node("cam0"))).ok(), "allowed");

    for (place, create) in [first, second, third].into_iter().enumerate() {
        holder.delete();
        holder = wrapper.adopt(&ids[place], create);
        holder.start();
        assert_eq!(holder.exec("head -c 9 $DEVLEASE_NODES").ok(), "gzip-bits");
        assert_eq!(machine.held_by(holder.id()), ["fpga:sim0"]);
        assert_eq!(queue(&machine)[1..], ids[place + 1..]);
    }
    hooked.delete();
    assert!(next_command.is_running());
    machine.write("done", "");
    command.wait().ok();
    assert_eq!(next_command.wait().ok(), "cam:cam0,cam:cam1");
    holder.delete();

    // Every lease but one has ended, and the history has both ends of each.
    let events = listed(&machine, "history", "events");
    let count = |key: &str, value: &str| events.iter().filter(|it| it[key] == value).count();
    assert_eq!([count("event", "granted"), count("event", "released")], [9, 8], "{events:#?}");
    assert_eq!(machine.device("fpga", "sim2")["mark"]["reason"], "cracked");
    assert_eq!(stays.exec("head -c 9 $DEVLEASE_NODES").ok(), "vadd-bits");
    // With the last old program gone, the fence holds, and the old lease has a copy outside the store.
    let _camera = wrapper.start(&machine.idle_bundle().request("cam,id=cam0"));
    assert_eq!(
        machine.person("ann").shell(&format!("probe {}", machine.node("cam0"))).ok(),
        "denied"
    );
    machine.sh("rm -r /var/lib/devlease/boot-*").ok();
    assert_eq!(machine.held_by(stays.id()), ["fpga:sim1"]);
}
