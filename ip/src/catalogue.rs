//! The operator's IP: the files in `ip_dirs`, and the sources that the configuration declares.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use allocator_lib::{Catalogue, Ip, IpId, PoolName, nearest, printable};
use anyhow::{Context, Result, anyhow, bail, ensure};

use super::artifact::Fallback;
use super::copies::Copies;
use super::download::RemoteBuild;
use super::folder::{self, Candidate, Entry};
use super::index::{Depth, Index};
use super::remote::{Remote, undownloaded};
use super::signature::{self, Signers};
use super::stream::{Progress, SILENT};
use super::{Source, header};

/// Finds IP in folders, at URLs and in registries. It looks each tag up once in its life, and the
/// copies that it makes stay on disk for as long.
#[derive(Debug, Clone)]
pub struct FileCatalogue {
    pub(super) dirs: Vec<PathBuf>,
    pub(super) remote: Remote,
    pub(super) cache: PathBuf,
    pub(super) index: Index,
    pub(super) signers: Signers,
    in_use: Arc<Mutex<BTreeMap<PathBuf, File>>>,
}

/// What builds are wanted for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Load,
    /// Nothing is downloaded or copied.
    Preview,
}

impl FileCatalogue {
    /// A catalogue that keeps its caches under `state_dir`, and refuses files of more than
    /// `max_size` bytes. It touches no file until it is asked something.
    pub fn new(state_dir: &Path, dirs: Vec<PathBuf>, sources: Vec<Source>, max_size: u64) -> Self {
        let cache = state_dir.join("ip-cache");
        let index = Index { dir: cache.join("hashes"), max_size };
        let remote = Remote::new(sources, cache.clone(), index.clone());
        Self { dirs, remote, cache, index, signers: Signers::default(), in_use: Arc::default() }
    }

    /// With any `keys`, which are files, it finds only what one of them has signed.
    pub fn signed_by(self, keys: Vec<PathBuf>) -> Self {
        Self { signers: Signers(keys), ..self }
    }

    /// The name of every IP, sorted. No file is opened or downloaded for it.
    pub fn names(&self) -> Result<Vec<IpId>> {
        let mut names: BTreeSet<IpId> = self.remote.names().into_iter().collect();
        for dir in &self.dirs {
            names.extend(folder::names(&folder::list(dir)?));
        }
        Ok(names.into_iter().collect())
    }

    /// Those [`names`](Self::names) that have a file for a vendor that loads `formats`. A folder
    /// that can't be read is logged and skipped.
    pub fn names_in(&self, formats: &[&str]) -> Vec<IpId> {
        let is_taken = |format: &str| folder::takes(formats, format);
        let list = |dir: &Path| {
            folder::list(dir).inspect_err(|error| log::warn!("{error:#}")).unwrap_or_default()
        };
        let sources = self.remote.sources.iter().filter(|it| self.remote.may_have(it, formats));
        let mut names: BTreeSet<IpId> = sources.map(|source| source.name().clone()).collect();
        for dir in &self.dirs {
            let is_build = |entry: &Entry| !entry.is_dir && is_taken(&entry.format());
            let mut entries = list(dir);
            entries.retain(|entry| {
                is_build(entry)
                    || (entry.is_dir && list(&dir.join(&entry.name)).iter().any(is_build))
            });
            names.extend(folder::names(&entries));
        }
        names.into_iter().collect()
    }

    pub(super) fn examine(
        &self,
        id: &IpId,
        file: &Candidate,
        depth: Depth,
        progress: Progress<'_>,
    ) -> Result<Ip> {
        let mut ip = self.index.examine(id, &file.path, depth, progress)?;
        if let Some(overlay) = &file.overlay {
            ip.details.insert(header::OVERLAY.to_owned(), overlay.display().to_string());
        }
        Ok(ip)
    }

    /// Refuses a file that lacks the signature that it needs.
    pub(super) fn check_signed(&self, ip: &Ip) -> Result<()> {
        if !self.signers.are_set() {
            return Ok(());
        }
        self.signers.check(&ip.sha256, &signature::beside(&ip.path))?;
        let Some(overlay) = ip.details.get(header::OVERLAY).map(Path::new) else { return Ok(()) };
        let sha256 = self.index.sha256(overlay);
        let checked = sha256.and_then(|it| self.signers.check(&it, &signature::beside(overlay)));
        checked.with_context(|| format!("its overlay {}", overlay.display()))
    }

    pub(super) fn copies(&self) -> Copies {
        Copies { dir: self.cache.join("shipped"), max_size: self.index.max_size }
    }

    /// A signed file is loaded from a copy, or whoever can write to its folder could swap it after
    /// the check.
    fn signed_copy(&self, path: &Path, format: &str) -> Result<PathBuf> {
        let copy = self.copies().obtain(&self.index.open(path)?.0, format)?;
        self.signers.check(&copy.sha256, &signature::beside(path))?;
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.insert(copy.path.clone(), copy.file);
        Ok(copy.path)
    }

    fn local(&self, id: &IpId, file: &Candidate, depth: Depth, purpose: Purpose) -> Result<Ip> {
        let ip = self.examine(id, file, depth, SILENT)?;
        self.check_signed(&ip)?;
        if !self.signers.are_set() || purpose == Purpose::Preview {
            return Ok(ip);
        }
        let mut copy = Ip::new(id.clone(), self.signed_copy(&file.path, &file.format)?, ip.sha256);
        ensure!(
            copy.path.file_stem().is_some_and(|name| *name == *copy.sha256),
            "it changed while it was read: try again once it is complete"
        );
        if depth == Depth::Header {
            header::read(&File::open(&copy.path)?, &mut copy)?;
        }
        if let Some(overlay) = &file.overlay {
            let overlay = self.signed_copy(overlay, folder::OVERLAY).context("its overlay")?;
            copy.details.insert(header::OVERLAY.to_owned(), overlay.display().to_string());
        }
        Ok(copy)
    }

    /// As [`Catalogue::find`], but a name that the operator doesn't use gives `None`.
    pub(super) fn search(
        &self,
        id: &IpId,
        pool: &PoolName,
        formats: &[&str],
    ) -> Result<Option<Vec<Ip>>> {
        self.search_for(Purpose::Load, id, pool, formats)
    }

    fn search_for(
        &self,
        purpose: Purpose,
        id: &IpId,
        pool: &PoolName,
        formats: &[&str],
    ) -> Result<Option<Vec<Ip>>> {
        let depth = Depth::for_formats(formats);
        let mut search = Search::new(id, pool, formats);
        for dir in &self.dirs {
            match folder::candidates(&folder::list, dir, id) {
                Ok(files) => files.iter().for_each(|file| {
                    search.consider(&file.path.display(), &file.format, || {
                        self.local(id, file, depth, purpose)
                    });
                }),
                Err(error) => search.problems.push(error),
            }
        }
        match self.remote.sources_of(id) {
            Ok(sources) => sources.iter().for_each(|it| self.search_in(it, purpose, &mut search)),
            Err(error) => search.problems.push(error),
        }
        match search.finish()? {
            // Every version of a name that the operator uses is theirs.
            None if !self.versions(id).is_empty() => Err(self.unknown(id)),
            builds => Ok(builds),
        }
    }

    fn search_in(&self, source: &Source, purpose: Purpose, search: &mut Search<'_>) {
        let (id, remote, depth) = (search.id, &self.remote, Depth::for_formats(search.formats));
        let builds = match purpose {
            Purpose::Load => remote.look_up(source, Fallback::Allowed).map(Some),
            Purpose::Preview => Ok(remote.known(source)),
        };
        let examine = |build: &RemoteBuild| {
            match purpose {
                Purpose::Load => remote.obtain((source, build), &self.signers, SILENT)?,
                Purpose::Preview if remote.has(build, &self.signers) => {}
                Purpose::Preview => return Ok(undownloaded(id, Some(build))),
            }
            remote.examine(id, build, depth)
        };
        match builds {
            Ok(Some(builds)) => builds.iter().for_each(|build| {
                search.consider(&build.place, &build.file.format(), || examine(build));
            }),
            Ok(None) => search.builds.push(undownloaded(id, None)),
            Err(error) => search.problems.push(error.context(printable(&source.to_string()))),
        }
    }

    /// The other IP of `id`'s name.
    fn versions(&self, id: &IpId) -> Vec<String> {
        let names = self.names().unwrap_or_default();
        names.iter().filter(|it| it.name() == id.name() && *it != id).map(IpId::to_string).collect()
    }

    /// Says where `id` was looked for, and what may have been meant.
    pub(super) fn unknown(&self, id: &IpId) -> anyhow::Error {
        self.unknown_or(id, "Add it with `devlease ip add FILE`.")
    }

    /// Like [`unknown`](Self::unknown), with `advice` for a name that is like no other.
    pub(super) fn unknown_or(&self, id: &IpId, advice: &str) -> anyhow::Error {
        let mut places: Vec<_> = self.dirs.iter().map(|dir| dir.display().to_string()).collect();
        places.push("the configuration's [[ip]] entries".to_owned());
        let names = self.names().unwrap_or_default();
        let versions = self.versions(id);
        let advice = match nearest(id.as_str(), names.iter().map(IpId::as_str)) {
            _ if !versions.is_empty() => format!("Ask for one of: {}.", versions.join(", ")),
            Some(name) if name != id.as_str() => format!("Did you mean \"{name}\"?"),
            _ => advice.to_owned(),
        };
        anyhow!("there is no IP \"{id}\" in {}. {advice}", places.join(" or "))
    }
}

impl Catalogue for FileCatalogue {
    fn find(&self, id: &IpId, pool: &PoolName, formats: &[&str]) -> Result<Vec<Ip>> {
        self.search(id, pool, formats)?.ok_or_else(|| self.unknown(id))
    }

    fn preview(&self, id: &IpId, pool: &PoolName, formats: &[&str]) -> Result<Vec<Ip>> {
        self.search_for(Purpose::Preview, id, pool, formats)?.ok_or_else(|| self.unknown(id))
    }

    fn admit_builtin(&self, id: &IpId) -> Result<()> {
        ensure!(
            !self.signers.are_set(),
            "\"{id}\" is no file and so has no signature, and this host loads only signed IP \
             (ip_signers). Ask for a signed file that names it"
        );
        Ok(())
    }
}

/// Gathers the builds of one IP for one pool, and why the other files are of no use.
pub(super) struct Search<'a> {
    id: &'a IpId,
    pool: &'a PoolName,
    formats: &'a [&'a str],
    builds: Vec<Ip>,
    problems: Vec<anyhow::Error>,
    other_formats: Vec<String>,
}

impl<'a> Search<'a> {
    pub(super) fn new(id: &'a IpId, pool: &'a PoolName, formats: &'a [&'a str]) -> Self {
        Self { id, pool, formats, builds: vec![], problems: vec![], other_formats: vec![] }
    }

    pub(super) fn consider(
        &mut self,
        place: &dyn std::fmt::Display,
        format: &str,
        examine: impl FnOnce() -> Result<Ip>,
    ) {
        let place = || printable(&place.to_string());
        if !folder::takes(self.formats, format) {
            return self.other_formats.push(place());
        }
        match examine().with_context(place) {
            Ok(ip) => self.builds.push(ip),
            Err(error) => self.problems.push(error),
        }
    }

    /// The builds, or `None` if no file had the name at all.
    pub(super) fn finish(self) -> Result<Option<Vec<Ip>>> {
        let Self { id, pool, formats, builds, problems, other_formats } = self;
        let problems: Vec<String> = problems.iter().map(|error| format!("{error:#}")).collect();
        if !builds.is_empty() {
            problems.iter().for_each(|problem| log::warn!("skipping {problem}"));
            return Ok(Some(builds));
        }
        if !problems.is_empty() {
            bail!("IP \"{id}\" can't be used: {}", problems.join("; "));
        }
        if !other_formats.is_empty() {
            bail!(
                "pool \"{pool}\" loads .{} files, and IP \"{id}\" has only {}. \
                 Add a build for its cards with `devlease ip add FILE`.",
                formats.join(" and ."),
                other_formats.join(", ")
            );
        }
        Ok(None)
    }
}
