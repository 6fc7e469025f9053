//! Lets one user open a node, by an entry in its access control list. See acl(5).

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

use crate::model::Permissions;

const ATTRIBUTE: &str = "system.posix_acl_access";

// As in `linux/posix_acl_xattr.h`: a version, and then each entry's tag, rights and id.
const VERSION: u32 = 2;
const ENTRY_BYTES: usize = 8;
const USER: u16 = 0x02;
const GROUP: u16 = 0x08;
const OWNER: Whom = (0x01, u32::MAX);
const OWNING_GROUP: Whom = (0x04, u32::MAX);
const MASK: Whom = (0x10, u32::MAX);
const OTHERS: Whom = (0x20, u32::MAX);

/// An entry's tag and id. The kernel wants them in this order.
type Whom = (u16, u32);

struct List(BTreeMap<Whom, u16>);

/// Whether the user needs an entry for `wanted`, and has none. Groups don't count, since a rootless
/// container has none of its user's.
pub(crate) fn is_needed(node: &Path, uid: u32, wanted: Permissions) -> io::Result<bool> {
    let (List(entries), rights) = (List::of(node)?, rights(wanted));
    let whom = if node.metadata()?.uid() == uid { OWNER } else { OTHERS };
    Ok(!entries.contains_key(&(USER, uid)) && entries.get(&whom).unwrap_or(&0) & rights != rights)
}

/// Gives the user an entry. Nobody else gains or loses a right.
pub(crate) fn add(node: &Path, uid: u32, wanted: Permissions) -> io::Result<()> {
    let mut list = List::of(node)?;
    let mask = list.take_mask();
    *list.0.entry((USER, uid)).or_default() |= rights(wanted);
    list.0.insert(MASK, mask | rights(wanted));
    list.write(node)
}

/// Takes the user's entry away. With the last such entry the list goes, and the mode is as it was.
pub(crate) fn remove(node: &Path, uid: u32) -> io::Result<()> {
    let mut list = List::of(node)?;
    if list.0.remove(&(USER, uid)).is_none() {
        return Ok(());
    }
    if !list.0.keys().any(|(tag, _)| [USER, GROUP].contains(tag)) {
        list.take_mask();
    }
    list.write(node)
}

fn rights(wanted: Permissions) -> u16 {
    u16::from(wanted.read) << 2 | u16::from(wanted.write) << 1
}

impl List {
    /// A node with no list has the three entries of its mode.
    fn of(node: &Path) -> io::Result<Self> {
        let mut bytes = vec![0; 1 << 16];
        match getxattr(node, ATTRIBUTE, &mut bytes[..]) {
            Ok(length) => Ok(Self::parse(&bytes[..length])),
            Err(Errno::NODATA | Errno::OPNOTSUPP) => {
                let mode = node.metadata()?.mode();
                let entry = |(whom, shift): (_, u32)| (whom, (mode >> shift & 0o7) as u16);
                Ok(Self([(OWNER, 6), (OWNING_GROUP, 3), (OTHERS, 0)].map(entry).into()))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn parse(bytes: &[u8]) -> Self {
        let (entries, _) = bytes.get(4..).unwrap_or_default().as_chunks();
        let entry = |&[t0, t1, r0, r1, i0, i1, i2, i3]: &[u8; ENTRY_BYTES]| {
            let whom = (u16::from_le_bytes([t0, t1]), u32::from_le_bytes([i0, i1, i2, i3]));
            (whom, u16::from_le_bytes([r0, r1]))
        };
        Self(entries.iter().map(entry).collect())
    }

    /// Cuts the entries that the mask limits down to it, and returns it.
    fn take_mask(&mut self) -> u16 {
        let mask = self.0.remove(&MASK).or(self.0.get(&OWNING_GROUP).copied()).unwrap_or(0);
        let limited = self.0.iter_mut().filter(|(whom, _)| ![OWNER, OTHERS].contains(whom));
        limited.for_each(|(_, rights)| *rights &= mask);
        mask
    }

    fn write(&self, node: &Path) -> io::Result<()> {
        Ok(setxattr(node, ATTRIBUTE, &self.bytes(), XattrFlags::empty())?)
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = VERSION.to_le_bytes().to_vec();
        for ((tag, id), rights) in &self.0 {
            bytes.extend([tag.to_le_bytes(), rights.to_le_bytes()].as_flattened());
            bytes.extend(id.to_le_bytes());
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_access_control_list() {
        let seed = List([(OWNER, 6), ((USER, 1000), 6), (MASK, 4), (OTHERS, 0)].into());
        devlease_fuzz::seeds([seed.bytes()]).bytes(|bytes| {
            let list = List::parse(bytes);
            assert_eq!(List::parse(&list.bytes()).0, list.0);
            list.bytes() == bytes
        });
    }
}
