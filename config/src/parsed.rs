//! Keeps root's long files parsed and checked until the next boot. A start then pays nothing for a list
//! of devices that it doesn't use.
//!
//! What is kept ends in a hash of the text that it came from. A copy that is stale or half written
//! therefore doesn't count, and writers need no lock.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::{Path, PathBuf};

use allocator_lib::files;
use allocator_lib::host::is_host_root;
use devlease_settings::{Document, Tree};

/// Only root may read it, since a file may hold secrets.
const FOLDER: &str = "/run/devlease.parsed";

/// The bytes of text, and of tree, from which this saves more than it costs: about 50 devices.
const LONG: usize = 2048;

/// The tree that was kept of this very text.
pub(crate) fn recall(document: &Document) -> Option<Tree> {
    let mut bytes = fs::read(place(document)?).ok()?;
    bytes.truncate(bytes.strip_suffix(&seal(document))?.len());
    Some(Tree::checked(bytes))
}

/// Keeps the tree of a file whose configuration has loaded. Without that the next start parses it again.
pub(crate) fn keep(document: &Document, tree: &Tree) {
    let is_worth_it = !tree.is_checked() && tree.bytes().len() >= LONG;
    if let Some(path) = is_worth_it.then(|| place(document)).flatten() {
        let bytes = [tree.bytes(), &seal(document)].concat();
        let _ = files::make_dir(FOLDER.as_ref(), 0o700)
            .and_then(|()| files::replace(&path, &bytes, 0o600, |_| Ok(())));
    }
}

fn place(document: &Document) -> Option<PathBuf> {
    let name = || Path::new(FOLDER).join(format!("{:016x}", hash(&document.path)));
    (document.text.len() >= LONG && is_host_root()).then(name)
}

fn seal(document: &Document) -> [u8; 8] {
    hash((env!("CARGO_PKG_VERSION"), Tree::FORMAT, &document.text)).to_ne_bytes()
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
