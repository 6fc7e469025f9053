//! An image's forward-compatibility libraries: a newer libcuda that runs on an older kernel module.
//!
//! The rules are those of the toolkit's cmd/nvidia-cdi-hook/cudacompat.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Image;
use super::version::Version;
use crate::gpu::nvidia::elf;
use crate::gpu::nvidia::properties::Properties;

/// The package has about ten.
const MAX_FILES: usize = 64;

/// Where a kind of host finds them, and what it compares.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(in crate::gpu) enum Compat {
    /// By the driver's version.
    Discrete,
    /// By CUDA's version, since each of Jetson's is `libcuda.so.1.1`.
    Jetson,
    /// The same, in a folder of Orin's own.
    Orin,
}

/// What libcuda says of itself, since CUDA 12.
#[derive(Deserialize)]
struct Note {
    #[serde(rename = "CUDA version")]
    cuda: Option<String>,
    /// The series of the drivers that it runs on.
    #[serde(default)]
    driver: Vec<u64>,
}

impl Compat {
    /// The image's libraries that take the place of the host's, by the names that they are loaded by.
    pub(super) fn libraries(
        self,
        image: &dyn Image,
        cards: &[Properties],
    ) -> BTreeMap<String, PathBuf> {
        let folder = if self == Self::Orin { "compat_orin" } else { "compat" };
        let folder = Path::new("/usr/local/cuda").join(folder);
        // NGC's images keep them one level down, and rely on a place in `LD_LIBRARY_PATH` that the
        // host's libraries now come ahead of.
        let below = Some(folder.join("lib.real")).filter(|below| !image.list(below).is_empty());
        let folder = below.unwrap_or(folder);
        let mut names = image.list(&folder);
        names.retain(|name| name.starts_with("lib") && name.contains(".so"));
        let mut libraries = BTreeMap::new();
        if names.len() > MAX_FILES || self.is_due(image, &folder, &names, cards) != Some(true) {
            return libraries;
        }
        // A file's own name is longer than those of its links, which may yet be covered.
        names.sort_by_key(|name| std::cmp::Reverse(name.len()));
        for name in names {
            let path = folder.join(&name);
            if let Some(library) = image.file(&path).and_then(|file| elf::library(file, &name)) {
                let short = name.starts_with("libcuda.so.").then(|| "libcuda.so".to_owned());
                for name in short.into_iter().chain([library.soname]) {
                    libraries.entry(name).or_insert_with(|| path.clone());
                }
            }
        }
        libraries
    }

    fn is_due(
        self,
        image: &dyn Image,
        folder: &Path,
        names: &[String],
        cards: &[Properties],
    ) -> Option<bool> {
        let versions = names.iter().filter_map(|name| name.strip_prefix("libcuda.so."));
        let [version] = Vec::from_iter(versions.filter(|it| it.contains('.')))[..] else {
            return None;
        };
        let note = read_note(image, &folder.join(format!("libcuda.so.{version}")));
        let host = cards.first()?;
        if self != Self::Discrete {
            return Some(Version::parse(&note?.cuda?)? > Version::parse(host.cuda.as_ref()?)?);
        }
        // They refuse these cards, on which the host's libcuda may still run the image's programs.
        let mut brands = cards.iter().filter_map(|card| card.brand.as_deref());
        if brands.any(|brand| brand.starts_with("geforce") || brand.starts_with("titan")) {
            return None;
        }
        let (theirs, ours) = (Version::parse(version)?, Version::parse(host.driver.as_ref()?)?);
        Some(match note {
            Some(note) => note.driver.contains(&ours.major()) && theirs > ours,
            None => theirs.major() > ours.major(),
        })
    }
}

fn read_note(image: &dyn Image, libcuda: &Path) -> Option<Note> {
    let note = elf::note(image.file(libcuda)?, ".note.cuda.fwd_compatibility")?;
    serde_json::from_str(str::from_utf8(&note).ok()?.trim_matches('\0')).ok()
}
