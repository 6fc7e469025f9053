//! Pools for the vendors that a host has and its configuration doesn't name.

use allocator_lib::host::Sysroot;
use allocator_lib::{FenceMode, Request};
use devlease_vendors::{Detect, Kind};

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
        self.detect_among(|_| true)
    }

    /// Leaves out the `sysfs` vendor's pools, which matter only to a start that asks for them.
    pub fn detect_guarded_pools(&mut self) -> Result<(), ConfigError> {
        self.detect_among(|detect| !detect.is_sysfs_table)
    }

    /// Detects no more than it takes to find the pools of `request`.
    pub fn detect_for(&mut self, request: &Request) -> Result<(), ConfigError> {
        if request.join.is_some() {
            // The lease that it joins may be of any pool.
            return self.detect_pools();
        }
        for detect in [Self::detect_guarded_pools, Self::detect_pools] {
            if !request.claims.iter().all(|claim| self.has_pool(claim.pool.as_str())) {
                detect(self)?;
            }
        }
        Ok(())
    }

    /// Whether the fence closes free devices too, unless their pool says otherwise.
    pub(crate) fn closes_all(&self) -> bool {
        self.policy.fence.as_ref().is_some_and(|rules| rules.mode == FenceMode::All)
    }

    fn detect_among(&mut self, is_wanted: fn(&Detect) -> bool) -> Result<(), ConfigError> {
        let root = Sysroot::new(&self.policy.sysroot);
        for kind in std::mem::take(&mut self.source.candidates) {
            let Some(detect) = kind.detect.filter(|it| is_wanted(it) && (it.present)(&root)) else {
                self.source.candidates.push(kind);
                continue;
            };
            let is_first = !self.has_pool(detect.pool) && !(detect.gives_way)(&root);
            let name = if is_first { detect.pool } else { kind.name };
            if self.has_pool(name) {
                continue;
            }
            let name = name.parse().map_err(ConfigError::new)?;
            let mut pool = pool::build(name, &kind, &self.policy.sysroot, Vec::new())
                .map_err(|error| error.at(format!("the detected vendor {}", kind.name)))?;
            // Whoever uses such devices without a lease has not been told of this pool.
            if self.closes_all() && !pool.vendor.is_guarded() {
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
