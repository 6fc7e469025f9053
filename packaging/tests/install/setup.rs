//! `devlease setup`, from the installed package.

use std::fs;
use std::path::Path;

use serde_json::json;
use test_bundles::{
    Containerd, Docker, Generation, IDLE, Podman, Run, assert_mentions, wait_until,
};

use crate::machine::{Kind, Machine};

const PASSED: &str = "opened it and gave it back";

/// A machine on which the only engines are these `programs`.
pub(crate) fn machine_with(generation: Generation, programs: &[&str]) -> Machine {
    let machine = Machine::without_engines(Kind::Deb);
    machine.install();
    for program in programs {
        // conda-forge's Podman looks for the system's config under its own prefix, not in /etc.
        let real = generation.tool(program);
        let script = format!("XDG_CONFIG_HOME=/etc exec {} \"$@\"", real.display());
        machine.sh("cp \"$0\" /usr/local/bin").arg(machine.script(program, &script)).ok();
        fs::remove_file(machine.path("bin").join(program)).unwrap();
    }
    machine
}

/// Makes an engine's private `file` the one at its `usual` path.
fn link(machine: &Machine, file: &Path, usual: &str) {
    machine.sh("mkdir -p \"${1%/*}\" && ln -s \"$0\" \"$1\"").arg(file).arg(usual).ok();
}

/// All that a test could leave behind, outside the engines.
fn traces(machine: &Machine) -> String {
    let list = "find -H /etc/devlease state /run /sys/fs/cgroup -maxdepth 3 -name 'devlease?setup*' \
                -o -name conf.d 2>/dev/null; losetup --list | grep \"$PWD/.*setup\"; \
                grep -sl devlease-setup state/boot-*/fence.json; true";
    machine.sh(list).ok()
}

fn lead_to_working_engines(generation: Generation) {
    let programs = ["containerd", "ctr", "docker", "dockerd", "podman"];
    let machine = machine_with(generation, &programs);
    machine.configure(&(machine.static_pool("cam", 1) + &machine.simulated_pool("fpga", 1)));
    machine.sh("devlease hold fpga,ip=vadd,for=1h && devlease hold cam,for=1h --name busy").ok();
    let (mut docker, mut containerd) =
        (Docker::new(&machine, generation), Containerd::new(&machine, generation));
    link(&machine, &docker.config(), "/etc/docker/daemon.json");
    link(&machine, &containerd.config(), "/etc/containerd/config.toml");
    docker.start();
    containerd.start();
    let podman = Podman::new(&machine, generation);
    let bystander = docker.run(&["--detach"], IDLE).ok();
    let contents = |containerd: &Containerd| {
        let lists = [["ps", "--all", "--quiet"], ["images", "--all", "--quiet"]];
        let lists = lists.map(|list| docker.command(&list).ok() + &podman.command(&list).ok());
        let namespaces = containerd.ctr(&["namespaces", "list"]).ok();
        (lists, namespaces, machine.holders(), machine.device("fpga", "sim0")["ip"].take())
    };
    let before = contents(&containerd);

    let report = machine.sh("devlease setup --yes").ok();
    assert_mentions(
        &report,
        &["cam:cam0", "+  \"default-runtime\": \"devlease\"", "serves Docker"],
    );
    assert_eq!(report.matches(PASSED).count(), 2, "{report}");

    let unfinished = machine.sh("devlease setup --yes containerd").outcome();
    assert_eq!(unfinished.status.code(), Some(1));
    assert_mentions(&unfinished.stdout, &["systemctl restart containerd", "Not ready yet"]);
    containerd.start();
    let report = machine.sh("devlease setup --yes").ok();
    assert_mentions(&report, &["No file needs a change", "ctr's", "Ready"]);
    assert_eq!(report.matches(PASSED).count(), 3, "{report}");

    assert_eq!((contents(&containerd), traces(&machine)), (before, String::new()));
    assert_eq!(docker.exec(&bystander, "echo still here").ok(), "still here");
    machine.sh("devlease release busy").ok();
    let id = docker.run(&["--detach", "--env=DEVLEASE_REQUEST=cam"], IDLE).ok();
    machine.install();
    assert_eq!(docker.exec(&id, "echo $DEVLEASE_DEVICES").ok(), "cam:cam0");
    docker.command(&["rm", "--force", &id]).ok();

    machine.remove().ok();
    docker.start();
    assert_eq!(docker.run(&["--rm"], "echo without devlease").ok(), "without devlease");
}

#[test]
fn one_command_leads_to_working_engines_on_a_host_whose_devices_are_busy() {
    lead_to_working_engines(Generation::Old);
}

#[test]
#[ignore = "it starts three more engines: run make test-package DIST=dist"]
fn the_same_holds_for_newer_engines() {
    if Generation::New.is_installed() {
        lead_to_working_engines(Generation::New);
    }
}

#[test]
fn nothing_changes_without_a_yes() {
    let machine = machine_with(Generation::Old, &["dockerd"]);
    let file = machine.inside("/etc/docker/daemon.json");
    let on_terminal = |meanwhile: &str, answer: &str| {
        let script = format!(
            ": >screen; (until grep -q y/N screen; do sleep 0.1; done; {meanwhile}; echo {answer}) |
            script --quiet --return --command 'devlease setup' /dev/null >screen; cat screen"
        );
        machine.sh(&script).ok()
    };

    assert_mentions(&machine.sh("devlease setup --dry-run").ok(), &["+++ /etc/docker/daemon.json"]);
    assert_mentions(&machine.sh("devlease setup").fails(), &["nothing was changed", "--yes"]);
    let as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups devlease setup --yes";
    assert_mentions(&machine.sh(as_nobody).fails(), &["as root"]);
    assert_mentions(&machine.sh("devlease setup --yes runc").fails(), &["needs no set-up"]);
    assert_mentions(&on_terminal(":", ""), &["nothing was changed"]);
    machine.configure("runtime = \"no-such-runtime\"");
    assert_mentions(&machine.sh("devlease setup --yes").fails(), &["nothing was changed"]);
    assert!(!file.exists());

    machine.configure("");
    let edit = "mkdir /etc/docker; echo '{\"debug\": true}' >/etc/docker/daemon.json";
    assert_mentions(&on_terminal(edit, "y"), &["edited meanwhile"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "{\"debug\": true}\n");
    assert_mentions(&on_terminal(":", "Yes"), &["Wrote /etc/docker", "systemctl start docker"]);
}

#[test]
fn an_operators_choices_stay_and_one_engines_fault_stops_no_other() {
    let machine = machine_with(Generation::Old, &["dockerd", "podman"]);
    let podman = Podman::new(&machine, Generation::Old);
    machine.sh("devlease configure podman --hook").ok();
    podman.command(&["rmi", "--all"]).ok();
    let file = machine.inside("/etc/docker/daemon.json");

    machine.write(&file, "{");
    let report = machine.sh("devlease setup --yes").outcome();
    assert_eq!(report.status.code(), Some(1));
    assert_mentions(&report.stdout, &["FAIL  docker", "has devlease as hooks", PASSED]);

    let sandboxed = json!({"default-runtime": "runsc", "runtimes": {"runsc": {"path": "runsc"}}});
    machine.write(&file, sandboxed.to_string());
    let report = machine.sh("devlease setup --yes docker").outcome();
    assert_mentions(&report.stdout, &["default stays \"runsc\"", "docker --as-default"]);
    let settings: serde_json::Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    assert_eq!(settings["default-runtime"], "runsc");
    assert_eq!(settings["runtimes"]["devlease"]["path"], "/usr/bin/devlease-runtime");
}

#[test]
fn a_dockerd_that_would_not_start_again_with_the_change_is_left_alone() {
    let machine = machine_with(Generation::Old, &["dockerd"]);
    let settings = json!({"bridge": "none", "iptables": false, "data-root": "/run/data"});
    let file = machine.write(machine.inside("/etc/docker/daemon.json"), settings.to_string());
    let _daemon = machine.shell("exec dockerd --add-runtime=other=runc").job();
    wait_until("dockerd runs", || machine.inside("/run/docker.pid").exists());

    let report = machine.sh("devlease setup --yes").outcome();

    assert_eq!(report.status.code(), Some(1));
    assert_mentions(&report.stdout, &["FAIL  docker", "--add-runtime", "Move that"]);
    assert_eq!(fs::read_to_string(file).unwrap(), settings.to_string());
}

#[test]
fn a_host_without_devices_or_engines_is_tested_and_an_interruption_leaves_nothing() {
    let machine = machine_with(Generation::Old, &[]);
    for signal in ["INT", "KILL"] {
        let body = format!("case $* in *' run '*) kill -{signal} $(cat \"${{0%/*}}/pid\"); esac");
        let runtime = machine.script("interrupting", &format!("{body}\nexec runc \"$@\""));
        machine.configure(&format!("runtime = {runtime:?}"));
        let outcome = machine.sh("echo $$ >bin/pid; exec devlease setup --yes").outcome();
        assert_eq!(outcome.status.code(), None, "{outcome:?}");
        assert_eq!(traces(&machine).is_empty(), signal == "INT", "{}", traces(&machine));
    }
    machine.configure("fence = \"all\"");

    let report = machine.sh("devlease setup --yes").ok();

    assert_mentions(&report, &["none is installed", PASSED, "waiting for a device"]);
    // Nothing says that this empty folder was made by the run that was killed.
    machine.sh("rmdir /etc/devlease/conf.d").ok();
    assert_eq!(traces(&machine), "");

    let own = machine.write("etc/conf.d/devlease-setup-test.toml", "# mine");
    assert_mentions(&machine.sh("devlease setup --yes").fails(), &["Rename it"]);
    assert_eq!(fs::read_to_string(own).unwrap(), "# mine");
    machine.sh("rm -r etc/conf.d").ok();

    machine.sh("cp \"$(command -v runc)\" /usr/bin/devlease-runtime").ok();
    let report = machine.sh("devlease setup --yes").outcome();
    assert_eq!((report.status.code(), traces(&machine)), (Some(1), String::new()));
    assert_mentions(&report.stdout, &["FAIL  runtime", "got no lease", "Fix:"]);
}
