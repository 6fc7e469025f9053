//! The configuration as an allocator follows it while a request waits.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::host::{Sysroot, is_host_root};
use allocator_lib::{Configuration, Configured, Pool, PoolName};
use anyhow::Context;
use devlease_settings::{Document, Tree, entries};
use devlease_vendors::Kind;

use crate::{Config, files, pool};

/// Where root keeps a second copy of each lease, in case `state_dir` is lost.
const COPIES: &str = "/run/devlease.copies";

/// What a [`Config`] was made from.
#[derive(Clone, Default)]
pub(crate) struct Source {
    pub(crate) documents: Arc<[Document]>,
    /// The main file, if the documents were read from disk. The system's has no path of its own.
    pub(crate) on_disk: Option<Option<PathBuf>>,
    pub(crate) sysroot: PathBuf,
    /// The vendors that have not been detected, but may yet be.
    pub(crate) candidates: Vec<Kind>,
}

impl Configuration for Source {
    fn changed(&self) -> Option<Configured> {
        let documents = match &self.on_disk {
            Some(path) => files::read_all(path.as_deref()).ok()?.into(),
            None => self.documents.clone(),
        };
        let root = Sysroot::new(&self.sysroot);
        let is_present = |kind: &Kind| kind.detect.is_some_and(|detect| (detect.present)(&root));
        if documents == self.documents && !self.candidates.iter().any(is_present) {
            return None;
        }
        Some(
            Config::from_documents(documents, self.on_disk.clone())
                .ok()?
                .detected()
                .ok()?
                .configured(),
        )
    }

    fn may_detect(&self, pool: &PoolName) -> bool {
        let fills = |kind: &Kind| kind.detect.is_some_and(|detect| detect.pool == pool.as_str());
        self.candidates.iter().any(|kind| fills(kind) || kind.name == pool.as_str())
    }

    fn former_pool(&self, name: &PoolName, definition: &str) -> anyhow::Result<Pool> {
        let (sysroot, text) = definition.split_once('\0').context("its definition is damaged")?;
        let document = Document::new("its former definition".as_ref(), text.to_owned());
        let tree = Tree::parse(&document)?;
        for pools in entries(&document, &tree).into_iter().filter(|entry| entry.is("pools")) {
            if let Some(table) =
                pools.table()?.into_iter().find(|it| it.key.parse().as_ref() == Ok(name))
            {
                return Ok(pool::read(table, sysroot.as_ref())?.pool);
            }
        }
        anyhow::bail!("its definition lacks it")
    }

    fn copies(&self) -> Option<(&Path, &Path)> {
        let main = self.on_disk.as_ref()?.as_deref().unwrap_or(Config::DEFAULT_PATH.as_ref());
        is_host_root().then_some((COPIES.as_ref(), main))
    }
}

/// The [`Pool::definition`] of each pool that `text` defines.
pub(crate) fn definition(sysroot: &Path, text: &str) -> Arc<str> {
    [&sysroot.to_string_lossy(), "\0", text].concat().into()
}
