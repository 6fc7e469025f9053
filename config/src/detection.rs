//! Pools for the vendors that a host has and its configuration doesn't name.

use allocator_lib::FenceMode;
use allocator_lib::host::Sysroot;
use devlease_vendors::Kind;

use crate::{Config, ConfigError, pool, source};

impl Config {
    /// Notes the vendors that may be detected, given those that the files have configured.
    pub(crate) fn note_candidates(&mut self, configured: &[Kind]) {
        let wanted = |kind: &&Kind| {
            kind.detect.is_some_and(|detect| !self.has_pool(detect.pool))
                && !configured.iter().any(|other| other.name == kind.name)
        };
        self.source.candidates = Kind::all().filter(wanted).copied().collect();
    }

    /// Adds a pool for each candidate that the host has now.
    pub fn detect_pools(&mut self) -> Result<(), ConfigError> {
        let root = Sysroot::new(&self.policy.sysroot);
        for kind in std::mem::take(&mut self.source.candidates) {
            let Some(detect) = kind.detect.filter(|detect| (detect.present)(&root)) else {
                self.source.candidates.push(kind);
                continue;
            };
            let is_first = !self.has_pool(detect.pool) && !kind.gives_way(&root);
            let name = if is_first { detect.pool } else { kind.name };
            if self.has_pool(name) {
                continue;
            }
            let name = name.parse().map_err(ConfigError::new)?;
            let mut pool = pool::build(name, &kind, &self.policy.sysroot, Vec::new())
                .map_err(|error| error.at(format!("the detected vendor {}", kind.name)))?;
            // Whoever uses such devices without a lease has not been told of this pool.
            let closes_all = self.policy.fence.as_ref().is_some_and(|it| it.mode == FenceMode::All);
            if closes_all && !pool.vendor.is_guarded() {
                pool.policy.fence = Some(FenceMode::Leased);
            }
            pool.origin = Self::DETECTED.to_owned();
            let text = format!("[pools.{}]\nvendor = {:?}", pool.name, kind.name);
            pool.definition = source::definition(&self.policy.sysroot, &text);
            self.pools.push(pool);
        }
        Ok(())
    }

    fn has_pool(&self, name: &str) -> bool {
        self.pools.iter().any(|pool| pool.name.as_str() == name)
    }
}
