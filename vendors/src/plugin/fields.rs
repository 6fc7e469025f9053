//! The fields that the protocol has. The types behind it have more, which must not cross.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

/// The fields of an object, or of each object in a list.
pub(super) struct Fields {
    /// Those that are taken whole.
    whole: &'static [&'static str],
    nested: &'static [(&'static str, Fields)],
}

pub(super) const DEVICE: Fields = Fields {
    whole: &[
        "id",
        "healthy",
        "status",
        "nodes",
        "major",
        "minor",
        "bus_id",
        "numa_node",
        "model",
        "memory",
        "aliases",
        "board",
        "attributes",
    ],
    nested: &[("ip", Fields::flat(&["id", "sha256"]))],
};

/// The answer to `discover`.
pub(super) const INVENTORY: Fields = Fields {
    whole: &[],
    nested: &[("devices", DEVICE), ("links", Fields::flat(&["a", "b", "kind"]))],
};

/// The answer to `usage`.
pub(super) const USAGE: Fields = Fields {
    whole: &[],
    nested: &[("devices", Fields::flat(&["id", "busy", "memory_used", "power", "pids"]))],
};

/// The answer to `prepare`.
pub(super) const EDITS: Fields = Fields {
    whole: &["env", "prepend_env", "groups", "runtime"],
    nested: &[
        ("devices", Fields::flat(&["host", "container", "permissions", "mode", "uid", "gid"])),
        ("mounts", Fields::flat(&["host", "volume", "container", "read_only", "options", "type"])),
        ("volumes", Fields::flat(&["name", "driver", "operation"])),
        ("hooks", Fields::flat(&["hookName", "path", "args", "env", "timeout"])),
    ],
};

impl Fields {
    const fn flat(whole: &'static [&'static str]) -> Self {
        Self { whole, nested: &[] }
    }

    /// `value` with only these fields.
    pub(super) fn of(&self, value: &Value) -> Value {
        json!(self.view(value))
    }

    /// The same for writing, with no copy of what may be a large tree.
    pub(super) fn view<'a>(&'a self, value: &'a Value) -> impl Serialize + 'a {
        View(Some(self), value)
    }
}

/// A value with only some fields, or with all.
struct View<'a>(Option<&'a Fields>, &'a Value);

impl Serialize for View<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            View(fields @ Some(_), Value::Array(items)) => {
                serializer.collect_seq(items.iter().map(|item| View(fields, item)))
            }
            View(Some(Fields { whole, nested }), Value::Object(object)) => {
                serializer.collect_map(object.iter().filter_map(|(name, field)| {
                    let inner = nested.iter().find(|it| it.0 == name).map(|it| &it.1);
                    let is_kept = inner.is_some() || whole.contains(&name.as_str());
                    is_kept.then_some((name, View(inner, field)))
                }))
            }
            View(_, value) => value.serialize(serializer),
        }
    }
}
