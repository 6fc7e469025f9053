//! Finds the configuration's files.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{env, fs};

use devlease_settings::{Absolute, ConfigError, Document, Tree, entries};
use serde::de::DeserializeOwned;

use crate::Config;
use crate::host::SOCKET;

/// The file that stands in for the system's: the caller's, the environment's or the user's own.
pub(crate) fn named(argument: Option<&Path>) -> Result<Option<PathBuf>, ConfigError> {
    match argument.map(PathBuf::from).or_else(|| variable("DEVLEASE_CONFIG").map(PathBuf::from)) {
        Some(path) => std::path::absolute(&path).map(Some).map_err(|e| unreadable(&path, e)),
        None => Ok(users_own()),
    }
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// It counts only on a host with no broker, since a second store would grant the same devices.
fn users_own() -> Option<PathBuf> {
    let folder = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config")))?;
    Some(base.join("devlease/config.toml"))
        .filter(|path| path.exists() && !allocator_lib::host::is_host_root())
        .filter(|_| !socket_in(&read_any(None)).exists())
}

/// The main file, then the drop-ins beside it by name. Only the system's main file may be missing.
pub(crate) fn read_all(named: Option<&Path>) -> Result<Vec<Document>, ConfigError> {
    let path = named.unwrap_or(Path::new(Config::DEFAULT_PATH));
    let main = match Document::read(path) {
        Err(error) if named.is_none() && error.kind() == ErrorKind::NotFound => None,
        read => Some(read.map_err(|error| unreadable(path, error))?),
    };
    let owner = main.as_ref().filter(|_| named.is_some()).map(|main| main.owner);
    Ok(main.into_iter().chain(read_drop_ins(path, owner)?).collect())
}

/// The drop-ins beside `main`. That may lie where anyone can make a conf.d, such as in /tmp, so
/// given its `owner`, they must be that user's or root's.
pub(crate) fn read_drop_ins(main: &Path, owner: Option<u32>) -> Result<Vec<Document>, ConfigError> {
    let folder = main.with_file_name("conf.d");
    let paths = drop_ins(&folder).map_err(|error| unreadable(&folder, error))?;
    let read = |path: &PathBuf| match read_drop_in(path, main, owner) {
        // It has been deleted since the folder was listed.
        Err(_) if path.symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound) => None,
        read => Some(read),
    };
    paths.iter().filter(|path| *path != main).filter_map(read).collect()
}

/// Those of the files of [`read_all`] that can be read and trusted.
pub(crate) fn read_any(named: Option<&Path>) -> Vec<Document> {
    let path = named.unwrap_or(Path::new(Config::DEFAULT_PATH));
    let main = Document::read(path).ok();
    let owner = named.map(|_| main.as_ref().map_or(0, |main| main.owner));
    let others = drop_ins(&path.with_file_name("conf.d")).unwrap_or_default();
    let others = others.iter().filter_map(|other| read_drop_in(other, path, owner).ok());
    main.into_iter().chain(others).collect()
}

fn read_drop_in(path: &Path, main: &Path, owner: Option<u32>) -> Result<Document, ConfigError> {
    let document = Document::read(path).map_err(|error| unreadable(path, error))?;
    // An empty one says nothing, and some runtimes give /dev/null to a container's user.
    let is_foreign = owner.is_some_and(|owner| ![0, owner].contains(&document.owner));
    if is_foreign && !document.text.is_empty() {
        let problem = format!("it must belong to root or to the owner of {}", main.display());
        return Err(ConfigError::new(problem).at(path.display()));
    }
    Ok(document)
}

fn drop_ins(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut paths: Vec<PathBuf> = entries.map(|e| Ok(e?.path())).collect::<io::Result<_>>()?;
    // Editors keep their locks and drafts under hidden names.
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        name.ends_with(".toml") && !name.starts_with('.')
    });
    paths.sort();
    Ok(paths)
}

fn unreadable(path: &Path, error: io::Error) -> ConfigError {
    ConfigError::new(format!("cannot read the configuration {}: {error}", path.display()))
}

/// Where these files say that the broker listens.
pub(crate) fn socket_in(documents: &[Document]) -> PathBuf {
    first(documents, "socket").map_or(SOCKET.into(), |Absolute(path)| path)
}

/// A top-level key of files that may be broken.
///
/// Each line is parsed alone, since a mistake such as an open quote can swallow those after it.
pub(crate) fn first<T: DeserializeOwned>(documents: &[Document], key: &str) -> Option<T> {
    documents.iter().find_map(|document| {
        let is_header = |line: &&str| line.trim_start().starts_with('[');
        let top = document.text.lines().take_while(|line| !is_header(line));
        top.filter(|line| line.to_ascii_lowercase().contains(key)).find_map(|line| {
            let tree = Tree::parse(&Document::new(&document.path, line.into())).ok()?;
            entries(document, &tree).into_iter().find(|entry| entry.is(key))?.read().ok()
        })
    })
}
