//! Device-tree overlays: what one asks the kernel to load, and applying it through configfs.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use allocator_lib::{Ip, files};
use anyhow::{Context, Result, ensure};

use crate::fpga::sysfs;
use allocator_lib::host::Sysroot;
use devlease_ip::header;

const FOLDER: &str = "/sys/kernel/config/device-tree/overlays";

/// The largest overlay that configfs takes.
const MAX_BYTES: u64 = 1 << 20;

/// The one overlay that devlease keeps for a manager.
pub(super) struct Overlay(PathBuf);

impl Overlay {
    pub(super) fn new(root: &Sysroot, manager: &str) -> Self {
        Self(root.path(FOLDER).join(format!("devlease-{manager}")))
    }

    pub(super) fn supported(root: &Sysroot) -> bool {
        root.path(FOLDER).is_dir()
    }

    /// Newer kernels of Xilinx's say `applied` after a failure too, but all of them empty `path`.
    pub(super) fn applied(&self) -> bool {
        sysfs::value(self.0.join("status")).as_deref() == Some("applied")
            && sysfs::value(self.0.join("path")).is_some()
    }

    /// Applies the firmware file `name`. Xilinx's kernel accepts the write even if that fails.
    pub(super) fn apply(&self, name: &str) -> Result<()> {
        files::make_dir(&self.0, 0o755)
            .with_context(|| format!("cannot create {}", self.0.display()))?;
        sysfs::write(&self.0.join("path"), name)?;
        ensure!(self.applied(), "the kernel did not apply the overlay: see dmesg");
        Ok(())
    }

    /// Unbinds the drivers of the old design, which would otherwise outlive their hardware.
    pub(super) fn remove(&self) -> Result<()> {
        match fs::remove_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.with_context(|| format!("cannot remove {}", self.0.display())),
        }
    }
}

/// The overlay that goes with `ip`, if it has one.
pub(super) fn of(ip: &Ip) -> Result<Option<Vec<u8>>> {
    let Some(path) = ip.details.get(header::OVERLAY) else { return Ok(None) };
    let mut blob = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut blob));
    let size = read.with_context(|| format!("cannot read {path}"))?;
    ensure!(size as u64 <= MAX_BYTES, "{path} is larger than an overlay's 1 MiB");
    Ok(Some(blob))
}

/// The bitstream that the kernel will look for when it applies the overlay, if it names one.
pub(super) fn firmware_name(blob: &[u8]) -> Result<Option<String>> {
    let found = property(blob, b"firmware-name").context("it is not a compiled device tree")?;
    let Some(name) = found.map(|value| String::from_utf8_lossy(until_nul(value))) else {
        return Ok(None);
    };
    let inside = Path::new(&*name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(inside && !name.is_empty(), "its firmware-name {name:?} is outside /lib/firmware");
    Ok(Some(name.into_owned()))
}

/// The first property called `wanted`, or `None` for a damaged blob. The format is chapter 5 of
/// the Devicetree Specification.
fn property<'a>(blob: &'a [u8], wanted: &[u8]) -> Option<Option<&'a [u8]>> {
    const MAGIC: usize = 0xd00d_feed;
    const BEGIN_NODE: usize = 1;
    const END_NODE: usize = 2;
    const PROPERTY: usize = 3;
    const NOP: usize = 4;
    const END: usize = 9;
    let word = |at: usize| Some(u32::from_be_bytes(*blob.get(at..)?.first_chunk()?) as usize);
    if word(0)? != MAGIC || word(4)? > blob.len() {
        return None;
    }
    let (mut at, names) = (word(8)?, blob.get(word(12)?..)?);
    loop {
        at += match word(at)? {
            BEGIN_NODE => 4 + (until_nul(blob.get(at + 4..)?).len() + 1).next_multiple_of(4),
            PROPERTY => {
                let value = blob.get(at + 12..)?.get(..word(at + 4)?)?;
                // A name is read no further than `wanted` goes, since all may share one endless name.
                let rest = names.get(word(at + 8)?..)?.strip_prefix(wanted);
                if rest.is_some_and(|rest| rest.first().is_none_or(|byte| *byte == 0)) {
                    return Some(Some(value));
                }
                12 + value.len().next_multiple_of(4)
            }
            END_NODE | NOP => 4,
            END => return Some(None),
            _ => return None,
        };
    }
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// A tree of one node with one property.
    pub(in super::super) fn blob(name: &str, value: &str) -> Vec<u8> {
        let words = |words: &[usize]| -> Vec<u8> {
            words.iter().flat_map(|&word| u32::try_from(word).unwrap().to_be_bytes()).collect()
        };
        let mut tree = words(&[1, 0, 3, value.len() + 1, 0]);
        tree.extend(value.bytes());
        tree.resize((tree.len() + 1).next_multiple_of(4), 0);
        tree.extend(words(&[2, 9]));
        let names = 56 + tree.len();
        let mut blob = words(&[0xd00d_feed, names + name.len() + 1, 56, names, 40, 17, 16]);
        blob.resize(56, 0);
        [&blob, &tree, name.as_bytes(), b"\0"].concat()
    }

    #[test]
    fn an_overlay_names_its_bitstream_or_none() {
        let name = |property, value| firmware_name(&blob(property, value));
        assert_eq!(name("firmware-name", "kv/a.bit.bin").unwrap().unwrap(), "kv/a.bit.bin");
        assert_eq!(name("firmware-names", "a.bin").unwrap(), None);
        assert_eq!(name("compatible", "generic-uio").unwrap(), None);
        assert!(
            name("firmware-name", "../../etc/x").is_err() && name("firmware-name", "/x").is_err()
        );
        assert!(firmware_name(b"/dts-v1/;\n/plugin/;\n").is_err());
    }

    #[test]
    fn fuzz_overlay() {
        devlease_fuzz::seeds([blob("firmware-name", "kv/vadd.bit.bin")]).bytes(|blob| {
            let Ok(Some(name)) = firmware_name(blob) else { return false };
            assert!(!name.starts_with('/') && !name.split('/').any(|part| part == ".."));
            true
        });
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_damaged_overlay_never_names_a_file_elsewhere(at in 0..100_usize, byte: u8) {
            let mut blob = blob("firmware-name", "a/../vadd.bit.bin");
            blob[at] = byte;
            if let Ok(Some(name)) = firmware_name(&blob) {
                prop_assert!(!name.starts_with('/') && !name.split('/').any(|part| part == ".."));
            }
        }
    }
}
