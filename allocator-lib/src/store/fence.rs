//! Keeps the fence in step with the ledger.
//!
//! The fence is made afresh from the ledger after each save, so the next save mends whatever a killed
//! process has left undone. A file beside the ledger has the rest of what that takes, so that even
//! a release with no configuration opens its devices.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::folders::Store;
use super::json;
use crate::host::cgroup;
use crate::host::fence::{Fence, Gates, Held, Unsupported};
use crate::model::{FenceSettings, Lease, PoolNodes};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Notes {
    pub(crate) settings: Option<FenceSettings>,
    #[serde(with = "as_runs")]
    pub(crate) pools: PoolNodes,
    /// Whether it has been taken away, with users' access to closed nodes, until it is refreshed.
    pub(crate) is_removed: bool,
    /// Why the kernel has refused the program. Finding that out is too slow for every start.
    pub(crate) refusal: Option<String>,
}

impl Notes {
    /// Damaged notes count as none. They fill up again as pools are leased from or refreshed.
    pub(crate) fn read(store: &Store) -> Self {
        let bytes = fs::read(store.fence_file()).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// The notes after `edit`. The caller has the lock.
    pub(crate) fn change(store: &Store, edit: impl FnOnce(&mut Self)) -> Self {
        let before = Self::read(store);
        let mut notes = before.clone();
        edit(&mut notes);
        if notes != before
            && let Err(error) = json::save(&store.fence_file(), &notes, |_| Ok(()))
        {
            log::warn!("{error}");
        }
        notes
    }
}

/// Has the kernel enforce what follows from `leases`, and from the `unread`. The caller has the lock.
pub(super) fn reconcile(store: &Store, leases: &[Lease], unread: &[Held<'_>]) -> Result<()> {
    enforce(store, leases, unread, Fence::set)
}

/// The same with a new program, which may be a later release's, and whatever has kept it down.
pub(crate) fn renew(store: &Store, leases: &[Lease]) -> Result<()> {
    Notes::change(store, |notes| (notes.refusal, notes.is_removed) = (None, false));
    enforce(store, leases, &[], Fence::raise)
}

fn enforce(
    store: &Store,
    leases: &[Lease],
    unread: &[Held<'_>],
    set: fn(&Fence, &Gates<'_>) -> Result<()>,
) -> Result<()> {
    let notes = Notes::change(store, |notes| {
        let Some(now) = &store.fence else { return };
        if let Some(old) = notes.settings.replace(now.clone()).filter(|it| it.cgroup != now.cgroup)
        {
            let _ = remove(&old.cgroup, &store.root);
        }
    });
    let Some(FenceSettings { cgroup, modes }) = &notes.settings else { return Ok(()) };
    if notes.is_removed || notes.refusal.is_some() {
        return Ok(());
    }
    let gates = Gates::of(leases, unread, modes, &notes.pools);
    let fence = match Fence::at(cgroup, &store.root) {
        // Such as root in a container, who may not even look.
        Err(_) if gates.is_empty() => return Ok(()),
        fence => fence?,
    };
    match gates.is_empty() {
        true if !fence.is_up() => Ok(()),
        true if modes.are_all_off() => fence.remove().map(drop),
        _ => set(&fence, &gates).inspect_err(|error| {
            if error.is::<Unsupported>() && !fence.is_up() {
                Notes::change(store, |notes| notes.refusal = Some(format!("{error:#}")));
            }
        }),
    }
}

/// Takes the store's fence away, wherever it has been put. Returns whether there was one. Holders'
/// own programs may outlast a removal of devlease, and must not raise it again.
pub(crate) fn take_down(store: &Store) -> Result<bool> {
    if store.boot.exists() {
        Notes::change(store, |notes| notes.is_removed = true);
    }
    remove_everywhere(store)
}

fn remove_everywhere(store: &Store) -> Result<bool> {
    let noted = Notes::read(store).settings;
    let folders = noted.iter().chain(&store.fence).map(|it| it.cgroup.as_path());
    let mut was_up = false;
    for folder in folders.chain(cgroup::v2_root()).filter(|folder| cgroup::is_v2(folder)) {
        was_up |= remove(folder, &store.root)?;
    }
    Ok(was_up)
}

/// Takes away the fence of the store that the configuration named before, whose leases are now ours.
pub(super) fn succeed(store: &Store) {
    let last =
        store.copies.as_ref().and_then(|it| fs::read_link(it.last_used.join("state_dir")).ok());
    if let Some(last) = last.filter(|it| *it != store.root).and_then(|it| Store::open(it).ok()) {
        let _ = remove_everywhere(&Store { fence: store.fence.clone(), ..last });
    }
}

/// The store's fence, unless it is known that there can be none.
pub(crate) fn open(store: &Store) -> Result<Fence> {
    let Some(settings) = &store.fence else { bail!("cgroup v2 is not mounted") };
    Fence::at(&settings.cgroup, &store.root)
}

fn remove(cgroup: &Path, state_dir: &Path) -> Result<bool> {
    Fence::at(cgroup, state_dir)?.remove()
}

/// Every start reads every pool's nodes, so those in a row are stored as the first, and how many follow.
mod as_runs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serializer};

    use crate::model::{NodeNumber, PoolName, PoolNodes};

    type Run = (u64, u8);

    pub(super) fn serialize<S: Serializer>(all: &PoolNodes, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(all.iter().map(|(pool, nodes)| (pool, runs(nodes))))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PoolNodes, D::Error> {
        let all = BTreeMap::<PoolName, Vec<Run>>::deserialize(from)?.into_iter();
        Ok(all.map(|(pool, runs)| (pool, nodes(&runs))).collect())
    }

    fn runs(nodes: &[NodeNumber]) -> Vec<Run> {
        let mut runs = Vec::<Run>::new();
        for bits in nodes.iter().map(|node| node.to_bits()) {
            match runs.last_mut() {
                Some((first, more)) if *more < u8::MAX && *first + u64::from(*more) + 1 == bits => {
                    *more += 1
                }
                _ => runs.push((bits, 0)),
            }
        }
        runs
    }

    fn nodes(runs: &[Run]) -> Vec<NodeNumber> {
        let mut nodes = Vec::new();
        for &(first, more) in runs {
            nodes.extend((first..=first.saturating_add(more.into())).map(NodeNumber::from_bits));
        }
        nodes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::NodeNumber;

    #[test]
    fn notes_keep_nodes_in_long_rows_and_apart() {
        let node = |block, major, minor| NodeNumber { block, major, minor };
        let row = (0..600).chain([602, 604, 605]).map(|minor| node(false, 60, minor));
        let nodes = row.chain([node(false, 61, 606), node(true, 61, 607)]).collect();
        let notes = Notes { pools: [("cam".parse().unwrap(), nodes)].into(), ..Notes::default() };
        let text = serde_json::to_string(&notes).unwrap();
        assert!(text.len() < 300, "{text}");
        assert_eq!(serde_json::from_str::<Notes>(&text).unwrap(), notes);
    }
}
