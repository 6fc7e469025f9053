//! The `static` vendor: devices that the configuration lists, or matches by path or by udev's properties.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use allocator_lib::{
    Call, Capabilities, Condition, Device, DeviceId, Edits, Holding, Inventory, MountEdit,
    NodeEdit, NodeNumber, PowerCycle, Usage, Vendor,
};
use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use crate::sysroot::sort_naturally;
use crate::udev::{self, Rule};
use allocator_lib::host::Sysroot;
use devlease_settings::{Absolute, Size};
use devlease_settings::{Group, Item, List, Settings};

pub(super) const NAME: &str = "static";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Keys {
    /// A list of devices.
    devices: Vec<DeviceKeys>,
    /// Patterns. Each node that matches is a device, named after its file.
    paths: Vec<Glob>,
    /// A table of udev's properties and their patterns. Each piece of hardware with nodes that match
    /// is a device, named after its serial number or else its port.
    udev: Option<Rule>,
    /// Variables for every holder.
    env: BTreeMap<String, String>,
    /// Files and folders for every holder.
    mounts: Vec<MountKeys>,
    /// Numbers here are supplementary groups for every holder. Names say who may lease, as in any pool.
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct DeviceKeys {
    /// Required: its name.
    id: DeviceId,
    /// Its nodes, or links to them. One must be its alone. While one is missing, it is unhealthy.
    #[serde(default)]
    nodes: Vec<Absolute>,
    /// Properties, besides the pool's, by which its nodes are found. While none match, it is unhealthy.
    udev: Option<Rule>,
    /// Other names.
    #[serde(default)]
    aliases: Vec<String>,
    /// Its PCI address, for placement.
    bus_id: Option<String>,
    /// Its NUMA node.
    numa_node: Option<u32>,
    /// For a request's `model`.
    model: Option<String>,
    /// For a request's `memory`.
    memory: Option<Size>,
    /// A command that turns it off and on, for `reset = true` and to end a quarantine.
    power_cycle: Option<PowerCycle>,
}

#[derive(Deserialize)]
struct MountKeys {
    /// Required: the source.
    host: Absolute,
    /// The target. Default: the same path.
    container: Option<Absolute>,
    /// Forbid writing. Default: `false`.
    #[serde(default)]
    read_only: bool,
    /// Such as `["noexec"]`.
    #[serde(default)]
    options: Vec<String>,
}

/// A pattern of absolute paths.
#[derive(Deserialize)]
#[serde(try_from = "Absolute")]
struct Glob(String);

impl TryFrom<Absolute> for Glob {
    type Error = String;

    fn try_from(Absolute(path): Absolute) -> Result<Self, String> {
        let text = path.to_string_lossy().into_owned();
        Pattern::new(&text).map_err(|error| format!("{text:?} is not a pattern: {}", error.msg))?;
        Ok(Self(text))
    }
}

struct Listed {
    root: Sysroot,
    /// Of [`DeviceKeys`]. There may be thousands, which most starts have no use for.
    devices: List,
    paths: Vec<Glob>,
    udev: Option<Rule>,
    switches: OnceLock<Switches>,
    edits: Edits,
}

type Switches = BTreeMap<DeviceId, PowerCycle>;

pub(super) fn build(mut settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let (root, devices) = (settings.root.clone(), settings.set_aside("devices"));
    let Keys { devices: unchecked, paths, udev, env, mounts, groups } = settings.parse()?;
    ensure!(
        !devices.is_empty() || !paths.is_empty() || udev.is_some(),
        "it has no devices. List them in devices, or match their nodes with paths or udev"
    );
    let unchecked = Inventory::new(unchecked.into_iter().map(|keys| keys.device(&root)).collect());
    unchecked.validate()?;
    check_distinct(&unchecked.devices, |node| Some(node.as_os_str()))?;
    let mut edits = Edits::default();
    edits.mounts = mounts.into_iter().map(|keys| keys.mount(&root)).collect();
    let number = |group| if let Group::Number(gid) = group { Some(gid) } else { None };
    (edits.env, edits.groups) = (env, groups.into_iter().filter_map(number).collect());
    edits.validate()?;
    Ok(Arc::new(Listed { root, devices, paths, udev, switches: OnceLock::new(), edits }))
}

/// Refuses a device that has no node of its own, which could give the hardware two holders.
/// `identity` tells when two nodes are the same.
fn check_distinct<'a, T: Ord>(
    devices: &'a [Device],
    identity: impl Fn(&'a Path) -> Option<T>,
) -> Result<()> {
    let nodes = |device: &'a Device| device.nodes.iter().filter_map(|node| identity(node));
    let mut uses: Vec<(T, &DeviceId)> =
        devices.iter().flat_map(|device| nodes(device).map(|node| (node, &device.id))).collect();
    uses.sort_unstable();
    for device in devices {
        let others = nodes(device).map(|node| {
            let from = &uses[uses.partition_point(|(used, _)| *used < node)..];
            let mut users = from.iter().take_while(|(used, _)| *used == node).map(|(_, id)| id);
            users.find(|id| ***id != device.id)
        });
        if let Some([other, ..]) = others.collect::<Option<Vec<_>>>().as_deref() {
            bail!(
                "device \"{}\" has no node of its own: \"{other}\" has {} too. To give one device \
                 several holders, list it once and set max_shared",
                device.id,
                device.nodes[0].display()
            );
        }
    }
    Ok(())
}

impl DeviceKeys {
    fn device(self, root: &Sysroot) -> Device {
        let mut device = Device::new(self.id);
        device.nodes = self.nodes.iter().map(|node| root.path(&node.0)).collect();
        device.aliases = self.aliases;
        device.bus_id = self.bus_id;
        device.numa_node = self.numa_node;
        device.model = self.model;
        device.memory = self.memory.map(|size| size.0);
        device
    }
}

impl MountKeys {
    fn mount(self, root: &Sysroot) -> MountEdit {
        let host = root.path(&self.host.0);
        let mut mount = MountEdit::writable(host, self.container.unwrap_or(self.host).0);
        (mount.read_only, mount.options) = (self.read_only, self.options);
        mount
    }
}

impl Listed {
    /// The device nodes, and links to them, that `glob` matches now.
    fn matches(&self, Glob(glob): &Glob) -> Result<Vec<(PathBuf, NodeNumber)>> {
        let pattern = Sysroot::new(Pattern::escape(&self.root.path("/").to_string_lossy()));
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let found = glob::glob_with(&pattern.path(glob).to_string_lossy(), options)?;
        let mut paths: Vec<PathBuf> = found.flatten().collect();
        sort_naturally(&mut paths);
        let numbered =
            paths.into_iter().map(|path| Some((path.clone(), NodeNumber::of(&path).ok()?)));
        Ok(numbered.flatten().collect())
    }

    /// The listed devices, with the nodes that their properties lead to now.
    fn listed(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Inventory> {
        let mut devices = Vec::new();
        for item in self.devices.items().filter(|item| item.text("id").is_none_or(&is_wanted)) {
            let mut keys: DeviceKeys = item.read()?;
            let rule = keys.udev.take().map(|rule| rule.within(self.udev.as_ref()));
            let mut device = keys.device(&self.root);
            if let Some(rule) = rule {
                self.find_by(&rule, &mut device);
            }
            devices.push(device);
        }
        Ok(Inventory::new(devices))
    }

    fn find_by(&self, rule: &Rule, device: &mut Device) {
        match &udev::find(&self.root, rule)[..] {
            [hardware] => hardware.describe(device),
            [] => device.set_unplugged(format!("nothing is plugged in that has {rule}")),
            several => device.set_unhealthy(format!(
                "the devices at {} all have {rule}. Add ID_SERIAL_SHORT or ID_PATH",
                Vec::from_iter(several.iter().map(|it| it.place.as_str())).join(", ")
            )),
        }
    }

    fn switches(&self) -> &Switches {
        let switch = |item: Item<'_>| {
            let keys: DeviceKeys = item.read().ok()?;
            Some((keys.id, keys.power_cycle?))
        };
        self.switches
            .get_or_init(|| self.devices.items().filter(has_switch).filter_map(switch).collect())
    }
}

fn has_switch(device: &Item<'_>) -> bool {
    device.has("power_cycle")
}

fn matched_device(node: &Path) -> Result<Device> {
    let id = node.file_name().unwrap_or_default().to_string_lossy().parse();
    let mut device = Device::new(id.with_context(|| {
        format!("{} matches paths, but its name is no id. List it in devices", node.display())
    })?);
    device.nodes.push(node.to_owned());
    Ok(device)
}

impl Vendor for Listed {
    fn kind(&self) -> &str {
        NAME
    }

    fn capabilities(&self, _facts: &serde_json::Value) -> Capabilities {
        let omits_unplugged = !self.paths.is_empty() || self.udev.is_some();
        Capabilities {
            omits_unplugged,
            resets: !self.devices.is_empty() && self.devices.items().all(|it| has_switch(&it)),
            follows_links: true,
            inspects: crate::gpu::by_nodes::has_driver(&self.root),
            reports_usage: true,
            ..Capabilities::default()
        }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn diagnose(&self, _call: &Call) -> Result<()> {
        let device = |keys: DeviceKeys| keys.device(&self.root);
        let listed = self.devices.items().map(|item| item.read().map(device));
        check_distinct(&listed.collect::<Result<Vec<_>, _>>()?, |node| NodeNumber::of(node).ok())?;
        for glob in &self.paths {
            ensure!(
                !self.matches(glob)?.is_empty(),
                "no device node matches {}. Check the pattern, and that the driver is loaded",
                glob.0
            );
        }
        if let Some(rule) = self.udev.as_ref().filter(|_| self.devices.is_empty()) {
            ensure!(
                !udev::find(&self.root, rule).is_empty(),
                "no device node has {rule}. Plug one in, and compare with `udevadm info NODE`"
            );
        }
        for host in self.edits.mounts.iter().filter_map(|mount| mount.host.as_ref()) {
            host.metadata().with_context(|| format!("cannot mount {}", host.display()))?;
        }
        Ok(())
    }

    fn discover(&self, call: &Call) -> Result<Inventory> {
        if self.paths.is_empty() && self.udev.is_none() {
            return self.listed(|id| call.is_wanted(id));
        }
        let mut inventory = self.listed(|_| true)?;
        // One node can have several names, and must not become a device under each.
        let listed = inventory.devices.iter().flat_map(|device| &device.nodes);
        let mut seen: BTreeSet<_> = listed.filter_map(|node| NodeNumber::of(node).ok()).collect();
        let mut ids: BTreeSet<_> = inventory.devices.iter().map(|d| d.id.clone()).collect();
        let plugged = self.udev.as_ref().map(|it| udev::find(&self.root, it)).unwrap_or_default();
        for hardware in &plugged {
            let numbers = hardware.nodes.iter().filter_map(|node| NodeNumber::of(node).ok());
            let numbers: BTreeSet<_> = numbers.collect();
            if numbers.is_disjoint(&seen) {
                let id = hardware.id(&plugged)?;
                // A device chooses its own serial number, and must not take another's name by it.
                let id = if ids.contains(&id) { hardware.place.parse()? } else { id };
                let mut device = Device::new(id);
                hardware.describe(&mut device);
                ids.insert(device.id.clone());
                inventory.devices.push(device);
            }
            seen.extend(numbers);
        }
        for glob in &self.paths {
            for (node, _) in self.matches(glob)?.iter().filter(|(_, number)| seen.insert(*number)) {
                let device = matched_device(node)?;
                if !ids.insert(device.id.clone()) {
                    bail!(
                        "{} would be a second device with the id \"{}\". List it in devices, \
                         with an id of its own",
                        node.display(),
                        device.id
                    );
                }
                inventory.devices.push(device);
            }
        }
        Ok(inventory)
    }

    fn inspect(&self, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        crate::gpu::by_nodes::inspect(&self.root, call, devices)
    }

    fn usage(&self, call: &Call, devices: &[Device]) -> Result<Vec<Usage>> {
        crate::gpu::by_nodes::usage(&self.root, call, devices)
    }

    fn power_cycle(&self, device: &DeviceId) -> Option<&PowerCycle> {
        self.switches().get(device)
    }

    fn reset(&self, call: &Call, device: &Device) -> Result<()> {
        let switch = self.power_cycle(&device.id);
        switch
            .context("list it in devices, with power_cycle")?
            .run(call, &device.id, || self.discover(call))
            .map(drop)
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        let mut edits = self.edits.clone();
        for device in &holding.devices {
            if udev::has_found(device) {
                edits.devices.extend(udev::names::edits(&self.root, device));
                continue;
            }
            for node in &device.nodes {
                let mut edit = NodeEdit::new(node);
                edit.container = Some(self.root.host_path(node));
                edits.devices.push(edit);
            }
        }
        Ok(edits)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::time::Duration;

    use allocator_lib::LeaseId;
    use tempfile::TempDir;

    use super::*;

    /// A root whose name has a pattern's characters, with links to the host's own nodes.
    fn root(links: &[(&str, &str)]) -> TempDir {
        let root = tempfile::Builder::new().prefix("[root]").tempdir().unwrap();
        for (name, node) in links {
            let link = root.path().join(name);
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            symlink(Path::new("/dev").join(node), link).unwrap();
        }
        root
    }

    fn vendor(root: &TempDir, keys: &str) -> Arc<dyn Vendor> {
        build(Settings::from_toml(Sysroot::new(root.path()), keys)).unwrap()
    }

    fn call() -> Call {
        Call::new("cam".parse().unwrap(), "/nonexistent".into(), Duration::from_secs(1))
    }

    fn ids(vendor: &dyn Vendor) -> Vec<String> {
        vendor.discover(&call()).unwrap().devices.iter().map(|d| d.id.to_string()).collect()
    }

    #[test]
    fn pattern_follows_the_nodes_as_they_come_and_go() {
        let root = root(&[("dev/v10", "null"), ("dev/v2", "zero"), ("dev/vfolder/a", "full")]);
        let vendor = vendor(&root, r#"paths = ["/dev/v*"]"#);
        assert_eq!(ids(&*vendor), ["v2", "v10"]);
        fs::rename(root.path().join("dev/v10"), root.path().join("dev/v1")).unwrap();
        assert_eq!(ids(&*vendor), ["v1", "v2"]);
    }

    #[test]
    fn node_with_several_names_is_one_device() {
        let root = root(&[("dev/a", "null"), ("dev/b", "zero"), ("dev/c", "zero")]);
        let keys = "devices = [{ id = 'left', nodes = ['/dev/a'] }]\npaths = ['/dev/*', '/dev/b']";
        assert_eq!(ids(&*vendor(&root, keys)), ["left", "b"]);
    }

    #[test]
    fn two_nodes_of_one_name_are_refused() {
        let root = root(&[("usb/1/001", "null"), ("usb/2/001", "zero")]);
        let error = vendor(&root, "paths = ['/usb/*/*']").discover(&call()).unwrap_err();
        assert!(error.to_string().contains("usb/2/001 would be a second device"), "{error}");
    }

    #[test]
    fn listed_devices_may_not_share_an_id_or_all_their_nodes() {
        let root = root(&[("a", "null"), ("b", "null"), ("c", "zero"), ("d", "full")]);
        let twins = Settings::from_toml(Sysroot::default(), "devices = [{id = 'a'}, {id = 'a'}]");
        assert!(build(twins).err().unwrap().to_string().contains("two devices"));

        let pair = |x, y| {
            let keys = format!("devices = [{{id = 'x', nodes = {x}}}, {{id = 'y', nodes = {y}}}]");
            build(Settings::from_toml(Sysroot::new(root.path()), &keys))
        };
        let copied = pair("['/a']", "['/a']").err().unwrap();
        let linked = pair("['/a']", "['/b']").unwrap().diagnose(&call()).unwrap_err();
        for error in [copied, linked] {
            assert!(error.to_string().contains(r#""x" has no node of its own: "y""#), "{error}");
        }
        pair("['/a', '/c']", "['/a', '/d']").unwrap().diagnose(&call()).unwrap();
    }

    #[test]
    fn listed_device_has_what_its_keys_say() {
        let keys = "devices = [{ id = 'a', aliases = ['0'], bus_id = '0000:3b:00.0', \
                    numa_node = 1, model = 'X1', memory = '2Gi' }]";
        let device = vendor(&root(&[]), keys).discover(&call()).unwrap().devices.remove(0);
        let expected = serde_json::json!({
            "id": "a", "nodes": [], "healthy": true, "aliases": ["0"], "bus_id": "0000:3b:00.0",
            "numa_node": 1, "model": "X1", "memory": 2_u64 << 30,
        });
        assert_eq!(device, serde_json::from_value(expected).unwrap());
    }

    #[test]
    fn holder_gets_the_hosts_paths_and_not_the_roots() {
        let root = root(&[("dev/a", "null")]);
        let vendor = vendor(&root, "paths = ['/dev/a']\nmounts = [{host = '/sdk'}]\ngroups = [44]");
        let devices = vendor.discover(&call()).unwrap().devices;
        let holding = Holding::new(LeaseId::random().unwrap(), "owner", devices);
        let edits = vendor.prepare(&call(), &holding).unwrap();
        assert_eq!(edits.devices[0].container, Some("/dev/a".into()));
        assert_eq!(edits.mounts, [MountEdit::writable(root.path().join("sdk"), "/sdk")]);
        assert_eq!(edits.groups, [44]);
    }

    #[test]
    fn diagnosis_names_a_pattern_that_matches_nothing() {
        let error = vendor(&root(&[]), "paths = ['/dev/vdeo*']").diagnose(&call()).unwrap_err();
        assert!(error.to_string().contains("/dev/vdeo*"), "{error}");
    }
}
