//! OPAE's .gbs: a signature, a JSON description and the partial bitstream.

use allocator_lib::Ip;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{CLOCK_HIGH, CLOCK_LOW, DESIGN, PAYLOAD_OFFSET, PAYLOAD_SIZE, Reader, note, text};

pub(super) const MAGIC: &[u8] = b"XeonFPGA\xb7GBSv001";

/// Real descriptions take about a kilobyte, and a parsed one up to a hundred times its size.
const MAX_DESCRIPTION: u64 = 64 << 10;

pub(super) fn parse(reader: &Reader<'_>, ip: &mut Ip) -> Result<()> {
    let length = u64::from(u32::from_le_bytes(reader.array(16, "the header")?));
    let json = reader.bytes(20, length, "the description")?;
    ensure!(length <= MAX_DESCRIPTION, "it is damaged: its description is longer than 64 KiB");
    let payload = 20 + length;
    ensure!(reader.size > payload, "it is truncated: no bitstream follows its header");

    let description: Value =
        serde_json::from_slice(&json).context("it is damaged: its description is not JSON")?;
    let image = &description["afu-image"];
    let accelerator = &image["accelerator-clusters"][0];
    ip.board = Some(uuid(image, "interface-uuid")?);
    ip.identity = Some(uuid(accelerator, "accelerator-type-uuid")?);
    note(ip, DESIGN, accelerator["name"].as_str().and_then(|name| text(name.as_bytes())));
    // Before timing closure a clock reads "auto", which sets nothing.
    note(ip, CLOCK_HIGH, image["clock-frequency-high"].as_f64().filter(|mhz| *mhz > 0.0));
    note(ip, CLOCK_LOW, image["clock-frequency-low"].as_f64().filter(|mhz| *mhz > 0.0));
    note(ip, PAYLOAD_OFFSET, Some(payload));
    note(ip, PAYLOAD_SIZE, Some(reader.size - payload));
    Ok(())
}

/// A UUID as sysfs prints it.
fn uuid(object: &Value, key: &str) -> Result<String> {
    let digits = object[key].as_str().unwrap_or_default().replace('-', "").to_lowercase();
    let valid = digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    ensure!(valid, "it is damaged: its description has no valid {key}");
    Ok(digits)
}
