//! Devices that a process is using without a lease are passed over.

use std::fs::File;

use test_bundles::{Host, Run, assert_mentions, wait_until};

use crate::asking;

/// A host whose pool `disk` has two real devices. Returns the node of the first, `a`.
fn disks(more: &str) -> (Host, String) {
    let host = Host::new();
    let [a, b] = [(); 2].map(|()| host.loop_device(""));
    let devices = format!("[{{ id = 'a', nodes = [{a:?}] }}, {{ id = 'b', nodes = [{b:?}] }}]");
    host.configure(&format!("[pools.disk]\nvendor = 'static'\ndevices = {devices}\n{more}"));
    (host, a)
}

#[test]
fn device_in_use_is_passed_over_shown_and_waited_for() {
    let (host, node) = disks("");
    let (open, pid) = (File::open(node).unwrap(), std::process::id());
    assert_eq!(host.wrapper().run(&asking(&host, "disk")).ok(), "disk:b");
    assert_mentions(
        &host.wrapper().refusal(&asking(&host, "disk=2")),
        &[&pid.to_string(), "no lease"],
    );
    assert_eq!(host.device("disk", "a")["state"], "occupied");
    assert!(host.device("disk", "a")["unleased_pids"].as_array().unwrap().contains(&pid.into()));
    assert_mentions(
        &host.devlease(&["status"]).ok(),
        &["occupied", &format!("pid {pid}"), "1 of 2 free"],
    );

    let mut waiter =
        host.wrapper().launch("run", &asking(&host, "disk=2,wait=1h"), &host.id("next")).job();
    wait_until("it queues", || host.status()["waiting"][0].is_object());
    drop(open);
    assert_eq!(waiter.wait().ok(), "disk:a,disk:b");
}

#[test]
fn status_shows_each_pool_its_own_devices_in_use() {
    let host = Host::new();
    let pools = [("a", true), ("b", false), ("c", true)].map(|(pool, skips)| {
        let node = host.loop_device("");
        let devices = format!("[{{ id = 'bare' }}, {{ id = 'open', nodes = [{node:?}] }}]");
        let keys = format!("vendor = 'static'\nskip_open = {skips}\ndevices = {devices}");
        (format!("[pools.{pool}]\n{keys}\n"), File::open(node).unwrap())
    });
    host.configure(&String::from_iter(pools.iter().map(|(table, _)| table.as_str())));
    let status = host.status();
    let devices = status["devices"].as_array().unwrap().iter();
    let states: Vec<_> = devices.map(|it| it["state"].as_str().unwrap()).collect();
    assert_eq!(states, ["free", "occupied", "free", "free", "free", "occupied"]);
}

#[test]
fn pool_can_choose_not_to_look() {
    let (host, node) = disks("skip_open = false");
    let _open = File::open(node).unwrap();
    assert_eq!(host.wrapper().run(&asking(&host, "disk")).ok(), "disk:a");
}

#[test]
fn devices_that_everyone_has_open_are_still_leased() {
    let host = Host::new();
    host.configure(
        "[pools.sample]\nvendor = 'static'\ndevices = [{ id = 'n', nodes = ['/dev/null'] }]",
    );
    host.devlease(&["run", "sample", "--", "true"]).ok();
}

#[test]
fn file_on_a_dead_mount_does_not_hang_the_search() {
    let (host, _) = disks("skip_open = true");
    // Nobody ever answers this file system, so whatever asks it waits for ever. Even `open` in
    // Perl would, so it calls openat2 with O_PATH.
    let script = "mkdir -p mnt/dev && exec 7<>/dev/fuse &&
        busybox mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 dead mnt/dev &&
        exec perl -e '$| = 1; $p = q(mnt/dev); $how = pack(q(Q3), 010000000, 0, 0);
            syscall(437, -100, $p, $how, 24) > 0 or die; print qq(up\\n); sleep'";
    let mut user = host.shell(script).job();
    user.wait_for("up");
    assert_eq!(host.wrapper().run(&asking(&host, "disk")).ok(), "disk:a");
}
