//! `--gpus` on AMD's cards, which comes as CDI edits or as a variable for AMD's runtime.

use serde_json::json;
use test_bundles::{IDLE, Run, Runtime, assert_mentions};

use crate::engines::docker_since;
use crate::machine::Machine;
use crate::with_device;

const CARDS: &str = "cd /dev/dri; echo render*";

/// KFD lists these in another order than AMD's toolkit, which goes by address.
fn machine() -> Machine {
    Machine::new().with_agents(&[(0xc300, 0xab), (0x0300, 0xac), (0x4300, 0xad)])
}

#[test]
fn count_in_dockers_record_makes_any_card_do() {
    let machine = machine();
    let (host, wrapper) = (&machine.host, machine.host.wrapper());
    let _holder = wrapper.create(&host.idle_bundle().request("gpu,id=renderD129"));
    let run = |request: serde_json::Value, nodes: &[&str]| {
        let id = host.id("job");
        host.write(format!("containers/{id}/config.v2.json"), json!({ "ID": id }).to_string());
        let config = json!({ "DeviceRequests": [request] }).to_string();
        let file = host.write(format!("containers/{id}/hostconfig.json"), config);
        let mount = json!({ "destination": "/etc/hosts", "source": file, "options": ["bind"] });
        let add = |bundle, path: &&str| with_device(bundle, &host.node(&path[1..]), path);
        let bundle = nodes.iter().fold(host.bundle(CARDS).push("/mounts", mount), add);
        wrapper.launch("run", &bundle, &id)
    };
    let first = ["/dev/kfd", "/dev/dri/renderD129", "/dev/dri/card1"];
    assert_eq!(run(json!({ "Count": 1 }), &first).ok(), "renderD128");
    assert_mentions(&run(json!({ "DeviceIDs": ["0"] }), &first).fails(), &["held by"]);
    let and_another = [&first[..], &["/dev/dri/renderD130"]].concat();
    assert_mentions(&run(json!({ "Count": 1 }), &and_another).fails(), &["held by"]);
}

#[test]
fn variable_is_read_as_amds_runtime_reads_it_where_that_is_wrapped() {
    let machine = machine();
    let (host, runc) = (&machine.host, Runtime::default().path());
    let runtime = host.script("amd-container-runtime", &format!(r#"exec {runc:?} "$@""#));
    let script = "echo /dev/dri/render* $AMD_VISIBLE_DEVICES | sed 's,/dev/dri/renderD,,g'";
    let bundle = |list| host.bundle(script).env("AMD_VISIBLE_DEVICES", list);
    assert_eq!(host.wrapper().run(&bundle("0")).ok(), "/dev/dri/render* 0");
    machine.configure(&format!("runtime = {runtime:?}"));
    for (list, cards) in
        [("0", "129"), ("1-2,none", "128 130"), ("0xAD", "130"), ("ALL", "128 129 130")]
    {
        assert_eq!(host.wrapper().run(&bundle(list)).ok(), format!("{cards} none"));
    }
    assert_mentions(&host.wrapper().refusal(&bundle("2-7")), &["\"2-7\""]);
}

#[test]
fn newest_docker_counts_by_amds_spec_and_without_one() {
    let machine = machine();
    let host = &machine.host;
    let node = |name: &str| json!({ "path": format!("/{name}"), "hostPath": host.node(name) });
    let card = |name, minor| {
        let nodes = [node(&format!("dev/dri/renderD{minor}")), node("dev/kfd")];
        json!({ "name": name, "containerEdits": { "deviceNodes": nodes } })
    };
    let cards = [card("0", 129), card("1", 130)];
    let spec = json!({ "cdiVersion": "0.6.0", "kind": "amd.com/gpu", "devices": cards });
    host.write(host.inside("/etc/cdi/amd.json"), spec.to_string());
    host.script("amd-container-runtime", "exit 1");
    let Some(docker) = docker_since(host, [29, 3]) else { return };
    let run =
        |mode, gpus, script| docker.run(&[mode, "--runtime=devlease", "--gpus", gpus], script);
    run("--detach", "device=0", IDLE).ok();
    assert_eq!(run("--rm", "2", CARDS).ok(), "renderD128 renderD130");
    assert_mentions(&run("--rm", "device=0", CARDS).fails(), &["held by"]);
    // The spec lacks this one, so Docker falls back on the variable.
    assert_eq!(run("--rm", "device=2", CARDS).ok(), "renderD128");
}
