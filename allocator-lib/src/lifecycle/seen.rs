//! Remembers, for the boot, the devices of pools that list only what is plugged in. A request can then
//! wait for one that is unplugged just now, and still be refused at once for a name that is a slip.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::setup::Setup;
use crate::host::files;
use crate::model::{Device, MAX_DEVICES, PoolDevices};
use crate::vendor::Pool;

/// Notes those of `found` that are new. Whoever can't write to the store leaves that to others.
pub(super) fn note(setup: &Setup, pool: &Pool, found: &PoolDevices) {
    let seen = read(setup, pool);
    let new = found.devices().iter().filter(|device| !seen.iter().any(|it| it.id == device.id));
    let append = |device: &Device| -> io::Result<()> {
        let (path, line) = (file(setup, pool), serde_json::to_string(device)? + "\n");
        path.parent().map_or(Ok(()), |folder| files::make_dir(folder, 0o755))?;
        let mut file = File::options().append(true).create(true).open(path)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(line.as_bytes())
    };
    let _ = new.take(MAX_DEVICES.saturating_sub(seen.len())).try_for_each(append);
}

/// `found`, and after them the devices that the pool has had.
pub(super) fn with_unplugged(setup: &Setup, pool: &Pool, mut found: PoolDevices) -> PoolDevices {
    let seen = if found.capabilities.omits_unplugged { read(setup, pool) } else { Vec::new() };
    for mut device in seen {
        if found.inventory.position(device.id.as_str()).is_none() {
            (device.nodes, device.names, device.connection) = Default::default();
            device.set_unplugged("it is not plugged in");
            Arc::make_mut(&mut found.inventory).devices.push(device);
            found.numbers.push(Vec::new());
        }
    }
    found
}

fn read(setup: &Setup, pool: &Pool) -> Vec<Device> {
    let text = fs::read_to_string(file(setup, pool)).unwrap_or_default();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// With other settings, it is another pool.
fn file(setup: &Setup, pool: &Pool) -> PathBuf {
    setup.store.inventory_file(&pool.name).with_extension(format!("{}.seen", pool.revision))
}
