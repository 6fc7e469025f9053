//! The IP of all `[[ip]]` entries: which entries a name stands for, and their builds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use allocator_lib::{Ip, IpId};
use anyhow::{Context, Result, ensure};

use super::artifact::{Fallback, Manifest, Repository};
use super::download::{Download, RemoteBuild};
use super::index::{Depth, Index};
use super::signature::Signers;
use super::source::Place;
use super::stream::{Progress, SILENT};
use super::transfer::Task;
use super::{Source, folder, header};

#[derive(Debug, Clone)]
pub(super) struct Remote {
    pub(super) sources: Vec<Source>,
    cache: PathBuf,
    index: Index,
    /// A request that waits looks for its IP again and again, and asks the registry only once.
    looked_up: Arc<Mutex<BTreeMap<String, Manifest>>>,
}

impl Remote {
    pub(super) fn new(sources: Vec<Source>, cache: PathBuf, index: Index) -> Self {
        Self { sources, cache, index, looked_up: Arc::default() }
    }

    /// The entries that are called `id`. Failing that, its version is a tag in the repositories of
    /// its name.
    pub(super) fn sources_of(&self, id: &IpId) -> Result<Vec<Source>> {
        let is_named = |it: &&Source| it.name().as_str().eq_ignore_ascii_case(id.as_str());
        let named: Vec<_> = self.sources.iter().filter(is_named).cloned().collect();
        if !named.is_empty() {
            return Ok(named);
        }
        let has_tags = |it: &&Source| it.has_versions() && it.name().name() == id.name();
        self.sources.iter().filter(has_tags).map(|source| source.at_version(id)).collect()
    }

    fn repository<'a>(&self, source: &'a Source) -> Option<Repository<'a>> {
        Some(Repository::new(&self.cache, source.artifact()?))
    }

    /// The entries' names, and the other versions that have been fetched.
    pub(super) fn names(&self) -> Vec<IpId> {
        let mut names: Vec<_> = self.sources.iter().map(|source| source.name().clone()).collect();
        for source in self.sources.iter().filter(|source| source.has_versions()) {
            let tags = self.repository(source).map(|it| it.targets()).unwrap_or_default();
            let others =
                tags.iter().filter(|tag| source.artifact().is_some_and(|it| it.target() != *tag));
            // A digest is no version.
            names.extend(others.filter_map(|tag| format!("{}:{tag}", source.name()).parse().ok()));
        }
        names
    }

    /// The builds of `source`, if they are known without asking a server.
    pub(super) fn known(&self, source: &Source) -> Option<Vec<RemoteBuild>> {
        let Place::Url { url, sha256, format, signatures } = &source.place else {
            let repository = self.repository(source)?;
            return Some(repository.builds(&repository.kept()?));
        };
        let (dir, task) = (self.cache.join("downloads"), Task::Get(url.clone()));
        let signatures = signatures.iter().cloned().map(Task::Get).collect();
        let file = Download::new(&dir, (sha256, format), task, signatures);
        Some(vec![RemoteBuild { place: source.to_string(), file, overlay: None, digest: None }])
    }

    /// Whether `source` has, or may turn out to have, a file for a vendor that loads `formats`.
    pub(super) fn may_have(&self, source: &Source, formats: &[&str]) -> bool {
        let is_taken = |build: &RemoteBuild| folder::takes(formats, &build.file.format());
        self.known(source).is_none_or(|builds| builds.iter().any(is_taken))
    }

    /// The builds that `source` has now.
    pub(super) fn look_up(&self, source: &Source, fallback: Fallback) -> Result<Vec<RemoteBuild>> {
        let Some(repository) = self.repository(source) else {
            return Ok(self.known(source).unwrap_or_default());
        };
        let looked_up = || self.looked_up.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = looked_up().get(&source.to_string()).cloned();
        let manifest = earlier.map_or_else(|| repository.look_up(source, fallback), Ok)?;
        looked_up().insert(source.to_string(), manifest.clone());
        if let Err(error) = repository.prune(&self.sources, &self.index) {
            log::warn!("cannot delete the old versions of {source}: {error:#}");
        }
        let builds = repository.builds(&manifest);
        ensure!(!builds.is_empty(), "none of its files is a design with a suffix");
        Ok(builds)
    }

    pub(super) fn forget(&self, id: &IpId) -> Result<()> {
        let sources = self.sources_of(id)?;
        sources.iter().filter_map(|it| self.repository(it)).try_for_each(|it| it.forget())
    }

    /// Downloads what the cache lacks of `build`.
    pub(super) fn obtain(
        &self,
        (source, build): (&Source, &RemoteBuild),
        signers: &Signers,
        progress: Progress<'_>,
    ) -> Result<()> {
        let obtain = |it: &Download| it.obtain(&source.transfer(), &self.index, signers, progress);
        obtain(&build.file)?;
        build.overlay.iter().try_for_each(obtain).context("its overlay")
    }

    /// Whether the cache has all of `build`, undamaged.
    pub(super) fn has(&self, build: &RemoteBuild, signers: &Signers) -> bool {
        let has = |it: &Download| it.check(&self.index).and_then(|()| it.check_signature(signers));
        build.overlay.iter().chain([&build.file]).try_for_each(has).is_ok()
    }

    /// The cached file of `build`, if it has the expected hash.
    pub(super) fn examine(&self, id: &IpId, build: &RemoteBuild, depth: Depth) -> Result<Ip> {
        let mut ip = self.index.examine(id, &build.file.path, depth, SILENT)?;
        build.file.verify(&ip.sha256)?;
        ip.digest.clone_from(&build.digest);
        let overlay = build.overlay.as_ref().map(|it| it.path.display().to_string());
        ip.details.extend(overlay.map(|path| (header::OVERLAY.to_owned(), path)));
        Ok(ip)
    }
}

/// A build that is yet to be downloaded. With no `build`, not even its manifest is known.
pub(super) fn undownloaded(id: &IpId, build: Option<&RemoteBuild>) -> Ip {
    let file = build.map(|it| (it.file.path.clone(), it.file.sha256.clone()));
    let (path, sha256) = file.unwrap_or_default();
    let mut ip = Ip::new(id.clone(), path, sha256);
    (ip.digest, ip.needs_download) = (build.and_then(|it| it.digest.clone()), true);
    ip
}
