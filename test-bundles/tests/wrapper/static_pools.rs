//! The `static` vendor: listed devices and path globs.

use std::fs;

use test_bundles::{Host, Run, Runtime, assert_mentions};

use crate::{DEVICES, cameras};

#[test]
fn glob_makes_a_device_of_each_node_that_matches() {
    let host = Host::new();
    let [first, second, _] = ["video0", "video1", "audio0"].map(|name| host.node(name));
    host.configure(&format!(
        "[pools.cam]\nvendor = \"static\"\npaths = [\"/dev/{}/video*\"]",
        host.name()
    ));
    let bundle = host.bundle(&format!("{DEVICES} $DEVLEASE_NODES")).request("cam=all");
    assert_eq!(host.wrapper().run(&bundle).ok(), format!("cam:video0,cam:video1 {first},{second}"));

    host.node("video2");
    let bundle = host.bundle(DEVICES).request("cam,id=video2");
    assert_eq!(host.wrapper().run(&bundle).ok(), "cam:video2");
}

#[test]
fn device_brings_its_character_and_block_nodes() {
    for runtime in Runtime::all() {
        let host = Host::on(runtime);
        let (control, disk) = (host.node("control"), host.loop_device("on the disk"));
        let device = format!("{{ id = \"kit\", nodes = [\"{control}\", \"{disk}\"] }}");
        host.configure(&format!("[pools.lab]\nvendor = \"static\"\ndevices = [{device}]"));
        let script = format!("probe {control}; printf ON >{disk}; head -c 11 {disk}");
        assert_eq!(
            host.wrapper().run(&host.bundle(&script).request("lab")).ok(),
            "allowed\nON the disk"
        );
    }
}

#[test]
fn pool_brings_its_variables_and_mounts() {
    for runtime in Runtime::runc_and_crun() {
        let host = Host::on(runtime);
        host.write("sdk/version", "3.1\n");
        fs::create_dir(host.path("scratch")).unwrap();
        host.configure(&format!(
            r#"{pool}env = {{ SDK = "/opt/sdk", MOTTO = "it's $HOME; `id`" }}
            mounts = [
              {{ host = "{dir}sdk", container = "/opt/sdk", read_only = true }},
              {{ host = "{dir}scratch", container = "/scratch", read_only = false }},
            ]"#,
            pool = host.static_pool("cam", 1),
            dir = host.path("").display(),
        ));
        let container = host.wrapper().start(&host.idle_bundle().request("cam"));

        assert_eq!(container.exec("cat $SDK/version").ok(), "3.1");
        assert_mentions(&container.exec("touch $SDK/new").fails(), &["Read-only"]);
        container.exec("echo result >/scratch/out").ok();
        assert_eq!(fs::read_to_string(host.path("scratch/out")).unwrap(), "result\n");
        let motto = "echo \"$MOTTO\"; unset MOTTO; . /run/devlease/env; echo \"$MOTTO\"";
        assert_eq!(container.exec(motto).ok(), "it's $HOME; `id`\nit's $HOME; `id`");
    }
}

#[test]
fn device_numbers_are_read_at_each_grant() {
    let host = cameras(1);
    let bundle = host.bundle("stat -c %t:%T $DEVLEASE_NODES; probe $DEVLEASE_NODES").request("cam");
    host.wrapper().run(&bundle).ok();
    host.shell(&format!("rm {0} && mknod {0} c 61 153", host.node("cam0"))).ok();
    assert_eq!(host.wrapper().run(&bundle).ok(), "3d:99\nallowed");
}

#[test]
fn node_named_by_a_link_arrives_under_the_links_name() {
    let host = Host::new();
    let link = format!("/dev/{}/by-serial", host.name());
    std::os::unix::fs::symlink(host.node("tty7"), &link).unwrap();
    host.configure(&format!("[pools.port]\nvendor = \"static\"\npaths = [\"{link}\"]"));
    let bundle = host.bundle(&format!("probe {link}")).request("port");
    assert_eq!(host.wrapper().run(&bundle).ok(), "allowed");
}

#[test]
fn device_whose_node_is_gone_is_passed_over_and_named() {
    let host = cameras(2);
    let gone = host.node("cam0");
    fs::remove_file(&gone).unwrap();
    assert_eq!(host.wrapper().run(&host.bundle(DEVICES).request("cam")).ok(), "cam:cam1");
    assert_mentions(&host.wrapper().refusal(&host.idle_bundle().request("cam=2")), &[&gone]);
}

#[test]
fn devices_that_reach_one_node_by_different_links_are_out_of_service() {
    let host = Host::new();
    let link = format!("/dev/{}/by-serial", host.name());
    std::os::unix::fs::symlink(host.node("tty0"), &link).unwrap();
    let devices = [("a", host.node("tty0")), ("b", link), ("c", host.node("tty1"))]
        .map(|(id, node)| format!("{{ id = {id:?}, nodes = [{node:?}] }}"));
    host.configure(&format!(
        "[pools.port]\nvendor = \"static\"\ndevices = [{}]",
        devices.join(",")
    ));
    assert_eq!(host.wrapper().run(&host.bundle(DEVICES).request("port=all")).ok(), "port:c");
    let refusal = host.wrapper().refusal(&host.idle_bundle().request("port,id=b"));
    assert_mentions(&refusal, &["no node of its own", "by-serial"]);
}

#[test]
fn list_that_no_variable_holds_is_left_to_the_leases_file() {
    let host = Host::new();
    let devices = String::from_iter((0..700).map(|index| format!("{{ id = '{index:0190}' }},")));
    host.configure(&format!("[pools.seat]\nvendor = 'static'\ndevices = [{devices}]"));
    let script = r#"echo "[$DEVLEASE_DEVICES]"; cd /run/devlease
        grep -c '"id"' lease.json; grep -o 'DEVLEASE_[A-Z]* is empty' lease.json"#;
    let output = host.wrapper().run(&host.bundle(script).request("seat=all")).ok();
    assert_eq!(output, "[]\n700\nDEVLEASE_DEVICES is empty");
}
