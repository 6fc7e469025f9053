//! The poststop stage: the fast way back for a container's devices.

use allocator_lib::{Lease, LeaseId, LifeSigns, Owner, OwnerKind};
use anyhow::Result;
use devlease_config::Config;

use super::State;
use crate::broker::Leases;
use crate::leasing::{lease, pending};

/// Never fails: that would fail the runtime's `delete`, and a dead holder is reclaimed anyway.
pub(super) fn run(config: Result<Config>, state: &State, lease_id: Option<&LeaseId>) {
    if let Err(error) = config.and_then(|config| release(&config, state, lease_id)) {
        log::warn!("any lease of {} will be reclaimed later: {error:#}", state.id);
    }
}

fn release(config: &Config, state: &State, lease_id: Option<&LeaseId>) -> Result<()> {
    let allocator = Leases::of(config)?;
    // The broker has its own scopes, and ends only a dead lease of the caller's.
    let is_ours = |Lease { owner, .. }: &Lease| {
        owner.kind == OwnerKind::Container
            && (owner.scope == state.scope() || allocator.is_brokered())
    };
    let ours: Vec<_> = match lease_id {
        Some(lease_id) => allocator.lease(lease_id)?.into_iter().collect(),
        None => allocator.leases_of(&state.id)?.into_iter().filter(is_ours).collect(),
    };
    // A wrapper that still waits for the runtime knows the outcome, and releases by itself.
    let is_left_to_us = |lease: &&Lease| !lease.owner.life.is_starting();
    for lease in ours.iter().filter(is_left_to_us) {
        if pending::is_pending(lease) {
            // The container ended before it could take the lease over.
            let ended = Owner::new(OwnerKind::Container, &state.id, LifeSigns::default());
            allocator.hand_over(&lease.id, &ended)?;
        } else if lease.owner.id != state.id {
            // This container was refused, since its spec has another's lease.
            continue;
        }
        lease::release_if_ended(&allocator, &lease.id, true)?;
    }
    Ok(())
}
