//! The host's nodes, read from sysfs.

use std::path::Path;
use std::{fs, io};

use crate::model::IdList;
use crate::model::numa::Node;

/// The online nodes of the host whose `/sys` and `/proc` are under `root`, in ascending order. A
/// kernel without NUMA has one.
pub fn host_nodes(root: &Path) -> io::Result<Vec<Node>> {
    let system = root.join("sys/devices/system");
    let online = match read(&system.join("node/online"), list) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let cpus = read(&system.join("cpu/online"), list)?;
            let memory = read(&root.join("proc/meminfo"), total_memory)?;
            return Ok(vec![Node { id: 0, cpus, memory }]);
        }
        online => online?,
    };
    let node = |id| {
        let folder = system.join(format!("node/node{id}"));
        let cpus = read(&folder.join("cpulist"), list)?;
        Ok(Node { id, cpus, memory: read(&folder.join("meminfo"), total_memory)? })
    };
    online.0.into_iter().map(node).collect()
}

fn read<T>(path: &Path, parse: fn(&str) -> Option<T>) -> io::Result<T> {
    fs::read_to_string(path)
        .and_then(|text| parse(&text).ok_or_else(|| io::ErrorKind::InvalidData.into()))
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn list(text: &str) -> Option<IdList> {
    text.parse().ok()
}

fn total_memory(meminfo: &str) -> Option<u64> {
    let kibibytes = meminfo.split_once("MemTotal:")?.1.split_whitespace().next()?;
    kibibytes.parse::<u64>().ok()?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_numa_nodes() {
        let files = [
            ("sys/devices/system/node/online", "0\n"),
            ("sys/devices/system/node/node0/cpulist", "0-3,8\n"),
            ("sys/devices/system/node/node0/meminfo", "Node 0 MemTotal:  16384 kB\n"),
        ];
        devlease_fuzz::files(files, |root| host_nodes(root).is_ok());
    }
}
