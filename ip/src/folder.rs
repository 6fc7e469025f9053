//! How a folder of IP is laid out: `NAME.SUFFIX`, or `NAME/ANYTHING.SUFFIX` for several boards.

use std::path::{Path, PathBuf};
use std::{fs, io};

use allocator_lib::IpId;
use anyhow::{Context, Result};

use super::signature;

/// The suffix of a device-tree overlay, which goes with a bitstream and is no build itself.
pub(super) const OVERLAY: &str = "dtbo";

/// A file's name, split into the IP's name and its format in lower case.
pub(super) fn split(file_name: &str) -> (&str, String) {
    let (stem, suffix) = file_name.rsplit_once('.').unwrap_or((file_name, ""));
    match (stem.rsplit_once('.'), suffix.to_lowercase()) {
        // Xilinx's bootgen turns vadd.bit into vadd.bit.bin.
        (Some((stem, bit)), suffix) if suffix == "bin" && bit.eq_ignore_ascii_case("bit") => {
            (stem, suffix)
        }
        (_, suffix) => (stem, suffix),
    }
}

/// Whether a copy can have this suffix, wherever that came from.
pub(super) fn is_format(suffix: &str) -> bool {
    (1..=16).contains(&suffix.len()) && suffix.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Whether a vendor that loads `formats` takes a file in `format`.
pub(super) fn takes(formats: &[&str], format: &str) -> bool {
    formats.contains(&format) || (formats.is_empty() && format != OVERLAY)
}

/// A file or subfolder.
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) is_dir: bool,
}

impl Entry {
    pub(super) fn file(name: &str) -> Self {
        Self { name: name.to_owned(), is_dir: false }
    }

    /// `top.bit.sig` is one, and `top.sig` may be a plugin's build.
    fn is_signature(&self) -> bool {
        let signed = signature::SUFFIXES.iter().find_map(|suffix| self.name.strip_suffix(suffix));
        !self.is_dir && signed.is_some_and(|name| name.contains('.'))
    }

    /// The name of the IP that it belongs to, in the letter case that it has on disk.
    pub(super) fn stem(&self) -> &str {
        if self.is_dir { &self.name } else { split(&self.name).0 }
    }

    pub(super) fn format(&self) -> String {
        split(&self.name).1
    }

    fn is_overlay(&self) -> bool {
        !self.is_dir && self.format() == OVERLAY
    }
}

/// A file that may be a build.
pub(super) struct Candidate {
    pub(super) path: PathBuf,
    pub(super) format: String,
    pub(super) overlay: Option<PathBuf>,
}

/// What a folder holds, hidden files and signatures aside, in the order of their names.
pub(super) type Lister<'a> = &'a dyn Fn(&Path) -> Result<Vec<Entry>>;

/// A [`Lister`] for the host's folders. One that is missing is empty.
pub(super) fn list(dir: &Path) -> Result<Vec<Entry>> {
    let listing = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listing => listing.with_context(|| format!("cannot read {}", dir.display()))?,
    };
    Ok(visible(listing.flatten().filter_map(|entry| {
        let kind = entry.file_type().ok()?;
        let is_dir = kind.is_dir() || (kind.is_symlink() && entry.path().is_dir());
        Some(Entry { name: entry.file_name().into_string().ok()?, is_dir })
    })))
}

pub(super) fn visible(entries: impl IntoIterator<Item = Entry>) -> Vec<Entry> {
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.retain(|entry| !entry.name.starts_with('.') && !entry.is_signature());
    entries.sort_by(|a, b| (a.is_dir, &a.name).cmp(&(b.is_dir, &b.name)));
    entries
}

/// The names of the IP among `entries`.
pub(super) fn names(entries: &[Entry]) -> impl Iterator<Item = IpId> {
    entries.iter().filter(|entry| !entry.is_overlay()).filter_map(|entry| entry.stem().parse().ok())
}

/// The files of `id` in `dir`, in any format.
pub(super) fn candidates(list: Lister<'_>, dir: &Path, id: &IpId) -> Result<Vec<Candidate>> {
    let mut named = list(dir)?;
    named.retain(|entry| entry.stem().eq_ignore_ascii_case(id.as_str()));
    let mut found = pair_with_overlays(dir, &named);
    for folder in named.iter().filter(|entry| entry.is_dir) {
        let dir = dir.join(&folder.name);
        found.extend(pair_with_overlays(&dir, &list(&dir)?));
    }
    Ok(found)
}

/// A file's overlay has its name. In a folder with one of each, as Kria's are, it may have any.
pub(super) fn pair_with_overlays(dir: &Path, entries: &[Entry]) -> Vec<Candidate> {
    let files = entries.iter().filter(|entry| !entry.is_dir);
    let (overlays, builds): (Vec<_>, Vec<_>) = files.partition(|entry| entry.is_overlay());
    let namesakes = |a: &Entry, b: &Entry| a.stem().eq_ignore_ascii_case(b.stem());
    let common = match overlays[..] {
        [only] if !builds.iter().any(|build| namesakes(build, only)) => Some(only),
        _ => None,
    };
    let candidate = |build: &&Entry| {
        let overlay = overlays.iter().copied().find(|overlay| namesakes(build, overlay)).or(common);
        Candidate {
            path: dir.join(&build.name),
            format: build.format(),
            overlay: overlay.map(|overlay| dir.join(&overlay.name)),
        }
    };
    builds.iter().map(candidate).collect()
}

/// One file wherever it lies, with the overlay of its name.
pub(super) fn candidate(path: &Path) -> Candidate {
    let format = split(&path.file_name().unwrap_or_default().to_string_lossy()).1;
    let overlay = Some(overlay_beside(path)).filter(|overlay| overlay != path && overlay.is_file());
    Candidate { path: path.to_owned(), format, overlay }
}

pub(super) fn overlay_beside(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!("{}.{OVERLAY}", split(&name).0))
}
