//! What a configuration needs to know of each vendor.

use std::sync::Arc;

use allocator_lib::Vendor;

use allocator_lib::host::Sysroot;
use devlease_settings::Settings;

/// One kind of vendor: its name, and how to build and detect it.
#[derive(Clone, Copy)]
pub struct Kind {
    /// What `vendor =` calls it.
    pub name: &'static str,
    /// Runs for every pool at every start, so it only checks the settings and touches no file.
    pub build: fn(Settings<'_>) -> anyhow::Result<Arc<dyn Vendor>>,
    /// How it is found, if it can be.
    pub detect: Option<Detect>,
}

impl Kind {
    /// Whether it leaves its [`Detect::pool`] to other hardware, whose driver may be yet to load.
    pub fn gives_way(&self, root: &Sysroot) -> bool {
        crate::sysfs::gives_way(self.name, root)
    }

    /// Whether it is the `sysfs` vendor with a table, and so has that one's keys.
    pub fn is_sysfs_table(&self) -> bool {
        self.detect.is_some() && crate::sysfs::KINDS.iter().any(|kind| kind.name == self.name)
    }
}

/// How a vendor is found on a host whose configuration doesn't name it.
#[derive(Clone, Copy)]
pub struct Detect {
    /// The pool that it fills, with default settings.
    pub pool: &'static str,
    /// Runs at every start: a look at a file or two, with no side effects.
    pub present: fn(&Sysroot) -> bool,
}
