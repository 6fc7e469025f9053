//! A long config is kept parsed, and that never shows.

use std::fs;
use std::os::unix::fs::MetadataExt;

use test_bundles::{Host, assert_mentions};

/// A hundred devices, of which the last has this id.
fn list(host: &Host, last: &str) {
    let devices = String::from_iter((1..100).map(|index| format!("{{ id = 'seat{index}' }},\n")));
    host.configure(&format!(
        "[pools.seat]\nvendor = 'static'\ndevices = [\n{devices}{{ ID = '{last}', model = 'X' }}]"
    ));
}

#[test]
fn what_is_kept_is_private_and_gives_way_to_any_change_or_damage() {
    let host = Host::new();
    let bundle = host.bundle("echo $DEVLEASE_DEVICES").request("seat,model=X");
    let granted = || host.wrapper().run(&bundle).ok();
    list(&host, "first");
    assert_eq!(granted(), "seat:first");
    let mut kept = fs::read_dir(host.inside("/run/devlease.parsed")).unwrap();
    let kept = kept.next().unwrap().unwrap().path();
    let (bytes, file) = (fs::read(&kept).unwrap(), kept.metadata().unwrap());
    assert_eq!(file.mode() & 0o777, 0o600);
    assert_eq!(granted(), "seat:first");
    assert_eq!(kept.metadata().unwrap().ctime_nsec(), file.ctime_nsec(), "it was parsed again");

    fs::write(&kept, &bytes[..bytes.len() / 2]).unwrap();
    assert_eq!(granted(), "seat:first");
    list(&host, "other");
    assert_eq!(granted(), "seat:other");

    list(&host, "seat1");
    for _ in 0..2 {
        assert_mentions(&host.wrapper().refusal(&bundle), &["config.toml:", "two devices"]);
    }
}
