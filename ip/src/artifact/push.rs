//! Publishes files as an artifact.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocator_lib::{Ip, printable};
use anyhow::{Context, Result, bail, ensure};

use super::manifest::{self, EMPTY_CONFIG, Manifest};
use crate::index::{Depth, Index};
use crate::reference::Reference;
use crate::stream::{self, Progress};
use crate::transfer::{Route, Task, Transfer};
use crate::{folder, header, signature};

/// A person is there to give up sooner, and a transfer that stalls ends by itself.
const TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

struct Part {
    title: String,
    file: File,
    sha256: String,
    size: u64,
}

/// Uploads the files at `paths` with their overlays and signatures, and returns what names exactly
/// those. The tag moves last, so a failure leaves it as it was.
pub(crate) fn push(
    (reference, route): (&Reference, Route),
    paths: &[PathBuf],
    index: &Index,
    depth: Depth,
    progress: Progress<'_>,
) -> Result<Reference> {
    ensure!(reference.digest().is_none(), "a digest comes from the files: name a tag instead");
    let parts = gather(paths, index, depth)?;
    let manifest = Manifest::of(parts.iter().map(|it| (&*it.title, &*it.sha256, it.size)))?;
    ensure!(
        !manifest.builds(reference, Path::new("")).is_empty(),
        "none of the files is a design: name the bitstreams, whose suffixes tell their formats"
    );

    let transfer = Transfer::new(route, TIMEOUT, 2);
    let config = reference.with_hash(&manifest::sha256(EMPTY_CONFIG));
    let task = Task::PutBlob(config, EMPTY_CONFIG.len() as u64);
    transfer.send(&task, |to| Ok(to.write_all(EMPTY_CONFIG)?))?;
    let (mut sent, total) = (0, parts.iter().map(|part| part.size).sum());
    for Part { title, file, sha256, size } in &parts {
        let upload = transfer.send(&Task::PutBlob(reference.with_hash(sha256), *size), |to| {
            (&mut &*file).rewind()?;
            let report = |done| progress(sent + done, Some(total));
            let copied = stream::copy(file.take(*size), to, *size, report)?;
            ensure!(
                copied == *sha256,
                "it changed while it was read: try again once it is complete"
            );
            Ok(())
        });
        upload.with_context(|| printable(title))?;
        sent += size;
    }
    let task = Task::PutManifest(reference.clone());
    transfer.send(&task, |to| Ok(to.write_all(&manifest.bytes)?))?;
    Ok(reference.with_hash(&manifest::sha256(&manifest.bytes)))
}

/// Checks every file before any is sent. Titles are paths from the folder that has them all.
fn gather(paths: &[PathBuf], index: &Index, depth: Depth) -> Result<Vec<Part>> {
    let shown = |path: &Path| printable(&path.to_string_lossy());
    let mut all = BTreeSet::new();
    for path in paths {
        index.open(path).with_context(|| shown(path))?;
        // The file may be a link, and keeps its own name.
        let path = std::path::absolute(path)?;
        let (dir, name) = path.parent().zip(path.file_name()).context("it is no file")?;
        let file = folder::candidate(&dir.canonicalize()?.join(name));
        for path in file.overlay.into_iter().chain([file.path]) {
            all.extend(signature::paths(&path).into_iter().filter(|path| path.is_file()));
            all.insert(path);
        }
    }
    let first = all.first().context("name a file")?;
    let mut ancestors = first.ancestors().skip(1);
    let top =
        ancestors.find(|dir| all.iter().all(|it| it.starts_with(dir))).context("no folder")?;

    let mut boards = BTreeMap::new();
    let mut part = |path: &PathBuf| {
        let title = path.strip_prefix(top)?.to_str().context("its name is not UTF-8")?.to_owned();
        let (mut file, metadata) = index.open(path)?;
        let mut ip = Ip::new("pushed".parse()?, path.clone(), String::new());
        if depth == Depth::Header {
            header::read(&file, &mut ip)?;
        }
        if let Some(board) = ip.board
            && let Some(other) = boards.insert((ip.format, board.to_lowercase()), title.clone())
        {
            bail!("it is for {board}, like {}: push one file for each board", printable(&other));
        }
        file.rewind()?;
        let sha256 = stream::copy(&file, io::sink(), index.max_size, |_| ())?;
        Ok(Part { title, file, sha256, size: metadata.len() })
    };
    all.iter().map(|path| part(path).with_context(|| shown(path))).collect()
}
