//! Brings one file of a known hash into the cache, with its signature.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allocator_lib::files;
use anyhow::{Context, Result, ensure};

use super::index::Index;
use super::signature::{self, Signature, Signers};
use super::stream::{self, Progress};
use super::transfer::{Failure, Task, Transfer};
use super::{folder, lock};

/// A file on a server.
#[derive(Debug, Clone)]
pub(super) struct Download {
    /// Its place in the cache. Vendors' tools go by its suffix.
    pub(super) path: PathBuf,
    pub(super) sha256: String,
    task: Task,
    /// Where its signatures may be.
    signatures: Vec<Task>,
}

/// One build on a server.
#[derive(Debug, Clone)]
pub(super) struct RemoteBuild {
    /// Where it is, for people.
    pub(super) place: String,
    pub(super) file: Download,
    pub(super) overlay: Option<Download>,
    /// The digest of its artifact.
    pub(super) digest: Option<String>,
}

impl Download {
    pub(super) fn new(
        dir: &Path,
        (sha256, format): (&str, &str),
        task: Task,
        signatures: Vec<Task>,
    ) -> Self {
        let path = dir.join(format!("{sha256}.{format}"));
        Self { path, sha256: sha256.to_owned(), task, signatures }
    }

    pub(super) fn format(&self) -> String {
        folder::candidate(&self.path).format
    }

    /// Whether the server may have a signature of it.
    pub(super) fn may_be_signed(&self) -> bool {
        !self.signatures.is_empty()
    }

    /// Refuses a file with any other hash than the expected one.
    pub(super) fn verify(&self, sha256: &str) -> Result<()> {
        let wanted = &self.sha256;
        let (witness, advice) = match self.task {
            Task::Get(_) => ("configuration", "correct that only if you trust the new file"),
            _ => ("artifact's manifest", "have the registry's operator check its storage"),
        };
        ensure!(
            sha256 == wanted,
            "its sha256 is {sha256}, and the {witness} says {wanted}: {advice}"
        );
        Ok(())
    }

    /// Refuses a cached file that is missing or damaged.
    pub(super) fn check(&self, index: &Index) -> Result<()> {
        self.verify(&index.sha256(&self.path)?)
    }

    pub(super) fn check_signature(&self, signers: &Signers) -> Result<()> {
        signers.check(&self.sha256, &signature::beside(&self.path))
    }

    /// Downloads what the cache lacks. Of many that ask at once, one downloads.
    pub(super) fn obtain(
        &self,
        transfer: &Transfer,
        index: &Index,
        signers: &Signers,
        progress: Progress<'_>,
    ) -> Result<()> {
        let is_signed = || self.check_signature(signers).is_ok();
        if self.check(index).is_ok() && is_signed() {
            return Ok(());
        }
        let _turn = lock::acquire(&self.path.with_extension("lock"), transfer.deadline)?;
        // A file that would be refused isn't worth its download.
        if !is_signed() {
            self.fetch_signature(transfer, signers)?;
        }
        if self.check(index).is_err() {
            self.fetch(transfer, index.max_size, progress)?;
        }
        self.check(index)
    }

    fn fetch_signature(&self, transfer: &Transfer, signers: &Signers) -> Result<()> {
        let (mut found, mut problem) = (Vec::new(), None);
        for task in &self.signatures {
            match transfer.receive_up_to(task, signature::MAX_SIZE) {
                Ok(bytes) if signers.check(&self.sha256, &[Signature::new(&bytes)]).is_ok() => {
                    let [path, _] = signature::paths(&self.path);
                    return Ok(files::replace(&path, &bytes, 0o644, |_| Ok(()))?);
                }
                Ok(bytes) => found.push(Signature::new(&bytes)),
                Err(error) if Failure::of(&error) == Some(Failure::Missing) => {}
                // Some servers answer 403 for what they lack, so the next name is still tried.
                Err(error) => problem = Some(error),
            }
        }
        match problem.filter(|_| found.is_empty()) {
            Some(error) => Err(error.context("cannot get its signature")),
            None => signers.check(&self.sha256, &found),
        }
    }

    /// Puts the verified file in its place, or leaves nothing.
    fn fetch(&self, transfer: &Transfer, max_size: u64, progress: Progress<'_>) -> Result<()> {
        // A fixed name, so that the next download replaces what a killed one left.
        let part = self.path.with_extension("part");
        let create = || {
            // A new file, since whoever had the old one open could still write to it.
            let _ = fs::remove_file(&part);
            files::create(&part, b"", 0o600)
                .with_context(|| format!("cannot write {}", part.display()))
        };
        let received = transfer.receive(&self.task, |answer, length| {
            ensure!(length.is_none_or(|length| length <= max_size), stream::too_large(max_size));
            stream::copy(answer, create()?, max_size, |done| progress(done, length))
        });
        let result = received.and_then(|sha256| {
            self.verify(&sha256)?;
            // `explain` needs no root.
            fs::set_permissions(&part, Permissions::from_mode(0o644))?;
            Ok(fs::rename(&part, &self.path)?)
        });
        let _ = fs::remove_file(part);
        result
    }
}
