//! This process's own memory and descriptors.

#![allow(unsafe_code)]

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Gives the kernel what has been freed. Each of a long queue's waiters has read the whole ledger.
pub(crate) fn shrink() {
    // SAFETY: it touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0)
    };
}

/// Allows as many open files as may be allowed, until it is dropped. A workload inherits the limit.
pub(crate) struct ManyFiles(Rlimit);

impl ManyFiles {
    pub(crate) fn allow() -> Self {
        let before = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: before.maximum, ..before });
        Self(before)
    }
}

impl Drop for ManyFiles {
    fn drop(&mut self) {
        let _ = setrlimit(Resource::Nofile, self.0);
    }
}
