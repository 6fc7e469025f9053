//! Remembers, for the boot, the devices of pools that list only what is plugged in. A request can then
//! wait for one that is unplugged just now, and still be refused at once for a name that is a slip.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::setup::Setup;
use crate::host::files;
use crate::model::{Device, DeviceId, MAX_DEVICES, PoolDevices};
use crate::vendor::Pool;

/// Notes those of `found` that are new. Whoever can't write to the store leaves that to others.
pub(super) fn note(setup: &Setup, pool: &Pool, found: &PoolDevices) {
    let text = text(setup, pool);
    let seen = HashSet::<_>::from_iter(text.lines().filter_map(id_of));
    let new = found.devices().iter().filter(|device| !seen.contains(&device.id));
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
    if !found.capabilities.omits_unplugged || found.left_out.is_some() {
        return found;
    }
    let (text, present) = (text(setup, pool), found.inventory.clone());
    let present = HashSet::<_>::from_iter(present.devices.iter().map(|device| &device.id));
    let absent = text.lines().filter(|line| id_of(line).is_some_and(|id| !present.contains(&id)));
    for mut device in absent.filter_map(|line| serde_json::from_str::<Device>(line).ok()) {
        if found.inventory.position(device.id.as_str()).is_none() {
            (device.nodes, device.names, device.connection) = Default::default();
            device.set_unplugged("it is not plugged in");
            Arc::make_mut(&mut found.inventory).devices.push(device);
            found.numbers.push(Vec::new());
        }
    }
    found
}

/// A device on each line.
fn text(setup: &Setup, pool: &Pool) -> String {
    fs::read_to_string(file(setup, pool)).unwrap_or_default()
}

/// The id comes first, and has no comma.
fn id_of(line: &str) -> Option<DeviceId> {
    let id = line.strip_prefix(r#"{"id":"#)?.split_once(',')?.0;
    serde_json::from_str(id).ok().filter(|_| line.ends_with('}'))
}

/// With other settings, it is another pool.
fn file(setup: &Setup, pool: &Pool) -> PathBuf {
    setup.store.inventory_file(&pool.name).with_extension(format!("{}.seen", pool.revision))
}
