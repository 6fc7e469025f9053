//! The `cdi` vendor: a pool of the devices that a host's specs give for one kind.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Condition, Device, Edits, Holding, Inventory, Usage, Vendor,
};
use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;
use serde::{Deserialize, Serialize};

use super::check::check_kind;
use super::{ContainerEdits, Spec, files};
use crate::sysroot::stamp;
use allocator_lib::host::Sysroot;
use devlease_settings::Absolute;
use devlease_settings::Settings;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    /// Which specs to use. Default: the pool's name if it has a `/`, else the only kind.
    kind: Option<String>,
    /// Files and folders, of which later ones win. Default: `["/etc/cdi", "/var/run/cdi"]`.
    specs: Option<Vec<Absolute>>,
    /// Names or patterns of the devices to take. Default: all.
    #[serde(default)]
    devices: Vec<String>,
}

/// Looks at those of a pool's devices whose make is known.
type Look<T> = fn(&Sysroot, &Call, &[Device]) -> Result<Vec<T>>;

struct Cdi {
    root: Sysroot,
    kind: Option<String>,
    /// Files and folders. A later one wins.
    places: Vec<PathBuf>,
    /// The names to take. With none, all are.
    wanted: Vec<Pattern>,
    inspect: Look<Condition>,
    usage: Look<Usage>,
}

/// A spec, and where it was found.
struct Source {
    file: PathBuf,
    priority: usize,
    spec: Spec,
}

/// A device, under all the names that the specs have for it.
struct Entry<'a> {
    names: Vec<&'a str>,
    edits: &'a ContainerEdits,
    /// The position of its [`Source`].
    source: usize,
    /// Another file that defines it, with the same priority.
    rival: Option<&'a Path>,
}

#[derive(Serialize, Deserialize)]
struct Facts {
    /// The edits that each spec has for all its devices.
    specs: Vec<Edits>,
    /// Each device's position in `specs`, and its own edits.
    devices: BTreeMap<String, (usize, Edits)>,
}

pub(crate) fn build(
    settings: Settings<'_>,
    inspect: Look<Condition>,
    usage: Look<Usage>,
) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let keys: Keys = settings.parse()?;
    let kind = keys.kind.map(|kind| kind.trim().to_owned());
    kind.as_deref().map(check_kind).transpose()?;
    let named = keys.specs.map(|specs| specs.into_iter().map(|place| place.0).collect());
    let places = named.unwrap_or_else(|| files::default_places(&root));
    let pattern = |text: &String| {
        Pattern::new(text.trim()).with_context(|| format!("{text:?} in devices is not a pattern"))
    };
    let wanted = keys.devices.iter().map(pattern).collect::<Result<_>>()?;
    Ok(Arc::new(Cdi { root, kind, places, wanted, inspect, usage }))
}

impl Vendor for Cdi {
    fn kind(&self) -> &str {
        "cdi"
    }

    fn capabilities(&self, _facts: &serde_json::Value) -> Capabilities {
        Capabilities { inspects: true, reports_usage: true, ..Capabilities::default() }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn fingerprint(&self) -> Option<String> {
        Some(stamp(self.places.iter().flat_map(|place| files::list(place))))
    }

    fn diagnose(&self, _call: &Call) -> Result<()> {
        let (_, problems) = self.read_all();
        ensure!(problems.is_empty(), "{}", problems.join("; "));
        Ok(())
    }

    fn discover(&self, call: &Call) -> Result<Inventory> {
        let sources = self.sources(call)?;
        let entries = without_groups(merge_aliases(self.entries(&sources)));
        let mut users = BTreeMap::<&Path, usize>::new();
        let shared = sources.iter().map(|source| &source.spec.container_edits);
        for node in entries.iter().map(|entry| entry.edits).chain(shared).flat_map(nodes_of) {
            *users.entry(node).or_default() += 1;
        }
        let specs = sources.iter().map(|source| source.spec.container_edits.to_edits(&self.root));
        let mut facts = Facts { specs: specs.collect(), devices: BTreeMap::new() };
        let mut inventory = Inventory::default();
        for entry in &entries {
            let edits = entry.edits.to_edits(&self.root);
            let mut device = describe(entry, &sources[entry.source])?;
            // A node that the spec gives by number needn't exist on the host.
            let on_host = edits.devices.iter().filter(|n| n.number.is_none() || n.host.exists());
            device.nodes = on_host.map(|node| node.host.clone()).collect();
            device.nodes.retain(|node| users.get(&*self.root.host_path(node)) == Some(&1));
            facts.devices.insert(device.id.to_string(), (entry.source, edits));
            inventory.devices.push(device);
        }
        inventory.facts = serde_json::to_value(facts)?;
        Ok(inventory)
    }

    fn inspect(&self, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        (self.inspect)(&self.root, call, devices)
    }

    fn usage(&self, call: &Call, devices: &[Device]) -> Result<Vec<Usage>> {
        (self.usage)(&self.root, call, devices)
    }

    fn prepare(&self, call: &Call, holding: &Holding) -> Result<Edits> {
        let facts = Facts::deserialize(&*call.facts)?;
        let (mut edits, mut own) = (Edits::default(), Edits::default());
        for device in &holding.devices {
            let found = facts.devices.get(device.id.as_str());
            let (spec, its) = found.with_context(|| format!("no spec has {} now", device.id))?;
            if let Some(caveat) = &device.status {
                log::warn!("{}:{}: {caveat}", call.pool, device.id);
            }
            edits.append(facts.specs.get(*spec).cloned().unwrap_or_default());
            own.append(its.clone());
        }
        // As in CDI, a device's node or mount replaces the spec's at the same path.
        let target =
            |node: &allocator_lib::NodeEdit| node.container.clone().or(Some(node.host.clone()));
        edits.devices.retain(|node| own.devices.iter().all(|its| target(its) != target(node)));
        edits.mounts.retain(|mount| own.mounts.iter().all(|its| its.container != mount.container));
        edits.append(own);
        Ok(edits)
    }
}

impl Cdi {
    /// Every spec that can be read, and what is wrong with the others.
    fn read_all(&self) -> (Vec<Source>, Vec<String>) {
        let (mut sources, mut problems) = (Vec::new(), Vec::new());
        for (priority, place) in self.places.iter().enumerate() {
            for file in files::list(place) {
                match files::read(&file) {
                    Ok(spec) => sources.push(Source { file, priority, spec }),
                    Err(error) => problems.push(format!("{error:#}")),
                }
            }
        }
        (sources, problems)
    }

    /// The specs of the pool's kind. Someone else's broken spec doesn't stand in their way.
    fn sources(&self, call: &Call) -> Result<Vec<Source>> {
        let (mut sources, problems) = self.read_all();
        let kinds: BTreeSet<String> = sources.iter().map(|s| s.spec.kind.clone()).collect();
        let kinds = Vec::from_iter(kinds);
        let named = Some(call.pool.as_str()).filter(|pool| pool.contains('/'));
        let kind = self.kind.as_deref().or(named);
        match kind {
            Some(kind) => sources.retain(|source| source.spec.kind.eq_ignore_ascii_case(kind)),
            None => ensure!(
                kinds.len() < 2,
                "the CDI specs have several kinds: set kind to one of {}",
                kinds.join(", ")
            ),
        }
        if sources.is_empty() {
            let places: Vec<_> = self.places.iter().map(|place| place.to_string_lossy()).collect();
            let kind = kind.map(|kind| format!(" of kind {kind}")).unwrap_or_default();
            let missing = format!(
                "there is no usable CDI spec{kind} (*.json or *.yaml) in {}",
                places.join(" or ")
            );
            let others = (!kinds.is_empty()).then(|| format!("found {}", kinds.join(", ")));
            bail!("{}", [vec![missing], Vec::from_iter(others), problems].concat().join("; "));
        }
        for problem in problems {
            log::warn!("{problem}");
        }
        Ok(sources)
    }

    /// One entry for each wanted name, from the spec with the highest priority.
    fn entries<'a>(&self, sources: &'a [Source]) -> Vec<Entry<'a>> {
        let mut entries = Vec::<Entry>::new();
        let mut positions = BTreeMap::new();
        for (source, Source { spec, priority, .. }) in sources.iter().enumerate() {
            for super::Device { name, container_edits: edits, .. } in &spec.devices {
                if !self.wanted.is_empty() && !self.wanted.iter().any(|p| p.matches(name)) {
                    continue;
                }
                let mut entry = Entry { names: vec![name], edits, source, rival: None };
                let position = *positions.entry(name).or_insert(entries.len());
                if let Some(earlier) = entries.get_mut(position) {
                    let theirs = &sources[earlier.source];
                    entry.rival = (theirs.priority == *priority).then_some(&theirs.file);
                    *earlier = entry;
                } else {
                    entries.push(entry);
                }
            }
        }
        entries
    }
}

fn nodes_of(edits: &ContainerEdits) -> BTreeSet<&Path> {
    edits.device_nodes.iter().map(|node| node.source()).collect()
}

/// Generators list one card several times, by index and by UUID. Without nodes, equal edits don't
/// show that two names mean the same thing.
fn merge_aliases(entries: Vec<Entry>) -> Vec<Entry> {
    let mut merged = Vec::<Entry>::new();
    for entry in entries {
        let has_nodes = !entry.edits.device_nodes.is_empty();
        match merged.iter_mut().find(|other| has_nodes && other.edits == entry.edits) {
            Some(other) => {
                other.names.extend(entry.names);
                other.rival = other.rival.or(entry.rival);
            }
            None => merged.push(entry),
        }
    }
    merged
}

/// Leaves out `all`, and whatever else contains another device: leasing both would give two
/// holders the same hardware.
fn without_groups(mut entries: Vec<Entry>) -> Vec<Entry> {
    if entries.iter().flat_map(|entry| &entry.names).any(|name| *name != "all") {
        entries.iter_mut().for_each(|entry| entry.names.retain(|name| *name != "all"));
        entries.retain(|entry| !entry.names.is_empty());
    }
    let sets: Vec<_> = entries.iter().map(|entry| nodes_of(entry.edits)).collect();
    entries.retain(|entry| {
        let ours = nodes_of(entry.edits);
        !sets.iter().any(|set| (1..ours.len()).contains(&set.len()) && set.is_subset(&ours))
    });
    entries
}

fn describe(entry: &Entry, source: &Source) -> Result<Device> {
    let mut names = entry.names.clone();
    // An index can mean another card after a reboot, and is shorter than a UUID.
    names.sort_by_key(|name| (std::cmp::Reverse(name.len()), *name));
    let mut device = Device::new(names[0].parse()?);
    device.aliases = names[1..].iter().map(|name| (*name).to_owned()).collect();
    let unapplied = entry.edits.unapplied().chain(source.spec.container_edits.unapplied());
    let unapplied = Vec::from_iter(unapplied.collect::<BTreeSet<_>>()).join(" and ");
    device.status = (!unapplied.is_empty()).then(|| format!("leased without its {unapplied}"));
    if let Some(rival) = entry.rival {
        let (first, second) = (rival.display(), source.file.display());
        device.set_unhealthy(format!("both {first} and {second} define it: remove one"));
    }
    Ok(device)
}
