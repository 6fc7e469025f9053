//! Runs a maker's real tool on a machine's made-up /sys and /dev, with `driver.c` for the kernel.

use std::fs;
use std::path::Path;
use std::process::Command;

use test_bundles::{Run, compiled};

use crate::machine::Machine;

/// Each of the machine's nodes becomes one that opens, as /dev/zero does.
const ENTER: &str = r#"
mount --bind $root/sys /sys
mount -t tmpfs dev /dev
mknod /dev/null c 1 3
for node in $(find $root/dev -type c -printf '/dev/%P\n'); do
    mkdir -p ${node%/*}
    mknod $node c 1 5
done
LD_PRELOAD=$root/driver.so RECEIVED=$root/received WILL=$will exec "$0" "$@"
"#;

/// Installs `real` as the machine's tool `absolute`.
pub(crate) fn install(machine: &Machine, absolute: &str, real: &Path) {
    let driver = compiled(include_str!("driver.c"), &["-shared", "-fPIC"]);
    std::fs::write(machine.path("/driver.so"), driver).unwrap();
    machine.write("/enter", ENTER);
    let enter = format!(r#"unshare --mount bash -ec "$(cat $root/enter)" {real:?} "$@""#);
    machine.tool(absolute, &format!("export root will; exec {enter}"));
    // Unlike dash, bash passes on the variables that have a dot in their names.
    Command::new("sed").args(["-i", "1s/sh/bash/"]).arg(machine.path(absolute)).ok();
}

/// What the driver was given to load since the last look.
pub(crate) fn received(machine: &Machine) -> Option<Vec<u8>> {
    let path = machine.path("/received");
    fs::read(&path).ok().inspect(|_| fs::remove_file(&path).unwrap())
}
