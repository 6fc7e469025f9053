//! The `wsl` vendor: NVIDIA's GPUs under WSL 2, which all lie behind /dev/dxg.
//!
//! The libraries in /usr/lib/wsl/lib only ask Windows which of its driver folders is the current one,
//! and load the rest from there.

use std::path::PathBuf;
use std::sync::Arc;

use allocator_lib::host::Sysroot;
use allocator_lib::{Call, Device, Vendor};
use anyhow::{Result, ensure};
use devlease_settings::Settings;

use super::capabilities::Capabilities;
use super::driver::{Driver, DriverFile};
use super::single::{self, Facts, Platform};
use super::supply::Supply;
use crate::sysroot::entries;

const NODE: &str = "/dev/dxg";
const LIBRARIES: &str = "/usr/lib/wsl/lib";
const DRIVERS: &str = "/usr/lib/wsl/drivers";

pub(in crate::gpu) fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    single::build(Platform { kind: "wsl", signs, find }, settings)
}

pub(in crate::gpu) fn present(root: &Sysroot) -> bool {
    root.path(NODE).exists() && root.path(LIBRARIES).join("libcuda.so.1").exists()
}

fn signs(root: &Sysroot) -> Vec<PathBuf> {
    // Windows can install a driver while WSL runs.
    [root.path(LIBRARIES).join("libcuda.so.1")].into_iter().chain(stores(root)).collect()
}

/// Windows has hundreds of driver folders, which are slow to look into. NVIDIA's start with `nv`.
fn stores(root: &Sysroot) -> Vec<PathBuf> {
    entries(root.path(DRIVERS), "nv")
}

fn find(root: &Sysroot, call: &Call) -> Result<(Device, Facts)> {
    ensure!(
        present(root),
        "there is no {NODE} or no libcuda in {LIBRARIES}: is this WSL 2, with NVIDIA's driver in Windows?"
    );
    let as_it_is = |host: PathBuf, serves| {
        let inside = root.host_path(&host);
        DriverFile::new(host, inside, serves)
    };
    let mut files = Vec::new();
    for path in entries(root.path(LIBRARIES), "") {
        if path.ends_with("nvidia-smi") {
            let links = vec!["/usr/bin/nvidia-smi".into()];
            files.push(DriverFile { links, ..as_it_is(path, Capabilities::UTILITY) });
        } else {
            files.extend(DriverFile::library(root, &path));
        }
    }
    let with_cuda = stores(root).into_iter().filter(|store| store.join("libcuda.so.1.1").exists());
    files.extend(with_cuda.map(|store| as_it_is(store, Capabilities::ANY)));

    let (driver, mut device) = (Driver { files }, Device::new("dxg".parse()?));
    let (properties, model) = single::ask(&driver, call);
    (device.nodes, device.model) = (single::nodes_matching(root, NODE.as_ref()), model);
    let supply = Supply { driver, cards: vec![properties], ..Supply::default() };
    Ok((device, Facts { supply, more_nodes: Vec::new() }))
}
