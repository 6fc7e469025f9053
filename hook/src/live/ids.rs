//! Users and groups: whom a container runs as, and what its ids are on the host.

use allocator_lib::Node;
use anyhow::{Context, Result};
use serde_json::Value;

use super::Init;

/// The ids of one container.
pub(super) struct Ids {
    /// The maps of its user namespace, if it has one of its own.
    maps: Option<(IdMap, IdMap)>,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    root: (u32, u32),
}

/// Ranges of ids, each as its first id inside, its first id outside and its length.
struct IdMap(Vec<[u32; 3]>);

impl IdMap {
    fn parse(text: &str) -> Self {
        let numbers: Vec<u32> = text.split_whitespace().filter_map(|n| n.parse().ok()).collect();
        Self(numbers.as_chunks().0.to_vec())
    }

    fn outside(&self, id: u32) -> Option<u32> {
        self.0.iter().find_map(|&[inside, outside, length]| {
            id.checked_sub(inside).filter(|offset| *offset < length).map(|offset| outside + offset)
        })
    }
}

impl Ids {
    pub(super) fn of(init: &Init, spec: &Value) -> Result<Self> {
        let map = |name| init.read(name).map(|text| IdMap::parse(&text));
        let maps =
            if init.shares("user")? { None } else { Some((map("uid_map")?, map("gid_map")?)) };
        Self::new(maps, &spec["process"]["user"])
    }

    fn new(maps: Option<(IdMap, IdMap)>, user: &Value) -> Result<Self> {
        let id = |value: &Value| value.as_u64().and_then(|id| u32::try_from(id).ok());
        let (uid, gid) = (id(&user["uid"]).unwrap_or(0), id(&user["gid"]).unwrap_or(0));
        let groups = user["additionalGids"].as_array().into_iter().flatten().filter_map(id);
        let root = match &maps {
            None => (0, 0),
            Some((uids, gids)) => {
                let user = uids.outside(0).or_else(|| uids.outside(uid));
                let group = gids.outside(0).or_else(|| gids.outside(gid));
                user.zip(group).context("the container maps neither root nor its own user")?
            }
        };
        Ok(Self { maps, uid, gid, groups: groups.collect(), root })
    }

    /// Whether the container has a user namespace of its own.
    pub(super) fn are_mapped(&self) -> bool {
        self.maps.is_some()
    }

    /// The host's ids for the container's root or, if it maps no root, for its user.
    pub(super) fn root(&self) -> (u32, u32) {
        self.root
    }

    /// The host's ids for the owner and the group of the container's copy of `node`.
    ///
    /// A process that exists can't be added to the `granted` groups. If it would need one to open
    /// the node, the copy gets the process's own group, which comes to the same access.
    pub(super) fn owner_of(&self, node: &Node, granted: &[u32]) -> (u32, u32) {
        let has_access = [0, node.uid].contains(&self.uid) || self.groups.contains(&node.gid);
        let gid = if !has_access && granted.contains(&node.gid) { self.gid } else { node.gid };
        let Some((uids, gids)) = &self.maps else { return (node.uid, gid) };
        (uids.outside(node.uid).unwrap_or(self.root.0), gids.outside(gid).unwrap_or(self.root.1))
    }
}

#[cfg(test)]
mod tests {
    use allocator_lib::NodeEdit;
    use serde_json::json;

    use super::*;

    fn node(uid: u32, gid: u32) -> Node {
        let mut node = Node::resolve(&NodeEdit::new("/dev/null")).unwrap();
        (node.uid, node.gid) = (uid, gid);
        node
    }

    #[test]
    fn an_owner_is_mapped_and_an_unmapped_one_becomes_the_containers_root() {
        let map = || IdMap::parse("         0       1000          1\n 1 100000 65536\n");
        let ids = Ids::new(Some((map(), map())), &json!({})).unwrap();
        assert_eq!(ids.owner_of(&node(0, 44), &[44]), (1000, 100_043));
        assert_eq!(ids.owner_of(&node(65_536, 65_537), &[]), (165_535, 1000));
    }

    #[test]
    fn a_node_changes_group_only_for_a_user_who_lacks_a_granted_one() {
        let owner = |user, granted| Ids::new(None, &user).unwrap().owner_of(&node(0, 44), granted);
        assert_eq!(owner(json!({"uid": 7, "gid": 8}), &[44]), (0, 8));
        assert_eq!(owner(json!({"uid": 7, "gid": 8}), &[]), (0, 44));
        assert_eq!(owner(json!({"uid": 7, "gid": 8, "additionalGids": [44]}), &[44]), (0, 44));
        assert_eq!(owner(json!({"uid": 0, "gid": 0}), &[44]), (0, 44));
    }

    #[test]
    fn fuzz_id_map() {
        devlease_fuzz::seeds(["0 1000 1\n1 100000 65536\n"])
            .text(|text| IdMap::parse(text).outside(44).is_some());
    }
}
