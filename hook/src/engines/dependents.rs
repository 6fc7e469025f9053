//! Finds the containers that could not be started again without devlease's place in an engine.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use allocator_lib::{LifeSigns, Owner, OwnerKind};
use anyhow::Result;

use super::{Engine, NAME, Place, Way, crio, docker};
use crate::oci::docker::Record;
use crate::oci::{SpecFile, parent_of, request};

/// The names of those containers, among the `holders` of leases and in the engine's own records.
pub(crate) fn dependents(place: &Place, holders: &[Owner]) -> Result<BTreeSet<String>> {
    let holders = holders.iter().filter(|owner| owner.kind == OwnerKind::Container);
    let Some(engine) = place.engine else {
        return Ok(holders.filter(|owner| has_cdi_name(owner)).map(Owner::to_string).collect());
    };
    // A container keeps the name of its runtime. All else is looked up afresh at each start.
    let mut ways = engine.registrations(&place.path)?.into_iter().map(|it| it.way);
    if ways.all(|way| matches!(way, Way::Hooks | Way::Plugin)) {
        return Ok(BTreeSet::new());
    }
    let crios_root = (engine == Engine::Crio).then(|| crio::root(&place.path)).transpose()?;
    let wrapped = holders.filter(|owner| match &crios_root {
        Some(root) => Path::new(&owner.scope) == Path::new(root),
        None => wrapping_engine(owner) == Some(engine),
    });
    let mut names: BTreeSet<_> = wrapped.map(Owner::to_string).collect();
    if engine == Engine::Docker {
        let records = Record::all(&docker::data_root(&place.path)?);
        names.extend(records.filter(|record| record.has_runtime(NAME)).map(|record| {
            let mut owner = Owner::new(OwnerKind::Container, record.id(), LifeSigns::default());
            owner.name = Some(record.name().into());
            owner.to_string()
        }));
    }
    Ok(names)
}

/// The scope of a lease that a hook took is its container's bundle.
fn has_cdi_name(owner: &Owner) -> bool {
    let bundle = Path::new(&owner.scope);
    let spec = bundle.is_absolute().then(|| SpecFile::read(&bundle.join("config.json")).ok());
    spec.flatten().is_some_and(|file| !request::in_hooks(&file.spec).is_empty())
}

/// The scope of a lease that the wrapper took is the runtime's root, which containerd names after
/// its client's namespace. Podman gives none.
fn wrapping_engine(owner: &Owner) -> Option<Engine> {
    let root = Path::new(&owner.scope);
    match root.file_name().and_then(|name| name.to_str()) {
        Some("moby") => Some(Engine::Docker),
        Some("k8s.io") => Some(Engine::Containerd),
        Some(_) => None,
        None => {
            let parent = parent_of(owner.life.process()?.pid())?;
            let name = fs::read_to_string(format!("/proc/{parent}/comm")).ok()?;
            name.starts_with("conmon").then_some(Engine::Podman)
        }
    }
}
