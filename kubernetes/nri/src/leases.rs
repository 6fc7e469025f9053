//! Containers' leases in the node's store. Everything here blocks.
//!
//! A lease is pending, as precreate's is, until a hook that comes with it hands it to its container.
//! From then on it is like any other, and needs no plugin.

use std::collections::HashSet;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use allocator_lib::{Allocator, Asking, Grant, LeaseId, LifeSigns, Owner, OwnerKind, Process};
use anyhow::{Context, Result, ensure};
use devlease::broker::Leases;
use devlease::guards::{self, Admission, Stage, Verdict, Way};
use devlease::leasing::lease;
use devlease::leasing::watch::CancelSigns;
use devlease::oci::{self, OwnHook, Spec, request};
use devlease_config::{Config, PartialConfig};

use crate::adjustment;
use crate::messages::{Adjustment, Container};
use crate::spec::NOWHERE;

/// How long devices are kept for a container's next try, and then again for its start.
pub(crate) const KEPT_FOR: Duration = Duration::from_secs(60);

/// The node, as one engine's plugin sees it. Like the programs that start containers, it reads the
/// configuration each time.
pub(crate) struct Node {
    config_file: Option<PathBuf>,
    /// What the scope of each of our pending leases begins with.
    scope: String,
    us: Process,
}

/// What a container is to get. Dropped before [`Self::keep`], it gives its devices back.
pub(crate) struct Prepared {
    hook: OwnHook,
    verdict: Verdict,
    is_unconfined: bool,
    taken: Option<(Leases, Grant)>,
}

impl Node {
    pub(crate) fn new(config_file: Option<&Path>, socket: &Path) -> Result<Self> {
        let config_file = config_file.map(path::absolute).transpose()?;
        let scope = format!("nri:{}:", path::absolute(socket)?.display());
        Ok(Self { config_file, scope, us: Process::current()? })
    }

    /// Stands in for every try to create `container`, and is alive while the plugin is.
    pub(crate) fn owner(&self, container: &Container, spec: &Spec) -> Owner {
        let mut owner =
            Owner::new(OwnerKind::Container, &container.id, LifeSigns::starting(self.us));
        owner.scope = format!("{}{}:{}", self.scope, container.pod_id, container.name);
        oci::describe(&mut owner, spec, NOWHERE.as_ref());
        owner
    }

    /// Leases what the container of `spec` asks for or names. With `None` it starts as it is.
    pub(crate) fn prepare(
        &self,
        spec: &Spec,
        owner: &Owner,
        asking: Asking,
    ) -> Result<Option<Prepared>> {
        let Some(Admission { mut config, request, verdict }) = self.admit(spec, &owner.id)? else {
            return Ok(None);
        };
        let leasing = |request| {
            // The kubelet doesn't come back to a container that it has failed to start.
            let allocator = Leases::of(&config)?;
            let earlier =
                allocator.leases()?.into_iter().filter(|it| it.owner.scope == owner.scope);
            earlier.for_each(|it| lease::give_back(&allocator, &it.id));

            let (asking, signs) = (Asking { is_pending: true, ..asking }, CancelSigns::default());
            lease::acquire(&mut config, spec, NOWHERE.as_ref(), owner, request, asking, || {
                Ok(signs)
            })
            .map_err(|error| verdict.explain(error))
        };
        let taken = request.map(|it| lease::unless_dispensable(it, leasing)).transpose()?.flatten();
        if taken.is_none() && !verdict.edits_spec() {
            return Ok(None);
        }
        let hook = OwnHook::new(&config).inspect_err(|_| give_back(taken.as_ref()))?;
        let (hook, is_unconfined) = (hook.handing_over(), owner.unconfined);
        Ok(Some(Prepared { hook, verdict, is_unconfined, taken }))
    }

    /// Refuses the container `id`, which was created without us, if it lacks a lease that it needs.
    pub(crate) fn ensure_served(&self, spec: &Spec, id: &str) -> Result<()> {
        let Some(Admission { request: Some(request), .. }) = self.admit(spec, id)? else {
            return Ok(());
        };
        ensure!(
            request::is_dispensable(&request)
                || self.store()?.leases()?.iter().any(|lease| lease.owner.id == id),
            "the container needs `{request}`, but it was created while the NRI plugin was away, \
             and has no lease. Create it again"
        );
        Ok(())
    }

    /// Ends the lease of the container `id`, which its engine has stopped or removed.
    pub(crate) fn release(&self, lease_id: &LeaseId, id: &str) -> Result<()> {
        let Some(lease) = self.store()?.lease(lease_id)? else { return Ok(()) };
        let allocator = Leases::of(&Config::load(self.config_file.as_deref())?)?;
        if lease.is_pending() {
            allocator.release(lease_id)?;
        } else if lease.owner.id == id {
            lease::release_if_ended(&allocator, lease_id, true)?;
        }
        Ok(())
    }

    /// The leases that have been sent to the engine, but are not among those of its containers.
    pub(crate) fn lost(&self, known: &HashSet<LeaseId>) -> Result<Vec<LeaseId>> {
        let leases = self.store()?.leases()?.into_iter();
        let ours = leases.filter(|it| it.is_pending() && it.owner.scope.starts_with(&self.scope));
        let sent = ours.filter(|lease| !lease.owner.life.is_starting());
        Ok(sent.map(|lease| lease.id).filter(|id| !known.contains(id)).collect())
    }

    /// Ends the `lost` leases, and those of containers that have ended with nobody listening.
    pub(crate) fn reclaim(&self, lost: &[LeaseId]) -> Result<()> {
        if !self.store()?.leases()?.is_empty() {
            let allocator = Leases::of(&Config::load(self.config_file.as_deref())?)?;
            lost.iter().for_each(|lease| lease::give_back(&allocator, lease));
            allocator.reclaim()?;
        }
        Ok(())
    }

    fn admit(&self, spec: &Spec, id: &str) -> Result<Option<Admission>> {
        let config_file = self.config_file.as_deref();
        // NRI can take no node and no hook out of a spec, so the container gets all that it names.
        let way = Way { stage: Stage::Created, config_file, runtime: None };
        guards::admit(spec, id, Config::load(config_file).map_err(Into::into), way)
    }

    /// For a look at the leases, which needs no pools.
    fn store(&self) -> Result<Allocator> {
        oci::allocator_at(&PartialConfig::read(self.config_file.as_deref()).state_dir)
    }
}

impl Prepared {
    /// The changes to `spec`. From now on the lease waits for that container, plugin or no plugin.
    pub(crate) fn adjust(&self, spec: &Spec) -> Result<Adjustment> {
        let grant = self.taken.as_ref().map(|(_, grant)| grant);
        let adjustment = adjustment::of(spec, self.is_unconfined, &self.verdict, grant, &self.hook)
            .context("cannot edit the container's spec")?;
        if let Some((allocator, grant)) = &self.taken {
            let is_held = allocator.bind(&grant.lease, LifeSigns::default().or_for(KEPT_FOR))?;
            ensure!(is_held, "the lease was ended while its devices were being prepared");
        }
        Ok(adjustment)
    }

    pub(crate) fn lease(&self) -> Option<LeaseId> {
        self.taken.as_ref().map(|(_, grant)| grant.lease.clone())
    }

    pub(crate) fn keep(mut self) {
        self.taken = None;
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        give_back(self.taken.as_ref());
    }
}

fn give_back(taken: Option<&(Leases, Grant)>) {
    if let Some((allocator, grant)) = taken {
        lease::give_back(allocator, &grant.lease);
    }
}
