//! The parsers, on well-formed, real and damaged files.

use std::io::Write;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use rustix::fs::{MemfdFlags, memfd_create};
use test_bundles::{corpus, samples};

use super::*;

fn parse(name: &str, bytes: &[u8]) -> Result<Ip> {
    let mut file = File::from(memfd_create("ip", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    let mut ip = Ip::new("test".parse()?, name.into(), String::new());
    read(&file, &mut ip).map(|()| ip)
}

fn refusal(name: &str, bytes: &[u8]) -> String {
    format!("{:#}", parse(name, bytes).unwrap_err())
}

fn xclbin(mode: u8) -> Vec<u8> {
    samples::xclbin("xilinx_u250", [0xab; 16], mode)
}

fn one_of_each() -> [(&'static str, Vec<u8>); 4] {
    [
        ("a.aocx", samples::aocx("de5a_net", "ABC123", "design")),
        ("a.gbs", samples::gbs("69528DB6-EB31-577A-8C36-68F9FAA081F6", samples::AFU)),
        ("a.xclbin", xclbin(1)),
        ("a.bit", samples::bit("7z020clg400")),
    ]
}

#[track_caller]
fn assert_says(ip: &Ip, board: Option<&str>, identity: Option<&str>, details: &[(&str, &str)]) {
    assert_eq!((ip.board.as_deref(), ip.identity.as_deref()), (board, identity));
    for (key, value) in details {
        assert_eq!(ip.details.get(*key).map(String::as_str), Some(*value), "{key}");
    }
}

#[test]
fn each_format_gives_its_board_and_identity() {
    let [aocx, gbs, xclbin, bit] = one_of_each().map(|(name, bytes)| parse(name, &bytes).unwrap());
    assert_says(&aocx, Some("de5a_net"), Some("abc123"), &[(TOOL_VERSION, "18.1.0.625")]);
    assert_says(&gbs, Some(samples::INTERFACE), Some(samples::AFU), &[(CLOCK_HIGH, "312.5")]);
    assert!(!gbs.details.contains_key(CLOCK_LOW));
    assert_says(&xclbin, Some("xilinx_u250"), Some(&"ab".repeat(16)), &[(KERNELS, "vadd")]);
    assert_says(&bit, Some("7z020clg400"), None, &[(PARTIAL, "true"), (DESIGN, "top")]);
}

#[test]
fn a_file_cut_at_any_byte_is_called_truncated() {
    for (name, bytes) in one_of_each() {
        for length in 0..bytes.len() {
            let refusal = refusal(name, &bytes[..length]);
            assert!(refusal.contains("truncated"), "{name} at {length}: {refusal}");
        }
    }
}

#[test]
fn a_foreign_file_is_named_for_what_it_is() {
    for (name, _) in one_of_each() {
        for (other, bytes) in one_of_each().iter().filter(|(other, _)| *other != name) {
            assert!(refusal(name, bytes).contains(&format!("starts like a {}", &other[1..])));
        }
        assert!(refusal(name, b"<html>Sign in</html>").contains("lacks that format's signature"));
        assert!(refusal(name, b"version https://git-lfs.github.com/spec/v1").contains("Git LFS"));
    }
    assert!(refusal("a.aocx", &samples::elf(&[(".text", b"code")])).contains("names no board"));
    assert!(refusal("a.awsxclbin", &xclbin(1)).contains("names no AGFI"));
}

#[test]
fn emulation_builds_are_refused() {
    assert!(refusal("a.aocx", &samples::aocx("EmulatorDevice", "1", "x")).contains("emulation"));
    assert!(refusal("a.aocx", &samples::elf(&[(".acl.board", b"a10")])).contains("no FPGA image"));
    for mode in 4..=6 {
        assert!(refusal("a.xclbin", &xclbin(mode)).contains("emulation"));
    }
}

#[test]
fn other_makers_bitstreams_are_taken_without_a_board() {
    for bytes in [&b"\xff\x00Part: LFE5U\0"[..], b"LSCC\xff\x00", b"# Tang Dynasty\n", b"56\n65\n"]
    {
        assert_says(&parse("a.bit", bytes).unwrap(), None, None, &[]);
    }
    assert_says(&parse("a.rbf", b"anything").unwrap(), None, None, &[]);
}

#[test]
fn a_lattice_bitstream_names_its_part_without_speed_and_package() {
    let bytes = b"\xff\x00Design name: a.ncd\0Part: LFE5U-25F-6CABGA381\0\xff\xff\xff\xbd\xb3";
    assert_says(&parse("a.bit", bytes).unwrap(), Some("LFE5U-25F"), None, &[]);
}

#[test]
fn real_files_give_what_an_independent_parser_read() {
    let Some(corpus) = corpus("fpga") else { return };
    let check = |name: &str, board, identity, details: &[(&str, &str)]| {
        let bytes = std::fs::read(corpus.join(name)).unwrap();
        assert_says(&parse(name, &bytes).unwrap(), board, identity, details);
        assert!(refusal(name, &bytes[..bytes.len() - 1]).contains("truncated"), "{name}");
    };
    check("gbs/nlb0-69528db6.gbs", Some(samples::INTERFACE), Some(samples::AFU), &[]);
    check(
        "gbs/nlb3-ce489693.gbs",
        Some("ce48969398f05f33946d560708be108a"),
        Some("f7df405cbd7acf7222f144b0b93acd18"),
        &[(CLOCK_HIGH, "312"), (CLOCK_LOW, "156"), (PAYLOAD_OFFSET, "356"), (DESIGN, "nlb_400")],
    );
    check(
        "xclbin/vck190-valid.xclbin",
        Some("xilinx.com_xd_xilinx_vck190_base_202410_1_202410_1"),
        Some("6c41dbdb206ea151629a9ed6a37c9061"),
        &[(TOOL_VERSION, "2.16.0")],
    );
    check("xclbin/pynq-default.xclbin", None, Some("5fc9fd7e642c4b41a7625ee6f5f7ac29"), &[]);
    check(
        "xclbin/aws-f1-vadd-2018.3.awsxclbin",
        None,
        Some("c1087066d39e48c8917a719a3e2e28aa"),
        &[(AGFI, "agfi-046565baf5ce48c86"), (KERNELS, "vector_add")],
    );
    check("xclbin/aws-f1-vadd-old.awsxclbin", None, None, &[(AGFI, "agfi-05f652c8a09435190")]);
    check(
        "bit/spiOverJtag_xc7a35tcpg236.bit",
        Some("7a35tcpg236"),
        None,
        &[(PAYLOAD_OFFSET, "121"), (PAYLOAD_SIZE, "276412"), (BUILT, "2025/05/10 08:15:37")],
    );
    check(
        "bit/spiOverJtag_xc6slx9tqg144.bit",
        Some("6slx9tqg144"),
        None,
        &[(PAYLOAD_OFFSET, "103")],
    );
}

/// Overwrites with any bytes, or with all ones, which make the largest lengths and offsets.
fn damage() -> impl Strategy<Value = Vec<(Index, Vec<u8>)>> {
    let bytes = prop_oneof![
        prop::collection::vec(any::<u8>(), 1..8),
        prop::collection::vec(Just(0xff), 1..9)
    ];
    prop::collection::vec((any::<Index>(), bytes), 1..6)
}

fn assert_sound(ip: &Ip, size: usize) {
    let mut texts = ip.details.values().chain(&ip.board).chain(&ip.identity);
    assert!(texts.all(|text| !text.contains(char::is_control)), "{ip:?}");
    let number = |key| ip.details.get(key).map_or(0, |n| n.parse().unwrap());
    assert!(number(PAYLOAD_OFFSET) + number(PAYLOAD_SIZE) <= size);
}

proptest! {
    #![proptest_config(Config {
        cases: 3000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn damage_gives_a_reason_or_a_sound_result(damage in damage()) {
        for (name, mut bytes) in one_of_each() {
            for (at, patch) in &damage {
                let at = at.index(bytes.len());
                bytes[at..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = *new);
            }
            match parse(name, &bytes) {
                Err(error) => prop_assert!(error.to_string().starts_with("it "), "{name}: {error}"),
                Ok(ip) => assert_sound(&ip, bytes.len()),
            }
        }
    }
}

#[test]
fn an_outsize_description_is_refused_unparsed() {
    let length = (64 << 10) + 1_u32;
    let bytes = [gbs::MAGIC, &length.to_le_bytes(), &[b' '; 70_000]].concat();
    assert!(refusal("a.gbs", &bytes).contains("longer than 64 KiB"));
}

fn search(name: &str, seeds: devlease_fuzz::Seeds) {
    seeds.bytes(|bytes| parse(name, bytes).inspect(|ip| assert_sound(ip, bytes.len())).is_ok());
}

#[test]
fn fuzz_aocx() {
    search("a.aocx", devlease_fuzz::seeds([samples::aocx("de5a_net", "ABC123", "design")]));
}

#[test]
fn fuzz_gbs() {
    let seed = samples::gbs(samples::INTERFACE, samples::AFU);
    search("a.gbs", devlease_fuzz::seeds([seed]).and_corpus(&["fpga/gbs"]));
}

#[test]
fn fuzz_xclbin() {
    search("a.xclbin", devlease_fuzz::seeds([xclbin(1)]).and_corpus(&["fpga/xclbin"]));
}

#[test]
fn fuzz_bit() {
    let lattice = b"\xff\x00Part: LFE5U-25F-6CABGA381\0\xff".to_vec();
    let seeds = devlease_fuzz::seeds([samples::bit("7z020clg400"), lattice]);
    search("a.bit", seeds.and_corpus(&["fpga/bit"]));
}
