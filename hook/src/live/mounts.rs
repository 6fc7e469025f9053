//! Turns a grant's mounts into detached trees that already have their final options.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use allocator_lib::Mount;
use anyhow::{Context, Result};
use nix::libc;
use rustix::fs::CWD;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attr, MountPropagationFlags as Propagation,
    OpenTreeFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen,
    open_tree,
};
use serde_json::Value;

use super::ids::Ids;

/// The options that turn an attribute of a mount on, and off.
const ATTRIBUTES: [(&str, &str, Attr); 6] = [
    ("ro", "rw", Attr::MOUNT_ATTR_RDONLY),
    ("nosuid", "suid", Attr::MOUNT_ATTR_NOSUID),
    ("nodev", "dev", Attr::MOUNT_ATTR_NODEV),
    ("noexec", "exec", Attr::MOUNT_ATTR_NOEXEC),
    ("nodiratime", "diratime", Attr::MOUNT_ATTR_NODIRATIME),
    ("nosymfollow", "symfollow", Attr::MOUNT_ATTR_NOSYMFOLLOW),
];

/// A mount's options, sorted by who takes them.
#[derive(Debug, PartialEq)]
struct Options<'a> {
    attributes: Attr,
    propagation: Propagation,
    recursive: bool,
    /// What is left for the file system, such as `size=1m`.
    data: Vec<&'a str>,
}

impl<'a> Options<'a> {
    fn of(mount: &'a Mount) -> Self {
        // A clone of a shared mount is its peer, so what the container mounted there would
        // appear on the host.
        let propagation = Propagation::PRIVATE;
        let mut options =
            Self { attributes: Attr::empty(), propagation, recursive: true, data: Vec::new() };
        for option in mount.options.iter().map(String::as_str) {
            match option {
                "bind" | "rbind" => options.recursive = option == "rbind",
                "private" | "rprivate" => options.propagation = Propagation::PRIVATE,
                "slave" | "rslave" => options.propagation = Propagation::DOWNSTREAM,
                "shared" | "rshared" => options.propagation = Propagation::SHARED,
                "defaults" | "atime" | "noatime" | "relatime" | "strictatime" => {}
                _ => match ATTRIBUTES.iter().find(|(on, off, _)| [*on, *off].contains(&option)) {
                    Some((on, _, attribute)) => options.attributes.set(*attribute, *on == option),
                    None => options.data.push(option),
                },
            }
        }
        if mount.read_only {
            options.attributes |= Attr::MOUNT_ATTR_RDONLY;
        }
        options
    }
}

/// The tree to attach for `mount`.
pub(super) fn prepare(mount: &Mount, ids: &Ids, spec: &Value) -> Result<OwnedFd> {
    let options = Options::of(mount);
    let tree = match mount.file_system.as_deref() {
        None | Some("bind" | "none") => clone_tree(CWD, &mount.host, options.recursive)?,
        Some(kind) => {
            let (uid, gid) = ids.root();
            let mut data = vec![format!("source={}", mount.host.display())];
            if kind == "tmpfs" {
                data.extend([format!("uid={uid}"), format!("gid={gid}")]);
            }
            new_file_system(kind, data.iter().map(String::as_str).chain(options.data), spec)?
        }
    };
    restrict(&tree, options.attributes, options.propagation)?;
    Ok(tree)
}

/// A detached bind mount of `path` or, if that is empty, of `folder` itself.
pub(super) fn clone_tree(folder: impl AsFd, path: &Path, recursive: bool) -> Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    flags.set(OpenTreeFlags::AT_EMPTY_PATH, path.as_os_str().is_empty());
    Ok(open_tree(folder, path, flags)?)
}

/// A detached new file system. A tmpfs gets the container's SELinux label, as its others have.
pub(super) fn new_file_system<'a>(
    kind: &str,
    data: impl IntoIterator<Item = &'a str>,
    spec: &Value,
) -> Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)
        .with_context(|| format!("cannot make a file system of type {kind:?}"))?;
    for option in data {
        match option.split_once('=') {
            Some((key, value)) => fsconfig_set_string(&context, key, value),
            None => fsconfig_set_flag(&context, option),
        }
        .with_context(|| format!("{kind} refuses the option {option:?}"))?;
    }
    let label = spec["linux"]["mountLabel"].as_str().unwrap_or_default();
    if kind == "tmpfs" && !label.is_empty() && Path::new("/sys/fs/selinux/enforce").exists() {
        fsconfig_set_string(&context, "context", label)?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, Attr::empty())?)
}

/// Adds `attributes` to every mount in `tree`. What the host's own mounts forbid stays forbidden.
#[allow(unsafe_code)]
fn restrict(tree: &OwnedFd, attributes: Attr, propagation: Propagation) -> Result<()> {
    // `struct mount_attr`: what to set, what to clear, the propagation and a user namespace.
    let request: [u64; 4] = [attributes.bits().into(), 0, propagation.bits().into(), 0];
    // SAFETY: the kernel only reads the empty string and `request`, whose size it is told. Both
    // outlive the call, as does the descriptor.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
            request.as_ptr(),
            size_of_val(&request),
        )
    };
    if result == 0 {
        return Ok(());
    }
    Err(io::Error::last_os_error())
        .context("cannot set its options; before Linux 5.12, use devlease-runtime")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_option_wins_but_none_makes_a_read_only_mount_writable() {
        let options = ["nosuid", "noexec", "exec", "rw", "bind", "rslave", "size=1m"];
        let mut mount = Mount::bind("/a", "/a");
        (mount.read_only, mount.options) = (true, options.map(String::from).into());
        let expected = Options {
            attributes: Attr::MOUNT_ATTR_NOSUID | Attr::MOUNT_ATTR_RDONLY,
            propagation: Propagation::DOWNSTREAM,
            recursive: false,
            data: vec!["size=1m"],
        };
        assert_eq!(Options::of(&mount), expected);
    }
}
