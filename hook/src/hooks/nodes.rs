//! Gives a container in a user namespace its own copies of the nodes in its spec.
//!
//! runc binds the host's nodes there, and their owner and group are nobody's in the container. It also
//! makes up for NRI, which can add neither a group nor a node with less than full access.

use allocator_lib::{Grant, LeaseId, Node};
use anyhow::Result;

use super::State;
use crate::live;
use crate::oci::SpecFile;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[arg(long = "node", value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Node>(text))]
    nodes: Vec<Node>,
    /// A group of the grant.
    #[arg(long = "group", value_name = "GID")]
    groups: Vec<u32>,
    /// The nodes' lease, if the spec lacks them.
    #[arg(long, value_name = "TOKEN")]
    lease: Option<LeaseId>,
}

/// A copy never fails: the container has the nodes as its runtime made them, which may be enough.
pub(super) fn run(state: &State, args: &Args) -> Result<()> {
    if let Some(lease) = &args.lease {
        return give(state, args, lease);
    }
    if let Err(error) = copy(state, args) {
        log::warn!(
            "{} may be unable to open its devices in its user namespace: {error:#}",
            state.id
        );
    }
    Ok(())
}

fn give(state: &State, args: &Args, lease: &LeaseId) -> Result<()> {
    let spec = SpecFile::read(&state.bundle.join("config.json"))?.spec;
    let mut grant = Grant::new(lease.clone());
    (grant.nodes, grant.groups) = (args.nodes.clone(), args.groups.clone());
    live::apply(state.pid()?, &spec.rootfs(&state.bundle), &spec.0, &grant)?.keep();
    Ok(())
}

fn copy(state: &State, args: &Args) -> Result<()> {
    let spec = SpecFile::read(&state.bundle.join("config.json"))?.spec;
    live::copy_nodes(state.pid()?, &spec.rootfs(&state.bundle), &spec.0, &args.nodes, &args.groups)
}
