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

/// How a vendor is found on a host whose configuration doesn't name it.
#[derive(Clone, Copy)]
pub struct Detect {
    /// The pool that it fills, with default settings.
    pub pool: &'static str,
    /// Runs at every start: a look at a file or two, with no side effects.
    pub present: fn(&Sysroot) -> bool,
    /// Whether it leaves that pool to other hardware, whose driver may be yet to load.
    pub gives_way: fn(&Sysroot) -> bool,
    /// Whether it is the `sysfs` vendor with a table, and so has that one's keys and is not guarded.
    pub is_sysfs_table: bool,
}

impl Detect {
    /// A vendor of its own, which fills `pool` wherever it is `present`.
    pub(crate) const fn new(pool: &'static str, present: fn(&Sysroot) -> bool) -> Self {
        Self { pool, present, gives_way: |_| false, is_sysfs_table: false }
    }
}
