//! The `dfl` vendor with OPAE's real tools, on the sysfs trees of OPAE's own tests.

use std::fs;

use test_bundles::samples::INTERFACE;
use test_bundles::{Run, assert_mentions, corpus, from_source};

use crate::dfl::sample_machine;
use crate::driver::{self, received};

/// One card, under the `dfl` driver and under `intel-fpga`.
const PAC: [&str; 2] = ["tmp-dcp-rc-dfl0_patchset2-nlb0", "tmp-dcp-rc-nlb3"];

#[test]
fn fpgainfo_reports_the_same_address_interface_and_function() {
    let (Some(fpgainfo), Some(trees)) = (from_source("fpgainfo"), corpus("fpga/dfl")) else {
        return;
    };
    for tree in [PAC[0], PAC[1], "dfl_d5005_nlb0"] {
        let (machine, _) = sample_machine(&trees, tree);
        driver::install(&machine, "/fpgainfo", &fpgainfo);
        let ask = |about: &str, key: &str| {
            let report = machine.host.command(machine.path("/fpgainfo")).arg(about).ok();
            let line = report.lines().find(|line| line.starts_with(key)).expect(key);
            line.rsplit(' ').next().unwrap().replace('-', "")
        };
        let theirs =
            [ask("port", "PCIe"), ask("fme", "Pr Interface"), ask("port", "Accelerator GUID")];
        assert_eq!(machine.devices(&["id", "board", "ip"]), [theirs.join(" ")], "in {tree}");
    }
}

#[test]
fn fpgaconf_gives_either_driver_the_files_bitstream() {
    let (Some(fpgaconf), Some(samples)) = (from_source("fpgaconf"), corpus("fpga")) else { return };
    // Intel's sample has one byte of its bitstream left.
    let sample = fs::read(samples.join("gbs/nlb0-69528db6.gbs")).unwrap();
    let bitstream = Vec::from_iter((0..=255).cycle().take(100_000));
    for tree in PAC {
        let (machine, _) = sample_machine(&samples.join("dfl"), tree);
        let ids = "find machine/sys -name compat_id -o -name interface_id";
        machine.host.shell(&format!("echo {INTERFACE} | tee $({ids})")).ok();
        machine.ip("nlb.gbs", [&sample[..sample.len() - 1], &bitstream].concat());
        driver::install(&machine, "/usr/bin/fpgaconf", &fpgaconf);

        machine.tools_will("fail");
        assert_mentions(&machine.refusal("fpga,ip=nlb"), &["Error writing bitstream"]);
        machine.tools_will("work");
        machine.run("fpga,ip=nlb");
        assert!(received(&machine).unwrap() == bitstream, "in {tree}");
        assert_eq!(machine.calls().last().unwrap(), "fpgaconf 0000:05:00.0 nlb.gbs");
    }
}
