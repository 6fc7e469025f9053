//! Judges a container's `--gpus`, whether that comes as a hook, as a variable or as CDI edits.

use allocator_lib::{Count, Device, Pool};
use anyhow::{Result, bail};
use devlease_config::NamedDevices;

use super::gpus::{self, Gpus};
use super::managed::{self, ManagedNode};
use super::{Case, Stage, amd, claims};

impl Case<'_> {
    /// Whether its nodes may be those that an engine has picked for `--gpus N`. AMD's CDI spec has
    /// nothing but nodes, so only Docker's record tells them from `--device`.
    pub(super) fn may_be_counted(&self, has_hook: bool) -> bool {
        let (spec, id, guards) = (self.spec, self.id, &self.config.guards);
        self.stage == Stage::Spec
            && match gpus::has_cdi_edits(spec) {
                true => gpus::is_count(spec, id, guards),
                false => !has_hook && gpus::dockers_count(spec, id, guards).is_some(),
            }
    }

    /// Where `--gpus N` arrives as the CDI edits of the first N cards, asks for any N instead.
    pub(super) fn count_cdi_cards(&mut self, nodes: &mut Vec<ManagedNode>) {
        let Some(pool) = self.pool_for(!gpus::has_cdi_edits(self.spec)) else { return };
        let Some(inventory) = managed::inventory(&self.allocator, &pool) else { return };
        let is_named = |card: &&Device| {
            nodes.iter().any(|node| node.device.pool == pool.name && node.device.id == card.id)
        };
        let cards: Vec<_> = inventory.devices.iter().filter(is_named).collect();
        let has_index =
            |index: usize| cards.iter().any(|it| it.aliases.contains(&index.to_string()));
        let as_many = Count::Exactly(cards.len());
        let count = match gpus::dockers_count(self.spec, self.id, &self.config.guards) {
            // With more cards than that, it has also been given some by `--device`.
            Some(count) => Some(count).filter(|it| *it == Count::All || *it == as_many),
            None => (0..cards.len()).all(has_index).then_some(as_many),
        };
        if let Some(count) = count.filter(|_| !cards.is_empty()) {
            let numbers = cards.iter().flat_map(|card| gpus::numbers_of(card, &pool));
            self.verdict.removals.nodes.extend(numbers);
            claims::ask_for(self.request, &pool.name, count);
            nodes.retain(|node| node.device.pool != pool.name);
        }
    }

    pub(super) fn judge_hook(&mut self, gpus: &Gpus<'_>) -> Result<()> {
        let guards = &self.config.guards;
        let Some(pool) = self.pool_for(gpus.variable == amd::VARIABLE) else { return Ok(()) };
        let has_claim = self.request.claims.iter().any(|claim| claim.pool == pool.name);
        let count = match gpus.as_count() {
            // `all` may be no more than what every CUDA image says.
            Some(Count::All) if has_claim || guards.named_devices == NamedDevices::Lease => {
                Some(Count::All)
            }
            count => count.filter(|_| gpus::is_count(self.spec, self.id, guards)),
        };
        if let Some(count) = count.filter(|_| self.stage == Stage::Spec) {
            claims::ask_for(self.request, &pool.name, count);
            self.verdict.removals.toolkit = Some(gpus.variable);
        } else if guards.named_devices != NamedDevices::Allow {
            let inventory = managed::inventory(&self.allocator, &pool);
            match inventory.map(|inventory| gpus.devices(&pool.name, &inventory)) {
                Some(Ok(devices)) => {
                    self.verdict.removals.toolkit = self.rule_on(devices)?.then_some(gpus.variable);
                }
                _ if guards.named_devices == NamedDevices::Log => {
                    self.log("unleased", "it names GPUs that can't be found in their pool");
                }
                Some(Err(error)) => return Err(error),
                None => bail!(
                    "the container names GPUs, and pool \"{}\" can't be listed. Run `devlease doctor`",
                    pool.name
                ),
            }
        }
        Ok(())
    }

    /// The pool that the flag draws on. Beside NVIDIA's cards, AMD's have one of their own.
    fn pool_for(&self, may_be_amds: bool) -> Option<Pool> {
        let named = self.allocator.pool(&self.config.guards.gpus_pool);
        let is_amds = |pool: &&Pool| may_be_amds && pool.vendor.kind() == "amd";
        let amds = named.into_iter().chain(self.allocator.pools()).find(is_amds);
        amds.or(named).filter(|pool| pool.vendor.is_guarded()).cloned()
    }
}
