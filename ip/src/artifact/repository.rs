//! What is kept of one repository: the manifest that each tag last had, and the files of those.
//!
//! A manifest's file is named after its tag or digest, and has the time of its last look-up.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use allocator_lib::files;
use anyhow::{Context, Result, ensure};

use super::manifest::{self, Manifest};
use crate::download::RemoteBuild;
use crate::index::Index;
use crate::reference::Reference;
use crate::transfer::{Failure, Task, Transfer};
use crate::{Source, lock};

/// How long a request waits for a registry, if it can do without.
const PATIENCE: Duration = Duration::from_secs(5);

/// How many manifests are kept, besides those that the configuration names.
const KEPT: usize = 8;

/// How long any manifest is kept, since a request may be about to load one of its files.
const GRACE: Duration = Duration::from_secs(60 * 60);

/// Whether what is kept of a tag may stand in for the registry's answer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fallback {
    Allowed,
    Refused,
}

pub(crate) struct Repository<'a> {
    dir: PathBuf,
    reference: &'a Reference,
}

impl<'a> Repository<'a> {
    /// That of `reference`, which the other methods are about.
    pub(crate) fn new(cache: &Path, reference: &'a Reference) -> Self {
        let name =
            manifest::sha256(format!("{}/{}", reference.host, reference.repository).as_bytes());
        Self { dir: cache.join("artifacts").join(name), reference }
    }

    fn record(&self, target: &str) -> PathBuf {
        self.dir.join("manifests").join(format!("{target}.json"))
    }

    /// The tag or digest of each manifest that is kept.
    pub(crate) fn targets(&self) -> Vec<String> {
        let names = names_in(&self.dir.join("manifests"));
        names.filter_map(|name| Some(name.strip_suffix(".json")?.to_owned())).collect()
    }

    fn read(&self, target: &str) -> Option<Manifest> {
        Manifest::parse(fs::read(self.record(target)).ok()?).ok()
    }

    /// The manifest as it was last seen.
    pub(crate) fn kept(&self) -> Option<Manifest> {
        self.read(self.reference.target()).filter(|manifest| self.verify(manifest).is_ok())
    }

    fn verify(&self, manifest: &Manifest) -> Result<()> {
        let digest = manifest.digest();
        ensure!(
            self.reference.digest().is_none_or(|wanted| wanted == digest),
            "the registry has sent another manifest, whose digest is {digest}"
        );
        Ok(())
    }

    pub(crate) fn builds(&self, manifest: &Manifest) -> Vec<RemoteBuild> {
        manifest.builds(self.reference, &self.dir.join("files"))
    }

    /// The manifest as the registry has it now. Only a registry that can't answer is done without:
    /// one that refuses has withdrawn the artifact, or our right to it.
    pub(crate) fn look_up(&self, source: &Source, fallback: Fallback) -> Result<Manifest> {
        let kept = self.kept();
        let refresh = source.keys.refresh.as_ref().map_or(Duration::ZERO, |time| time.0);
        let is_fresh = self.age(self.reference.target()).is_some_and(|age| age < refresh);
        let Some(kept) = kept.clone().filter(|_| fallback == Fallback::Allowed) else {
            return self.ask(&source.transfer(), kept);
        };
        if is_fresh || self.reference.digest().is_some() {
            return Ok(kept);
        }
        let brief = Transfer::new(source.route(), PATIENCE.min(source.keys.timeout.0), 0);
        match self.ask(&brief, Some(kept.clone())) {
            Err(error) if Failure::of(&error) == Some(Failure::Passing) => {
                let (reference, digest, why) = (self.reference, kept.digest(), error.root_cause());
                log::warn!("using {reference} as it was last seen, which is {digest}: {why}");
                Ok(kept)
            }
            result => result,
        }
    }

    fn ask(&self, transfer: &Transfer, kept: Option<Manifest>) -> Result<Manifest> {
        let task = Task::GetManifest(self.reference.clone(), kept.as_ref().map(Manifest::digest));
        let bytes = transfer.receive_up_to(&task, Manifest::MAX_SIZE).inspect_err(|error| {
            if Failure::of(error) == Some(Failure::Missing) {
                // Or it would come back whenever the registry is down.
                let _ = self.forget();
            }
        })?;
        let record = self.record(self.reference.target());
        if let Some(kept) = kept.filter(|kept| bytes.is_empty() || bytes == kept.bytes) {
            let _ = File::open(record).and_then(|file| file.set_modified(SystemTime::now()));
            return Ok(kept);
        }
        let manifest = Manifest::parse(bytes)?;
        self.verify(&manifest)?;
        let _turn = self.lock()?;
        self.retire()?;
        self.write(self.reference.target(), &manifest).map(|()| manifest)
    }

    /// Has the next request ask the registry, whether or not that is up.
    pub(crate) fn forget(&self) -> Result<()> {
        if self.record(self.reference.target()).exists() {
            let _turn = self.lock()?;
            self.retire()?;
        }
        Ok(())
    }

    /// Keeps a tag's manifest under its digest instead, where it ages like any other.
    fn retire(&self) -> Result<()> {
        if let Some(former) = self.kept().filter(|_| self.reference.digest().is_none()) {
            self.write(&former.digest(), &former)?;
            fs::remove_file(self.record(self.reference.target()))?;
        }
        Ok(())
    }

    fn write(&self, target: &str, manifest: &Manifest) -> Result<()> {
        let record = self.record(target);
        files::make_dir(&self.dir.join("manifests"), 0o755)
            // After a power cut, the registry may be down too.
            .and_then(|()| files::replace(&record, &manifest.bytes, 0o644, File::sync_data))
            .with_context(|| format!("cannot write {}", record.display()))
    }

    fn lock(&self) -> Result<File> {
        lock::acquire(&self.dir.join("lock"), Instant::now() + Duration::from_secs(30))
    }

    /// A time in the future, which a clock that was set back leaves, is no age.
    fn age(&self, target: &str) -> Option<Duration> {
        fs::metadata(self.record(target)).ok()?.modified().ok()?.elapsed().ok()
    }

    /// Deletes the manifests that have gone unused for longest, and the files that only they had.
    pub(crate) fn prune(&self, sources: &[Source], index: &Index) -> Result<()> {
        let is_configured = |target: &String| {
            let mut all = sources.iter().filter_map(Source::artifact);
            all.any(|it| it.repository == self.reference.repository && it.target() == target)
        };
        let mut old = self.targets();
        old.retain(|target| !is_configured(target));
        old.sort_by_cached_key(|target| self.age(target));
        old.drain(..KEPT.min(old.len()));
        old.retain(|target| self.age(target) > Some(GRACE));
        if old.is_empty() {
            return Ok(());
        }
        let _turn = self.lock()?;
        old.iter().for_each(|target| _ = fs::remove_file(self.record(target)));
        let manifests: Vec<_> = self.targets().iter().filter_map(|it| self.read(it)).collect();
        let wanted: BTreeSet<_> = manifests.iter().flat_map(Manifest::hashes).collect();
        let dir = self.dir.join("files");
        for name in names_in(&dir) {
            if !wanted.iter().any(|sha256| name.starts_with(*sha256)) {
                fs::remove_file(dir.join(&name))?;
                index.forget(&dir.join(&name));
            }
        }
        Ok(())
    }
}

fn names_in(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
