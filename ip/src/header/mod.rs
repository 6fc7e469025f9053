//! Reads what an IP file's header says, without reading the design itself.
//!
//! The constants are the keys of [`Ip::details`]. A key is absent if the file doesn't say.
//! Numbers are decimal, and UUIDs are 32 lower-case hexadecimal digits.

mod aocx;
mod bit;
mod gbs;
#[cfg(test)]
mod tests;
mod xclbin;

use std::fs::File;
use std::os::unix::fs::FileExt;

use allocator_lib::{Ip, printable};
use anyhow::{Result, bail, ensure};

pub use self::xclbin::is_agfi;

/// gbs, bit: where the configuration data starts. In a gbs it runs to the end of the file.
pub const PAYLOAD_OFFSET: &str = "payload_offset";
/// gbs, bit: the length of the configuration data.
pub const PAYLOAD_SIZE: &str = "payload_size";
/// gbs, bit: the name that the design was built under.
pub const DESIGN: &str = "design";
/// aocx, xclbin, bit: the version of the tools that made the file.
pub const TOOL_VERSION: &str = "tool_version";
/// gbs: the fast user clock, in MHz. It may have a fraction.
pub const CLOCK_HIGH: &str = "clock_high_mhz";
/// gbs: the slow user clock, in MHz. It may have a fraction.
pub const CLOCK_LOW: &str = "clock_low_mhz";
/// xclbin: the UUID of the shell's interface.
pub const INTERFACE_UUID: &str = "interface_uuid";
/// xclbin: the timestamp of the shell's feature ROM.
pub const ROM_TIMESTAMP: &str = "rom_timestamp";
/// xclbin: the kernels' names, separated by commas.
pub const KERNELS: &str = "kernels";
/// awsxclbin: the global id of the image.
pub const AGFI: &str = "agfi";
/// bit: `true` for a partial bitstream.
pub const PARTIAL: &str = "partial";
/// bit: the date and time of the build.
pub const BUILT: &str = "built";
/// Any format: the path of the device-tree overlay beside the file. The catalogue sets it.
pub const OVERLAY: &str = "overlay";

/// The longest text that is kept from a header, in characters.
const MAX_TEXT: usize = 1024;

struct Format {
    suffixes: &'static [&'static str],
    magic: &'static [u8],
    parse: fn(&Reader<'_>, &mut Ip) -> Result<()>,
}

const FORMATS: [Format; 4] = [
    Format { suffixes: &["aocx"], magic: aocx::MAGIC, parse: aocx::parse },
    Format { suffixes: &["gbs"], magic: gbs::MAGIC, parse: gbs::parse },
    Format { suffixes: &["xclbin", "awsxclbin"], magic: xclbin::MAGIC, parse: xclbin::parse },
    Format { suffixes: &["bit"], magic: bit::MAGIC, parse: bit::parse },
];

/// Fills in `ip`'s board, identity and details from `file`, which is in `ip.format`. A format
/// that has no header says nothing.
pub fn read(file: &File, ip: &mut Ip) -> Result<()> {
    let Some(format) = FORMATS.iter().find(|f| f.suffixes.contains(&ip.format.as_str())) else {
        return Ok(());
    };
    let reader = Reader { file, size: file.metadata()?.len() };
    let start = reader.bytes(0, reader.size.min(64), "the start")?;
    if start.starts_with(format.magic) {
        return (format.parse)(&reader, ip);
    }
    ensure!(!format.magic.starts_with(&start), "it is truncated: it has {} bytes", reader.size);
    if let Some(other) = FORMATS.iter().find(|other| start.starts_with(other.magic)) {
        bail!("it is no .{} file: it starts like a .{} file", ip.format, other.suffixes[0]);
    }
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer: run `git lfs pull` where it came from"
    );
    if ip.format == "bit" && bit::is_of_another_make(&start) {
        ip.board = bit::lattice_part(&reader)?;
        return Ok(());
    }
    bail!("it is no .{} file: it lacks that format's signature", ip.format)
}

/// Reads parts of a file, each checked against the file's length.
struct Reader<'a> {
    file: &'a File,
    size: u64,
}

impl Reader<'_> {
    /// No part of a real header comes near this.
    const MAX_PART: u64 = 1 << 20;

    fn require(&self, offset: u64, length: u64, what: &str) -> Result<()> {
        let end = offset.saturating_add(length);
        ensure!(
            end <= self.size,
            "it is truncated: {what} ends at byte {end}, and the file has {}",
            self.size
        );
        Ok(())
    }

    fn bytes(&self, offset: u64, length: u64, what: &str) -> Result<Vec<u8>> {
        self.require(offset, length, what)?;
        ensure!(length <= Self::MAX_PART, "it is damaged: {what} is longer than 1 MiB");
        let mut bytes = vec![0; usize::try_from(length)?];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    fn array<const N: usize>(&self, offset: u64, what: &str) -> Result<[u8; N]> {
        self.require(offset, N as u64, what)?;
        let mut bytes = [0; N];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}

/// The text before the first NUL, made safe to print, unless there is none.
fn text(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next()?);
    let text: String = printable(text.trim()).chars().take(MAX_TEXT).collect();
    (!text.is_empty()).then_some(text)
}

fn note(ip: &mut Ip, key: &str, value: Option<impl ToString>) {
    ip.details.extend(value.map(|value| (key.to_owned(), value.to_string())));
}
