//! Lets a container open devices, or keeps it from them: in its device cgroup, and in its systemd unit.

use std::fs::File;
use std::path::{Path, PathBuf};

use allocator_lib::host::bpf::{Attached, Program};
use allocator_lib::host::is_host_root;
use allocator_lib::{Node, NodeNumber, Permissions};
use anyhow::{Context, Result, ensure};
use cgroups_rs::fs::devices::{DevicePermissions, DeviceType, DevicesController};
use serde_json::Value;

use super::cgroup::Cgroups;
use super::filter::{self, Rule};

/// A container's access to its devices. Dropped without [`keep`](Self::keep), it is taken back.
#[must_use]
#[derive(Default)]
pub struct Access {
    changes: Vec<Change>,
}

enum Change {
    Listed { list: List, rule: Rule },
    Replaced { cgroup: File, flags: u32, old: Program, new: Program },
}

pub(super) fn allow(cgroups: &Cgroups, spec: &Value, nodes: &[Node]) -> Result<Access> {
    let usable = nodes.iter().filter(|node| filter::access(node.permissions) != 0);
    let rules: Vec<Rule> = usable.map(|node| (node.number, node.permissions)).collect();
    let mut access = Access::default();
    if rules.is_empty() || !is_host_root() {
        return Ok(access);
    }
    // First, because systemd answers by writing the cgroup afresh.
    if let Some(unit) = cgroups.unit() {
        unit.allow(nodes, &rules, spec)?;
    }
    for folder in cgroups.folders("devices")? {
        if cgroups.unified {
            access.widen_programs(&folder, &rules).with_context(|| format!("in {folder:?}"))?;
        } else {
            access.list(&folder, &rules)?;
        }
    }
    Ok(access)
}

/// Keeps the container from opening `numbers`, by whatever node. It may still make such nodes, as
/// an engine inside it would.
pub(super) fn deny(cgroups: &Cgroups, numbers: &[NodeNumber]) -> Result<()> {
    if numbers.is_empty() || !is_host_root() {
        return Ok(());
    }
    // The outermost cgroup's word holds for all inside it.
    let folder = cgroups.folders("devices")?.into_iter().next();
    let folder =
        folder.filter(|it| cgroups.is_its_alone(it)).context("it has no cgroup of its own")?;
    if cgroups.unified {
        deny_by_program(&File::open(&folder)?, numbers)?;
    } else {
        let (list, opening) =
            (List::of(&folder), Permissions { read: true, write: true, mknod: false });
        numbers.iter().try_for_each(|number| list.set((*number, opening), false))?;
    }
    cgroups.unit().map_or(Ok(()), |unit| unit.deny(numbers))
}

/// Every attached program must agree to an access, so one more narrows it. A cgroup has room for only
/// 64, and a board may be unplugged more often, so later numbers go into the same one.
fn deny_by_program(cgroup: &File, numbers: &[NodeNumber]) -> Result<()> {
    let attached = Attached::to(cgroup)?;
    let denied = |it: &Program| filter::denied_by(&it.instructions().ok()?);
    let Some((old, mut all)) = attached.programs.iter().find_map(|it| Some((it, denied(it)?)))
    else {
        ensure!(attached.has_room(), "its runtime allows no second device program");
        return Program::load(&filter::denying(numbers))?.add_to(cgroup);
    };
    all.retain(|number| !numbers.contains(number));
    all.extend(numbers);
    Program::load(&filter::denying(&all))?.replace(old, cgroup, attached.flags)
}

/// The device rules of a v1 cgroup.
struct List(DevicesController);

impl List {
    fn of(folder: &Path) -> Self {
        Self(DevicesController::new(folder.into(), PathBuf::new()))
    }

    fn set(&self, (number, permissions): Rule, is_allowed: bool) -> Result<()> {
        let kind = if number.block { DeviceType::Block } else { DeviceType::Char };
        let access = DevicePermissions::from_str(&permissions.to_string())?;
        let set = if is_allowed {
            DevicesController::allow_device
        } else {
            DevicesController::deny_device
        };
        Ok(set(&self.0, kind, number.major.into(), number.minor.into(), &access)?)
    }
}

impl Access {
    /// Leaves the container its access.
    pub fn keep(mut self) {
        self.changes.clear();
    }

    fn list(&mut self, folder: &Path, rules: &[Rule]) -> Result<()> {
        for &rule in rules {
            let list = List::of(folder);
            list.set(rule, true)?;
            self.changes.push(Change::Listed { list, rule });
        }
        Ok(())
    }

    /// Every attached program must agree to an access, so one more could only narrow it. Each is
    /// replaced instead, in one step, by a copy that allows our devices first.
    fn widen_programs(&mut self, folder: &Path, rules: &[Rule]) -> Result<()> {
        let cgroup = File::open(folder)?;
        let Attached { programs, flags } = Attached::to(&cgroup)?;
        for old in programs {
            // systemd's own has the rules by now, and systemd could not take a copy off again.
            if old.name()? == "sd_devices" {
                continue;
            }
            let (new, cgroup) = (filter::widened(&old, rules)?, cgroup.try_clone()?);
            new.replace(&old, &cgroup, flags)?;
            self.changes.push(Change::Replaced { cgroup, flags, old, new });
        }
        Ok(())
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        while let Some(change) = self.changes.pop() {
            let undone = match change {
                Change::Listed { list, rule } => list.set(rule, false),
                Change::Replaced { cgroup, flags, old, new } => old.replace(&new, &cgroup, flags),
            };
            if let Err(error) = undone {
                log::warn!("cannot take back a container's access to a device: {error:#}");
            }
        }
    }
}
