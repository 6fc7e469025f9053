//! A container's spec. It stays JSON, so that what we don't know is kept, in its order.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The largest spec that is read.
pub const MAX_SPEC_BYTES: u64 = 16 << 20;

/// The contents of a `config.json`.
#[derive(Debug, Clone)]
pub struct Spec(pub Value);

impl Spec {
    /// Reads a spec from a stream.
    pub fn read(source: impl Read) -> Result<Self> {
        Self::parse(&read_within_limit(source, 0)?)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        allocator_lib::json::check_size(bytes)?;
        let json: Value = serde_json::from_slice(bytes).context("it is not valid JSON")?;
        ensure!(json.is_object(), "it is not a JSON object");
        Ok(Self(json))
    }

    /// The items of the list at a JSON pointer. What isn't a list has none.
    pub fn list(&self, pointer: &str) -> &[Value] {
        items(&self.0, pointer)
    }

    /// An annotation.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.0["annotations"][name].as_str()
    }

    /// A variable of the container's process.
    pub fn variable(&self, name: &str) -> Option<&str> {
        variable(&self.0["process"], name)
    }

    /// Whether the end of the container's first process is the end of all its processes.
    pub fn has_own_pids(&self) -> bool {
        let is_new = |namespace: &Value| namespace["path"].as_str().is_none_or(str::is_empty);
        self.list("/linux/namespaces").iter().any(|it| it["type"] == "pid" && is_new(it))
    }

    /// The container's root folder, for a spec in `bundle`.
    pub fn rootfs(&self, bundle: &Path) -> PathBuf {
        bundle.join(self.0["root"]["path"].as_str().unwrap_or("rootfs"))
    }

    /// Whether it only holds a pod's namespaces.
    pub fn is_sandbox(&self) -> bool {
        let keys = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
        keys.iter().any(|key| self.annotation(key) == Some("sandbox"))
    }

    /// Its name in its pod, as containerd or CRI-O gives it.
    pub fn name_in_pod(&self) -> Option<&str> {
        let keys = ["io.kubernetes.cri.container-name", "io.kubernetes.container.name"];
        keys.iter().find_map(|key| self.annotation(key))
    }

    /// The arguments of each hook that runs `devlease-hook` while the container is being created.
    pub fn creation_hooks(&self) -> impl Iterator<Item = Vec<&str>> {
        self.own_hooks("createRuntime").chain(self.own_hooks("prestart"))
    }

    /// The arguments of each hook of a stage that runs `devlease-hook`.
    pub fn own_hooks(&self, stage: &str) -> impl Iterator<Item = Vec<&str>> {
        let hooks = self.0["hooks"][stage].as_array().into_iter().flatten();
        hooks.filter(|hook| is_own(hook)).map(arguments)
    }
}

pub(crate) fn items<'a>(json: &'a Value, pointer: &str) -> &'a [Value] {
    json.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The source of a bind mount. That of any other, such as a tmpfs, is no path on the host.
pub(crate) fn bind_source(mount: &Value) -> Option<&str> {
    let binds = mount["type"] == "bind" || has_option(mount, "bind") || has_option(mount, "rbind");
    mount["source"].as_str().filter(|_| binds)
}

pub(crate) fn has_option(mount: &Value, name: &str) -> bool {
    mount["options"].as_array().is_some_and(|options| options.iter().any(|option| option == name))
}

/// A variable of a `process` object. As in runc, the last of its name counts.
pub(crate) fn variable<'a>(process: &'a Value, name: &str) -> Option<&'a str> {
    process["env"].as_array()?.iter().rev().find_map(|entry| value_of(entry, name))
}

/// The value of an entry `NAME=VALUE`, if it has this name.
pub(crate) fn value_of<'a>(entry: &'a Value, name: &str) -> Option<&'a str> {
    entry.as_str()?.strip_prefix(name)?.strip_prefix('=')
}

pub(crate) fn is_own(hook: &Value) -> bool {
    hook["path"].as_str().is_some_and(|path| Path::new(path).ends_with("devlease-hook"))
}

pub(crate) fn arguments(hook: &Value) -> Vec<&str> {
    hook["args"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// The values that a hook's arguments give `flag`.
pub(crate) fn flag_values<'a>(args: &[&'a str], flag: &str) -> Vec<&'a str> {
    let value = |(index, arg): (usize, &&'a str)| match arg.strip_prefix(flag)? {
        "" => args.get(index + 1).copied(),
        joined => joined.strip_prefix('='),
    };
    args.iter().enumerate().filter_map(value).collect()
}

pub(crate) fn read_within_limit(source: impl Read, expected: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(usize::try_from(expected.min(MAX_SPEC_BYTES))? + 1);
    let length = source.take(MAX_SPEC_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(length as u64 <= MAX_SPEC_BYTES, "it is larger than the limit of 16 MiB");
    Ok(bytes)
}
