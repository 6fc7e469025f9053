//! The messages of the plugin protocol, which `docs/reference/plugins.md` describes.

use std::fmt;

use allocator_lib::{
    Claim, Condition, Device, DeviceId, Edits, Holding, MAX_DEVICES, NodeNumber, Usage, printable,
};
use anyhow::{Context, Result, anyhow, ensure};
use semver::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fields;

/// The version of the protocol that we speak.
pub(super) const API_VERSION: Version = Version::new(1, 0, 0);

/// What a plugin can be asked to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verb {
    Register,
    Discover,
    Diagnose,
    Usage,
    Choose,
    Program,
    Reset,
    Prepare,
    Release,
    Cleanup,
}

impl Verb {
    /// The verb of that name. Others may belong to a later minor version.
    pub(super) fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.trim().to_lowercase().into()).ok()
    }

    /// Whether the exit status says it all, so that a plugin may as well print nothing.
    pub(super) fn may_be_silent(self) -> bool {
        !matches!(
            self,
            Self::Register | Self::Discover | Self::Usage | Self::Choose | Self::Prepare
        )
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The answer to `register`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Registration {
    pub(super) name: String,
    pub(super) version: String,
    pub(super) verbs: Vec<String>,
    /// Whether what a holder is given is too little to load a design.
    pub(super) guards_ip: bool,
    /// Whether the device's driver wipes its memory between processes.
    pub(super) driver_clears: bool,
}

impl Registration {
    /// Checks the version before all else, which another major version may have changed.
    pub(super) fn read(answer: &Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            api_version: String,
        }
        let Versioned { api_version } = decode(answer)?;
        let theirs = Version::parse(api_version.trim()).with_context(|| {
            let text = head(&api_version);
            format!("its api_version \"{text}\" is not a semantic version such as {API_VERSION}")
        })?;
        ensure!(
            theirs.major == API_VERSION.major,
            "it speaks plugin API {theirs}, and this devlease speaks {API_VERSION}: \
             install releases of the two that have the same major version"
        );
        decode(answer)
    }

    pub(super) fn has(&self, verb: Verb) -> bool {
        self.verbs.iter().any(|name| Verb::named(name) == Some(verb))
    }

    /// Whether `reset` must come between two users of a device.
    pub(super) fn clears(&self) -> bool {
        self.has(Verb::Reset) && !self.driver_clears
    }
}

/// The answer to `choose`.
#[derive(Deserialize)]
pub(super) struct Choice {
    pub(super) ids: Vec<DeviceId>,
}

/// The input of `usage`.
pub(super) fn devices(devices: &[Device]) -> Value {
    json!({ "devices": devices.iter().map(device).collect::<Value>() })
}

/// The answer to `usage`.
#[derive(Deserialize)]
struct Listed<T> {
    #[serde(default = "Vec::new")]
    devices: Vec<T>,
}

/// Reads only the processes from it, so that a wrong figure keeps nobody from a device.
pub(super) fn conditions(answer: &Value) -> Result<Vec<Condition>> {
    #[derive(Deserialize)]
    struct Processes {
        id: DeviceId,
        pids: Option<Vec<u32>>,
    }
    let listed = decode::<Listed<_>>(answer)?.devices.into_iter();
    Ok(listed.map(|Processes { id, pids }| Condition { id, fault: None, pids }).collect())
}

/// Reads all of it.
pub(super) fn usages(answer: &Value) -> Result<Vec<Usage>> {
    let usages = decode::<Listed<Usage>>(answer)?.devices;
    for (id, busy) in usages.iter().filter_map(|usage| Some((&usage.id, usage.busy?))) {
        ensure!((0.0..=1.0).contains(&busy), "{id} has \"busy\": {busy}, which is not from 0 to 1");
    }
    Ok(usages)
}

/// A device as a plugin sees it, with the numbers that its first node has now.
pub(super) fn device(device: &Device) -> Value {
    let mut value = fields::DEVICE.of(&json!(device));
    if let Some(number) = device.nodes.first().and_then(|node| NodeNumber::of(node).ok()) {
        value["major"] = number.major.into();
        value["minor"] = number.minor.into();
    }
    value
}

/// The input of `prepare` and `release`.
pub(super) fn holding(holding: &Holding) -> Value {
    let devices: Value = holding.devices.iter().map(device).collect();
    json!({ "devices": devices, "owner": holding.owner, "lease": holding.lease })
}

/// Reads the answer to `prepare`.
pub(super) fn edits(answer: &Value) -> Result<Edits> {
    decode(&fields::EDITS.view(answer))
}

/// The input of `choose`.
pub(super) fn offer(free: &[Device], count: usize, claim: &Claim) -> Value {
    let options = claim.options().into_iter().map(|(name, text)| {
        let value = match name {
            "id" => json!(claim.ids),
            "memory" => json!(claim.memory),
            _ => text.map_or(Value::Bool(true), Value::String),
        };
        (name.to_owned(), value)
    });
    let free: Value = free.iter().map(device).collect();
    json!({ "free": free, "count": count, "options": options.collect::<Map<_, _>>() })
}

/// The one JSON object that a plugin printed.
pub(super) fn parse(stdout: &str) -> Result<Value> {
    ensure!(!stdout.trim().is_empty(), "it printed nothing, where one JSON object belongs");
    allocator_lib::json::check_size(stdout.as_bytes()).context("its answer is too large")?;
    let object: Map<_, _> = serde_json::from_str(stdout)
        .map_err(|error| anyhow!(head(&error.to_string())))
        .with_context(|| format!("it printed `{}`, which is not one JSON object", head(stdout)))?;
    let mut answer = Value::Object(object);
    drop_nulls(&mut answer);
    check_lengths("answer", &answer)?;
    Ok(answer)
}

/// Each device, variable or mount costs at every start. Only links and processes may be more.
fn check_lengths(name: &str, value: &Value) -> Result<()> {
    let (items, fields) = (value.as_array(), value.as_object());
    let length = items.map(Vec::len).or(fields.map(Map::len)).unwrap_or(0);
    ensure!(
        length <= MAX_DEVICES || ["links", "pids"].contains(&name),
        "it has {length} entries in \"{}\", and the limit is {MAX_DEVICES}",
        head(name)
    );
    items.into_iter().flatten().try_for_each(|item| check_lengths(name, item))?;
    fields.into_iter().flatten().try_for_each(|(name, field)| check_lengths(name, field))
}

/// Go writes an empty list as null, and jq a missing field. Sysfs has -1 for no NUMA node.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, field| !field.is_null() && (name != "numa_node" || *field != -1));
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Reads an answer into its type. The error quotes the answer up to the place that doesn't fit.
pub(super) fn decode<T: DeserializeOwned>(answer: &impl Serialize) -> Result<T> {
    let text = serde_json::to_string(answer)?;
    serde_json::from_str(&text).map_err(|error| {
        let read = String::from_utf8_lossy(&text.as_bytes()[..error.column().min(text.len())]);
        let problem = error.to_string();
        let problem = problem.rsplit_once(" at line ").map_or(&*problem, |(what, _)| what);
        anyhow!("its answer is wrong at `{}`: {}", tail(&read, 60), head(problem))
    })
}

/// The start of a plugin's text, fit for a message.
pub(super) fn head(text: &str) -> String {
    let text = text.trim();
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", printable(&text[..end])),
        None => printable(text),
    }
}

/// The last `length` characters of a plugin's text, fit for a message.
pub(super) fn tail(text: &str, length: usize) -> String {
    let text = text.trim();
    match text.char_indices().nth_back(length) {
        Some((start, _)) => format!("…{}", printable(&text[start..])),
        None => printable(text),
    }
}

#[cfg(test)]
mod tests {
    use allocator_lib::{Inventory, Request};

    use super::*;

    fn register(version: &str) -> Result<Registration> {
        Registration::read(&json!({ "api_version": version, "verbs": [" Release", "levitate"] }))
    }

    #[test]
    fn any_version_with_our_major_is_accepted() {
        for version in ["1.0.0", "1.7.3", " 1.0.0-rc.1\r\n"] {
            let registration = register(version).unwrap();
            assert!(registration.has(Verb::Release) && !registration.has(Verb::Prepare));
        }
    }

    #[test]
    fn another_major_is_refused_with_both_versions_whatever_else_it_says() {
        for version in ["0.1.0", "2.0.0"] {
            let answer = json!({ "verbs": { "release": true }, "api_version": version });
            let message = Registration::read(&answer).unwrap_err().to_string();
            assert!(message.contains(version) && message.contains("1.0.0"), "{message}");
        }
        let message = register("1").unwrap_err().to_string();
        assert!(message.contains("not a semantic version such as 1.0.0"), "{message}");
    }

    #[test]
    fn only_one_object_is_an_answer() {
        for text in ["", " \n", "[]", "null", "ok", "{} {}", "{\"a\":"] {
            assert!(parse(text).is_err(), "{text:?}");
        }
        assert_eq!(parse("\r\n {}\r\n").unwrap(), json!({}));
    }

    #[test]
    fn null_and_unknown_fields_count_as_absent() {
        let text = r#"{"devices": [{"id": "a", "nodes": null, "colour": 3}], "links": null}"#;
        let inventory: Inventory = decode(&parse(text).unwrap()).unwrap();
        assert!(inventory.devices[0].nodes.is_empty() && !inventory.devices[0].healthy);
    }

    #[test]
    fn a_field_of_the_wrong_type_is_quoted() {
        let answer = json!({ "devices": [{ "id": "a", "healthy": "yes", "model": "x" }] });
        let message = decode::<Inventory>(&answer).unwrap_err().to_string();
        assert!(message.contains(r#""healthy":"yes"`: invalid type"#), "{message}");
    }

    #[test]
    fn nonsense_is_quoted_briefly_and_cannot_drive_a_terminal() {
        let long = "é".repeat(100_000);
        for text in [format!("\x1b[2J{long}"), format!("\"{long}\"")] {
            let message = format!("{:#}", parse(&text).unwrap_err());
            assert!(message.len() < 1000 && !message.contains('\x1b'), "{message}");
        }
    }

    #[test]
    fn options_reach_choose_as_json_values() {
        let request: Request = "npu,id=a,id=b,memory=2G,topology=spread,shared".parse().unwrap();
        assert_eq!(
            offer(&[], 2, &request.claims[0])["options"],
            json!({ "id": ["a", "b"], "memory": 2_000_000_000, "topology": "spread", "shared": true })
        );
    }

    #[test]
    fn an_answer_past_a_limit_is_refused_by_that_limit() {
        let list = |name, count| format!(r#"{{"{name}":[{}]}}"#, vec!["{}"; count].join(","));
        assert!(parse(&list("devices", 4096)).is_ok() && parse(&list("links", 4097)).is_ok());
        let refusal = |text: String| format!("{:#}", parse(&text).unwrap_err());
        assert_eq!(
            refusal(format!(r#"{{"devices":[{}]}}"#, list("nodes", 4097))),
            "it has 4097 entries in \"nodes\", and the limit is 4096"
        );
        assert!(refusal(list("links", 250_000)).contains("limit of 250,000 JSON values"));
    }

    #[test]
    fn fuzz_plugin_answer() {
        let seeds = [
            r#"{"api_version":"1.0.0","name":"npu","verbs":["prepare"],"guards_ip":true,"ids":["a"]}"#,
            r#"{"devices":[{"id":"a","nodes":["/dev/a"],"numa_node":-1,"ip":{"id":"vadd"},"busy":0.5,"pids":[7]},{"id":"b","major":1,"minor":null}],"links":[{"a":"a","b":"b","kind":"NV4"}]}"#,
            r#"{"env":{"A":"1"},"devices":[{"host":"/dev/a","permissions":"rw"}],"mounts":[{"volume":"v","container":"/v"}],"hooks":[{"hookName":"prestart","path":"/bin/true"}]}"#,
        ];
        let no_nodes = tempfile::tempdir().unwrap();
        let root = allocator_lib::host::Sysroot::new(no_nodes.path());
        let plugin = crate::plugin::Plugin { root, ..Default::default() };
        devlease_fuzz::seeds(seeds).text(|text| {
            let Ok(answer) = parse(text) else { return false };
            let results = [
                Registration::read(&answer).map(|it| _ = it.clears()),
                plugin.read_inventory(&answer).map(drop),
                usages(&answer).and(conditions(&answer)).and(decode::<Choice>(&answer)).map(drop),
                edits(&answer).and_then(|edits| edits.validate()),
            ];
            results.iter().any(Result::is_ok)
        });
    }
}
