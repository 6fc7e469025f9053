//! What the vendors share about IP files: their payloads, the parts they fit, and their names.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use allocator_lib::{Call, Cleared, Device, Ip, Unavailable, Vendor};
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tempfile::TempDir;

use devlease_ip::header;
use devlease_settings::Absolute;

/// Reads the file that a pool's `blank` names, and checks it like any IP.
fn read_blank(vendor: &impl Vendor, Absolute(path): &Absolute) -> Result<Ip> {
    let read = || -> Result<Ip> {
        let mut ip = Ip::new("blank".parse()?, path.clone(), String::new());
        let formats = vendor.capabilities(&Value::Null).formats;
        ensure!(formats.contains(&&*ip.format), "its suffix must be {}", formats.join(" or "));
        header::read(&File::open(path)?, &mut ip)?;
        Ok(ip)
    };
    read().with_context(|| format!("cannot use the pool's `blank`, {}", path.display()))
}

/// Finds fault with a `blank` before a reset does, which would quarantine the card.
pub(super) fn diagnose_blank(vendor: &impl Vendor, blank: Option<&Absolute>) -> Result<()> {
    blank.map_or(Ok(()), |blank| read_blank(vendor, blank).map(drop))
}

/// Resets `device` by loading its pool's `blank`.
pub(super) fn load_blank(
    vendor: &impl Vendor,
    call: &Call,
    device: &Device,
    blank: Option<&Absolute>,
) -> Result<()> {
    let ip = read_blank(vendor, blank.context("set `blank` in the pool")?).map_err(Unavailable)?;
    let unfit = |why| Unavailable(anyhow!("the pool's `blank` does not fit: {why}"));
    vendor.fits(device, &ip).map_err(unfit)?;
    vendor.program(call, device, &ip)?;
    ensure!(vendor.holds(call, device, &ip)? != Some(false), "the card did not take the `blank`");
    Ok(())
}

/// The bitstream that follows the file's header, or all of a file that has none.
pub(super) fn payload(ip: &Ip) -> Result<impl Read + use<>> {
    let number = |key| ip.details.get(key).and_then(|number| number.parse().ok());
    let open = || -> io::Result<_> {
        let mut file = File::open(&ip.path)?;
        file.seek(SeekFrom::Start(number(header::PAYLOAD_OFFSET).unwrap_or(0)))?;
        Ok(file.take(number(header::PAYLOAD_SIZE).unwrap_or(u64::MAX)))
    };
    open().with_context(|| format!("cannot read {}", ip.path.display()))
}

/// Wipes a card's on-chip memory by loading its pool's `blank`. Without one, the load that follows
/// does the same.
pub(super) fn clear_by_load(
    vendor: &impl Vendor,
    call: &Call,
    device: &Device,
    blank: Option<&Absolute>,
) -> Result<Cleared> {
    match blank {
        Some(_) => load_blank(vendor, call, device, blank).map(|()| Cleared::Done),
        None => Ok(Cleared::NeedsLoad(None)),
    }
}

/// A folder for a tool's files, which is private whatever the umask is.
pub(super) fn scratch() -> Result<TempDir> {
    let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
    folder.context("cannot create a temporary folder")
}

/// A path to the file that ends in its format, in lower case, and is safe in a shell command.
/// Tools go by the suffix, and some hand the path to a shell. openFPGALoader plays any file with
/// `.svf` in its path as JTAG commands. It may be a link in `scratch`.
pub(super) fn plain_path(ip: &Ip, scratch: &Path) -> Result<PathBuf> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-+".contains(c);
    let suffix = format!(".{}", ip.format);
    let path = ip.path.to_str().filter(|path| !path.contains(".svf"));
    if path.is_some_and(|path| path.ends_with(&suffix) && path.chars().all(plain)) {
        return Ok(ip.path.clone());
    }
    let link = scratch.join(format!("{}{suffix}", ip.id.as_str().replace(['.', ':'], "_")));
    symlink(&ip.path, &link).with_context(|| format!("cannot create {}", link.display()))?;
    Ok(link)
}

/// Refuses a bitstream that is partial, or for another part than the device's `board`. The
/// board may leave out the package, and the `xc` that some headers have.
pub(super) fn fits_part(device: &Device, ip: &Ip) -> Result<(), String> {
    if ip.details.contains_key(header::PARTIAL) {
        return Err("it is a partial bitstream, and a lease loads the whole FPGA".to_owned());
    }
    let (Some(ours), Some(theirs)) = (&device.board, &ip.board) else { return Ok(()) };
    if allocator_lib::is_same_part(ours, theirs) {
        return Ok(());
    }
    Err(format!("it is built for {theirs}, and this board has a {ours}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fpga::testing::{Host, device, ip};

    #[test]
    fn a_part_matches_with_or_without_its_prefix_package_and_speed() {
        let fits = |ours: &str, theirs: &str| {
            fits_part(&device(Some(ours)), &ip("/a.bit", Some(theirs))).is_ok()
        };
        assert!(fits("XC7A35T", "7a35tcpg236"));
        assert!(fits("xc7a35tcpg236-1", "7a35tcpg236"));
        assert!(fits("xck26", "xck26-sfvc784-2LV-c"));
        assert!(fits("LFE5U-25F-6BG381C", "LFE5U-25F"));
        assert!(!fits("xc7a35tcsg324", "7a35tcpg236"));
        assert!(!fits("xc7a100t", "7a35tcpg236"));
        assert!(!fits("xc6slx4", "6slx45csg324"));
    }

    #[test]
    fn an_awkward_file_name_reaches_a_tool_as_a_plain_link() {
        let host = Host::new();
        let scratch = host.root.path("/");
        let plain = ip("/ip/vadd.aocx", None);
        assert_eq!(plain_path(&plain, &scratch).unwrap(), plain.path);
        let awkward = ip("/my designs/VADD.AOCX", None);
        let link = plain_path(&awkward, &scratch).unwrap();
        assert_eq!(link, scratch.join("vadd.aocx"));
        assert_eq!(link.read_link().unwrap(), awkward.path);
    }
}
