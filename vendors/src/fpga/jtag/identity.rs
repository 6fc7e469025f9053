//! Checks that the chip on a board is the one that the config says. Bitstreams are chosen by the
//! config, so a wrong serial number there would send a design to a board that it can damage.

use anyhow::{Result, bail};

use super::config::Board;

/// How each maker's parts begin, with the loader's name for the maker.
const MAKERS: [(&str, &[&str]); 4] = [
    ("xilinx", &["xc", "xa7", "xazu", "xq7", "7a", "7k", "7s", "7v", "7z", "6s"]),
    ("lattice", &["lfe", "lcmxo", "lifcl", "lfd2nx", "lfcpnx"]),
    ("altera", &["ep2", "ep3", "ep4", "10cl", "5c"]),
    ("gowin", &["gw1", "gw2", "gw5"]),
];

/// The loader may leave out an IDCODE's highest digit, which is the chip's revision.
const WITHOUT_REVISION: u32 = 0x0fff_ffff;

/// Refuses a chip that is surely not `board`'s. `model` is the loader's name for its IDCODE.
pub(super) fn check(board: &Board, maker: &str, model: &str, idcode: Option<u32>) -> Result<()> {
    let expected = match (board.idcode, &board.board) {
        (Some(ours), _) if idcode.is_some_and(|it| (it ^ ours) & WITHOUT_REVISION != 0) => {
            format!("the IDCODE {ours:#010x}")
        }
        (None, Some(part)) if differs(part, maker, model) => format!("the part {part}"),
        _ => return Ok(()),
    };
    bail!(
        "the config gives {} {expected}, but its chip is {maker}'s {model} (IDCODE {:#010x}). \
         Correct the board's entry, or plug in the right board",
        board.serial,
        idcode.unwrap_or_default()
    )
}

fn differs(part: &str, maker: &str, model: &str) -> bool {
    let [part, model] = [part, model].map(|name| name.trim().to_ascii_lowercase());
    let is_its = |(_, starts): &&(_, &[&str])| starts.iter().any(|start| part.starts_with(start));
    let Some((ours, _)) = MAKERS.iter().find(is_its) else { return false };
    let die = if *ours == "xilinx" { xilinx_die } else { ecp5_die };
    !ours.eq_ignore_ascii_case(maker) || die(&part).zip(die(&model)).is_some_and(|(a, b)| a != b)
}

/// A Xilinx part's series and size: `7a35` of `xc7a35tcpg236`, and `zu3` of `xczu3cg/eg`.
fn xilinx_die(part: &str) -> Option<&str> {
    let part = ["xc", "xa", "xq"].iter().find_map(|grade| part.strip_prefix(grade)).unwrap_or(part);
    let rest = part.trim_start_matches(|c: char| c.is_ascii_digit());
    let size = rest.trim_start_matches(|c: char| c.is_ascii_alphabetic());
    let after = size.trim_start_matches(|c: char| c.is_ascii_digit());
    // A Kria module has a ZynqMP, and some loaders call it that.
    (after != size && !part.starts_with("k2")).then(|| &part[..part.len() - after.len()])
}

/// An ECP5's size. The 12F and the 25F are one die, and differ only in the revision's digit.
fn ecp5_die(part: &str) -> Option<&str> {
    let size = part.strip_prefix("lfe5u")?.split('-').nth(1)?.get(..2)?;
    Some(if size == "12" { "25" } else { size })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_differs_from_the_loaders_name_only_in_its_maker_or_its_die() {
        for (part, maker, model) in [
            ("XC7A35TCPG236-1", "xilinx", "xc7a35"),
            ("7a100t", "xilinx", "xc7a100"),
            ("xa7s15", "xilinx", "xc7s15ftgb196-1"),
            ("xczu3eg-sbva484", "xilinx", "xczu3cg/eg"),
            ("xck26", "xilinx", "xczu5ev"),
            ("LFE5U-12F-6BG381C", "lattice", "LFE5UM-25"),
            ("10CL006", "altera", "EP3C5/EP3C10/EP4CE6/EP4CE10"),
            ("GW1NR-LV9QN88", "Gowin", "GW1N(R)-9C"),
            ("arty", "xilinx", "xc7a35"),
        ] {
            assert!(!differs(part, maker, model), "{part}");
        }
        for (part, maker, model) in [
            ("xc7a100t", "xilinx", "xc7a35"),
            ("xc6slx4", "xilinx", "xc6slx45"),
            ("xc7a50t", "xilinx", "xc7s50"),
            ("LFE5U-85F", "lattice", "LFE5U-45"),
            ("xc7a35t", "lattice", "LFE5U-45"),
        ] {
            assert!(differs(part, maker, model), "{part}");
        }
    }

    #[test]
    fn fuzz_part_names() {
        devlease_fuzz::texts(["xc7a35tcsg324", "xc7a35", "LFE5U-25F"], |[part, model, other]| {
            !differs(part, "xilinx", model) & !differs(other, "lattice", "lfe5u-12")
        });
    }
}
