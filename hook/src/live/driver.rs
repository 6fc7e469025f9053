//! Has a container's loader find the host's driver, as if ldconfig had run there. Nothing is run.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use devlease_vendors::supply::{Additions, Image};
use rustix::fs;
use serde_json::Value;

use super::ld_cache::{self, Cache};
use super::root::Root;
use super::writer::{Content, Writer};
use crate::oci::variable;

const CACHE: &str = "/etc/ld.so.cache";

/// Keeps the driver first when the container runs ldconfig itself.
const CONFIG: &str = "/etc/ld.so.conf.d/00-devlease.conf";

/// How many folders of `LD_LIBRARY_PATH` are looked into.
const MAX_SEARCHED: usize = 256;

/// What one path of the image refuses is logged, and stops nothing: the program may have no use for it.
pub(super) fn install(root: &mut Root, spec: &Value, additions: Additions) -> Result<()> {
    let Additions { links, files, libraries } = additions;
    let mut writer = Writer::new(root, spec)?;
    let links = links.into_iter().map(|(path, target)| (path, Content::Link(target)));
    let files = files.into_iter().map(|(path, text)| (path, Content::File(text.into())));
    let mut failures = Vec::new();
    for (path, content) in links.chain(files).chain(config(writer.root, &libraries)) {
        failures.extend(writer.put(&path, content).err().map(|error| (path, error)));
    }
    if !libraries.is_empty() {
        let written = write_cache(&mut writer, &libraries);
        failures.extend(written.err().map(|error| (CACHE.into(), error)));
    }
    failures.extend(writer.finish()?);

    // Only now do the driver's paths lead to their final files.
    let mut writer = Writer::new(root, spec)?;
    for (path, library) in rivals(writer.root, spec, &libraries) {
        writer.cover(&path, Content::Link(library.into()));
    }
    failures.extend(writer.finish()?);
    for (path, error) in failures {
        log::warn!("a container goes without the driver's {path:?}: {error:#}");
    }
    Ok(())
}

fn folders(libraries: &BTreeMap<PathBuf, bool>) -> BTreeSet<&Path> {
    libraries.keys().filter_map(|library| library.parent()).collect()
}

fn config(root: &Root, libraries: &BTreeMap<PathBuf, bool>) -> Option<(PathBuf, Content)> {
    root.find(Path::new(CONFIG).parent()?).ok()??;
    let text: String = folders(libraries).iter().map(|it| format!("{}\n", it.display())).collect();
    (!text.is_empty()).then(|| (CONFIG.into(), Content::File(text.into())))
}

fn write_cache(writer: &mut Writer<'_>, libraries: &BTreeMap<PathBuf, bool>) -> Result<()> {
    let mut bytes = Vec::new();
    if let Some(file) = writer.root.file(CACHE.as_ref()) {
        file.take(u64::try_from(ld_cache::MAX_BYTES)? + 1).read_to_end(&mut bytes)?;
    }
    ensure!(bytes.len() <= ld_cache::MAX_BYTES, "the image's is larger than the limit of 8 MiB");
    let read = Cache::parse(&bytes);
    let is_damaged = read.is_none() && !bytes.is_empty();
    let mut cache = read.unwrap_or_default();
    // An earlier start on this root may have had another driver.
    folders(libraries).into_iter().for_each(|folder| cache.remove_folder(folder));
    libraries.iter().for_each(|(path, is_32_bit)| cache.add(path, *is_32_bit));
    let content = Content::File(cache.to_bytes()?);
    if is_damaged {
        writer.cover(CACHE.as_ref(), content);
        return Ok(());
    }
    writer.put(CACHE.as_ref(), content)
}

/// The files that `LD_LIBRARY_PATH` would have loaded in place of the driver's, each with that library.
/// There are none on a way in that could put the driver's folder first.
fn rivals<'a>(
    root: &Root,
    spec: &Value,
    libraries: &'a BTreeMap<PathBuf, bool>,
) -> Vec<(PathBuf, &'a Path)> {
    let identity = |path: &Path| {
        let status = fs::fstat(root.find(path).ok()??).ok()?;
        Some((status.st_dev, status.st_ino))
    };
    let ours: Vec<_> = folders(libraries).into_iter().filter_map(identity).collect();
    let searched = variable(&spec["process"], "LD_LIBRARY_PATH").unwrap_or_default();
    let searched = searched.split([':', ';']).take(MAX_SEARCHED).map(Path::new);
    let searched = searched.filter_map(|it| Some((it, identity(it).filter(|_| it.is_absolute())?)));
    let mut rivals = Vec::new();
    for (folder, _) in searched.take_while(|(_, folder)| !ours.contains(folder)) {
        for (library, _) in libraries.iter().filter(|(_, is_32_bit)| !**is_32_bit) {
            let path = folder.join(library.file_name().unwrap_or_default());
            if identity(&path).is_some_and(|found| Some(found) != identity(library)) {
                rivals.push((path, library.as_path()));
            }
        }
    }
    rivals
}

impl Image for Root {
    fn list(&self, folder: &Path) -> Vec<String> {
        const MAX_NAMES: usize = 4096;
        let Ok(Some(found)) = self.find(folder) else { return Vec::new() };
        let flags = fs::OFlags::RDONLY | fs::OFlags::DIRECTORY | fs::OFlags::CLOEXEC;
        let entries = fs::openat(found, ".", flags, fs::Mode::empty()).and_then(fs::Dir::new);
        let entries = entries.into_iter().flatten().take(MAX_NAMES).flatten();
        entries.filter_map(|entry| Some(entry.file_name().to_str().ok()?.to_owned())).collect()
    }

    fn file(&self, path: &Path) -> Option<std::fs::File> {
        let found = self.find(path).ok()??;
        let status = fs::fstat(&found).ok()?;
        // Reading one of the kernel's own files can block, or work a device. Only these have a size.
        const SYSFS_MAGIC: fs::FsWord = 0x6265_6572;
        let is_plain = fs::FileType::from_raw_mode(status.st_mode).is_file()
            && status.st_size > 0
            && ![fs::PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&fs::fstatfs(&found).ok()?.f_type);
        // Opening would wait for whoever has a lease on the file.
        let flags = fs::OFlags::RDONLY | fs::OFlags::NONBLOCK | fs::OFlags::CLOEXEC;
        let open = || fs::open(super::root::path_of(&found), flags, fs::Mode::empty()).ok();
        is_plain.then(open)?.map(Into::into)
    }
}
