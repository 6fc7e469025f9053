//! Xilinx's .bit: tagged texts, then the bitstream, all big-endian.

use allocator_lib::Ip;
use anyhow::{Result, ensure};

use super::{
    BUILT, DESIGN, PARTIAL, PAYLOAD_OFFSET, PAYLOAD_SIZE, Reader, TOOL_VERSION, note, text,
};

pub(super) const MAGIC: &[u8] = b"\x00\x09\x0f\xf0\x0f\xf0\x0f\xf0\x0f\xf0\x00\x00\x01";

/// Whether a file that starts so is the .bit of another maker:
/// Lattice's (`FF 00`, perhaps after `LSCC`), Anlogic's (`# `) or Efinix's (hexadecimal text).
pub(super) fn is_of_another_make(start: &[u8]) -> bool {
    [&b"\xff\x00"[..], b"LSCC", b"# "].iter().any(|magic| start.starts_with(magic))
        || start.iter().all(|byte| byte.is_ascii_hexdigit() || b"\r\n".contains(byte))
}

/// The ECP5 or MachXO that the comments of a Lattice bitstream name: `LFE5U-25F` of
/// `Part: LFE5U-25F-6CABGA381`. Order codes spell the rest in another way.
pub(super) fn lattice_part(reader: &Reader<'_>) -> Result<Option<String>> {
    let start = reader.bytes(0, reader.size.min(1024), "the start")?;
    let comments = start.strip_prefix(b"\xff\x00").and_then(|it| it.split(|b| *b == 0xff).next());
    let mut comments = comments.unwrap_or_default().split(|byte| *byte == 0);
    let part = comments.find_map(|comment| text(comment.strip_prefix(b"Part:")?));
    let part = part.filter(|part| part.starts_with("LFE5") || part.starts_with("LCMXO"));
    Ok(part.and_then(|part| Some(part.rsplit_once('-')?.0.to_owned())))
}

pub(super) fn parse(reader: &Reader<'_>, ip: &mut Ip) -> Result<()> {
    let mut offset = MAGIC.len() as u64;
    let mut texts = [const { None }; 4];
    for (tag, slot) in (b'a'..).zip(&mut texts) {
        let length = u64::from(u16::from_be_bytes(field(reader, offset, tag)?));
        *slot = text(&reader.bytes(offset + 3, length, "the header")?);
        offset += 3 + length;
    }
    let size = u32::from_be_bytes(field(reader, offset, b'e')?);
    let payload = offset + 5;
    ensure!(size > 0, "it is truncated: no bitstream follows its header");
    reader.require(payload, size.into(), "the bitstream")?;

    let [design, part, date, time] = texts;
    let attributes: Vec<&str> = design.iter().flat_map(|design| design.split(';')).collect();
    let attribute = |key| attributes.iter().find_map(|item| item.strip_prefix(key));
    ip.board = part;
    note(ip, DESIGN, attributes.first());
    note(ip, TOOL_VERSION, attribute("Version="));
    note(ip, PARTIAL, attribute("PARTIAL=TRUE").map(|_| true));
    note(ip, BUILT, date.zip(time).map(|(date, time)| format!("{date} {time}")));
    note(ip, PAYLOAD_OFFSET, Some(payload));
    note(ip, PAYLOAD_SIZE, Some(size));
    Ok(())
}

/// The length that follows `tag` at `offset`.
fn field<const N: usize>(reader: &Reader<'_>, offset: u64, tag: u8) -> Result<[u8; N]> {
    let [found] = reader.array(offset, "the header")?;
    ensure!(found == tag, "it is damaged: its header lacks field `{}`", char::from(tag));
    reader.array(offset + 1, "the header")
}
