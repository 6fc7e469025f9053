//! Builds bitstreams for an ECP5, with the real Yosys, nextpnr and ecppack.

use std::fs;

use test_bundles::{Host, Run, tool};

/// The programs name their libraries by a path that may be closed to users, so these get copies.
/// nextpnr looks for its chip database only in /usr/share.
const INSTALL: &str = r#"
for part in lib share; do mount --mkdir --bind "$usr/$part" /opt/fpga/$part; done
mount -t overlay -o lowerdir=/opt/fpga/share:/usr/share share /usr/share
mkdir -p /opt/fpga/bin bin
libraries=$(echo /opt/fpga/lib/*-linux-gnu)
for name in yosys yosys-abc nextpnr-ecp5 ecppack; do
    patchelf --set-interpreter $libraries/ld-linux-*.so.? --force-rpath \
        --set-rpath $libraries:$libraries/trellis --output /opt/fpga/bin/$name "$usr/bin/$name"
    chmod 755 /opt/fpga/bin/$name
    ln -s /opt/fpga/bin/$name bin
done"#;

/// Gives all of the host's users those programs. Returns `None` after a skip.
pub(crate) fn install(host: &Host) -> Option<()> {
    let unpacked = tool("nextpnr-ecp5")?.canonicalize().unwrap();
    let usr = unpacked.ancestors().nth(2).unwrap();
    host.shell(&format!("set -e; {INSTALL}")).env("usr", usr).ok();
    Some(())
}

/// The `.bit` file of a design that joins two pins.
pub(crate) fn wire() -> Option<Vec<u8>> {
    let host = Host::new();
    install(&host)?;
    host.write("top.v", "module top(input a, output b); assign b = a; endmodule");
    host.shell(
        "yosys -q -p 'synth_ecp5 -top top -json top.json' top.v &&
         nextpnr-ecp5 -q --um5g-45k --package CABGA554 --json top.json --textcfg top.config &&
         ecppack --compress top.config top.bit",
    )
    .ok();
    Some(fs::read(host.path("top.bit")).unwrap())
}
