//! Knows each chip that `openFPGALoader --detect` prints: what is safe to load into it, how it
//! confirms a load, and how it is reset.
//!
//! `--write-sram` is only a wish. The loader writes flash all the same if the chip has nothing
//! else, or if it is a Xilinx part and the file is of a type that it doesn't know.

use std::io::Read;

use allocator_lib::Ip;
use anyhow::{Context, Result, bail, ensure};

use crate::fpga::image;

/// The types of file that the loader's driver for each maker sends to SRAM.
const SRAM_FORMATS: [(&str, &[&str]); 7] = [
    ("altera", &["rbf"]),
    ("anlogic", &["bit"]),
    ("colognechip", &["bit"]),
    ("efinix", &["bit"]),
    ("Gowin", &["fs"]),
    ("lattice", &["bit", "bin"]),
    ("xilinx", &["bit", "bin"]),
];

/// Families whose driver writes flash whatever the file is.
const FLASH_FAMILIES: [&str; 5] = ["MAX 10", "max II", "xcf", "xc2c", "xc9500xl"];

/// The packet that announces a Xilinx bitstream's IDCODE: since Virtex-6, on Spartan-6, and on
/// Spartan-3E. It comes within the first few hundred bytes, unless they are encrypted.
const IDCODE_PACKETS: [&[u8]; 3] = [b"\x30\x01\x80\x01", b"\x31\xc2", b"\x30\x01\xc0\x01"];
const IDCODE_WITHIN: u64 = 1024;

/// Altera's parts by IDCODE, with the length of their boundary scan register and the place of
/// CONF_DONE in it, as OpenOCD lists them.
const CONF_DONE: [(&[u32], usize, usize); 16] = [
    (&[0x020f_10dd], 603, 226),
    (&[0x020f_20dd], 1080, 409),
    (&[0x020f_30dd], 732, 286),
    (&[0x020f_40dd], 1632, 604),
    (&[0x020f_50dd], 1164, 442),
    (&[0x020f_60dd], 1314, 502),
    (&[0x020f_70dd], 1620, 613),
    (&[0x0280_10dd], 260, 229),
    (&[0x0280_20dd, 0x0281_20dd], 494, 463),
    (&[0x0280_30dd, 0x0281_30dd, 0x0282_30dd], 1006, 943),
    (&[0x0280_40dd, 0x0281_40dd], 1495, 1438),
    (&[0x02b0_10dd], 720, 19),
    (&[0x02b0_20dd, 0x02b1_20dd, 0x02b2_20dd], 1104, 19),
    (&[0x02b0_30dd, 0x02b1_30dd], 1488, 19),
    (&[0x02b0_50dd, 0x02b1_50dd], 864, 163),
    (&[0x02d0_20dd], 1485, 19),
];

/// How the loader takes a design off a chip.
#[derive(Debug, PartialEq)]
pub(super) enum Reset {
    /// `--reset` makes it start again, as at power-on.
    Restart,
    /// The same, but the loader does so only where it says so: on an ECP5 since 0.13, and later on
    /// a Nexus. Elsewhere it has to be given the instruction.
    Refresh,
    /// `--reset` is refused, so it takes a load of nothing, which begins by erasing the design.
    Erase,
    /// `--reset` needs a board's name to find the reset pin, or the chip has its design in flash.
    None,
}

/// A programmable chip on a JTAG chain.
#[derive(Debug)]
pub(super) struct Chip<'a> {
    pub(super) maker: &'a str,
    family: &'a str,
    /// The loader's name for its part.
    pub(super) model: &'a str,
    pub(super) idcode: Option<u32>,
    /// The bits in its instruction register.
    ir_length: Option<u32>,
}

impl<'a> Chip<'a> {
    /// The chip at `index`, or else the only one. A processor on the chain has no family.
    pub(super) fn choose(chain: &'a str, index: Option<usize>) -> Result<Self> {
        let all = chain.split("index ").skip(1).enumerate();
        let chosen = all.filter(|(position, _)| index.is_none_or(|index| index == *position));
        let mut chips: Vec<Self> = chosen.filter_map(|(_, text)| Self::parse(text)).collect();
        let families: Vec<&str> = chips.iter().map(|chip| chip.family).collect();
        ensure!(
            families.len() < 2,
            "the JTAG chain has {}: choose one with `chain_index`",
            families.join(" and ")
        );
        chips.pop().context("no FPGA answers on the JTAG chain: check its power, and `cable`")
    }

    fn parse(text: &'a str) -> Option<Self> {
        let field = |key| text.lines().find_map(|line| Some(line.trim().strip_prefix(key)?.trim()));
        let idcode = field("idcode 0x").and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let ir_length = field("irlength").and_then(|digits| digits.parse().ok());
        let (maker, model) = (field("manufacturer")?, field("model").unwrap_or_default());
        Some(Self { maker, family: field("family")?, model, idcode, ir_length })
    }

    fn is_by(&self, makers: &[&str]) -> bool {
        makers.iter().any(|maker| maker.eq_ignore_ascii_case(self.maker))
    }

    fn runs_from_flash(&self) -> bool {
        FLASH_FAMILIES.iter().any(|flash| flash.eq_ignore_ascii_case(self.family))
    }

    /// Whether it has a processor that can load it, whose console is the board's serial port.
    pub(super) fn has_processor(&self) -> bool {
        self.family.starts_with("zynq") || self.family.to_ascii_lowercase().ends_with("soc")
    }

    /// Whether its `.bit` files are text.
    pub(super) fn takes_hex(&self) -> bool {
        self.is_by(&["efinix"])
    }

    /// Whether every version of the loader makes sure that a design runs, and tells of a failure.
    /// Lattice's other chips are only asked for errors, and a file that ends early causes none.
    pub(super) fn loader_checks(&self) -> bool {
        self.is_by(&["Gowin", "colognechip"]) || self.family == "ECP3"
    }

    /// A test in SVF that passes only while the chip has a design, if one is known.
    pub(super) fn done_test(&self) -> Option<String> {
        // The loader gives a ZynqMP's register only the length of its logic's half.
        if self.is_by(&["xilinx"])
            && self.ir_length == Some(6)
            && !self.family.starts_with("zynqmp")
        {
            // The instruction register captures DONE in bit 5, and 01 in its lowest two.
            return Some("SIR 6 TDI (3f) TDO (21) MASK (23);\nSTATE RESET;\n".to_owned());
        }
        if self.is_by(&["lattice"]) {
            // LSC_READ_STATUS gives DONE in bit 8.
            let status = "SDR 32 TDI (00000000) TDO (00000100) MASK (00000100);";
            return Some(format!("SIR 8 TDI (3c);\n{status}\nSTATE RESET;\n"));
        }
        let idcode = self.idcode? & 0x0fff_ffff;
        let &(_, length, place) = CONF_DONE.iter().find(|(parts, ..)| parts.contains(&idcode))?;
        let digits = length.div_ceil(4);
        let done =
            format!("{:0>digits$}", format!("{}{}", 1 << (place % 4), "0".repeat(place / 4)));
        let zeros = "0".repeat(digits);
        // CHECK_STATUS samples the pins.
        Some(format!(
            "SIR 10 TDI (004);\nRUNTEST 125 TCK;\n\
             SDR {length} TDI ({zeros}) TDO ({done}) MASK ({done});\nSTATE RESET;\n"
        ))
    }

    pub(super) fn reset(&self) -> Reset {
        match self.family {
            "MAX 10" => Reset::Restart,
            _ if self.runs_from_flash() => Reset::None,
            family if family.starts_with("zynq") || family.starts_with("spartan3") => Reset::Erase,
            _ if self.is_by(&["xilinx", "altera", "anlogic", "Gowin"]) => Reset::Restart,
            _ if self.is_by(&["lattice"]) => Reset::Refresh,
            _ => Reset::None,
        }
    }

    /// Refuses a load that could reach flash, or that the chip would reject unnoticed.
    pub(super) fn admit(&self, ip: &Ip) -> Result<()> {
        let Self { maker, family, .. } = self;
        if self.runs_from_flash() {
            bail!("loading a {family} would write its flash, which devlease never does");
        }
        let known = SRAM_FORMATS.iter().find(|(name, _)| name.eq_ignore_ascii_case(maker));
        let (_, formats) = known.with_context(|| {
            format!("devlease can't be sure that a load keeps away from a {maker} chip's flash")
        })?;
        ensure!(
            formats.contains(&ip.format.as_str()),
            "this {maker} chip takes .{} files into SRAM, and a .{} file could end up in its flash",
            formats.join(" or ."),
            ip.format
        );
        let mut start = Vec::new();
        image::payload(ip)?.take(IDCODE_WITHIN).read_to_end(&mut start)?;
        match self.idcode.and_then(xilinx_part).zip(part_of_bitstream(&start)) {
            Some((ours, theirs)) if ours != theirs => bail!(
                "it is built for another part (IDCODE {theirs:#x}) than this {family} ({ours:#x})"
            ),
            _ => Ok(()),
        }
    }
}

/// An IDCODE without its revision, if its maker's field is Xilinx's.
fn xilinx_part(idcode: u32) -> Option<u32> {
    (idcode & 0xfff == 0x093).then_some(idcode & 0x0fff_ffff)
}

fn part_of_bitstream(start: &[u8]) -> Option<u32> {
    (0..start.len()).find_map(|at| {
        let value = IDCODE_PACKETS.iter().find_map(|packet| start[at..].strip_prefix(*packet))?;
        xilinx_part(u32::from_be_bytes(*value.first_chunk()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_several_chips_needs_an_index() {
        let chain = "index 0:\n\tmanufacturer xilinx\n\tfamily xcf\n\
                     index 1:\n\tidcode   0x4ba00477\n\ttype     ARM cortex A9\n\
                     index 2:\n\tmanufacturer xilinx\n\tfamily zynq\n";
        let error = |index| Chip::choose(chain, index).unwrap_err().to_string();
        assert_eq!(Chip::choose(chain, Some(2)).unwrap().family, "zynq");
        assert!(error(None).contains("xcf and zynq: choose one with `chain_index`"));
        assert!(error(Some(1)).contains("no FPGA"));
    }

    #[test]
    fn fuzz_openfpgaloader_chain() {
        let seeds = [
            "index 0:\n\tidcode 0x362d093\n\tmanufacturer xilinx\n\tfamily artix\n\tmodel  xc7a35\n\tirlength 6\n",
            "index 0:\n\tidcode 0x20f30dd\n\tmanufacturer altera\n\tfamily cyclone 10 LP\n\tmodel 10CL025\n",
        ];
        devlease_fuzz::seeds(seeds).text(|chain| {
            Chip::choose(chain, None)
                .is_ok_and(|chip| (chip.reset() != Reset::None) & chip.done_test().is_some())
        });
    }

    #[test]
    fn fuzz_bitstream_idcode() {
        let seeds = devlease_fuzz::seeds([b"\xaa\x99\x55\x66\x30\x01\x80\x01\x03\x62\xd0\x93"]);
        seeds.bytes(|start| part_of_bitstream(start).is_some());
    }
}
