//! The page on the configuration: which tables it has, and where each is declared.

use std::path::Path;

use anyhow::{Result, ensure};
use devlease_vendors::Kind;

use crate::keys::{self, Key};

const OPENING: &str = include_str!("configuration.md");

/// A table's heading, the file that declares its keys, and the name of their struct or macro.
pub(crate) type Table = (&'static str, &'static str, &'static str);

pub(crate) const TOP: Table = ("## Top level", "config/src/host.rs", "optional_keys");
pub(crate) const POOL: Table = ("## `[pools.NAME]`", "config/src/pool.rs", "optional_keys");

const TABLES: &[Table] = &[
    TOP,
    ("## `[[ip]]`", "ip/src/source.rs", "Keys"),
    POOL,
    ("### nvidia", "vendors/src/gpu/nvidia/mod.rs", "Keys"),
    ("### jetson", "vendors/src/gpu/nvidia/single.rs", "Keys"),
    ("### wsl", "vendors/src/gpu/nvidia/single.rs", "Keys"),
    ("### imex", "vendors/src/gpu/nvidia/imex.rs", "Keys"),
    ("### amd", "vendors/src/gpu/amd/mod.rs", "Keys"),
    ("### intel-opencl", "vendors/src/fpga/aocl/mod.rs", "Config"),
    ("### dfl", "vendors/src/fpga/dfl/mod.rs", "Config"),
    ("### xrt", "vendors/src/fpga/xrt.rs", "Config"),
    ("### fpga-manager", "vendors/src/fpga/manager/mod.rs", "Config"),
    ("### aws", "vendors/src/fpga/aws.rs", "Config"),
    ("### jtag", "vendors/src/fpga/jtag/config.rs", "Keys"),
    ("Each of `boards`:", "vendors/src/fpga/jtag/config.rs", "Board"),
    ("### sysfs", "vendors/src/sysfs/table.rs", "Keys"),
    ("### vfio", "vendors/src/vfio/mod.rs", "Vfio"),
    ("### cdi", "vendors/src/cdi/pool.rs", "Keys"),
    ("### plugin", "vendors/src/plugin/mod.rs", "Keys"),
    ("### simulated", "vendors/src/generic/simulated.rs", "Simulated"),
    ("### static", "vendors/src/generic/listed.rs", "Keys"),
    ("Each of `devices`:", "vendors/src/generic/listed.rs", "DeviceKeys"),
    ("Each of `mounts`:", "vendors/src/generic/listed.rs", "MountKeys"),
];

/// The file of the enums whose words are listed below their keys.
const WORDS: &str = "config/src/guards.rs";

pub(crate) fn page(project: &Path) -> Result<String> {
    let has_own_keys = |kind: &&Kind| !kind.detect.is_some_and(|detect| detect.is_sysfs_table);
    for Kind { name, .. } in Kind::all().filter(has_own_keys) {
        let is_listed = TABLES.iter().any(|(heading, ..)| *heading == format!("### {name}"));
        ensure!(is_listed, "add the vendor {name} to TABLES in {}", file!());
    }
    let mut page = OPENING.to_owned();
    for table in TABLES {
        page += &format!("\n{}\n\n", table.0);
        if let Some(detect) = vendor(table).and_then(|kind| kind.detect) {
            page += &format!("Detected as `{}`.\n\n", detect.pool);
        }
        page.extend(keys_of(project, table)?.iter().map(entry));
    }
    Ok(page.replace("\n\n\n", "\n\n"))
}

pub(crate) fn keys_of(project: &Path, (_, file, name): &Table) -> Result<Vec<Key>> {
    keys::read(&project.join(file), name, &keys::items(&project.join(WORDS))?)
}

fn vendor((heading, ..): &Table) -> Option<&'static Kind> {
    Kind::all().find(|kind| heading.strip_prefix("### ") == Some(kind.name))
}

fn entry(Key { name, meaning, default, words }: &Key) -> String {
    let default = default.as_ref().map(|default| format!(" ({default})")).unwrap_or_default();
    let words = words.iter().map(|(word, meaning)| format!("  - {word}: {meaning}\n"));
    format!("- `{name}`{default}: {meaning}\n{}", words.collect::<String>())
}
