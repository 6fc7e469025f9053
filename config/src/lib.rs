//! The configuration files, and the pools that they describe.

mod detection;
mod files;
mod guards;
mod host;
mod parsed;
mod partial;
mod people;
mod pool;
mod source;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{
    Allocator, Configured, Policy, Pool, PoolName, Request, RequestError, StoreError,
};
use serde::Deserialize;

pub use devlease_settings::ConfigError;
pub use guards::{GpusFlag, Guards, NamedDevices, Privileged};
pub use host::load_socket;
pub use partial::PartialConfig;

use devlease_ip::{FileCatalogue, Source};
use devlease_settings::{Document, Entry, Table, Tree, entries};
use devlease_vendors::Kind;

/// A host's configuration, with its defaults filled in.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The absolute path of the main file, if that is not the system's. Other programs need it as
    /// `--config` to arrive at the same configuration.
    pub path: Option<PathBuf>,
    /// The files that were read, in order.
    pub files: Vec<PathBuf>,
    /// Where the store, caches and volumes are.
    pub state_dir: PathBuf,
    /// The low-level runtime, by name or absolute path.
    pub runtime: Option<String>,
    /// The other runtimes that a vendor may ask for.
    pub allowed_runtimes: Vec<String>,
    /// The folders of IP files, the preferred first.
    pub ip_dirs: Vec<PathBuf>,
    /// The largest IP file, in bytes.
    pub max_ip_size: u64,
    /// The public keys of which one must have signed an IP, if there are any.
    pub ip_signers: Vec<PathBuf>,
    /// The IP that is downloaded.
    pub ip: Vec<Source>,
    /// Where syslog listens.
    pub syslog_socket: PathBuf,
    /// Where the broker listens.
    pub socket: PathBuf,
    /// The container's variable that names its user.
    pub user_variable: Option<String>,
    /// Whether a container's variables can make a request.
    pub env_requests: bool,
    /// The rules for containers that reach devices without a request.
    pub guards: Guards,
    /// The rules for every request.
    pub policy: Policy,
    /// The pools that the files define, then those that were detected.
    pub pools: Vec<Pool>,
    /// The pools that load IP which a container brings.
    pub ip_from_container: Vec<PoolName>,
    source: source::Source,
}

impl Config {
    /// The system's main file.
    pub const DEFAULT_PATH: &str = "/etc/devlease/config.toml";

    /// The [`Pool::origin`] of a pool that no file defines.
    pub const DETECTED: &str = "detected";

    /// Reads the file at `path`, else the one that `DEVLEASE_CONFIG` names, else the user's own,
    /// else the system's. It adds the `conf.d/*.toml` beside that, and the vendors that it detects.
    pub fn load(path: Option<&Path>) -> Result<Self, ConfigError> {
        Self::load_undetected(path)?.detected()
    }

    /// Like [`load`](Self::load), for a start that may not need to
    /// [`detect_pools`](Self::detect_pools), which costs as much as all the rest.
    pub fn load_undetected(path: Option<&Path>) -> Result<Self, ConfigError> {
        let path = files::named(path)?;
        Self::from_documents(files::read_all(path.as_deref())?.into(), Some(path))
    }

    /// The configuration that `text` alone would give. Messages call it `name`.
    pub fn parse(name: &Path, text: &str) -> Result<Self, ConfigError> {
        Self::from_documents([Document::new(name, text.to_owned())].into(), None)?.detected()
    }

    /// What [`load`](Self::load) would give if the main file at `path` held `text`.
    pub fn preview(path: &Path, text: &str) -> Result<Self, ConfigError> {
        let mut documents = vec![Document::new(path, text.to_owned())];
        documents.extend(files::read_drop_ins(path, Some(rustix::process::geteuid().as_raw()))?);
        Self::from_documents(documents.into(), None)?.detected()
    }

    /// Reads a request for this host's pools.
    pub fn request(&self, text: &str) -> Result<Request, RequestError> {
        Request::read(text, |word| self.pools.iter().any(|pool| pool.name.as_str() == word))
    }

    /// The operator's IP.
    pub fn catalogue(&self) -> FileCatalogue {
        FileCatalogue::new(&self.state_dir, self.ip_dirs.clone(), self.ip.clone(), self.max_ip_size)
            .signed_by(self.ip_signers.clone())
    }

    /// An allocator of these pools, with these rules and this IP.
    pub fn allocator(&self) -> Result<Allocator, StoreError> {
        // Each save sets the whole fence, and must know of the detected pools that are exempt.
        let whole = self.closes_all().then(|| self.clone().detected().ok()).flatten();
        Allocator::configured(whole.as_ref().unwrap_or(self).configured())
    }

    fn configured(&self) -> Configured {
        Configured {
            state_dir: self.state_dir.clone(),
            pools: self.pools.clone(),
            policy: self.policy.clone(),
            catalogue: Arc::new(self.catalogue()),
            source: Arc::new(self.source.clone()),
        }
    }

    fn detected(mut self) -> Result<Self, ConfigError> {
        self.detect_pools().map(|()| self)
    }

    /// `on_disk` is as in the source.
    fn from_documents(
        documents: Arc<[Document]>,
        on_disk: Option<Option<PathBuf>>,
    ) -> Result<Self, ConfigError> {
        let recall = |document| on_disk.as_ref().and_then(|_| parsed::recall(document));
        let parse = |document| recall(document).map_or_else(|| Tree::parse(document), Ok);
        let trees: Vec<_> = documents.iter().map(parse).collect::<Result<_, _>>()?;
        let (mut keys, mut pools, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        let all = documents.iter().zip(&trees).enumerate();
        for (file, entry) in
            all.flat_map(|(at, (d, tree))| entries(d, tree).into_iter().map(move |it| (at, it)))
        {
            if entry.is("pools") {
                pools.extend(entry.table()?.into_iter().map(|table| (file, table)));
            } else if entry.is("ip") {
                sources.extend(entry.read::<Vec<Source>>()?);
            } else if let Some(error) = pool::misplaced_at_top(&entry) {
                return Err(error);
            } else {
                keys.push(entry);
            }
        }
        let keys = host::Keys::deserialize(Table::new(&keys).beside(&["pools", "ip"]))?;
        let files = documents.iter().map(|document| document.path.clone()).collect();
        let detect = keys.detect();
        let mut config = Self { files, ip: sources, ..keys.into() };
        let sysroot = config.policy.sysroot.clone();
        let definitions: Vec<_> =
            documents.iter().map(|it| source::definition(&sysroot, &it.text)).collect();
        let define = |(file, table): (usize, _)| config.define(table, definitions[file].clone());
        let configured: Vec<Kind> = pools.into_iter().map(define).collect::<Result<_, _>>()?;
        if on_disk.is_some() {
            documents.iter().zip(&trees).for_each(|(document, tree)| parsed::keep(document, tree));
        }
        config.path = on_disk.clone().flatten();
        config.source = source::Source {
            documents: documents.clone(),
            on_disk,
            sysroot,
            candidates: Vec::new(),
        };
        if detect {
            config.note_candidates(&configured);
        }
        Ok(config)
    }

    /// Adds the pool that `table` describes, and returns its vendor.
    fn define(&mut self, table: Entry<'_>, definition: Arc<str>) -> Result<Kind, ConfigError> {
        let pool::Defined { mut pool, kind, ip_from_container } =
            pool::read(table, &self.policy.sysroot)?;
        if let Some(first) = self.pools.iter().find(|other| other.name == pool.name) {
            let problem = format!(
                "pool \"{}\" is already defined at {}. Rename one, or take it out",
                pool.name, first.origin
            );
            return Err(ConfigError::new(problem).at(table.place));
        }
        self.ip_from_container.extend(ip_from_container.then(|| pool.name.clone()));
        pool.definition = definition;
        self.pools.push(pool);
        Ok(kind)
    }
}
