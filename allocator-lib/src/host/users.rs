//! The host's users and groups.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{env, fs};

use rustix::process::{getgid, getgroups, getuid};

use super::tool::{self, Tool};
use crate::model::{Caller, People, Process};

/// How long a directory service is given to answer.
const PATIENCE: Duration = Duration::from_secs(5);

impl Caller {
    /// The real user of this process, or the one that has called sudo. Only root is believed about that.
    pub fn current() -> Self {
        let real = getuid();
        let sudos = env::var("SUDO_UID").ok().filter(|_| real.is_root());
        let uid = sudos.and_then(|uid| uid.parse().ok()).unwrap_or(real.as_raw());
        let groups = getgroups().unwrap_or_default().into_iter().chain([getgid()]);
        Self { is_root: real.is_root(), ..Self::new(uid, groups.map(|it| it.as_raw()).collect()) }
    }

    /// The user `uid`, whose process is in the groups `gids`.
    pub fn new(uid: u32, gids: Vec<u32>) -> Self {
        let number = uid.to_string();
        let name = look_up("passwd", &number).map_or(number, |(name, _)| name);
        Self { uid, name, gids, is_root: uid == 0 }
    }

    /// Whether `process` is this user's own, and has no other's rights.
    pub fn owns(&self, process: &Process) -> bool {
        let status = fs::read(format!("/proc/{}/status", process.pid())).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let is_ours = |uid: &str| {
            uid.parse().is_ok_and(|uid| uid == self.uid || person_behind(uid) == self.uid)
        };
        let uids = status.lines().find_map(|line| line.strip_prefix("Uid:"));
        // Alive after the read, it had its PID during the read.
        uids.is_some_and(|uids| {
            BTreeSet::from_iter(uids.split_whitespace()).into_iter().all(is_ours)
        }) && process.watch().is_some()
    }
}

impl People {
    pub(crate) fn has_user(&self, name: &str) -> bool {
        self.users.iter().any(|user| user.eq_ignore_ascii_case(name))
    }

    pub(crate) fn has(&self, caller: &Caller) -> bool {
        let gid = |group: &String| group.parse().ok().or_else(|| Some(look_up("group", group)?.1));
        self.has_user(&caller.name)
            || self.has_user(&caller.uid.to_string())
            || self.groups.iter().filter_map(gid).any(|gid| caller.gids.contains(&gid))
    }
}

/// The user who can act as `uid`. Rootless engines give each user thousands of ids, and those must not
/// be a way around a cap. Root's are not root, and a range that overlaps real users is not theirs.
pub fn person_behind(uid: u32) -> u32 {
    let owner = range_of(uid)
        .filter(|_| is_nobodys(uid))
        .and_then(|(owner, _)| owner.parse().ok().or_else(|| Some(look_up("passwd", &owner)?.1)));
    owner.filter(|owner| *owner != 0).unwrap_or(uid)
}

/// One id for all those of a user's range, found without waiting for a directory service.
pub fn first_of_range(uid: u32) -> u32 {
    range_of(uid).filter(|(owner, _)| !["root", "0"].contains(&&**owner)).map_or(uid, |it| it.1)
}

/// The owner and the first id of the range that has `uid`: see subuid(5).
fn range_of(uid: u32) -> Option<(String, u32)> {
    range_in(&fs::read_to_string("/etc/subuid").ok()?, uid)
}

fn range_in(ranges: &str, uid: u32) -> Option<(String, u32)> {
    ranges.lines().find_map(|line| {
        let [owner, first, count] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        let first = first.parse().ok()?;
        (uid.checked_sub(first)? < count.parse().ok()?).then(|| (owner.to_owned(), first))
    })
}

/// Whether it is known that no user has this id. A directory service that doesn't answer may have one.
fn is_nobodys(uid: u32) -> bool {
    const NOT_FOUND: i32 = 2;
    let key = uid.to_string();
    let is_unlisted = || {
        let answer = getent("passwd", &key).output_within(PATIENCE);
        answer.is_ok_and(|it| it.status.code() == Some(NOT_FOUND))
    };
    local("passwd", &key).is_none() && (tool::find("getent").is_none() || is_unlisted())
}

fn getent(database: &str, key: &str) -> Tool {
    Tool::new("getent").args(["--", database, key])
}

/// The name and id of the entry that has `key` as either. A static program can't load the C
/// library's modules for LDAP and the like, so getent does.
fn look_up(database: &str, key: &str) -> Option<(String, u32)> {
    local(database, key)
        .or_else(|| find(&getent(database, key).output_within(PATIENCE).ok()?.success().ok()?, key))
}

fn local(database: &str, key: &str) -> Option<(String, u32)> {
    find(&String::from_utf8_lossy(&fs::read(format!("/etc/{database}")).ok()?), key)
}

fn find(entries: &str, key: &str) -> Option<(String, u32)> {
    entries.lines().find_map(|entry| {
        let mut fields = entry.split(':');
        let (name, id) = (fields.next()?, fields.nth(1)?);
        let is_it = id == key || name.eq_ignore_ascii_case(key);
        Some((is_it.then(|| name.to_owned())?, id.parse().ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_passwd_and_subuid() {
        devlease_fuzz::texts(["ann:x:1000:1000::/:\n", "ann:100000:65536\n"], |[users, ranges]| {
            find(users, "1000").is_some() & range_in(ranges, 100_007).is_some()
        });
    }
}
