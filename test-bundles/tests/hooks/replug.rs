//! Devices that are unplugged and plugged in again, under a container that holds them.

use std::fs;

use serde_json::json;
use test_bundles::{Container, Host, IDLE, Run, Runtime, Way, assert_mentions, wait_until};

use crate::users::mapped;
use crate::{cameras, precreated};

fn holder<'h>(host: &'h Host, way: Way, id: &str) -> Container<'h> {
    way.runner(host).start(&way.bundle(host, &format!("cam,id={id}"), IDLE))
}

/// The minor number of the holder's `node`, whether it can open that, and whether it can open each
/// of the `others` by a node of its own making.
fn sees(holder: &Container, node: &str, others: &[u32]) -> String {
    let other = |minor| format!("rm -f /dev/own; mknod /dev/own c 60 {minor}; probe /dev/own;");
    let others: String = others.iter().map(other).collect();
    holder.exec(&format!("echo $((0x$(stat -c %T {node}))) $(probe {node}; {others})")).ok()
}

#[test]
fn holders_whose_devices_swap_numbers_keep_their_own_and_lose_each_others() {
    for runtime in Runtime::all() {
        let host = cameras(runtime, 2);
        let [a, b] = ["cam0", "cam1"].map(|name| host.node(name));
        let (first, second) =
            (holder(&host, Way::Wrapper, "cam0"), holder(&host, Way::Prestart, "cam1"));
        for (of_a, of_b) in [(1, 0), (0, 1)] {
            host.shell(&format!("mv {a} {a}.aside; mv {b} {a}; mv {a}.aside {b}")).ok();
            assert_mentions(&host.devlease(&["refresh"]).ok(), &[first.id(), second.id()]);
            assert_eq!(sees(&first, &a, &[of_b]), format!("{of_a} allowed denied"));
            assert_eq!(sees(&second, &b, &[of_a]), format!("{of_b} allowed denied"));
        }
    }
}

#[test]
fn an_unplugged_devices_numbers_go_to_another_holder_and_it_comes_back_under_new_ones() {
    let host = cameras(Runtime::default(), 2);
    let node = host.node("cam0");
    let script = format!("while :; do probe {node}; sleep 0.05; done");
    let bundle = host.bundle(&script).request("cam,id=cam0");
    let attached = host.wrapper().launch("run", &bundle, &host.id("attached")).job();
    let await_word = |word| wait_until(word, || attached.stdout().trim_end().ends_with(word));
    await_word("allowed");

    let old = host.unplug("cam0");
    await_word("missing");
    assert_mentions(&host.syslog("revoked").join("\n"), &["attached", "cam:cam0"]);
    assert_eq!(host.plug("cam1", old, "666"), "");
    let second = holder(&host, Way::Wrapper, "cam1");
    assert_mentions(&host.wrapper().refusal(&host.idle_bundle().request("cam")), &["attached"]);

    assert_mentions(&host.plug("cam0", 200, "666"), &["cam:cam0", "attached"]);
    await_word("allowed");
    assert_eq!(sees(&second, &host.node("cam1"), &[200]), format!("{old} allowed denied"));
}

#[test]
fn a_device_can_come_back_more_often_than_a_cgroup_takes_programs() {
    let host = cameras(Runtime::fenced(), 1);
    let bundle = precreated(&host, host.idle_bundle().request("cam"), &[]);
    let holder = host.runtime().start(&bundle);
    (100..=166).for_each(|minor| drop(host.plug("cam0", minor, "666")));
    assert_eq!(
        sees(&holder, &host.node("cam0"), &[0, 100, 165]),
        "166 allowed denied denied denied"
    );
}

#[test]
fn a_user_outside_the_nodes_group_opens_the_new_one_even_in_a_user_namespace() {
    for (way, is_mapped) in [(Way::Prestart, false), (Way::Wrapper, true)] {
        let host = cameras(Runtime::default(), 1);
        host.plug("cam0", 0, "660");
        let user = json!({"uid": 1000, "gid": 1000});
        let bundle = way.bundle(&host, "cam", IDLE).set("/process/user", user);
        let holder =
            way.runner(&host).start(&if is_mapped { mapped(&host, bundle) } else { bundle });
        let node = host.node("cam0");
        host.unplug("cam0");
        assert_eq!(holder.exec(&format!("probe {node}")).ok(), "missing");
        for minor in [200, 201] {
            host.plug("cam0", minor, "660");
            assert_eq!(sees(&holder, &node, &[]), format!("{minor} allowed"));
        }
    }
}

#[test]
fn a_container_that_shares_the_hosts_nodes_gets_only_the_right_to_open_the_new_one() {
    let host = cameras(Runtime::default(), 2);
    let [own, other] = ["cam0", "cam1"].map(|name| host.node(name));
    let folder = format!("/dev/{}", host.name());
    let shared = json!({"destination": folder, "source": folder, "options": ["rbind"]});
    let bundle = Way::Prestart.bundle(&host, "cam,id=cam0", IDLE).push("/mounts", shared);
    let holder = host.runtime().start(&bundle);
    fs::rename(&own, &other).unwrap();
    host.plug("cam0", 200, "666");
    assert_eq!(sees(&holder, &own, &[]), "200 allowed");
    assert_eq!(sees(&holder, &other, &[]), "0 denied");
}

#[test]
fn holder_keeps_a_device_that_has_only_taken_another_id() {
    let host = cameras(Runtime::default(), 2);
    let [a, b] = ["cam0", "cam1"].map(|name| host.node(name));
    let holders = ["cam0", "cam1"].map(|id| holder(&host, Way::Wrapper, id));
    let devices =
        format!("[{{ id = 'cam0', nodes = [{b:?}] }}, {{ id = 'cam1', nodes = [{a:?}] }}]");
    host.configure(&format!("[pools.cam]\nvendor = 'static'\ndevices = {devices}"));
    host.devlease(&["refresh"]).ok();
    assert_eq!(sees(&holders[0], &a, &[1]), "0 allowed denied");
    assert_eq!(sees(&holders[1], &b, &[0]), "1 allowed denied");
}

#[test]
fn a_request_waits_for_a_device_that_is_unplugged_and_not_for_one_that_never_was() {
    let host = cameras(Runtime::default(), 1);
    let pattern = format!("[pools.cam]\nvendor = 'static'\npaths = ['{}*']", host.node("cam0"));
    let run =
        |request| host.devlease(&["run", request, "--", "sh", "-c", "echo $DEVLEASE_DEVICES"]);
    for config in [host.static_pool("cam", 1), pattern] {
        host.configure(&config);
        run("cam").ok();
        host.unplug("cam0");
        assert_mentions(&run("cam").fails(), &["cam0", "Add wait="]);
        assert_mentions(&run("cam=2,wait=1h").fails(), &["can't help"]);
        assert_mentions(&run("cam,id=cam9,wait=1h").fails(), &["no device"]);
        let mut waiter = run("cam,id=cam0,wait=1h").job();
        wait_until("it queues", || host.status()["waiting"] != json!([]));
        host.plug("cam0", 200, "666");
        assert_eq!(waiter.wait().ok(), "cam:cam0");
    }
}

#[test]
fn a_monitor_loses_an_unplugged_devices_numbers_and_gets_its_new_ones() {
    for runtime in [Runtime::default(), Runtime::fenced()] {
        let host = Host::on(runtime);
        host.configure(&format!("{}\nobserve = true", host.static_pool("cam", 2)));
        let bundle = host.idle_bundle().request("cam,id=cam0,observe");
        let (monitor, node) = (host.wrapper().start(&bundle), host.node("cam0"));
        let old = host.unplug("cam0");
        host.plug("cam1", old, "666");
        let _holder = holder(&host, Way::Wrapper, "cam1");
        assert_eq!(monitor.exec(&format!("probe {node}")).ok(), "missing");
        assert_mentions(&host.plug("cam0", 200, "666"), &["cam:cam0", monitor.id()]);
        assert_eq!(sees(&monitor, &node, &[old]), "200 allowed denied");
    }
}

#[test]
fn a_container_whose_spec_has_an_unplugged_devices_numbers_does_not_start() {
    let host = cameras(Runtime::default(), 2);
    let bundle = precreated(&host, host.bundle("true").request("cam,id=cam0"), &[]);
    let old = host.unplug("cam0");
    host.plug("cam1", old, "666");
    let other = holder(&host, Way::Wrapper, "cam1");
    assert_mentions(&host.runtime().run(&bundle).fails(), &["expired"]);
    assert_eq!(host.holders(), [other.id()]);
}

#[test]
fn a_containers_links_lead_to_no_file_that_its_own_root_could_not_make() {
    let host = cameras(Runtime::default(), 1);
    let node = host.node("cam0");
    fs::create_dir(host.path("volume")).unwrap();
    let mount =
        json!({"destination": "/volume", "source": host.path("volume"), "options": ["rbind"]});
    let bundle = mapped(&host, Way::Wrapper.bundle(&host, "cam", IDLE).push("/mounts", mount));
    let holder = host.wrapper().start(&bundle);
    host.unplug("cam0");
    let folder = format!("/dev/{}", host.name());
    holder.exec(&format!("rmdir {folder} && ln -s /volume/made {folder}")).ok();
    host.shell(&format!("mknod {node} c 60 200")).ok();
    assert_mentions(&host.devlease(&["refresh"]).fails(), &["Permission denied"]);
    assert_eq!(fs::read_dir(host.path("volume")).unwrap().count(), 0);
}

#[test]
fn a_device_comes_back_to_a_container_whose_dev_is_read_only() {
    let host = cameras(Runtime::default(), 2);
    let bundle = Way::Wrapper.bundle(&host, "cam,id=cam0", IDLE).edit(|spec| {
        let mut mounts = spec["mounts"].as_array_mut().unwrap().iter_mut();
        let dev = mounts.find(|mount| mount["destination"] == "/dev").unwrap();
        dev["options"].as_array_mut().unwrap().push("ro".into());
    });
    let (holder, node) = (host.wrapper().start(&bundle), host.node("cam0"));
    host.unplug("cam0");
    assert_eq!(sees(&holder, &node, &[]), "0 denied");
    host.plug("cam0", 200, "666");
    assert_eq!(sees(&holder, &node, &[]), "200 allowed");
}
