//! Makes a host's private mount and network namespaces, by system calls: `mount` and its like would
//! cost more than most tests.

use std::ffi::{CStr, CString};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_bind, mount_change, move_mount, open_tree, unmount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::Cgroups;

pub(crate) const CGROUPS: &str = "/sys/fs/cgroup";
pub(crate) const UNIFIED: &str = "/sys/fs/cgroup/unified";
/// Private folders that start empty, with their mounts' options.
const EMPTY: [(&str, &CStr); 2] = [("/run", c"mode=755"), ("/dev/shm", c"mode=1777")];
/// Private folders that start with the machine's files.
const LAYERED: [&str; 3] = ["/etc", "/opt", "/var/lib"];

/// The folders in which a host writes to file systems of its own.
pub(crate) fn private_folders() -> impl Iterator<Item = &'static str> {
    EMPTY.into_iter().map(|(folder, _)| folder).chain(LAYERED)
}

/// Runs `work` in new namespaces, which last as long as a program that it starts. There, `subtree`
/// takes the place of the machine's root of cgroup v2.
pub(crate) fn in_new<T: Send>(
    cgroups: Cgroups,
    subtree: Option<&Path>,
    work: impl FnOnce() -> T + Send,
) -> T {
    let enter = || {
        unshare().expect("new namespaces");
        make_folders_private().expect("private folders");
        let place = if cgroups == Cgroups::V2 { CGROUPS } else { UNIFIED };
        replace_cgroups(place, subtree).expect("the host's cgroups");
        work()
    };
    // A thread has namespaces of its own, so the test stays in the machine's.
    thread::scope(|scope| scope.spawn(enter).join()).expect("the host's namespaces")
}

#[expect(unsafe_code, reason = "rustix has no safe call for some of the flags alone")]
fn unshare() -> rustix::io::Result<()> {
    // SAFETY: without `FILES`, the thread keeps sharing the process's descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
}

/// What a program writes under these folders stays there.
fn make_folders_private() -> io::Result<()> {
    for (folder, options) in EMPTY {
        mount("private", folder, "tmpfs", MountFlags::empty(), options)?;
    }
    for folder in LAYERED {
        let [upper, work] = ["upper", "work"].map(|part| format!("/run/layers{folder}/{part}"));
        fs::create_dir_all(&upper)?;
        fs::create_dir(&work)?;
        let options = CString::new(format!("lowerdir={folder},upperdir={upper},workdir={work}"))?;
        mount("layer", folder, "overlay", MountFlags::empty(), options.as_c_str())?;
    }
    for program in ["cdi", "containerd", "containers", "devlease", "docker"] {
        match fs::remove_dir_all(Path::new("/etc").join(program)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed?,
        }
    }

    // crun 1.8 gives its standard input to the container's root, which would change the machine's own.
    let null = "/run/layers/null";
    mknodat(CWD, null, FileType::CharacterDevice, Mode::empty(), makedev(1, 3))?;
    fs::set_permissions(null, Permissions::from_mode(0o666))?;
    Ok(mount_bind(null, "/dev/null")?)
}

/// Takes away whatever is mounted at `place` and below, and puts `subtree` there.
fn replace_cgroups(place: &str, subtree: Option<&Path>) -> rustix::io::Result<()> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let subtree = subtree.map(|path| open_tree(CWD, path, copy)).transpose()?;
    if Path::new(place).exists() {
        unmount(place, UnmountFlags::DETACH)?;
    }
    subtree.map_or(Ok(()), |subtree| {
        move_mount(subtree, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
    })
}
