//! Tells the host's root from that of a user namespace, such as rootless Podman's.

use std::sync::LazyLock;

/// Whether we are root of the host. Nobody else can make nodes or has a device cgroup to change.
pub fn is_host_root() -> bool {
    /// `PROC_USER_INIT_INO`: the kernel gives the first user namespace a fixed number.
    const HOST: u64 = 0xEFFF_FFFD;
    // Only a child that is about to exec ever enters another.
    static IS_IN_HOSTS: LazyLock<bool> = LazyLock::new(|| {
        rustix::fs::stat("/proc/self/ns/user").map_or(true, |own| own.st_ino == HOST)
    });
    rustix::process::geteuid().is_root() && *IS_IN_HOSTS
}
