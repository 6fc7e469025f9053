//! The `sysfs` vendor: the devices of a class of the kernel's, as a table describes them.

mod found;
mod kinds;
mod table;
mod template;

use std::sync::{Arc, mpsc};

use allocator_lib::host::Sysroot;
use allocator_lib::{Call, Capabilities, Condition, Device, Edits, Holding, Inventory, Vendor};
use anyhow::{Context, Result, ensure};
use devlease_settings::Settings;

use self::found::Found;
pub(crate) use self::kinds::KINDS;
use self::table::Keys;
use self::template::Template;
use crate::pci::PciCard;
use crate::sysroot::node_edit;

/// The holders of a device that serves the whole host anyway.
const SHARERS: usize = 64;

struct Sysfs {
    kind: &'static str,
    root: Sysroot,
    keys: Arc<Keys>,
}

fn build(kind: &'static str, settings: Settings<'_>, table: Keys) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let mut keys = settings.parse::<Keys>()?.or(table);
    let class = keys.class.context("it has no class. Name a folder of /sys/class")?;
    keys.class = Some(class.trim().trim_start_matches("/sys/class/").trim_matches('/').into());
    let mut edits = Edits::default();
    let variables = [&keys.env, &keys.host_env].into_iter().flatten().flatten();
    edits.env = variables.map(|(name, _)| (name.clone(), String::new())).collect();
    edits.validate()?;
    Ok(Arc::new(Sysfs { kind, root, keys: Arc::new(keys) }))
}

impl Vendor for Sysfs {
    fn kind(&self) -> &str {
        self.kind
    }

    fn capabilities(&self, _facts: &serde_json::Value) -> Capabilities {
        Capabilities { inspects: true, ..Capabilities::default() }
    }

    fn never_blocks(&self) -> bool {
        true
    }

    fn is_guarded(&self) -> bool {
        self.keys.guard.unwrap_or(true)
    }

    fn default_max_shared(&self) -> usize {
        if matches!(self.keys.public, Some(table::Which::All(true))) { SHARERS } else { 1 }
    }

    fn diagnose(&self, _call: &Call) -> Result<()> {
        ensure!(
            found::any(&self.root, &self.keys),
            "no device in /sys/class/{} matches. Load its driver, and check only and except",
            self.keys.class.as_deref().unwrap_or_default()
        );
        Ok(())
    }

    fn discover(&self, _call: &Call) -> Result<Inventory> {
        let devices = self.found().into_iter().enumerate().map(|(at, it)| self.device(at, &it));
        Ok(Inventory::new(devices.collect::<Result<_>>()?))
    }

    /// Some files ask a device's firmware, which may not answer, so each device has a thread.
    fn inspect(&self, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        let mut answers = Vec::new();
        for found in self.found() {
            let Some(device) = devices.iter().find(|device| is(device, &found)) else { continue };
            let (keys, (sender, receiver)) = (self.keys.clone(), mpsc::channel());
            std::thread::Builder::new().spawn(move || {
                let fault = PciCard(found.folder.0.clone()).fault();
                sender.send(fault.or_else(|| found.fault(keys.healthy.as_ref()?)))
            })?;
            answers.push((device, receiver));
        }
        let condition = |(device, receiver): (&Device, mpsc::Receiver<_>)| {
            let left = call.deadline.saturating_duration_since(std::time::Instant::now());
            let silent = |_| Some("its driver doesn't answer".into());
            let fault = receiver.recv_timeout(left).unwrap_or_else(silent);
            Condition { id: device.id.clone(), fault, pids: device.is_public.then(Vec::new) }
        };
        Ok(answers.into_iter().map(condition).collect())
    }

    fn prepare(&self, _call: &Call, holding: &Holding) -> Result<Edits> {
        let (mut edits, held) = (Edits::default(), self.held(holding));
        let own = holding.devices.iter().flat_map(|device| &device.nodes).cloned();
        let control = self.keys.control_nodes.iter().flatten();
        let control = control.flat_map(|it| held.iter().flat_map(|(found, _)| fill(it, found)));
        for node in own.chain(control.map(|it| self.root.path(it)).filter(|it| it.exists())) {
            let edit = node_edit(&self.root, &node);
            edits.devices.extend((!edits.devices.contains(&edit)).then_some(edit));
        }
        let for_host = self.keys.host_env.iter().filter(|_| holding.on_host);
        for (name, template) in self.keys.env.iter().chain(for_host).flatten() {
            let texts = held.iter().map(|(found, indices)| {
                template.fill(|it| if it == "index" { indices.clone() } else { found.values(it) })
            });
            // A list that lacks a device would hide it from its holder.
            let texts: Vec<_> = texts.collect();
            if !texts.is_empty() && texts.iter().all(|texts| !texts.is_empty()) {
                edits.env.insert(name.clone(), template.join(&texts.concat()));
            }
        }
        Ok(edits)
    }
}

impl Sysfs {
    fn found(&self) -> Vec<Found> {
        found::all(&self.root, &self.keys)
    }

    fn device(&self, position: usize, found: &Found) -> Result<Device> {
        let mut device = Device::new(found.folder.name().parse()?);
        device.nodes = found.nodes(self.keys.nodes.as_deref().unwrap_or_default());
        device.aliases.push(position.to_string());
        device.aliases.extend(self.keys.aliases.iter().flatten().flat_map(|it| fill(it, found)));
        let names = device.nodes.iter().filter_map(|node| node.file_name()?.to_str());
        device.aliases.extend(names.map(String::from));
        device.bus_id = found.folder.pci_function().map(|function| function.name());
        device.model = self.keys.model.iter().flatten().flat_map(|it| fill(it, found)).next();
        device.memory = self.keys.memory.iter().flatten().find_map(|pattern| {
            found.values(pattern).iter().filter_map(|it| number(it)).reduce(u64::saturating_add)
        });
        device.is_public = found.is_among(self.keys.public.as_ref());
        Ok(device)
    }

    /// The devices of `holding`, each with the indices of its tiles among those that the holder can open.
    fn held(&self, holding: &Holding) -> Vec<(Found, Vec<String>)> {
        let (mut held, mut next) = (Vec::new(), 0);
        for found in self.found() {
            let is_held = holding.devices.iter().any(|device| is(device, &found));
            let is_closed = holding.closed.iter().flatten().any(|device| is(device, &found));
            if is_held || (holding.on_host && !is_closed) {
                let mut counts = self.keys.tiles.iter().flatten().map(|it| found.files(it).len());
                let indices = next..next + counts.find(|count| *count > 0).unwrap_or(1);
                next = indices.end;
                held.extend(is_held.then(|| (found, indices.map(|it| it.to_string()).collect())));
            }
        }
        held
    }
}

fn is(device: &Device, found: &Found) -> bool {
    device.id.as_str() == found.folder.name()
}

fn fill(template: &Template, found: &Found) -> Vec<String> {
    template.fill(|name| found.values(name))
}

fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}
