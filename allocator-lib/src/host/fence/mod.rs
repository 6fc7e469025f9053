//! The fence: a device program on a cgroup v2 folder, and the map that it judges by.
//!
//! The cgroup keeps the program, and the program its map, so nothing has to run or be pinned. Each
//! store's is found again by its name. A key of the map is a subject and a cgroup's id:
//!
//! | Subject | Cgroup | Says |
//! |---|---|---|
//! | Device | 0 | Until when it is closed, and in the lower 32 bits its pool |
//! | Device | Any | That cgroup is admitted to it |
//! | Pool | Any | That cgroup is confined to the devices that it is admitted to |

mod gates;
mod pass;
mod program;

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub(crate) use self::gates::{Gates, Held};
pub(crate) use self::pass::with_pass;
use super::bpf::code::node_type;
use super::bpf::{Attached, Entries, Key, Map, Program};
use super::{cgroup, crash_point};
use crate::model::{NodeNumber, PoolName, short_hash};

/// With its type above them, a device's subject has more than 32 bits, which sets it apart from a pool's.
const MAJOR_BITS: u32 = NodeNumber::MAJOR_BITS;
const MINOR_BITS: u32 = NodeNumber::MINOR_BITS;

/// Reading a map takes time for each place in it, so it starts small and is replaced when it is full.
const LEAST_CAPACITY: usize = 512;

const PREFIX: &str = "devlease";

/// The place of one store's fence.
pub(crate) struct Fence {
    cgroup: File,
    name: String,
    attached: Attached,
}

/// The kernel has refused the fence's program, and will do so again.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub(crate) struct Unsupported(anyhow::Error);

impl Fence {
    /// That of the store in `state_dir`, on `folder`.
    pub(crate) fn at(folder: &Path, state_dir: &Path) -> Result<Self> {
        ensure!(cgroup::is_v2(folder), "{} is not a folder of cgroup v2", folder.display());
        let cgroup = File::open(folder).with_context(|| folder.display().to_string())?;
        let store = state_dir.canonicalize().unwrap_or_else(|_| state_dir.into());
        let hash = short_hash(store.as_os_str().as_encoded_bytes().iter().copied());
        let name = format!("{PREFIX}{:07x}", hash >> 4);
        Ok(Self { attached: Attached::to(&cgroup)?, cgroup, name })
    }

    pub(crate) fn is_up(&self) -> bool {
        self.program().is_some()
    }

    /// Makes the kernel enforce `gates`, and attaches the program if it must.
    pub(crate) fn set(&self, gates: &Gates<'_>) -> Result<()> {
        let Some(program) = self.program() else { return self.raise(gates) };
        match change(&program.map()?, &entries(gates)) {
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => self.raise(gates),
            changed => changed.context("cannot change its map"),
        }
    }

    /// Attaches a new program for `gates`, which takes the place of any other in one step.
    pub(crate) fn raise(&self, gates: &Gates<'_>) -> Result<()> {
        let wanted = entries(gates);
        ensure!(self.attached.has_room(), "another device program there allows no second one");
        let (program, map) = self.load(wanted.len()).map_err(Unsupported)?;
        change(&map, &wanted).context("cannot fill its map")?;
        match self.program() {
            Some(old) => program.replace(old, &self.cgroup, self.attached.flags),
            None => program.add_to(&self.cgroup),
        }
    }

    /// Loads a program, with an empty map that has room for `count` entries and as many again.
    pub(crate) fn load(&self, count: usize) -> Result<(Program, Map)> {
        let capacity = (2 * count).next_power_of_two().max(LEAST_CAPACITY).try_into()?;
        let map = Map::new(&self.name, capacity).context("the kernel refuses its map")?;
        Ok((program::load(&self.name, &map)?, map))
    }

    /// Takes it away. Returns whether it was there.
    pub(crate) fn remove(&self) -> Result<bool> {
        self.program().map(|it| it.remove_from(&self.cgroup)).transpose().map(|it| it.is_some())
    }

    fn program(&self) -> Option<&Program> {
        self.attached.programs.iter().find(|it| it.name().is_ok_and(|name| name == self.name))
    }
}

/// Admits before it closes, and opens before it forgets, so that no holder is shut out in between.
fn change(map: &Map, wanted: &Entries) -> io::Result<()> {
    let (mut is_there, mut old) = (vec![false; wanted.len()], Vec::new());
    for (key, value) in map.entries()? {
        match wanted.binary_search_by_key(&key, |(key, _)| *key) {
            Ok(position) => is_there[position] = wanted[position].1 == value,
            Err(_) => old.push(key),
        }
    }
    let rank = |[subject, cgroup]: &Key| (*cgroup == 0, *subject <= u64::from(u32::MAX));
    let missing = wanted.iter().zip(is_there).filter(|(_, is_there)| !is_there);
    let mut new = Vec::from_iter(missing.map(|(entry, _)| entry));
    new.sort_by_key(|(key, _)| rank(key));
    old.sort_by_key(rank);
    new.into_iter().try_for_each(|(key, value)| map.insert(key, *value))?;
    old.iter()
        .rev()
        .try_for_each(|key| map.remove(key).inspect(|()| crash_point("fence-half-changed")))
}

/// They are sorted.
fn entries(gates: &Gates) -> Entries {
    let device = |number: &NodeNumber| {
        let major = u64::from(node_type(number.block)) << MAJOR_BITS | u64::from(number.major);
        major << MINOR_BITS | u64::from(number.minor)
    };
    let pool = |name: &PoolName| u64::from(short_hash(name.as_str().bytes()));
    let devices = gates.devices.iter().map(|(number, gate)| {
        ([device(number), 0], gate.closed_until.min(u32::MAX.into()) << 32 | pool(gate.pool))
    });
    let admitted = gates.admitted.iter().map(|(number, cgroup)| ([device(number), *cgroup], 0));
    let confined = gates.confined.iter().map(|(name, cgroup)| ([pool(name), *cgroup], 0));
    let mut entries = Vec::from_iter(devices.chain(admitted).chain(confined));
    entries.sort();
    entries.dedup();
    entries
}
