//! What the `jtag` vendor makes of the real openFPGALoader's silence, with simulated chips.

use std::fs;

use test_bundles::{Run, assert_mentions, corpus, from_source, samples, tool};

use crate::chip::{Chip, ECP5, Part};
use crate::jtag::{self, ARTIX, changes};
use crate::machine::Machine;
use crate::synthesis;

const XC7A35T: Part = Part { idcode: ARTIX, ir_length: 6, erase: 0x0b, configure: 0x05 };
const XC7Z020: Part = Part { idcode: 0x0372_7093, ..XC7A35T };
const CYCLONE: Part = Part { idcode: 0x020f_30dd, ir_length: 10, erase: 0x01, configure: 0x02 };
const TRION: Part = Part { idcode: 0x0021_0a79, ir_length: 4, erase: 0x04, configure: 0x04 };

const ONE_BOARD: &str = "probes = ['210319A1']";

/// A machine with one board of this `part`, and the IP `design` in its format.
fn board(part: Part, keys: &str) -> Option<(Machine, Chip)> {
    let machine = jtag::machine(&format!("{ONE_BOARD}\n{keys}"))?;
    let bitstream = [&b"\xaa\x99\x55\x66"[..], &[0x20; 997]].concat();
    match part.ir_length {
        6 => machine.ip("design.bit", samples::bit_of("top", "7", &bitstream)),
        10 => machine.ip("design.rbf", bitstream),
        _ => machine.ip("design.bit", "16\r\n8A\r\n22\r\n36\r\n"),
    };
    let chip = Chip::attach(&machine, part);
    Some((machine, chip))
}

/// Such a machine with Debian 12's loader, one with forky's, and one with any from source.
fn with_each_loader(part: Part, keys: &str) -> impl Iterator<Item = (Machine, Chip)> {
    let loaders =
        [tool("openFPGALoader"), tool("openFPGALoader-forky"), from_source("openFPGALoader-new")];
    loaders.into_iter().flatten().filter_map(move |loader| {
        println!("with {}", loader.display());
        board(part, keys).inspect(|(machine, _)| machine.link("/real-loader", loader))
    })
}

#[test]
fn a_load_counts_only_if_the_chip_raises_done_and_is_then_not_repeated() {
    for (machine, chip) in [XC7A35T, CYCLONE].into_iter().flat_map(|it| with_each_loader(it, "")) {
        chip.state().rejects = true;
        assert_mentions(&machine.refusal("fpga,ip=design").to_lowercase(), &["done"]);
        chip.state().rejects = false;
        machine.run("fpga,ip=design");
        machine.run("fpga,ip=design");
        assert_eq!(chip.state().loads, 2);
    }
}

/// Later loaders crash on this chip with the virtual cable, which can't shift without data.
#[test]
fn an_efinix_chip_gets_the_bytes_that_its_file_spells() {
    let Some((machine, chip)) = board(TRION, "") else { return };
    machine.run("fpga,ip=design");
    assert_eq!(chip.state().bitstream, b"\x16\x8a\x22\x36");
    assert_mentions(&machine.refusal("fpga,ip=blink"), &["no Efinix bitstream"]);
}

#[test]
fn a_load_that_is_unconfirmed_or_that_a_processor_could_replace_is_repeated() {
    for part in [TRION, XC7Z020] {
        let Some((machine, chip)) = board(part, "") else { return };
        machine.run("fpga,ip=design");
        machine.run("fpga,ip=design");
        assert_eq!(chip.state().loads, 2);
    }
}

#[test]
fn a_reset_takes_the_design_off_a_zynq() {
    for (machine, chip) in with_each_loader(XC7Z020, "reset = true") {
        machine.run("fpga,ip=design");
        assert_eq!(machine.devices(&["state"]), ["free"]);
        assert!(!chip.state().done());
    }
}

#[test]
fn a_chip_that_the_loader_cannot_reset_needs_a_blank_design() {
    let Some((machine, chip)) = board(TRION, "reset = true") else { return };
    machine.run("fpga,ip=design");
    assert_mentions(&machine.host.status().to_string(), &["quarantined", "set `blank`"]);

    let blank = machine.ip("nothing.bit", "00\n01\n");
    machine.configure(
        "jtag",
        &format!("cable = 'digilent'\n{ONE_BOARD}\nreset = true\nblank = {blank:?}"),
    );
    machine.host.devlease(&["uncordon", "fpga:210319A1"]).ok();
    machine.run("fpga,ip=design");
    assert_eq!(machine.devices(&["state"]), ["free"]);
    assert_eq!(chip.state().bitstream, [0, 1]);
}

#[test]
fn every_loader_sends_a_bitstream_from_yosys_and_nextpnr_bit_for_bit() {
    let Some(file) = synthesis::wire() else { return };
    // The file begins with a comment, which is not for the chip.
    let start = file.windows(5).position(|bytes| bytes == b"\xff\xff\xff\xbd\xb3").unwrap();
    for (machine, chip) in with_each_loader(ECP5, "") {
        machine.ip("wire.bit", &file);
        machine.run("fpga,ip=wire,user=ann");
        machine.run("fpga,ip=wire,user=ann");
        assert!(chip.state().bitstream == file[start..], "the chip got other bits");
        assert_eq!(chip.state().loads, 1);

        machine.run("fpga,user=bob");
        assert!(chip.state().restarted, "the next user found the design");

        // No loader notices this.
        machine.ip("cut.bit", &file[..file.len() / 2]);
        assert_mentions(&machine.refusal("fpga,ip=cut,user=bob"), &["did not raise DONE"]);
    }
}

#[test]
fn a_bitstream_from_vivado_arrives_bit_for_bit() {
    let Some(path) = corpus("fpga/bit/spiOverJtag_xc7a35tcpg236.bit") else { return };
    let Some((machine, chip)) = board(XC7A35T, "") else { return };
    let file = fs::read(path).unwrap();
    machine.ip("real.bit", &file);
    machine.run("fpga,ip=real");
    let received = &chip.state().bitstream;
    let (header, bitstream) = file.split_at(file.len() - received.len());
    assert!(header.ends_with(&u32::try_from(received.len()).unwrap().to_be_bytes()));
    assert!(bitstream == received, "the chip got other bits");
}

#[test]
fn a_bitstream_is_never_played_as_jtag_commands_because_of_its_name() {
    let Some(machine) = jtag::machine(ONE_BOARD) else { return };
    machine.ip("a.svf.bin", "SIR 6 TDI (0b);");
    machine.run("fpga,ip=a.svf");
    let [load] = &changes(&machine)[..] else { panic!("not one load") };
    assert!(load.contains("--write-sram") && !load.contains(".svf"), "{load}");
}
