//! What an operator does to the catalogue: list, inspect, add, fetch, push and remove.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allocator_lib::files::make_dir;
use allocator_lib::{Capabilities, Device, Ip, IpId, Vendor, printable};
use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::artifact::{self, Fallback};
use super::download::RemoteBuild;
use super::folder::{self, Candidate};
use super::index::Depth;
use super::remote::undownloaded;
use super::signature::{self, Signers};
use super::stream::{self, Progress, SILENT};
use super::transfer::Route;
use super::{FileCatalogue, Reference, Source, header};

/// One file of an IP, usable or not.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Build {
    /// As much as is known of it. The hash is empty if the file can't be read.
    pub ip: Ip,
    /// Where it is downloaded from, if it is.
    pub url: Option<String>,
    /// Its length, if it is there.
    pub size: Option<u64>,
    /// Whether it can be loaded.
    pub state: BuildState,
}

/// Whether a [`Build`] can be loaded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum BuildState {
    /// It can.
    Ready,
    /// It will be downloaded when it is first asked for.
    NotFetched,
    /// Its header is wrong, so only a vendor that takes files unparsed is offered it.
    BadHeader(String),
    /// It lacks the signature that the host demands.
    Unsigned(String),
    /// It can't be read.
    Unreadable(String),
}

impl Build {
    /// Refuses, with the reason, a card on which a request would not load this file.
    pub fn fits(
        &self,
        vendor: &dyn Vendor,
        capabilities: &Capabilities,
        card: &Device,
    ) -> Result<(), String> {
        let Ip { id, path, sha256, format, .. } = &self.ip;
        if format.is_empty() && self.state == BuildState::NotFetched {
            return Err("its files are unknown until it is fetched".into());
        }
        if !folder::takes(capabilities.formats, format) {
            return Err(format!("{} cards don't load .{format} files", vendor.kind()));
        }
        match (&self.state, Depth::for_formats(capabilities.formats)) {
            (BuildState::Unreadable(problem) | BuildState::Unsigned(problem), _)
            | (BuildState::BadHeader(problem), Depth::Header) => Err(problem.clone()),
            (_, Depth::HashOnly) => {
                vendor.fits(card, &Ip::new(id.clone(), path.clone(), sha256.clone()))
            }
            (BuildState::NotFetched, _) => Err("its board is unknown until it is fetched".into()),
            (BuildState::Ready, _) => vendor.fits(card, &self.ip),
        }
    }
}

/// How [`FileCatalogue::add`] treats a file.
#[derive(Debug, Clone, Default)]
pub struct AddOptions {
    /// The IP's name, if not the file's.
    pub name: Option<IpId>,
    /// Overwrite the IP's build for the same board.
    pub replace: bool,
    /// Don't read the header.
    pub unchecked: bool,
}

/// How [`FileCatalogue::push`] goes about it.
#[derive(Debug, Clone, Default)]
pub struct PushOptions {
    /// Certificates to trust, besides the host's.
    pub ca_file: Option<PathBuf>,
    /// Don't read the headers.
    pub unchecked: bool,
}

impl FileCatalogue {
    /// Every file of `id`, in the order of preference. Nothing is downloaded.
    pub fn builds(&self, id: &IpId, progress: Progress<'_>) -> Result<Vec<Build>> {
        let files = self.files(id)?;
        let local = files.iter().map(|file| self.describe(id, file, progress));
        let sources = self.remote.sources_of(id)?;
        let builds: Vec<_> =
            local.chain(sources.iter().flat_map(|it| self.describe_source(it))).collect();
        ensure!(
            !builds.is_empty() || self.names()?.contains(id),
            self.unknown_or(id, "See `devlease ip list`.")
        );
        Ok(builds)
    }

    /// The build whose file in `ip_dirs` is at `path`, if there is one.
    pub fn build_at(&self, path: &Path) -> Result<Option<Build>> {
        // A build may itself be a link, so only the folder is resolved.
        let resolve = |path: &Path| {
            let path = std::path::absolute(path).ok()?;
            Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
        };
        let Some(wanted) = resolve(path) else { return Ok(None) };
        for id in self.names()? {
            let files = self.files(&id)?;
            if let Some(file) = files.iter().find(|f| resolve(&f.path).as_ref() == Some(&wanted)) {
                return Ok(Some(self.describe(&id, file, SILENT)));
            }
        }
        Ok(None)
    }

    /// The file at `path`, which need not be in the catalogue.
    pub fn inspect(&self, path: &Path, progress: Progress<'_>) -> Result<Build> {
        let file = folder::candidate(&std::path::absolute(path)?);
        // A file whose name can't be an IP's may still be looked at.
        let id = name_of(path).or_else(|_| "unnamed".parse())?;
        let build = self.describe(&id, &file, progress);
        if !self.dirs.iter().any(|dir| file.path.starts_with(dir)) {
            self.index.forget(&file.path);
        }
        Ok(build)
    }

    /// Copies the file at `path`, with its overlay and their signatures, into the first of `ip_dirs`. The
    /// copy is checked before it becomes visible.
    pub fn add(&self, path: &Path, options: &AddOptions, progress: Progress<'_>) -> Result<Build> {
        let dir = self.dirs.first().context("ip_dirs is empty: name a folder in it")?;
        let original = folder::candidate(path);
        ensure!(
            original.format != folder::OVERLAY,
            "it is an overlay: add the bitstream beside it, which brings the overlay along"
        );
        ensure!(!original.format.is_empty(), "it has no suffix to tell its format: rename it");
        let id = match &options.name {
            Some(name) => name.clone(),
            None => name_of(path).context("choose a name for it with --name")?,
        };

        let (copy, sha256) = self.stage(path, dir, progress)?;
        let mut ip = Ip::new(id, path.to_owned(), sha256);
        if !options.unchecked {
            header::read(copy.as_file(), &mut ip)?;
        }
        self.signers.check(&ip.sha256, &signature::beside(path))?;
        let overlay = original.overlay.map(|path| {
            let staged = self.stage(&path, dir, SILENT).and_then(|(copy, sha256)| {
                self.signers.check(&sha256, &signature::beside(&path)).map(|()| copy)
            });
            staged.with_context(|| format!("its overlay {}", path.display())).map(|it| (it, path))
        });
        let overlay = overlay.transpose()?;

        let (target, exists) = self.place(dir, &ip, options.replace)?;
        target.parent().map_or(Ok(()), |folder| make_dir(folder, 0o755))?;
        if let Some((overlay, original)) = overlay {
            self.copy_signatures(&original, &folder::overlay_beside(&target), dir)?;
            overlay.persist(folder::overlay_beside(&target))?;
        }
        self.copy_signatures(path, &target, dir)?;
        if exists { copy.persist(&target) } else { copy.persist_noclobber(&target) }?;
        Ok(self.describe(&ip.id, &folder::candidate(&target), SILENT))
    }

    /// Gives the file at `target` the signatures of the one at `original`.
    fn copy_signatures(&self, original: &Path, target: &Path, dir: &Path) -> Result<()> {
        for (from, to) in signature::paths(original).into_iter().zip(signature::paths(target)) {
            if from.is_file() {
                let staged = self.stage(&from, dir, SILENT);
                staged
                    .with_context(|| format!("its signature {}", from.display()))?
                    .0
                    .persist(to)?;
            }
        }
        Ok(())
    }

    /// The sources that the configuration declares.
    pub fn sources(&self) -> &[Source] {
        &self.remote.sources
    }

    /// The sources that `id` stands for, which may be a version of an artifact.
    pub fn sources_of(&self, id: &IpId) -> Result<Vec<Source>> {
        self.remote.sources_of(id)
    }

    /// Looks `source` up, and downloads what the cache lacks of it.
    pub fn fetch(&self, source: &Source, progress: Progress<'_>) -> Result<Vec<Build>> {
        let fetch = |build: &RemoteBuild| {
            let obtained = self.remote.obtain((source, build), &self.signers, progress);
            match build.digest {
                Some(_) => obtained.with_context(|| printable(&build.place))?,
                None => obtained?,
            }
            Ok(self.describe_remote(source, build))
        };
        // One bad file keeps no other board's from the cache.
        let all: Vec<_> =
            self.remote.look_up(source, Fallback::Refused)?.iter().map(fetch).collect();
        all.into_iter().collect()
    }

    /// Publishes the files at `paths` as `target`: an artifact, or the name and version of an entry
    /// that has one. Returns the artifact, by its digest.
    pub fn push(
        &self,
        target: &str,
        paths: &[PathBuf],
        options: &PushOptions,
        progress: Progress<'_>,
    ) -> Result<Reference> {
        let sources = target.parse().map_or(Ok(Vec::new()), |id| self.sources_of(&id))?;
        let entry = sources.iter().find_map(|it| Some((it.artifact()?.clone(), it.route())));
        let (reference, mut route) = match entry {
            // The entry's credentials are the host's, for reading.
            Some((reference, route)) => (reference, Route { auth_file: None, ..route }),
            None => (target.parse()?, Route::default()),
        };
        route.ca_file = options.ca_file.clone().or(route.ca_file);
        let depth = if options.unchecked { Depth::HashOnly } else { Depth::Header };
        artifact::push((&reference, route), paths, &self.index, depth, progress)
            .with_context(|| format!("cannot push {reference}"))
    }

    /// Deletes a build's file, and its overlay unless another build uses that. A download is
    /// fetched again when it is next asked for.
    pub fn remove(&self, build: &Build) -> Result<()> {
        let path = &build.ip.path;
        let delete = |path: &Path| {
            // An artifact's builds may share a file.
            if build.url.is_none() || path.exists() {
                fs::remove_file(path)
                    .with_context(|| format!("cannot delete {}", path.display()))?;
            }
            let _ = signature::paths(path).map(fs::remove_file);
            anyhow::Ok(())
        };
        let own_folder = path.parent().filter(|dir| !self.dirs.iter().any(|ours| ours == dir));
        let own_folder = own_folder.filter(|_| build.url.is_none());
        if let Some(link) = own_folder.filter(|dir| dir.is_symlink()) {
            bail!("{} is a link to a folder elsewhere: delete the link yourself", link.display());
        }
        delete(path)?;
        self.index.forget(path);
        if build.ip.digest.is_some() {
            self.remote.forget(&build.ip.id)?;
        }
        if let Some(overlay) = build.ip.details.get(header::OVERLAY).map(PathBuf::from)
            && !self.files(&build.ip.id)?.iter().any(|file| file.overlay.as_ref() == Some(&overlay))
        {
            delete(&overlay)?;
        }
        if let Some(dir) = own_folder {
            // This succeeds only once the IP's folder is empty.
            let _ = fs::remove_dir(dir);
        }
        Ok(())
    }

    pub(super) fn files(&self, id: &IpId) -> Result<Vec<Candidate>> {
        let mut files = Vec::new();
        for dir in &self.dirs {
            files.extend(folder::candidates(&folder::list, dir, id)?);
        }
        Ok(files)
    }

    fn describe(&self, id: &IpId, file: &Candidate, progress: Progress<'_>) -> Build {
        let (ip, state) = match self.examine(id, file, Depth::Header, progress) {
            Ok(ip) => (ip, BuildState::Ready),
            Err(error) => match self.examine(id, file, Depth::HashOnly, progress) {
                Ok(ip) => (ip, BuildState::BadHeader(format!("{error:#}"))),
                Err(error) => (
                    Ip::new(id.clone(), file.path.clone(), String::new()),
                    BuildState::Unreadable(format!("{error:#}")),
                ),
            },
        };
        let state = match (state, self.check_signed(&ip)) {
            (BuildState::Ready | BuildState::BadHeader(_), Err(error)) => {
                BuildState::Unsigned(format!("{error:#}"))
            }
            (state, _) => state,
        };
        Build { ip, url: None, size: fs::metadata(&file.path).ok().map(|m| m.len()), state }
    }

    fn describe_source(&self, source: &Source) -> Vec<Build> {
        match self.remote.known(source) {
            Some(builds) => builds.iter().map(|it| self.describe_remote(source, it)).collect(),
            None => vec![not_fetched(source, None)],
        }
    }

    fn describe_remote(&self, source: &Source, build: &RemoteBuild) -> Build {
        if !self.remote.has(build, &Signers::default()) {
            return not_fetched(source, Some(build));
        }
        let overlay = build.overlay.as_ref().map(|overlay| overlay.path.clone());
        let file =
            Candidate { path: build.file.path.clone(), format: build.file.format(), overlay };
        let mut described = self.describe(source.name(), &file, SILENT);
        (described.url, described.ip.digest) = (Some(source.to_string()), build.digest.clone());
        // The file was cached before the host asked for its signature.
        if matches!(described.state, BuildState::Unsigned(_)) && build.file.may_be_signed() {
            described.state = BuildState::NotFetched;
        }
        described
    }

    /// A hidden copy in `dir`, and its hash.
    fn stage(
        &self,
        path: &Path,
        dir: &Path,
        progress: Progress<'_>,
    ) -> Result<(NamedTempFile, String)> {
        let (file, metadata) = self.index.open(path)?;
        let copy = make_dir(dir, 0o755)
            .and_then(|()| NamedTempFile::with_prefix_in(".adding", dir))
            .with_context(|| format!("cannot write to {}", dir.display()))?;
        let report = |done| progress(done, Some(metadata.len()));
        let sha256 = stream::copy(file, copy.as_file(), self.index.max_size, report)?;
        // A design that its owner keeps private stays so.
        let mode = 0o600 | (metadata.permissions().mode() & 0o044);
        copy.as_file().set_permissions(Permissions::from_mode(mode))?;
        copy.as_file().sync_all()?;
        Ok((copy, sha256))
    }

    /// Where `ip` belongs in `dir`, and whether it takes another file's place there.
    fn place(&self, dir: &Path, ip: &Ip, replace: bool) -> Result<(PathBuf, bool)> {
        let mut files = folder::candidates(&folder::list, dir, &ip.id)?;
        files.retain(|file| file.format == ip.format);
        let board = |ip: &Ip| ip.board.as_deref().map(str::to_lowercase);
        let mut others = files.iter().map(|file| self.describe(&ip.id, file, SILENT).ip);
        // A file that names no board would be preferred on every card, and hide this one.
        match others.find(|other| [board(ip), None].contains(&board(other))) {
            Some(rival) if replace || rival.sha256 == ip.sha256 => Ok((rival.path, true)),
            Some(rival) => bail!(
                "IP \"{}\" already has {} for the same cards: add --replace to overwrite it, \
                 or choose another --name",
                ip.id,
                printable(&rival.path.to_string_lossy())
            ),
            None if files.is_empty() => Ok((dir.join(format!("{}.{}", ip.id, ip.format)), false)),
            None => {
                let board = board(ip).unwrap_or_else(|| "any".to_owned());
                let safe = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
                let stem: String = board.chars().take(100).map(safe).collect();
                Ok((dir.join(ip.id.as_str()).join(format!("{stem}.{}", ip.format)), false))
            }
        }
    }
}

fn not_fetched(source: &Source, build: Option<&RemoteBuild>) -> Build {
    let (ip, url) = (undownloaded(source.name(), build), Some(source.to_string()));
    Build { ip, url, size: None, state: BuildState::NotFetched }
}

fn name_of(path: &Path) -> Result<IpId, allocator_lib::NameError> {
    folder::split(&path.file_name().unwrap_or_default().to_string_lossy()).0.parse()
}
