//! Puts bitstreams where the kernel's firmware loader finds them, in the form that it needs.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use allocator_lib::{Ip, files};
use anyhow::{Context, Result, ensure};

use crate::fpga::image;
use allocator_lib::host::Sysroot;

/// The word that ends the padding at the start of a Xilinx bitstream, and how soon it comes.
const SYNC: u32 = 0xaa99_5566;
const SYNC_WITHIN: u64 = 1024;

/// A name in /lib/firmware that leads to one of our files for as long as this lives.
pub(super) struct Link(PathBuf);

impl Link {
    /// Takes over a link that a killed load left behind, but nobody else's file.
    pub(super) fn new(root: &Sysroot, name: &str, target: &Path) -> Result<Self> {
        let folder = root.path("/lib/firmware");
        let link = folder.join(name);
        if link.read_link().is_ok_and(|old| old == target) {
            return Ok(Self(link));
        }
        // The kernel looks in `updates` first.
        for taken in [&link, &folder.join("updates").join(name)] {
            ensure!(
                taken.symlink_metadata().is_err(),
                "{} is in the way: move it, or give the overlay another firmware-name",
                taken.display()
            );
        }
        let made = files::make_dir(link.parent().unwrap_or(&folder), 0o755)
            .and_then(|()| symlink(target, &link));
        made.with_context(|| format!("cannot create {}", link.display()))?;
        Ok(Self(link))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.0) {
            log::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}

/// Writes `ip` to `target` without its header. A Zynq's driver wants little-endian words, as
/// `bootgen` writes them. Vivado's are big-endian, in a `.bin` as in a `.bit`.
pub(super) fn convert(ip: &Ip, target: &Path, for_zynq: bool) -> Result<()> {
    let write = || -> Result<()> {
        // A new file, since somebody may have the old one open.
        let _ = fs::remove_file(target);
        let (mut from, mut to) = (image::payload(ip)?, files::create(target, &[], 0o600)?);
        if for_zynq && is_big_endian(image::payload(ip)?)? {
            swap_words(from, to)
        } else {
            Ok(io::copy(&mut from, &mut to).map(drop)?)
        }
    };
    write().with_context(|| format!("cannot convert {} to {}", ip.path.display(), target.display()))
}

/// Goes by the first sync word.
fn is_big_endian(bitstream: impl Read) -> io::Result<bool> {
    let mut start = Vec::new();
    bitstream.take(SYNC_WITHIN).read_to_end(&mut start)?;
    let orders = [SYNC.to_be_bytes(), SYNC.to_le_bytes()];
    let sync = start.chunks_exact(4).find(|word| orders.iter().any(|order| order == word));
    Ok(sync == Some(&orders[0]))
}

fn swap_words(mut from: impl Read, mut to: impl Write) -> Result<()> {
    let mut block = Vec::new();
    while from.by_ref().take(1 << 16).read_to_end(&mut block)? > 0 {
        ensure!(block.len() % 4 == 0, "its bitstream is not made of 32-bit words");
        block.chunks_exact_mut(4).for_each(<[u8]>::reverse);
        to.write_all(&block)?;
        block.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fpga::testing::Host;

    #[test]
    fn every_word_is_swapped_across_blocks() {
        let mut swapped = Vec::new();
        swap_words(&[0xaa, 0x99, 0x55, 0x66].repeat(20_000)[..], &mut swapped).unwrap();
        assert_eq!(swapped, [0x66, 0x55, 0x99, 0xaa].repeat(20_000));
        assert!(swap_words(&[1, 2, 3, 4, 5][..], Vec::new()).is_err());
    }

    #[test]
    fn a_link_replaces_only_its_own_leftover() {
        let host = Host::new();
        let ours = host.write("/state/image.bin", "ours");
        std::mem::forget(Link::new(&host.root, "kv/a.bin", &ours).unwrap());
        drop(Link::new(&host.root, "kv/a.bin", &ours).unwrap());
        assert!(!host.root.path("/lib/firmware/kv/a.bin").is_symlink());

        let theirs = host.write("/lib/firmware/b.bin", "theirs");
        assert!(Link::new(&host.root, "b.bin", &ours).is_err());
        assert_eq!(fs::read_to_string(theirs).unwrap(), "theirs");
    }

    #[test]
    fn fuzz_zynq_bitstream() {
        devlease_fuzz::seeds([[u32::MAX, SYNC].map(u32::to_be_bytes).concat()]).bytes(|bytes| {
            let mut swapped = Vec::new();
            let is_swapped =
                is_big_endian(bytes).unwrap() && swap_words(bytes, &mut swapped).is_ok();
            assert!(
                !is_swapped || (swapped.len() == bytes.len() && !is_big_endian(&*swapped).unwrap())
            );
            is_swapped
        });
    }
}
