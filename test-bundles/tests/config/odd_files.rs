//! Pipes, devices and the like, where a file of the configuration belongs.

use test_bundles::{Host, Run, assert_mentions};

#[test]
fn an_odd_drop_in_is_named_and_stops_no_container_that_asks_for_nothing() {
    let host = Host::new();
    let bundle = host.bundle("echo plain");
    for (make, what) in [
        ("ln -s /dev/tty", "a device"),
        ("mkfifo", "a pipe"),
        ("mkdir", "a folder"),
        ("ln -s /dev/zero", "a device"),
    ] {
        host.shell(&format!("rm -rf etc/conf.d; mkdir etc/conf.d; {make} etc/conf.d/a.toml")).ok();
        // A job in the background is stopped if it reads its terminal, and then `wait` fails.
        let start = format!("devlease-runtime --root root run -b {:?}", bundle.path());
        let job = format!("set -m; {start} {} </dev/null >out 2>&1 & wait $!", host.id("plain"));
        let mut terminal = host.command("script");
        terminal.env("SHELL", "/bin/bash").args(["-qec", &job, "/dev/null"]).ok();
        assert_eq!(host.shell("cat out").ok(), "plain");
        assert_mentions(&host.devlease(&["status"]).fails(), &["a.toml", what]);
    }
}

#[test]
fn a_link_to_dev_null_switches_a_drop_in_off_whoever_owns_that() {
    let host = Host::new();
    host.configure(&host.static_pool("cam", 1));
    host.shell("mkdir etc/conf.d; ln -s /dev/null etc/conf.d/a.toml; chown 100000 /dev/null").ok();
    assert_eq!(host.device("cam", "cam0")["state"], "free");
}
