//! A host with so many devices held that a start reads only a part of the ledger.

use std::fs;
use std::os::unix::fs::symlink;

use test_bundles::{Container, Host, PROBE, Run, Runtime, assert_mentions, wait_until};

use crate::{holder, outsider_sees, run};

const HELD: usize = 33;

fn cameras_and_a_mic() -> Host {
    let host = Host::on(Runtime::fenced());
    host.configure(&(host.static_pool("cam", HELD + 1) + &host.static_pool("mic", 1)));
    host
}

/// Takes all cameras but the last.
fn crowd(host: &Host) -> Container<'_> {
    host.wrapper().start(&host.idle_bundle().request(&format!("cam={HELD}")))
}

fn last_camera(host: &Host) -> String {
    host.node(&format!("cam{HELD}"))
}

#[test]
fn leases_that_a_start_does_not_read_keep_their_fence_and_their_way_through_it() {
    let host = cameras_and_a_mic();
    let (crowd, _listener) = (crowd(&host), holder(&host, "mic"));

    let bundle = host.bundle("echo $DEVLEASE_NODES $(probe $DEVLEASE_NODES)").request("cam");
    assert_eq!(host.wrapper().run(&bundle).ok(), format!("{} allowed", last_camera(&host)));
    assert_eq!(outsider_sees(&host), "denied denied");
    assert_eq!(crowd.exec(&format!("{PROBE}probe {}", host.node("cam0"))).ok(), "allowed");
    assert_eq!(host.holders().len(), 2);

    crowd.delete();
    assert_eq!(outsider_sees(&host), "allowed allowed");
}

#[test]
fn free_name_for_a_held_device_is_not_granted() {
    let host = cameras_and_a_mic();
    let (crowd, last) = (crowd(&host), last_camera(&host));
    fs::remove_file(&last).unwrap();
    symlink("cam5", &last).unwrap();
    assert_mentions(&host.wrapper().refusal(&host.idle_bundle().request("cam")), &[crowd.id()]);
    assert_eq!(host.holders().len(), 1);
}

#[test]
fn queue_for_one_pool_outlasts_starts_in_another() {
    let host = cameras_and_a_mic();
    let crowd = crowd(&host);
    let mut waiter = run(&host, "cam=2,wait=10m", "echo served").job();
    wait_until("it queues", || host.status()["waiting"][0].is_object());
    let queue = || host.status()["waiting"][0]["owner"].clone();
    let before = queue();

    host.wrapper().run(&host.bundle("true").request("mic")).ok();
    assert_eq!(queue(), before);
    // The free camera is the waiter's.
    host.wrapper().refusal(&host.idle_bundle().request("cam"));

    crowd.delete();
    assert_eq!(waiter.wait().ok(), "served");
}
