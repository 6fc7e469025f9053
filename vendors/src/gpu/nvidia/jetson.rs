//! The `jetson` vendor: the GPU of a Jetson, with the nodes and files that JetPack lists in CSV files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::host::Sysroot;
use allocator_lib::{Call, Device, Vendor};
use anyhow::{Result, ensure};
use devlease_settings::Settings;

use super::capabilities::Capabilities;
use super::driver::{Driver, DriverFile};
use super::properties::Properties;
use super::single::{self, Facts, Platform};
use super::supply::Supply;
use super::supply::compat::Compat;

const CSV_DIR: &str = "/etc/nvidia-container-runtime/host-files-for-container.d";

/// The driver's lists. Older JetPacks have others too, of CUDA's own files, which images bring.
const CSV_FILES: [&str; 3] = ["devices.csv", "drivers.csv", "l4t.csv"];

const RELEASE: &str = "/etc/nv_tegra_release";

/// The kernel's own limit on links in a row.
const MAX_LINKS: usize = 40;

pub(in crate::gpu) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    single::build(Platform { kind: "jetson", signs, find }, settings)
}

/// A board that runs a discrete card in place of its own GPU has the lists, but not their libcuda.
pub(in crate::gpu) fn present(root: &Sysroot) -> bool {
    let is_libcuda = |path: &PathBuf| path.ends_with("libcuda.so.1.1") && root.path(path).exists();
    root.path(CSV_DIR).exists() && listed(root).iter().any(|(_, path)| is_libcuda(path))
}

fn signs(root: &Sysroot) -> Vec<PathBuf> {
    let lists = CSV_FILES.map(|name| root.path(CSV_DIR).join(name));
    lists.into_iter().chain([RELEASE, "/etc/ld.so.cache"].map(|file| root.path(file))).collect()
}

/// The type and the path on each line.
fn listed(root: &Sysroot) -> Vec<(String, PathBuf)> {
    let read = |name| fs::read(root.path(CSV_DIR).join(name)).unwrap_or_default();
    let text = String::from_utf8_lossy(&CSV_FILES.map(read).join(&b'\n')).replace('\u{feff}', "");
    let entry = |line: &str| {
        let (kind, path) = line.split_once(',')?;
        let path = Some(Path::new(path.trim())).filter(|path| path.is_absolute())?;
        Some((kind.trim().to_ascii_lowercase(), path.to_owned()))
    };
    text.lines().filter_map(entry).collect()
}

fn find(root: &Sysroot, call: &Call) -> Result<(Device, Facts)> {
    let entries = listed(root);
    ensure!(!entries.is_empty(), "{CSV_DIR} lists no files: is this a Jetson with JetPack?");
    let mut device = Device::new("igpu".parse()?);
    let (mut more_nodes, mut files) = (Vec::new(), BTreeMap::new());
    for (kind, path) in entries.into_iter().chain([("lib".into(), RELEASE.into())]) {
        match kind.as_str() {
            "dev" if is_of_gpu(&path) => device.nodes.extend(single::nodes_matching(root, &path)),
            "dev" => more_nodes.push(path),
            "lib" | "sym" | "dir" => {
                let Some((target, links)) = follow(root, path) else { continue };
                let file = files.entry(target.clone()).or_insert_with(|| file_at(root, &target));
                file.links.extend(links);
            }
            _ => {}
        }
    }
    // Beside a discrete card, Thor's own GPU has this node too, which no list names.
    device.nodes.extend(single::nodes_matching(root, "/dev/nvidia2".as_ref()));
    device.nodes.sort();
    device.nodes.dedup();
    let driver = Driver { files: files.into_values().collect() };
    let (Properties { cuda, arch, .. }, model) = single::ask(&driver, call);
    let is_orin = model.as_ref().is_some_and(|model| model.contains("Orin"));
    device.model = model;
    let supply = Supply {
        driver,
        // Images' lists of drivers and brands are of discrete cards.
        cards: vec![Properties { cuda, arch, ..Properties::default() }],
        compat: Some(if is_orin { Compat::Orin } else { Compat::Jetson }),
        ..Supply::default()
    };
    Ok((device, Facts { supply, more_nodes }))
}

/// Whether a node is the GPU's alone, and not the screen's, a codec's or the memory manager's.
fn is_of_gpu(node: &Path) -> bool {
    let name = node.to_string_lossy();
    let is_card = name.strip_prefix("/dev/nvidia").is_some_and(|minor| minor.parse::<u8>().is_ok());
    is_card || name.ends_with("-gpu") || node.starts_with("/dev/nvgpu")
}

/// What `path` leads to, and the links on the way. All are as the host itself names them.
fn follow(root: &Sysroot, mut path: PathBuf) -> Option<(PathBuf, Vec<PathBuf>)> {
    let (mut links, real_root) = (Vec::new(), Sysroot::new(root.path("/").canonicalize().ok()?));
    while let Ok(target) = root.path(&path).read_link() {
        let next = root.path(path.parent()?.join(target));
        let folder = real_root.host_path(&next.parent()?.canonicalize().ok()?);
        links.push(std::mem::replace(&mut path, folder.join(next.file_name()?)));
        if links.len() > MAX_LINKS {
            return None;
        }
    }
    root.path(&path).exists().then_some((path, links))
}

/// The lists don't say what a file serves.
fn file_at(root: &Sysroot, path: &Path) -> DriverFile {
    let (host, name) = (root.path(path), path.file_name().unwrap_or_default().to_string_lossy());
    let is_library = name.starts_with("lib") && name.contains(".so");
    match is_library.then(|| DriverFile::library(root, &host)).flatten() {
        Some(library) => DriverFile { serves: Capabilities::ANY, ..library },
        None => DriverFile::new(host, path, Capabilities::ANY),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_jetson_lists() {
        let list = format!("{CSV_DIR}/l4t.csv");
        devlease_fuzz::files(
            [(&list, "dev, /dev/nvhost-gpu\nlib, /usr/lib/libcuda.so.1.1\n")],
            |root| listed(&Sysroot::new(root)).iter().any(|(_, path)| is_of_gpu(path)),
        );
    }
}
