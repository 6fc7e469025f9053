//! One file that a user hands over, as `--ip` and `devlease load` do.
//!
//! The user's own process copies it into sealed memory. So root opens no path of theirs and waits for no
//! file system of theirs, the next build can't change it, and it goes with the last process that has it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use allocator_lib::{Catalogue, Ip, IpId, PoolName};
use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::index::{self, Index};
use crate::{FileCatalogue, Signature, folder, signature, stream};

/// With these, nobody can change a file in memory.
const SEALS: SealFlags = SealFlags::WRITE.union(SealFlags::GROW).union(SealFlags::SHRINK);

/// The most that is kept of a file's name, from its end.
const MAX_NAME: usize = 100;

/// A copy of a user's file that nobody can change.
#[derive(Debug, Clone)]
pub struct HandedFile {
    name: IpId,
    copy: Arc<File>,
    signatures: Vec<Signature>,
}

impl HandedFile {
    /// Copies the file at `path`, with the rights of this process.
    pub fn read(path: &Path, max_size: u64) -> Result<Self> {
        let read = || {
            let (original, metadata) = Index { dir: Default::default(), max_size }.open(path)?;
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let mut copy = File::from(memfd_create("ip", flags)?);
            index::settle(&metadata);
            io::copy(&mut (&original).take(metadata.len()), &mut copy)?;
            ensure!(
                index::stamp(&original.metadata()?) == index::stamp(&metadata),
                "it changed while it was read: try again once it is complete"
            );
            fcntl_add_seals(&copy, SEALS)?;
            Ok(Self {
                name: name_of(path)?,
                copy: Arc::new(copy),
                signatures: signature::beside(path),
            })
        };
        // As text, since no advice to be root should follow from a file that the user can't read.
        read().map_err(|error| anyhow::anyhow!("cannot use {path:?}: {error:#}"))
    }

    /// The copy that another process has [read](Self::read) and sent.
    pub fn received(
        name: IpId,
        signatures: Vec<Signature>,
        descriptor: Option<OwnedFd>,
    ) -> Result<Self> {
        let is_sealed = |fd: &OwnedFd| fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SEALS));
        let theirs =
            descriptor.filter(is_sealed).context("no sealed copy of the file came with it")?;
        // The sender can move the position of its own.
        let copy = File::open(format!("/proc/self/fd/{}", theirs.as_raw_fd()))?;
        Ok(Self { name, copy: Arc::new(copy), signatures })
    }

    /// What requests, leases and the history call it. Its suffix sets it apart from the operator's IP.
    pub fn name(&self) -> &IpId {
        &self.name
    }

    /// The signatures that lay beside it, which are sent along.
    pub fn signatures(&self) -> &[Signature] {
        &self.signatures
    }
}

impl AsFd for HandedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.copy.as_fd()
    }
}

/// A file's name, with a dash for each character that the name of an IP can't have.
fn name_of(path: &Path) -> Result<IpId> {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "._+".contains(c) { c } else { '-' };
    let name: String =
        path.file_name().unwrap_or_default().to_string_lossy().chars().map(plain).collect();
    let name = &name[name.len().saturating_sub(MAX_NAME)..];
    let prefix = if name.starts_with(|c: char| c.is_ascii_alphanumeric()) { "" } else { "ip" };
    Ok(format!("{prefix}{name}").parse()?)
}

/// The operator's catalogue, and before it one handed file.
#[derive(Debug)]
pub struct HandedCatalogue {
    operator: FileCatalogue,
    file: HandedFile,
    sha256: OnceLock<String>,
}

impl HandedCatalogue {
    /// Whether a pool may load `file` is for the allocator to say.
    pub fn new(operator: FileCatalogue, file: HandedFile) -> Self {
        Self { operator, file, sha256: OnceLock::new() }
    }

    fn sha256(&self) -> Result<String> {
        if let Some(known) = self.sha256.get() {
            return Ok(known.clone());
        }
        let (mut copy, index) = (&*self.file.copy, &self.operator.index);
        index.check(&copy.metadata()?)?;
        copy.rewind()?;
        let sha256 = stream::copy(copy, io::sink(), index.max_size, |_| ())?;
        Ok(self.sha256.get_or_init(|| sha256).clone())
    }
}

impl Catalogue for HandedCatalogue {
    fn find(&self, id: &IpId, pool: &PoolName, formats: &[&str]) -> Result<Vec<Ip>> {
        if *id != self.file.name {
            return self.operator.find(id, pool, formats);
        }
        let format = folder::split(id.as_str()).1;
        ensure!(format != folder::OVERLAY, "an overlay would change the host's device tree");
        ensure!(
            folder::takes(formats, &format),
            "pool \"{pool}\" loads only .{} files",
            formats.join(" and .")
        );
        let path = format!("/proc/self/fd/{}", self.file.copy.as_raw_fd());
        let mut ip = Ip::new(id.clone(), path.into(), self.sha256()?);
        ip.format = format;
        Ok(vec![self.operator.accept(ip, &self.file.copy, &self.file.signatures, formats)?])
    }

    fn admit_builtin(&self, id: &IpId) -> Result<()> {
        self.operator.admit_builtin(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_file_name_gives_a_name_that_keeps_the_suffix() {
        let name = |path: &str| name_of(path.as_ref()).unwrap().to_string();
        assert_eq!(name("./build/Top Level (2).BIT"), "top-level--2-.bit");
        assert_eq!(name("größe;v=1.bin"), "gr--e-v-1.bin");
        assert_eq!(name(".bit"), "ip.bit");
        assert_eq!(name(&("x".repeat(250) + ".fs")), "x".repeat(MAX_NAME - 3) + ".fs");
    }

    #[test]
    fn only_a_sealed_copy_is_taken_from_another_process() {
        let take =
            |fd: Option<OwnedFd>| HandedFile::received("top.bit".parse().unwrap(), vec![], fd);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "design").unwrap();
        let unsealed = memfd_create("ip", MemfdFlags::ALLOW_SEALING).unwrap();
        for changeable in [None, Some(file.reopen().unwrap().into()), Some(unsealed)] {
            assert!(take(changeable).is_err());
        }
        let sealed = HandedFile::read(file.path(), 6).unwrap().as_fd().try_clone_to_owned().ok();
        assert_eq!(io::read_to_string(&*take(sealed).unwrap().copy).unwrap(), "design");
    }
}
