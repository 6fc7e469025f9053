//! The invariants under faults: killed programs, failing disks, damaged stores and changing devices.

mod crash_points;
mod damage;
mod devices;
mod formats;
mod hosts;
mod lost_store;
mod names;
mod outsiders;
mod random_kills;
mod rig;
mod upgrade;

use test_bundles::{Bundle, Container, Host, Run, Way};

/// A script that prints the container's devices, as `pool:id`.
const DEVICES: &str = "echo $DEVLEASE_DEVICES";

/// A host whose static pool `cam` has `count` devices.
fn cameras(count: usize) -> Host {
    let host = Host::new();
    host.configure(&host.static_pool("cam", count));
    host
}

/// A running container that has made `request`.
fn holder<'h>(host: &'h Host, way: Way, request: &str) -> Container<'h> {
    way.runner(host).start(&way.bundle(host, request, test_bundles::IDLE))
}

fn asking(host: &Host, request: &str) -> Bundle {
    host.bundle(DEVICES).request(request)
}

/// Shows that nothing is left of any lease, once all `count` cameras have been asked for.
#[track_caller]
fn assert_all_free(host: &Host, count: usize) {
    host.wrapper().run(&asking(host, &format!("cam={count}"))).ok();
    assert_eq!(host.runtime().command(&["list", "--quiet"]).ok(), "");
    assert_eq!(rig::leftovers(host), Vec::<String>::new());
}

/// Calls `test` with each of `cases`, all at once.
fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        let test = &test;
        cases.into_iter().for_each(|case| drop(scope.spawn(move || test(case))));
    });
}
