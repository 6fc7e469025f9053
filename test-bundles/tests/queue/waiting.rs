//! The queue is fair, and moves whenever it can.

use rustix::process::Signal;
use test_bundles::{Host, Run, assert_mentions, wait_until};

use crate::{Waiter, cameras, hold, queue, refusal};

#[test]
fn waiters_are_served_in_the_order_in_which_they_came() {
    let host = cameras(1, "");
    let mut holder = hold(&host, "cam");
    let waiters = [(); 4].map(|()| Waiter::join(&host, "cam"));
    let ids = waiters.each_ref().map(|waiter| waiter.id.clone());
    assert_eq!(queue(&host), ids);

    for (place, waiter) in waiters.into_iter().enumerate() {
        holder.delete();
        holder = waiter.served();
        assert_eq!(host.holders(), [holder.id()]);
        assert_eq!(queue(&host), ids[place + 1..]);
    }
}

#[test]
fn large_request_is_not_starved_by_small_ones_that_wait_or_do_not() {
    let host = cameras(3, "");
    let holders = [(); 3].map(|()| hold(&host, "cam"));
    let (large, small) = (Waiter::join(&host, "cam=3"), Waiter::join(&host, "cam"));

    for holder in &holders[..2] {
        holder.delete();
        assert_mentions(&refusal(&host, "cam"), &["kept for", &large.id]);
        assert_eq!(queue(&host), [large.id.as_str(), small.id.as_str()]);
    }
    holders[2].delete();
    let large = large.served();
    assert_eq!(host.held_by(large.id()).len(), 3);
    large.delete();
    small.served();
}

#[test]
fn request_for_other_devices_passes_the_queue() {
    let host = cameras(2, "");
    hold(&host, "cam,id=cam0");
    let waiter = Waiter::join(&host, "cam,id=cam0");
    assert_eq!(host.held_by(hold(&host, "cam").id()), ["cam:cam1"]);
    assert_mentions(&refusal(&host, "cam,id=cam1"), &["0 of 1 matching"]);
    assert_eq!(queue(&host), [waiter.id]);
}

#[test]
fn killed_waiter_leaves_the_queue_and_what_was_kept_for_it() {
    let host = cameras(2, "");
    hold(&host, "cam");
    let (mut large, small) = (Waiter::join(&host, "cam=2"), Waiter::join(&host, "cam"));
    large.create.signal(Signal::KILL);
    small.served();
    assert_eq!(queue(&host), [""; 0]);
}

#[test]
fn holder_that_only_dies_wakes_the_waiter() {
    let host = cameras(1, "");
    let holder = hold(&host, "cam");
    let waiter = Waiter::join(&host, "cam");
    // The runtime alone does this, so devlease hears nothing of it.
    host.runtime().command(&["kill", holder.id(), "KILL"]).ok();
    let heir = waiter.served();
    holder.delete();
    assert_eq!(host.holders(), [heir.id()]);
}

#[test]
fn requests_for_two_pools_in_opposite_order_do_not_deadlock() {
    let host = Host::new();
    host.configure(&(host.static_pool("cam", 1) + &host.static_pool("mic", 1)));
    let (cam, mic) = (hold(&host, "cam"), hold(&host, "mic"));
    let (first, second) = (Waiter::join(&host, "cam,mic"), Waiter::join(&host, "mic,cam"));
    mic.delete();
    assert_eq!(host.holders(), [cam.id()]);
    cam.delete();
    first.served().delete();
    assert_eq!(host.held_by(second.served().id()), ["cam:cam0", "mic:mic0"]);
}

#[test]
fn request_that_can_never_be_met_does_not_wait() {
    let host = cameras(2, "");
    assert_mentions(&refusal(&host, "cam=3,wait=10h"), &["it has only 2", "Waiting can't help"]);
    assert_mentions(&refusal(&host, "cam,model=H100,wait=10h"), &["no device matches"]);
    assert_mentions(&refusal(&host, "cam,id=cam0,cam1,wait=10h"), &["id=0,id=1"]);
}

#[test]
fn config_sets_the_default_and_the_longest_wait() {
    let host = Host::new();
    let pool = host.static_pool("cam", 1);
    host.configure(&format!("max_wait = \"1s\"\n{pool}"));
    let holder = hold(&host, "cam");
    assert_mentions(&refusal(&host, "cam,wait=10h"), &["waiting 1s", "max_wait", holder.id()]);

    host.configure(&format!("default_wait = \"10m\"\n{pool}"));
    assert_mentions(&refusal(&host, "cam,wait=0s"), &[holder.id()]);
    let id = host.id("patient");
    let create = host.wrapper().launch("create", &host.idle_bundle().request("cam"), &id).job();
    wait_until("it queues", || queue(&host) == [id.as_str()]);
    holder.delete();
    host.wrapper().adopt(&id, create);
}

#[test]
fn just_after_a_boot_a_request_waits_for_its_driver() {
    let host = Host::new();
    let pool = host.static_pool("cam", 1);
    let (node, aside) = (host.node("cam0"), host.node("cam0") + ".absent");
    std::fs::rename(&node, &aside).unwrap();
    host.configure(&pool);
    assert_mentions(&refusal(&host, "cam"), &["unhealthy"]);

    host.configure(&format!("boot_grace = \"365d\"\n{pool}"));
    let id = host.id("early");
    let mut create = host.wrapper().launch("create", &host.idle_bundle().request("cam"), &id).job();
    wait_until("it waits", || !host.syslog("waiting").is_empty() || !create.is_running());
    std::fs::rename(aside, node).unwrap();
    host.wrapper().adopt(&id, create);
}

#[test]
fn waiter_stays_queued_through_a_cordon() {
    let host = cameras(1, "");
    let holder = hold(&host, "cam");
    let waiter = Waiter::join(&host, "cam");
    host.devlease(&["cordon", "cam", "--reason", "new driver"]).ok();
    holder.delete();
    assert_mentions(&refusal(&host, "cam"), &["new driver"]);
    assert_eq!(queue(&host), [waiter.id.as_str()]);
    host.devlease(&["uncordon", "cam"]).ok();
    waiter.served();
}

#[test]
fn lock_that_keeps_changing_hands_is_waited_for_past_its_limit() {
    let host = cameras(1, "");
    hold(&host, "cam").delete();
    // Whoever gets the lock after a wait sets its time.
    let turns = "echo locked; for turn in 1 2 3; do sleep 4; touch state/lock; done";
    let mut others = host.command("flock").args(["state/lock", "sh", "-c", turns]).job();
    others.wait_for("locked");
    assert_eq!(host.devlease(&["run", "cam", "--", "echo", "served"]).ok(), "served");
    others.wait().ok();
}
