//! Finds a container's /dev/shm, for a daemon that must have it too.

use std::path::{Path, PathBuf};

use allocator_lib::host::limiter::Shm;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde_json::Value;

use super::own_hook::revert;
use super::spec::{Spec, bind_source, has_option, items};

const SHM: &str = "/dev/shm";

/// The options besides its size that a tmpfs made in the runtime's place lives up to.
const USUAL: [&str; 8] =
    ["nosuid", "nodev", "noexec", "rw", "mode=1777", "rprivate", "relatime", "strictatime"];

/// There is none if sharing it could change what the container finds there, or fail its start.
pub(crate) fn of(spec: &Spec) -> Option<Shm> {
    let mut spec = spec.clone();
    revert(&mut spec);
    // Either would keep it from the daemon's folders.
    let has_label = spec.0["linux"]["mountLabel"].as_str().is_some_and(|it| !it.is_empty());
    if has_label || spec.list("/linux/namespaces").iter().any(|it| it["type"] == "user") {
        return None;
    }
    let place = |mount: &Value| PathBuf::from(mount["destination"].as_str().unwrap_or_default());
    let mounts = || spec.list("/mounts").iter();
    let top = mounts().rfind(|it| Path::new(SHM).starts_with(place(it)))?;
    let is_own = place(top) == Path::new(SHM);
    if has_option(top, "ro") {
        return None;
    } else if let Some(source) = bind_source(top) {
        let is_tmpfs = || statfs(source).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC);
        return (is_own && source.starts_with('/') && is_tmpfs())
            .then(|| Shm::Folder(source.into()));
    }
    let options = items(top, "/options").iter().filter_map(Value::as_str);
    let (sizes, others): (Vec<_>, Vec<_>) = options.partition(|it| it.starts_with("size="));
    let is_usual = !is_own || others.iter().all(|it| USUAL.contains(it));
    let covers = mounts().map(place).any(|it| it.starts_with(SHM) && it != Path::new(SHM));
    let (size, noexec) = (sizes.last().map(|it| (*it).to_owned()), has_option(top, "noexec"));
    (top["type"] == "tmpfs" && is_usual && !covers).then_some(Shm::New { size, noexec })
}
