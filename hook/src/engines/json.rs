//! Edits a JSON file as a value, and rewrites only the parts that changed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstNode, CstRootNode};
use serde_json::{Map, Value};

use super::Plan;
use super::text_file::TextFile;

pub(super) type Object = Map<String, Value>;

/// A file that holds one object. A blank or missing file holds an empty one.
pub(super) struct JsonFile {
    pub(super) file: TextFile,
    pub(super) object: Object,
    found: Object,
}

impl JsonFile {
    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::parse(TextFile::read(path)?)
    }

    pub(super) fn parse(file: TextFile) -> Result<Self> {
        let found: Object = serde_json::from_str(&text_of(&file)).context(file.unreadable())?;
        Ok(Self { file, object: found.clone(), found })
    }

    /// Adds what changed in `object` to `plan`.
    pub(super) fn save(&self, plan: &mut Plan) -> Result<()> {
        if self.object != self.found {
            plan.write(&self.file, &self.patched().context(self.file.unreadable())?);
        }
        Ok(())
    }

    fn patched(&self) -> Result<String> {
        let [old, new] = [&self.found, &self.object].map(|object| Value::Object(object.clone()));
        let tree = CstRootNode::parse(&text_of(&self.file), &ParseOptions::default())?;
        patch(&tree.value().context("it has no value")?, &old, &new);
        let text = tree.to_string();
        ensure!(
            serde_json::from_str::<Value>(&text)? == new,
            "a key that devlease must change is in it twice"
        );
        Ok(text)
    }
}

/// The object at `key`, which is made if it is absent or null.
pub(super) fn object_at<'a>(parent: &'a mut Object, key: &str) -> Result<&'a mut Object> {
    let value = or_default(parent, key, Object::new().into());
    value.as_object_mut().with_context(|| format!("{key:?} must be an object"))
}

/// The array at `key`, which is made if it is absent or null.
pub(super) fn array_at<'a>(parent: &'a mut Object, key: &str) -> Result<&'a mut Vec<Value>> {
    let value = or_default(parent, key, Value::Array(Vec::new()));
    value.as_array_mut().with_context(|| format!("{key:?} must be an array"))
}

/// The text of a file that devlease writes whole.
pub(super) fn pretty(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

fn or_default<'a>(parent: &'a mut Object, key: &str, default: Value) -> &'a mut Value {
    let value = parent.entry(key).or_insert(Value::Null);
    if value.is_null() {
        *value = default;
    }
    value
}

fn text_of(file: &TextFile) -> String {
    Some(file.text()).filter(|text| !text.trim().is_empty()).unwrap_or_else(|| "{}\n".into())
}

/// Makes `node`, which reads as `old`, read as `new`. Both are objects, or both arrays.
fn patch(node: &CstNode, old: &Value, new: &Value) {
    if let (Some(node), Some(old), Some(new)) = (node.as_object(), old.as_object(), new.as_object())
    {
        let gone = old.keys().filter(|key| !new.contains_key(*key));
        gone.filter_map(|key| node.get(key)).for_each(|property| property.remove());
        for (key, new) in new.iter().filter(|(key, new)| old.get(*key) != Some(new)) {
            match (node.get(key), old.get(key)) {
                (Some(property), Some(old)) if are_alike(old, new) => {
                    property.value().iter().for_each(|node| patch(node, old, new));
                }
                (Some(property), _) => property.set_value(input(new)),
                (None, _) => drop(node.append(key, input(new))),
            }
        }
    } else if let (Some(node), Some(old), Some(new)) =
        (node.as_array(), old.as_array(), new.as_array())
    {
        let mut new = new.iter().peekable();
        for (element, old) in node.elements().into_iter().zip(old) {
            if new.next_if_eq(&old).is_none() {
                element.remove();
            }
        }
        new.for_each(|value| drop(node.append(input(value))));
    }
}

fn are_alike(a: &Value, b: &Value) -> bool {
    (a.is_object() && b.is_object()) || (a.is_array() && b.is_array())
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        Value::Object(object) => {
            CstInputValue::Object(object.iter().map(|(k, v)| (k.clone(), input(v))).collect())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_engine_json() {
        let seed = "\u{feff}{\r\n  \"mtu\": 1.5e3,\r\n  \"runtimes\": {\"a\": {\"args\": [\"-d\", 1]}},\r\n  \"old\": null\r\n}";
        devlease_fuzz::seeds([seed]).text(|text| {
            let edit = || {
                let file = TextFile {
                    path: "a.json".into(),
                    saved: Some(text.into()),
                    backup_folder: None,
                };
                let mut json = JsonFile::parse(file)?;
                json.object.shift_remove("old");
                let args =
                    array_at(object_at(object_at(&mut json.object, "runtimes")?, "a")?, "args")?;
                args.retain(|arg| arg != "-d");
                args.push("\"new\"".into());
                anyhow::Ok((json.patched()?, json.object))
            };
            let Ok((written, meant)) = edit() else { return false };
            assert_eq!(serde_json::from_str::<Object>(&written).unwrap(), meant);
            true
        });
    }
}
