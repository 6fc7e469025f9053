//! Unplugs a host's devices and plugs them in again, and tells devlease as udev's rule does.

use rustix::fs::{minor, stat};

use crate::{Host, Run};

impl Host {
    /// Removes the [`Host::node`] of this name, and returns the minor number that it had.
    #[track_caller]
    pub fn unplug(&self, name: &str) -> u32 {
        let node = self.node(name);
        let number = minor(stat(&node).expect("a node").st_rdev);
        self.shell(&format!("rm {node} && devlease refresh --removed {node}")).ok();
        number
    }

    /// Makes that node anew, with this `minor` number and `mode`. Returns what devlease says to that.
    #[track_caller]
    pub fn plug(&self, name: &str, minor: u32, mode: &str) -> String {
        let node = format!("/dev/{}/{name}", self.name());
        let make =
            format!("rm -f {node} && mknod -m {mode} {node} c 60 {minor} && chgrp 20 {node}");
        self.shell(&format!("{make} && devlease refresh --added {node}")).ok()
    }
}
