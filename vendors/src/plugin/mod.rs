//! External plugins: vendors that are programs.

mod check;
mod fields;
mod numbers;
mod ownership;
mod protocol;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::{
    Call, Capabilities, Claim, Condition, Device, DeviceId, Edits, Holding, Inventory, Ip, Usage,
    Vendor,
};
use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub use check::{Check, Finding, Verdict};
use numbers::Numbers;
use protocol::{API_VERSION, Choice, Registration, Verb, decode};

use crate::Kind;
use crate::sysroot::stamp;
use allocator_lib::host::Sysroot;
use allocator_lib::host::tool::Tool;
use devlease_settings::Absolute;
use devlease_settings::Settings;

pub(crate) const KINDS: &[Kind] = &[Kind { name: "plugin", build, detect: None }];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    /// Required: the program.
    path: Absolute,
    /// A table that it gets in every call.
    #[serde(default)]
    settings: Map<String, Value>,
    /// Files whose change renews discovery.
    #[serde(default)]
    watch: Vec<Absolute>,
}

fn build(settings: Settings<'_>) -> Result<Arc<dyn Vendor>> {
    let root = settings.root.clone();
    let Keys { path, settings, watch } = settings.parse()?;
    Ok(Arc::new(Plugin {
        path: path.0,
        settings,
        watch: watch.into_iter().map(|path| path.0).collect(),
        root,
    }))
}

#[derive(Default)]
struct Plugin {
    path: PathBuf,
    settings: Map<String, Value>,
    /// Files that renew discovery when they change, as the plugin's own does.
    watch: Vec<PathBuf>,
    root: Sysroot,
}

/// What is cached with the devices, so that a start needn't ask again.
#[derive(Serialize, Deserialize)]
struct Facts {
    registration: Registration,
    reports_ip: bool,
}

impl Facts {
    fn new(registration: Registration, devices: &[Device]) -> Self {
        Self { registration, reports_ip: devices.iter().any(|device| device.ip.is_some()) }
    }
}

impl Plugin {
    /// Runs one verb, and has `read` make sense of its answer.
    fn ask<T>(
        &self,
        call: &Call,
        verb: Verb,
        mut input: Value,
        read: impl FnOnce(&Value) -> Result<T>,
    ) -> Result<T> {
        let path = self.path.display();
        ownership::verify(&self.path).with_context(|| format!("cannot run the plugin {path}"))?;
        input["api_version"] = API_VERSION.to_string().into();
        input["pool"] = json!(call.pool);
        input["settings"] = json!(self.settings);
        let tool = Tool::new(&self.path).arg(verb.to_string()).input(format!("{input}\n"));
        let output = tool.answering().output(call)?;
        if !output.status.success() {
            return Err(output.failure());
        }
        let silent = verb.may_be_silent() && output.stdout.trim().is_empty();
        let answer = if silent { Ok(json!({})) } else { protocol::parse(&output.stdout) };
        answer.and_then(|answer| read(&answer)).map_err(|error| {
            let stderr = protocol::tail(&output.stderr, 600);
            let label = if stderr.is_empty() { "" } else { "; its stderr: " };
            anyhow!("`{path} {verb}`: {error:#}{label}{stderr}")
        })
    }

    /// Runs a verb that only succeeds or fails, if the plugin has it.
    fn tell(&self, call: &Call, verb: Verb, input: Value) -> Result<()> {
        if self.has(call, verb)? { self.ask(call, verb, input, |_| Ok(())) } else { Ok(()) }
    }

    fn has(&self, call: &Call, verb: Verb) -> Result<bool> {
        match Facts::deserialize(&*call.facts) {
            Ok(facts) => Ok(facts.registration.has(verb)),
            Err(_) => Ok(self.register(call)?.has(verb)),
        }
    }

    fn register(&self, call: &Call) -> Result<Registration> {
        self.ask(call, Verb::Register, json!({}), Registration::read)
    }

    fn list(&self, call: &Call, input: Value) -> Result<Inventory> {
        self.ask(call, Verb::Discover, input, |answer| self.read_inventory(answer))
    }

    fn read_inventory(&self, answer: &Value) -> Result<Inventory> {
        let mut inventory: Inventory = decode(&fields::INVENTORY.view(answer))?;
        decode::<Numbers>(answer)?.resolve(&mut inventory.devices, &self.root.path("/dev"));
        inventory.validate()?;
        Ok(inventory)
    }
}

impl Vendor for Plugin {
    fn kind(&self) -> &str {
        "plugin"
    }

    fn capabilities(&self, facts: &Value) -> Capabilities {
        let mut capabilities = Capabilities::default();
        let Ok(Facts { registration, .. }) = Facts::deserialize(facts) else {
            // A lease may end while discovery fails. `release` then asks the plugin what it has.
            capabilities.releases = true;
            return capabilities;
        };
        capabilities.chooses = registration.has(Verb::Choose);
        capabilities.programs = registration.has(Verb::Program);
        capabilities.resets = registration.has(Verb::Reset);
        capabilities.clears = registration.clears();
        capabilities.inspects = registration.has(Verb::Usage);
        capabilities.reports_usage = capabilities.inspects;
        capabilities.guards_ip = registration.guards_ip;
        capabilities.releases = registration.has(Verb::Release);
        // Only the plugin knows what a load does to its nodes.
        capabilities.renumbers = true;
        capabilities
    }

    fn fingerprint(&self) -> Option<String> {
        let values: Vec<_> = self.watch.iter().map(|path| first_page(path)).collect();
        Some(format!("{} {values:?}", stamp(self.watch.iter().chain([&self.path]))))
    }

    fn diagnose(&self, call: &Call) -> Result<()> {
        self.tell(call, Verb::Diagnose, json!({}))
    }

    fn discover(&self, call: &Call) -> Result<Inventory> {
        let registration = self.register(call)?;
        let mut inventory = self.list(call, json!({}))?;
        inventory.facts = json!(Facts::new(registration, &inventory.devices));
        Ok(inventory)
    }

    fn inspect(&self, call: &Call, devices: &[Device]) -> Result<Vec<Condition>> {
        self.ask(call, Verb::Usage, protocol::devices(devices), protocol::conditions)
    }

    fn usage(&self, call: &Call, devices: &[Device]) -> Result<Vec<Usage>> {
        self.ask(call, Verb::Usage, protocol::devices(devices), protocol::usages)
    }

    fn choose(
        &self,
        call: &Call,
        free: &[Device],
        count: usize,
        claim: &Claim,
    ) -> Result<Vec<DeviceId>> {
        let offer = protocol::offer(free, count, claim);
        Ok(self.ask(call, Verb::Choose, offer, decode::<Choice>)?.ids)
    }

    fn holds(&self, call: &Call, device: &Device, ip: &Ip) -> Result<Option<bool>> {
        if !Facts::deserialize(&*call.facts).is_ok_and(|facts| facts.reports_ip) {
            return Ok(None);
        }
        let inventory = self.list(call, json!({}))?;
        let now = inventory.device(&device.id).with_context(|| {
            format!("`{} discover` no longer lists {}", self.path.display(), device.id)
        })?;
        Ok(match now.ip.as_ref().filter(|loaded| loaded.is(ip)) {
            // A rebuilt file has the same name.
            Some(loaded) => loaded.sha256.is_some().then_some(true),
            None => Some(false),
        })
    }

    fn program(&self, call: &Call, device: &Device, ip: &Ip) -> Result<()> {
        let ip = json!({ "id": ip.id, "path": ip.path.to_string_lossy(), "sha256": ip.sha256 });
        let input = json!({ "device": protocol::device(device), "ip": ip });
        self.ask(call, Verb::Program, input, |_| Ok(()))
    }

    fn reset(&self, call: &Call, device: &Device) -> Result<()> {
        self.ask(call, Verb::Reset, json!({ "device": protocol::device(device) }), |_| Ok(()))
    }

    fn prepare(&self, call: &Call, holding: &Holding) -> Result<Edits> {
        if !self.has(call, Verb::Prepare)? {
            return Ok(Edits::default());
        }
        self.ask(call, Verb::Prepare, protocol::holding(holding), protocol::edits)
    }

    fn release(&self, call: &Call, holding: &Holding) -> Result<()> {
        self.tell(call, Verb::Release, protocol::holding(holding))
    }

    fn cleanup(&self, call: &Call) -> Result<()> {
        self.tell(call, Verb::Cleanup, json!({}))
    }
}

/// An attribute in /sys or /proc keeps its stamp when its value changes.
fn first_page(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file().then(|| File::open(path))?.ok()?.take(4096).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
