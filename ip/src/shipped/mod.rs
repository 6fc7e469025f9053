//! IP that a holder brings along, in its container or as one file, for the pools that allow it.

mod files;
mod handed;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use allocator_lib::{Catalogue, Ip, IpId, PoolName};
use anyhow::{Context, Result, anyhow, bail, ensure};

use super::catalogue::Search;
use super::index::Depth;
use super::stream::SILENT;
use super::{FileCatalogue, Signature, folder, header, signature};
pub use files::ContainerFiles;
pub use handed::{HandedCatalogue, HandedFile};

/// Where a container keeps its IP, laid out like one of `ip_dirs`.
const FOLDER: &str = "/devlease/ip";

/// The most files that a container's IP may have.
const MAX_BUILDS: usize = 16;

/// The operator's catalogue, and after it one container's own IP. The files that it finds stay on
/// disk for as long as it lives.
#[derive(Debug)]
pub struct ShippedCatalogue {
    operator: FileCatalogue,
    pools: Vec<PoolName>,
    container: ContainerFiles,
    in_use: Mutex<Vec<File>>,
}

impl ShippedCatalogue {
    /// Only `pools` may load what `container` ships.
    pub fn new(operator: FileCatalogue, pools: Vec<PoolName>, container: ContainerFiles) -> Self {
        Self { operator, pools, container, in_use: Mutex::default() }
    }

    fn search(&self, id: &IpId, pool: &PoolName, formats: &[&str]) -> Result<Option<Vec<Ip>>> {
        // Overlays are left out: one would let a container rewrite the host's device tree.
        let files = folder::candidates(&|dir| self.container.list(dir), Path::new(FOLDER), id)?;
        ensure!(
            files.len() <= MAX_BUILDS,
            "the container has more than {MAX_BUILDS} files for IP \"{id}\" in {FOLDER}"
        );
        let mut search = Search::new(id, pool, formats);
        for file in &files {
            let place = format_args!("the container's {}", file.path.display());
            search.consider(&place, &file.format, || self.admit(id, file, formats));
        }
        search.finish()
    }

    /// Copies a file out of the container's reach, and only then looks at it.
    fn admit(&self, id: &IpId, file: &folder::Candidate, formats: &[&str]) -> Result<Ip> {
        let index = &self.operator.index;
        let original = self.container.open(&file.path, |metadata| index.check(metadata))?;
        let copy = self.operator.copies().obtain(&original, &file.format)?;
        let open = |path: PathBuf| self.container.open(&path, |it| index.check(it)).ok();
        let signatures = signature::paths(&file.path).into_iter().filter_map(open);
        let signatures: Vec<_> = signatures.filter_map(signature::read).collect();
        let ip = Ip::new(id.clone(), copy.path, copy.sha256);
        let ip = self.operator.accept(ip, &copy.file, &signatures, formats)?;
        self.in_use.lock().unwrap_or_else(PoisonError::into_inner).push(copy.file);
        Ok(ip)
    }
}

impl FileCatalogue {
    /// Checks `ip`, which a holder has brought and can no longer change, and marks it as such.
    fn accept(
        &self,
        mut ip: Ip,
        file: &File,
        signatures: &[Signature],
        formats: &[&str],
    ) -> Result<Ip> {
        self.signers.check(&ip.sha256, signatures)?;
        if Depth::for_formats(formats) == Depth::Header {
            header::read(file, &mut ip)?;
        }
        ip.is_own = true;
        self.refuse_impostor(&ip).map(|()| ip)
    }

    /// Hardware knows a design by an identity that the file's author chooses, and XRT skips a load
    /// when that matches. A forged one would run under the name of the operator's IP.
    fn refuse_impostor(&self, ip: &Ip) -> Result<()> {
        let Some(identity) = &ip.identity else { return Ok(()) };
        let operator = self;
        let mut files = Vec::new();
        for name in operator.names()? {
            let sources = operator.remote.sources_of(&name).unwrap_or_default();
            let downloads = sources.iter().filter_map(|it| operator.remote.known(it)).flatten();
            files.extend(downloads.map(|build| (name.clone(), build.file.path)));
            files.extend(operator.files(&name)?.into_iter().map(|file| (name.clone(), file.path)));
        }
        let mut namesake = None;
        for (name, path) in files {
            let mut theirs = Ip::new(name, path, String::new());
            let opened = operator.index.open(&theirs.path);
            let read = opened.and_then(|(file, _)| header::read(&file, &mut theirs));
            if read.is_err() || theirs.identity != ip.identity {
                continue;
            }
            let hashed = operator.index.examine(&theirs.id, &theirs.path, Depth::HashOnly, SILENT);
            if hashed.with_context(|| format!("IP \"{}\"", theirs.id))?.sha256 == ip.sha256 {
                return Ok(());
            }
            namesake = Some(theirs.id);
        }
        match namesake {
            Some(name) => bail!(
                "it has the identity {identity} of the host's IP \"{name}\", but other contents: \
                 ask for ip={name}, or build it with an identity of its own"
            ),
            None => Ok(()),
        }
    }
}

impl Catalogue for ShippedCatalogue {
    fn find(&self, id: &IpId, pool: &PoolName, formats: &[&str]) -> Result<Vec<Ip>> {
        // A name that the operator uses is theirs, even while their file is broken.
        if let Some(builds) = self.operator.search(id, pool, formats)? {
            return Ok(builds);
        }
        if !self.pools.contains(pool) {
            return Err(self.operator.unknown(id));
        }
        self.search(id, pool, formats)?.ok_or_else(|| {
            anyhow!("{} The container has none in {FOLDER} either.", self.operator.unknown(id))
        })
    }

    fn admit_builtin(&self, id: &IpId) -> Result<()> {
        self.operator.admit_builtin(id)
    }
}
