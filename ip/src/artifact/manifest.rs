//! Reads and writes an artifact's manifest: see the image spec's "Guidelines for Artifact Usage".

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::download::{Download, RemoteBuild};
use crate::folder::{self, Entry};
use crate::reference::{Reference, is_sha256};
use crate::signature;
use crate::transfer::Task;

const TITLE: &str = "org.opencontainers.image.title";

/// ORAS marks a folder's archive with this.
const UNPACK: &str = "io.deis.oras.content.unpack";

/// The most files that an artifact may have.
const MAX_FILES: usize = 256;

/// The config of an artifact that has none.
pub(super) const EMPTY_CONFIG: &[u8] = b"{}";

/// A manifest as the registry has it.
#[derive(Debug, Clone)]
pub(crate) struct Manifest {
    pub(super) bytes: Vec<u8>,
    /// The hash of each file, by its title. No title ever becomes a path on this host.
    files: BTreeMap<PathBuf, String>,
}

#[derive(Deserialize)]
struct Fields {
    #[serde(default)]
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
struct Layer {
    digest: String,
    annotations: Option<BTreeMap<String, String>>,
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Manifest {
    /// The distribution spec has clients take at least this much.
    pub(super) const MAX_SIZE: u64 = 4 << 20;

    pub(super) fn parse(bytes: Vec<u8>) -> Result<Self> {
        let fields: Fields =
            allocator_lib::json::parse(&bytes).context("its manifest is damaged")?;
        ensure!(fields.layers.len() <= MAX_FILES, "it has more than {MAX_FILES} files");
        let mut files = BTreeMap::new();
        for Layer { digest, annotations } in fields.layers {
            let annotations = annotations.filter(|all| !all.contains_key(UNPACK));
            let Some(title) = annotations.and_then(|mut all| all.remove(TITLE)) else { continue };
            let sha256 = digest.strip_prefix("sha256:").filter(|it| is_sha256(it));
            let sha256 =
                sha256.with_context(|| format!("{title:?} has no SHA-256 for a digest"))?;
            ensure!(
                files.insert(PathBuf::from(&title), sha256.to_owned()).is_none(),
                "it has two files called {title:?}: push it again with other names"
            );
        }
        ensure!(
            !files.is_empty(),
            "it has no named files, and may be an image or a folder's archive: push the files \
             themselves, with `devlease ip push` or `oras push`"
        );
        Ok(Self { bytes, files })
    }

    /// The manifest of files with these titles, hashes and lengths. It has no date, so the same
    /// files give the same digest.
    pub(super) fn of<'a>(files: impl Iterator<Item = (&'a str, &'a str, u64)>) -> Result<Self> {
        let layer = |(title, sha256, size)| {
            json!({
                "mediaType": "application/octet-stream",
                "digest": format!("sha256:{sha256}"),
                "size": size,
                "annotations": { TITLE: title },
            })
        };
        Self::parse(serde_json::to_vec(&json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "artifactType": "application/vnd.devlease.ip.v1",
            "config": {
                "mediaType": "application/vnd.oci.empty.v1+json",
                "digest": format!("sha256:{}", sha256(EMPTY_CONFIG)),
                "size": EMPTY_CONFIG.len(),
            },
            "layers": files.map(layer).collect::<Vec<_>>(),
        }))?)
    }

    pub(super) fn digest(&self) -> String {
        format!("sha256:{}", sha256(&self.bytes))
    }

    pub(super) fn hashes(&self) -> impl Iterator<Item = &String> {
        self.files.values()
    }

    /// Its builds, to be kept in `dir`. Overlays and signatures go with them as in a folder.
    pub(super) fn builds(&self, reference: &Reference, dir: &Path) -> Vec<RemoteBuild> {
        let task =
            |title: &PathBuf| Some(Task::GetBlob(reference.with_hash(self.files.get(title)?)));
        let download = |title: &PathBuf, format: &str| {
            let signatures = signature::paths(title).iter().filter_map(task).collect();
            Some(Download::new(dir, (self.files.get(title)?, format), task(title)?, signatures))
        };
        let in_folder = |parent: &Path| {
            let titles = self.files.keys().filter(|title| title.parent() == Some(parent));
            let entry = |name: &std::ffi::OsStr| Some(Entry::file(name.to_str()?));
            let entries = folder::visible(titles.filter_map(|title| entry(title.file_name()?)));
            folder::pair_with_overlays(parent, &entries)
        };
        let folders: BTreeSet<&Path> = self.files.keys().filter_map(|it| it.parent()).collect();
        let files = folders.into_iter().flat_map(in_folder);
        let digest = self.digest();
        let build = |file: folder::Candidate| {
            Some(RemoteBuild {
                place: format!("{} in {reference}", file.path.display()),
                file: download(&file.path, &file.format)?,
                overlay: file.overlay.and_then(|title| download(&title, folder::OVERLAY)),
                digest: Some(digest.clone()),
            })
        };
        files.filter(|file| folder::is_format(&file.format)).filter_map(build).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_manifest() {
        let (hash, reference) = ("0f".repeat(32), "reg.example/vadd".parse().unwrap());
        let titles = ["kv/vadd.bit.bin", "kv/vadd.dtbo", "kv/vadd.bit.bin.sig", "a.xclbin"];
        let seed = Manifest::of(titles.into_iter().map(|title| (title, &*hash, 1))).unwrap();
        devlease_fuzz::seeds([seed.bytes]).bytes(|bytes| {
            let Ok(manifest) = Manifest::parse(bytes.into()) else { return false };
            assert!(manifest.hashes().all(|hash| is_sha256(hash)));
            !manifest.builds(&reference, "/cache".as_ref()).is_empty()
        });
    }
}
