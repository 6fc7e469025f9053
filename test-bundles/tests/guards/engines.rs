//! The guards on what real engines send.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use test_bundles::{
    Containerd, Docker, Generation, Host, IDLE, IMAGE, Podman, Run, announce_skip, assert_mentions,
    program,
};

use crate::gpus::{CARDS, COUNT, hook_log, machine, nvidia_hook};
use crate::machine::Machine;
use crate::{DEVICES, cameras, words};

#[test]
fn old_dockers_flags_are_guarded() {
    let machine = machine("");
    nvidia_hook(&machine);
    let docker = Docker::with_wrapper(&machine.host, Generation::Old);
    gpus_flag(&machine, &docker);
    let run = |flag: &str, script: &str| docker.run(&["--rm", "--runtime=devlease", flag], script);
    device_flag(&machine.host, run);
    // This release asks for every capability, and so can't start it on a machine that lacks one.
    run("--privileged", "true").outcome();
    assert_eq!(machine.host.syslog("privileged").len(), 1);
}

#[test]
fn new_dockers_flags_its_cdi_names_and_composes_reservations_are_guarded() {
    if !Generation::New.is_installed() {
        return;
    }
    let machine = Machine::new().with_cards(&[2, 0, 1]);
    nvidia_hook(&machine);
    write_toolkit_spec(&machine, "../outside-path/nvidia-cdi-hook");
    let docker = Docker::with_wrapper(&machine.host, Generation::New);
    gpus_flag(&machine, &docker);

    // Card 0 is held from here on.
    let by_name = ["--rm", "--runtime=devlease", "--device=nvidia.com/gpu=0"];
    assert_eq!(docker.run(&by_name, CARDS).ok(), "nvidia0");
    machine.configure("");
    assert_eq!(compose(&machine.host, &docker), "nvidia0 nvidia1");
    assert_mentions(&docker.run(&by_name, CARDS).fails(), &["held by"]);
    let run = |flag: &str, script: &str| docker.run(&["--rm", "--runtime=devlease", flag], script);
    device_flag(&machine.host, run);
    privileged_flag(&machine.host, run);
}

#[test]
fn ctrs_gpus_flag_names_a_card_and_asks_for_the_whole_driver() {
    let machine = machine("");
    let host = &machine.host;
    // ctr only looks for it. Were its hook left in, the start would fail.
    host.script("nvidia-container-cli", "exit 1");
    let mut containerd = Containerd::new(host, Generation::Old);
    containerd.start();
    let wrapper = format!("--runc-binary={}", program("devlease-runtime").display());
    let options = ["--rm", &wrapper, "--env=NVIDIA_DRIVER_CAPABILITIES=utility"];
    let script = format!("{CARDS} $NVIDIA_DRIVER_CAPABILITIES");
    let run = |gpus| containerd.run(&[&options[..], &[gpus]].concat(), &host.id("job"), &script);
    assert_eq!(run("--gpus=1").ok(), "nvidia0 all");
    let _holder = host.wrapper().create(&host.idle_bundle().request("gpu,id=1"));
    assert_mentions(&run("--gpus=1").fails(), &["held by"]);
}

/// From 29.2 on, Docker looks for the toolkit's CDI hook as it starts, and then prefers CDI.
#[test]
fn newest_docker_counts_by_cdi() {
    let machine = Machine::new().with_cards(&[2, 0, 1]);
    write_toolkit_spec(&machine, "nvidia-cdi-hook");
    let Some(docker) = docker_since(&machine.host, [29, 2]) else { return };
    let run =
        |options: &[&str], script| docker.run(&[&["--runtime=devlease"], options].concat(), script);
    assert_eq!(run(&["--rm", "--gpus=all"], CARDS).ok(), "nvidia0 nvidia1 nvidia2");
    run(&["--detach", "--gpus=1"], IDLE).ok();
    assert_eq!(run(&["--rm", "--gpus=2"], CARDS).ok(), "nvidia0 nvidia1");
    let for_any_maker = "--env=AMD_VISIBLE_DEVICES=all";
    assert_eq!(run(&["--rm", "--gpus=device=2", for_any_maker], CARDS).ok(), "nvidia1");
    assert_eq!(run(&["--rm", "--gpus=all", "--env=DEVLEASE_REQUEST=gpu"], CARDS).ok(), "nvidia0");
    assert_mentions(&run(&["--rm", "--gpus=device=0"], CARDS).fails(), &["held by"]);
}

/// A started Docker of this version or a later one, or else `None`, aloud.
pub(crate) fn docker_since(host: &Host, wanted: [u32; 2]) -> Option<Docker<'_>> {
    let dockerd = Generation::New.is_installed().then(|| Generation::New.tool("dockerd"))?;
    let text = Command::new(dockerd).arg("--version").ok();
    let version: Vec<u32> = text.split([' ', '.']).filter_map(|it| it.parse().ok()).collect();
    if version[..2] < wanted[..] {
        announce_skip(&format!("{text} doesn't send --gpus by CDI: set DEVLEASE_ENGINES"));
        return None;
    }
    Some(Docker::with_wrapper(host, Generation::New))
}

#[test]
fn podmans_flags_are_guarded() {
    for generation in Generation::all() {
        let host = cameras("", 0);
        let podman = Podman::new(&host, generation);
        let wrapper = format!("--runtime={}", program("devlease-runtime").display());
        let run = |flag: &str, script: &str| podman.run(&["--rm", &wrapper, flag], script);
        device_flag(&host, run);
        privileged_flag(&host, run);
    }
}

/// Leaves `--gpus` read as a count, and a container on card 0.
fn gpus_flag(machine: &Machine, docker: &Docker<'_>) {
    let run =
        |mode, gpus, script| docker.run(&[mode, "--runtime=devlease", "--gpus", gpus], script);
    machine.configure(r#"named_devices = "allow""#);
    run("--rm", "2", "true").ok();
    assert_eq!(hook_log(machine), ["0,1"]);

    machine.configure("");
    run("--detach", "1", IDLE).ok();
    assert_eq!(run("--rm", "1", CARDS).ok(), "nvidia0");
    assert_mentions(&run("--rm", "device=0", CARDS).fails(), &["the container names", "held by"]);
    machine.configure(r#"gpus_flag = "exact""#);
    assert_mentions(&run("--rm", "1", CARDS).fails(), &["the container names", "held by"]);
    machine.configure(COUNT);
    assert_eq!(run("--rm", "1", CARDS).ok(), "nvidia0");
    assert_eq!(run("--rm", "device=2", CARDS).ok(), "nvidia1");
    assert_eq!(hook_log(machine).len(), 1);
}

/// Leaves a pool of cameras, which are hidden from privileged containers.
fn device_flag(host: &Host, run: impl Fn(&str, &str) -> Command) {
    host.configure(&format!("privileged = \"hide\"\n{}", host.static_pool("cam", 2)));
    let flag = format!("--device={}:/dev/mine", host.node("cam1"));
    assert_eq!(run(&flag, DEVICES).ok(), "cam:cam1");
    assert_eq!(host.syslog("privileged"), [""; 0]);
}

fn privileged_flag(host: &Host, run: impl Fn(&str, &str) -> Command) {
    let look = format!("probe {} {}", host.node("cam0"), host.node("other"));
    assert_eq!(words(&run("--privileged", &look).ok()), "forbidden allowed");
}

/// A spec in the shape that `nvidia-ctk cdi generate` gives it.
fn write_toolkit_spec(machine: &Machine, hook: &str) {
    let host = &machine.host;
    let nodes =
        |name: &str| json!([{ "path": Path::new("/").join(name), "hostPath": host.node(name) }]);
    let hook = json!({ "hookName": "createContainer", "path": host.hook_script(hook, "") });
    let card = |name, minors: &[u8]| {
        let all = minors.iter().map(|minor| nodes(&format!("dev/nvidia{minor}"))[0].clone());
        json!({ "name": name, "containerEdits": { "deviceNodes": Vec::from_iter(all) } })
    };
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": [card("0", &[2]), card("1", &[0]), card("2", &[1]), card("all", &[2, 0, 1])],
        "containerEdits": { "deviceNodes": nodes("dev/nvidiactl"), "hooks": [hook] },
    });
    host.write(host.inside("/etc/cdi/nvidia.json"), spec.to_string());
}

/// The cards that a service gets which reserves two GPUs.
fn compose(host: &Host, docker: &Docker<'_>) -> String {
    let gpus = json!({ "driver": "nvidia", "count": 2, "capabilities": ["gpu"] });
    let service = json!({
        "image": IMAGE, "runtime": "devlease", "network_mode": "none", "command": ["sh", "-c", CARDS],
        "deploy": { "resources": { "reservations": { "devices": [gpus] } } },
    });
    let file =
        host.write("app/compose.yaml", json!({ "services": { "job": service } }).to_string());
    let mut compose = host.command(Generation::New.tool("docker-compose"));
    compose.env("DOCKER_HOST", docker.address()).env("DOCKER_CONFIG", host.path("app"));
    compose.arg("--file").arg(file).args(["run", "--rm", "-T", "--pull=never", "job"]).ok()
}
